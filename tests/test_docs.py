import re
from pathlib import Path

from rnn_adv import Threat
from rnn_adv.alerts.allow_list import AllowList
from rnn_adv.datasets import NSL_KDD

ROOT = Path(__file__).parent.parent


def read_code_blocks(page, language):
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / "docs" / page).read_text())
    return [text for kind, text in blocks if kind == language]


def test_the_python_page_runs(train_frame, test_frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_frame.write_csv("train.csv")
    test_frame[:40].write_csv("test.csv")
    names = {}
    exec("\n".join(read_code_blocks("python.md", "python")), names)
    assert len(names["crafted"]) == len(names["lines"]) == 40
    assert Path("audit/report.html").exists()


def test_the_threat_file_and_the_allow_list_load(tmp_path):
    (tmp_path / "threat.toml").write_text(read_code_blocks("threats.md", "toml")[0])
    (tmp_path / "allow").write_text(read_code_blocks("guide.md", "")[0])
    assert Threat.load(tmp_path / "threat.toml").check_schema(NSL_KDD).budget == 4
    assert len(AllowList.load(tmp_path / "allow").rules) == 6


def test_every_link_leads_to_a_file_and_heading():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text().lower())
                assert anchor in [heading.replace(" ", "-") for heading in headings], (page.name, anchor)

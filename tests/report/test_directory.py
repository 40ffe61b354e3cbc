import pytest

from rnn_adv import InputError
from rnn_adv.report import write_report
from rnn_adv.report.directory import MANIFEST_NAME
from rnn_adv.report.page import Page, Plot, Section, Table


def build_page(results):
    parts = []
    for name in results["runs"]:
        parts += [
            Table(name, "A table", ["name", "a < b"], [[name, "=1"]]),
            Plot(name, "A plot", lambda figure, name=name: figure.suptitle(name), (1, 1)),
        ]
    return Page("Title", "Lead", [Section("Section", parts)])


def write_study(directory, *names):
    write_report({"kind": "depth", "runs": names}, build_page, directory)


def list_stems(directory):
    return {path.stem for path in directory.glob("*/*")}


@pytest.mark.parametrize("has_manifest", [True, False])
def test_stale_files_are_deleted_and_the_users_files_stay(tmp_path, has_manifest):
    write_study(tmp_path, "kept", "stale", "edited")
    if not has_manifest:  # as version 0.1.0 left it
        (tmp_path / MANIFEST_NAME).unlink()
    user_files = {"tables/edited.csv": "x,y\n", "tables/mine.csv": "name\n", "plots/mine.svg": "<svg/>", "notes": "."}
    for name, text in user_files.items():
        (tmp_path / name).write_text(text)
    write_study(tmp_path, "kept", "new")
    assert list_stems(tmp_path) == {"kept", "new", "mine", "edited"}
    assert {name: (tmp_path / name).read_text() for name in user_files} == user_files


@pytest.mark.parametrize("name", ["report.html", "results.json", "tables/one.csv"])
def test_a_users_file_of_the_same_name_is_not_replaced(tmp_path, name):
    (tmp_path / "tables").mkdir()
    (tmp_path / name).write_text('{"kind": "mine"}')
    with pytest.raises(InputError, match="is not part of an earlier report"):
        write_study(tmp_path, "one")
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ['{"kind": "mine"}']

"""An output replaces no input, and no existing file of another kind."""

import gzip
import os
import shutil
from pathlib import Path

import pytest

TRAIN = ["train", "train.csv", "--recipe", "standard", "--epochs", "1"]
ATTACK = ["attack", "standard.model", "test.csv", "--method", "fgsm"]
AUDIT = ["audit", "standard.model", "test.csv", "--time-limit", "0"]
# Each command ends with the option that names an output.
WRITERS = {
    "model": [*TRAIN, "-o"],
    "schema": [*TRAIN, "-o", "new.model", "--save-schema"],
    "hold-out": [*TRAIN, "-o", "new.model", "--hold-out"],
    "alerts": ["detect", "site.model", "today.log", "-o"],
    "attack": [*ATTACK, "-o"],
    "onnx": ["export", "standard.model", "-o"],
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, input_directory, standard, site, test_frame):
    for name in ("train.csv", "today.log", "standard.model", "site.model"):
        shutil.copy(input_directory / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    test_frame[:20].write_csv("test.csv")
    Path("threat.toml").write_text("budget = 1\n")
    Path("conn.log.gz").write_bytes(gzip.compress(Path("today.log").read_bytes()))
    shutil.copy("conn.log.gz", "conn.log.1")
    Path("eve.json").write_text('{"timestamp": "2026-01-01T00:00:00Z", "event_type": "alert"}\n')
    Path("page.html").write_text("<!doctype html>\n<title>Notes</title>\n")
    Path("other.csv").write_text(test_frame[20:40].write_csv())


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused_untouched(cli, arguments, *words):
    before = read_files()
    cli(*arguments).assert_refused(*words)
    assert read_files() == before


def test_each_kind_of_output_replaces_only_its_own_kind(cli):
    pytest.importorskip("onnx")
    for kind, command in WRITERS.items():
        for _ in range(2):
            assert cli(*command, kind).status == 0
    for kind, command in WRITERS.items():
        for name in (WRITERS.keys() - {kind}) | {"conn.log.1", "eve.json", "page.html", "threat.toml", "other.csv"}:
            assert_refused_untouched(cli, [*command, name], name, "exists and is not")


@pytest.mark.parametrize("options", [["--format", name] for name in ("csv", "json", "table", "html")])
@pytest.mark.parametrize("mode", [[], ["--all"]])
def test_detect_recognises_each_of_its_formats(cli, options, mode):
    if (options[1], mode) != ("html", ["--all"]):
        assert cli("detect", "site.model", "today.log", *options, *mode, "-o", "out").status == 0
    assert cli("detect", "standard.model", "test.csv", "-o", "out").status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--benign", "-o", "conn.log.gz", "today.log"], "exists and is not an rnn-adv model"),
        (["detect", "site.model", "-o", "today.log", "conn.log.gz"], "exists and is not an output of detect"),
        (["detect", "site.model", "today.log", "--follow", "-o", "eve.json"], "exists and is not"),
        (["detect", "site.model", "today.log", "--follow", "--checkpoint", "today.log"], "also an input"),
        (["detect", "site.model", "today.log", "--follow", "--checkpoint", "standard.model"], "not a checkpoint"),
        (["detect", "site.model", "today.log", "--follow", "--checkpoint", "x", "-o", "./x"], "replace each other"),
        (["detect", "site.model", "today.log", "--allow", "threat.toml", "-o", "threat.toml"], "also an input"),
        ([*ATTACK, "--threat", "threat.toml", "-o", "threat.toml"], "also an input"),
        ([*TRAIN, "-o", "m", "--hold-out", "m"], "replace each other"),
        ([*TRAIN, "-o", "m", "--save-schema", "m/schema.toml"], "replace each other"),
        (["train", "--benign", "today.log", "-o", "m", "--hold-out", "m.baseline"], "replace each other"),
        ([*TRAIN, "--start", "standard.model", "-o", "standard.model"], "also an input"),
        ([*AUDIT, "-o", "test.csv"], "not a directory"),
    ],
)
def test_conflicts_are_refused_before_anything_is_written(cli, arguments, message):
    assert_refused_untouched(cli, arguments, message)


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_links_do_not_hide_an_input(cli, create_link):
    assert cli(*ATTACK, "-o", "attacked.csv").status == 0
    create_link("attacked.csv", "link.csv")
    arguments = ["attack", "standard.model", "attacked.csv", "--method", "fgsm", "-o", "link.csv"]
    assert_refused_untouched(cli, arguments, "also an input")


def test_standard_input_is_an_input(cli):
    assert cli("detect", "site.model", "today.log", "-o", "alerts.json").status == 0
    saved_descriptor = os.dup(0)
    try:
        with open("alerts.json") as stream:
            os.dup2(stream.fileno(), 0)
        assert_refused_untouched(cli, ["detect", "site.model", "-", "-o", "alerts.json"], "also an input")
    finally:
        os.dup2(saved_descriptor, 0)
        os.close(saved_descriptor)


def test_a_copied_hold_out_is_recognised_by_its_rows(cli):
    assert cli(*WRITERS["hold-out"], "first.csv").status == 0
    before = Path(shutil.copyfile("first.csv", "copy.csv")).read_bytes()
    assert cli(*WRITERS["hold-out"], "copy.csv", "--seed", 1).status == 0
    assert Path("copy.csv").read_bytes() != before


def test_example_replaces_only_example_files(cli):
    assert cli("example").status == cli("example").status == 0
    Path("example/simulated-today.conn.log").write_text("#separator \\x09\n#fields\tts\n")
    assert_refused_untouched(cli, ["example"], "simulated-today.conn.log")


def test_a_second_audit_leaves_only_its_own_files_and_the_users(cli):
    assert cli(*AUDIT, "--threat", "sparse", "-o", "audit").status == 0
    first_names = {path.relative_to("audit") for path in Path("audit").rglob("*")}
    Path("audit/tables/notes.csv").write_text("mine")
    assert_refused_untouched(cli, ["audit", "standard.model", "audit/evasions.csv", "-o", "audit"], "also an input")
    assert_refused_untouched(cli, ["reproduce", "--tiny", "--data", "simulated", "-o", "audit"], "results of 'audit'")
    for name in ("audit", "fresh"):
        assert cli(*AUDIT, "--threat", "sparse", "--budget", 0, "-o", name).status == 0
    reused, fresh = ({path.relative_to(name) for path in Path(name).rglob("*")} for name in ("audit", "fresh"))
    assert reused - fresh == {Path("tables/notes.csv")}
    assert first_names - fresh

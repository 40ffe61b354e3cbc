import json
import sys

import polars as pl
import pytest

from rnn_adv import InputError


def test_detect_all_writes_a_line_per_record(cli, standard, input_directory, test_frame, tmp_path):
    test_frame.drop("label").write_csv(tmp_path / "41.csv", include_header=False)
    result = cli("detect", input_directory / "standard.model", tmp_path / "41.csv", "--all", "-o", tmp_path / "out.csv")
    lines = pl.read_csv(tmp_path / "out.csv")
    assert (result.status, result.out, lines.columns[:4]) == (0, "", ["row", "prediction", "score", "alert"])
    assert lines[:, :4].equals(standard.detect(test_frame))
    assert lines["alert"].equals(lines["prediction"] != "Normal")


def test_one_record_scores_as_in_a_file(standard, test_frame):
    expected = standard.detect(test_frame)
    for number, record in enumerate(test_frame[:30].iter_rows(named=True)):
        assert standard.detect_one(record) == expected.row(number)[1:]
    assert standard.detect_one({name.upper(): str(value) for name, value in record.items()}) == expected.row(29)[1:]
    with pytest.raises(InputError, match="field count"):
        standard.detect_one(record | {"count": float("nan")})


@pytest.mark.parametrize("options", [["--all"], []])
def test_detect_scores_around_unreadable_records_and_the_others_stop(cli, standard, input_directory, tmp_path, options):
    lines = (input_directory / "test.csv").read_text().splitlines()
    lines[3], lines[7] = "nan" + lines[3][lines[3].index(",") :], lines[7][:20]
    (bad := tmp_path / "bad.csv").write_text("\n".join(lines))
    result = cli("detect", input_directory / "standard.model", bad, *options, "-o", tmp_path / "out.csv")
    written = pl.read_csv(tmp_path / "out.csv")
    assert result.status == 2
    assert "bad.csv: line 4, field duration" in result.err
    assert "bad.csv: line 8 has" in result.err
    assert written.filter(prediction="unreadable").select("row", "alert").rows() == [(3, True), (7, True)]
    expected = standard.detect(input_directory / "test.csv").filter(
        ~pl.col("row").is_in([3, 7]), pl.col("alert") | bool(options)
    )
    assert written.filter(pl.col("problem").is_null())[:, :4].equals(expected)
    cli("evaluate", input_directory / "standard.model", bad).assert_refused("bad.csv: line 4, field duration")
    cli("train", bad, "-o", tmp_path / "m").assert_refused("bad.csv: line 4, field duration")
    assert not (tmp_path / "m").exists()


@pytest.fixture
def detect_incidents(cli, incident_site, input_directory):
    model, log = input_directory / "incident-site.model", input_directory / "today.log"
    return lambda *options: cli("detect", model, log, *options)


def test_min_priority_and_indicators_select_incidents(detect_incidents, tmp_path):
    def list_incidents(*options):
        return [json.loads(line)["rnn_adv"] for line in detect_incidents(*options).out.splitlines()]

    (indicators := tmp_path / "indicators.txt").write_text("10.0.1.66\n")
    incidents = list_incidents()
    top_priority = incidents[0]["priority"]
    assert list_incidents("--min-priority", top_priority) == incidents[:1]
    assert list_incidents("--min-priority", top_priority + 1e-6) == []
    assert "indicator" not in json.dumps(incidents)
    assert "indicator" in json.dumps(list_incidents("--indicators", indicators))


def test_an_html_output_comes_with_the_top_incidents(detect_incidents, tmp_path):
    result = detect_incidents("-o", tmp_path / "incidents.html")
    assert "10.0.1.66" in (tmp_path / "incidents.html").read_text()
    assert (result.status, result.out.split()[0]) == (0, "priority")
    assert "port_scan" in result.out


def test_a_terminal_gets_a_table(detect_incidents, monkeypatch):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True)
    header, first, *_ = detect_incidents().out.splitlines()
    assert (header.split()[:2], first.split()[1]) == (["priority", "behavior"], "port_scan")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format", "html", "--follow"], "excludes --follow"),
        (["--format", "html", "--all"], "excludes --follow and --all"),
        (["--min-priority", "5", "--all"], "apply to incidents"),
        (["--checkpoint", "state"], "needs --follow"),
        (["-", "--follow"], "either files"),
        (["absent.log", "--follow"], "absent.log: No such file"),
    ],
)
def test_conflicting_options_are_refused(detect_incidents, options, message):
    detect_incidents(*options).assert_refused(message)

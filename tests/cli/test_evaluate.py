import json


def test_evaluate_prints_false_alarms_beside_detection(cli, standard, input_directory, test_frame):
    assert json.loads(
        cli("evaluate", input_directory / "standard.model", input_directory / "test.csv", "--json").out
    ) == standard.evaluate(test_frame)
    assert (
        "false alarms"
        in cli("evaluate", input_directory / "standard.model", input_directory / "test.csv").out.splitlines()[0]
    )


def test_the_table_shows_every_digit_in_a_narrow_terminal(cli, standard, input_directory, test_frame, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    rows = cli("evaluate", input_directory / "standard.model", input_directory / "test.csv").out.splitlines()
    normal_count = (test_frame["label"] == "normal").sum()
    assert next(row for row in rows if row.startswith("Normal")).split()[1] == str(normal_count)
    assert "…" not in "".join(rows)

import gzip
from itertools import pairwise

import pytest

from rnn_adv import read
from rnn_adv.cli import console
from rnn_adv.progress import subscribe_progress
from rnn_adv.readers import text


def test_reading_reports_the_bytes_of_all_files_before_decompression(input_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_SIZE", 20_000)
    plain, compressed, reports = input_directory / "train.csv", tmp_path / "test.csv.gz", []
    compressed.write_bytes(gzip.compress((input_directory / "test.csv").read_bytes()))
    with subscribe_progress(lambda *report: reports.append(report)):
        read([plain, compressed])
    total = plain.stat().st_size + compressed.stat().st_size
    assert len(reports) > 3
    assert reports[-2:] == [("Reading", total - 1, total), ("Reading", total, total)]
    assert all(earlier[1] < later[1] for earlier, later in pairwise(reports))


@pytest.mark.parametrize("command", ["detect", "evaluate"])
def test_a_long_command_prints_its_progress(cli, input_directory, standard, monkeypatch, command):
    arguments = command, input_directory / "standard.model", input_directory / "train.csv"
    quiet = cli(*arguments)
    monkeypatch.setattr(console, "FIRST_LINE_DELAY", 0)
    verbose = cli(*arguments)
    assert ("Reading: " in quiet.err, "Reading: " in verbose.err) == (False, True)
    assert len(verbose.out) == len(quiet.out) > 0

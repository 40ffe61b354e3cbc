"""Directories, the order of files, and files that are named twice."""

import gzip
import json
import lzma
import os
import shutil
from pathlib import Path

import pytest

from rnn_adv import InputError, read
from rnn_adv.sensors import sources
from rnn_adv.sensors.sources import find_sources, is_event_log
from tests.support.packets import build_connection, build_pcap
from tests.support.sensor_logs import CONN_RECORDS, DNS_RECORD, HTTP_RECORD, build_json_lines, build_zeek_tsv


def build_hour(hour, records=CONN_RECORDS, path="conn"):
    return build_zeek_tsv([record | {"ts": record["ts"] + 3600 * hour} for record in records], path=path)


def list_names(data):
    return [Path(path).name for path in find_sources(data).sources]


@pytest.fixture
def day(tmp_path):
    """A Zeek directory whose file names are not in time order."""
    long_connection = CONN_RECORDS[0] | {"ts": CONN_RECORDS[0]["ts"] - 86400}
    contents = {
        "capture_loss.00:00:00-01:00:00.log.gz": gzip.compress(build_zeek_tsv([{"ts": 1}], path="capture_loss")),
        "conn-summary.00:00:00-01:00:00.log.gz": gzip.compress(b">== Total === 2026\n   - Connections 19\n"),
        "conn.c.log.gz": gzip.compress(build_hour(0)),
        "conn.b.log.xz": lzma.compress(build_hour(2, [long_connection, *CONN_RECORDS])),
        "conn.a.log": build_hour(3),
        "dns.log": build_hour(1, [DNS_RECORD], "dns"),
        "http.log": build_hour(0, [HTTP_RECORD], "http"),
        "open_conn.log": build_hour(0, [CONN_RECORDS[0] | {"duration": 20000}], "open_conn"),
        "stats.log": build_json_lines([{"ts": 1, "peer": "zeek"}]),
        "stderr.log": b"",
    }
    (directory := tmp_path / "2026-01-01").mkdir()
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    return directory


EXPECTED = ["conn.c.log.gz", "dns.log", "conn.b.log.xz", "conn.a.log", "open_conn.log"]


def test_a_directory_and_its_files_in_any_order_give_the_logs_in_time_order(day):
    files = sorted(day.iterdir())
    for data in (day, day.parent, files, files[::-1]):
        assert (list_names(data), find_sources(data).skipped.total()) == (EXPECTED, 5)
    assert {path.name for path in files if is_event_log(str(path))} == set(EXPECTED)


def test_training_and_detection_read_each_connection_once(cli, site, input_directory, day):
    assert len(read(day, labelled=False)) == len(read(sorted(day.iterdir()), labelled=False)) == 19
    files = sorted(day.iterdir())
    results = [cli("detect", input_directory / "site.model", *data, "--all") for data in ([day], files[::-1] + files)]
    assert (results[0].status, results[0].out) == (0, results[1].out)
    assert [Path(json.loads(line)["rnn_adv"]["file"]).name for line in results[0].out.splitlines()[::7]] == [
        "conn.c.log.gz",
        "conn.b.log.xz",
        "conn.a.log",
    ]
    assert "10 file(s): 5 used, 0 unreadable, 5 skipped" in results[0].err


def test_copies_links_and_earlier_snapshots_of_a_log_are_read_once(tmp_path):
    content = build_hour(0)
    (tmp_path / "a.log").write_bytes(content[:-40])
    (tmp_path / "b.log").write_bytes(content)
    (tmp_path / "c.log.gz").write_bytes(gzip.compress(content))
    (tmp_path / "d.log").symlink_to("b.log")
    (tmp_path / "e.log").write_bytes(content.replace(b"C6", b"C7"))
    (tmp_path / "loop").symlink_to(".")
    assert list_names([tmp_path, tmp_path / "b.log"]) == ["b.log", "e.log"]
    assert find_sources(tmp_path).skipped == {"duplicate": 3}


def test_captures_are_in_time_order(tmp_path):
    for name, start in (("a.pcap", 100), ("b.pcap", 0), ("c.pcap", 100)):
        (tmp_path / name).write_bytes(build_pcap(build_connection(), times=range(start, start + 8)))
    assert list_names(tmp_path) == ["b.pcap", "a.pcap"]


def test_a_log_named_after_its_first_section_only_is_read_through(tmp_path):
    (tmp_path / "all.log").write_bytes(build_hour(0, [HTTP_RECORD], "http") + build_hour(0))
    (tmp_path / "conn.log").write_bytes(build_hour(1))
    assert len(read(tmp_path, labelled=False)) == 12


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("conn.d.log", b"".join(build_hour(4).splitlines(keepends=True)[4:])),
        ("sensor1.conn.log.lz4", b"\x04\x22\x4d\x18" + bytes(100)),
        ("old.gz", gzip.compress(build_hour(4))[:15]),
        ("conn.d.log.gz", gzip.compress(build_hour(4))[:-12]),
    ],
    ids=["no header", "unknown compression", "cut at the start", "cut at the end"],
)
def test_a_damaged_log_in_a_directory_is_reported(name, content, cli, site, input_directory, day):
    (day / name).write_bytes(content)
    result = cli("detect", input_directory / "site.model", day, "--all")
    assert (result.status, len(result.out.splitlines()) >= 19) == (2, True)
    assert name in result.err
    assert "11 file(s): 5 used, 1 unreadable" in result.err


def test_hidden_files_and_pipes_in_a_directory_are_not_opened(day):
    shutil.copy(day / "dns.log", day / ".conn.log.swp")
    os.mkfifo(day / "conn.pipe.log")
    assert (list_names(day), find_sources(day).skipped.total()) == (EXPECTED, 5)


def test_tables_keep_the_order_in_which_they_are_named(input_directory):
    names = ["train.csv", "test.csv", "train.csv"]
    assert list_names([input_directory / name for name in names]) == names


def test_an_empty_directory_and_too_many_files_are_refused(day, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="holds no files"):
        find_sources(tmp_path / "empty")
    monkeypatch.setattr(sources, "MAX_FILES", 3)
    with pytest.raises(InputError, match="limit of 3 files"):
        find_sources(day)

"""Flow records from each sensor and format."""

import bz2
import gzip
import lzma
from compression import zstd

import numpy as np
import polars as pl
import pytest

from rnn_adv import Detector, InputError
from rnn_adv.datasets import FLOWS
from rnn_adv.loading.flow_windows import FlowWindowCounter
from rnn_adv.loading.records import RecordLoader, load_records
from rnn_adv.readers import text
from tests.support.sensor_logs import (
    CONN_FIELDS,
    CONN_RECORDS,
    DNS_RECORD,
    build_capture,
    build_eve_log,
    build_json_lines,
    build_zeek_tsv,
    format_time,
)

FRAME = pl.DataFrame(CONN_RECORDS)
FORMATS = {
    "json": build_json_lines(),
    "json with ISO times": build_json_lines([row | {"ts": format_time(row["ts"])} for row in CONN_RECORDS]),
    "json with milliseconds": build_json_lines([row | {"ts": row["ts"] * 1000} for row in CONN_RECORDS]),
    "json with underscores": build_json_lines().replace(b"id.", b"id_"),
    "another separator": build_zeek_tsv(separator="|"),
    "trailing spaces": build_zeek_tsv().replace(b"\n", b" \n"),
    "a site's own path": build_zeek_tsv(path="conn-dmz"),
    "gzip": gzip.compress(build_zeek_tsv()),
    "zstd": zstd.compress(build_zeek_tsv()),
    "xz": lzma.compress(build_zeek_tsv()),
    "bzip2": bz2.compress(build_zeek_tsv()),
    "concatenated logs": build_zeek_tsv(CONN_RECORDS[:2]) + build_zeek_tsv(CONN_RECORDS[2:], CONN_FIELDS[::-1]),
    "csv": FRAME.write_csv(null_value="-").encode(),
    "csv with dates": FRAME.with_columns(pl.from_epoch("ts").dt.to_string("%F %T")).write_csv(separator=";").encode(),
    "suricata": build_eve_log(),
    "pcap": build_capture(),
}


@pytest.fixture
def load_content(tmp_path):
    def write_and_load(content, **options):
        (tmp_path / "log").write_bytes(content)
        return load_records(tmp_path / "log", FLOWS, **options)

    return write_and_load


def test_a_zeek_log_becomes_these_records(load_content):
    frame = load_content(build_zeek_tsv()).frame()
    assert frame["state"].to_list() == ["closed", "rejected", "unanswered", "reset", "answered", "unanswered"]
    assert frame["port_class"].to_list() == ["http", "telnet", "registered-port", "https", "dns", "no-port"]
    assert frame.row(2) == ("tcp", "registered-port", "unanswered", 0, 1, 0, 40, 0, 40, 0, 3, 2, 3, 2 / 3, 1, 1)
    assert frame.select("dst_flows", "dst_sources").row(4) == (4, 2)


@pytest.mark.parametrize("name", FORMATS)
def test_every_sensor_and_format_gives_the_same_flows(name, load_content):
    if name == "pcap":
        pytest.importorskip("nfstream", reason="nfstream has no build for Python 3.15")
    expected, records = load_content(build_zeek_tsv()), load_content(FORMATS[name])
    assert np.array_equal(records.values, expected.values)
    assert np.array_equal(records.rows, expected.rows)
    assert records.details.drop("flow_id").equals(expected.details.drop("flow_id"))


def test_iot23_labels_follow_spaces(load_content):
    labels = ["Benign   -", "Malicious   C&C"] * 3
    records = [row | {"@label   detailed-label": f"@{label}"} for row, label in zip(CONN_RECORDS, labels, strict=True)]
    loaded = load_content(build_zeek_tsv(records).replace(b"\t@", b"   "), labels="required")
    assert loaded.is_attack.tolist() == [False, True] * 3
    assert np.array_equal(loaded.values, load_content(build_zeek_tsv()).values)


def test_unreadable_flows_are_left_out_of_the_events_and_the_context(tmp_path):
    changes = [{}, {"id.orig_p": 99999}, {"label": ""}, {}]
    (tmp_path / "log").write_bytes(build_zeek_tsv([CONN_RECORDS[0] | {"label": "Benign"} | each for each in changes]))
    (batch,) = RecordLoader(FLOWS).read_batches(tmp_path / "log")
    assert {row: (error.line, error.field) for row, error in batch.errors.items()} == {
        2: (5, "id.orig_p"),
        3: (6, "label"),
    }
    assert (batch.records.rows.tolist(), batch.events.connections["row"].to_list()) == ([1, 4], [4, 7])
    assert (batch.counts.used, batch.counts.unreadable, len(batch.event_labels["connections"])) == (2, 2, 2)
    assert FlowWindowCounter().count_batch(batch).records.frame()["src_flows"].to_list() == [1, 2]


@pytest.mark.parametrize("labels", ["optional", "required"])
@pytest.mark.parametrize("dns_offset", [-100, 100])
def test_a_dns_log_without_labels_leaves_the_labels_of_the_connections(labels, dns_offset, tmp_path):
    (tmp_path / "conn.log").write_bytes(build_zeek_tsv([row | {"label": "Malicious"} for row in CONN_RECORDS]))
    (tmp_path / "dns.log").write_bytes(build_zeek_tsv([DNS_RECORD | {"ts": DNS_RECORD["ts"] + dns_offset}], path="dns"))
    assert load_records(tmp_path, FLOWS, labels).is_attack.tolist() == [True] * 6
    (tmp_path / "conn.log").write_bytes(build_zeek_tsv())
    with pytest.raises(InputError, match=r"conn\.log: no label column"):
        load_records(tmp_path, FLOWS, "required")


def test_a_log_without_traffic_or_with_only_dns_has_no_flows(load_content):
    assert len(load_content(build_zeek_tsv([]))) == len(load_content(build_zeek_tsv([DNS_RECORD], path="dns"))) == 0


@pytest.mark.parametrize("build_log", [build_zeek_tsv, build_json_lines])
def test_a_log_without_counters_is_refused_with_their_names(build_log, load_content):
    with pytest.raises(InputError, match="orig_pkts, resp_pkts, orig_ip_bytes, resp_ip_bytes"):
        load_content(build_log([{name: row[name] for name in CONN_FIELDS[:-4]} for row in CONN_RECORDS]))


def test_scores_do_not_depend_on_block_size_or_on_how_a_log_is_split(site, input_directory, tmp_path, monkeypatch):
    expected = site.detect(input_directory / "today.log")
    lines = (input_directory / "today.log").read_text().splitlines(keepends=True)
    (tmp_path / "b").write_text("".join(lines[:400]))
    (tmp_path / "a").write_text("".join([line for line in lines[:20] if line[0] == "#"] + lines[400:]))
    monkeypatch.setattr(text, "BLOCK_SIZE", 3000)
    assert site.detect(input_directory / "today.log").equals(expected)
    assert site.detect([tmp_path / "a", tmp_path / "b"]).drop("row").equals(expected.drop("row"))


def test_a_scan_alerts_and_the_start_of_a_log_does_not(site, input_directory):
    lines = site.detect(input_directory / "today.log")
    assert lines.filter(src_ip="10.0.1.66")["alert"].mean() > 0.95
    assert lines[:100]["alert"].mean() < 0.1


def test_training_with_labels(input_directory):
    path = input_directory / "today.log"
    names = next(line for line in path.read_text().splitlines() if line.startswith("#fields")).split("\t")[1:]
    flows = pl.read_csv(path, separator="\t", comment_prefix="#", has_header=False, new_columns=names)
    is_scan = pl.col("id.orig_h") == "10.0.1.66"
    flows = flows.with_columns(label=pl.when(is_scan).then(pl.lit("PortScan")).otherwise(pl.lit("Benign")))
    detector = Detector.train(flows, epochs=2)
    assert detector.classes == ("Benign", "PortScan")
    assert detector.evaluate(flows)["detection"] > 0.99

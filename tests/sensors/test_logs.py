"""Events from Zeek and Suricata logs, and the accounting of their lines."""

import io
import json
import tarfile
from contextlib import suppress

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv import InputError
from rnn_adv.datasets import FLOWS
from rnn_adv.loading.flow_windows import FlowWindowCounter
from rnn_adv.loading.records import RecordLoader
from rnn_adv.readers import text
from rnn_adv.sensors.events import CONNECTION_SCHEMA, DNS_SCHEMA, TLS_SCHEMA
from rnn_adv.sensors.reading import read_events, select_benign_events
from tests.support.damage import EDITS, apply_edits
from tests.support.packets import START, read_all_events
from tests.support.sensor_logs import (
    CONN_RECORDS,
    DNS_RECORD,
    HTTP_RECORD,
    SSL_RECORD,
    build_eve_log,
    build_json_lines,
    build_zeek_tsv,
    format_time,
)

CONN = CONN_RECORDS[0]
ADDRESSES = ["192.0.2.7", "2001:db8::7"]
RECORDS_BY_TYPE = {
    "capture_loss": [{"ts": START, "gaps": 0}],
    "conn": CONN_RECORDS,
    "dns": [DNS_RECORD, DNS_RECORD | {"query": None}],
    "http": [HTTP_RECORD] * 3,
    "ssl": [SSL_RECORD],
    "conn_long": [CONN],
}


def build_typed_json(type_field):
    return build_json_lines([{type_field: path} | row for path, rows in RECORDS_BY_TYPE.items() for row in rows])


MIXED_LOGS = {
    "tsv": b"".join(build_zeek_tsv(rows, path=path, set_separator=";") for path, rows in RECORDS_BY_TYPE.items()),
    "_path": build_typed_json("_path"),
    "@stream": build_typed_json("@stream").replace(b"id.", b"id_"),
}


@pytest.mark.parametrize("name", MIXED_LOGS)
@pytest.mark.parametrize("has_broken_line", [False, True])
def test_each_record_type_is_read_as_what_it_is_or_skipped(name, has_broken_line, read_content):
    content = MIXED_LOGS[name] + b"broken\n" * has_broken_line
    events, counts, errors = read_content(content)
    assert (events.connections.schema, events.dns.schema, events.tls.schema) == (
        CONNECTION_SCHEMA,
        DNS_SCHEMA,
        TLS_SCHEMA,
    )
    assert events.connections["flow_id"].to_list() == [row["uid"] for row in CONN_RECORDS]
    assert events.open_connections["flow_id"].to_list() == ["C1"]
    assert events.dns.drop("time").rows() == [("10.0.0.4", "10.0.0.2", 53, True, "www.example.com", "A", ADDRESSES)]
    assert events.tls.drop("time").rows() == [("10.0.0.4", "10.0.0.2", 443, "www.example.com")]
    assert (counts.used, len(errors), counts.total) == (9, has_broken_line, content.count(b"\n"))
    assert (counts.skipped["http records"], counts.skipped["dns records without a name"]) == (3, 1)


@pytest.mark.parametrize("name", MIXED_LOGS)
def test_a_loader_that_needs_no_names_skips_dns_and_tls_records(name, write_input):
    batches = list(RecordLoader(FLOWS, include_names=False).read_batches(write_input(MIXED_LOGS[name])))
    assert [sum(len(getattr(batch.events, each)) for batch in batches) for each in ("connections", "dns")] == [6, 0]
    assert sum(batch.counts.skipped["dns records"] for batch in batches) == 2


def test_json_without_types_is_classified_by_its_fields_and_file_name(read_content, tmp_path):
    events, counts, errors = read_content(build_json_lines([HTTP_RECORD, CONN, DNS_RECORD, SSL_RECORD, {"a": 1}]))
    assert (len(events.connections), len(events.dns), len(events.tls)) == (1, 1, 1)
    assert (counts.skipped, [error.line for error in errors]) == ({"other records": 1}, [5])
    (tmp_path / "open_conn.log").write_bytes(build_json_lines())
    events, _, _ = read_all_events(tmp_path / "open_conn.log")
    assert (len(events.connections), len(events.open_connections)) == (0, 6)


def test_ip_proto_gives_the_protocol_and_icmp_pairs_have_code_0(read_content):
    changes = [{"proto": "unknown_transport", "ip_proto": number} for number in (50, 47, 112, 65535)]
    changes += [{"proto": "icmp", "id.orig_p": own, "id.resp_p": other} for own, other in ((13, 14), (3, 3), (0, 8))]
    changes.append({"proto": "icmp", "id.orig_h": "2001:db8::1", "id.orig_p": 128, "id.resp_p": 129})
    connections = read_content(build_zeek_tsv([CONN | change for change in changes]))[0].connections
    assert connections["protocol"].to_list() == [50, 47, 112, 255, 1, 1, 1, 58]
    assert connections["dest_port"][4:].to_list() == [0, 3, 0, 0]


@pytest.mark.parametrize("build_log", [build_zeek_tsv, build_json_lines])
def test_local_flags_are_booleans_or_null(build_log, read_content):
    values = [True, False, None] if build_log is build_json_lines else ["T", "F", None]
    connections = read_content(build_log([CONN | {"local_orig": value} for value in values]))[0].connections
    assert connections.select("local_orig", "local_resp").rows() == [(True, None), (False, None), (None, None)]


@pytest.mark.parametrize("build_log", [build_zeek_tsv, build_json_lines])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("id.orig_h", address) for address in ("192.0.2", "198.51.", "1.2.3.256", "01.2.3.4", "1::2::3", None)),
        *(("id.resp_p", port) for port in (65536, -1, "http", None)),
        *(("orig_pkts", count) for count in (-1, "many", "inf", None)),
        *(("ts", time) for time in ("soon", -5, 1e30)),
        ("conn_state", "XX"),
        ("proto", None),
        ("duration", "long"),
    ],
)
def test_an_invalid_field_makes_only_its_record_unreadable(build_log, field, value, read_content):
    events, _, errors = read_content(build_log([CONN, CONN | {field: value}, CONN]))
    assert (len(events.connections), [error.field for error in errors]) == (2, [field])


@given(st.lists(st.ip_addresses(), min_size=1, max_size=5), st.booleans())
def test_addresses_are_canonical(read_content, addresses, is_exploded):
    texts = [address.exploded.upper() if is_exploded else str(address) for address in addresses]
    connections = read_content(build_zeek_tsv([CONN | {"id.resp_h": each} for each in texts]))[0].connections
    assert connections["dest_ip"].to_list() == [str(getattr(each, "ipv4_mapped", None) or each) for each in addresses]


QUESTION = {"rrname": "www.example.com", "rrtype": "A"}
ANSWERS = [{"rrtype": "TXT", "rdata": "192.0.2.9"}, {"rrtype": "A", "rdata": "192.0.2.7"}]
ANSWERS += [{"rrtype": "AAAA", "rdata": "2001:0db8:0000:0000:0000:0000:0000:0007"}, {"rrtype": "SOA", "soa": {}}]
GROUPED = {"A": ["192.0.2.7"], "AAAA": ["2001:db8::7"], "CNAME": ["a.example"]}


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("query", "response"),
    [
        ({"type": "query", **QUESTION}, {"type": "answer", **QUESTION, "answers": ANSWERS, "grouped": GROUPED}),
        ({"type": "query", **QUESTION}, {"type": "answer", **QUESTION, "grouped": GROUPED}),
        ({"type": "request", "queries": [QUESTION]}, {"type": "response", "queries": [QUESTION], "answers": ANSWERS}),
    ],
    ids=["version 2", "grouped", "version 3"],
)
def test_suricatas_dns_and_tls_events(query, response, is_reversed, read_content):
    client = {"src_ip": "10.0.0.4", "src_port": 40005, "dest_ip": "10.0.0.2", "dest_port": 53}
    server = {"src_ip": "10.0.0.2", "src_port": 53, "dest_ip": "10.0.0.4", "dest_port": 40005}
    records = [
        {"event_type": "dns", "dns": query, **client},
        {"event_type": "dns", "dns": response, **(server if is_reversed else client)},
        {"event_type": "tls", "tls": {"sni": "a.example"}, **client, "dest_port": 443},
    ]
    content = build_json_lines([{"timestamp": format_time(START)} | record for record in records])
    for events, _, _ in (read_content(content), read_content(content + b"broken\n")):
        assert events.dns.drop("time").rows() == [
            ("10.0.0.4", "10.0.0.2", 53, True, "www.example.com", "A", []),
            ("10.0.0.4", "10.0.0.2", 53, False, "www.example.com", "A", ADDRESSES),
        ]
        assert events.tls.drop("time").rows() == [("10.0.0.4", "10.0.0.2", 443, "a.example")]


def test_labels_select_the_benign_events(write_input):
    records = [DNS_RECORD | {"query": label, "label": label} for label in ("Benign", "Malicious", "Unknown")]
    (batch,) = read_events(write_input(build_zeek_tsv(records, path="dns")))
    assert select_benign_events(batch.events, batch.labels).dns["query"].to_list() == ["Benign", "Unknown"]


def test_bad_lines_in_a_long_json_log_keep_their_line_numbers(read_content):
    lines = build_json_lines([CONN] * 1000).splitlines(keepends=True)
    lines[0], lines[500], lines[700] = lines[0][30:], b"\n", b"[" * 100_000 + b"\n"
    for index, depth in ((800, 1000), (900, 5000)):
        lines[index] = lines[index][:-2] + b', "query": ' + b'{"a":' * depth + b"1" + b"}" * depth + b"}\n"
    events, counts, errors = read_content(b"".join(lines))
    assert ([error.line for error in errors], counts.total) == ([1, 701], 1000)
    assert events.connections["row"].to_list() == sorted(set(range(1, 1001)) - {1, 501, 701})


def build_tar_archive():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("conn.log"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_zeek_tsv([HTTP_RECORD], path="http"), "only http records"),
        (build_json_lines([{"timestamp": format_time(START), "event_type": "stats"}]), "only stats records"),
        (b"".join(b"Jan  4 10:00:00 ids suricata[7]: " + line for line in build_eve_log().splitlines(True)), "syslog"),
        (build_zeek_tsv().replace(b"conn_state", b"state"), "lacks conn_state"),
        (build_zeek_tsv().replace(b"\\x09", b"\\x09\\x09"), "#separator"),
        (build_zeek_tsv([], ["ts", *map(str, range(20_000))]), "the limit is 20,000"),
        (build_tar_archive(), "tar archive"),
    ],
    ids=range(7),
)
def test_a_log_that_gives_no_event_is_refused(content, message, cli, site, input_directory, write_input):
    cli("detect", input_directory / "site.model", write_input(content)).assert_refused(message)


def test_the_summary_accounts_for_every_line(cli, incident_site, input_directory, write_input):
    arguments = ("detect", input_directory / "incident-site.model", write_input(MIXED_LOGS["_path"] + b"{\n"))
    assert "15 line(s): 9 used, 1 unreadable, 5 skipped (http records: 3; " in cli(*arguments).err
    result = cli(*arguments, "--all")  # which scores no DNS or TLS record
    assert result.status == 2
    assert "15 line(s): 7 used, 1 unreadable, 7 skipped (http records: 3; " in result.err
    assert [json.loads(line)["rnn_adv"]["row"] for line in result.out.splitlines()] == list(range(1, 8))


DAMAGEABLE_LOGS = MIXED_LOGS | {"eve": build_eve_log(), "csv": pl.DataFrame(CONN_RECORDS).write_csv().encode()}


@pytest.mark.parametrize("name", ["tsv", "_path", "eve", "csv"])
@given(edits=EDITS, block_bytes=st.sampled_from([900, 1 << 22]))
def test_each_line_of_a_damaged_log_has_one_outcome(name, write_input, edits, block_bytes):
    content = apply_edits(DAMAGEABLE_LOGS[name], edits)
    with pytest.MonkeyPatch.context() as patch, suppress(InputError):
        patch.setattr(text, "BLOCK_SIZE", block_bytes)
        batches = list(map(FlowWindowCounter().count_batch, RecordLoader(FLOWS).read_batches(write_input(content))))
        rows = sorted(row for batch in batches for row in (*batch.records.rows, *batch.errors))
        assert rows == list(range(1, len(rows) + 1))
        assert all(np.isfinite(batch.records.values).all() for batch in batches)
        assert all(batch.counts.used == sum(map(len, vars(batch.events).values())) for batch in batches)
        if name != "csv" or b'"' not in content:  # a quoted cell can span lines, and a table's header is no row
            assert sum(batch.counts.total for batch in batches) == len(content.splitlines()) - (name == "csv")

import gzip
import json

import communityid
import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv.alerts import grouping
from rnn_adv.alerts.formats import compute_community_id
from rnn_adv.readers import text
from tests.support.sensor_logs import build_eve_log


def parse_events(result):
    return [json.loads(line) for line in result.out.splitlines()]


def test_one_scan_is_one_alert_with_its_reasons(cli, site, input_directory):
    alerts, lines = (
        parse_events(cli("detect", input_directory / "site.model", input_directory / "today.log")),
        site.detect(input_directory / "today.log").filter("alert"),
    )
    (scan,) = [alert for alert in alerts if alert["src_ip"] == "10.0.1.66"]
    highest = lines.filter(src_ip="10.0.1.66").sort("score", descending=True, maintain_order=True).row(0, named=True)
    assert sum(alert["rnn_adv"]["count"] for alert in alerts) == len(lines)
    assert scan["rnn_adv"]["count"] > 285
    assert (scan["event_type"], scan["proto"], scan["alert"]["signature"]) == ("alert", "TCP", "RNN-ADV Anomaly")
    assert (scan["uid"], scan["dest_port"], scan["rnn_adv"]["score"]) == (
        highest["flow_id"],
        highest["dest_port"],
        highest["score"],
    )
    assert scan["timestamp"] == highest["time"].strftime("%Y-%m-%dT%H:%M:%S.%f%z")
    assert scan["community_id"] == compute_community_id("10.0.1.66", scan["src_port"], "10.0.0.2", scan["dest_port"], 6)
    assert len(scan["rnn_adv"]["reasons"]) == 3
    assert all(reason["value"] != reason["usual"] for reason in scan["rnn_adv"]["reasons"])


def test_the_first_reason_is_the_field_that_matters_most(hardened, test_frame):
    records = hardened.read(test_frame[:25])
    for values, reasons in zip(records.values, hardened.detect(records, explain=True)["reasons"], strict=True):
        scores = hardened.scorer.decide_classes(
            hardened.scorer.compute_value_logits(records.schema, np.where(np.eye(41), hardened.usual_values, values))
        )[0]
        assert (
            scores[hardened.schema.field_index[reasons[0]["field"]]]
            <= scores[values != hardened.usual_values].min() + 1e-4
        )


def test_groups_do_not_depend_on_block_size_and_lose_nothing_when_full(cli, site, input_directory, monkeypatch):
    expected = parse_events(cli("detect", input_directory / "site.model", input_directory / "today.log"))
    monkeypatch.setattr(text, "BLOCK_SIZE", 2000)
    assert parse_events(cli("detect", input_directory / "site.model", input_directory / "today.log")) == expected
    monkeypatch.setattr(grouping, "MAX_OPEN_GROUPS", 1)
    limited = parse_events(cli("detect", input_directory / "site.model", input_directory / "today.log"))
    assert sum(alert["rnn_adv"]["count"] for alert in limited) == sum(alert["rnn_adv"]["count"] for alert in expected)


def test_all_gives_every_flow_with_suricatas_own_id(cli, site, input_directory, tmp_path):
    (tmp_path / "eve.json").write_bytes(build_eve_log())
    lines = parse_events(cli("detect", input_directory / "site.model", tmp_path / "eve.json", "--all"))
    assert [line["flow_id"] for line in lines] == [2**52 + number for number in range(6)]
    assert (lines[5]["icmp_type"], "src_port" in lines[5]) == (8, False)
    assert [line["event_type"] == "alert" for line in lines] == site.detect(tmp_path / "eve.json")["alert"].to_list()


def test_the_table_shows_groups_with_their_reasons(cli, site, input_directory):
    result = cli("detect", input_directory / "site.model", input_directory / "today.log", "--format", "table")
    assert result.out.split()[:4] == ["priority", "behavior", "first", "seen"]
    assert any("10.0.1.66" in line and "(usual " in line for line in result.out.splitlines())
    assert "900 records" in result.err


@given(
    st.sampled_from([4, 6]).flatmap(lambda v: st.tuples(*[st.ip_addresses(v=v).map(str)] * 2)),
    st.integers(0, 140),
    st.integers(0, 255),
    st.sampled_from([1, 6, 17, 47, 58, 132]),
)
def test_community_ids_agree_with_the_reference_library(hosts, first, second, protocol):
    ports = (first, second) if protocol != 47 else (None, None)
    assert compute_community_id(hosts[0], first, hosts[1], second, protocol) == communityid.CommunityID().calc(
        communityid.FlowTuple(protocol, *hosts, *ports)
    )


def test_suppressed_alerts_are_counted(cli, site, input_directory, tmp_path):
    (tmp_path / "allow").write_text("src 10.0.1.66")
    scanning = site.detect(input_directory / "today.log").filter("alert", src_ip="10.0.1.66")
    result = cli("detect", input_directory / "site.model", input_directory / "today.log", "--allow", tmp_path / "allow")
    assert f"{len(scanning)} suppressed" in result.err
    assert "10.0.1.66" not in result.out
    cli(
        "detect",
        input_directory / "site.model",
        input_directory / "today.log",
        "--allow",
        tmp_path / "allow",
        "--all",
        "-o",
        tmp_path / "all.csv",
    )
    assert pl.read_csv(tmp_path / "all.csv").filter("suppressed", ~pl.col("alert"))["row"].equals(scanning["row"])


def test_bad_files_and_lines_cost_no_other_record(cli, site, input_directory, tmp_path):
    lines = (input_directory / "yesterday.log").read_bytes().splitlines(keepends=True)
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b"".join(lines))[:-5000])
    (tmp_path / "empty").touch()
    (tmp_path / "long").write_bytes(b"".join([*lines[:10], b"x" * 9_000_000 + b"\n", *lines[10:15]]))
    logs = [tmp_path / name for name in ("cut.gz", "empty", "long")]
    result = cli("detect", input_directory / "site.model", *logs, "--all", "-o", tmp_path / "out.csv")
    written = pl.read_csv(tmp_path / "out.csv", infer_schema_length=None)
    assert result.status == 2
    assert all(words in result.err for words in ("cut.gz: cannot be read past", "is empty", "line 11 is longer"))
    assert written.filter(file=str(logs[0])).height > 5000
    assert written.filter(file=str(logs[2]))["problem"].is_null().to_list() == [True] * 5 + [False] + [True] * 5

"""Flows that the flow model alerts on: part of an incident, or a finding of their own if a host has many."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import polars as pl

from rnn_adv.addresses import parse_addresses
from rnn_adv.alerts.findings import (
    Finding,
    build_evidence,
    compute_magnitude,
    describe_activity,
    format_address,
    format_example,
)
from rnn_adv.behavior.entities import get_only_value
from rnn_adv.behavior.rows import CONNECTION_ROWS
from rnn_adv.behavior.store import CONNECTIONS
from rnn_adv.behavior.window import INBOUND, OUTBOUND, Window
from rnn_adv.datasets.flows import FLOWS

# From a frame with `row` and `values` to the same with `reasons`.
type ExplainFlows = Callable[[pl.DataFrame], pl.DataFrame]

MAX_ANOMALY_FINDINGS = 3  # for each window; the other hosts' anomalous flows are counted only
FLOW_COLUMNS: dict[str, Any] = {
    "score": pl.Float64,
    "prediction": pl.String,
    "values": pl.Array(pl.Float32, len(FLOWS.fields)),
}
ANOMALIES = replace(
    CONNECTIONS,
    schema=pl.Schema({**CONNECTION_ROWS, **FLOW_COLUMNS}),
    capacity=100_000,
    unmerged_per_hour=1,
    merged={},
    top_columns=(*FLOW_COLUMNS, "row", "file", "source_port", "flow_ids"),
)
_DRIFT = 5  # traffic on another day exceeds the false-alarm rate by about this factor
_MIN_SURPRISE = 10  # nats
_CONTEXT_SECONDS = 120  # a flow's fields count the flows of the minutes around it
_SOURCE_WIDE = ("port_scan", "host_sweep", "brute_force", "dns_tunnel")  # these make all of a host's flows unusual


def _remove_folded(anomalies: pl.DataFrame, findings: list[Finding]) -> pl.DataFrame:
    """Drop the flows between a finding's own hosts, and those whose context it changes."""
    if not findings:
        return anomalies
    spans = pl.DataFrame(
        {
            "source": parse_addresses(pl.Series([finding.source for finding in findings])),
            "peer": parse_addresses(pl.Series([finding.peer for finding in findings], dtype=pl.String)),
            "start": [finding.first_seen - _CONTEXT_SECONDS for finding in findings],
            "end": [finding.last_seen + _CONTEXT_SECONDS for finding in findings],
            "is_wide": [finding.behavior in _SOURCE_WIDE for finding in findings],
        }
    )
    anomalies = anomalies.join(spans, ["source", "peer"], "anti").sort("time")
    # By start, with the latest end so far: a flow lies in some span exactly if it lies before that end.
    wide = spans.filter("is_wide").sort("start").select("source", "start", pl.col("end").cum_max().over("source"))
    joined = anomalies.join_asof(wide, left_on="time", right_on="start", by="source", check_sortedness=False)
    return anomalies.filter((joined["time"] > joined["end"]).fill_null(True))


def compute_anomaly_priority(size: float) -> float:
    """Return a priority above background scanning and below any behavior, for a `size` of about 1 or more."""
    return 10 + 18 * compute_magnitude(size, 1)


def _compute_surprise(count: int, expected: float) -> float:
    """Return the Chernoff bound on -log P(X >= count) for a Poisson X with mean `expected`."""
    return count * math.log(count / expected) - count + expected if count > expected else 0.0


def list_anomaly_findings(
    window: Window, anomalies: pl.DataFrame, findings: list[Finding], false_alarms: float, explain: ExplainFlows
) -> list[Finding]:
    """Return a finding for each home host with far more anomalous flows than the rate `false_alarms` accounts for.

    `anomalies` are the window's rows of `ANOMALIES`. Those that belong to one of `findings` do not count.
    """
    is_inbound = window.home.match_addresses("peer") & ~window.home.match_addresses("source")

    def add_entities(rows: pl.DataFrame) -> pl.DataFrame:
        rows = rows.with_columns(host=pl.when("is_inbound").then("peer").otherwise("source"))
        return rows.with_columns(entity=pl.struct("is_inbound", "host").hash())

    anomalies = add_entities(_remove_folded(anomalies, findings).with_columns(is_inbound=is_inbound))
    if any(finding.direction == INBOUND for finding in findings):  # the summary of background scanning covers them
        anomalies = anomalies.filter(~pl.col("is_inbound"))
    if not len(anomalies):
        return []
    totals = add_entities(window.services.with_columns(is_inbound=pl.col("direction") == INBOUND))
    hosts = anomalies.group_by("entity").agg(
        pl.col("is_inbound", "host").first(), pl.col("count").sum(), *map(get_only_value, ("peer", "protocol", "port"))
    )
    hosts = hosts.join(totals.group_by("entity").agg(total=pl.col("count").sum()), "entity", "left").sort(
        "host", "is_inbound"
    )
    hosts = hosts.with_columns(total=pl.max_horizontal("total", "count"))  # `total` lacks multicast and evicted flows
    candidates = [
        host | {"surprise": surprise}
        for host in hosts.iter_rows(named=True)
        if (surprise := _compute_surprise(host["count"], min(_DRIFT * false_alarms, 0.5) * host["total"]))
        >= _MIN_SURPRISE
    ]
    candidates.sort(key=lambda host: (host["is_inbound"], -host["surprise"]))
    return [
        _build_finding(host, anomalies.filter(entity=host["entity"]), false_alarms, explain)
        for host in candidates[:MAX_ANOMALY_FINDINGS]
    ]


def _build_finding(host: dict[str, Any], rows: pl.DataFrame, false_alarms: float, explain: ExplainFlows) -> Finding:
    top = explain(rows.sort("score", "time", "source_port", descending=True).head(1)).row(0, named=True)
    example = format_example(top) | {"prediction": top["prediction"], "reasons": top["reasons"]}
    reasons = "; ".join(f"{reason['field']} {reason['value']} (usual {reason['usual']})" for reason in top["reasons"])
    activity: dict[str, Any] = describe_activity(rows)[host["entity"]] | {"example": example}
    return Finding(
        behavior="flow_anomaly",
        score=top["score"],
        priority=compute_anomaly_priority(host["surprise"] / _MIN_SURPRISE),
        direction=INBOUND if host["is_inbound"] else OUTBOUND,
        source=example["source"],
        peer=format_address(host["peer"]),
        protocol=host["protocol"],
        port=host["port"],
        summary=f"{host['count']:,} of {host['total']:,} flows are anomalous. The most anomalous: {reasons}.",
        evidence=[build_evidence("anomalous_flows", host["count"], baseline=false_alarms * host["total"])],
        size=host["count"],
        **activity,
    )

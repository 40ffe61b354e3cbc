"""Incidents and groups of flow alerts as lines of output, which have the same columns."""

from typing import Any

import polars as pl

from rnn_adv.alerts.anomalies import compute_anomaly_priority
from rnn_adv.alerts.folding import Incident, build_timeline, count_events, describe_incident
from rnn_adv.alerts.formats import format_reasons
from rnn_adv.alerts.incidents import INCIDENT_SCHEMA
from rnn_adv.sensors.events import TIME
from rnn_adv.sensors.protocols import ICMP, ICMPV6

REASONS = pl.List(pl.Struct({"field": pl.String, "value": pl.String, "usual": pl.String}))
_FLOW_SCHEMA: dict[str, Any] = {
    "row": pl.Int64, "prediction": pl.String, "score": pl.Float64, "alert": pl.Boolean, "time": TIME,
    "src_ip": pl.String, "src_port": pl.Int32, "dest_ip": pl.String, "dest_port": pl.Int32, "protocol": pl.Int32,
    "flow_id": pl.String, "community_id": pl.String, "file": pl.String, "group": pl.Int64, "count": pl.Int64,
    "first_seen": TIME, "last_seen": TIME, "reasons": REASONS, "total": pl.Int64,
}  # fmt: skip
LINE_SCHEMA = pl.Schema(_FLOW_SCHEMA | dict(INCIDENT_SCHEMA))
_REASON_COUNT = 3
_MAIN_SERVICE_SHARE = 0.9  # of the connections to a peer, from which their port is the incident's


def _to_microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def _format_number(value: float | None) -> str:
    return "none" if value is None else f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _build_flow_keys(incident: Incident, file_names: list[str]) -> dict[str, Any]:
    """Return the keys that identify one of the incident's flows. Those of several peers or ports are left out."""
    example = incident.top.example
    peer, protocol, port = (incident.get_only_value(name) for name in ("peer", "protocol", "port"))
    if peer and count_events(incident.top) >= _MAIN_SERVICE_SHARE * sum(map(count_events, incident.findings)):
        protocol, port = incident.top.protocol, incident.top.port
    is_one_service = None not in (peer, port) and (peer, port) == (example.get("peer"), example.get("port"))
    source_port = example.get("source_port") if is_one_service else None
    ports = (port, source_port) if protocol in (ICMP, ICMPV6) else (source_port, port)
    keys = dict(zip(("src_port", "dest_port"), ports, strict=True)) | {"dest_ip": peer, "protocol": protocol}
    if example.get("row") is not None:
        keys |= {"row": example["row"], "file": file_names[example["file"]], "flow_id": example["flow_id"]}
        keys["community_id"] = example["community_id"]
    return keys


def _build_line(incident: Incident, file_names: list[str]) -> dict[str, Any]:
    top, (summary, evidence) = incident.top, describe_incident(incident)
    first_seen, count = (
        _to_microseconds(min(incident.list_values("first_seen"))),
        sum(map(count_events, incident.findings)),
    )
    reasons = [
        {"field": item["field"], "value": _format_number(item["value"]), "usual": _format_number(item["baseline"])}
        for item in evidence[:_REASON_COUNT]
    ]
    timeline = [
        {"start": _to_microseconds(start), "end": _to_microseconds(end), "count": bin_count}
        for start, end, bin_count in build_timeline(incident.findings)
    ]
    return _build_flow_keys(incident, file_names) | {
        "id": incident.id,
        "group": int(incident.id[:12], 16),
        "behavior": top.behavior,
        "prediction": top.example.get("prediction", top.behavior),
        "priority": incident.priority,
        "score": top.score,
        "alert": True,
        "src_ip": top.source,
        "domain": incident.get_only_value("domain"),
        "time": first_seen,
        "first_seen": first_seen,
        "last_seen": _to_microseconds(max(incident.list_values("last_seen"))),
        "count": count,
        "total": count,
        "summary": summary,
        "reasons": top.example.get("reasons", reasons),
        "evidence": evidence,
        "timeline": timeline,
        "intervals": [dict(zip(("start", "end", "count"), entry, strict=True)) for entry in top.intervals or ()]
        or None,
    }


def build_incident_lines(incidents: list[Incident], file_names: list[str]) -> pl.DataFrame:
    """Return a line of `LINE_SCHEMA` for each of `incidents`. Their rows' `file` indexes `file_names`."""
    return pl.DataFrame([_build_line(incident, file_names) for incident in incidents], LINE_SCHEMA)


def build_group_lines(groups: pl.DataFrame, threshold: float) -> pl.DataFrame:
    """Return explained groups of flow alerts as lines of `LINE_SCHEMA`, each a `flow_anomaly`."""
    sizes = groups["total"] * (groups["score"] - threshold).fill_nan(1).clip(0)
    evidence = pl.struct(field=pl.lit("anomalous_flows"), value="total", unit=pl.lit(""), baseline=None)
    lines = groups.with_columns(
        id=pl.col("group"),
        behavior=pl.lit("flow_anomaly"),
        priority=pl.Series(map(compute_anomaly_priority, sizes), dtype=pl.Float64),
        summary=format_reasons(pl.col("reasons")),
        evidence=pl.concat_list(evidence),
        timeline=pl.concat_list(
            pl.struct(start="first_seen", end=pl.col("last_seen") + pl.duration(seconds=1), count="total")
        ),
    )
    return lines.select(
        (pl.col(name) if name in lines.columns else pl.lit(None)).cast(dtype).alias(name)
        for name, dtype in LINE_SCHEMA.items()
    )

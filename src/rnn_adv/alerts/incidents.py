"""The frame of incidents that the output formats, the allow-list and the triage page consume."""

from typing import Any

import polars as pl

from rnn_adv.sensors.events import TIME

BEHAVIORS = (
    "beacon", "port_scan", "host_sweep", "brute_force", "exfiltration", "long_connection", "dns_tunnel",
    "indicator_match", "flow_anomaly",
)  # fmt: skip

# `baseline` is the typical value in the training logs, or null where there is none.
EVIDENCE = pl.List(pl.Struct({"field": pl.String, "value": pl.Float64, "unit": pl.String, "baseline": pl.Float64}))
# Non-empty bins only. Each covers [start, end).
TIMELINE = pl.List(pl.Struct({"start": TIME, "end": TIME, "count": pl.Int64}))
INTERVAL_HISTOGRAM = pl.List(pl.Struct({"start": pl.Float64, "end": pl.Float64, "count": pl.Int64}))  # seconds

_COLUMNS: dict[str, Any] = {
    "id": pl.String,  # stable while the incident grows
    "behavior": pl.String,  # one of BEHAVIORS
    "priority": pl.Float64,  # 0 to 100
    "score": pl.Float64,
    "src_ip": pl.String,  # of a summary of many sources, the most active one
    "dest_ip": pl.String,  # null unless there is one peer
    "dest_port": pl.Int32,  # null unless there is one port
    "protocol": pl.Int32,  # null unless there is one protocol
    "domain": pl.String,
    "first_seen": TIME,
    "last_seen": TIME,
    "count": pl.Int64,  # connections, or DNS queries
    "summary": pl.String,  # one sentence
    "evidence": EVIDENCE,
    "timeline": TIMELINE,
    "intervals": INTERVAL_HISTOGRAM,  # null where the intervals between connections say nothing
}
INCIDENT_SCHEMA = pl.Schema(_COLUMNS)

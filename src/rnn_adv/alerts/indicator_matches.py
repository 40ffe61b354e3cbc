"""Connections, DNS queries and TLS server names that match an indicator, as findings."""

from dataclasses import replace

import polars as pl

from rnn_adv.alerts.findings import Finding, build_evidence, compute_magnitude, describe_activity, format_address
from rnn_adv.alerts.indicators import Indicators
from rnn_adv.behavior.entities import get_only_value
from rnn_adv.behavior.home import HomeNetworks
from rnn_adv.behavior.rows import CONNECTION_ROWS, build_connection_rows
from rnn_adv.behavior.store import CONNECTIONS
from rnn_adv.behavior.window import INBOUND, OUTBOUND
from rnn_adv.sensors.events import CONNECTION_SCHEMA, Events
from rnn_adv.sensors.protocols import TCP, UDP

MATCHES = replace(
    CONNECTIONS,
    schema=pl.Schema(
        {**CONNECTION_ROWS, "indicator": pl.String(), "name": pl.String(), "is_listed_source": pl.Boolean()}
    ),
    keys=("source", "indicator", "peer", "protocol", "port"),
    capacity=100_000,
    unmerged_per_hour=1,
)
_MIN_PRIORITY = {OUTBOUND: 80.0, INBOUND: 40.0}
_PRIORITY_RANGE = 20.0


def _convert_named_events(events: pl.DataFrame, name: str, protocol: int, indicators: Indicators) -> pl.DataFrame:
    """Return the `events` whose column `name` matches, with the columns of a connection."""
    matches = events.with_columns(indicator=indicators.match_names(events[name]), name=name).drop_nulls("indicator")
    defaults = dict.fromkeys(("duration", "orig_ip_bytes", "resp_ip_bytes"), 0.0) | {"protocol": protocol}
    matches = matches.with_columns(**defaults, state=pl.lit("answered", CONNECTION_SCHEMA["state"]))
    return pl.concat([CONNECTION_SCHEMA.to_frame(), matches], how="diagonal_relaxed")


def build_match_rows(events: Events, indicators: Indicators, file_index: int) -> pl.DataFrame:
    """Return rows of `MATCHES` for the `events` that match `indicators`. A connection may match at both ends."""
    connections = events.connections
    parts = [
        connections.with_columns(
            indicator=indicators.match_addresses(connections[end]), is_listed_source=end == "src_ip"
        ).drop_nulls("indicator")
        for end in ("src_ip", "dest_ip")
    ]
    parts.append(_convert_named_events(events.dns.filter("is_query"), "query", UDP, indicators))
    parts.append(_convert_named_events(events.tls, "server_name", TCP, indicators))
    matches = pl.concat(parts, how="diagonal_relaxed")
    extra = {
        "indicator": pl.col("indicator") + "",
        "name": pl.col("name") + "",
        "is_listed_source": pl.col("is_listed_source").fill_null(False),
    }
    return build_connection_rows(matches, file_index, extra)


def list_indicator_findings(matches: pl.DataFrame, home: HomeNetworks) -> list[Finding]:
    """Return a finding for each source and indicator in `matches`, rows of `MATCHES`."""
    if not len(matches):
        return []
    is_inbound = pl.col("is_listed_source") & ~home.match_addresses("source")
    matches = matches.with_columns(entity=pl.struct("source", "indicator").hash(), is_inbound=is_inbound)
    # The peer of a lookup is the resolver; where the host also connected, that says more.
    is_shown = (pl.col("port") != 53) | (pl.col("port") == 53).all().over("entity")
    peers = matches.filter(is_shown).group_by("entity").agg(map(get_only_value, ("peer", "protocol", "port")))
    groups = matches.group_by("entity").agg(
        pl.col("source", "indicator").first(), pl.col("name").min(), pl.col("is_inbound").all(),
        pl.col("count", "failed", "sent", "received").sum(),
    )  # fmt: skip
    activity, findings = describe_activity(matches), []
    for group in groups.join(peers, "entity").iter_rows(named=True):
        direction, count = INBOUND if group["is_inbound"] else OUTBOUND, group["count"]
        subject = "lookup(s) or TLS session(s)" if group["name"] else "connection(s)"
        volumes = () if group["name"] else ("sent", "received")
        findings.append(
            Finding(
                behavior="indicator_match",
                score=0.0,
                priority=_MIN_PRIORITY[direction] + _PRIORITY_RANGE * compute_magnitude(count - group["failed"] / 2, 1),
                direction=direction,
                source=str(format_address(group["source"])),
                peer=format_address(group["peer"]),
                protocol=group["protocol"],
                port=group["port"],
                domain=group["name"],
                indicator=group["indicator"],
                summary=f"{count:,} {subject} match the indicator {group['indicator']}.",
                evidence=[
                    build_evidence("matches", count),
                    *(build_evidence(f"bytes_{name}", group[name], "B") for name in volumes),
                ],
                size=count,
                failed_share=group["failed"] / count,
                **activity[group["entity"]],
            )
        )
    return findings

"""Compact rows of the events that behavior aggregates need. A row with `count` above 1 stands for merged events."""

from collections.abc import Mapping
from functools import cache

import polars as pl
from publicsuffixlist import PublicSuffixList

from rnn_adv.addresses import ADDRESS, parse_addresses
from rnn_adv.datasets.flows import FAILED_STATES
from rnn_adv.sensors.protocols import ICMP, ICMPV6

DAY = 86_400  # seconds

_COMMON = {"source": ADDRESS, "peer": ADDRESS, "day": pl.Int32, "time": pl.Float64, "count": pl.UInt32}
CONNECTION_ROWS = pl.Schema(
    _COMMON
    | {
        "protocol": pl.UInt8,
        "port": pl.UInt16,  # for ICMP, the type
        "duration": pl.Float32,
        "failed": pl.UInt32,
        "partial": pl.UInt32,
        "sent": pl.Float64,
        "received": pl.Float64,
        "source_is_local": pl.Boolean,
        "peer_is_local": pl.Boolean,
        "file": pl.UInt32,
        "row": pl.UInt32,
        "source_port": pl.UInt16,
        "flow_ids": pl.String,  # the sensor's flow id and Community ID, separated by a tab
    }
)
QUERY_ROWS = pl.Schema(_COMMON | {"domain": pl.String, "subdomain": pl.String, "unusual": pl.UInt32})
NAME_ROWS = pl.Schema(_COMMON | {"name": pl.String, "is_tls": pl.Boolean})

_ORDINARY_QUERY_TYPES = ("A", "AAAA", "PTR", "HTTPS", "SVCB", "SOA", "NS", "DS", "DNSKEY")
_NETBIOS_PORT = 137
# Reverse lookups go to whoever owns the address, and `.local` never leaves the link.
_UNROUTED_NAME = r"^(\d{1,3}\.){1,4}in-addr\.arpa$|^([0-9a-f]\.){1,32}ip6\.arpa$|\.local$"


@cache
def _load_suffix_list() -> PublicSuffixList:
    return PublicSuffixList()


def find_registered_domains(names: pl.Series) -> pl.Series:
    """Return the registered domain of each lower-case name by the Public Suffix List, or null for a bare suffix."""
    tails = names.str.extract(r"((?:[^.]+\.){0,6}[^.]+)$")  # no rule has more than six labels
    distinct = tails.drop_nulls().unique()
    domains = (
        pl.Series(map(_load_suffix_list().privatesuffix, distinct), dtype=pl.String) if len(distinct) else distinct
    )
    return domains.gather(tails.cast(pl.Enum(distinct)).to_physical())


def _get_seconds() -> pl.Expr:
    return pl.col("time").dt.epoch("us") / 1e6


def _select_rows(events: pl.DataFrame, schema: pl.Schema, peer: str = "dest_ip", /, **columns: pl.Expr) -> pl.DataFrame:
    defaults = {
        "source": pl.lit(parse_addresses(events["src_ip"])),
        "peer": pl.lit(parse_addresses(events[peer])),
        "day": _get_seconds() // DAY,
        "time": _get_seconds(),
        "count": pl.lit(1),
    }
    rows = events.select(**dict.fromkeys(schema) | defaults | columns).cast(schema)
    return rows.drop_nulls(["source", "peer"])


def build_connection_rows(
    connections: pl.DataFrame, file_index: int = 0, extra_columns: Mapping[str, pl.Expr] | None = None
) -> pl.DataFrame:
    """Convert a frame of `CONNECTION_SCHEMA` to `CONNECTION_ROWS`, followed by `extra_columns`."""
    is_icmp = pl.col("protocol").is_in((ICMP, ICMPV6))
    duration = pl.col("duration").clip(0, 366 * DAY)
    return _select_rows(
        connections,
        CONNECTION_ROWS,
        day=(_get_seconds() + duration) // DAY,  # a sensor logs a connection when it ends
        protocol=pl.col("protocol"),
        port=pl.when(is_icmp).then("src_port").otherwise("dest_port"),
        duration=duration,
        failed=pl.col("state").to_physical() < FAILED_STATES,
        partial=pl.col("state") == "partial",
        sent=pl.col("orig_ip_bytes"),
        received=pl.col("resp_ip_bytes"),
        source_is_local=pl.col("local_orig").fill_null(False),
        peer_is_local=pl.col("local_resp").fill_null(False),
        file=pl.lit(file_index),
        row=pl.col("row"),
        source_port=pl.when(is_icmp).then("dest_port").otherwise("src_port"),
        flow_ids=pl.col("flow_id").fill_null("") + "\t" + pl.col("community_id").fill_null(""),
        **extra_columns or {},
    )


def merge_open_connections(finished: pl.DataFrame, snapshots: pl.DataFrame) -> pl.DataFrame:
    """Return the connection rows `finished`, and the last of `snapshots` of each connection that is not among them."""
    if not len(snapshots):
        return finished
    keys = ["source", "peer", "port", "source_port", "time"]
    latest = snapshots.sort("duration", "sent").unique(keys, keep="last")
    ended = finished.filter(pl.col("duration") >= snapshots["duration"].min())
    return pl.concat([finished, latest.join(ended, keys, "anti")], rechunk=False)


def build_query_rows(dns: pl.DataFrame) -> pl.DataFrame:
    """Convert the queries in a frame of `DNS_SCHEMA` that can reach a domain's own server to `QUERY_ROWS`."""
    name = pl.col("query").str.to_lowercase()
    queries = dns.filter("is_query", pl.col("dest_port").ne_missing(_NETBIOS_PORT), ~name.str.contains(_UNROUTED_NAME))
    queries = queries.with_columns(name, domain=find_registered_domains(queries["query"].str.to_lowercase()))
    return _select_rows(
        queries.drop_nulls("domain"),
        QUERY_ROWS,
        domain=pl.col("domain") + "",  # a copy, so that the block of the log can be freed
        subdomain=pl.col("query").str.strip_suffix(pl.col("domain")).str.strip_suffix(".") + "",
        unusual=~pl.col("query_type").fill_null("A").is_in(_ORDINARY_QUERY_TYPES),
    )


def build_name_rows(dns: pl.DataFrame, tls: pl.DataFrame) -> pl.DataFrame:
    """Return `NAME_ROWS`: the name under which each source knows each peer, from DNS answers and TLS server names."""
    answers = dns.filter(pl.col("answers").list.len() > 0).explode("answers")
    parts = (
        _select_rows(answers, NAME_ROWS, "answers", name=pl.col("query").str.to_lowercase(), is_tls=pl.lit(False)),
        _select_rows(tls, NAME_ROWS, name=pl.col("server_name").str.to_lowercase(), is_tls=pl.lit(True)),
    )
    return pl.concat(parts).filter(
        pl.col("name").str.contains(r"\.[^.]*[a-z]")
    )  # a client may send an address as the name

"""Rows as records in Zeek's columns, which every command reads like a log."""

import polars as pl

from rnn_adv.addresses import format_addresses
from rnn_adv.sensors.protocols import ICMP, ICMPV6, TCP, UDP

_QUERY_OVERHEAD = 47  # bytes of IP, UDP and DNS headers around a name
_PACKET_BYTES, _HEADER_BYTES = 1500, 60
_HANDSHAKE_PACKETS = 4  # of each side of a TCP connection
_CLIENT_PORT, _DNS_PORT = 49_152, 53


def _select_endpoints(rows: pl.DataFrame, source_port: pl.Expr, port: pl.Expr) -> dict[str, pl.Expr]:
    source, peer = (pl.lit(format_addresses(rows[name])) for name in ("source", "peer"))
    return {"ts": pl.col("time"), "id.orig_h": source, "id.orig_p": source_port, "id.resp_h": peer, "id.resp_p": port}


def build_conn_records(rows: pl.DataFrame) -> pl.DataFrame:
    """Return a conn.log record for each connection row. Rows have no packet counts, so those follow from the sizes."""
    is_icmp, is_tcp = pl.col("protocol").is_in((ICMP, ICMPV6)), pl.col("protocol") == TCP
    ports = (
        pl.when(is_icmp).then(first).otherwise(second)
        for first, second in (("port", "source_port"), ("source_port", "port"))
    )
    is_failed = pl.col("failed") > 0
    state = pl.when(is_failed & (pl.col("received") > 0)).then(pl.lit("REJ")).when(is_failed).then(pl.lit("S0"))
    columns: dict[str, pl.Expr] = {}
    for side, name in (("orig", "sent"), ("resp", "received")):
        size = pl.col(name).round()
        packets = (size / _PACKET_BYTES).ceil() + (size // _HEADER_BYTES - 1).clip(0, _HANDSHAKE_PACKETS) * is_tcp
        columns |= {f"{side}_pkts": packets.cast(pl.Int64), f"{side}_ip_bytes": size.cast(pl.Int64)}
    return rows.select(
        **_select_endpoints(rows, *ports),
        proto=pl.col("protocol").replace_strict(
            {ICMP: "icmp", ICMPV6: "icmp", TCP: "tcp", UDP: "udp"}, default=pl.col("protocol").cast(pl.String)
        ),
        duration=pl.col("duration").cast(pl.Float64),
        conn_state=state.when(pl.col("partial") > 0).then(pl.lit("OTH")).otherwise(pl.lit("SF")),
        **columns,
    ).sort("ts")


def _get_query_name() -> pl.Expr:
    return (pl.col("subdomain") + "." + pl.col("domain")).str.strip_prefix(".")


def build_dns_records(queries: pl.DataFrame) -> pl.DataFrame:
    """Return a dns.log record for each query row."""
    return queries.select(
        **_select_endpoints(queries, pl.lit(_CLIENT_PORT), pl.lit(_DNS_PORT)),
        proto=pl.lit("udp"),
        query=_get_query_name(),
        qtype_name=pl.when(pl.col("unusual") > 0).then(pl.lit("TXT")).otherwise(pl.lit("A")),
    ).sort("ts")


def build_query_flows(queries: pl.DataFrame) -> pl.DataFrame:
    """Return the conn.log records of the UDP flows that query rows imply."""
    size = _QUERY_OVERHEAD + _get_query_name().str.len_bytes()
    constants = {
        "protocol": UDP,
        "port": _DNS_PORT,
        "source_port": _CLIENT_PORT,
        "duration": 0.02,
        "failed": 0,
        "partial": 0,
    }
    return build_conn_records(queries.with_columns(**constants, sent=size.cast(pl.Float64), received=2.0 * size))

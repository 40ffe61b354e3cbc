"""Simulated Zeek logs of a small office, on addresses and names reserved for documentation and private use."""

import base64
from typing import Any

import numpy as np
import polars as pl

from rnn_adv.arrays import Array

_START = 1_767_258_000  # 2026-01-01 09:00 UTC
_HOUR, _DAY = 3600, 86_400
_DAILY_FLOW_COUNT = 20_000
# Share, protocol, port, server network, number of servers, typical seconds, packets sent and received, packet sizes.
_TRAFFIC = (
    (0.45, "udp", 53, "10.0.0.", 2, 0.02, 1, 1, 70, 130),
    (0.38, "tcp", 443, "198.51.100.", 60, 4.0, 18, 24, 160, 900),
    (0.08, "tcp", 80, "203.0.113.", 20, 0.8, 7, 7, 110, 700),
    (0.05, "tcp", 445, "10.0.0.", 1, 20.0, 40, 36, 240, 400),
    (0.04, "udp", 123, "203.0.113.", 3, 0.03, 1, 1, 76, 76),
)
_ENDPOINT_TYPES = {
    "ts": "time", "uid": "string", "id.orig_h": "addr", "id.orig_p": "port", "id.resp_h": "addr", "id.resp_p": "port",
    "proto": "enum",
}  # fmt: skip
_COUNTERS = ("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes")
_FIELD_TYPES = {
    "conn": _ENDPOINT_TYPES | {"duration": "interval", "conn_state": "string"} | dict.fromkeys(_COUNTERS, "count"),
    "dns": _ENDPOINT_TYPES | {"query": "string", "qtype_name": "string", "answers": "vector[string]"},
}


def _number_names(prefix: str, numbers: Array) -> pl.Series:
    return prefix + pl.Series(numbers).cast(pl.String)


def _build_flows(
    rng: np.random.Generator, offsets: Array, source: Any, peer: Any, port: Any, **columns: Any
) -> pl.DataFrame:
    """Return a flow for each of `offsets`, in seconds from the start. Each other argument is a scalar or a column."""
    endpoints = {"id.orig_h": source, "id.orig_p": rng.integers(32768, 61000, len(offsets)), "id.resp_h": peer}
    flows = pl.DataFrame(
        {"ts": _START + offsets, **endpoints, "id.resp_p": port, "proto": "tcp", "conn_state": "SF"} | columns
    )
    return flows.cast({"duration": pl.Float64, "id.resp_p": pl.Int64} | dict.fromkeys(_COUNTERS, pl.Int64))  # type: ignore[arg-type]


def _simulate_ordinary_flows(rng: np.random.Generator, flow_count: int, seconds: float) -> list[pl.DataFrame]:
    parts, counts = [], rng.multinomial(flow_count, [kind[0] for kind in _TRAFFIC])
    for count, kind in zip(counts, _TRAFFIC, strict=True):
        _, protocol, port, network, server_count, duration, sent, received, *sizes = kind
        length = rng.lognormal(0, 0.7 * (protocol == "tcp"), count)
        packets = [np.ceil(typical * length).astype(int) for typical in (sent, received)]
        ip_bytes = [
            (n * size * rng.uniform(0.8, 1.2, count)).astype(int) for n, size in zip(packets, sizes, strict=True)
        ]
        peers, offsets = (
            _number_names(network, rng.integers(2, 2 + server_count, count)),
            rng.uniform(0, seconds, count),
        )
        sources = _number_names("10.0.1.", rng.integers(10, 30, count))
        columns = dict(zip(_COUNTERS, (packets[0], ip_bytes[0], packets[1], ip_bytes[1]), strict=True))
        columns["duration"] = duration * rng.lognormal(0, 0.8, count)
        columns["conn_state"] = np.where((rng.random(count) < 0.06) & (protocol == "tcp"), "RSTO", "SF")
        parts.append(_build_flows(rng, offsets, sources, peers, port, proto=protocol, **columns))
    return parts


def _describe_exchange(duration: Any, sent: Any, received: Any) -> dict[str, Any]:
    """Return the duration and the counters of TCP connections that send and receive these IP bytes."""
    sizes = (sent // 1400 + 5, sent, received // 1400 + 5, received)
    return dict(zip(_COUNTERS, sizes, strict=True)) | {"duration": duration}


_REJECTED = dict(zip(_COUNTERS, (1, 60, 1, 40), strict=True)) | {"duration": 0.0004, "conn_state": "REJ"}


def _simulate_port_scan(rng: np.random.Generator, port_count: int, offset: float) -> pl.DataFrame:
    ports = rng.permutation(np.arange(1, port_count + 1))
    return _build_flows(rng, offset + np.arange(port_count) / 200, "10.0.1.66", "10.0.0.2", ports, **_REJECTED)


def _simulate_attacks(rng: np.random.Generator) -> list[pl.DataFrame]:
    """Return a beacon, a sweep, brute force, an upload, a long connection and a port scan."""
    check_ins = 0.5 * _HOUR + np.cumsum(rng.uniform(48, 72, 1300))
    check_in = _describe_exchange(0.4, rng.integers(900, 940, 1300), rng.integers(610, 650, 1300))
    attempt = _describe_exchange(2.1, rng.integers(2000, 2080, 400), rng.integers(2600, 2680, 400))
    upload, session = _describe_exchange(620, 740_000_000, 9_000_000), _describe_exchange(19 * _HOUR, 310_000, 190_000)
    targets = _number_names("10.0.2.", np.arange(1, 255))
    return [
        _build_flows(rng, check_ins, "10.0.1.17", "192.0.2.44", 443, **check_in),
        _build_flows(rng, 3 * _HOUR + np.arange(254) * 0.8, "10.0.1.17", targets, 445, **_REJECTED),
        _build_flows(rng, 5 * _HOUR + np.cumsum(rng.uniform(3, 5, 400)), "10.0.1.17", "10.0.0.9", 22, **attempt),
        _build_flows(rng, 17 * _HOUR + np.arange(3.0) * 900, "10.0.1.23", "192.0.2.201", 443, **upload),
        _build_flows(rng, np.array([2.0 * _HOUR]), "10.0.1.12", "192.0.2.130", 4444, **session),
        _simulate_port_scan(rng, 1000, 11 * _HOUR),
    ]


def _format_log(path: str, records: pl.DataFrame, seed: int) -> str:
    types = _FIELD_TYPES[path]
    records = records.with_columns(uid=_number_names(f"Csim{seed}x", np.arange(len(records)))).select(list(types))
    header = [
        "#separator \\x09",
        "#note\tsimulated by rnn-adv; no real traffic",
        f"#path\t{path}",
        "\t".join(["#fields", *types]),
        "\t".join(["#types", *types.values()]),
    ]
    return "\n".join(header) + "\n" + records.write_csv(separator="\t", include_header=False, float_precision=6)


def _sort_by_end(parts: list[pl.DataFrame]) -> pl.DataFrame:
    """Zeek logs a connection when it ends."""
    return pl.concat(parts, how="diagonal").sort(pl.col("ts") + pl.col("duration"))


def simulate_conn_log(flows: int, seed: int = 0, *, scan: int = 0, per_second: float = 2.0) -> str:
    """Return a conn.log of `flows` ordinary connections and, halfway through them, a scan of `scan` ports."""
    rng, seconds = np.random.default_rng(seed), flows / per_second
    parts = _simulate_ordinary_flows(rng, flows, seconds)
    if scan:
        parts.append(_simulate_port_scan(rng, scan, seconds / 2))
    return _format_log("conn", _sort_by_end(parts), seed)


def simulate_office_day(day_number: int, *, has_attacks: bool = False) -> dict[str, str]:
    """Return the `conn` and `dns` logs of a day, from 1. With `has_attacks`, it has one attack of each behavior."""
    rng = np.random.default_rng(day_number)
    parts = _simulate_ordinary_flows(rng, _DAILY_FLOW_COUNT, _DAY)
    servers = rng.integers(2, 62, len(parts[0]))
    names = {"query": _number_names("www.site", servers) + ".example", "answers": _number_names("198.51.100.", servers)}
    parts[0] = parts[0].with_columns(**names, qtype_name=pl.lit("A"))
    if has_attacks:
        labels = pl.Series([base64.b32encode(rng.bytes(35)).decode().lower() for _ in range(600)])
        tunnel = dict(zip(_COUNTERS, (1, 125, 1, 240), strict=True)) | {"duration": 0.09, "proto": "udp"}
        tunnel |= {"query": labels + ".t.tunnel.example", "qtype_name": "TXT", "answers": "-"}
        offsets = 7 * _HOUR + np.cumsum(rng.exponential(20, len(labels)))
        parts += [_build_flows(rng, offsets, "10.0.1.28", "10.0.0.2", 53, **tunnel), *_simulate_attacks(rng)]
    flows = _sort_by_end(parts).with_columns(pl.col("ts") + (day_number - 1) * _DAY)
    logs = {"conn": flows, "dns": flows.drop_nulls("query")}
    return {path: _format_log(path, records, day_number) for path, records in logs.items()}

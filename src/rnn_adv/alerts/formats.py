"""Alerts as CSV, as Suricata EVE JSON lines, and as a table for people."""

import base64
import hashlib
import io
import socket
import struct
import zlib
from datetime import UTC, datetime
from typing import BinaryIO

import polars as pl

from rnn_adv.alerts.summaries import PROTOCOL_NAMES
from rnn_adv.csv_output import write_rows
from rnn_adv.sensors.protocols import ICMP_COUNTERPARTS, ICMP_PAIRS
from rnn_adv.text import escape_control_characters

UNREADABLE = "unreadable"
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.6f%z"
_FIRST_SIGNATURE = 1_900_000  # within the range that is kept for local rules
_HIGH_PRIORITY, _LOW_PRIORITY = 75, 10  # the limits of Suricata's severities 1 and 3
_EXTRA_KEYS = (
    "id", "behavior", "priority", "domain", "summary", "evidence", "file", "row", "score", "reasons", "count", "total",
    "group", "suppressed", "problem",
)  # fmt: skip


def compute_community_id(
    source: str, source_port: int, destination: str, destination_port: int, protocol: int
) -> str | None:
    """Return version 1 with seed 0, or None if an address is malformed. For ICMP the ports are type and code."""
    family, is_two_way = socket.AF_INET6 if ":" in source else socket.AF_INET, True
    if protocol in ICMP_PAIRS:
        is_two_way = (protocol, source_port) in ICMP_COUNTERPARTS
        destination_port = ICMP_COUNTERPARTS.get((protocol, source_port), destination_port)
    try:
        ends = [
            (socket.inet_pton(family, source), source_port),
            (socket.inet_pton(family, destination), destination_port),
        ]
    except OSError:
        return None
    (first, first_port), (second, second_port) = sorted(ends) if is_two_way else ends
    ports = struct.pack("!HH", first_port, second_port) if protocol in PROTOCOL_NAMES else b""
    digest = hashlib.sha1(b"\0\0" + first + second + bytes([protocol, 0]) + ports, usedforsecurity=False).digest()
    return "1:" + base64.b64encode(digest).decode()


def _get_protocol_name() -> pl.Expr:
    return pl.col("protocol").replace_strict(PROTOCOL_NAMES, default=pl.col("protocol").cast(pl.String))


def write_csv(lines: pl.DataFrame, stream: BinaryIO, header: bool) -> None:
    if "reasons" in lines.columns:
        lines = lines.with_columns(format_reasons(pl.col("reasons")))
    if "evidence" in lines.columns:
        item = pl.element().struct.field
        baseline = pl.format(" (baseline {})", item("baseline")).fill_null("")
        text = pl.format("{} {}{}{}", item("field"), item("value"), item("unit"), baseline)
        lines = lines.with_columns(pl.col("evidence").list.eval(text).list.join("; "))
    write_rows(lines, stream, header)


def _list_flow_keys(lines: pl.DataFrame) -> list[pl.Expr]:
    ends = lines.select("src_ip", "src_port", "dest_ip", "dest_port", "protocol", "community_id").iter_rows()
    identities = [
        known if known not in (None, "-") else compute_community_id(*flow) if None not in flow else None
        for *flow, known in ends
    ]
    is_icmp, numeric_id = pl.col("protocol").is_in(list(ICMP_PAIRS)), pl.col("flow_id").cast(pl.UInt64, strict=False)
    return [
        numeric_id.alias("flow_id"),  # Suricata's is a number, and SIEMs map it as one
        pl.when(numeric_id.is_null()).then("flow_id").alias("uid"),
        pl.col("src_ip"),
        pl.when(~is_icmp.fill_null(False)).then("src_port"),
        pl.col("dest_ip"),
        pl.when(~is_icmp.fill_null(False)).then("dest_port"),
        _get_protocol_name().alias("proto"),
        pl.when(is_icmp).then("src_port").alias("icmp_type"),
        pl.when(is_icmp).then("dest_port").alias("icmp_code"),
        pl.lit(pl.Series("community_id", identities, pl.String)),
    ]


def write_eve(lines: pl.DataFrame, stream: BinaryIO, header: bool = False) -> None:
    if not len(lines):
        return
    name, now = pl.col("prediction").cast(pl.String), pl.lit(datetime.now(UTC))
    signatures = {each: _FIRST_SIGNATURE + zlib.crc32(each.encode()) % 100_000 for each in lines["prediction"].unique()}
    priority = pl.col("priority") if "priority" in lines.columns else pl.lit(None, pl.Float64)
    alert = pl.struct(
        action=pl.lit("allowed"),
        gid=1,
        signature_id=name.replace_strict(signatures),
        rev=1,
        signature="RNN-ADV " + name,
        category=name,
        severity=pl.when(priority >= _HIGH_PRIORITY).then(1).when(priority < _LOW_PRIORITY).then(3).otherwise(2),
    )
    is_flow = "time" in lines.columns
    times = [
        pl.col(column).dt.to_string(_TIME_FORMAT) for column in ("first_seen", "last_seen") if column in lines.columns
    ]
    extra_keys = [key for key in _EXTRA_KEYS if key in lines.columns and lines[key].null_count() < len(lines)]
    events = lines.select(
        (pl.col("time").fill_null(now) if is_flow else now).dt.to_string(_TIME_FORMAT).alias("timestamp"),
        pl.when("alert").then(pl.lit("alert")).otherwise(pl.lit("rnn_adv")).alias("event_type"),
        *(_list_flow_keys(lines) if is_flow else ()),
        pl.when("alert").then(alert).alias("alert"),
        pl.struct(name.alias("class"), *extra_keys, *times).alias("rnn_adv"),
    )
    events.write_ndjson(buffer := io.BytesIO())
    data = buffer.getvalue()
    # EVE leaves out what does not apply. Inside a JSON string every quote is escaped, so this matches keys only.
    if b'":null' in data:
        data = pl.Series([data.decode()]).str.replace_all(r',"\w+":null', "").item().encode()
    stream.write(data)


type _TableColumn = tuple[str, pl.Expr, int]  # title, cells and width


def _list_incident_columns() -> list[_TableColumn]:
    is_tunnel = pl.col("behavior") == "dns_tunnel"
    named_peer = pl.col("dest_ip") + pl.format(" {}", "domain").fill_null("")
    destination = pl.when(is_tunnel).then("domain").otherwise(pl.coalesce(named_peer, "domain", pl.lit("several")))
    return [
        ("priority", pl.col("priority").round(1), 8),
        ("behavior", pl.coalesce("behavior", "prediction"), 15),
        ("first seen (UTC)", pl.col("first_seen").dt.to_string("%Y-%m-%d %H:%M"), 16),
        ("source", pl.col("src_ip"), 15),
        ("destination", pl.when(pl.col("problem").is_null()).then(destination), 25),
        ("count", pl.col("count"), 6),
        ("why", pl.coalesce("problem", "summary"), 0),
    ]


def _list_record_columns(lines: pl.DataFrame) -> list[_TableColumn]:
    columns = [("row", pl.col("row"), 8)]
    if "time" in lines.columns:
        columns = [
            ("time (UTC)", pl.col("time").dt.to_string("%Y-%m-%d %H:%M:%S"), 19),
            ("source", pl.col("src_ip"), 15),
            ("destination", pl.format("{} {}/{}", "dest_ip", "dest_port", _get_protocol_name().str.to_lowercase()), 25),
        ]
    columns += [("class", pl.col("prediction"), 10), ("score", pl.col("score").round(2), 7)]
    why = format_reasons(pl.col("reasons")) if "reasons" in lines.columns else pl.when("alert").then(pl.lit("alert"))
    columns.append(("why", pl.coalesce("problem", why), 0))
    if "file" in lines.columns:
        columns.insert(0, ("file", pl.col("file"), 20))
    return columns


def write_table(lines: pl.DataFrame, stream: BinaryIO, header: bool) -> None:
    """Write columns of fixed widths, so that lines which arrive one by one are still aligned."""
    columns = _list_incident_columns() if "priority" in lines.columns else _list_record_columns(lines)
    cells = (cell.cast(pl.String).fill_null("").str.pad_end(width) for _, cell, width in columns)
    text = lines.select(pl.concat_str(cells, separator="  ")).to_series().to_list()
    titles = ["  ".join(title.ljust(width) for title, _, width in columns)] * header
    stream.write("".join(escape_control_characters(line).rstrip() + "\n" for line in titles + text).encode())


WRITERS = {"csv": write_csv, "json": write_eve, "table": write_table}


def format_reasons(column: pl.Expr) -> pl.Expr:
    """Return text such as `src_ports 1000 (usual 2); state rejected (usual closed)`."""
    parts = (pl.element().struct.field(name) for name in ("field", "value", "usual"))
    return column.list.eval(pl.format("{} {} (usual {})", *parts)).list.join("; ")

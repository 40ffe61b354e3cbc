"""Zeek's conn, dns and ssl records as events. docs/sensors.md has the table of fields."""

import os
import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from rnn_adv.readers.zeek import PATH_COLUMN
from rnn_adv.sensors import protocols
from rnn_adv.sensors.addresses import select_addresses
from rnn_adv.sensors.events import CONNECTION_SCHEMA, DNS_SCHEMA, TLS_SCHEMA, build_frame
from rnn_adv.sensors.fields import FieldParser
from rnn_adv.sensors.log_format import LogFormat

TYPE_FIELDS = (PATH_COLUMN, "@stream", "_log_type")
_COUNTERS = ("orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes")
_ENDPOINTS = ("id.orig_h", "id.resp_h", "id.resp_p")
CONN_FIELDS = ("ts", *_ENDPOINTS, "id.orig_p", "proto", "duration", "conn_state", *_COUNTERS)
_STATES = {
    **dict.fromkeys(("s0", "sh", "rstos0"), protocols.UNANSWERED),
    "rej": protocols.REJECTED,
    **dict.fromkeys(("s1", "s2", "s3"), protocols.ANSWERED),
    "sf": protocols.CLOSED,
    **dict.fromkeys(("rsto", "rstr"), protocols.RESET),
    **dict.fromkeys(("oth", "shr", "rstrh"), protocols.PARTIAL),
}
# These logs hold snapshots of open connections, in the fields of conn.log, which has each of them again when it ends.
_SNAPSHOT_LOG = re.compile(r"(open_conn|conn_long|open_ssl)\b")


def is_event_section(path: str, field_names: Sequence[str]) -> bool:
    """Return whether a log with this `#path` and these `#fields` holds events."""
    return path in ZEEK.converters or "conn_state" in field_names


def _resolve_conn_types(fields: FieldParser, record_types: pl.Series) -> pl.Series:
    """Give connections that are logged under a site's own path, such as `conn-dmz`, the type `conn` or `open_conn`."""
    if (record_types == "conn").all():
        return record_types
    is_connection = pl.Series(fields.has_value("conn_state"))
    is_snapshot = pl.lit(record_types).str.contains("(?:^|[^a-z])(?:open|long)")
    resolved = pl.when(is_snapshot).then(pl.lit("open_conn")).otherwise(pl.lit("conn"))
    return pl.select(pl.when(is_connection).then(resolved).otherwise(record_types)).to_series()


def _classify_records(fields: FieldParser) -> pl.Series:
    """Take the type that a record states. Without one, as in Zeek's default JSON, its fields decide."""
    stated = [fields.parse_text(name) for name in TYPE_FIELDS if fields.has_value(name).any()]
    if complete := [column for column in stated if not column.has_nulls()]:
        return _resolve_conn_types(fields, complete[0])
    snapshot = _SNAPSHOT_LOG.match(os.path.basename(fields.source))
    names = pl.Series([snapshot[0] if snapshot else name for name in ("conn", "dns", "ssl")] + ["other", None])
    conditions = [
        fields.has_value("conn_state", *_COUNTERS),
        fields.has_value("query", "qtype_name"),
        fields.has_value("server_name"),
        fields.has_value("ts"),
    ]
    inferred = names.gather(np.select(conditions, range(4), 4))
    return _resolve_conn_types(fields, pl.select(pl.coalesce(*stated, inferred)).to_series() if stated else inferred)


def _convert_conn(fields: FieldParser) -> pl.DataFrame:
    fields.require_columns(*CONN_FIELDS)
    src_ip, protocol = fields.parse_address("id.orig_h"), fields.parse_protocol("proto")
    if (is_unknown := protocol == protocols.UNKNOWN_PROTOCOL).any():
        number = fields.parse_number("ip_proto", high=65535)  # Zeek's own "unknown" is 65535
        protocol = np.where(is_unknown & (number < protocols.UNKNOWN_PROTOCOL), number, protocol).astype(np.int32)
    has_ports = (protocol == protocols.TCP) | (protocol == protocols.UDP)
    src_port, dest_port = fields.parse_port("id.orig_p"), fields.parse_port("id.resp_p", has_ports)
    if (is_icmp := protocols.is_icmp(protocol)).any():  # Zeek calls both versions "icmp"
        protocol[is_icmp & src_ip.str.contains(":", literal=True).fill_null(False).to_numpy()] = protocols.ICMPV6
        # For a request or a reply, Zeek logs the type of its counterpart instead of the code.
        dest_port[dest_port == protocols.find_icmp_counterparts(protocol, src_port)] = 0
    time, dest_ip = fields.parse_time("ts"), fields.parse_address("id.resp_h")
    tcp_state = fields.parse_code("conn_state", _STATES.get, "a connection state")
    counters = dict(zip(_COUNTERS, fields.parse_counts(*_COUNTERS), strict=True))
    return build_frame(
        CONNECTION_SCHEMA,
        time=time,
        duration=np.fmax(fields.parse_number("duration", low=-1e18), 0),  # unset for a single packet
        src_ip=src_ip,
        src_port=src_port,
        dest_ip=dest_ip,
        dest_port=dest_port,
        protocol=protocol,
        state=protocols.compute_states(protocol, tcp_state, counters["orig_pkts"], counters["resp_pkts"]),
        local_orig=fields.parse_boolean("local_orig"),
        local_resp=fields.parse_boolean("local_resp"),
        flow_id=fields.parse_text("uid"),
        community_id=fields.parse_text("community_id"),
        **counters,
    )


def _parse_common_fields(fields: FieldParser) -> dict[str, pl.Series]:
    fields.require_columns("ts", *_ENDPOINTS)
    return {
        "time": pl.Series(fields.parse_time("ts")),
        "src_ip": fields.parse_address("id.orig_h"),
        "dest_ip": fields.parse_address("id.resp_h"),
        "dest_port": pl.Series(fields.parse_port("id.resp_p")),
    }


def _convert_dns(fields: FieldParser) -> pl.DataFrame:
    fields.require_columns("query")
    answers = fields.get_column("answers")
    if not isinstance(answers.dtype, pl.List):  # exported to CSV
        answers = answers.cast(pl.String).str.replace_all(r"""[\[\]'"]""", "").str.split(",")
    return build_frame(
        DNS_SCHEMA,
        is_query=np.ones(fields.row_count, bool),
        query=fields.parse_text("original_query").fill_null(fields.parse_text("query")).str.strip_suffix("."),
        query_type=fields.parse_text("qtype_name").str.to_uppercase().replace("*", "ANY"),
        answers=select_addresses(answers),
        **_parse_common_fields(fields),
    )


def _convert_ssl(fields: FieldParser) -> pl.DataFrame:
    return build_frame(TLS_SCHEMA, server_name=fields.parse_text("server_name"), **_parse_common_fields(fields))


ZEEK = LogFormat(
    type_field="ts",
    classify_records=_classify_records,
    converters={
        "conn": ("connections", _convert_conn),
        "open_conn": ("open_connections", _convert_conn),
        "dns": ("dns", _convert_dns),
        "ssl": ("tls", _convert_ssl),
    },
    text_fields=(
        *TYPE_FIELDS, "uid", "id.orig_h", "id.resp_h", "proto", "conn_state", "local_orig", "local_resp",
        "community_id",
    ),
    name_fields=("query", "original_query", "qtype_name", "server_name"),
    numeric_fields=("ts", "id.orig_p", "id.resp_p", "ip_proto", "duration", *_COUNTERS),
    list_fields={"answers": pl.List(pl.String)},
)  # fmt: skip

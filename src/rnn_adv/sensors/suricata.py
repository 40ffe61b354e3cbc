"""Suricata's EVE flow, dns and tls events as events. docs/sensors.md has the table of fields."""

import numpy as np
import polars as pl

from rnn_adv.sensors import protocols
from rnn_adv.sensors.addresses import select_addresses
from rnn_adv.sensors.events import CONNECTION_SCHEMA, DNS_SCHEMA, TLS_SCHEMA, build_frame
from rnn_adv.sensors.fields import FieldParser
from rnn_adv.sensors.log_format import LogFormat

_ETHERNET_HEADER_BYTES = 14
_COUNTERS = ("flow.pkts_toserver", "flow.pkts_toclient", "flow.bytes_toserver", "flow.bytes_toclient")
_FLAG_FIELDS = ("tcp.tcp_flags_ts", "tcp.tcp_flags_tc")
_DNS_LIST_FIELDS: dict[str, pl.DataType] = {
    "dns.queries": pl.List(pl.Struct({"rrname": pl.String, "rrtype": pl.String})),
    "dns.answers": pl.List(pl.Struct({"rrtype": pl.String, "rdata": pl.String})),
    "dns.grouped.A": pl.List(pl.String),
    "dns.grouped.AAAA": pl.List(pl.String),
}
_DNS_NAME_FIELDS = ("dns.rrname", "dns.rrtype", *_DNS_LIST_FIELDS)


def _convert_flags(word: str) -> int | None:
    try:
        return int(word or "0", 16) & 0xFF
    except ValueError:
        return None


def _convert_flow(fields: FieldParser) -> pl.DataFrame:
    start, protocol = fields.parse_time("flow.start"), fields.parse_protocol("proto")
    orig_pkts, resp_pkts, orig_frame_bytes, resp_frame_bytes = fields.parse_counts(*_COUNTERS)
    is_icmp = protocols.is_icmp(protocol)
    has_ports = (protocol == protocols.TCP) | (protocol == protocols.UDP)
    flags = (fields.parse_code(name, _convert_flags, "hexadecimal TCP flags") for name in _FLAG_FIELDS)
    return build_frame(
        CONNECTION_SCHEMA,
        time=start,
        duration=np.maximum(np.round(fields.parse_time("flow.end") - start, 6), 0),
        src_ip=fields.parse_address("src_ip"),
        src_port=np.where(is_icmp, fields.parse_port("icmp_type"), fields.parse_port("src_port")),
        dest_ip=fields.parse_address("dest_ip"),
        dest_port=np.where(is_icmp, fields.parse_port("icmp_code"), fields.parse_port("dest_port", has_ports)),
        protocol=protocol,
        state=protocols.compute_states(protocol, protocols.compute_tcp_states(*flags), orig_pkts, resp_pkts),
        orig_pkts=orig_pkts,
        resp_pkts=resp_pkts,
        orig_ip_bytes=np.maximum(orig_frame_bytes - _ETHERNET_HEADER_BYTES * orig_pkts, 0),
        resp_ip_bytes=np.maximum(resp_frame_bytes - _ETHERNET_HEADER_BYTES * resp_pkts, 0),
        flow_id=fields.parse_text("flow_id"),
        community_id=fields.parse_text("community_id"),
    )


def _convert_dns(fields: FieldParser) -> pl.DataFrame:
    """Read versions 2 and 3 of the dns event, with answers in the detailed or the grouped format."""
    time, src_ip, dest_ip = fields.parse_time("timestamp"), *map(fields.parse_address, ("src_ip", "dest_ip"))
    src_port, dest_port = fields.parse_port("src_port"), fields.parse_port("dest_port")
    is_query = ~fields.parse_text("dns.type").is_in(("answer", "response")).fill_null(False)
    # Depending on Suricata's version, a response has the addresses of its flow or of its packet.
    is_reversed = ~is_query & pl.Series(
        np.isin(src_port, protocols.DNS_PORTS) & ~np.isin(dest_port, protocols.DNS_PORTS)
    )
    record = pl.element().struct
    question = pl.col("dns.queries").list.first().struct
    detailed = pl.col("dns.answers").list.eval(record["rdata"].filter(record["rrtype"].is_in(("A", "AAAA"))))
    grouped = pl.concat_list(pl.col("dns.grouped.A", "dns.grouped.AAAA").fill_null([]))
    query, query_type, answers = pl.DataFrame({name: fields.get_column(name) for name in _DNS_NAME_FIELDS}).select(
        query=pl.coalesce(question["rrname"], "dns.rrname").str.strip_suffix("."),
        query_type=pl.coalesce(question["rrtype"], "dns.rrtype").str.to_uppercase(),
        answers=pl.coalesce(detailed, grouped),
    )
    return build_frame(
        DNS_SCHEMA,
        time=time,
        src_ip=dest_ip.zip_with(is_reversed, src_ip),
        dest_ip=src_ip.zip_with(is_reversed, dest_ip),
        dest_port=np.where(is_reversed, src_port, dest_port),
        is_query=is_query,
        query=query,
        query_type=query_type,
        answers=select_addresses(answers),
    )


def _convert_tls(fields: FieldParser) -> pl.DataFrame:
    return build_frame(
        TLS_SCHEMA,
        time=fields.parse_time("timestamp"),
        src_ip=fields.parse_address("src_ip"),
        dest_ip=fields.parse_address("dest_ip"),
        dest_port=fields.parse_port("dest_port"),
        server_name=fields.parse_text("tls.sni"),
    )


SURICATA = LogFormat(
    type_field="event_type",
    classify_records=lambda fields: fields.parse_text("event_type"),
    converters={"flow": ("connections", _convert_flow), "dns": ("dns", _convert_dns), "tls": ("tls", _convert_tls)},
    text_fields=(
        "event_type", "flow_id", "community_id", "src_ip", "dest_ip", "proto", "flow.start", "flow.end", *_FLAG_FIELDS,
    ),
    name_fields=("timestamp", "dns.type", "dns.rrname", "dns.rrtype", "tls.sni"),
    numeric_fields=("src_port", "dest_port", "icmp_type", "icmp_code", *_COUNTERS),
    list_fields=_DNS_LIST_FIELDS,
    is_nested=True,
)  # fmt: skip

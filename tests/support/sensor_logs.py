"""The same six connections, one DNS lookup and one TLS handshake in each sensor's format."""

import json
from datetime import UTC, datetime, timedelta, timezone
from functools import reduce
from operator import or_

from tests.support.packets import FLAG_BITS, START, build_connection, build_ip, build_pcap, build_udp

CONN_FIELDS = [
    "ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "duration", "conn_state",
    "orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes",
]  # fmt: skip
# Each connection's conn.log values, and the direction and TCP flags of its packets.
_CONNECTIONS = [
    ([START, "C1", "10.0.0.1", 40001, "10.0.0.2", 80, "tcp", 0.5, "SF", 4, 160, 2, 80], ">S <SA >A >FA <FA >A"),
    ([START + 1, "C2", "10.0.0.1", 40002, "10.0.0.2", 23, "tcp", 0.1, "REJ", 1, 40, 1, 40], ">S <RA"),
    ([START + 2, "C3", "10.0.0.1", 40003, "10.0.0.3", 7777, "tcp", None, "S0", 1, 40, 0, 0], ">S"),
    ([START + 3, "C4", "10.0.0.4", 40004, "10.0.0.2", 443, "tcp", 0.3, "RSTO", 3, 120, 1, 40], ">S <SA >A >RA"),
    ([START + 4, "C5", "10.0.0.4", 40005, "10.0.0.2", 53, "udp", 0.1, "SF", 1, 40, 1, 40], "> <"),
    ([START + 5, "C6", "10.0.0.4", 8, "10.0.0.2", 0, "icmp", None, "OTH", 1, 40, 0, 0], ">"),
]
CONN_RECORDS = [dict(zip(CONN_FIELDS, values, strict=True)) for values, _ in _CONNECTIONS]
_ENDPOINTS = {"ts": START, "uid": "C5", "id.orig_h": "10.0.0.4", "id.orig_p": 40005, "id.resp_h": "10.0.0.2"}
DNS_RECORD = _ENDPOINTS | {
    "id.resp_p": 53,
    "query": "www.example.com",
    "qtype_name": "A",
    "answers": ["cdn.example.com", "192.0.2.7", "2001:db8::7"],
}
SSL_RECORD = _ENDPOINTS | {"id.resp_p": 443, "server_name": "www.example.com"}
HTTP_RECORD = _ENDPOINTS | {"id.resp_p": 80, "host": "www.example.com"}


def build_zeek_tsv(records=CONN_RECORDS, fields=None, *, path=None, separator="\t", set_separator=","):
    """Return a Zeek log of `records`. `fields` default to the first record's keys."""
    fields = fields or list(records[0] if records else CONN_FIELDS)

    def format_cell(value):
        return "-" if value is None else set_separator.join(value) if isinstance(value, list) else str(value)

    directives = [["#set_separator", set_separator], *[["#path", path]] * bool(path), ["#fields", *fields]]
    rows = [*directives, *([format_cell(record.get(name)) for name in fields] for record in records), ["#close", "0"]]
    return (
        f"#separator \\x{ord(separator):02x}\n".encode() + "".join(separator.join(row) + "\n" for row in rows).encode()
    )


def build_json_lines(records=CONN_RECORDS):
    """Return `records` as JSON lines, without their unset fields."""
    lines = (json.dumps({key: value for key, value in record.items() if value is not None}) for record in records)
    return "".join(line + "\n" for line in lines).encode()


def format_time(seconds, zone=UTC):
    return datetime.fromtimestamp(seconds, zone).strftime("%Y-%m-%dT%H:%M:%S.%f%z")


def build_eve_log():
    """Return the connections as flow events, among events of types that are skipped."""
    events, zone = [{"timestamp": format_time(START), "event_type": "stats"}], timezone(timedelta(hours=1))
    for index, (record, (_, steps)) in enumerate(zip(CONN_RECORDS, _CONNECTIONS, strict=True)):
        start, end = record["ts"], record["ts"] + (record["duration"] or 0)
        flow, tcp = {"start": format_time(start, zone), "end": format_time(end, zone)}, {}
        for side, direction, suffix, mark in (("orig", "toserver", "ts", ">"), ("resp", "toclient", "tc", "<")):
            flow[f"pkts_{direction}"] = record[f"{side}_pkts"]
            flow[f"bytes_{direction}"] = record[f"{side}_ip_bytes"] + 14 * record[f"{side}_pkts"]
            bits = (FLAG_BITS[flag] for step in steps.split() if step[0] == mark for flag in step[1:])
            tcp[f"tcp_flags_{suffix}"] = f"{reduce(or_, bits, 0):02x}"
        port_keys = ("icmp_type", "icmp_code") if record["proto"] == "icmp" else ("src_port", "dest_port")
        common = {"timestamp": format_time(START), "flow_id": 2**52 + index, "proto": record["proto"].upper()}
        common |= {"src_ip": record["id.orig_h"], "dest_ip": record["id.resp_h"]}
        common |= dict(zip(port_keys, (record["id.orig_p"], record["id.resp_p"]), strict=True))
        events.append(common | {"event_type": "alert", "flow": flow, "dns": {"query": [{"rrname": "a.example"}]}})
        events.append(common | {"event_type": "flow", "flow": flow, "tcp": tcp if record["proto"] == "tcp" else None})
    return build_json_lines(events)


def build_capture():
    """Return the packets of the connections as a pcap file."""
    packets, times = [], []
    for record, (_, steps) in zip(CONN_RECORDS, _CONNECTIONS, strict=True):
        hosts, ports = (record["id.orig_h"], record["id.resp_h"]), (record["id.orig_p"], record["id.resp_p"])
        if record["proto"] == "tcp":
            packets += build_connection(steps.split(), hosts, ports)
        elif record["proto"] == "udp":
            packets += [build_ip(*hosts[::order], 17, build_udp(*ports[::order], bytes(12))) for order in (1, -1)]
        else:
            packets.append(build_ip(*hosts, 1, bytes(ports) + bytes(18)))
        times += [record["ts"] - START + index / 10 for index in range(len(steps.split()))]
    return build_pcap(packets, times=times)

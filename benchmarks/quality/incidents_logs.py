"""Read and write Zeek logs for the incident benchmark, without the detector's readers."""

import gzip
import json

import dpkt
import polars as pl

SOURCE, DESTINATION, PORT = "id.orig_h", "id.resp_h", "id.resp_p"
_COMMON_TYPES = {
    "ts": "time", "uid": "string", SOURCE: "addr", "id.orig_p": "port", DESTINATION: "addr", PORT: "port",
}  # fmt: skip
FIELD_TYPES = {
    "conn": _COMMON_TYPES | {
        "proto": "enum", "service": "string", "duration": "interval", "orig_bytes": "count", "resp_bytes": "count",
        "conn_state": "string", "local_orig": "bool", "local_resp": "bool", "history": "string", "orig_pkts": "count",
        "orig_ip_bytes": "count", "resp_pkts": "count", "resp_ip_bytes": "count",
    },
    "dns": _COMMON_TYPES | {
        "proto": "enum", "query": "string", "qtype_name": "string", "rcode_name": "string", "answers": "vector[string]",
    },
    "ssl": _COMMON_TYPES | {"version": "string", "server_name": "string", "established": "bool"},
}  # fmt: skip
_POLARS_TYPES = {"time": pl.Float64, "interval": pl.Float64, "port": pl.Int64, "count": pl.Int64}


def select_fields(records, log_type):
    """Return the fields of `log_type` with their types. A field that `records` lacks is null."""
    empty_fields = [pl.lit(None).alias(name) for name in FIELD_TYPES[log_type] if name not in records.columns]
    return records.with_columns(empty_fields).select(
        pl.col(name).cast(_POLARS_TYPES.get(zeek_type, pl.String)) for name, zeek_type in FIELD_TYPES[log_type].items()
    )


def read_log(path):
    """Return every field of a Zeek log in TSV, JSON or CSV form."""
    if path.suffix == ".csv":
        return pl.read_csv(path, infer_schema=False, null_values="-")
    lines = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).splitlines()
    if lines[0].startswith(b"{"):
        return pl.read_ndjson(path, infer_schema_length=None).rename(lambda name: name.replace("id_", "id."))
    header = next(line for line in lines if line.startswith(b"#fields")).removeprefix(b"#fields\t")
    body = b"\n".join([header, *(line for line in lines if not line.startswith(b"#"))])
    return pl.read_csv(body, separator="\t", quote_char=None, infer_schema=False, null_values="-")


def read_logs(paths, log_type):
    return pl.concat(select_fields(read_log(path), log_type) for path in sorted(paths))


def write_log(records, log_type, directory):
    """Write `directory`/`log_type`.log in Zeek's order: a connection is logged when it ends."""
    field_types = FIELD_TYPES[log_type]
    header = [
        "#separator \\x09", "#set_separator\t,", "#empty_field\t(empty)", "#unset_field\t-", f"#path\t{log_type}",
        "\t".join(["#fields", *field_types]), "\t".join(["#types", *field_types.values()]), "",
    ]  # fmt: skip
    logged_at = pl.col("ts") + (pl.col("duration").fill_null(0) if log_type == "conn" else 0)
    with (directory / f"{log_type}.log").open("wb") as file:
        file.write("\n".join(header).encode())
        records.sort(logged_at, maintain_order=True).write_csv(
            file, include_header=False, separator="\t", null_value="-", quote_style="never", float_precision=6
        )


def _parse_eve_line(line):
    event = json.loads(line)
    return event | {"timestamp": event["flow"]["start"]} if event["event_type"] == "flow" else event


def read_eve_lines(path):
    """Return each `line` of a Suricata log with its time `ts`, and its addresses and port under Zeek's names.

    A flow's time is its start: in a log made from a capture, the `timestamp` of a flow event is unrelated to it.
    """
    lines = path.read_text().splitlines()
    events = pl.DataFrame(
        map(_parse_eve_line, lines),
        schema={"timestamp": pl.String, "src_ip": pl.String, "dest_ip": pl.String, "dest_port": pl.Int64},
    )
    return events.rename({"src_ip": SOURCE, "dest_ip": DESTINATION, "dest_port": PORT}).with_columns(
        ts=pl.col("timestamp").str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%z").dt.epoch("us") / 1e6, line=pl.Series(lines)
    )


def read_packets(path):
    """Return the (time, frame) pairs of a capture in time order."""
    with path.open("rb") as file:
        return sorted((float(time), frame) for time, frame in dpkt.pcap.UniversalReader(file))


def write_packets(packets, path):
    """Write (time, Ethernet frame) pairs as a capture."""
    with path.open("wb") as file:
        dpkt.pcap.Writer(file, snaplen=65535).writepkts(packets)


def read_capture_queries(path):
    """Return `ts`, `query` and `qtype_name` of each DNS query in a Linux cooked-mode capture."""
    type_names = {1: "A", 5: "CNAME", 10: "NULL", 15: "MX", 16: "TXT", 28: "AAAA"}
    rows = []
    for time, frame in read_packets(path):
        datagram = dpkt.sll.SLL(frame).data.data
        if isinstance(datagram, dpkt.udp.UDP) and datagram.dport == 53:
            question = dpkt.dns.DNS(datagram.data).qd[0]
            rows.append({"ts": time, "query": question.name, "qtype_name": type_names[question.type]})
    return pl.DataFrame(rows)

"""The typed event frames that every sensor produces. Units and meanings are the same for all sensors."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.datasets.flows import STATES
from rnn_adv.readers.accounting import InputCounts, ParseError

TIME = pl.Datetime("us", "UTC")

# Addresses are in canonical text form, so that equal addresses are equal strings.
CONNECTION_SCHEMA = pl.Schema(
    {
        "row": pl.Int64(),  # line number in the log; flow number in a capture
        "time": TIME,  # of the first packet
        "duration": pl.Float64(),  # seconds
        "src_ip": pl.String(),  # the originator
        "src_port": pl.Int32(),  # for ICMP, the type
        "dest_ip": pl.String(),
        "dest_port": pl.Int32(),  # for ICMP, the code
        "protocol": pl.Int32(),  # IANA number; 255 if unknown
        "state": pl.Enum(STATES),  # for every protocol
        "orig_pkts": pl.Float64(),
        "resp_pkts": pl.Float64(),
        "orig_ip_bytes": pl.Float64(),
        "resp_ip_bytes": pl.Float64(),
        "local_orig": pl.Boolean(),  # null where the sensor does not say
        "local_resp": pl.Boolean(),
        "flow_id": pl.String(),
        "community_id": pl.String(),
    }
)
DNS_SCHEMA = pl.Schema(
    {
        "time": TIME,
        "src_ip": pl.String(),  # the client, also for a response
        "dest_ip": pl.String(),  # the resolver
        "dest_port": pl.Int32(),
        "is_query": pl.Boolean(),  # false for a response that is logged apart from its query
        "query": pl.String(),  # as the client spelled it, without the final dot
        "query_type": pl.String(),  # upper-case mnemonic, such as A or TXT; null if unknown
        "answers": pl.List(pl.String),  # the addresses in A and AAAA records
    }
)
TLS_SCHEMA = pl.Schema(
    {"time": TIME, "src_ip": pl.String(), "dest_ip": pl.String(), "dest_port": pl.Int32(), "server_name": pl.String()}
)


@dataclass(frozen=True)
class Events:
    """The readable events of one chunk of a log or capture, in the order of the source."""

    connections: pl.DataFrame = field(default_factory=CONNECTION_SCHEMA.to_frame().clone)
    dns: pl.DataFrame = field(default_factory=DNS_SCHEMA.to_frame().clone)
    tls: pl.DataFrame = field(default_factory=TLS_SCHEMA.to_frame().clone)
    # Snapshots of connections that have not ended. One `flow_id` can recur here, and comes in `connections` at its end.
    open_connections: pl.DataFrame = field(default_factory=CONNECTION_SCHEMA.to_frame().clone)


@dataclass(frozen=True)
class EventBatch:
    """Consecutive events of one file, with the outcome of each of its lines or packets."""

    source: str
    events: Events
    rows: Array  # each connection's position among the file's connections and unreadable records, from 1
    errors: dict[int, ParseError]  # by that position
    counts: InputCounts
    # By the name of a frame of `events`, the label of each of its rows. Only frames that have labels are present.
    labels: dict[str, pl.Series] = field(default_factory=dict)


def build_frame(schema: pl.Schema, **columns: Array | pl.Series | None) -> pl.DataFrame:
    """Return a frame of `schema` from its `columns`.

    `time` is given in seconds since 1970, `state` as indices of `STATES`, and a column of nulls as None.
    """
    row_count = len(columns["time"])  # type: ignore[arg-type]
    series = []
    for name, dtype in schema.items():
        values = columns.get(name)
        if values is None:
            column = pl.repeat(None, row_count, dtype=dtype, eager=True)
        elif name == "time":
            column = pl.Series(np.rint(np.asarray(values) * 1e6).astype(np.int64))
        elif name == "state":
            column = pl.Series(STATES, dtype=dtype).gather(values)
        else:
            column = values if isinstance(values, pl.Series) else pl.Series(values)
        series.append(column.cast(dtype).alias(name))
    return pl.DataFrame(series)

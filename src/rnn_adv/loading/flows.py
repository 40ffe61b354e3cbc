"""Flow features: a sensor's connections as records of the flow schema."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.datasets.flows import FLOWS, PORT_RANGES, PORTS, PROTOCOLS, SERVICES
from rnn_adv.errors import InputError
from rnn_adv.loading.batches import RecordBatch
from rnn_adv.loading.cells import CellParser
from rnn_adv.loading.columns import find_label_columns
from rnn_adv.loading.tables import Labels, read_labels, select_label_columns
from rnn_adv.readers.accounting import InputCounts, ParseError
from rnn_adv.readers.table import Table
from rnn_adv.schema import Records, Schema
from rnn_adv.sensors.events import EventBatch
from rnn_adv.sensors.protocols import TCP, UDP, is_icmp
from rnn_adv.sensors.reading import read_table_events

_DETAIL_COLUMNS = ("time", "src_ip", "src_port", "dest_ip", "dest_port", "protocol", "flow_id", "community_id")


@cache
def _get_service_by_port() -> Array:
    services = np.empty(65536, np.int8)
    for first_port, name in PORT_RANGES.items():
        services[first_port:] = SERVICES.index(name)
    for port, name in PORTS.items():
        services[port] = SERVICES.index(name)
    return services


def compute_flow_values(connections: pl.DataFrame) -> Array:
    """Return the fields of `FLOWS` for `connections`, shape (flow_count, field_count), with NaN as the context."""
    protocol = connections["protocol"].to_numpy()
    is_tcp, is_udp = protocol == TCP, protocol == UDP
    service = _get_service_by_port()[connections["dest_port"].to_numpy()]
    packets = [connections[f"{side}_pkts"].to_numpy() for side in ("orig", "resp")]
    ip_bytes = [connections[f"{side}_ip_bytes"].to_numpy() for side in ("orig", "resp")]
    columns = (
        np.select([is_tcp, is_udp, is_icmp(protocol)], range(3), PROTOCOLS.index("other")),
        np.where(is_tcp | is_udp, service, SERVICES.index("no-port")),
        connections["state"].to_physical().to_numpy(),
        connections["duration"].to_numpy(),
        *packets,
        *ip_bytes,
        *(size / np.maximum(count, 1) for size, count in zip(ip_bytes, packets, strict=True)),
    )
    values = np.empty((len(connections), len(FLOWS.fields)), order="F")
    for index, column in enumerate(columns):
        values[:, index] = column
    values[:, len(columns) :] = np.nan
    return values


def read_flow_batches(
    table: Table, schema: Schema, labels: Labels, label: str | None, *, include_names: bool
) -> Iterator[RecordBatch]:
    """Yield the flows of a sensor's `table` as records of `schema`, with the labels in the column `label`."""
    header, label_indices, label_error = table.header or (), [], None
    try:
        label_indices = select_label_columns(
            table, schema, find_label_columns(table.name, header, schema, label), labels
        )
    except InputError as error:
        label_error = error
    for batch in read_table_events(
        table, header[label_indices[0]] if label_indices else None, include_names=include_names
    ):
        if label_error and len(batch.rows):  # DNS and TLS logs need no labels
            raise label_error
        yield _build_flow_batch(batch, schema, table.unit, is_labelled=bool(label_indices))


def _build_flow_batch(batch: EventBatch, schema: Schema, unit: str, *, is_labelled: bool) -> RecordBatch:
    events, errors, counts, labels = batch.events, batch.errors, batch.counts, batch.labels
    connections, cells = events.connections, CellParser(None, Counter())
    no_labels = pl.repeat(None, len(connections), dtype=pl.String, eager=True)
    codes, names = read_labels([batch.labels.get("connections", no_labels)] * is_labelled, schema, cells)
    details = connections.select(_DETAIL_COLUMNS)
    records = Records(FLOWS, compute_flow_values(connections), batch.rows, codes, names, details)
    if cells.errors:  # unreadable labels
        for index, (field_name, reason) in cells.errors.items():
            line = connections["row"][index]
            errors[int(batch.rows[index])] = ParseError(line, f"{batch.source}: {unit} {line}", reason, field_name)
        readable = np.delete(np.arange(len(records)), list(cells.errors))
        records, events = records[readable], replace(events, connections=connections[readable])
        labels = labels | {name: column[readable] for name, column in labels.items() if name == "connections"}
        counts = InputCounts(counts.unit, counts.used - len(cells.errors), len(errors), counts.skipped)
    records = records.recode_categories(schema, in_place=True)
    return RecordBatch(batch.source, records, dict(sorted(errors.items())), counts, events, labels)

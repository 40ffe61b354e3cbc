"""Events from any sensor: the entry point of this package."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from rnn_adv.datasets.flows import FLOWS
from rnn_adv.errors import InputError, format_names
from rnn_adv.readers.accounting import InputCounts
from rnn_adv.readers.capture import CaptureTable
from rnn_adv.readers.opening import open_table
from rnn_adv.readers.table import Table
from rnn_adv.readers.zeek import HEADER_OR_BLANK
from rnn_adv.schema.schema import normalize_label
from rnn_adv.sensors.capture.reading import read_capture_batches
from rnn_adv.sensors.events import EventBatch, Events
from rnn_adv.sensors.logs import identify_log_format, read_log_batches
from rnn_adv.sensors.sources import find_sources


def is_sensor_table(table: Table) -> bool:
    """Return whether `table` is a Zeek log, a Suricata EVE log or a packet capture."""
    return isinstance(table, CaptureTable) or identify_log_format(table) is not None


def read_table_events(
    table: Table, label_column: str | None = None, *, include_names: bool = True
) -> Iterator[EventBatch]:
    """Yield the events of `table`, with the labels in `label_column` where it has one.

    Without `include_names`, a log's DNS and TLS records are skipped, which is faster.
    """
    if isinstance(table, CaptureTable):
        return read_capture_batches(table)
    if log_format := identify_log_format(table):
        return read_log_batches(table, log_format if include_names else log_format.select_connections(), label_column)
    raise InputError(f"{table.name}: expected a Zeek log, a Suricata EVE log or a packet capture")


def read_events(data: Any, label_column: str | None = FLOWS.label_columns[0]) -> Iterator[EventBatch]:
    """Yield the events of the files, directories or frame `data`, with the files in time order.

    An unreadable record is in its batch's `errors`. A file that cannot be read to its end raises an `InputError`.
    """
    for source in find_sources(data).sources:
        with open_table(source) as table:
            yield from read_table_events(table, label_column)


def select_benign_events(events: Events, labels: Mapping[str, pl.Series]) -> Events:
    """Return `events` without the rows that `labels`, by frame name, mark as attacks. Undecided and empty ones stay."""
    frames, undecided = {}, set(map(normalize_label, (*FLOWS.undecided, "", "-")))
    for name, column in labels.items():
        attacks = [
            label
            for label in column.drop_nulls().unique()
            if normalize_label(label) not in undecided and FLOWS.resolve_class(label) != FLOWS.benign
        ]
        is_attack = column.is_in(pl.Series(attacks, dtype=pl.String).implode()).fill_null(False)
        frames[name] = getattr(events, name).filter(~is_attack)
    return replace(events, **frames)


def check_input_used(name: str, counts: InputCounts) -> None:
    """Raise an `InputError` if the input `name` holds records and all of them were skipped."""
    reasons = [reason for reason, _ in counts.skipped.most_common() if reason != HEADER_OR_BLANK]
    if reasons and not counts.used and not counts.unreadable:
        has_names = any(reason.startswith(("dns ", "ssl ", "tls ")) for reason in reasons)
        expected = "connection" if has_names else "connection, DNS or TLS"
        raise InputError(
            f"{name}: no {expected} records, only {format_names(reasons)}; "
            "expected Zeek's conn.log, Suricata's flow events or a capture of IP packets"
        )

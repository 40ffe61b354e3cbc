"""Read a sensor's log, whatever its mix of record types, as batches of events."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import polars as pl

from rnn_adv.errors import InputError
from rnn_adv.readers.accounting import InputCounts, number_rows
from rnn_adv.readers.json_lines import JsonLines
from rnn_adv.readers.table import Chunk, Table
from rnn_adv.readers.zeek import ZeekLog
from rnn_adv.schema import normalize_name
from rnn_adv.sensors.events import EventBatch, Events
from rnn_adv.sensors.fields import FieldParser
from rnn_adv.sensors.log_format import LogFormat
from rnn_adv.sensors.suricata import SURICATA
from rnn_adv.sensors.zeek import TYPE_FIELDS, ZEEK, is_event_section

_JSON_CHUNKS_PER_BATCH = 8
_LABEL = "label"
# A DNS or TLS record without this column's value says nothing that its connection record does not.
_NAME_COLUMNS = {"dns": "query", "tls": "server_name"}


def identify_log_format(table: Table) -> LogFormat | None:
    """Return the format of the sensor that wrote `table`, or None if it is not a sensor's log."""
    syntax, names = getattr(table, "syntax", None), set(map(normalize_name, table.header or ()))

    def has_columns(*expected: str) -> bool:
        return names.issuperset(map(normalize_name, expected))

    has_endpoints = has_columns("ts", "id.orig_h", "id.resp_h")
    if isinstance(syntax, ZeekLog) and (syntax.first_path or has_endpoints):
        return ZEEK
    # Ordinary tables have columns with these names too, but they are not JSON.
    if isinstance(syntax, JsonLines):
        if has_columns("timestamp", "event_type"):
            return SURICATA
        if has_endpoints or (has_columns("ts") and set(table.header or ()) & set(TYPE_FIELDS)):
            return ZEEK
    return ZEEK if has_endpoints and any(map(has_columns, ("conn_state", "query", "server_name"))) else None


def _find_columns(table: Table, log_format: LogFormat, label_column: str | None) -> dict[str, int]:
    """Return the column index of each field. A JSON log omits unset fields, so any of them may come later."""
    syntax, header = getattr(table, "syntax", None), list(table.header or ())
    loose_names = {normalize_name(name): name for name in reversed(header)}
    names = (*log_format.text_fields, *log_format.numeric_fields, *log_format.name_fields, *log_format.list_fields)
    fields = {name: name for name in names}
    indices = {}
    for field, name in (fields | ({_LABEL: label_column} if label_column else {})).items():
        # Exports change `id.orig_h` to `id_orig_h`, but `_path` is not the `path` of an SMB record.
        if name not in header and name not in TYPE_FIELDS:
            name = loose_names.get(normalize_name(name), name)
        dtype = log_format.list_fields.get(field)
        if isinstance(syntax, ZeekLog):
            indices[field] = syntax.add_column(name, dtype)
        elif isinstance(syntax, JsonLines):
            default_path = tuple(name.split(".")) if log_format.is_nested else (name,)
            indices[field] = syntax.add_column(
                syntax.paths[header.index(name)] if name in header else default_path, dtype
            )
        elif name in header:
            indices[field] = header.index(name)
    if isinstance(syntax, ZeekLog):
        syntax.select_section = is_event_section
    return indices


def _concatenate_chunks(chunks: list[Chunk]) -> Chunk:
    return Chunk(
        {index: pl.concat([chunk.columns[index] for chunk in chunks]) for index in chunks[0].columns},
        np.concatenate([chunk.lines for chunk in chunks]),
        [malformed for chunk in chunks for malformed in chunk.malformed],
        sum((chunk.skipped for chunk in chunks), Counter()),
    )


def _merge_chunks(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Join consecutive chunks with equal column types. A block of JSON has too few records to amortize a batch."""
    pending: list[Chunk] = []
    try:
        for chunk in chunks:
            if pending and (
                len(pending) == _JSON_CHUNKS_PER_BATCH
                or any(column.dtype != pending[0].columns[index].dtype for index, column in chunk.columns.items())
            ):
                merged, pending = _concatenate_chunks(pending), []
                yield merged
            pending.append(chunk)
    except InputError:
        if pending:
            yield _concatenate_chunks(pending)
        raise
    yield _concatenate_chunks(pending)


def read_log_batches(table: Table, log_format: LogFormat, label_column: str | None = None) -> Iterator[EventBatch]:
    """Yield a batch for each chunk of `table`, with the labels in `label_column` where the log has it."""
    indices, row_offset = _find_columns(table, log_format, label_column), 0
    selection = {index: name in log_format.numeric_fields for name, index in indices.items()}
    chunks = table.read_chunks(selection)
    for chunk in _merge_chunks(chunks) if isinstance(getattr(table, "syntax", None), JsonLines) else chunks:
        columns = {name: chunk.columns[index] for name, index in indices.items() if index in chunk.columns}
        fields = FieldParser(table.name, columns, len(chunk.lines), table.decimal)
        batch = _convert_chunk(table, chunk, fields, log_format, row_offset)
        row_offset += len(batch.rows) + len(batch.errors)
        yield batch


def _count_types(record_types: pl.Series) -> list[tuple[str, int]]:
    if len(record_types) and record_types[0] and record_types.eq_missing(record_types[0]).all():
        return [(record_types[0], len(record_types))]
    return sorted(record_types.rename("type").drop_nulls().value_counts().rows())


def _convert_chunk(
    table: Table, chunk: Chunk, fields: FieldParser, log_format: LogFormat, row_offset: int
) -> EventBatch:
    frames, labels, skipped = defaultdict[str, list[pl.DataFrame]](list), defaultdict(list), Counter(chunk.skipped)
    has_row = np.zeros(fields.row_count, bool)  # connections and unreadable records are numbered
    record_types = log_format.classify_records(fields) if fields.row_count else pl.Series(dtype=pl.String)
    fields.record_error(record_types.is_null().to_numpy(), log_format.type_field, lambda _: "is missing")
    for record_type, count in _count_types(record_types):
        if record_type not in log_format.converters:
            skipped[f"{record_type[:40]} records"] += count
            continue
        frame_name, convert_records = log_format.converters[record_type]
        indices = np.flatnonzero(record_types.eq_missing(record_type).to_numpy())
        selected = fields.select_rows(indices)
        frame, is_used = convert_records(selected), np.ones(count, bool)
        is_used[list(selected.errors)] = False
        fields.errors |= {int(indices[index]): error for index, error in selected.errors.items()}
        if name_column := _NAME_COLUMNS.get(frame_name):
            is_unnamed = is_used & (frame[name_column].fill_null("") == "").to_numpy()
            skipped[f"{record_type} records without a name"] += int(is_unnamed.sum())
            is_used &= ~is_unnamed
        else:
            frame = frame.with_columns(row=pl.Series(chunk.lines[indices], dtype=pl.Int64))
            has_row[indices] = frame_name == "connections"
        frames[frame_name].append(frame if is_used.all() else frame.filter(is_used))
        if _LABEL in selected.columns:
            labels[frame_name].append(selected.columns[_LABEL].cast(pl.String).filter(pl.Series(is_used)))
    has_row[list(fields.errors)] = True
    positions = np.cumsum(has_row) - 1
    field_errors = {int(positions[index]): error for index, error in fields.errors.items()}
    rows, errors = number_rows(table, Chunk({}, chunk.lines[has_row], chunk.malformed), field_errors, row_offset)
    joined = {name: pl.concat(parts) for name, parts in frames.items()}
    counts = InputCounts(table.unit, sum(map(len, joined.values())), len(errors), +skipped)
    joined_labels = {name: pl.concat(parts) for name, parts in labels.items()}
    return EventBatch(table.name, Events(**joined), np.delete(rows, list(field_errors)), errors, counts, joined_labels)

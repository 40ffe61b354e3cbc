"""Read a table whose columns are a schema's fields."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError, format_names
from rnn_adv.loading.batches import RecordBatch
from rnn_adv.loading.cells import CellParser, encode_categories, quote_cell
from rnn_adv.loading.columns import ColumnMapping
from rnn_adv.readers.accounting import InputCounts, number_rows
from rnn_adv.readers.table import Chunk, Table
from rnn_adv.schema import Records, Schema
from rnn_adv.schema.schema import normalize_label

log = logging.getLogger(__name__)

Labels = Literal["required", "optional", "ignored"]
Notes = Counter[tuple[str, str]]  # record counts by field name and warning


def read_table_batches(
    table: Table, schema: Schema, columns: ColumnMapping, labels: Labels, notes: Notes
) -> Iterator[RecordBatch]:
    """Yield a batch of `schema` records for each chunk of `table`, and count unusual values in `notes`."""
    label_indices = select_label_columns(table, schema, columns.labels, labels)
    specs = list(zip(schema.fields, columns.fields, strict=True))
    selection = {index: not spec.is_category for spec, indices in specs for index in indices}
    row_offset = 0
    for chunk in table.read_chunks(selection | dict.fromkeys(label_indices, False)):
        parser = CellParser(table.decimal, notes)
        values, categories = np.empty((len(chunk.lines), len(schema.fields)), order="F"), {}
        for field_index, (spec, (first, *duplicates)) in enumerate(specs):
            column = chunk.columns[first]
            for duplicate in duplicates:
                if not column.equals(chunk.columns[duplicate]):
                    raise InputError(
                        f"{table.name}: columns {first + 1} and {duplicate + 1} are both {spec.name}, and differ"
                    )
            if spec.is_category:
                values[:, field_index], categories[spec.name] = parser.parse_categories(column, spec)
            else:
                values[:, field_index] = parser.parse_numbers(column, spec)
        codes, names = read_labels([chunk.columns[index] for index in label_indices], schema, parser)
        records = Records(schema.with_categories(categories), values, chunk.lines, codes, names)
        yield build_batch(table, chunk, records, parser, row_offset)
        row_offset += len(chunk.lines) + len(chunk.malformed)


def select_label_columns(table: Table, schema: Schema, indices: list[int], labels: Labels) -> list[int]:
    """Return those of the label column `indices` that the mode `labels` reads."""
    if not indices and labels == "required":
        raise InputError(
            f"{table.name}: no label column (looked for {format_names(schema.label_columns)}); name it with --label. "
            "`detect` and `train --benign` need no labels"
        )
    return [] if labels == "ignored" else indices


def read_labels(columns: list[pl.Series], schema: Schema, parser: CellParser) -> tuple[Array | None, tuple[str, ...]]:
    """Return each row's label code and the label names. A row's label is its first non-empty cell in `columns`."""
    if not columns:
        return None, ()
    column = columns[0].cast(pl.String)
    for fallback in columns[1:]:
        column = column.zip_with(column.str.strip_chars().fill_null("") != "", fallback.cast(pl.String))
    codes, names = encode_categories(column.alias("the label column"), (), normalize_label)
    for code, name in enumerate(names):
        if schema.resolve_class(name) is None and not schema.is_undecided(name):
            reason = f"{quote_cell(name)} is no known label of {schema.name}" if name else "is empty"
            parser.record_error(codes == code, "label", reason)
    return codes, names


def resolve_undecided(records: Records, labels: Labels) -> Records:
    """Drop the records with an undecided label if `labels` are required. If all have one, they are unlabelled."""
    if records.labels is None or not (is_undecided := records.is_undecided).any():
        return records
    names = format_names(repr(name) for name in records.label_names if records.schema.is_undecided(name))
    if labels != "required":
        return replace(records, labels=None, label_names=()) if is_undecided.all() else records
    if is_undecided.all():
        raise InputError(
            f"the records are unlabelled: every label is {names}. `detect` and `train --benign` need no labels"
        )
    log.warning("Left out %s record(s) labelled %s.", f"{is_undecided.sum():,}", names)
    return records[~is_undecided]


def build_batch(table: Table, chunk: Chunk, records: Records, parser: CellParser, row_offset: int) -> RecordBatch:
    """Number the rows of `chunk` from `row_offset` + 1, and separate the unreadable ones from `records`."""
    rows, errors = number_rows(table, chunk, parser.errors, row_offset)
    records = replace(records, rows=rows)
    if parser.errors:
        records = records[np.delete(np.arange(len(rows)), list(parser.errors))]
    return RecordBatch(table.name, records, errors, InputCounts(table.unit, len(records), len(errors), chunk.skipped))

"""Read data whose schema is not known in advance."""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rnn_adv.datasets import SCHEMAS
from rnn_adv.errors import InputError, build_unknown_name_error
from rnn_adv.files import PathLike
from rnn_adv.loading.batches import RecordBatch
from rnn_adv.loading.columns import describe_mismatch, match_columns
from rnn_adv.loading.inference import add_pass_through_fields, find_extra_columns, infer_schema, log_schema
from rnn_adv.loading.records import RecordLoader, recognize_schema
from rnn_adv.readers.layout import has_column_names
from rnn_adv.readers.opening import open_table
from rnn_adv.readers.progress import track_reading
from rnn_adv.readers.table import Table
from rnn_adv.readers.text import TextTable
from rnn_adv.schema import Records, Schema
from rnn_adv.schema.storage import load_schema, save_schema
from rnn_adv.sensors.sources import find_sources

log = logging.getLogger(__name__)

INFER = "infer"


class _TableSources:
    """Opens sources for one pass, or for two if the schema is inferred. Text files are open one at a time."""

    def __init__(self, sources: list[Any], stack: ExitStack) -> None:
        self.sources, self.stack = sources, stack
        self.count_bytes = stack.enter_context(track_reading(sources))
        self.first_table = stack.enter_context(open_table(sources[0], self.count_bytes))
        self.open_tables = {0: self.first_table}

    def iterate_tables(self, *, is_last_pass: bool) -> Iterator[Table]:
        for index, source in enumerate(self.sources):
            with ExitStack() as stack:
                table = self.open_tables.pop(index, None) or stack.enter_context(open_table(source, self.count_bytes))
                is_text = isinstance(table, TextTable)
                if not is_last_pass and not (is_text and os.path.isfile(source)):
                    if isinstance(table, TextTable):  # a pipe cannot be reopened
                        table.buffer_blocks()
                    self.open_tables[index] = table
                    self.stack.push(stack.pop_all())
                yield table


def resolve_schema(schema: Schema | PathLike) -> Schema:
    """Return `schema`, the built-in schema of that name, or the schema in that TOML file."""
    if isinstance(schema, Schema):
        return schema
    if str(schema).lower() in SCHEMAS:
        return SCHEMAS[str(schema).lower()]
    if not Path(schema).suffix and not Path(schema).exists():
        raise build_unknown_name_error("schema", str(schema), [*SCHEMAS, INFER])
    return load_schema(schema)


def _find_built_in_schema(table: Table) -> Schema | None:
    """Return the built-in schema of `table`. A table that lacks one or two of its fields is taken to be damaged."""
    if schema := recognize_schema(table):
        return schema
    for schema in SCHEMAS.values() if has_column_names(table.header) else ():
        if len(missing := match_columns(table, schema).missing) <= 2 and len(schema.fields) > 20:
            raise InputError(
                f"{describe_mismatch(table, schema, missing)}; "
                f"to learn from the columns that it has, use --schema {INFER}"
            )
    return None


def _apply_label_options(schema: Schema, label: str | None, benign_values: Sequence[str]) -> Schema:
    if benign_values:
        undecided = tuple(name for name in schema.undecided if name not in benign_values)
        schema = replace(
            schema, labels=schema.labels | dict.fromkeys(benign_values, schema.benign), undecided=undecided
        )
    return schema if label is None else replace(schema, label_columns=(label, *schema.label_columns))


def read(
    data: Any,
    schema: Schema | PathLike | None = None,
    *,
    label: str | None = None,
    benign_class: str | Sequence[str] | None = None,
    labelled: bool = True,
    dtype: type = float,
    keep_columns: Collection[str] = (),
    schema_path: PathLike | None = None,
    observe_batch: Callable[[RecordBatch], None] | None = None,
) -> Records:
    """Read `data` (paths, a frame or mappings) as records with values of type `dtype`.

    `schema` is a `Schema`, a built-in name, a TOML file or `infer`. By default it is recognized from the first source,
    or else inferred. `label` names the label column, which is required if `labelled` is true, and `benign_class` its
    benign value or values. Those of `keep_columns` that would not be fields become pass-through fields. The schema is
    saved to `schema_path` before any record is validated. `observe_batch` is called on each batch as it is read.
    """
    if isinstance(data, Records):
        return data
    benign_values = [str(value) for value in np.ravel([] if benign_class is None else benign_class)]
    with ExitStack() as stack:
        sources = _TableSources(find_sources(data).sources, stack)
        first_table, first_pass = sources.first_table, sources.iterate_tables(is_last_pass=False)
        chosen = None if schema == INFER else resolve_schema(schema) if schema else _find_built_in_schema(first_table)
        if chosen is None:
            chosen = infer_schema(first_table, first_pass, label, benign_values, labelled, keep_columns)
            log_schema(chosen)
        else:
            if chosen.left_out:
                log.info("Reading %s records. Not used as features: %s.", chosen.name, ", ".join(chosen.left_out))
            chosen = _apply_label_options(chosen, label, benign_values)
            if extra_columns := find_extra_columns(first_table, chosen, keep_columns):
                chosen = add_pass_through_fields(first_pass, chosen, extra_columns)
        if schema_path is not None:
            save_schema(chosen, schema_path)
        loader = RecordLoader(chosen, "required" if labelled else "optional", label)

        def read_batches() -> Iterator[RecordBatch]:
            for table in sources.iterate_tables(is_last_pass=True):
                for batch in loader.read_file(table):
                    if observe_batch:
                        observe_batch(batch)
                    yield batch

        return loader.collect_records(read_batches(), dtype)


def select_benign_records(records: Records) -> Records:
    """Return `records` labelled as benign, for `--benign`, without those that are labelled as attacks."""
    if records.labels is not None and (is_attack := records.is_attack & ~records.is_undecided).any():
        if is_attack.all():
            raise InputError("every record is labelled as an attack; name the benign label with --benign-class")
        log.warning("Left out %s record(s) that are labelled as attacks.", f"{is_attack.sum():,}")
        records = records[~is_attack]
    return replace(records, labels=np.zeros(len(records), np.int32), label_names=(records.schema.benign,))

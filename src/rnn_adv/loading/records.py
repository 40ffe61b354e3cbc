"""The entry point for all data: files or frames to records."""

import logging
import mmap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.datasets import FLOWS, SCHEMAS
from rnn_adv.encoding import Encoder
from rnn_adv.errors import InputError, format_names
from rnn_adv.loading.batches import RecordBatch
from rnn_adv.loading.cells import NEW_VALUE
from rnn_adv.loading.columns import ColumnResolver, describe_mismatch, match_columns
from rnn_adv.loading.flow_windows import FlowWindowCounter
from rnn_adv.loading.flows import read_flow_batches
from rnn_adv.loading.tables import Labels, Notes, read_table_batches, resolve_undecided
from rnn_adv.readers.accounting import CountsByUnit, InputCounts
from rnn_adv.readers.layout import has_column_names
from rnn_adv.readers.opening import open_table
from rnn_adv.readers.progress import track_reading
from rnn_adv.readers.table import Table
from rnn_adv.readers.zeek import HEADER_OR_BLANK
from rnn_adv.schema import Records, Schema
from rnn_adv.schema.records import concatenate_records
from rnn_adv.sensors.reading import check_input_used, is_sensor_table
from rnn_adv.sensors.sources import find_sources
from rnn_adv.sensors.zeek import CONN_FIELDS

log = logging.getLogger(__name__)

_MAX_NOTES_SHOWN = 10
_MAX_NOTES = 1000
_MAX_LEADING_ERRORS = 10_000  # a file that starts with more unreadable records is refused


def recognize_schema(table: Table) -> Schema | None:
    """Return the built-in schema whose fields `table` has."""
    if is_sensor_table(table):
        return FLOWS
    known = (schema for schema in SCHEMAS.values() if has_column_names(table.header) or schema.layouts)
    return next((schema for schema in known if not match_columns(table, schema).missing), None)


@np.errstate(over="ignore")  # the encoder clips
def _copy_to_own_pages(values: Array, dtype: type) -> Array:
    """Copy `values` to mapped pages. The heap would retain what concatenation frees, and double the peak memory."""
    if values.nbytes < 1 << 20:
        return values.astype(dtype, copy=False)
    copy = np.ndarray(values.shape, dtype, mmap.mmap(-1, values.size * np.dtype(dtype).itemsize), order="F")
    copy[:] = values
    return copy


@dataclass
class RecordLoader:
    """Reads sources as records of one schema. Its only state is `notes`, the counts of unusual values."""

    schema: Schema
    labels: Labels = "optional"
    label: str | None = None
    encoder: Encoder | None = None  # with it, files of one-hot columns are read as its flat schema
    notes: Notes = field(default_factory=Counter)
    include_names: bool = True  # whether a log's DNS and TLS records become events; otherwise they are skipped

    def read_batches(self, data: Any) -> Iterator[RecordBatch]:
        """Yield the batches of the files, directories or records in memory `data`."""
        with track_reading(sources := find_sources(data).sources) as count_bytes:
            for source in sources:
                with open_table(source, count_bytes) as table:
                    yield from self.read_file(table)

    def read_file(self, table: Table) -> Iterator[RecordBatch]:
        """Yield the batches of a whole file. One that holds no records, or only unreadable ones, is an `InputError`."""
        withheld: list[RecordBatch] = []  # until a record has been read
        has_records, error_count = False, 0
        for batch in self.read(table):
            has_records = has_records or bool(batch.counts.used or len(batch.records))
            if has_records or not (withheld or batch.errors):
                yield from withheld
                withheld.clear()
                yield batch
                continue
            withheld.append(batch)
            if (error_count := error_count + len(batch.errors)) > _MAX_LEADING_ERRORS:
                break
        if withheld:
            raise InputError(str(next(iter(withheld[0].errors.values()))))
        # A sensor that saw no traffic writes a log without records, and a frame may have no rows.
        if not has_records and table.unit == "line" and not is_sensor_table(table):
            raise InputError(f"{table.name}: the file holds no records")

    def read(self, table: Table) -> Iterator[RecordBatch]:
        """Yield the batches of `table`, which may be a part of a file."""
        for batch in self._select_reader(table):
            if len(self.notes) > _MAX_NOTES:
                for key, _ in self.notes.most_common()[_MAX_NOTES // 2 :]:
                    self.notes[key[0], "other new values"] += self.notes.pop(key)
            yield batch

    def _select_reader(self, table: Table) -> Iterator[RecordBatch]:
        # A model with categories has a second, one-hot schema, which `attack --threat paper` writes.
        has_flat_schema = self.encoder and self.schema.is_category.any() and table.header
        flat_schemas = [self.encoder.flat_encoder.schema] if self.encoder and has_flat_schema else []
        for schema in (*flat_schemas, self.schema):
            if not (columns := match_columns(table, schema, self.label)).missing:
                return read_table_batches(table, schema, columns, self.labels, self.notes)
        if self.schema.name == FLOWS.name and is_sensor_table(table):
            return read_flow_batches(table, self.schema, self.labels, self.label, include_names=self.include_names)
        message = describe_mismatch(table, self.schema, columns.missing)
        if (other := recognize_schema(table)) is FLOWS:
            message += (
                ". This is a sensor's log, so train a model that fits it: rnn-adv train --benign "
                f"{table.name} -o site.model"
            )
        elif other:
            message += f". These are {other.name} records, which need a model trained on such files"
        elif self.schema.name == FLOWS.name:
            resolver = ColumnResolver(table.header or ())
            missing = format_names(name for name in CONN_FIELDS if not resolver.find_all(name))
            message = (
                f"{table.name}: this model reads Zeek's conn.log, Suricata's EVE log or a packet "
                f"capture; for a conn.log it lacks {missing}"
            )
        raise InputError(message)

    def iterate_records(self, batches: Iterable[RecordBatch]) -> Iterator[Records]:
        """Yield the records of each of `batches`, with their context. The first unreadable one is an `InputError`."""
        window_counter, source, totals, counts_by_unit = FlowWindowCounter(), "", InputCounts(), CountsByUnit()
        for batch in map(window_counter.count_batch, batches):
            if batch.errors:
                raise InputError(str(next(iter(batch.errors.values()))))
            totals.add_counts(batch.counts)
            counts_by_unit.add_counts(batch.counts)
            source = source or batch.source
            yield batch.records
        check_input_used(source, totals)
        if set(+totals.skipped) - {HEADER_OR_BLANK}:
            log.info("Input: %s.", counts_by_unit)
        self.log_warnings()

    def collect_records(self, batches: Iterable[RecordBatch], dtype: type = float) -> Records:
        """Return all that `iterate_records` yields, as `dtype`."""
        parts: list[Records] = []
        for part in self.iterate_records(batches):
            # An empty part, such as that of a DNS log, has no labels, and must not make the whole unlabelled.
            if len(part) or not parts:
                parts = parts if parts and len(parts[0]) else []
                parts.append(part.with_values(_copy_to_own_pages(part.values, dtype)))
        records = concatenate_records(parts) if len(parts) > 1 else parts[0]
        return resolve_undecided(records, self.labels)

    def log_warnings(self) -> None:
        if self.encoder is None:  # with no model yet, every category is new
            self.notes = Counter({key: count for key, count in self.notes.items() if NEW_VALUE not in key[1]})
        for (name, description), count in self.notes.most_common(_MAX_NOTES_SHOWN):
            log.warning("%s: %s in %s record(s)", name, description, f"{count:,}")
        if remainder := self.notes.most_common()[_MAX_NOTES_SHOWN:]:
            log.warning(
                "%d more such values, %s times in all", len(remainder), f"{sum(count for _, count in remainder):,}"
            )
        self.notes.clear()


def load_records(
    data: Any, schema: Schema, labels: Labels = "optional", label: str | None = None, encoder: Encoder | None = None
) -> Records:
    """Read paths, a frame or mappings as records of `schema`. `Records` pass through."""
    if isinstance(data, Records):
        return data
    loader = RecordLoader(schema, labels, label, encoder)
    return loader.collect_records(loader.read_batches(data))

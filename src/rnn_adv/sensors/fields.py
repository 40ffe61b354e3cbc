"""Typed values from the columns of a sensor's log, with a reason for each cell that is unreadable."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache, reduce
from operator import or_

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError, format_names
from rnn_adv.readers.numbers import convert_to_numbers
from rnn_adv.sensors.addresses import canonicalize_addresses
from rnn_adv.sensors.protocols import PROTOCOL_NUMBERS, UNKNOWN_PROTOCOL

_MAX_TIME = 2.5e11  # seconds; the year 9892
_SAMPLE_SIZE = 4096  # rows; they usually hold every word of a column, which saves a pass over it
_MAX_COUNT = 2.0**64
_ISO_FORMAT = "%Y-%m-%dT%H:%M:%S%.f%#z"
_LOCAL_FORMAT = "%Y-%m-%dT%H:%M:%S.%6f"
_UNSET = ("-", "", "(empty)")
_BOOLEANS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}


def _quote_cell(cell: object) -> str:
    text = "" if cell is None else str(cell)
    return repr(text if len(text) <= 40 else text[:40] + "...")


def _parse_iso_seconds(column: pl.Series) -> Array:
    """Return NaN for each cell of `column` that is not in ISO 8601."""
    # Polars parses a fixed format without a zone five times as fast, and a sensor's times share one zone.
    if len(column) and (first := re.fullmatch(r".{19}\.\d{6}(Z|[+-][01]\d[0-5]\d)", column[0] or "")):
        local_text = column.str.strip_suffix(first[1])
        if (local_text.str.len_bytes() + len(first[1]) == column.str.len_bytes()).all():
            local = local_text.str.to_datetime(_LOCAL_FORMAT, time_unit="us", strict=False, cache=False)
            if not local.has_nulls():
                offset = datetime.strptime(first[1], "%z").utcoffset() or timedelta()
                return (local.to_physical().to_numpy() - offset // timedelta(microseconds=1)) / 1e6
    parsed = column.str.to_datetime(_ISO_FORMAT, time_unit="us", strict=False, cache=False)
    if parsed.has_nulls():
        text = column.str.strip_chars().str.replace(" ", "T").str.replace(r"(T[\d:.]+)$", "${1}Z")
        parsed = text.str.to_datetime(_ISO_FORMAT, time_unit="us", strict=False)
    return parsed.dt.epoch("us").to_numpy() / 1e6


class _SelectedColumns(Mapping[str, pl.Series]):
    """The rows at `indices` of `columns`. A column is gathered on access, as each record type uses only a few."""

    def __init__(self, columns: Mapping[str, pl.Series], indices: Array) -> None:
        positions = pl.Series(indices, dtype=pl.get_index_type())
        self._columns, self._gather = columns, cache(lambda name: columns[name].gather(positions))

    def __getitem__(self, name: str) -> pl.Series:
        return self._gather(name)

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


@dataclass
class FieldParser:
    """Parses the columns of `row_count` records, by the sensor's field names, and keeps each record's first error."""

    source: str
    columns: Mapping[str, pl.Series]  # without the fields that the log lacks
    row_count: int
    decimal: str | None = "."
    errors: dict[int, tuple[str, str]] = field(default_factory=dict)  # by index: the field and the reason

    def select_rows(self, indices: Array) -> FieldParser:
        """Return a parser of the records at the ascending `indices`."""
        if len(indices) == self.row_count:
            return FieldParser(self.source, self.columns, self.row_count, self.decimal)
        return FieldParser(self.source, _SelectedColumns(self.columns, indices), len(indices), self.decimal)

    def record_error(self, mask: Array, name: str, describe: Callable[[int], str]) -> None:
        """Mark the field `name` as unreadable where `mask` is true. `describe` gives the reason for an index."""
        for index in np.flatnonzero(mask).tolist():
            if index not in self.errors:
                self.errors[index] = (name, describe(index))

    def _record_invalid(self, mask: Array, name: str, expected: str) -> None:
        def describe(index: int) -> str:
            cell = self.get_column(name)[index]
            return "is missing" if cell is None or cell in _UNSET else f"{_quote_cell(cell)} is not {expected}"

        self.record_error(mask, name, describe)

    def require_columns(self, *names: str) -> None:
        """Raise an `InputError` if the log's header lacks any of `names`."""
        if missing := [name for name in names if name not in self.columns]:
            raise InputError(f"{self.source}: this log lacks {format_names(missing)}")

    def get_column(self, name: str) -> pl.Series:
        """Return the column `name` as it was read, or nulls if the log lacks it."""
        if name in self.columns:
            return self.columns[name]
        return pl.repeat(None, self.row_count, dtype=pl.String, eager=True)

    def has_value(self, *names: str) -> Array:
        """Return which records have a cell for any of `names`."""
        present = np.zeros(self.row_count, bool)
        for name in self.columns.keys() & names:
            present |= self.columns[name].is_not_null().to_numpy()
        return present

    def parse_text(self, name: str) -> pl.Series:
        """Return the text of `name`, with null for an unset or empty value."""
        column = self.get_column(name).cast(pl.String)
        if column.null_count() == len(column):
            return column
        if (first := column[0] or "") != first.strip(" "):  # an export pads all cells or none
            column = column.str.strip_chars(" ")
        is_unset = reduce(or_, (column.eq_missing(mark) for mark in _UNSET))
        return column.set(is_unset, None) if is_unset.any() else column

    def parse_boolean(self, name: str) -> pl.Series:
        """Return `name` as booleans, with null where it is not one."""
        if self.get_column(name).null_count() == self.row_count:
            return pl.repeat(None, self.row_count, dtype=pl.Boolean, eager=True)
        if (column := self.get_column(name)).dtype == pl.String:
            is_true = column.eq_missing("T")
            if (is_true | column.eq_missing("F")).all():
                return is_true
            if column.eq_missing("-").all():
                return is_true.clear(self.row_count)
        codes, words = self._factorize(name)
        return pl.Series([_BOOLEANS.get(word) for word in words], dtype=pl.Boolean).gather(codes)

    def parse_number(self, name: str, *, high: float = _MAX_COUNT, low: float = 0) -> Array:
        """Return floats from `low` to `high`, with NaN where `name` is unset. Other cells are errors and become 0."""
        column = self.get_column(name)
        parsed = column if column.dtype == pl.Float64 else convert_to_numbers(column, self.decimal)
        values = parsed.to_numpy()
        is_invalid = (values < low) | (values > high)
        if parsed is not column and parsed.has_nulls():
            is_invalid |= parsed.is_null().to_numpy()
        if not is_invalid.any():
            return values
        self._record_invalid(
            is_invalid, name, f"a number from 0 to {high:.0f}" if high < _MAX_COUNT else "a finite, non-negative number"
        )
        return np.where(is_invalid, 0, values)

    def parse_counts(self, *names: str) -> list[Array]:
        """Return the counters `names`. One error names all that a record lacks."""
        counts = [self.parse_number(name) for name in names]
        is_missing = np.isnan(counts)
        for index in np.flatnonzero(is_missing.any(0)).tolist():
            missing = [name for name, is_unset in zip(names, is_missing[:, index], strict=True) if is_unset]
            self.errors.setdefault(index, (", ".join(missing), "is missing"))
        return counts

    def parse_port(self, name: str, is_required: Array | bool = False) -> Array:
        """Return port numbers. An unset one is 0, and an error where `is_required`."""
        values = self.parse_number(name, high=65535)
        if (is_missing := np.isnan(values)).any():
            self._record_invalid(is_missing & is_required, name, "a port")
            values = np.where(is_missing, 0, values)
        return values.astype(np.int32)

    def parse_address(self, name: str) -> pl.Series:
        """Return addresses in canonical form."""
        addresses = canonicalize_addresses(self.get_column(name).cast(pl.String))
        if addresses.has_nulls():
            self._record_invalid(addresses.is_null().to_numpy(), name, "an IP address")
        return addresses

    def parse_time(self, name: str) -> Array:
        """Return seconds since 1970, from seconds, milliseconds or ISO 8601. A time without a zone is UTC."""
        column = self.get_column(name)
        if column.dtype.is_temporal():
            seconds = column.cast(pl.Datetime("us")).to_physical().to_numpy() / 1e6
        elif column.dtype == pl.String:
            seconds = _parse_iso_seconds(column)
            if (is_unparsed := np.isnan(seconds)).any():
                seconds = np.where(is_unparsed, convert_to_numbers(column, self.decimal).to_numpy(), seconds)
        else:
            seconds = column.cast(pl.Float64, strict=False).to_numpy()
        seconds = np.where(seconds > _MAX_TIME, seconds / 1000, seconds)
        is_invalid = ~((seconds >= 0) & (seconds <= _MAX_TIME))
        self._record_invalid(is_invalid, name, "a time in seconds since 1970 or in ISO 8601")
        return np.where(is_invalid, 0, seconds)

    def _factorize(self, name: str) -> tuple[Array, list[str]]:
        """Return the column's distinct words, stripped and in lower case, and each cell's index among them."""
        column = self.get_column(name).cast(pl.String).fill_null("")
        distinct = column.head(_SAMPLE_SIZE).unique()
        codes = column.cast(pl.Enum(distinct), strict=False)
        if codes.has_nulls():
            distinct = pl.concat([distinct, column.filter(codes.is_null()).unique()])
            codes = column.cast(pl.Enum(distinct))
        return codes.to_physical().to_numpy(), [word.strip().lower() for word in distinct.to_list()]

    def parse_code(self, name: str, convert: Callable[[str], int | None], expected: str) -> Array:
        """Return `convert` of each cell's lower-case text. Where that is None, the cell is not `expected`."""
        codes, words = self._factorize(name)
        values = [convert(word) for word in words]
        if None in values:
            self._record_invalid(np.array([value is None for value in values])[codes], name, expected)
        return np.array([value or 0 for value in values], np.int32)[codes]

    def parse_protocol(self, name: str) -> Array:
        """Return IANA protocol numbers, from names or numbers."""

        def convert_protocol(word: str) -> int | None:
            if word.isdecimal():
                return min(int(word[:9]), UNKNOWN_PROTOCOL)
            return None if word in _UNSET else PROTOCOL_NUMBERS.get(word, UNKNOWN_PROTOCOL)

        return self.parse_code(name, convert_protocol, "a protocol")

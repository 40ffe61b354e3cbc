"""Convert cells to field values, and record a reason for each cell that has none."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.csv_output import escape_formula
from rnn_adv.errors import InputError
from rnn_adv.readers.numbers import convert_to_numbers
from rnn_adv.schema import Field
from rnn_adv.schema.fields import MAX_CATEGORIES, normalize_category
from rnn_adv.schema.records import merge_names
from rnn_adv.text import looks_numeric

MAX_CATEGORY_LENGTH = 1000
NEW_VALUE = "the new value"


def quote_cell(cell: object) -> str:
    """Return `cell` quoted and truncated, for a message."""
    text = "" if cell is None else str(cell)
    return repr(text if len(text) <= 40 else text[:40] + "...")


def normalize_cell(cell: str | None) -> str:
    """Return `cell` in NFC form, without outer whitespace or the apostrophe that `escape_formula` adds."""
    text = unicodedata.normalize("NFC", cell or "").strip().strip("\0")
    return text[1:].strip() if text.startswith("'") and escape_formula(text[1:]) == text else text


@dataclass
class CellParser:
    """Converts the columns of one chunk, and keeps the first error of each row."""

    decimal: str | None
    notes: Counter[tuple[str, str]]  # record counts by field name and warning
    errors: dict[int, tuple[str, str]] = field(default_factory=dict)  # field name and reason, by row index

    def record_error(self, row_mask: Array, name: str, reason: str | Callable[[int], str]) -> None:
        """Record an error in the field `name` for each row in `row_mask`. A callable `reason` takes the row index."""
        for row in np.flatnonzero(row_mask).tolist():
            if row not in self.errors:
                self.errors[row] = (name, reason if isinstance(reason, str) else reason(row))

    def parse_numbers(self, column: pl.Series, spec: Field) -> Array:
        """Return `column` as finite values of the field `spec`. A row with an error gets a placeholder."""
        if spec.blank_markers and column.dtype == pl.String:
            markers = [marker.lower() for marker in spec.blank_markers]
            column = column.set(column.str.strip_chars().str.to_lowercase().is_in(markers).fill_null(False), "")
        parsed = (
            column
            if column.dtype in (pl.Float64, pl.Int64) and not column.has_nulls()
            else convert_to_numbers(column, self.decimal)
        )
        values = parsed.to_numpy()
        if not len(values):
            return values
        low, high = values.min(), values.max()
        if not np.isfinite(low) or not np.isfinite(high):
            values = self._replace_nonfinite(values, parsed.is_null().to_numpy(), column, spec)
            low, high = values.min(), values.max()
        if low < spec.low or high > spec.high:
            outside_count = np.count_nonzero((values < spec.low) | (values > spec.high))
            self.notes[spec.name, f"outside its range of {spec.low:g} to {spec.high:g}"] += int(outside_count)
        return values

    def _replace_nonfinite(self, values: Array, is_unparsed: Array, column: pl.Series, spec: Field) -> Array:
        def describe_error(row: int) -> str:
            cell = column[row]
            if is_unparsed[row] and looks_numeric(str(cell)) and "," in str(cell):
                return f"{quote_cell(cell)} is ambiguous: its comma could mark decimals or thousands"
            return "is empty" if cell is None or not str(cell).strip() else f"{quote_cell(cell)} is not a finite number"

        is_invalid = is_unparsed | (np.isnan(values) & (spec.blank is None)) | (np.isinf(values) & (not spec.infinite))
        self.record_error(is_invalid, spec.name, describe_error)
        placeholder = min(max(0.0, spec.low), spec.high)
        high, low = (spec.high, max(spec.low, -spec.high)) if spec.infinite else (placeholder, placeholder)
        return np.nan_to_num(values, nan=placeholder if spec.blank is None else spec.blank, posinf=high, neginf=low)

    def parse_categories(self, column: pl.Series, spec: Field) -> tuple[Array, tuple[str, ...]]:
        """Return the code of each cell of `column`, and the categories of `spec` followed by any new ones."""
        codes, names = encode_categories(column.alias(spec.name), spec.categories, normalize_category)
        if len(names) > len(spec.categories):
            expects_text = bool(spec.categories) and not any(map(looks_numeric, spec.categories))
            counts = np.bincount(codes, minlength=len(names))
            for code in range(len(spec.categories), len(names)):
                if reason := _validate_category(names[code], spec, expects_text):
                    self.record_error(codes == code, spec.name, reason)
                elif spec.categories:
                    self.notes[spec.name, f"{NEW_VALUE} {quote_cell(names[code])}"] += int(counts[code])
        return codes, names


def _validate_category(value: str, spec: Field, expects_text: bool) -> str | None:
    """Return why `value` cannot be a category of `spec`, or None."""
    if not value and spec.blank is None:
        return "is empty"
    if expects_text and looks_numeric(value):
        return (
            f"{quote_cell(value)} is a numeric code where a name such as {spec.categories[0]!r} "
            "belongs; the coding cannot be known"
        )
    if len(value) > MAX_CATEGORY_LENGTH or "\n" in value:
        return f"{quote_cell(value)} spans lines or is longer than {MAX_CATEGORY_LENGTH} characters"
    return None


def encode_categories(
    column: pl.Series, known: tuple[str, ...], key: Callable[[str], str]
) -> tuple[Array, tuple[str, ...]]:
    """Return each cell's code, and the names that the codes index: `known`, then the values new under `key`."""
    column = column.cast(pl.String).rechunk()
    column = column.fill_null("") if column.has_nulls() else column
    if known and not (exact := column.cast(pl.Enum(known), strict=False)).has_nulls():
        return exact.to_physical().to_numpy(), known
    distinct = column.unique(maintain_order=True)
    if len(distinct) > MAX_CATEGORIES:
        raise InputError(
            f"{column.name} has more than the limit of {MAX_CATEGORIES:,} distinct values, "
            f"such as {quote_cell(distinct[-1])}"
        )
    names, codes = merge_names(known, [normalize_cell(cell) for cell in distinct], key)
    return codes[column.cast(pl.Enum(distinct)).to_physical().to_numpy()], names

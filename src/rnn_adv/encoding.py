"""The encoder: one-hot categories, and an increasing piecewise-linear map into [0, 1] for each number."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_kernel
from rnn_adv.compute.simd import count_trailing_zeros, load_scalar, load_vector, mask_greater, mask_unequal
from rnn_adv.compute.threads import map_parallel, split_blocks
from rnn_adv.errors import InputError
from rnn_adv.schema import Field, Records, Schema

Scaling = Literal["minmax", "log", "quantile"]

KNOTS = 64  # per field, the last always padding
MAX_INPUTS = 20_000
_MAX_VALUE = 1e37  # raw values are rounded to float32 before they are scaled
_QUANTILE_ROWS = 200_000


@dataclass(frozen=True, eq=False)
class Encoder:
    """`knots` (raw, float32) and `levels` (encoded) hold a row per field; knots are padded with infinity."""

    schema: Schema
    knots: Array
    levels: Array

    def __post_init__(self) -> None:
        shape = (len(self.schema.fields), KNOTS)
        if self.knots.shape != shape or self.levels.shape != shape or self.knots.dtype != np.float32:
            raise InputError("the encoder does not fit the schema")
        is_knot = np.isfinite(self.knots)
        is_increasing = (self.knots[:, 1:] > self.knots[:, :-1]) & (self.levels[:, 1:] > self.levels[:, :-1])
        if not (
            is_knot[:, :2].all()
            and np.all(self.knots[:, -1] == np.inf)
            and np.all(is_increasing | (self.knots[:, 1:] == np.inf))
            and np.all((self.levels >= 0) & (self.levels <= 1))
        ):
            raise InputError("the encoder's scales must rise within [0, 1]")
        if not 0 < self.input_count <= MAX_INPUTS:
            raise InputError(f"these fields give {self.input_count:,} inputs; the limit is {MAX_INPUTS:,}")

    @classmethod
    def fit(cls, records: Records, scaling: Scaling = "log", headroom: float = 0.0) -> Encoder:
        """Fit scales and categories. Categories that `records` lack get no input.

        A log scale keeps increasing for `headroom` times the range of the records, so that larger values differ.
        """
        if not len(records):
            raise InputError("there are no records to learn from")
        knots = np.full((len(records.schema.fields), KNOTS), np.inf, np.float32)
        levels, observed_categories = np.ones(knots.shape), {}
        for index, field in enumerate(records.schema.fields):
            column = records.values[:, index]
            if field.is_category:
                observed_categories[field.name] = tuple(
                    sorted(field.categories[int(code)] for code in np.unique(column))
                )
                raw, level = np.arange(2.0), np.arange(2.0)
            else:
                raw, level = _fit_scale(
                    np.clip(column, -_MAX_VALUE, _MAX_VALUE).astype(np.float32), field, scaling, headroom
                )
            knots[index, : len(raw)], levels[index, : len(raw)] = raw, level
        return cls(records.schema.with_categories(observed_categories), knots, levels)

    @cached_property
    def input_counts(self) -> Array:
        """Inputs per field."""
        return np.array([len(field.categories) if field.is_category else 1 for field in self.schema.fields])

    @cached_property
    def input_offsets(self) -> Array:
        return np.cumsum(self.input_counts) - self.input_counts

    @cached_property
    def input_count(self) -> int:
        return int(self.input_counts.sum())

    @cached_property
    def field_indices(self) -> Array:
        """The index of each input's field."""
        return np.repeat(np.arange(len(self.input_counts)), self.input_counts)

    @cached_property
    def raw_bounds(self) -> tuple[Array, Array]:
        """The raw values beyond which each scale is flat."""
        return self.knots[:, 0].astype(float), np.max(
            self.knots, 1, where=np.isfinite(self.knots), initial=-np.inf
        ).astype(float)

    @cached_property
    def _kernel_tables(self) -> tuple[Array, ...]:
        with np.errstate(invalid="ignore"):
            slopes = np.nan_to_num(np.diff(self.levels, append=1.0) / np.diff(self.knots.astype(float), append=np.inf))
        categories = np.where(self.schema.is_category, self.input_counts, -1)
        return self.knots, self.levels, slopes, self.raw_bounds[1].astype(np.float32), self.input_offsets, categories

    def encode(self, records: Records) -> Array:
        """Return float32 inputs of shape (record_count, input_count). An unseen category sets none of its inputs."""
        return self.encode_values(records.recode_categories(self.schema).values)

    def encode_values(self, values: Array) -> Array:
        """Encode `values` of shape (row_count, field_count), whose category codes follow this encoder's schema."""
        if values.shape[1:] != (len(self.input_counts),):
            raise ValueError(f"expected rows of {len(self.input_counts)} fields, not an array of shape {values.shape}")
        out = np.empty((len(values), self.input_count), np.float32)

        def encode_block(rows: slice) -> None:
            # Numba compiles once for each memory layout. A broadcast has the general one, whatever `values` has.
            copies = np.broadcast_to(np.asarray(values[rows], float), (2, *values[rows].shape))
            _encode_values(copies, *self._kernel_tables, out[rows])

        map_parallel(encode_block, split_blocks(len(out), 4096) if len(out) else ())
        return out

    def unscale_column(self, column: int, level: Array) -> Array:
        """Return the raw values of the numeric field `column` that encode to `level`."""
        is_knot = np.isfinite(self.knots[column])
        return np.interp(level, self.levels[column, is_knot], self.knots[column, is_knot])

    def scale_column(self, column: int, raw: Array) -> Array:
        """Return the encoded values of `raw` in float64: for choosing values, not for scoring them."""
        is_knot = np.isfinite(self.knots[column])
        return np.interp(raw, self.knots[column, is_knot], self.levels[column, is_knot])

    def decode(self, x: Array, near: Array) -> Array:
        """Return unrounded raw values for `x`. A field that encodes as it does in `near` keeps that value exactly.

        A category switches once another of its inputs has risen halfway.
        """
        change, values = x - self.encode_values(near), near.astype(float)
        for column in np.unique(self.field_indices[change.any(0)]):
            span = slice(self.input_offsets[column], self.input_offsets[column] + self.input_counts[column])
            if self.schema.is_category[column]:
                rows = np.flatnonzero(change[:, span].max(1) >= 0.5)
                values[rows, column] = change[rows, span].argmax(1)
            else:
                rows = np.flatnonzero(change[:, span.start])
                values[rows, column] = self.unscale_column(column, x[rows, span.start])
        return values

    @cached_property
    def flat_encoder(self) -> Encoder:
        """The same inputs as one free number each, such as `service=http`: the paper's view of a record."""
        fields: list[Field] = []
        for field, low, high in zip(self.schema.fields, *self.raw_bounds, strict=True):
            if field.is_category:
                fields += [Field(f"{field.name}={value}", high=1.0) for value in field.categories]
            else:
                fields.append(replace(field, low=low, high=high, step=0.0))
        schema = replace(self.schema, fields=tuple(fields), rules=(), derived={}, realistic=None, layouts=())
        return Encoder(schema, self.knots[self.field_indices], self.levels[self.field_indices])

    def flatten_records(self, records: Records) -> Records:
        """Return `records` as records of `flat_encoder`'s schema."""
        records = records.recode_categories(self.schema)
        values = records.values[:, self.field_indices].astype(float)
        one_hot = self.schema.is_category[self.field_indices]
        values[:, one_hot] = (
            values[:, one_hot] == (np.arange(self.input_count) - self.input_offsets[self.field_indices])[one_hot]
        )
        return replace(records, schema=self.flat_encoder.schema, values=values)


def _compute_signed_log(values: Array) -> Array:
    return np.sign(values) * np.log1p(np.abs(values))


def _fit_scale(column: Array, field: Field, scaling: Scaling, headroom: float) -> tuple[Array, Array]:
    low, high = float(column.min()), float(column.max())
    if headroom:
        margin = (high - low + 1) * headroom if field.scale == "log" else (high - low or 1) * min(headroom, 1)
        low, high = (
            max(min(field.low, low), low - margin, -_MAX_VALUE),
            min(max(field.high, high), high + margin, _MAX_VALUE),
        )
    if high == low:
        high = low + max(1.0, abs(low) / 16)
    raw, curve = np.array([low, high]), np.asarray
    if scaling != "minmax" and field.scale == "log":
        first, last = _compute_signed_log(raw)
        spaced = np.linspace(first, last, 31 if scaling == "quantile" else KNOTS - 1)[1:-1]
        raw, curve = np.append(raw, np.sign(spaced) * np.expm1(np.abs(spaced))), _compute_signed_log  # type: ignore[assignment]
    sample = column[:0]
    if scaling == "quantile":
        sample = np.sort(column[:: -(-len(column) // _QUANTILE_ROWS)])
        inner = sample[(sample > sample[0]) & (sample < sample[-1])]  # most fields have point masses at their extremes
        if len(inner):
            raw = np.append(raw, np.quantile(inner, np.linspace(0, 1, 30), method="nearest"))
        raw = np.append(raw, sample[[0, -1]])
    raw = np.unique(raw.astype(np.float32)).astype(float)
    level = normalize_range(curve(raw))
    if len(sample):
        level = normalize_range(
            level + normalize_range(np.searchsorted(sample, raw, "left") + np.searchsorted(sample, raw, "right"))
        )
    keep = np.diff(level, prepend=-1.0) > 0
    return raw[keep], level[keep]


def normalize_range(values: Array) -> Array:
    """Map ascending `values` linearly onto [0, 1]."""
    return (values - values[0]) / ((values[-1] - values[0]) or 1)


@compile_kernel
def _encode_values(
    copies: Array,
    knots: Array,
    levels: Array,
    slopes: Array,
    maxima: Array,
    starts: Array,
    categories: Array,
    out: Array,
) -> None:
    values, raws = copies[0], np.empty((1, 64), np.float32)
    for first in range(0, len(values), 64):  # few enough rows to stay in cache across columns
        count = min(64, len(values) - first)
        for row in range(first, first + count):
            for index in range(out.shape[1]):
                out[np.uintp(row), np.uintp(index)] = 0
        for column in range(values.shape[1]):
            start, size = np.uintp(starts[column]), categories[column]
            if size >= 0:
                for row in range(first, first + count):
                    if 0 <= load_scalar(values, row, column) < size:
                        out[np.uintp(row), start + np.uintp(load_scalar(values, row, column))] = 1
                continue
            for k in range(count):
                raws[0, k] = load_scalar(values, first + k, column)
            scale, bottom, top = load_vector(knots, column, 0, KNOTS), knots[column, 0], maxima[column]
            # Most values lie at the bottom of their scale, and their input is zero already.
            pending = mask_unequal(load_vector(raws, 0, 0, 64), bottom) if levels[column, 0] == 0 else -1
            pending &= ~(-2 << (count - 1))
            while pending:
                k, pending = count_trailing_zeros(pending), pending & (pending - 1)
                value = load_scalar(raws, 0, k)
                raw = min(value if value > bottom else bottom, top)
                knot = count_trailing_zeros(mask_greater(scale, raw)) - 1
                rise = (np.float64(raw) - load_scalar(knots, column, knot)) * load_scalar(slopes, column, knot)
                level = min(load_scalar(levels, column, knot) + rise, load_scalar(levels, column, knot + 1))
                out[np.uintp(first + k), start] = level if value == value else np.nan

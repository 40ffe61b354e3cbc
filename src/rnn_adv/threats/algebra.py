"""Evaluates rules and formulas on NumPy columns, and rounds values to their grids."""

from functools import reduce
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.models.interval_program import MAX_MAGNITUDE, get_member_mask
from rnn_adv.schema import Field, Schema
from rnn_adv.schema.expressions import TOLERANCE, Term

type Rows = Array | slice

ALL_ROWS = slice(None)


def _is_at_most(a: Array, b: Array) -> Array:
    return a <= b + TOLERANCE * np.maximum(1, np.abs(b))


_OPERATIONS: dict[str, Any] = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide,
    "min": np.fmin, "max": np.fmax, "floor": np.floor, "round": np.rint, "where": np.where,
    "and": lambda *parts: reduce(np.logical_and, parts), "or": lambda *parts: reduce(np.logical_or, parts),
    "not": np.logical_not,
    "<=": _is_at_most, ">=": lambda a, b: _is_at_most(b, a), "<": np.less, ">": np.greater,
    "==": lambda a, b: _is_at_most(a, b) & _is_at_most(b, a),
    "!=": lambda a, b: ~(_is_at_most(a, b) & _is_at_most(b, a)),
}  # fmt: skip


@np.errstate(all="ignore")
def _evaluate_part(part: Term, schema: Schema, values: Array, start: Array, rows: Rows) -> Any:
    """Not a closure: a recursive one is a reference cycle, which would keep `values` alive."""
    if part.kind == "number":
        return np.float64(part.number)
    if not part.field:
        return _OPERATIONS[part.kind](*(_evaluate_part(each, schema, values, start, rows) for each in part.parts))
    column = schema.field_index[part.field]
    if part.kind == "is":
        return get_member_mask(part.options, schema.fields[column].categories)[values[:, column].astype(np.intp)]
    return start[rows, column] if part.kind == "old" else values[:, column]


def evaluate_term(term: Term, schema: Schema, values: Array, start: Array, rows: Rows = ALL_ROWS) -> Array:
    """Return `term` for each row of `values` (record_count, field_count); `start[rows]` holds the `old` values."""
    result = _evaluate_part(term, schema, values, start, rows)
    return result if result.ndim else np.full(len(values), result)


def round_to_grid(values: Array, step: float | Array, rounding: Any = np.rint) -> Array:
    """Return multiples of `step` with short decimal forms (0.07, not 0.07000000000000001). Step 0 is a no-op."""
    steps_per_unit = 1 / np.where(step, step, 1)
    scaled = values * steps_per_unit
    rounded = np.rint(scaled)
    if rounding is not np.rint:
        with np.errstate(invalid="ignore"):
            rounded = np.where(np.abs(scaled - rounded) < 1e-7, rounded, rounding(scaled))
    return np.where(step, rounded / steps_per_unit, values)


def clamp_to_field(result: Array, field: Field) -> Array:
    """Return a formula's `result` as a value of `field`: on its grid and within its range."""
    low = max(field.low, -MAX_MAGNITUDE)
    result = np.where(np.isnan(result), low if field.blank is None else field.blank, result)
    return np.clip(round_to_grid(np.clip(result, -MAX_MAGNITUDE, MAX_MAGNITUDE), field.step), low, field.high)

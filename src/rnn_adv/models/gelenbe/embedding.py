"""The piecewise-linear embedding: from encoded inputs to the activations of the network's input neurons.

An embedded input has one neuron for each knot. Its value, clamped to [0, 1], activates the two neighboring knots by
linear interpolation. A linear input has one neuron, whose activation is the value itself: this is the case of knots
at 0 and 1 with zero weights at the first, so that neuron is omitted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_inline, compile_unmanaged_kernel
from rnn_adv.compute.simd import count_trailing_zeros, load_scalar, load_vector, mask_greater
from rnn_adv.errors import InputError

MAX_KNOTS = 32
MIN_KNOT_SPACING = 1e-6
# Smaller values count as 0. With the minimum spacing, no activation is then subnormal, so its error is relative.
FLUSH_LIMIT = 2.0**-100
KNOT, INVERSE_WIDTH, IS_EMBEDDED = range(3)  # rows of a knot table


@dataclass(frozen=True, eq=False)
class Embedding:
    """`knot_counts` has the number of neurons of each input, and `knots` the float32 position of every neuron."""

    knot_counts: Array
    knots: Array

    def __post_init__(self) -> None:
        counts, knots = self.knot_counts, self.knots
        if not (
            (counts.ndim, counts.dtype.name, knots.dtype.name) == (1, "int64", "float32")
            and np.all((counts >= 1) & (counts <= MAX_KNOTS))
            and knots.shape == (counts.sum(),)
        ):
            raise InputError(f"the embedding must have 1 to {MAX_KNOTS} knots for each input")
        if not (
            np.all(knots[self.offsets[1:] - 1] == 1)
            and np.all(knots[self.offsets[:-1]] == (counts == 1))
            and np.all(np.delete(np.diff(knots), self.offsets[1:-1] - 1) >= MIN_KNOT_SPACING)
        ):
            raise InputError(f"each input's knots must increase from 0 to 1 in steps of at least {MIN_KNOT_SPACING:g}")

    @classmethod
    def from_knots(cls, knots_by_input: Sequence[Array | None]) -> Embedding:
        """Build an embedding from each input's knots. None stands for a linear input."""
        parts = [np.ones(1) if knots is None else knots for knots in knots_by_input]
        return cls(np.array([len(part) for part in parts], np.int64), np.concatenate(parts, dtype=np.float32))

    @classmethod
    def create_linear(cls, input_count: int) -> Embedding:
        """Return the embedding of the paper's network, in which every input is linear."""
        return cls(np.ones(input_count, np.int64), np.ones(input_count, np.float32))

    @property
    def is_linear(self) -> bool:
        return len(self.knots) == len(self.knot_counts)

    @cached_property
    def offsets(self) -> Array:
        """The index of each input's first neuron, followed by the number of neurons."""
        return np.append(0, np.cumsum(self.knot_counts))

    @cached_property
    def float64_table(self) -> Array:
        """Each neuron's knot and inverse segment width, and whether each input is embedded; padded for vector loads."""
        knots = np.append(self.knots, np.ones(MAX_KNOTS)).astype(float)
        widths = np.diff(knots, append=1.0)
        is_embedded = np.pad(self.knot_counts > 1, (0, len(knots) - len(self.knot_counts)))
        return np.stack([knots, 1 / np.where(widths > 0, widths, np.inf), is_embedded])

    @cached_property
    def table(self) -> Array:
        return self.float64_table.astype(np.float32)

    def compute_ranges(self, coefficients: Array, start: Array, low: Array, high: Array) -> Array:
        """Analyze the piecewise-linear functions that have the values `coefficients` at the knots.

        `coefficients` has shape (row_count, neuron_count), and the other arrays (row_count, input_count); all are
        float64. The result has shape (4, row_count, input_count): each function's value at `start`, its minimum and
        maximum between `low` and `high`, and the position of the minimum.
        """
        result = np.empty((4, *start.shape))
        _compute_ranges(self.offsets, self.float64_table, np.ascontiguousarray(coefficients), start, low, high, result)
        return result


@compile_inline
def locate_value(offsets: Array, table: Array, index: int, value: Any) -> tuple[int, int, Any, Any]:
    """Return the two neurons that `value` of input `index` activates, and their activations. NaN propagates.

    A knot belongs to the segment above it. A linear input has its one neuron twice, the first time with activation 0.
    """
    first, stop = offsets[np.uintp(index)], offsets[np.uintp(index + 1)]
    zero, one = table.dtype.type(0), table.dtype.type(1)
    if stop - first == 1:
        return first, first, zero, value
    value = zero if value < FLUSH_LIMIT else one if value > one else value
    is_above = mask_greater(load_vector(table, KNOT, first + 1, MAX_KNOTS), value)
    lower = first + count_trailing_zeros(is_above | 1 << (stop - first - 2))
    scale = load_scalar(table, INVERSE_WIDTH, lower)
    # Each activation has its own difference: one minus the other would lose its relative accuracy.
    lower_activation = (load_scalar(table, KNOT, lower + 1) - value) * scale
    return lower, lower + 1, lower_activation, (value - load_scalar(table, KNOT, lower)) * scale


@compile_inline
def append_activations(
    offsets: Array, table: Array, index: int, value: Any, neurons: Array, activations: Array, count: int
) -> int:
    """Append the non-zero activations of one input to the first `count` entries, and return the new count."""
    lower, upper, lower_activation, upper_activation = locate_value(offsets, table, index, value)
    if lower != upper:
        neurons[np.uintp(count)], activations[np.uintp(count)] = lower, lower_activation
        count += lower_activation != 0
    neurons[np.uintp(count)], activations[np.uintp(count)] = upper, upper_activation
    return count + (upper_activation != 0)


@compile_unmanaged_kernel
def _compute_ranges(
    offsets: Array, table: Array, coefficients: Array, start: Array, low: Array, high: Array, out: Array
) -> None:
    for row in range(len(start)):
        for index in range(start.shape[1]):
            first, at_low = _interpolate_row(offsets, table, coefficients, low, row, index)
            last, at_high = _interpolate_row(offsets, table, coefficients, high, row, index)
            minimum, maximum = min(at_low, at_high), max(at_low, at_high)
            position = low[row, index] if at_low <= at_high else high[row, index]
            for neuron in range(first + 1, last + 1):
                value = load_scalar(coefficients, row, neuron)
                position = load_scalar(table, KNOT, neuron) if value < minimum else position
                minimum, maximum = min(minimum, value), max(maximum, value)
            out[0, row, index] = _interpolate_row(offsets, table, coefficients, start, row, index)[1]
            out[1, row, index], out[2, row, index], out[3, row, index] = minimum, maximum, position


@compile_inline
def _interpolate_row(
    offsets: Array, table: Array, coefficients: Array, x: Array, row: int, index: int
) -> tuple[int, Any]:
    lower, upper, lower_activation, upper_activation = locate_value(offsets, table, index, load_scalar(x, row, index))
    value = lower_activation * load_scalar(coefficients, row, lower)
    return lower, value + upper_activation * load_scalar(coefficients, row, upper)

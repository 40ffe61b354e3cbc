"""A feasible set in encoded units: a box for each row, and a budget."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_inline, compile_kernel, disable_refcounting
from rnn_adv.compute.products import LANES, dot_rows
from rnn_adv.compute.simd import (
    load_clipped,
    load_scalar,
    mask_unequal,
    max_lanes,
    min_lanes,
    select_greater,
    store_clipped,
    store_scalar,
)
from rnn_adv.errors import InputError

L0, L2, LINF = range(3)
_NORMS = {"l0": L0, "l2": L2, "linf": LINF}


@dataclass(frozen=True, eq=False)
class Space:
    """`low` and `high` have a row for each row of `start`, or one row for all."""

    start: Array
    low: Array
    high: Array
    field_indices: Array  # an L0 budget counts fields, and a category has several inputs
    norm: Literal["l0", "l2", "linf"] = "l0"
    budget: float | None = None

    @classmethod
    def around(
        cls, x: Array, norm: Literal["l0", "l2", "linf"] = "l0", budget: float | None = None,
        low: Array | float = 0.0, high: Array | float = 1.0,
    ) -> Space:  # fmt: skip
        """Return the space in which every input of `x` (row_count, input_count) is free between `low` and `high`."""
        x = np.ascontiguousarray(x, np.float32)
        rows = len(x) if max(np.ndim(low), np.ndim(high)) == 2 else 1
        low, high = (np.array(np.broadcast_to(end, (rows, x.shape[1])), np.float32, order="C") for end in (low, high))
        is_inside_all = not x.size or (x.min() >= low.max() and x.max() <= high.min())
        if not is_inside_all and not np.all((low <= x) & (x <= high)):
            raise InputError("every input must be a number between its low and high ends")
        return cls(x, low, high, np.arange(x.shape[1]), norm, budget)

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: Array | slice) -> Space:
        ends = slice(None) if len(self.low) != len(self.start) else rows
        return replace(self, start=self.start[rows], low=self.low[ends], high=self.high[ends])

    @property
    def limits(self) -> tuple[Array, Array, Array]:
        return self.start, self.low, self.high

    @property
    def field_budget(self) -> int:
        fields = int(self.field_indices[-1]) + 1
        return fields if self.norm != "l0" or self.budget is None else int(min(self.budget, fields))

    @property
    def radius(self) -> float:
        return np.inf if self.norm == "l0" or self.budget is None else float(self.budget)

    def project(self, x: Array, rows: Array, importance: Array | None = None) -> None:
        """Move `x`, candidates for `rows`, into the space. An L0 budget keeps the changes of highest `importance`."""
        _project_rows(x, rows, self.limits, _NORMS[self.norm if self.radius < np.inf else "l0"], self.radius)
        if self.field_budget <= self.field_indices[-1]:
            _keep_best_fields(
                x,
                rows,
                self.start,
                x if importance is None else importance,
                importance is not None,
                self.field_indices,
                self.field_budget,
            )

    def take_ascent_step(self, x: Array, rows: Array, gradient: Array, share: float) -> Array:
        """Step `x` by `share` of the budget in the steepest direction for the norm. Return which rows moved."""
        size, has_moved = min(share * (self.radius if self.radius < np.inf else 1.0), 1e30), np.empty(len(x), bool)
        gradient = np.ascontiguousarray(gradient, np.float32)
        _take_ascent_steps(x, rows, self.limits, gradient, size, self.norm == "l2", has_moved)
        self.project(x, rows, gradient)
        return has_moved

    def select_fields(self, gradient: Array) -> Space:
        """Return a box within an L0 budget, in which only the fields with the best linearized gain are free."""
        if self.field_budget > self.field_indices[-1]:
            return self
        x = self.start.copy()
        self.take_ascent_step(x, np.arange(len(x)), gradient, np.inf)
        first_inputs = np.flatnonzero(np.diff(self.field_indices, prepend=-1))
        free = np.logical_or.reduceat(x != self.start, first_inputs, 1)[
            :, np.unique(self.field_indices, return_inverse=True)[1]
        ]
        return replace(
            self, low=np.where(free, self.low, self.start), high=np.where(free, self.high, self.start), budget=None
        )


@compile_inline
def get_row_limits(limits: tuple[Array, Array, Array], row: int) -> tuple[Array, Array, Array]:
    start, low, high = limits
    return start[row], low[min(row, len(low) - 1)], high[min(row, len(high) - 1)]


@compile_inline
def load_limits(limits: tuple[Array, Array, Array], row: int, column: int) -> tuple[Any, Any]:
    """Return vectors of the low and the high ends of `row`, from `column` on."""
    _, low, high = limits
    low_row, high_row = min(row, low.shape[0] - 1), min(row, high.shape[0] - 1)
    return load_clipped(low, low_row, column, LANES), load_clipped(high, high_row, column, LANES)


@compile_inline
def mask_blocked_lanes(gradient: Any, point: Any, low: Any, high: Any) -> Any:
    """Return the vector `gradient` with zeros where it points out of the box."""
    downward = select_greater(0, gradient, select_greater(point, low, gradient, 0), 0)
    return select_greater(gradient, 0, select_greater(high, point, gradient, 0), downward)


@compile_inline
def compute_signs(vector: Any) -> Any:
    return select_greater(vector, 0, 1, select_greater(0, vector, -1, 0))


@compile_kernel
def _take_ascent_steps(
    x: Array, rows: Array, limits: tuple[Array, Array, Array], gradient: Array, size: float, is_euclidean: bool,
    has_moved: Array,
) -> None:  # fmt: skip
    x, limits, gradient = disable_refcounting((x, limits, gradient))
    directions = np.empty((1, x.shape[1]), np.float32)
    for k in range(x.shape[0]):
        open_lanes, step = 0, np.float32(size)
        for i in range(0, x.shape[1], LANES):
            point, (low, high) = load_clipped(x, k, i, LANES), load_limits(limits, rows[k], i)
            direction = mask_blocked_lanes(load_clipped(gradient, k, i, LANES), point, low, high)
            open_lanes |= mask_unequal(direction, 0)
            if is_euclidean:
                store_clipped(directions, 0, i, direction)
            else:
                store_clipped(x, k, i, point + compute_signs(direction) * step)
        has_moved[k] = open_lanes != 0 and size > 0
        if is_euclidean:
            step /= max(np.sqrt(dot_rows(directions, 0, directions, 0)), np.float32(1e-30))
            for i in range(0, x.shape[1], LANES):
                store_clipped(x, k, i, load_clipped(x, k, i, LANES) + load_clipped(directions, 0, i, LANES) * step)


@compile_kernel
def _project_rows(x: Array, rows: Array, limits: tuple[Array, Array, Array], norm: int, radius: float) -> None:
    x, limits = disable_refcounting((x, limits))
    start, limit, changes = limits[0], np.float32(radius), np.empty((1, x.shape[1]), np.float32)
    for k in range(x.shape[0]):
        row = rows[k]
        for i in range(0, x.shape[1], LANES):
            origin, (low, high) = load_clipped(start, row, i, LANES), load_limits(limits, row, i)
            point = min_lanes(high, max_lanes(low, load_clipped(x, k, i, LANES)))
            if norm == LINF:
                point = min_lanes(origin + limit, max_lanes(origin - limit, point))
            elif norm == L2:
                store_clipped(changes, 0, i, point - origin)
            store_clipped(x, k, i, point)
        length = np.sqrt(dot_rows(changes, 0, changes, 0)) if norm == L2 else np.float32(0)
        if length > limit:
            for i in range(0, x.shape[1], LANES):
                change = load_clipped(changes, 0, i, LANES) * (limit / length)
                store_clipped(x, k, i, load_clipped(start, row, i, LANES) + change)


@compile_kernel
def _keep_best_fields(
    x: Array, rows: Array, start: Array, importance: Array, is_weighted: bool, field_indices: Array, budget: int
) -> None:
    scores = np.empty((1, field_indices[-1] + 1), np.float32)  # by field; -1 once it is kept
    for k in range(x.shape[0]):
        row = rows[k]
        for field in range(scores.shape[1]):
            store_scalar(scores, 0, field, 0)
        for i in range(x.shape[1]):
            change: Any = abs(load_scalar(x, k, i) - load_scalar(start, row, i))
            score = change * (abs(load_scalar(importance, k, i)) + 1e-20) if is_weighted else change
            if score > load_scalar(scores, 0, field_indices[i]):
                store_scalar(scores, 0, field_indices[i], score)
        for _ in range(budget):
            best, best_score = -1, np.float32(0)
            for field in range(scores.shape[1]):
                if load_scalar(scores, 0, field) > best_score:
                    best, best_score = field, load_scalar(scores, 0, field)
            if best < 0:
                break
            store_scalar(scores, 0, best, -1)
        for i in range(x.shape[1]):
            if load_scalar(scores, 0, field_indices[i]) >= 0:
                store_scalar(x, k, i, load_scalar(start, row, i))

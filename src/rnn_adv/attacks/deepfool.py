"""DeepFool (Moosavi-Dezfooli et al., 2016)."""

from dataclasses import dataclass, replace

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.attacks.base import ActiveSet, GradientAttack, Status
from rnn_adv.attacks.goals import Goal
from rnn_adv.attacks.minimal import restrict_to_field_budget
from rnn_adv.compute.jit import compile_kernel, disable_refcounting
from rnn_adv.compute.products import LANES, dot_rows
from rnn_adv.compute.simd import (
    broadcast_like,
    copy_row,
    load_clipped,
    load_vector,
    max_lanes,
    select_equal,
    select_greater,
    store_clipped,
    store_vector,
)
from rnn_adv.models.protocols import Differentiable, Pullback
from rnn_adv.threats.space import Space, compute_signs, load_limits

_MIN_MARGIN = 1e-4  # logits; without it, steps shrink below float32 just short of the boundary
_MAX_STEP, _DIRECTION, _STEP = range(3)  # rows of the solver's scratch


@dataclass(frozen=True, kw_only=True)
class DeepFool(GradientAttack):
    """Step to the nearest linearized boundary, inside the box: nearest in L2, or in L-infinity under such a budget."""

    steps: int = 50
    overshoot: float = 0.02

    def run(self, model: Differentiable, space: Space, goal: Goal, active_set: ActiveSet) -> None:
        space = restrict_to_field_budget(model, space, goal)
        class_goals = _split_goal_by_class(goal)
        for _ in range(self.steps):
            logits, pullback = model.linearize(active_set.x)
            step, length = self._compute_step(logits, pullback, space, class_goals[0], active_set)
            for class_goal in class_goals[1:]:
                other, other_length = self._compute_step(logits, pullback, space, class_goal, active_set)
                is_nearer = other_length < length
                step[is_nearer], length[is_nearer] = other[is_nearer], other_length[is_nearer]
            active_set.x += step
            space.project(active_set.x, active_set.rows)
            active_set.retire_rows((length == 0) | (length == np.inf), Status.STUCK)
            if not active_set:
                return

    def _compute_step(
        self, logits: Array, pullback: Pullback, space: Space, goal: Goal, active_set: ActiveSet
    ) -> tuple[Array, Array]:
        margin, row_gradient = goal.compute_margin(logits, active_set.rows)
        row_gradient[margin > 0] = 0
        step, required_gain = (
            pullback(row_gradient),
            np.where(margin > 0, 0, (_MIN_MARGIN - margin) * (1 + self.overshoot)),
        )
        return step, _solve_boundary_steps(
            active_set.x, active_set.rows, space.limits, step, required_gain, space.norm == "linf"
        )


def _split_goal_by_class(goal: Goal) -> list[Goal]:
    """Return goals for each row's first target class, its second, and so on."""
    if goal.target_mask.sum(1).max() <= 1:
        return [goal]
    rank = np.cumsum(goal.target_mask, 1) * goal.target_mask
    return [replace(goal, target_mask=rank == position) for position in range(1, rank.max() + 1)]


@compile_kernel
def _solve_boundary_steps(
    x: Array, rows: Array, limits: tuple[Array, Array, Array], gradient: Array, required_gain: Array, uses_sign: bool
) -> Array:
    """Replace each gradient by the shortest step in the box with `required_gain`; return its length, or infinity."""
    x, limits, gradient = disable_refcounting((x, limits, gradient))
    lengths, work = np.empty(x.shape[0]), np.empty((3, -(-x.shape[1] // LANES) * LANES), np.float32)
    zero = broadcast_like(load_vector(work, 0, 0, LANES), 0)
    for k in range(x.shape[0]):
        row, gain = rows[k], required_gain[k]
        if not 0 < gain < np.inf:
            for i in range(0, x.shape[1], LANES):
                store_clipped(gradient, k, i, zero)
            lengths[k] = gain
            continue
        for i in range(0, x.shape[1], LANES):
            slope, (low, high) = load_clipped(gradient, k, i, LANES), load_limits(limits, row, i)
            max_step = select_greater(slope, 0, high, low) - load_clipped(x, k, i, LANES)
            store_vector(work, _MAX_STEP, i, max_step)
            store_vector(
                work, _DIRECTION, i, select_equal(max_step, 0, 0, compute_signs(slope) if uses_sign else slope)
            )
            store_vector(work, _STEP, i, zero)
        # The gain is concave and piecewise linear in the step's scale, so Newton's method never overshoots.
        scale, remaining_gain = np.float32(0), np.float32(gain)
        for _ in range(12):
            rate = dot_rows(gradient, k, work, _DIRECTION)
            if not rate > 1e-30 or remaining_gain < 1e-3 * gain:
                break
            scale += remaining_gain / rate
            for i in range(0, x.shape[1], LANES):
                direction, max_step = load_vector(work, _DIRECTION, i, LANES), load_vector(work, _MAX_STEP, i, LANES)
                step = direction * scale
                size, max_size = max_lanes(step, 0 - step), max_lanes(max_step, 0 - max_step)
                step = select_greater(max_size, size, step, max_step)
                store_vector(work, _STEP, i, select_equal(direction, 0, load_vector(work, _STEP, i, LANES), step))
                store_vector(work, _DIRECTION, i, select_greater(max_size, size, direction, 0))
            remaining_gain = np.float32(gain) - dot_rows(gradient, k, work, _STEP)
        copy_row(work, _STEP, gradient, k)
        length = scale if uses_sign else np.sqrt(dot_rows(gradient, k, gradient, k))
        # A boundary that the box keeps out of reach ranks behind any other.
        lengths[k] = np.inf if not length > 0 else length + (1e6 if remaining_gain > 0.01 * gain else 0)
    return lengths

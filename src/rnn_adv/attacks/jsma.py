"""The Jacobian-based saliency map attack (Papernot et al., 2016; Algorithm 1 of the paper)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.attacks.base import ActiveSet, GradientAttack, Status
from rnn_adv.attacks.goals import Goal
from rnn_adv.compute.jit import compile_inline, compile_kernel, disable_refcounting
from rnn_adv.compute.products import LANES, dot_rows
from rnn_adv.compute.simd import count_trailing_zeros, load_vector, mask_greater, max_lanes, reduce_max
from rnn_adv.models.protocols import Differentiable, Pullback
from rnn_adv.threats.space import Space, get_row_limits


@dataclass(frozen=True, kw_only=True)
class JSMA(GradientAttack):
    """Change the most salient inputs by `theta`, a few at a time.

    Pairwise, each step moves two unused inputs in theta's direction: of the pairs whose summed derivative is
    positive for the target (alpha) and negative for the other classes (beta), that with the largest
    alpha * -beta. A last unit of budget goes to one input. On probabilities beta is -alpha.

    Otherwise each step moves the one input, up or down, with the best linearized gain in the goal's log-odds.
    """

    theta: float = 0.5
    pairwise: bool = True
    on: Literal["logits", "probabilities"] = "logits"
    steps: int = 200

    def run(self, model: Differentiable, space: Space, goal: Goal, active_set: ActiveSet) -> None:
        # For each input: 0 while unused, then the sign of its move; and whether its field is charged to the budget.
        signs, is_charged = np.zeros(active_set.x.shape, np.int8), np.zeros(active_set.x.shape, bool)
        budget_state = (space.field_indices, signs, is_charged, np.full(len(space), space.field_budget))
        theta = np.float32(np.copysign(min(abs(self.theta), space.radius), self.theta))
        for _ in range(self.steps if theta else 0):
            logits, pullback = model.linearize(active_set.x)
            logit_gradient = goal.compute_log_odds_gradient(logits, active_set.rows)
            if self.pairwise:
                derivatives = self._compute_derivatives(logit_gradient, pullback)
                has_moved = _move_pairs(active_set.x, active_set.rows, space.limits, *derivatives, theta, budget_state)
            else:
                has_moved = _move_singles(
                    active_set.x, active_set.rows, space.limits, pullback(logit_gradient), abs(theta), budget_state
                )
            if space.radius < np.inf:
                space.project(active_set.x, active_set.rows)
            active_set.retire_rows(~has_moved, Status.STUCK)
            if not active_set:
                return

    def _compute_derivatives(self, logit_gradient: Array, pullback: Pullback) -> tuple[Array, Array]:
        """Return alpha and minus beta. The target's log-odds rank inputs as its probability does."""
        if self.on == "logits":
            return pullback(np.maximum(logit_gradient, 0)), pullback(
                (logit_gradient <= 0) * -logit_gradient.max(1, keepdims=True)
            )
        alpha = pullback(logit_gradient)
        return alpha, alpha


@compile_inline
def _charge_field(budget_state: tuple[Array, ...], row: int, i: int, sign: int) -> None:
    field_indices, signs, is_charged, remaining_budget = budget_state
    signs[row, i] = sign
    remaining_budget[row] -= not is_charged[row, i]
    field, row_charged = field_indices[i], is_charged[row]
    for other in range(len(row_charged)):
        row_charged[other] |= field_indices[other] == field


@compile_inline
def _mask_better_partners(sums: Array, first: int, alpha_value: float, minus_beta_value: float, best: float) -> int:
    """Return a bit mask of the 64 inputs from `first` whose saliency with the given input exceeds `best`."""
    return mask_greater(
        max_lanes(load_vector(sums, 0, first, 64) + alpha_value, 0)
        * max_lanes(load_vector(sums, 1, first, 64) + minus_beta_value, 0),
        best,
    )


@compile_inline
def _find_best_pair(sums: Array, field_indices: Array, is_charged: Array, remaining_budget: int) -> tuple[int, int]:
    """Return the pair within budget with the largest saliency, or -1. `sums` has rows of alpha and minus beta."""
    gains, max_minus_betas = load_vector(sums, 0, 0, LANES), load_vector(sums, 1, 0, LANES)
    for first in range(LANES, sums.shape[1], LANES):
        gains, max_minus_betas = (
            max_lanes(gains, load_vector(sums, 0, first, LANES)),
            max_lanes(max_minus_betas, load_vector(sums, 1, first, LANES)),
        )
    max_alpha, max_minus_beta = reduce_max(gains), reduce_max(max_minus_betas)
    best, pair = 0.0, (-1, -1)
    # No pair beats its better half's saliency with an ideal partner, so promising inputs go first and rule out most.
    for share in (0.8, 0.3, 0.0):
        min_saliency = share * 4 * max(max_alpha, 0.0) * max(max_minus_beta, 0.0)
        for first in range(0, sums.shape[1], 64):
            candidates = _mask_better_partners(sums, first, max_alpha, max_minus_beta, max(best, min_saliency))
            while candidates:
                p, candidates = first + count_trailing_zeros(candidates), candidates & (candidates - 1)
                alpha_value, minus_beta_value = sums[0, p], sums[1, p]
                sums[0, p] = -np.inf  # all its pairs are tried now
                for others in range(0, sums.shape[1], 64):
                    better = _mask_better_partners(sums, others, alpha_value, minus_beta_value, best)
                    while better:
                        q, better = others + count_trailing_zeros(better), better & (better - 1)
                        cost = np.int64(not is_charged[p]) + np.int64(
                            not is_charged[q] and field_indices[p] != field_indices[q]
                        )
                        if cost <= remaining_budget:
                            best, pair = (sums[0, q] + alpha_value) * (sums[1, q] + minus_beta_value), (p, q)
                            better &= _mask_better_partners(sums, others, alpha_value, minus_beta_value, best)
    return pair


@compile_kernel
def _move_pairs(
    x: Array, rows: Array, limits: tuple[Array, Array, Array], alpha: Array, minus_beta: Array, theta: float,
    budget_state: tuple[Array, ...],
) -> Array:  # fmt: skip
    x, limits, alpha, minus_beta, budget_state = disable_refcounting((x, limits, alpha, minus_beta, budget_state))
    field_indices, signs, is_charged, remaining_budget = budget_state
    width, sign = x.shape[1], np.float32(np.sign(theta))
    sums, has_moved = np.full((2, -(-width // 64) * 64), -np.inf), np.zeros(len(x), np.bool_)
    alpha_value, minus_beta_value = sums[0], sums[1]
    for k in range(len(x)):
        if not dot_rows(alpha, k, alpha, k) and not dot_rows(minus_beta, k, minus_beta, k):
            continue
        row, point, by_target, by_others = rows[k], x[k], alpha[k], minus_beta[k]
        _, low, high = get_row_limits(limits, row)
        end, used, row_charged = high if theta > 0 else low, signs[row], is_charged[row]
        has_budget, count = remaining_budget[row] > 0, np.int32(0)
        for i in range(width):
            is_open = (used[i] == 0) & (point[i] != end[i]) & (row_charged[i] | has_budget)
            penalty = np.float32(0) if is_open else np.float32(-np.inf)
            alpha_value[i], minus_beta_value[i] = sign * by_target[i] + penalty, sign * by_others[i] + penalty
            count += np.int32(is_open)
        first, second = _find_best_pair(sums, field_indices, row_charged, remaining_budget[row])
        if first < 0 and (remaining_budget[row] == 1 or count == 1):
            best = 0.0
            for i in range(width):
                saliency = max(sign * by_target[i], 0.0) * minus_beta_value[i]  # the search overwrote alpha
                if saliency > best:
                    best, first = saliency, i
        for i in (first, second):
            if i >= 0:
                point[i] = min(max(point[i] + theta, low[i]), high[i])
                _charge_field(budget_state, row, i, 1)
                has_moved[k] = True
    return has_moved


@compile_kernel
def _move_singles(
    x: Array,
    rows: Array,
    limits: tuple[Array, Array, Array],
    gradient: Array,
    theta: float,
    budget_state: tuple[Array, ...],
) -> Array:
    x, limits, gradient, budget_state = disable_refcounting((x, limits, gradient, budget_state))
    _, signs, is_charged, remaining_budget = budget_state
    has_moved, gains = np.zeros(len(x), np.bool_), np.empty(x.shape[1], np.float32)
    for k in range(len(x)):
        row, point, logit_gradient = rows[k], x[k], gradient[k]
        _, low, high = get_row_limits(limits, row)
        used, best, best_index = signs[row], np.float32(0), -1
        for i in range(len(point)):
            max_step = high[i] - point[i] if logit_gradient[i] > 0 else point[i] - low[i]
            # An input never reverses direction, so the attack cannot cycle.
            gains[i] = (
                abs(logit_gradient[i]) * min(max_step, theta)
                if np.float32(used[i]) * logit_gradient[i] >= 0
                else np.float32(0)
            )
        for i in range(len(point)):
            if gains[i] > best and (remaining_budget[row] > 0 or is_charged[row, i]):
                best, best_index = gains[i], i
        if best_index >= 0:
            sign = 1 if logit_gradient[best_index] > 0 else -1
            point[best_index] = min(
                max(point[best_index] + np.float32(sign) * theta, low[best_index]), high[best_index]
            )
            _charge_field(budget_state, row, best_index, sign)
            has_moved[k] = True
    return has_moved

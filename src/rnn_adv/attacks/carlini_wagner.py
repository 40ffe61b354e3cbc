"""The Carlini-Wagner L2 attack (2017)."""

from dataclasses import dataclass

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.attacks.goals import Goal
from rnn_adv.attacks.minimal import NearestCandidates, PenaltyAttack
from rnn_adv.compute.jit import compile_kernel, disable_refcounting
from rnn_adv.compute.products import LANES, dot_rows
from rnn_adv.compute.simd import load_clipped, max_lanes, min_lanes, store_clipped
from rnn_adv.models.protocols import Differentiable
from rnn_adv.threats.space import Space, load_limits, mask_blocked_lanes

_CONVERGENCE_INTERVAL = 5  # steps; a row whose objective has stopped falling is dropped


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(PenaltyAttack):
    """Adam on the squared distance plus `c` times the hinge of the margin.

    The box is kept by projection and not by tanh, which has no gradient at a box's ends, where most inputs of a
    network record lie. Adam's second moment is shared across a row, so that steps keep the gradient's direction.
    """

    steps: int = 50
    rate: float = 0.1  # length of the first step; it falls linearly

    def minimize_objective(
        self, model: Differentiable, space: Space, goal: Goal, rows: Array, weight: Array, nearest: NearestCandidates
    ) -> None:
        x, momentum, second_moment = space.start[rows], np.zeros_like(space.start), np.zeros(len(space))
        best_objective, previous_objective = np.full(len(space), np.inf), np.full(len(space), np.inf)
        # Once a success is known, its distance sets the scale.
        step_sizes = np.where(nearest.squared_distances < np.inf, np.sqrt(nearest.squared_distances) / 4, self.rate)
        for step in range(self.steps):
            logits, pullback = model.linearize(x)
            margin, gradient = goal.compute_margin(logits, rows)
            objective = nearest.update_candidates(x, rows, margin) - weight[rows] * np.minimum(margin, 0)
            best_objective[rows] = np.minimum(best_objective[rows], objective)
            gradient *= (weight[rows] * (margin <= 0))[:, None]
            _take_adam_steps(
                x,
                rows,
                space.limits,
                pullback(gradient),
                momentum,
                second_moment,
                step_sizes * (1 - step / self.steps),
                step + 1,
            )
            if space.radius < np.inf:
                space.project(x, rows)
            if step % _CONVERGENCE_INTERVAL == _CONVERGENCE_INTERVAL - 1:
                is_decreasing = best_objective[rows] < 0.999 * previous_objective[rows]
                x, rows, previous_objective = x[is_decreasing], rows[is_decreasing], best_objective.copy()
                if not len(rows):
                    return


@compile_kernel
def _take_adam_steps(
    x: Array, rows: Array, limits: tuple[Array, Array, Array], loss_gradient: Array, momentum: Array,
    second_moment: Array, rate: Array, step: int,
) -> None:  # fmt: skip
    x, limits, loss_gradient, momentum = disable_refcounting((x, limits, loss_gradient, momentum))
    first_bias, second_bias = 1 - 0.5**step, 1 - 0.9**step
    for k in range(x.shape[0]):
        row = rows[k]
        for i in range(0, x.shape[1], LANES):
            point, (low, high) = load_clipped(x, k, i, LANES), load_limits(limits, row, i)
            descent = load_clipped(loss_gradient, k, i, LANES) - (point - load_clipped(limits[0], row, i, LANES)) * 2
            store_clipped(loss_gradient, k, i, mask_blocked_lanes(descent, point, low, high))
        second_moment[row] += 0.1 * (min(dot_rows(loss_gradient, k, loss_gradient, k), 1e37) - second_moment[row])
        size = np.float32(rate[row] / first_bias / (np.sqrt(second_moment[row] / second_bias) + 1e-20))
        for i in range(0, x.shape[1], LANES):
            mean, (low, high) = load_clipped(momentum, row, i, LANES), load_limits(limits, row, i)
            mean += (load_clipped(loss_gradient, k, i, LANES) - mean) * 0.5
            store_clipped(momentum, row, i, mean)
            store_clipped(x, k, i, min_lanes(high, max_lanes(low, load_clipped(x, k, i, LANES) + mean * size)))

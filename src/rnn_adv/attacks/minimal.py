"""Shared parts of the attacks that minimize the perturbation."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.attacks.base import ActiveSet, GradientAttack, Status
from rnn_adv.attacks.goals import Goal
from rnn_adv.attacks.pgd import PGD
from rnn_adv.compute.jit import compile_kernel, disable_refcounting
from rnn_adv.compute.products import dot_rows
from rnn_adv.models.protocols import Differentiable
from rnn_adv.threats.space import Space

_LINE_BISECTIONS = 10
_CONVERGENCE_RATIO = 0.99  # a successful search that shrinks the squared distance by less than this is the last
_MAX_FAILED_SEARCHES = 2  # after these, long steps do better, unless a radius forbids them


def restrict_to_field_budget(model: Differentiable, space: Space, goal: Goal) -> Space:
    """Return `space` with its fields selected in advance, since these attacks cannot respect an L0 budget."""
    if space.field_budget > space.field_indices[-1]:
        return space
    logits, pullback = model.linearize(space.start)
    return space.select_fields(pullback(goal.compute_margin(logits, np.arange(len(space)))[1]))


class NearestCandidates:
    """The nearest successful input found so far for each row."""

    def __init__(self, space: Space) -> None:
        self.start, self.x = space.start, space.start.copy()
        self.squared_distances, self.found = np.full(len(space), np.inf), np.zeros(len(space), bool)

    def update_candidates(self, x: Array, rows: Array, margin: Array) -> Array:
        """Store the successful rows of `x` that are nearer, and return every row's squared distance."""
        return _keep_nearest(x, rows, margin, self.start, self.x, self.squared_distances, self.found)


@compile_kernel
def _keep_nearest(
    x: Array, rows: Array, margin: Array, start: Array, best: Array, best_squared: Array, found: Array
) -> Array:
    x, start, best = disable_refcounting((x, start, best))
    squared_distances, changes = np.empty(len(x)), np.empty((1, x.shape[1]), np.float32)
    change = changes[0]
    for k in range(len(x)):
        point, origin, stored = x[k], start[rows[k]], best[rows[k]]
        for i in range(len(point)):
            change[i] = point[i] - origin[i]
        squared_distances[k] = dot_rows(changes, 0, changes, 0)
        found[rows[k]] |= margin[k] > 0
        if margin[k] > 0 and squared_distances[k] < best_squared[rows[k]]:
            best_squared[rows[k]] = squared_distances[k]
            for i in range(len(point)):
                stored[i] = point[i]
    return squared_distances


@dataclass(frozen=True, kw_only=True)
class PenaltyAttack(GradientAttack):
    """Minimize `squared distance + c * loss`, and search for the least `c` that still succeeds."""

    searches: int = 5

    @abstractmethod
    def minimize_objective(
        self, model: Differentiable, space: Space, goal: Goal, rows: Array, weight: Array, nearest: NearestCandidates
    ) -> None:
        """Pass candidates for `rows` to `nearest`. `weight` is each row's `c`."""

    def run(self, model: Differentiable, space: Space, goal: Goal, active_set: ActiveSet) -> None:
        space = restrict_to_field_budget(model, space, goal)
        logits, pullback = model.linearize(space.start)
        margin, logit_gradient = goal.compute_margin(logits, active_set.rows)
        gradient = pullback(logit_gradient)
        can_move = np.where(gradient > 0, space.start < space.high, space.start > space.low)
        squared_norm = np.sum(np.square(gradient, dtype=float), 1, where=can_move)
        # The c at which a linear model's optimum lies on the boundary, times a safety factor.
        weight = -3 * margin / np.maximum(squared_norm, 1e-30)
        active_set.retire_rows((margin > 0) | ~np.isfinite(margin) | ~(squared_norm > 0), Status.STUCK)
        if not active_set:
            return
        rows, nearest, has_converged = active_set.rows, NearestCandidates(space), np.zeros(len(space), bool)
        lower_weight, upper_weight = np.zeros(len(space)), np.full(len(space), np.inf)
        for search in range(self.searches):
            nearest.found[:] = False
            before = nearest.squared_distances.copy()
            active_rows = rows[
                ~has_converged[rows]
                & ((before[rows] < np.inf) | (search < _MAX_FAILED_SEARCHES or space.radius < np.inf))
            ]
            if len(active_rows):
                self.minimize_objective(model, space, goal, active_rows, np.clip(weight, 1e-12, 1e12), nearest)
            has_converged |= nearest.found & (nearest.squared_distances > _CONVERGENCE_RATIO * before)
            lower_weight, upper_weight = (
                np.where(nearest.found, lower_weight, weight),
                np.where(nearest.found, weight, upper_weight),
            )
            weight = np.where(upper_weight < np.inf, (lower_weight + upper_weight) / 2, weight * 10)
        if len(failed_rows := rows[nearest.squared_distances[rows] == np.inf]):
            # Short steps stall on the plateaus of saturated neurons; long ones cross them, and are then pulled back.
            x = PGD()(model, replace(space[failed_rows], norm="linf", budget=None), goal[failed_rows]).x
            space.project(x, failed_rows)
            nearest.update_candidates(x, failed_rows, goal.compute_margin(model.logits(x), failed_rows)[0])
        active_set.x[:] = _bisect_to_boundary(model, space[rows], goal[rows], nearest.x[rows])


def _bisect_to_boundary(model: Differentiable, space: Space, goal: Goal, x: Array) -> Array:
    """Bisect the line from each start to its successful input, since an optimizer's last step overshoots."""
    rows, best, change = np.arange(len(x)), x.copy(), x - space.start
    share, strict_goal = np.full((len(x), 1), 0.5, np.float32), replace(goal, confidence=goal.confidence + 1e-4)
    for depth in range(2, 2 + _LINE_BISECTIONS):
        trial = space.start + share * change
        space.project(trial, rows)
        won = strict_goal.compute_margin(model.logits(trial), rows)[0][:, None] > 0
        np.copyto(best, trial, where=won)
        share += np.where(won, -(0.5**depth), 0.5**depth)
    return best

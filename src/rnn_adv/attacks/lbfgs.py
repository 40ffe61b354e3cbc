"""Szegedy's box-constrained L-BFGS attack (2014; equation 1 of the paper)."""

from dataclasses import dataclass

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.attacks.goals import Goal
from rnn_adv.attacks.minimal import NearestCandidates, PenaltyAttack
from rnn_adv.models.protocols import Differentiable
from rnn_adv.threats.space import Space

_MEMORY = 4


@dataclass(frozen=True, kw_only=True)
class LBFGS(PenaltyAttack):
    """Projected L-BFGS on the squared distance plus `c` times the cross-entropy of the goal.

    Each row has its own curvature and step length. SciPy's solver would take either one row at a time, or all
    rows with one step length.
    """

    steps: int = 20
    searches: int = 6

    def minimize_objective(
        self, model: Differentiable, space: Space, goal: Goal, rows: Array, weight: Array, nearest: NearestCandidates
    ) -> None:
        part, weight = space[rows], weight[rows]

        def compute_objective(x: Array) -> tuple[Array, Array]:
            logits, pullback = model.linearize(x)
            margin, logit_gradient = goal.compute_margin(logits, rows)
            loss = nearest.update_candidates(x, rows, margin) + weight * np.logaddexp(0, -margin)
            gradient = 2 * (x - part.start) - pullback(
                logit_gradient * (weight * np.exp(-np.logaddexp(0, margin)))[:, None]
            )
            return loss, np.where(np.where(gradient < 0, x < part.high, x > part.low), gradient, 0)

        x = part.start
        history: list[tuple[Array, Array, Array]] = []
        loss, gradient = compute_objective(x)
        length = np.minimum(1, 1 / np.maximum(np.sqrt(_dot_rows(gradient, gradient)), 1e-30))
        for _ in range(self.steps):
            trial = (x - length * _compute_direction(gradient, history) * (gradient != 0)).astype(np.float32)
            space.project(trial, rows)
            trial_loss, trial_gradient = compute_objective(trial)
            step, change = trial - x, trial_gradient - gradient
            curvature = _dot_rows(step, change)
            history = [
                *history[1 - _MEMORY :],
                (step, change, np.where(curvature > 1e-12, 1 / np.maximum(curvature, 1e-12), 0)),
            ]
            is_better = (trial_loss < loss)[:, None]
            x, gradient = np.where(is_better, trial, x), np.where(is_better, trial_gradient, gradient)
            loss, length = np.fmin(loss, trial_loss), np.where(is_better, np.minimum(1, 4 * length), length / 3)


def _dot_rows(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->i", a, b)[:, None]


def _compute_direction(gradient: Array, history: list[tuple[Array, Array, Array]]) -> Array:
    """The two-loop recursion, from the curvature of the distance term alone."""
    direction, weights = gradient.copy(), []
    for step, change, inverse in reversed(history):
        weights.append(inverse * _dot_rows(step, direction))
        direction -= weights[-1] * change
    direction /= 2
    for (step, change, inverse), weight in zip(history, reversed(weights), strict=True):
        direction += (weight - inverse * _dot_rows(change, direction)) * step
    return np.nan_to_num(direction)

"""Projected gradient ascent, and its one-step form."""

from dataclasses import dataclass

from rnn_adv.attacks.base import ActiveSet, GradientAttack, Status
from rnn_adv.attacks.goals import Goal
from rnn_adv.models.protocols import Differentiable
from rnn_adv.threats.space import Space


@dataclass(frozen=True, kw_only=True)
class PGD(GradientAttack):
    """Projected gradient ascent on the goal's log-odds (Madry et al., 2018)."""

    steps: int = 40
    step: float = 0.1  # share of the budget; under an L0 budget or none, of the encoded range

    def run(self, model: Differentiable, space: Space, goal: Goal, active_set: ActiveSet) -> None:
        for _ in range(self.steps):
            logits, pullback = model.linearize(active_set.x)
            has_moved = space.take_ascent_step(
                active_set.x,
                active_set.rows,
                pullback(goal.compute_log_odds_gradient(logits, active_set.rows)),
                self.step,
            )
            active_set.retire_rows(~has_moved, Status.STUCK)
            if not active_set:
                return


@dataclass(frozen=True, kw_only=True)
class FGSM(PGD):
    """One step that spends the whole budget (Goodfellow et al., 2015)."""

    steps: int = 1
    step: float = 1.0

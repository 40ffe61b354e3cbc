"""Selects the verifier that a model's capabilities allow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.models.protocols import Capability, NotVerifiableError
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records
from rnn_adv.threats.feasible_set import FeasibleSet
from rnn_adv.verification.branch_and_bound import BoundVerifier
from rnn_adv.verification.exact_search import ExactVerifier
from rnn_adv.verification.protocol import VerificationResult, Verifier


@dataclass(frozen=True, eq=False)
class _UnionVerifier:
    """Verifies a goal that is met if the goal of any of `parts` is."""

    parts: Sequence[Verifier]

    @property
    def is_complete(self) -> bool:
        return all(part.is_complete for part in self.parts)

    def certify_by_bounds(self, feasible_set: FeasibleSet) -> Array:
        return np.all([part.certify_by_bounds(feasible_set) for part in self.parts], 0)

    def verify(self, feasible_set: FeasibleSet, max_subdomains: int, deadline: float) -> VerificationResult:
        result = VerificationResult.create_undecided(feasible_set)
        result.certified[:] = True
        for part in self.parts:
            rows = np.flatnonzero(~result.found)
            partial = part.verify(feasible_set[rows], max_subdomains, deadline)
            result.certified[rows] &= partial.certified
            result.found[rows], result.values[rows] = partial.found, partial.values
        return result


def create_verifier(scorer: Scorer, records: Records, seeks_alerts: bool = False) -> Verifier:
    """Return a verifier for feasible sets of `records`, or raise `NotVerifiableError` with the reason.

    The attacker's goal is no alert or, with `seeks_alerts`, an alert.
    """
    parts: list[Verifier]
    if Capability.EXACT_SEARCH in scorer.capabilities:
        solvers = scorer.model.create_solvers(scorer.encoder, records, scorer.threshold, seeks_alerts)
        parts = [ExactVerifier(scorer, solver, seeks_alerts) for solver in solvers]
    elif Capability.BOUNDS not in scorer.capabilities:
        raise NotVerifiableError(
            "it is neither a random neural network nor a scikit-learn, LightGBM or XGBoost tree ensemble"
        )
    elif seeks_alerts:
        # An alert of one class is an evasion of the model in which that class and the benign one change places.
        parts = [
            BoundVerifier(
                Scorer(scorer.encoder, scorer.model.select_classes([code, 0]), (name, "benign"), -scorer.threshold)
            )
            for code, name in enumerate(scorer.classes[1:], 1)
        ]
    else:
        parts = [BoundVerifier(scorer)]
    return parts[0] if len(parts) == 1 else _UnionVerifier(parts)

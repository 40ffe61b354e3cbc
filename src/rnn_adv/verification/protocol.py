"""The one interface of all verifiers. It works on feasible sets, in raw units."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.threats.feasible_set import FeasibleSet


@dataclass(frozen=True)
class VerificationResult:
    """Per record: proved that the attacker's goal is unreachable, a counterexample found, or neither."""

    certified: Array
    found: Array
    values: Array  # the counterexample, which the evaluator must still validate, or the record itself

    @classmethod
    def create_undecided(cls, feasible_set: FeasibleSet) -> VerificationResult:
        count = len(feasible_set)
        return cls(np.zeros(count, bool), np.zeros(count, bool), feasible_set.start.copy())


class Verifier(Protocol):
    @property
    def is_complete(self) -> bool:
        """Whether enough subdomains decide every record, so that attacks are only a fallback."""

    def certify_by_bounds(self, feasible_set: FeasibleSet) -> Array:
        """Return which records are certified without branching."""

    def verify(self, feasible_set: FeasibleSet, max_subdomains: int, deadline: float) -> VerificationResult:
        """Branch on each record, until about `max_subdomains` subdomains or until `deadline` (see `read_clock`)."""

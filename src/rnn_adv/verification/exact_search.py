"""Verification by a model's own complete solver. The model confirms every candidate, and decides every tie."""

from dataclasses import dataclass

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.steps import create_step_counter
from rnn_adv.compute.threads import map_parallel, split_blocks
from rnn_adv.models.protocols import SearchResult, Solver
from rnn_adv.models.scorer import Scorer
from rnn_adv.threats.feasible_set import FeasibleSet
from rnn_adv.verification.clock import read_clock
from rnn_adv.verification.protocol import VerificationResult

_WORK_PER_SUBDOMAIN = 60_000  # node visits
_WORK_PER_SECOND = 5e7  # a low estimate, so that one block ends near the deadline
_BLOCK_WORK = 1 << 27
_MAX_TIED_VALUES = 1 << 19  # per record


@dataclass(frozen=True, eq=False)
class ExactVerifier:
    scorer: Scorer
    solver: Solver
    seeks_alerts: bool
    is_complete = True

    def certify_by_bounds(self, feasible_set: FeasibleSet) -> Array:
        return self.solver.search_domain(feasible_set.domain, 0, 1).is_exhausted

    def verify(self, feasible_set: FeasibleSet, max_subdomains: int, deadline: float) -> VerificationResult:
        result, max_work = VerificationResult.create_undecided(feasible_set), max_subdomains * _WORK_PER_SUBDOMAIN
        rows = np.arange(len(feasible_set))
        # The first candidate nearly always settles a record. If the model refutes it as a tie, all ties are listed.
        for max_candidates in (1, max(2, _MAX_TIED_VALUES // feasible_set.start.shape[1])):
            if not len(rows):
                break
            block_size = max(1, _BLOCK_WORK // max_work) if max_candidates == 1 else 1
            search = self.search_blocks(feasible_set[rows], block_size, max_work, max_candidates, deadline)
            codes = self.scorer.decide_classes(
                self.scorer.compute_value_logits(feasible_set.schema, search.candidates)
            )[1]
            owners, meets_goal = rows[search.record_indices], (codes != 0) == self.seeks_alerts
            result.found[owners[meets_goal]], result.values[owners[meets_goal]] = True, search.candidates[meets_goal]
            result.certified[rows] = search.is_exhausted & ~result.found[rows]
            rows = np.unique(owners[~result.found[owners]])
        return result

    def search_blocks(
        self, feasible_set: FeasibleSet, block_size: int, max_work: int, max_candidates: int, deadline: float
    ) -> SearchResult:
        add_units = create_step_counter(len(feasible_set))

        def search_block(rows: slice) -> tuple[Array, Array, Array]:
            block, seconds = feasible_set[rows], deadline - read_clock()
            if seconds <= 0:
                return np.zeros(len(block), bool), np.empty(0, np.intp), block.start[:0]
            work = int(min(max_work, max(seconds, 1) * _WORK_PER_SECOND))
            result = self.solver.search_domain(block.domain, work, max_candidates)
            add_units(len(block))
            return result.is_exhausted, result.record_indices + rows.start, result.candidates

        parts = map_parallel(search_block, split_blocks(len(feasible_set), block_size))
        return SearchResult(*map(np.concatenate, zip(*parts, strict=True)))

"""Branch and bound over a `Bounded` model: split until every subdomain is proved, or one holds an evasion."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.steps import create_step_counter
from rnn_adv.compute.threads import map_parallel, split_blocks
from rnn_adv.models.protocols import LowerBound
from rnn_adv.models.scorer import Scorer
from rnn_adv.threats.algebra import round_to_grid
from rnn_adv.threats.feasible_set import FeasibleSet
from rnn_adv.verification.clock import read_clock
from rnn_adv.verification.protocol import VerificationResult

_BLOCK_RECORDS = 64
_BATCH_CELLS = 1 << 17


def certify_by_bounds(scorer: Scorer, feasible_set: FeasibleSet) -> Array:
    """Return which records the model's lower bound certifies without branching."""

    def certify_block(rows: slice) -> Array:
        return scorer.model.compute_lower_bound(feasible_set[rows].encode_box()) > scorer.threshold

    block_size = max(16, _BATCH_CELLS // feasible_set.encoder.input_count)
    return np.concatenate(map_parallel(certify_block, split_blocks(len(feasible_set), block_size)))


@dataclass(frozen=True, eq=False)
class BoundVerifier:
    scorer: Scorer
    is_complete = False

    def certify_by_bounds(self, feasible_set: FeasibleSet) -> Array:
        return certify_by_bounds(self.scorer, feasible_set)

    def verify(self, feasible_set: FeasibleSet, max_subdomains: int, deadline: float) -> VerificationResult:
        result = VerificationResult.create_undecided(feasible_set)
        add_units = create_step_counter(len(feasible_set) * max_subdomains)

        def verify_block(rows: slice) -> None:
            view = VerificationResult(result.certified[rows], result.found[rows], result.values[rows])
            _BranchingSearch(self.scorer, feasible_set[rows], view).explore_subdomains(
                max_subdomains, deadline, add_units
            )

        if len(feasible_set):
            block_size = min(_BLOCK_RECORDS, max(4, (1 << 16) // max_subdomains))
            map_parallel(verify_block, split_blocks(len(feasible_set), block_size))
        return result


@dataclass
class Subdomains:
    """Boxes in raw units. A `spent` field has been charged to the L0 budget; the others still include their start."""

    record_indices: Array
    low: Array
    high: Array
    spent: Array

    def __len__(self) -> int:
        return len(self.record_indices)

    def __getitem__(self, rows: Array | slice) -> Subdomains:
        return Subdomains(*(part[rows] for part in vars(self).values()))

    def __add__(self, other: Subdomains) -> Subdomains:
        return Subdomains(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))


class _BranchingSearch:
    def __init__(self, scorer: Scorer, feasible_set: FeasibleSet, result: VerificationResult) -> None:
        self.scorer, self.feasible_set, self.result, self.encoder = scorer, feasible_set, result, feasible_set.encoder
        self.is_abandoned = np.zeros(len(feasible_set), bool)

    def explore_subdomains(self, max_subdomains: int, deadline: float, add_units: Callable[[int], None]) -> None:
        root, visit_counts = self.feasible_set, np.zeros(len(self.feasible_set), int)
        stack = [Subdomains(np.arange(len(root)), root.low.copy(), root.high.copy(), np.zeros(root.low.shape, bool))]
        batch_size = max(16, _BATCH_CELLS // self.encoder.input_count)
        while stack and read_clock() < deadline:
            batch = stack.pop()
            while stack and len(batch) < batch_size:
                batch += stack.pop()
            if len(batch) > batch_size:
                stack.append(batch[batch_size:])
                batch = batch[:batch_size]
            visit_counts += np.bincount(batch.record_indices, minlength=len(visit_counts))
            self.is_abandoned |= visit_counts > max_subdomains
            batch = batch[~(self.is_abandoned | self.result.found)[batch.record_indices]]
            if len(batch) and len(children := self.process_batch(batch)):
                stack.append(children)
            add_units(len(batch))
        for batch in stack:
            self.is_abandoned[batch.record_indices] = True
        self.result.certified[:] = ~self.is_abandoned & ~self.result.found

    def process_batch(self, batch: Subdomains) -> Subdomains:
        """Prune the subdomains that are proved or infeasible, and return the children of the others."""
        feasible_set = self.feasible_set[batch.record_indices]
        _propagate_budget(batch, feasible_set)
        ranges = feasible_set.propagate_intervals(batch.low, batch.high)
        box = feasible_set.encode_box(ranges, batch.spent)
        bound = self.scorer.model.compute_tight_bound(box, self.scorer.threshold)
        rows = np.flatnonzero(ranges.may_satisfy.all(1) & ~(bound.score > self.scorer.threshold))
        batch, feasible_set = batch[rows], feasible_set[rows]
        if not len(rows):
            return batch
        bound = LowerBound(bound.score[rows], bound.branching_scores[rows], bound.descent_direction[rows])
        field_scores = self.compute_field_scores(batch, bound)
        self.test_corners(batch, feasible_set, bound, field_scores)
        can_split = field_scores.max(1) >= 0
        self.is_abandoned[batch.record_indices[~can_split]] = True
        return self.split_subdomains(batch[can_split], feasible_set[can_split], field_scores.argmax(1)[can_split])

    def compute_field_scores(self, batch: Subdomains, bound: LowerBound) -> Array:
        """Return the branching score of each subdomain and field; negative where the field cannot be split."""
        encoder, root = self.encoder, self.feasible_set
        widths = np.abs(encoder.encode_values(batch.high) - encoder.encode_values(batch.low))
        widths = np.where(
            root.schema.is_category, batch.low < batch.high, np.maximum.reduceat(widths, encoder.input_offsets, 1)
        )
        scores = np.add.reduceat(np.nan_to_num(bound.branching_scores), encoder.input_offsets, 1)
        for column, term in reversed(root.formulas.items()):
            for source in sorted(root.schema.field_index[name] for name in term.fields):
                scores[:, source] += scores[:, column] * (widths[:, source] if root.is_independent[source] else 1)
        return np.where(widths > 1e-6, scores + 1e-12 * widths, -1)

    def find_evasions(self, values: Array) -> Array:
        return self.scorer.decide_classes(self.scorer.compute_value_logits(self.feasible_set.schema, values))[1] == 0

    def test_corners(self, batch: Subdomains, feasible_set: FeasibleSet, bound: LowerBound, scores: Array) -> None:
        """Try the corner of each subdomain that the descent direction points to as an evasion."""
        direction, (bottom, top) = bound.descent_direction[:, self.encoder.input_offsets], self.encoder.raw_bounds
        corners = np.clip(np.where(direction > 0, np.ceil(top), np.floor(bottom)), batch.low, batch.high)
        for column in feasible_set.allowed_categories:
            corners[:, column] = batch.low[:, column]
        ranks = np.argsort(np.argsort(np.where(batch.spent, -np.inf, -scores), 1, kind="stable"), 1)
        corners = feasible_set.update_derived_fields(
            np.where(ranks < feasible_set.field_budget, corners, feasible_set.start)
        )
        if len(rows := np.flatnonzero(self.find_evasions(corners))):
            corners = feasible_set[rows].project(corners[rows])
            evades = self.find_evasions(corners)
            record_indices = batch.record_indices[rows[evades]]
            self.result.found[record_indices], self.result.values[record_indices] = True, corners[evades]

    def split_subdomains(self, batch: Subdomains, feasible_set: FeasibleSet, columns: Array) -> Subdomains:
        """A field that is not spent is either fixed at its start or spent. A spent field is bisected."""
        left, right = batch, batch[np.arange(len(batch))]
        for column in np.unique(columns):
            is_unspent = (columns == column) & ~batch.spent[:, column]
            left.low[is_unspent, column] = left.high[is_unspent, column] = feasible_set.start[is_unspent, column]
            right.spent[is_unspent, column] = True
            rows = np.flatnonzero((columns == column) & ~is_unspent)
            low, high = batch.low[rows, column], batch.high[rows, column]
            left.high[rows, column], right.low[rows, column] = self.bisect_field(feasible_set, rows, column, low, high)
        return left + right

    def bisect_field(
        self, feasible_set: FeasibleSet, rows: Array, column: int, low: Array, high: Array
    ) -> tuple[Array, Array]:
        """Return the high end of the lower part and the low end of the upper part; no allowed value lies between."""
        if column in feasible_set.allowed_categories:
            allowed = feasible_set.allowed_categories[column][rows]
            codes = np.arange(allowed.shape[1])
            is_lower = codes <= ((low + high) // 2)[:, None]
            return np.max(codes * (allowed & is_lower), 1), np.argmax(allowed & ~is_lower, 1)
        level = (self.encoder.scale_column(column, low) + self.encoder.scale_column(column, high)) / 2
        middle, step = np.clip(self.encoder.unscale_column(column, level), low, high), feasible_set.steps[column]
        if not step:
            return middle, middle
        below = round_to_grid(np.minimum(middle, high - step * 1e-6), step, np.floor)
        above, start = round_to_grid(below + step, step), feasible_set.start[rows, column]
        # The recorded value may lie off the grid, between the parts; it joins the lower one unless it is `high`.
        below = np.where((below < start) & (start < np.minimum(above, high)), start, below)
        return np.clip(below, low, high), np.clip(above, low, high)


def _propagate_budget(batch: Subdomains, feasible_set: FeasibleSet) -> None:
    """Fix the unspent fields if no budget is left, and mark them all as spent if the budget covers them."""
    is_unspent = (batch.low < batch.high) & ~batch.spent
    remaining = feasible_set.field_budget - batch.spent.sum(1, keepdims=True)
    is_fixed = is_unspent & (remaining == 0)
    batch.low[is_fixed] = batch.high[is_fixed] = feasible_set.start[is_fixed]
    batch.spent |= is_unspent & (remaining >= is_unspent.sum(1, keepdims=True))

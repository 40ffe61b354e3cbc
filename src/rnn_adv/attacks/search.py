"""A gradient-free search that needs only scores, and tries only valid records."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.attacks.goals import Goal
from rnn_adv.compute.steps import create_step_counter, track_step
from rnn_adv.compute.threads import split_blocks
from rnn_adv.encoding import Encoder
from rnn_adv.models.protocols import Capability
from rnn_adv.models.scorer import Scorer, map_model_calls
from rnn_adv.schema import Schema
from rnn_adv.threats.algebra import ALL_ROWS
from rnn_adv.threats.feasible_set import FeasibleSet
from rnn_adv.threats.scale import split_runs

_BLOCK_CELLS = 1 << 20
# Inputs per job of a scan, by whether the model is thread-safe. The others are third-party, with a high cost per call.
_JOB_CELLS = {True: 1 << 19, False: 1 << 22}
_MAX_JOB_TRIALS = 1 << 15
# Grid sizes: for every field, for the most promising fields, and around the best value.
_COARSE_POINTS, _FINE_POINTS, _ZOOM_POINTS = 5, 65, 9
_MAX_SWEEPS = 6
_RESTART_CANDIDATES = 48


@dataclass(frozen=True, kw_only=True)
class Search:
    """Coarse-to-fine coordinate ascent, restarted from changes that succeeded elsewhere and from `examples`.

    `effort` is the number of restarts. `examples`, of shape (record_count, field_count), are records to imitate.
    """

    effort: int = 4
    seed: int = 0
    examples: Array | None = field(default=None, repr=False, compare=False)

    def __call__(
        self, scorer: Scorer, feasible_set: FeasibleSet, goal: Goal, warm_starts: tuple[Array, Array] | None = None
    ) -> Array:
        """Return the best record found for each row. `warm_starts` are records before and after successful changes."""
        ascent = _CoordinateAscent(scorer, feasible_set, goal, np.random.default_rng(self.seed), self.examples)
        ascent.run_restarts(self.effort, warm_starts)
        return ascent.best_values


def _rank_descending(values: Array) -> Array:
    return np.argsort(np.argsort(-values, -1, kind="stable"), -1)


class _CoordinateAscent:
    def __init__(
        self, scorer: Scorer, feasible_set: FeasibleSet, goal: Goal, rng: np.random.Generator, examples: Array | None
    ) -> None:
        self.scorer, self.feasible_set, self.goal, self.rng = scorer, feasible_set, goal, rng
        self.examples = examples if examples is not None and len(examples) else None
        self.is_mutable, self.budget = feasible_set.low < feasible_set.high, feasible_set.field_budget
        # Per field: whether a value within its limits can be infeasible.
        self.is_entangled = feasible_set.program.dependencies.any(0)
        self.field_encoders: dict[int, Encoder] = {}
        self.best_values = np.array(feasible_set.start, order="C")
        self.best_margins = self.compute_margins(np.arange(len(feasible_set)), self.best_values)

    def compute_margins(self, rows: Array, values: Array) -> Array:
        return self.goal.compute_margin(self.scorer.compute_value_logits(self.feasible_set.schema, values), rows)[0]

    def encode_field(self, column: int, values: Array) -> Array:
        """Return the inputs of field `column` alone, for each of its raw `values`."""
        if column not in self.field_encoders:
            encoder = self.scorer.encoder
            schema = Schema(name=encoder.schema.name, fields=(encoder.schema.fields[column],))
            self.field_encoders[column] = Encoder(schema, encoder.knots[[column]], encoder.levels[[column]])
        return self.field_encoders[column].encode_values(values[:, None])

    def find_active_rows(self) -> Array:
        return np.flatnonzero((self.best_margins <= 0) & self.is_mutable.any(1) & (self.budget > 0))

    def update_best(self, rows: Array, values: Array, margins: Array) -> None:
        is_better = margins > self.best_margins[rows]
        self.best_values[rows[is_better]], self.best_margins[rows[is_better]] = values[is_better], margins[is_better]

    def run_restarts(self, restart_count: int, warm_starts: tuple[Array, Array] | None) -> None:
        start = self.feasible_set.start
        if warm_starts is not None:
            self.try_changes(self.find_active_rows(), self.sample_changes(*warm_starts))
        with track_step(0, 1, restart_count + 1):
            self.run_sweeps(rows := self.find_active_rows(), start[rows], fine_field_count=3)
        for restart in range(restart_count):
            is_success = self.best_margins > 0
            changes = self.sample_changes(start[is_success], self.best_values[is_success])
            self.try_changes(self.find_active_rows(), changes)
            if not len(rows := self.find_active_rows()):
                return
            # Later restarts use more fields on fewer rows: those with the best margins, and a random tenth.
            ranks = _rank_descending(self.best_margins[rows]) * np.where(self.rng.random(len(rows)) < 0.1, 0.1, 1)
            rows = rows[ranks < max(200, len(rows) / 2**restart)]
            if self.budget == 1:
                starts = start[rows]
            elif restart % 2:
                starts = self.revert_random_changes(rows)
            else:
                starts = self.try_changes(rows, self.sample_imitations())
            with track_step(restart + 1, restart + 2, restart_count + 1):
                self.run_sweeps(rows, starts, 4 + 2 * restart, _FINE_POINTS * (2 + restart if self.budget == 1 else 1))

    def sample_changes(self, before: Array, after: Array) -> Array:
        """Return successful changes, weighted by frequency, with NaN for the fields that they leave unchanged."""
        changes = np.where((before != after) & self.feasible_set.is_independent, after, np.inf)
        distinct, counts = np.unique(changes[np.isfinite(changes).any(1)], axis=0, return_counts=True)
        order = np.argsort(-counts * self.rng.random(len(counts)), kind="stable")
        return np.nan_to_num(distinct[order[:_RESTART_CANDIDATES]], posinf=np.nan)

    def sample_imitations(self) -> Array:
        """Return examples or, without any, random corners, each reduced to three times the budget of fields."""
        shape = (_RESTART_CANDIDATES, self.is_mutable.shape[1])
        if self.examples is None:
            lowest, highest = self.feasible_set.scale.value_ranges
            changes = np.where(self.rng.random(shape) < 0.5, lowest, highest)
        else:
            changes = self.examples[self.rng.integers(0, len(self.examples), _RESTART_CANDIDATES)]
        ranks = np.argsort(np.argsort(self.rng.random(shape) - self.is_mutable.any(0), 1), 1)
        return np.where(ranks < 3 * self.budget, changes, np.nan)

    def try_changes(self, rows: Array, changes: Array) -> Array:
        """Apply each of `changes` to each of `rows`, and return the best result for each row."""
        if not len(changes) or not len(rows):
            return self.best_values[rows]

        def try_block(block: slice) -> tuple[Array, Array]:
            repeated = np.repeat(rows[block], len(changes))
            part, targets = self.feasible_set[repeated], np.tile(changes, (len(rows[block]), 1))
            trials = part.project(np.where(np.isnan(targets), part.start, targets))
            margins = self.compute_margins(repeated, trials).reshape(-1, len(changes))
            return trials[np.arange(len(margins)) * len(changes) + margins.argmax(1)], margins.max(1)

        blocks = split_blocks(len(rows), max(1, _BLOCK_CELLS // changes.size // 2))
        values, margins = map(np.concatenate, zip(*map_model_calls(self.scorer.model, try_block, blocks), strict=True))
        self.update_best(rows, values, margins)
        return values

    def revert_random_changes(self, rows: Array) -> Array:
        """Return the best records with about half their changes reverted, and at least one."""
        part = self.feasible_set[rows]
        draws = np.where(part.find_changed_fields(self.best_values[rows]), self.rng.random(part.start.shape), 2)
        is_reverted = (draws < 0.4) | (draws == draws.min(1, keepdims=True))
        return part.project(np.where(is_reverted, part.start, self.best_values[rows]))

    def run_sweeps(self, rows: Array, values: Array, fine_field_count: int, fine_points: int = _FINE_POINTS) -> None:
        if not len(rows):
            return
        values = np.array(values, order="C")
        margins = self.compute_margins(rows, values)
        for sweep in range(sweep_count := min(self.budget + (self.budget > 1), _MAX_SWEEPS)):
            if not len(rows):
                return
            with track_step(sweep, sweep + 1, sweep_count):
                new_values, new_margins = self.sweep_fields(rows, values, margins, fine_field_count, fine_points)
            self.update_best(rows, new_values, new_margins)
            is_improving = (new_margins <= 0) & (new_margins > margins + 1e-3 * np.abs(np.nan_to_num(margins)))
            rows, values, margins = rows[is_improving], new_values[is_improving], new_margins[is_improving]

    def sweep_fields(
        self, rows: Array, values: Array, margins: Array, fine_field_count: int, fine_points: int
    ) -> tuple[Array, Array]:
        """Scan every field that the budget allows, and apply the best change, or several if that is better."""
        part = self.feasible_set[rows]
        is_changed = part.find_changed_fields(values)
        is_allowed = self.is_mutable[rows] & (is_changed | (is_changed.sum(1, keepdims=True) < self.budget))
        scan = _LineScan(self, rows, values, margins)
        scan.scan_fields(is_allowed, _COARSE_POINTS)
        is_allowed &= scan.max_margins.max(1, keepdims=True) <= 0
        # A field with a wide range of margins may have a narrow optimum between the coarse points.
        potential = np.where(is_allowed, scan.max_margins + (scan.max_margins - scan.min_margins) / 2, -np.inf)
        scan.scan_fields(is_allowed & (_rank_descending(potential) < fine_field_count), fine_points)
        is_allowed &= scan.max_margins.max(1, keepdims=True) <= 0
        scan.scan_fields(is_allowed & (_rank_descending(scan.max_margins) < 2), _ZOOM_POINTS, 1 / fine_points)
        ranks, best_values, best_margins = _rank_descending(scan.max_margins), values.copy(), margins.copy()
        for change_count in (count for count in (1, 2, 3, 6, 12, 48) if count <= self.budget):
            trials = part.project(np.where(ranks < change_count, scan.best_values, values))
            trial_margins = self.compute_margins(rows, trials)
            is_better = (trial_margins > best_margins) & (best_margins <= 0)
            best_values[is_better], best_margins[is_better] = trials[is_better], trial_margins[is_better]
        return best_values, best_margins


class _ScanJob(NamedTuple):
    """Pairs of a row and a field, sorted by field."""

    members: Array  # indices into the scan's rows
    columns: Array
    options: Array  # (pair_count, option_count): the values to try


class _LineScan:
    """For each row and field: the best value found by changing that field alone, and the range of margins."""

    def __init__(self, ascent: _CoordinateAscent, rows: Array, values: Array, margins: Array) -> None:
        self.ascent, self.rows, self.base, self.best_values = ascent, rows, values, values.copy()
        self.max_margins = np.repeat(margins[:, None], values.shape[1], 1)
        self.min_margins = self.max_margins.copy()
        # Without derived fields, a trial differs from its base in one field, and only that needs encoding.
        can_patch = Capability.RECORD_INPUT not in ascent.scorer.capabilities and not ascent.feasible_set.formulas
        self.encoded_base = ascent.scorer.encoder.encode_values(values) if can_patch else None

    def scan_fields(self, is_selected: Array, point_count: int, zoom_radius: float | None = None) -> None:
        scorer, parts_by_width = self.ascent.scorer, defaultdict(list)
        for column in np.flatnonzero(is_selected.any(0)).tolist():
            members = np.flatnonzero(is_selected[:, column])
            options = self.list_options(members, column, point_count, zoom_radius)
            parts_by_width[options.shape[1]].append((members, np.full(len(members), column), options))
        is_thread_safe = Capability.THREAD_SAFE in scorer.capabilities
        max_trials = min(_MAX_JOB_TRIALS, _JOB_CELLS[is_thread_safe] // scorer.encoder.input_count)
        jobs = []
        for width, parts in parts_by_width.items():
            arrays = list(map(np.concatenate, zip(*parts, strict=True)))
            blocks = split_blocks(len(arrays[0]), max(1, max_trials // width))
            jobs += [_ScanJob(*(array[block] for array in arrays)) for block in blocks]
        map_model_calls(scorer.model, partial(self.run_job, create_step_counter(len(jobs))), jobs)

    def list_options(self, members: Array, column: int, point_count: int, zoom_radius: float | None) -> Array:
        """Return unrounded values of `column` for each of `members`.

        With `zoom_radius`, they lie within that share of the field's range around its best value.
        """
        feasible_set, rng, examples = self.ascent.feasible_set, self.ascent.rng, self.ascent.examples
        scale, rows = feasible_set.scale, self.rows[members]
        grid, example_values = np.arange(point_count) * (1 / (point_count - 1)), np.empty(0)
        grid[-1] = 1
        if zoom_radius is None:
            grid[1:-1] += rng.uniform(-0.5, 0.5, point_count - 2) / (point_count - 1)
            if examples is not None:
                example_values = examples[rng.integers(0, len(examples), max(2, point_count // 2)), column]
        if column in feasible_set.allowed_categories:
            return np.tile(np.arange(float(feasible_set.allowed_categories[column].shape[1])), (len(rows), 1))
        first, last = (
            scale.to_levels(column, end[rows, column, None]) for end in (feasible_set.low, feasible_set.high)
        )
        if zoom_radius is not None:
            center = scale.to_levels(column, self.best_values[members, column, None])
            first, last = center - zoom_radius * (last - first), center + zoom_radius * (last - first)
        options = np.empty((len(rows), point_count + len(example_values)))
        options[:, :point_count] = scale.to_values(column, first + grid * (last - first))
        options[:, point_count:] = example_values
        return options

    def score_trials(self, members: Array, columns: Array, options: Array) -> tuple[Array, Array]:
        """Set the field in `columns` of each of `members` to its option. Return a mask of the feasible trials, and
        their margins.
        """
        ascent, feasible_set, rows = self.ascent, self.ascent.feasible_set, self.rows[members]
        is_valid = np.ones(len(members), bool)
        if self.encoded_base is None or ascent.is_entangled[columns].any():
            values = self.base.take(members, 0)
            values[np.arange(len(members)), columns] = options
            is_valid = feasible_set.check_rules(columns, feasible_set.update_derived_fields(values, rows), rows)
            is_valid &= feasible_set.is_within_radius(values, rows)
        kept = ALL_ROWS if is_valid.all() else is_valid
        if self.encoded_base is None:
            return is_valid, ascent.compute_margins(rows[kept], values[kept])
        x, options = self.encoded_base.take(members[kept], 0), options[kept]
        for column, span in split_runs(columns[kept]):
            inputs, offset = ascent.encode_field(column, options[span]), ascent.scorer.encoder.input_offsets[column]
            x[span, offset : offset + inputs.shape[1]] = inputs
        return is_valid, ascent.goal.compute_margin(ascent.scorer.model.logits(x), rows[kept])[0]

    def run_job(self, add_units: Callable[[int], None], job: _ScanJob) -> None:
        members, columns = cells = job.members, job.columns
        options = self.ascent.feasible_set.quantize_values(job.options, self.rows[members, None], columns[:, None])
        options.sort(1)
        is_tried = options != self.base[cells][:, None]
        is_tried[:, 1:] &= options[:, 1:] != options[:, :-1]
        pairs, margins = np.nonzero(is_tried)[0], np.full(options.shape, np.nan)
        is_valid, trial_margins = self.score_trials(members[pairs], columns[pairs], options[is_tried])
        is_tried[is_tried] = is_valid
        margins[is_tried] = trial_margins
        self.min_margins[cells] = np.fmin(self.min_margins[cells], np.fmin.reduce(margins, 1))
        margins[~is_tried] = -np.inf
        best = (np.arange(len(members)), margins.argmax(1))
        is_better = margins[best] > self.max_margins[cells]
        improved = (members[is_better], columns[is_better])
        self.max_margins[improved], self.best_values[improved] = margins[best][is_better], options[best][is_better]
        add_units(1)

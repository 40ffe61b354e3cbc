"""The records that an attacker can reach from each given one, and the projection onto that set."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.encoding import Encoder
from rnn_adv.models.interval_program import MAX_MAGNITUDE, IntervalProgram, assemble_program, propagate_boxes
from rnn_adv.models.protocols import Box, Domain
from rnn_adv.schema import Records, Schema
from rnn_adv.schema.expressions import Term
from rnn_adv.threats.algebra import ALL_ROWS, Rows, clamp_to_field, evaluate_term, round_to_grid
from rnn_adv.threats.limits import compute_limits, get_field_steps, get_radius
from rnn_adv.threats.scale import MAX_SEARCH_VALUE, SearchScale
from rnn_adv.threats.space import Space
from rnn_adv.threats.threat import Threat

_BISECTIONS = 8


@dataclass(frozen=True)
class Rule:
    term: Term
    dependencies: Array  # per field: whether a change can break the rule, directly or through derived fields


class Intervals(NamedTuple):
    """Boxes in raw units, including the ranges of derived fields."""

    low: Array
    high: Array
    may_satisfy: Array  # per box and statement of the program: False if no point of the box satisfies it


@dataclass(frozen=True, eq=False)
class FeasibleSet:
    """Matrices have a row per record and, unless noted, a column per field, in raw units.

    Where a method takes `rows`, it gives the record index of each row of `values`.
    """

    threat: Threat
    encoder: Encoder
    schema: Schema
    scale: SearchScale
    steps: Array
    field_ranges: Array  # (2, field_count): the schema's low and high ends
    is_independent: Array  # per field: True if the attacker sets it, False if it is derived
    formulas: dict[int, Term]
    rules: list[Rule]
    program: IntervalProgram  # the formulas, the rules and an L2 budget
    start: Array
    low: Array  # derived fields stay at their start in `low` and `high`
    high: Array
    allowed_categories: dict[int, Array]  # per categorical column that may switch: a mask over its categories
    active_rules: Array  # per record and rule: a rule that the real record breaks is not demanded of the attacker

    @classmethod
    def from_records(
        cls, records: Records, threat: Threat, encoder: Encoder, *, extend_scale: bool = False
    ) -> FeasibleSet:
        """With `extend_scale`, searches go beyond the ends of `encoder`'s scales, to the limits of `threat`."""
        records = records.recode_categories(encoder.schema)
        schema, steps = records.schema, get_field_steps(threat, records)
        formulas = threat.parse_formulas(schema)
        sources = {name: {name} for name in schema.names}
        for name, term in formulas.items():
            sources[name] = set().union(*(sources[used] for used in term.fields))
        low, high, allowed_categories = compute_limits(threat, records, encoder, steps)
        start, low, high = (np.array(part, float, order="C") for part in (records.values, low, high))
        rules = []
        for term in threat.parse_rules(schema).values():
            columns = sorted({schema.field_index[source] for used in term.fields for source in sources[used]})
            if np.any(low[:, columns] < high[:, columns]):
                rules.append(Rule(term, np.isin(np.arange(len(steps)), columns)))
        active_rules = np.array([evaluate_term(rule.term, schema, start, start) for rule in rules], bool)
        formulas_by_column = {schema.field_index[name]: term for name, term in formulas.items()}
        has_ball = threat.norm == "l2" and threat.budget is not None
        ball = (encoder, np.flatnonzero(np.any(low < high, 0)), get_radius(threat)) if has_ball else None
        ranges = np.array([low.min(0, initial=np.inf), high.max(0, initial=-np.inf)])
        ranges = np.where(np.abs(ranges) < MAX_MAGNITUDE, ranges, np.sign(ranges) * MAX_SEARCH_VALUE)
        feasible_set = cls(
            threat=threat,
            encoder=encoder,
            schema=schema,
            scale=SearchScale(encoder, ranges if extend_scale else None),
            steps=steps,
            field_ranges=np.array([(field.low, field.high) for field in schema.fields], float).T,
            is_independent=~np.isin(schema.names, list(formulas)),
            formulas=formulas_by_column,
            rules=rules,
            program=assemble_program(schema, formulas_by_column, [rule.term for rule in rules], ball),
            start=start,
            low=low,
            high=high,
            allowed_categories=allowed_categories,
            active_rules=active_rules.reshape(len(rules), len(start)).T,
        )
        feasible_set._close_forbidden_directions()
        return feasible_set

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: Array | slice) -> FeasibleSet:
        parts = {name: getattr(self, name)[rows] for name in ("start", "low", "high", "active_rules")}
        return replace(
            self,
            **parts,
            allowed_categories={column: allowed[rows] for column, allowed in self.allowed_categories.items()},
        )

    @property
    def field_budget(self) -> int:
        unlimited = self.threat.norm != "l0" or self.threat.budget is None
        return len(self.steps) if unlimited else int(min(self.threat.budget or 0, len(self.steps)))

    def find_changed_fields(self, values: Array) -> Array:
        return (values != self.start) & self.is_independent

    @property
    def active_statements(self) -> Array:
        active = np.ones((len(self), len(self.program.statements)), bool)
        active[:, len(self.formulas) : len(self.formulas) + len(self.rules)] = self.active_rules
        return active

    @property
    def domain(self) -> Domain:
        return Domain(
            self.start, self.low, self.high, self.steps, self.is_independent, self.allowed_categories,
            self.field_budget, self.program, self.active_statements,
        )  # fmt: skip

    def _close_forbidden_directions(self) -> None:
        """Remove from the box each direction in which any step breaks a rule: an ICMP record has no duration."""
        is_constrained = np.any([rule.dependencies for rule in self.rules], 0)
        for column in np.flatnonzero(is_constrained & (self.steps > 0) & ~self.schema.is_category):
            start, step = self.start[:, column], self.steps[column]
            is_relevant = self.program.dependencies[:, column] | (self.program.statements[:, 2] >= 0)
            program, is_exempt = self.program.select_statements(is_relevant), ~self.active_statements[:, is_relevant]
            for side, (far, rounding) in enumerate(((self.high, np.floor), (self.low, np.ceil))):
                rows = np.flatnonzero(far[:, column] != start)
                box = self.low.take(rows, 0), self.high.take(rows, 0)
                first_step = round_to_grid(start[rows], step, rounding) + (-step if side else step)
                box[side][:, column] = round_to_grid(first_step, step)
                rows = rows[~(propagate_boxes(program, *box, self.start.take(rows, 0)) | is_exempt[rows]).all(1)]
                far[rows, column] = start[rows]

    def propagate_intervals(self, low: Array, high: Array) -> Intervals:
        """Return the boxes from `low` to `high`, with every value that their derived fields can take."""
        if not len(self.program.statements):
            return Intervals(low, high, np.empty((len(low), 0), bool))
        low, high = np.array(low, order="C"), np.array(high, order="C")
        may_satisfy = propagate_boxes(self.program, low, high, np.ascontiguousarray(self.start))
        return Intervals(low, high, may_satisfy | ~self.active_statements)

    def encode_box(self, ranges: Intervals | None = None, spent: Array | None = None) -> Box:
        """Return all encoded inputs within `ranges`. Fields marked `spent` are already charged to the budget."""
        ranges = ranges or self.propagate_intervals(self.low, self.high)
        encoder = self.encoder
        low, high = encoder.encode_values(ranges.low), encoder.encode_values(ranges.high)
        for column, allowed in self.allowed_categories.items():
            codes, span = np.arange(encoder.input_counts[column]), encoder.field_indices == column
            first_code, last_code = ranges.low[:, column, None], ranges.high[:, column, None]
            high[:, span] = allowed[:, : len(codes)] & (first_code <= codes) & (codes <= last_code)
            low[:, span] = high[:, span] * (first_code == last_code)
        spent = np.zeros(self.start.shape, bool) if spent is None else spent
        counted = ~spent & self.is_independent & ~self.schema.is_category
        start = np.clip(encoder.encode_values(self.start), low, high)
        return Box(start, low, high, counted[:, encoder.field_indices], self.field_budget - spent.sum(1))

    def encode_space(self) -> Space:
        """Return the set in encoded units, for gradient attacks. Projection updates the derived fields."""
        box = self.encode_box(Intervals(self.low, self.high, np.empty(0)))
        return Space(box.start, box.low, box.high, self.encoder.field_indices, self.threat.norm, self.threat.budget)

    def update_derived_fields(self, values: Array, rows: Rows = ALL_ROWS) -> Array:
        """Recompute, in place, each derived field whose inputs have changed."""
        for column, term in self.formulas.items():
            has_changed = np.zeros(len(values), bool)
            for source in map(self.schema.field_index.__getitem__, term.fields):
                has_changed |= values[:, source] != self.start[rows, source]
            result = evaluate_term(term, self.schema, values, self.start, rows)
            result = clamp_to_field(result, self.schema.fields[column])
            values[:, column] = np.where(has_changed, result, self.start[rows, column])
        return values

    def check_rule(self, index: int, values: Array, rows: Rows = ALL_ROWS) -> Array:
        """Return whether each row of `values` satisfies rule `index`, or is exempt from it."""
        is_satisfied = evaluate_term(self.rules[index].term, self.schema, values, self.start, rows)
        return is_satisfied | ~self.active_rules[rows, index]

    def check_rules(self, columns: Array, values: Array, rows: Array) -> Array:
        """Return whether each row of `values` satisfies the rules that depend on its field in `columns`."""
        is_satisfied = np.ones(len(values), bool)
        for index, rule in enumerate(self.rules):
            if len(affected := np.flatnonzero(rule.dependencies[columns])):
                span = slice(affected[0], affected[-1] + 1)  # short, if `columns` are sorted
                is_satisfied[span] &= (
                    self.check_rule(index, values[span], rows[span]) | ~rule.dependencies[columns[span]]
                )
        return is_satisfied

    def compute_squared_distances(self, values: Array, rows: Rows = ALL_ROWS) -> Array:
        """Return, per record and field, the squared distance in encoded units."""
        change = self.encoder.encode_values(values) - self.encoder.encode_values(self.start[rows])
        return np.add.reduceat(np.square(change, dtype=float), self.encoder.input_offsets, 1) * self.is_independent

    def is_within_radius(self, values: Array, rows: Rows = ALL_ROWS) -> Array:
        if self.threat.norm != "l2" or self.threat.budget is None:  # an L-infinity budget is part of the limits
            return np.ones(len(values), bool)
        change = self.encoder.encode_values(values) - self._encoded_start[rows]
        change[:, ~self.is_independent[self.encoder.field_indices]] = 0
        return np.einsum("ij,ij->i", change, change, dtype=float) <= get_radius(self.threat) ** 2

    @cached_property
    def _encoded_start(self) -> Array:
        return self.encoder.encode_values(self.start)

    def quantize_values(self, values: Array, rows: Array, columns: Array | int, rounding: str = "nearest") -> Array:
        """Return `values` on their fields' grids and within their limits. `rows` and `columns` broadcast to them.

        `rounding` may also be `away` from the start, or `back` toward it.
        """
        current, low, high = self.start[rows, columns], self.low[rows, columns], self.high[rows, columns]
        values = np.where(np.isfinite(values), values, current)
        round_values: Any = np.rint
        if rounding != "nearest":
            is_upward = (values > current) == (rounding == "away")
            round_values = lambda x: np.where(is_upward, np.ceil(x), np.floor(x))  # noqa: E731
        # A real record may lie outside its field's range; a changed one may not.
        field_low, field_high = self.field_ranges[:, columns]
        gridded = round_to_grid(values.clip(field_low, field_high), self.steps[columns], round_values).clip(low, high)
        result = np.where((values == current) | (gridded < field_low) | (gridded > field_high), current, gridded)
        for column, allowed in self.allowed_categories.items():
            if np.any(is_column := columns == column):
                codes = np.where(is_column, values.clip(low, high), 0).astype(np.intp)
                result = np.where(is_column, np.where(allowed[rows, codes], codes, current), result)
        return result

    def build_lines(self, rows: Array, columns: Array, targets: Array) -> Callable[[Array, str], Array]:
        """Return a function of shares and a rounding that gives allowed values between the start and `targets`.

        The arrays have one entry per cell. Shares are measured on the scale; a category switches above 0.5.
        """
        start, is_category = self.start[rows, columns], self.schema.is_category[columns]
        lowest, highest = np.minimum(start, targets), np.maximum(start, targets)
        near, far = self.scale.to_levels(columns, np.column_stack([start, targets])).T

        def interpolate_cells(shares: Array, rounding: str) -> Array:
            between = self.scale.to_values(columns, near + shares * (far - near)).clip(lowest, highest)
            between = np.where(is_category, np.where(shares > 0.5, targets, start), between)
            return self.quantize_values(between, rows, columns, rounding)

        return interpolate_cells

    def project(self, values: Array, rounding: str = "nearest") -> Array:
        """Return valid records near `values`. `rounding` is as for `quantize_values`."""
        result, cells = self.start.copy(), np.nonzero(self.find_changed_fields(values) & (self.low < self.high))
        result[cells] = self.quantize_values(values[cells], cells[0], cells[1], rounding)
        is_changed = self.find_changed_fields(result)
        if len(rows := np.flatnonzero(is_changed.sum(1) > self.field_budget)):
            priorities = np.where(is_changed[rows], -self.compute_squared_distances(result[rows], rows), 1)
            kept = (rows[:, None], np.argsort(priorities, 1, kind="stable")[:, : self.field_budget])
            result[rows], result[kept] = self.start[rows], result[kept]
        self._backtrack_step(result, self.is_independent, self.is_within_radius)
        self.update_derived_fields(result)
        for attempt in range(len(self.steps) + 2):
            violated = [index for index in range(len(self.rules)) if not self.check_rule(index, result).all()]
            for index in violated:
                # After two attempts the fields return to their start, which guarantees termination.
                is_feasible = partial(self.check_rule, index)
                self._backtrack_step(result, self.rules[index].dependencies, is_feasible, attempt < 2)
            if not violated:
                break
        return result

    def _backtrack_step(
        self, values: Array, fields: Array, is_feasible: Callable[[Array, Rows], Array], bisects: bool = True
    ) -> None:
        """Move `fields` of the infeasible rows of `values` back toward their start, no further than needed."""
        rows = np.flatnonzero(~is_feasible(values, ALL_ROWS))
        if not len(rows):
            return
        trial, start_values = values[rows], self.start[rows]
        best = self.update_derived_fields(np.where(fields, start_values, trial), rows)
        columns, members = np.nonzero(((trial != start_values) & self.is_independent & fields).T)
        target, share = trial[members, columns], np.full(len(rows), 0.5)
        line = self.build_lines(rows[members], columns, target)
        for depth in range(2, 2 + _BISECTIONS if bisects else 0):
            trial[members, columns] = line(share[members], "back")
            is_accepted = is_feasible(self.update_derived_fields(trial, rows), rows)
            best[is_accepted] = trial[is_accepted]
            share += np.where(is_accepted, 1, -1) * 0.5**depth
        values[rows] = best

"""Re-checks what any attack proposes: rounds it to a record, validates it, scores it, and minimizes it."""

from dataclasses import dataclass, replace

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.attacks import Attack, Goal, GradientAttack, Search
from rnn_adv.models.protocols import Capability
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records
from rnn_adv.threats.feasible_set import FeasibleSet
from rnn_adv.threats.threat import Threat
from rnn_adv.threats.validator import is_valid

# If rounding undoes a narrow success, the attack runs again with these margins, in logits.
_CONFIDENCES = (0.0, 1.0, 5.0)
_SHRINK_BISECTIONS = 7


@dataclass(frozen=True, eq=False)
class AttackResult:
    """A valid record for each row, and whether it meets the goal. A row that failed is unchanged."""

    values: Array
    won: Array


@dataclass(frozen=True, eq=False)
class AttackEvaluator:
    scorer: Scorer
    records: Records
    feasible_set: FeasibleSet
    goal: Goal

    @classmethod
    def from_records(
        cls, scorer: Scorer, records: Records, threat: Threat, goal: Goal | None = None
    ) -> AttackEvaluator:
        """The default `goal` is evasion."""
        records = records.recode_categories(scorer.schema)
        goal = goal or Goal.evasion(len(records), len(scorer.classes), scorer.threshold)
        extend_scale = Capability.RECORD_INPUT in scorer.capabilities
        feasible_set = FeasibleSet.from_records(records, threat, scorer.encoder, extend_scale=extend_scale)
        return cls(scorer, records, feasible_set, goal)

    def __getitem__(self, rows: Array) -> AttackEvaluator:
        return AttackEvaluator(self.scorer, self.records[rows], self.feasible_set[rows], self.goal[rows])

    def meets_goal(self, values: Array) -> Array:
        logits = self.scorer.compute_value_logits(self.records.schema, values)
        return self.goal.is_met(self.scorer.decide_classes(logits)[1])

    def validate_candidates(self, values: Array) -> AttackResult:
        """Accept each row of `values` that, exactly as given, obeys the threat and meets the goal."""
        won = self.meets_goal(values)
        if won.any():
            won[won] = is_valid(self.records[won], values[won], self.feasible_set.threat, self.scorer.encoder)
        return AttackResult(np.where(won[:, None], values, self.feasible_set.start), won)

    def round_candidates(self, values: Array) -> AttackResult:
        """Project `values` onto the feasible set, and validate the results."""
        rounded = self.feasible_set.project(values)
        if len(failed := np.flatnonzero(~self.meets_goal(rounded))) and self.feasible_set.steps.any():
            rounded[failed] = self.feasible_set[failed].project(values[failed], "away")
        return self.validate_candidates(rounded)

    def run_attack(self, attack: Attack, warm_starts: tuple[Array, Array] | None = None) -> AttackResult:
        """Run `attack` and validate its proposals. `warm_starts` are passed to a `Search`."""
        if isinstance(attack, Search):
            return self.validate_candidates(attack(self.scorer, self.feasible_set, self.goal, warm_starts))
        if not isinstance(attack, GradientAttack):
            return self.round_candidates(attack.propose_records(self.scorer, self.records, self.feasible_set.threat))
        rows = np.arange(len(self.feasible_set))
        result = AttackResult(self.feasible_set.start.copy(), np.zeros(len(rows), bool))
        for confidence in _CONFIDENCES:
            part = self[rows]
            goal = replace(part.goal, confidence=self.goal.confidence + confidence)
            attempt = attack(self.scorer.model, part.feasible_set.encode_space(), goal)
            rounded = part.round_candidates(self.scorer.encoder.decode(attempt.x, part.feasible_set.start))
            result.values[rows], result.won[rows] = rounded.values, rounded.won
            if not len(rows := rows[attempt.won & ~rounded.won]):
                break
        return result

    def minimize_perturbations(self, result: AttackResult) -> AttackResult:
        """Revert each change that a success does not need, and shrink the others."""
        values, feasible_set = result.values.copy(), self.feasible_set
        for bisection_count in (0, _SHRINK_BISECTIONS):
            is_changed = feasible_set.find_changed_fields(values) & result.won[:, None]
            # Each round takes the next changed field of every row, so that rows share the model's calls.
            columns, rows = np.nonzero(is_changed.T)
            positions = is_changed.cumsum(1)[rows, columns]
            is_numeric = ~feasible_set.schema.is_category[columns]
            for position in range(1, positions.max(initial=0) + 1):
                cells = positions == position
                self._shrink_fields(values, rows[cells], columns[cells], is_numeric[cells] * bisection_count)
        is_confirmed = self.validate_candidates(values).won
        return AttackResult(np.where(is_confirmed[:, None], values, result.values), result.won)

    def _shrink_fields(self, values: Array, rows: Array, columns: Array, bisection_counts: Array) -> None:
        """In each of the distinct `rows` of `values`, move the field in `columns` toward its start."""
        feasible_set, goal, shares = self.feasible_set, self.goal[rows], np.zeros(len(rows))
        line = feasible_set.build_lines(rows, columns, values[rows, columns])
        for depth in range(1 + bisection_counts.max()):
            trials = values[rows]
            trials[np.arange(len(rows)), columns] = (
                line(shares, "nearest") if depth else feasible_set.start[rows, columns]
            )
            is_accepted = feasible_set.check_rules(columns, feasible_set.update_derived_fields(trials, rows), rows)
            is_accepted &= (depth <= bisection_counts) & replace(self, goal=goal).meets_goal(trials)
            values[rows[is_accepted]] = trials[is_accepted]
            shares = np.maximum(shares + np.where(is_accepted, -1, 1) * 0.5 ** (depth + 1), 0)

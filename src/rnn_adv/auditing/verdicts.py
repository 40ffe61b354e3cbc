"""Decides each record at each budget, by attacks in ascending order of cost and by a verifier."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.attacks import ATTACKS, Attack, Goal, Search
from rnn_adv.attacks.evaluator import AttackEvaluator, AttackResult
from rnn_adv.compute.steps import track_step
from rnn_adv.compute.threads import split_blocks
from rnn_adv.models.protocols import Capability, NotVerifiableError
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records
from rnn_adv.threats.threat import Threat
from rnn_adv.verification.clock import read_clock
from rnn_adv.verification.protocol import Verifier
from rnn_adv.verification.selection import create_verifier

VERIFIER = "verifier"
EVASION_VERDICTS = ("missed", "evaded", "certified", "undecided")
FALSE_ALARM_VERDICTS = ("alerted", "forced", "certified", "undecided")
_BLOCK_CELLS = 1 << 20  # an audit processes its records in blocks of about this many values
_EXPENSIVE_ATTACKS = ("jsma", "cw", "lbfgs")  # they rarely add an evasion, so they run at the full budget only
_SUBDOMAIN_LIMITS = (32, 512, 8192)  # per record, in each pass of the verifier; smaller budgets skip the last
_COMPLETE_SUBDOMAIN_LIMITS = (*_SUBDOMAIN_LIMITS, 131_072)


@dataclass(frozen=True, kw_only=True)
class AuditPlan:
    attacks: Mapping[str, Attack] | None = None  # None: all that the model supports
    seeks_alerts: bool = False  # the attacker's goal is a false alarm, not an evasion
    time_limit: float = 30.0  # seconds of branching
    seed: int = 0
    examples: Array | None = field(default=None, repr=False)  # records that the search may imitate

    def select_attacks(self, scorer: Scorer) -> dict[str, Attack]:
        has_gradients = Capability.GRADIENTS in scorer.capabilities
        supported = {name: attack for name, attack in ATTACKS.items() if has_gradients or isinstance(attack, Search)}
        return {
            name: replace(attack, seed=self.seed, examples=self.examples) if isinstance(attack, Search) else attack
            for name, attack in (supported if self.attacks is None else self.attacks).items()
        }

    def create_evaluator(self, scorer: Scorer, records: Records, threat: Threat) -> AttackEvaluator:
        create_goal = Goal.false_alarm if self.seeks_alerts else Goal.evasion
        goal = create_goal(len(records), len(scorer.classes), scorer.threshold)
        return AttackEvaluator.from_records(scorer, records, threat, goal)


@dataclass(frozen=True)
class AuditFindings:
    """Arrays with one entry per record. A step is an index into `budgets`."""

    budgets: Sequence[float | None]
    seeks_alerts: bool
    no_proof_reason: str | None  # None if the model has a verifier
    is_correct: Array  # whether the unchanged record is decided correctly
    evaded_at: Array  # the first step at which an attack succeeded, or the number of steps
    proved_to: Array  # the last step with a proof, or -1
    values: Array  # the successful change, or the record itself
    method: Array

    @classmethod
    def concatenate(cls, parts: Sequence[AuditFindings]) -> AuditFindings:
        names = ("is_correct", "evaded_at", "proved_to", "values", "method")
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        # If the verifier refused any block, its proofs for the others are not trusted either.
        reason = next((part.no_proof_reason for part in parts if part.no_proof_reason), None)
        arrays["proved_to"] = np.where(reason is None, arrays["proved_to"], -1)
        return cls(parts[0].budgets, parts[0].seeks_alerts, reason, **arrays)

    @property
    def is_evaded(self) -> Array:
        return self.evaded_at < len(self.budgets)

    @property
    def verdict_names(self) -> tuple[str, ...]:
        return FALSE_ALARM_VERDICTS if self.seeks_alerts else EVASION_VERDICTS

    @property
    def verdicts(self) -> Array:
        conditions = [~self.is_correct, self.is_evaded, self.proved_to == len(self.budgets) - 1]
        return np.select(conditions, self.verdict_names[:3], self.verdict_names[3])

    def add_successes(self, rows: Array, result: AttackResult, method: str, step: int) -> None:
        """Record the validated `result` of `method` on `rows`, at the budget of `step`."""
        if np.any(self.proved_to[rows[result.won]] >= step):
            raise AssertionError(f"{method} evaded a certified record: this is a fault in rnn-adv, please report it")
        is_new = result.won & (self.evaded_at[rows] > step)
        rows = rows[is_new]
        self.values[rows], self.evaded_at[rows], self.method[rows] = result.values[is_new], step, method


def list_budgets(threat: Threat) -> list[float | None]:
    """Return the budgets on an audit's curve, in ascending order. Zero is listed only if it is the full budget."""
    if threat.budget is None:
        return [1, 2, 3, 5, None] if threat.norm == "l0" else [None]
    if threat.norm != "l0":
        return [*sorted({threat.budget / 4, threat.budget / 2, threat.budget})]
    return [*(budget for budget in (1, 2, 3, 5, 9, 15) if budget < threat.budget), int(threat.budget)]


def partition_records(records: Records) -> list[slice]:
    return split_blocks(len(records), max(64, _BLOCK_CELLS // len(records.schema.fields) // 6))


def audit_records(
    scorer: Scorer, records: Records, threat: Threat, budgets: Sequence[float | None], plan: AuditPlan
) -> AuditFindings:
    """Decide each of `records` at each of `budgets`, of which the last is the full budget of `threat`."""
    records, step_count = records.recode_categories(scorer.schema), len(budgets)
    verifier, no_proof_reason = None, None
    try:
        verifier = create_verifier(scorer, records, plan.seeks_alerts)
    except NotVerifiableError as error:
        no_proof_reason = str(error)
    findings = AuditFindings(
        budgets,
        plan.seeks_alerts,
        no_proof_reason,
        is_correct=(scorer.predict_codes(records) != 0) != plan.seeks_alerts,
        evaded_at=np.full(len(records), step_count),
        proved_to=np.full(len(records), -1),
        values=np.array(records.values, float),
        method=np.full(len(records), "", object),
    )

    def create_stage(step: int) -> _Stage:
        rows = np.flatnonzero(findings.is_correct & (findings.evaded_at > step) & (findings.proved_to < step))
        evaluator = plan.create_evaluator(scorer, records[rows], threat.with_budget(budgets[step]))
        return _Stage(evaluator, verifier, rows, findings, step)

    # A proof at the full budget holds for every smaller one, so that budget is tried first.
    steps, is_complete, seconds = (
        list(range(step_count)),
        verifier is not None and verifier.is_complete,
        plan.time_limit,
    )
    if is_complete:
        steps.insert(0, steps.pop())
    elif verifier is not None and step_count > 1:
        create_stage(step_count - 1).certify_by_bounds()
    attacks = plan.select_attacks(scorer)
    for position, step in enumerate(steps):
        with track_step(position, position + 1, step_count):
            if is_complete:
                share = 1 / (step_count - position) if position or step_count == 1 else 0.75
                seconds -= create_stage(step).decide_exactly(attacks, plan, records, seconds * share)
            else:
                seconds -= create_stage(step).decide_by_attacks(attacks, plan, records, seconds)
    return findings


@dataclass
class _Stage:
    """The records that have no verdict yet at one budget."""

    evaluator: AttackEvaluator
    verifier: Verifier | None
    rows: Array
    findings: AuditFindings
    step: int

    def decide_exactly(self, attacks: Mapping[str, Attack], plan: AuditPlan, records: Records, seconds: float) -> float:
        """Run a complete verifier for at most `seconds`, and `attacks`. Return the verifier's seconds."""
        # The caller's own attacks get their turn first; the default search is only a fallback.
        for name, attack in attacks.items() if plan.attacks is not None else ():
            self.run_attack(attack, name, records)
        used = self.run_verifier(_COMPLETE_SUBDOMAIN_LIMITS, seconds)
        for name, attack in attacks.items() if plan.attacks is None else ():
            self.run_attack(attack, name, records)
        return used

    def decide_by_attacks(
        self, attacks: Mapping[str, Attack], plan: AuditPlan, records: Records, seconds: float
    ) -> float:
        """Run bounds, `attacks` and branching, which has `seconds` for this and later steps. Return those it used."""
        self.certify_by_bounds()
        used, remaining_steps = 0.0, len(self.findings.budgets) - self.step
        part_count = max(1, len(attacks) + (self.verifier is not None))
        for index, (name, attack) in enumerate(attacks.items()):
            with track_step(index, index + 1, part_count):
                if isinstance(attack, Search):
                    used += self.run_verifier(_SUBDOMAIN_LIMITS[:1], seconds - used)
                if remaining_steps == 1 or name not in _EXPENSIVE_ATTACKS or plan.attacks is not None:
                    self.run_attack(attack, name, records)
        with track_step(len(attacks), part_count, part_count):
            if remaining_steps == 1:
                return used + self.run_verifier(_SUBDOMAIN_LIMITS[1:], seconds - used)
            return used + self.run_verifier(_SUBDOMAIN_LIMITS[1:2], (seconds - used) / 2 / remaining_steps)

    def remove_rows(self, is_decided: Array) -> None:
        self.evaluator, self.rows = self.evaluator[~is_decided], self.rows[~is_decided]

    def add_proofs(self, is_certified: Array) -> None:
        self.findings.proved_to[self.rows[is_certified]] = self.step
        self.remove_rows(is_certified)

    def add_successes(self, result: AttackResult, method: str) -> None:
        self.findings.add_successes(self.rows, result, method, self.step)
        self.remove_rows(result.won)

    def certify_by_bounds(self) -> None:
        if self.verifier is not None and len(self.rows):
            self.add_proofs(self.verifier.certify_by_bounds(self.evaluator.feasible_set))

    def run_attack(self, attack: Attack, name: str, records: Records) -> None:
        if len(self.rows):
            is_evaded = self.findings.is_evaded
            warm_starts = (records.values[is_evaded], self.findings.values[is_evaded])
            self.add_successes(self.evaluator.run_attack(attack, warm_starts), name)

    def run_verifier(self, subdomain_limits: Sequence[int], seconds: float) -> float:
        """Run one pass for each of `subdomain_limits`, for at most `seconds` in all. Return the seconds used."""
        if self.verifier is not None and self.verifier.is_complete and seconds <= 0:
            self.certify_by_bounds()
        started = read_clock()
        for max_subdomains in subdomain_limits:
            if self.verifier is not None and len(self.rows) and read_clock() < started + seconds:
                result = self.verifier.verify(self.evaluator.feasible_set, max_subdomains, started + seconds)
                self.add_proofs(result.certified)
                if result.found.any():
                    self.add_successes(self.evaluator.validate_candidates(result.values[~result.certified]), VERIFIER)
        return read_clock() - started


def minimize_evasions(
    scorer: Scorer, records: Records, threat: Threat, findings: AuditFindings, plan: AuditPlan
) -> None:
    """Revert the changes that the successes in `findings` do not need, and have the model confirm the results."""
    if len(rows := np.flatnonzero(findings.is_evaded)):
        evaluator = plan.create_evaluator(scorer, records[rows], threat)
        successes = AttackResult(findings.values[rows], np.ones(len(rows), bool))
        findings.values[rows] = evaluator.minimize_perturbations(successes).values
        confirm_decisions(scorer, evaluator.records.with_values(findings.values[rows]))


def confirm_decisions(scorer: Scorer, records: Records) -> None:
    """Raise `InputError` if a wrapped model's own `predict` disagrees with its adapter on `records`."""
    if Capability.OWN_DECISIONS in scorer.capabilities:
        scorer.model.check_decisions(scorer.encoder, records)

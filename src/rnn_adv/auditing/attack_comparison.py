"""Runs each attack alone on a sample, measures the unconstrained rate, and warns of an unreliable audit."""

from dataclasses import replace
from typing import Any

import numpy as np

from rnn_adv.attacks import PGD, GradientAttack, Search
from rnn_adv.attacks.evaluator import AttackEvaluator, AttackResult
from rnn_adv.auditing.verdicts import AuditPlan, list_budgets
from rnn_adv.compute.steps import track_step
from rnn_adv.models.protocols import Capability
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records
from rnn_adv.threats.threat import Threat, resolve_threat

_SAMPLING_NOISE = 0.03  # a difference in success rates that a sample can show by chance
_MAX_VANISHING_SHARE = 0.1
_MAX_GRADIENT_GAP = 0.1


def compare_attacks(
    scorer: Scorer, sample: Records, threat: Threat, plan: AuditPlan, is_exact: bool
) -> tuple[dict[str, Any], dict[str, AttackResult]]:
    """Return figures and warnings for a `sample` of correctly decided records, and each attack's result.

    With `is_exact`, the verdicts do not depend on the attacks, so their weaknesses are not probed.
    """
    if not len(sample):
        return {"sample": 0, "alone": {}, "unconstrained": None, "warnings": []}, {}
    attacks, evaluator = plan.select_attacks(scorer), plan.create_evaluator(scorer, sample, threat)
    with track_step(0, 0.6):
        results = {name: evaluator.run_attack(attack) for name, attack in attacks.items()}
    rates = {name: float(result.won.mean()) for name, result in results.items()}
    warnings = []
    if Capability.GRADIENTS in scorer.capabilities:
        gradient_rates = [rates[name] for name, attack in attacks.items() if isinstance(attack, GradientAttack)]
        warnings += _check_gradients(evaluator, gradient_rates, rates.get("search"))
    if not is_exact:
        with track_step(0.6, 0.7):
            warnings += _check_budget_monotonicity(scorer, sample, threat, plan)
    with track_step(0.7, 1):
        unconstrained = _measure_unconstrained_rate(scorer, sample, threat, plan)
    return {"sample": len(sample), "alone": rates, "unconstrained": unconstrained, "warnings": warnings}, results


def _check_budget_monotonicity(scorer: Scorer, sample: Records, threat: Threat, plan: AuditPlan) -> list[str]:
    probe = PGD() if Capability.GRADIENTS in scorer.capabilities else Search(effort=0)
    rates = [
        plan.create_evaluator(scorer, sample, threat.with_budget(budget)).run_attack(probe).won.mean()
        for budget in list_budgets(threat)
    ]
    if not np.any(np.maximum.accumulate(rates) - rates > _SAMPLING_NOISE):
        return []
    return [
        f"{type(probe).__name__} alone succeeds less often with a larger budget "
        f"({', '.join(f'{rate:.0%}' for rate in rates)}), so it is not finding the best changes."
    ]


def _check_gradients(evaluator: AttackEvaluator, gradient_rates: list[float], search_rate: float | None) -> list[str]:
    space, warnings = evaluator.feasible_set.encode_space(), []
    logits, pullback = evaluator.scorer.model.linearize(space.start)
    gradient = pullback(evaluator.goal.compute_margin(logits, np.arange(len(space)))[1])
    is_mutable = space.low < space.high
    vanishing_share = np.mean(is_mutable.any(1) & ~np.any((np.abs(gradient) > 1e-8) & is_mutable, 1))
    if vanishing_share > _MAX_VANISHING_SHARE:
        warnings.append(
            f"Gradients vanish for {vanishing_share:.0%} of the records, which stalls gradient attacks "
            "and is not robustness."
        )
    if gradient_rates and search_rate is not None and search_rate > max(gradient_rates) + _MAX_GRADIENT_GAP:
        warnings.append(
            f"The gradient-free search succeeds on {search_rate:.0%} of the sample and the best gradient attack on "
            f"{max(gradient_rates):.0%}: gradients are uninformative here, and a longer search may find more."
        )
    return warnings


def _measure_unconstrained_rate(scorer: Scorer, sample: Records, threat: Threat, plan: AuditPlan) -> dict[str, Any]:
    """Return the success rate at the same budget if validity is ignored, as most papers report it."""
    unconstrained = Threat.paper(threat.budget, threat.norm)
    if Capability.RECORD_INPUT in scorer.capabilities:  # it cannot be given fractional one-hot inputs
        unconstrained = unconstrained.model_copy(update={"name": "any numeric field", "encoded": False})
    elif not threat.encoded:
        scorer, sample = scorer.flat_scorer, scorer.encoder.flatten_records(sample)
    evaluator, success_count = plan.create_evaluator(scorer, sample, resolve_threat(unconstrained, sample.schema)), 0
    for name, attack in replace(plan, attacks=None, examples=None).select_attacks(scorer).items():
        if name in ("fgsm", "jsma-single", "pgd", "search") and len(evaluator.records):
            won = evaluator.run_attack(Search(effort=1) if name == "search" else attack).won
            evaluator, success_count = evaluator[~won], success_count + int(won.sum())
    return {"threat": unconstrained.name, "evaded": success_count / len(sample)}

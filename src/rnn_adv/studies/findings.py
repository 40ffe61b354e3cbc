"""The findings of the paper's study. Every verdict is computed from the results, and quotes its figures."""

from typing import Any, Literal

from rnn_adv.report.page import format_points, get_mean, get_std
from rnn_adv.studies.scenarios import MLP_RECIPES

MIN_DIFFERENCE = 0.01
COMPARED_SCENARIOS = ("I", "II", "II afresh", "III")
_ATTACK_SCENARIOS = COMPARED_SCENARIOS[1:]


def compare_means(first: Any, second: Any) -> Literal[-1, 0, 1]:
    """Return the sign of `first` - `second`, two summaries over seeds.

    It is 0 unless the difference exceeds both `MIN_DIFFERENCE` and the sum of their standard deviations.
    """
    difference, margin = get_mean(first) - get_mean(second), max(MIN_DIFFERENCE, get_std(first) + get_std(second))
    return 1 if difference > margin else -1 if difference < -margin else 0


def _describe_change(before: Any, after: Any) -> str:
    verb = {1: "rises", 0: "goes, inconclusively,", -1: "falls"}[compare_means(after, before)]
    return f"{verb} from {format_points(before)}% to {format_points(after)}%"


def describe_vulnerability(models: dict[str, Any]) -> str:
    clean, attacked = (models["paper"]["scenarios"][scenario] for scenario in ("I", "III"))
    verdict = "holds" if compare_means(attacked["detection"], clean["detection"]) < 0 else "is not supported"
    return (
        f"The paper's finding that JSMA degrades its detector {verdict} in these runs. "
        f"Under JSMA, detection {_describe_change(clean['detection'], attacked['detection'])}, and the false-alarm "
        f"rate {_describe_change(clean['false_alarms'], attacked['false_alarms'])}."
    )


def _compare_with_mlp(models: dict[str, Any], mlp_case: str) -> tuple[dict[str, int], str]:
    """Return the sign of the network's lead in macro-F1 by scenario, and the comparison as text."""
    signs, phrases = {}, []
    for scenario in COMPARED_SCENARIOS:
        network, mlp = (models[case]["scenarios"][scenario]["macro_f1"] for case in (MLP_RECIPES[mlp_case], mlp_case))
        signs[scenario] = int(compare_means(network, mlp))
        position = {1: "ahead", 0: "not distinguishable", -1: "behind"}[signs[scenario]]
        phrases.append(f"{position} in {scenario} ({format_points(network)} against {format_points(mlp)})")
    return signs, ", ".join(phrases)


def describe_mlp_comparison(models: dict[str, Any]) -> str:
    signs, paper_comparison = _compare_with_mlp(models, "mlp")
    ahead = [scenario for scenario in _ATTACK_SCENARIOS if signs[scenario] > 0]
    verdict = "holds" if len(ahead) == len(_ATTACK_SCENARIOS) else f"holds only in scenario {' and '.join(ahead)}"
    return (
        f"The paper's claim that this network beats the MLP under JSMA {verdict if ahead else 'is not supported'} "
        f"in these runs. In macro-F1 against an MLP with the same inputs, the paper's recipe is {paper_comparison}. "
        f"The standard recipe is {_compare_with_mlp(models, 'mlp-standard')[1]}."
    )


def describe_retraining(models: dict[str, Any]) -> str:
    stale, fresh = (models["paper"]["scenarios"][scenario] for scenario in ("II", "II afresh"))
    is_undone = compare_means(fresh["accuracy"], stale["accuracy"]) < 0
    verdict = "overstates robustness" if is_undone else "is not shown to overstate robustness"
    return (
        f"Scenario II {verdict}. It tests on records that were crafted against an earlier model. When JSMA attacks "
        f"the retrained network itself, accuracy {_describe_change(stale['accuracy'], fresh['accuracy'])}."
    )


def describe_hardening(models: dict[str, Any]) -> str:
    hardened = models["hardened"]
    paper_threat, realistic, sparse = (
        hardened["paper_threat"],
        hardened["valid"]["realistic"],
        hardened["valid"]["sparse"],
    )
    is_overstated = compare_means(paper_threat["attacked"], paper_threat["jsma"]) < 0
    verdict = "JSMA alone overstates its robustness" if is_overstated else "The other attacks add nothing measurable"
    return (
        f"The hardened detector alerts on {format_points(paper_threat['clean'])}% of sampled attack records, at "
        f"{format_points(hardened['scenarios']['I']['false_alarms'])}% false alarms. Under the paper's JSMA "
        f"{format_points(paper_threat['jsma'])}% still alert, and under the worst attack within the paper's threat "
        f"{format_points(paper_threat['attacked'])}%. {verdict}. When JSMA perturbs normal records, "
        f"{format_points(hardened['scenarios']['III']['false_alarms'])}% of them alert. With valid records only, "
        f"{format_points(realistic['proved'])}% are proved to alert under the realistic threat, and "
        f"{format_points(sparse['proved'])}% when any 3 numeric fields change."
    )


def list_findings(models: dict[str, Any]) -> list[str]:
    """Return the findings for `models`, the summary over seeds of each case."""
    describers = (describe_vulnerability, describe_mlp_comparison, describe_retraining, describe_hardening)
    return [describe(models) for describe in describers]


def describe_comparison_rule(seed_count: int) -> str:
    rule = f"Two figures count as different if they are more than {100 * MIN_DIFFERENCE:g} point apart"
    if seed_count == 1:
        return f"{rule}. With one seed the spread is unknown, so a difference may be chance."
    return f"{rule}, and further than the sum of their standard deviations over the {seed_count} seeds."

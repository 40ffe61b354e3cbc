"""The report of the paper's study."""

from typing import Any

import numpy as np

from rnn_adv.report import plots
from rnn_adv.report.page import Page, Plot, Section, Table, format_number, format_points, get_mean
from rnn_adv.studies.findings import describe_comparison_rule, list_findings
from rnn_adv.studies.provenance import build_provenance_section, list_caveats
from rnn_adv.studies.scenario_tables import MODEL_NAMES, build_overview_table, build_robustness_table, get_cases

_COMPARED_CASES = ("paper", "mlp", "standard", "mlp-standard")
_PUBLISHED = "The paper's figures"
_CLASS_METRICS = {
    "accuracy": "Accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "false_detection_rate": "False detection rate",
}
# The number of the paper's table, and a description.
_SCENARIOS = {
    "I": (2, "trained and tested on clean records"),
    "II": (3, "trained and tested on records crafted against the model of scenario I"),
    "III": (4, "trained on clean records, tested on crafted ones"),
}


def format_summary(results: dict[str, Any]) -> str:
    """Return the caveats, each model's main figures and the findings, for the terminal."""
    lines, models = list_caveats(results), get_cases(results)
    for case, model in models.items():
        clean, attacked = model["scenarios"]["I"], model["scenarios"]["III"]
        lines.append(
            f"{MODEL_NAMES[case]}: accuracy {format_points(clean['accuracy'])}%; "
            f"detection {format_points(clean['detection'])}% at {format_points(clean['false_alarms'])}% false alarms, "
            f"{format_points(attacked['detection'])}% under JSMA"
        )
    return "\n".join([*lines, *list_findings(models)])


def _build_class_table(results: dict[str, Any], scenario: str, name: str, caption: str) -> Table:
    models, published, rows = get_cases(results), results["conclusions"]["paper"].get(scenario, {}), []
    for class_name in models["paper"]["scenarios"][scenario]["classes"]:
        by_source = {_PUBLISHED: published[class_name]} if class_name in published else {}
        for case in _COMPARED_CASES:
            by_source[MODEL_NAMES[case]] = models[case]["scenarios"][scenario]["classes"][class_name]
        for source, metrics in by_source.items():
            digits = 2 if source == _PUBLISHED else 1
            rows.append([class_name, source, *(format_number(metrics.get(key), digits, 100) for key in _CLASS_METRICS)])
    return Table(name, caption, ["Class", "Source", *_CLASS_METRICS.values()], rows, 2)


def _build_confusion_plot(models: dict[str, Any], scenario: str) -> Plot:
    def draw(figure: Any) -> None:
        for axes, case in zip(figure.subplots(1, 4, sharey=True), _COMPARED_CASES, strict=True):
            confusion = models[case]["scenarios"][scenario]["confusion"]
            names, counts = confusion["classes"], confusion["counts"]
            fractions = np.array(counts) / np.maximum(np.sum(counts, 1, keepdims=True), 1)
            plots.plot_heatmap(axes, names, names, fractions, counts, title=MODEL_NAMES[case], xlabel="predicted")
        figure.supylabel("true", fontsize=9)

    caption = f"Confusion matrices of scenario {scenario}, shaded by fraction of the true class."
    return Plot(f"confusion-{scenario.replace(' ', '-')}", caption, draw, (11, 2.8))


def _build_scenario_section(results: dict[str, Any], scenario: str) -> Section:
    number, description = _SCENARIOS[scenario]
    caption = f"Table {number}: {description}. Per cent; each class against the rest."
    parts: list[str | Table | Plot] = [
        _build_class_table(results, scenario, f"table-{number}", caption),
        _build_confusion_plot(get_cases(results), scenario),
    ]
    if scenario == "II":
        parts += [
            "JSMA perturbs attacks in one direction and normal records in another, so the perturbation itself can "
            "reveal the label to the second model. An attacker would craft against the model in use, as the next "
            "table does.",
            _build_class_table(results, "II afresh", "table-3-afresh", "The model of scenario II, attacked afresh."),
            _build_confusion_plot(get_cases(results), "II afresh"),
        ]
    return Section(f"Scenario {scenario}", parts)


def _build_figures_section(results: dict[str, Any]) -> Section:
    models, published = get_cases(results), results["conclusions"]["paper"]
    classes = list(models["paper"]["scenarios"]["I"]["classes"])

    def get_f1_scores(case: str, scenario: str) -> list[Any]:
        by_class = published[scenario] if case == _PUBLISHED else models[case]["scenarios"][scenario]["classes"]
        return [by_class.get(name, {}).get("f1") for name in classes]

    def draw_mlp_comparison(figure: Any) -> None:
        for axes, scenario in zip(figure.subplots(1, 3, sharey=True), ("II", "II afresh", "III"), strict=True):
            series = {MODEL_NAMES[case]: get_f1_scores(case, scenario) for case in _COMPARED_CASES}
            plots.plot_bars(axes, classes, series, scenario == "II", title=f"Scenario {scenario}")
        figure.supylabel("F1, %", fontsize=9)

    def draw_scenario_comparison(figure: Any) -> None:
        for axes, case in zip(figure.subplots(1, 3, sharey=True), (_PUBLISHED, "paper", "standard"), strict=True):
            series = {f"Scenario {scenario}": get_f1_scores(case, scenario) for scenario in _SCENARIOS}
            plots.plot_bars(axes, classes, series, case == "paper", title=MODEL_NAMES.get(case, case))
        figure.supylabel("F1, %", fontsize=9)

    return Section(
        "The paper's figures",
        [
            Plot("figure-3", "Figure 3: the network against the MLP under JSMA.", draw_mlp_comparison, (10, 3.2)),
            Plot("figure-4", "Figure 4: F1 of each class in the three scenarios.", draw_scenario_comparison, (10, 3.2)),
        ],
    )


def _build_training_section(results: dict[str, Any]) -> Section:
    models, published, mlp = get_cases(results), results["conclusions"]["paper_epochs"], results["settings"]["mlp"]

    def draw_curves(figure: Any) -> None:
        for axes, scenario in zip(figure.subplots(1, 2), ("I", "II"), strict=True):
            series = {MODEL_NAMES[case]: models[case]["training"][scenario]["curve"] for case in _COMPARED_CASES}
            plots.plot_curves(axes, series, title=f"Scenario {scenario}", xlabel="epoch", ylabel="held-out accuracy, %")

    rows = [[_PUBLISHED, str(published["I"]), "n/a", str(published["II"]), "n/a"]]
    for case in _COMPARED_CASES:
        epochs = (training[key] for training in models[case]["training"].values() for key in ("epochs", "best_epoch"))
        rows.append([MODEL_NAMES[case], *(format_number(count, 0) for count in epochs)])
    runs = (run for case in ("mlp", "mlp-standard") for run in next(iter(results["runs"].values()))[case])
    has_converged = [
        training["epochs"] - training["best_epoch"] >= mlp["max_stale_epochs"]
        for run in runs
        for training in run["training"].values()
    ]
    header = ["Model", "I: run", "I: best", "II: run", "II: best"]
    return Section(
        "Training",
        [
            f"Each MLP has hidden layers of {' and '.join(map(str, mlp['hidden_layer_sizes']))} neurons, and gets the "
            "encoded inputs, held-out rows and class balance of the network that it is compared with. It has "
            f"converged when its held-out loss has not fallen for {mlp['max_stale_epochs']} epochs, and keeps its best "
            f"weights: {sum(has_converged)} of {len(has_converged)} MLPs did.",
            Plot("learning-curves", "Learning curves, on the held-out training records.", draw_curves),
            Table("epochs", "Epochs. Scenario III uses the model of I.", header, rows),
        ],
    )


def _build_jsma_section(results: dict[str, Any]) -> Section:
    by_case, settings = {case: model["jsma"] for case, model in get_cases(results).items()}, results["settings"]

    def draw_budgets(figure: Any) -> None:
        titles = {"pairwise": "Pairwise, increasing (the paper's)", "single": "One feature at a time, both ways"}
        labels: dict[str, Any] = {"xlabel": "inputs changed", "ylabel": "% of detected attacks evaded"}
        for axes, (variant, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            series = {MODEL_NAMES[case]: list(jsma["by_budget"][variant].values()) for case, jsma in by_case.items()}
            plots.plot_lines(axes, list(by_case["paper"]["by_budget"][variant]), series, title=title, **labels)

    def draw_features(figure: Any) -> None:
        for axes, case in zip(figure.subplots(2, 2).flat, _COMPARED_CASES, strict=True):
            plots.plot_ranking(axes, by_case[case]["features"], title=MODEL_NAMES[case], xlabel="% of evasions")

    distances = [
        [
            MODEL_NAMES[case],
            *(format_points(jsma[key]) for key in ("evasion", "one_hot_changed")),
            *(format_number(value, 2) for value in jsma["distances"].values()),
        ]
        for case, jsma in by_case.items()
    ]
    examples = [
        [MODEL_NAMES[case], str(example["row"]), example["class"], "; ".join(example["changes"])]
        for case in _COMPARED_CASES
        for example in by_case[case]["examples"]
    ]
    return Section(
        "What JSMA does",
        [
            f"JSMA has theta {settings['theta']} and may change {settings['budget']} inputs. It perturbs attacks "
            "toward Normal, and normal records toward the nearest attack class. It treats every encoded input as a "
            "free number, so raising a one-hot input can give an invalid record, with half of a second service.",
            Plot("evasion-by-budget", "Evasion against budget.", draw_budgets, (9, 4)),
            Table(
                "distances",
                "Detected attacks that reach Normal, and their mean distances in encoded units",
                ["Model", "% evaded", "% of those with a one-hot input raised", "L0", "L2", "L-infinity"],
                distances,
            ),
            Plot("features", "The inputs that JSMA changes most often.", draw_features, (9, 6)),
            Table(
                "examples",
                "Test records before and after; each is then classified as Normal",
                ["Model", "Row", "Class", "Changes"],
                examples,
                -1,
            ),
        ],
    )


def _build_headlines(models: dict[str, Any]) -> list[tuple[str, str]]:
    def format_mean(value: Any, digits: int = 0) -> str:
        return f"{100 * get_mean(value):.{digits}f}%"

    clean, attacked = (models["paper"]["scenarios"][scenario] for scenario in ("I", "III"))
    hardened = models["hardened"]
    return [
        (format_mean(clean["accuracy"], 1), "accuracy across classes with the paper's recipe"),
        (
            f"{format_mean(clean['detection'])} → {format_mean(attacked['detection'])}",
            f"its detection before and under JSMA, at {format_mean(clean['false_alarms'], 1)} false alarms before",
        ),
        (
            f"{format_mean(hardened['paper_threat']['jsma'])} → {format_mean(hardened['paper_threat']['attacked'])}",
            "the hardened detector's detection under JSMA, and under the worst attack within the paper's threat",
        ),
        (
            format_mean(hardened["valid"]["realistic"]["proved"], 1),
            "of attacks are proved to alert it under the realistic threat, at "
            f"{format_mean(hardened['scenarios']['I']['false_alarms'], 1)} false alarms",
        ),
    ]


def build_page(results: dict[str, Any]) -> Page:
    models, errors = get_cases(results), results["conclusions"]["implied_errors"]
    findings: list[str | Table | Plot] = [
        *list_findings(models),
        describe_comparison_rule(results["seeds"]),
        build_robustness_table(models, "hardened"),
        f"The worst attack is, for each record, the best of the paper's JSMA and the audit's "
        f"{', '.join(results['settings']['audit_attacks'])}. The paper's threat lets any "
        f"{results['settings']['budget']} encoded inputs change, whether or not the result is a valid record. The "
        "other threats keep records valid; the realistic attacker pads, delays, slows down and adds decoys. A proved "
        "figure holds against every attack within its threat.",
    ]
    comparison: list[str | Table | Plot] = [
        "The paper's tables cannot be matched cell for cell. Every misclassification is one class's miss and "
        "another's false detection, so the two totals must be equal; on KDDTest+, the recalls of its Table 2 imply "
        f"about {round(errors['by_recall'], -2):,.0f} errors and its precisions about "
        f"{round(errors['by_precision'], -1):,.0f}. Nothing here was tuned toward them. The false detection rate in "
        "the tables below is FP / (FP + TN).",
        build_overview_table(models, "overview", "All models and scenarios, in per cent"),
    ]
    return Page(
        title="A random neural network under attack: the paper's study, reproduced",
        lead="Qureshi, Larijani, Yousefi, Adeel and Mtetwa, Computers 9(3):58, 2020. "
        f"Data: {next(iter(results['data']))}.",
        warnings=list_caveats(results),
        headlines=_build_headlines(models),
        sections=[
            Section("Findings", findings),
            Section("All scenarios", comparison),
            *(_build_scenario_section(results, scenario) for scenario in _SCENARIOS),
            _build_figures_section(results),
            _build_training_section(results),
            _build_jsma_section(results),
            build_provenance_section(results),
        ],
    )

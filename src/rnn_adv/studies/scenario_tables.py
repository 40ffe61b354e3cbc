"""Tables of the scenario results, which the `reproduce` and `datasets` reports share."""

from typing import Any

from rnn_adv.report.page import Table, format_points

MODEL_NAMES = {
    "paper": "Network, paper recipe",
    "mlp": "MLP, paper inputs",
    "standard": "Network, standard recipe",
    "mlp-standard": "MLP, standard inputs",
    "hardened": "Hardened detector",
}


def get_cases(results: dict[str, Any]) -> dict[str, Any]:
    """Return the summary over seeds of each case, for a study with one dataset."""
    return next(iter(results["summary"].values()))


def build_overview_table(models: dict[str, Any], name: str, caption: str) -> Table:
    columns = {"accuracy": "Accuracy", "macro_f1": "Macro-F1", "detection": "Detection", "false_alarms": "False alarms"}
    rows = [
        [MODEL_NAMES[case], scenario, *(format_points(metrics[key]) for key in columns)]
        for case in models
        for scenario, metrics in models[case]["scenarios"].items()
    ]
    return Table(name, caption, ["Model", "Scenario", *columns.values()], rows, 2)


def build_robustness_table(models: dict[str, Any], name: str) -> Table:
    rows = [
        [
            MODEL_NAMES[case],
            format_points(model["scenarios"]["I"]["false_alarms"]),
            *(format_points(model["paper_threat"][key]) for key in ("clean", "jsma", "attacked")),
            *(format_points(metrics[key]) for metrics in model["valid"].values() for key in ("attacked", "proved")),
        ]
        for case, model in models.items()
    ]
    header = [
        *("Model", "False alarms", "Clean", "Paper's JSMA", "Paper's threat, worst attack"),
        *("Realistic", "Realistic, proved", "Any 3 fields", "Any 3 fields, proved"),
    ]
    sample_size = next(iter(models.values()))["paper_threat"]["records"]["mean"]
    caption = f"False alarms on the benign test records, and per cent of {sample_size:,.0f} test attacks that alert"
    return Table(name, caption, header, rows)

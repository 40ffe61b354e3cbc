"""The study of Qureshi, Larijani, Yousefi, Adeel and Mtetwa (Computers 9(3):58, 2020)."""

from typing import Any

from rnn_adv.studies.baselines import MLP_SETTINGS
from rnn_adv.studies.findings import COMPARED_SCENARIOS
from rnn_adv.studies.runner import Study
from rnn_adv.studies.scenarios import MLP_RECIPES, SETTINGS, run_scenarios

_METRICS = ("accuracy", "precision", "recall", "f1")
# Tables 2, 3 and 4, in per cent.
_TABLES = {
    "I": {
        "Normal": (82.14, 99.42, 91.82, 95.46),
        "DoS": (92.62, 99.12, 94.24, 96.61),
        "Probe": (91.51, 97.21, 75.25, 85.55),
        "R2L": (61.35, 95.24, 39.24, 55.58),
        "U2R": (44.82, 92.74, 48.77, 63.92),
    },
    "II": {
        "Normal": (63.41, 53.87, 42.61, 47.58),
        "DoS": (71.38, 47.23, 31.22, 37.59),
        "Probe": (79.49, 32.41, 30.54, 31.44),
        "R2L": (52.91, 27.81, 28.48, 28.10),
        "U2R": (39.25, 3.94, 5.67, 4.64),
    },
    "III": {
        "Normal": (60.58, 40.70, 29.21, 34.01),
        "DoS": (67.97, 33.18, 18.99, 24.15),
        "Probe": (71.41, 21.01, 16.43, 18.43),
        "R2L": (48.17, 11.62, 17.84, 17.84),
        "U2R": (32.11, 1.28, 2.47, 1.68),
    },
}
_EPOCHS = {"I": 80, "II": 92, "III": 98}
_TEST_RECORDS = {"Normal": 9711, "DoS": 7458, "Probe": 2421, "R2L": 2754, "U2R": 200}


def count_implied_errors() -> dict[str, float]:
    """Return the error count that Table 2's recalls imply, and that its precisions imply. They should be equal."""
    true_positives = {name: count * _TABLES["I"][name][2] / 100 for name, count in _TEST_RECORDS.items()}
    return {
        "by_recall": sum(_TEST_RECORDS.values()) - sum(true_positives.values()),
        "by_precision": sum(count * (100 / _TABLES["I"][name][1] - 1) for name, count in true_positives.items()),
    }


def _draw_conclusions(results: dict[str, Any]) -> dict[str, Any]:
    (models,) = results["summary"].values()

    def compute_lead(mlp_case: str, scenario: str) -> float:
        return float(
            models[MLP_RECIPES[mlp_case]]["scenarios"][scenario]["macro_f1"]["mean"]
            - models[mlp_case]["scenarios"][scenario]["macro_f1"]["mean"]
        )

    return {
        "paper": {
            scenario: {
                name: {key: value / 100 for key, value in zip(_METRICS, row, strict=True)}
                for name, row in table.items()
            }
            for scenario, table in _TABLES.items()
        },
        "paper_epochs": _EPOCHS,
        "implied_errors": count_implied_errors(),
        "macro_f1_lead_over_mlp": {
            recipe: {scenario: compute_lead(mlp_case, scenario) for scenario in COMPARED_SCENARIOS}
            for mlp_case, recipe in MLP_RECIPES.items()
        },
    }


STUDY = Study(
    "reproduce",
    run_scenarios,
    ("paper", "mlp", "standard", "mlp-standard", "hardened"),
    {**SETTINGS, "mlp": MLP_SETTINGS},
    draw_conclusions=_draw_conclusions,
)

"""Depth against learning rate, clean and under attack."""

from typing import Any, cast

import numpy as np

from rnn_adv.attacks import ATTACKS, Goal, GradientAttack
from rnn_adv.detector.detector import Detector
from rnn_adv.studies.data import sample_records
from rnn_adv.studies.runner import Run, Study
from rnn_adv.threats.space import Space

DEPTHS, RATES = (1, 2, 3, 4, 5, 6), (0.001, 0.01, 0.03, 0.1, 0.3)
# Small budgets in encoded units: at the paper's budget, detection falls too far to compare networks.
BUDGETS: dict[str, Any] = {"jsma": ("l0", 2), "fgsm": ("linf", 0.005), "deepfool": ("l2", 0.02), "cw": ("l2", 0.02)}
_ATTACKED_ROWS = 3000


def get_hidden_sizes(depth: int) -> tuple[int, ...]:
    return (64, *[32] * (depth - 1))


def _run_case(run: Run) -> dict[str, Any]:
    depth, rate = run.case.split(" at ")
    train, test = run.source.load_split()
    detector = Detector.train(
        train, run.build_recipe("standard", hidden=get_hidden_sizes(int(depth)), rate=float(rate)), seed=run.seed
    )
    metrics = detector.evaluate(test)
    x = detector.encode(sample_records(test[test.is_attack], run.limit_count(_ATTACKED_ROWS), 0))
    goal = Goal.evasion(len(x), len(detector.classes), detector.threshold)
    return {
        "held_out_accuracy": detector.training["held_out"]["accuracy"],
        **{name: metrics[name] for name in ("accuracy", "detection", "false_alarms")},
        **{
            name: float(
                np.mean(~cast(GradientAttack, ATTACKS[name])(detector.model, Space.around(x, *budget), goal).won)
            )
            for name, budget in BUDGETS.items()
        },
    }


STUDY = Study(
    "depth",
    _run_case,
    tuple(f"{depth} at {rate}" for depth in DEPTHS for rate in RATES),
    {"budgets": BUDGETS},
    tiny_cases=("1 at 0.01", "1 at 0.1", "6 at 0.01", "6 at 0.1"),
)

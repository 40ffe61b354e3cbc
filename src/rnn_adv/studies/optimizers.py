"""Gradient descent, Adam, ABC and PSO with the same amount of arithmetic."""

import time
from dataclasses import replace
from typing import Any

from rnn_adv.auditing.api import audit
from rnn_adv.detector.detector import Detector
from rnn_adv.studies.data import sample_records
from rnn_adv.studies.runner import Run, Study
from rnn_adv.training.descent import count_epoch_rows
from rnn_adv.training.recipes import recipe_for

_SWARM = recipe_for("standard", optimizer="pso")
# Passes of one record. A pass with its gradient counts as 3.
FORWARD_PASSES = _SWARM.epochs * _SWARM.evaluations * _SWARM.batch
_AUDITED_ROWS = 2000


def _run_case(run: Run) -> dict[str, Any]:
    train, test = run.source.load_split()
    recipe = replace(run.build_recipe("standard", optimizer=run.case), patience=10**6)
    if not recipe.is_swarm and not run.source.tiny:
        epoch_size = count_epoch_rows(int(len(train) * (1 - recipe.held_out)), recipe)
        recipe = replace(recipe, epochs=max(1, round(FORWARD_PASSES / 3 / epoch_size)))
    # A warm-up, so that compilation is not timed.
    Detector.train(sample_records(train, 500, 0), replace(recipe, epochs=1, evaluations=1))
    start_time = time.perf_counter()
    detector = Detector.train(train, recipe, seed=run.seed)
    seconds, history, metrics = time.perf_counter() - start_time, detector.training["history"], detector.evaluate(test)
    results = audit(
        detector, sample_records(test, run.limit_count(_AUDITED_ROWS), 0), curve=False, time_limit=10, seed=run.seed
    ).results
    return {
        "held_out_binary_accuracy": detector.training["held_out"]["binary_accuracy"],
        **{name: metrics[name] for name in ("binary_accuracy", "accuracy", "detection", "false_alarms")},
        "attacked": results["attacked"][-1],
        "proved": results["proved"][-1],
        "epochs": len(history["loss"]),
        "best_epoch": history["best_epoch"],
        "seconds": seconds,
        "curve": history["accuracy"],
    }


STUDY = Study("optimizers", _run_case, ("gd", "adam", "abc", "pso"), {"forward_passes": FORWARD_PASSES})

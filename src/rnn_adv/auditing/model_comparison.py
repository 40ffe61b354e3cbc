"""Compares several models on the same records, at equal false alarms."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rnn_adv.adapters.wrapping import WrapOptions, wrap_model
from rnn_adv.auditing.setting import load_own_detector, number_duplicates
from rnn_adv.errors import InputError
from rnn_adv.metrics import compute_threshold
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records


def name_models(models: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    """Return `models` by unique name: a file's name, or else a function's or a class's."""
    if isinstance(models, Mapping):
        return {str(name): model for name, model in models.items()}
    names = (
        Path(model).name if isinstance(model, str | os.PathLike) else getattr(model, "__name__", type(model).__name__)
        for model in models
    )
    return dict(zip(number_duplicates(names), models, strict=True))


def load_models(models: Mapping[str, Any], data: Any, options: WrapOptions) -> dict[str, tuple[Scorer, Records]]:
    """Return each model's scorer and records, with thresholds that give equal false alarms on those records.

    The rate is `options.false_alarms`, or else that of the first model at its own threshold.
    """
    if not models:
        raise InputError("there is no model to audit")
    if isinstance(data, str | os.PathLike | list) and "-" in map(str, data if isinstance(data, list) else [data]):
        raise InputError("several models each read the data, so it must be a file and not standard input")
    detectors = {name: load_own_detector(model) for name, model in models.items()}
    # With the schema of one of our detectors, all models get the same field ranges and threat.
    shared_schema = next((detector.schema for detector in detectors.values() if detector), None)
    wrapping = replace(options, schema=options.schema or shared_schema, false_alarms=None)
    loaded = {}
    for name, detector in detectors.items():
        try:
            if detector is None:
                loaded[name] = wrap_model(models[name], data, wrapping)
            else:
                loaded[name] = detector.scorer, detector.read(data, label=options.label)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error.__cause__

    (first_name, (first_scorer, first_records)), *_ = loaded.items()
    if first_records.labels is None or first_records.is_attack.all():
        raise InputError("comparing models at equal false alarms needs records that are labelled benign")
    is_benign, rate = ~first_records.is_attack, options.false_alarms
    if rate is None:
        rate = float(np.mean(first_scorer.predict_codes(first_records[is_benign]) != 0))
    for name, (scorer, records) in loaded.items():
        if records.labels is None or not np.array_equal(~records.is_attack, is_benign):
            raise InputError(f"{name} and {first_name} read different labels from the data; pass the same schema")
        if name != first_name or options.false_alarms is not None:
            threshold = compute_threshold(scorer.compute_scores(records[is_benign]), rate)
            loaded[name] = replace(scorer, threshold=threshold), records
    return loaded


def estimate_share(share: float | None, count: int) -> dict[str, float] | None:
    """Return `share` of `count` records with its 95% Wilson score interval."""
    from scipy.stats import binomtest

    if share is None:
        return None
    interval = binomtest(round(share * count), count).proportion_ci(method="wilson")
    return {"value": share, "low": float(interval.low), "high": float(interval.high)}


def compare_results(results: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the results.json of a comparison, from each model's own."""
    first = next(iter(results.values()))
    if len({each["threat"]["name"] for each in results.values()}) > 1:
        raise InputError("the models' schemas have different default threats; name one threat for all")
    comparison = {
        name: {
            "false_alarms": estimate_share(each["false_alarms"], each["benign_records"]),
            "clean": estimate_share(each["attacked"][0], each["records"]),
            "attacked": estimate_share(each["attacked"][-1], each["records"]),
            "proved": estimate_share(each["proved"] and each["proved"][-1], each["records"]),
            "undecided": each["verdicts"]["undecided"],
        }
        for name, each in results.items()
    }
    return {
        **{key: first[key] for key in ("kind", "goal", "schema", "threat", "records", "benign_records", "seed")},
        "comparison": comparison,
        "models": dict(results),
        "warnings": [f"{name}: {warning}" for name, each in results.items() for warning in each["warnings"]],
    }

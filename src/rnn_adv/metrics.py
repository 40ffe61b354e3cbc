"""Detection figures. Class 0 is benign, and a true class of -1 is an attack of unknown or unlearned class."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rnn_adv.arrays import Array


def compute_fraction(numerator: Any, denominator: Any) -> float | None:
    """Return `numerator / denominator`, or None if the denominator is 0."""
    return float(numerator / denominator) if denominator else None


def compute_auc(scores: Array, is_attack: Array) -> float | None:
    """Return the probability that an attack outscores a benign record, ties counting half."""
    benign, attacks = np.sort(scores[~is_attack]), scores[is_attack]
    rank_sum = np.searchsorted(benign, attacks, "left").sum() + np.searchsorted(benign, attacks, "right").sum()
    return compute_fraction(rank_sum / 2, len(benign) * len(attacks))


def compute_threshold(benign_scores: Array, false_alarms: float) -> float:
    """Return a threshold between two scores that at most the share `false_alarms` of `benign_scores` exceed."""
    ordered = np.sort(benign_scores)
    allowed_count = int(false_alarms * len(ordered) + 1e-9)  # a rate of k / n must allow k
    highest_negative = ordered[max(len(ordered) - 1 - allowed_count, 0)]
    above = ordered[ordered > highest_negative]
    return float(highest_negative + (min(above[0] - highest_negative, 0.2) / 2 if len(above) else 0.1))


def compute_confusion_matrix(truth: Array, predicted: Array, classes: int) -> Array:
    """Return counts with a row per true class and a column per predicted class."""
    return np.bincount(truth.astype(np.int64) * classes + predicted, minlength=classes**2).reshape(classes, classes)


def compute_class_metrics(matrix: Array, classes: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return equations 17-20 of the paper for each class against the rest, and its false detection rate."""
    figures, total = {}, matrix.sum()
    for code, name in enumerate(classes):
        true_positives, actual, predicted = matrix[code, code], matrix[code].sum(), matrix[:, code].sum()
        figures[name] = {
            "records": int(actual),
            "accuracy": compute_fraction(total - actual - predicted + 2 * true_positives, total),
            "precision": compute_fraction(true_positives, predicted),
            "recall": compute_fraction(true_positives, actual),
            "f1": compute_fraction(2 * true_positives, actual + predicted),
            "false_detection_rate": compute_fraction(predicted - true_positives, total - actual),
            "alerted": compute_fraction(actual - matrix[code, 0], actual),
        }
    return figures


def compute_metrics(
    truth: Array, predicted: Array, scores: Array, classes: Sequence[str], are_named: bool = True
) -> dict[str, Any]:
    """Return the figures of `evaluate`. Multi-class figures need `are_named`: both sides name attack classes."""
    is_attack, alert = truth != 0, predicted != 0
    matrix = compute_confusion_matrix(truth, predicted, len(classes))
    by_class = compute_class_metrics(matrix, classes)
    if not are_named:
        by_class = {
            name: {key: row[key] for key in ("records", "alerted")} for name, row in by_class.items() if row["records"]
        }
    f1 = [row["f1"] for row in by_class.values() if are_named and row["records"]]
    return {
        "records": len(truth),
        "accuracy": compute_fraction(np.trace(matrix), len(truth)) if are_named else None,
        "macro_f1": compute_fraction(sum(f1), len(f1)),
        "binary_accuracy": compute_fraction(np.sum(is_attack == alert), len(truth)),
        "detection": compute_fraction(np.sum(is_attack & alert), is_attack.sum()),
        "false_alarms": compute_fraction(np.sum(~is_attack & alert), np.sum(~is_attack)),
        "auc": compute_auc(scores, is_attack),
        "classes": by_class,
        "confusion": {"classes": list(classes), "counts": matrix.tolist()},
    }

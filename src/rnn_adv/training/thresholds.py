"""The alert threshold for a false-alarm rate, and the confidence interval of that rate."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.threads import map_parallel
from rnn_adv.metrics import compute_threshold

# Held-out benign records support a rate if at least this many of them are expected to exceed the threshold.
MIN_EXCEEDANCES = 5
CONFIDENCE = 0.95
MAX_RATE_FACTOR = 3


@dataclass(frozen=True)
class Calibration:
    """A threshold, and how many of the benign records that set it, unseen by their network, exceed it."""

    threshold: float
    record_count: int
    exceedance_count: int
    fold_count: int = 0  # 0 if the records were held out from the final network
    strict_miss_rate: float | None = None  # if the threshold was lowered, the share of attacks missed before that

    @property
    def rate(self) -> float:
        return self.exceedance_count / self.record_count

    def is_excessive(self, default_rate: float | None) -> bool:
        """Return whether the threshold was lowered to more than `MAX_RATE_FACTOR` times `default_rate`."""
        return self.strict_miss_rate is not None and self.rate > MAX_RATE_FACTOR * (default_rate or 1)

    def compute_interval(self) -> tuple[float, float]:
        """Return the Clopper-Pearson interval of the false-alarm rate, at `CONFIDENCE`."""
        from scipy.special import betaincinv

        hits, misses, tail = self.exceedance_count, self.record_count - self.exceedance_count, (1 - CONFIDENCE) / 2
        low = float(betaincinv(hits, misses + 1, tail)) if hits else 0.0
        return low, float(betaincinv(hits + 1, misses, 1 - tail)) if misses else 1.0


def calibrate_on_scores(scores: Array, rate: float, fold_count: int = 0) -> Calibration:
    """Return the split-conformal threshold for the `scores` of unseen benign records.

    A new record exceeds the (k + 1)-th largest of n scores with probability (k + 1) / (n + 1), so k is the largest
    count for which that is at most `rate`, or 0 if there is none.
    """
    allowed_count = max(int(rate * (len(scores) + 1)) - 1, 0)
    threshold = compute_threshold(scores, (allowed_count + 0.5) / len(scores))
    return Calibration(threshold, len(scores), int(np.sum(scores > threshold)), fold_count)


def estimate_unseen_scores(
    training_scores: Array, score_fold: Callable[[int], tuple[Array, Array]], fold_count: int, rate: float
) -> Array:
    """Estimate by cross-validation the scores that the final network gives to unseen benign records.

    `training_scores` are those of its own benign training records. `score_fold(index)` trains a network without one
    fold, and returns its scores for the benign training records and for those of the fold. Networks differ by an
    offset, so their scores are aligned at the in-sample threshold for `rate`.
    """
    folds = map_parallel(score_fold, range(fold_count))
    margins = np.concatenate([held_out - compute_threshold(in_sample, rate) for in_sample, held_out in folds])
    return compute_threshold(training_scores, rate) + margins


def limit_missed_attacks(
    calibration: Calibration, benign_scores: Array, attack_scores: Array, cost: float
) -> Calibration:
    """Lower the threshold to minimize the missed `attack_scores` plus `cost` for each alerting benign score."""
    benign_scores = np.sort(benign_scores)
    candidates = np.append(calibration.threshold, benign_scores[benign_scores < calibration.threshold][::-1])
    exceedance_counts = len(benign_scores) - np.searchsorted(benign_scores, candidates, "right")
    best = np.argmin(np.searchsorted(np.sort(attack_scores), candidates, "right") + cost * exceedance_counts)
    if exceedance_counts[best] == calibration.exceedance_count:
        return calibration
    return replace(
        calibration,
        threshold=float(candidates[best]),
        exceedance_count=int(exceedance_counts[best]),
        strict_miss_rate=float(np.mean(attack_scores <= calibration.threshold)),
    )

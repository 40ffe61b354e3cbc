"""The attacker's goal."""

from dataclasses import dataclass, replace

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_kernel


@dataclass(frozen=True, eq=False)
class Goal:
    """A decision for a class in the row's `target_mask`. Class 0 is decided unless another leads by `threshold`."""

    target_mask: Array  # shape (row_count, class_count)
    threshold: float = 0.0
    confidence: float = 0.0  # how far past the boundary, in logits, an attack should go

    @classmethod
    def target(cls, targets: Array, classes: int, threshold: float = 0.0) -> Goal:
        return cls(np.asarray(targets)[:, None] == np.arange(classes), threshold)

    @classmethod
    def evasion(cls, rows: int, classes: int, threshold: float = 0.0) -> Goal:
        """No alert. Turning one attack class into another is no evasion."""
        return cls.target(np.zeros(rows, int), classes, threshold)

    @classmethod
    def false_alarm(cls, rows: int, classes: int, threshold: float = 0.0) -> Goal:
        """An alert of any class."""
        return cls.any_wrong(np.zeros(rows, int), classes, threshold)

    @classmethod
    def any_wrong(cls, truth: Array, classes: int, threshold: float = 0.0) -> Goal:
        """Any class but the true one. For an attack of unknown class (-1), only the benign class is wrong."""
        truth = np.asarray(truth)[:, None]
        return cls(np.where(truth < 0, np.arange(classes) == 0, truth != np.arange(classes)), threshold)

    def __getitem__(self, rows: Array | slice) -> Goal:
        return replace(self, target_mask=self.target_mask[rows])

    def compute_margin(self, logits: Array, rows: Array) -> tuple[Array, Array]:
        """Return the margin of each of `rows`, positive if the goal is met, and its gradient by the `logits`."""
        if logits.shape != (len(rows), self.target_mask.shape[1]):
            raise ValueError(
                f"expected {self.target_mask.shape[1]} logits for each row, not an array of shape {logits.shape}"
            )
        return _compute_margins(
            np.ascontiguousarray(logits, float), self.target_mask, rows, float(self.threshold), float(self.confidence)
        )

    def compute_log_odds_gradient(self, logits: Array, rows: Array) -> Array:
        """Return the gradient of the best target class's log-odds by the `logits`; zero where the goal is met.

        It has the direction of the cross-entropy's gradient, and never underflows.
        """
        margins, gradient = self.compute_margin(logits, rows)
        _weight_rivals_by_softmax(
            np.ascontiguousarray(logits, float), self.target_mask, rows, float(self.threshold), margins, gradient
        )
        return gradient

    def is_met(self, decisions: Array) -> Array:
        return self.target_mask[np.arange(len(decisions)), decisions]


@compile_kernel
def _compute_margins(
    logits: Array, target_mask: Array, rows: Array, threshold: float, confidence: float
) -> tuple[Array, Array]:
    margins, gradient = np.empty(len(rows)), np.zeros(logits.shape)
    for k in range(len(rows)):
        best = rival = -np.inf
        best_class = rival_class = -1
        for c in range(logits.shape[1]):
            value = logits[k, c] + (threshold if c == 0 else 0.0)
            if np.isnan(value):
                best_class = -1
                break
            if target_mask[rows[k], c]:
                if value > best:
                    best, best_class = value, c
            elif value > rival:
                rival, rival_class = value, c
        margins[k] = best - rival - confidence if best_class >= 0 else -np.inf
        if best_class >= 0 and rival_class >= 0:
            gradient[k, best_class], gradient[k, rival_class] = 1, -1
    return margins, gradient


@compile_kernel
def _weight_rivals_by_softmax(
    logits: Array, target_mask: Array, rows: Array, threshold: float, margins: Array, gradient: Array
) -> None:
    for k in range(len(rows)):
        rival, total = 0, 0.0
        for c in range(logits.shape[1]):
            rival = c if gradient[k, c] < 0 else rival
        if margins[k] > 0 or gradient[k, rival] >= 0:
            for c in range(logits.shape[1]):
                gradient[k, c] = 0
            continue
        for c in range(logits.shape[1]):
            if not target_mask[rows[k], c]:
                gap = logits[k, c] - logits[k, rival] + threshold * (np.int64(c == 0) - np.int64(rival == 0))
                gradient[k, c] = -np.exp(np.float32(max(gap, -40.0))) if c != rival else -1.0
                total -= gradient[k, c]
        for c in range(logits.shape[1]):
            gradient[k, c] /= total if gradient[k, c] < 0 else 1.0

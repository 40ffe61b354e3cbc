"""Losses on the outputs' q. Each fills `gradient` with its derivative by q. Target -1 means any attack class."""

from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_inline, compile_kernel
from rnn_adv.compute.simd import load_scalar

_MIN_OUTPUT = 1e-20
_NEGLIGIBLE_GAP = 17.0  # a class this many logits behind has less probability than float32 can add to 1


@compile_inline
def _compute_power(ratio: Any, exponent: Any, min_ratio: Any) -> Any:
    return np.float32(0) if ratio < min_ratio else ratio if ratio == 1 else np.exp(exponent * np.log(ratio))


@compile_kernel
def compute_cross_entropy(
    q: Array, targets: Array, temperature: float, weights: Array, gradient: Array, tolerance: float
) -> float:
    """Return the weighted sum over rows. Logits are `temperature * log q`.

    With `tolerance` g, `-log p` becomes `(1 - p**g) / g` (Zhang and Sabuncu, 2018), which discounts rows of low p.
    """
    class_count, f = gradient.shape[1], np.float32
    odds, target_odds = np.empty(class_count, np.float32), np.empty(class_count, np.float32)
    loss, exponent, min_ratio = 0.0, f(temperature), f(np.exp(-_NEGLIGIBLE_GAP / temperature))
    for row in range(len(gradient)):
        first, last = (1, class_count - 1) if targets[row] < 0 else (targets[row], targets[row])
        max_q = max_target_q = f(_MIN_OUTPUT)
        for c in range(class_count):
            max_q = max(max_q, load_scalar(q, row, c))
            max_target_q = max(max_target_q, load_scalar(q, row, c)) if first <= c <= last else max_target_q
        total = target_total = f(0)
        for c in range(class_count):
            value = max(load_scalar(q, row, c), f(_MIN_OUTPUT))
            odds[c] = _compute_power(value / max_q, exponent, min_ratio)
            target_odds[c] = _compute_power(value / max_target_q, exponent, min_ratio) if first <= c <= last else f(0)
            total, target_total = total + odds[c], target_total + target_odds[c]
        log_loss = np.log(total / target_total) + (
            exponent * np.log(max_q / max_target_q) if max_q > max_target_q else f(0)
        )
        discount = np.exp(-f(tolerance) * min(log_loss, f(100))) if tolerance else f(1)
        loss += weights[row] * ((1 - discount) / tolerance if tolerance else log_loss)
        for c in range(class_count):
            logit_gradient = odds[c] / total - target_odds[c] / target_total
            gradient[row, c] = (
                f(weights[row]) * discount * exponent * logit_gradient / max(load_scalar(q, row, c), f(_MIN_OUTPUT))
            )
    return loss


@compile_kernel
def compute_squared_error(
    q: Array, targets: Array, temperature: float, weights: Array, gradient: Array, tolerance: float
) -> float:
    """Return half the squared distance of the clipped outputs from one-hot targets. The gradient ignores the clip."""
    loss = 0.0
    for row in range(len(gradient)):
        target = targets[row] if targets[row] >= 0 else 1 + np.argmax(q[row, 1 : gradient.shape[1]])
        for c in range(gradient.shape[1]):
            error = min(q[row, c], 1.0) - (c == target)
            loss += weights[row] * error * error / 2
            gradient[row, c] = weights[row] * error
    return loss

"""Sound lower bounds on a Gelenbe network's score over a box. docs/proofs.md derives them."""

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.threads import map_parallel, split_blocks
from rnn_adv.models.gelenbe.extremes import EXTRA_TERMS, FLOAT32_ERROR, MAX_D, MAX_N, MIN_D, UNDERFLOW
from rnn_adv.models.gelenbe.intervals import IntervalBounds, LayerBounds
from rnn_adv.models.gelenbe.packed import MIN_EXCITATION, LayerCoefficients, PackedNetwork
from rnn_adv.models.protocols import Box, LowerBound

_BLOCK_ROWS = 256
_FLOAT64_SLACK = 1e-10  # relative; far above the rounding error of any sum here


def _compute_score(attack: Array, benign: Array | float, temperature: float) -> Array:
    log_ratio = np.log(np.maximum(attack, MIN_EXCITATION)) - np.log(np.maximum(benign, MIN_EXCITATION))
    return temperature * (log_ratio - _FLOAT64_SLACK)


def compute_interval_bound(packed: PackedNetwork, temperature: float, box: Box) -> Array:
    """Return a lower bound on each row's score, from each layer's exact extremes over the previous intervals."""

    def bound_block(rows: slice) -> Array:
        worst = IntervalBounds(packed, box[rows], is_proof=True).get_worst_outputs()
        return _compute_score(worst[:, 1:].max(1), worst[:, 0], temperature)

    return np.concatenate(map_parallel(bound_block, split_blocks(len(box.start), _BLOCK_ROWS)))


def compute_relaxed_bound(packed: PackedNetwork, temperature: float, box: Box, threshold: float) -> LowerBound:
    """Return the better of the interval bound and a linear-relaxation bound that is tightest near `threshold`.

    The relaxation bounds `q_attack - level * q_benign`, and so keeps the correlation between the two outputs.
    Rows whose bound exceeds `threshold` need no branching, and their branching scores are unspecified.
    """
    # Blocks keep the temporary arrays in the processor's cache.
    blocks = split_blocks(len(box.start), _BLOCK_ROWS)
    parts = [_relax_block(packed, temperature, box[rows], threshold) for rows in blocks]
    return LowerBound(*map(np.concatenate, zip(*parts, strict=True)))


def _relax_block(packed: PackedNetwork, temperature: float, box: Box, threshold: float) -> tuple[Array, Array, Array]:
    """Return the members of `LowerBound`."""
    is_fixed = box.counted & (box.budget <= 0)[:, None]
    low, high = np.where(is_fixed, box.start, box.low), np.where(is_fixed, box.start, box.high)
    intervals = IntervalBounds(packed, Box(box.start, low, high, box.counted, box.budget), is_proof=True)
    worst, rows, box = intervals.get_worst_outputs(), np.arange(len(box.start)), intervals.layers[0].box
    best_class = 1 + worst[:, 1:].argmax(1)
    interval_bound = _compute_score(worst[rows, best_class], worst[:, 0], temperature)

    level = float(np.exp(np.clip(threshold / temperature, -60, 60)))
    output_gradient = np.zeros_like(worst)
    output_gradient[rows, best_class], output_gradient[:, 0] = 1, -level
    coefficients, constant = _relax_layers(packed, intervals, output_gradient)
    at_start, minimum, maximum, minimizer = packed.embedding.compute_ranges(coefficients, box.start, box.low, box.high)
    decreases = np.sort(np.where(box.counted, np.minimum(minimum - at_start, 0), 0), 1)
    decreases[np.arange(decreases.shape[1]) >= box.budget[:, None]] = 0
    margin = constant + np.sum(np.where(box.counted, at_start, minimum) + decreases, 1)

    min_benign, max_benign = np.maximum(intervals.layers[-1].ends[:, :, 0], MIN_EXCITATION).T
    min_ratio = level + margin / np.where(margin > 0, max_benign, min_benign)
    is_valid = (min_benign > MIN_EXCITATION) & (min_ratio > MIN_EXCITATION)
    linear_bound = np.where(is_valid, _compute_score(min_ratio, 1.0, temperature), -np.inf)

    spread = maximum - minimum
    needs_effects = (~(linear_bound > interval_bound) & ~(interval_bound > threshold))[:, None]
    branching_scores = spread
    if needs_effects.any():  # backpropagation skips rows whose gradient is zero
        effects = intervals.compute_input_effects(output_gradient * needs_effects)
        branching_scores = np.where(needs_effects, effects, spread)
    descent_direction = np.where(2 * minimizer > box.low + box.high, spread, -spread)
    return np.fmax(interval_bound, linear_bound), branching_scores, descent_direction


def _relax_layers(packed: PackedNetwork, intervals: IntervalBounds, coefficients: Array) -> tuple[Array, Array]:
    """Return an affine function of the input neurons that is at most `coefficients . q` of the output neurons."""
    constant = np.zeros(len(coefficients))
    for weights, layer in zip(reversed(packed.get_layers()), reversed(intervals.layers), strict=True):
        low, high = layer.ends[:, :, : coefficients.shape[1]].swapaxes(0, 1)
        if layer is not intervals.layers[-1]:
            coefficients, constant = _relax_clip(coefficients, constant, low, high)
        coefficients, constant = _relax_ratio(coefficients, constant, low, high, weights, layer)
    return coefficients, constant


def _relax_clip(coefficients: Array, constant: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """`min(1, ratio)` lies above its chord, and below both 1 and the ratio."""
    clipped_low, clipped_high = np.minimum(low, 1), np.minimum(high, 1)
    chord_slope = np.where(high <= 1, 1, (clipped_high - clipped_low) / np.maximum(high - low, 1e-300))
    tangent_slope = low + high < 2
    offset = np.where(coefficients > 0, clipped_low - chord_slope * low, ~tangent_slope)
    constant = constant + np.sum(coefficients * offset - _FLOAT64_SLACK * np.abs(coefficients), 1)
    return coefficients * np.where(coefficients > 0, chord_slope, tangent_slope), constant


def _relax_ratio(
    coefficients: Array, constant: Array, low: Array, high: Array, weights: LayerCoefficients, layer: LayerBounds
) -> tuple[Array, Array]:
    """For any t and s, `N / D = t + s (N - t D) + (N / D - t)(1 - s D)`. Midpoints keep the last term small."""
    excite, inhibit, drive, rest = (part.astype(float) for part in weights)
    min_d, max_d, max_n = (layer.sections[:, section, : len(rest)] for section in (MIN_D, MAX_D, MAX_N))
    t, s = (low + high) / 2, 2 / (min_d + max_d)
    curvature = (high - low) / 2 * (max_d - min_d) / (max_d + min_d)
    is_embedded = layer.embedding.knot_counts > 1
    term_count = np.where(is_embedded, 2, layer.box.high != 0).sum(1, keepdims=True) + EXTRA_TERMS
    rounding = high * (term_count * FLOAT32_ERROR) + UNDERFLOW + _FLOAT64_SLACK * (s * max_n + 4 * high)
    n_coefficients = coefficients * s
    offsets = coefficients * t + n_coefficients * (drive - t * rest) - np.abs(coefficients) * (curvature + rounding)
    return n_coefficients @ excite.T - (n_coefficients * t) @ inhibit.T, constant + offsets.sum(1)

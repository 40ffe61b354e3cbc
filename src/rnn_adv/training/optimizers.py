"""Gradient steps that keep every weight non-negative."""

import math
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_inline, compile_kernel
from rnn_adv.compute.simd import add_to_vector, load_vector, store_vector
from rnn_adv.models.gelenbe.packed import PackedNetwork, allocate_zeros
from rnn_adv.models.gelenbe.passes import WIDTH

OUTPUT_RATE = 0.1
MIN_WEIGHT, MAX_WEIGHT = 1e-7, 1e4
_BETA1, _BETA2 = 0.9, 0.999


class GelenbeDescent:
    """Gelenbe's rule: projected gradient descent on w+ and w-, where a firing rate is the sum of its weights.

    No neuron fires more slowly than the outputs do (the slack is its probability `c` of losing a spike). Without
    that lower limit, a neuron whose weights all reach zero has an unbounded gradient, and training collapses.
    """

    def __init__(self, packed: PackedNetwork, rng: np.random.Generator) -> None:
        """Initialize the weights of `packed` in place."""
        self.packed, self.blocks, self.sizes = packed, tuple(packed.get_blocks(packed.weights)), np.array(packed.sizes)
        for layer in packed.get_layers():
            layer.excite[...], layer.inhibit[...] = rng.uniform(0, 0.02, (2, *layer.excite.shape))
        self.set_rates()

    def set_rates(self) -> None:
        _set_rates(self.blocks, self.sizes)

    def add_rate_terms(self, gradient: Array) -> None:
        """Add, in place, each weight's effect through the firing rate of the neuron that it leaves."""
        _add_rate_terms(tuple(self.packed.get_blocks(gradient)), self.blocks, self.sizes)

    def step(self, gradient: Array, rate: float) -> None:
        self.add_rate_terms(gradient)
        weights = self.packed.weights
        np.maximum(weights - np.float32(rate) * gradient, 0, out=weights)
        self.set_rates()


@compile_kernel
def _add_rate_terms(gradients: tuple[Array, ...], blocks: tuple[Array, ...], sizes: Array) -> None:
    for layer in range(len(blocks) - 1, -1, -1):
        gradient, width = gradients[layer], blocks[layer].shape[1] // 2
        for i in range(sizes[layer] if layer else 0):
            sender = blocks[layer - 1].shape[1] // 2 + i
            if blocks[layer - 1][-1, sender] > np.float32(OUTPUT_RATE):
                for j in range(sizes[layer + 1]):
                    gradient[i, j] += gradients[layer - 1][-1, sender]
                    gradient[i, width + j] += gradients[layer - 1][-1, sender]
        gradient[-1, :] = 0


@compile_kernel
def _set_rates(blocks: tuple[Array, ...], sizes: Array) -> None:
    for layer in range(len(blocks)):
        for j in range(sizes[layer + 1]):
            outflow = blocks[layer + 1][j].sum() if layer + 1 < len(blocks) else 0.0
            blocks[layer][-1, blocks[layer].shape[1] // 2 + j] = max(outflow, OUTPUT_RATE)


def initialize_weights(packed: PackedNetwork, rng: np.random.Generator) -> PackedNetwork:
    """Give `packed` log-normal weights, more inhibitory than excitatory so that few neurons start saturated."""
    for depth, layer in enumerate(packed.get_layers()):
        scale = 3 / len(layer.excite) if depth else 0.3
        weights = scale * rng.lognormal(-0.5, 1, (2, *packed.sizes[depth : depth + 2]))
        if depth == 0:  # all knots of an input start equal
            weights = np.repeat(weights, packed.embedding.knot_counts, 1)
        for part, values in zip(layer, (0.6 * weights[0], weights[1], 0.06, 0.1), strict=True):
            part[...] = np.clip(values, MIN_WEIGHT, MAX_WEIGHT)
    return packed


class LogAdam:
    """Adam on the logarithms of all weights and rates.

    The log-weights of an embedded input are parameterized as a cumulative sum along its knots, so that neighboring
    knots stay similar unless the data separates them.
    """

    def __init__(self, packed: PackedNetwork, rng: np.random.Generator) -> None:
        """Initialize the weights of `packed` in place."""
        self.packed, self.step_count = initialize_weights(packed, rng), 0
        self.means, self.squares = allocate_zeros(2, len(packed.weights))
        offsets, is_embedded = packed.embedding.offsets, packed.embedding.knot_counts > 1
        self.knot_spans = np.column_stack([offsets[:-1], offsets[1:]])[is_embedded]
        # The first layer's rows, up to the last knot of an embedded input.
        self.scratch = allocate_zeros(int(self.knot_spans.max(initial=0)), 2 * int(packed.layout[0, WIDTH]))

    def step(self, gradient: Array, rate: float) -> None:
        self.step_count += 1
        rate *= math.sqrt(1 - _BETA2**self.step_count) / (1 - _BETA1**self.step_count)
        arrays = [self.packed.weights, gradient, self.means, self.squares]
        if size := self.scratch.size:
            _update_adam_cumulative(*(array[:size] for array in arrays), rate, self.knot_spans, self.scratch)
            arrays = [array[size:] for array in arrays]
        _update_adam(*arrays, rate)


@compile_inline
def _compute_log_gradient(gradient: Any, weight: Any) -> Any:
    # The tiny term keeps idle moments out of the subnormal range, which is slow on many processors.
    return gradient * weight + np.float32(1e-16)


@compile_inline
def _update_moments(means: Array, squares: Array, index: int, log_gradient: Any, rate: float) -> Any:
    """Update one parameter's moments, and return the factor by which Adam's step changes its weight."""
    f = np.float32
    means[index] += f(1 - _BETA1) * (log_gradient - means[index])
    squares[index] += f(1 - _BETA2) * (log_gradient * log_gradient - squares[index])
    step = min(max(f(rate) * means[index] / (np.sqrt(squares[index]) + f(1e-10)), f(-1)), f(1))
    return (f(2) - step) / (f(2) + step)  # exp(-step), to third order


@compile_inline
def _scale_weight(weight: Any, factor: Any) -> Any:
    """Padding, which is zero, stays so."""
    return min(max(weight * factor, np.float32(MIN_WEIGHT)), np.float32(MAX_WEIGHT)) if weight > 0 else np.float32(0)


@compile_kernel
def _update_adam(weights: Array, gradient: Array, means: Array, squares: Array, rate: float) -> None:
    for i in range(len(weights)):
        factor = _update_moments(means, squares, i, _compute_log_gradient(gradient[i], weights[i]), rate)
        weights[i] = _scale_weight(weights[i], factor)


@compile_kernel
def _update_adam_cumulative(
    weights: Array, gradient: Array, means: Array, squares: Array, rate: float, knot_spans: Array, rows: Array
) -> None:
    """Update weights whose logarithms are cumulative sums over `knot_spans`. `rows` is scratch in their shape."""
    scratch = rows.reshape(-1)
    for i in range(len(weights)):
        scratch[i] = _compute_log_gradient(gradient[i], weights[i])
    for span in range(len(knot_spans)):
        for knot in range(knot_spans[span, 1] - 1, knot_spans[span, 0], -1):
            for j in range(0, rows.shape[1], 32):
                add_to_vector(rows, knot - 1, j, load_vector(rows, knot, j, 32))
    for i in range(len(weights)):
        scratch[i] = _update_moments(means, squares, i, scratch[i], rate)
    for span in range(len(knot_spans)):
        for knot in range(knot_spans[span, 0] + 1, knot_spans[span, 1]):
            for j in range(0, rows.shape[1], 32):
                store_vector(rows, knot, j, load_vector(rows, knot, j, 32) * load_vector(rows, knot - 1, j, 32))
    for i in range(len(weights)):
        weights[i] = _scale_weight(weights[i], scratch[i])

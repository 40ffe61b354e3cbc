"""The minimum and maximum ratio N / D of every neuron in a layer, over a box with a budget of changed inputs.

`N / D >= t` is the test `N - t D >= 0`, whose left side is a sum of piecewise-linear functions of single inputs. Each
round maximizes it for the current `t`, and sets `t` to the ratio at the maximizer (Dinkelbach's method). The ratios
approach the extreme from inside, which suits training. A proof adds the residual of the last test, and so holds after
any number of rounds.

Each row's inputs are of three kinds. A *fixed* input cannot change. A *linear* input has one neuron and costs no
budget, so the sign of its coefficient selects an end. Any other input is *searched*: its candidates are the ends of
its interval and the knots between them. Vectors hold `LANES` neurons of the layer.
"""

from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_inline, compile_subroutine, compile_unmanaged_kernel
from rnn_adv.compute.products import LANES
from rnn_adv.compute.simd import (
    add_to_vector,
    broadcast_like,
    fma,
    load_scalar,
    load_vector,
    mask_greater,
    mask_unequal,
    max_lanes,
    min_lanes,
    reduce_sum,
    select_equal,
    select_greater,
    store_vector,
)
from rnn_adv.models.gelenbe.embedding import append_activations, locate_value
from rnn_adv.models.gelenbe.packed import allocate_aligned

# Sections of a result row, each as wide as the layer. The first four have a low and a high side: the bound, and the
# last round's t, gain cutoff and D. Only proofs fill the others: the range of D, and the maximum of N, without budget.
BOUND, RATIO, CUTOFF, DENOMINATOR, MIN_D, MAX_D, MAX_N, SECTION_COUNT = 0, 2, 4, 6, 8, 9, 10, 11
# Relative error per term. N and D are sums of non-negative terms, so nothing cancels and each loses 2**-24 at most.
FLOAT32_ERROR = 2.1 * 2.0**-24
UNDERFLOW = 1e-36
# Roundings besides the sums: the constant term, the division, and three in an activation; the rest is margin.
EXTRA_TERMS = 7
_FLOAT64_ERROR = 2.0**-52
_CONVERGENCE_TOLERANCE = 2e-5

_LOW, _HIGH, _START = range(3)  # the points of an input's interval
_FIXED, _LINEAR, _LINEAR_INPUT, _SEARCHED_INPUT, _POINTS = range(5)  # rows of the index and value lists
_LIST_COUNT = _POINTS + 6  # each point has a lower and an upper neuron
# Columns of a searched input's scratch row: its terms of N and D at each point, then at its best candidate.
_BEST, _GAIN, _SCRATCH_WIDTH = 3, 8 * LANES, 9 * LANES


@compile_subroutine
def _classify_inputs(
    offsets: Array, table: Array, box: tuple[Array, ...], row: int, indices: Array, values: Array
) -> tuple[int, int, int, int]:
    """List the inputs of `row` by kind in `indices` and `values`.

    Returns the numbers of fixed terms, of linear inputs, of searched inputs that cost budget, which come first, and
    of all searched inputs.
    """
    start, low, high, counted, budget = box
    fixed_neurons, fixed_activations, input_count = indices[_FIXED], values[_FIXED], start.shape[1]
    fixed_count = linear_count = counted_count = free_count = 0
    for index in range(input_count):
        is_counted, is_linear = load_scalar(counted, row, index), offsets[index + 1] - offsets[index] == 1
        if is_linear and load_scalar(high, row, index) == 0:
            continue
        if load_scalar(low, row, index) == load_scalar(high, row, index) or (is_counted and budget[row] <= 0):
            value = load_scalar(start, row, index)
            fixed_count = append_activations(
                offsets, table, index, value, fixed_neurons, fixed_activations, fixed_count
            )
        elif is_counted:
            indices[_SEARCHED_INPUT, counted_count] = index
            counted_count += 1
        elif is_linear:
            indices[_LINEAR, linear_count], indices[_LINEAR_INPUT, linear_count] = offsets[index], index
            linear_count += 1
        else:
            indices[_SEARCHED_INPUT, input_count + free_count] = index
            free_count += 1
    for k in range(counted_count + free_count):
        index = indices[_SEARCHED_INPUT, k if k < counted_count else input_count + k - counted_count]
        indices[_SEARCHED_INPUT, k] = index
        for point in range(3):
            value = load_scalar(low if point == _LOW else high if point == _HIGH else start, row, index)
            lower, upper = _POINTS + 2 * point, _POINTS + 2 * point + 1
            location = locate_value(offsets, table, index, value)
            indices[lower, k], indices[upper, k], values[lower, k], values[upper, k] = location
    return fixed_count, linear_count, counted_count, counted_count + free_count


@compile_inline
def _load_weights(block: Array, neuron: int, column: int) -> tuple[Any, Any]:
    return load_vector(block, neuron, column, LANES), load_vector(block, neuron, block.shape[1] // 2 + column, LANES)


@compile_inline
def _add_weights(block: Array, neuron: int, column: int, activation: Any, n: Any, d: Any) -> tuple[Any, Any]:
    excite, inhibit = _load_weights(block, neuron, column)
    return fma(activation, excite, n), fma(activation, inhibit, d)


@compile_inline
def _load_terms(scratch: Array, k: int, point: int) -> tuple[Any, Any]:
    return load_vector(scratch, k, 2 * point * LANES, LANES), load_vector(scratch, k, (2 * point + 1) * LANES, LANES)


@compile_inline
def _store_point_terms(block: Array, column: int, indices: Array, values: Array, count: int, scratch: Array) -> None:
    """Store each searched input's terms of N and D at its three points."""
    for k in range(count):
        for point in range(3):
            lower = _POINTS + 2 * point
            excite, inhibit = _load_weights(block, load_scalar(indices, lower, k), column)
            n, d = excite * load_scalar(values, lower, k), inhibit * load_scalar(values, lower, k)
            upper_neuron, upper_activation = load_scalar(indices, lower + 1, k), load_scalar(values, lower + 1, k)
            n, d = _add_weights(block, upper_neuron, column, upper_activation, n, d)
            store_vector(scratch, k, 2 * point * LANES, n)
            store_vector(scratch, k, (2 * point + 1) * LANES, d)


@compile_inline
def _get_knot_range(indices: Array, k: int) -> tuple[int, int]:
    """Return the first and the stop neuron of the knots inside the interval of searched input `k`."""
    return load_scalar(indices, _POINTS + 2 * _LOW, k) + 1, load_scalar(indices, _POINTS + 2 * _HIGH, k) + 1


@compile_inline
def _search_candidates(
    block: Array, column: int, indices: Array, scratch: Array, k: int, n_factor: Any, d_factor: Any
) -> tuple[Any, Any, Any, Any]:
    """Maximize `n_factor * N + d_factor * D` over the candidates of searched input `k`.

    Returns the gain over the start, the terms of N and D, and the candidate: a point, or 3 plus a knot's neuron.
    """
    n, d = _load_terms(scratch, k, _LOW)
    high_n, high_d = _load_terms(scratch, k, _HIGH)
    best, value = fma(d_factor, d, n * n_factor), fma(d_factor, high_d, high_n * n_factor)
    n, d = select_greater(value, best, high_n, n), select_greater(value, best, high_d, d)
    candidate, best = select_greater(value, best, _HIGH, _LOW), max_lanes(value, best)
    first, stop = _get_knot_range(indices, k)
    for neuron in range(first, stop):
        excite, inhibit = _load_weights(block, neuron, column)
        value = fma(d_factor, inhibit, excite * n_factor)
        n, d = select_greater(value, best, excite, n), select_greater(value, best, inhibit, d)
        candidate, best = select_greater(value, best, 3 + neuron, candidate), max_lanes(value, best)
    start_n, start_d = _load_terms(scratch, k, _START)
    return best - fma(d_factor, start_d, start_n * n_factor), n, d, candidate


@compile_inline
def _find_cutoff(scratch: Array, count: int, budget: int, zero: Any) -> Any:
    """Return the `budget`-th largest gain. Ties let more than `budget` inputs change, which only widens the bound."""
    cutoff = zero + (np.inf if budget < count else 0)
    for remaining in range(budget if budget < count else 0, 0, -3):
        first = second = third = zero
        for k in range(count):
            gain = load_vector(scratch, k, _GAIN, LANES)
            gain = select_greater(cutoff, gain, gain, 0)
            third = max_lanes(third, min_lanes(second, gain))
            second = max_lanes(second, min_lanes(first, gain))
            first = max_lanes(first, gain)
        cutoff = first if remaining == 1 else second if remaining == 2 else third
    return cutoff


@compile_inline
def _find_term_ranges(block: Array, column: int, indices: Array, scratch: Array, k: int) -> tuple[Any, Any, Any]:
    """Return the minimum and maximum term of D, and the maximum term of N, of searched input `k`."""
    (low_n, low_d), (high_n, high_d) = _load_terms(scratch, k, _LOW), _load_terms(scratch, k, _HIGH)
    min_d, max_d, max_n = min_lanes(low_d, high_d), max_lanes(low_d, high_d), max_lanes(low_n, high_n)
    first, stop = _get_knot_range(indices, k)
    for neuron in range(first, stop):
        excite, inhibit = _load_weights(block, neuron, column)
        min_d, max_d, max_n = min_lanes(min_d, inhibit), max_lanes(max_d, inhibit), max_lanes(max_n, excite)
    return min_d, max_d, max_n


def allocate_workspace(input_count: int, dtype: Any) -> tuple[Array, Array, Array]:
    """Return the scratch rows, and the index and value lists, for layers of up to `input_count` inputs."""
    list_shape = (_LIST_COUNT, 2 * input_count + 1)
    scratch = allocate_aligned(input_count, _SCRATCH_WIDTH, dtype=dtype)
    return scratch, np.empty(list_shape, np.intp), np.empty(list_shape, dtype)


@compile_unmanaged_kernel
def compute_extremes(
    block: Array, offsets: Array, table: Array, box: tuple[Array, ...], workspace: tuple[Array, ...],
    round_count: int, is_proof: bool, out: Array,
) -> None:  # fmt: skip
    """Fill each row of `out` with `SECTION_COUNT` sections. Proofs need float64 throughout.

    `box` is (start, low, high, counted, budget), and `workspace` is from `allocate_workspace`.
    """
    start, low, high, _, budget = box
    width, (scratch, indices, values) = block.shape[1] // 2, workspace
    for row in range(len(start)):
        fixed_count, linear_count, counted_count, searched_count = _classify_inputs(
            offsets, table, box, row, indices, values
        )
        term_count = fixed_count + linear_count + 2 * searched_count + EXTRA_TERMS
        for column in range(0, width, LANES):
            fixed_n, fixed_d = _load_weights(block, len(block) - 1, column)
            for k in range(fixed_count):
                neuron, activation = load_scalar(indices, _FIXED, k), load_scalar(values, _FIXED, k)
                fixed_n, fixed_d = _add_weights(block, neuron, column, activation, fixed_n, fixed_d)
            _store_point_terms(block, column, indices, values, searched_count, scratch)
            n, d, min_d, max_d, max_n = fixed_n, fixed_d, fixed_d, fixed_d, fixed_n
            for k in range(searched_count):
                start_n, start_d = _load_terms(scratch, k, _START)
                n, d = n + start_n, d + start_d
                if is_proof:
                    ranges = _find_term_ranges(block, column, indices, scratch, k)
                    min_d, max_d, max_n = min_d + ranges[0], max_d + ranges[1], max_n + ranges[2]
            for k in range(linear_count):
                neuron, index = load_scalar(indices, _LINEAR, k), load_scalar(indices, _LINEAR_INPUT, k)
                n, d = _add_weights(block, neuron, column, load_scalar(start, row, index), n, d)
                if is_proof:
                    min_d = _add_weights(block, neuron, column, load_scalar(low, row, index), n, min_d)[1]
                    max_n, max_d = _add_weights(block, neuron, column, load_scalar(high, row, index), max_n, max_d)
            start_ratio, zero = n / d, broadcast_like(n, 0)
            for side in range(2):
                sign = zero + (2 * side - 1)
                ratio = t = cutoff = residual = start_ratio
                for _ in range(round_count):
                    t, n, d = ratio, fixed_n, fixed_d
                    d_factor = zero - sign * t
                    for k in range(searched_count):
                        gain, best_n, best_d, _ = _search_candidates(block, column, indices, scratch, k, sign, d_factor)
                        if k < counted_count:
                            store_vector(scratch, k, 2 * _BEST * LANES, best_n)
                            store_vector(scratch, k, (2 * _BEST + 1) * LANES, best_d)
                            store_vector(scratch, k, _GAIN, gain)
                        else:
                            n, d = n + best_n, d + best_d
                    cutoff = _find_cutoff(scratch, counted_count, budget[row], zero)
                    # N and D are summed afresh: subtracting a term would cancel, as weights span many magnitudes.
                    for k in range(counted_count):
                        gain = load_vector(scratch, k, _GAIN, LANES)
                        start_n, start_d = _load_terms(scratch, k, _START)
                        best_n, best_d = _load_terms(scratch, k, _BEST)
                        n += select_greater(cutoff, gain, start_n, best_n)
                        d += select_greater(cutoff, gain, start_d, best_d)
                    for k in range(linear_count):
                        index = load_scalar(indices, _LINEAR_INPUT, k)
                        excite, inhibit = _load_weights(block, load_scalar(indices, _LINEAR, k), column)
                        slope = fma(d_factor, inhibit, excite * sign)
                        value = select_greater(slope, 0, load_scalar(high, row, index), load_scalar(low, row, index))
                        n, d = fma(value, excite, n), fma(value, inhibit, d)
                    ratio, residual = n / d, max_lanes(zero, (n - t * d) * sign)
                    if not mask_greater(residual, t * min_d * _CONVERGENCE_TOLERANCE):
                        break
                if is_proof:
                    # Add the test's residual, its own rounding error, and that of the float32 forward pass.
                    residual += (max_n + t * max_d) * (8 * term_count * _FLOAT64_ERROR)
                    ratio = (t + residual * sign / min_d) * (sign * (term_count * FLOAT32_ERROR) + 1)
                    ratio = max_lanes(zero, ratio + sign * UNDERFLOW)
                store_vector(out, row, (BOUND + side) * width + column, ratio)
                store_vector(out, row, (RATIO + side) * width + column, t)
                store_vector(out, row, (CUTOFF + side) * width + column, cutoff)
                store_vector(out, row, (DENOMINATOR + side) * width + column, d)
            if is_proof:
                store_vector(out, row, MIN_D * width + column, min_d)
                store_vector(out, row, MAX_D * width + column, max_d)
                store_vector(out, row, MAX_N * width + column, max_n)


@compile_inline
def _add_gradient(gradient: Array, neuron: int, column: int, activation: Any, n_gradient: Any, d_gradient: Any) -> None:
    add_to_vector(gradient, neuron, column, n_gradient * activation)
    add_to_vector(gradient, neuron, gradient.shape[1] // 2 + column, d_gradient * activation)


@compile_unmanaged_kernel
def backpropagate_extremes(
    block: Array, offsets: Array, table: Array, box: tuple[Array, ...], workspace: tuple[Array, ...],
    extremes: Array, bound_gradient: Array, weight_gradient: Array, input_gradient: Array, lane_sums: Array,
) -> None:  # fmt: skip
    """Backpropagate `bound_gradient`, a derivative by both sides of the bounds in `extremes`.

    An extreme has the gradient of the ratio at its optimum. The result is added to `weight_gradient`. A row of
    `input_gradient` has three sections: the derivatives by `low` and by `high` of linear inputs, and the first-order
    effect of the changes of searched inputs. Either output may have no rows.
    `lane_sums` is zero, of shape (input_count, 3 * LANES).
    """
    start, low, high, _, _ = box
    width, (scratch, indices, values) = block.shape[1] // 2, workspace
    for row in range(len(start)):
        nonzero_lanes = np.int64(0)
        for column in range(0, 2 * width, LANES):
            nonzero_lanes |= mask_unequal(load_vector(bound_gradient, row, column, LANES), 0)
        if not nonzero_lanes:
            continue
        fixed_count, linear_count, counted_count, searched_count = _classify_inputs(
            offsets, table, box, row, indices, values
        )
        for column in range(0, width, LANES):
            _store_point_terms(block, column, indices, values, searched_count, scratch)
            total_n = total_d = zero = broadcast_like(load_vector(block, 0, 0, LANES), 0)
            for side in range(2):
                ratio_gradient = load_vector(bound_gradient, row, side * width + column, LANES)
                if not mask_unequal(ratio_gradient, 0):
                    continue
                sign, cutoff = (
                    zero + (2 * side - 1),
                    load_vector(extremes, row, (CUTOFF + side) * width + column, LANES),
                )
                d_factor = zero - sign * load_vector(extremes, row, (RATIO + side) * width + column, LANES)
                n_gradient = ratio_gradient / load_vector(extremes, row, (DENOMINATOR + side) * width + column, LANES)
                d_gradient = zero - n_gradient * load_vector(extremes, row, (BOUND + side) * width + column, LANES)
                total_n, total_d = total_n + n_gradient, total_d + d_gradient
                for k in range(searched_count):
                    gain, n, d, candidate = _search_candidates(block, column, indices, scratch, k, sign, d_factor)
                    if k < counted_count:
                        candidate = select_greater(cutoff, gain, _START, candidate)
                    if len(input_gradient):
                        start_n, start_d = _load_terms(scratch, k, _START)
                        effect = select_equal(
                            candidate, _START, 0, (n - start_n) * n_gradient + (d - start_d) * d_gradient
                        )
                        add_to_vector(lane_sums, load_scalar(indices, _SEARCHED_INPUT, k), 2 * LANES, effect)
                    if not len(weight_gradient):
                        continue
                    is_changed = mask_unequal(candidate, _START)
                    for entry in range(0 if is_changed else 2 * _START, 6):
                        neuron, weight = (
                            load_scalar(indices, _POINTS + entry, k),
                            load_scalar(values, _POINTS + entry, k),
                        )
                        if weight != 0:
                            activation = select_equal(candidate, entry // 2, weight, 0)
                            _add_gradient(weight_gradient, neuron, column, activation, n_gradient, d_gradient)
                    first, stop = _get_knot_range(indices, k)
                    for neuron in range(first, stop if is_changed else first):
                        activation = select_equal(candidate, 3 + neuron, 1, 0)
                        _add_gradient(weight_gradient, neuron, column, activation, n_gradient, d_gradient)
                for k in range(linear_count):
                    neuron, index = load_scalar(indices, _LINEAR, k), load_scalar(indices, _LINEAR_INPUT, k)
                    excite, inhibit = _load_weights(block, neuron, column)
                    slope = fma(d_factor, inhibit, excite * sign)
                    if len(weight_gradient):
                        value = select_greater(slope, 0, load_scalar(high, row, index), load_scalar(low, row, index))
                        _add_gradient(weight_gradient, neuron, column, value, n_gradient, d_gradient)
                    if len(input_gradient):
                        value_gradient = fma(excite, n_gradient, inhibit * d_gradient)
                        add_to_vector(lane_sums, index, 0, select_greater(slope, 0, 0, value_gradient))
                        add_to_vector(lane_sums, index, LANES, select_greater(slope, 0, value_gradient, 0))
            if len(weight_gradient):
                _add_gradient(weight_gradient, len(block) - 1, column, zero + 1, total_n, total_d)
                for k in range(fixed_count):
                    neuron, activation = load_scalar(indices, _FIXED, k), zero + load_scalar(values, _FIXED, k)
                    _add_gradient(weight_gradient, neuron, column, activation, total_n, total_d)
        for k in range(2 * linear_count + searched_count if len(input_gradient) else 0):
            section = k % 2 if k < 2 * linear_count else 2
            index = indices[_LINEAR_INPUT, k // 2] if section < 2 else indices[_SEARCHED_INPUT, k - 2 * linear_count]
            sums = load_vector(lane_sums, index, section * LANES, LANES)
            input_gradient[row, section, index] = reduce_sum(sums)
            store_vector(lane_sums, index, section * LANES, broadcast_like(sums, 0))

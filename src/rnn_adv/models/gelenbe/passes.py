"""Forward and backward passes of a feed-forward Gelenbe network, in the form of `PackedNetwork`.

`offsets` and `table` describe its `Embedding`. A row of `state` holds q and then D of each layer; a row of
`sum_gradient` holds the derivatives by N and then by D, in the same layout. `neurons` and `activations` are the input
layer as a sparse matrix. Rows are processed in chunks of `CACHED_ROWS`.
"""

from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_inline, compile_kernel, compile_subroutine, disable_refcounting
from rnn_adv.compute.products import LANES, add_sparse_transposed_product, dot_rows, multiply_dense, multiply_sparse
from rnn_adv.compute.simd import (
    copy_row,
    count_trailing_zeros,
    load_clipped,
    load_scalar,
    load_vector,
    mask_unequal,
    min_lanes,
    select_greater,
    store_scalar,
    store_vector,
)
from rnn_adv.compute.views import view_block, view_matrix, view_transposed
from rnn_adv.models.gelenbe.embedding import IS_EMBEDDED, locate_value

# Columns of a layout row: a layer's number of sending neurons, its padded width, and its offsets in the flat weights,
# in a state row and in the transposed weights.
INPUTS, WIDTH, BLOCK, STATE, TRANSPOSED = range(5)
CACHED_ROWS = 96
_MAX_SPARSE_DENSITY = 0.35  # both products give the same bits
_DENSE_CHUNK = 0  # the first entry of `neurons` in a chunk that was not compressed


@compile_inline
def _get_block(flat: Array, layout: Array, layer: int) -> Array:
    """Return a layer's matrix: a row per sending neuron and a last row of constants; columns for N, then for D."""
    row_count, column_count = load_scalar(layout, layer, INPUTS) + 1, 2 * load_scalar(layout, layer, WIDTH)
    return view_matrix(flat, load_scalar(layout, layer, BLOCK), row_count, column_count)


@compile_inline
def _get_transposed_block(flat: Array, layout: Array, layer: int) -> Array:
    row_count, column_count = 2 * load_scalar(layout, layer, WIDTH), load_scalar(layout, layer - 1, WIDTH)
    return view_matrix(flat, load_scalar(layout, layer, TRANSPOSED), row_count, column_count)


@compile_inline
def _get_chunk(matrix: Array, first: int, row_count: int) -> Array:
    """Return `row_count` rows from `first` or, of a matrix that has only one chunk, from 0."""
    return view_block(matrix, first * (matrix.shape[0] > CACHED_ROWS), row_count, 0, matrix.shape[1])


@compile_inline
def _list_active_neurons(
    offsets: Array, table: Array, x: Array, is_linear: bool, neurons: Array, activations: Array
) -> None:
    """Fill the sparse matrix of activations or, if the dense product of a linear `x` is faster, mark the chunk."""
    row_count, width = x.shape
    allowance = row_allowance = width * _MAX_SPARSE_DENSITY + 1
    for row in range(row_count):
        stop: Any = 1
        for first in range(0, width, 64):
            bits = 0
            for index in range(first, min(first + 64, width), LANES):
                is_nonzero = mask_unequal(load_clipped(x, row, index, LANES), 0)
                bits |= (is_nonzero | mask_unequal(load_vector(table, IS_EMBEDDED, index, LANES), 0)) << (index - first)
            while bits:
                index, bits = first + count_trailing_zeros(bits), bits & (bits - 1)
                activation = load_scalar(x, row, index)
                if not is_linear:
                    lower, index, lower_activation, activation = locate_value(offsets, table, index, activation)
                    store_scalar(neurons, row, stop, lower)
                    store_scalar(activations, row, stop, lower_activation)
                    stop += lower_activation != 0
                store_scalar(neurons, row, stop, index)
                store_scalar(activations, row, stop, activation)
                stop += is_linear or activation != 0
        store_scalar(neurons, row, 0, stop)
        allowance += row_allowance - stop
        if is_linear and allowance < 0:
            store_scalar(neurons, 0, 0, _DENSE_CHUNK)
            return


@compile_kernel
def transpose_weights(weights: Array, layout: Array, out: Array) -> None:
    """Transpose the weights of every layer but the first."""
    for layer in range(1, layout.shape[0]):
        block, transposed = _get_block(weights, layout, layer), _get_transposed_block(out, layout, layer)
        input_count = block.shape[0] - 1
        for first in range(0, input_count, 8):  # few enough rows to stay in cache
            for j in range(block.shape[1]):
                for i in range(first, min(first + 8, input_count)):
                    store_scalar(transposed, j, i, load_scalar(block, i, j))


@compile_kernel
def compute_outputs(
    weights: Array, layout: Array, offsets: Array, table: Array, x: Array,
    state: Array, neurons: Array, activations: Array, out: Array,
) -> None:  # fmt: skip
    """Fill `out` with the output neurons' q, which are not clipped.

    Each of `state`, `neurons` and `activations` has a row for each row of `x`, or `CACHED_ROWS` reused ones.
    """
    weights, layout, offsets, table = disable_refcounting((weights, layout, offsets, table))
    total_count, last_layer = x.shape[0], layout.shape[0] - 1
    for first in range(0, total_count, CACHED_ROWS):
        row_count = min(CACHED_ROWS, total_count - first)
        inputs, chunk_state = view_block(x, first, row_count, 0, x.shape[1]), _get_chunk(state, first, row_count)
        indices, values = _get_chunk(neurons, first, row_count), _get_chunk(activations, first, row_count)
        _list_active_neurons(offsets, table, inputs, load_scalar(layout, 0, INPUTS) == x.shape[1], indices, values)
        for layer in range(last_layer + 1):
            input_count, width = load_scalar(layout, layer, INPUTS), load_scalar(layout, layer, WIDTH)
            block = _get_block(weights, layout, layer)
            sums = view_block(chunk_state, 0, row_count, load_scalar(layout, layer, STATE), 2 * width)
            if layer == 0 and load_scalar(indices, 0, 0) != _DENSE_CHUNK:
                multiply_sparse(indices, values, block, sums)
            else:
                constants = view_block(block, input_count, 1, 0, 2 * width)
                multiply_dense(view_block(inputs, 0, row_count, 0, input_count), block, constants, sums)
            limit = 1.0 if layer < last_layer else np.inf
            for row in range(row_count):
                for j in range(0, width, LANES):
                    ratio = load_vector(sums, row, j, LANES) / load_vector(sums, row, width + j, LANES)
                    store_vector(sums, row, j, min_lanes(limit, ratio))
            inputs = sums
        for row in range(row_count):
            for j in range(out.shape[1]):
                store_scalar(out, first + row, j, load_scalar(inputs, row, j))


@compile_subroutine
def _run_backward(
    transposed: Array, layout: Array, state: Array, output_gradient: Array, rows: Array, sum_gradient: Array
) -> None:
    """Fill row `k` of `sum_gradient` from row `rows[0, k]` of `output_gradient`, a derivative by the outputs' q."""
    row_count, last_layer = sum_gradient.shape[0], layout.shape[0] - 1
    for layer in range(last_layer, -1, -1):
        width, offset = load_scalar(layout, layer, WIDTH), load_scalar(layout, layer, STATE)
        sums, limit = view_block(sum_gradient, 0, row_count, offset, 2 * width), np.inf if layer == last_layer else 1.0
        for k in range(row_count):
            row = load_scalar(rows, 0, k)
            for j in range(0, width, LANES):
                if layer == last_layer:
                    q_gradient = load_clipped(output_gradient, row, j, LANES)
                else:
                    q_gradient = load_vector(sums, k, j, LANES)
                q, d = load_vector(state, row, offset + j, LANES), load_vector(state, row, offset + width + j, LANES)
                n_gradient = select_greater(limit, q, q_gradient / d, 0)
                store_vector(sums, k, j, n_gradient)
                store_vector(sums, k, width + j, 0 - n_gradient * q)
        if layer > 0:
            block = _get_transposed_block(transposed, layout, layer)
            previous = view_block(sum_gradient, 0, row_count, load_scalar(layout, layer - 1, STATE), block.shape[1])
            term_count = width + (output_gradient.shape[1] if layer == last_layer else width)  # the rest is padding
            multiply_dense(
                view_block(sums, 0, row_count, 0, term_count), block, view_block(block, 0, 0, 0, 0), previous
            )


@compile_kernel
def compute_input_gradient(
    transposed: Array, linear_slopes: Array, segment_slopes: Array, layout: Array, offsets: Array, table: Array,
    x: Array, state: Array, output_gradient: Array, scratch: Array, out: Array,
) -> None:  # fmt: skip
    """Fill `out` with the derivative by `x`. Rows whose `output_gradient` is zero are skipped.

    The slopes come from `PackedNetwork.compute_slopes`. `scratch` has `CACHED_ROWS` rows, each with a row of
    `sum_gradient` and one of `linear_slopes`.
    """
    transposed, layout, offsets, table = disable_refcounting((transposed, layout, offsets, table))
    state, output_gradient, segment_slopes = disable_refcounting((state, output_gradient, segment_slopes))
    rows, (total_count, input_count), count = np.empty((1, CACHED_ROWS), np.intp), x.shape, 0
    for row in range(total_count):
        is_nonzero = False
        for j in range(output_gradient.shape[1]):
            is_nonzero |= load_scalar(output_gradient, row, j) != 0
        if is_nonzero:
            store_scalar(rows, 0, count, row)
            count += 1
        else:
            for i in range(input_count):
                store_scalar(out, row, i, 0)
        if count < CACHED_ROWS and row < total_count - 1:
            continue
        sum_gradient = view_block(scratch, 0, count, 0, state.shape[1])
        _run_backward(transposed, layout, state, output_gradient, rows, sum_gradient)
        slope_count, linear_width = linear_slopes.shape
        sums = view_block(scratch, 0, count, 0, slope_count)
        slopes = view_block(linear_slopes, 0, slope_count, 0, linear_width)
        linear_gradient = view_block(scratch, 0, count, state.shape[1], linear_width)
        multiply_dense(sums, slopes, view_block(slopes, 0, 0, 0, 0), linear_gradient)
        for k in range(count):
            target = load_scalar(rows, 0, k)
            if load_scalar(layout, 0, INPUTS) == input_count:
                copy_row(linear_gradient, k, out, target)
                continue
            linear_count = 0
            for i in range(input_count):
                value = load_scalar(x, target, i)
                lower, upper, _, _ = locate_value(offsets, table, i, value)
                if lower == upper:
                    store_scalar(out, target, i, load_scalar(linear_gradient, k, linear_count))
                    linear_count += 1
                else:
                    store_scalar(
                        out, target, i, 0 if value < 0 or value > 1 else dot_rows(segment_slopes, lower, sums, k)
                    )
        count = 0


@compile_kernel
def add_weight_gradient(
    transposed: Array, layout: Array, x: Array, state: Array, neurons: Array, activations: Array,
    output_gradient: Array, scratch: Array, out: Array,
) -> None:  # fmt: skip
    """Add to `out`, which is laid out like the weights, the derivative by each of them.

    `state`, `neurons` and `activations` come from `compute_outputs` on `x`. `scratch` is like a chunk of `state`.
    """
    transposed, layout, state, out = disable_refcounting((transposed, layout, state, out))
    rows, total_count = np.empty((1, CACHED_ROWS), np.intp), x.shape[0]
    for first in range(0, total_count, CACHED_ROWS):
        row_count = min(CACHED_ROWS, total_count - first)
        for k in range(row_count):
            store_scalar(rows, 0, k, first + k)
        _run_backward(transposed, layout, state, output_gradient, rows, _get_chunk(scratch, first, row_count))
        indices, values = _get_chunk(neurons, first, row_count), _get_chunk(activations, first, row_count)
        inputs = view_transposed(x, first, row_count, 0, x.shape[1])
        for layer in range(layout.shape[0]):
            block, offset = _get_block(out, layout, layer), load_scalar(layout, layer, STATE)
            input_count, sums = block.shape[0] - 1, view_block(scratch, 0, row_count, offset, block.shape[1])
            if layer == 0 and load_scalar(indices, 0, 0) != _DENSE_CHUNK:
                add_sparse_transposed_product(indices, values, sums, block)
            else:
                multiply_dense(view_block(inputs, 0, input_count, 0, row_count), sums, block, block)
            for j in range(0, block.shape[1], 32):
                constant = load_vector(block, input_count, j, 32)
                for row in range(row_count):
                    constant += load_vector(sums, row, j, 32)
                store_vector(block, input_count, j, constant)
            inputs = view_transposed(state, first, row_count, offset, block.shape[1])

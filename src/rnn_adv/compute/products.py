"""Matrix products for small layers.

BLAS spends most of such a product packing its operands, cannot skip zeros, and may round a row differently
according to its index in the batch. Here every output is one chain of multiply-adds in input order.
"""

import numpy as np
from numba.core import config
from numba.core.codegen import get_host_cpu_features

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_inline, compile_subroutine, prevent_inlining
from rnn_adv.compute.simd import broadcast_like, fma, load_scalar, load_vector, reduce_sum, store_vector
from rnn_adv.compute.views import allocate_on_stack, view_block, view_matrix

LANES = 16


def _get_register_file() -> tuple[int, int]:
    """Return the number of vector registers of Numba's target processor, and the float32 lanes of each."""
    override = vars(config)["CPU_FEATURES"]  # NUMBA_CPU_FEATURES
    features = (get_host_cpu_features() if override is None else override).split(",")
    register_files = {"+avx512f": (32, 16), "+avx": (16, 8), "+neon": (32, 4)}
    return next((size for feature, size in register_files.items() if feature in features), (16, 4))


_REGISTER_COUNT, _REGISTER_LANES = _get_register_file()
# A dense tile has six rows of sums, enough to hide the latency of a multiply-add. A sparse tile has one row.
TILE = min(_REGISTER_COUNT * _REGISTER_LANES // 8, 32)
SPARSE_TILE = min(_REGISTER_COUNT * _REGISTER_LANES // 2, 128)
_PANEL_ROWS = 128
_PANEL_SIZE = _PANEL_ROWS * TILE
_MIN_PACKED_WIDTH = 128  # the rows of wider matrices map to few cache sets, so each panel is copied
_HAS_SPARSE_REMAINDER = SPARSE_TILE > 64


@compile_subroutine
def _multiply_panel(left: Array, panel: Array, start: Array, out: Array, column: int) -> None:
    prevent_inlining()  # within its caller, LLVM gives each row a pointer to increment, which costs a tenth
    last, start_count = left.shape[0] - 1, start.shape[0]
    start_step = start_count > 1
    for r0 in range(0, last + 1, 6):
        r1 = r0 + (r0 < last)  # rows past the last repeat it
        r2 = r1 + (r1 < last)
        r3 = r2 + (r2 < last)
        r4 = r3 + (r3 < last)
        r5 = r4 + (r4 < last)
        s0 = s1 = s2 = s3 = s4 = s5 = broadcast_like(load_vector(panel, 0, 0, TILE), 0)
        if start_count:
            s0 = load_vector(start, r0 * start_step, column, TILE)
            s1 = load_vector(start, r1 * start_step, column, TILE)
            s2 = load_vector(start, r2 * start_step, column, TILE)
            s3 = load_vector(start, r3 * start_step, column, TILE)
            s4 = load_vector(start, r4 * start_step, column, TILE)
            s5 = load_vector(start, r5 * start_step, column, TILE)
        for k in range(left.shape[1]):
            weights = load_vector(panel, k, 0, TILE)
            s0 = fma(load_scalar(left, r0, k), weights, s0)
            s1 = fma(load_scalar(left, r1, k), weights, s1)
            s2 = fma(load_scalar(left, r2, k), weights, s2)
            s3 = fma(load_scalar(left, r3, k), weights, s3)
            s4 = fma(load_scalar(left, r4, k), weights, s4)
            s5 = fma(load_scalar(left, r5, k), weights, s5)
        store_vector(out, r0, column, s0)
        store_vector(out, r1, column, s1)
        store_vector(out, r2, column, s2)
        store_vector(out, r3, column, s3)
        store_vector(out, r4, column, s4)
        store_vector(out, r5, column, s5)


@compile_subroutine
def multiply_dense(left: Array, right: Array, start: Array, out: Array) -> None:
    """`out = start + left @ right`, where the column count of `out` is a multiple of 32.

    `start` is `out` itself, or has one row for all, or no row for zeros.
    """
    buffer = view_matrix(allocate_on_stack(_PANEL_SIZE), 0, _PANEL_ROWS, TILE)
    for first in range(0, left.shape[1], _PANEL_ROWS):
        count = min(_PANEL_ROWS, left.shape[1] - first)
        for column in range(0, out.shape[1], TILE):
            panel = view_block(right, first, count, column, TILE)
            if out.shape[1] >= _MIN_PACKED_WIDTH:
                for k in range(count):
                    store_vector(buffer, k, 0, load_vector(panel, k, 0, TILE))
                panel = buffer
            _multiply_panel(view_block(left, 0, left.shape[0], first, count), panel, start, out, column)
        start = out


# A sparse matrix is two matrices, of column indices and of values. The entries of a row are at the positions from 1 to
# before `indices[row, 0]`.


@compile_inline
def _multiply_sparse_tile(indices: Array, values: Array, right: Array, out: Array, column: int, lanes: int) -> None:
    for row in range(out.shape[0]):
        sums = load_vector(right, right.shape[0] - 1, column, lanes)
        for k in range(1, load_scalar(indices, row, 0)):
            sums = fma(
                load_scalar(values, row, k), load_vector(right, load_scalar(indices, row, k), column, lanes), sums
            )
        store_vector(out, row, column, sums)


@compile_subroutine
def multiply_sparse(indices: Array, values: Array, right: Array, out: Array) -> None:
    """`out = sparse @ right[:-1] + right[-1]`. The column count is a multiple of 64."""
    tiled_width = right.shape[1] // SPARSE_TILE * SPARSE_TILE
    for column in range(0, tiled_width, SPARSE_TILE):
        _multiply_sparse_tile(indices, values, right, out, column, SPARSE_TILE)
    if _HAS_SPARSE_REMAINDER and tiled_width < right.shape[1]:
        _multiply_sparse_tile(indices, values, right, out, tiled_width, 64)


@compile_inline
def _add_transposed_tile(indices: Array, values: Array, right: Array, out: Array, column: int, lanes: int) -> None:
    for row in range(right.shape[0]):
        terms = load_vector(right, row, column, lanes)
        for k in range(1, load_scalar(indices, row, 0)):
            index = load_scalar(indices, row, k)
            sums = fma(load_scalar(values, row, k), terms, load_vector(out, index, column, lanes))
            store_vector(out, index, column, sums)


@compile_subroutine
def add_sparse_transposed_product(indices: Array, values: Array, right: Array, out: Array) -> None:
    """`out += sparse.T @ right`. The column count is a multiple of 64."""
    tiled_width = right.shape[1] // SPARSE_TILE * SPARSE_TILE
    for column in range(0, tiled_width, SPARSE_TILE):
        _add_transposed_tile(indices, values, right, out, column, SPARSE_TILE)
    if _HAS_SPARSE_REMAINDER and tiled_width < right.shape[1]:
        _add_transposed_tile(indices, values, right, out, tiled_width, 64)


@compile_inline
def dot_rows(a: Array, a_row: int, b: Array, b_row: int) -> float:
    """The dot product of two rows. Without fastmath the compiler would add its terms one by one."""
    tiled_width, result = a.shape[1] // LANES * LANES, np.float32(0)
    if tiled_width:
        sums = load_vector(a, a_row, 0, LANES) * load_vector(b, b_row, 0, LANES)
        for i in range(LANES, tiled_width, LANES):
            sums = fma(load_vector(a, a_row, i, LANES), load_vector(b, b_row, i, LANES), sums)
        result = reduce_sum(sums)
    for i in range(tiled_width, a.shape[1]):
        result += load_scalar(a, a_row, i) * load_scalar(b, b_row, i)
    return result  # type: ignore[return-value]

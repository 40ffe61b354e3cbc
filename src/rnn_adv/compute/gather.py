"""Random rows of a table that is larger than the processor's caches."""

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_kernel
from rnn_adv.compute.prefetch import prefetch_address
from rnn_adv.compute.simd import copy_row

_CACHE_LINE = 64
_PREFETCH_BYTES = 4096  # how far the loads run ahead of the copies


def gather_rows(matrix: Array, rows: Array) -> Array:
    """Return `matrix[rows]`, for indices that are not negative. NumPy would wait for each row's cache miss in turn."""
    if not (matrix.flags.c_contiguous and matrix.size and len(rows)):
        return matrix[rows]
    out = np.empty((len(rows), matrix.shape[1]), matrix.dtype)
    _copy_rows(matrix.view(np.uint8), np.ascontiguousarray(rows, np.intp), out.view(np.uint8))
    return out


@compile_kernel
def _copy_rows(source: Array, rows: Array, out: Array) -> None:
    row_count, row_size = out.shape
    distance = _PREFETCH_BYTES // row_size
    for k in range(row_count):
        if not 0 <= rows[k] < source.shape[0]:
            raise IndexError("row index out of range")
        if distance and k + distance < row_count:
            address = source.ctypes.data + np.uint64(rows[k + distance] * row_size)
            for offset in range(0, row_size + _CACHE_LINE - 1, _CACHE_LINE):
                prefetch_address(address + np.uint64(offset))
        copy_row(source, rows[k], out, k)

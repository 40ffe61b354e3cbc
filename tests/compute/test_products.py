"""The tiled products and row operations, against NumPy on integers, whose sums are exact in any order."""

import numpy as np
import pytest

from rnn_adv.compute.gather import gather_rows
from rnn_adv.compute.jit import compile_kernel
from rnn_adv.compute.products import LANES, multiply_dense
from rnn_adv.compute.simd import load_clipped, reduce_sum, store_clipped


@compile_kernel
def run_dense_product(left, right, start, out):
    multiply_dense(left, right, start, out)


@compile_kernel
def increment_row(matrix, row):
    total = 0.0
    for column in range(0, matrix.shape[1], LANES):
        vector = load_clipped(matrix, row, column, LANES)
        store_clipped(matrix, row, column, vector + 1)
        total += reduce_sum(vector)
    return total


@pytest.mark.parametrize(("row_count", "inner_count", "column_count"), [(1, 1, 32), (7, 129, 96), (13, 300, 160)])
def test_dense_product_matches_numpy_from_each_kind_of_start(row_count, inner_count, column_count):
    rng = np.random.default_rng(0)
    left, right, initial = (
        rng.integers(-9, 10, shape).astype(np.float32)
        for shape in ((row_count, inner_count), (inner_count, column_count), (row_count, column_count))
    )
    out = initial.copy()
    for start, expected_start in ((out, initial), (initial[:1], initial[:1]), (initial[:0], 0)):
        run_dense_product(left, right, start, out)
        np.testing.assert_array_equal(out, expected_start + left @ right)


@pytest.mark.parametrize("width", [1, 15, 16, 17, 40])
def test_clipped_vectors_stay_within_their_row(width):
    matrix = np.arange(3 * width, dtype=np.float32).reshape(3, width)
    expected = matrix + np.array([[0], [1], [0]])
    assert increment_row(matrix, 1) == sum(range(width, 2 * width))
    np.testing.assert_array_equal(matrix, expected)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("width", [1, 41, 2000])
def test_gathered_rows_equal_indexed_rows(width, order):
    rng = np.random.default_rng(0)
    matrix, rows = np.asarray(rng.random((50, width)), order=order), rng.integers(0, 50, 700)
    np.testing.assert_array_equal(gather_rows(matrix, rows), matrix[rows])
    with pytest.raises(IndexError):
        gather_rows(matrix, np.array([0, 50]))

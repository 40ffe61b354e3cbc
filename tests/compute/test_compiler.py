import sys

import numpy as np
import pytest

from rnn_adv.compute.compiler import KernelCache
from rnn_adv.compute.jit import compile_kernel, compile_subroutine, compile_unmanaged_kernel


@pytest.fixture(autouse=True)
def use_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path))


def read_first(matrix):
    row = matrix[0]
    return row[0]


def get_rows(matrix):
    return matrix[0], matrix[1]


def test_calling_a_subroutine_from_python_raises():
    with pytest.raises(TypeError, match="only kernels can call read_first"):
        compile_subroutine(read_first)(np.ones((1, 1)))


@pytest.mark.parametrize("step", [1, -1])
def test_managed_and_unmanaged_kernels_share_a_subroutine_in_either_order(step):
    subroutine, matrix = compile_subroutine(read_first), np.full((2, 2), 7.0)
    kernels = [compile_kernel(lambda x: subroutine(x)), compile_unmanaged_kernel(lambda x: subroutine(x) + 0)]
    reference_count = sys.getrefcount(matrix)
    assert [kernel(matrix) for kernel in kernels[::step]] == [7, 7]
    assert sys.getrefcount(matrix) == reference_count


def test_an_unmanaged_kernel_rejects_a_subroutine_that_returns_arrays():
    subroutine = compile_subroutine(get_rows)
    with pytest.raises(TypeError, match="get_rows returns an array"):
        compile_unmanaged_kernel(lambda x: subroutine(x)[0][0])(np.ones((2, 2)))


def test_concurrent_saves_never_map_a_key_to_other_data(monkeypatch):
    """The second process reads the index before the first one's save, and is killed before it writes the index."""
    first, second, reader = (KernelCache(read_first)._cache_file for _ in range(3))
    monkeypatch.setattr(second, "_load_index", dict)
    monkeypatch.setattr(second, "_save_index", lambda index: None)
    first.save("float32", "first code")
    second.save("float64", "second code")
    assert (reader.load("float32"), reader.load("float64")) == ("first code", None)

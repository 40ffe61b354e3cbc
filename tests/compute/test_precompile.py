import subprocess
from unittest.mock import Mock

import pytest

from rnn_adv.compute.jit import compile_kernel
from rnn_adv.compute.precompile import precompile_kernels


@pytest.fixture
def popen(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", Mock())
    return subprocess.Popen


@pytest.fixture
def create_kernel(monkeypatch, tmp_path):
    """Return a function that defines one kernel anew. Its cache starts empty."""
    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path))
    return lambda: compile_kernel(increment)


def increment(value):
    return value + 1


def test_only_a_cache_miss_starts_the_process_and_the_block_ends_it(monkeypatch, popen, create_kernel):
    monkeypatch.setenv("RNN_ADV_THREADS", "2")
    with precompile_kernels("some.module"):
        assert (create_kernel()(1), create_kernel()(0.5)) == (2, 1.5)
        popen.return_value.kill.assert_not_called()
    popen.return_value.kill.assert_called_once()
    with precompile_kernels("some.module"):
        assert create_kernel()(2) == 3
    popen.assert_called_once()
    assert popen.call_args.args[0][-1] == "some.module"


def test_one_thread_starts_no_process(monkeypatch, popen, create_kernel):
    monkeypatch.setenv("RNN_ADV_THREADS", "1")
    with precompile_kernels("some.module"):
        assert create_kernel()(1) == 2
    popen.assert_not_called()


def test_a_process_that_cannot_start_is_no_error(monkeypatch, popen, create_kernel):
    monkeypatch.setenv("RNN_ADV_THREADS", "2")
    popen.side_effect = FileNotFoundError
    with precompile_kernels("some.module"):
        assert create_kernel()(1) == 2
    popen.assert_called_once()

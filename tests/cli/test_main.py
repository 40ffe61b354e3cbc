import json
import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial

import polars as pl
import pytest

from rnn_adv import InputError, errors
from tests.support.waiting import wait_until

COMMAND = [sys.executable, "-m", "rnn_adv"]


def test_help_imports_neither_numba_nor_polars():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True, check=True
    )
    assert all(
        name in result.stdout
        for name in ("reproduce", "train", "evaluate", "detect", "attack", "audit", "study", "export")
    )
    assert "typer" in result.stderr
    assert not any(name in result.stderr for name in ("numba", "polars", "numpy"))


def test_a_kernel_is_cached_or_else_compiled_in_each_run(tmp_path):
    (tmp_path / "kernels.py").write_text(
        "from rnn_adv.compute.jit import compile_kernel\n"
        "def double(value): return 2 * value\n"
        "import rnn_adv; double.__module__ = 'rnn_adv'\n"
        "import logging; logging.basicConfig(level='INFO'); print(compile_kernel(double)(21))\n"
    )
    # A file in place of each cache directory, because permissions do not bind root.
    (blocked := tmp_path / "__pycache__").touch()

    def run_kernel(cache_directory):
        environment = os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), str(cache_directory))
        result = subprocess.run([sys.executable, tmp_path / "kernels.py"], env=environment, capture_output=True)
        return result.stdout, b"ompil" in result.stderr

    runs = [run_kernel(directory) for directory in (blocked, tmp_path / "cache", tmp_path / "cache")]
    assert runs == [(b"42\n", True), (b"42\n", True), (b"42\n", False)]


def test_wrong_files_and_options_get_one_line(cli, standard, input_directory, tmp_path):
    model, table, output = input_directory / "standard.model", input_directory / "test.csv", tmp_path / "out.csv"
    (tmp_path / "empty").touch()
    cli("detect", model, tmp_path / "absent.csv").assert_refused("absent.csv", "No such file")
    cli("detect", model, tmp_path / "empty", "-o", output).assert_refused("empty")
    cli("detect", model, table, "-o", tmp_path / "a.json.gz").assert_refused("plain CSV or JSON")
    cli("detect", model, tmp_path).assert_refused("directory")
    cli("detect", model, model).assert_refused("not UTF-8 text")
    cli("detect", table, table).assert_refused("not an rnn-adv model")
    cli("detect", "nsl-kd", table).assert_refused("no such model")
    cli("detect", model, table, "-o", table).assert_refused("also an input")
    cli("detect", model, input_directory / "today.log").assert_refused("rnn-adv train --benign")
    cli("train", table, "-o", tmp_path).assert_refused("is a directory")
    cli("train", table, "-o", table / "m").assert_refused("cannot write")
    cli("train", input_directory / "today.log", "-o", output).assert_refused("--benign")
    cli("attack", model, table, "--method", "jmsa", "-o", output).assert_refused("did you mean 'jsma'")
    cli("attack", model, table, "--method", "pgd", "--threat", "sparce", "-o", output).assert_refused(
        "did you mean 'sparse'"
    )
    cli("attack", model, table, "--method", "pgd", "--budget", -1, "-o", output).assert_refused("budget")
    assert cli("detect", model).status == 2
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]


def test_control_characters_do_not_reach_the_terminal(cli, standard, input_directory, test_frame, tmp_path):
    test_frame.with_columns(service=pl.lit("\x1b[2Jgone")).write_csv(tmp_path / "\x1b[31m.csv")
    result = cli(
        "detect",
        input_directory / "standard.model",
        tmp_path / "\x1b[31m.csv",
        input_directory / "test.csv",
        "--format",
        "table",
    )
    assert "gone" in result.out
    assert "\x1b" not in result.out + result.err


def test_a_missing_extra_is_named():
    with pytest.raises(InputError, match=r"pip install '\.\[pcap\]'"):
        errors.import_optional("not_installed_anywhere", "pcap")


def test_a_full_disk_keeps_the_old_file(cli, standard, input_directory, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    arguments = [
        *COMMAND,
        "detect",
        input_directory / "standard.model",
        input_directory / "test.csv",
        "--all",
        "-o",
        tmp_path / "out.csv",
    ]
    assert cli(*arguments[len(COMMAND) :]).status == 0
    before = (tmp_path / "out.csv").read_bytes()
    result = subprocess.run(arguments, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (2, f"error: {tmp_path / 'out.csv'}: File too large\n")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("out.csv", before)]


def test_a_closed_pipe_is_quiet(standard, input_directory):
    with subprocess.Popen(
        [*COMMAND, "detect", input_directory / "standard.model", input_directory / "train.csv"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert json.loads(process.stdout.readline())["event_type"] == "alert"
        process.stdout.close()
        assert b"rror" not in process.stderr.read()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_half_written(standard, input_directory, tmp_path, number):
    arguments = [*COMMAND, "detect", input_directory / "standard.model", "-", "-o", tmp_path / "out.csv"]
    restore_sigint = partial(
        signal.signal, signal.SIGINT, signal.SIG_DFL
    )  # a background job inherits that it is ignored
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=restore_sigint
    ) as process:
        wait_until(lambda: list(tmp_path.iterdir()) or process.poll() is not None)
        time.sleep(0.1)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
        assert b"Traceback" not in process.stderr.read()
    assert not list(tmp_path.iterdir())

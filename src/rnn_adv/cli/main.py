"""The entry point."""

import functools
import gc
import importlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from rnn_adv.cli import attack, audit, detect, evaluate, example, export, reproduce, study, train
from rnn_adv.cli.console import ConsoleHandler
from rnn_adv.errors import InputError
from rnn_adv.progress import subscribe_progress

log = logging.getLogger("rnn_adv")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _make_interruptible[**Parameters](command: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Importing Polars sets SA_RESTART on SIGINT, after which Ctrl-C would not end a blocking read or write."""

    @functools.wraps(command)
    def run_interruptibly(*arguments: Parameters.args, **options: Parameters.kwargs) -> None:
        importlib.import_module("polars")
        if hasattr(signal, "siginterrupt"):
            signal.siginterrupt(signal.SIGINT, True)
        command(*arguments, **options)

    return run_interruptibly


for _module in (reproduce, train, evaluate, detect, attack, audit, study, export, example):
    app.command(_module.__name__.rpartition(".")[2])(_make_interruptible(_module.run_command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"rnn-adv {version('rnn-adv')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    """A network intrusion detector built on Gelenbe's random neural network, with attacks, hardening and proofs."""


@contextmanager
def _log_to_console() -> Iterator[None]:
    handler, level = ConsoleHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with subscribe_progress(handler.show_progress):
            yield
    finally:
        handler.stop_progress()
        log.removeHandler(handler)
        log.setLevel(level)


def run_command(arguments: list[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv`) and return its exit status."""
    with _log_to_console():
        try:
            app(arguments, prog_name="rnn-adv")
        except SystemExit as exit_request:
            return int(exit_request.code or 0)
        except InputError as error:
            log.error("%s", error)
        except OSError as error:
            log.error("%s", f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error)
        except MemoryError:
            log.error("out of memory")
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
    return 2


def main() -> None:
    """Run the command line and exit the process."""
    gc.set_threshold(200_000)  # garbage collection during imports would take a tenth of a short run
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # As an exception, so that temporary files are deleted.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    status = run_command()
    try:
        sys.stdout.flush()
    except OSError:
        status = status or 2
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the interpreter flushes once more at exit
    gc.freeze()  # spares the collection of Numba's compiler objects at exit
    sys.exit(status)

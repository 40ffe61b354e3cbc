"""Atomic output: a reader sees the old file or the whole new one."""

import glob
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]

# (temporary path, target path) of each change in the open transaction. No temporary path means a deletion.
_staged_changes: ContextVar[list[tuple[Path | None, Path]] | None] = ContextVar("staged_changes", default=None)


def is_stream(path: PathLike) -> bool:
    """Return whether `path` is a pipe, a device or an inherited descriptor, which cannot be replaced."""
    is_descriptor = os.fspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/"))
    return is_descriptor or (os.path.exists(path) and not os.path.isfile(path))


@contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Deliver SIGINT and SIGTERM only after the block."""
    received: list[int] = []
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # Python runs handlers only there
                for number in filter(signal.getsignal, (signal.SIGINT, signal.SIGTERM)):
                    previous = signal.signal(number, lambda number, _: received.append(number))
                    stack.callback(signal.signal, number, previous)
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def commit_together() -> Iterator[list[tuple[Path | None, Path]]]:
    """Apply every `open_atomic`, `write_atomic` and `delete_file` of the block at its end, or none after an exception.

    A nested block joins the outer one. Within the block, the paths still hold their old contents.
    """
    if (changes := _staged_changes.get()) is not None:
        yield changes
        return
    token = _staged_changes.set(changes := [])
    try:
        yield changes
        with _defer_interrupts() if len(changes) > 1 else ExitStack():
            for temporary_path, target in changes:
                if temporary_path:
                    temporary_path.replace(target)
                else:
                    target.unlink(missing_ok=True)
    finally:
        _staged_changes.reset(token)
        for temporary_path, _ in changes:
            if temporary_path and temporary_path.exists():
                temporary_path.unlink()


@contextmanager
def open_atomic(path: PathLike, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block raises no exception.

    A `private` file has mode 0600 from its creation on. Any other keeps the mode of the file that it replaces.
    """
    if is_stream(path):
        with open(path, "ab") as stream:
            yield stream
        return
    target = Path(path).resolve()
    temporary_path = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.part")
    with commit_together() as changes:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(temporary_path, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as stream:
                if target.exists() and not private:
                    shutil.copymode(target, temporary_path)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            changes.append((temporary_path, target))
        except BaseException as error:
            if temporary_path.exists():
                temporary_path.unlink()
            if isinstance(error, OSError) and error.errno and error.filename in (None, str(temporary_path)):
                error.filename = os.fspath(path)
            raise


def write_atomic(path: PathLike, content: bytes | str, *, private: bool = False) -> None:
    """Replace `path` with `content`, as `open_atomic` does. Text is encoded as UTF-8."""
    with open_atomic(path, private=private) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def delete_file(path: PathLike) -> None:
    """Delete `path` if it exists: now, or at the end of the enclosing `commit_together`."""
    with commit_together() as changes:
        changes.append((None, Path(path)))


def delete_temporary_files(path: PathLike) -> None:
    """Delete the temporary files that killed processes left while they wrote `path`."""
    target = Path(path).resolve()
    for temporary_path in target.parent.glob(f".{glob.escape(target.name[:50])}.{'[0-9a-f]' * 8}.part"):
        temporary_path.unlink(missing_ok=True)

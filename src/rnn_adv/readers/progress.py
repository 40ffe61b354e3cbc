"""The progress of reading, by the bytes taken from files before any decompression."""

import io
import os
from collections.abc import Buffer, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rnn_adv.progress import report_progress

type ByteCounter = Callable[[int], None]

_TASK = "Reading"


class CountingFile(io.FileIO):
    """A file opened for reading, which calls `count_bytes` with the size of each read."""

    def __init__(self, file: str | int, count_bytes: ByteCounter | None) -> None:
        super().__init__(file, closefd=isinstance(file, str))
        self._count_bytes = count_bytes

    def readinto(self, buffer: Buffer, /) -> int:
        size = super().readinto(buffer)
        if size and self._count_bytes:
            self._count_bytes(size)
        return size


@contextmanager
def track_reading(sources: list[Any]) -> Iterator[ByteCounter | None]:
    """Yield the counter to open `sources` with, or None if they have no known size. A second pass starts at zero."""
    paths = [source for source in sources if isinstance(source, str | os.PathLike) and os.path.isfile(source)]
    total, completed = sum(map(os.path.getsize, paths)), 0

    def count_bytes(size: int) -> None:
        nonlocal completed
        completed += size
        report_progress(_TASK, (completed - 1) % total, total)

    try:
        yield count_bytes if total and len(paths) == len(sources) else None
    finally:
        if completed:
            report_progress(_TASK, total, total)

"""A log's content, whichever file holds it and however that is compressed, and a cursor that recognises it."""

import io
import os
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from rnn_adv.readers.compression import READ_ERRORS, open_decompressed
from rnn_adv.readers.text import READ_SIZE

HEAD_SIZE = 1 << 16  # bytes
WINDOW_SIZE = 1 << 12  # bytes
_HEAD_LINE_COUNT = 32
_TIMESTAMP = re.compile(rb'(?m)(?:^|"ts": ?|"timestamp": ?)"?(\d{10}(?:\.\d+)?|\d{4}-\d\d-\d\d[T ][\d:.+Z-]+)')


@dataclass(eq=False)
class Cursor:
    """How much of one log has been read. The fields are stored in checkpoints."""

    series: str
    path: str  # where the log was last read
    head: str = ""  # `hash_head` of the content before `offset`
    offset: int = 0  # bytes of content
    window_hash: int = 0  # CRC-32 of the WINDOW_SIZE bytes before `offset`
    line: int = 1  # number of the next line
    row_count: int = 0  # records so far; kept by the consumer
    header: str = ""  # what the parser needs to see before the next line; kept by the consumer
    has_records: bool = False  # a header alone says little about a log
    is_unfinished: bool = False  # the log may continue after `offset`
    is_skipped: bool = False  # nothing of a log with this head is read


def hash_head(content: bytes) -> str:
    """Return the joined hashes of the first whole lines, so that a prefix of a log has a prefix of its hash."""
    *lines, rest = re.split(rb"\r\n?|\n", content[:HEAD_SIZE], maxsplit=_HEAD_LINE_COUNT)
    if len(content) >= HEAD_SIZE and len(lines) < _HEAD_LINE_COUNT:
        lines.append(rest)
    return "".join(f"{zlib.crc32(line):08x}" for line in lines)


def find_latest_time(content: bytes) -> float | None:
    """Return the latest of Zeek's or Suricata's timestamps in `content`, in seconds since the epoch."""
    if not (timestamps := _TIMESTAMP.findall(content)):
        return None
    text = max(timestamps).decode()
    with suppress(ValueError):
        if "-" not in text:
            return float(text)
        parsed = datetime.fromisoformat(text)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    return None


class LogContent:
    """Random access to an open file's content: decompressed, and without leading NUL bytes.

    A writer without O_APPEND, such as Zeek, keeps its offset after `copytruncate` and so leaves a hole of NULs.
    """

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.failure: Exception | None = None  # why a read was cut short
        self.head = b""
        self._decompressor: io.BufferedIOBase | None = None
        self._start = 0

    def close(self) -> None:
        os.close(self.descriptor)

    @property
    def is_compressed(self) -> bool:
        return self._decompressor is not None

    def _open_decompressor(self) -> None:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        stream = open(self.descriptor, "rb", closefd=False)  # noqa: SIM115
        self._decompressor = None if (reader := open_decompressed(stream)) is stream else reader

    def reload_head(self) -> None:
        """Read `head`, the first `HEAD_SIZE` bytes, and detect the compression anew."""
        self._open_decompressor()
        self._start, self.failure = 0, None
        if not self.is_compressed:
            with suppress(OSError, AttributeError):
                self._start = os.lseek(self.descriptor, 0, os.SEEK_DATA)
        while (head := self.read_range(0, HEAD_SIZE)).startswith(b"\0"):
            self._start += len(head) - len(head.lstrip(b"\0"))
        self.head = head

    def read_range(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer at the end of the content or after setting `failure`."""
        offset, pieces = offset + self._start, []
        try:
            if self._decompressor is None:
                return os.pread(self.descriptor, size, offset)
            if self.failure:
                self._open_decompressor()
            self._decompressor.seek(offset)
            while size and (piece := self._decompressor.read1(min(size, READ_SIZE))):
                pieces.append(piece)
                size -= len(piece)
        except READ_ERRORS as error:
            self.failure = error
        return b"".join(pieces)

    def read_window(self, offset: int) -> bytes | None:
        """Return the `WINDOW_SIZE` bytes before `offset`, or None if the content ends earlier."""
        size = min(offset, WINDOW_SIZE)
        window = self.read_range(offset - size, size)
        return window if len(window) == size else None

    def measure_size(self) -> int:
        """Return the size of the content in bytes. For a compressed file, that reads all of it."""
        if not self.is_compressed:
            return max(os.fstat(self.descriptor).st_size - self._start, 0)
        size = 0
        while len(piece := self.read_range(size, HEAD_SIZE)) == HEAD_SIZE:
            size += HEAD_SIZE
        return size + len(piece)

    def count_lines(self, end: int) -> int:
        """Return the number of newlines before the offset `end`."""
        step = 16 * HEAD_SIZE
        return sum(self.read_range(offset, min(step, end - offset)).count(b"\n") for offset in range(0, end, step))

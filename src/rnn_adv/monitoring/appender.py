"""The output of `--follow`: it survives its own rotation, and gets no line twice after a kill."""

import fcntl
import hashlib
import io
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from rnn_adv.errors import InputError

_MAX_HEADER_SIZE = 1 << 16
# What may differ when a line is written again: the timestamp, which for a record without a time is the time of
# writing, and the path of a log that has been rotated since.
_VOLATILE_PARTS = re.compile(rb'^\{"timestamp":"[^"]*"|(?<![^",])/[^",\s]*')


def _hash_line(line: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(_VOLATILE_PARTS.sub(b"", line), digest_size=8).digest())


class Appender(io.RawIOBase):
    """Appends whole lines to `path`. With `is_exclusive`, a second exclusive appender is refused."""

    def __init__(self, path: Path, *, is_exclusive: bool = False) -> None:
        self.path, self._is_exclusive = path, is_exclusive
        self.replayed_lines: Counter[int] = Counter()  # hashes of the lines that a killed run has written already
        self._cut_line = b""  # the line that it was writing
        self._header = b""
        self._file: io.FileIO | None = None
        self._open_file()

    def _open_file(self) -> None:
        self.close()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = io.FileIO(self.path, "a+")
        try:
            if self._is_exclusive:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise InputError(f"another rnn-adv detect --follow is writing {self.path}") from None
        except OSError:
            pass  # the file system has no locks

    def fileno(self) -> int:
        assert self._file
        return self._file.fileno()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def get_size(self) -> int:
        """Return the size of the file at `path`, which is reopened if it was renamed or deleted."""
        status = os.fstat(self.fileno())
        with suppress(FileNotFoundError):
            if os.path.samestat(status, self.path.stat()):
                return status.st_size
        self._open_file()
        return os.fstat(self.fileno()).st_size

    def sync(self) -> int:
        """Write the file to disk, and return the offset after its last whole line."""
        os.fsync(self.fileno())
        return max(self.get_size() - len(self._cut_line), 0)

    def resume_from(self, offset: int, replayed_lines: list[int]) -> None:
        """Skip, once each, the lines after `offset` and those with the hashes `replayed_lines`."""
        self.replayed_lines = Counter(replayed_lines)
        with open(self.fileno(), "rb", closefd=False) as stream:
            stream.seek(offset if offset <= self.get_size() else 0)  # the output may have been rotated since
            for line in stream:
                if line.endswith(b"\n"):
                    self.replayed_lines[_hash_line(line)] += 1
                else:
                    self._cut_line = line

    def _remove_replayed_lines(self, data: bytes) -> bytes:
        new_lines = []
        for line in io.BytesIO(data):
            if self.replayed_lines[line_hash := _hash_line(line)]:
                self.replayed_lines[line_hash] -= 1
            else:
                new_lines.append(line)
        return b"".join(new_lines)

    def write(self, data: bytes) -> int:  # type: ignore[override]
        size, descriptor = self.get_size(), self.fileno()
        if not self._header:
            first_line = (os.pread(descriptor, _MAX_HEADER_SIZE, 0) or data).partition(b"\n")[0]
            is_header = re.match(rb"(file|row|priority|time)\b", first_line)
            self._header = first_line + b"\n" if is_header else b""
        new_data = self._remove_replayed_lines(data) if self.replayed_lines else data
        if not new_data:
            return len(data)
        cut_line, self._cut_line = self._cut_line, b""
        if size == 0:
            if not new_data.startswith(self._header):  # truncated after the writer decided on its header
                new_data = self._header + new_data
        elif cut_line and os.pread(descriptor, len(cut_line), max(size - len(cut_line), 0)) == cut_line:
            if new_data.startswith(cut_line):
                new_data = new_data[len(cut_line) :]
            else:
                os.ftruncate(descriptor, size - len(cut_line))  # its record is about to be written again
        elif os.pread(descriptor, 1, size - 1) not in (b"\n", b""):
            new_data = b"\n" + new_data
        try:
            while new_data:
                new_data = new_data[os.write(descriptor, new_data) :]
        except OSError as error:
            error.filename = str(self.path)
            raise
        return len(data)

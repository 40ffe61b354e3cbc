"""One file of a followed source: which log it holds, and its next lines."""

import os
import re
import time
import zlib
from collections.abc import Iterable
from contextlib import closing, suppress

from rnn_adv.readers.log_content import HEAD_SIZE, WINDOW_SIZE, Cursor, LogContent, find_latest_time, hash_head
from rnn_adv.readers.log_sources import Candidate
from rnn_adv.readers.text import LineSplitter

type FileId = tuple[int, int]  # device and inode
type Signature = tuple[int, int, int]  # size, and modification and change times in nanoseconds

CHUNK_SIZE = 1 << 21  # bytes
_RECORD_START = re.compile(rb"(?m)^[^#\n]")
_TIMESTAMP_RESOLUTION = 2.0  # seconds; the coarsest of common file systems


class LogFile:
    """A file is identified by its inode, and tied to a cursor only as long as its content agrees."""

    def __init__(self, file_id: FileId, candidate: Candidate) -> None:
        self.file_id, self.candidate = file_id, candidate
        self.is_listed = True  # false once it is deleted or moved away, and readable only through `content`
        self.content: LogContent | None = None
        self.cursor: Cursor | None = None
        self.is_compressed = False
        self.signature: Signature = (-1, 0, 0)
        self.changed_at = 0.0  # `time.monotonic` when the signature last changed
        self.exhausted_signature: Signature | None = None  # while it is current, there is nothing to read
        self.head = ""
        self.time = 0.0  # of the records around the next line
        self.is_started = False  # its log has been read in part
        self.failure: Exception | None = None
        self.failed_at = 0.0
        self.is_failure_reported = self.is_wait_reported = False
        self.splitter = LineSplitter()
        self.window = b""  # the bytes before the next line
        self._offset: int | None = None  # of the next line; None unless the file is positioned at its cursor
        self._last_bytes = b""  # the end of all that was read, with any partial line

    def open(self) -> None:
        """Open the file unless it is open, and read its head. Raise `FileNotFoundError` if it has been renamed."""
        if self.content is None:
            self.content = LogContent(self.candidate.path)
            status = os.fstat(self.content.descriptor)
            if (status.st_dev, status.st_ino) != self.file_id:
                self.close()
                raise FileNotFoundError(self.candidate.path)
        self._reset_position(None, b"")
        self.content.reload_head()
        self.is_compressed, self.head = self.content.is_compressed, hash_head(self.content.head)
        # A Zeek log without a whole record may end in the start of a line that a later log completes.
        default_time = 0.0 if self.content.head.startswith(b"#") else self.signature[1] / 1e9
        self.time = find_latest_time(self.content.head) or default_time

    def close(self) -> None:
        if self.content:
            self.content.close()
        self.content = None
        self._reset_position(None, b"")

    def _reset_position(self, offset: int | None, window: bytes) -> None:
        self._offset, self.window, self._last_bytes, self.splitter = offset, window, window, LineSplitter()

    def update_signature(self, status: os.stat_result) -> None:
        # Renaming sets the change time, and an archive is expensive to identify again.
        signature = (status.st_size, status.st_mtime_ns, 0 if self.is_compressed else status.st_ctime_ns)
        if signature[:2] != self.signature[:2]:
            self.changed_at = time.monotonic()
            if self.is_compressed:  # the compressor is still writing
                self.failed_at = self.changed_at
        self.signature = signature

    def mark_exhausted(self) -> None:
        """Skip the file until its signature changes, unless a write could still leave the signature as it is."""
        if self.is_compressed:
            self.signature = (*self.signature[:2], 0)
        is_recent = abs(time.time() - self.signature[2] / 1e9) < _TIMESTAMP_RESOLUTION
        self.exhausted_signature = None if is_recent else self.signature

    def set_failure(self, failure: Exception | None) -> None:
        """Record the outcome of a read. After a failure the file is closed, and its partial line dropped."""
        if self.failure is None:
            self.failed_at, self.is_failure_reported = time.monotonic(), False
        self.failure = failure
        if failure:
            self.close()

    def is_positioned(self) -> bool:
        """Return whether `read_lines` continues the cursor, which a copy of the log may have advanced."""
        cursor = self.cursor
        return cursor is not None and not cursor.is_skipped and self._offset == cursor.offset and self.is_intact()

    def is_intact(self) -> bool:
        """Return whether the bytes that were read last are still in the file."""
        assert self.content
        assert self._offset is not None
        end = self._offset + self.splitter.pending_size
        return self.is_compressed or self.content.read_window(end) == self._last_bytes[-WINDOW_SIZE:]

    def find_cursor(self, cursors: Iterable[Cursor], files: Iterable[LogFile]) -> bool:
        """Set `cursor` to that of the log in the open file, or None for a new log. Return whether to read on."""
        assert self.content
        related = [each for each in cursors if self.head.startswith(each.head) or each.head.startswith(self.head)]
        for cursor in sorted(related, key=lambda each: each.offset, reverse=True):
            if cursor.is_skipped:
                if self.head == cursor.head:
                    self.cursor = cursor
                    return False
            elif not cursor.head:  # a log of one partial line, with which many others begin
                if len(self.content.head) == cursor.offset and zlib.crc32(self.content.head) == cursor.window_hash:
                    self.cursor = cursor
                    return False
            elif (window := self.content.read_window(cursor.offset)) is None:
                copies = (file for file in files if file.cursor is cursor and file is not self)
                if self.head and not any(map(self._differs_from, copies)):
                    self.cursor = cursor  # a partial copy
                    return False
            elif zlib.crc32(window) == cursor.window_hash:
                self.cursor = cursor
                self._reset_position(cursor.offset, window)
                return True
        self.cursor = None
        self._reset_position(0, b"")
        return True

    def _differs_from(self, longer: LogFile) -> bool:
        """Return whether `longer` shows that this file is another log with the same first lines."""
        assert self.content
        if self.content.failure:
            return False
        with suppress(OSError), closing(LogContent(longer.candidate.path)) as other:
            other.reload_head()
            size = self.content.measure_size()
            if hash_head(other.head).startswith(self.head) and (window := other.read_window(size)) is not None:
                return window != self.content.read_window(size)
        return False

    def read_lines(self) -> tuple[bytes, bool] | None:
        """Return the next whole lines and whether the content ends there, or None if the file was truncated.

        Call `advance_cursor` next if there are any lines.
        """
        assert self.content
        assert self._offset is not None
        position = self._offset + self.splitter.pending_size
        data = self.content.read_range(position, CHUNK_SIZE)
        # Checked after reading, so that no bytes of a log that replaced this one are taken for its own.
        if not self.is_intact() or (position == 0 and not data.startswith(self.content.head[:CHUNK_SIZE])):
            self._reset_position(None, b"")
            return None
        if position < HEAD_SIZE:
            self.content.head = (self.content.head[:position] + data[:HEAD_SIZE])[:HEAD_SIZE]
        recent_bytes = self._last_bytes + data
        if lines := self.splitter.split_lines(data):
            end = len(recent_bytes) - self.splitter.pending_size
            self._offset = position + len(data) - self.splitter.pending_size
            self.window = recent_bytes[max(end - WINDOW_SIZE, 0) : end]
            self.time = find_latest_time(self.window) or self.time
        self._last_bytes = recent_bytes[-2 * WINDOW_SIZE :]
        return lines, len(data) < CHUNK_SIZE

    def take_partial_line(self) -> bytes:
        """Return the unterminated last line, with a newline. Call `advance_cursor` next."""
        assert self._offset is not None
        self._offset += self.splitter.pending_size
        self.window = self._last_bytes[-WINDOW_SIZE:]
        return self.splitter.split_lines(b"", is_final=True)

    def skip_to(self, offset: int) -> None:
        """Position the open file at `offset`. Call `advance_cursor` next."""
        assert self.content
        self._reset_position(offset, self.content.read_window(offset) or b"")

    def advance_cursor(self, cursor: Cursor) -> None:
        """Move `cursor` to this file's position."""
        assert self.content
        assert self._offset is not None
        self.cursor, cursor.path = cursor, self.candidate.path
        self.is_started = cursor.has_records = bool(_RECORD_START.search(self.content.head, 0, self._offset))
        self.head = cursor.head = hash_head(self.content.head[: self._offset])
        cursor.offset, cursor.window_hash = self._offset, zlib.crc32(self.window)

"""Each line of a set of growing logs, once, through rotations that happen while running or while stopped."""

import io
import logging
import os
import select
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import batched

from rnn_adv.errors import InputError
from rnn_adv.readers.fragments import is_continuation, is_json_object, is_whole_record
from rnn_adv.readers.log_content import WINDOW_SIZE, Cursor, LogContent
from rnn_adv.readers.log_file import CHUNK_SIZE, LogFile
from rnn_adv.readers.log_index import LogIndex
from rnn_adv.readers.text import Block, LineSplitter, normalize_lines

log = logging.getLogger(__name__)

# In seconds without a change to the file.
SETTLE_TIMEOUT = 1.0  # then a damaged archive is reported, and a rotated log's last line is read without its newline
IDLE_TIMEOUT = 60.0  # then a rotated log is closed, and its partial line is read if no log has replaced it
_BACKLOG_SCAN_INTERVAL = 1.0
_SCAN_COST_FACTOR = 20  # listing directories takes at most a twentieth of the time
_MAX_OPEN_ARCHIVES = 32
_MAX_OPEN_FILES = 256


@dataclass(frozen=True)
class LogChunk:
    """Whole lines of one log. `cursor` is already past them, and `head` holds the log's first bytes."""

    cursor: Cursor
    block: Block
    head: bytes

    def split_lines(self, max_count: int) -> Iterator[LogChunk]:
        """Yield the same lines in chunks of at most `max_count`."""
        for index, lines in enumerate(batched(io.BytesIO(self.block.data), max_count, strict=False)):
            yield replace(self, block=Block(b"".join(lines), self.block.line + index * max_count))


class LogTailer:
    """Reads the logs of one series in turn, and interleaves different series by the time of their records."""

    is_finished = False

    def __init__(self, index: LogIndex) -> None:
        self.index = index
        self._due_files: list[LogFile] = []
        self._scanned_at = self._scan_cost = 0.0

    def read_chunks(self, *, force_scan: bool = False) -> list[LogChunk]:
        """Return the next lines, or an empty list if all files are read to their ends.

        The index's state covers exactly the chunks that have been returned.
        """
        elapsed = time.monotonic() - self._scanned_at
        is_scan_affordable = elapsed >= _SCAN_COST_FACTOR * self._scan_cost
        if force_scan or not self._due_files:
            self._find_due_files(scan=force_scan or is_scan_affordable)
        elif is_scan_affordable and elapsed >= _BACKLOG_SCAN_INTERVAL:
            self._find_due_files(scan=True)
        chunks: list[LogChunk] = []
        while self._due_files and not chunks:
            chunks = self._read_file(self._choose_file())
        return chunks if self._due_files else chunks + self._finish_round()

    @property
    def is_caught_up(self) -> bool:
        return not self._due_files

    def wait_for_input(self, timeout: float) -> None:
        time.sleep(timeout)

    def list_partial_files(self) -> list[str]:
        """Return the paths of the files whose last line has no newline yet."""
        return [file.candidate.path for file in self.index.files.values() if file.splitter.pending_size]

    def is_settling(self) -> bool:
        """Return whether a damaged archive or a rotated log's last line is waiting for `SETTLE_TIMEOUT`."""
        now = time.monotonic()
        return any(
            now - max(file.changed_at, file.failed_at if file.failure else 0) < 2 * SETTLE_TIMEOUT
            for file in self.index.files.values()
            if (file.failure and not file.is_failure_reported)
            or (file.splitter.pending_size and self.index.is_superseded(file))
        )

    def read_series_heads(self, series: str) -> Iterator[bytes]:
        """Yield the first bytes of each file of `series`, most recently modified first."""
        files = [file for file in self.index.files.values() if file.candidate.series == series]
        for file in sorted(files, key=lambda file: file.signature[1], reverse=True):
            with suppress(OSError), closing(LogContent(file.candidate.path)) as content:
                content.reload_head()
                yield content.head

    def _find_due_files(self, *, scan: bool) -> None:
        due_signatures = {file: file.signature for file in self._due_files}
        if scan:
            start = time.monotonic()
            self.index.scan_files()
            self._scanned_at = time.monotonic()
            self._scan_cost = min(self._scanned_at - start, 0.5)
        else:
            for file in self.index.files.values():
                if file.content:
                    file.update_signature(os.fstat(file.content.descriptor))
        self._due_files = []
        unfinished_heads = tuple(
            cursor.head for cursor in self.index.cursors if cursor.is_unfinished and cursor.has_records and cursor.head
        )
        for file in self.index.files.values():
            if file.signature == file.exhausted_signature:
                continue
            if file.failure and time.monotonic() - file.failed_at < SETTLE_TIMEOUT:
                continue  # decompressing a growing archive at each scan would take quadratic time
            if due_signatures.get(file) != file.signature and not (file.content and file.is_positioned()):
                was_open = file.content is not None
                if not self._open_file(file):
                    continue
                file.is_started = file.head.startswith(unfinished_heads)
                if not was_open:  # there may be thousands
                    file.close()
            self._due_files.append(file)

    def _open_file(self, file: LogFile) -> bool:
        try:
            file.open()
        except FileNotFoundError:
            return False
        except OSError as error:
            file.set_failure(error)
            return False
        return True

    def _choose_file(self) -> LogFile:
        first_files: dict[str, tuple[tuple[bool, bool, float, int], LogFile]] = {}
        for file in self._due_files:
            key = (not file.is_started, not self.index.is_superseded(file), file.time, file.signature[1])
            if (series := file.candidate.series) not in first_files or key < first_files[series][0]:
                first_files[series] = key, file
        return min((file for _, file in first_files.values()), key=lambda file: file.time)

    def _read_file(self, file: LogFile, *, join_fragment: bool = True) -> list[LogChunk]:
        if not (file.content and file.is_positioned()):
            if not self._open_file(file):
                return self._handle_rotation(file)
            previous_cursor = file.cursor
            has_unread_lines = file.find_cursor(self.index.cursors, self.index.files.values())
            if previous_cursor not in (None, file.cursor):
                return self._handle_rotation(file)
            if not has_unread_lines:
                self._exhaust_file(file)
                return []
        while (result := file.read_lines()) == (b"", False):  # a line longer than a chunk
            continue
        if result is None:
            return self._handle_rotation(file)
        lines, is_at_end = result
        chunks: list[LogChunk] = []
        if lines:
            if file.cursor is None and join_fragment:
                chunks, lines = self._end_earlier_logs(file, lines)
            chunks.append(self._create_chunk(file, lines))
        if is_at_end:
            self._exhaust_file(file)
        return chunks

    def _handle_rotation(self, file: LogFile) -> list[LogChunk]:
        """Order the files anew, so that the old content is found under its new name and read first."""
        self._remove_due_file(file)
        file.exhausted_signature = None
        self._find_due_files(scan=True)
        return []

    def _remove_due_file(self, file: LogFile) -> None:
        if file in self._due_files:
            self._due_files.remove(file)

    def _exhaust_file(self, file: LogFile) -> None:
        assert file.content
        self._remove_due_file(file)
        file.mark_exhausted()
        file.set_failure(file.content.failure)
        if file.is_listed and not file.splitter.pending_size:
            max_open_count = _MAX_OPEN_ARCHIVES if self.index.is_superseded(file) else _MAX_OPEN_FILES
            if file.is_compressed or sum(bool(each.content) for each in self.index.files.values()) > max_open_count:
                file.close()

    def _create_chunk(self, file: LogFile, lines: bytes) -> LogChunk:
        assert file.content
        if (cursor := file.cursor) is None:
            self.index.cursors.append(cursor := Cursor(file.candidate.series, file.candidate.path))
        if cursor.line == 0:
            cursor.line = file.content.count_lines(cursor.offset) + 1
        file.advance_cursor(cursor)
        block = Block(normalize_lines(lines), cursor.line)
        cursor.line, cursor.is_unfinished = cursor.line + block.line_count, True
        return LogChunk(cursor, block, file.content.head)

    def _end_earlier_logs(self, file: LogFile, lines: bytes) -> tuple[list[LogChunk], bytes]:
        """Return the last chunks of the logs before the new `file`, and its `lines` with a cut first line restored."""
        chunks: list[LogChunk] = []
        first_line, _, later_lines = lines.partition(b"\n")
        for earlier in sorted(filter(self._has_fragment, self.index.files.values()), key=lambda each: -each.time):
            if earlier is file or earlier.candidate.series != file.candidate.series or earlier in self._due_files:
                continue
            chunks += self._read_file(earlier, join_fragment=False)
            if not (fragment := earlier.splitter.partial_line):
                continue
            nearby_lines = (earlier.window or b"\n") + later_lines[: later_lines.rfind(b"\n", 0, WINDOW_SIZE) + 1]
            if is_continuation(fragment, first_line, nearby_lines):
                self._create_chunk(earlier, earlier.take_partial_line())
                return chunks, fragment + lines
            if earlier.is_compressed or is_json_object(fragment):
                chunks.append(self._create_chunk(earlier, earlier.take_partial_line()))
        return chunks, lines

    def _has_fragment(self, file: LogFile) -> bool:
        return file.splitter.pending_size > 0 and self.index.is_superseded(file)

    def _is_fragment_final(self, file: LogFile) -> bool:
        """Return whether neither the sensor nor the next log can still complete the partial line of `file`."""
        idle_time, fragment = time.monotonic() - file.changed_at, file.splitter.partial_line
        if idle_time < SETTLE_TIMEOUT:
            return False
        if (latest := self.index.latest_files.get(file.candidate.series, file)) is not file:
            return latest.cursor is not None or is_json_object(fragment)
        return idle_time >= IDLE_TIMEOUT or file.is_compressed or is_whole_record(fragment, file.window)

    def _finish_round(self) -> list[LogChunk]:
        """Apply the timeouts, now that every file has been read to its end."""
        chunks: list[LogChunk] = []
        for file in list(self.index.files.values()):
            if file.failure:
                self._report_failure(file)
            elif self._has_fragment(file) and self._is_fragment_final(file):
                chunks += self._read_file(file, join_fragment=False)
                if file.splitter.pending_size and file not in self._due_files:
                    chunks.append(self._create_chunk(file, file.take_partial_line()))
            elif file.content and time.monotonic() - file.changed_at >= IDLE_TIMEOUT:
                self._handle_idle_file(file)
        if not self._due_files:
            self.index.update_cursors()
        return chunks

    def _handle_idle_file(self, file: LogFile) -> None:
        latest = self.index.latest_files.get(file.candidate.series)
        if file.splitter.pending_size:
            if not file.is_wait_reported:
                log.info("%s ends in a partial line; waiting for the rest.", file.candidate.path)
            file.is_wait_reported = True
        elif file.candidate.is_archive or (latest is not file and latest and latest.cursor):
            file.close()

    def _report_failure(self, file: LogFile) -> None:
        if file.is_failure_reported or time.monotonic() - file.failed_at < SETTLE_TIMEOUT:
            return
        path = file.candidate.path
        if file.is_compressed and any(self._is_original(other, file) for other in self.index.files.values()):
            return
        file.is_failure_reported = True
        if isinstance(file.failure, OSError) and file.failure.strerror:
            self.index.errors.append(InputError(f"{path}: {file.failure.strerror}"))
        else:
            line = file.cursor.line - 1 if file.cursor else 0
            self.index.errors.append(InputError(f"{path}: cannot be read past line {line}: {file.failure}"))

    def _is_original(self, other: LogFile, archive: LogFile) -> bool:
        """Return whether `archive` is being compressed from `other`, or is a damaged copy of it."""
        if other.failure:
            return False
        is_same_log = other.cursor is archive.cursor is not None and other.head.startswith(archive.head)
        return is_same_log or other.candidate.path == archive.candidate.path.rpartition(".")[0]


class StreamTailer:
    """The interface of `LogTailer`, for the pipe or file with the open `descriptor`."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.is_finished = self.is_caught_up = False
        self._descriptor, self._name = descriptor, name
        self._cursor, self._splitter = Cursor(name, name), LineSplitter()

    def wait_for_input(self, timeout: float) -> bool:
        return bool(select.select([self._descriptor], [], [], timeout)[0])

    def read_chunks(self, *, force_scan: bool = False) -> list[LogChunk]:
        data = bytearray()
        while len(data) < CHUNK_SIZE and not self.is_finished and self.wait_for_input(0):
            data += (piece := os.read(self._descriptor, CHUNK_SIZE))
            self.is_finished = not piece
        self.is_caught_up = len(data) < CHUNK_SIZE
        if not (lines := self._splitter.split_lines(bytes(data), is_final=self.is_finished)):
            return []
        block = Block(normalize_lines(lines), self._cursor.line)
        self._cursor.line += block.line_count
        return [LogChunk(self._cursor, block, b"")]

    def is_settling(self) -> bool:
        return False

    def list_partial_files(self) -> list[str]:
        return [self._name] if self._splitter.pending_size else []

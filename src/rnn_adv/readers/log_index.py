"""The files of the followed sources, the cursors of the logs in them, and the stored form of both."""

import logging
import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rnn_adv.errors import InputError
from rnn_adv.readers.log_content import HEAD_SIZE, Cursor
from rnn_adv.readers.log_file import FileId, LogFile, Signature
from rnn_adv.readers.log_sources import Candidate, LogSource

log = logging.getLogger(__name__)

MISSING_LOG_TIMEOUT = 60.0  # seconds
_MAX_ORPHAN_CURSORS = 512  # a log may be out of sight for a while, as when Zeek archives it


@dataclass
class IndexState:
    first_dates: dict[str, str] = field(default_factory=dict)  # by the key of each source
    cursors: list[Cursor] = field(default_factory=list)
    exhausted_files: list[tuple[FileId, Signature, int | None]] = field(default_factory=list)  # with a cursor's index


def _get_file_id(status: os.stat_result) -> FileId:
    return status.st_dev, status.st_ino


class LogIndex:
    """`excluded_paths` are never listed."""

    def __init__(self, sources: list[LogSource], state: IndexState, excluded_paths: Iterable[Path] = ()) -> None:
        self.sources, self.cursors = sources, state.cursors
        self.files: dict[FileId, LogFile] = {}
        self.latest_files: dict[str, LogFile] = {}  # by series
        self.errors: list[InputError] = []
        self._excluded_paths = list(excluded_paths)
        self._seen_at = dict.fromkeys(sources, time.monotonic())
        self._reported_sources: set[LogSource] = set()
        self._known_sources = [source for source in sources if source.key in state.first_dates]
        self._reported_paths: set[str] = set()
        for source in sources:
            if source.key in state.first_dates:
                source.first_date = state.first_dates[source.key]
            elif source.has_zeek_archive:
                source.first_date = min(state.first_dates.values(), default="")
                if not state.first_dates:
                    source.list_dates()
                    source.drop_old_dates()
        self.scan_files()
        for file_id, signature, index in state.exhausted_files:
            if file := self.files.get(file_id):
                file.exhausted_signature, file.is_compressed = signature, signature[2] == 0
                file.cursor = None if index is None else self.cursors[index]

    def get_state(self) -> IndexState:
        indices = {cursor: index for index, cursor in enumerate(self.cursors)}
        exhausted_files = [
            (file.file_id, file.exhausted_signature, indices[file.cursor] if file.cursor else None)
            for file in self.files.values()
            if file.exhausted_signature
            and not file.splitter.pending_size
            and (file.is_failure_reported or not file.failure)
        ]
        first_dates = {source.key: source.first_date for source in reversed(self.sources)}
        return IndexState(first_dates, self.cursors, exhausted_files)

    def check_sources(self) -> None:
        """Raise `InputError` for a source that does not exist and was not followed before."""
        for source in self.sources:
            if source.is_directory or source.path.is_file():
                continue
            if source.path.exists():
                raise InputError(f"{source.argument}: --follow needs a regular file; give a pipe as - (standard input)")
            if source not in self._known_sources and not any(each.is_requested for each in self._list_source(source)):
                raise InputError(f"{source.argument}: No such file or directory")

    def take_errors(self) -> list[InputError]:
        """Return and clear `errors`, one for each file or directory that could not be read."""
        errors, self.errors = self.errors, []
        return errors

    def close(self) -> None:
        for file in self.files.values():
            file.close()

    def _list_source(self, source: LogSource) -> list[Candidate]:
        try:
            candidates = list(source.list_candidates())
        except OSError as error:
            if source not in self._reported_sources:
                self.errors.append(InputError(f"{error.filename}: {error.strerror}; trying again"))
                self._reported_sources.add(source)
            return []
        if not all(candidate.is_archive for candidate in candidates):
            self._seen_at[source] = time.monotonic()
            self._reported_sources.discard(source)
        elif time.monotonic() - self._seen_at[source] > MISSING_LOG_TIMEOUT and source not in self._reported_sources:
            log.warning("%s: no live log for %g seconds; waiting for one", source.argument, MISSING_LOG_TIMEOUT)
            self._reported_sources.add(source)
        return candidates

    def scan_files(self) -> None:
        """List the sources, and update the path and signature of each file."""
        seen_ids: set[FileId] = set()
        for path in self._excluded_paths:
            with suppress(OSError):
                seen_ids.add(_get_file_id(path.stat()))
        for file in self.files.values():
            file.is_listed = False
        candidates = [candidate for source in self.sources for candidate in self._list_source(source)]
        for candidate in sorted(candidates, key=lambda each: (not each.is_requested, each.is_archive)):
            try:
                status = os.stat(candidate.path)
            except FileNotFoundError:
                continue
            except OSError as error:
                status = None
                self._report_path(candidate.path, error)
            if status and stat.S_ISREG(status.st_mode) and (file_id := _get_file_id(status)) not in seen_ids:
                seen_ids.add(file_id)
                file = self.files[file_id] = self.files.get(file_id) or LogFile(file_id, candidate)
                file.candidate, file.is_listed = candidate, True
                file.update_signature(status)
        self.files = {file_id: file for file_id, file in self.files.items() if file.is_listed or file.content}
        self.latest_files = {}
        for file in self.files.values():
            if not file.is_listed and file.content:
                file.update_signature(os.fstat(file.content.descriptor))
            elif not file.candidate.is_archive:
                latest = self.latest_files.setdefault(file.candidate.series, file)
                if latest is not file and file.candidate.get_age_key() > latest.candidate.get_age_key():
                    self.latest_files[file.candidate.series] = file

    def _report_path(self, path: str, error: OSError) -> None:
        if path not in self._reported_paths:
            self.errors.append(InputError(f"{path}: {error.strerror}; trying again"))
            self._reported_paths.add(path)

    def is_superseded(self, file: LogFile) -> bool:
        """Return whether the sensor has moved on from `file`, or soon will."""
        return file.is_compressed or self.latest_files.get(file.candidate.series) is not file

    def skip_old_archives(self) -> None:
        """Mark as read what was rotated before its source was first followed."""
        known_paths = {each.path for source in self._known_sources for each in self._list_source(source)}
        files = [file for file in self.files.values() if file.candidate.path not in known_paths]
        requested = [file for file in files if file.candidate.is_requested]
        archives = [file for file in files if not file.candidate.is_requested]
        requested_heads, known_series = [], {cursor.series for cursor in self.cursors}
        for file in requested if archives else ():
            with suppress(OSError):
                file.open()
                requested_heads.append(file.head)
            file.close()
        for file in archives:
            if file.candidate.series in known_series:
                continue
            with suppress(OSError):
                file.open()
                if not file.head or not any(head.startswith(file.head) for head in requested_heads):  # not a copy
                    self.skip_file(file)
            file.close()

    def skip_file(self, file: LogFile, offset: int | None = None) -> Cursor:
        """Add a cursor at `offset` of the open `file`, by default at its end."""
        assert file.content
        cursor = Cursor(file.candidate.series, file.candidate.path, line=0)  # lines are counted if the log grows
        if offset is None and file.is_compressed and len(file.content.head) == HEAD_SIZE:
            cursor.is_skipped, offset = True, HEAD_SIZE
        is_whole_file = offset is None or cursor.is_skipped
        file.skip_to(file.content.measure_size() if offset is None else offset)
        file.advance_cursor(cursor)
        if is_whole_file:
            file.mark_exhausted()
            file.is_started = False
            file.set_failure(file.content.failure)
            file.is_failure_reported = True  # damage in an archive that is not to be read loses nothing
        if cursor.offset:
            self.cursors.append(cursor)
        else:
            file.cursor = None
        return cursor

    def update_cursors(self) -> None:
        """With all files read to their ends, report logs that vanished unfinished, and forget the oldest orphans."""
        holders: dict[Cursor, bool] = {}
        for file in self.files.values():
            if file.cursor:
                is_unfinished = not self.is_superseded(file) or file.splitter.pending_size > 0
                holders[file.cursor] = holders.get(file.cursor, False) or is_unfinished
        orphans = []
        for cursor in self.cursors:
            if cursor not in holders:
                orphans.append(cursor)
                if cursor.is_unfinished:
                    log.warning(
                        "%s was truncated or replaced after line %d, and no copy was found: any later lines are lost",
                        cursor.path,
                        cursor.line - 1,
                    )
            cursor.is_unfinished = holders.get(cursor, False)
        if not self._reported_sources and self.latest_files:  # not while a file system is unavailable
            if expired := set(orphans[:-_MAX_ORPHAN_CURSORS]):
                self.cursors = [cursor for cursor in self.cursors if cursor not in expired]
            for source in self.sources:
                source.drop_old_dates()

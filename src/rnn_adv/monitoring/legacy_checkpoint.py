"""The position in a format-1 checkpoint, which knew a log by its first bytes and its archives by their times."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from rnn_adv.readers.log_content import Cursor, find_latest_time
from rnn_adv.readers.log_file import CHUNK_SIZE, LogFile
from rnn_adv.readers.log_index import LogIndex
from rnn_adv.readers.tail import LogChunk
from rnn_adv.readers.text import Block, LineSplitter, normalize_lines

log = logging.getLogger(__name__)

_REPLAY_SIZE = 1 << 26  # bytes; about the 131,072 flows that the per-minute counts cover


@dataclass
class LegacyPosition:
    path: str
    offset: int
    head: str  # the log's first bytes, in hexadecimal
    modified: int  # the latest modification time of any file read, in nanoseconds
    finished: list[str]  # the heads of earlier logs
    line: int
    row_count: int
    has_windows: bool  # whether this version of Polars can use the stored per-minute counts

    def __post_init__(self) -> None:
        for head in (self.head, *self.finished):
            bytes.fromhex(head)  # raises ValueError if it is damaged


def _is_already_read(file: LogFile, position: LegacyPosition) -> bool:
    assert file.content
    if file.content.head.startswith(tuple(map(bytes.fromhex, position.finished))):
        return True
    # One modification time in the future made format 1 skip all later archives, so the records' times decide too.
    head = bytes.fromhex(position.head)
    start_time, current_time = find_latest_time(file.content.head[: len(head)]), find_latest_time(head)
    is_later = start_time is not None and current_time is not None and start_time > current_time
    return (file.signature[1] < position.modified or not position.modified) and not is_later


def migrate_position(position: LegacyPosition, index: LogIndex) -> LogFile | None:
    """Add the cursors that `position` implies to `index`, and return the file of its current log, if one is found."""
    head, current_file = bytes.fromhex(position.head), None
    for file in list(index.files.values()):
        with suppress(OSError):
            file.open()
            assert file.content
            if head and file.content.head.startswith(head):
                if not current_file and file.content.read_range(position.offset - 1, 1) == b"\n":
                    current_file, cursor = file, index.skip_file(file, position.offset)
                    cursor.line, cursor.row_count, cursor.is_unfinished = position.line, position.row_count, True
            elif not file.candidate.is_requested and _is_already_read(file, position):
                index.skip_file(file)
        file.close()
    if head and not current_file:
        log.warning("%s was truncated or replaced, and no copy was found: any later lines are lost", position.path)
    return current_file


def replay_recent_lines(file: LogFile) -> Iterator[LogChunk]:
    """Yield the last lines before the cursor of `file` again, under a cursor of their own."""
    file.open()
    assert file.content
    assert file.cursor
    cursor: Cursor = replace(file.cursor)
    end, splitter = cursor.offset, LineSplitter()
    for offset in range(max(end - _REPLAY_SIZE, 0), end, CHUNK_SIZE):
        if lines := splitter.split_lines(file.content.read_range(offset, min(CHUNK_SIZE, end - offset))):
            yield LogChunk(cursor, Block(normalize_lines(lines), 2 if offset else 1), file.content.head)
    file.close()

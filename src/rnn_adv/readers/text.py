"""Text files, as blocks of whole lines."""

import io
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO, Protocol, cast

import numpy as np

from rnn_adv.errors import InputError
from rnn_adv.readers.compression import READ_ERRORS
from rnn_adv.readers.table import Chunk, ColumnSelection

log = logging.getLogger(__name__)

MAX_LINE = 1 << 20  # characters
TOO_LONG = f"is longer than the limit of {MAX_LINE:,} characters"
BLOCK_SIZE = 1 << 22  # bytes
READ_SIZE = 1 << 15  # bytes; a decompressor discards the output of the call in which it finds corruption
_MAX_LINE_BYTES = 4 * MAX_LINE + 4  # in UTF-8, more than MAX_LINE characters
_REPLACEMENT = "\ufffd".encode()
_MAX_QUOTED_LINES = 100  # a quote that stays open for longer is a stray one


def count_bytes(data: bytes, character: str) -> int:
    """Return how often the ASCII `character` occurs in `data`. Several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


@dataclass(frozen=True)
class Block:
    """Whole lines. They stay bytes, which the parsers take, since each conversion is a copy."""

    data: bytes  # as `normalize_lines` returns it
    line: int  # the number of the first
    overlong: tuple[int, ...] = ()  # numbers of the lines that were too long

    @cached_property
    def text(self) -> str:
        return self.data.decode()

    @cached_property
    def line_count(self) -> int:
        return count_bytes(self.data, "\n")


class Syntax(Protocol):
    """How one file's lines split into cells, as learned from its first block."""

    header: list[str] | None
    width: int
    decimal: str | None
    skip: int  # lines above the first record

    def parse(self, block: Block, selection: ColumnSelection) -> Iterator[Chunk]: ...


class LineSplitter:
    """Cuts a byte stream after its last whole line. Of an overlong line it keeps only enough to show that it is."""

    def __init__(self) -> None:
        self.partial_line = b""
        self.pending_size = 0  # bytes of the stream since the last whole line

    def split_lines(self, data: bytes, *, is_final: bool = False) -> bytes:
        """Return the lines that `data` completes. With `is_final`, that includes a last line without a newline."""
        self.pending_size += len(data)
        if is_final and not (data or self.partial_line or b"\n").endswith(b"\n"):
            data += b"\n"
        head = self.partial_line
        if not (end := data.rfind(b"\n") + 1):
            # A carriage return at the very end may be the first half of CRLF.
            head, data = b"", head + data
            end = data.rfind(b"\r", 0, -1) + 1
        if end:
            self.pending_size = len(data) - end
        self.partial_line = data[end : end + _MAX_LINE_BYTES]
        return b"".join((head, memoryview(data)[:end]))


def normalize_lines(data: bytes) -> bytes:
    """Return whole lines as valid UTF-8, without a byte order mark and with every line ending as a newline."""
    if data.isascii() and b"\r" not in data:
        return data
    text = data.decode("utf-8-sig", "replace")
    return io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True).encode()


def read_blocks(stream: BinaryIO, name: str) -> Iterator[Block]:
    """Yield blocks of about `BLOCK_SIZE` bytes. If reading fails, yield the whole lines so far, then raise."""
    splitter, line, deferred, has_warned, is_final = LineSplitter(), 1, b"", False, False
    while not is_final:
        data, failure = read_bytes(cast(io.BufferedIOBase, stream))
        is_final = len(data) < BLOCK_SIZE
        data = deferred + normalize_lines(splitter.split_lines(data, is_final=is_final and not failure))
        if line == 1 and not data and splitter.pending_size > MAX_LINE * 4:
            raise InputError(f"{name}: line 1 {TOO_LONG}")
        end = len(data) if is_final else _find_record_end(data)
        data, deferred = data[:end], data[end:]
        if data:
            yield (block := mask_overlong_lines(Block(data, line)))
            line += block.line_count
        if not has_warned and _REPLACEMENT[:1] in data and _REPLACEMENT in data:  # one byte is found much faster
            log.warning("%s has bytes that are not UTF-8; they are read as U+FFFD", name)
            has_warned = True
        if failure:
            raise InputError(f"{name}: cannot be read past line {line - 1}: {failure}")


def read_bytes(stream: io.BufferedIOBase) -> tuple[bytes, Exception | None]:
    """Return `BLOCK_SIZE` bytes, or fewer at the end of `stream` or with the exception that ended the reading."""
    pieces, size, read_size = [], 0, BLOCK_SIZE if isinstance(stream, io.BufferedReader) else READ_SIZE
    try:
        while size < BLOCK_SIZE and (piece := stream.read1(min(read_size, BLOCK_SIZE - size))):
            pieces.append(piece)
            size += len(piece)
    except READ_ERRORS as error:
        return b"".join(pieces), error
    return b"".join(pieces), None


def _find_record_end(data: bytes) -> int:
    """Return the offset of the last line end that is not inside a quoted cell."""
    if b'"' not in data:
        return len(data)
    end, quote_count = len(data), count_bytes(data, '"')
    for _ in range(_MAX_QUOTED_LINES):
        if quote_count % 2 == 0:
            return end
        start = data.rfind(b"\n", 0, end - 1) + 1
        end, quote_count = start, quote_count - data.count(b'"', start, end)
    return len(data)


def mask_overlong_lines(block: Block) -> Block:
    """Return `block` with a placeholder, which no syntax can parse, for each line longer than `MAX_LINE`."""
    data, start, overlong = block.data, 0, []
    while len(data) - start > MAX_LINE:
        if (end := data.rfind(b"\n", start, start + MAX_LINE + 1)) < 0:
            end = data.index(b"\n", start)
            if len(data[start:end].decode()) > MAX_LINE:
                overlong.append(block.line + data.count(b"\n", 0, start))
                data = data[:start] + b"(too long)" + data[end:]
                continue
        start = end + 1
    return Block(data, block.line, tuple(overlong)) if overlong else block


class TextTable:
    unit = "line"

    def __init__(self, name: str, syntax: Syntax, first: Block, rest: Iterator[Block]) -> None:
        self.name, self.syntax, self.rest = name, syntax, rest
        self.header: Sequence[str] | None = syntax.header
        self.width, self.decimal = syntax.width, syntax.decimal
        body = first.data.split(b"\n", syntax.skip)[-1]
        self.kept = [Block(body, first.line + syntax.skip, first.overlong)]

    def buffer_blocks(self) -> None:
        """Hold the text in memory, so that a pipe can be read twice."""
        self.kept += self.rest

    def read_chunks(self, selection: ColumnSelection) -> Iterator[Chunk]:
        for source in (self.kept, self.rest):
            for block in source:
                for chunk in self.syntax.parse(block, selection):
                    chunk.malformed = [
                        (line, TOO_LONG if line in block.overlong else reason) for line, reason in chunk.malformed
                    ]
                    yield chunk

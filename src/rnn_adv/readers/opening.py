"""Open any supported source. A file's content decides its format, never its name."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from rnn_adv.errors import InputError
from rnn_adv.readers import capture, frames
from rnn_adv.readers.compression import READ_ERRORS, open_decompressed
from rnn_adv.readers.delimited import Delimited, sniff_arff
from rnn_adv.readers.json_lines import JsonLines
from rnn_adv.readers.progress import ByteCounter, CountingFile
from rnn_adv.readers.table import Table
from rnn_adv.readers.text import MAX_LINE, Syntax, TextTable, read_blocks
from rnn_adv.readers.workbook import open_workbook
from rnn_adv.readers.zeek import ZeekLog

STANDARD_INPUT = "-"


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def list_sources(data: Any) -> list[Any]:
    """Return the items of a list of paths; any other `data` is one source."""
    return list(data) if isinstance(data, list | tuple) and data and all(map(is_path, data)) else [data]


def detect_syntax(text: str, name: str) -> Syntax:
    """Return the syntax of the file `name` from `text`, its first whole lines."""
    start = text[:4096].lstrip()
    if "\0" in start[:16] or start.count("\0") > len(start) // 50 or start.count("\ufffd") > len(start) // 4:
        raise InputError(f"{name}: this is not UTF-8 text (UTF-16, or a binary format); save it as UTF-8 CSV")
    if start.startswith(("#separator", "#fields")):
        return ZeekLog.sniff(text, name)
    first, second, *_ = (*text[: 2 * MAX_LINE].lstrip().split("\n", 2), "")
    if all(re.fullmatch(r'[^{"]+\{".*\}\s*', line) for line in (first, second)):
        raise InputError(f"{name}: each line has text before its JSON object, as syslog adds; take that off")
    if start.startswith("{") or (second.startswith('{"') and second.rstrip().endswith("}")):  # the first may be cut
        return JsonLines.sniff(text, name)
    if re.match(r"\[\s*\{", start):
        raise InputError(f"{name}: this is one JSON array; save it as JSON Lines, with one object on each line")
    if start.startswith(("@", "%")) and re.search(r"(?im)^[ \t]*@(relation|attribute)\b", text):
        return sniff_arff(text, name)
    return Delimited.sniff(text, name)


@contextmanager
def open_binary(path: str, count_bytes: ByteCounter | None = None) -> Iterator[io.BufferedReader]:
    """Open `path`, or standard input for `-`, and decompress gzip, zstd, xz and bzip2. Reads raise `READ_ERRORS`."""
    raw = CountingFile(sys.stdin.fileno() if path == STANDARD_INPUT else path, count_bytes)
    with io.BufferedReader(raw) as file, open_decompressed(file) as stream:
        yield cast(io.BufferedReader, stream)


@contextmanager
def open_table(source: Any, count_bytes: ByteCounter | None = None) -> Iterator[Table]:
    """Open `source`: a path, `-` for standard input, or records in memory. `count_bytes` is from `track_reading`."""
    if not is_path(source):
        yield frames.wrap_records(source)
        return
    path = os.fspath(source)
    name = "standard input" if path == STANDARD_INPUT else path
    with ExitStack() as stack:
        try:
            stream = stack.enter_context(open_binary(path, count_bytes))
            is_plain_file = isinstance(stream, io.BufferedReader) and os.path.isfile(path)
            magic = stream.peek(4)[:4]
            if magic == b"PAR1":
                table: Table = frames.open_parquet(os.path.abspath(path) if is_plain_file else stream.read(), name)
            elif magic == b"PK\x03\x04":
                table = open_workbook(stream.read(), name)
            elif stream.peek(262)[257:262] == b"ustar":
                raise InputError(f"{name}: this is a tar archive; unpack it, and name the directory")
            elif magic in capture.MAGICS:
                table = capture.CaptureTable(name, stream)
            else:
                blocks = read_blocks(stream, name)
                if (first := next(blocks, None)) is None:
                    raise InputError(f"{name}: the file is empty")
                table = TextTable(name, detect_syntax(first.text, name), first, blocks)
        except READ_ERRORS as error:
            raise InputError(f"{name}: {getattr(error, 'strerror', None) or error}") from None
        yield table

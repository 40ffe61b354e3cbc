"""Chunks of growing logs as record batches. A log may have lost its header to a rotation."""

import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from rnn_adv.errors import InputError
from rnn_adv.loading.batches import RecordBatch
from rnn_adv.loading.records import RecordLoader
from rnn_adv.readers.delimited import Delimited
from rnn_adv.readers.json_lines import JsonLines
from rnn_adv.readers.log_content import Cursor
from rnn_adv.readers.opening import detect_syntax
from rnn_adv.readers.tail import LogChunk
from rnn_adv.readers.text import Block, Syntax, TextTable, mask_overlong_lines, normalize_lines
from rnn_adv.readers.zeek import ZeekLog

_MAX_CACHED_SYNTAXES = 256
_SAMPLE_RECORD_COUNT = 20
_ZEEK_DIRECTIVE = re.compile(r"(?m)^#(separator|set_separator|unset_field|path|fields)\b.*\n")
_JSON_LINE = re.compile(r'(?m)^\{\s*".*\}[ \t]*\n')


def _merge_directives(header: str, text: str) -> str:
    """Return the directives of a Zeek log that are in force after `header` and then `text`."""
    directives: dict[str, str] = {}
    for match in _ZEEK_DIRECTIVE.finditer(header + text):
        directives = ({} if match[1] == "separator" else directives) | {match[1]: match[0]}
    return "".join(directives.values())


def _extract_header(syntax: Syntax, text: str) -> str:
    """Return as little of `text`, the start of a log, as shows its syntax again."""
    if isinstance(syntax, ZeekLog):
        return _merge_directives("", text)
    if isinstance(syntax, JsonLines):
        return match[0] if (match := _JSON_LINE.search(text)) else ""
    return "".join(islice(io.StringIO(text), syntax.skip + _SAMPLE_RECORD_COUNT))


def _skip_preamble(syntax: Syntax) -> Syntax:
    """Make `syntax` parse text that lies after the start of its file."""
    syntax.skip = 0
    if isinstance(syntax, Delimited):
        syntax.preamble = Counter()
    return syntax


def _decode_head(head: bytes) -> str:
    return normalize_lines(head[: head.rfind(b"\n") + 1]).decode()


class ChunkParser:
    """Keeps in each cursor the header that its log is parsed with. `read_series_heads` yields the starts of files."""

    def __init__(
        self, loader: RecordLoader, cursors: Iterable[Cursor], read_series_heads: Callable[[str], Iterable[bytes]]
    ) -> None:
        self.loader, self._read_series_heads = loader, read_series_heads
        self.series_headers = {cursor.series: cursor.header for cursor in cursors if cursor.header}
        self._syntaxes: dict[Cursor, Syntax] = {}

    def check_loader(self, loader: RecordLoader) -> None:
        """Raise `InputError` if `loader` fits none of the logs that have been parsed so far."""
        errors = []
        for series, header in self.series_headers.items():
            name = os.path.basename(series)
            with suppress(InputError):  # a Zeek header may be incomplete
                syntax = _skip_preamble(detect_syntax(header, name))
                try:
                    list(loader.read(TextTable(name, syntax, Block(b"", 1), iter(()))))
                    return
                except InputError as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def parse_chunk(self, chunk: LogChunk) -> list[RecordBatch] | None:
        """Return the batches of `chunk`, or None if it holds only part of a header or blank lines.

        Raise `InputError` if the loader accepts it with no header that the log or its series has.
        """
        cursor, block = chunk.cursor, mask_overlong_lines(chunk.block)
        if cursor not in self._syntaxes and not re.search(r"(?m)^(?!#)\s*\S|^#fields", block.text):
            if directives := _merge_directives(cursor.header, block.text):
                cursor.header = self.series_headers[cursor.series] = directives
            return None
        first_error = None
        for syntax, header in self._list_syntaxes(chunk, block.text):
            try:
                if isinstance(syntax, InputError):
                    raise syntax
                batches = list(self.loader.read(TextTable(cursor.path, syntax, block, iter(()))))
            except InputError as error:
                first_error = first_error or error
                continue
            if isinstance(syntax, ZeekLog) and "#" in block.text:
                header = _merge_directives(header, block.text)
            cursor.header = self.series_headers[cursor.series] = header
            if len(self._syntaxes) >= _MAX_CACHED_SYNTAXES:
                self._syntaxes.clear()
            self._syntaxes[cursor] = _skip_preamble(syntax)
            batches = [batch.shift_rows(cursor.row_count) for batch in batches]
            cursor.row_count += sum(batch.row_count for batch in batches)
            return batches
        assert first_error
        raise first_error

    def _list_syntaxes(self, chunk: LogChunk, text: str) -> Iterator[tuple[Syntax | InputError, str]]:
        """Yield the syntaxes that `text` may have, most likely first, each with the header that shows it."""
        cursor = chunk.cursor

        def continue_header(header: str) -> Iterator[tuple[Syntax | InputError, str]]:
            with suppress(InputError):
                syntax = detect_syntax(header + text, cursor.path)
                header = _extract_header(syntax, header)
                yield _skip_preamble(syntax), header

        if cursor in self._syntaxes:
            yield self._syntaxes[cursor], cursor.header
        elif cursor.header:
            yield from continue_header(cursor.header)
        elif chunk.block.line > 1 and (head := _decode_head(chunk.head)):
            yield from continue_header(head)
        own: tuple[Syntax | InputError, str]
        try:
            own = (syntax := detect_syntax(text, cursor.path)), _extract_header(syntax, text)
        except InputError as error:
            own = error, ""
        has_own_header = not isinstance(own[0], InputError) and own[0].header is not None
        if has_own_header:
            yield own
        if cursor.series in self.series_headers:
            yield from continue_header(self.series_headers[cursor.series])
        if not has_own_header:
            yield own
        if json_line := _JSON_LINE.search(text):  # after lines that are not JSON
            yield from continue_header(json_line[0])
        for archive_head in self._read_series_heads(cursor.series):
            if archive_head.startswith(b"#"):
                yield from continue_header(_decode_head(archive_head))
                return

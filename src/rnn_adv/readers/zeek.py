"""Zeek's tab-separated logs."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rnn_adv.errors import InputError
from rnn_adv.readers.delimited import Delimited
from rnn_adv.readers.table import Chunk, ColumnSelection, check_width
from rnn_adv.readers.text import Block

PATH_COLUMN = "_path"  # the log's `#path`, under the name that Zeek's JSON logs give it
HEADER_OR_BLANK = "header or blank"
_IOT23_SEPARATOR = "   "  # that dataset's label columns follow three spaces, not a tab


@dataclass
class ZeekLog:
    """A log, or several concatenated ones: each header starts a section with its own `#path` and `#fields`.

    A column keeps its index in all sections.
    """

    name: str
    header: list[str] | None = None
    width: int = 0
    decimal: str | None = "."
    skip: int = 0
    # Given a section's path and fields, whether to parse it. With it, a chunk omits the columns that its section lacks.
    select_section: Callable[[str, Sequence[str]], bool] | None = None
    first_path: str | None = None

    def __post_init__(self) -> None:
        self._names: list[str] = []
        self._body: Delimited | None = None
        self._path: str | None = None
        self._separator, self._set_separator, self._unset = "\t", ",", "-"
        self._has_iot23_labels = False
        self._list_columns: set[int] = set()

    @classmethod
    def sniff(cls, text: str, name: str) -> ZeekLog:
        """Read the first header in `text`, the start of the file `name`."""
        syntax = cls(name)
        for directive in re.finditer(r"(?m)^#.*", text):
            syntax._read_directive(directive[0])
            if syntax._body:
                syntax._names = list(syntax._body.header or ())
                syntax.header, syntax.width, syntax.first_path = syntax._body.header, syntax._body.width, syntax._path
                return syntax
        raise InputError(f"{name}: this Zeek log has no #fields line")

    def add_column(self, name: str, dtype: pl.DataType | None = None) -> int:
        """Return the index of the column `name`, which later sections may have. A list `dtype` splits its cells."""
        if name not in self._names:
            self._names.append(name)
        if isinstance(dtype, pl.List):
            self._list_columns.add(self._names.index(name))
        return self._names.index(name)

    def _read_directive(self, line: str) -> None:
        keyword, separator, value = re.fullmatch(r"(?s)#([a-z_]*)(.?)(.*)", line).groups()  # type: ignore[union-attr]
        if keyword == "separator":
            self._separator = re.sub(r"\\x([0-9a-fA-F]{2})", lambda code: chr(int(code[1], 16)), value.strip()) or "\t"
            self._path = None
        elif keyword == "set_separator":
            self._set_separator = value.strip() or ","
        elif keyword == "unset_field":
            self._unset = value.strip() or "-"
        elif keyword == "path":
            self._path = value.strip()
        elif keyword == "fields":
            # A header whose tabs became spaces, or a log cut from `#fields` on, still shows its separator.
            self._separator = self._separator if separator.isspace() else separator or "\t"
            if len(self._separator.encode()) != 1:
                raise InputError(f"{self.name}: #separator must be one ASCII character, not {self._separator[:20]!r}")
            self._has_iot23_labels = _IOT23_SEPARATOR in value.strip() and self._separator in value
            names = value.replace(self._separator, " ").split()
            self._body = Delimited(
                name=self.name,
                separator=self._separator,
                header=names,
                width=check_width(self.name, max(len(names), 1)),
                skip=0,
                quote=None,
                unset=self._unset,
            )

    def parse(self, block: Block, selection: ColumnSelection) -> Iterator[Chunk]:
        """Yield at least one chunk for `block`."""
        data, line, offset, directive_count, previous = block.data, block.line, 0, 0, None
        while offset < len(data):
            if data.startswith(b"#", offset):
                end = data.index(b"\n", offset) + 1
                self._read_directive(data[offset : end - 1].decode())
                line, directive_count = line + 1, directive_count + 1
            else:
                mark = data.find(b"#", offset)  # one character is found much faster than two
                end = (mark > 0 and data.find(b"\n#", mark - 1) + 1) or len(data)
                section = block if end - offset == len(data) else Block(data[offset:end], line)
                for chunk in self._parse_section(section, selection):
                    if previous:
                        yield previous
                    previous = chunk
                line += section.line_count
            offset = end
        last = previous or next(self._parse_section(Block(b"", line), selection))
        last.skipped += Counter({HEADER_OR_BLANK: directive_count})
        yield last

    def _parse_section(self, block: Block, selection: ColumnSelection) -> Iterator[Chunk]:
        assert self._body
        is_selective, present = self.select_section is not None, self._body.header or []
        if self.select_section and self._path and not self.select_section(self._path, present):
            yield Chunk({}, np.empty(0, np.int64), skipped=Counter({f"{self._path[:40]} records": block.line_count}))
            return
        indices = {column: present.index(self._names[column]) for column in selection if self._names[column] in present}
        if not is_selective and (missing := [self._names[column] for column in selection if column not in indices]):
            raise InputError(f"{self.name}: from line {block.line}, the log lacks the field {missing[0]}")
        if self._has_iot23_labels:
            block = Block(block.data.replace(_IOT23_SEPARATOR.encode(), self._separator.encode()), block.line)
        for chunk in self._body.parse(block, {index: selection[column] for column, index in indices.items()}):
            columns = {column: chunk.columns[index] for column, index in indices.items()}
            for column in self._list_columns & columns.keys():
                columns[column] = columns[column].str.split(self._set_separator)
            if is_selective and self._path and PATH_COLUMN in self._names:
                columns[self._names.index(PATH_COLUMN)] = pl.Series([self._path]).new_from_index(0, len(chunk.lines))
            yield replace(chunk, columns=columns)

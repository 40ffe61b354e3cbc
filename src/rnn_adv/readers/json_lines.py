"""One JSON object per line. Nested keys become columns with dotted names, such as `flow.start`."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import batched
from typing import Any

import msgspec
import numpy as np
import polars as pl

from rnn_adv.errors import InputError
from rnn_adv.readers.json_columns import ColumnBuilder, KeyPath, ObjectLayout, convert_to_text
from rnn_adv.readers.table import Chunk, ColumnSelection, check_width
from rnn_adv.readers.text import Block
from rnn_adv.readers.zeek import HEADER_OR_BLANK

MAX_NESTING = 4  # deeper objects are not flattened
_SAMPLE_LINES = 1000
_LINES_PER_BATCH = 2048  # few enough for their Python objects to stay in the processor's cache
_DECODE_ERRORS = (ValueError, RecursionError, msgspec.MsgspecError)
_get_layout = lru_cache(maxsize=16)(ObjectLayout)


def _list_paths(record: dict[str, Any], path: KeyPath = ()) -> Iterator[KeyPath]:
    for key, value in record.items():
        if isinstance(value, dict) and len(path) < MAX_NESTING:
            yield from _list_paths(value, (*path, key))
        else:
            yield *path, key


def _parse_line(line: str) -> dict[str, Any] | None:
    """Unlike msgspec, `json` accepts what Python programs write: NaN, Infinity and lone surrogates."""
    try:
        record = json.loads(line.lstrip("\ufeff"))
    except _DECODE_ERRORS:
        return None
    return record if isinstance(record, dict) else None


def _decode_line(layout: ObjectLayout, line: bytes) -> Any:
    try:
        return layout.decode(line)
    except _DECODE_ERRORS:
        return None if (members := _parse_line(line.decode())) is None else layout.convert_object(members)


@dataclass
class JsonLines:
    paths: list[KeyPath]
    header: list[str] | None
    width: int
    decimal: str | None = "."
    skip: int = 0
    list_dtypes: dict[int, pl.DataType] = field(default_factory=dict)  # by column index

    @classmethod
    def sniff(cls, text: str, name: str) -> JsonLines:
        """Take the columns from the first lines of `text`, the start of the file `name`."""
        records = filter(None, map(_parse_line, text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]))
        paths = list(dict.fromkeys(path for record in records for path in _list_paths(record)))
        if not paths:
            raise InputError(f"{name}: expected one whole JSON object on each line")
        return cls(paths, [convert_to_text(".".join(path)) for path in paths], check_width(name, len(paths)))

    def add_column(self, path: KeyPath, dtype: pl.DataType | None = None) -> int:
        """Return the index of the key `path`, which the first lines may lack. A list `dtype` keeps its arrays."""
        if path not in self.paths:
            self.paths.append(path)
        if isinstance(dtype, pl.List):
            self.list_dtypes[self.paths.index(path)] = dtype
        return self.paths.index(path)

    def parse(self, block: Block, selection: ColumnSelection) -> Iterator[Chunk]:
        """Yield one chunk for `block`."""
        layout = _get_layout(tuple(self.paths[column] for column in sorted(selection)))  # the file's order is fastest
        builders = {
            column: ColumnBuilder(self.list_dtypes.get(column, pl.Float64() if is_numeric else pl.String()))
            for column, is_numeric in selection.items()
        }
        line, malformed, blank_lines = block.line, [], []
        for lines in batched(io.BytesIO(block.data), _LINES_PER_BATCH, strict=False):
            try:
                records = list(map(layout.decode, lines))
            except _DECODE_ERRORS:
                records = []
                for number, content in enumerate(lines, line):
                    if (record := _decode_line(layout, content)) is not None:
                        records.append(record)
                    elif content.decode().strip():
                        malformed.append((number, "is not a whole JSON object"))
                    else:
                        blank_lines.append(number)
            line, values = line + len(lines), layout.extract_values(records)
            for column, builder in builders.items():
                builder.add_values(values.get(self.paths[column]), len(records))
        unused = np.array(blank_lines + [number for number, _ in malformed], np.int64) - block.line
        columns = {column: builder.build_column() for column, builder in builders.items()}
        skipped = +Counter({HEADER_OR_BLANK: len(blank_lines)})
        yield Chunk(columns, np.delete(np.arange(block.line, line), unused), malformed, skipped)

"""The interface that every reader implements."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError

MAX_COLUMNS = 20_000

# Maps the index of each column to read to whether it is expected to be numeric.
type ColumnSelection = Mapping[int, bool]


@dataclass
class Chunk:
    """Consecutive rows of a table. Each row is in exactly one of `lines`, `malformed` and `skipped`."""

    columns: dict[int, pl.Series]  # by column index; numeric where the reader parsed numbers, else strings
    lines: Array  # shape (record_count,): the line or row number of each record
    malformed: list[tuple[int, str]] = field(default_factory=list)  # line number and reason of each malformed row
    skipped: Counter[str] = field(default_factory=Counter)  # counts of rows that hold no record, by reason


class Table(Protocol):
    name: str
    header: Sequence[str] | None
    width: int
    decimal: str | None  # the decimal mark of numbers held as strings; None if the file does not determine it
    unit: str  # what `Chunk.lines` counts: "line" or "row"

    def read_chunks(self, selection: ColumnSelection, /) -> Iterator[Chunk]: ...


def check_width(name: str, width: int) -> int:
    """Return `width`, or raise an `InputError` for the source `name` if it exceeds `MAX_COLUMNS`."""
    if width > MAX_COLUMNS:
        raise InputError(f"{name}: {width:,} columns; the limit is {MAX_COLUMNS:,}")
    return width

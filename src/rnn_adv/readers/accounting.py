"""The outcome of each packet, line or row of the input: used, skipped for a stated reason, or unreadable."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.readers.table import Chunk, Table

_MAX_REASONS = 100  # reasons can quote the input, such as a record type
_OTHER_REASONS = "other reasons"


@dataclass(frozen=True, order=True)
class ParseError:
    """Why one record is unreadable."""

    line: int
    location: str  # such as "conn.log: line 7"
    reason: str
    field: str = ""

    def __str__(self) -> str:
        return f"{self.location}, field {self.field}: {self.reason}" if self.field else f"{self.location} {self.reason}"


@dataclass
class InputCounts:
    """Counts of one `unit` (packet, line, row or file) by outcome. They add up to what the input holds."""

    unit: str = "line"
    used: int = 0
    unreadable: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by reason

    @property
    def total(self) -> int:
        return self.used + self.unreadable + self.skipped.total()

    def add_counts(self, other: InputCounts) -> None:
        """Add `other`, which has the same unit. The number of distinct reasons stays bounded."""
        self.used += other.used
        self.unreadable += other.unreadable
        for reason, count in other.skipped.items():
            is_kept = reason in self.skipped or len(self.skipped) < _MAX_REASONS
            self.skipped[reason if is_kept else _OTHER_REASONS] += count

    def __str__(self) -> str:
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in self.skipped.most_common() if count)
        return (
            f"{self.total:,} {self.unit}(s): {self.used:,} used, {self.unreadable:,} unreadable, "
            f"{self.skipped.total():,} skipped{f' ({reasons})' if reasons else ''}"
        )


class CountsByUnit(dict[str, InputCounts]):
    """The counts of inputs of several kinds, such as logs and captures."""

    def add_counts(self, counts: InputCounts) -> None:
        self.setdefault(counts.unit, InputCounts(counts.unit)).add_counts(counts)

    def __str__(self) -> str:
        return ". ".join(map(str, self.values()))


def number_rows(
    table: Table, chunk: Chunk, field_errors: Mapping[int, tuple[str, str]], row_offset: int
) -> tuple[Array, dict[int, ParseError]]:
    """Return the row number of each of `chunk.lines`, and the chunk's parse errors by row number.

    Row numbers start at `row_offset + 1` and count unreadable records too. `field_errors` maps an index of
    `chunk.lines` to the name of a field and the reason why it is unreadable.
    """
    malformed_lines = np.array([line for line, _ in chunk.malformed], np.int64)
    rows = np.arange(row_offset + 1, row_offset + len(chunk.lines) + 1)
    if len(malformed_lines):
        rows += np.searchsorted(malformed_lines, chunk.lines)
    malformed_rows = row_offset + 1 + np.searchsorted(chunk.lines, malformed_lines) + np.arange(len(malformed_lines))

    def build_error(line: int, reason: str, field_name: str = "") -> ParseError:
        return ParseError(line, f"{table.name}: {table.unit} {line}", reason, field_name)

    errors = {
        int(rows[index]): build_error(int(chunk.lines[index]), reason, field_name)
        for index, (field_name, reason) in field_errors.items()
    }
    errors |= {
        row: build_error(*malformed) for row, malformed in zip(malformed_rows.tolist(), chunk.malformed, strict=True)
    }
    return rows, dict(sorted(errors.items()))

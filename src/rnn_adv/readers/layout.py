"""Locate the header and the first record among the leading rows of a file or worksheet."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rnn_adv.errors import InputError
from rnn_adv.readers.numbers import is_numeric_keyword
from rnn_adv.schema import normalize_name
from rnn_adv.text import looks_numeric

log = logging.getLogger(__name__)

SAMPLE_ROW_COUNT = 200
_MAX_HEADER_ROWS = 3  # groups, names and units
# What Power Query, Polars, pandas, R, Spark and QGIS put before the index of an unnamed column.
_PLACEHOLDER_PREFIXES = "column|col|field|unnamed|var|v|c|spalte|colonne|columna|coluna|colonna|kolom"

type NumberedRow = tuple[int, list[str]]  # line number and cells


@dataclass(frozen=True)
class Layout:
    header: list[str] | None
    width: int
    record_start: int  # index of the first record among the sampled rows
    title_count: int  # rows above it, other than the header


def has_column_names(header: Sequence[str] | None) -> bool:
    """Return whether `header` exists and is more than generated placeholders, such as `Column1` to `Column43`."""
    if not header:
        return False
    first = re.fullmatch(rf"({_PLACEHOLDER_PREFIXES})?([01])", normalize_name(header[0]))
    return first is None or any(
        normalize_name(name) != f"{first[1] or ''}{number}" for number, name in enumerate(header, int(first[2]))
    )


def detect_layout(rows: Sequence[NumberedRow]) -> Layout:
    """Find the layout of a table from its first non-blank `rows`, of which there must be at least one.

    Above a header, every narrow row is a title. Without a header, only narrow rows without numbers are: one with
    numbers may be a damaged record, which must be reported and not skipped.
    """
    width_counts = Counter(len(cells) for _, cells in rows)
    width = max(width_counts, key=lambda width: width_counts[width] * width)
    filled_counts = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    min_filled = min(width, max(filled_counts)) / 2
    wide_indices = [index for index, count in enumerate(filled_counts) if count > min_filled] or [0]
    wide_rows = [[cell.strip() for cell in rows[index][1]] for index in wide_indices]
    header_count = _count_header_rows(wide_rows)
    if not header_count:
        numeric_indices = (index for index, (_, cells) in enumerate(rows) if any(map(looks_numeric, cells)))
        record_start = min(next(numeric_indices, len(rows)), wide_indices[0])
        return Layout(None, width, record_start, record_start)
    # Among several header rows, such as groups, names and units, the names have the most distinct cells.
    header = max(wide_rows[:header_count], key=lambda cells: (has_column_names(cells), len(set(cells))))
    while len(header) > width and not header[-1]:
        header.pop()
    record_start = wide_indices[header_count - 1] + 1
    if record_start + 1 < len(rows) and _is_units_row(rows[record_start][1], rows[record_start + 1][1]):
        record_start += 1
    return Layout(None if _is_index_row(header) else header, len(header), record_start, record_start - 1)


def log_titles(name: str, layout: Layout) -> None:
    if layout.title_count:
        log.info("%s: skipped %d title row(s) above the records", name, layout.title_count)


def _is_index_row(cells: Sequence[str]) -> bool:
    """Return whether `cells` are the header that pandas writes for unnamed columns."""
    return len(cells) > 4 and list(cells) == [str(index) for index in range(len(cells))]


def _is_text(cell: str) -> bool:
    return not looks_numeric(cell) and not is_numeric_keyword(cell)


def _is_units_row(cells: Sequence[str], record: Sequence[str]) -> bool:
    """Return whether `cells` hold no number, and are empty wherever the next `record` has text."""
    text_indices = [index for index, cell in enumerate(record) if _is_text(cell)]
    is_aligned = len(cells) == len(record) > len(text_indices) > 0
    return is_aligned and not any(map(looks_numeric, cells)) and not any(cells[index].strip() for index in text_indices)


def _count_header_rows(rows: Sequence[Sequence[str]]) -> int:
    """Return how many of the leading `rows` describe the columns. A row that could be a record is never counted."""
    numeric_start = next(
        (index for index, cells in enumerate(rows) if any(map(looks_numeric, cells)) and not _is_index_row(cells)),
        len(rows),
    )
    if numeric_start == 0:
        return int(_has_names_above_numbers(rows))
    numeric_columns = {
        index
        for index, column in enumerate(zip(*rows[min(numeric_start, _MAX_HEADER_ROWS) :][:10], strict=False))
        if sum(map(looks_numeric, column)) > sum(map(_is_text, column))
    }

    def is_record(row_index: int) -> bool:
        cells, later_rows = rows[row_index], rows[row_index + 1 :]
        numeric_cells = [cell for index, cell in enumerate(cells) if index in numeric_columns]
        if numeric_cells and not any(map(_is_text, numeric_cells)) and not _is_index_row(cells):
            # The numbers are all blank. In the first row, a blank can also be the name of an index column.
            if row_index or all(numeric_cells):
                return True
        elif numeric_cells and not row_index:
            return False
        if not numeric_columns and later_rows.count(cells) > max(1, len(rows) // 10):  # too frequent for a header
            return True
        text_columns = [index for index, cell in enumerate(cells) if cell and index not in numeric_columns]
        recurring_count = sum(
            any(other[index : index + 1] == [cells[index]] for other in later_rows if other != cells)
            for index in text_columns
        )
        return 2 * recurring_count > len(text_columns)

    for row_index in range(numeric_start):
        follows_placeholders = row_index == 1 and not has_column_names(rows[0])
        if is_record(row_index) or (row_index and not numeric_columns and not follows_placeholders):
            return row_index
        if row_index == _MAX_HEADER_ROWS:  # so the rows below the first are records without numbers
            return 1
    return numeric_start


def _has_names_above_numbers(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the first row, which contains a number, still has names above most numeric columns."""
    is_numeric = [all(map(looks_numeric, column)) for column in zip(*rows[1:6], strict=False)]
    cells = [cell for cell, is_above_numbers in zip(rows[0], is_numeric, strict=False) if is_above_numbers]
    names = {cell for cell in cells if any(map(str.isalpha, cell)) and not looks_numeric(cell)}
    return 2 * len(names) > max(len(cells), 2)


def is_repeated_header(cells: Sequence[str], header: Sequence[str], location: str) -> bool:
    """Return whether `cells` repeat `header`, as in concatenated files.

    A header in another order would misassign every cell below it, so it is an `InputError` at `location`.
    """
    middle = len(cells) // 2
    if len(cells) != len(header) or looks_numeric(cells[middle]) > looks_numeric(header[middle]):
        return False
    actual, expected = list(map(normalize_name, cells)), list(map(normalize_name, header))
    if actual != expected and sorted(actual) == sorted(expected):
        raise InputError(f"{location} is a header with the columns in another order; give the parts as separate files")
    return actual == expected

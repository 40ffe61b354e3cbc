"""Write CSV whose cells neither a spreadsheet nor a terminal interprets."""

import io
import re
from typing import BinaryIO

import polars as pl

from rnn_adv import files
from rnn_adv.text import TERMINAL_CONTROLS, escape_terminal_controls, looks_numeric

_FORMULA_PREFIX = r"^[' ]*[-=+@\t\r]"


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text`. `loading.cells.normalize_cell` is the inverse."""
    return f"'{text}" if re.match(_FORMULA_PREFIX, text) and text != "-" and not looks_numeric(text) else text


def escape_cell(text: str) -> str:
    """Escape formulas and terminal controls. On reading, the result matches the same column, category or label."""
    return escape_formula(escape_terminal_controls(text))


def write_rows(frame: pl.DataFrame, stream: BinaryIO, header: bool = True) -> None:
    """Write `frame` to `stream` as UTF-8 CSV with escaped cells, and with its column names if `header` is true."""
    columns = []
    for column in frame:
        if isinstance(column.dtype, pl.Enum):
            names = pl.Series([escape_cell(name) for name in column.dtype.categories], dtype=pl.String)
            column = names.gather(column.to_physical()).alias(column.name)
        elif column.dtype == pl.String and column.null_count() < len(column):
            unsafe = column.filter(column.str.contains(_FORMULA_PREFIX) | column.str.contains(TERMINAL_CONTROLS))
            if len(unsafe):
                column = column.replace({text: escape_cell(text) for text in unsafe.unique()})
        columns.append(column.alias(escape_cell(column.name)))
    pl.DataFrame(columns).write_csv(buffer := io.BytesIO(), include_header=header)
    stream.write(buffer.getvalue())


def write_csv(frame: pl.DataFrame, path: files.PathLike) -> None:
    """Write `frame` to `path` atomically, as `write_rows` does."""
    with files.open_atomic(path) as stream:
        write_rows(frame, stream)

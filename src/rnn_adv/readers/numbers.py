"""Parse numbers as people and spreadsheets write them."""

import re
from collections.abc import Iterable

import polars as pl

from rnn_adv.text import looks_numeric

BLANKS = ("", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none", "(empty)")
_KEYWORDS = {"true": "1", "yes": "1", "t": "1", "false": "0", "no": "0", "f": "0", "∞": "inf"}


def is_numeric_keyword(cell: str) -> bool:
    """Return whether `cell` is a blank marker, a Boolean or infinity, which a numeric column may contain."""
    return cell.strip().lower() in (*BLANKS, "true", "false", "inf", "infinity")


def _build_grouping_pattern(group_marks: str, decimal: str = "") -> str:
    fraction = rf"(\{decimal}\d*)?" if decimal else ""
    return rf"^[-+]?[1-9]\d{{0,2}}([{group_marks}]\d{{3}})+{fraction}$"


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that `cells` determine, or None. `1,234` and `1.234` determine nothing."""
    marks = set()
    grouping_patterns = {mark: re.compile(_build_grouping_pattern(mark)) for mark in ".,"}
    for cell in filter(looks_numeric, {cell.strip() for cell in cells}):
        mark = max(".,", key=cell.rfind)
        if cell.count(mark) == 1 and not grouping_patterns[mark].match(cell):
            marks.add(mark)
    return marks.pop() if len(marks) == 1 else None


def convert_to_numbers(column: pl.Series, decimal: str | None) -> pl.Series:
    """Return `column` as Float64: NaN for a blank cell, and null for one that is not a number or is ambiguous.

    `decimal` is the file's decimal mark, or None if it is unknown.
    """
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        return column.cast(pl.Float64).fill_null(float("nan"))
    column = column.cast(pl.String)
    text = column
    if decimal == ",":  # a point then groups digits, so such a cell must not parse
        text = column.str.replace(".", "x", literal=True).str.replace(",", ".", literal=True)
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() == column.null_count():
        return numbers.fill_null(float("nan")) if numbers.has_nulls() else numbers
    others = column.filter(is_other := numbers.is_null()).fill_null("")
    distinct = others.unique()
    parsed = _parse_formatted_numbers(distinct, decimal).gather(others.cast(pl.Enum(distinct)).to_physical())
    return numbers.scatter(is_other.arg_true(), parsed)


def _parse_formatted_numbers(column: pl.Series, decimal: str | None) -> pl.Series:
    cell = pl.first()
    normalized = cell.str.normalize("NFKC").str.strip_chars().str.to_lowercase()
    group_marks = {".": " ',", ",": " '.", None: " '"}[decimal]
    is_grouped = cell.str.contains(_build_grouping_pattern(group_marks, decimal or "."))
    ungrouped = pl.when(is_grouped).then(cell.str.replace_all(f"[{group_marks}]", "")).otherwise(cell)
    if decimal == ",":
        ungrouped = ungrouped.str.replace(",", ".", literal=True)
    parsed = cell.replace({**_KEYWORDS, **dict.fromkeys(BLANKS, "nan")}).cast(pl.Float64, strict=False)
    # Accounting formats write a negative number in parentheses, or with a trailing minus sign.
    signed = normalized.str.replace("\u2212", "-").str.replace(r"^\((\d[\d.,' ]*)\)$|^(\d[\d.,' ]*)-$", "-${1}${2}")
    hexadecimal = cell.str.extract(r"^0x([0-9a-f]{1,13})$").str.to_integer(base=16, strict=False)
    return column.to_frame().select(signed).select(ungrouped).select(parsed.fill_null(hexadecimal)).to_series()

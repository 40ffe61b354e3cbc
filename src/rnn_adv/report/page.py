"""The parts of a report, independent of markup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Table:
    name: str  # the stem of its file names
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1  # the number of leading columns that hold text; -1 for all

    def is_text_column(self, index: int) -> bool:
        return self.text_column_count < 0 or index < self.text_column_count


@dataclass(frozen=True)
class Plot:
    name: str  # the stem of its file names
    caption: str
    draw: Callable[[Any], None]  # takes a Matplotlib figure
    size: tuple[float, float] = (9, 3.4)  # minimum width and height, in inches


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[str | Table | Plot]


@dataclass(frozen=True)
class Page:
    title: str
    lead: str
    sections: Sequence[Section]
    headlines: Sequence[tuple[str, str]] = ()  # pairs of a value and its description
    warnings: Sequence[str] = field(default_factory=list)


def get_mean(value: Any) -> float:
    """Return `value`, or its mean if it is a summary over seeds. None gives NaN."""
    value = value["mean"] if isinstance(value, dict) else value
    return float("nan") if value is None else float(value)


def get_std(value: Any) -> float:
    """Return the standard deviation of a summary over seeds, or 0 if `value` has none."""
    return (value.get("std") or 0.0) if isinstance(value, dict) else 0.0


def format_number(value: Any, digits: int = 1, scale: float = 1.0) -> str:
    """Format `scale` times `value` with `digits` decimals and any standard deviation, such as `79.4 ± 0.6`."""
    if value is None:
        return "n/a"
    has_std = isinstance(value, dict) and value["std"] is not None
    return f"{scale * get_mean(value):,.{digits}f}" + (f" ± {scale * get_std(value):.{digits}f}" if has_std else "")


def format_points(value: Any) -> str:
    """Format the fraction `value` in per cent, without the sign."""
    return format_number(value, 1, 100)

"""A field's kind, unit, range and scale."""

import math
import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal

from rnn_adv.errors import InputError
from rnn_adv.text import escape_terminal_controls

MAX_CATEGORIES = 10_000
_ESCAPED_CONTROL = re.compile(r"\\x(?:[0189][0-9a-f]|7f)")  # as `escape_terminal_controls` writes it


@lru_cache(maxsize=1 << 15)
def normalize_name(name: str) -> str:
    """Return a column name or label without its case, spacing, punctuation and control characters."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(filter(str.isalnum, _ESCAPED_CONTROL.sub("", folded))) or escape_terminal_controls(folded.strip())


def normalize_category(value: str) -> str:
    """Return a category without its case, outer spaces or final full stop. `6.0` equals `6`."""
    folded = unicodedata.normalize("NFKC", value).casefold().strip()
    try:
        return repr(float(folded))
    except ValueError:
        return escape_terminal_controls(folded.removesuffix(".") or folded)


@dataclass(frozen=True)
class Field:
    """One column of a record. `low`, `high`, `step` and `blank` are in raw units."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    name: str
    kind: Literal["number", "category"] = "number"
    low: float = 0.0
    high: float = math.inf
    step: float = 0.0  # values lie on multiples of this; 0 for any real number
    scale: Literal["linear", "log"] = "linear"
    unit: str = ""
    categories: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()  # other names of the column
    blank: float | None = None  # the value of an empty or NaN cell; None makes such a cell an error
    blank_markers: tuple[str, ...] = ()  # words in a numeric column that count as an empty cell
    infinite: bool = False  # whether Infinity is an ordinary value, read as `high`
    warms_up: bool = False  # a count of recent records, which is low at the start of every log

    def __post_init__(self) -> None:
        if not self.low <= self.high:
            raise InputError(f"field {self.name!r}: low ({self.low:g}) is above high ({self.high:g})")
        if not 0 <= self.step < math.inf:
            raise InputError(f"field {self.name!r}: step must be zero or positive")
        if self.infinite and not math.isfinite(self.high):
            raise InputError(f"field {self.name!r}: reading Infinity needs a finite high")
        if self.blank is not None and not math.isfinite(self.blank):
            raise InputError(f"field {self.name!r}: blank must be a finite number")
        if len(self.categories) > MAX_CATEGORIES:
            raise InputError(f"field {self.name!r} has more than {MAX_CATEGORIES:,} categories; is it an identifier?")
        if len(set(self.categories)) < len(self.categories):
            raise InputError(f"field {self.name!r} lists a category twice")

    @property
    def is_category(self) -> bool:
        return self.kind == "category"


Amount = partial(Field, scale="log")
Count = partial(Field, step=1.0, scale="log")
Flag = partial(Field, high=1.0, step=1.0)
Rate = partial(Field, high=1.0, step=0.01)
Category = partial(Field, kind="category")

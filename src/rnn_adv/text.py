"""Recognize, escape and format text that users read or write."""

import re

_NUMBER = re.compile(r"\s*[-+]?(\d[\d.,\s']*|[.,]\d+)([eE][-+]?\d+)?\s*")
# C0 and C1 control characters, without tab and the line ends, which CSV quotes.
TERMINAL_CONTROLS = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"


def looks_numeric(cell: str) -> bool:
    """Return whether `cell` is a number, with any decimal mark and digit grouping."""
    return len(cell) < 100 and _NUMBER.fullmatch(cell) is not None


def escape_control_characters(text: str) -> str:
    """Replace every non-printable character of `text` with its Python escape sequence."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_terminal_controls(text: str) -> str:
    """Escape only `TERMINAL_CONTROLS`, for data files whose other characters must be preserved."""
    return text if text.isprintable() else re.sub(TERMINAL_CONTROLS, lambda match: ascii(match[0])[1:-1], text)


def format_percent(fraction: float | None, digits: int = 1) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:.{digits}f}%"

"""Errors in user input. The command line prints them as one line and exits with status 2."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from types import ModuleType

# Keep in step with the `python_version` markers in pyproject.toml.
MODULES_WITHOUT_BUILD = ("nfstream", "onnxruntime") if sys.version_info >= (3, 15) else ()


class InputError(ValueError):
    """A file, model, threat or option is wrong; the message says which, and where."""


def build_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a misspelled `name`, with the closest of the `known` names or the list of them."""
    by_lower = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1)
    hint = f"did you mean {by_lower[close[0]]!r}?" if close else f"choose from {format_names(by_lower.values(), 12)}"
    return InputError(f"unknown {kind} {name!r}; {hint}")


def format_names(names: Iterable[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names` with commas, and count the remainder."""
    names = list(names)
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an `InputError` that names the `extra` and the Python version that provide it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        advice = f"install rnn-adv with its {extra!r} extra (in a clone: pip install '.[{extra}]')"
        if module in MODULES_WITHOUT_BUILD:
            advice = f"it has no build for Python 3.{sys.version_info.minor}; use Python 3.14, and {advice}"
        raise InputError(f"this needs {module}: {advice}") from None

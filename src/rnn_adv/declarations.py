"""Read the TOML files that declare a schema or a threat."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rnn_adv.errors import InputError
from rnn_adv.files import PathLike

MAX_BYTES = 16 << 20


def read_toml(path: PathLike) -> dict[str, Any]:
    """Parse the file at `path`. Any failure is an `InputError` that names the file."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise InputError("larger than the limit of 16 MiB")
        return tomllib.loads(text)
    except UnicodeError:
        raise InputError(f"{path}: this is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def format_validation_error(error: ValidationError) -> str:
    """Return the first of Pydantic's errors as one line: the dotted key and the reason."""
    details = error.errors()[0]
    key = ".".join(map(str, details["loc"]))
    is_unknown_key = details["type"] in ("extra_forbidden", "unexpected_keyword_argument")
    reason = "no such setting" if is_unknown_key else details["msg"].removeprefix("Value error, ")
    return f"{key}: {reason}" if key else reason

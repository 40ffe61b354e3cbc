"""One rule for all commands: an output never replaces an input, nor an existing file of another kind."""

import csv
import hashlib
import io
import json
import os
import re
import stat
import sys
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rnn_adv.errors import InputError
from rnn_adv.files import PathLike, is_stream, open_atomic

if TYPE_CHECKING:
    import polars as pl

_HEAD_BYTES = 1 << 20
_DIGEST_ATTRIBUTE = "user.rnn-adv.hold-out"


@dataclass(frozen=True)
class OutputKind:
    """`matches` tells whether an existing file is of this kind. If it raises an exception, the file is not."""

    description: str
    matches: Callable[[Path], bool]


def read_head(path: Path) -> bytes:
    """Return the first MiB of the file."""
    with open(path, "rb") as stream:
        return stream.read(_HEAD_BYTES)


def _read_first_line(path: Path) -> str:
    return read_head(path).partition(b"\n")[0].decode("utf-8-sig").rstrip()


def _read_column_names(path: Path) -> set[str]:
    return set(next(csv.reader([_read_first_line(path)])))


def _has_metadata(pattern: bytes, path: Path) -> bool:
    """Match the start of a safetensors file, so that a damaged one is still of its kind."""
    return re.match(rb'.{4}\0{4}\{"__metadata__":\{.*?' + pattern, read_head(path), re.DOTALL) is not None


def _is_alert_file(path: Path) -> bool:
    line = _read_first_line(path)
    if line.startswith("{"):
        return "rnn_adv" in json.loads(line)
    if line.startswith("<"):
        return b'<meta name="generator" content="rnn-adv incidents">' in read_head(path)
    if re.fullmatch(r"(\S+( \S+)*  +){3,}why", line):  # --format table
        return True
    names = _read_column_names(path)
    return names >= {"row", "prediction", "score", "alert"} or names >= {"behavior", "priority", "src_ip"}


def _is_attack_file(path: Path) -> bool:
    names = {name.removesuffix("_of_attack") for name in _read_column_names(path)}
    return names >= {"row", "status", "l0", "l2", "linf"}


def _is_schema_file(path: Path) -> bool:
    fields = tomllib.loads(read_head(path).decode("utf-8-sig"))["fields"]
    return isinstance(fields, list) and all("name" in field for field in fields)


MODEL = OutputKind("an rnn-adv model", partial(_has_metadata, rb'"rnn-adv":"\{(?!\\"format\\": 1, \\"log\\")'))
BASELINE = OutputKind("a model's baseline", partial(_has_metadata, rb'"rnn-adv-baseline":'))
CHECKPOINT = OutputKind("a checkpoint", lambda path: True)  # it is read, and so verified, before it is replaced
ALERTS = OutputKind("an output of detect", _is_alert_file)
ATTACK_RECORDS = OutputKind("an output of attack", _is_attack_file)
SCHEMA = OutputKind("a schema", _is_schema_file)
HOLD_OUT = OutputKind("a table", lambda path: bool(_read_column_names(path)))  # `check_hold_out` decides
# Protobuf fields 1 and 2 of a ModelProto: ir_version and producer_name.
ONNX = OutputKind("an ONNX export of rnn-adv", lambda path: read_head(path)[2:].startswith(b"\x12\x07rnn-adv"))
_REPORT_FILE = OutputKind("part of a report", lambda path: True)  # `check_report_directory` decides


def _get_file_id(source: PathLike | int) -> tuple[int, int] | None:
    """Return the device and inode of a regular file, given its path or descriptor."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(source)).st_mode):
            return status.st_dev, status.st_ino
    return None


def _check_writable(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a directory; name an output file")
    if path.is_block_device():
        raise InputError(f"{path} is a block device; name an output file")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{path} is not writable")
    directory = next(parent for parent in path.resolve().parents if parent.exists())
    if not directory.is_dir():
        raise InputError(f"cannot write {path}: {directory} is not a directory")
    if not path.exists() and not os.access(directory, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: output directory {directory} is not writable")


def _check_kind(path: Path, kind: OutputKind) -> None:
    if not path.is_file() or path.stat().st_size == 0:
        return
    with suppress(ValueError, LookupError, TypeError, RecursionError, csv.Error):
        if kind.matches(path):
            return
    raise InputError(f"{path} exists and is not {kind.description}; name another output, or delete it first")


def check_outputs(*outputs: tuple[Path | None, OutputKind], inputs: Iterable[PathLike | None] = ()) -> None:
    """Raise `InputError` if an output cannot be written, or would replace an input, another output or another kind.

    `outputs` are all the (path, kind) pairs of a command, and `inputs` all that it reads; `-` is standard input.
    Paths that are None, and inputs that are not files (such as the name of a built-in threat), are skipped.
    """
    input_ids = {_get_file_id(0 if source == "-" else source) for source in inputs if source} - {None}
    with suppress(OSError):  # standard output may have no descriptor
        if _get_file_id(sys.stdout.fileno()) in input_ids:
            raise InputError("standard output is redirected to an input file; name another output")
    checked: dict[Path, Path] = {}
    for path, kind in outputs:
        if path is None or path.is_char_device() or path.is_fifo():
            continue
        _check_writable(path)
        file_id, target = _get_file_id(path), path.resolve()
        if file_id in input_ids:
            raise InputError(f"{path} is also an input; name another output")
        for other_target, other in checked.items():
            is_nested = target.is_relative_to(other_target) or other_target.is_relative_to(target)
            if is_nested or (file_id and file_id == _get_file_id(other)):
                raise InputError(f"the outputs {other} and {path} would replace each other; give each its own name")
        if not is_stream(path):
            _check_kind(path, kind)
        checked[target] = path


def check_output_directory(directory: Path, kind: str, inputs: Iterable[PathLike | None] = ()) -> None:
    """Apply `check_outputs` to the files of a report. `kind` is `audit` or the name of a study."""
    from rnn_adv.report.directory import check_report_directory

    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    check_outputs(*((path, _REPORT_FILE) for path in check_report_directory(directory, kind)), inputs=inputs)


def _format_csv(table: pl.DataFrame) -> bytes:
    from rnn_adv.csv_output import write_rows

    write_rows(table, buffer := io.BytesIO())
    return buffer.getvalue()


def check_hold_out(path: Path, get_input_table: Callable[[], pl.DataFrame]) -> None:
    """Raise `InputError` unless `path` is new, is as `write_hold_out` left it, or holds only rows of the input.

    Held-out records look like any other table, so the content alone cannot tell them from a user's test set.
    """
    if not path.is_file():
        return
    content = path.read_bytes()
    with suppress(OSError, AttributeError):
        if os.getxattr(path, _DIGEST_ATTRIBUTE) == hashlib.sha256(content).digest():
            return
    if content and not set(content.splitlines()) <= set(_format_csv(get_input_table()).splitlines()):
        raise InputError(f"{path} exists and is not an output of --hold-out; name another output, or delete it first")


def write_hold_out(table: pl.DataFrame, path: Path) -> None:
    """Write `table` as CSV, with its digest in an extended attribute where the file system has them."""
    content = _format_csv(table)
    with open_atomic(path) as stream:
        stream.write(content)
        with suppress(OSError, AttributeError):
            os.setxattr(stream.fileno(), _DIGEST_ATTRIBUTE, hashlib.sha256(content).digest())

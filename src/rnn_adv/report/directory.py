"""The output directory of an audit or a study. It holds the files of one run, beside any of the user's own."""

import base64
import csv
import hashlib
import html
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rnn_adv import files
from rnn_adv.errors import InputError

MANIFEST_NAME = ".rnn-adv-manifest.json"
_REPORT_NAMES = ("results.json", "report.html")
_AUDIT_NAMES = ("verdicts.csv", "evasions.csv")


@dataclass
class _PreviousRun:
    """File names are relative to the directory."""

    kind: str = ""  # the key of that name in results.json
    replaceable: set[str] = field(default_factory=set)
    deletable: set[str] = field(default_factory=set)  # unchanged since the run wrote them


def _list_names(directory: Path) -> list[str]:
    paths = (path for pattern in ("*", "plots/*", "tables/*") for path in directory.glob(pattern))
    return [path.relative_to(directory).as_posix() for path in paths if path.is_file()]


def _list_fixed_names(kind: str) -> tuple[str, ...]:
    return _REPORT_NAMES + _AUDIT_NAMES * (kind == "audit")


def _is_shown_in_page(path: Path, page: str) -> bool:
    """Return whether `path` is a plot (SVG and PNG) or a table (CSV and LaTeX) that the report `page` embeds."""
    with suppress(OSError, ValueError, csv.Error):
        if path.suffix in (".svg", ".png") and path.with_suffix(".png").exists():
            return f'base64,{base64.b64encode(path.with_suffix(".svg").read_bytes()).decode()}"' in page
        if path.suffix in (".csv", ".tex") and path.with_suffix(".tex").read_text().startswith(r"\begin{tabular}"):
            with open(path.with_suffix(".csv"), newline="") as stream:
                cells = {cell.lstrip("'") for row in csv.reader(stream) for cell in row}
            return cells <= {html.unescape(cell).lstrip("'") for cell in re.findall(r"<t[hd]\b[^>]*>([^<]*)", page)}
    return False


def _read_previous_run(directory: Path) -> _PreviousRun:
    names = _list_names(directory)
    with suppress(OSError, ValueError, LookupError, TypeError):
        manifest = json.loads((directory / MANIFEST_NAME).read_bytes())
        digests = {name: manifest["sha256"][name] for name in names if name in manifest["sha256"]}
        unchanged = {name for name in digests if _compute_digest((directory / name).read_bytes()) == digests[name]}
        return _PreviousRun(manifest["kind"], set(digests), unchanged)
    # Release 0.1.0 wrote no manifest, and `cp DIR/*` omits it.
    with suppress(OSError, ValueError, LookupError, TypeError):
        results = json.loads((directory / "results.json").read_bytes())
        page = (directory / "report.html").read_text()
        if results.keys() & {"threat", "runs"} and 'class="headlines"' in page:
            nested_names = {name for name in names if "/" in name}
            embedded = {name for name in nested_names if _is_shown_in_page(directory / name, page)}
            return _PreviousRun(results["kind"], {*_list_fixed_names(results["kind"]), *nested_names}, embedded)
    return _PreviousRun()


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _check_replaceable(directory: Path, kind: str, names: Iterable[str], previous: _PreviousRun) -> None:
    if previous.replaceable and (previous.kind == "audit") != (kind == "audit"):
        raise InputError(f"{directory} holds the results of {previous.kind!r}, not {kind!r}; name another directory")
    for name in names:
        path = directory / name
        if path.exists() and name not in previous.replaceable and not (path.is_file() and path.stat().st_size == 0):
            raise InputError(f"{path} exists and is not part of an earlier report; move it, or name another directory")


def check_report_directory(directory: Path, kind: str) -> list[Path]:
    """Raise `InputError` if a report of `kind` (`audit`, or a study's name) would replace a file of the user's.

    Return the paths that the report is known to write or delete.
    """
    previous = _read_previous_run(directory)
    _check_replaceable(directory, kind, _list_fixed_names(kind), previous)
    return [directory / name for name in sorted({*_list_fixed_names(kind), *previous.replaceable})]


def write_report_directory(directory: files.PathLike, kind: str, contents: Mapping[str, bytes]) -> None:
    """Write all `contents`, keyed by relative path, or none, and delete the other files of the previous report.

    `kind` is `audit` or a study's name. Files that the user added, and stale files that the user edited, stay.
    """
    directory = Path(directory)
    previous = _read_previous_run(directory)
    _check_replaceable(directory, kind, contents, previous)
    manifest = {"kind": kind, "sha256": {name: _compute_digest(content) for name, content in contents.items()}}
    with files.commit_together():
        for name in previous.deletable - contents.keys():
            files.delete_file(directory / name)
        files.write_atomic(directory / MANIFEST_NAME, json.dumps(manifest, indent=1))
        for name, content in contents.items():
            files.write_atomic(directory / name, content)

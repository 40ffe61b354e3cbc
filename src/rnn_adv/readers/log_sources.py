"""Which files belong to a followed path. Names only select the candidates; content identifies a log."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import lru_cache
from pathlib import Path

_CLOCK = r"\d\d[:_-]\d\d[:_-]\d\d"
_DATE = re.compile(
    rf"[._-]?(?<!\d)((19|20)\d\d[-_.]?[01]\d([-_.]?[0-3]\d)?([-_T:]?\d\d)*|1\d{{9}}|{_CLOCK}(-{_CLOCK})?)(?!\d)"
)
_DATED_DIRECTORY = re.compile(r"\d{4}-\d\d-\d\d")
_THREAD = re.compile(r"\.\d+(?=\.json)")  # Suricata's `threaded: yes` writes eve.1.json, eve.2.json, ...
_ROTATION_SUFFIX = re.compile(r"(?:(\.(?:log|json|jsonl|ndjson|csv|tsv|txt))[._-].*|(?:\.(?:\d+|gz|zst|xz|bz2))+)$")
_ZEEK_LIVE_DIRECTORY = "current"


@dataclass(frozen=True)
class Candidate:
    """A file that may hold a followed log."""

    path: str
    series: str  # shared by a log and the logs that replace it
    is_archive: bool  # its name says that it was rotated
    is_requested: bool  # to be read from its first line even if it is older than the first start

    def get_age_key(self) -> tuple[bool, bool, str]:
        """Return a key that is greatest for the file of a series that the sensor writes now."""
        return not self.is_archive, not _get_date(os.path.basename(self.path)), self.path


def _remove_date(name: str) -> str:
    return _DATE.sub("", name)


def _get_date(name: str) -> str:
    return "".join(match[1] for match in _DATE.finditer(name))


def _remove_rotation_suffix(name: str) -> str:
    return _ROTATION_SUFFIX.sub(r"\1", name)


@lru_cache(maxsize=1 << 14)
def _get_base_name(name: str) -> str:
    """Return `eve.1.json` for `eve-2026-01-01.1.json.2.gz`."""
    return _remove_date(_remove_rotation_suffix(name))


def _list_names(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError, NotADirectoryError:  # during a rotation, or while the sensor is stopped
        return []


class LogSource:
    """A path given to `--follow`: a directory, or a file with its rotated, dated and per-thread siblings."""

    def __init__(self, argument: str) -> None:
        self.argument = argument
        if "%" in argument and not os.path.exists(argument):  # a name from suricata.yaml: every date is later
            argument = time.strftime(argument.replace("%s", "1000000000"), time.gmtime(0))
        # Not resolved: Zeek's `current` is a symlink into the spool, and its archives lie beside the link.
        self.path = Path(os.path.abspath(argument))
        self.is_directory = self.path.is_dir()
        self.directory = self.path if self.is_directory else self.path.parent
        self._has_dated_siblings = self.has_zeek_archive or (
            not self.is_directory and _DATED_DIRECTORY.fullmatch(self.directory.name) is not None
        )
        self._family = "" if self.is_directory else _THREAD.sub("", _get_base_name(self.path.name))
        stem, dot, extension = self._family.partition(".")
        self._pattern = re.compile(rf"{re.escape(stem)}([._-]\d|{re.escape(dot + extension)}($|[._-]))")
        self._root = self.directory.parent / "*" if self._has_dated_siblings else self.directory
        self.key = str(self._root / self._family)  # the same for each date and thread of a name
        self._dates: list[str] = []
        # Dated directories before this one are read or skipped, and no longer listed.
        self.first_date = self.directory.name if _DATED_DIRECTORY.fullmatch(self.directory.name) else ""

    def get_shape(self) -> tuple[str, str, bool]:
        """Return what the names of different dates have in common."""
        return self.key, _remove_date(self.path.name), bool(_get_date(self.path.name))

    def overlaps(self, key: str) -> bool:
        """Return whether the source with that `key` contains this one, or lies within it."""
        return Path(self.key).is_relative_to(key) or Path(key).is_relative_to(self.key.removesuffix("/*"))

    @property
    def has_zeek_archive(self) -> bool:
        return self.directory.name == _ZEEK_LIVE_DIRECTORY

    def list_dates(self) -> None:
        """List the dated directories beside this source's own."""
        names = _list_names(self.directory.parent) if self._has_dated_siblings else []
        self._dates = sorted(name for name in names if _DATED_DIRECTORY.fullmatch(name) and name >= self.first_date)

    def drop_old_dates(self) -> None:
        """List only the two latest dated directories from now on, and any that lie in the future."""
        tomorrow = str(date.today() + timedelta(days=1))
        with suppress(IndexError):
            self.first_date = [name for name in self._dates if name <= tomorrow][-2]

    def list_candidates(self) -> Iterator[Candidate]:
        """Yield the files that exist now. Raise `OSError` if a directory exists but cannot be listed."""
        if self.is_directory:
            yield from self._walk_directory(self.directory, self._root, set())
        else:
            yield from self._match_names(self.directory)
        self.list_dates()
        for name in self._dates:
            directory = self.directory.parent / name
            if self.has_zeek_archive:
                found = self._walk_directory(directory, self._root, set()) if self.is_directory else None
                for candidate in found or self._match_names(directory):
                    yield Candidate(candidate.path, candidate.series, is_archive=True, is_requested=False)
            elif directory != self.directory:
                yield from self._match_names(directory)

    def _walk_directory(self, directory: Path, series_root: Path, visited: set[str]) -> Iterator[Candidate]:
        if (real_path := os.path.realpath(directory)) in visited:
            return
        visited.add(real_path)
        for name in _list_names(directory):
            if name.startswith("."):
                continue
            if not os.path.isdir(path := os.path.join(directory, name)):
                is_archive = name != _remove_rotation_suffix(name)
                yield Candidate(path, os.path.join(series_root, _get_base_name(name)), is_archive, is_requested=True)
            elif os.access(path, os.R_OK) or name != "lost+found":
                is_same_series = name == _ZEEK_LIVE_DIRECTORY or _DATED_DIRECTORY.fullmatch(name)
                yield from self._walk_directory(Path(path), series_root / ("" if is_same_series else name), visited)

    def _match_names(self, directory: Path) -> Iterator[Candidate]:
        named, names = self.path.name, _list_names(directory)
        # Beside a live eve.json, eve.1.json is logrotate's archive and not a thread's log.
        has_threads = _THREAD.search(named) is not None or self._family not in names
        for name in names:
            if not self._pattern.match(name) and not self._pattern.match(_remove_date(name)):
                continue
            base_name = _get_base_name(name) if has_threads and _THREAD.search(name) else self._family
            is_live = name == named or (
                _remove_date(name) == base_name and bool(_get_date(name)) == bool(_get_date(named))
            )
            is_requested = is_live and _get_date(name) >= _get_date(named)
            series = os.path.join(self._root, base_name)
            yield Candidate(os.path.join(directory, name), series, not is_live, is_requested)


def create_sources(arguments: list[str]) -> list[LogSource]:
    """Return a source for each argument, except for later dates of a name, which the earliest includes."""
    by_shape: dict[tuple[str, str, bool], LogSource] = {}
    for source in sorted(map(LogSource, arguments), key=lambda source: source.path):
        by_shape.setdefault(source.get_shape(), source)
    return list(by_shape.values())

"""Which files to read for the files and directories that a user names, and in which order."""

import io
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from rnn_adv.errors import InputError
from rnn_adv.readers.capture import MAGICS, CaptureTable
from rnn_adv.readers.compression import READ_ERRORS
from rnn_adv.readers.opening import STANDARD_INPUT, detect_syntax, is_path, list_sources, open_binary, open_table
from rnn_adv.readers.table import Table
from rnn_adv.readers.text import Block, TextTable, normalize_lines
from rnn_adv.readers.zeek import ZeekLog
from rnn_adv.sensors.events import Events
from rnn_adv.sensors.logs import identify_log_format, read_log_batches
from rnn_adv.sensors.zeek import is_event_section

MAX_FILES = 1_000_000
_HEAD_BYTES = 1 << 16
_HEAD_LINES = 100
# Files in a sensor's log directory that hold no events, and do not all show that by their content.
_AUXILIARY_NAME = re.compile(
    r"(conn[-_]summary|stderr|stdout|prof|loaded_scripts|packet_filter|capture_loss|stats|reporter|broker|cluster"
    r"|telemetry\w*|known_\w+|software|x509|ocsp|pe|files|weird\w*|notice\w*|analyzer\w*|print|config|fast|suricata"
    r"|suricata-start|keyword_perf|rule_perf|packet_stats)([._-][\d:._-]*)?\.log\b.*|.*\.(checkpoint|model|baseline)"
)
_SENSOR_FIELD = re.compile(rb'(?i)orig.?h|"event_type"|"ts"|#fields')
# A file with such a name is reported, not skipped, if its content is not recognized.
_SENSOR_NAME = re.compile(r"(?i)(?<![a-z])(conn|dns|ssl|eve)(?![a-z]).*\.(log|json)|\.p?cap(ng)?\d*\b")


@dataclass(frozen=True)
class SourceList:
    sources: list[Any]  # paths, or records in memory
    skipped: Counter[str] = field(default_factory=Counter)  # files, by reason


@dataclass(frozen=True)
class _FileProbe:
    """What the first bytes of a file show."""

    path: str
    is_sensor: bool = False
    skip_reason: str | None = None  # applies only beside a sensor's log
    start_time: float = 0.0  # seconds since 1970
    identity: str = ""  # the same for all copies of a log, such as its first record


def _walk_directory(directory: str) -> Iterator[str]:
    """Yield the files below `directory` in name order, without hidden ones. Each linked directory is entered once."""

    def raise_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    visited = {os.path.realpath(directory)}
    for parent, directories, names in os.walk(directory, onerror=raise_error, followlinks=True):
        targets = {os.path.realpath(os.path.join(parent, name)): name for name in directories if name[0] != "."}
        directories[:] = sorted(name for target, name in targets.items() if target not in visited)
        visited.update(targets)
        paths = (os.path.join(parent, name) for name in sorted(names) if name[0] != ".")
        yield from (path for path in paths if os.path.isfile(path) or not os.path.exists(path))  # no pipe or socket


def _find_start_time(events: Events) -> float:
    """Return the latest time among the first `events`. The earliest may be that of a connection opened days before."""
    seconds = pl.col("time").dt.epoch("us") / 1e6
    times = [frame.head(_HEAD_LINES).select(seconds) for frame in (events.connections, events.dns, events.tls)]
    times.append(events.open_connections.head(_HEAD_LINES).select(seconds + pl.col("duration")))
    return pl.concat(times).to_numpy().max(initial=0)


def _read_head(path: str) -> bytes:
    """Return the first bytes of `path`, decompressed. An error is raised only if there are none before it."""
    head = b""
    try:
        with open_binary(path) as stream:
            while len(head) < _HEAD_BYTES and (data := stream.read1(_HEAD_BYTES - len(head))):
                head += data
    except READ_ERRORS:
        if not head:
            raise
    return head


def _probe_content(probe: _FileProbe, head: bytes) -> _FileProbe:
    """Return `probe` with what `head` shows. Content that is damaged may raise an `InputError`."""
    if head.startswith(MAGICS):
        first_block = None
        with suppress(InputError):
            first_block = next(CaptureTable(probe.path, io.BytesIO(head)).read_blocks(), None)
        start_time = first_block.times[0] / 1e6 if first_block else 0.0
        return replace(probe, is_sensor=True, start_time=start_time, identity=str(start_time))
    if head.startswith((b"PAR1", b"PK\x03\x04")):
        with open_table(probe.path) as table:
            return _probe_table(probe, table, str(zlib.crc32(head)))
    if not _SENSOR_FIELD.search(head):
        return probe
    lines = normalize_lines(head[: head.rfind(b"\n") + 1] or head).decode().rstrip("\n").split("\n")[:_HEAD_LINES]
    text = "\n".join(lines) + "\n"
    syntax = detect_syntax(text, probe.path)
    if isinstance(syntax, ZeekLog) and (log_type := syntax.first_path):
        # Under another name, the file may be a concatenation of several logs.
        is_single_log = os.path.basename(probe.path).startswith(f"{log_type}.")
        if is_single_log and not is_event_section(log_type, syntax.header or ()):
            return replace(probe, skip_reason=f"{log_type[:40]} logs")
    first_record = next((line for line in lines[syntax.skip :] if line.strip() and line[0] != "#"), text)
    return _probe_table(probe, TextTable(probe.path, syntax, Block(text.encode(), 1), iter(())), first_record[:1000])


def _probe_table(probe: _FileProbe, table: Table, identity: str) -> _FileProbe:
    if (log_format := identify_log_format(table)) is None:
        return probe
    start_time = 0.0
    with suppress(InputError):
        start_time = _find_start_time(next(read_log_batches(table, log_format)).events)
    return replace(probe, is_sensor=True, start_time=start_time, identity=identity)


def _probe_file(path: str, is_named: bool) -> _FileProbe:
    """Never raise: a file that has no `skip_reason` is opened later, which reports its errors."""
    probe, name = _FileProbe(path), os.path.basename(path)
    if not os.path.isfile(path):  # a pipe can be read only once
        return probe
    try:
        head = _read_head(path)
    except READ_ERRORS:
        return probe
    with suppress(InputError):
        probe = _probe_content(probe, head)
    if probe.is_sensor or probe.skip_reason:
        return probe
    if not head and not is_named:
        return replace(probe, skip_reason="empty")
    is_other = _AUXILIARY_NAME.fullmatch(name) or not (is_named or _SENSOR_NAME.search(name))
    return replace(probe, skip_reason="other files" if is_other else None)


def is_event_log(path: str) -> bool:
    """Return whether the start of the file `path` shows a capture, or a log that may hold connections, DNS or TLS."""
    return _probe_file(path, is_named=False).is_sensor


def _is_prefix_of(path: str, other_path: str) -> bool:
    """Return whether the decompressed content of `other_path` starts with all of that of `path`."""
    if os.path.samefile(path, other_path):
        return True
    try:
        with open_binary(path) as stream, open_binary(other_path) as other_stream:
            while data := stream.read(1 << 20):
                if other_stream.read(len(data)) != data:
                    return False
    except READ_ERRORS:
        return False
    return True


def _drop_duplicates(probes: list[_FileProbe]) -> list[_FileProbe]:
    """Drop each log whose content is in another: the same file, a copy, a compressed copy or an earlier snapshot."""
    by_identity: dict[str, list[_FileProbe]] = {}
    for probe in probes:
        kept = by_identity.setdefault(probe.identity, [])
        if not any(_is_prefix_of(probe.path, other.path) for other in kept):
            kept[:] = [*(other for other in kept if not _is_prefix_of(other.path, probe.path)), probe]
    return [probe for kept in by_identity.values() for probe in kept]


def find_sources(data: Any) -> SourceList:
    """Return the sources to read for `data`: paths of files and directories, or records in memory.

    Sensors' logs come in time order, each once, and the other files of their directories are skipped. Tables keep
    the order in which they are named.
    """
    named = list_sources(data)
    if not is_path(named[0]):
        return SourceList(named)
    files: list[tuple[str, bool]] = []
    for path in map(os.fspath, named):
        if path == STANDARD_INPUT or not os.path.isdir(path):
            files.append((path, True))
            continue
        file_count = len(files)
        for found in _walk_directory(path):
            files.append((found, False))
            if len(files) > MAX_FILES:
                raise InputError(f"{path}: more than the limit of {MAX_FILES:,} files")
        if all(os.path.isfile(found) and not os.path.getsize(found) for found, _ in files[file_count:]):
            raise InputError(f"{path}: the directory holds no files, or only empty ones")
    if len(files) == 1:
        return SourceList([files[0][0]])
    probes = [_probe_file(path, is_named) for path, is_named in files]
    logs = sorted((probe for probe in probes if probe.is_sensor), key=lambda probe: (probe.start_time, probe.path))
    if not logs:
        return SourceList([probe.path for probe in probes])
    distinct_logs = sorted(_drop_duplicates(logs), key=lambda probe: (probe.start_time, probe.path))
    others = [probe for probe in probes if not probe.is_sensor and not probe.skip_reason]
    skipped = Counter(probe.skip_reason for probe in probes if probe.skip_reason)
    skipped["duplicate"] = len(logs) - len(distinct_logs)
    return SourceList([probe.path for probe in (*distinct_logs, *others)], +skipped)

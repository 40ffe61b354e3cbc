"""Score logs as they grow, and keep a checkpoint from which a restart skips nothing."""

import logging
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from rnn_adv.alerts.allow_list import AllowList
from rnn_adv.alerts.indicators import Indicators
from rnn_adv.datasets import FLOWS
from rnn_adv.detector.detector import Detector
from rnn_adv.errors import InputError, format_names
from rnn_adv.loading.records import RecordLoader
from rnn_adv.monitoring.appender import Appender
from rnn_adv.monitoring.checkpoint import Checkpoint, load_checkpoint, report_damage, save_checkpoint
from rnn_adv.monitoring.chunk_parser import ChunkParser
from rnn_adv.monitoring.legacy_checkpoint import migrate_position, replay_recent_lines
from rnn_adv.monitoring.pipeline import Pipeline
from rnn_adv.monitoring.signals import Requests
from rnn_adv.readers.accounting import InputCounts
from rnn_adv.readers.log_index import IndexState, LogIndex
from rnn_adv.readers.log_sources import LogSource, create_sources
from rnn_adv.readers.opening import STANDARD_INPUT
from rnn_adv.readers.tail import LogChunk, LogTailer, StreamTailer
from rnn_adv.readers.zeek import HEADER_OR_BLANK
from rnn_adv.sensors.reading import check_input_used

log = logging.getLogger(__name__)

type Configuration = tuple[Detector, AllowList | None, Indicators | None]

# In seconds.
POLL_INTERVAL = 0.1
NEW_ALERT_INTERVAL = 0.3
UPDATE_INTERVAL = 60.0
BACKLOG_UPDATE_INTERVAL = 600.0  # an incident that is written in mid-backlog may rest on part of the evidence
CHECKPOINT_INTERVAL = 2.0
DRAIN_TIMEOUT = 2.0

_CHECKPOINT_COST_FACTOR = 20  # checkpoints take at most a twentieth of the time
_MAX_REPORTED_PATHS = 1000
_MAX_TABLE_LINES = 8192
_EVENT_LOG_NAME = re.compile(r"(conn|dns|ssl|eve)(\.\d+)?\.(log|json)")
_REPEATABLE = {"repeatable": True}


class Follower:
    """Feeds `pipeline` from the files and directories `names`, or from standard input for `["-"]`.

    It continues from the checkpoint at `checkpoint_path`, if there is one.
    """

    def __init__(
        self, names: list[str], loader: RecordLoader, pipeline: Pipeline, checkpoint_path: Path | None = None
    ) -> None:
        self._pipeline, self._checkpoint_path = pipeline, checkpoint_path
        self._output = stream if isinstance(stream := pipeline.writer.stream, Appender) else None
        self._reported_paths: set[str] = set()
        self._name = "standard input" if names == [STANDARD_INPUT] else format_names(names)
        self._is_input_checked = False
        self._index: LogIndex | None = None
        self._tailer: LogTailer | StreamTailer
        sources = [] if names == [STANDARD_INPUT] else create_sources(names)
        self._has_many_logs = len(sources) > 1 or any(source.is_directory for source in sources)
        pipeline.include_file_names = self._has_many_logs
        if sources:
            self._restore_checkpoint(sources, loader)
        else:
            self._tailer, self._parser = StreamTailer(0, self._name), ChunkParser(loader, (), lambda _: ())

    def _restore_checkpoint(self, sources: list[LogSource], loader: RecordLoader) -> None:
        path = self._checkpoint_path
        checkpoint = load_checkpoint(path) if path else Checkpoint()
        if position := checkpoint.legacy_position:
            checkpoint.index.first_dates = {LogSource(position.path).key: ""}
        keys = list(checkpoint.index.first_dates)
        if keys and not any(source.overlaps(key) for source in sources for key in keys):
            if position or any(cursor.header for cursor in checkpoint.index.cursors):
                raise InputError(
                    f"{path} belongs to {format_names(keys)}; delete it, or name another with --checkpoint"
                )
            checkpoint = Checkpoint()  # of a run that parsed nothing
        excluded_paths = [each for each in (path, self._output and self._output.path) if each]
        index = self._index = LogIndex(sources, checkpoint.index, excluded_paths)
        index.check_sources()
        self._tailer = LogTailer(index)
        self._parser = ChunkParser(loader, index.cursors, self._tailer.read_series_heads)
        self._parser.check_loader(loader)
        if path:
            with report_damage(path):
                self._pipeline.set_state(checkpoint.pipeline)
                if self._output and checkpoint.output_offset is not None:
                    self._output.resume_from(checkpoint.output_offset, checkpoint.replayed_lines)
        if position and (file := migrate_position(position, index)) and not position.has_windows:
            for chunk in replay_recent_lines(file):
                with suppress(InputError):
                    for batch in self._parser.parse_chunk(chunk) or ():
                        self._pipeline.window_counter.count_batch(batch)
        index.skip_old_archives()

    def close(self) -> None:
        if self._index:
            self._index.close()

    def run(self, requests: Requests, load_configuration: Callable[[], Configuration]) -> None:
        """Follow until `requests.stop` is set or standard input ends, then write what is pending and a checkpoint."""
        with closing(self):
            next_checkpoint = time.monotonic() + self.save_checkpoint()
            updated_at = searched_at = time.monotonic()
            has_changes, stop_deadline = False, None
            while not self._tailer.is_finished:
                if requests.reload:
                    requests.reload = False
                    self.reload(load_configuration)
                if requests.stop and stop_deadline is None:  # take in what was just written, but not a backlog
                    stop_deadline = time.monotonic() + DRAIN_TIMEOUT
                line_count = self._pipeline.writer.counts["lines"]
                has_lines = self.process_chunks(force_scan=stop_deadline is not None)
                now, is_caught_up = time.monotonic(), self._tailer.is_caught_up
                if stop_deadline and (now >= stop_deadline or not (has_lines or self._tailer.is_settling())):
                    break
                if now - updated_at >= (UPDATE_INTERVAL if is_caught_up else BACKLOG_UPDATE_INTERVAL):
                    self.flush_alerts()
                    updated_at = now
                elif is_caught_up and now - searched_at >= NEW_ALERT_INTERVAL:
                    self.flush_alerts(only_new=True)
                    searched_at = now
                has_changes = has_changes or has_lines or line_count != self._pipeline.writer.counts["lines"]
                if has_changes and now >= next_checkpoint:
                    next_checkpoint, has_changes = self.save_checkpoint() + time.monotonic(), False
                if not has_lines:
                    self._tailer.wait_for_input(POLL_INTERVAL)
            self.flush_alerts()
            self.save_checkpoint()
            for path in self._tailer.list_partial_files():
                log.info("%s ends in a partial line, which has not been read.", path)

    def process_chunks(self, *, force_scan: bool = False) -> bool:
        """Run the next lines through the pipeline, and return whether there were any."""
        self._update_header_flag()
        chunks = self._tailer.read_chunks(force_scan=force_scan)
        for chunk in chunks:
            # A batch of a table may hold only so many distinct categories, and each line may bring a new one.
            for part in [chunk] if self._has_flow_model() else chunk.split_lines(_MAX_TABLE_LINES):
                self._process_chunk(part)
        for error in self._index.take_errors() if self._index else ():
            log.error("%s", error)
            self._pipeline.summary.add_input(InputCounts("file", unreadable=1))
        self._pipeline.writer.stream.flush()
        return bool(chunks)

    def _has_flow_model(self) -> bool:
        return self._parser.loader.schema.name == FLOWS.name

    def _update_header_flag(self) -> None:
        if self._output:
            self._pipeline.writer.has_header = self._output.get_size() > 0

    def _process_chunk(self, chunk: LogChunk) -> None:
        try:
            batches = self._parser.parse_chunk(chunk)
        except InputError as error:
            self._reject_chunk(chunk, error)
            return
        if batches is None:
            self._count_skipped_lines(chunk, HEADER_OR_BLANK)
        for batch in batches or ():
            self._pipeline.process_batch(batch)

    def _count_skipped_lines(self, chunk: LogChunk, reason: str) -> None:
        self._pipeline.summary.add_input(InputCounts(skipped=Counter({reason: chunk.block.line_count})))

    def _reject_chunk(self, chunk: LogChunk, error: InputError) -> None:
        """Account for lines that no header makes readable. One bad file must not stop the others."""
        cursor = chunk.cursor
        is_known_series = cursor.series in self._parser.series_headers
        is_event_log = _EVENT_LOG_NAME.fullmatch(os.path.basename(cursor.series)) is not None
        has_flow_model = self._has_flow_model()
        if not self._parser.series_headers and (not self._has_many_logs or (is_event_log and not has_flow_model)):
            raise error  # the wrong log or model; the checkpoint stays before these lines
        is_other_file = self._has_many_logs and has_flow_model and not is_known_series and not is_event_log
        if (key := cursor.series if is_other_file else cursor.path) not in self._reported_paths:
            if len(self._reported_paths) >= _MAX_REPORTED_PATHS:
                self._reported_paths.clear()
            self._reported_paths.add(key)
            if is_other_file:
                log.info("Skipping %s: not a text log of connections, DNS or TLS.", cursor.path)
            else:
                log.error("%s; from line %d on, its lines count as unreadable", error, chunk.block.line)
        if is_other_file:
            self._count_skipped_lines(chunk, "not a log of connections, DNS or TLS")
            cursor.is_skipped = b"\0" in chunk.head  # a binary file may be huge
        else:
            self._pipeline.summary.add_input(InputCounts(unreadable=chunk.block.line_count))

    def flush_alerts(self, *, only_new: bool = False) -> None:
        """Write the new incidents and groups and, without `only_new`, the updates of earlier ones."""
        self._update_header_flag()
        self._pipeline.flush_groups(only_new=only_new)
        self._pipeline.writer.stream.flush()
        if not only_new:
            self._parser.loader.log_warnings()
            self._check_input_used()
            if self._output and self._tailer.is_caught_up:
                self._output.replayed_lines.clear()

    def _check_input_used(self) -> None:
        """Report logs that have never held a record to score: once as a warning, or as an error if they have ended."""
        had_records = self._index and any(cursor.row_count for cursor in self._index.cursors)
        if had_records or (self._is_input_checked and not self._tailer.is_finished):
            return
        try:
            check_input_used(self._name, self._pipeline.summary.inputs.get("line", InputCounts()))
        except InputError as error:
            if self._tailer.is_finished:
                raise
            log.warning("%s", error)
            self._is_input_checked = True

    def reload(self, load_configuration: Callable[[], Configuration]) -> None:
        """Score later lines with the result of `load_configuration`. If that fails, report it and change nothing."""
        try:
            detector, allow_list, indicators = load_configuration()
            self._parser.check_loader(loader := detector.create_loader())
            self._pipeline.reload(detector, allow_list, indicators)
        except (InputError, OSError) as error:
            log.error("reload failed, so the previous model and lists stay in use: %s", error, extra=_REPEATABLE)
            return
        self._parser.loader.log_warnings()
        self._parser.loader = loader
        log.info("Reloaded the model and lists.", extra=_REPEATABLE)

    def save_checkpoint(self) -> float:
        """Write the output to disk, then the checkpoint. Return the seconds until the next one is due."""
        start = time.monotonic()
        if self._checkpoint_path:
            checkpoint = Checkpoint(
                self._index.get_state() if self._index else IndexState(), self._pipeline.get_state()
            )
            if self._output:
                checkpoint.output_offset = self._output.sync()
                checkpoint.replayed_lines = list(self._output.replayed_lines.elements())
            save_checkpoint(self._checkpoint_path, checkpoint)
        return max(CHECKPOINT_INTERVAL, _CHECKPOINT_COST_FACTOR * (time.monotonic() - start))

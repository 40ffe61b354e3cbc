"""The stages from batches of records to lines of output: aggregate, score, suppress, group, explain, write."""

import io
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl

from rnn_adv.alerts.allow_list import AllowList
from rnn_adv.alerts.grouping import AlertGrouper
from rnn_adv.alerts.incidents import INCIDENT_SCHEMA
from rnn_adv.alerts.indicators import Indicators
from rnn_adv.alerts.lines import LINE_SCHEMA, build_group_lines
from rnn_adv.arrays import Array
from rnn_adv.compute.state import State, Stateful, add_prefix, collect_states, decode_frame, encode_json, restore_states
from rnn_adv.compute.threads import split_blocks
from rnn_adv.detector.detector import Detector
from rnn_adv.detector.explanations import explain_records
from rnn_adv.errors import InputError
from rnn_adv.loading.batches import RecordBatch
from rnn_adv.loading.flow_windows import FlowWindowCounter, migrate_window_state
from rnn_adv.models.scorer import Scorer
from rnn_adv.monitoring.incidents import IncidentStage
from rnn_adv.monitoring.stages import AlertWriter, ScoredBatch, explain_groups, score_batch, suppress_alerts
from rnn_adv.readers.accounting import CountsByUnit, InputCounts

TOP_LINE_COUNT = 10
_GROUPS_PER_WRITE = 4096  # as text, a group takes far more memory


@dataclass
class RunSummary:
    """The counts of one run."""

    inputs: CountsByUnit = field(default_factory=CountsByUnit)
    record_count: int = 0
    suppressed_count: int = 0
    below_priority_count: int = 0
    alerts_by_class: Counter[str] = field(default_factory=Counter)
    top_lines: pl.DataFrame | None = None  # the `TOP_LINE_COUNT` incidents of highest priority

    def add_top_lines(self, lines: pl.DataFrame) -> None:
        lines = lines if self.top_lines is None else pl.concat([self.top_lines, lines], how="diagonal")
        self.top_lines = lines.sort("priority", descending=True, maintain_order=True).head(TOP_LINE_COUNT)

    def format_top_lines(self) -> str:
        """Return the top incidents as a table, or nothing if there are none."""
        if self.top_lines is None or not len(self.top_lines):
            return ""
        AlertWriter(stream := io.BytesIO(), "table").write_lines(self.top_lines)
        return stream.getvalue().decode()

    def add_input(self, counts: InputCounts) -> None:
        self.inputs.add_counts(counts)

    @property
    def has_unreadable_input(self) -> bool:
        """Whether any packet, line, row or file could not be read, so that the exit status must be 2."""
        return any(counts.unreadable for counts in self.inputs.values())


@dataclass
class Pipeline:
    scorer: Scorer
    usual_values: Array
    writer: AlertWriter
    include_all: bool = False  # a line for every record, and no grouping
    allow_list: AllowList | None = None  # may be replaced between batches
    include_file_names: bool = False
    window_counter: FlowWindowCounter = field(default_factory=FlowWindowCounter)
    grouper: AlertGrouper = field(default_factory=AlertGrouper)
    summary: RunSummary = field(default_factory=RunSummary)
    incidents: IncidentStage = field(default_factory=IncidentStage)
    min_priority: float = 0.0

    @classmethod
    def from_detector(
        cls, detector: Detector, writer: AlertWriter, *, include_all: bool = False, allow_list: AllowList | None = None,
        indicators: Indicators | None = None, min_priority: float = 0.0,
    ) -> Pipeline:  # fmt: skip
        """Return the pipeline of `detector`. Lines of incidents below `min_priority` are counted, not written."""
        if include_all and (indicators is not None or min_priority):
            raise InputError("--indicators and --min-priority apply to incidents, and --all writes flows")
        pipeline = cls(detector.scorer, detector.usual_values, writer, include_all, min_priority=min_priority)
        pipeline.reload(detector, allow_list, indicators)
        return pipeline

    def reload(self, detector: Detector, allow_list: AllowList | None, indicators: Indicators | None) -> None:
        """Use these for later batches, which must come from a loader of `detector`. An error changes nothing."""
        model = None if self.include_all else detector.get_behavior_model()
        usual_values = detector.usual_values
        self._explain_open_groups()
        self.scorer, self.usual_values, self.allow_list = detector.scorer, usual_values, allow_list
        tracker = self.incidents.tracker
        tracker.model, tracker.allow_list, tracker.indicators = model, allow_list, indicators
        tracker.explain_flows = partial(explain_groups, self.scorer, usual_values)
        tracker.false_alarms = detector.training.get("recipe", {}).get("false_alarms") or tracker.false_alarms
        self.incidents.is_stale = True

    def process_batch(self, batch: RecordBatch | ScoredBatch) -> None:
        """Run `batch` through the stages. A batch without events needs no aggregation, so it may come scored."""
        if isinstance(batch, RecordBatch):
            batch = score_batch(self.scorer, self.window_counter.count_batch(batch), self.include_all)
        if self.allow_list:
            batch, suppressed_count = suppress_alerts(self.allow_list, batch)
            self.summary.suppressed_count += suppressed_count
        lines, alerts, error_lines = batch.lines, batch.alerts, batch.error_lines
        self.summary.add_input(batch.counts)
        self.summary.record_count += batch.record_count
        self.summary.alerts_by_class.update(dict(lines["prediction"].filter(lines["alert"]).value_counts().iter_rows()))
        if self.include_file_names:
            lines = lines.with_columns(file=pl.lit(batch.source))
            error_lines = None if error_lines is None else error_lines.with_columns(file=pl.lit(batch.source))
        if alerts is None:
            self.writer.write_lines(lines, error_lines)
        elif batch.events is None:
            if self.min_priority or self.incidents.tracker.indicators is not None:
                raise InputError(f"{batch.source}: --indicators and --min-priority need sensor logs or captures")
            reasons = explain_records(self.scorer, alerts, self.usual_values)
            self.writer.write_lines(lines.with_columns(reasons), error_lines)
        else:
            dtype = pl.Array(pl.Float64, len(self.usual_values))
            lines = lines.with_columns(values=pl.Series(np.ascontiguousarray(alerts.values), dtype=dtype))
            has_behaviors = self.incidents.tracker.model is not None
            if error_lines is not None or not self.incidents.has_events:  # CSV output gets its header at once
                self._write_incidents(LINE_SCHEMA.to_frame(), error_lines)
            self.incidents.add_events(batch.events, batch.source, lines)
            if len(lines) and not has_behaviors:
                self._write_groups(self.grouper.add_alerts(lines))

    def _write_incidents(self, lines: pl.DataFrame, error_lines: pl.DataFrame | None = None) -> None:
        is_shown = lines["priority"] >= self.min_priority
        self.summary.below_priority_count += int((~is_shown).sum())
        lines = lines.filter(is_shown).drop(() if self.include_file_names else "file")
        self.summary.add_top_lines(lines)
        self.writer.write_lines(lines, error_lines)

    def _write_groups(self, groups: pl.DataFrame | None) -> None:
        if groups is None or not len(groups):
            return
        for rows in split_blocks(len(groups), _GROUPS_PER_WRITE):
            lines = explain_groups(self.scorer, self.usual_values, groups[rows])
            self._write_incidents(
                build_group_lines(lines.with_columns(total="count", count="unsent"), self.scorer.threshold)
            )

    def flush_groups(self, *, only_new: bool = False) -> None:
        """Write what has changed since its last line; with `only_new`, what has had no line. For a follower."""
        if len(updates := self.incidents.take_updates(only_new=only_new)):
            self._write_incidents(updates)
        self._write_groups(self.grouper.take_pending(only_new=only_new))

    def finish(self) -> None:
        """Write everything that is pending, in descending priority, at the end of input that does not grow."""
        tracker = self.incidents.tracker
        if self.incidents.has_events and not self.summary.record_count and not (tracker.model or tracker.indicators):
            raise InputError(
                "these logs hold no connections, and this model scores only those; train one with --benign"
            )
        if self.incidents.has_events:
            self._write_incidents(self.incidents.list_lines())
        self._write_groups(self.grouper.take_pending())

    def get_collected_lines(self) -> pl.DataFrame:
        """Return the lines that a writer of the format "html" has collected, in descending priority."""
        lines = pl.concat([LINE_SCHEMA.to_frame(), *self.writer.collected], how="diagonal_relaxed")
        return lines.sort("priority", descending=True, nulls_last=True, maintain_order=True)

    def write_page(self) -> None:
        """Write the collected lines as the triage page."""
        from rnn_adv.monitoring.page import PageSummary, render_incident_page

        lines, tracker = self.get_collected_lines(), self.incidents.tracker
        problems = lines["problem"].drop_nulls() if "problem" in lines.columns else pl.Series(dtype=pl.String)
        counts = {"connections": self.summary.record_count} | {
            name: count for name, count in self._list_counts().items() if count
        }
        summary = PageSummary(
            [str(tracker.home)] if tracker.model else [], counts, problems.head(100).to_list(), len(problems)
        )
        # The page offers an allow-list line, which for a summary must cover all of its sources.
        first_evidence = pl.col("evidence").list.first().struct
        is_summary = (first_evidence.field("field") == "sources") & (first_evidence.field("value") > 1)
        incidents = lines.drop_nulls("priority").with_columns(pl.when(~is_summary).then("src_ip"))
        self.writer.stream.write(render_incident_page(incidents.select(INCIDENT_SCHEMA.names()), summary))

    def _explain_open_groups(self) -> None:
        """Store the reasons of the model that scored each open group, since another model may write it."""
        if self.grouper.open_groups is not None:
            self.grouper.open_groups = explain_groups(self.scorer, self.usual_values, self.grouper.open_groups)

    def _get_stages(self) -> dict[str, Stateful]:
        return {
            "aggregate": self.window_counter,
            "group": self.grouper,
            "incidents": self.incidents,
            "write": self.writer,
        }

    def get_state(self) -> State:
        """Return all that a later run needs to continue, as named arrays. `summary` is not part of it."""
        self._explain_open_groups()
        return collect_states(self._get_stages())

    def set_state(self, state: State) -> None:
        """Continue from `state`. A damaged one raises `LookupError`, `TypeError`, `ValueError` or `PolarsError`."""
        restore_states(self._get_stages(), state)

    def _list_counts(self) -> dict[str, int]:
        tracker = self.incidents.tracker
        return {
            "DNS queries": self.incidents.query_count,
            "connections on the allow-list": tracker.counts["allowed connections"] * bool(tracker.model),
            "findings on the allow-list": tracker.counts["allowed findings"],
            "below --min-priority": self.summary.below_priority_count,
            "events evicted from full windows": tracker.evicted_count,
        }

    def format_summary(self) -> str:
        summary, written = self.summary, self.writer.counts
        classes = summary.alerts_by_class
        text = f"{summary.record_count:,} records, {classes.total():,} alerting"
        if len(classes) > 1:
            text += f" ({', '.join(f'{name} {count:,}' for name, count in classes.most_common())})"
        if self.incidents.tracker.model and self.incidents.has_events:
            text += f"; {len(self.incidents.reported) or written['lines'] - written['errors']:,} incident(s)"
        elif self.grouper.alert_count:
            text += f", in {written['lines'] - written['errors']:,} alert(s)"
        text += "".join(f"; {count:,} {name}" for name, count in self._list_counts().items() if count)
        if self.allow_list:
            text += f"; {summary.suppressed_count:,} suppressed by the allow-list"
        if written["errors"]:
            text += f"; {written['errors']:,} could not be read, and are marked so in the output"
        return f"{text}. Input: {summary.inputs}." if summary.inputs else text


def migrate_pipeline_state(tensors: State, alert_count: int, polars_version: str) -> State:
    """Return a `Pipeline` state for a version 0.1.0 checkpoint.

    `tensors` are its tensors, `alert_count` the last of its `counters`, and `polars_version` its `hashing`.
    """
    groups = {"open_groups": tensors["groups"]} if "groups" in tensors else {}
    state = add_prefix("aggregate", migrate_window_state(tensors, polars_version))
    if groups:  # the output has the columns of groups
        columns = decode_frame(tensors["groups"]).drop("values", "unsent", "ordinal").columns
        state |= add_prefix("write", {"columns": encode_json([*columns, "reasons", "total", "problem"])})
    return state | add_prefix("group", {"alert_count": np.array([alert_count]), **groups})

"""The score, suppress, explain and write stages of the pipeline."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import BinaryIO

import polars as pl

from rnn_adv.alerts.allow_list import AllowList
from rnn_adv.alerts.formats import UNREADABLE, WRITERS
from rnn_adv.arrays import Array
from rnn_adv.compute.state import State, decode_json, encode_json
from rnn_adv.datasets import FLOWS
from rnn_adv.detector.explanations import explain_records
from rnn_adv.detector.predictions import predict_records
from rnn_adv.errors import InputError
from rnn_adv.loading.batches import RecordBatch
from rnn_adv.models.scorer import Scorer
from rnn_adv.readers.accounting import InputCounts
from rnn_adv.schema import Records
from rnn_adv.sensors.events import Events

log = logging.getLogger(__name__)

_MAX_ERRORS_LOGGED = 100


@dataclass(frozen=True)
class ScoredBatch:
    """A scored batch. `lines` holds every record, or only the alerting ones, whose values are then in `alerts`."""

    source: str
    record_count: int
    lines: pl.DataFrame
    alerts: Records | None
    error_lines: pl.DataFrame | None
    counts: InputCounts
    events: Events | None  # all of the batch's, alerting or not; a connection's `row` is its record's


def score_batch(scorer: Scorer, batch: RecordBatch, include_all: bool) -> ScoredBatch:
    """Score `batch`, whose context fields are filled. Without `include_all`, keep only the alerting records."""
    lines, alerts, error_lines = predict_records(scorer, batch.records), None, None
    if not include_all:
        lines, alerts = lines.filter("alert").cast({"prediction": pl.String}), batch.records[lines["alert"].to_numpy()]
    if batch.errors:
        # An unreadable record may be an attack, so it alerts.
        error_lines = pl.DataFrame({"row": list(batch.errors), "problem": list(map(str, batch.errors.values()))})
        error_lines = error_lines.with_columns(prediction=pl.lit(UNREADABLE), alert=True)
    if (events := batch.events) is not None:
        events = replace(
            events, connections=events.connections.with_columns(row=pl.Series(batch.records.rows, dtype=pl.Int64))
        )
    return ScoredBatch(batch.source, len(batch.records), lines, alerts, error_lines, batch.counts, events)


def suppress_alerts(allow_list: AllowList, batch: ScoredBatch) -> tuple[ScoredBatch, int]:
    """Return `batch` without the alerts that `allow_list` matches, and their count. With all records, mark them."""
    lines = batch.lines
    if "src_ip" not in lines.columns:
        raise InputError("an allow-list needs addresses, so it works on Zeek and Suricata logs and on captures only")
    is_suppressed = lines["alert"].to_numpy().copy()
    is_suppressed[is_suppressed] = allow_list.match_flows(lines.filter("alert"), "flow_anomaly")
    if batch.alerts is None:
        lines = lines.with_columns(alert=pl.col("alert") & ~pl.Series(is_suppressed), suppressed=is_suppressed)
        return replace(batch, lines=lines), int(is_suppressed.sum())
    batch = replace(batch, lines=lines.filter(~is_suppressed), alerts=batch.alerts[~is_suppressed])
    return batch, int(is_suppressed.sum())


def explain_groups(scorer: Scorer, usual_values: Array, groups: pl.DataFrame) -> pl.DataFrame:
    """Return `groups` with a last column `reasons`, computed from `values` for each group that has none yet."""
    if "reasons" in groups.columns:
        is_explained = pl.col("reasons").is_not_null()
        parts = [groups.filter(is_explained).select(pl.exclude("reasons"), "reasons")]
        parts.append(explain_groups(scorer, usual_values, groups.filter(~is_explained).drop("reasons")))
        return pl.concat(parts).sort("group")
    values = groups["values"].to_numpy().reshape(len(groups), len(usual_values))
    schema = Records(FLOWS, values[:0], values[:0]).recode_categories(scorer.schema).schema  # the loader's coding
    return groups.with_columns(explain_records(scorer, Records(schema, values, groups["row"].to_numpy()), usual_values))


@dataclass
class AlertWriter:
    """Writes lines to `stream` in `output_format`, a key of `WRITERS`; or collects them, if it is "html"."""

    stream: BinaryIO
    output_format: str = "json"
    has_header: bool = False  # whether `stream` has one already; its owner resets this after a truncation
    columns: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # of "lines" and of "errors" among them, in this run
    collected: list[pl.DataFrame] = field(default_factory=list)

    def write_lines(self, lines: pl.DataFrame, error_lines: pl.DataFrame | None = None) -> None:
        """Write `lines` and `error_lines`, merged by row number."""
        lines = lines.with_columns(problem=pl.lit(None, pl.String))
        if error_lines is not None:
            for message in error_lines["problem"].head(max(_MAX_ERRORS_LOGGED - self.counts["errors"], 0)):
                log.error("%s", message)
            self.counts["errors"] += len(error_lines)
            lines = pl.concat([lines.cast({"prediction": pl.String}), error_lines], how="diagonal_relaxed")
            lines = lines if "priority" in lines.columns else lines.sort("row", maintain_order=True)
        if self.output_format == "html":
            if "priority" not in lines.columns:
                raise InputError("an HTML page shows incidents, so it needs sensor logs or captures, and no --all")
            self.collected.append(lines)
            self.counts["lines"] += len(lines)
            return
        if not len(lines) and (self.has_header or self.output_format != "csv"):
            return
        lines = lines.drop("timeline", "intervals", strict=False)
        self.columns = self.columns if self.has_header and self.columns else lines.columns
        if self.output_format == "csv" and "group" in self.columns and {*self.columns} <= {*lines.columns}:
            lines = lines.select(self.columns)  # a header that version 0.1.0 wrote has fewer columns
        if self.output_format == "csv" and self.columns != lines.columns:
            raise InputError(
                "these lines have other columns than the CSV output's header; sensor logs and tables of features, "
                "or runs with different options, cannot share one CSV file"
            )
        WRITERS[self.output_format](lines, self.stream, not self.has_header)
        self.counts["lines"] += len(lines)
        self.has_header = True

    def get_state(self) -> State:
        return {"columns": encode_json(self.columns)}

    def set_state(self, state: State) -> None:
        self.columns = decode_json(state["columns"])

"""Incidents from Python, by the same pipeline as `rnn-adv detect`."""

import io
from typing import Any

import polars as pl

from rnn_adv.alerts.allow_list import AllowList
from rnn_adv.alerts.incidents import INCIDENT_SCHEMA
from rnn_adv.alerts.indicators import Indicators
from rnn_adv.detector.detector import Detector
from rnn_adv.errors import InputError
from rnn_adv.files import PathLike
from rnn_adv.monitoring.batch import score_files
from rnn_adv.monitoring.pipeline import Pipeline
from rnn_adv.monitoring.stages import AlertWriter


def find_incidents(
    detector: Detector | PathLike, logs: Any, *, allow: PathLike | None = None, indicators: PathLike | None = None,
    min_priority: float = 0.0, scheduler: str | None = None,
) -> pl.DataFrame:  # fmt: skip
    """Return one row for each incident in `logs`, in descending priority. See docs/incidents.md for the columns.

    `logs` are paths of files or directories, or a frame with Zeek's columns. `allow` and `indicators` are paths.
    A record or file that cannot be read is an `InputError`.
    """
    detector = detector if isinstance(detector, Detector) else Detector.load(detector)
    pipeline = Pipeline.from_detector(
        detector,
        AlertWriter(io.BytesIO(), "html"),
        allow_list=None if allow is None else AllowList.load(allow),
        indicators=None if indicators is None else Indicators.load(indicators),
        min_priority=min_priority,
    )
    failures = score_files(logs, detector.create_loader(), pipeline, scheduler)
    lines = pipeline.get_collected_lines()
    if problems := [*failures, *lines.get_column("problem", default=pl.Series(dtype=pl.String)).drop_nulls().head(1)]:
        raise InputError(str(problems[0]))
    return lines.select(INCIDENT_SCHEMA.names())

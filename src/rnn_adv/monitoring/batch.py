"""Score files that do not grow, in this process or on a Dask cluster."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rnn_adv.compute.cluster import run_jobs
from rnn_adv.compute.threads import prefetch_items
from rnn_adv.errors import InputError
from rnn_adv.loading.batches import RecordBatch
from rnn_adv.loading.records import RecordLoader
from rnn_adv.loading.tables import Notes
from rnn_adv.models.scorer import Scorer
from rnn_adv.monitoring.pipeline import Pipeline
from rnn_adv.monitoring.stages import ScoredBatch, score_batch
from rnn_adv.readers.accounting import InputCounts
from rnn_adv.readers.opening import STANDARD_INPUT, is_path, open_table
from rnn_adv.readers.progress import ByteCounter, track_reading
from rnn_adv.sensors.reading import check_input_used
from rnn_adv.sensors.sources import find_sources

log = logging.getLogger(__name__)

type ReadResult = RecordBatch | ScoredBatch | InputError


def _read_file(
    loader: RecordLoader, path: str, count_bytes: ByteCounter | None = None
) -> Iterator[RecordBatch | InputError]:
    """Yield the error of an unreadable file instead of raising it, so that the other files are still read."""
    try:
        with open_table(path, count_bytes) as table:
            yield from loader.read_file(table)
    except InputError as error:
        yield error


def _read_on_worker(
    scorer: Scorer, include_all: bool, include_names: bool, path: str
) -> tuple[list[ReadResult], Notes]:
    """Read `path`, and score a table's batches. A sensor's batches depend on earlier files, so the client does that."""
    loader = RecordLoader(scorer.schema, "ignored", encoder=scorer.encoder, include_names=include_names)
    return [
        score_batch(scorer, result, include_all) if isinstance(result, RecordBatch) and not result.events else result
        for result in _read_file(loader, path)
    ], loader.notes


def _read_locally(paths: list[str], loader: RecordLoader, has_progress: bool) -> Iterator[ReadResult]:
    with track_reading(paths if has_progress else []) as count_bytes:
        for path in paths:
            results = _read_file(loader, path, count_bytes)
            # Prefetching from a pipe could block a thread that Ctrl-C does not interrupt.
            yield from prefetch_items(results) if is_path(path) and os.path.isfile(path) else results


def _read_on_cluster(
    paths: list[str], loader: RecordLoader, pipeline: Pipeline, scheduler: str
) -> Iterator[ReadResult]:
    if STANDARD_INPUT in paths:
        raise InputError("the workers of a cluster cannot read standard input")
    read_path = partial(_read_on_worker, pipeline.scorer, pipeline.include_all, loader.include_names)
    for (results, notes), path in zip(run_jobs(read_path, map(os.path.abspath, paths), scheduler), paths, strict=True):
        loader.notes.update(notes)
        for result in results:
            yield result if isinstance(result, InputError) else replace(result, source=path)


def score_files(
    names: Any, loader: RecordLoader, pipeline: Pipeline, scheduler: str | None = None, *, has_progress: bool = True
) -> list[InputError]:
    """Run the files and directories `names`, or a frame, through `pipeline`, and finish it.

    A file that cannot be read to its end is logged, counted and returned; if no record is read, its error is raised.
    """
    found, failures, counts = find_sources(names), [], InputCounts()
    paths = found.sources
    pipeline.include_file_names = len(paths) > 1
    tracker = pipeline.incidents.tracker
    loader.include_names = tracker.model is not None or tracker.indicators is not None
    results = (
        _read_locally(paths, loader, has_progress)
        if scheduler is None
        else _read_on_cluster(paths, loader, pipeline, scheduler)
    )
    for result in results:
        if isinstance(result, InputError):
            failures.append(result)
        else:
            counts.add_counts(result.counts)
            pipeline.process_batch(result)
    if failures and not counts.used:
        raise failures[0]
    check_input_used(str(paths[0]) if is_path(paths[0]) else "the frame", counts)
    for failure in failures:
        log.error("%s", failure)
    if len(paths) > 1 or failures or found.skipped:
        pipeline.summary.add_input(InputCounts("file", len(paths) - len(failures), len(failures), found.skipped))
    pipeline.finish()
    return failures

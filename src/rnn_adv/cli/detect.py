import logging
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option

from rnn_adv.cli.console import print_text
from rnn_adv.cli.options import Files, Model, Scheduler
from rnn_adv.cli.outputs import ALERTS, CHECKPOINT, OutputKind, check_outputs
from rnn_adv.errors import InputError
from rnn_adv.files import is_stream, open_atomic
from rnn_adv.monitoring.signals import Requests, handle_signals

if TYPE_CHECKING:
    from rnn_adv.monitoring.follow import Configuration
    from rnn_adv.monitoring.pipeline import Pipeline

log = logging.getLogger(__name__)

_FORMATS_BY_SUFFIX = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".html": "html", ".htm": "html"}
_UNSUPPORTED_SUFFIXES = (".gz", ".zst", ".xz", ".bz2", ".zip", ".xlsx", ".parquet")
# Appending replaces nothing, and version 0.1.0 left a CSV output without a header after `copytruncate`.
_RESUMED_OUTPUT = OutputKind("an output of detect", lambda path: True)


def _choose_format(output: Path | None) -> str:
    if output is None:
        return "table" if sys.stdout.isatty() else "json"
    return _FORMATS_BY_SUFFIX.get(output.suffix.lower(), "csv")


def _load_configuration(model: str, allow: Path | None, indicators: Path | None, include_all: bool) -> Configuration:
    from rnn_adv.alerts.allow_list import AllowList
    from rnn_adv.alerts.indicators import Indicators
    from rnn_adv.detector.detector import Detector

    detector = Detector.load(model)
    allow_list = AllowList.load(allow) if allow else None
    indicator_set = Indicators.load(indicators) if indicators else None
    if indicator_set is not None and indicator_set.skipped_count:
        log.info("%s: skipped %s indicator(s) of other types.", indicators, f"{indicator_set.skipped_count:,}")
    if detector.baseline and not include_all:
        log.info("Home networks: %s", detector.baseline.home)
    return detector, allow_list, indicator_set


def _print_top_incidents(pipeline: Pipeline, output: Path | None) -> None:
    if table := pipeline.summary.format_top_lines():
        print_text(table.rstrip("\n"))
        written = pipeline.writer.counts
        if remainder := written["lines"] - written["errors"] - (table.count("\n") - 1):
            print_text(f"and {remainder:,} more" + (f" in {output}" if output else "; -o incidents.html has them all"))


def run_command(
    model: Model,
    files: Files,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="*.json and *.jsonl get EVE JSON lines, *.html a page, others CSV. Default: standard output.",
        ),
    ] = None,
    include_all: Annotated[
        bool, Option("--all", help="A line for every record, alerting or not, in place of incidents.")
    ] = False,
    follow: Annotated[
        bool, Option("--follow", help="Keep reading as the logs grow, and append to the output. SIGHUP reloads.")
    ] = False,
    min_priority: Annotated[
        float, Option(min=0, max=100, metavar="N", help="Write only incidents of at least this priority.")
    ] = 0,
    allow: Annotated[
        Path | None, Option(metavar="FILE", help="An allow-list of networks, ports, protocols, domains and behaviors.")
    ] = None,
    indicators: Annotated[
        Path | None, Option(metavar="FILE", help="Addresses, networks and domains that are known to be malicious.")
    ] = None,
    output_format: Annotated[
        Literal["csv", "json", "table", "html"] | None,
        Option("--format", help="Default: by the output's name; a terminal gets a table, a pipe JSON."),
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Where --follow keeps its state. Default: OUT.checkpoint.")
    ] = None,
    scheduler: Scheduler = None,
) -> None:
    """Score records and write alerts. Exits with 2 if any record could not be read."""
    output = None if str(output) == "-" else output
    chosen_format = output_format or _choose_format(output)
    if output and output.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{output}: the output is plain CSV or JSON lines, or HTML; give it another name, or pipe it")
    if chosen_format == "html" and (follow or include_all):
        raise InputError("an HTML page shows the incidents of a finished run, so it excludes --follow and --all")
    if follow and (scheduler or ("-" in files and len(files) > 1)):
        raise InputError("--follow runs on this machine, and takes either files and directories or standard input")
    if checkpoint and (not follow or "-" in files):
        raise InputError("--checkpoint needs --follow on files or directories")
    is_appended = follow and output is not None and not is_stream(output)
    has_default_checkpoint = is_appended and checkpoint is None and "-" not in files
    checkpoint = Path(f"{output}.checkpoint") if has_default_checkpoint else checkpoint
    output_kind = _RESUMED_OUTPUT if has_default_checkpoint and checkpoint and checkpoint.exists() else ALERTS
    inputs = [model, f"{model}.baseline", *files, allow, indicators]
    check_outputs((output, output_kind), (checkpoint, CHECKPOINT), inputs=inputs)

    with ExitStack() as stack:
        requests = stack.enter_context(handle_signals()) if follow else Requests()  # before the slow imports
        from rnn_adv.monitoring.batch import score_files
        from rnn_adv.monitoring.pipeline import Pipeline
        from rnn_adv.monitoring.stages import AlertWriter

        load_configuration = partial(_load_configuration, model, allow, indicators, include_all)
        detector, allow_list, indicator_set = load_configuration()
        is_interactive = sys.stdout.isatty() and not follow and not include_all
        # A terminal gets only the top incidents, unless a format is named.
        is_preview = is_interactive and not output and not output_format and bool(detector.behavior_scorers)
        writer = AlertWriter(sys.stdout.buffer, "html" if is_preview else chosen_format)
        pipeline = Pipeline.from_detector(
            detector,
            writer,
            include_all=include_all,
            allow_list=allow_list,
            indicators=indicator_set,
            min_priority=min_priority,
        )
        loader = detector.create_loader()
        if output and not is_appended:
            writer.stream = stack.enter_context(open_atomic(output))
        if follow:
            from rnn_adv.monitoring.appender import Appender
            from rnn_adv.monitoring.follow import Follower

            if output and is_appended:
                appender: Any = Appender(output, is_exclusive=has_default_checkpoint)
                writer.stream = stack.enter_context(appender)
            Follower(files, loader, pipeline, checkpoint).run(requests, load_configuration)
        else:
            # A progress bar would overwrite lines that reach the terminal meanwhile. Incidents come at the end.
            is_streaming = (output is None or is_stream(output)) and not pipeline.incidents.tracker.model
            score_files(files, loader, pipeline, scheduler, has_progress=not (is_streaming and sys.stderr.isatty()))
            if chosen_format == "html":
                pipeline.write_page()
            writer.stream.flush()
    if is_preview or (output and not is_stream(output) and (is_interactive or chosen_format == "html")):
        _print_top_incidents(pipeline, output)
    loader.log_warnings()
    log.info("%s", pipeline.format_summary())
    if pipeline.summary.has_unreadable_input:
        raise typer.Exit(2)

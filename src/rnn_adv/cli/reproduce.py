"""The `reproduce` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rnn_adv.cli.console import print_text
from rnn_adv.cli.options import Data, Scheduler, Tiny
from rnn_adv.cli.outputs import check_output_directory
from rnn_adv.cli.study import Sample


def run_command(
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Gets report.html, results.json and the plots.")
    ] = Path("build/reproduce"),
    seeds: Annotated[
        int | None, Option(min=1, metavar="N", help="Repeat with this many seeds, for mean and spread. Default: 3.")
    ] = None,
    data: Data = "download",
    sample: Sample = None,
    tiny: Tiny = False,
    scheduler: Scheduler = None,
) -> None:
    """Run the paper's study on NSL-KDD, and write a report."""
    check_output_directory(output, "reproduce")
    from rnn_adv.report import write_report
    from rnn_adv.studies import run_study
    from rnn_adv.studies.reproduce_page import build_page, format_summary

    results = run_study("reproduce", output, seeds=seeds, data=data, tiny=tiny, sample=sample, scheduler=scheduler)
    print_text(f"{format_summary(results)}\nReport: {write_report(results, build_page, output)}")

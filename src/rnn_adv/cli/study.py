"""The `study` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from rnn_adv.cli.console import print_text
from rnn_adv.cli.options import Data, Scheduler, Tiny
from rnn_adv.cli.outputs import check_output_directory

Sample = Annotated[
    int | None, Option(min=1000, metavar="N", help="Use at most N training and N test records, for a quicker run.")
]


def run_command(
    name: Annotated[
        Literal["transfer", "depth", "optimizers", "datasets"], Argument(metavar="transfer|depth|optimizers|datasets")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Default: build/NAME. Run again to resume.")
    ] = None,
    seeds: Annotated[int | None, Option(min=1, metavar="N", help="Default: 3, and for datasets 1.")] = None,
    data: Data = "download",
    sample: Sample = None,
    tiny: Tiny = False,
    scheduler: Scheduler = None,
) -> None:
    """Answer one of the paper's open questions, and write a report."""
    output = output or Path("build", name)
    check_output_directory(output, name)
    from rnn_adv.report import write_report
    from rnn_adv.studies import run_study
    from rnn_adv.studies.pages import build_page, format_summary

    results = run_study(name, output, seeds=seeds, data=data, tiny=tiny, sample=sample, scheduler=scheduler)
    print_text(f"{format_summary(results)}\nReport: {write_report(results, build_page, output)}")

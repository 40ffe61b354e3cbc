"""Arguments that several commands share."""

from typing import Annotated, Literal

import typer

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model file, or nsl-kdd for the detector that ships with rnn-adv.")
]
Files = Annotated[
    list[str],
    typer.Argument(metavar="FILE...", help="Tables, sensor logs, captures or directories; - is standard input."),
]
File = Annotated[str, typer.Argument(metavar="FILE", help="A table, sensor log or capture; - is standard input.")]
Label = Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that holds the labels.")]
Seed = Annotated[int, typer.Option(min=0, help="Seeds every random choice.")]
ThreatName = Annotated[
    str | None,
    typer.Option("--threat", metavar="NAME|FILE", help="realistic (the default), sparse, paper, or a TOML file."),
]
Budget = Annotated[
    float | None,
    typer.Option(
        metavar="K",
        help="How many fields may change (realistic: all; sparse: 3; paper: 9), or the distance for --norm.",
    ),
]
NormName = Annotated[Literal["l0", "l2", "linf"] | None, typer.Option("--norm", help="What the budget measures.")]
Data = Annotated[
    Literal["download", "local", "simulated"],
    typer.Option(help="Where NSL-KDD is missing, download fetches it and local simulates it. simulated always does."),
]
Tiny = Annotated[bool, typer.Option("--tiny", help="A few rows and epochs: checks that it runs, and measures nothing.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")]

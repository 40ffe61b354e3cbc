"""The `audit` command."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rnn_adv.cli.console import print_text
from rnn_adv.cli.options import Budget, Label, NormName, Scheduler, Seed, ThreatName
from rnn_adv.cli.outputs import check_output_directory
from rnn_adv.cli.wrapping_options import BenignClass, BenignOutput, Classes, SchemaName, Threshold, split_names


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the leading model files and the data after them. The first is always a model, and the last never."""
    from rnn_adv.adapters.model_files import identify_model_file
    from rnn_adv.detector.detector import SHIPPED

    count = 1
    for argument in arguments[1:-1]:
        if not identify_model_file(argument) and (Path(argument).exists() or argument.lower() not in SHIPPED):
            break
        count += 1
    return arguments[:count], arguments[count:]


def run_command(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An rnn-adv, LightGBM, XGBoost, ONNX or skops file, or nsl-kdd.")
    ],
    arguments: Annotated[
        list[str],
        Argument(
            metavar="[MODEL...] FILE...",
            help="Further models to compare, then tables, sensor logs or captures; - is standard input.",
        ),
    ],
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="DIR", help="Gets report.html, results.json, verdicts.csv and evasions.csv."),
    ],
    threat: ThreatName = None,
    budget: Budget = None,
    norm: NormName = None,
    goal: Annotated[
        str, Option(metavar="NAME", help="evasion (attacks raise no alert) or false-alarms (benign records alert).")
    ] = "evasion",
    time_limit: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long the verifier may branch, for each 4,000 records or so.")
    ] = 60,
    false_alarms: Annotated[
        float | None,
        Option(min=0, max=1, metavar="RATE", help="Set third-party or compared models to this false-alarm rate."),
    ] = None,
    threshold: Threshold = None,
    classes: Classes = None,
    benign_output: BenignOutput = None,
    schema: SchemaName = None,
    label: Label = None,
    benign_class: BenignClass = None,
    seed: Seed = 0,
    scheduler: Scheduler = None,
) -> None:
    """Find out how easily a detector is evaded, and prove what it withstands."""
    check_output_directory(output, "audit", inputs=[model, *arguments, threat, schema])
    from rnn_adv.adapters.model_files import identify_model_file
    from rnn_adv.auditing.api import audit
    from rnn_adv.compute.precompile import precompile_kernels

    models, files = split_arguments([model, *arguments])
    has_own_model = any(identify_model_file(name) in (None, "rnn-adv") for name in models)  # None: a shipped one
    with precompile_kernels("rnn_adv.auditing.precompile") if has_own_model else nullcontext():
        result = audit(
            models if len(models) > 1 else model,
            files if len(files) > 1 else files[0],
            threat,
            budget,
            goal=goal,
            norm=norm,
            label=label,
            time_limit=time_limit,
            seed=seed,
            scheduler=scheduler,
            false_alarms=false_alarms,
            threshold=threshold,
            classes=split_names(classes),
            benign=benign_output,
            schema=schema,
            benign_class=benign_class or None,
        )
    print_text(f"{result!r}\nReport: {result.save(output)}")

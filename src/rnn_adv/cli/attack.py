"""The `attack` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rnn_adv.cli.console import print_text
from rnn_adv.cli.options import Budget, File, Label, NormName, Seed, ThreatName
from rnn_adv.cli.outputs import ATTACK_RECORDS, check_outputs
from rnn_adv.cli.wrapping_options import BenignClass, BenignOutput, Classes, SchemaName, Threshold, split_names
from rnn_adv.text import format_percent


def run_command(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An rnn-adv, LightGBM, XGBoost, ONNX or skops file, or nsl-kdd.")
    ],
    file: File,
    method: Annotated[str, Option(metavar="NAME", help="jsma, jsma-single, fgsm, pgd, deepfool, cw, lbfgs or search.")],
    output: Annotated[
        Path,
        Option(
            "--output", "-o", metavar="OUT.csv", help="Every record, changed where the attack succeeded, with a status."
        ),
    ],
    threat: ThreatName = None,
    budget: Budget = None,
    norm: NormName = None,
    goal: Annotated[
        str, Option(help="evasion (no alert), false-alarms, any (any wrong class), or a class name.")
    ] = "evasion",
    threshold: Threshold = None,
    classes: Classes = None,
    benign_output: BenignOutput = None,
    schema: SchemaName = None,
    label: Label = None,
    benign_class: BenignClass = None,
    seed: Seed = 0,
) -> None:
    """Run one attack, and write the records that it crafts."""
    check_outputs((output, ATTACK_RECORDS), inputs=[model, file, threat, schema])
    from rnn_adv.adapters.wrapping import WrapOptions
    from rnn_adv.auditing.crafting import craft_records
    from rnn_adv.auditing.setting import Setting, get_extra_column_name, load_model_and_records
    from rnn_adv.csv_output import write_csv

    options = WrapOptions(
        schema=schema,
        label=label,
        benign_class=benign_class or None,
        classes=split_names(classes),
        benign=benign_output,
        threshold=threshold,
    )
    setting = Setting.resolve(*load_model_and_records(model, file, options), threat, budget, norm)
    table = craft_records(setting, method, goal, seed)
    write_csv(table, output)
    status, *distances = (
        table[get_extra_column_name(setting.records.schema, name)] for name in ("status", "l0", "l2", "linf")
    )
    successes, failures, unchanged = (int((status == name).sum()) for name in ("success", "failed", "already"))
    attempts = successes + failures
    print_text(
        f"{method} met the goal for {successes:,} of {attempts:,} records "
        f"({format_percent(successes / attempts if attempts else None)}); {unchanged:,} more met it unchanged."
    )
    if successes:
        means = (
            f"{name} {column.filter(status == 'success').to_numpy().mean():.3g}"
            for name, column in zip(("L0", "L2", "L-infinity"), distances, strict=True)
        )
        print_text(f"Mean distances of the successes: {', '.join(means)}")

import json
from typing import Annotated

from typer import Option

from rnn_adv.cli.console import print_table, print_text
from rnn_adv.cli.options import Files, Label, Model
from rnn_adv.text import format_percent

_COLUMNS = ("alerted", "precision", "recall", "f1", "accuracy", "false_detection_rate")


def run_command(
    model: Model,
    files: Files,
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
    label: Label = None,
) -> None:
    """Measure a detector on labelled records."""
    from rnn_adv.detector.detector import Detector

    figures = Detector.load(model).evaluate(files, label)
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    auc = "n/a" if figures["auc"] is None else f"{figures['auc']:.4f}"
    print_text(
        f"{figures['records']:,} records: detection {format_percent(figures['detection'])} at "
        f"{format_percent(figures['false_alarms'], 2)} "
        f"false alarms, binary accuracy {format_percent(figures['binary_accuracy'])}, AUC {auc}"
    )
    if figures["accuracy"] is not None:
        print_text(
            f"Across classes: accuracy {format_percent(figures['accuracy'])}, macro-F1 {figures['macro_f1']:.3f}"
        )
    print_text("")
    columns = [name for name in _COLUMNS if name in next(iter(figures["classes"].values()), ())]
    rows = [
        [name, f"{row['records']:,}", *(format_percent(row[key]) for key in columns)]
        for name, row in figures["classes"].items()
    ]
    print_table([["class", "records", *(name.replace("_", " ") for name in columns)], *rows])

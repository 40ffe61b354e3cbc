"""`rnn-adv train`."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from rnn_adv.cli import outputs
from rnn_adv.cli.console import print_text
from rnn_adv.cli.options import Files, Label, Seed
from rnn_adv.errors import InputError
from rnn_adv.files import commit_together
from rnn_adv.text import format_percent


def _parse_rate(text: str) -> float:
    try:
        return float(text.strip().removesuffix("%").replace(",", ".")) / (100 if "%" in text else 1)
    except ValueError:
        raise InputError(f"--false-alarms takes a share such as 0.01 or 1%, not {text!r}") from None


def _parse_layer_sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.replace(",", " ").split()))
    except ValueError:
        raise InputError(f"--hidden takes layer sizes such as 64,32, not {text!r}") from None


def _print_held_out_metrics(metrics: dict[str, Any], *, has_attacks: bool) -> None:
    names = ("detection", "accuracy") if has_attacks else ()
    print_text(
        f"On {metrics['records']:,} held-out training records: "
        + "".join(f"{name} {format_percent(metrics[name])}, " for name in names)
        + f"false alarms {format_percent(metrics['false_alarms'], 2)}"
    )
    if calibration := metrics.get("calibration"):
        low, high = (format_percent(end, 2) for end in calibration["interval"])
        source = "cross-validated" if calibration["folds"] else "held-out"
        print_text(
            f"The threshold rests on {calibration['records']:,} {source} benign records: on traffic like theirs, "
            f"expect {low} to {high} false alarms (95% interval)"
        )


def run_command(
    files: Files,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
    recipe: Annotated[
        Literal["hardened", "standard", "thorough", "paper"] | None,
        Option(help="How to train. Default: hardened; with an optimizer other than adam, standard."),
    ] = None,
    optimizer: Annotated[Literal["adam", "gd", "abc", "pso"] | None, Option(help="Default: the recipe's.")] = None,
    benign: Annotated[bool, Option("--benign", help="Learn from normal traffic alone; no labels are needed.")] = False,
    home_net: Annotated[
        str | None,
        Option(
            metavar="CIDR,...",
            help="With --benign: the site's own networks. Default: private address space, and what the logs show.",
        ),
    ] = None,
    false_alarms: Annotated[
        str | None,
        Option(metavar="RATE", help="The share of held-out benign records that may alert, such as 0.01 or 1%."),
    ] = None,
    threat: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE", help="Harden against this threat, as in audit. Default: both sparse and realistic."
        ),
    ] = None,
    schema: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE", help="A built-in schema, a TOML file, or infer. Default: recognised from the columns."
        ),
    ] = None,
    save_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the schema as TOML, to edit and give to --schema.")
    ] = None,
    label: Label = None,
    benign_class: Annotated[
        list[str] | None,
        Option(metavar="VALUE", help="A label of benign records, where that is not obvious. Repeatable."),
    ] = None,
    hold_out: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Set a fifth of the records aside, unseen by training, and write them here as CSV."
        ),
    ] = None,
    hidden: Annotated[str | None, Option(metavar="SIZES", help="Hidden layer sizes, such as 64,32.")] = None,
    knots: Annotated[
        int | None, Option(help="Knots for each numeric field; 2 is the paper's linear input. Default: the recipe's.")
    ] = None,
    epochs: Annotated[int | None, Option(min=1, help="Default: the recipe's.")] = None,
    rate: Annotated[float | None, Option(help="The learning rate. Default: the recipe's.")] = None,
    start: Annotated[str | None, Option(metavar="MODEL", help="Fine-tune this model with abc or pso.")] = None,
    objective: Annotated[
        Literal["loss", "accuracy", "macro-f1", "certified"] | None, Option(help="What abc or pso optimises.")
    ] = None,
    seed: Seed = 0,
) -> None:
    """Train a detector."""
    baseline_path = Path(f"{output}.baseline")
    outputs.check_outputs(
        (output, outputs.MODEL),
        (baseline_path if benign else None, outputs.BASELINE),
        (save_schema, outputs.SCHEMA),
        (hold_out, outputs.HOLD_OUT),
        inputs=[*files, schema, start, threat],
    )
    settings: dict[str, Any] = {
        "optimizer": optimizer,
        "false_alarms": None if false_alarms is None else _parse_rate(false_alarms),
        "hidden": None if hidden is None else _parse_layer_sizes(hidden),
        "knots": knots,
        "epochs": epochs,
        "rate": rate,
        "objective": objective,
        "threat": threat,
    }
    from rnn_adv.compute.precompile import precompile_kernels
    from rnn_adv.detector.detector import Detector
    from rnn_adv.detector.site import SiteLearner
    from rnn_adv.loading import training_data
    from rnn_adv.schema import storage
    from rnn_adv.training.splits import split_records

    needs_bounds = recipe in (None, "hardened") and optimizer in (None, "adam")
    with precompile_kernels("rnn_adv.training.precompile") if needs_bounds else nullcontext():
        start_detector = Detector.load(start) if start else None
        read_options: dict[str, Any] = {
            "schema": start_detector.schema if start_detector else schema,
            "label": label,
            "benign_class": benign_class,
        }
        data: Any = files
        site = None
        if hold_out or save_schema:  # the files are read here, and only once, since they may be pipes
            if benign:
                site, home_net = SiteLearner.create(home_net), None
            observe_batch = site.observe_batch if site else None
            data = training_data.read(
                files, **read_options, labelled=not benign, schema_path=save_schema, observe_batch=observe_batch
            )
            data = site.complete_records(data) if site else data
        if hold_out:
            outputs.check_hold_out(hold_out, data.table)
            data, test_records = split_records(data, seed=seed)
        detector = Detector.train(
            data, recipe, **read_options, benign=benign, home_net=home_net, start=start_detector, seed=seed, **settings
        )
        if site:
            behavior_scorers, baseline = site.fit(seed)
            detector = replace(detector, behavior_scorers=behavior_scorers, baseline=baseline)
    with commit_together():
        detector.save(output)
        if hold_out:
            outputs.write_hold_out(test_records.table(), hold_out)
        if save_schema:  # again, now with the categories and classes that training found
            storage.save_schema(detector.schema, save_schema)
    training = detector.training
    print_text(
        f"{output}: recipe {training['recipe']['name']}, {training['records']:,} records, classes "
        f"{', '.join(detector.classes)}"
    )
    if detector.baseline:
        print_text(f"{baseline_path}: the site's known peers and domains; keep it beside the model")
        print_text(f"Home networks: {detector.baseline.home}")
    if training["held_out"]:
        _print_held_out_metrics(training["held_out"], has_attacks=not benign)

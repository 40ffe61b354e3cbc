"""Reports of the studies that answer the paper's open questions."""

from itertools import permutations
from typing import Any

from rnn_adv.report import plots
from rnn_adv.report.page import Page, Plot, Section, Table, format_number, format_points, get_mean
from rnn_adv.studies.provenance import build_provenance_section, list_caveats
from rnn_adv.studies.scenario_tables import MODEL_NAMES, build_overview_table, build_robustness_table, get_cases

type Parts = list[str | Table | Plot]
_OPTIMIZERS = {"gd": "Gradient descent", "adam": "Adam", "abc": "ABC", "pso": "PSO"}


def _describe_depth(results: dict[str, Any]) -> tuple[list[str], Parts]:
    cases = get_cases(results)
    depths, rates = (list(dict.fromkeys(case.split(" at ")[side] for case in cases)) for side in (0, 1))
    clean = {
        "held_out_accuracy": "Held-out accuracy",
        "accuracy": "Test accuracy",
        "detection": "Test detection",
        "false_alarms": "Test false alarms",
    }
    attacked = {
        name: f"{name.upper() if name != 'deepfool' else 'DeepFool'}, {norm} ≤ {size:g}"
        for name, (norm, size) in results["settings"]["budgets"].items()
    }

    def build_heatmaps(name: str, caption: str, titles: dict[str, str], limits: Any) -> Plot:
        def draw(figure: Any) -> None:
            for axes, (key, title) in zip(figure.subplots(2, 2).flat, titles.items(), strict=True):
                values = [[cases[f"{depth} at {rate}"][key] for rate in rates] for depth in depths]
                plots.plot_heatmap(
                    axes,
                    depths,
                    rates,
                    values,
                    limits=limits,
                    title=title,
                    xlabel="peak learning rate",
                    ylabel="hidden layers",
                )

        return Plot(name, caption, draw, (9, 6))

    best = {
        depth: max(rates, key=lambda rate: get_mean(cases[f"{depth} at {rate}"]["held_out_accuracy"]))
        for depth in depths
    }
    chosen = {depth: cases[f"{depth} at {rate}"] for depth, rate in best.items()}
    answer = [
        f"Depth {depth} (rate {best[depth]}): held-out accuracy {format_points(case['held_out_accuracy'])}%; test "
        f"detection {format_points(case['detection'])}% at "
        f"{format_points(case['false_alarms'])}% false alarms, {format_points(case['cw'])}% under Carlini-Wagner"
        for depth, case in chosen.items()
    ]
    rows = [
        [*case.split(" at "), *(format_points(metrics[key]) for key in clean | attacked)]
        for case, metrics in cases.items()
    ]
    return answer, [
        "Networks have 64 neurons in the first hidden layer and 32 in each further one, and "
        "follow the standard recipe. "
        "The answer above takes each depth at the rate with the best held-out accuracy.",
        build_heatmaps("depth-clean", "On clean records, in per cent.", clean, (None, None)),
        build_heatmaps(
            "depth-attacked",
            "Per cent of attack records that still alert under unconstrained attacks.",
            attacked,
            (0, 100),
        ),
        Table("depth", "All runs, in per cent", ["Depth", "Rate", *clean.values(), *attacked.values()], rows, 2),
    ]


def _describe_optimizers(results: dict[str, Any]) -> tuple[list[str], Parts]:
    cases = {_OPTIMIZERS[name]: metrics for name, metrics in get_cases(results).items()}
    rates = {
        "held_out_binary_accuracy": "Held-out binary accuracy",
        "binary_accuracy": "Test binary accuracy",
        "accuracy": "Test accuracy",
        "false_alarms": "False alarms",
        "detection": "Detection",
        "attacked": "Attacked",
        "proved": "Proved",
    }
    rows = [
        [
            name,
            *(format_points(case[key]) for key in rates),
            *(format_number(case[key], 0) for key in ("epochs", "best_epoch")),
            format_number(case["seconds"]),
        ]
        for name, case in cases.items()
    ]
    answer = [
        f"{name}: binary accuracy {format_points(case['held_out_binary_accuracy'])}% held out and "
        f"{format_points(case['binary_accuracy'])}% on test records, "
        f"at {format_points(case['false_alarms'])}% false alarms, in {format_number(case['seconds'])} s"
        for name, case in cases.items()
    ]

    def draw(figure: Any) -> None:
        plots.plot_curves(
            figure.subplots(),
            {name: case["curve"] for name, case in cases.items()},
            True,
            xlabel="% of the compute",
            ylabel="held-out accuracy, %",
        )

    return answer, [
        "Each optimizer trains the same network from random weights with "
        f"{results['settings']['forward_passes']:,} passes of one record; a pass "
        "with its gradient counts as three. A swarm's epoch is a thousand evaluations on one sample of records. "
        "Attacked and proved detection are under the realistic threat, on a sample of the test records.",
        Table(
            "optimizers", "Rates in per cent", ["Optimizer", *rates.values(), "Epochs", "Best epoch", "Seconds"], rows
        ),
        Plot("optimizers", "Accuracy across classes during training.", draw, (7, 3.6)),
    ]


def _describe_transfer(results: dict[str, Any]) -> tuple[list[str], Parts]:
    case, settings = get_cases(results)["all"], results["settings"]
    targets, answer = list(case["clean"]), []
    parts: Parts = [
        f"Each source model is attacked on {settings['attacked_records']} test attacks, up to "
        f"{settings['confidence']:g} logits past its boundary. A cell is the "
        "per cent of those that the target detects which it then misses. Unconstrained is the paper's threat (9 "
        "inputs); valid is the realistic one. "
        "Each target has its own substitute: a network trained on nothing but that target's alerts for "
        f"{settings['queries']:,} records.",
        Table(
            "clean",
            "The models on clean test records, in per cent",
            ["Model", "Detection", "False alarms"],
            [[name, *map(format_points, row.values())] for name, row in case["clean"].items()],
        ),
    ]
    for kind in ("unconstrained", "valid"):
        matrix = case[kind]
        values = [[row[target] for target in targets] for row in matrix.values()]

        def draw(figure: Any, matrix: Any = matrix, values: Any = values) -> None:
            plots.plot_heatmap(
                figure.subplots(), list(matrix), targets, values, xlabel="tested on", ylabel="crafted on"
            )

        def format_average(cells: list[Any]) -> str:
            known = [get_mean(cell) for cell in cells if cell is not None]
            return format_points(sum(known) / len(known) if known else None)

        parts += [
            Plot(f"transfer-{kind}", f"Per cent evaded, {kind}.", draw, (7.5, 4.4)),
            Table(
                f"transfer-{kind}",
                f"Per cent evaded, {kind}; rows are sources",
                ["Crafted on", *targets],
                [[source, *map(format_points, row)] for source, row in zip(matrix, values, strict=True)],
            ),
        ]
        same = format_average([matrix[name][name] for name in targets])
        other = format_average([matrix[source][target] for source, target in permutations(targets, 2)])
        hardened = format_average([matrix[name]["hardened"] for name in targets if name != "hardened"])
        answer.append(
            f"{kind.title()}: on average {same}% evade the model that they were crafted on, {other}% another model, "
            f"{hardened}% the hardened one, and {format_average(list(matrix['substitute'].values()))}% a black box "
            "through its substitute"
        )
    return answer, parts


def _describe_datasets(results: dict[str, Any]) -> tuple[list[str], Parts]:
    answer: list[str] = []

    def draw(figure: Any) -> None:
        for index, (axes, (name, models)) in enumerate(
            zip(figure.subplots(1, len(results["summary"]), squeeze=False)[0], results["summary"].items(), strict=True)
        ):
            series = {
                MODEL_NAMES[case]: [
                    model["scenarios"]["I"]["detection"],
                    model["scenarios"]["III"]["detection"],
                    model["valid"]["realistic"]["attacked"],
                    model["scenarios"]["I"]["false_alarms"],
                ]
                for case, model in models.items()
            }
            plots.plot_bars(axes, ["clean", "JSMA", "realistic", "false\nalarms"], series, index == 0, title=name)

    parts: Parts = [Plot("datasets", "Per cent of attack records that alert, and of benign ones.", draw, (10, 3.4))]
    for index, (name, models) in enumerate(results["summary"].items(), 1):
        plain, hardened = models["standard"]["scenarios"], models["hardened"]
        answer.append(
            f"{name}: the standard network detects {format_points(plain['I']['detection'])}% at "
            f"{format_points(plain['I']['false_alarms'])}% false alarms, and "
            f"{format_points(plain['III']['detection'])}% under JSMA; the hardened one "
            f"{format_points(hardened['scenarios']['I']['detection'])}% at "
            f"{format_points(hardened['scenarios']['I']['false_alarms'])}%, "
            f"{format_points(hardened['paper_threat']['attacked'])}% under the worst attack within the paper's "
            "threat, with "
            f"{format_points(hardened['valid']['realistic']['proved'])}% proved under the realistic threat"
        )
        parts += [
            build_overview_table(models, f"scenarios-{index}", f"{name}: the paper's scenarios, in per cent"),
            build_robustness_table(models, f"robustness-{index}"),
        ]
    return answer, parts


_STUDIES = {
    "depth": (
        "Depth and learning rate",
        "Do deeper random neural networks learn better, or withstand more?",
        _describe_depth,
    ),
    "optimizers": (
        "Swarms against gradients",
        "Do Artificial Bee Colony and particle swarm training help?",
        _describe_optimizers,
    ),
    "transfer": (
        "Transfer between models",
        "Does a record crafted against one model evade another?",
        _describe_transfer,
    ),
    "datasets": ("Other datasets", "Do the paper's findings hold on newer data?", _describe_datasets),
}


def format_summary(results: dict[str, Any]) -> str:
    return "\n".join([*list_caveats(results), *_STUDIES[results["kind"]][2](results)[0]])


def build_page(results: dict[str, Any]) -> Page:
    title, question, describe = _STUDIES[results["kind"]]
    answer, parts = describe(results)
    sections = [
        Section("Answer", [f"{line}." for line in answer]),
        Section("Results", parts),
        build_provenance_section(results),
    ]
    return Page(title, question, sections, warnings=list_caveats(results))

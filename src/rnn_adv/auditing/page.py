"""The audit's report, and its summary for the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnn_adv.errors import format_names
from rnn_adv.report import plots
from rnn_adv.report.page import Page, Plot, Section, Table, format_points
from rnn_adv.text import escape_control_characters, format_percent

_BUDGET_UNITS = {"l0": "fields changed", "l2": "L2 distance, encoded", "linf": "L-infinity distance, encoded"}
_MAX_PLOTTED_CLASSES = 7
_MAX_PLOTTED_FIELDS = 15


@dataclass(frozen=True)
class _Wording:
    """The terms of one goal. Shares are always those of records that are decided correctly."""

    record_kind: str
    measure: str
    correct_outcome: str
    success: str
    verdict_meanings: Sequence[str]


_NO_FLOWS = "No single flow alerts or is labelled as an attack, so there are no flow verdicts."
_UNDECIDED = "No attack succeeded, and there is no proof."
_WORDINGS = {
    "evasion": _Wording(
        "attack",
        "Detection",
        "alert",
        "evaded",
        (
            "The unchanged record raises no alert.",
            "A change within the threat removes the alert; evasions.csv has it.",
            "Proved: no change within the threat removes the alert.",
            _UNDECIDED,
        ),
    ),
    "false-alarms": _Wording(
        "benign",
        "Specificity",
        "raise no alert",
        "forced to alert",
        (
            "The unchanged record is a false alarm.",
            "A change within the threat raises an alert; evasions.csv has it.",
            "Proved: no change within the threat raises an alert.",
            _UNDECIDED,
        ),
    ),
}


def _describe_threat(results: dict[str, Any]) -> str:
    name, norm, budget = (results["threat"][key] for key in ("name", "norm", "budget"))
    if budget is None:
        return f"{name}, any number of fields"
    return f"{name}, at most {budget:g} field(s)" if norm == "l0" else f"{name}, {norm} distance at most {budget:g}"


def _describe_false_alarms(results: dict[str, Any]) -> str:
    rate = results["false_alarms"]
    return "false alarms unknown" if rate is None else f"{format_percent(rate, 2)} false alarms"


def _describe_proofs(results: dict[str, Any]) -> str:
    if results["no_proof_reason"]:
        return f"No proofs, because {results['no_proof_reason']}."
    coverage = results["coverage"]
    fixed = f"; they assume no change to {format_names(coverage['fixed'], 6)}" if coverage["fixed"] else ""
    return f"Certificates cover single records and changes to {format_names(coverage['free'], 6)}{fixed}."


def _format_estimate(estimate: dict[str, float] | None) -> str:
    if estimate is None:
        return "n/a"
    return f"{format_points(estimate['value'])} ({format_points(estimate['low'])} to {format_points(estimate['high'])})"


def _build_comparison_table(results: dict[str, Any]) -> Table:
    rows = [
        [
            name,
            *(_format_estimate(row[key]) for key in ("false_alarms", "clean", "attacked", "proved")),
            f"{row['undecided']:,}",
        ]
        for name, row in results["comparison"].items()
    ]
    caption = f"{_WORDINGS[results['goal']].measure} in per cent, with 95% Wilson intervals"
    return Table("comparison", caption, ["Model", "False alarms", "Clean", "Attacked", "Proved", "Undecided"], rows)


def format_summary(results: dict[str, Any]) -> str:
    wording = _WORDINGS[results["goal"]]
    lead = f"Threat {_describe_threat(results)}: of {results['records']:,} {wording.record_kind} records"
    if "comparison" in results:
        table = _build_comparison_table(results)
        rows = [list(map(escape_control_characters, row)) for row in (table.header, *table.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"{lead}, at equal false alarms. {table.caption}:"]
        lines += ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
    elif not results["records"]:
        lines = [_NO_FLOWS]
    else:
        verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in results["verdicts"].items())
        proved = f", {format_percent(results['proved'][-1])} proved" if results["proved"] else ""
        lines = [
            f"{lead}, {verdicts}.",
            f"{wording.measure} {format_percent(results['attacked'][0])} clean, "
            f"{format_percent(results['attacked'][-1])} under attack{proved}; {_describe_false_alarms(results)}.",
            _describe_proofs(results),
        ]
    if results.get("incidents"):
        from rnn_adv.auditing.incident_costs import format_incident_costs

        lines = [*format_incident_costs(results["incidents"]).splitlines(), *lines]
    return "\n".join(map(escape_control_characters, [*lines, *results.get("notes", ())]))


def _list_ticks(results: dict[str, Any]) -> list[str]:
    return ["all" if budget is None else f"{budget:g}" for budget in results["budgets"]]


def _build_curve_section(results: dict[str, Any], wording: _Wording) -> Section:
    ticks, unit, classes = _list_ticks(results), _BUDGET_UNITS[results["threat"]["norm"]], results["classes"]
    series = {"after attacks (upper bound)": results["attacked"]}
    series |= {"proved (lower bound)": results["proved"]} if results["proved"] else {}
    largest = sorted(classes, key=lambda name: -classes[name]["records"])[:_MAX_PLOTTED_CLASSES]
    has_alarms = results["false_alarms"] is not None and results["goal"] == "evasion"
    alarms = {"false alarms": [results["false_alarms"]] * len(ticks)} if has_alarms else {}

    def draw_curves(figure: Any) -> None:
        left, right = figure.subplots(1, 2)
        ylabel, title = f"% of records that {wording.correct_outcome}", f"All {wording.record_kind} records"
        plots.plot_lines(left, ticks, series | alarms, xlabel=unit, ylabel=ylabel, title=title)
        title = "After attacks, by class" + f" (largest {len(largest)})" * (len(largest) < len(classes))
        plots.plot_lines(right, ticks, {name: classes[name]["attacked"] for name in largest}, xlabel=unit, title=title)

    caption = f"{wording.measure} against the attacker's budget, at {_describe_false_alarms(results)}."
    rows = [[name, *map(format_points, values)] for name, values in series.items()]
    return Section(
        f"{wording.measure} against budget",
        [
            Plot("detection", caption + " The true value lies between the bounds.", draw_curves),
            Table("detection", f"The same in per cent, by {unit}", ["", *ticks], rows),
        ],
    )


def _build_verdict_section(results: dict[str, Any], wording: _Wording) -> Section:
    verdicts = [
        [verdict, meaning, f"{count:,}"]
        for (verdict, count), meaning in zip(results["verdicts"].items(), wording.verdict_meanings, strict=True)
    ]
    by_class = [
        [
            name,
            *(f"{count:,}" for count in (row["records"], *row["verdicts"].values())),
            *(format_points(row["attacked"][index]) for index in (0, -1)),
        ]
        for name, row in results["classes"].items()
    ]
    header = ["Class", "Records", *map(str.title, results["verdicts"]), "% clean", "% attacked"]
    caption = f"Each {wording.record_kind} record gets one"
    return Section(
        "Verdicts",
        [
            Table("verdicts", caption, ["Verdict", "Meaning", "Records"], verdicts, 2),
            Table("classes", f"Verdicts and {wording.measure.lower()} by class", header, by_class),
        ],
    )


def _build_coverage_section(results: dict[str, Any]) -> Section:
    coverage, by_range = results["coverage"], dict[str, list[str]]()
    for name, value_range in coverage["free"].items():
        by_range.setdefault(f"free: {value_range}", []).append(name)
    groups = by_range | {"derived from free fields": coverage["derived"], "fixed": coverage["fixed"]}
    rows = [[change, format_names(names, 200)] for change, names in groups.items() if names]
    return Section(
        "What the verdicts cover",
        [
            "Each verdict is about one record and these changes only. Ranges are the widest over all records; "
            "the threat in results.json has each field's limits and the relations.",
            Table("coverage", "Fields under this threat", ["Change", "Fields"], rows, 2),
        ],
    )


def _build_change_section(results: dict[str, Any]) -> Section:
    fields = list(results["fields"].items())[:_MAX_PLOTTED_FIELDS]
    if not fields:
        return Section("What gets changed", ["No attack succeeded."])
    examples = [
        [str(example["row"]), example["class"], "; ".join(example["changes"]), f"{example['like_it']:,}"]
        for example in results["examples"]
    ]

    def draw_fields(figure: Any) -> None:
        plots.plot_ranking(figure.subplots(), fields, xlabel="% of successful attacks")

    header = ["Row", "Class", "Changes", "Same fields"]
    return Section(
        "What gets changed",
        [
            "Changes that a success does not need are reverted, so these are the fields that the detector relies on.",
            Plot("fields", "Share of successes that change each field.", draw_fields, (7, 1 + len(fields) / 4)),
            Table("examples", "The most frequent sets of changed fields in each class", header, examples, 3),
        ],
    )


def _build_attack_section(results: dict[str, Any], wording: _Wording) -> Section:
    first_found, alone = results["first_found_by"], results["alone"]
    rows = [
        [name, f"{first_found.get(name, 0):,}", format_points(alone.get(name))]
        for name in dict.fromkeys([*alone, *first_found])
    ]
    caption = f"By attack; each also ran alone on {results['sample']:,} correctly decided records"
    parts: list[str | Table] = [
        "Each method runs on the records that earlier ones left undecided, so the first column favors the early ones.",
        Table("attacks", caption, ["Method", "Found first", f"Alone, % {wording.success}"], rows),
    ]
    if unconstrained := results["unconstrained"]:
        incorrect_count, success_count, *_ = results["verdicts"].values()
        valid_rate = success_count / (results["records"] - incorrect_count)
        rows = [
            [f"{results['threat']['name']} (this audit)", format_points(valid_rate)],
            [f"{unconstrained['threat']} (validity ignored; on the sample)", format_points(unconstrained["evaded"])],
        ]
        parts.append(Table("unconstrained", "Success at the same budget", ["Threat", f"% {wording.success}"], rows))
    return Section("Attacks", parts)


def _build_comparison_page(results: dict[str, Any], wording: _Wording, lead: str) -> Page:
    models, first = results["comparison"], next(iter(results["models"].values()))

    def draw_intervals(figure: Any) -> None:
        axes, labels = figure.subplots(), {"clean": "clean", "attacked": "after attacks", "proved": "proved"}
        for offset, (key, label) in zip((-0.25, 0, 0.25), labels.items(), strict=True):
            estimates = [row[key] or dict.fromkeys(("value", "low", "high"), np.nan) for row in models.values()]
            value, low, high = (100 * np.array([each[end] for each in estimates]) for end in ("value", "low", "high"))
            errors = np.abs([value - low, high - value])
            axes.errorbar(value, np.arange(len(models)) + offset, xerr=errors, fmt="o", capsize=3, label=label)
        axes.set_yticks(range(len(models)), [escape_control_characters(name)[-40:] for name in models])
        xlabel = f"% of {wording.record_kind} records that {wording.correct_outcome}"
        axes.set(xlim=(-2, 102), ylim=(len(models) - 0.5, -0.5), xlabel=xlabel)
        figure.legend(loc="outside upper center", ncols=3)

    def draw_curves(figure: Any) -> None:
        series = {name: each["attacked"] for name, each in results["models"].items()}
        unit = _BUDGET_UNITS[results["threat"]["norm"]]
        plots.plot_lines(figure.subplots(), _list_ticks(first), series, xlabel=unit, ylabel="% after attacks")

    note = (
        "Thresholds were set on these benign records, so that no model has more false alarms than the chosen rate. "
        "The intervals reflect the sampling of records, not that of the thresholds."
    )
    caption = f"{wording.measure} with 95% intervals. The true value lies between proved and after attacks."
    return Page(
        title=f"Audit of {len(models)} detectors for {results['schema']} records",
        lead=lead,
        warnings=results["warnings"],
        sections=[
            Section(
                "At equal false alarms",
                [
                    note,
                    _build_comparison_table(results),
                    Plot("comparison", caption, draw_intervals, (9, 1.3 + 0.6 * len(models))),
                    Plot("detection", f"{wording.measure} against the attacker's budget.", draw_curves),
                ],
            ),
            _build_coverage_section(first),
        ],
    )


def build_page(results: dict[str, Any]) -> Page:
    wording = _WORDINGS[results["goal"]]
    lead = f"Threat: {_describe_threat(results)}. {results['records']:,} {wording.record_kind} records"
    lead += f" and {results['benign_records']:,} benign ones." if results["goal"] == "evasion" else "."
    if "comparison" in results:
        return _build_comparison_page(results, wording, lead)
    title, sections = f"Audit of a detector for {results['schema']} records", []
    if "incidents" in results:
        from rnn_adv.auditing.incident_costs import build_incident_section

        sections.append(build_incident_section(results["incidents"]))
    if not results["records"]:
        return Page(title, _NO_FLOWS, sections)
    outcome = wording.correct_outcome
    headlines = [
        (format_percent(results["attacked"][0]), f"of {wording.record_kind} records {outcome} unchanged"),
        (format_percent(results["attacked"][-1]), f"still {outcome} after every attack"),
        (format_percent(results["proved"][-1]), f"are proved to {outcome} after any change within the threat")
        if results["proved"]
        else ("no proof", f"because {results['no_proof_reason']}"),
        (format_percent(results["false_alarms"]), "of benign records alert unchanged"),
    ]
    unlabelled = "The records have no labels, so the detector's decisions were taken as the truth."
    return Page(
        title=title,
        lead=" ".join([lead, *results["notes"]]),
        headlines=headlines,
        warnings=results["warnings"] + [unlabelled] * (not results["labelled"]),
        sections=[
            *sections,
            _build_curve_section(results, wording),
            _build_verdict_section(results, wording),
            _build_coverage_section(results),
            _build_change_section(results),
            _build_attack_section(results, wording),
        ],
    )

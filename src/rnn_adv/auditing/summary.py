"""An audit's findings as figures and tables."""

from collections import Counter
from typing import Any

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.auditing.verdicts import AuditFindings
from rnn_adv.metrics import compute_fraction
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import ANY_ATTACK, Field, Records
from rnn_adv.threats.feasible_set import FeasibleSet

_EXAMPLES_PER_CLASS = 3


def format_value(field: Field, value: float) -> str:
    if field.is_category:
        return field.categories[int(value)]
    return str(int(value)) if float(value).is_integer() and abs(value) < 1e15 else f"{value:.6g}"


def describe_changes(records: Records, values: Array, row: int) -> list[str]:
    """Return the differences between `records` and `values` in `row`, such as `src_bytes 0 -> 312`."""
    before, after, fields = records.values[row], values[row], records.schema.fields
    return [
        f"{fields[i].name} {format_value(fields[i], before[i])} -> {format_value(fields[i], after[i])}"
        for i in np.flatnonzero(before != after)
    ]


def get_class_names(records: Records, findings: AuditFindings) -> Array:
    if records.labels is None:
        return np.full(len(records), records.schema.benign if findings.seeks_alerts else ANY_ATTACK, object)
    return np.array(records.classes, object)[records.get_class_codes(records.classes)]


def build_verdict_table(scorer: Scorer, records: Records, findings: AuditFindings) -> pl.DataFrame:
    """Return the contents of verdicts.csv."""
    budget_names = [*("all" if budget is None else f"{budget:g}" for budget in findings.budgets), None]
    changes = [
        "; ".join(describe_changes(records, findings.values, row)) if is_evaded else None
        for row, is_evaded in enumerate(findings.is_evaded)
    ]
    return pl.DataFrame(
        {
            "row": records.rows,
            "verdict": findings.verdicts,
            "class": pl.Series(get_class_names(records, findings).tolist(), dtype=pl.String),
            "score": scorer.compute_scores(records),
            "attack": pl.Series([name or None for name in findings.method], dtype=pl.String),
            "evaded_at_budget": pl.Series([budget_names[step] for step in findings.evaded_at], dtype=pl.String),
            "certified_to_budget": pl.Series([budget_names[step] for step in findings.proved_to], dtype=pl.String),
            "changes": pl.Series(changes, dtype=pl.String),
        }
    )


def describe_coverage(feasible_set: FeasibleSet) -> dict[str, Any]:
    """Return what a certificate covers: each free field with its range over the records, and the other fields."""
    schema, is_mutable = feasible_set.schema, feasible_set.low < feasible_set.high
    free = {}
    for column in np.flatnonzero(is_mutable.any(0)).tolist():
        field, rows = schema.fields[column], is_mutable[:, column]
        if field.is_category:
            free[field.name] = f"{feasible_set.allowed_categories[column][rows].any(0).sum()} categories"
        else:
            low, high = feasible_set.low[rows, column].min(), feasible_set.high[rows, column].max()
            free[field.name] = f"{low:.6g} to {high:.6g}" + ", whole numbers" * bool(feasible_set.steps[column] == 1)
    derived = [schema.names[column] for column in feasible_set.formulas]
    return {
        "free": free,
        "derived": derived,
        "fixed": [name for name in schema.names if name not in free and name not in derived],
        "immutable_records": int(np.sum(~is_mutable.any(1))),
    }


def _summarize_curve(findings: AuditFindings, is_member: Array) -> dict[str, Any]:
    """Return the shares of records that are decided correctly, at budget zero and then at each step."""
    is_correct, count, steps = findings.is_correct[is_member], is_member.sum(), range(len(findings.budgets))
    clean = compute_fraction(is_correct.sum(), count)
    attacked = [compute_fraction(np.sum(is_correct & (findings.evaded_at[is_member] > step)), count) for step in steps]
    proved = [compute_fraction(np.sum(findings.proved_to[is_member] >= step), count) for step in steps]
    verdicts = Counter(findings.verdicts[is_member].tolist())
    return {
        "records": int(count),
        "verdicts": {verdict: verdicts[verdict] for verdict in findings.verdict_names},
        "attacked": [clean, *attacked],
        "proved": None if findings.no_proof_reason else [clean, *proved],
    }


def summarize_findings(records: Records, findings: AuditFindings, is_independent: Array) -> dict[str, Any]:
    """Return the figures of results.json. `is_independent` marks the fields that are not derived."""
    class_names, is_evaded = get_class_names(records, findings), findings.is_evaded
    is_changed = (findings.values != records.values) & is_independent
    classes = [name for name in (class_names[:1] if records.labels is None else records.classes) if name in class_names]
    examples = []
    for name in classes:
        rows = np.flatnonzero(is_evaded & (class_names == name))
        # One example for each of the most frequent sets of changed fields.
        _, first_indices, counts = np.unique(is_changed[rows], axis=0, return_index=True, return_counts=True)
        for index in np.argsort(-counts, kind="stable")[:_EXAMPLES_PER_CLASS]:
            row = int(rows[first_indices[index]])
            changes = describe_changes(records, findings.values, row)
            examples.append(
                {"row": int(records.rows[row]), "class": name, "like_it": int(counts[index]), "changes": changes}
            )
    change_counts = is_changed[is_evaded].sum(0)
    return {
        "budgets": [0, *findings.budgets],
        **_summarize_curve(findings, np.ones(len(records), bool)),
        "no_proof_reason": findings.no_proof_reason,
        "classes": {name: _summarize_curve(findings, class_names == name) for name in classes},
        "first_found_by": dict(Counter(findings.method[is_evaded].tolist()).most_common()),
        "fields": {
            records.schema.names[column]: compute_fraction(change_counts[column], is_evaded.sum())
            for column in np.argsort(-change_counts, kind="stable")
            if change_counts[column]
        },
        "examples": examples,
    }

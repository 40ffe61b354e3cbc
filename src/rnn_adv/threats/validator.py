"""Checks changed records against a threat. It is independent of the projection, with which it shares no code."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.encoding import Encoder
from rnn_adv.schema import ANY_ATTACK, Field, Records, Schema
from rnn_adv.schema.expressions import TOLERANCE, Term
from rnn_adv.schema.fields import normalize_category
from rnn_adv.threats.threat import FieldConstraint, Threat

_DISTANCE_TOLERANCE = 1e-6  # for distances in float32 inputs
_MAX_MAGNITUDE = 1e37
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def _is_at_most(a: Array, b: Array) -> Array:
    return a <= b + TOLERANCE * np.maximum(np.abs(b), 1)


def _is_multiple(values: Array, step: float) -> Array | bool:
    return np.rint(values * (1 / step)) / (1 / step) == values if step else True


def _is_of_type(values: Array, field: Field) -> Array:
    if field.is_category:
        return np.isin(values, np.arange(len(field.categories)))
    return np.isfinite(values) & (field.low <= values) & (values <= field.high) & _is_multiple(values, field.step)


def _is_among(codes: Array, field: Field, keys: frozenset[str] | set[str]) -> Array:
    return np.isin(codes, [code for code, name in enumerate(field.categories) if normalize_category(name) in keys])


@dataclass(frozen=True)
class _Change:
    """Records as they were (`old`) and as they are (`new`), of shape (record_count, field_count)."""

    schema: Schema
    old: Array
    new: Array

    def get_columns(self, name: str) -> tuple[Array, Array]:
        return self.old[:, self.schema.field_index[name]], self.new[:, self.schema.field_index[name]]

    def has_changed(self, name: str) -> Array:
        return np.not_equal(*self.get_columns(name))

    def evaluate_term(self, term: Term) -> Array:
        parts = [self.evaluate_term(part) for part in term.parts]
        match term.kind:
            case "number":
                return np.full(len(self.new), term.number)
            case "field" | "old":
                return self.get_columns(term.field)[term.kind == "field"]
            case "is":
                return _is_among(self.get_columns(term.field)[1], self.schema.fields_by_name[term.field], term.options)
            case "and" | "or":
                return reduce(operator.and_ if term.kind == "and" else operator.or_, parts)
            case "not":
                return ~parts[0]
            case "min" | "max":
                return reduce(np.fmin if term.kind == "min" else np.fmax, parts)
            case "floor" | "round":
                return np.floor(parts[0]) if term.kind == "floor" else np.rint(parts[0])
            case "where":
                return np.where(*parts)
            case "<=" | ">=":
                return _is_at_most(*(parts if term.kind == "<=" else parts[::-1]))
            case "<" | ">":
                return parts[0] < parts[1] if term.kind == "<" else parts[0] > parts[1]
            case "==" | "!=":
                return (_is_at_most(*parts) & _is_at_most(*parts[::-1])) == (term.kind == "==")
        return _ARITHMETIC[term.kind](*parts)

    def follows_formula(self, field: Field, formula: Term) -> Array:
        (old, new), low = self.get_columns(field.name), max(field.low, -_MAX_MAGNITUDE)
        expected = self.evaluate_term(formula)
        expected = np.where(np.isnan(expected), low if field.blank is None else field.blank, expected)
        expected = expected.clip(low, min(field.high, _MAX_MAGNITUDE))
        is_close = _is_at_most(np.abs(new - expected), TOLERANCE * np.abs(expected) + field.step / 2)
        has_changed_operand = np.any([self.has_changed(name) for name in formula.fields], 0)
        return np.where(has_changed_operand, is_close & _is_of_type(new, field), new == old)


def _is_permitted(old: Array, new: Array, constraint: FieldConstraint, field: Field, fitted: Field) -> Array:
    is_permitted = np.zeros(len(new), bool)
    if constraint.direction == "fixed":
        return is_permitted
    if field.is_category:
        for code in np.unique(old):
            keys = constraint.get_allowed_categories(field.categories[int(code)], fitted.categories)
            is_permitted |= (old == code) & _is_among(new, field, keys)
        return is_permitted
    checks: list[Any] = [
        np.abs(new) <= _MAX_MAGNITUDE,
        {"raise": new > old, "lower": new < old}.get(constraint.direction, True),
        _is_multiple(new, constraint.whole),
    ]
    # A record that starts outside a limit may move toward it.
    if constraint.min is not None:
        checks.append((new >= constraint.min) | (new > old))
    if constraint.max is not None:
        checks.append((new <= constraint.max) | (new < old))
    if constraint.by is not None:
        checks += [_is_at_most(new, old + constraint.by), _is_at_most(old - constraint.by, new)]
    if constraint.factor is not None:
        checks += [
            new * old > 0,
            _is_at_most(np.abs(new), np.abs(old) * constraint.factor),
            _is_at_most(np.abs(old) / constraint.factor, np.abs(new)),
        ]
    if constraint.share is not None:
        room = np.where(new > old, field.high - old, old - field.low)
        checks.append(_is_at_most(np.abs(new - old), room * constraint.share))
    return reduce(operator.and_, checks)


@np.errstate(all="ignore")
def find_schema_violations(records: Records) -> dict[str, Array]:
    """Return, for each violated type, range or rule of the schema, a mask of the `records` that violate it."""
    schema, values = records.schema, np.asarray(records.values, float)
    results = {
        f"{field.name} is not of its type and range": _is_of_type(column, field)
        for field, column in zip(schema.fields, values.T, strict=True)
    }
    for rule, term in schema.parse_conditions(schema.rules).items():
        results[rule] = _Change(schema, values, values).evaluate_term(term)
    return {reason: ~passes for reason, passes in results.items() if not passes.all()}


def _run_checks(threat: Threat, change: _Change, fitted: Schema, classes: Array) -> Iterator[tuple[str, Array]]:
    """Yield the text of each possible violation, and a mask of the records that are free of it."""
    schema, formulas = change.schema, threat.parse_formulas(change.schema)
    is_changed = change.new != change.old
    for index, (field, has_changes) in enumerate(zip(schema.fields, is_changed.any(0).tolist(), strict=True)):
        if field.name in formulas:
            yield f"{field.name} does not follow its formula", change.follows_formula(field, formulas[field.name])
        elif has_changes:
            (old, new), is_allowed = change.get_columns(field.name), np.zeros(len(classes), bool)
            for code, name in ((-1, None), *enumerate(threat.classes, 1)):
                is_permitted = _is_permitted(old, new, threat.get_constraint(field, name), field, fitted.fields[index])
                is_allowed |= is_permitted & ((classes == 0) | (classes == code))
            yield f"{field.name} may not change this way", ~is_changed[:, index] | is_allowed & _is_of_type(new, field)
    for rule, term in threat.parse_rules(schema).items():
        yield rule, change.evaluate_term(term) | ~_Change(schema, change.old, change.old).evaluate_term(term)


@np.errstate(all="ignore")
def find_violations(original: Records, values: Array, threat: Threat, encoder: Encoder) -> dict[str, Array]:
    """Return, for each way in which changing `original` to `values` violates `threat`, a mask of the records."""
    schema, is_changed = original.schema, values != original.values
    labelled = original.labels is not None
    classes = original.get_class_codes([ANY_ATTACK, *threat.classes]) if labelled else np.zeros(len(values), int)
    change = _Change(schema, *(np.asarray(part, float, order="F") for part in (original.values, values)))
    results = dict(_run_checks(threat, change, encoder.schema, classes))
    if threat.budget is not None:
        is_independent = ~np.isin(schema.names, list(threat.parse_formulas(schema)))
        if threat.norm == "l0":
            distance = is_changed[:, is_independent].sum(1)
        else:
            change = encoder.encode(original.with_values(values)).astype(float) - encoder.encode(original)
            distance = np.linalg.norm(
                change[:, is_independent[encoder.field_indices]], 2 if threat.norm == "l2" else np.inf, 1
            )
        results["over budget"] = distance <= threat.budget + _DISTANCE_TOLERANCE
    return {reason: ~passes for reason, passes in results.items() if not passes.all()}


def is_valid(original: Records, values: Array, threat: Threat, encoder: Encoder) -> Array:
    return ~reduce(
        operator.or_, find_violations(original, values, threat, encoder).values(), np.zeros(len(values), bool)
    )

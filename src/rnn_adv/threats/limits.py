"""The limits of each record's fields under a threat."""

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.encoding import Encoder
from rnn_adv.models.interval_program import MAX_MAGNITUDE
from rnn_adv.schema import ANY_ATTACK, Field, Records
from rnn_adv.schema.fields import normalize_category
from rnn_adv.threats.algebra import round_to_grid
from rnn_adv.threats.threat import FieldConstraint, Threat


def group_by_class(threat: Threat, records: Records) -> list[tuple[str | None, Array]]:
    """Return each class's name and a mask of its records. An attack of unknown class belongs to every class."""
    if records.labels is None:
        return [(name, np.ones(len(records), bool)) for name in (None, *threat.classes)]
    codes = records.get_class_codes([ANY_ATTACK, *threat.classes])
    named = [(name, (codes == code) | (codes == 0)) for code, name in enumerate(threat.classes, 1)]
    return [(None, codes <= 0), *named]


def get_field_steps(threat: Threat, records: Records) -> Array:
    """Return, for each field, the grid step that holds for every class."""
    constraints = (
        [threat.get_constraint(field, name) for name in (None, *threat.classes)] for field in records.schema.fields
    )
    is_whole = [
        any(m.whole for m in each) and all(m.whole or m.direction == "fixed" for m in each) for each in constraints
    ]
    return np.where(is_whole, np.maximum(records.schema.steps, 1), records.schema.steps)


def get_radius(threat: Threat) -> float:
    """Return the distance budget plus a float32 allowance, so that a value exactly at the budget lies inside."""
    return np.inf if threat.norm == "l0" or threat.budget is None else threat.budget and threat.budget + 5e-7


def _compute_numeric_limits(constraint: FieldConstraint, field: Field, current: Array) -> tuple[Array, Array]:
    lows: list[Array | float] = [field.low, -MAX_MAGNITUDE if constraint.min is None else constraint.min]
    highs: list[Array | float] = [field.high, MAX_MAGNITUDE if constraint.max is None else constraint.max]
    if constraint.by is not None:
        lows.append(current - constraint.by)
        highs.append(current + constraint.by)
    if constraint.factor is not None:
        lows.append(np.minimum(current / constraint.factor, current * constraint.factor))
        highs.append(np.maximum(current / constraint.factor, current * constraint.factor))
    if constraint.share is not None:
        lows.append(current + (constraint.share and constraint.share * (field.low - current)))
        highs.append(current + (constraint.share and constraint.share * (field.high - current)))
    low = current if constraint.direction == "raise" else np.max(np.broadcast_arrays(*lows), 0)
    high = current if constraint.direction == "lower" else np.min(np.broadcast_arrays(*highs), 0)
    return np.broadcast_to(low, current.shape), np.broadcast_to(high, current.shape)


def compute_limits(
    threat: Threat, records: Records, encoder: Encoder, steps: Array
) -> tuple[Array, Array, dict[int, Array]]:
    """Return low and high values, which include the recorded ones, and the masks of allowed categories."""
    schema, start = records.schema, records.values
    low, high, allowed_categories = np.array(start, order="F"), np.array(start, order="F"), {}
    derived, groups = threat.parse_formulas(schema), group_by_class(threat, records)
    radius = get_radius(threat)
    for column, field in enumerate(schema.fields):
        constraints = [(threat.get_constraint(field, name), rows) for name, rows in groups]
        constraints = [
            (constraint, rows)
            for constraint, rows in constraints
            if constraint.direction != "fixed" and field.name not in derived
        ]
        if not constraints:
            continue
        current = start[:, column]
        if field.is_category:
            allowed = _find_allowed_categories(
                constraints, field, encoder.schema.fields[column], current.astype(np.intp)
            )
            if radius < 1:  # only categories that training never saw encode alike
                codes, known_count = np.arange(len(field.categories)), encoder.input_counts[column]
                allowed &= (current[:, None] == codes) | (np.minimum(current[:, None], codes) >= known_count)
            allowed_categories[column], low[:, column] = allowed, allowed.argmax(1)
            high[:, column] = len(field.categories) - 1 - allowed[:, ::-1].argmax(1)
            continue
        for constraint, rows in constraints:
            lower_limit, upper_limit = _compute_numeric_limits(constraint, field, current)
            if radius < np.inf:
                level = encoder.scale_column(column, np.clip(current, -MAX_MAGNITUDE, MAX_MAGNITUDE).astype(np.float32))
                lower_limit = np.where(
                    level > radius, np.maximum(lower_limit, encoder.unscale_column(column, level - radius)), lower_limit
                )
                upper_limit = np.where(
                    level < 1 - radius,
                    np.minimum(upper_limit, encoder.unscale_column(column, level + radius)),
                    upper_limit,
                )
            step = max(steps[column], constraint.whole)
            np.minimum(low[:, column], round_to_grid(lower_limit, step, np.ceil), out=low[:, column], where=rows)
            np.maximum(high[:, column], round_to_grid(upper_limit, step, np.floor), out=high[:, column], where=rows)
    return low, high, allowed_categories


def _find_allowed_categories(
    constraints: list[tuple[FieldConstraint, Array]], field: Field, fitted: Field, current: Array
) -> Array:
    keys = [normalize_category(name) for name in field.categories]
    allowed = current[:, None] == np.arange(len(keys))
    for constraint, rows in constraints:
        for code in np.unique(current[rows]):
            options = constraint.get_allowed_categories(field.categories[code], fitted.categories)
            allowed[rows & (current == code)] |= np.array([key in options for key in keys])
    return allowed

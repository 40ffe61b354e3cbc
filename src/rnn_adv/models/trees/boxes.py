"""Boxes in raw units for one record: grids, field budgets and constraint propagation."""

from typing import NamedTuple

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_subroutine
from rnn_adv.models.interval_program import IntervalProgram, run_statement

SELECTED, OTHER_FAILURE = -1, -2

_MAX_ENUMERATED = 2048
_EXACT_BISECTIONS = 100  # enough to reach adjacent float64 values


class Attacker(NamedTuple):
    """The changes that one record allows. A box is an array of shape (2, field_count): low and high ends."""

    start: Array
    steps: Array  # per field: the grid of changed values, or 0
    is_independent: Array  # per field: False if it is derived, and so costs no budget
    is_entangled: Array  # per field: whether a statement of the program depends on it
    components: Array  # per field: a label shared by the fields that statements connect, or -1 if it cannot change
    category_offsets: Array  # per field: its first index in `allowed_categories`, or -1
    allowed_categories: Array
    active_statements: Array
    registers: Array  # scratch space of the program


@compile_subroutine
def get_next_value(attacker: Attacker, field_limits: Array, field: int, value: float, direction: float) -> float:
    """Return the nearest allowed value of `field` strictly beyond `value`, or infinity, in `direction` (1 or -1).

    For a category, `value` must have an allowed code beyond it.
    """
    if attacker.category_offsets[field] >= 0:
        code = int(np.floor(value) + 1 if direction > 0 else np.ceil(value) - 1)
        while not attacker.allowed_categories[attacker.category_offsets[field] + code]:
            code += int(direction)
        return float(code)
    result = np.nextafter(value, direction * np.inf)
    step = attacker.steps[field] if attacker.is_independent[field] else field_limits[field, 2]
    # Mirrored, so that the direction is upward.
    low, high = field_limits[field, int(direction < 0)] * direction, field_limits[field, int(direction > 0)] * direction
    result = max(result * direction, low)
    if step and abs(result) < step * 2.0**52:
        index = np.rint(result * (1 / step))
        result = (index if index / (1 / step) >= result else index + 1) / (1 / step)
    result = result if result <= high else np.inf
    # The recorded value is always allowed, even off the grid or outside the field's range.
    start = attacker.start[field] * direction
    return direction * (start if value * direction < start < result else result) + 0.0


@compile_subroutine
def find_midpoint(low: float, high: float) -> float:
    """Return a value in [low, high), midway on a logarithmic scale if the range is wide."""
    middle = low / 2 + high / 2
    if high - low > 4 * (1 + min(abs(low), abs(high))):
        middle = np.sinh((np.arcsinh(low) + np.arcsinh(high)) / 2)
    return middle if low <= middle < high else low


@compile_subroutine
def apply_budget(attacker: Attacker, box: Array, budget: int) -> int:
    """Return how many more fields may change in `box`. If none may, fix the others at their start."""
    start = attacker.start
    for field in range(len(start)):
        budget -= attacker.is_independent[field] and not box[0, field] <= start[field] <= box[1, field]
    for field in range(len(start) if budget == 0 else 0):
        if attacker.is_independent[field] and box[0, field] <= start[field] <= box[1, field]:
            box[0, field] = box[1, field] = start[field]
    return budget


@compile_subroutine
def copy_box(source: Array, target: Array) -> None:
    for field in range(source.shape[1]):
        target[0, field], target[1, field] = source[0, field], source[1, field]


@compile_subroutine
def find_violation(program: IntervalProgram, attacker: Attacker, box: Array, field: int, collapse: bool) -> int:
    """Narrow the derived fields of `box`, and return a statement that no point satisfies, or -1.

    Unless `field` is negative, only the statements that depend on it run.
    """
    for index in range(len(program.statements)):
        is_relevant = attacker.active_statements[index] and (field < 0 or program.dependencies[index, field])
        if is_relevant and not run_statement(program, index, box, attacker.start, attacker.registers, collapse):
            return index
    return -1


@compile_subroutine
def narrow_field(
    program: IntervalProgram, attacker: Attacker, box: Array, trial: Array, field: int, max_bisections: int
) -> bool:
    """Remove infeasible values from both ends of `field` by bisection. Return False if none is left."""
    for side in range(2):
        direction, feasible_end = 1.0 - 2 * side, box[1 - side, field]
        middle, has_moved = box[side, field], False
        for _ in range(max_bisections):
            copy_box(box, trial)
            trial[1 - side, field] = middle
            if find_violation(program, attacker, trial, field, np.bool_(False)) < 0:
                feasible_end = middle
            elif middle == box[1 - side, field]:
                return False
            else:
                box[side, field] = get_next_value(attacker, program.field_limits, field, middle, direction)
                has_moved = True
            if not has_moved or direction * box[side, field] >= direction * feasible_end:
                break
            middle = direction * find_midpoint(direction * box[side, field], direction * feasible_end)
            if attacker.category_offsets[field] >= 0:
                middle = direction * np.floor(direction * middle)
    return box[0, field] <= box[1, field]


@compile_subroutine
def narrow_box(
    program: IntervalProgram, attacker: Attacker, box: Array, trial: Array, budget: int, max_bisections: int
) -> int:
    """Propagate the budget and the program through `box`. Return the remaining budget, negative if infeasible."""
    if apply_budget(attacker, box, budget) < 0:
        return -1
    for field in range(box.shape[1]):
        is_open = attacker.is_entangled[field] and attacker.is_independent[field] and box[0, field] < box[1, field]
        if is_open and not narrow_field(program, attacker, box, trial, field, max_bisections):
            return -1
    remaining = apply_budget(attacker, box, budget)
    return remaining if find_violation(program, attacker, box, np.int64(-1), np.bool_(False)) < 0 else -1


@compile_subroutine
def round_inward(attacker: Attacker, box: Array, field: int) -> None:
    """Move the end of a real-valued `field` that faces its start inward, to six significant digits, if it fits.

    A value exactly at a split threshold could change sides when it is written to a file and parsed again.
    """
    side = int(attacker.start[field] > box[1, field])
    end, direction = box[side, field], 1 - 2 * side
    if not attacker.steps[field] and not box[0, field] <= attacker.start[field] <= box[1, field]:
        scale = 10.0 ** (5 - np.floor(np.log10(max(abs(end), 1e-3))))
        rounded = np.rint(end * scale + direction) / scale
        box[side, field] = rounded if box[0, field] <= rounded <= box[1, field] else end


@compile_subroutine
def select_point(
    program: IntervalProgram, attacker: Attacker, box: Array, trial: Array, budget: int, is_rounded: bool
) -> int:
    """Greedily shrink `box` to one valid record near the start. A failure does not prove that there is none.

    Return SELECTED, the field that has no feasible value left, or OTHER_FAILURE.
    """
    for field in range(box.shape[1] if is_rounded else 0):
        round_inward(attacker, box, field)
    for is_fixing in range(2):
        if apply_budget(attacker, box, budget) < 0:
            return OTHER_FAILURE
        for field in range(box.shape[1]):
            if not attacker.is_independent[field] or box[0, field] == box[1, field]:
                continue
            if attacker.is_entangled[field]:
                if not narrow_field(program, attacker, box, trial, field, np.int64(_EXACT_BISECTIONS)):
                    return field
                if is_rounded and is_fixing:
                    round_inward(attacker, box, field)
            if is_fixing:
                box[0, field] = box[1, field] = min(max(attacker.start[field], box[0, field]), box[1, field])
    violated = find_violation(program, attacker, box, np.int64(-1), np.bool_(True))
    for field in range(box.shape[1] if violated >= 0 else 0):
        if program.dependencies[violated, field] and attacker.components[field] >= 0:
            return field
    return SELECTED if violated < 0 and apply_budget(attacker, box, budget) >= 0 else OTHER_FAILURE


@compile_subroutine
def tighten_derived_fields(program: IntervalProgram, attacker: Attacker, box: Array, trial: Array, hull: Array) -> None:
    """Narrow the derived fields of `box` by enumerating each operand that has few values.

    Interval arithmetic overestimates a formula that uses a field twice, such as `x - floor(x / n)`.
    """
    for field in range(box.shape[1]):
        is_operand = False
        for index in range(len(program.statements)):
            is_operand |= program.statements[index, 2] >= 0 and program.dependencies[index, field]
        width = box[1, field] - box[0, field]
        if not (is_operand and attacker.is_independent[field] and 0 < width <= _MAX_ENUMERATED * attacker.steps[field]):
            continue
        value = box[0, field]
        for column in range(box.shape[1]):
            hull[0, column], hull[1, column] = np.inf, -np.inf
        while True:
            copy_box(box, trial)
            trial[0, field] = trial[1, field] = value
            is_feasible = find_violation(program, attacker, trial, field, np.bool_(False)) < 0
            for column in range(box.shape[1] if is_feasible else 0):
                hull[0, column] = min(hull[0, column], trial[0, column])
                hull[1, column] = max(hull[1, column], trial[1, column])
            if value >= box[1, field]:
                break
            value = get_next_value(attacker, program.field_limits, field, value, 1.0)
        if hull[0, field] <= hull[1, field]:
            copy_box(hull, box)

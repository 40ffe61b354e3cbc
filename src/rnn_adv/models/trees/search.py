"""Depth-first branch and bound over the cells of a tree ensemble. It is complete, because cells are finite."""

from typing import NamedTuple

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_subroutine
from rnn_adv.models.interval_program import IntervalProgram
from rnn_adv.models.trees.boxes import (
    OTHER_FAILURE,
    SELECTED,
    Attacker,
    copy_box,
    find_midpoint,
    find_violation,
    get_next_value,
    narrow_box,
    select_point,
    tighten_derived_fields,
)
from rnn_adv.models.trees.relaxation import (
    BEST,
    CHOSEN,
    CUT,
    FIELD,
    HIGH,
    IS_ACTIVE,
    LEFT,
    LOW,
    START,
    Forest,
    Objective,
    Workspace,
    count_left_cells,
    maximize_rewards,
    restrict_forest,
    select_child,
    take_step,
    update_directions,
)

UNDECIDED, EXHAUSTED, FOUND = range(3)

_ROOT_ITERATIONS, _CHILD_ITERATIONS = 40, 12
_STALL_ITERATIONS = 3
_NODE_BISECTIONS = 16
_SUBDOMAIN_OVERHEAD = 2000  # the fixed cost of a subdomain, in node visits
_INSTRUCTION_COST = 50  # and its cost for each instruction of the program


class SearchStack(NamedTuple):
    """The open subdomains. Each refers to the restricted forest of its parent."""

    boxes: Array  # (capacity, 2, field_count)
    extents: Array  # (capacity, 3): the parent's first root, end root and end node
    constants: Array  # (capacity, constraint_count): the bias plus the trees that the parent decided
    weights: Array  # (capacity, constraint_count): the convex combination of constraints to bound
    scratch: Array  # (3, 2, field_count): boxes


@compile_subroutine
def find_cell(objective: Objective, field: int, value: float) -> int:
    low, high = objective.cell_offsets[field], objective.cell_offsets[field + 1] - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if objective.cell_ends[middle] < value else (low, middle)
    return low


@compile_subroutine
def _mark_allowed_cells(objective: Objective, limits: Array, attacker: Attacker, work: Workspace) -> None:
    for field in range(len(attacker.start)):
        low, high = work.cells[LOW, field], work.cells[HIGH, field]
        work.is_allowed[low] = True
        for cell in range(low + 1, high + 1):
            lowest = get_next_value(attacker, limits, field, objective.cell_ends[cell - 1], 1.0)
            work.is_allowed[cell] = lowest <= objective.cell_ends[cell]


@compile_subroutine
def _restrict_side(
    attacker: Attacker, limits: Array, box: Array, field: int, value: float, keeps_lower_part: bool
) -> None:
    """Keep the allowed values of `field` that are at most `value`, or those above it."""
    if keeps_lower_part:
        box[1, field] = get_next_value(attacker, limits, field, np.nextafter(value, np.inf), -1.0)
    else:
        box[0, field] = get_next_value(attacker, limits, field, value, 1.0)


@compile_subroutine
def _optimize_multipliers(
    objective: Objective, forest: Forest, roots: Array, first: int, end: int, work: Workspace, budget: int,
    weights: Array, constant: Array, tolerance: float, max_iterations: int,
) -> tuple[float, float, int]:  # fmt: skip
    """Run subgradient ascent on the Lagrangian dual, and keep the best point that it visits in the BEST cells.

    Return the lower bound, that point's largest constraint value, and the iteration count.
    `weights` move toward the constraints that the visited points violate most.
    """
    cells, values, violations = work.cells, work.totals[2], work.totals[3]
    offset = 0.0
    for column in range(len(weights)):
        offset, violations[column] = offset + weights[column] * constant[column], 0.0
    for node in range(first, end):
        work.directions[node, 0] = work.directions[node, 1] = 0.0
    for field in range(cells.shape[1]):
        for cell in range(cells[LOW, field], cells[HIGH, field]):
            work.regrets[cell] = 0.0
    best_bound, best_value, step_scale, stall_count, iteration = -np.inf, np.inf, 1.0, 0, 0
    while iteration < max_iterations:
        iteration += 1
        bound = offset - maximize_rewards(objective, forest, first, end, work, budget)
        for root in roots:
            bound += work.costs[root]
        if bound > tolerance:
            return bound, best_value, iteration
        for column in range(len(values)):
            values[column] = constant[column]
        squared_norm, worst = update_directions(objective, forest, roots, first, end, work, values), 0
        for column in range(len(values)):
            worst = column if values[column] > values[worst] else worst
        violations[worst] += 1
        if values[worst] < best_value:
            best_value = values[worst]
            for field in range(cells.shape[1]):
                cells[BEST, field] = cells[CHOSEN, field]
        if best_value < -tolerance or squared_norm < 1e-12:
            break
        best_bound, stall_count = max(best_bound, bound), 0 if bound > best_bound else stall_count + 1
        if stall_count == _STALL_ITERATIONS:
            step_scale, stall_count = step_scale / 2, 0
        # Polyak's step, toward a target a little above what a proof needs.
        target = tolerance + 0.5 * max(best_value, 0.0)
        take_step(forest.multipliers, work.directions, first, end, step_scale * (target - bound) / squared_norm)
    for column in range(len(weights)):
        weights[column] = 0.75 * weights[column] + 0.25 * violations[column] / iteration
    return best_bound, best_value, iteration


@compile_subroutine
def _select_cut(work: Workspace) -> tuple[int, int]:
    """Return the field with the largest regret and the cell at the median of that regret, or -1 and 0."""
    cells, best_field, best_total = work.cells, -1, 1e-12
    for field in range(cells.shape[1]):
        total = 0.0
        for cell in range(cells[LOW, field], cells[HIGH, field] if cells[IS_ACTIVE, field] else 0):
            total += work.regrets[cell]
        if total > best_total:
            best_field, best_total = field, total
    if best_field < 0:
        return -1, 0
    cell, total = cells[LOW, best_field], work.regrets[cells[LOW, best_field]]
    while total < best_total / 2 and cell < cells[HIGH, best_field] - 1:
        cell += 1
        total += work.regrets[cell]
    return best_field, cell


@compile_subroutine
def _select_root_cut(objective: Objective, forest: Forest, roots: Array, work: Workspace) -> tuple[int, int]:
    """Return the root split of the tree whose leaf at the BEST point is largest."""
    nodes, best_root, best_value = forest.nodes, roots[0], -np.inf
    for root in roots:
        node = root
        while nodes[node, FIELD] >= 0:
            node = nodes[node, select_child(objective, nodes, node, work.cells[BEST])]
        for column in range(objective.leaf_values.shape[1]):
            if objective.leaf_values[nodes[node, CUT], column] > best_value:
                best_root, best_value = root, objective.leaf_values[nodes[node, CUT], column]
    field, cut = np.int64(nodes[best_root, FIELD]), np.int64(nodes[best_root, CUT])
    return field, cut if cut >= 0 else (work.cells[LOW, field] + work.cells[HIGH, field] - 1) // 2  # type: ignore[return-value]


@compile_subroutine
def _intersect_leaves(
    objective: Objective, limits: Array, attacker: Attacker, forest: Forest, roots: Array, point: Array, box: Array
) -> None:
    """Shrink `box` to records that reach the same leaves as the cells of `point`."""
    nodes = forest.nodes
    for root in roots:
        node = root
        while nodes[node, FIELD] >= 0:
            field = np.int64(nodes[node, FIELD])
            side, cut = select_child(objective, nodes, node, point), np.int64(nodes[node, CUT])
            upper_cut, lower_cut = (cut, -1) if side == LEFT else (-1, cut)
            if cut < 0:  # the run of cells around the point that take the same edge
                upper_cut, lower_cut, is_left = point[field], point[field] - 1, side == LEFT
                while (
                    objective.cell_ends[upper_cut] < box[1, field]
                    and count_left_cells(objective, field, cut, upper_cut + 1, upper_cut + 1) == is_left  # type: ignore[arg-type]
                ):
                    upper_cut += 1
                while (
                    lower_cut >= objective.cell_offsets[field]
                    and count_left_cells(objective, field, cut, lower_cut, lower_cut) == is_left  # type: ignore[arg-type]
                ):
                    lower_cut -= 1
            if upper_cut >= 0 and objective.cell_ends[upper_cut] < box[1, field]:
                _restrict_side(attacker, limits, box, field, objective.cell_ends[upper_cut], np.bool_(True))
            if lower_cut >= objective.cell_offsets[field] and objective.cell_ends[lower_cut] >= box[0, field]:
                _restrict_side(attacker, limits, box, field, objective.cell_ends[lower_cut], np.bool_(False))
            node = nodes[node, side]


@compile_subroutine
def _select_repair_cut(attacker: Attacker, involved: Array, box: Array, leaf_box: Array) -> tuple[int, float, bool]:
    """Return a field, a value to cut after and whether the lower part is more promising, or -1 as the field.

    The cut separates `leaf_box`, in which no valid record was found, from the rest of `box`, or else bisects it.
    """
    best, best_priority = (-1, 0.0, True), 0.0
    for field in range(box.shape[1]):
        low, high, start = box[0, field], box[1, field], attacker.start[field]
        if not involved[field] or low == high:
            continue
        if leaf_box[0, field] > low and (start < leaf_box[0, field] or leaf_box[1, field] == high):
            cut, priority = (
                (field, np.nextafter(leaf_box[0, field], -np.inf), False),
                3.0 + (start < leaf_box[0, field]),
            )
        elif leaf_box[1, field] < high:
            cut, priority = (field, leaf_box[1, field], True), 3.0 + (start > leaf_box[1, field])
        elif not attacker.is_independent[field]:
            continue
        elif low <= start <= high:  # the start alone costs no budget, and leaves derived fields as they are
            cut, priority = (field, start, True) if start < high else (field, np.nextafter(start, -np.inf), False), 2.0
        else:
            width = max(np.arcsinh(high) - np.arcsinh(low), 1e-300)
            cut, priority = (field, find_midpoint(low, high), start < low), width / (1 + width)
        if priority > best_priority:
            best, best_priority = cut, priority
    return best


@compile_subroutine
def search_record(
    objective: Objective, ensemble: Forest, program: IntervalProgram, attacker: Attacker, budget: int,
    tolerance: float, max_work: int, forest: Forest, work: Workspace, stack: SearchStack, points: Array,
) -> tuple[int, int]:  # fmt: skip
    """Search `stack.boxes[0]` for a valid record at which every constraint is at most 0.

    Values within `tolerance` of 0 are ties, which only the model itself can decide. `points` receives one record
    for each tied region, as long as it has more than one free row. Return a status and the number of points:
    FOUND if the last point is a candidate that ended the search, EXHAUSTED if only ties were found, and
    UNDECIDED after `max_work` node visits.
    """
    cells, limits, constraint_count = work.cells, program.field_limits, len(objective.bias)
    trial, leaf_box, point_box = stack.scratch[0], stack.scratch[1], stack.scratch[2]
    for field in range(cells.shape[1]):
        cells[START, field] = find_cell(objective, field, attacker.start[field])
    for column in range(constraint_count):
        stack.constants[0, column], stack.weights[0, column] = objective.bias[column], 1 / constraint_count
    stack.extents[0, 0] = stack.extents[0, 1] = stack.extents[0, 2] = 0
    involved = work.is_involved
    subdomain_cost = _SUBDOMAIN_OVERHEAD + _INSTRUCTION_COST * len(program.instructions)
    depth, point_count, is_root, status = 1, 0, True, EXHAUSTED
    while depth:
        depth -= 1
        box, constant, weights = stack.boxes[depth], stack.constants[depth], stack.weights[depth]
        first_root, first = stack.extents[depth, 1], stack.extents[depth, 2]
        is_full = first + len(ensemble.nodes) > len(forest.nodes) or first_root + len(ensemble.roots) > len(
            forest.roots
        )
        if max_work < 0 or is_full or depth + 2 > len(stack.boxes):
            return UNDECIDED, point_count
        max_work -= subdomain_cost
        remaining = narrow_box(program, attacker, box, trial, budget, np.int64(_NODE_BISECTIONS))
        if remaining < 0:
            continue
        if is_root:
            tighten_derived_fields(program, attacker, box, trial, leaf_box)
        for field in range(cells.shape[1]):
            cells[LOW, field] = find_cell(objective, field, box[0, field])
            cells[HIGH, field] = find_cell(objective, field, box[1, field])
            is_unchanged = box[0, field] <= attacker.start[field] <= box[1, field]
            work.is_charged[field] = attacker.is_independent[field] and is_unchanged
        source = ensemble if is_root else forest
        source_roots = ensemble.roots if is_root else forest.roots[stack.extents[depth, 0] : first_root]
        end, end_root, bound = restrict_forest(
            objective, source, source_roots, forest, first, first_root, work, remaining, weights, constant
        )
        if bound > tolerance:
            continue
        if is_root:
            _mark_allowed_cells(objective, limits, attacker, work)
        roots, max_iterations = forest.roots[first_root:end_root], _ROOT_ITERATIONS if is_root else _CHILD_ITERATIONS
        bound, value, iteration_count = _optimize_multipliers(
            objective, forest, roots, first, end, work, remaining, weights, constant, tolerance, max_iterations
        )
        max_work, is_root = max_work - (iteration_count + 1) * (end - first), False
        if bound > tolerance:
            continue

        is_last_point = value < -tolerance or point_count == len(points) - 1
        if value <= tolerance and (is_last_point or not len(roots)):
            copy_box(box, leaf_box)
            _intersect_leaves(objective, limits, attacker, forest, roots, cells[BEST], leaf_box)
            copy_box(leaf_box, point_box)
            violated = find_violation(program, attacker, point_box, np.int64(-1), np.bool_(False))
            outcome = OTHER_FAILURE
            for attempt in range(2 if violated < 0 else 0):
                if outcome != SELECTED:
                    copy_box(leaf_box, point_box)
                    outcome = select_point(program, attacker, point_box, trial, budget, attempt == 0)
                    max_work -= 4 * subdomain_cost
            if outcome == SELECTED:
                for field in range(cells.shape[1]):
                    points[point_count, field] = point_box[0, field]
                point_count += 1
                if is_last_point:
                    return FOUND, point_count
                continue
            field, cut_value, is_lower_first = -1, 0.0, True
            if violated >= 0:
                field, cut_value, is_lower_first = _select_repair_cut(
                    attacker, program.dependencies[violated], box, leaf_box
                )
            for attempt in range(2):  # first only the fields that are connected to the failure
                for column in range(len(involved)):
                    is_connected = outcome >= 0 and attacker.components[column] == attacker.components[outcome]
                    involved[column] = attacker.is_entangled[column] and (is_connected or attempt == 1)
                if field < 0:
                    field, cut_value, is_lower_first = _select_repair_cut(attacker, involved, box, leaf_box)
            if field < 0:
                status = UNDECIDED
                continue
        else:
            field, cell = _select_cut(work)
            if field < 0:
                field, cell = _select_root_cut(objective, forest, roots, work)
            cut_value, is_lower_first = objective.cell_ends[cell], cells[BEST, field] <= cell

        copy_box(box, stack.boxes[depth + 1])
        for column in range(constraint_count):
            stack.constants[depth + 1, column], stack.weights[depth + 1, column] = constant[column], weights[column]
        for child in range(depth, depth + 2):
            _restrict_side(attacker, limits, stack.boxes[child], field, cut_value, is_lower_first == (child > depth))
            stack.extents[child, 0], stack.extents[child, 1], stack.extents[child, 2] = first_root, end_root, end
        depth += 2
    return status, point_count

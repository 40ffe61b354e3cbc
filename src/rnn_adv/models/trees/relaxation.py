"""Lower bounds on a sum of trees over a box of cells. docs/trees.md derives them.

Each field's range is partitioned into cells on which every split is constant; cell indices are global.
"""

from typing import NamedTuple

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_inline, compile_subroutine

# Columns of a node. A leaf has FIELD -1, and its row of leaf values in CUT. A split sends cells up to CUT left.
# A negative CUT marks a split on a set of cells, whose prefix counts start at `set_counts[-CUT - 1]`.
FIELD, CUT, LEFT, RIGHT = range(4)
# Rows of `Workspace.cells`, which has a column per field.
LOW, HIGH, START, CHOSEN, BEST, IS_ACTIVE = range(6)

_MOMENTUM = 0.6


class Forest(NamedTuple):
    """Trees in preorder, so that a child's index exceeds its parent's."""

    nodes: Array  # (node_count, 4)
    roots: Array
    multipliers: Array  # (node_count, 2): the Lagrange multipliers of the left and right edge


class Objective(NamedTuple):
    """A point meets the goal if each column of `bias` plus its trees' `leaf_values` is at most 0."""

    leaf_values: Array  # (leaf_count, constraint_count)
    bias: Array
    cell_offsets: Array  # (field_count + 1,): each field's first cell
    cell_ends: Array  # per cell: its largest raw value
    set_counts: Array


class Workspace(NamedTuple):
    cells: Array
    is_allowed: Array  # per cell: whether it holds a value that the attacker may choose
    is_charged: Array  # per field: whether leaving the start cell costs budget
    is_involved: Array  # per field: scratch mask
    rewards: Array  # per cell
    regrets: Array  # per cell: the branching score of a cut after it
    gains: Array  # per field
    costs: Array  # per node: the cheapest path to a leaf
    directions: Array  # per node and edge: the smoothed subgradient
    totals: Array  # (4, constraint_count): scratch rows
    stack: Array


@compile_inline
def count_left_cells(objective: Objective, field: int, cut: int, low: int, high: int) -> int:
    """Return how many of the cells from `low` to `high` a split sends left."""
    if cut >= 0:
        return max(min(cut, high) - low + 1, 0)
    base = -cut - 1 - objective.cell_offsets[field]
    return objective.set_counts[base + high + 1] - objective.set_counts[base + low]


@compile_inline
def select_child(objective: Objective, nodes: Array, node: int, point: Array) -> int:
    """Return LEFT or RIGHT: the edge of `node` that the cells of `point` take."""
    field, cut = nodes[node, FIELD], nodes[node, CUT]
    if cut >= 0:
        return LEFT + (point[field] > cut)
    return RIGHT - count_left_cells(objective, field, cut, point[field], point[field])


@compile_subroutine
def restrict_forest(
    objective: Objective, source: Forest, source_roots: Array, target: Forest, node_count: int, root_count: int,
    work: Workspace, budget: int, weights: Array, constant: Array,
) -> tuple[int, int, float]:  # fmt: skip
    """Append to `target` the parts of the trees that the box and `budget` can reach.

    Trees that reduce to one leaf are added to `constant`. Leaf costs are the leaf values times `weights`.
    Return the new node and root counts, and the largest sum of minimal leaves over the constraints.
    """
    cells, stack, lowest, bounds = work.cells, work.stack, work.totals[0], work.totals[1]
    for column in range(len(bounds)):
        bounds[column] = 0.0
    for field in range(cells.shape[1]):
        cells[IS_ACTIVE, field] = 0
    for root in source_roots:
        first, depth = node_count, 1
        stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3] = root, -1, 0, 0
        for column in range(len(lowest)):
            lowest[column] = np.inf
        while depth:
            depth -= 1
            # `changed` has a bit for each charged field on the path; a collision only weakens the pruning.
            node, parent, changed, change_count = stack[depth, 0], stack[depth, 1], stack[depth, 2], stack[depth, 3]
            if parent >= 0:
                target.nodes[parent, RIGHT] = node_count
            while source.nodes[node, FIELD] >= 0:
                field = source.nodes[node, FIELD]
                cut, low, high = source.nodes[node, CUT], cells[LOW, field], cells[HIGH, field]
                left_count = count_left_cells(objective, field, cut, low, high)
                if left_count == 0 or left_count > high - low:
                    node = source.nodes[node, LEFT if left_count else RIGHT]
                    continue
                bit = (1 << (field & 63)) & ~changed if work.is_charged[field] else 0
                free_side = select_child(objective, source.nodes, node, cells[START])
                if bit and change_count == budget:
                    node = source.nodes[node, free_side]
                    continue
                right_bit, left_bit = (bit, 0) if free_side == LEFT else (0, bit)
                stack[depth, 0], stack[depth, 1] = source.nodes[node, RIGHT], node_count
                stack[depth, 2], stack[depth, 3] = changed | right_bit, change_count + (right_bit != 0)
                target.nodes[node_count, FIELD], target.nodes[node_count, CUT] = field, cut
                target.nodes[node_count, LEFT], cells[IS_ACTIVE, field] = node_count + 1, 1
                for side in range(2):
                    target.multipliers[node_count, side] = source.multipliers[node, side]
                node = source.nodes[node, LEFT]
                changed, change_count = changed | left_bit, change_count + (left_bit != 0)
                node_count, depth = node_count + 1, depth + 1
            leaf, cost = source.nodes[node, CUT], 0.0
            for column in range(len(lowest)):
                lowest[column] = min(lowest[column], objective.leaf_values[leaf, column])
                cost += weights[column] * objective.leaf_values[leaf, column]
            target.nodes[node_count, FIELD], target.nodes[node_count, CUT], work.costs[node_count] = -1, leaf, cost
            node_count += 1
        is_constant = node_count == first + 1
        for column in range(len(lowest)):
            constant[column] += lowest[column] if is_constant else 0.0
            bounds[column] += 0.0 if is_constant else lowest[column]
        target.roots[root_count] = first
        node_count, root_count = node_count - is_constant, root_count + (not is_constant)
    bound = -np.inf
    for column in range(len(lowest)):
        bound = max(bound, bounds[column] + constant[column])
    return node_count, root_count, bound


@compile_subroutine
def maximize_rewards(objective: Objective, forest: Forest, first: int, end: int, work: Workspace, budget: int) -> float:
    """Set the CHOSEN cells to a point within `budget` whose satisfied edges have the largest sum of multipliers.

    Also update the nodes' costs, which include the multipliers of their paths. Return that largest sum, plus a
    bound on the float64 error of all sums of multipliers.
    """
    nodes, multipliers, cells, rewards, total = forest.nodes, forest.multipliers, work.cells, work.rewards, 0.0
    magnitude = 0.0
    for node in range(end - 1, first - 1, -1):
        field, cut = nodes[node, FIELD], nodes[node, CUT]
        if field < 0:
            continue
        left, right = multipliers[node, 0], multipliers[node, 1]
        work.costs[node] = min(work.costs[node + 1] + left, work.costs[nodes[node, RIGHT]] + right)
        magnitude += left + right
        # `rewards` holds differences between neighbouring cells.
        if cut >= 0:
            total += left
            rewards[cut + 1] += right - left
        elif left or right:
            previous = 0.0
            for cell in range(cells[LOW, field], cells[HIGH, field] + 1):
                reward = left if count_left_cells(objective, field, cut, cell, cell) else right
                rewards[cell], previous = rewards[cell] + reward - previous, reward
    charged_count = 0
    for field in range(cells.shape[1]):
        start = min(max(cells[START, field], cells[LOW, field]), cells[HIGH, field])
        cells[CHOSEN, field], work.gains[field] = start, 0.0
        if not cells[IS_ACTIVE, field]:
            continue
        reward, start_reward, best_reward = 0.0, 0.0, -np.inf
        for cell in range(cells[LOW, field], cells[HIGH, field] + 1):
            reward, rewards[cell] = reward + rewards[cell], 0.0
            start_reward = reward if cell == start else start_reward
            if work.is_allowed[cell] and (reward > best_reward or (reward == best_reward and cell <= start)):
                best_reward, cells[CHOSEN, field] = reward, cell
        total += best_reward
        if work.is_charged[field] and cells[CHOSEN, field] != start:
            work.gains[field], charged_count = max(best_reward - start_reward, 1e-300), charged_count + 1
    for _ in range(charged_count - budget):
        weakest, smallest_gain = 0, np.inf
        for field in range(cells.shape[1]):
            if 0 < work.gains[field] < smallest_gain:
                weakest, smallest_gain = field, work.gains[field]
        total, work.gains[weakest], cells[CHOSEN, weakest] = total - smallest_gain, 0.0, cells[START, weakest]
    return total + magnitude * (end - first + len(rewards)) * 1e-15


@compile_subroutine
def update_directions(
    objective: Objective, forest: Forest, roots: Array, first: int, end: int, work: Workspace, values: Array
) -> float:
    """Blend the subgradient into `directions`, add the CHOSEN point's leaves to `values`, and accumulate regrets.

    Return the squared norm of the directions.
    """
    nodes, multipliers, costs, directions = forest.nodes, forest.multipliers, work.costs, work.directions
    point, squared_norm = work.cells[CHOSEN], 0.0
    for root in roots:
        node = root
        while nodes[node, FIELD] >= 0:  # the cheapest path; ties follow the point
            left, right = costs[node + 1] + multipliers[node, 0], costs[nodes[node, RIGHT]] + multipliers[node, 1]
            side = select_child(objective, nodes, node, point) if left == right else LEFT + (right < left)
            directions[node, side - LEFT] += 1
            node = nodes[node, side]
        node = root
        while nodes[node, FIELD] >= 0:  # the point's path
            field = np.int64(nodes[node, FIELD])
            side = select_child(objective, nodes, node, point)
            child, cut = nodes[node, side], nodes[node, CUT]
            if cut < 0:
                cut = min(point[field], work.cells[HIGH, field] - 1)
            work.regrets[cut] += costs[child] + multipliers[node, side - LEFT] - costs[node]
            node = child
        for column in range(len(values)):
            values[column] += objective.leaf_values[nodes[node, CUT], column]
    for node in range(first, end):
        if nodes[node, FIELD] >= 0:
            directions[node, select_child(objective, nodes, node, point) - LEFT] -= 1
            for side in range(2):
                direction = directions[node, side]
                direction = direction if direction > 0 or multipliers[node, side] > 0 else 0.0
                directions[node, side] = direction
                squared_norm += direction * direction
    return squared_norm


@compile_subroutine
def take_step(multipliers: Array, directions: Array, first: int, end: int, step_size: float) -> None:
    for node in range(first, end):
        for side in range(2):
            multipliers[node, side] = max(multipliers[node, side] + step_size * directions[node, side], 0.0)
            directions[node, side] *= _MOMENTUM

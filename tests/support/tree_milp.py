"""Kantchelian, Tygar and Joseph's mixed-integer program (2016) for a binary LightGBM with numerical splits."""

import math

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import dok_array


def list_leaves(node, path=()):
    """Yield each leaf's value and its path, as (feature, threshold, goes left)."""
    if "leaf_value" in node:
        yield node["leaf_value"], path
        return
    for child, goes_left in (("left_child", True), ("right_child", False)):
        yield from list_leaves(node[child], (*path, (node["split_feature"], node["threshold"], goes_left)))


def list_candidates(field, thresholds, start):
    """Return `start`, then the valid values of `field` on both sides of each threshold."""
    values = set()
    for threshold in thresholds:
        if field.step:
            index = math.floor(threshold / field.step)
            values |= {round((index + offset) * field.step, 10) for offset in (-1, 0, 1, 2)}
        else:
            values |= {threshold, math.nextafter(threshold, math.inf)}
    return [start, *sorted(value for value in values if field.low <= value <= field.high and value != start)]


def solve_sparse_evasion(booster, fields, start):
    """Return the fewest `fields` that must change in the record `start` for a margin of at most 0, or None."""
    trees = [list(list_leaves(tree["tree_structure"])) for tree in booster.dump_model()["tree_info"]]
    splits = {split[:2] for tree in trees for _, path in tree for split in path}
    # One binary variable for each candidate value of each field, then one variable for each leaf.
    choices = [
        (feature, value)
        for feature, field in enumerate(fields)
        for value in list_candidates(field, [t for f, t in splits if f == feature], start[feature])
    ]
    features, values = np.array(choices).T
    constraints, margin, leaf = [], {}, len(choices)
    constraints += [(dict.fromkeys(np.flatnonzero(features == feature), 1), 1, 1) for feature in range(len(fields))]
    for tree in trees:
        constraints.append((dict.fromkeys(range(leaf, leaf + len(tree)), 1), 1, 1))
        leaves_by_edge = {}
        for value, path in tree:
            for depth in range(len(path)):
                leaves_by_edge.setdefault(path[: depth + 1], []).append(leaf)
            margin[leaf], leaf = value, leaf + 1
        for (*_, (feature, threshold, goes_left)), leaves in leaves_by_edge.items():
            matching = np.flatnonzero((features == feature) & ((values <= threshold) == goes_left))
            constraints.append((dict.fromkeys(leaves, 1) | dict.fromkeys(matching, -1), -np.inf, 0))
    constraints.append((margin, -np.inf, 0))
    matrix = dok_array((len(constraints), leaf))
    for row, (coefficients, _, _) in enumerate(constraints):
        matrix[row, list(coefficients)] = list(coefficients.values())
    costs = np.r_[values != start[features.astype(int)], np.zeros(leaf - len(choices))]
    solution = milp(
        costs,
        integrality=np.arange(leaf) < len(choices),
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(matrix.tocsr(), *np.array([limits for _, *limits in constraints]).T),
    )
    assert solution.status in (0, 2), solution.message
    return round(solution.fun) if solution.success else None

"""Runs the tree search on batches of records."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_unmanaged_kernel
from rnn_adv.models import interval_program
from rnn_adv.models.interval_program import IntervalProgram
from rnn_adv.models.protocols import Domain, SearchResult
from rnn_adv.models.trees import boxes, relaxation, search
from rnn_adv.models.trees.boxes import Attacker, copy_box
from rnn_adv.models.trees.ensemble import TreeEnsemble
from rnn_adv.models.trees.partition import Partition
from rnn_adv.models.trees.relaxation import Forest, Objective, Workspace
from rnn_adv.models.trees.search import EXHAUSTED, SearchStack, search_record

_MAX_DEPTH = 2048
_SPARE_NODES = 1 << 21  # room for the restricted forests of a search path; untouched pages cost no memory


@dataclass(frozen=True, eq=False)
class TreeSolver:
    """Implements `Solver` for the goal that every constraint of `objective` is at most 0."""

    objective: Objective
    ensemble: Forest
    tolerance: float

    def search_domain(self, domain: Domain, max_work: int, max_candidates: int) -> SearchResult:
        record_count, field_count = domain.start.shape
        constraint_count, cell_count = len(self.objective.bias), len(self.objective.cell_ends)
        capacity = 4 * len(self.ensemble.nodes) + _SPARE_NODES
        forest = Forest(np.empty((capacity, 4), np.int32), np.empty(capacity, np.int32), np.empty((capacity, 2)))
        largest_tree = np.diff(self.ensemble.roots, append=len(self.ensemble.nodes)).max()
        work = Workspace(
            cells=np.zeros((6, field_count), np.int64),
            is_allowed=np.zeros(cell_count, bool),
            is_charged=np.zeros(field_count, bool),
            is_involved=np.zeros(field_count, bool),
            rewards=np.zeros(cell_count),
            regrets=np.zeros(cell_count),
            gains=np.zeros(field_count),
            costs=np.empty(capacity),
            directions=np.empty((capacity, 2)),
            totals=np.zeros((4, constraint_count)),
            stack=np.empty((largest_tree + 1, 4), np.int64),
        )
        stack = SearchStack(
            np.empty((_MAX_DEPTH, 2, field_count)),
            np.empty((_MAX_DEPTH, 3), np.int64),
            np.empty((_MAX_DEPTH, constraint_count)),
            np.empty((_MAX_DEPTH, constraint_count)),
            np.empty((3, 2, field_count)),
        )
        category_offsets, masks = np.full(field_count, -1), [np.zeros((record_count, 1), bool)]
        for column, allowed in domain.allowed_categories.items():
            category_offsets[column] = sum(mask.shape[1] for mask in masks)
            masks.append(allowed)
        program = domain.program
        attackers = Attacker(
            np.ascontiguousarray(domain.start),
            domain.steps,
            domain.is_independent,
            program.dependencies.any(0),
            _label_components(domain),
            category_offsets,
            np.ascontiguousarray(np.hstack(masks)),
            np.ascontiguousarray(domain.active_statements),
            np.empty((len(program.instructions), 2)),
        )
        root_boxes = np.ascontiguousarray(np.stack([domain.low, domain.high], 1))
        root_boxes[:, 0, ~domain.is_independent], root_boxes[:, 1, ~domain.is_independent] = -np.inf, np.inf
        points = np.empty((record_count, max_candidates, field_count))
        statuses, point_counts = np.empty((2, record_count), np.int64)
        _search_records(
            self.objective, self.ensemble, program, attackers, root_boxes, domain.field_budget,
            self.tolerance, max_work, forest, work, stack, points, statuses, point_counts,
        )  # fmt: skip
        is_used = np.arange(max_candidates) < point_counts[:, None]
        return SearchResult(statuses == EXHAUSTED, np.nonzero(is_used)[0], points[is_used])


def _label_components(domain: Domain) -> Array:
    """Return `Attacker.components`."""
    is_mutable = np.any(domain.low < domain.high, 0) | ~domain.is_independent
    labels = np.where(is_mutable, np.arange(len(is_mutable)), -1)
    for is_connected in domain.program.dependencies & is_mutable:
        labels[np.isin(labels, labels[is_connected])] = labels.max() + 1
    return labels


def create_tree_solvers(
    ensemble: TreeEnsemble, partition: Partition, constraints: tuple[Array, Array, float], seeks_alerts: bool
) -> list[TreeSolver]:
    """Return one solver for evasion or, with `seeks_alerts`, one for each attack output.

    `constraints` is the result of `TreeEnsemble.build_constraints`.
    """
    weights, offsets, tolerance = constraints
    forest = Forest(partition.nodes, ensemble.roots.astype(np.int32), np.zeros((len(partition.nodes), 2)))
    goals = [(-weights[:, [column]], -offsets[[column]]) for column in range(len(offsets))]
    cells = (partition.cell_offsets, partition.cell_ends, partition.set_counts)
    return [
        TreeSolver(Objective(ensemble.leaf_values @ matrix, ensemble.bias @ matrix + vector, *cells), forest, tolerance)
        for matrix, vector in (goals if seeks_alerts else [(weights, offsets)])
    ]


def _create_kernel(source_digest: int) -> Callable[..., None]:
    """Numba's cache tracks only a kernel's own file and closure, so the closure holds a digest of the others."""

    @compile_unmanaged_kernel
    def search_records(
        objective: Objective, ensemble: Forest, program: IntervalProgram, attackers: Attacker, root_boxes: Array,
        budget: int, tolerance: float, max_work: int, forest: Forest, work: Workspace, stack: SearchStack,
        points: Array, statuses: Array, point_counts: Array,
    ) -> None:  # fmt: skip
        """`attackers` has a row for each record in `start`, `allowed_categories` and `active_statements`."""
        _ = source_digest
        for row in range(len(root_boxes)):
            attacker = Attacker(
                attackers.start[row], attackers.steps, attackers.is_independent, attackers.is_entangled,
                attackers.components, attackers.category_offsets, attackers.allowed_categories[row],
                attackers.active_statements[row], attackers.registers,
            )  # fmt: skip
            copy_box(root_boxes[row], stack.boxes[0])
            statuses[row], point_counts[row] = search_record(
                objective, ensemble, program, attacker, budget, tolerance, max_work, forest, work, stack, points[row]
            )

    return search_records


_SOURCES = (interval_program, boxes, relaxation, search)
_search_records = _create_kernel(zlib.crc32(b"".join(Path(str(module.__file__)).read_bytes() for module in _SOURCES)))

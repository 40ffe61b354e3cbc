"""The attack interfaces, and what gradient attacks share: blocks over threads, an active set, and a final check."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.attacks.goals import Goal
from rnn_adv.compute.jit import compile_kernel
from rnn_adv.compute.simd import copy_row
from rnn_adv.compute.threads import split_blocks
from rnn_adv.errors import InputError
from rnn_adv.models.protocols import Capability, Differentiable
from rnn_adv.models.scorer import Scorer, map_model_calls
from rnn_adv.schema import Records
from rnn_adv.threats.space import Space
from rnn_adv.threats.threat import Threat

BLOCK_CELLS = 1 << 18


class Status(IntEnum):
    WON = 0
    OUT_OF_STEPS = 1
    STUCK = 2  # no step is left that the budget allows and the gradient favors


@dataclass(frozen=True)
class Attempt:
    """One candidate per row, in encoded units. A row that failed holds the attack's last iterate."""

    x: Array
    status: Array

    @property
    def won(self) -> Array:
        return self.status == Status.WON


class ActiveSet:
    """The rows that are still being attacked, and their current inputs `x`."""

    def __init__(self, space: Space, result: Attempt) -> None:
        self.x, self.rows, self.result = space.start.copy(), np.arange(len(space)), result

    def __bool__(self) -> bool:
        return bool(len(self.rows))

    def retire_rows(self, done: Array, status: Status, *row_arrays: Array) -> list[Array]:
        """Store the results of the `done` rows, and return `row_arrays`, reordered in place, without them."""
        if not done.any():
            return list(row_arrays)
        _store_results(done, self.x, self.rows, int(status), self.result.x, self.result.status)
        self.x, self.rows, *rest = (_remove_rows(done, part) for part in (self.x, self.rows, *row_arrays))
        return rest

    def retire_remaining(self) -> None:
        done = np.ones(len(self.rows), bool)
        _store_results(done, self.x, self.rows, int(Status.OUT_OF_STEPS), self.result.x, self.result.status)


def _remove_rows(done: Array, part: Array) -> Array:
    return part[: _compact_rows(done, part.reshape(len(part), -1).view(np.uint8))]


@compile_kernel
def _compact_rows(done: Array, part: Array) -> int:
    """Overwrite the `done` rows of `part` with its last other rows, and return the number of rows that remain."""
    end = len(done)
    for k in range(len(done)):
        if done[k]:
            while end > k and done[end - 1]:
                end -= 1
            if end <= k:
                break
            end -= 1
            copy_row(part, end, part, k)
        elif k >= end:
            break
    return end


@compile_kernel
def _store_results(done: Array, x: Array, rows: Array, status: int, out: Array, statuses: Array) -> None:
    for k in range(len(done)):
        if done[k]:
            copy_row(x, k, out, rows[k])
            statuses[rows[k]] = status


def require_gradients(model: Any, attack: str) -> None:
    if Capability.GRADIENTS not in model.capabilities:
        raise InputError(f"{attack} needs gradients, which this model does not give; use the attack 'search' instead")


class RecordAttack(Protocol):
    def propose_records(self, scorer: Scorer, records: Records, threat: Threat) -> Array:
        """Return raw values of shape (record_count, field_count). They need not obey `threat`."""


class GradientAttack(ABC):
    def __call__(self, model: Differentiable, space: Space, goal: Goal) -> Attempt:
        """Search `space` for inputs at which `model` meets `goal`, which has a row for each row of `space`."""
        require_gradients(model, type(self).__name__)
        if len(goal.target_mask) != len(space):
            raise ValueError(f"the goal has {len(goal.target_mask)} rows and the space {len(space)}")
        result = Attempt(np.empty_like(space.start), np.empty(len(space), np.int8))

        def attack_block(rows: slice) -> None:
            part, block_goal, x, status = space[rows], goal[rows], result.x[rows], result.status[rows]
            active_set = ActiveSet(part, Attempt(x, status))
            self.run(model, part, block_goal, active_set)
            active_set.retire_remaining()
            # The status depends only on the model's output for the returned input.
            won = block_goal.compute_margin(model.logits(x), np.arange(len(x)))[0] + block_goal.confidence > 0
            status[:] = np.where(won, Status.WON, np.maximum(status, Status.OUT_OF_STEPS))

        if len(space):
            map_model_calls(model, attack_block, split_blocks(len(space), max(16, BLOCK_CELLS // space.start.shape[1])))
        return result

    @abstractmethod
    def run(self, model: Differentiable, space: Space, goal: Goal, active_set: ActiveSet) -> None:
        """Attack one block. Rows that remain in `active_set` are returned with their current inputs."""

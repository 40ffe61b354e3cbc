"""One progress figure for a task of nested loops. Each loop divides the share of the step that encloses it.

Outside `track_task`, nothing is reported.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from rnn_adv.progress import report_progress

_RESOLUTION = 1000


@dataclass
class _Task:
    name: str
    completed: int = 0

    def report_share(self, share: float) -> None:
        # Consecutive loops in one step cover the same range, and the figure must not decrease.
        self.completed = min(max(self.completed, int(share * _RESOLUTION)), _RESOLUTION - 1)
        report_progress(self.name, self.completed, _RESOLUTION)


# The running task, and the start and the width of the current step as shares of it.
_current_step: ContextVar[tuple[_Task, float, float] | None] = ContextVar("current_step", default=None)


@contextmanager
def _enter_step(task: _Task, start: float, width: float) -> Iterator[None]:
    token = _current_step.set((task, start, width))
    try:
        task.report_share(start)
        yield
    finally:
        _current_step.reset(token)


@contextmanager
def track_task(name: str) -> Iterator[None]:
    """Report the progress of the steps within the block as the task `name`."""
    with _enter_step(_Task(name), 0.0, 1.0):
        yield
    report_progress(name, _RESOLUTION, _RESOLUTION)


@contextmanager
def track_step(start: float, stop: float, total: float = 1.0) -> Iterator[None]:
    """Within the block, the current step is the part from `start` to `stop` of `total` of the enclosing one."""
    if (step := _current_step.get()) is None:
        yield
        return
    task, offset, width = step
    with _enter_step(task, offset + width * start / total, width * (stop - start) / total):
        yield


def create_step_counter(total: int) -> Callable[[int], None]:
    """Return a function that reports further units, of `total` in the current step. Any thread may call it."""
    step, completed = _current_step.get(), 0

    def add_units(count: int) -> None:
        nonlocal completed
        completed += count
        if step is not None:
            step[0].report_share(step[1] + step[2] * min(completed / total, 1))

    return add_units

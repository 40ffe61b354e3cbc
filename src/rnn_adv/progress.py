"""Progress of long tasks. The command line installs a listener; without one, reports are discarded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

type ProgressListener = Callable[[str, int, int], None]

# A list and not a context variable, so that worker threads report too.
_listeners: list[ProgressListener] = []


def report_progress(task: str, completed: int, total: int) -> None:
    """Report that `completed` of `total` steps of `task` are done. The task ends when they are equal."""
    for listener in _listeners:
        listener(task, completed, total)


@contextmanager
def subscribe_progress(listener: ProgressListener) -> Iterator[None]:
    """Call `listener` with the arguments of each `report_progress` within the block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)

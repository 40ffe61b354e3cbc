"""A clock for time limits, which stops while Numba compiles or loads a kernel."""

import threading
import time
from typing import Any

from numba.core import event


class _CompilationTimer(event.Listener):
    """Accumulates the time during which any thread holds or awaits Numba's compiler lock."""

    def __init__(self) -> None:
        self.lock, self.depth = threading.Lock(), 0
        self.started_at = self.total_seconds = 0.0

    def on_start(self, compilation: Any) -> None:
        with self.lock:
            self.started_at = self.started_at if self.depth else time.monotonic()
            self.depth += 1

    def on_end(self, compilation: Any) -> None:
        with self.lock:
            self.total_seconds += time.monotonic() - self.started_at if self.depth == 1 else 0.0
            self.depth = max(self.depth - 1, 0)


_timer = _CompilationTimer()
event.register("numba:compiler_lock", _timer)


def read_clock() -> float:
    """Return monotonic seconds that exclude compilation."""
    with _timer.lock:
        return (_timer.started_at if _timer.depth else time.monotonic()) - _timer.total_seconds

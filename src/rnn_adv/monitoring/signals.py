"""Signals as requests, which the follower serves between chunks, when its state is consistent."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

_FORCED_STOP_DELAY = 3.0  # seconds; a wrapper such as `timeout` delivers one signal twice in quick succession


@dataclass
class Requests:
    """Plain flags, because a signal handler can deadlock on the lock of a `threading.Event`."""

    stop: bool = False
    reload: bool = False


@contextmanager
def handle_signals() -> Iterator[Requests]:
    """Within the block, SIGINT and SIGTERM request a stop, and SIGHUP a reload.

    A repeated stop signal exits at once, in case the follower is blocked on its output.
    """
    requests, stop_requested_at = Requests(), 0.0

    def request_stop(number: int, _: object) -> None:
        nonlocal stop_requested_at
        if not requests.stop:
            requests.stop, stop_requested_at = True, time.monotonic()
        elif time.monotonic() - stop_requested_at > _FORCED_STOP_DELAY:
            raise SystemExit(128 + number)

    def request_reload(number: int, _: object) -> None:
        requests.reload = True

    handlers = {signal.SIGINT: request_stop, signal.SIGTERM: request_stop, signal.SIGHUP: request_reload}
    with ExitStack() as stack:
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield requests

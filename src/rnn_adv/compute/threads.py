"""Thread-parallel maps over blocks of rows. Block boundaries, and so results, do not depend on the thread count."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import repeat

from rnn_adv.errors import InputError

_THREAD_NAME_PREFIX = "rnn-adv-worker"


def get_thread_count() -> int:
    """Return `RNN_ADV_THREADS`, or the number of CPUs available to this process."""
    setting = os.environ.get("RNN_ADV_THREADS")
    if not setting:
        return os.process_cpu_count() or 1
    if not setting.isdecimal() or int(setting) < 1:
        raise InputError(f"RNN_ADV_THREADS must be an integer of at least 1, not {setting!r}")
    return int(setting)


@cache
def _get_executor(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    # Keyed by process ID, because a forked child inherits the executor but not its threads.
    return ThreadPoolExecutor(thread_count, thread_name_prefix=_THREAD_NAME_PREFIX)


def map_parallel[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return `[function(item) for item in items]`, computed on the thread pool. Nested calls run serially."""
    items = list(items)
    if len(items) < 2 or threading.current_thread().name.startswith(_THREAD_NAME_PREFIX) or get_thread_count() == 1:
        return [function(item) for item in items]
    return list(_get_executor(get_thread_count(), os.getpid()).map(function, items))


def split_blocks(row_count: int, block_size: int) -> list[slice]:
    """Return slices that cover `row_count` rows. Zero rows give one empty slice, so that results keep their shape."""
    return [slice(start, min(start + block_size, row_count)) for start in range(0, max(row_count, 1), block_size)]


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, none of which may be None, while a background thread produces the next one."""
    if get_thread_count() == 1:
        yield from items
        return
    with ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME_PREFIX) as executor:
        for item in executor.map(lambda iterator: next(iterator, None), repeat(items), buffersize=1):
            if item is None:
                return
            yield item

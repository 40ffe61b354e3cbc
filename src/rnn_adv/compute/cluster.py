"""Run jobs in this process, or on a Dask cluster, through the same call."""

import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent import futures
from contextlib import closing, suppress
from typing import Any

from rnn_adv.errors import InputError, import_optional

log = logging.getLogger(__name__)

# In seconds; docs/cluster.md states the timeouts.
CONNECT_TIMEOUT = 10.0
SCHEDULER_TIMEOUT = 30.0
WORKER_TIMEOUT = 30.0
POLL_INTERVAL = 1.0
_CLOSE_TIMEOUT = 3.0


def run_jobs[Job, Result](
    work: Callable[[Job], Result], jobs: Iterable[Job], scheduler: str | None = None
) -> Iterator[Result]:
    """Yield `work(job)` for each of `jobs`, in order, on the Dask cluster at the address `scheduler` if there is one.

    Dask runs a job again if its worker dies, so `work` must have no side effects. Raise `InputError` if the scheduler
    is lost or silent for `SCHEDULER_TIMEOUT` seconds, or has no worker for `WORKER_TIMEOUT` seconds.
    """
    if scheduler is None:
        yield from map(work, jobs)
        return
    with closing(_Cluster(scheduler)) as cluster:
        pending: deque[Any] = deque()
        for job in jobs:
            pending.append(cluster.submit_job(_OpaqueJob(work, job)))
            # Results wait in the workers' memory, so only a few jobs run ahead of the consumer.
            while len(pending) > 2 * max(1, cluster.get_thread_count()):
                yield cluster.wait_for_result(pending.popleft())
        while pending:
            yield cluster.wait_for_result(pending.popleft())


class _OpaqueJob:
    """Keeps Dask from searching a job's lists and dataclasses for tasks of its own."""

    def __init__(self, work: Callable[[Any], Any], job: Any) -> None:
        self.work, self.job = work, job


def _run_job(opaque: _OpaqueJob) -> Any:
    return opaque.work(opaque.job)


class _Cluster:
    """A Dask client whose every wait has a timeout."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._distributed = import_optional("distributed", "dask")
        try:
            self._client = self._distributed.Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot connect to a Dask scheduler at {address}: {str(error) or 'timed out'}") from None

    def close(self) -> None:
        with suppress(OSError, AssertionError):  # Dask asserts a clean close, which a lost scheduler prevents
            self._client.close(timeout=_CLOSE_TIMEOUT)

    def _build_connection_error(self) -> InputError:
        return InputError(f"lost the connection to the Dask scheduler at {self._address}")

    def submit_job(self, job: _OpaqueJob) -> Any:
        try:
            return self._client.submit(_run_job, job, pure=False)
        except self._distributed.client.ClosedClientError:
            raise self._build_connection_error() from None

    def _start_request(self, request: Callable[[], Awaitable[Any]]) -> futures.Future[Any]:
        """Await `request()` on the client's event loop, so that this thread can poll without aborting it."""
        import asyncio  # slow to import, and only clusters need it

        async def await_request() -> Any:
            return await request()

        return asyncio.run_coroutine_threadsafe(await_request(), self._client.loop.asyncio_loop)

    def get_thread_count(self) -> int:
        scheduler, deadline = self._client.scheduler, time.monotonic() + SCHEDULER_TIMEOUT
        if scheduler is None:
            raise self._build_connection_error()
        response = self._start_request(scheduler.ncores)
        # A request to a dead scheduler retries its connection, so only the client's status shows the loss promptly.
        while self._client.status == "running":
            if futures.wait([response], POLL_INTERVAL).done:
                with suppress(OSError, RuntimeError, futures.CancelledError):
                    return sum(response.result().values())
                break
            if time.monotonic() > deadline:
                response.cancel()
                raise InputError(
                    f"the Dask scheduler at {self._address} did not respond for {SCHEDULER_TIMEOUT:g} seconds"
                )
        response.cancel()
        raise self._build_connection_error()

    def wait_for_result(self, future: Any) -> Any:
        result = self._start_request(lambda: future)
        deadline = None
        while not futures.wait([result], POLL_INTERVAL).done:
            if self.get_thread_count():
                deadline = None
            elif deadline is None:
                log.warning("the Dask scheduler at %s has no workers; waiting for one", self._address)
                deadline = time.monotonic() + WORKER_TIMEOUT
            elif time.monotonic() > deadline:
                raise InputError(f"the Dask scheduler at {self._address} had no workers for {WORKER_TIMEOUT:g} seconds")
        try:
            return result.result()
        except self._distributed.KilledWorker:
            raise InputError("several Dask workers died on one job; they may be out of memory") from None
        except futures.CancelledError, self._distributed.comm.CommClosedError:
            raise self._build_connection_error() from None

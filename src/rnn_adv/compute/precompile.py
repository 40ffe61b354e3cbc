"""Compilation in a second process. Numba compiles under a global lock, but processes share its cache on disk."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from numba.core import event
from numba.core.caching import NullCache

from rnn_adv.compute.threads import get_thread_count


class _Launcher(event.Listener):
    def __init__(self, module: str) -> None:
        self.module, self.is_pending = module, get_thread_count() > 1
        self.process: subprocess.Popen[bytes] | None = None

    def on_start(self, compilation: Any) -> None:
        if self.is_pending and not isinstance(compilation.data["dispatcher"]._cache, NullCache):
            self.is_pending, null = False, subprocess.DEVNULL
            with suppress(OSError):  # this process then compiles every kernel itself
                command = [sys.executable, "-P", "-m", self.module]  # -P: no imports from the working directory
                self.process = subprocess.Popen(command, stdin=null, stdout=null, stderr=null)

    def on_end(self, compilation: Any) -> None:
        pass


@contextmanager
def precompile_kernels(module: str) -> Iterator[None]:
    """At the block's first cache miss, run `module`, which calls the kernels that the block needs last.

    The block never waits for it: a kernel that is not yet cached is compiled as usual.
    """
    launcher = _Launcher(module)
    try:
        with event.install_listener("numba:compile", launcher):
            yield
    finally:
        if launcher.process:
            launcher.process.kill()  # Numba writes its cache atomically
            launcher.process.wait()

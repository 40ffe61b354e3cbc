"""Messages and progress on standard error, results on standard output."""

import logging
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rnn_adv.text import escape_control_characters

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

# In seconds. A short run shows no progress, and does not import Rich for it.
BAR_DELAY = 1
FIRST_LINE_DELAY, LINE_INTERVAL = 4, 15  # where standard error is not a terminal


def print_text(text: str) -> None:
    """Print `text` with every control character but the newline escaped."""
    print("\n".join(map(escape_control_characters, text.split("\n"))), flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows`, of which the first is the header. All columns but the first are right-aligned."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    header, *body = ([Text(escape_control_characters(cell)) for cell in row] for row in rows)
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left")
    for row in body:
        table.add_row(*row)
    Console(width=sys.maxsize).print(table)  # a narrow terminal must not cut digits off


class ConsoleHandler(logging.Handler):
    """Shows log records and progress bars."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._progress: Progress | None = None
        self._task_ids: dict[str, TaskID] = {}
        self._start_time: float | None = None  # of the first task
        self._next_line_seconds: float = FIRST_LINE_DELAY
        self._last_message = ""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message == self._last_message and not getattr(record, "repeatable", False):
            return  # a study logs the same warning in each run
        self._last_message = message
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        print(prefix + escape_control_characters(message), file=sys.stderr, flush=True)

    def show_progress(self, task: str, completed: int, total: int) -> None:
        """Show that `completed` of `total` steps of `task` are done."""
        self._start_time = self._start_time or time.monotonic()
        seconds = time.monotonic() - self._start_time
        if not sys.stderr.isatty():
            if seconds >= self._next_line_seconds and completed < total:
                print(f"{task}: {100 * completed // total}%", file=sys.stderr, flush=True)
                self._next_line_seconds = seconds + LINE_INTERVAL
            return
        if self._progress is None:
            if seconds < BAR_DELAY or completed >= total:
                return
            from rich.console import Console
            from rich.progress import Progress

            self._progress = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._progress.start()
        if task not in self._task_ids:
            self._task_ids[task] = self._progress.add_task(task)
        self._progress.update(self._task_ids[task], completed=completed, total=total)
        if completed >= total:
            self._progress.remove_task(self._task_ids.pop(task))
        if not self._task_ids:
            self.stop_progress()

    def stop_progress(self) -> None:
        """Remove all progress bars."""
        if self._progress is not None:
            self._progress.stop()
        self._progress, self._task_ids = None, {}

"""A batch of records, with those of its lines that are unreadable."""

from dataclasses import dataclass, field, replace

import polars as pl

from rnn_adv.readers.accounting import InputCounts, ParseError
from rnn_adv.schema import Records
from rnn_adv.sensors.events import Events


@dataclass(frozen=True)
class RecordBatch:
    """Consecutive records of one file.

    A batch from a sensor has `events`, whose `connections` are row-aligned with `records`. Its context fields are
    NaN until `FlowWindowCounter.count_batch` fills them.
    """

    source: str
    records: Records
    errors: dict[int, ParseError] = field(default_factory=dict)  # by row number
    counts: InputCounts = field(default_factory=InputCounts)
    events: Events | None = None
    event_labels: dict[str, pl.Series] = field(default_factory=dict)  # as `EventBatch.labels`

    @property
    def row_count(self) -> int:
        """The number of row numbers that the batch takes: one for each record, readable or not."""
        return len(self.records) + len(self.errors)

    def shift_rows(self, offset: int) -> RecordBatch:
        """Return the batch with `offset` added to its row numbers, for a file that is read in parts."""
        errors = {row + offset: error for row, error in self.errors.items()}
        return replace(self, records=replace(self.records, rows=self.records.rows + offset), errors=errors)

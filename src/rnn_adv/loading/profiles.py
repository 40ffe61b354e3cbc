"""Per-column statistics of a table, from which its schema is inferred."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from rnn_adv.loading.cells import normalize_cell
from rnn_adv.loading.columns import ColumnResolver
from rnn_adv.readers.layout import has_column_names
from rnn_adv.readers.numbers import convert_to_numbers
from rnn_adv.readers.table import Table
from rnn_adv.schema.fields import MAX_CATEGORIES
from rnn_adv.text import looks_numeric

# Each column costs a fixed overhead per block, so the short chunks of a wide table are merged.
_MIN_BLOCK_ROWS = 4096
_MAX_LABELLED_VALUES = 300  # a column with more values than there can be classes is not a label
_NO_LABEL_COUNTS = pl.DataFrame(schema={"cell": pl.String, "label": pl.String, "count": pl.Int64})


@dataclass
class ColumnProfile:
    max_value_count: int = MAX_CATEGORIES
    number_count: int = 0
    text_count: int = 0
    blank_count: int = 0
    low: float = np.inf
    high: float = -np.inf
    is_integer: bool = True
    has_infinity: bool = False
    is_consecutive: bool = True
    is_categorical: bool = False  # by its dtype
    # The first `max_value_count` + 1 distinct cells: all of them, and with counts those that are not numbers.
    cells: pl.Series = field(default_factory=lambda: pl.Series(dtype=pl.String))
    text_counts: Counter[str] = field(default_factory=Counter)
    # Columns `cell`, `label` and `count`; None once there are more than `_MAX_LABELLED_VALUES` distinct cells.
    label_counts: pl.DataFrame | None = field(default_factory=lambda: _NO_LABEL_COUNTS)

    def update(self, column: pl.Series, labels: pl.Series | None, decimal: str | None) -> None:
        """Add the rows of `column`, whose labels are `labels`. `decimal` is the file's decimal mark."""
        self.is_categorical |= isinstance(column.dtype, pl.Categorical | pl.Enum)
        column = column.cast(pl.String) if column.dtype.is_temporal() else column
        parsed = convert_to_numbers(column, decimal)
        values = parsed.drop_nulls().to_numpy()
        finite = values[np.isfinite(values)]
        self.blank_count += int(np.isnan(values).sum())
        self.has_infinity |= bool(np.isinf(values).any())
        self.number_count += len(finite)
        if len(finite):
            self.is_consecutive &= bool(np.all(np.diff(finite) == 1))
            self.low, self.high = min(self.low, float(finite.min())), max(self.high, float(finite.max()))
            self.is_integer &= bool(np.all(finite == np.rint(finite)))
        column = column.cast(pl.String)
        if parsed.has_nulls():
            self._update_text(column.filter(parsed.is_null()))
        if not self.has_too_many_values:
            self.cells = pl.concat([self.cells, column]).unique().head(self.max_value_count + 1)
        if labels is None or len(self.cells) > _MAX_LABELLED_VALUES:
            self.label_counts = None
        elif self.label_counts is not None:
            rows = pl.DataFrame({"cell": column, "label": labels, "count": np.ones(len(column), np.int64)})
            self.label_counts = self.label_counts.vstack(rows).group_by("cell", "label").sum()

    def _update_text(self, text: pl.Series) -> None:
        self.text_count += len(text)
        if len(self.text_counts) <= self.max_value_count:
            counts = text.alias("cell").value_counts(sort=True).head(self.max_value_count + 1)
            self.text_counts.update(dict(counts.iter_rows()))

    @property
    def has_too_many_values(self) -> bool:
        return len(self.cells) > self.max_value_count

    @property
    def values(self) -> list[str]:
        return sorted(set(map(normalize_cell, self.cells)))

    @property
    def has_ambiguous_numbers(self) -> bool:
        """Whether the cells that did not parse are mostly numbers with an undetermined decimal mark."""
        return 2 * sum(map(looks_numeric, self.text_counts)) > len(self.text_counts)


def profile_columns(
    tables: Iterable[Table], header: Sequence[str], profiles: dict[str, ColumnProfile], label: str | None
) -> None:
    """Update `profiles`, by column name, with every row of `tables`. `header` names the columns of unnamed tables."""
    for table in tables:
        resolver = ColumnResolver(table.header or header if has_column_names(table.header) else header)
        indices = {
            name: index for name in profiles if (index := resolver.find_first(name)) is not None and index < table.width
        }
        for columns in _read_blocks(table, list(indices.values())):
            labels = columns[indices[label]].cast(pl.String) if label is not None and label in indices else None
            for name, index in indices.items():
                profiles[name].update(columns[index], labels, table.decimal)


def _read_blocks(table: Table, indices: list[int]) -> Iterator[dict[int, pl.Series]]:
    pending: list[dict[int, pl.Series]] = []
    row_count = 0
    for chunk in table.read_chunks(dict.fromkeys(indices, False)):
        pending.append(chunk.columns)
        row_count += len(chunk.lines)
        if row_count >= _MIN_BLOCK_ROWS:
            yield _merge_columns(pending)
            pending, row_count = [], 0
    if pending:
        yield _merge_columns(pending)


def _merge_columns(parts: list[dict[int, pl.Series]]) -> dict[int, pl.Series]:
    return parts[0] if len(parts) == 1 else {index: pl.concat([part[index] for part in parts]) for index in parts[0]}

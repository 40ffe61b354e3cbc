"""Tables that are already columnar: data frames, arrays, mappings and Parquet files."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError
from rnn_adv.readers.table import Chunk, ColumnSelection, check_width

CHUNK_CELLS = 1 << 21


@dataclass(kw_only=True)
class FrameTable:
    name: str
    header: Sequence[str] | None
    width: int
    height: int
    fetch_columns: Callable[[list[int], int, int], list[pl.Series]]  # takes column indices, first row and row count
    lines: Array | None = None  # shape (height,): the row numbers, if they are not consecutive from 1
    skipped: Counter[str] = field(default_factory=Counter)
    decimal: str | None = "."
    unit: str = "row"

    @classmethod
    def from_columns(cls, name: str, header: Sequence[str] | None, columns: list[pl.Series], **more: Any) -> FrameTable:
        height = len(columns[0]) if columns else 0

        def fetch_columns(indices: list[int], start: int, count: int) -> list[pl.Series]:
            return [columns[index] if count == height else columns[index].slice(start, count) for index in indices]

        return cls(name=name, header=header, width=len(columns), height=height, fetch_columns=fetch_columns, **more)

    def read_chunks(self, selection: ColumnSelection) -> Iterator[Chunk]:
        chunk_size = CHUNK_CELLS // check_width(self.name, max(self.width, 1))
        for start in range(0, max(self.height, 1), chunk_size):
            count = min(chunk_size, self.height - start)
            lines = np.arange(start + 1, start + count + 1) if self.lines is None else self.lines[start : start + count]
            columns = dict(zip(selection, self.fetch_columns(list(selection), start, count), strict=True))
            for index, column in columns.items():
                dtype = column.dtype
                if dtype.is_nested() or isinstance(dtype, pl.Binary | pl.Object):
                    columns[index] = pl.Series([f"({dtype})"] * count, dtype=pl.String)
                elif isinstance(dtype, pl.Duration):
                    columns[index] = column.dt.total_nanoseconds() / 1e9
            yield Chunk(columns, lines, skipped=Counter(None if start else self.skipped))


def _convert_to_series(values: Any) -> pl.Series:
    if hasattr(values, "cat"):  # a pandas categorical, whose categories may be numbers
        names = pl.Series([*map(str, values.cat.categories), None], dtype=pl.String)
        return names.gather(np.asarray(values.cat.codes, np.int64)).cast(pl.Enum(names.drop_nulls().unique()))
    array = np.asarray(values)
    if array.dtype.kind in "biufMm":
        return pl.Series(array)
    if hasattr(values, "isna"):  # pandas has several markers for a missing value
        array = np.where(values.isna(), None, array)  # type: ignore[call-overload]
    return pl.Series([None if value is None else str(value) for value in array], dtype=pl.String)


def wrap_records(data: Any) -> FrameTable:
    """Wrap a Polars or pandas frame, a 2-D array, one record as a mapping, or a sequence of such records."""
    if isinstance(data, pl.LazyFrame):
        data = data.collect()
    if isinstance(data, pl.DataFrame):
        return FrameTable.from_columns("the frame", data.columns, data.get_columns())
    if isinstance(data, np.ndarray) and data.ndim == 2:
        return FrameTable.from_columns("the array", None, [_convert_to_series(column) for column in data.T])
    if hasattr(data, "columns"):
        header = None if all(isinstance(name, int) for name in data.columns) else list(map(str, data.columns))
        return FrameTable.from_columns("the frame", header, [_convert_to_series(column) for _, column in data.items()])
    records = [data] if isinstance(data, Mapping) else data
    if not (isinstance(records, Sequence) and all(isinstance(record, Mapping) for record in records)):
        raise InputError(f"cannot read records from a {type(data).__name__}; give paths, a frame or mappings")
    keys = list({key: None for record in records for key in record})
    columns = [_convert_to_series(np.array([record.get(key) for record in records], object)) for key in keys]
    return FrameTable.from_columns("the records", list(map(str, keys)), columns)


def open_parquet(source: str | bytes, name: str) -> FrameTable:
    """Open a Parquet file, given as an absolute path or as its content. `name` identifies it in messages."""

    def run_query(query: Callable[[pl.LazyFrame], pl.LazyFrame]) -> pl.DataFrame:
        try:
            return query(pl.scan_parquet(source, glob=False, hive_partitioning=False)).collect()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise InputError(f"{name}: damaged Parquet file ({str(error).partition('\n')[0]})") from None

    def fetch_columns(indices: list[int], start: int, count: int) -> list[pl.Series]:
        return run_query(lambda scan: scan.select(pl.nth(indices)).slice(start, count)).get_columns()

    header = run_query(lambda scan: scan.head(0)).columns
    height = run_query(lambda scan: scan.select(pl.len())).item()
    return FrameTable(name=name, header=header, width=len(header), height=height, fetch_columns=fetch_columns)

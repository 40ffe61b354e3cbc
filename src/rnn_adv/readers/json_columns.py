"""Selected keys of JSON objects as columns.

msgspec skips the other keys without building their values, which makes it twice as fast as Polars on nested objects.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress
from types import NoneType
from typing import Any, cast

import msgspec
import numpy as np
import polars as pl

type KeyPath = tuple[str, ...]

_ESCAPED_CHARACTERS = re.compile('["\\\\\0-\x1f\ud800-\udfff]')  # msgspec refuses them in the key of a struct
_CONVERSION_ERRORS = (TypeError, OverflowError, UnicodeError)
_SCALAR_DTYPES: dict[type, Any] = {int: pl.Int64, bool: pl.Boolean}


def convert_to_text(value: Any) -> str:
    """Return the text of a cell for a JSON value that is not null."""
    is_scalar = isinstance(value, int | float)
    text = value if isinstance(value, str) else json.dumps(value) if is_scalar else "[...]"
    return text.encode(errors="replace").decode()  # JSON can spell lone surrogates


def _build_scalar_column(values: list[Any], dtype: Any = pl.String) -> pl.Series:
    """Return `values` as `dtype`, which is Float64 or String. If one of them is not a number, return them as text."""
    first_type = type(next((value for value in values if value is not None), ""))
    with suppress(*_CONVERSION_ERRORS):
        if first_type is str:
            return pl.Series(values, dtype=pl.String)
        if first_type in (int, float) and dtype == pl.Float64:
            return pl.Series(values, dtype=dtype)
        if first_type in _SCALAR_DTYPES and set(map(type, values)) <= {first_type, NoneType}:
            return pl.Series(values, dtype=_SCALAR_DTYPES[first_type]).cast(pl.String)
    return pl.Series([None if value is None else convert_to_text(value) for value in values], dtype=pl.String)


def _build_list_column(lists: dict[int, list[Any]], item_dtype: Any, row_count: int) -> pl.Series:
    """Return a column of `row_count` rows that holds `lists`, by row index, and is null elsewhere."""
    items = list(chain.from_iterable(lists.values()))
    if isinstance(item_dtype, pl.Struct):
        objects = [item if isinstance(item, dict) else {} for item in items]
        names = (member.name for member in item_dtype.fields)
        members = {name: _build_scalar_column([each.get(name) for each in objects]) for name in names}
        column = pl.DataFrame(members).to_struct()
    else:
        column = _build_scalar_column(items)
    rows, positions = np.array(list(lists), np.int64), np.full(row_count, -1)
    positions[rows] = np.arange(len(rows))
    frame = pl.DataFrame({"row": np.repeat(rows, list(map(len, lists.values()))), "item": column})
    grouped = frame.group_by("row", maintain_order=True).agg("item")["item"]
    return grouped.gather(pl.Series(positions).cast(pl.get_index_type(), strict=False))


class ColumnBuilder:
    """Collects JSON values as a column of `dtype`: String, a list, or Float64 as long as all values are numbers."""

    def __init__(self, dtype: pl.DataType) -> None:
        self._dtype, self._row_count = dtype, 0
        self._parts: dict[int, pl.Series] = {}  # by the index of their first row; the rows between them are null
        self._lists: dict[int, list[Any]] = {}  # by row index

    def add_values(self, values: list[Any] | None, row_count: int) -> None:
        """Append `row_count` values, or nulls. In a list column a scalar is one item, and an empty list is null."""
        if values and isinstance(self._dtype, pl.List):
            rows = compress(enumerate(values, self._row_count), values)
            self._lists |= {row: value if isinstance(value, list) else [value] for row, value in rows}
        elif values:
            self._parts[self._row_count] = _build_scalar_column(values, self._dtype)
        self._row_count += row_count

    def build_column(self) -> pl.Series:
        if self._lists:
            return _build_list_column(self._lists, cast(pl.List, self._dtype).inner, self._row_count)
        dtype = pl.String if any(part.dtype == pl.String for part in self._parts.values()) else self._dtype
        column = pl.Series(dtype=dtype)
        null = pl.Series([None], dtype=dtype)
        for first_row, part in (*self._parts.items(), (self._row_count, null.clear())):
            column.append(null.new_from_index(0, first_row - len(column))).append(part.cast(dtype))
        return column


@dataclass(frozen=True)
class ObjectLayout:
    """Decodes the values at `paths`. The empty path selects the value itself, where it is not an object."""

    paths: tuple[KeyPath, ...]

    @cached_property
    def members(self) -> dict[str, ObjectLayout | None]:
        """The selected keys, each with the layout of its own selected keys if it has any."""
        tails: dict[str, list[KeyPath]] = {}
        for path in filter(None, self.paths):
            tails.setdefault(path[0], []).append(path[1:])
        return {key: ObjectLayout(tuple(each)) if any(each) else None for key, each in tails.items()}

    @cached_property
    def _record_type(self) -> type:
        if any(map(_ESCAPED_CHARACTERS.search, self.members)):
            return dict
        # Any value is accepted where an object is expected, so that only malformed JSON fails.
        types = [
            Any if layout is None else layout._record_type | str | int | float | bool | list | None
            for layout in self.members.values()
        ]
        names = {f"member_{index}": key for index, key in enumerate(self.members)}
        fields = [(name, member_type, None) for name, member_type in zip(names, types, strict=True)]
        return msgspec.defstruct("Record", fields, rename=names, gc=False)

    @cached_property
    def decode(self) -> Callable[[bytes], Any]:
        """The function from one JSON object to a record."""
        return msgspec.json.Decoder(self._record_type).decode

    def convert_object(self, value: Any) -> Any:
        """Return the record of a decoded JSON value. If that is not an object, every member is null."""
        members = value if isinstance(value, dict) else {}
        return members if self._record_type is dict else self._record_type(*map(members.get, self.members))

    def extract_values(self, records: list[Any]) -> dict[KeyPath, list[Any]]:
        """Return the values of `records` for each path at which at least one of them has a value."""
        if self._record_type is dict:
            cells = [record.get(key) for record in records for key in self.members]
        else:
            cells = list(chain.from_iterable(map(msgspec.structs.astuple, records)))
        columns: dict[KeyPath, list[Any]] = {}
        for index, (key, layout) in enumerate(self.members.items()):
            values = cells[index :: len(self.members)]
            if not values or (values[0] is None and values.count(None) == len(values)):
                continue
            columns[key,] = values
            if layout is not None:
                record_type, convert, empty = layout._record_type, layout.convert_object, layout.convert_object(None)
                objects = [each if type(each) is record_type else convert(each) if each else empty for each in values]
                columns |= {(key, *path): column for path, column in layout.extract_values(objects).items()}
                if () in layout.paths:  # a scalar in some lines, and an object in others
                    columns[key,] = [None if isinstance(each, record_type | dict) else each for each in values]
        return columns

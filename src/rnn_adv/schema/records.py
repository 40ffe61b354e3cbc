"""Records in raw units, as one matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError
from rnn_adv.schema.fields import normalize_category
from rnn_adv.schema.schema import ANY_ATTACK, Schema, normalize_label

UNNAMED = -1  # class code of an attack whose class is not among the requested classes


@dataclass(frozen=True)
class Records:
    """A row per record and a column per field. A category is its index in that field's `categories`."""

    schema: Schema
    values: Array  # shape (record_count, field_count)
    rows: Array  # shape (record_count,): record numbers in the file, from 1
    labels: Array | None = None  # indices into `label_names`
    label_names: tuple[str, ...] = ()
    details: pl.DataFrame | None = None  # identifying columns, such as addresses; never features

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, selection: Array | slice) -> Records:
        if not isinstance(selection, slice) and selection.dtype == bool:
            selection = np.flatnonzero(selection)
        labels = None if self.labels is None else self.labels[selection]
        details = None if self.details is None else self.details[selection]
        return Records(self.schema, self.values[selection], self.rows[selection], labels, self.label_names, details)

    def with_values(self, values: Array) -> Records:
        return replace(self, values=values)

    def _require_labels(self) -> Array:
        if self.labels is None:
            raise InputError("these records have no labels")
        return self.labels

    def _resolve_label_classes(self) -> list[str]:
        return [self.schema.resolve_class(name) or ANY_ATTACK for name in self.label_names]

    @property
    def classes(self) -> tuple[str, ...]:
        """The benign class, then the attack classes present: the schema's in its order, new ones sorted."""
        by_label = self._resolve_label_classes()
        codes = np.unique(self._require_labels())
        present = {by_label[code] for code in codes if not self.schema.is_undecided(self.label_names[code])}
        listed = (name for name in self.schema.classes[1:] if name in present)
        return (self.schema.benign, *listed, *sorted(present - set(self.schema.classes)))

    def get_class_codes(self, classes: Sequence[str]) -> Array:
        """Return each record's index in `classes`, or `UNNAMED`, with shape (record_count,)."""
        index = {name: code for code, name in enumerate(classes)}
        codes = np.array([index.get(name, UNNAMED) for name in self._resolve_label_classes()], np.int16)
        return codes[self._require_labels()]

    @property
    def is_attack(self) -> Array:
        return self.get_class_codes([self.schema.benign]) != 0

    @property
    def is_undecided(self) -> Array:
        """A mask of the records whose label is neither benign nor attack. `is_attack` is meaningless for them."""
        return np.array([self.schema.is_undecided(name) for name in self.label_names], bool)[self._require_labels()]

    def match_labels(self, names: Sequence[str]) -> Array:
        """Return a mask of the records whose label is one of `names`, in any spelling."""
        keys = set(map(normalize_label, names))
        return np.array([normalize_label(name) in keys for name in self.label_names], bool)[self._require_labels()]

    def recode_categories(self, schema: Schema, *, in_place: bool = False) -> Records:
        """Return these records with the category codes of `schema`. Categories that it lacks get later codes."""
        if schema is self.schema:
            return self
        if schema.names != self.schema.names:
            raise InputError(f"these records follow the schema {self.schema.name!r}, not {schema.name!r}")
        values, extended = self.values, {}
        for column in np.flatnonzero(schema.is_category):
            current, target = self.schema.fields[column].categories, schema.fields[column].categories
            if current[: len(target)] == target:
                extended[schema.names[column]] = current
                continue
            extended[schema.names[column]], codes = merge_names(target, current, normalize_category)
            values = values.copy() if values is self.values and not in_place else values
            values[:, column] = codes[values[:, column].astype(np.intp)]
        return replace(self, schema=schema.with_categories(extended), values=values)

    def frame(self) -> pl.DataFrame:
        """Return a column per field, with categories as strings and whole numbers as integers."""
        columns = []
        for field, values in zip(self.schema.fields, self.values.T, strict=True):
            if field.is_category:
                column = pl.Series(field.categories, dtype=pl.String).gather(values.astype(np.int64))
            elif field.step == 1 and np.all((values == np.rint(values)) & (np.abs(values) < 2**53)):
                column = pl.Series(values.astype(np.int64))
            else:
                column = pl.Series(np.ascontiguousarray(values))
            columns.append(column.alias(field.name))
        return pl.DataFrame(columns)

    def table(self) -> pl.DataFrame:
        """Return `frame`, followed by the label column if the records have labels."""
        if self.labels is None:
            return self.frame()
        names = [name or self.schema.resolve_class(name) or "" for name in self.label_names]
        return self.frame().with_columns(pl.Series(self.schema.label_columns[0], names, pl.String).gather(self.labels))


def merge_names(known: Sequence[str], new: Sequence[str], key: Callable[[str], str]) -> tuple[tuple[str, ...], Array]:
    """Return `known` extended by the names of `new` that differ under `key`, and the index of each of `new`."""
    names = list(known)
    index = {key(name): code for code, name in enumerate(names)}
    codes = np.empty(len(new), np.int32)
    for position, name in enumerate(new):
        codes[position] = index.setdefault(key(name), len(names))
        if codes[position] == len(names):
            names.append(name)
    return tuple(names), codes


def concatenate_records(parts: list[Records]) -> Records:
    """Concatenate `parts`, emptying the list so that each part's memory is freed once it is copied."""
    schema, has_labels = parts[0].schema, all(part.labels is not None for part in parts)
    values = np.empty((sum(map(len, parts)), len(schema.fields)), parts[0].values.dtype)
    rows, labels, details, offset = [], [], [], 0
    label_names: tuple[str, ...] = ()
    parts.reverse()
    while parts:
        part = parts.pop().recode_categories(schema)
        schema = part.schema
        values[offset : offset + len(part)] = part.values
        offset += len(part)
        rows.append(part.rows)
        details.append(part.details)
        if has_labels:
            label_names, codes = merge_names(label_names, part.label_names, normalize_label)
            labels.append(codes[part.labels])
    frames = [frame for frame in details if frame is not None]
    return Records(
        schema,
        values,
        np.concatenate(rows),
        np.concatenate(labels) if has_labels else None,
        label_names,
        pl.concat(frames) if len(frames) == len(details) else None,
    )

"""Converts records to the frames and matrices that third-party models were fitted on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError, format_names
from rnn_adv.schema import Field, Records, Schema, normalize_name
from rnn_adv.schema.fields import normalize_category


def match_fields(column_names: Sequence[str], schema: Schema) -> dict[str, str]:
    """Return the name of the field for each of `column_names` that has one."""
    by_key = {normalize_name(name): spec.name for spec in schema.fields for name in (*spec.aliases, spec.name)}
    found = {name: name if name in schema.fields_by_name else by_key.get(normalize_name(name)) for name in column_names}
    return {name: field_name for name, field_name in found.items() if field_name is not None}


def require_fields(column_names: Sequence[str], schema: Schema) -> dict[str, str]:
    """Like `match_fields`, but raise `InputError` for a column that has no field."""
    fields = match_fields(column_names, schema)
    if missing := [name for name in column_names if name not in fields]:
        reasons = (f"{name} ({schema.left_out[name]})" if name in schema.left_out else name for name in missing)
        raise InputError(
            f"the model needs columns that the {schema.name} records do not have: {format_names(reasons)}. "
            "Add them to the data, or pass a function that computes them"
        )
    return fields


def _has_missing_code(spec: Field) -> bool:
    """An inferred numeric field stores empty cells as a negative `blank`; the model expects NaN."""
    return (spec.blank or 0) < 0


def _restore_missing(spec: Field, values: Array) -> Array:
    return np.where(values == spec.blank, np.nan, values) if _has_missing_code(spec) else values


@dataclass(frozen=True)
class MatrixBuilder:
    """Builds a float64 matrix of raw numeric fields."""

    field_names: Sequence[str]

    def __call__(self, records: Records) -> Array:
        indices = [records.schema.field_index[name] for name in self.field_names]
        matrix = np.ascontiguousarray(records.values.take(indices, 1), float)
        for column, index in enumerate(indices):
            if _has_missing_code(spec := records.schema.fields[index]):
                matrix[:, column] = _restore_missing(spec, matrix[:, column])
        return matrix


@dataclass(frozen=True, kw_only=True)
class FrameBuilder:
    """Builds a pandas or Polars frame with the model's column names and its spelling of categories."""

    fields: dict[str, str]  # by column name
    is_pandas: bool
    known_categories: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    categorical_columns: Collection[str] = ()  # pandas categoricals; a value that the model does not know is missing
    boolean_columns: Collection[str] = ()

    def get_category_values(self, column: str, spec: Field) -> list[Any]:
        """Return the model's value for each category of `spec`; None for the empty one."""
        known = self.known_categories.get(column, ())
        exact, by_key = set(known), {normalize_category(str(value)): value for value in known}
        return [
            name if name in exact else by_key.get(normalize_category(name), name or None) for name in spec.categories
        ]

    def __call__(self, records: Records) -> Any:
        specs = {column: records.schema.fields_by_name[name] for column, name in self.fields.items()}
        return self.build_pandas(records, specs) if self.is_pandas else self.build_polars(records, specs)

    def build_polars(self, records: Records, specs: dict[str, Field]) -> pl.DataFrame:
        source, columns = records.frame(), []
        for column, spec in specs.items():
            series = source[spec.name].alias(column)
            if spec.is_category or _has_missing_code(spec):
                series = series.replace("" if spec.is_category else spec.blank, None)
            columns.append(series.cast(pl.Boolean) if column in self.boolean_columns else series)
        return pl.DataFrame(columns)

    def build_pandas(self, records: Records, specs: dict[str, Field]) -> Any:
        import pandas as pd

        if not (self.categorical_columns or self.boolean_columns or any(spec.is_category for spec in specs.values())):
            # One block costs a fraction of separate columns, here and in the model's conversion to a matrix.
            return pd.DataFrame(MatrixBuilder(list(self.fields.values()))(records), columns=list(specs), copy=False)
        columns = {}
        for column, spec in specs.items():
            values: Any = records.values[:, records.schema.field_index[spec.name]]
            known = self.known_categories.get(column)
            if not spec.is_category:
                values = _restore_missing(spec, values)
                if column in self.categorical_columns:
                    known = np.unique(values[~np.isnan(values)]).astype(np.int64).tolist() if known is None else known
                    values = pd.Categorical.from_codes(pd.Index(known, dtype=float).get_indexer(values), known)
            elif column in self.categorical_columns:
                options = self.get_category_values(column, spec)
                known = [option for option in options if option is not None] if known is None else known
                codes = pd.Index(known, dtype=object).get_indexer(pd.Index(options, dtype=object))
                values = pd.Categorical.from_codes(codes[values.astype(np.intp)], known)
            else:
                options = [np.nan if option is None else option for option in self.get_category_values(column, spec)]
                values = pd.Series(options).to_numpy()[values.astype(np.intp)]
            columns[column] = values != 0 if column in self.boolean_columns else values
        return pd.DataFrame(columns)

"""What the kinds of entity (channels, sweeps and domains) have in common."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from rnn_adv.schema import Records, Schema

BENIGN = "benign"


@dataclass(frozen=True)
class Entities:
    """`table` has one row for each `entity`; `members` has the window's rows behind them."""

    table: pl.DataFrame
    members: pl.DataFrame


def build_records(table: pl.DataFrame, schema: Schema) -> Records:
    """Return the fields of `schema` in `table` as records, labelled by its column `behavior` if it has one."""
    values = table.select(pl.col(schema.names).cast(pl.Float64)).to_numpy().reshape(len(table), len(schema.names))
    if "behavior" not in table.columns:
        return Records(schema, values, np.arange(len(table)))
    labels = table["behavior"].cast(pl.Enum(schema.classes)).to_physical().to_numpy().astype(np.int32)
    return Records(schema, values, np.arange(len(table)), labels, schema.classes)


def get_only_value(column: str) -> pl.Expr:
    """Aggregate `column` to its value if the group has only one, and to null otherwise."""
    return pl.when(pl.col(column).min() == pl.col(column).max()).then(pl.col(column).min()).alias(column)


def compute_regularity(rows: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Return `median_X` and `X_regularity`, 1 - MAD / median clipped to [0, 1], for each column X, by `entity`."""
    aggregates = {}
    for name in columns:
        median = pl.col(name).median()
        aggregates[f"median_{name}"] = median
        aggregates[f"{name}_regularity"] = (1 - (pl.col(name) - median).abs().median() / (median + 1e-9)).clip(0, 1)
    return rows.group_by("entity").agg(**aggregates)

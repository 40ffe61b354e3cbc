"""Random draws that the simulators share."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import polars as pl

from rnn_adv.arrays import Array

# The columns of an entity's rows (arrays, or scalars for all rows), and the entity's own columns.
type Sample = tuple[dict[str, Any], dict[str, Any]]
# For each generator, its behavior and how many entities it simulates.
type Generators = Mapping[Callable[[Sampler], Sample], tuple[str, int]]


class Sampler:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def draw_uniform(self, low: float, high: float) -> float:
        return low + (high - low) * self.rng.random()

    def draw_log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.draw_uniform(math.log(low), math.log(high)))

    def draw_count(self, low: float, high: float) -> int:
        """Return a log-uniform integer from `low` to `high`."""
        return int(self.draw_log_uniform(low, max(high, low) + 1))

    def draw_flag(self, probability: float) -> bool:
        return self.rng.random() < probability

    def draw_choice[T](self, options: Sequence[T]) -> T:
        return options[int(self.rng.random() * len(options))]

    def draw_index(self, *weights: float) -> int:
        return bisect_left(list(accumulate(weights)), self.rng.random() * sum(weights))

    def draw_sizes(self, median: float, sigma: float, count: int) -> Array:
        return median * self.rng.lognormal(0, sigma, count)


def simulate_entities(generators: Generators, seed: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Call each generator as often as `generators` says, and return all rows and all entities.

    Both frames have `entity`; the second also has `behavior`. A generator's first row column must be an array.
    """
    sampler, rows, entities = Sampler(seed), [], []
    for generate, (behavior, count) in generators.items():
        for _ in range(count):
            columns, context = generate(sampler)
            rows.append(columns)
            entities.append(context | {"behavior": behavior})
    lengths = [len(next(iter(columns.values()))) for columns in rows]
    ends = np.cumsum(lengths)
    table = {"entity": np.repeat(np.arange(len(rows), dtype=np.uint64), lengths)}
    for name, first in rows[0].items():
        table[name] = np.empty(ends[-1], object if np.asarray(first).dtype.kind in "OU" else float)
        for columns, end, length in zip(rows, ends, lengths, strict=True):
            table[name][end - length : end] = columns[name]
    frame = pl.DataFrame(
        {name: column.tolist() if column.dtype == object else column for name, column in table.items()}
    )
    contexts = pl.DataFrame(entities, infer_schema_length=None)
    return frame, contexts.with_columns(entity=pl.int_range(len(rows), dtype=pl.UInt64))

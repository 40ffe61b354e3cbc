"""Synthetic negatives: corrupted benign records, which teach the network the boundary of normal traffic.

A classifier that has seen only known attacks is unconstrained on the rest of the input space. Trained to separate
benign records from these, its score also estimates how unlike normal traffic a record is (noise-contrastive
estimation: Gutmann and Hyvarinen, 2010).
"""

from dataclasses import dataclass

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_kernel
from rnn_adv.encoding import Encoder
from rnn_adv.schema import Records
from rnn_adv.training.splits import hash_rows

_POOL_SIZE = 200_000
OUTLIER_FACTOR = 10.0  # a value is an outlier if it exceeds the training maximum by this many training ranges


@dataclass(frozen=True)
class Corruption:
    """Replaces at least one field of a row, and a share that is log-uniform between `min_share` and `max_share`."""

    min_share: float
    max_share: float
    uniform_share: float  # of rows whose new values are uniform; the others take those of one donor record


NEAR = Corruption(0.05, 0.5, 0.8)  # must alert
SLIGHT = Corruption(0.02, 0.1, 0.8)  # stays benign, so that scores grow with the number of unusual fields
FAR = Corruption(0.1, 0.5, 1.0)  # must alert whatever the sparse attacker does


@dataclass(frozen=True)
class RecordCorrupter:
    """`outlier_levels` has, for each field, the encoded value above which it is an outlier; 1 if it never is."""

    encoder: Encoder
    outlier_levels: Array
    rng: np.random.Generator

    def corrupt_rows(self, x: Array, corruption: Corruption, donors: Array) -> Array:
        """Return a corrupted copy of the encoded rows `x`, with no outliers. `donors` are encoded real records."""
        corrupted, row_count, rng, encoder = x.copy(), len(x), self.rng, self.encoder
        shares = np.exp(rng.uniform(np.log(corruption.min_share), np.log(corruption.max_share), row_count))
        is_uniform = rng.random(row_count) < corruption.uniform_share
        donor_rows = np.where(is_uniform, -1, rng.integers(0, len(donors), row_count))
        draws = rng.random((row_count, 2, len(encoder.input_counts)), np.float32)
        fields = (encoder.input_offsets, encoder.input_counts, encoder.schema.is_category, self.outlier_levels)
        _replace_fields(corrupted, donors, donor_rows, shares, draws, *fields)
        return corrupted

    def add_outliers(self, x: Array) -> Array:
        """Give each encoded row of `x`, in place, at least one outlier value, and return `x`."""
        columns, rng = np.flatnonzero(self.outlier_levels < 1), self.rng
        if len(x):
            draws = rng.random((len(x), len(columns)))
            is_replaced = draws <= np.maximum(draws.min(1, keepdims=True), rng.random((len(x), 1)) ** 3)
            inputs = self.encoder.input_offsets[columns]
            x[:, inputs] = np.where(
                is_replaced, rng.uniform(self.outlier_levels[columns], 1, draws.shape), x[:, inputs]
            )
        return x


def compute_outlier_levels(records: Records, encoder: Encoder) -> Array:
    """Return `RecordCorrupter.outlier_levels` for the training `records`."""
    low, high = records.values.min(0).astype(float), records.values.max(0).astype(float)
    limits = high + OUTLIER_FACTOR * (high - low + 1)
    return np.where(encoder.schema.is_category, 1, [encoder.scale_column(*pair) for pair in enumerate(limits)])


def oversample_rare_categories(records: Records, rows: Array, rarity: float, rng: np.random.Generator) -> Array:
    """Return a pool of `rows` in which rare combinations of categories are more frequent than in the traffic.

    Synthetic negatives follow the traffic that they are made from, so a rare service would otherwise score no higher
    than a common one. With `rarity` 1 every combination is equally frequent; with 0 nothing changes.
    """
    rows = rng.permutation(rows)[:_POOL_SIZE]
    hashes = hash_rows(records.values[np.ix_(rows, records.schema.is_category)])
    _, groups, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    weights = (counts[groups] + 5.0) ** -rarity  # the pseudocount limits the weight of any single record
    return rng.choice(rows, _POOL_SIZE, p=weights / weights.sum())


@compile_kernel
def _replace_fields(
    x: Array, donors: Array, donor_rows: Array, shares: Array, draws: Array,
    offsets: Array, counts: Array, is_category: Array, max_levels: Array,
) -> None:  # fmt: skip
    for row in range(len(x)):
        limit = draws[row, 0, 0]  # the smallest draw, so that at least one field is replaced
        for column in range(len(offsets)):
            limit = min(limit, draws[row, 0, column])
        for column in range(len(offsets)):
            if draws[row, 0, column] > max(shares[row], limit):
                continue
            offset, count, draw = offsets[column], counts[column], draws[row, 1, column]
            for i in range(count):
                if donor_rows[row] >= 0:
                    x[row, offset + i] = donors[donor_rows[row], offset + i]
                elif is_category[column]:
                    x[row, offset + i] = i == int(draw * (count + 1))  # or none, which is an unseen category
                else:
                    x[row, offset + i] = draw * max_levels[column]

"""Placement of the embedding's knots from training data."""

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.encoding import Encoder, normalize_range
from rnn_adv.models.gelenbe.embedding import MIN_KNOT_SPACING, Embedding

_RANK_WEIGHT = 0.7
_MAX_SAMPLE_CELLS = 1 << 22


def fit_embedding(encoder: Encoder, values: Array, rows: Array, knot_count: int) -> Embedding:
    """Return an embedding with up to `knot_count` knots for each numeric field, from the raw `values[rows]`."""
    knots: list[Array | None] = [None] * encoder.input_count
    if knot_count > 2:
        sample = values[rows[:: -(-len(rows) * values.shape[1] // _MAX_SAMPLE_CELLS)]]
        for column in np.flatnonzero(~encoder.schema.is_category).tolist():
            raw, counts = np.unique(sample[:, column].astype(np.float32), return_counts=True)
            levels = encoder.scale_column(column, raw).astype(np.float32)
            knots[encoder.input_offsets[column]] = _select_knots(levels, counts, knot_count)
    return Embedding.from_knots(knots)


def _select_knots(levels: Array, counts: Array, knot_count: int) -> Array | None:
    """Select 0, 1 and some of the ascending encoded `levels`, evenly spaced on a blend of their rank and value.

    Ranks weigh each level by the square root of its count, so that one frequent value does not take most knots.
    Returns None, for a linear input, if no level lies between 0 and 1.
    """
    level_count = knot_count - int(levels[0] > 0) - int(levels[-1] < 1)
    if len(levels) > level_count:
        weights = np.sqrt(counts)
        ranks = np.cumsum(weights) - weights / 2
        blend = _RANK_WEIGHT * normalize_range(ranks) + (1 - _RANK_WEIGHT) * normalize_range(levels)
        levels = levels[np.rint(np.interp(np.linspace(0, 1, level_count), blend, np.arange(len(levels)))).astype(int)]
    spacing = 2 * MIN_KNOT_SPACING
    interior = levels[(np.diff(levels, prepend=0) >= spacing) & (levels <= 1 - spacing)]
    return np.concatenate([[0], interior, [1]]) if len(interior) else None

"""The scale on which searches space their candidates."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.encoding import Encoder

# Without an explicit limit, searches stop here: whole numbers are still exact, and fit any model's input type.
MAX_SEARCH_VALUE = 1e15
_TAIL_KNOTS = 64


@dataclass(frozen=True, eq=False)
class SearchScale:
    """The encoder's scale, continued logarithmically from its ends to `ranges` (2, field_count), if given.

    A model of encoded inputs is constant beyond the encoder's ends, but a model of raw fields is not, and its
    encoder only reflects a sample.
    """

    encoder: Encoder
    ranges: Array | None = None
    knot_cache: dict[int, tuple[Array, Array]] = field(default_factory=dict, repr=False)

    def get_knots(self, column: int) -> tuple[Array, Array]:
        """Return the raw values and the levels of the scale of a numeric field."""
        if column not in self.knot_cache:
            used = np.isfinite(self.encoder.knots[column])
            values, levels = self.encoder.knots[column, used].astype(float), self.encoder.levels[column, used]
            if self.ranges is not None:
                width = values[-1] - values[0]
                below, below_levels = _build_tail(values[0] - self.ranges[0, column], width)
                above, above_levels = _build_tail(self.ranges[1, column] - values[-1], width)
                values = np.concatenate([values[0] - below[::-1], values, values[-1] + above])
                levels = np.concatenate([levels[0] - below_levels[::-1], levels, levels[-1] + above_levels])
            self.knot_cache[column] = values, levels
        return self.knot_cache[column]

    def to_levels(self, columns: Array | int, values: Array) -> Array:
        """Return the levels of raw `values`. `columns` is one field, or the field of each row of `values`."""
        return self._interpolate_rows(columns, values, is_inverse=False)

    def to_values(self, columns: Array | int, levels: Array) -> Array:
        """Invert `to_levels`."""
        return self._interpolate_rows(columns, levels, is_inverse=True)

    def _interpolate_rows(self, columns: Array | int, points: Array, *, is_inverse: bool) -> Array:
        result = np.empty(points.shape)
        for column, rows in split_runs(columns) if isinstance(columns, np.ndarray) else [(columns, slice(None))]:
            knots = self.get_knots(column)
            result[rows] = np.interp(points[rows], knots[is_inverse], knots[not is_inverse])
        return result

    @property
    def value_ranges(self) -> Array:
        """The ends of each field's scale, with shape (2, field_count)."""
        return np.array([self.get_knots(column)[0][[0, -1]] for column in range(len(self.encoder.knots))]).T


def split_runs(columns: Array) -> list[tuple[int, slice]]:
    """Return the value and the slice of each run of equal `columns`. Sorted columns give the fewest runs."""
    edges = [0, *(np.flatnonzero(columns[1:] != columns[:-1]) + 1).tolist(), len(columns)]
    return [(int(columns[first]), slice(first, stop)) for first, stop in pairwise(edges) if first < stop]


def _build_tail(length: float, width: float) -> tuple[Array, Array]:
    """Return offsets up to `length` beyond a scale of raw `width`, and their levels, which end at 1 or below."""
    if not length > 0:
        return np.empty(0), np.empty(0)
    log_length, shares = np.log1p(length / width), np.linspace(0, 1, _TAIL_KNOTS + 1)[1:]
    return np.append(width * np.expm1(shares[:-1] * log_length), length), shares * min(log_length, 1.0)

"""Translates an ensemble's splits from its features to cells of the raw fields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.models.protocols import NotVerifiableError
from rnn_adv.models.trees.ensemble import TreeEnsemble, convert_thresholds
from rnn_adv.models.trees.relaxation import CUT, FIELD, LEFT, RIGHT
from rnn_adv.schema import Schema

MAX_SET_CELLS = 100_000_000  # cells times splits that are not a single cut
_BLOCK_CELLS = 1 << 22
_SIGN_MASK = np.int64(2**63 - 1)


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """The preprocessing from raw values (record_count, field_count) to float64 features, NaN where missing.

    Each feature must depend on one field only. For a numeric field it must be monotone, except at
    `special_values` and at the field's `blank`.
    """

    transform: Callable[[Array], Array]
    special_values: Array


@dataclass(frozen=True, eq=False)
class Partition:
    """The ensemble's nodes over cells, in the layout of `relaxation`."""

    nodes: Array
    cell_offsets: Array
    cell_ends: Array
    cell_values: Array  # per cell: one raw value in it
    set_counts: Array


def _to_ordinals(values: Array) -> Array:
    """Map float64 values to int64 so that order and adjacency are kept. It is its own inverse on the bits."""
    bits = np.ascontiguousarray(values).view(np.int64)
    return bits ^ ((bits >> 63) & _SIGN_MASK)


def _from_ordinals(ordinals: Array) -> Array:
    return _to_ordinals(ordinals).view(np.float64)


class _FeatureProbe:
    """Evaluates features at chosen values of their fields, for all fields in the same call."""

    def __init__(self, ensemble: TreeEnsemble, feature_map: FeatureMap, base: Array) -> None:
        self.ensemble, self.feature_map, self.base = ensemble, feature_map, base
        self.feature_count = feature_map.transform(base[None]).shape[1]
        self.block_size = max(16, _BLOCK_CELLS // max(self.feature_count, len(base)))

    def transform_values(self, values: Array) -> Array:
        features = self.feature_map.transform(values)
        return np.where(np.abs(features) <= self.ensemble.zero_radius, 0.0, features)

    def find_source_fields(self, probes: list[Array]) -> Array:
        """Return the field that each feature depends on, or 0 for a constant feature."""
        fields, values = np.repeat(np.arange(len(probes)), list(map(len, probes))), np.concatenate(probes)
        reference = self.transform_values(self.base[None])
        depends = np.zeros((len(probes), self.feature_count), bool)
        for first in range(0, len(fields), self.block_size):
            block = slice(first, first + self.block_size)
            matrix = np.tile(self.base, (len(fields[block]), 1))
            matrix[np.arange(len(matrix)), fields[block]] = values[block]
            features = self.transform_values(matrix)
            rows, changed = np.nonzero((features != reference) & ~(np.isnan(features) & np.isnan(reference)))
            depends[fields[block][rows], changed] = True
        if np.any(depends.sum(0) > 1):
            raise NotVerifiableError(f"feature {np.argmax(depends.sum(0))} depends on several fields")
        return depends.argmax(0)

    def evaluate_features(self, fields: Array, features: Array, values: Array) -> Array:
        """Return each of `features` with its field, given in `fields`, set to its entry of `values`."""
        order, result = np.argsort(fields, kind="stable"), np.empty(len(values))
        rows = np.empty(len(order), np.intp)
        rows[order] = np.arange(len(order)) - np.searchsorted(fields[order], fields[order])
        for first in range(0, rows.max(initial=-1) + 1, self.block_size):
            block = np.flatnonzero((rows >= first) & (rows < first + self.block_size))
            matrix = np.tile(self.base, (int(rows[block].max()) + 1 - first, 1))
            matrix[rows[block] - first, fields[block]] = values[block]
            result[block] = self.transform_values(matrix)[rows[block] - first, features[block]]
        return result


def _list_feature_thresholds(ensemble: TreeEnsemble) -> tuple[Array, Array]:
    """Return the distinct pairs of feature and threshold at which any node can change its decision."""
    is_numerical = ensemble.features >= 0
    is_numerical[list(ensemble.category_sets)] = False
    pairs = [ensemble.features[is_numerical] + 0j]
    pairs[0].imag = ensemble.thresholds[is_numerical]
    largest_codes: dict[int, int] = {}
    for node, codes in ensemble.category_sets.items():
        feature = int(ensemble.features[node])
        largest_codes[feature] = max(largest_codes.get(feature, 0), max(codes, default=0))
    for feature, largest_code in largest_codes.items():
        edges = np.append(ensemble.lowest_code, np.arange(1.0, largest_code + 2))
        pairs.append(feature + 1j * convert_thresholds(edges, True, ensemble.feature_dtype))
    if ensemble.zero_is_missing:
        used = np.unique(ensemble.features[ensemble.features >= 0])
        pairs += [used + 0j, used + 1j * np.nextafter(0, -1)]
    distinct = np.unique(np.concatenate(pairs))
    return distinct.real.astype(np.intp), distinct.imag


def _find_boundaries(
    probe: _FeatureProbe, fields: Array, features: Array, thresholds: Array, ranges: Array, special: list[Array]
) -> Array:
    """Return the last raw value before each feature crosses its threshold, or NaN if it never does."""

    def is_below(tests: Array, values: Array) -> Array:
        # A special value has a cell of its own, and must not steer the bisection.
        values = values.copy()
        for field in np.unique(fields[tests]):
            if len(special[field]):
                at_special = (fields[tests] == field) & np.isin(values, special[field])
                inward = np.where(values[at_special] < ranges[1, field], np.inf, -np.inf)
                values[at_special] = np.nextafter(values[at_special], inward)
        return probe.evaluate_features(fields[tests], features[tests], values) <= thresholds[tests]

    tests, boundaries = np.arange(len(fields)), np.full(len(fields), np.nan)
    low_side = is_below(tests, ranges[0, fields])
    tests = tests[low_side != is_below(tests, ranges[1, fields])]
    low, high = (_to_ordinals(ends[fields[tests]]) for ends in ranges)
    # Without scaling, the threshold itself is the boundary, and two guesses end the search.
    guesses = [_to_ordinals(thresholds[tests]), _to_ordinals(thresholds[tests]) + 1]
    while len(open_tests := np.flatnonzero(low + 1 < high)):
        middle = np.clip(guesses.pop() if guesses else (low >> 1) + (high >> 1), low + 1, high - 1)[open_tests]
        is_low_side = is_below(tests[open_tests], _from_ordinals(middle)) == low_side[tests[open_tests]]
        low[open_tests[is_low_side]], high[open_tests[~is_low_side]] = middle[is_low_side], middle[~is_low_side]
    boundaries[tests] = _from_ordinals(low)
    return boundaries


def _route_cells(ensemble: TreeEnsemble, node: int, values: Array) -> Array:
    """Return whether `node` sends each of the feature `values` left."""
    if node in ensemble.category_sets:
        with np.errstate(over="ignore"):
            codes = values.astype(ensemble.feature_dtype).astype(float)
        goes_left = (codes >= ensemble.lowest_code) & np.isin(np.trunc(codes), ensemble.category_sets[node])
    else:
        goes_left = values <= ensemble.thresholds[node]
    return np.where(np.isnan(values), ensemble.default_left[node], goes_left)


class _NodeTranslator:
    def __init__(self, ensemble: TreeEnsemble) -> None:
        self.ensemble = ensemble
        self.nodes = np.empty((len(ensemble.features), 4), np.int32)
        self.nodes[:, FIELD], self.nodes[:, CUT] = -1, np.cumsum(ensemble.features < 0) - 1
        self.nodes[:, [LEFT, RIGHT]] = ensemble.children
        self.is_categorical = np.isin(np.arange(len(self.nodes)), list(ensemble.category_sets))
        self.set_counts: list[Array] = [np.zeros(1, np.int32)]
        self.set_size = 1

    def assign_cuts(self, members: Array, lower_counts: Array | int, is_left_lower: Array, first_cell: int) -> None:
        """Set `members` to cut after their first `lower_counts` cells. The caller ensures counts of at least 1."""
        self.nodes[members, CUT] = first_cell + lower_counts - 1
        swapped = members[~is_left_lower]
        self.nodes[swapped, LEFT], self.nodes[swapped, RIGHT] = self.nodes[swapped, RIGHT], self.nodes[swapped, LEFT]

    def translate_feature(self, members: Array, field: int, first_cell: int, values: Array) -> None:
        """Translate the nodes `members` of one feature, whose value in each cell of `field` is in `values`."""
        ensemble = self.ensemble
        self.nodes[members, FIELD] = field
        if np.all(values[1:] >= values[:-1]) and not np.isnan(values[0]) and not self.is_categorical[members].any():
            counts = np.searchsorted(values, ensemble.thresholds[members], "right")
            self.assign_cuts(members, np.where(counts, counts, len(values)), counts > 0, first_cell)
            return
        groups: dict[object, list[int]] = {}
        for node in members.tolist():
            key = (ensemble.category_sets.get(node, ensemble.thresholds[node]), bool(ensemble.default_left[node]))
            groups.setdefault(key, []).append(node)
        for group in groups.values():
            goes_left = _route_cells(ensemble, group[0], values)
            changes = np.flatnonzero(np.diff(goes_left))
            if len(changes) <= 1:
                count = changes[0] + 1 if len(changes) else len(values)
                self.assign_cuts(np.array(group), count, np.full(len(group), goes_left[0]), first_cell)
                continue
            self.nodes[group, CUT] = -self.set_size - 1
            self.set_counts.append(np.cumsum(np.append(0, goes_left), dtype=np.int32))
            self.set_size += len(values) + 1
            if self.set_size > MAX_SET_CELLS:
                raise NotVerifiableError(f"its categorical and missing-value splits exceed {MAX_SET_CELLS:,} cells")


def partition_fields(
    ensemble: TreeEnsemble, feature_map: FeatureMap, schema: Schema, ranges: Array, base: Array
) -> Partition:
    """Return `ensemble` over cells of `schema`'s fields.

    `ranges`, of shape (2, field_count), holds each field's lowest and highest raw value. `base` is any record.
    """
    probe, special, probes = _FeatureProbe(ensemble, feature_map, base), [], []
    for field, low, high in zip(schema.fields, *ranges, strict=True):
        values = np.append(feature_map.special_values, [] if field.blank is None else field.blank)
        values = np.arange(len(field.categories), dtype=float) if field.is_category else np.unique(values)
        special.append(values if field.is_category else values[(values >= low) & (values <= high)])
        ends: Any = [] if field.is_category else [low, np.nextafter(low, high), np.nextafter(high, low), high]
        probes.append(np.append(special[-1], ends))
    sources = probe.find_source_fields(probes)

    features, thresholds = _list_feature_thresholds(ensemble)
    is_numeric = ~schema.is_category[sources[features]]
    features, thresholds = features[is_numeric], thresholds[is_numeric]
    boundaries = _find_boundaries(probe, sources[features], features, thresholds, ranges, special)
    cell_values = []
    for index, field in enumerate(schema.fields):
        ends = special[index]
        if not field.is_category:
            ends = np.concatenate([ends, np.nextafter(ends, -np.inf), boundaries[sources[features] == index]])
            ends = np.append(np.unique(ends[(ends >= ranges[0, index]) & (ends < ranges[1, index])]), ranges[1, index])
        cell_values.append(ends)
    cell_counts = np.array(list(map(len, cell_values)))
    cell_offsets = np.cumsum([0, *cell_counts])

    used = np.unique(ensemble.features[ensemble.features >= 0])
    translator, counts = _NodeTranslator(ensemble), cell_counts[sources[used]]
    feature_values = probe.evaluate_features(
        np.repeat(sources[used], counts),
        np.repeat(used, counts),
        np.concatenate([[], *(cell_values[field] for field in sources[used])]),
    )
    if ensemble.zero_is_missing:
        feature_values[feature_values == 0] = np.nan
    for feature, values in zip(used, np.split(feature_values, np.cumsum(counts)), strict=False):
        field = sources[feature]
        translator.translate_feature(np.flatnonzero(ensemble.features == feature), field, cell_offsets[field], values)
    cell_ends = np.concatenate(cell_values)
    cell_ends[cell_offsets[1:] - 1] = np.inf
    return Partition(
        translator.nodes, cell_offsets, cell_ends, np.concatenate(cell_values), np.concatenate(translator.set_counts)
    )


def compute_raw_outputs(ensemble: TreeEnsemble, partition: Partition, values: Array) -> Array:
    """Return the ensemble's raw outputs (record_count, output_count) for raw `values`, through the cells."""
    offsets, nodes = partition.cell_offsets, partition.nodes
    cells = np.column_stack(
        [
            first + np.searchsorted(partition.cell_ends[first:end], column)
            for first, end, column in zip(offsets, offsets[1:], values.T, strict=False)
        ]
    )
    current = np.tile(ensemble.roots, (len(values), 1))
    while len((active := np.nonzero(nodes[current, FIELD] >= 0))[0]):
        fields, cuts, left, right = nodes[current[active]].T
        cell = cells[active[0], fields]
        position = np.where(cuts < 0, cell - offsets[fields] - cuts - 1, -1)
        is_member = partition.set_counts[position + 1] > partition.set_counts[position]
        current[active] = np.where(np.where(cuts < 0, is_member, cell <= cuts), left, right)
    return ensemble.bias + ensemble.leaf_values[nodes[current, CUT]].sum(1)

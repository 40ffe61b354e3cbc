"""Rows grouped by integer indices. With nearly as many groups as rows, NumPy sums them faster than a `group_by`."""

import secrets

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_unmanaged_kernel
from rnn_adv.compute.prefetch import prefetch_address

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SEED = secrets.randbits(64)  # so that no traffic can be chosen to collide; no result depends on it
_SLOT_SHIFT = np.uint64(32)
_PREFETCH_DISTANCE = 16  # rows


def _hash_columns(frame: pl.DataFrame, columns: tuple[str | pl.Expr, ...]) -> Array:
    """Three times as fast as the hash of a struct."""
    hashes = np.zeros(len(frame), np.uint64)
    for column in frame.select(columns).select(pl.all().hash(_SEED)):
        hashes *= _HASH_MULTIPLIER
        hashes += column.to_numpy()
    return hashes


def hash_rows(frame: pl.DataFrame, *columns: str | pl.Expr) -> pl.Series:
    """Return a hash of each row's `columns`, to compare rows of two frames. It must not be stored."""
    return pl.Series(_hash_columns(frame, columns))


@compile_unmanaged_kernel
def _index_hashes(hashes: Array, slots: Array, distinct: Array, indices: Array) -> None:
    """Fill `indices` by linear probing in `slots`, which start as -1 and whose count is a power of two."""
    mask, group_count = np.uint64(len(slots) - 1), 0
    for row in range(len(hashes)):
        ahead = hashes[min(row + _PREFETCH_DISTANCE, len(hashes) - 1)] >> _SLOT_SHIFT & mask
        prefetch_address(np.uint64(slots.ctypes.data) + ahead * np.uint64(slots.itemsize))
        slot = hashes[row] >> _SLOT_SHIFT & mask
        while slots[slot] >= 0 and distinct[slots[slot]] != hashes[row]:
            slot = (slot + np.uint64(1)) & mask
        if slots[slot] < 0:
            slots[slot], distinct[group_count] = group_count, hashes[row]
            group_count += 1
        indices[row] = slots[slot]


def index_groups(frame: pl.DataFrame, *columns: str | pl.Expr) -> Array:
    """Return each row's group by `columns`, numbered from 0 in the order of first appearance."""
    hashes, indices = _hash_columns(frame, columns), np.empty(len(frame), np.intp)
    _index_hashes(hashes, np.full(2 << len(frame).bit_length(), -1, np.int32), np.empty_like(hashes), indices)
    return indices


def count_group_rows(indices: Array) -> pl.Series:
    """Return the size of each row's group."""
    return pl.Series(np.bincount(indices)[indices])


def aggregate_groups(
    frame: pl.DataFrame, indices: Array, *, keys: tuple[str, ...], sums: tuple[str, ...], maxima: tuple[str, ...]
) -> pl.DataFrame:
    """Return one row for each group index, with its `keys`, and the sums and maxima of non-negative columns."""
    group_count = int(indices.max(initial=-1)) + 1
    any_rows = np.empty(group_count, np.uint32)
    any_rows[indices] = np.arange(len(indices))
    columns = [pl.Series(name, np.bincount(indices, frame[name].to_numpy(), group_count)) for name in sums]
    for name in maxima:
        values = frame[name].cast(pl.Float32).to_numpy()
        np.maximum.at(largest := np.zeros(group_count, np.float32), indices, values)
        columns.append(pl.Series(name, largest))
    return frame.select(keys).rechunk()[any_rows].hstack([column.cast(frame[column.name].dtype) for column in columns])

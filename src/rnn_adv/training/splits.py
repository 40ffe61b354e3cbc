"""Held-out rows, with equal records always on the same side."""

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.threads import split_blocks
from rnn_adv.schema import Records

_MAX_STORED_HASHES = 1 << 15


def hash_rows(values: Array, seed: int = 0) -> Array:
    """Return a 64-bit hash of each row, as the encoder's float32 sees it."""
    salts = np.random.PCG64(seed).random_raw(values.shape[1]) | np.uint64(1)  # NumPy keeps this stream fixed
    parts = []
    for rows in split_blocks(len(values), 8192):
        with np.errstate(over="ignore"):
            mixed = ((values[rows].astype(np.float32) + np.float32(0)).view(np.uint32) + np.uint64(1)) * salts
        mixed ^= mixed >> np.uint64(32)
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        parts.append(np.sum(mixed ^ mixed >> np.uint64(29), 1, np.uint64))
    return np.concatenate(parts)


def select_held_out(values: Array, classes: Array, share: float, seed: int) -> Array:
    """Mark about `share` of each class's distinct records. A class keeps at least one for training."""
    _, first, group = np.unique(hash_rows(values, seed), return_index=True, return_inverse=True)
    is_held_out = np.zeros(len(first), bool)
    for code in np.unique(classes):
        members = np.flatnonzero(classes[first] == code)  # in the order of their hashes, which is random
        is_held_out[members[: min(round(share * len(members)), max(len(members) - 1, 0))]] = True
    return is_held_out[group]


def split_records(records: Records, share: float = 0.2, seed: int = 0) -> tuple[Records, Records]:
    """Return training and test records, for data that has no official split."""
    classes = np.zeros(len(records), int) if records.labels is None else records.get_class_codes(records.classes)
    # The seed differs from that of training's own is_held_out-out rows, which would otherwise continue the same order.
    is_test = select_held_out(records.values, classes, share, seed + 2**32)
    return records[~is_test], records[is_test]


def hash_training_records(records: Records) -> Array:
    """Return sorted 32-bit hashes, by which a model recognizes its training records without storing them."""
    return np.unique(_compute_short_hashes(records))[:_MAX_STORED_HASHES]


def estimate_training_overlap(records: Records, training_hashes: Array) -> float:
    """Estimate the fraction of `records` in the training set, of which only the lowest hashes may be stored."""
    hashes = _compute_short_hashes(records)
    hashes = hashes[hashes <= training_hashes[-1]] if len(training_hashes) == _MAX_STORED_HASHES else hashes
    return float(np.isin(hashes, training_hashes).mean()) if len(hashes) else 0.0


def _compute_short_hashes(records: Records) -> Array:
    return (hash_rows(records.values) >> np.uint64(32)).astype(np.uint32)

"""The context fields of flows: per-minute counts for each flow's source and destination.

Sensors log a flow when it ends, so start times are out of order. Flows are therefore counted into the minute in
which they started, and each takes its own minute and the two adjacent ones, as far as the log has been read. The
counts are in two hash tables; when the newer has `GENERATION` flows, the older is cleared and becomes the newer. So
memory is fixed, and the result depends only on the order of the log.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_inline, compile_unmanaged_kernel
from rnn_adv.compute.prefetch import prefetch_address
from rnn_adv.compute.state import State, add_prefix, decode_json, encode_json, select_prefix
from rnn_adv.datasets.flows import CONTEXT, FAILED_STATES
from rnn_adv.loading.batches import RecordBatch
from rnn_adv.sensors.protocols import TCP, UDP

GENERATION = 1 << 16
_SLOTS = 8 * GENERATION  # a flow adds four keys at most
_KEY, _FLOWS, _PEERS, _PORTS, _FAILED = range(5)
_SOURCE, _DESTINATION, _PAIR, _PORT = (np.uint64(salt) for salt in (1, 2, 3, 4))
_PREFETCH_DISTANCE = 4  # flows
_LEGACY_FLOWS = 3 * GENERATION  # after this many flows, no count depends on what came before them


class _WindowTables:
    """The two hash tables, keyed by hashes of addresses."""

    def __init__(self, flow_count: int = 0) -> None:
        self.flow_count = flow_count
        # By generation: a minute that none of its keys reaches. Most lookups in the older table are skipped by it.
        self.end_minutes = np.full(2, np.iinfo(np.int64).max if flow_count else 0)

    @cached_property
    def tables(self) -> Array:
        """Shape (generation, slot, 3): a key, and its four counts as pairs of 32-bit integers."""
        return np.zeros((2, _SLOTS, 3), np.uint64)

    def count_flows(self, connections: pl.DataFrame, source_hashes: Array, destination_hashes: Array) -> Array:
        protocol = connections["protocol"].to_numpy()
        keys = np.empty((5, len(connections)), np.uint64)
        keys[0] = connections["time"].to_physical().to_numpy() // 60_000_000
        keys[1], keys[2] = source_hashes, destination_hashes
        keys[3] = np.where((protocol == TCP) | (protocol == UDP), connections["dest_port"].to_numpy(), 0)
        keys[4] = connections["state"].to_physical().to_numpy() < FAILED_STATES
        context = np.empty((len(connections), len(CONTEXT)))
        _count_flows(self.tables, self.tables.view(np.uint32), self.end_minutes, self.flow_count, keys, context)
        self.flow_count += len(connections)
        return context

    def get_state(self) -> State:
        slots = np.flatnonzero(self.tables[..., _KEY])
        return {"flows": np.array([self.flow_count]), "slots": slots, "entries": self.tables.reshape(-1, 3)[slots]}

    @classmethod
    def from_state(cls, state: State) -> _WindowTables:
        restored = cls(int(state["flows"][0]))
        if len(state["slots"]):
            restored.tables.reshape(-1, 3)[state["slots"]] = state["entries"]
        return restored


class FlowWindowCounter:
    """The stage that counts flows into windows. Give it a log's batches in order."""

    def __init__(self) -> None:
        self._current = _WindowTables()
        # Version 0.1.0 keyed its tables by `Series.hash`. They give the results until `_current` has replaced them.
        self._legacy: _WindowTables | None = None
        self._legacy_end = 0

    def count_flows(self, connections: pl.DataFrame) -> Array:
        """Count the next `connections`, and return their `CONTEXT` fields, shape (flow_count, 6)."""
        addresses = connections["src_ip"], connections["dest_ip"]
        context = self._current.count_flows(connections, *map(_hash_addresses, addresses))
        if self._legacy:
            context = self._legacy.count_flows(connections, *(column.hash().to_numpy() for column in addresses))
            self._legacy = self._legacy if self._legacy.flow_count < self._legacy_end else None
        return context

    def count_batch(self, batch: RecordBatch) -> RecordBatch:
        """Return `batch` with its context fields filled. A batch without events is returned unchanged."""
        if batch.events is None or not len(batch.records):
            return batch
        values = np.require(batch.records.values, requirements="W")
        values[:, -len(CONTEXT) :] = self.count_flows(batch.events.connections)
        return replace(batch, records=batch.records.with_values(values))

    def get_state(self) -> State:
        state = self._current.get_state()
        if self._legacy:
            state |= _build_legacy_state(self._legacy.get_state(), pl.__version__, self._legacy_end)
        return state

    def set_state(self, state: State) -> None:
        self._current, self._legacy = _WindowTables.from_state(state), None
        if legacy := select_prefix("legacy", state):
            polars_version, self._legacy_end = decode_json(legacy["header"])
            self._legacy = _WindowTables.from_state(legacy) if polars_version == pl.__version__ else None


def _build_legacy_state(tables: State, polars_version: str, end: int) -> State:
    return add_prefix("legacy", tables | {"header": encode_json([polars_version, end])})


def migrate_window_state(tensors: State, polars_version: str) -> State:
    """Return a `FlowWindowCounter` state for the `tensors` of a version 0.1.0 checkpoint.

    Their keys are hashes that only `polars_version` reproduces; under another version the counts start empty.
    """
    tables = select_prefix("context", tensors)
    flow_count = int(tables["flows"][0])
    return _WindowTables(flow_count).get_state() | _build_legacy_state(
        tables, polars_version, flow_count + _LEGACY_FLOWS
    )


def _hash_addresses(addresses: pl.Series) -> Array:
    """Return the 64-bit FNV-1a hash of each address's text. Unlike `Series.hash`, it is the same in every release."""
    hashes = np.empty(len(addresses), np.uint64)
    _hash_lines(np.frombuffer((addresses.str.join("\n").item() + "\n").encode(), np.uint8), hashes)
    return hashes


@compile_unmanaged_kernel
def _hash_lines(text: Array, hashes: Array) -> None:
    offset = 0
    for row in range(len(hashes)):
        value = np.uint64(0xCBF29CE484222325)
        while offset < len(text) and text[offset] != 10:
            value = (value ^ np.uint64(text[offset])) * np.uint64(0x100000001B3)
            offset += 1
        hashes[row], offset = value, offset + 1


@compile_inline
def _mix_keys(a: np.uint64, b: np.uint64) -> np.uint64:
    mixed = (a ^ (a >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15) + b
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return mixed ^ (mixed >> np.uint64(32)) | np.uint64(1 << 63)  # zero marks a free slot


@compile_inline
def _find_slot(tables: Array, generation: int, key: np.uint64) -> np.uint64:
    """Return the slot that holds `key`, or the free slot where linear probing ends."""
    mask = np.uint64(_SLOTS - 1)
    slot = key & mask
    for _ in range(_SLOTS):
        if tables[generation, slot, _KEY] == key or tables[generation, slot, _KEY] == 0:
            break
        slot = (slot + np.uint64(1)) & mask
    return slot


@compile_inline
def _insert_key(tables: Array, newer: int, key: np.uint64, uses_older: bool) -> tuple[np.uint64, bool]:
    """Return the key's slot in the newer table, and whether neither table had it."""
    slot = _find_slot(tables, newer, key)
    is_new = tables[newer, slot, _KEY] == 0
    if is_new and uses_older:
        is_new = tables[1 - newer, _find_slot(tables, 1 - newer, key), _KEY] == 0
    tables[newer, slot, _KEY] = key
    return slot, is_new


@compile_inline
def _find_busiest_minute(
    tables: Array, counts: Array, end_minutes: Array, host: np.uint64, minute: np.uint64
) -> tuple[int, int, int, float]:
    """Return the maximum flows, peers and ports over the three minutes, and the share of their flows that failed."""
    max_flows = max_peers = max_ports = total_flows = total_failed = 0
    for shift in range(3):
        key, flows, peers, ports = _mix_keys(host, minute + np.uint64(shift) - np.uint64(1)), 0, 0, 0
        for generation in range(2):
            if np.int64(minute) + shift - 1 >= end_minutes[generation]:
                continue
            slot = _find_slot(tables, generation, key)
            flows += counts[generation, slot, 1 + _FLOWS]
            peers += counts[generation, slot, 1 + _PEERS]
            ports += counts[generation, slot, 1 + _PORTS]
            total_failed += counts[generation, slot, 1 + _FAILED]
        max_flows, max_peers, max_ports = max(max_flows, flows), max(max_peers, peers), max(max_ports, ports)
        total_flows += flows
    return max_flows, max(max_peers, 1), max(max_ports, 1), total_failed / total_flows


@compile_inline
def _prefetch_flow(tables: Array, generation: int, keys: Array, row: int) -> None:
    """Start loading the slots that the flow `row` needs. They are spread over 25 MB, so most are not in the cache."""
    minute, source, destination = keys[0, row], _mix_keys(keys[1, row], _SOURCE), _mix_keys(keys[2, row], _DESTINATION)
    _prefetch_key(tables, generation, _mix_keys(_mix_keys(source, minute) + _PAIR, destination))
    _prefetch_key(tables, generation, _mix_keys(_mix_keys(source, minute) + _PORT, keys[3, row]))
    for shift in range(3):
        _prefetch_key(tables, generation, _mix_keys(source, minute + np.uint64(shift) - np.uint64(1)))
        _prefetch_key(tables, generation, _mix_keys(destination, minute + np.uint64(shift) - np.uint64(1)))


@compile_inline
def _prefetch_key(tables: Array, generation: int, key: np.uint64) -> None:
    slot = np.uint64(generation * _SLOTS) + (key & np.uint64(_SLOTS - 1))
    prefetch_address(np.uint64(tables.ctypes.data) + slot * np.uint64(tables.strides[1]))


@compile_unmanaged_kernel
def _count_flows(tables: Array, counts: Array, end_minutes: Array, flow_offset: int, keys: Array, out: Array) -> None:
    for row in range(len(out)):
        newer = (flow_offset + row) // GENERATION % 2
        if (flow_offset + row) % GENERATION == 0 and flow_offset + row > GENERATION:
            tables[newer], end_minutes[newer] = 0, 0
        minute, port = keys[0, row], keys[3, row]
        end_minutes[newer] = max(end_minutes[newer], np.int64(minute) + 1)
        uses_older = np.int64(minute) <= end_minutes[1 - newer]
        for age in range(1 + uses_older):
            _prefetch_flow(tables, newer ^ age, keys, min(row + _PREFETCH_DISTANCE, len(out) - 1))
        source, destination = _mix_keys(keys[1, row], _SOURCE), _mix_keys(keys[2, row], _DESTINATION)
        source_minute = _mix_keys(source, minute)
        is_new_pair = _insert_key(tables, newer, _mix_keys(source_minute + _PAIR, destination), uses_older)[1]
        is_new_port = _insert_key(tables, newer, _mix_keys(source_minute + _PORT, port), uses_older)[1]
        slot = _insert_key(tables, newer, source_minute, False)[0]
        counts[newer, slot, 1 + _FLOWS] += 1
        counts[newer, slot, 1 + _PEERS] += is_new_pair
        counts[newer, slot, 1 + _PORTS] += is_new_port
        counts[newer, slot, 1 + _FAILED] += keys[4, row]
        slot = _insert_key(tables, newer, _mix_keys(destination, minute), False)[0]
        counts[newer, slot, 1 + _FLOWS] += 1
        counts[newer, slot, 1 + _PEERS] += is_new_pair
        out[row, 0], out[row, 1], out[row, 2], out[row, 3] = _find_busiest_minute(
            tables, counts, end_minutes, source, minute
        )
        out[row, 4], out[row, 5], _, _ = _find_busiest_minute(tables, counts, end_minutes, destination, minute)

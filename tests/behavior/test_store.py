from dataclasses import replace

import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv.addresses import format_addresses
from rnn_adv.behavior.store import CONNECTIONS, RowStore, WindowStore
from tests.support.site_logs import build_beacon, build_flows, build_probes, build_store, join_flows


def fill_store(flows, capacity, chunk_size):
    store = RowStore(replace(CONNECTIONS, capacity=capacity))
    for chunk in build_store(flows).connections.rows.iter_slices(chunk_size):
        store.add_rows(chunk)
        store.compact_rows()
        assert len(store.rows) <= capacity
    return store


@given(st.lists(st.tuples(st.integers(0, 20_000), st.integers(1, 4), st.integers(1, 30)), min_size=1, max_size=150))
def test_each_event_is_stored_or_counted_as_evicted(events):
    offsets, sources, peers = zip(*events, strict=True)
    flows = build_flows(offsets, [f"10.0.0.{host}" for host in sources], [f"192.0.2.{host}" for host in peers])
    store = fill_store(flows, 30, 17)
    assert store.rows["count"].sum() + store.evicted_count == len(events)
    assert store.rows["sent"].sum() == 920 * store.rows["count"].sum()


def test_a_busy_channel_is_merged_without_loss():
    store = fill_store(build_beacon(5000, 2.0), 500, 300)
    assert (store.rows["count"].sum(), store.evicted_count) == (5000, 0)


def test_a_merged_row_has_the_first_time_and_the_top_columns_of_the_largest_row():
    rows = build_store(build_flows([5, 1, 2, 3, 4], "10.0.0.1", "192.0.2.1")).connections.rows
    rows = rows.with_columns(row=pl.Series([7, 9, 6, 8, 5], dtype=pl.UInt32), flow_ids=pl.Series(list("abcde")))
    store = RowStore(replace(CONNECTIONS, capacity=4, unmerged_per_hour=1, top_columns=("row", "flow_ids")), [rows])
    store.compact_rows()
    offsets = pl.col("time") - rows["time"].min() + 1
    assert store.rows.select(offsets, "count", "row", "flow_ids").rows() == [(1, 1, 9, "b"), (2, 4, 8, "d")]


def test_floods_of_sources_and_of_peers_do_not_evict_a_slow_beacon():
    addresses = [f"10.{9 + index // 62_500}.{index // 250 % 250}.{index % 250}" for index in range(40_000)]
    offsets = np.linspace(0, 86_000, len(addresses))
    floods = (build_probes(offsets, addresses, "10.0.0.2", 80), build_probes(offsets, "10.0.0.66", addresses, 80))
    store = fill_store(join_flows(build_beacon(24, 3600.0), *floods), 18_000, 3000)
    assert store.evicted_count > 50_000
    assert (format_addresses(store.rows["source"]) == "10.0.1.20").sum() == 24


def test_the_state_restores_every_row():
    store, restored = build_store(build_beacon(peer="2001:db8::ffff")), WindowStore()
    restored.set_state(store.get_state())
    assert restored.connections.rows.equals(store.connections.rows)

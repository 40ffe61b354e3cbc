from collections import defaultdict

import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv.loading.flow_windows import GENERATION, FlowWindowCounter, _WindowTables, migrate_window_state
from rnn_adv.sensors.events import CONNECTION_SCHEMA, build_frame
from rnn_adv.sensors.protocols import CLOSED, TCP, UNANSWERED


def build_connections(start, source, destination, port, is_failed):
    return build_frame(
        CONNECTION_SCHEMA,
        time=np.asarray(start, float),
        src_ip="2001:db8::" + pl.Series(source).cast(pl.String),
        dest_ip="2001:db8::" + pl.Series(destination).cast(pl.String),
        dest_port=np.asarray(port),
        protocol=np.full(len(start), TCP),
        state=np.where(is_failed, UNANSWERED, CLOSED),
    )


def compute_reference_context(flows):
    """Return the context of each flow, by plain counting over the flows up to it."""
    minutes, context = defaultdict(list), []
    for start, source, destination, port, is_failed in flows:
        minutes[start // 60].append((source, destination, port, is_failed))
        adjacent = [minutes[start // 60 + shift] for shift in (-1, 0, 1)]
        sent, received = (
            [[flow for flow in minute if flow[side] == host] for minute in adjacent]
            for side, host in enumerate((source, destination))
        )
        distinct = [
            max(len({flow[part] for flow in minute}) for minute in group)
            for group, part in ((sent, 1), (sent, 2), (received, 0))
        ]
        failed_share = np.mean([flow[3] for minute in sent for flow in minute])
        context.append([max(map(len, sent)), *distinct[:2], failed_share, max(map(len, received)), distinct[2]])
    return context


@given(
    st.lists(st.tuples(st.integers(0, 300), *[st.integers(0, 3)] * 3, st.booleans()), min_size=1, max_size=80),
    st.integers(1, 30),
    st.integers(1, 80),
)
def test_context_equals_plain_counting_for_unsorted_logs_in_any_chunks(flows, chunk_size, older_count):
    counter, connections = FlowWindowCounter(), build_connections(*zip(*flows, strict=True))
    counter._current.flow_count = GENERATION - older_count  # so that the flows span both tables
    context = np.vstack([counter.count_flows(chunk) for chunk in connections.iter_slices(chunk_size)])
    np.testing.assert_allclose(context, compute_reference_context(flows))


def test_context_is_bounded_and_its_state_does_not_use_the_hash_of_polars(monkeypatch):
    count = 3 * GENERATION + 1000
    ports = np.random.default_rng(0).integers(0, 65536, count)
    connections = build_connections(np.zeros(count), np.arange(count), np.zeros(count, int), ports, np.ones(count))
    expected, first, second = FlowWindowCounter().count_flows(connections), FlowWindowCounter(), FlowWindowCounter()
    first.count_flows(connections[:150_000])
    monkeypatch.delattr(pl.Series, "hash")
    second.set_state(first.get_state())
    assert np.array_equal(second.count_flows(connections[150_000:]), expected[150_000:])
    assert expected[:, 0].max() == 1
    assert (expected[:, 4].max(), expected[-1, 4]) == (2 * GENERATION, GENERATION + 1000)


def test_a_migrated_state_gives_the_context_of_an_uninterrupted_run():
    count, split, rng = 4 * GENERATION, 30_000, np.random.default_rng(0)
    connections = build_connections(np.arange(count) / 2000, *rng.integers(0, 300, (3, count)), rng.random(count) < 0.3)
    released = _WindowTables()
    released.count_flows(connections[:split], *(connections[name][:split].hash() for name in ("src_ip", "dest_ip")))
    state = migrate_window_state({f"context.{name}": v for name, v in released.get_state().items()}, pl.__version__)
    parts = []
    for chunk in connections[split:].iter_slices(50_000):
        counter = FlowWindowCounter()
        counter.set_state(state)
        parts.append(counter.count_flows(chunk))
        state = counter.get_state()
    assert np.array_equal(np.vstack(parts), FlowWindowCounter().count_flows(connections)[split:])
    assert not any(name.startswith("legacy") for name in state)

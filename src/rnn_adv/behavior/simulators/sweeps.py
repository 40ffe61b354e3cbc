"""Simulated sweeps, and ordinary fan-out: time servers, peer-to-peer traffic, content networks and monitoring."""

import numpy as np
import polars as pl

from rnn_adv.behavior.entities import BENIGN
from rnn_adv.behavior.rows import DAY
from rnn_adv.behavior.simulators.sampling import Generators, Sample, Sampler, simulate_entities
from rnn_adv.behavior.sweeps import MIN_HOSTS, add_host_excess, measure_sweeps

_MAX_ROWS = 40


def _build_sample(
    sampler: Sampler, hosts: int, *, failed: float, dense: int, is_internal: bool, new: float = 1.0, named: float = 0.0,
    sigma: float = 0.0, usual: float = 0.0, known_port: float = 0.5,
) -> Sample:  # fmt: skip
    """Return probes of `hosts` hosts, `dense` of them in one /24. `failed`, `new` and `named` are shares.

    `known_port` is the probability that the site has used the port before.
    """
    shown = min(hosts, _MAX_ROWS)
    position = np.arange(0.5, shown) / shown
    largest = 20_000 if is_internal or dense >= 24 else 1500
    sent, received = (sampler.draw_sizes(sampler.draw_log_uniform(28, largest), sigma, shown) for _ in range(2))
    rows = {
        "is_failed": position < failed,
        "is_new": position < new,
        "is_named": position < named,
        "sent": np.where(position < failed, sampler.draw_log_uniform(28, 300), sent),
        "received": np.where(position < failed, sampler.draw_choice((0, 0, 40)), received),
        "network_hosts": min(dense, hosts),
        "all_hosts": shown + sampler.draw_count(1, 5000) * (not is_internal and sampler.draw_flag(0.4)),
        "count": 1,
    }
    context = {
        "repeats": hosts / shown,
        "is_internal": is_internal,
        "usual_hosts": usual,
        "is_known_port": sampler.draw_flag(known_port),
    }
    return rows, context | {
        "span": sampler.draw_log_uniform(0.01, 2 * DAY),
        "tries": sampler.draw_count(1, 20) if sampler.draw_flag(0.3) else 1,
    }


def simulate_sweep(sampler: Sampler) -> Sample:
    is_internal, is_dense = sampler.draw_flag(0.5), sampler.draw_flag(0.6)
    is_known_port = sampler.draw_flag(0.5)
    is_open = (is_internal or is_dense or not is_known_port) and sampler.draw_flag(0.35)
    failed = sampler.draw_uniform(-0.2, 0.7) if is_open else sampler.draw_uniform(0.6, 1.2)
    fewest = (14 if is_internal or is_dense else 50 if is_known_port else 25) * (1 if failed > 0.5 else 2.5)
    hosts = sampler.draw_count(fewest, sampler.draw_choice((100, 254, 2000, 100_000)))
    dense = sampler.draw_count(min(hosts, 254) / 3, 254) if is_dense else sampler.draw_count(1, 12)
    return _build_sample(
        sampler, hosts, failed=failed, dense=dense, is_internal=is_internal, new=sampler.draw_uniform(0.7, 1.5),
        named=sampler.draw_uniform(-0.5, 0.15), sigma=sampler.draw_choice((0, 0.02, 0.1, 0.3)),
        usual=hosts * sampler.draw_log_uniform(0.001, 1 if is_dense and hosts > 60 else 0.12) * sampler.draw_flag(0.4),
        known_port=is_known_port,
    )  # fmt: skip


def simulate_routine_sweep(sampler: Sampler) -> Sample:
    """Monitoring, inventory or peer-to-peer traffic that the baseline has at a like size."""
    rows, context = simulate_sweep(sampler)
    shown = len(rows["is_new"])
    # Scattered peers change from day to day. Whole networks do not, so few of their hosts are new.
    is_scattered = rows["network_hosts"] <= 12 and not context["is_internal"]
    rows |= {"is_new": np.arange(shown) < shown * sampler.draw_uniform(-0.5, 1.5 if is_scattered else 0.4)}
    rows["is_failed"] = rows["is_failed"] | ~rows["is_new"]
    return rows, context | {"usual_hosts": shown * context["repeats"] * sampler.draw_log_uniform(0.3, 10)}


def simulate_fan_out(sampler: Sampler) -> Sample:
    """Small exchanges with scattered hosts that mostly answer, or with hosts that were looked up by name."""
    is_named, hosts = sampler.draw_flag(0.4), sampler.draw_count(MIN_HOSTS, 3000)
    return _build_sample(
        sampler, hosts, failed=sampler.draw_uniform(-0.3, 1.1 if is_named else 0.55), is_internal=False,
        dense=sampler.draw_count(1, 100 if is_named else 23), new=sampler.draw_uniform(0, 1.5),
        named=sampler.draw_uniform(0.5, 1.2) * is_named, sigma=sampler.draw_choice((0, 0.1, 0.5, 1.5)),
        usual=hosts * sampler.draw_log_uniform(0.01, 3) * sampler.draw_flag(0.5), known_port=0.7 if is_named else 1,
    )  # fmt: skip


def simulate_few_hosts(sampler: Sampler) -> Sample:
    """A few unreachable servers, or a client of a few servers or of one content network."""
    is_internal, is_failed = sampler.draw_flag(0.4), sampler.draw_flag(0.5)
    hosts = sampler.draw_count(MIN_HOSTS, (10 if is_internal else 30) if is_failed else (22 if is_internal else 80))
    return _build_sample(
        sampler, hosts, failed=sampler.draw_uniform(0.5, 1.2) if is_failed else sampler.draw_uniform(-0.3, 0.3),
        dense=sampler.draw_count(1, 8 if is_failed and not is_internal else hosts), is_internal=is_internal,
        new=sampler.draw_uniform(0, 1.5), sigma=sampler.draw_uniform(0.5 if hosts > 22 else 0, 2),
        known_port=1 if hosts > 16 else 0.7,
    )  # fmt: skip


_GENERATORS: Generators = {
    simulate_sweep: ("host_sweep", 1500),
    simulate_routine_sweep: (BENIGN, 600),
    simulate_fan_out: (BENIGN, 800),
    simulate_few_hosts: (BENIGN, 700),
}


def simulate_sweeps(seed: int) -> pl.DataFrame:
    """Return simulated sweeps with every field of the sweep schema, and their `behavior`."""
    rows, contexts = simulate_entities(_GENERATORS, seed)
    sweeps = measure_sweeps(rows).join(contexts, "entity")
    totals = (pl.col("hosts", "failed_hosts", "new_hosts") * pl.col("repeats")).round()
    return add_host_excess(sweeps.with_columns(totals, connections_per_host="tries")).sort("entity")

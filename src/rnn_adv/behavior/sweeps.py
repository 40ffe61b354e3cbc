"""Sweeps: the probes that one source sends to one port of many hosts.

Only probes are measured, so ordinary traffic on the same port cannot dilute a sweep.
"""

import polars as pl

from rnn_adv.behavior.baseline import Baseline
from rnn_adv.behavior.entities import BENIGN, Entities, compute_regularity
from rnn_adv.behavior.groups import count_group_rows, hash_rows, index_groups
from rnn_adv.behavior.window import INBOUND, OUTBOUND, Window, get_network, measure_span
from rnn_adv.schema import Amount, Count, Field, Flag, Schema

MIN_HOSTS = 8
SCHEMA = Schema(
    name="sweeps",
    fields=(
        *map(Count, ("hosts", "failed_hosts", "new_hosts", "densest_network_hosts", "other_hosts")),
        *(Field(f"{name}_share", high=1) for name in ("failed", "named")),
        *(Field(f"{name}_regularity", high=1) for name in ("sent", "received")),
        *(Amount(name, unit="B") for name in ("median_sent", "median_received")),
        *map(Amount, ("connections_per_host", "host_excess")),
        Amount("span", unit="s"),
        *map(Flag, ("is_internal", "is_known_port")),
    ),
    classes=(BENIGN, "host_sweep"),
    realistic={
        "fields": {
            **dict.fromkeys(("span", "other_hosts"), "raise"),
            **{f"{name}_regularity": {"direction": "lower", "by": 0.2} for name in ("sent", "received")},
            **{f"median_{name}": {"direction": "raise", "factor": 2} for name in ("sent", "received")},
        }
    },
)
_KEYS = ("source", "protocol", "port", "direction")
_DENSE_NETWORK_HOSTS = 24  # of one /24; a content delivery network rarely shows one client more
_PROBE_BYTES = 3000  # in both directions of one connection: less than a TLS handshake


def _find_probes(window: Window) -> pl.DataFrame:
    """Return the services that failed, exchanged next to nothing, are at home, or fill much of a /24."""
    entities = index_groups(window.services, *_KEYS)
    services = window.services.with_columns(entity=entities, all_hosts=count_group_rows(entities))
    services = services.filter(pl.col("all_hosts") >= MIN_HOSTS)
    services = services.with_columns(
        network_hosts=count_group_rows(index_groups(services, "entity", get_network())),
        is_failed=pl.col("failed") == pl.col("count"),
    )
    is_probe = (
        pl.col("is_failed")
        | (pl.col("direction") != OUTBOUND)
        | (pl.col("network_hosts") >= _DENSE_NETWORK_HOSTS)
        | (pl.col("sent") + pl.col("received") <= _PROBE_BYTES * pl.col("count"))
    )
    return services.filter(is_probe)


def summarize_sweeps(window: Window) -> pl.DataFrame:
    """Return the baseline's table for one window: how many hosts each source probes on each port."""
    return _find_probes(window).group_by(_KEYS).agg(hosts=pl.len())


def measure_sweeps(probes: pl.DataFrame) -> pl.DataFrame:
    """Return the measured fields of each entity, but for `span`, from one row for each probed host."""
    totals = probes.group_by("entity").agg(
        hosts=pl.len(),
        failed_hosts=pl.col("is_failed").sum(),
        new_hosts=pl.col("is_new").sum(),
        densest_network_hosts=pl.col("network_hosts").max(),
        other_hosts=pl.col("all_hosts").first() - pl.len(),
        failed_share=pl.col("is_failed").mean(),
        named_share=pl.col("is_named").mean(),
        connections_per_host=pl.col("count").median(),
    )
    sizes = probes.select("entity", pl.col("sent", "received") / pl.col("count"))
    return totals.join(compute_regularity(sizes, "sent", "received"), "entity")


def add_host_excess(sweeps: pl.DataFrame) -> pl.DataFrame:
    return sweeps.with_columns(host_excess=pl.col("hosts") / (pl.col("usual_hosts") + 2))


def aggregate_sweeps(window: Window, baseline: Baseline) -> Entities:
    """Return the window's sweeps of at least `MIN_HOSTS` hosts, with every field of `SCHEMA`."""
    probes = _find_probes(window)
    services, known = (hash_rows(each, "source", "peer", "port") for each in (probes, baseline.tables["channels"]))
    probes = probes.with_columns(is_new=~services.is_in(known.implode()))
    probes = probes.filter(pl.col("is_new") | pl.col("is_failed")).filter(pl.len().over("entity") >= MIN_HOSTS)
    probes = window.add_names(probes).with_columns(is_named=pl.col("name").is_not_null())
    members, outbound = window.select_members(probes), baseline.tables["channels"].filter(direction=OUTBOUND)
    usual = baseline.tables["sweeps"].filter(pl.col("direction") != INBOUND)
    usual = usual.group_by(_KEYS).agg(usual_hosts=pl.col("hosts").max())
    scale = baseline.get_scale("sweeps", measure_span(window.connections["time"]))
    sweeps = (
        measure_sweeps(probes)
        .join(probes.select("entity", *_KEYS).unique("entity"), "entity")
        .join(members.group_by("entity").agg(span=pl.col("time").max() - pl.col("time").min()), "entity")
        .join(usual, _KEYS, "left")
        # Distinct hosts grow more slowly than time.
        .with_columns(
            pl.col("usual_hosts").fill_null(0) * scale**0.5,
            is_internal=pl.col("direction") != OUTBOUND,
            is_known_port=pl.col("port").is_in(outbound["port"].implode()),
        )
    )
    return Entities(add_host_excess(sweeps), members)

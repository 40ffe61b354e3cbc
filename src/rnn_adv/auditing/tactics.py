"""Ways to evade an incident. Each rewrites the incident's rows at rising cost; none produces traffic."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from rnn_adv.addresses import ADDRESS, IPV4_OFFSET, mask_address
from rnn_adv.alerts.summaries import format_bytes, format_duration
from rnn_adv.behavior.baseline import Baseline
from rnn_adv.behavior.channels import MIN_DURATION
from rnn_adv.behavior.rows import DAY
from rnn_adv.behavior.window import OUTBOUND
from rnn_adv.sensors.protocols import TCP

_WINDOW = 2 * DAY - 1  # seconds
_UNUSED_NETWORK = IPV4_OFFSET + (198 << 24) + (18 << 16)  # 198.18.0.0/15 is reserved for benchmarks
_WEB_PORT = 443
_MAX_PADDING = 9  # times a connection's size
_SPREADS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 250)
_COUNTED = {"port_scan": "probes", "host_sweep": "probes", "brute_force": "attempts", "dns_tunnel": "queries"}


@dataclass(frozen=True)
class Variant:
    """The incident's `rows` after a tactic at the level `value`, which `text` states in the attacker's units."""

    value: float
    text: str
    rows: pl.DataFrame


@dataclass(frozen=True)
class Tactic:
    name: str
    unit: str
    behaviors: tuple[str, ...]
    # From rows in time order, their behavior and a generator, to variants in ascending order of cost.
    list_variants: Callable[[pl.DataFrame, str, np.random.Generator], Iterator[Variant]]


def find_rented_network(baseline: Baseline) -> int:
    """Return the first address of a /16 for the attacker's servers: one in which the site has few peers, if any."""
    peers = baseline.tables["channels"].filter(pl.col("direction") == OUTBOUND, pl.col("peer") // (1 << 32) == 0xFFFF)
    networks = peers.group_by(network=mask_address(pl.col("peer"), 16, 32)).agg(pl.col("peer").n_unique())
    return networks.sort("peer", "network")["network"][0] if len(networks) else _UNUSED_NETWORK


def move_to_own_server(rows: pl.DataFrame, baseline: Baseline) -> pl.DataFrame:
    """Return `rows` with the peer on port 443, in a /16 that the site uses and a /24 that it does not."""
    network = find_rented_network(baseline)
    used = set(baseline.tables["channels"].select(mask_address(pl.col("peer"), 24, 64)).to_series())
    subnets = (network + (index << 8) for index in range(256))
    address = next((subnet for subnet in subnets if subnet not in used), _UNUSED_NETWORK) + 1
    constants = {"peer": address, "port": _WEB_PORT, "protocol": TCP, "peer_is_local": False}
    return rows.with_columns(**{name: pl.lit(value, rows.schema[name]) for name, value in constants.items()})


def _fill_window(rows: pl.DataFrame) -> pl.DataFrame:
    """Stretch `rows` over one whole window, as an attack that goes on at their rate would fill it."""
    offsets = pl.col("time") - pl.col("time").min()
    # Every gap grows by the mean gap, so that a burst is spread out too.
    positions = offsets / (offsets.max() + 1e-9) + pl.int_range(pl.len()) / pl.len()
    return rows.with_columns(time=pl.col("time").min() // DAY * DAY + positions / 2 * _WINDOW * (1 - 1 / pl.len()))


def _add_jitter(rows: pl.DataFrame, share: float, rng: np.random.Generator) -> pl.DataFrame:
    factors = pl.Series(rng.uniform(1 - share, 1 + share, len(rows)))
    return rows.with_columns(time=pl.col("time").min() + (pl.col("time").diff().fill_null(0) * factors).cum_sum())


def _list_jittered(rows: pl.DataFrame, _: str, rng: np.random.Generator) -> Iterator[Variant]:
    for percent in (10, 20, 30, 50, 70, 100):
        yield Variant(percent, f"{percent}% jitter", _add_jitter(rows, percent / 100, rng))


def _list_padded(rows: pl.DataFrame, behavior: str, rng: np.random.Generator) -> Iterator[Variant]:
    for variant in _list_jittered(rows, behavior, rng):
        factors = (pl.Series((1.0 + _MAX_PADDING) ** rng.random(len(rows))) for _ in range(2))
        padded = variant.rows.with_columns(
            pl.when(pl.col("failed") == 0).then(pl.col(name) * factor).otherwise(name)
            for name, factor in zip(("sent", "received"), factors, strict=True)
        )
        yield Variant(variant.value, f"{variant.text}, and padding to up to {1 + _MAX_PADDING} times the size", padded)


def _list_halvings(start: float, smallest: float) -> Iterator[float]:
    return itertools.takewhile(lambda value: value >= smallest, (start / 2 ** (step / 2) for step in itertools.count()))


def _list_slowed(rows: pl.DataFrame, behavior: str, _: np.random.Generator) -> Iterator[Variant]:
    for count in dict.fromkeys(map(round, _list_halvings(len(rows), 1))):
        noun = _COUNTED.get(behavior, "connections")
        text = f"{count / 2:,.4g} {noun} a day, one every {format_duration(2 * DAY / count)}"
        yield Variant(count / 2, text, _fill_window(rows.head(count)))


def _list_reduced(rows: pl.DataFrame, _: str, __: np.random.Generator) -> Iterator[Variant]:
    total = float(rows["sent"].sum())
    for size in _list_halvings(total, 1e5):
        # Fewer connections of the same size where there are many, else smaller ones.
        kept = rows.head(max(round(len(rows) * size / total), 1))
        scaled = kept.with_columns(pl.col("sent", "received", "duration") * size / pl.col("sent").sum().clip(1))
        yield Variant(size / 2, f"{format_bytes(size / 2)} a day", _fill_window(scaled.cast(rows.schema)))


def _list_shortened(rows: pl.DataFrame, _: str, rng: np.random.Generator) -> Iterator[Variant]:
    for limit in _list_halvings(float(rows["duration"].max()) / 2, MIN_DURATION / 8):  # type: ignore[arg-type]
        parts = rows.with_columns(part_count=(pl.col("duration") / limit).ceil().clip(1).cast(pl.Int64))
        parts = parts.with_columns(part=pl.int_ranges("part_count")).explode("part")
        parts = parts.with_columns(pl.col("sent", "received", "duration") / pl.col("part_count"))
        parts = parts.with_columns(time=pl.col("time") + pl.col("part") * pl.col("duration"))
        yield Variant(
            limit, f"reconnecting every {format_duration(limit)}", parts.select(rows.columns).cast(rows.schema)
        )


def _list_spread(rows: pl.DataFrame, behavior: str, _: np.random.Generator) -> Iterator[Variant]:
    column, noun = ("source", "attacking hosts") if behavior in _COUNTED else ("peer", "servers")
    for count in _SPREADS:
        parts = rows
        if behavior == "exfiltration":  # a large upload is cut into a part for each server
            repeats = -(-count // len(rows))
            parts = rows.with_columns(pl.col("sent", "received") / repeats).gather(
                np.repeat(np.arange(len(rows)), repeats)
            )
        index = pl.int_range(pl.len()) % count
        if behavior == "dns_tunnel":
            yield Variant(count, f"{count} domains", parts.with_columns(domain=pl.format("tunnel{}.example", index)))
        else:  # servers in /24s of their own; attacking hosts in the first one's
            offsets = index * 256 if column == "peer" else index
            first = (
                pl.lit(_UNUSED_NETWORK + 1, ADDRESS) if column == "peer" else mask_address(pl.col(column), 24, 64) + 1
            )
            yield Variant(count, f"{count} {noun}", parts.with_columns((first + offsets.cast(ADDRESS)).alias(column)))


TACTICS = (
    Tactic("jitter", "%", ("beacon", "brute_force"), _list_jittered),
    Tactic("jitter_and_padding", "%", ("beacon",), _list_padded),
    Tactic("slow_down", "events/day", ("beacon", *_COUNTED), _list_slowed),
    Tactic("send_less", "B/day", ("exfiltration",), _list_reduced),
    Tactic("reconnect", "s", ("long_connection",), _list_shortened),
    Tactic("spread", "peers", ("beacon", "exfiltration", *_COUNTED), _list_spread),
)

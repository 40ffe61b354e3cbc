"""The rows of the open windows, in bounded memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from rnn_adv.addresses import join_addresses, split_addresses
from rnn_adv.arrays import Array
from rnn_adv.behavior.baseline import Baseline
from rnn_adv.behavior.groups import count_group_rows, index_groups
from rnn_adv.behavior.home import HomeNetworks
from rnn_adv.behavior.rows import (
    CONNECTION_ROWS,
    NAME_ROWS,
    QUERY_ROWS,
    build_connection_rows,
    build_name_rows,
    build_query_rows,
    merge_open_connections,
)
from rnn_adv.behavior.window import Window
from rnn_adv.compute.state import State, Stateful, collect_states, decode_frame, encode_frame, restore_states
from rnn_adv.sensors.events import Events

_HOUR = 3600
_MAX_CHUNKS = 256
_FAIR_SHARE = 4096  # keys of one source or pair; each further one is worth less
_REPEATED = 16  # events; a source or pair with more gains no further protection
# Retention is in nats. One event with a new peer outweighs any recurrence with a known one, or routine traffic would
# fill the store before a slow beacon recurs.
_HOME_RETENTION, _NOVELTY_RETENTION = 2.0, 3 * math.log(_REPEATED) + 3


@dataclass(frozen=True)
class RowLayout:
    """How rows merge. `keys` are the source, the column that makes a pair with it, and any finer columns."""

    schema: pl.Schema
    keys: tuple[str, ...]
    capacity: int
    unmerged_per_hour: int = 0
    merged: Mapping[str, pl.Expr] = field(default_factory=dict)  # other columns take the first row's value
    top_columns: tuple[str, ...] = ()  # these come from the row in which the first of them is largest
    size: pl.Expr = field(default_factory=lambda: pl.lit(0.0))  # of a row, where 1 is worth protecting


def _sum_columns(*names: str) -> dict[str, pl.Expr]:
    return {name: pl.col(name).sum() for name in names}


CONNECTIONS = RowLayout(
    CONNECTION_ROWS,
    ("source", "peer", "protocol", "port"),
    capacity=1_200_000,
    unmerged_per_hour=8,
    merged=_sum_columns("failed", "partial", "sent", "received") | {"duration": pl.col("duration").max()},
    size=pl.col("sent") / 1e5 + pl.col("duration") / 600,
)
SNAPSHOTS = RowLayout(
    CONNECTION_ROWS,
    ("source", "peer", "port", "source_port", "time"),
    capacity=100_000,
    merged={name: pl.col(name).max() for name in ("count", "duration", "sent", "received")},
    size=CONNECTIONS.size,
)
QUERIES = RowLayout(QUERY_ROWS, ("source", "domain", "subdomain"), capacity=400_000, merged=_sum_columns("unusual"))
NAMES = RowLayout(NAME_ROWS, ("source", "peer", "name"), capacity=200_000, merged={"is_tls": pl.col("is_tls").any()})


@dataclass
class RowStore:
    """Rows are exact up to the layout's capacity. `compact_rows` merges and then evicts to stay within it."""

    layout: RowLayout
    chunks: list[pl.DataFrame] = field(default_factory=list)
    evicted_count: int = 0  # events

    @property
    def rows(self) -> pl.DataFrame:
        return pl.concat([self.layout.schema.to_frame(), *self.chunks], rechunk=False)

    @property
    def is_full(self) -> bool:
        return sum(map(len, self.chunks)) > self.layout.capacity

    def add_rows(self, rows: pl.DataFrame) -> None:
        if len(rows):
            self.chunks.append(rows)
        if len(self.chunks) > _MAX_CHUNKS:  # a followed log arrives a few lines at a time
            self.chunks[_MAX_CHUNKS // 2 :] = [pl.concat(self.chunks[_MAX_CHUNKS // 2 :], rechunk=True)]

    def filter_rows(self, predicate: pl.Expr) -> None:
        self._replace_rows(self.rows.filter(predicate))

    def _replace_rows(self, rows: pl.DataFrame) -> None:
        # Strings are copied, or the buffers of dropped rows would stay alive.
        self.chunks = [rows.with_columns(pl.col(pl.String) + "")] if len(rows) else []

    def get_state(self) -> State:
        return {"rows": encode_frame(split_addresses(self.rows)), "evicted_count": np.array([self.evicted_count])}

    def set_state(self, state: State) -> None:
        rows = join_addresses(decode_frame(state["rows"]))
        self.chunks = [rows.select(pl.col(name).cast(dtype) for name, dtype in self.layout.schema.items())]
        self.evicted_count = int(state["evicted_count"][0])

    def compact_rows(self, bonus: pl.Expr | float = 0.0) -> None:
        """If full, shrink to at most half of the capacity. `bonus` is added to the retention of each row."""
        if not self.is_full:
            return
        target = self.layout.capacity // 2
        rows, self.chunks = self.rows, []
        rows = self._merge_rows(rows)
        if len(rows) > target:
            event_count = int(rows["count"].cast(pl.Int64).sum())
            rows = rows.filter(self._select_rows(rows, bonus, target))
            self.evicted_count += event_count - int(rows["count"].cast(pl.Int64).sum())
        self._replace_rows(rows)

    def _merge_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Keep the first rows of each key in each hour, which show its intervals, and merge the others into one."""
        layout = self.layout
        period = pl.col("time") // _HOUR if layout.unmerged_per_hour else pl.col("day")
        indices = index_groups(rows, *layout.keys, "day", period.alias("period"))
        groups = pl.DataFrame({"time": rows["time"], "group": indices}).with_row_index()
        groups = groups.filter(count_group_rows(indices) > layout.unmerged_per_hour + 1)
        order = groups.sort("group", "time")
        position = pl.col("index").cum_count()
        rank = position - pl.when(pl.col("group").ne_missing(pl.col("group").shift())).then(position).forward_fill()
        surplus = order.filter(rank >= layout.unmerged_per_hour)
        aggregates = _sum_columns("count") | dict(layout.merged)
        top = pl.col("index").get(pl.col(layout.top_columns[0]).arg_max()) if layout.top_columns else None
        merged = (
            rows.select(*aggregates, *layout.top_columns[:1]).rechunk()[surplus["index"]].hstack(surplus.drop("time"))
        )
        merged = merged.group_by("group").agg(pl.col("index").first(), top=top, **aggregates).sort("index")
        columns = merged.select(list(aggregates)).get_columns()
        if layout.top_columns:
            columns += rows.select(layout.top_columns)[merged["top"]].get_columns()
        is_kept = pl.repeat(True, len(rows), eager=True).scatter(surplus["index"], False)
        return pl.concat([rows.filter(is_kept), rows[merged["index"]].with_columns(columns)], rechunk=False)

    def _select_rows(self, rows: pl.DataFrame, bonus: pl.Expr | float, row_count: int) -> Array:
        """Return a mask of `row_count` rows. Recurring keys, pairs and sources outlast a flood of single events."""
        counts, keys = rows["count"].to_numpy(), index_groups(rows, *self.layout.keys)
        key_shares = 1 / np.bincount(keys)[keys]
        retention = np.log(np.minimum(np.bincount(keys, counts), _REPEATED))[keys]
        _, sizes, bonuses = rows.select("count", size=self.layout.size, bonus=bonus)  # `count` broadcasts a constant
        retention += np.log1p(np.bincount(keys, sizes.to_numpy()))[keys] + bonuses.to_numpy()
        for columns in (self.layout.keys[:1], self.layout.keys[:2]):
            owners = index_groups(rows, *columns)
            recurrence = np.log(np.minimum(np.bincount(owners, counts), _REPEATED))
            retention += (recurrence - 2 * np.log(np.maximum(np.bincount(owners, key_shares) / _FAIR_SHARE, 1)))[owners]
        # Of rows that are worth the same, the later ones are kept.
        ranks = retention.round(2) + 0.009 * np.arange(len(rows)) / len(rows)
        return ranks >= np.partition(ranks, -row_count)[-row_count]


@dataclass
class WindowStore:
    """The connections, DNS queries and peer names from which windows are taken."""

    connections: RowStore = field(default_factory=lambda: RowStore(CONNECTIONS))
    snapshots: RowStore = field(default_factory=lambda: RowStore(SNAPSHOTS))  # of connections that are still open
    queries: RowStore = field(default_factory=lambda: RowStore(QUERIES))
    names: RowStore = field(default_factory=lambda: RowStore(NAMES))

    @property
    def is_full(self) -> bool:
        return any(store.is_full for store in vars(self).values())

    def add_events(self, events: Events, file_index: int = 0) -> pl.DataFrame:
        """Store the rows of `events`, and return those of its connections."""
        rows = build_connection_rows(events.connections, file_index)
        self.connections.add_rows(rows)
        if len(events.open_connections):
            self.snapshots.add_rows(build_connection_rows(events.open_connections, file_index))
        if len(events.dns):
            self.queries.add_rows(build_query_rows(events.dns))
        if len(events.dns) or len(events.tls):
            self.names.add_rows(build_name_rows(events.dns, events.tls))
        return rows

    def get_rows(self, home: HomeNetworks) -> Window:
        return Window(
            home, merge_open_connections(self.connections.rows, self.snapshots.rows), self.queries.rows, self.names.rows
        )

    def compact_rows(self, home: HomeNetworks, baseline: Baseline | None = None) -> None:
        """Shrink each store that is full. Events of home hosts with peers or domains new to `baseline` go last."""
        is_from_home = home.match_addresses("source")
        is_new = {name: pl.lit(False) for name in ("peer", "domain")}
        if baseline is not None:
            tables = {"peer": baseline.tables["channels"], "domain": baseline.tables["domains"]}
            is_new = {name: ~pl.col(name).is_in(table[name].implode()) for name, table in tables.items()}
        self.connections.compact_rows(is_from_home * (_HOME_RETENTION + _NOVELTY_RETENTION * is_new["peer"]))
        self.queries.compact_rows(_NOVELTY_RETENTION * is_new["domain"])
        self.snapshots.compact_rows()
        self.names.compact_rows()

    def _get_stores(self) -> dict[str, Stateful]:
        return dict(vars(self))

    def get_state(self) -> State:
        return collect_states(self._get_stores())

    def set_state(self, state: State) -> None:
        restore_states(self._get_stores(), state)

"""A window of rows, and its connections summed by service: source, peer, protocol and port."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from rnn_adv.addresses import mask_address, match_networks
from rnn_adv.arrays import Array
from rnn_adv.behavior.groups import aggregate_groups, index_groups
from rnn_adv.behavior.home import NON_UNICAST_NETWORKS, HomeNetworks
from rnn_adv.behavior.rows import CONNECTION_ROWS, NAME_ROWS, QUERY_ROWS, find_registered_domains
from rnn_adv.sensors.protocols import ICMP, ICMPV6, TCP

SERVICE_KEYS = ("source", "peer", "protocol", "port")
OUTBOUND, INTERNAL, INBOUND = range(3)
# Errors and neighbor discovery answer other traffic, so they follow its timing. In bulk they may be a tunnel.
_ICMP_ERROR_TYPES = {ICMP: (3, 4, 5, 11, 12), ICMPV6: (1, 2, 3, 4, 133, 134, 135, 136, 137)}
_MAX_ERROR_BYTES = 1e6


def list_window_starts(days: Collection[int]) -> list[int]:
    """Return the first day of each two-day window to evaluate, so that any 24 hours lie within one of them.

    A window whose second day is empty is left out if the window before it holds all of its rows.
    """
    return sorted(day for day in days if day + 1 in days or day - 1 not in days)


def get_network(column: str = "peer") -> pl.Expr:
    return mask_address(pl.col(column), 24, 64)


def measure_span(times: pl.Series) -> float:
    """Return the seconds that `times` cover, as the number of hours with an event, and at least one hour."""
    return 3600.0 * max((times // 3600).n_unique(), 1)


@dataclass(frozen=True)
class Window:
    home: HomeNetworks
    connections: pl.DataFrame = field(default_factory=CONNECTION_ROWS.to_frame)
    queries: pl.DataFrame = field(default_factory=QUERY_ROWS.to_frame)
    names: pl.DataFrame = field(default_factory=NAME_ROWS.to_frame)

    def select_rows(self, predicate: pl.Expr) -> Window:
        """Return the window of the connections and queries that match `predicate`, with all names."""
        return Window(self.home, self.connections.filter(predicate), self.queries.filter(predicate), self.names)

    def select_days(self, first_day: int) -> Window:
        """Return the window of `first_day` and the day after it. Rows are copied only if some are left out."""
        frames = (self.connections, self.queries, self.names)
        masks = [rows["day"].is_between(first_day, first_day + 1) for rows in frames]
        return Window(
            self.home, *(rows if mask.all() else rows.filter(mask) for rows, mask in zip(frames, masks, strict=True))
        )

    @cached_property
    def days(self) -> set[int]:
        return {*self.connections["day"].unique(), *self.queries["day"].unique()}

    @cached_property
    def _service_indices(self) -> Array:
        """For each connection row, the `service` that it belongs to."""
        return index_groups(self.connections, *SERVICE_KEYS)

    @cached_property
    def services(self) -> pl.DataFrame:
        """One row for each `service` with a unicast peer, with its sums and its `direction`."""
        services = aggregate_groups(
            self.connections,
            self._service_indices,
            keys=SERVICE_KEYS,
            sums=("count", "failed", "sent", "received"),
            maxima=("duration", "source_is_local", "peer_is_local"),
        ).with_row_index("service")
        source_is_home, peer_is_home = self.home.match_addresses("source"), self.home.match_addresses("peer")
        is_broadcast = (
            peer_is_home & (pl.col("protocol") != TCP) & (pl.col("peer") & 255 == 255) & (pl.col("received") == 0)
        )
        is_icmp_error = pl.any_horizontal(
            (pl.col("protocol") == protocol) & pl.col("port").is_in(types)
            for protocol, types in _ICMP_ERROR_TYPES.items()
        )
        is_icmp_error &= pl.col("sent") < _MAX_ERROR_BYTES
        direction = pl.when(~peer_is_home).then(OUTBOUND).when(source_is_home).then(INTERNAL).otherwise(INBOUND)
        return (
            services.filter(~match_networks(pl.col("peer"), NON_UNICAST_NETWORKS), ~is_broadcast, ~is_icmp_error)
            .with_columns(direction=direction.cast(pl.UInt8))
            .drop("source_is_local", "peer_is_local")
        )

    def select_members(self, services: pl.DataFrame) -> pl.DataFrame:
        """Return the connection rows of `services`, a frame of `service` and `entity`, each with its `entity`."""
        positions = np.full(len(self.connections), -1, np.int32)
        positions[services["service"].to_numpy()] = np.arange(len(services))
        positions = positions[self._service_indices]
        return self.connections.filter(positions >= 0).with_columns(
            services["entity"].gather(positions[positions >= 0])
        )

    @cached_property
    def _pair_names(self) -> pl.DataFrame:
        names = self.names.group_by("source", "peer", "name").agg(pl.col("is_tls").any(), pl.col("count").sum())
        names = names.sort("is_tls", "count", "name", descending=True).unique(
            ["source", "peer"], keep="first", maintain_order=True
        )
        return names.select("source", "peer", "name", domain=find_registered_domains(names["name"]))

    def add_names(self, pairs: pl.DataFrame) -> pl.DataFrame:
        """Add the `name` and registered `domain` under which the source, or else any host, knows each peer."""
        by_peer = self._pair_names.drop("source").unique("peer", keep="first")
        named = pairs.join(self._pair_names, ["source", "peer"], "left").join(by_peer, "peer", "left")
        return named.with_columns(pl.coalesce(name, f"{name}_right") for name in ("name", "domain")).drop(
            "name_right", "domain_right"
        )

"""Repeats of one alert become one alert with a count."""

from dataclasses import dataclass, field
from typing import cast

import numpy as np
import polars as pl

from rnn_adv.compute.state import State, decode_frame, encode_frame

GROUP_TIMEOUT_MICROSECONDS = 300_000_000  # a source without alerts for this long starts a new group
MAX_OPEN_GROUPS = 20_000  # past this the oldest are closed
_MAX_PARTS = 64
_COPIED_TEXT = pl.col(pl.String) + ""
_KEY = ("src_ip", "prediction")


def _merge_groups(parts: pl.DataFrame) -> pl.DataFrame:
    """Join parts of one source and class whose times lie close. Each group shows its highest-scoring flow."""
    aggregates = {"count": pl.sum, "unsent": pl.sum, "first_seen": pl.min, "last_seen": pl.max, "group": pl.min}
    # Only these columns are sorted, by an integer key; the others are gathered once.
    key = pl.struct(pl.col(_KEY).cast(pl.Categorical(pl.Categories.random())).to_physical()).struct
    keyed = parts.select(*aggregates, "score", "ordinal", key=key[0].cast(pl.UInt64) * 2**32 + key[1]).with_row_index()
    gap = pl.col("first_seen") - pl.col("last_seen").cum_max().shift().over("key")
    starts = (gap > pl.duration(microseconds=GROUP_TIMEOUT_MICROSECONDS)).fill_null(True)
    runs = keyed.sort("key", "first_seen").with_columns(run=starts.cum_sum(), score=pl.col("score").fill_nan(np.inf))
    best = runs.filter(pl.col("score") == pl.col("score").max().over("run")).sort("ordinal").unique("run", keep="first")
    groups = runs.group_by("run").agg(aggregate(name) for name, aggregate in aggregates.items())
    groups = groups.join(best.select("run", "index"), "run").sort("group")
    return parts[groups["index"]].with_columns(groups.select(list(aggregates)))


@dataclass
class AlertGrouper:
    """Open groups, as a frame. `group` is the position of a group's first flow among all the alerting ones."""

    alert_count: int = 0
    _parts: list[pl.DataFrame] = field(default_factory=list)  # groups, and alerts that are not yet merged into them

    @property
    def open_groups(self) -> pl.DataFrame | None:
        if len(self._parts) > 1:
            self._parts = [_merge_groups(pl.concat(self._parts, how="diagonal", rechunk=True))]
        return self._parts[0] if self._parts else None

    @open_groups.setter
    def open_groups(self, groups: pl.DataFrame | None) -> None:
        self._parts = [] if groups is None else [groups]

    def add_alerts(self, alerts: pl.DataFrame) -> pl.DataFrame | None:
        """Add alerting flows, and return any groups that were closed to stay within `MAX_OPEN_GROUPS`."""
        ordinal = pl.Series(self.alert_count + 1 + np.arange(len(alerts)))
        self.alert_count += len(alerts)
        one = pl.lit(1, pl.Int64)
        # Text is copied, because a Polars string keeps alive the whole block of the log that it was read from.
        part = alerts.with_columns(
            _COPIED_TEXT, ordinal=ordinal, group=ordinal, count=one, unsent=one, first_seen="time", last_seen="time"
        )
        self._parts = [*(self._parts or [part.clear()]), part]
        if sum(map(len, self._parts)) <= MAX_OPEN_GROUPS and len(self._parts) < _MAX_PARTS:
            return None
        groups = cast(pl.DataFrame, self.open_groups)
        closing = pl.col("last_seen").rank("ordinal", descending=True) > MAX_OPEN_GROUPS
        self.open_groups = groups.filter(~closing).with_columns(_COPIED_TEXT)
        return groups.filter(closing & (pl.col("unsent") > 0))

    def take_pending(self, *, only_new: bool = False) -> pl.DataFrame | None:
        """Return the groups with flows that no alert has counted yet. They stay open for later repeats."""
        if self.open_groups is None:
            return None
        due = pl.col("unsent") == pl.col("count") if only_new else pl.col("unsent") > 0
        taken = self.open_groups.filter(due)
        self.open_groups = self.open_groups.with_columns(unsent=pl.when(due).then(0).otherwise("unsent"))
        return taken

    def get_state(self) -> State:
        groups = {} if self.open_groups is None else {"open_groups": encode_frame(self.open_groups)}
        return {"alert_count": np.array([self.alert_count]), **groups}

    def set_state(self, state: State) -> None:
        self.alert_count = int(state["alert_count"][0])
        self.open_groups = decode_frame(state["open_groups"]) if "open_groups" in state else None

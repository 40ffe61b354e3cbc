"""A finding is one entity that alerts in one window. Findings are folded into incidents."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from rnn_adv.addresses import to_address
from rnn_adv.behavior.window import INBOUND

TIMELINE_BINS = 96  # at most, and at least half as many
MAX_BACKGROUND_TARGETS = 3  # hosts with a summary of their own; all others share one
_BINS_PER_OCTAVE = 4  # of the interval histogram


@dataclass(kw_only=True)
class Finding:
    """Every field but `members` and `fields` is plain JSON, so that findings can be checkpointed."""

    behavior: str
    score: float
    priority: float
    direction: int
    source: str
    peer: str | None = None  # None stands for several, here and in the next two fields
    protocol: int | None = None
    port: int | None = None
    domain: str | None = None
    indicator: str | None = None
    summary: str
    evidence: list[dict[str, Any]]
    size: float = 0.0  # in the behavior's own unit
    pooled_sources: int = 0  # if not 0, it stands for the background scanning of this many sources
    failed_share: float = 0.0
    pattern: list[float] = field(default_factory=list)  # a period in seconds and sizes, which a campaign shares
    first_seen: float  # seconds since 1970
    last_seen: float
    activity: list[list[float]]  # day, start of the bin, its width in seconds, and its count
    intervals: list[list[float]] | None = None  # start and end of the bin in seconds, and its count
    example: dict[str, Any] = field(default_factory=dict)  # one of its flows, by the keys of the output
    members: pl.DataFrame | None = field(default=None, repr=False)  # its rows, kept for an audit only
    fields: dict[str, Any] = field(default_factory=dict, repr=False)  # its entity, likewise

    @property
    def key(self) -> tuple[Any, ...]:
        """What identifies the finding across windows."""
        if self.pooled_sources:
            return self.behavior, "pooled", self.peer
        if self.behavior == "dns_tunnel":
            return self.behavior, self.source, self.domain
        if self.behavior == "flow_anomaly":
            return self.behavior, self.direction == INBOUND, self.peer if self.direction == INBOUND else self.source
        if self.indicator:
            return self.behavior, self.source, self.indicator
        return self.behavior, self.direction, self.source, self.peer, self.protocol, self.port


def compute_magnitude(size: float, unit_size: float) -> float:
    """Map `size` to [0, 1). It keeps rising, so that a value far beyond the training range still ranks higher."""
    decades = math.log10(1 + size / unit_size)
    return decades / (1 + decades)


def format_address(value: int | None) -> str | None:
    return None if value is None else str(to_address(value))


def _collect_lists(frame: pl.DataFrame) -> dict[int, list[list[float]]]:
    lists = defaultdict(list)
    for entity, *values in frame.sort(frame.columns).iter_rows():
        lists[entity].append(values)
    return lists


def describe_activity(members: pl.DataFrame) -> dict[int, dict[str, Any]]:
    """Return `first_seen`, `last_seen`, `activity` and `example` of a finding for each `entity` in `members`.

    Bins are powers of two seconds wide and belong to one day, so those of several windows can be merged.
    """
    span = (pl.col("time").max() - pl.col("time").min()).over("entity", "day")
    width = 2.0 ** (span / (TIMELINE_BINS - 1)).clip(1).log(2).ceil()
    bins = members.select("entity", "day", "count", "time", width=width)
    bins = bins.group_by("entity", "day", start=pl.col("time") // pl.col("width") * pl.col("width")).agg(
        pl.col("width").first(), pl.col("count").sum()
    )
    activity = _collect_lists(bins)
    is_connection = "row" in members.columns
    end = pl.col("time") + (pl.col("duration") if is_connection else 0)
    order = ("source_port", "peer", "port")
    extents = members.group_by("entity").agg(first_seen=pl.col("time").min(), last_seen=end.max())
    examples = {}
    if is_connection:
        first_rows = members.filter(pl.col("time") == pl.col("time").min().over("entity")).sort(order, descending=True)
        examples = {row["entity"]: row for row in first_rows.unique("entity", keep="last").iter_rows(named=True)}
    return {
        entity: {
            "first_seen": first,
            "last_seen": last,
            "activity": activity[entity],
            "example": format_example(examples.get(entity)),
        }
        for entity, first, last in extents.iter_rows()
    }


def format_example(row: dict[str, Any] | None) -> dict[str, Any]:
    """Return the keys that identify a connection row in its log."""
    if row is None:
        return {}
    flow_id, _, community_id = row["flow_ids"].rpartition("\t")
    return {name: row[name] for name in ("file", "row", "source_port", "protocol", "port")} | {
        "source": format_address(row["source"]),
        "peer": format_address(row["peer"]),
        "flow_id": flow_id or None,
        "community_id": community_id or None,
    }


def build_interval_histograms(intervals: pl.DataFrame) -> dict[int, list[list[float]]]:
    """Return a histogram on a logarithmic scale for each `entity`, from its `interval` rows in seconds."""
    index = (pl.col("interval").log(2) * _BINS_PER_OCTAVE).floor()
    bins = intervals.filter(pl.col("interval") > 0).group_by("entity", index).len()
    start, end = (2.0 ** ((pl.col("interval") + offset) / _BINS_PER_OCTAVE) for offset in (0, 1))
    return _collect_lists(bins.select("entity", start=start, end=end, count="len"))


def build_evidence(name: str, value: float, unit: str = "", baseline: float | None = None) -> dict[str, Any]:
    rounded = (None if number is None else round(float(number), 3) for number in (value, baseline))
    return dict(zip(("value", "baseline"), rounded, strict=True)) | {"field": name, "unit": unit}

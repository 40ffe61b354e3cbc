"""Channels: the connections from one source to one peer, on one port or spread over many.

They show beacons, port scans, brute force, exfiltration and long connections.
"""

import polars as pl

from rnn_adv.addresses import mask_address
from rnn_adv.behavior.baseline import Baseline
from rnn_adv.behavior.entities import BENIGN, Entities, compute_regularity, get_only_value
from rnn_adv.behavior.groups import count_group_rows, index_groups
from rnn_adv.behavior.window import INBOUND, INTERNAL, Window, get_network, measure_span
from rnn_adv.schema import Amount, Count, Field, Flag, Schema
from rnn_adv.sensors.protocols import TCP, UDP

MIN_CONNECTIONS, MIN_BYTES_SENT, MIN_DURATION = 5, 1e6, 1800  # a channel below all three is not scored
NEW_PEER, KNOWN_WIDE_NETWORK, KNOWN_NETWORK, KNOWN_PEER, KNOWN_PAIR = range(5)
LOGIN_PORTS = (
    21, 22, 23, 25, 88, 110, 139, 143, 389, 445, 465, 587, 636, 993, 995, 1433, 1521, 2222, 2323, 3306, 3389, 5432,
    5900, 5901, 5985, 5986, 6379, 27017,
)  # fmt: skip
# An excess is value / (usual + floor). The floor is a value that is unremarkable on any network.
EXCESSES = {
    "connection_excess": ("connections", "usual_connections", 2),
    "port_excess": ("ports", "usual_ports", 1),
    "upload_excess": ("bytes_sent", "usual_bytes_sent", 1e6),
    "host_upload_excess": ("bytes_sent", "host_bytes_sent", 1e6),
    "duration_excess": ("longest_duration", "usual_longest_duration", 600),
    "host_duration_excess": ("longest_duration", "host_longest_duration", 600),
}
# The attacker chooses the port of their own server, and its address outside the networks and domains in the baseline.
OWN_SERVER_BEHAVIORS = ("beacon", "exfiltration", "long_connection")
OWN_SERVER_FIELDS = {"is_known_port": "free", "login_share": "free", "peer_familiarity": {"max": KNOWN_WIDE_NETWORK}}
_PADDED_FIELDS = ("median_sent", "median_received", "bytes_sent", "upload_excess", "host_upload_excess")
SCHEMA = Schema(
    name="channels",
    fields=(
        Count("connections"),
        Count("check_ins"),
        Count("ports"),
        *(Amount(name, unit="s") for name in ("span", "period", "longest_duration")),
        *(Field(f"{name}_regularity", high=1) for name in ("interval", "sent", "received")),
        *(Amount(name, unit="B") for name in ("median_sent", "median_received", "bytes_sent")),
        *(Field(f"{name}_share", high=1) for name in ("upload", "failed", "partial", "login", "udp")),
        *map(Flag, ("is_internal", "is_known_port", "is_known_pattern")),
        Field("peer_familiarity", high=KNOWN_PAIR, step=1),
        Count("other_sources"),
        *map(Amount, EXCESSES),
    ),
    classes=(BENIGN, "beacon", "port_scan", "brute_force", "exfiltration", "long_connection"),
    realistic={
        "fields": {
            **{f"{name}_regularity": {"direction": "lower", "by": 0.2} for name in ("interval", "sent", "received")},
            "check_ins": {"factor": 1.25},
            "period": {"factor": 1.5},
            "span": {"factor": 1.5},
            "upload_share": {"by": 0.1},
            **{name: {"direction": "raise", "factor": 2} for name in _PADDED_FIELDS},
        },
        "classes": dict.fromkeys(OWN_SERVER_BEHAVIORS, OWN_SERVER_FIELDS),
    },
)
_POOLED_PORTS = 3  # a pair with more ports has one channel for all but its dominant ones
_MIN_PATTERN_CHECK_INS, _MIN_PATTERN_REGULARITY = 4, 0.6
_PATTERN_TOLERANCES = {"period": 0.05, "median_sent": 0.15, "median_received": 0.15}  # relative
_MIN_POOL_CHANNELS = 5
_USUAL = ("connections", "ports", "bytes_sent", "longest_duration")


def _split_services(services: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the services that are channels of their own, and those that are pooled by pair, with their `entity`."""
    services = services.with_columns(entity="service", pair=(pairs := index_groups(services, "source", "peer")))
    has_few_ports = count_group_rows(pairs) <= _POOLED_PORTS
    shared = services.filter(~has_few_ports).with_columns(
        is_dominant=(pl.col("count") >= (4 * pl.col("count").median().over("pair")).clip(8))
        | (pl.col("sent") >= (pl.col("sent").sum().over("pair") / 2).clip(MIN_BYTES_SENT))
        | (pl.col("duration") >= MIN_DURATION)
    )
    single = pl.concat([services.filter(has_few_ports), shared.filter("is_dominant").drop("is_dominant")])
    return single, shared.filter(~pl.col("is_dominant")).with_columns(pl.col("entity").min().over("pair"))


def compute_intervals(members: pl.DataFrame) -> pl.DataFrame:
    """Return `entity` and `interval`: the seconds between check-ins, for rows sorted by entity and time.

    A check-in is a burst of connections. Gaps under a fifth of the entity's typical gap lie within a burst. The
    typical gap is a geometric mean weighted by the cube root, so neither long bursts nor a night's pause decide it.
    """
    # The gap after a merged row is unknown.
    is_continued = (pl.col("entity") == pl.col("entity").shift()) & (pl.col("count").shift() == 1)
    gaps = members.select("entity", "time", gap=pl.when(is_continued).then(pl.col("time").diff().clip(1e-3)))
    gaps = gaps.with_columns(weight=pl.col("gap").cbrt()).with_columns(weighted=pl.col("weight") * pl.col("gap").log())
    typical = (pl.col("weighted").sum().over("entity") / pl.col("weight").sum().over("entity")).exp()
    starts = gaps.filter(pl.col("gap").is_null() | (pl.col("gap") >= (typical / 5).clip(0.05)))
    return starts.select("entity", interval=pl.when(pl.col("gap").is_not_null()).then(pl.col("time").diff()))


def measure_channels(members: pl.DataFrame) -> pl.DataFrame:
    """Return the measured fields of each entity, for connection rows sorted by `entity` and `time`."""
    count = pl.col("count").sum()
    totals = (
        members.with_columns(
            udp=pl.col("count") * (pl.col("protocol") == UDP),
            login=pl.col("count") * (pl.col("port").is_in(LOGIN_PORTS) & (pl.col("protocol") == TCP)),
        )
        .group_by("entity")
        .agg(
            connections=count,
            ports=pl.col("port").n_unique(),
            span=pl.col("time").max() - pl.col("time").min(),
            longest_duration=pl.col("duration").max(),
            bytes_sent=pl.col("sent").sum(),
            upload_share=pl.col("sent").sum() / (pl.col("sent").sum() + pl.col("received").sum() + 1),
            **{f"{name}_share": pl.col(name).sum() / count for name in ("failed", "partial", "login", "udp")},
        )
    )
    sizes = members.select("entity", pl.col("sent", "received") / pl.col("count"))
    intervals = compute_intervals(members)
    timing = compute_regularity(intervals, "interval").rename({"median_interval": "period"})
    timing = timing.join(intervals.group_by("entity").agg(check_ins=pl.len()), "entity")
    is_measurable = pl.col("check_ins") > 3  # the median deviation of two intervals says nothing
    timing = timing.with_columns(
        pl.col("period").fill_null(0), (pl.col("interval_regularity") * is_measurable).fill_null(0)
    )
    return totals.join(timing, "entity").join(compute_regularity(sizes, "sent", "received"), "entity")


def _list_channels(window: Window) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return each `service` with its `entity`, and every channel with its totals."""
    single, pooled = _split_services(window.services)
    totals = {"count": pl.sum, "failed": pl.sum, "sent": pl.sum, "duration": pl.max}
    pools = pooled.group_by("entity").agg(
        pl.col("source", "peer", "direction").first(),
        *(get_only_value(name) for name in ("protocol", "port")),
        *(aggregate(name) for name, aggregate in totals.items()),
        ports=pl.len(),
    )
    channels = pl.concat([single.with_columns(ports=pl.lit(1, pools["ports"].dtype)).select(pools.columns), pools])
    channels = channels.with_columns(is_answered=pl.col("failed") < pl.col("count")).drop("failed")
    names = {"count": "connections", "sent": "bytes_sent", "duration": "longest_duration"}
    return pl.concat(part.select("service", "entity") for part in (single, pooled)), channels.rename(names)


def match_large_channels(min_connections: int = MIN_CONNECTIONS) -> pl.Expr:
    """Return whether a channel has `min_connections` connections, or sent or lasted enough to be measured."""
    return (
        (pl.col("connections") >= min_connections)
        | (pl.col("bytes_sent") >= MIN_BYTES_SENT)
        | (pl.col("longest_duration") >= MIN_DURATION)
    )


def _measure_window(window: Window, min_connections: int) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return every channel, the measured fields of those that are large enough, and the rows of the latter."""
    services, channels = _list_channels(window)
    selected = channels.filter(match_large_channels(min_connections))
    members = window.select_members(services.join(selected, "entity", "semi")).sort("entity", "time")
    return channels, selected.drop(_USUAL).join(measure_channels(members), "entity"), members


def summarize_channels(window: Window) -> pl.DataFrame:
    """Return the baseline's table for one window: each channel's totals and, if it is periodic, its pattern."""
    channels, measured, _ = _measure_window(window, _MIN_PATTERN_CHECK_INS)
    patterns = measured.filter(
        pl.col("check_ins") >= _MIN_PATTERN_CHECK_INS, pl.col("interval_regularity") >= _MIN_PATTERN_REGULARITY
    )
    # An Internet scanner does not become a known peer by scanning.
    channels = channels.filter((pl.col("direction") != INBOUND) | pl.col("is_answered"))
    channels = window.add_names(channels.join(patterns.select("entity", *_PATTERN_TOLERANCES), "entity", "left"))
    return channels.drop("entity", "name", "is_answered")


def _look_up_usual_values(channels: pl.DataFrame, known: pl.DataFrame, scale: float) -> pl.DataFrame:
    """Add the source's largest baseline values with this peer, or with another address of the same service."""
    known = known.join(channels, "source", "semi")
    is_external = pl.col("direction") != INTERNAL
    relatives = (
        (known, ["peer", "port"]),
        (known.filter(is_external), ["network", "port"]),
        (known.drop_nulls("domain"), ["domain", "port"]),
    )
    usual = pl.concat(
        channels.select("entity", "source", *keys)
        .join(table.group_by("source", *keys).agg(pl.col(_USUAL).max()), ["source", *keys], nulls_equal=True)
        .select("entity", *_USUAL)
        for table, keys in relatives
    )
    usual = usual.group_by("entity").agg(pl.col(_USUAL).max().name.prefix("usual_"))
    hosts = known.group_by("source", "direction").agg(pl.col(_USUAL[2:]).max().name.prefix("host_"))
    return (
        channels.join(usual, "entity", "left")
        .join(hosts, ["source", "direction"], "left")
        .with_columns(pl.col("^(usual|host)_.*$").cast(pl.Float64).fill_null(0))
        .with_columns(pl.col("usual_connections", "usual_bytes_sent") * scale)
    )


def _match_patterns(channels: pl.DataFrame, known: pl.DataFrame) -> pl.Series:
    """Return the entities whose port, period and sizes in both directions a periodic channel of the baseline has."""
    scaled = [pl.col(name).log1p() / tolerance for name, tolerance in _PATTERN_TOLERANCES.items()]
    patterns = known.drop_nulls("period").select("direction", "port", *(value.round(1) for value in scaled)).unique()
    patterns = pl.concat(patterns.with_columns(bin=pl.col("period").round() + offset) for offset in (-1, 0, 1))
    candidates = channels.select("entity", "direction", "port", *scaled).with_columns(bin=pl.col("period").round())
    is_close = [(pl.col(name) - pl.col(f"{name}_right")).abs() <= 1 for name in _PATTERN_TOLERANCES]
    return candidates.join(patterns, ["direction", "port", "bin"]).filter(is_close)["entity"]


def _match_fixed_sizes(channels: pl.DataFrame, known: pl.DataFrame) -> pl.Series:
    """Return the entities of a UDP service with one request size at rotating peers, such as an NTP pool."""
    sizes = known.filter(protocol=UDP).select(
        "port", median_sent=(pl.col("bytes_sent") / pl.col("connections")).round()
    )
    is_fixed = pl.len().over("port", "median_sent") >= (pl.len().over("port") / 2).clip(_MIN_POOL_CHANNELS)
    return channels.filter(protocol=UDP).join(sizes.filter(is_fixed), ["port", "median_sent"], "semi")["entity"]


def add_channel_context(channels: pl.DataFrame, baseline: Baseline, span: float) -> pl.DataFrame:
    """Add what `baseline` knows about each of the named and measured `channels`, which cover `span` seconds."""
    known = baseline.tables["channels"].with_columns(network=get_network())
    channels = channels.with_columns(network=get_network())
    contacted = known.filter(pl.col("direction") != INBOUND)

    def is_listed(value: pl.Expr, table: pl.DataFrame = contacted) -> pl.Expr:
        return value.is_in(table.select(value).to_series().implode()).fill_null(False)

    familiarity = (
        pl.when(is_listed(pl.struct("source", "peer").hash(), known))
        .then(KNOWN_PAIR)
        .when(is_listed(pl.col("peer")))
        .then(KNOWN_PEER)
        .when(is_listed(pl.col("network")) | is_listed(pl.col("domain")))
        .then(KNOWN_NETWORK)
        .when(is_listed(mask_address(pl.col("peer"), 16, 32)))
        .then(KNOWN_WIDE_NETWORK)
        .otherwise(NEW_PEER)
    )
    channels = channels.with_columns(
        peer_familiarity=familiarity,
        is_internal=pl.col("direction") == INTERNAL,
        is_known_port=is_listed(pl.col("port")),
        is_known_pattern=pl.col("entity").is_in(
            pl.concat([_match_patterns(channels, contacted), _match_fixed_sizes(channels, contacted)]).implode()
        ),
    )
    return _look_up_usual_values(channels, known, baseline.get_scale("channels", span))


def add_excesses(channels: pl.DataFrame) -> pl.DataFrame:
    return channels.with_columns(
        **{name: pl.col(value) / (pl.col(usual) + floor) for name, (value, usual, floor) in EXCESSES.items()}
    )


def aggregate_channels(window: Window, baseline: Baseline) -> Entities:
    """Return the window's channels that are large enough to score, with every field of `SCHEMA`."""
    channels, measured, members = _measure_window(window, MIN_CONNECTIONS)
    callers = channels.filter(pl.col("direction") != INBOUND, pl.col("peer").is_in(measured["peer"].implode()))
    other_sources = callers.group_by("peer").agg(other_sources=pl.col("source").n_unique() - 1)
    measured = window.add_names(measured.join(other_sources, "peer", "left")).with_columns(
        pl.when(pl.col("direction") != INBOUND).then("other_sources").otherwise(0)
    )
    span = measure_span(window.connections["time"])
    return Entities(add_excesses(add_channel_context(measured, baseline, span)), members)

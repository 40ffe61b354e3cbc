"""Learn a site's baseline and its behavior networks from its own logs, without labels."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from rnn_adv.behavior.baseline import Baseline
from rnn_adv.behavior.channels import LOGIN_PORTS
from rnn_adv.behavior.entities import BENIGN, build_records
from rnn_adv.behavior.home import HomeNetworks, infer_home_networks
from rnn_adv.behavior.kinds import KINDS
from rnn_adv.behavior.simulators.channels import simulate_channels
from rnn_adv.behavior.simulators.domains import simulate_domains
from rnn_adv.behavior.simulators.sweeps import simulate_sweeps
from rnn_adv.behavior.store import WindowStore
from rnn_adv.behavior.window import INBOUND, Window, list_window_starts, measure_span
from rnn_adv.compute.threads import map_parallel
from rnn_adv.models.scorer import Scorer
from rnn_adv.sensors.events import Events
from rnn_adv.training.fitting import fit_scorer
from rnn_adv.training.recipes import Recipe

RECIPE = Recipe(
    name="behavior", hidden=(64,), knots=8, temperature=25.0, rate=0.06, epochs=24, balance=1.0, held_out=0.05,
    realistic_weight=0.1,
)  # fmt: skip
# Sweeps and domains have few fields, and their risk rises with each, so a linear input generalizes better.
_LINEAR_RECIPE = replace(RECIPE, hidden=(32, 16), knots=2, temperature=20.0, rate=0.05, epochs=12)
MAX_BASELINE_ROWS = 2_000_000  # of each table; the largest entities are kept
_SIMULATORS = {"channels": simulate_channels, "sweeps": simulate_sweeps, "domains": simulate_domains}
_SITE_SHARE = 0.15  # of the simulated entities, at most
_MAX_REPEATS = 2  # of one of the site's entities
_TABLE_KEYS = ("source", "peer", "protocol", "port", "direction", "domain")


@dataclass
class _BaselineBuilder:
    """Merges the windows that it is given. A window may be given again with more or fewer rows."""

    home: HomeNetworks
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    spans: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 1.0))
    background: dict[str, float] = field(default_factory=dict)

    def add_windows(self, rows: Window) -> _BaselineBuilder:
        for first_day in list_window_starts(rows.days) or [0]:
            window = rows.select_days(first_day)
            for name, kind in KINDS.items():
                self._merge_table(name, kind.summarize(window))
                times = (window.queries if name == "domains" else window.connections)["time"]
                self.spans[name] = max(self.spans[name], measure_span(times))
            self._measure_background(window)
        return self

    def _merge_table(self, name: str, table: pl.DataFrame) -> None:
        keys = [key for key in _TABLE_KEYS if key in table.columns]
        sizes = [column for column in table.columns if column not in keys]
        if name in self.tables:
            table = pl.concat([self.tables[name], table]).group_by(keys).max().select(table.columns)
        self.tables[name] = table.top_k(MAX_BASELINE_ROWS, by=sizes[0]) if len(table) > MAX_BASELINE_ROWS else table

    def _measure_background(self, window: Window) -> None:
        inbound = window.services.filter(pl.col("direction") == INBOUND)
        sizes = {
            "port_scan": inbound.group_by("source", "peer").len()["len"],
            "host_sweep": inbound.group_by("source", "protocol", "port").len()["len"],
            "brute_force": inbound.filter(pl.col("port").is_in(LOGIN_PORTS))["count"],
        }
        for behavior, values in sizes.items():
            self.background[behavior] = max(self.background.get(behavior, 0.0), values.cast(pl.Float64).max() or 0.0)  # type: ignore[assignment]

    def build_baseline(self) -> Baseline:
        tables = {name: table.sort(table.columns) for name, table in self.tables.items()}
        return Baseline(self.home, tables, self.spans, background=self.background)


def _list_site_entities(rows: Window) -> dict[str, pl.DataFrame]:
    """Return the site's own entities. Each half of the logs is the other's baseline, so that some are new."""
    times = pl.concat([rows.connections["time"], rows.queries["time"]])
    is_early = pl.col("time") <= (times.quantile(0.5) or 0.0)
    halves = [rows.select_rows(is_early), rows.select_rows(~is_early)]
    tables: dict[str, list[pl.DataFrame]] = {name: [] for name in KINDS}
    for half, other in zip(halves, reversed(halves), strict=True):
        baseline = _BaselineBuilder(rows.home).add_windows(other).build_baseline()
        for first_day in list_window_starts(half.days) or [0]:
            window = half.select_days(first_day)
            for name, kind in KINDS.items():
                # Inbound entities are left out: the Internet's scanning is not benign for being common.
                table = kind.aggregate(window, baseline).table.filter(pl.col("direction") != INBOUND)
                tables[name].append(table.select(pl.col(kind.schema.names).cast(pl.Float64)))
    return {name: pl.concat(parts).sort(pl.all()) for name, parts in tables.items()}


def _fit_kind(name: str, site: pl.DataFrame, seed: int) -> Scorer:
    schema, simulated = KINDS[name].schema, _SIMULATORS[name](seed)
    count = min(int(_SITE_SHARE * len(simulated)), _MAX_REPEATS * len(site))
    indices = np.resize(np.random.default_rng(seed).permutation(len(site)), count)
    examples = pl.concat(
        [
            simulated.select(pl.col(schema.names).cast(pl.Float64), "behavior"),
            site[indices].with_columns(behavior=pl.lit(BENIGN)),
        ]
    )
    recipe = RECIPE if name == "channels" else _LINEAR_RECIPE
    return fit_scorer(build_records(examples, schema), recipe, seed, task=f"Training on {name}").scorer


@dataclass
class BehaviorTrainer:
    """Takes a site's events chunk by chunk. Without `home`, the home networks are inferred from them."""

    home: HomeNetworks | None = None
    store: WindowStore = field(default_factory=WindowStore)
    builder: _BaselineBuilder | None = None

    @property
    def has_events(self) -> bool:
        return bool(self.store.connections.chunks or self.store.queries.chunks)

    def _update_baseline(self) -> _BaselineBuilder:
        self.builder = self.builder or _BaselineBuilder(self.home or infer_home_networks(self.store.connections.rows))
        return self.builder.add_windows(self.store.get_rows(self.builder.home))

    def add_events(self, events: Events) -> None:
        self.store.add_events(events)
        if self.store.is_full:  # the baseline takes in every row before any is evicted
            self.store.compact_rows(self._update_baseline().home)

    def fit(self, seed: int = 0) -> tuple[dict[str, Scorer], Baseline]:
        """Return a scorer for each kind of entity, and the site's baseline."""
        builder = self._update_baseline()
        site = _list_site_entities(self.store.get_rows(builder.home))
        typical = {name: table.median().row(0, named=True) for name, table in site.items() if len(table)}
        scorers = dict(zip(site, map_parallel(lambda name: _fit_kind(name, site[name], seed), list(site)), strict=True))
        return scorers, replace(builder.build_baseline(), typical_values=typical)

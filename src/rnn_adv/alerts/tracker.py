"""The incident stage: events in, ranked incidents out. Files, followed logs, Dask and Python all go through it."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from rnn_adv.alerts.allow_list import AllowList
from rnn_adv.alerts.anomalies import ANOMALIES, FLOW_COLUMNS, ExplainFlows, list_anomaly_findings
from rnn_adv.alerts.findings import Finding
from rnn_adv.alerts.folding import Incident, fold_findings, merge_windows
from rnn_adv.alerts.indicator_matches import MATCHES, build_match_rows, list_indicator_findings
from rnn_adv.alerts.indicators import Indicators
from rnn_adv.alerts.scoring import BehaviorModel
from rnn_adv.behavior.home import HomeNetworks
from rnn_adv.behavior.rows import DAY
from rnn_adv.behavior.store import RowStore, WindowStore
from rnn_adv.behavior.window import Window, list_window_starts
from rnn_adv.compute.state import State, Stateful, collect_states, decode_json, encode_json, restore_states
from rnn_adv.sensors.events import Events

RETENTION_DAYS = 7  # for which a follower remembers an incident that has ended
_MATCH_KEYS = {
    "behavior": "behavior",
    "src_ip": "source",
    "dest_ip": "peer",
    "dest_port": "port",
    "protocol": "protocol",
    "domain": "domain",
}


@dataclass
class IncidentTracker:
    """Without a `model` it reports indicator matches only. Every setting may be replaced between calls."""

    model: BehaviorModel | None = None
    allow_list: AllowList | None = None
    indicators: Indicators | None = None
    explain_flows: ExplainFlows | None = None
    false_alarms: float = 0.01  # of the flow model
    keep_members: bool = False

    store: WindowStore = field(default_factory=WindowStore)
    anomalies: RowStore = field(default_factory=lambda: RowStore(ANOMALIES))
    matches: RowStore = field(default_factory=lambda: RowStore(MATCHES))
    closed_findings: list[Finding] = field(default_factory=list)
    file_indices: dict[str, int] = field(default_factory=dict)
    current_days: dict[str, int] = field(default_factory=dict)  # by store: the day that its input has reached
    counts: Counter[str] = field(default_factory=Counter)  # not part of the state

    @property
    def home(self) -> HomeNetworks:
        return self.model.baseline.home if self.model else HomeNetworks()

    @property
    def evicted_count(self) -> int:
        stores = (self.store.connections, self.store.queries, self.matches)
        return sum(store.evicted_count for store in stores)

    def add_events(self, events: Events, file_name: str, flow_alerts: pl.DataFrame | None = None) -> None:
        """Add a chunk. `flow_alerts` has `row`, `score`, `prediction` and `values` for its alerting connections."""
        if self.model is None and self.indicators is None:
            return
        file_index = self.file_indices.setdefault(file_name, len(self.file_indices))
        if self.allow_list and len(events.connections):
            is_allowed = self.allow_list.match_flows(events.connections)
            self.counts["allowed connections"] += int(is_allowed.sum())
            events = replace(events, connections=events.connections.filter(~is_allowed))
        if self.indicators:
            self.matches.add_rows(build_match_rows(events, self.indicators, file_index))
        if self.model:
            rows = self.store.add_events(events, file_index)
            if flow_alerts is not None and len(flow_alerts):
                columns = {name: ANOMALIES.schema[name] for name in ("row", *FLOW_COLUMNS)}
                self.anomalies.add_rows(
                    rows.join(
                        flow_alerts.select(list(columns)).cast(pl.Schema(columns)), "row", maintain_order="left"
                    ).with_columns(pl.col(pl.String) + "")
                )
        for name, frame in (("connections", events.connections), ("queries", events.dns)):
            if len(frame):  # the median, so that one wrong timestamp closes no window
                self.current_days[name] = int(np.median(frame["time"].to_physical().to_numpy()) // (DAY * 1e6))
        if self.store.is_full or self.anomalies.is_full:
            self.close_windows()
            self.store.compact_rows(self.home, self.model.baseline if self.model else None)
        for store in (self.anomalies, self.matches):
            if store.is_full:  # building the expression for every chunk would cost more than the check
                store.compact_rows(self.home.match_addresses("source").cast(pl.Float64))

    def _evaluate_windows(self, last_days: dict[str, int] | None = None) -> list[Finding]:
        """Return the findings of every window or, for each store, of those that start by its day in `last_days`."""
        if self.model is None:
            return []
        rows, findings = self.store.get_rows(self.home), []
        streams = {
            "queries": Window(self.home, queries=rows.queries),
            "connections": Window(self.home, rows.connections, names=rows.names),
        }
        for name, stream in streams.items():
            for first_day in list_window_starts(stream.days):
                if last_days is not None and first_day > last_days.get(name, first_day - 1):
                    continue
                window = stream.select_days(first_day)
                findings += self.model.list_findings(window, keep_members=self.keep_members)
                anomalies = self.anomalies.rows.filter(pl.col("day").is_between(first_day, first_day + 1))
                if name == "connections" and self.explain_flows and len(anomalies):
                    known = findings + self.closed_findings
                    findings += list_anomaly_findings(window, anomalies, known, self.false_alarms, self.explain_flows)
        return findings

    def close_windows(self) -> None:
        """Keep the findings of the windows that the input has passed, and drop the rows that no other window needs."""
        last_days = {name: day - 2 for name, day in self.current_days.items()}
        stores = {
            "connections": (self.store.connections, self.store.snapshots, self.store.names, self.anomalies),
            "queries": (self.store.queries,),
        }
        last_days = {name: day for name, day in last_days.items() if (stores[name][0].rows["day"] <= day).any()}
        if last_days:
            self.closed_findings = merge_windows(self.closed_findings + self._evaluate_windows(last_days))
        for name, day in last_days.items():
            for store in stores[name]:
                store.filter_rows(pl.col("day") > day)

    def expire_findings(self) -> None:
        """Forget what ended more than `RETENTION_DAYS` ago. For a follower, which has reported it."""
        day = max(self.current_days.values(), default=0) - RETENTION_DAYS
        self.closed_findings = [finding for finding in self.closed_findings if finding.last_seen >= day * DAY]
        is_recent = pl.col("day").max().over("source", "indicator") >= day
        self.matches.filter_rows(is_recent)

    def list_incidents(self) -> list[Incident]:
        """Return all incidents so far that the allow-list does not match, in descending priority."""
        findings = merge_windows(self.closed_findings + self._evaluate_windows())
        findings += list_indicator_findings(self.matches.rows, self.home)
        # Before folding, so that an allowed behavior hides no other; and after it, for the summaries.
        allowed_findings = self._match_allow_list([vars(finding) for finding in findings])
        findings = [finding for finding, is_allowed in zip(findings, allowed_findings, strict=True) if not is_allowed]
        incidents = fold_findings(findings, self.model.baseline.background if self.model else {})
        keys = [{name: incident.get_only_value(name) for name in _MATCH_KEYS.values()} for incident in incidents]
        allowed_incidents = self._match_allow_list(keys)
        self.counts["allowed findings"] = sum(allowed_findings) + sum(allowed_incidents)
        return [incident for incident, is_allowed in zip(incidents, allowed_incidents, strict=True) if not is_allowed]

    def _match_allow_list(self, items: list[dict[str, object]]) -> list[bool]:
        if not self.allow_list:
            return [False] * len(items)
        schema = {name: pl.Int32 if name in ("dest_port", "protocol") else pl.String for name in _MATCH_KEYS}
        frame = pl.DataFrame({name: [item[key] for item in items] for name, key in _MATCH_KEYS.items()}, schema)
        return self.allow_list.match_incidents(frame).tolist()

    def _get_stores(self) -> dict[str, Stateful]:
        return {"window": self.store, "anomalies": self.anomalies, "matches": self.matches}

    def get_state(self) -> State:
        description = {
            "closed_findings": [vars(finding) for finding in self.closed_findings],
            "file_indices": self.file_indices,
            "current_days": self.current_days,
        }
        return collect_states(self._get_stores()) | {"description": encode_json(description)}

    def set_state(self, state: State) -> None:
        restore_states(self._get_stores(), state)
        description = decode_json(state["description"])
        self.closed_findings = [Finding(**finding) for finding in description["closed_findings"]]
        self.file_indices, self.current_days = description["file_indices"], description["current_days"]

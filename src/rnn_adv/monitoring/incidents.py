"""The pipeline's incident stage: it remembers what has been written, so that a growing incident is updated."""

import time
from dataclasses import dataclass, field

import polars as pl

from rnn_adv.alerts.lines import LINE_SCHEMA, build_incident_lines
from rnn_adv.alerts.tracker import IncidentTracker
from rnn_adv.compute.state import State, decode_json, encode_json
from rnn_adv.sensors.events import Events

_MAX_EVALUATION_SHARE = 0.1  # of the time, for the search for new incidents between regular updates


@dataclass
class IncidentStage:
    tracker: IncidentTracker = field(default_factory=IncidentTracker)
    reported: dict[str, list[float]] = field(default_factory=dict)  # by id: the total and the priority last written
    has_events: bool = False
    query_count: int = 0
    is_stale: bool = False  # whether `_lines` lack events or settings
    _lines: pl.DataFrame = field(default_factory=LINE_SCHEMA.to_frame)
    _next_evaluation: float = 0.0

    def add_events(self, events: Events, file_name: str, flow_alerts: pl.DataFrame | None) -> None:
        self.tracker.add_events(events, file_name, flow_alerts)
        self.query_count += int(events.dns["is_query"].sum())
        if any(map(len, vars(events).values())):
            self.has_events = self.is_stale = True

    def list_lines(self) -> pl.DataFrame:
        """Return a line for each incident so far, in descending priority."""
        return build_incident_lines(self.tracker.list_incidents(), list(self.tracker.file_indices))

    def take_updates(self, *, only_new: bool) -> pl.DataFrame:
        """Return the lines of new incidents and, without `only_new`, of changed ones. `count` is what each adds."""
        if self.is_stale and (not only_new or time.monotonic() >= self._next_evaluation):
            started = time.monotonic()
            self.tracker.close_windows()
            self._lines, self.is_stale = self.list_lines(), False
            self.tracker.expire_findings()
            self._next_evaluation = started + (time.monotonic() - started) / _MAX_EVALUATION_SHARE
        elif only_new:
            return self._lines.clear()
        indices, counts = [], []
        for index, (incident_id, *current) in enumerate(self._lines.select("id", "total", "priority").iter_rows()):
            previous = self.reported.get(incident_id)
            if previous is None or (previous != current and not only_new):
                indices.append(index)
                counts.append(max(current[0] - (previous[0] if previous else 0), 0))
                self.reported[incident_id] = current
        if len(self.reported) > 2 * len(self._lines) + 10_000:  # forget the incidents that have expired
            self.reported = {incident_id: self.reported[incident_id] for incident_id in self._lines["id"]}
        return self._lines[indices].with_columns(count=pl.Series(counts, dtype=pl.Int64))

    def get_state(self) -> State:
        return self.tracker.get_state() | {"reported": encode_json(self.reported)}

    def set_state(self, state: State) -> None:
        self.tracker.set_state(state)
        self.reported, self.is_stale = decode_json(state["reported"]), True

"""Training on a site's own sensor logs: the flows for the flow model, and the behavior of its hosts."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

import polars as pl

from rnn_adv.behavior.baseline import Baseline
from rnn_adv.behavior.home import parse_home_networks
from rnn_adv.behavior.replay import build_query_flows
from rnn_adv.errors import InputError
from rnn_adv.loading import training_data
from rnn_adv.loading.batches import RecordBatch
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records
from rnn_adv.sensors.reading import select_benign_events
from rnn_adv.training.behaviors import BehaviorTrainer

log = logging.getLogger(__name__)


@dataclass
class SiteLearner:
    """Observes the batches that training reads. It learns nothing from tables of features."""

    trainer: BehaviorTrainer

    @classmethod
    def create(cls, home_net: str | Iterable[str] | None) -> SiteLearner:
        return cls(BehaviorTrainer(None if home_net is None else parse_home_networks(home_net)))

    def observe_batch(self, batch: RecordBatch) -> None:
        if batch.events is None:
            return
        labels = {name: labels for name, labels in batch.event_labels.items() if name != "connections"}
        events = select_benign_events(batch.events, labels)
        if batch.records.labels is not None:
            events = replace(events, connections=events.connections.filter(pl.Series(~batch.records.is_attack)))
        self.trainer.add_events(events)

    def complete_records(self, records: Records) -> Records:
        """Return `records` or, for DNS logs without connections, the flows that their queries imply."""
        if len(records) or not self.trainer.has_events:
            return records
        log.warning(
            "The logs hold no connections, so every peer will count as new. Add conn logs to score connections."
        )
        return training_data.read(build_query_flows(self.trainer.store.queries.rows), records.schema, labelled=False)

    def fit(self, seed: int) -> tuple[dict[str, Scorer], Baseline | None]:
        """Return the behavior scorers and the baseline; neither, if no sensor's events were observed."""
        if not self.trainer.has_events:
            if self.trainer.home is not None:
                raise InputError("--home-net needs Zeek or Suricata logs, or captures")
            return {}, None
        return self.trainer.fit(seed)

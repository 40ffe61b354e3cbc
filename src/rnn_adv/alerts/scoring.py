"""Score the entities of a window with the behavior networks, and describe those that alert."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from rnn_adv.addresses import ADDRESS
from rnn_adv.alerts.findings import (
    MAX_BACKGROUND_TARGETS,
    Finding,
    build_evidence,
    build_interval_histograms,
    compute_magnitude,
    describe_activity,
    format_address,
)
from rnn_adv.alerts.summaries import DESCRIPTIONS
from rnn_adv.behavior.baseline import Baseline
from rnn_adv.behavior.channels import compute_intervals
from rnn_adv.behavior.entities import BENIGN, Entities, build_records
from rnn_adv.behavior.kinds import KINDS
from rnn_adv.behavior.window import INBOUND, Window
from rnn_adv.models.scorer import Scorer

# A remote client that polls, uploads to or stays connected to a home server is using it.
INBOUND_BEHAVIORS = ("port_scan", "host_sweep", "brute_force")
_PERIODIC_BEHAVIORS = ("beacon", "brute_force")
_MAX_SINGLE_INBOUND = 20  # findings of one behavior in one window
_MARGIN_SCALE = 4.0  # logits
_INBOUND_WEIGHT = 0.7


def compute_priority(margin: float, magnitude: float, direction: int) -> float:
    """Return 0 to 100 from the score's `margin` over its threshold, in logits, and a `magnitude` in [0, 1)."""
    confidence = 0.45 + 0.55 * math.tanh(margin / _MARGIN_SCALE)
    return 100 * confidence * (0.65 + 0.35 * magnitude) * (_INBOUND_WEIGHT if direction == INBOUND else 1)


def _pool_background(alerting: Entities) -> Entities:
    """Pool all but the largest inbound entities of each behavior by target, and add `pooled_sources`.

    An exposed network has tens of thousands of them a day, and they only ever appear in a summary.
    """
    table = alerting.table.with_columns(pooled_sources=pl.lit(0, pl.UInt32), original="entity")
    if "peer" not in table.columns:
        table = table.with_columns(peer=pl.lit(None, ADDRESS))
    sizes = (pl.when(behavior=name).then(DESCRIPTIONS[name].size_field) for name in table["behavior"].unique())
    keys = [name for name in ("source", "peer", "protocol", "port") if name in table.columns]
    table = table.sort(pl.coalesce(sizes), *keys, descending=True)
    is_inbound = pl.col("direction") == INBOUND
    is_pooled = is_inbound & (is_inbound.cum_sum().over("behavior") > _MAX_SINGLE_INBOUND)
    single, pooled = table.filter(~is_pooled), table.filter(is_pooled)
    if not len(pooled):
        return Entities(single, alerting.members)
    targets = pooled.group_by("peer").len().sort("len", "peer", descending=True)["peer"].head(MAX_BACKGROUND_TARGETS)
    pooled = pooled.with_columns(pl.when(pl.col("peer").is_in(targets.implode())).then("peer"))
    pooled = pooled.with_columns(
        pl.col("entity").first().over("behavior", "peer"),
        pooled_sources=pl.col("source").n_unique().over("behavior", "peer"),
    )
    members = alerting.members.with_columns(pl.col("entity").replace(pooled["original"], pooled["entity"]))
    return Entities(pl.concat([single, pooled.filter(pl.col("entity") == pl.col("original"))]), members)


@dataclass(frozen=True)
class BehaviorModel:
    """A network for each kind of entity, with the baseline that their fields are measured against."""

    scorers: Mapping[str, Scorer]
    baseline: Baseline

    def find_alerting(self, window: Window, kind: str) -> Entities:
        """Return the entities of `kind` that alert, with their `behavior` and `score`, and their rows."""
        scorer, entities = self.scorers[kind], KINDS[kind].aggregate(window, self.baseline)
        scores, codes = scorer.decide_classes(scorer.compute_logits(build_records(entities.table, scorer.schema)))
        table = entities.table.with_columns(
            score=scores, behavior=pl.Series(scorer.classes).gather(codes.astype(np.intp))
        )
        # A remote client that retries a login port at intervals is guessing, whichever of the two the network prefers.
        if kind == "channels":
            is_guessing = (
                (pl.col("direction") == INBOUND) & (pl.col("behavior") == "beacon") & (pl.col("login_share") > 0.5)
            )
            table = table.with_columns(behavior=pl.when(is_guessing).then(pl.lit("brute_force")).otherwise("behavior"))
        is_reported = (pl.col("direction") != INBOUND) | pl.col("behavior").is_in(INBOUND_BEHAVIORS)
        table = table.filter(pl.col("behavior") != BENIGN, is_reported)
        return Entities(table, entities.members.filter(pl.col("entity").is_in(table["entity"].implode())))

    def list_findings(self, window: Window, *, keep_members: bool = False) -> list[Finding]:
        findings = []
        for kind in KINDS:
            if not len(window.queries if kind == "domains" else window.connections):
                continue
            alerting = self.find_alerting(window, kind)
            if not len(alerting.table):
                continue
            alerting = _pool_background(alerting)
            activity = describe_activity(alerting.members)
            periodic = alerting.table.filter(pl.col("behavior").is_in(_PERIODIC_BEHAVIORS), pooled_sources=0)["entity"]
            periodic_rows = alerting.members.filter(pl.col("entity").is_in(periodic.implode()))
            histograms = build_interval_histograms(compute_intervals(periodic_rows))
            members = alerting.members.partition_by("entity", as_dict=True) if keep_members else {}
            for entity in alerting.table.iter_rows(named=True):
                finding = self._build_finding(kind, entity, activity[entity["entity"]])
                finding.intervals = histograms.get(entity["entity"])
                if finding.behavior == "beacon":
                    finding.pattern = [entity["period"], entity["median_sent"], entity["median_received"]]
                elif finding.behavior == "exfiltration":
                    finding.pattern = [0.0, entity["bytes_sent"] ** 0.5]  # the root lets sizes differ twice as much
                if keep_members:
                    finding.members, finding.fields = members[entity["entity"],], entity
                findings.append(finding)
        return findings

    def _build_finding(self, kind: str, entity: dict[str, Any], activity: dict[str, Any]) -> Finding:
        scorer, description = self.scorers[kind], DESCRIPTIONS[entity["behavior"]]
        size, typical = entity[description.size_field], self.baseline.typical_values.get(kind, {})

        def get_baseline_value(name: str) -> float | None:
            """The entity's own history, else the host's largest value, else the site's median."""
            own = entity.get(f"usual_{name}")
            return own or entity.get(f"host_{name}") or (typical.get(name) if own is None else own)

        margin, magnitude = entity["score"] - scorer.threshold, compute_magnitude(size, description.unit_size)
        return Finding(
            behavior=entity["behavior"],
            score=entity["score"],
            priority=compute_priority(margin, magnitude, entity["direction"]),
            direction=entity["direction"],
            source=str(format_address(entity["source"])),
            peer=format_address(entity.get("peer")),
            protocol=entity.get("protocol"),
            port=entity.get("port"),
            domain=entity.get("name") or entity.get("domain"),
            summary=description.summarize(entity),
            evidence=[
                build_evidence(name, entity[name], scorer.schema.fields_by_name[name].unit, get_baseline_value(name))
                for name in description.evidence
            ],
            size=size,
            pooled_sources=entity["pooled_sources"],
            failed_share=entity.get("failed_share", 0.0),
            **activity,
        )

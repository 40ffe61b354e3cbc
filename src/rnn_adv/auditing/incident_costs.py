"""What it costs an attacker to evade each incident, and what the networks provably withstand."""

import io
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from rnn_adv.alerts.folding import Incident
from rnn_adv.alerts.lines import build_incident_lines
from rnn_adv.alerts.scoring import BehaviorModel
from rnn_adv.auditing.api import compute_verdicts
from rnn_adv.auditing.tactics import TACTICS, Variant, move_to_own_server
from rnn_adv.behavior.channels import OWN_SERVER_BEHAVIORS, OWN_SERVER_FIELDS
from rnn_adv.behavior.entities import build_records
from rnn_adv.behavior.kinds import KINDS
from rnn_adv.behavior.replay import build_conn_records, build_dns_records
from rnn_adv.behavior.rows import DAY
from rnn_adv.behavior.window import Window, list_window_starts
from rnn_adv.compute.steps import track_step, track_task
from rnn_adv.detector.detector import Detector
from rnn_adv.monitoring.api import find_incidents
from rnn_adv.monitoring.batch import score_files
from rnn_adv.monitoring.pipeline import Pipeline
from rnn_adv.monitoring.stages import AlertWriter
from rnn_adv.report.page import Section, Table
from rnn_adv.threats.threat import Threat

MAX_AUDITED_INCIDENTS = 200  # those of highest priority
_PROOF_SECONDS = 2.0
_KIND_BY_BEHAVIOR = {behavior: name for name, kind in KINDS.items() for behavior in kind.schema.classes[1:]}
_OWN_SERVER = (
    "any one port, and any address outside the /24 networks and domains in the baseline, "
    "unless period and sizes copy a channel in the baseline"
)
# These restate the `realistic` threat of each schema in behavior/.
_REALISTIC = {
    "channels": "regularity of intervals and sizes lower by 0.2, padding to twice the size, period and span within "
    "a factor of 1.5, and a fifth fewer check-ins",
    "sweeps": "any slowing down within one window, any ordinary traffic beside it, and probes of up to twice the size",
    "domains": "any record type, and up to twice as many names of down to half the length",
}
_FIXED_KEYS = ("id", "behavior", "priority", "src_ip", "dest_ip", "dest_port", "domain", "summary")
_NOT_AUDITED = {
    "indicator_match": "An address or domain that is not listed evades it.",
    "flow_anomaly": "The audit of flows covers it.",
}


@dataclass
class IncidentAudit:
    """`incidents` is plain JSON. `flows` has the records of each evasion, by file name."""

    incidents: list[dict[str, Any]] = field(default_factory=list)
    flows: dict[str, pl.DataFrame] = field(default_factory=dict)


class _TrackingPipeline(Pipeline):
    def finish(self) -> None:
        """Write no incidents: the audit lists them itself, and each listing evaluates every window."""


@dataclass
class _IncidentAuditor:
    detector: Detector
    model: BehaviorModel
    seed: int
    result: IncidentAudit = field(default_factory=IncidentAudit)

    def _build_window(self, rows: pl.DataFrame) -> Window:
        home, is_query = self.model.baseline.home, "subdomain" in rows.columns
        end = pl.col("time") + (0 if is_query else pl.col("duration"))
        rows = rows.with_columns(day=(end // DAY).cast(pl.Int32)).drop("entity")
        return Window(home, queries=rows) if is_query else Window(home, rows)

    def _is_alerting(self, rows: pl.DataFrame, own_kind: str) -> bool:
        stream = self._build_window(rows)
        kinds = ("domains",) if len(stream.queries) else ("channels", "sweeps")
        return any(
            len(self.model.find_alerting(stream.select_days(day), kind).table)
            for kind in sorted(kinds, key=own_kind.__ne__)  # the incident's own kind is the most likely to alert
            for day in list_window_starts(stream.days)
        )

    def _find_evasion(self, variants: Iterable[Variant], kind: str, file_name: str) -> dict[str, Any]:
        """Return the first of `variants` that raises no incident of a behavior, as `detect` would run on it."""
        text = None
        for variant in variants:
            text = variant.text
            if self._is_alerting(variant.rows, kind):
                continue
            records = (build_dns_records if "subdomain" in variant.rows.columns else build_conn_records)(variant.rows)
            behaviors = set(find_incidents(self.detector, records)["behavior"])
            if behaviors <= {"flow_anomaly"}:
                self.result.flows[file_name] = records
                evasion = {"evades": True, "value": variant.value, "cost": text, "flows": file_name}
                return evasion | {"leaves_flow_anomaly": bool(behaviors)}
        return {"evades": False, "value": None, "cost": text}

    def _certify_entity(self, kind: str, entity: dict[str, Any]) -> list[dict[str, str]]:
        """Return the verdicts on `entity`, each with what it covers."""
        scorer = self.model.scorers[kind]
        columns = {name: [entity[name]] for name in (*scorer.schema.names, "behavior")}
        threats = {_REALISTIC[kind]: Threat.realistic(scorer.schema)}
        if entity["behavior"] in OWN_SERVER_BEHAVIORS:
            threats = {
                _OWN_SERVER: Threat(fields=OWN_SERVER_FIELDS),
                f"that, and {_REALISTIC[kind]}": threats[_REALISTIC[kind]],
            }
        records = build_records(pl.DataFrame(columns), scorer.schema)
        return [
            {
                "covers": text,
                "verdict": compute_verdicts(scorer, records, threat, time_limit=_PROOF_SECONDS, seed=self.seed)[
                    "verdict"
                ].item(),
            }
            for text, threat in threats.items()
        ]

    def audit_incident(self, incident: Incident, incident_id: str) -> dict[str, Any]:
        behavior, entity = incident.top.behavior, incident.top.fields
        kind, costs = _KIND_BY_BEHAVIOR[behavior], []
        rows = pl.concat([finding.members for finding in incident.findings if finding.members is not None]).sort("time")
        if behavior in OWN_SERVER_BEHAVIORS:
            rows = move_to_own_server(incident.top.members.sort("time"), self.model.baseline)  # type: ignore[union-attr]
            moved = Variant(0, "port 443, at a new address in a /16 that the site uses", rows)
            costs.append(
                {"tactic": "own_server", "unit": ""}
                | self._find_evasion([moved], kind, f"evasion-{incident_id}-own_server.csv")
            )
            if len(table := KINDS[kind].aggregate(self._build_window(rows), self.model.baseline).table):
                entity = table.with_columns(behavior=pl.lit(behavior), is_known_pattern=False).row(0, named=True)
        for tactic in TACTICS if not any(cost["evades"] for cost in costs) else ():
            if behavior in tactic.behaviors:
                variants = tactic.list_variants(rows, behavior, np.random.default_rng(self.seed))
                cost = self._find_evasion(variants, kind, f"evasion-{incident_id}-{tactic.name}.csv")
                costs.append({"tactic": tactic.name, "unit": tactic.unit} | cost)
        return {"costs": costs, "certificates": self._certify_entity(kind, entity)}


@track_task("Evading incidents")
def audit_incidents(detector: Detector, logs: Any, seed: int = 0) -> IncidentAudit:
    """Find the incidents in `logs`, the cheapest evasion of each by every tactic, and its certificates."""
    pipeline = _TrackingPipeline.from_detector(detector, AlertWriter(io.BytesIO(), "html"))
    tracker = pipeline.incidents.tracker
    tracker.keep_members = True
    score_files(logs, detector.create_loader(), pipeline)
    incidents = tracker.list_incidents()
    lines = build_incident_lines(incidents, list(tracker.file_indices)).select(_FIXED_KEYS)
    auditor, numbers = _IncidentAuditor(detector, tracker.model, seed), itertools.count()  # type: ignore[arg-type]
    for index, (incident, line) in enumerate(zip(incidents, lines.iter_rows(named=True), strict=True)):
        if incident.is_background:
            details: dict[str, Any] = {"note": "A summary of background scanning."}
        elif line["behavior"] in _NOT_AUDITED:
            details = {"note": _NOT_AUDITED[line["behavior"]]}
        elif next(numbers) >= MAX_AUDITED_INCIDENTS:
            details = {"note": f"Not audited: the limit is {MAX_AUDITED_INCIDENTS} incidents."}
        else:
            with track_step(index, index + 1, len(incidents)):
                details = auditor.audit_incident(incident, line["id"])
        auditor.result.incidents.append(line | {"costs": [], "certificates": []} | details)
    return auditor.result


def _format_cost(cost: dict[str, Any]) -> str:
    if not cost["evades"]:
        return f"still alerts at {cost['cost']}"
    return f"evaded by {cost['cost']}" + " (a flow anomaly remains)" * cost["leaves_flow_anomaly"]


def _format_incident(incident: dict[str, Any]) -> str:
    peer = incident["domain"] if incident["behavior"] == "dns_tunnel" else incident["dest_ip"] or "several"
    return f"{incident['behavior']} from {incident['src_ip']} to {peer} (priority {incident['priority']:.0f})"


def format_incident_costs(incidents: list[dict[str, Any]], max_count: int = 10) -> str:
    """Return the costs of the first `max_count` audited `incidents` as text for a terminal."""
    lines = []
    for incident in [incident for incident in incidents if incident["costs"]][:max_count]:
        lines += [_format_incident(incident), *(f"  {_format_cost(cost)}" for cost in incident["costs"])]
    return "\n".join(lines)


def build_incident_section(incidents: list[dict[str, Any]]) -> Section:
    """Return the report's section for `IncidentAudit.incidents`."""
    costs, certificates = [], []
    for incident in incidents:
        name = _format_incident(incident)
        results = [(cost["tactic"].replace("_", " "), _format_cost(cost)) for cost in incident["costs"]]
        costs += [(name, *result) for result in results or [("", incident["note"])]]
        certificates += [(name, item["verdict"], item["covers"]) for item in incident["certificates"]]
    if not incidents:
        return Section("Incidents", ["These logs raise no incident."])
    return Section(
        "What each incident costs to evade",
        [
            "Each tactic rewrites the incident's own flows at rising cost, until detection on those flows alone "
            "reports no behavior. For a beacon, an upload or a long connection, the attacker first moves to a server "
            "of their choice. A cost is the cheapest one tried; combined tactics may cost less. Each evasion's flows "
            "are in a CSV file beside this report, which detect reads.",
            Table("incident_costs", "Evasion costs", ("Incident", "Tactic", "Result"), costs, -1),
            "A certificate proves that the incident's aggregate still alerts after every change that it covers. It "
            "does not cover spreading over peers, or slowing down beyond one window.",
            Table("incident_certificates", "Certificates", ("Incident", "Verdict", "Covers"), certificates, -1),
        ],
    )

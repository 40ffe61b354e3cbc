"""`attack` and `audit`: from models and data to records, verdicts and a report."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from rnn_adv.adapters.wrapping import WrapOptions
from rnn_adv.auditing.attack_comparison import compare_attacks
from rnn_adv.auditing.crafting import craft_records
from rnn_adv.auditing.model_comparison import compare_results, load_models, name_models
from rnn_adv.auditing.setting import (
    AttackLike,
    Setting,
    get_extra_column_name,
    load_model_and_records,
    load_own_detector,
    resolve_attacks,
)
from rnn_adv.auditing.summary import build_verdict_table, describe_coverage, summarize_findings
from rnn_adv.auditing.verdicts import (
    AuditFindings,
    AuditPlan,
    audit_records,
    confirm_decisions,
    list_budgets,
    minimize_evasions,
    partition_records,
)
from rnn_adv.compute.cluster import run_jobs
from rnn_adv.compute.steps import track_step, track_task
from rnn_adv.detector.detector import Detector
from rnn_adv.errors import InputError, build_unknown_name_error
from rnn_adv.files import PathLike
from rnn_adv.metrics import compute_fraction
from rnn_adv.models.protocols import Capability
from rnn_adv.models.scorer import Scorer
from rnn_adv.readers.opening import is_path, open_table
from rnn_adv.schema import Records, normalize_name
from rnn_adv.sensors.logs import identify_log_format
from rnn_adv.sensors.sources import find_sources, is_event_log
from rnn_adv.threats.threat import Norm, Threat

if TYPE_CHECKING:
    from rnn_adv.auditing.incident_costs import IncidentAudit

log = logging.getLogger(__name__)

GOALS = ("evasion", "false-alarms")
_SAMPLE_SIZE = 400  # records on which each attack runs alone
_SAMPLE_COST = 3  # for progress reports: the approximate cost of one of them, relative to an audited record
_MAX_UNLABELLED_FLOWS = 4000  # audited beside the incidents of sensor logs


@dataclass(frozen=True, repr=False)
class Audit:
    """`results` is the content of results.json. With several models, both frames start with a `model` column."""

    results: dict[str, Any]
    verdicts: pl.DataFrame
    evasions: pl.DataFrame
    extra_frames: Mapping[str, pl.DataFrame] = field(default_factory=dict)  # further CSV files, by file name

    def __repr__(self) -> str:
        from rnn_adv.auditing.page import format_summary

        return format_summary(self.results)

    @property
    def incidents(self) -> list[dict[str, Any]]:
        """What each incident costs to evade; empty unless a site's model was audited on sensor logs."""
        return self.results.get("incidents", [])

    def save(self, output_directory: PathLike) -> Path:
        """Write the report, results.json and the CSV files into `output_directory`. Return the report's path."""
        from rnn_adv.auditing.page import build_page
        from rnn_adv.report import write_report

        frames = {"verdicts.csv": self.verdicts, "evasions.csv": self.evasions, **self.extra_frames}
        return write_report(self.results, build_page, output_directory, frames)


def attack(
    detector: Detector,
    data: Any,
    method: AttackLike,
    threat: Threat | PathLike | None = None,
    budget: float | None = None,
    *,
    goal: str = "evasion",
    norm: Norm | None = None,
    label: str | None = None,
    seed: int = 0,
) -> pl.DataFrame:
    """Run the attack `method` on `data`. `goal` is `evasion`, `false-alarms`, `any` wrong class, or a class name.

    Every record is returned, with a `status`: `success` (changed so that it meets the goal), `failed` (unchanged),
    `already` (it met the goal unchanged) or `skipped` (the goal is its true class).
    """
    setting = Setting.resolve(detector.scorer, detector.read(data, label=label), threat, budget, norm)
    return craft_records(setting, method, goal, seed)


def compute_verdicts(
    scorer: Scorer, records: Records, threat: Threat, *, time_limit: float = 60.0, seed: int = 0
) -> pl.DataFrame:
    """Return one row for each of `records`, all taken as attacks, with the columns of verdicts.csv.

    `time_limit` is in seconds of branching.
    """
    records, plan = records.recode_categories(scorer.schema), AuditPlan(time_limit=time_limit, seed=seed)
    findings = audit_records(scorer, records, threat, list_budgets(threat.check_schema(records.schema)), plan)
    minimize_evasions(scorer, records, threat, findings, plan)
    return build_verdict_table(scorer, records, findings)


def _list_warnings(results: dict[str, Any], scorer: Scorer) -> list[str]:
    warnings = []
    if immutable_count := results["coverage"]["immutable_records"]:
        warnings.append(f"The threat allows no change to {immutable_count:,} of the {results['records']:,} records.")
    if results["no_proof_reason"] and Capability.EXACT_SEARCH in scorer.capabilities:
        warnings.append(
            f"There are no proofs for this model, because {results['no_proof_reason']}. "
            "Undecided records may be evadable."
        )
    return warnings


@track_task("Auditing")
def _audit_setting(setting: Setting, plan: AuditPlan, curve: bool, scheduler: str | None, has_incidents: bool) -> Audit:
    scorer, all_records, threat = setting.scorer, setting.records, setting.threat
    confirm_decisions(scorer, all_records)
    alerts, is_labelled = scorer.predict_codes(all_records) != 0, all_records.labels is not None
    if not is_labelled:
        log.info("The records have no labels, so the audit takes the detector's decisions as the truth.")
    is_attack = all_records.is_attack & ~all_records.is_undecided if is_labelled else alerts
    is_benign = ~all_records.is_attack if is_labelled else ~alerts
    is_audited, is_example = (is_benign, is_attack & alerts) if plan.seeks_alerts else (is_attack, is_benign & ~alerts)
    notes = []
    if has_incidents and not is_labelled and (alert_count := int(is_audited.sum())) > _MAX_UNLABELLED_FLOWS:
        rows = np.random.default_rng(plan.seed).choice(np.flatnonzero(is_audited), _MAX_UNLABELLED_FLOWS, replace=False)
        is_audited = np.isin(np.arange(len(is_audited)), rows)
        notes.append(f"The flows are a random sample of {len(rows):,} of the {alert_count:,} that alert.")
    if not is_audited.any() and not has_incidents:
        raise InputError(f"there is nothing to audit: no record is {'benign' if plan.seeks_alerts else 'an attack'}")
    records = replace(all_records[is_audited], details=None)
    plan = replace(plan, examples=setting.sample_examples(is_example, plan.seed))
    budgets, blocks, parts = list_budgets(threat)[0 if curve else -1 :], partition_records(records), []
    audit_block = partial(audit_records, scorer, threat=threat, budgets=budgets, plan=plan)
    sample_size = _SAMPLE_SIZE if curve else 0
    total_cost = len(records) + _SAMPLE_COST * min(sample_size, len(records)) + 1
    jobs = run_jobs(audit_block, (records[block] for block in blocks), scheduler)
    for block in blocks:
        with track_step(block.start, block.stop, total_cost):
            parts.append(next(jobs))
    parts += jobs  # exhausting the iterator closes its connection
    findings = AuditFindings.concatenate(parts)

    shuffled = np.random.default_rng(plan.seed).permutation(np.flatnonzero(findings.is_correct))
    sample = np.sort(shuffled[:sample_size])
    is_exact = Capability.EXACT_SEARCH in scorer.capabilities and findings.no_proof_reason is None
    with track_step(len(records), total_cost, total_cost):
        comparison, sample_results = compare_attacks(scorer, records[sample], threat, plan, is_exact)
    for name, result in sample_results.items():
        findings.add_successes(sample, result, name, len(budgets) - 1)
    minimize_evasions(scorer, records, threat, findings, plan)

    results = {
        "kind": "audit",
        "goal": GOALS[plan.seeks_alerts],
        "schema": scorer.schema.name,
        "threat": threat.model_dump(mode="json", exclude_defaults=True)
        | {"name": threat.name, "norm": threat.norm, "budget": threat.budget},
        "coverage": describe_coverage(plan.create_evaluator(scorer, records, threat).feasible_set),
        "labelled": is_labelled,
        "threshold": scorer.threshold,
        "benign_records": int(is_benign.sum()),
        "false_alarms": compute_fraction(np.sum(alerts & is_benign), is_benign.sum()) if is_labelled else None,
        "seed": plan.seed,
        "notes": notes,
        **summarize_findings(records, findings, setting.is_independent),
        **comparison,
    }
    results["warnings"] += _list_warnings(results, scorer)
    evasions = setting.build_table(records[findings.is_evaded], findings.values[findings.is_evaded], {})
    return Audit(results, build_verdict_table(scorer, records, findings), evasions)


def _audit_incidents(detector: Detector, data: Any, seed: int) -> IncidentAudit | None:
    """Return the audit of the incidents in `data`, or None unless it is sensor logs that can be read again."""
    from rnn_adv.auditing.incident_costs import audit_incidents

    sources = [] if isinstance(data, Records) else find_sources(data).sources
    if any(is_path(source) and not Path(source).is_file() for source in sources):
        log.warning("A pipe cannot be read twice, so only flows are audited. Name files to audit incidents too.")
        return None
    if not sources or is_path(sources[0]):
        has_events = any(is_event_log(str(source)) for source in sources)
    else:
        with open_table(sources[0]) as table:
            has_events = identify_log_format(table) is not None
    return audit_incidents(detector, data, seed) if has_events else None


def _stack_frames(frames: Mapping[str, pl.DataFrame], column_name: str) -> pl.DataFrame:
    named = [
        frame.select(pl.repeat(name, len(frame), dtype=pl.String).alias(column_name), pl.all())
        for name, frame in frames.items()
    ]
    return pl.concat(named, how="diagonal_relaxed")


def audit(
    detector: Any,
    data: Any,
    threat: Threat | PathLike | None = None,
    budget: float | None = None,
    *,
    goal: str = "evasion",
    norm: Norm | None = None,
    attacks: Iterable[AttackLike] | Mapping[str, AttackLike] | None = None,
    label: str | None = None,
    time_limit: float = 60.0,
    curve: bool = True,
    seed: int = 0,
    scheduler: str | None = None,
    **wrapping: Any,
) -> Audit:
    """Decide for each attack record of `data` whether `detector` can be evaded under `threat`.

    With `goal="false-alarms"`, decide for each benign record whether it can be made to alert. `detector` may be a
    model file or any model that `Detector.wrap` takes, with its options in `wrapping`; a list or a dictionary of
    models is compared at equal false alarms. Without `curve`, only the full budget is examined. `time_limit` caps
    the seconds of branching for each block of about 4,000 records.
    """
    goal_keys = list(map(normalize_name, GOALS))
    if normalize_name(goal) not in goal_keys:
        raise build_unknown_name_error("goal", goal, GOALS)
    if unknown := [name for name in wrapping if name not in WrapOptions.__dataclass_fields__]:
        raise TypeError(f"audit() got an unexpected keyword argument {unknown[0]!r}")
    options = WrapOptions(label=label, **wrapping)
    plan = AuditPlan(seeks_alerts=normalize_name(goal) == goal_keys[1], time_limit=time_limit, seed=seed)
    is_comparison = type(detector) in (list, tuple, dict)
    if is_comparison:
        loaded = load_models(name_models(detector), data, options)
    else:
        detector = load_own_detector(detector) or detector
        loaded = {"": load_model_and_records(detector, data, options)}
    settings = {name: Setting.resolve(*pair, threat, budget, norm) for name, pair in loaded.items()}
    has_behaviors = isinstance(detector, Detector) and bool(detector.behavior_scorers) and not plan.seeks_alerts
    incident_audit = _audit_incidents(detector, data, seed) if has_behaviors else None
    audits = {}
    for name, setting in settings.items():
        chosen = None if attacks is None else resolve_attacks(attacks, setting.scorer)
        audits[name] = _audit_setting(
            setting, replace(plan, attacks=chosen), curve, scheduler, incident_audit is not None
        )
    result = _combine_audits(audits, list(settings.values())) if is_comparison else audits[""]
    if incident_audit is not None:
        results = result.results | {"incidents": incident_audit.incidents}
        result = replace(result, results=results, extra_frames=incident_audit.flows)
    for warning in result.results["warnings"]:
        log.warning("%s", warning)
    return result


def _combine_audits(audits: Mapping[str, Audit], settings: Sequence[Setting]) -> Audit:
    column_name = max((get_extra_column_name(setting.records.schema, "model") for setting in settings), key=len)
    return Audit(
        compare_results({name: each.results for name, each in audits.items()}),
        _stack_frames({name: each.verdicts for name, each in audits.items()}, "model"),
        _stack_frames({name: each.evasions for name, each in audits.items()}, column_name),
    )

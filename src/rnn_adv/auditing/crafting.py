"""Runs one attack, and returns every record with its status."""

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.attacks import Goal
from rnn_adv.attacks.evaluator import AttackEvaluator
from rnn_adv.auditing.setting import AttackLike, Setting, resolve_attack
from rnn_adv.auditing.verdicts import AuditPlan, confirm_decisions, partition_records
from rnn_adv.compute.steps import track_step, track_task
from rnn_adv.errors import build_unknown_name_error
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records, normalize_name


def _resolve_goal(scorer: Scorer, records: Records, name: str) -> tuple[Goal, Array]:
    """Return the goal, and the records for which meeting it is an error. Without labels, the detector is trusted."""
    count, class_count, key = len(records), len(scorer.classes), normalize_name(name)
    truth = scorer.predict_codes(records) if records.labels is None else records.get_class_codes(scorer.classes)
    if key in ("any", "anywrong", "untargeted"):
        return Goal.any_wrong(truth, class_count, scorer.threshold), np.ones(count, bool)
    if key in ("falsealarms", "falsealarm"):
        return Goal.false_alarm(count, class_count, scorer.threshold), truth == 0
    codes = {"evasion": 0} | {normalize_name(class_name): code for code, class_name in enumerate(scorer.classes)}
    if key not in codes:
        raise build_unknown_name_error("goal", name, ("evasion", "false-alarms", "any", *scorer.classes))
    return Goal.target(np.full(count, codes[key]), class_count, scorer.threshold), truth != codes[key]


@track_task("Attacking")
def craft_records(setting: Setting, method: AttackLike, goal_name: str, seed: int) -> pl.DataFrame:
    """Return the table of `attack` for resolved arguments."""
    scorer, records = setting.scorer, setting.records
    goal, is_targeted = _resolve_goal(scorer, records, goal_name)
    original_codes = scorer.predict_codes(records)
    examples = setting.sample_examples(goal.target_mask.any(0)[original_codes], seed)
    plan = AuditPlan(attacks={"": resolve_attack(method, scorer)}, seed=seed, examples=examples)
    status = np.select([~is_targeted, goal.is_met(original_codes)], ["skipped", "already"], "failed").astype("U7")
    values, rows = np.array(records.values, float), np.flatnonzero(status == "failed")
    blocks = partition_records(records[rows]) if len(rows) else []
    for number, block in enumerate(blocks):
        evaluator = AttackEvaluator.from_records(scorer, records[rows[block]], setting.threat, goal[rows[block]])
        with track_step(number, number + 1, len(blocks)):
            result = evaluator.minimize_perturbations(evaluator.run_attack(plan.select_attacks(scorer)[""]))
        values[rows[block]], status[rows[block][result.won]] = result.values, "success"
    confirm_decisions(scorer, records.with_values(values))

    scores, codes = scorer.decide_classes(scorer.compute_value_logits(records.schema, values))
    change = scorer.encoder.encode_values(values) - scorer.encoder.encode_values(records.values)
    change = change[:, setting.is_independent[scorer.encoder.field_indices]]
    extra_columns = {
        "status": status,
        "prediction": pl.Series(scorer.classes).gather(codes),
        "score": scores,
        "l0": np.sum((values != records.values) & setting.is_independent, 1),
        "l2": np.linalg.norm(change, axis=1),
        "linf": np.abs(change).max(1, initial=0),
    }
    return setting.build_table(records, values, extra_columns)

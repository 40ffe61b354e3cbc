import gc
import json
import time
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba.core import event

from rnn_adv import PGD, Detector, Encoder, InputError, Threat, attack, audit
from rnn_adv.attacks import ATTACKS, GradientAttack
from rnn_adv.attacks.evaluator import AttackEvaluator, AttackResult
from rnn_adv.auditing import attack_comparison as comparison
from rnn_adv.models.scorer import Scorer
from rnn_adv.progress import subscribe_progress
from rnn_adv.schema import Field, Records, Schema
from rnn_adv.threats.validator import find_schema_violations, find_violations
from rnn_adv.verification.clock import read_clock
from tests.support.threat_cases import (
    TINY,
    BlackBox,
    create_linear_model,
    create_tiny_case,
    draw_threats,
    enumerate_tiny_records,
    find_reachable,
)


def create_detector(scorer, **changes):
    return Detector(replace(scorer, **changes))


@pytest.mark.parametrize("method", ATTACKS)
@settings(max_examples=12)
@given(draw_threats(), st.integers(0, 99), st.booleans())
def test_every_success_is_valid_and_raises_no_alert_when_read_back(method, threat, seed, is_linear):
    scorer, records = create_tiny_case(seed, rows=10)
    detector = create_detector(scorer)
    if is_linear:
        detector = create_detector(
            scorer, model=create_linear_model(np.random.default_rng(seed).normal(size=(8, 3)), [0, 0, 0]), threshold=0.0
        )
    table = attack(detector, records, method, threat)
    written = detector.read(pl.read_csv(table.write_csv().encode()), "ignored")
    assert find_violations(records, written.values, threat, detector.encoder) == {}
    assert np.array_equal(detector.scorer.predict_codes(written) != 0, table["status"] == "failed")
    assert np.array_equal((written.values != records.values).any(1), table["status"] == "success")


@settings(max_examples=settings().max_examples // 2)
@given(draw_threats(), st.integers(0, 99), st.booleans())
def test_an_audits_verdicts_are_those_of_enumeration(threat, seed, is_black_box):
    scorer, records = create_tiny_case(seed, rows=10)
    is_negative = scorer.decide_classes(scorer.compute_value_logits(TINY, enumerate_tiny_records()))[1] == 0
    evadable = (find_reachable(records, threat, scorer.encoder) & is_negative).any(1)
    detector = create_detector(scorer, model=BlackBox(scorer.model.logits)) if is_black_box else create_detector(scorer)
    verdicts = audit(detector, records, threat, curve=False).verdicts["verdict"].to_numpy()
    assert not np.any((verdicts == "evaded") & ~evadable)
    assert not np.any((verdicts == "certified") & (evadable | is_black_box))
    assert np.sum(evadable & (verdicts != "evaded")) <= 2 * is_black_box


@pytest.mark.parametrize("threat", ["realistic", "sparse", "paper"])
def test_the_audit_command(cli, hardened, input_directory, test_frame, tmp_path, threat):
    model, out = input_directory / "hardened.model", tmp_path / "audit"
    assert (
        "false alarms"
        in cli("audit", model, input_directory / "test.csv", "--threat", threat, "--time-limit", 3, "-o", out).out
    )
    verdicts, evasions = pl.read_csv(out / "verdicts.csv"), pl.read_csv(out / "evasions.csv", infer_schema_length=None)
    results, clean = json.loads((out / "results.json").read_text()), hardened.detect(test_frame)
    assert verdicts["row"].equals(clean.filter(test_frame["label"] != "normal")["row"])
    assert (verdicts["verdict"] == "missed").equals(~clean["alert"][verdicts["row"] - 1])
    assert evasions["row"].equals(verdicts.filter(verdict="evaded")["row"])
    assert len(evasions) == results["verdicts"]["evaded"] > 0
    assert results["attacked"] == sorted(results["attacked"], reverse=True)
    assert all(lower <= upper for lower, upper in zip(results["proved"], results["attacked"], strict=True))
    assert cli("detect", model, out / "evasions.csv", "--all", "-o", tmp_path / "again.csv").status == 0
    assert not pl.read_csv(tmp_path / "again.csv")["alert"].any()
    if threat == "realistic":
        assert find_schema_violations(hardened.read(evasions)) == {}
    assert " -&gt; " in (out / "report.html").read_text()


@pytest.mark.parametrize(("goal", "threat"), [("evasion", "paper"), ("Probe", "sparse"), ("any", "sparse")])
def test_the_attack_command_and_its_goals(cli, standard, input_directory, tmp_path, goal, threat):
    outcome = cli(
        "attack",
        input_directory / "standard.model",
        input_directory / "test.csv",
        "--method",
        "search" if goal == "Probe" else "PGD",
        "--threat",
        threat,
        "--goal",
        goal,
        "-o",
        tmp_path / "a.csv",
    )
    table, truth = (
        pl.read_csv(tmp_path / "a.csv", infer_schema_length=None),
        standard.read(input_directory / "test.csv").get_class_codes(standard.classes),
    )
    predicted, won = (
        standard.detect(tmp_path / "a.csv")["prediction"].to_numpy(),
        (table["status"] == "success").to_numpy(),
    )
    assert f"for {won.sum()} of" in outcome.out
    assert won.sum() > 100
    assert (predicted != np.array(standard.classes)[truth])[won].all()
    assert goal == "any" or set(predicted[won]) == {"Normal" if goal == "evasion" else goal}
    assert table["l0"].max() <= (9 if threat == "paper" else 3)


def create_two_field_case(weights, bias):
    schema = Schema(name="two", fields=(Field("share", high=1), Field("bytes", high=1e9, step=1)), open_labels=True)
    records = Records(schema, np.array([[0, 0], [1, 1e9]]), np.arange(1, 3), np.zeros(2, int), ("attack",))
    model = create_linear_model(np.outer(weights, [-0.5, 0.5]), [0, bias])
    return Detector(Scorer(Encoder.fit(records, "minmax"), model, ("Normal", "Attack"))), records[:1]


def test_the_evaluator_reverts_needless_changes_and_rejects_invalid_ones():
    detector, records = create_two_field_case([-0.1, -1], 0.5)
    evaluator = AttackEvaluator.from_records(detector.scorer, records, Threat.sparse(2))
    ((share, size),) = evaluator.minimize_perturbations(evaluator.validate_candidates(np.array([[1, 1e9]]))).values
    assert share == 0
    assert 5e8 <= size < 5.2e8
    for invalid_values in ([[1, 1e9]], [[0, 9e8 + 0.5]]):
        result = AttackEvaluator.from_records(detector.scorer, records, Threat.sparse(1)).validate_candidates(
            np.array(invalid_values)
        )
        assert (result.won.tolist(), result.values.tolist()) == ([False], [[0, 0]])


@pytest.mark.parametrize("method", ATTACKS)
def test_ranges_of_1_and_a_billion_and_no_rows(method):
    detector, records = create_two_field_case([-1, -1], 0.8)
    assert attack(detector, records, method, "sparse")["status"].to_list() == ["success"]
    assert attack(detector, records, method, Threat(fields={"share": {"max": 0.1}}))["status"].to_list() == ["failed"]
    assert attack(detector, records[:0], method, "sparse").is_empty()


def test_masked_gradients_cause_warnings():
    detector, records = create_two_field_case([-1, -1], 0.8)

    class MaskedGradients:
        capabilities = detector.model.capabilities
        logits = detector.model.logits

        def linearize(self, x):
            return self.logits(x), lambda gradient: np.zeros_like(x)

    results = audit(create_detector(detector.scorer, model=MaskedGradients()), records, "sparse").results
    assert results["first_found_by"] == {"search": 1}
    assert [warning.split()[1] for warning in results["warnings"]] == ["vanish", "gradient-free"]
    assert audit(detector, records, "sparse").results["warnings"] == []


def test_success_that_falls_with_the_budget_causes_a_warning(monkeypatch):
    class NonMonotoneAttack(GradientAttack):
        def run(self, model, space, goal, active_set):
            active_set.x[:, 0] = space.budget == 1

    monkeypatch.setattr(comparison, "PGD", NonMonotoneAttack)
    (warning,) = audit(*create_two_field_case([-1, -1], 0.8), "sparse", 2).results["warnings"]
    assert "less often with a larger budget (100%, 0%)" in warning


def test_an_evaded_certificate_stops_the_audit(hardened, test_frame, monkeypatch):
    monkeypatch.setattr(
        AttackEvaluator,
        "validate_candidates",
        lambda evaluator, values: AttackResult(values, np.ones(len(values), bool)),
    )
    with pytest.raises(AssertionError, match="evaded a certified record"):
        audit(hardened, test_frame[:40], attacks=["fgsm"])


def test_threads_change_no_verdict(hardened, test_frame, monkeypatch):
    audits = []
    for threads in "12":
        monkeypatch.setenv("RNN_ADV_THREADS", threads)
        audits.append(audit(hardened, test_frame, "sparse", 2))
    assert audits[0].results == audits[1].results
    assert audits[0].evasions.equals(audits[1].evasions)


def test_without_labels_the_alerts_are_audited(site, input_directory):
    result = audit(site, input_directory / "today.log", curve=False, time_limit=3)
    assert result.verdicts["row"].equals(site.detect(input_directory / "today.log").filter("alert")["row"])
    assert result.results["false_alarms"] is None
    assert not site.detect(result.evasions)["alert"].any()


def test_sensor_logs_without_an_alerting_flow_still_get_their_incidents_audited(
    incident_site, input_directory, tmp_path
):
    detector = replace(incident_site, scorer=replace(incident_site.scorer, threshold=1e9))
    result = audit(detector, input_directory / "today.log")
    assert result.verdicts.is_empty()
    assert "port_scan" in [incident["behavior"] for incident in result.incidents]
    assert "port_scan from" in repr(result)
    assert "costs to evade" in result.save(tmp_path).read_text()


def test_nothing_to_audit(standard, test_frame):
    with pytest.raises(InputError, match="no record is an attack"):
        audit(standard, test_frame.filter(label="normal"))


@settings(max_examples=15)
@given(draw_threats(), st.integers(0, 99))
def test_false_alarm_verdicts_are_those_of_enumeration(threat, seed):
    scorer, _ = create_tiny_case(seed)
    grid = enumerate_tiny_records()
    alerts = scorer.decide_classes(scorer.compute_value_logits(TINY, grid))[1] != 0
    rows = np.r_[np.flatnonzero(~alerts)[::3][:8], alerts.argmax()]
    records = Records(TINY, grid[rows], rows + 1, np.zeros(len(rows), int), ("Normal",))
    result = audit(Detector(scorer), records, threat, goal="false-alarms", curve=False)
    can_alert = (find_reachable(records, threat, scorer.encoder) & alerts).any(1)
    expected = np.select([alerts[rows], can_alert], ["alerted", "forced"], "certified")
    assert result.verdicts["verdict"].to_list() == expected.tolist()
    assert Detector(scorer).detect(result.evasions)["alert"].all()


def test_the_false_alarm_goal_on_the_command_line(cli, standard, input_directory, test_frame, tmp_path):
    test_frame[:60].write_csv(tmp_path / "test.csv")
    inputs = (input_directory / "standard.model", tmp_path / "test.csv", "--goal", "false-alarms", "--threat", "sparse")
    assert "benign records" in cli("audit", *inputs, "--budget", 1, "-o", tmp_path / "audit").out
    forced = pl.read_csv(tmp_path / "audit" / "evasions.csv")
    assert set(forced["label"]) == {"normal"}
    assert standard.detect(forced)["alert"].all()
    cli("attack", *inputs, "--method", "pgd", "-o", tmp_path / "crafted.csv")
    crafted = pl.read_csv(tmp_path / "crafted.csv", infer_schema_length=None).filter(status="success")
    assert set(crafted["label"]) == {"normal"}
    assert standard.detect(crafted)["alert"].all()


def test_two_attacks_of_one_class_both_count():
    detector, records = create_two_field_case([-1, -1], 0.8)
    results = audit(detector, records, "sparse", attacks=[PGD(steps=1), PGD(steps=100)]).results
    assert results["alone"] == {"pgd": 0, "pgd-2": 1}


def test_a_users_attack_is_rechecked_against_the_threat():
    detector, records = create_two_field_case([-1, -1], 0.8)

    def inflate(detector, table, threat):
        return table.with_columns(bytes=10**9)

    def inflate_too_little(detector, table, threat):
        return table.with_columns(bytes=10)

    result = audit(detector, records, "sparse", attacks=[inflate_too_little, inflate])
    assert result.verdicts["attack"].to_list() == ["inflate"]
    assert result.results["alone"] == {"inflate_too_little": 0, "inflate": 1}
    for limits in ({"share": "free"}, {"bytes": {"by": 1000}}):
        assert attack(detector, records, inflate, Threat(fields=limits))["status"].to_list() == ["failed"]
    with pytest.raises(InputError, match="given 1 records and returned 2"):
        attack(detector, records, lambda detector, table, threat: pl.concat([table, table]), "sparse")


def test_the_search_range_comes_from_the_threat_and_not_from_the_sample(train_frame):
    neptune = train_frame.filter(label="neptune", src_bytes=0)[:50]

    def score(table):
        return np.where(table["src_bytes"] > 500, 0.1, 0.9)

    assert audit(score, neptune, "sparse", curve=False).results["verdicts"]["evaded"] == 50
    # Without a built-in schema, a constant column does not limit the range either.
    assert audit(score, neptune["src_bytes", "count", "label"], curve=False).results["verdicts"]["evaded"] == 50
    switch = Threat(fields={"service": "free"})
    assert len(audit(lambda table: table["service"] != "whois", neptune[:1], switch, curve=False).evasions) == 1


def test_compilation_does_not_count_against_a_time_limit():
    with event.trigger_event("numba:compiler_lock"):
        started = read_clock()
        time.sleep(0.01)
        assert read_clock() == started
    time.sleep(0.01)
    assert read_clock() - started >= 0.01


@pytest.mark.parametrize("task", ["Auditing", "Attacking"])
def test_progress_starts_before_the_first_model_call_and_rises_within_one_block(task):
    (scorer, records), reports, report_counts = create_tiny_case(0, rows=10), [], []

    def compute_logits(x):
        report_counts.append(len(reports))
        return scorer.model.logits(x)

    detector = create_detector(scorer, model=BlackBox(compute_logits), threshold=-1e9)  # every attack fails
    with subscribe_progress(lambda *report: reports.append(report)):
        audit(detector, records, "sparse") if task == "Auditing" else attack(detector, records, "search", "sparse")
    names, completed, totals = zip(*reports, strict=True)
    assert set(names) == {task}
    assert report_counts[0] > 0
    assert list(completed) == sorted(completed)
    assert len(set(completed)) > 5
    assert completed[0] == 0
    assert completed[-2] < completed[-1] == totals[-1]


def test_an_audit_leaves_no_array_in_a_reference_cycle(standard, test_frame):
    """The command line collects cycles rarely, so such arrays would pile up."""
    audit(standard, test_frame[:10])  # imports and compilation leave cycles of their own
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        audit(standard, test_frame[:10])
        gc.collect()
        assert not [item.shape for item in gc.get_referents(*gc.garbage) if isinstance(item, np.ndarray)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv import RandomNeuralNetwork, Threat
from rnn_adv.attacks import ATTACKS
from rnn_adv.attacks.evaluator import AttackEvaluator
from rnn_adv.verification.branch_and_bound import BoundVerifier, certify_by_bounds
from tests.support.threat_cases import create_tiny_case, draw_threats, enumerate_tiny_records, find_reachable


def verify_tiny_case(seed, threat):
    """Return which records enumeration evades, which the bounds alone certify, and the result of branching."""
    scorer, records = create_tiny_case(seed, rows=12)
    evaluator = AttackEvaluator.from_records(scorer, records, threat)
    is_negative = scorer.decide_classes(scorer.compute_value_logits(records.schema, enumerate_tiny_records()))[1] == 0
    result = BoundVerifier(scorer).verify(evaluator.feasible_set, 4000, np.inf)
    assert np.array_equal(evaluator.validate_candidates(result.values).won, result.found)
    return (
        (find_reachable(records, threat, scorer.encoder) & is_negative).any(1),
        certify_by_bounds(scorer, evaluator.feasible_set),
        result,
    )


@given(draw_threats(), st.integers(0, 999))
def test_the_verifier_agrees_with_enumeration(threat, seed):
    evaded, bounded, result = verify_tiny_case(seed, threat)
    assert not (evaded & (bounded | result.certified)).any()
    assert not (result.found & ~evaded).any()
    assert (result.certified | result.found).mean() > 0.8


def _reduce_budget(box):
    return replace(box, budget=np.maximum(box.budget - 1, 0))


def _shrink_box(box):
    return replace(box, low=(box.low + box.start) / 2, high=(box.high + box.start) / 2)


@pytest.mark.parametrize("corrupt_box", [_reduce_budget, _shrink_box])
def test_enumeration_catches_a_deliberately_unsound_bound(corrupt_box, monkeypatch):
    original = RandomNeuralNetwork.compute_tight_bound
    monkeypatch.setattr(
        RandomNeuralNetwork,
        "compute_tight_bound",
        lambda self, box, threshold: original(self, corrupt_box(box), threshold),
    )
    cases = [verify_tiny_case(seed, Threat(others="free", budget=2)) for seed in range(8)]
    assert any((evaded & result.certified).any() for evaded, _, result in cases)


@pytest.mark.parametrize("name", ["sparse", "realistic"])
def test_no_attack_breaks_a_certificate_of_a_trained_detector(hardened, test_frame, name):
    records = hardened.read(test_frame)
    evaluator = AttackEvaluator.from_records(
        hardened.scorer,
        records[records.is_attack],
        Threat.sparse() if name == "sparse" else Threat.realistic(records.schema),
    )
    certified = evaluator[BoundVerifier(hardened.scorer).verify(evaluator.feasible_set, 500, np.inf).certified]
    assert len(certified.records) > 80
    assert not any(certified.run_attack(attack).won.any() for attack in ATTACKS.values())


def test_past_its_limits_the_verifier_claims_nothing(hardened, test_frame):
    feasible_set = AttackEvaluator.from_records(
        hardened.scorer, hardened.read(test_frame), Threat.sparse()
    ).feasible_set
    assert not BoundVerifier(hardened.scorer).verify(feasible_set, 500, -np.inf).certified.any()
    assert (
        BoundVerifier(hardened.scorer).verify(feasible_set, 1, np.inf).certified.sum()
        < BoundVerifier(hardened.scorer).verify(feasible_set, 500, np.inf).certified.sum()
    )

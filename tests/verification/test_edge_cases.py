"""Threats in which the only evasion lies at the very edge of what is allowed. None may be certified."""

import numpy as np
import pytest

from rnn_adv import Encoder, RandomNeuralNetwork, Threat
from rnn_adv.models.gelenbe.network import Layer
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Category, Count, Field, Rate, Records, Schema
from rnn_adv.threats.feasible_set import FeasibleSet
from rnn_adv.threats.validator import is_valid
from rnn_adv.verification.branch_and_bound import BoundVerifier

X, PORT = Field("x", high=1), Category("port", categories=tuple("abyz"))
# Fields, training rows, the input that the benign output follows and its weight, the record, its evasion, the threat.
CASES = {
    "whole in another class": (
        [X], [[0], [1]], (0, 0.5), [0], [0.9],
        {"fields": {"x": {"max": 0.9}}, "classes": {"Flood": {"x": {"whole": True}}}},
    ),
    "exactly at an L2 budget": (
        [Rate("x")], [[0], [1]], (0, 0.5), [0], [0.1], {"others": "free", "norm": "l2", "budget": 0.1},
    ),
    "exactly at an L-infinity budget": (
        [Rate("x")], [[0], [0.7]], (0, 0.5), [0], [0.35], {"others": "free", "norm": "linf", "budget": 0.5},
    ),
    "an unseen category is nearer": (
        [PORT], [[0], [1], [2]], (0, -1), [0], [3],
        {"fields": {"port": {"switch": ["b", "y", "z"]}}, "norm": "l2", "budget": 1.2},
    ),
    "unseen categories are no distance apart": (
        [PORT, X], [[0, 0], [1, 1]], (2, 0.5), [2, 0], [3, 0.4],
        {"fields": {"port": {"switch": ["z"]}, "x": "free"}, "relations": ["port == 'z' or x == old(x)"],
         "norm": "linf", "budget": 0.5},
    ),
    "a derived tie": (
        [Count("b"), Count("m")], [[0, 0], [10, 10]], (1, 0.5), [0, 0], [5, 3],
        {"fields": {"b": {"max": 5}}, "derived": {"m": "b / 2"}},
    ),
    "a formula overflows": (
        [Field("b"), Field("m", high=1, blank=1.0)], [[0, 0], [10, 1]], (1, 0.5), [1, 0], [1e36, 1],
        {"fields": {"b": "raise"}, "derived": {"m": "b * " * 9 + "0"}},
    ),
}  # fmt: skip


def create_records(fields, rows):
    schema = Schema(name="edge", fields=tuple(fields), classes=("Normal", "Flood", "Scan"))
    return Records(schema, np.array(rows, float), np.arange(len(rows)), np.zeros(len(rows), int), ("Scan",))


@pytest.mark.parametrize("name", CASES)
def test_a_record_with_an_evasion_at_the_edge_is_not_certified(name):
    fields, training, (followed, weight), record, evasion, settings = CASES[name]
    encoder, threat = Encoder.fit(create_records(fields, training), "minmax"), Threat(**settings)
    weights = np.zeros((2, encoder.input_count, 3))
    weights[int(weight < 0), followed, 0] = abs(weight)
    network = RandomNeuralNetwork((Layer(*weights, np.array([0.1, 0.3, 0.1]), np.zeros(3), np.ones(3)),), 5.0)
    before, after = (create_records(fields, [row]).recode_categories(encoder.schema) for row in (record, evasion))
    threshold = Scorer(encoder, network, before.schema.classes).compute_scores(after)[0] + 0.01
    scorer = Scorer(encoder, network, before.schema.classes, threshold)
    assert scorer.predict_codes(before).all()
    assert is_valid(before, after.values, threat, encoder).all()
    assert (
        not BoundVerifier(scorer)
        .verify(FeasibleSet.from_records(before, threat, encoder), 1000, np.inf)
        .certified.any()
    )


def test_a_value_one_ulp_off_the_grid_is_invalid():
    before, threat = create_records([Count("b")], [[0], [0], [5]]), Threat(others="free")
    changed = np.array([[1], [1e-9], [np.nextafter(5, 6)]])
    assert is_valid(before, changed, threat, Encoder.fit(before)).tolist() == [True, False, False]

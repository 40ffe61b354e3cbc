"""Each verdict of the report reverses when its figures do."""

import re

import pytest

from rnn_adv.studies import findings


def summarize(mean, std=0.0):
    return {"mean": mean, "std": std}


def build_model(**scenario_values):
    """Return a model whose metrics are all 0.5, except in the given scenarios. `II_afresh` names `II afresh`."""
    values = {name: scenario_values.get(name.replace(" ", "_"), 0.5) for name in findings.COMPARED_SCENARIOS}
    keys = ("accuracy", "macro_f1", "detection", "false_alarms")
    return {"scenarios": {name: dict.fromkeys(keys, summarize(value)) for name, value in values.items()}}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((0.6, 0.02), (0.5, 0.02), 1),
        ((0.5, 0.02), (0.6, 0.02), -1),
        ((0.6, 0.06), (0.5, 0.05), 0),
        ((0.505,), (0.5,), 0),
    ],
)
def test_a_difference_within_the_spread_is_not_a_finding(first, second, expected):
    assert findings.compare_means(summarize(*first), summarize(*second)) == expected


@pytest.mark.parametrize(
    ("attacked", "expected"),
    [(0.1, "holds in these runs.*falls from 50.0 ± 0.0% to 10.0"), (0.9, "is not supported.*rises")],
)
def test_vulnerability(attacked, expected):
    assert re.search(expected, findings.describe_vulnerability({"paper": build_model(III=attacked)}))


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        ({"II": 0.6, "II_afresh": 0.6, "III": 0.6}, "holds in these runs"),
        ({"II": 0.4, "III": 0.6}, "holds only in scenario III in.*behind in II \\(40.0"),
        (
            {"I": 0.9},
            "is not supported.*ahead in I \\(90.0.*standard recipe is not distinguishable in I .*behind in III",
        ),
    ],
)
def test_mlp_comparison(network, expected):
    models = {"paper": build_model(**network), "mlp": build_model()}
    models |= {"standard": build_model(), "mlp-standard": build_model(III=0.7)}
    assert re.search(expected, findings.describe_mlp_comparison(models))


@pytest.mark.parametrize(
    ("fresh", "expected"), [(0.1, "overstates robustness"), (0.5, "is not shown to.*inconclusively")]
)
def test_retraining(fresh, expected):
    assert re.search(expected, findings.describe_retraining({"paper": build_model(II_afresh=fresh)}))


@pytest.mark.parametrize(("worst", "expected"), [(0.09, "JSMA alone overstates"), (0.83, "add nothing measurable")])
def test_the_worst_attack_stands_beside_jsma(worst, expected):
    hardened = build_model() | {
        "paper_threat": {"clean": 0.84, "jsma": 0.83, "attacked": worst},
        "valid": {"realistic": {"proved": 0.8}, "sparse": {"proved": 0.6}},
    }
    text = findings.describe_hardening({"hardened": hardened})
    assert re.search(f"JSMA 83.0% still alert, and under the worst attack .* {100 * worst:.1f}%.*{expected}", text)

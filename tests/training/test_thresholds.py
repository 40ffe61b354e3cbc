import re

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest, norm

from rnn_adv import Detector, read
from rnn_adv.training.fitting import fit_scorer
from rnn_adv.training.recipes import recipe_for
from rnn_adv.training.thresholds import Calibration, calibrate_on_scores, estimate_unseen_scores


@pytest.mark.parametrize(("record_count", "rate"), [(100, 0.01), (150, 0.03), (1000, 0.01)])
def test_the_expected_false_alarm_rate_is_at_most_the_requested_one(record_count, rate):
    samples = np.random.default_rng(0).random((2000, record_count))
    true_rates = [1 - min(calibrate_on_scores(100 * scores, rate).threshold / 100, 1) for scores in samples]
    assert rate - 1.5 / record_count < np.mean(true_rates) <= rate * 1.03


@pytest.mark.parametrize(("exceedance_count", "record_count"), [(0, 30), (3, 400), (30, 30)])
def test_the_interval_is_clopper_pearsons(exceedance_count, record_count):
    expected = binomtest(exceedance_count, record_count).proportion_ci(0.95, "exact")
    assert Calibration(0.0, record_count, exceedance_count).compute_interval() == pytest.approx(expected, abs=1e-9)


def test_cross_validation_corrects_overfitting_whatever_each_networks_offset():
    """Every network scores unseen records 2 higher than its training records, and has an offset of its own."""
    rng = np.random.default_rng(0)
    folds = [(rng.normal(offset, 1, 4000), rng.normal(offset + 2, 1, 2000)) for offset in (-30, 0, 50)]
    scores = estimate_unseen_scores(rng.normal(7, 1, 6000), folds.__getitem__, 3, 0.05)
    assert calibrate_on_scores(scores, 0.05).threshold == pytest.approx(norm.ppf(0.95, 7 + 2), abs=0.15)


def test_small_data_is_cross_validated_and_its_interval_is_printed(cli, tmp_path):
    rng = np.random.default_rng(0)
    train, test = (pl.DataFrame(rng.lognormal(2, 1, (row_count, 6))) for row_count in (150, 5000))
    train.write_csv(tmp_path / "t.csv")
    result = cli("train", "--benign", tmp_path / "t.csv", "-o", tmp_path / "m", "--false-alarms", "3%")
    low, high = map(float, re.search(r"150 cross-validated .* ([\d.]+)% to ([\d.]+)%", result.out).groups())
    assert low < 100 * Detector.load(tmp_path / "m").detect(test)["alert"].mean() < high < 8


def test_only_the_default_rate_yields_when_few_benign_records_would_cost_most_attacks(caplog):
    """A tenth of the benign records cannot be told from the attacks, which are thirty times as many."""
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(0, 1, 90), rng.uniform(2, 3, 3010)])
    frame = pl.DataFrame({"x": x, "label": ["normal"] * 100 + ["attack"] * 3000})
    default = Detector.train(frame, epochs=2).evaluate(frame)
    assert default["detection"] > 0.9
    assert "enforce a rate with --false-alarms" in caplog.text
    assert Detector.train(frame, epochs=2, false_alarms=0.03).evaluate(frame)["false_alarms"] <= 0.05


def test_hardening_is_skipped_where_it_would_multiply_the_false_alarms(caplog):
    """The classes are separable, but not by a network that its synthetic negatives overwhelm."""
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(0, 1, 100), rng.uniform(1.5, 2, 3000), [1000]])
    frame = pl.DataFrame({"x": x, "y": rng.random(3101), "label": ["normal"] * 100 + ["attack"] * 3001})
    recipe = recipe_for("hardened", epochs=2, contrast_weight=1e6)
    result = fit_scorer(read(frame), recipe)
    assert result.recipe.name == "unhardened"
    assert not result.recipe.is_hardened
    assert "not hardened" in caplog.text
    metrics = Detector(result.scorer).evaluate(frame)
    assert metrics["detection"] > 0.99
    assert metrics["false_alarms"] < 0.09
    assert fit_scorer(read(frame), recipe_for(recipe, false_alarms=0.03)).recipe.is_hardened

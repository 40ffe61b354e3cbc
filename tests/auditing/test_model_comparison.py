import json

import numpy as np
import polars as pl
import pytest

from rnn_adv import Detector, InputError, Threat, audit
from tests.adapters.test_model_files import save_case

# Benign sizes are 0 to 99, and attack sizes 80 to 179, in shuffled order.
SIZES = np.random.default_rng(0).permutation(100)
TABLE = pl.DataFrame({"size": np.r_[SIZES, SIZES + 80], "label": ["normal"] * 100 + ["attack"] * 100})
THREAT = Threat(fields={"size": {"by": 10}})


def score_strictly(table):
    return table["size"] - 94.5


def score_leniently(table):
    return (table["size"] - 150.0) * 3


@pytest.mark.parametrize(("rate", "detection"), [(None, 0.85), (0.1, 0.9)])
def test_models_that_differ_only_in_threshold_are_equal_at_equal_false_alarms(rate, detection):
    result = audit([score_strictly, score_leniently], TABLE, THREAT, false_alarms=rate, curve=False)
    strict, lenient = (result.results["comparison"][name] for name in ("score_strictly", "score_leniently"))
    assert strict == lenient
    assert strict["false_alarms"]["value"] == (rate or 0.05)
    assert [strict[key]["value"] for key in ("clean", "attacked")] == pytest.approx([detection, detection - 0.1])
    center, radius = detection + 1.96**2 / 200, 1.96 * np.sqrt(detection * (1 - detection) / 100 + 1.96**2 / 40_000)
    wilson = np.array([center - radius, center + radius]) / (1 + 1.96**2 / 100)
    assert [strict["clean"]["low"], strict["clean"]["high"]] == pytest.approx(wilson, abs=1e-4)
    assert result.evasions["model"].to_list() == ["score_strictly"] * 10 + ["score_leniently"] * 10


def test_a_comparison_needs_benign_records():
    with pytest.raises(InputError, match="labelled benign"):
        audit({"a": score_strictly, "b": score_leniently}, TABLE.filter(label="attack"), THREAT)


def test_the_command_compares_our_model_with_saved_ones(cli, tmp_path):
    (_, lightgbm, data), (_, xgboost, _) = (save_case(tmp_path, name) for name in ("model.txt", "model.json"))
    Detector.train(data, "standard", epochs=3).save(ours := tmp_path / "ours.model")
    output = tmp_path / "audit"
    outcome = cli("audit", ours, lightgbm, xgboost, data, "--false-alarms", 0.1, "--budget", 1, "-o", output)
    assert outcome.status == 0, outcome.err
    comparison = json.loads((output / "results.json").read_text())["comparison"]
    assert list(comparison) == ["ours.model", "model.txt", "model.json"]
    assert all(0 < row["false_alarms"]["value"] <= 0.1 and row["proved"] for row in comparison.values())
    assert pl.read_csv(output / "verdicts.csv")["model"].value_counts()["count"].to_list() == [20] * 3
    assert all(name in outcome.out and name in (output / "report.html").read_text() for name in comparison)

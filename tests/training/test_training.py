import json
import tomllib

import numpy as np
import polars as pl
import pytest

from rnn_adv import Detector, InputError, Threat, read
from rnn_adv.training.hardening import compute_threat_box
from rnn_adv.training.recipes import RECIPES
from rnn_adv.training.splits import select_held_out, split_records


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_learns_and_is_seeded(recipe, train_frame, new_frame, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        Detector.train(train_frame, recipe, seed=seed, epochs=3).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()
    assert Detector.load(tmp_path / "a").evaluate(new_frame)["accuracy"] > 0.85


def test_early_stopping_returns_the_best_epoch(train_frame):
    stopped = Detector.train(train_frame, "paper", patience=2)
    history = stopped.training["history"]
    assert history["best_epoch"] == 1 + np.argmin(history["loss"]) == len(history["loss"]) - 2
    truncated = Detector.train(train_frame, "paper", epochs=history["best_epoch"])
    assert np.array_equal(stopped.model.packed.weights, truncated.model.packed.weights)


def test_test_rows_change_no_weight_scale_or_threshold(hardened, input_directory, test_frame, tmp_path):
    hardened.evaluate(test_frame.with_columns(src_bytes=10**12, service=pl.lit("gemini")))
    hardened.save(tmp_path / "m")
    assert (tmp_path / "m").read_bytes() == (input_directory / "hardened.model").read_bytes()


def compute_certified_share(detector, frame, threat):
    attacks = detector.read(frame.filter(pl.col("label") != "normal")[:500]).recode_categories(detector.schema)
    box = compute_threat_box(attacks, threat, detector.encoder)
    return np.mean(detector.model.compute_lower_bound(box) > detector.threshold)


def test_hardening_certifies_attacks_at_the_requested_false_alarm_rate(hardened, standard, new_frame):
    hardened_share, standard_share = (
        compute_certified_share(d, new_frame, Threat.sparse()) for d in (hardened, standard)
    )
    assert hardened_share > 0.6 > 0.1 > standard_share
    assert hardened.evaluate(new_frame)["false_alarms"] == pytest.approx(RECIPES["hardened"].false_alarms, abs=0.025)


def test_training_against_a_threat_certifies_more_under_it(cli, hardened, input_directory, new_frame, tmp_path):
    """The default threats leave categories fixed; this one frees all three."""
    path = tmp_path / "categories.toml"
    path.write_text('[fields]\nservice = "free"\nflag = "free"\nprotocol_type = "free"\n')
    result = cli("train", input_directory / "train.csv", "-o", tmp_path / "m", "--threat", path, "--epochs", 6)
    assert result.status == 0
    detector, threat = Detector.load(tmp_path / "m"), Threat.load(path)
    assert detector.training["threat"] == "categories.toml"
    assert (
        compute_certified_share(detector, new_frame, threat)
        > compute_certified_share(hardened, new_frame, threat) + 0.1
    )


def test_training_against_the_one_hot_threat_certifies_more_under_it(standard, train_frame, new_frame):
    threat = Threat.paper(2)
    detector = Detector.train(train_frame, threat=threat, epochs=3, folds=0)
    assert (
        compute_certified_share(detector, new_frame, threat)
        > 0.5
        > compute_certified_share(standard, new_frame, threat)
    )


def test_knots_learn_a_field_with_many_alternating_bands():
    x = np.random.default_rng(0).integers(0, 12, 2000)
    frame = pl.DataFrame({"x": x, "label": np.where(x % 2, "attack", "normal")})
    linear, embedded = (
        Detector.train(frame, "standard", knots=knots, hidden=(3,), epochs=3, rate=0.03, held_out=0).evaluate(frame)[
            "binary_accuracy"
        ]
        for knots in (2, 12)
    )
    assert linear < 0.9 < 0.99 < embedded


def test_values_far_beyond_the_training_range_alert_and_score_higher(site, input_directory):
    flows = site.read(input_directory / "yesterday.log").frame()
    typical = flows.filter(port_class="https", state="closed").sort("orig_ip_bytes").tail(1)
    uploads = pl.concat(
        typical.with_columns(pl.col("orig_ip_bytes", "orig_pkts", "resp_pkts", "resp_ip_bytes") * factor)
        for factor in (1e2, 1e3, 1e4, 1e6)
    )
    results = site.detect(uploads)
    assert results["alert"].all()
    assert np.all(np.diff(results["score"]) > 0)


def test_the_schema_is_saved_when_training_stops(cli, tmp_path):
    pl.DataFrame({"x": range(9), "label": "normal"}).write_csv(tmp_path / "t.csv")
    result = cli("train", tmp_path / "t.csv", "-o", tmp_path / "m", "--save-schema", tmp_path / "s.toml")
    assert result.status == 2
    assert [field["name"] for field in tomllib.loads((tmp_path / "s.toml").read_text())["fields"]] == ["x"]
    assert not (tmp_path / "m").exists()


def test_normal_traffic_alone_finds_attacks(train_frame, new_frame):
    detector = Detector.train(train_frame.filter(label="normal").drop("label"), benign=True, false_alarms=0.05)
    figures = detector.evaluate(new_frame)
    assert detector.classes == ("Normal", "Anomaly")
    assert figures["auc"] > 0.95
    assert figures["false_alarms"] == pytest.approx(0.05, abs=0.035)
    assert figures["accuracy"] is None


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame({"x": [1, 2], "label": ["normal", "attack"]}),
        pl.DataFrame({"x": [7] * 90, "label": ["normal", "attack", "attack"] * 30}),
        pl.DataFrame({"x": [1e300, -1e300, 0, 1e-300] * 9, "label": ["normal", "dos", "dos", "attack"] * 9}),
        pl.DataFrame({"kind": ["a", "b", "c"] * 9, "label": ["normal", "normal", "dos"] * 9}),
    ],
    ids=["two rows", "constant", "huge", "no numbers"],
)
def test_degenerate_data_gives_no_nan_and_no_detector_that_always_alerts(frame):
    results = Detector.train(frame, epochs=2).detect(frame)
    assert results["score"].is_finite().all()
    assert not results.filter(frame["label"] == "normal")["alert"].any()


def test_six_layers_train(train_frame, new_frame):
    shallow, deep = (
        Detector.train(train_frame, "standard", hidden=(64, *[32] * more)).evaluate(new_frame)["accuracy"]
        for more in (1, 5)
    )
    assert min(deep, shallow) > 0.96


def test_duplicates_stay_on_one_side_and_every_class_on_both(train_frame):
    train, test = split_records(read(pl.concat([train_frame, train_frame[:2000]])))
    assert len(test) == pytest.approx(1200, rel=0.1)
    assert train.classes == test.classes
    assert train.frame().join(test.frame(), on=train.schema.names, how="semi").is_empty()
    assert not select_held_out(np.ones((9, 2)), np.zeros(9), 0.9, 0).any()


def test_evaluating_on_training_rows_warns(cli, input_directory, tmp_path):
    model, held_out_path = tmp_path / "m", tmp_path / "held_out_path.csv"
    assert (
        cli(
            "train",
            input_directory / "train.csv",
            "-o",
            model,
            "--epochs",
            1,
            "--hold-out",
            held_out_path,
            "--false-alarms",
            "5%",
        ).status
        == 0
    )
    assert Detector.load(model).training["recipe"]["false_alarms"] == 0.05
    assert "warning" not in cli("evaluate", model, held_out_path).err.replace("warning: service", "")
    result = cli("evaluate", model, input_directory / "train.csv", "--json")
    assert "also occur in the training data" in result.err
    assert json.loads(result.out)["also_in_training"] == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"false_alarms": 3}, "between 0 and 1"),
        ({"recipe": "hardened", "optimizer": "pso"}, "--start MODEL"),
        ({"objective": "macro-f1"}, "no gradient"),
        ({"hidden": (9000, 9000)}, "limit"),
        ({"knots": 1}, "2 to 32"),
        ({"recipe": "standard", "threat": "sparse"}, "needs the recipe hardened"),
        ({"benign": True, "threat": "sparse"}, "needs attack records"),
        ({"epoch": 2}, "did you mean 'epochs'"),
    ],
)
def test_invalid_settings_are_refused(options, message, train_frame):
    with pytest.raises(InputError, match=message):
        Detector.train(train_frame, **options)


@pytest.mark.parametrize(("unnamed", "classes"), [(3, ("normal", "dos")), (30, ("normal", "dos", "Attack"))])
def test_attacks_of_no_named_class_get_their_own_once_they_are_the_majority(unnamed, classes):
    labels = ["normal"] * 20 + ["dos"] * 10 + ["malicious"] * unnamed
    frame = pl.DataFrame({"x": np.random.default_rng(0).random(len(labels)), "label": labels})
    assert Detector.train(frame, "standard", epochs=1).classes == classes

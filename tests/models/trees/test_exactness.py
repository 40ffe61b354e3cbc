"""The tree verifier against two independent references: enumeration, and a mixed-integer program."""

from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import ensemble, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

from rnn_adv import Detector, Encoder, Threat, audit, read
from rnn_adv.models.trees.ensemble import convert_thresholds
from rnn_adv.schema import Count, Field, Records, Schema
from tests.support.threat_cases import TINY, draw_threats, enumerate_tiny_records, find_reachable
from tests.support.tree_milp import solve_sparse_evasion

GRID = enumerate_tiny_records()
LIGHTGBM = {"n_estimators": 6, "num_leaves": 6, "min_child_samples": 2, "min_data_per_group": 2, "verbose": -1}


def create_one_hot(columns, **options):
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    return make_column_transformer((encoder, columns), **{"remainder": "passthrough", **options})


# Factories by name. "bytes" is numeric, so encoding it as a category tests splits that are not monotone.
MODELS = {
    "lightgbm": lambda: lightgbm.LGBMClassifier(**LIGHTGBM, learning_rate=0.7, cat_smooth=1, n_jobs=1),
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=5, max_depth=3, enable_categorical=True, n_jobs=1),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=4, min_samples_leaf=2, learning_rate=0.7),
    "forest": lambda: make_pipeline(create_one_hot(["port", "bytes"]), ensemble.RandomForestClassifier(4)),
    "tree": lambda: make_pipeline(create_one_hot(["port"]), DecisionTreeClassifier(max_depth=5)),
    "scaled boosting": lambda: make_pipeline(
        create_one_hot(["port"], remainder=preprocessing.StandardScaler()),
        ensemble.GradientBoostingClassifier(n_estimators=4, learning_rate=0.7),
    ),
    "sparse xgboost": lambda: make_pipeline(
        create_one_hot(["port"], sparse_threshold=1), xgboost.XGBClassifier(n_estimators=4, max_depth=3, n_jobs=1)
    ),
    "isolation": lambda: make_pipeline(
        create_one_hot(["port"]), ensemble.IsolationForest(n_estimators=4, contamination=0.4)
    ),
}


def create_frame(values, categorical_columns=()):
    frame = pd.DataFrame(values, columns=TINY.names).assign(port=np.array(["a", "b", "c"])[values[:, 2].astype(int)])
    return frame.astype({name: int for name in categorical_columns if name != "port"}).astype(
        dict.fromkeys(categorical_columns, "category")
    )


def fit_random_model(name, seed):
    """Return a model of random labels, its options for `audit`, and whether it alerts on each point of the grid."""
    rng, model = np.random.default_rng(seed), MODELS[name]()
    final = model[-1] if hasattr(model, "steps") else model
    final.set_params(random_state=seed)
    frame = create_frame(GRID, () if final is not model else ("port", "packets")[: 1 + seed % 2])
    rows, class_count = rng.integers(0, len(GRID), 80), 2 + seed // 2 % 2
    noisy = GRID[rows] / GRID.std(0) @ rng.normal(size=(6, class_count)) + rng.normal(size=(80, class_count))
    codes = np.r_[:class_count, (noisy - noisy.mean(0)).argmax(1)[class_count:]]
    # With text labels the benign class sorts last, so a tie is an alert; with codes it sorts first.
    uses_text = "xgboost" not in name and seed % 3 == 0
    predicted = model.fit(frame.iloc[rows], np.array(TINY.classes)[codes] if uses_text else codes).predict(frame)
    benign = 1 if name == "isolation" else "Normal" if uses_text else 0
    return model, predicted != benign


def assert_verdicts_equal_enumeration(detector, alerts, threat, seed, goal):
    rng = np.random.default_rng(seed)
    rows, seeks_alerts = rng.integers(0, len(GRID), 12), goal == "false-alarms"
    labels = ("Normal",) * 3 if seeks_alerts else ("Flood", "Scan", "attack")
    records = Records(TINY, GRID[rows], rows + 1, rng.integers(0, 3, 12), labels)
    result = audit(detector, records, threat, goal=goal, curve=False, attacks=[])
    meets_goal = alerts == seeks_alerts
    is_reachable = (find_reachable(records, threat, detector.encoder) & meets_goal).any(1)
    expected = np.select([meets_goal[rows], is_reachable], list(result.results["verdicts"])[:2], "certified")
    assert result.verdicts["verdict"].to_list() == expected.tolist(), result.results["no_proof_reason"]


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=settings().max_examples // 10)
@given(draw_threats(), draw_threats(), st.integers(0, 9999))
def test_verdicts_equal_enumeration(name, evasion_threat, false_alarm_threat, seed):
    model, alerts = fit_random_model(name, seed)
    detector = Detector.wrap(model, Records(TINY, GRID, np.arange(len(GRID))))
    assert_verdicts_equal_enumeration(detector, alerts, evasion_threat, seed, "evasion")
    assert_verdicts_equal_enumeration(detector, alerts, false_alarm_threat, seed, "false-alarms")


@settings(max_examples=settings().max_examples // 4)
@given(draw_threats(), st.integers(0, 9999), st.floats(0.1, 0.9))
def test_verdicts_equal_enumeration_on_encoded_inputs_at_any_threshold(threat, seed, threshold):
    records, rng = Records(TINY, GRID, np.arange(len(GRID))), np.random.default_rng(seed)
    encoder = Encoder.fit(records, "quantile")
    x, rows = encoder.encode(records), rng.integers(0, len(GRID), 60)
    model = [ensemble.ExtraTreesClassifier(3, max_depth=4, random_state=seed), MODELS["xgboost"]()][seed % 2]
    probabilities = model.fit(x[rows], np.arange(60) % 2).predict_proba(x)[:, 1].astype(float)
    threshold += 1e-4 * np.isclose(probabilities, threshold).any()
    detector = Detector.wrap(model, records, encoder=encoder, threshold=threshold)
    assert_verdicts_equal_enumeration(detector, probabilities > threshold, threat, seed, "evasion")


@pytest.mark.parametrize(
    "model",
    [
        lightgbm.LGBMClassifier(**LIGHTGBM, learning_rate=1, n_jobs=1),
        lightgbm.LGBMClassifier(**LIGHTGBM, learning_rate=1, zero_as_missing=True, n_jobs=1),
        xgboost.XGBClassifier(n_estimators=5, n_jobs=1),
        ensemble.RandomForestClassifier(3, random_state=0),
    ],
    ids=["lightgbm", "zero as missing", "xgboost", "forest"],
)
def test_missing_values_follow_their_default_direction(model):
    grid = pd.DataFrame([(a, b) for a in [np.nan, *range(6)] for b in [np.nan, *range(6)]], columns=["a", "b"])
    labels = (grid.fillna({"a": 4, "b": 3}).sum(axis=1) > 5).astype(int)
    alerts = model.fit(pd.concat([grid] * 3), pd.concat([labels] * 3)).predict(grid).reshape(7, 7) == 1
    result = audit(model, grid.assign(label=1), Threat(fields={"a": {"max": 2}, "b": {"min": 4}}, budget=1), attacks=[])
    # A missing cell is the lowest value of its field: `a` may fall to it, and `b` may only leave it.
    expected = [
        "missed" if not alerts[a, b]
        else "certified" if alerts[: max(a, 3) + 1, b].all() and alerts[a, min(b, 5) :].all()
        else "evaded"
        for a in range(7) for b in range(7)
    ]  # fmt: skip
    assert result.verdicts["verdict"].to_list() == expected
    assert len(set(expected)) > 1


@given(st.floats(-1e30, 1e30), st.booleans())
def test_a_converted_threshold_is_the_last_value_that_passes_in_float32(threshold, is_strict):
    (last,) = convert_thresholds(np.array([threshold]), is_strict, np.float32)
    below, above = (float(np.float32(value)) for value in (last, np.nextafter(last, np.inf)))
    assert (below < threshold <= above) if is_strict else (below <= threshold < above)


def test_verdicts_on_a_hardened_lightgbm_equal_a_milp(train_frame):
    records, rng = read(train_frame), np.random.default_rng(0)
    encoder = Encoder.fit(records, "minmax")
    numeric = np.flatnonzero(~records.schema.is_category)
    attacked = np.tile(records.values[records.is_attack][:, numeric], (3, 1))
    donors = rng.choice(records.values[~records.is_attack][:, numeric], len(attacked))
    for columns in rng.integers(0, len(numeric), (6, len(attacked))):
        attacked[np.arange(len(attacked)), columns] = donors[np.arange(len(attacked)), columns]
    names = [records.schema.names[column] for column in numeric]
    frame = pd.DataFrame(np.vstack([records.values[:, numeric], attacked]), columns=names)
    model = lightgbm.LGBMClassifier(n_estimators=25, num_leaves=12, learning_rate=0.2, verbose=-1, n_jobs=1)
    model.fit(frame, np.r_[records.is_attack, np.ones(len(attacked))].astype(int))
    sample = replace(records[records.is_attack][:8], details=None)
    verdicts = audit(model, sample, "sparse", 3, attacks=[]).verdicts
    fields = [encoder.schema.fields[column] for column in numeric]
    for row, values in zip(verdicts.iter_rows(named=True), sample.values[:, numeric], strict=True):
        smallest_budget = solve_sparse_evasion(model.booster_, fields, values)
        if smallest_budget is None or smallest_budget > 3:
            assert row["verdict"] == "certified"
        else:
            assert (row["evaded_at_budget"] or "0") == str(smallest_budget)
    assert {"evaded", "certified"} <= set(verdicts["verdict"])


def test_a_formula_that_uses_a_field_twice_does_not_stall_the_search():
    """`rest` is 0 for every whole `size`, but interval arithmetic shows that only one value at a time."""
    names = ("size", "delay", "other", "rest")
    schema = Schema(name="twice", fields=(Count("size", high=1500), *map(Field, names[1:])), open_labels=True)
    values = np.random.default_rng(0).integers(0, 9, (200, 4)).astype(float)
    model = DecisionTreeClassifier().fit(pd.DataFrame(values, columns=names), values[:, 3] < 4)
    threat = Threat(
        fields=dict.fromkeys(names[:3], "raise"),
        derived={"rest": "(size - floor(size)) * (1000 + delay)"},
        relations=["other <= 1e9"],
    )
    records = Records(schema, np.array([[1.0, 1, 1, 0]]), np.ones(1, int), np.zeros(1, int), ("attack",))
    assert audit(model, records, threat, curve=False, time_limit=0).verdicts["verdict"].to_list() == ["certified"]

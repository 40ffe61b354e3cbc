"""One contract for every kind of model: the audit's decisions are the model's own, on any sample."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import ensemble, linear_model, svm
from sklearn.compose import make_column_transformer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, TunedThresholdClassifierCV
from sklearn.neighbors import LocalOutlierFactor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from rnn_adv import Detector, Encoder, Search, audit, read

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

NUMERIC = ["sent bytes", "rate", "ttl", "constant"]


def simulate_table(row_count, seed):
    rng = np.random.default_rng(seed)
    is_attack = np.arange(row_count) % 2 == 1
    columns = {
        "sent bytes": rng.poisson(np.where(is_attack, 14, 6)),
        "rate": np.round(rng.beta(2 + 3 * is_attack, 4), 2),
        "ttl": np.where(rng.random(row_count) < 0.2 + 0.5 * is_attack, 8, rng.choice([2, 4], row_count)),
        "constant": 0,
        "proto": np.where(rng.random(row_count) < 0.2 + 0.5 * is_attack, "UDP", rng.choice(["tcp", "gre"], row_count)),
        "label": np.where(is_attack, "attack", "normal"),
    }
    return pd.DataFrame(columns)


TRAIN, TEST = simulate_table(300, 0), simulate_table(40, 1)
IS_ATTACK = (TRAIN["label"] == "attack").astype(int)


@dataclass
class Case:
    model: Any
    predict_alerts: Callable[[pd.DataFrame], Any]  # by the model's own methods
    has_proofs: bool = False
    columns: list[str] = field(default_factory=lambda: [*NUMERIC, "proto"])
    options: dict[str, Any] = field(default_factory=dict)


def to_categoricals(frame, columns=("proto",)):
    typed = {name: frame[name].astype("category").cat.set_categories(np.unique(TRAIN[name])) for name in columns}
    return frame[[*NUMERIC, "proto"]].assign(**typed)


def to_matrix(frame):
    return frame[NUMERIC].to_numpy(float)


def fit_on_frame(model, prepare=lambda frame: frame[[*NUMERIC, "proto"]], has_proofs=True, labels=TRAIN["label"]):
    model.fit(prepare(TRAIN), labels)
    return Case(model, lambda frame: np.isin(model.predict(prepare(frame)), ["attack", "1"]), has_proofs)


def fit_booster(model, columns=("proto",)):
    model.fit(to_categoricals(TRAIN, columns), IS_ATTACK)
    return Case(model, lambda frame: model.predict(to_categoricals(frame, columns)) == 1, True)


def fit_native_booster(library):
    model = fit_booster(create_lightgbm() if library is lightgbm else create_xgboost()).model
    booster = model.booster_ if library is lightgbm else model.get_booster()
    return Case(
        booster, lambda f: model.predict_proba(to_categoricals(f))[:, 1] > 0.4, True, options={"threshold": 0.4}
    )


def fit_on_matrix(model, has_proofs=False):
    model.fit(to_matrix(TRAIN), TRAIN["label"].to_numpy(object))
    return Case(model, lambda frame: model.predict(to_matrix(frame)) == "attack", has_proofs, NUMERIC)


def fit_outlier_detector(model, has_proofs=False):
    model.fit(to_matrix(TRAIN[IS_ATTACK == 0]))
    return Case(model, lambda frame: model.predict(to_matrix(frame)) == -1, has_proofs, NUMERIC)


def fit_on_encoded(model, has_proofs=False):
    encoder = Encoder.fit(read(TRAIN))
    model.fit(encoder.encode(read(TRAIN)), IS_ATTACK)

    def predict_alerts(frame):
        return model.predict(encoder.encode(read(frame, encoder.schema, labelled=False))) == 1

    return Case(model, predict_alerts, has_proofs, options={"encoder": encoder})


def build_onnx_classifier(batch_size, has_zip_map):
    """Return a linear classifier as sklearn-onnx writes it, with `attack` as its first class."""
    helper = pytest.importorskip("onnx").helper
    pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    linear = fit_on_matrix(linear_model.LogisticRegression())
    weights, bias, labels = linear.model.coef_[0], linear.model.intercept_[0], ["attack", "normal"]
    make_node = partial(helper.make_node, domain="ai.onnx.ml", classlabels_strings=labels)
    parameters = {"coefficients": [*-weights, *weights], "intercepts": [-bias, bias], "post_transform": "LOGISTIC"}
    nodes = [make_node("LinearClassifier", ["x"], ["label", "scores"], **parameters)]
    scores = helper.make_tensor_value_info("scores", 1, [batch_size, 2])
    if has_zip_map:
        nodes.append(make_node("ZipMap", ["scores"], ["maps"]))
        map_type = helper.make_map_type_proto(8, helper.make_tensor_type_proto(1, []))
        scores = helper.make_value_info("maps", helper.make_sequence_type_proto(map_type))
    inputs = [helper.make_tensor_value_info("x", 1, [batch_size, len(NUMERIC)])]
    graph = helper.make_graph(
        nodes, "linear", inputs, [helper.make_tensor_value_info("label", 8, [batch_size]), scores]
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    return Case(helper.make_model(graph, opset_imports=opsets, ir_version=8), linear.predict_alerts, columns=NUMERIC)


def build_torch_module():
    torch = pytest.importorskip("torch", reason="PyTorch is an extra")
    layer = torch.nn.Linear(4, 1)
    with torch.no_grad():
        layer.weight[:], layer.bias[:] = torch.tensor([0.05, 0.0, 0.0, 0.0]), -0.49  # logits of attacks lie in [0, 1]
    return Case(layer, lambda frame: frame["sent bytes"] >= 10, columns=NUMERIC)


def apply_rule(frame):
    return (frame["sent bytes"] > 9) & (frame["rate"] > 0.2)


def create_lightgbm():
    return lightgbm.LGBMClassifier(n_estimators=8, learning_rate=0.4, min_data_per_group=5, verbose=-1, n_jobs=1)


def create_xgboost():
    return xgboost.XGBClassifier(n_estimators=5, max_depth=3, enable_categorical=True, n_jobs=1)


def create_forest():
    one_hot = make_column_transformer((OneHotEncoder(), ["proto"]), remainder="passthrough")
    return make_pipeline(one_hot, ensemble.RandomForestClassifier(2, random_state=0))  # two trees often tie


CASES = {
    "function": lambda: Case(apply_rule, apply_rule),
    "forest with ties": lambda: fit_on_frame(create_forest()),
    "fixed threshold": lambda: fit_on_frame(
        FixedThresholdClassifier(create_forest(), threshold=1.0, pos_label="attack")
    ),
    "tuned threshold": lambda: fit_on_matrix(
        TunedThresholdClassifierCV(linear_model.LogisticRegression(class_weight={"attack": 9, "normal": 1}), cv=2)
    ),
    "histogram boosting": lambda: fit_on_frame(ensemble.HistGradientBoostingClassifier(max_iter=9), to_categoricals),
    "lightgbm": lambda: fit_booster(create_lightgbm()),
    "lightgbm booster": lambda: fit_native_booster(lightgbm),
    "lightgbm, integer categories": lambda: fit_booster(create_lightgbm(), ("ttl", "proto")),
    "lightgbm in a search": lambda: fit_booster(GridSearchCV(create_lightgbm(), {"num_leaves": [4]}, cv=2)),
    "xgboost": lambda: fit_booster(create_xgboost()),
    "xgboost booster": lambda: fit_native_booster(xgboost),
    "xgboost in a pipeline, integer categories": lambda: fit_booster(make_pipeline(create_xgboost()), ("ttl", "proto")),
    "isolation forest": lambda: fit_outlier_detector(ensemble.IsolationForest(n_estimators=5, random_state=0), True),
    "local outlier factor": lambda: fit_outlier_detector(LocalOutlierFactor(novelty=True)),
    "one-class svm": lambda: fit_outlier_detector(svm.OneClassSVM(nu=0.1)),
    "ridge": lambda: fit_on_matrix(linear_model.RidgeClassifier()),
    "forest of a matrix": lambda: fit_on_matrix(ensemble.ExtraTreesClassifier(3, random_state=0), True),
    "encoded mlp": lambda: fit_on_encoded(MLPClassifier((8,), max_iter=30, learning_rate_init=0.05, random_state=0)),
    "encoded boosting": lambda: fit_on_encoded(ensemble.GradientBoostingClassifier(n_estimators=9), True),
    "onnx with zipmap": lambda: build_onnx_classifier(None, True),
    "onnx with batch size 1": lambda: build_onnx_classifier(1, False),
    "pytorch": build_torch_module,
}


@cache
def get_case(name):
    return CASES[name]()


@pytest.mark.parametrize("sample", ["mixed", "attacks only", "benign only", "single record"])
@pytest.mark.parametrize("name", CASES)
def test_the_audit_follows_the_models_own_decisions(name, sample):
    case, is_attack = get_case(name), (TEST["label"] == "attack").to_numpy()
    all_alerts = np.asarray(case.predict_alerts(TEST))
    is_first_detection = np.arange(len(TEST)) == np.argmax(is_attack & all_alerts)
    is_included = {"attacks only": is_attack, "benign only": ~is_attack, "single record": is_first_detection}
    is_included = is_included.get(sample, np.ones(len(TEST), bool))
    frame, seeks_alerts = TEST[is_included][[*case.columns, "label"]], sample == "benign only"

    goal, attacks = "false-alarms" if seeks_alerts else "evasion", [] if case.has_proofs else [Search(effort=0)]
    result = audit(case.model, frame, budget=2, goal=goal, curve=False, attacks=attacks, **case.options)
    is_correct = all_alerts[is_included & (is_attack != seeks_alerts)] != seeks_alerts
    assert (~result.verdicts["verdict"].is_in(["missed", "alerted"])).to_list() == is_correct.tolist()
    assert result.results["false_alarms"] == (
        np.mean(all_alerts[~is_attack]) if sample in ("mixed", "benign only") else None
    )
    changed = pd.DataFrame(result.evasions.to_dict(as_series=False))
    assert len(changed) > 0
    assert np.all(np.asarray(case.predict_alerts(changed)) == seeks_alerts)
    assert (result.results["proved"] is not None) == case.has_proofs, result.results["no_proof_reason"]
    assert not (case.has_proofs and result.results["verdicts"]["undecided"])


def test_our_own_onnx_export_keeps_its_threshold_and_classes(hardened, test_frame, tmp_path):
    runtime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    scores = np.unique(hardened.detect(test_frame)["score"])
    detector = Detector(replace(hardened.scorer, threshold=float(scores[len(scores) // 4 :][:2].mean())))
    detector.export(path := tmp_path / "export.onnx")
    for model in (path, runtime.InferenceSession(path)):
        assert (
            Detector.wrap(model, test_frame)
            .detect(test_frame)["prediction"]
            .equals(detector.detect(test_frame)["prediction"])
        )

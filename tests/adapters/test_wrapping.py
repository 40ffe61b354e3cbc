"""Wrapping: inputs, classes, thresholds and refusals. test_contract.py covers every kind of model."""

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from sklearn.decomposition import PCA
from sklearn.ensemble import AdaBoostClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import LocalOutlierFactor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler
from sklearn.tree import DecisionTreeClassifier

from rnn_adv import Detector, InputError, Threat, attack, audit
from rnn_adv.models.trees import ensemble as tree_ensemble
from rnn_adv.threats.validator import find_schema_violations
from tests.support.networks import estimate_gradient

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def as_pandas(frame):
    return pd.DataFrame(frame.to_dict(as_series=False))


def test_a_function_gets_the_kind_of_frame_that_was_given(test_frame):
    table, kinds = as_pandas(test_frame[:60]), set()

    def rule(frame):
        kinds.add(type(frame))
        return np.array(frame["serror_rate"]) * 0.8

    result = audit(rule, table, curve=False)
    assert kinds == {pd.DataFrame}
    assert table.equals(as_pandas(test_frame[:60]))
    assert set(result.results["fields"]) == {"serror_rate"}
    assert find_schema_violations(Detector.wrap(rule, table).read(result.evasions)) == {}


def test_a_function_is_refused_by_gradient_attacks_by_name(test_frame):
    with pytest.raises(InputError, match=r"PGD needs gradients.*'search'"):
        attack(Detector.wrap(lambda table: table["serror_rate"], test_frame), test_frame, "pgd")


def test_a_benign_output_that_is_not_first_is_not_guessed(standard, train_frame):
    x, codes = standard.encode(train_frame), (train_frame["label"] == "normal").cast(int)
    model = LogisticRegression().fit(x, codes)
    with pytest.raises(InputError, match="benign="):
        Detector.wrap(model, train_frame, encoder=standard.encoder)
    figures = Detector.wrap(model, train_frame, encoder=standard.encoder, benign=1, false_alarms=0.02).evaluate(
        train_frame
    )
    assert 0.019 < figures["false_alarms"] <= 0.02
    assert figures["detection"] > 0.9


@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic"])
def test_mlp_gradients_match_finite_differences(activation, standard, train_frame):
    x = standard.encode(train_frame).astype(float)
    model = MLPClassifier((8, 6), activation=activation, max_iter=20, random_state=0).fit(x, train_frame["label"])
    wrapped = Detector.wrap(model, train_frame, encoder=standard.encoder, benign="normal").model
    logits, pullback = wrapped.linearize(x[:1])
    logit_gradient = np.random.default_rng(0).normal(size=logits.shape)
    np.testing.assert_allclose(
        pullback(logit_gradient),
        estimate_gradient(lambda point: np.sum(wrapped.logits(point) * logit_gradient), x[:1]),
        atol=1e-4,
    )


@pytest.mark.parametrize("ending", ["logits", "probability"])
def test_a_pytorch_module_of_raw_fields_is_attacked_through_its_gradients(ending):
    torch = pytest.importorskip("torch", reason="PyTorch is an extra")
    layer = torch.nn.Linear(2, 2 if ending == "logits" else 1)
    with torch.no_grad():
        layer.weight[:], layer.bias[:] = 0, 0
        layer.weight[-1], layer.bias[-1] = torch.tensor([0.01, -3.0]), -2
    module = torch.nn.Sequential(torch.nn.Dropout(), layer, *[torch.nn.Sigmoid()] * (ending == "probability"))
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"bytes": rng.integers(0, 900, 99), "share": rng.random(99)})
    frame = frame.with_columns(label=(pl.col("bytes") / 100 - 3 * pl.col("share") > 2).cast(int))
    table = attack(Detector.wrap(module, frame), frame, "deepfool", "sparse").filter(label="1")
    assert set(table["status"]) == {"success"}
    assert (table["bytes"] / 100 - 3 * table["share"]).max() <= 2 + 1e-5
    assert module.training
    assert layer.weight.grad is None


def test_pairwise_jsma_moves_a_model_with_one_output(standard, test_frame):
    model = LogisticRegression().fit(standard.encode(test_frame), test_frame["label"] != "normal")
    table = attack(Detector.wrap(model, test_frame, encoder=standard.encoder), test_frame, "jsma", "paper")
    assert (table["status"] == "success").sum() > (table["status"] == "failed").sum()


@pytest.mark.parametrize("as_frame", [pd.DataFrame, pl.DataFrame])
def test_a_model_gets_missing_cells_flags_and_names_as_they_were(as_frame):
    rows = np.arange(60)
    columns = {
        " Round Trip": [None if n % 3 else n % 7 for n in rows],
        "kind": [None if n % 2 else "web" for n in rows],
    }
    frame = as_frame(columns | {"flagged": rows % 5 == 0})

    def rule(table):
        table = pd.DataFrame(table.to_dict(as_series=False)) if isinstance(table, pl.DataFrame) else table
        return 0.9 * (table[" Round Trip"].isna() & table["kind"].isna() & ~table["flagged"])

    assert np.array_equal(Detector.wrap(rule, frame).detect(frame)["alert"], rule(frame) > 0)
    assert audit(rule, frame, curve=False).results["records"] == np.count_nonzero(rule(frame))


def test_a_model_that_reading_would_change_is_refused():
    frame = pd.DataFrame({"method": ["get", "GET", "POST"] * 20})
    with pytest.raises(InputError, match="differ in case"):
        audit(lambda table: 0.9 * (table["method"] == "get"), frame)


def test_accuracy_on_attack_types_is_that_of_their_classes(standard, train_frame):
    types, codes = np.unique(train_frame["label"].to_numpy(), return_inverse=True)
    x = standard.encode(train_frame)
    model = xgboost.XGBClassifier(n_estimators=2, max_depth=3, n_jobs=1).fit(x, codes)
    classes = np.array([standard.schema.resolve_class(name) for name in types])
    figures = Detector.wrap(model, train_frame, encoder=standard.encoder, classes=types).evaluate(train_frame)
    assert figures["accuracy"] == np.mean(classes[model.predict(x)] == classes[codes]) > 0.8


@pytest.mark.parametrize("names_columns", [True, False])
def test_columns_outside_the_schema_pass_through_and_stay_fixed(names_columns, test_frame):
    frame = as_pandas(test_frame[:80].with_columns(ttl=pl.when(pl.col("label") == "normal").then(64).otherwise(255)))
    tree = DecisionTreeClassifier().fit(frame[["src_bytes", "ttl"]], frame["label"] != "normal")
    result = audit(tree if names_columns else lambda table: table["ttl"] > 100, frame, "sparse", curve=False)
    assert set(result.verdicts["verdict"]) == {"certified" if names_columns else "undecided"}
    assert "ttl" in result.results["coverage"]["fixed"]
    assert len(audit(tree, frame, Threat(fields={"ttl": "lower"}), curve=False).evasions) == len(result.verdicts)


class StrictClassifier(LogisticRegression):
    def predict(self, x):
        return (self.predict_proba(x)[:, 1] > 0.2).astype(int)


def test_a_hidden_decision_rule_stops_the_audit():
    frame = pl.DataFrame({"size": np.linspace(0, 10, 41) ** 1.1, "label": np.arange(41) // 21})
    model = StrictClassifier().fit(frame["size"].to_numpy()[:, None], frame["label"])
    # On clear cases both rules agree, and only the evasions that the audit finds reveal the difference.
    for sample in (frame, frame[[0, 1, 39, 40]]):
        with pytest.raises(InputError, match=r"predict disagrees with its scores.*threshold="):
            audit(model, sample, curve=False)
    alerts = Detector.wrap(model, frame, threshold=0.2).detect(frame)["alert"]
    assert alerts.to_list() == (model.predict(frame["size"].to_numpy()[:, None]) == 1).tolist()


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (make_pipeline(PCA(), DecisionTreeClassifier()), "PCA is not known to be monotone"),
        (make_pipeline(FunctionTransformer(np.sin), DecisionTreeClassifier()), "not known to be monotone"),
        (make_pipeline(MinMaxScaler(), SimpleImputer(missing_values=0), DecisionTreeClassifier()), "rescaled"),
        (make_pipeline(FunctionTransformer(np.log1p), SimpleImputer(), DecisionTreeClassifier()), "domain of log1p"),
        (AdaBoostClassifier(n_estimators=2), "not a tree ensemble that Treelite imports"),
        (lightgbm.LGBMClassifier(n_estimators=3, linear_tree=True, verbose=-1, n_jobs=1), "linear models"),
        (xgboost.XGBClassifier(n_estimators=2, missing=3, n_jobs=1), "reads 3 as a missing value"),
    ],
    ids=[
        "mixing step",
        "periodic step",
        "imputed after scaling",
        "NaN hidden by imputing",
        "adaboost",
        "linear leaves",
        "missing marker",
    ],
)
def test_a_model_that_cannot_be_imported_exactly_gets_a_reason_and_no_proof(model, reason):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 9, (100, 2)), columns=["a", "b"]) - [0, 0.5]
    labels = (frame["a"] > 4).astype(int)
    result = audit(model.fit(frame, labels), frame.assign(label=labels)[:9], Threat(fields={"b": "raise"}), attacks=[])
    assert reason in result.results["no_proof_reason"]
    assert reason in repr(result)
    assert result.results["proved"] is None
    assert "certified" not in result.verdicts["verdict"]


def test_an_import_that_differs_from_the_model_gives_no_proof(monkeypatch):
    frame = pd.DataFrame({"a": np.random.default_rng(0).integers(0, 9, 100)})
    model = xgboost.XGBClassifier(n_estimators=2, n_jobs=1).fit(frame, frame["a"] > 4)
    monkeypatch.setattr(tree_ensemble, "convert_thresholds", lambda thresholds, *_: thresholds)  # <= in place of <
    assert "import differs" in audit(model, frame.assign(label=1), attacks=[]).results["no_proof_reason"]


def test_unusable_models_are_refused_with_the_cause(test_frame):
    x = test_frame["src_bytes", "count"]
    with pytest.raises(InputError, match="novelty=True"):
        audit(LocalOutlierFactor().fit(x.to_numpy()), x)
    with pytest.raises(InputError, match="takes 1 columns, but the records have 2"):
        audit(DecisionTreeClassifier().fit([[0], [1]], [0, 1]), x)
    with pytest.raises(InputError, match="which class of the model is benign"):
        audit(DecisionTreeClassifier().fit([[0, 0], [1, 1]], ["good", "bad"]), x)
    with pytest.raises(InputError, match=r"the model raised .*absent"):
        audit(lambda table: table["absent"], x)

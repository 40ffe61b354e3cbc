"""Saved models on the command line."""

import copy
import json
import pickle
import shlex
import sys

import pandas as pd
import polars as pl
import pytest
import skops.io
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from tests.adapters.test_contract import TEST, get_case

SAVERS = {
    "model.txt": ("lightgbm, integer categories", lambda model, path: model.booster_.save_model(path)),
    "model.json": ("xgboost", lambda model, path: model.save_model(path)),
    "model.ubj": ("xgboost", lambda model, path: model.save_model(path)),
    "forest.skops": ("forest with ties", skops.io.dump),
    "lightgbm.skops": ("lightgbm in a search", skops.io.dump),
    "histogram.skops": ("histogram boosting", skops.io.dump),
    "model.onnx": ("onnx with zipmap", lambda model, path: path.write_bytes(model.SerializeToString())),
}


def save_case(directory, file_name):
    """Return the case, and the paths of its model and its data."""
    name, save_model = SAVERS[file_name]
    case = get_case(name)
    save_model(case.model, directory / file_name)
    TEST[[*case.columns, "label"]].to_csv(directory / "data.csv", index=False)
    return case, directory / file_name, directory / "data.csv"


@pytest.mark.parametrize("file_name", SAVERS)
def test_a_saved_model_is_audited_with_its_own_decisions(cli, tmp_path, file_name):
    case, model, data = save_case(tmp_path, file_name)
    outcome = cli("audit", model.rename(tmp_path / "renamed"), data, "--budget", 1, "-o", tmp_path / "audit")
    assert outcome.status == 0, outcome.err
    results = json.loads((tmp_path / "audit" / "results.json").read_text())
    assert results["attacked"][0] == case.predict_alerts(TEST[TEST["label"] == "attack"]).mean()
    assert (results["proved"] is not None) == case.has_proofs
    evasions = pd.read_csv(tmp_path / "audit" / "evasions.csv")
    assert len(evasions) > 0
    assert not case.predict_alerts(evasions).any()


@pytest.mark.parametrize("file_name", ["model.txt", "model.json", "forest.skops", "model.onnx"])
def test_a_truncated_model_is_refused_by_name(cli, tmp_path, file_name):
    _, model, data = save_case(tmp_path, file_name)
    model.write_bytes(model.read_bytes()[: model.stat().st_size // 3])
    cli("audit", model, data, "-o", tmp_path / "audit").assert_refused(file_name)


class MarkerWriter:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_loading_a_model_runs_no_code_from_the_file(cli, tmp_path):
    case, _, data = save_case(tmp_path, "forest.skops")
    (tmp_path / "model.bin").write_bytes(pickle.dumps(MarkerWriter(tmp_path / "marker")))
    cli("audit", tmp_path / "model.bin", data, "-o", tmp_path / "audit").assert_refused("is a pickle")
    assert not (tmp_path / "marker").exists()
    skops.io.dump(make_pipeline(FunctionTransformer(shlex.quote), case.model), tmp_path / "model.skops")
    cli("audit", tmp_path / "model.skops", data, "-o", tmp_path / "audit").assert_refused("would run shlex.quote")


def test_the_line_that_converts_a_pickle_works(cli, tmp_path, monkeypatch):
    case, _, data = save_case(tmp_path, "forest.skops")
    (tmp_path / "my model.pkl").write_bytes(pickle.dumps(case.model))
    message = cli("audit", tmp_path / "my model.pkl", data, "-o", tmp_path / "audit").err
    code, *arguments = shlex.split(message.partition("convert it: python -c ")[2])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["-c", *arguments])
    exec(code, {})
    assert cli("attack", tmp_path / "model.skops", data, "--method", "search", "-o", tmp_path / "a.csv").status == 0


def test_every_benign_class_counts(cli, tmp_path):
    _, model, data = save_case(tmp_path, "model.json")
    TEST.assign(label=["office", "scan", "backup", "scan"] * 10).to_csv(data, index=False)
    options = ("--benign-class", "office", "--benign-class", "backup", "--budget", 1, "-o", tmp_path / "audit")
    assert "of 20 attack records" in cli("audit", model, data, *options).out
    assert set(pl.read_csv(tmp_path / "audit" / "verdicts.csv")["class"]) == {"scan"}


@pytest.mark.parametrize("attribute", ["children_right", "feature"])
def test_a_tree_with_an_index_out_of_range_is_refused(cli, tmp_path, attribute):
    case, model, data = save_case(tmp_path, "forest.skops")
    damaged = copy.deepcopy(case.model)
    getattr(damaged[-1].estimators_[1].tree_, attribute)[0] = 10**6
    skops.io.dump(damaged, model)
    cli("audit", model, data, "-o", tmp_path / "audit").assert_refused("forest.skops", "out of range")

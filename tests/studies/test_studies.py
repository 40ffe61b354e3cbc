import json
import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import log_loss

from rnn_adv.studies import baselines, scenarios
from rnn_adv.studies.data import Source, find_newer_datasets
from rnn_adv.studies.reproduce import count_implied_errors
from rnn_adv.studies.runner import Run, Study, execute_study, summarize_seeds
from rnn_adv.training.splits import select_held_out


def test_the_papers_table_2_contradicts_itself():
    assert count_implied_errors() == pytest.approx({"by_recall": 3600, "by_precision": 230}, rel=0.02)


def test_seeds_are_summarized_by_mean_and_standard_deviation():
    runs = [{"a": 1, "b": {"c": None}, "curve": [1]}, {"a": 3, "b": {"c": 5.0}, "curve": [2, 3]}]
    assert summarize_seeds(runs) == {
        "a": {"mean": 2, "std": pytest.approx(2**0.5)},
        "b": {"c": {"mean": 5, "std": None}},
        "curve": [1],
    }


def test_the_mlp_converges_and_keeps_its_best_epoch():
    rng = np.random.default_rng(0)
    x = rng.random((400, 20), np.float32)
    targets = (x[:, 0] + rng.normal(0, 0.3, 400) > 0.5).astype(int)
    model, history = baselines.train_mlp(x, targets, 0)
    is_held_out = select_held_out(x, targets, 0.1, 0)
    assert len(history.loss) == history.best_epoch + 10
    assert log_loss(targets[is_held_out], model.predict_proba(x[is_held_out])) == pytest.approx(min(history.loss))


@pytest.mark.parametrize(("mlp_case", "network_case"), scenarios.MLP_RECIPES.items())
def test_each_mlp_gets_the_inputs_of_its_network(mlp_case, network_case, monkeypatch):
    inputs = []

    def record_inputs(x, *arguments, **keywords):
        inputs.append(x)
        raise InterruptedError

    for case, trainer in ((mlp_case, "train_mlp"), (network_case, "fit_inputs")):
        monkeypatch.setattr(scenarios, trainer, record_inputs)
        with pytest.raises(InterruptedError):
            scenarios.run_scenarios(Run(scenarios.run_scenarios, Source("simulated", "nsl-kdd", tiny=True), case, 0))
    assert np.array_equal(*inputs)


def test_the_demo_without_data_says_that_it_is_simulated(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("RNN_ADV_DATA", str(tmp_path / "no data"))
    result = cli("reproduce", "--data", "local", "--tiny", "--seeds", 2, "-o", tmp_path)
    page, results = (tmp_path / "report.html").read_text(), json.loads((tmp_path / "results.json").read_text())
    assert all("SIMULATED" in text and "worst attack" in text for text in (result.out, page))
    assert str(tmp_path / "report.html") in result.out
    expected_phrases = ("Table 2", "Table 3", "Table 4", "Figure 3", "Figure 4", "99.42", "beats the MLP", " ± ")
    assert [phrase for phrase in (*expected_phrases, "0 of 8 MLPs did") if phrase not in page] == []
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert all((tmp_path / "plots" / name).exists() for name in ("figure-3.png", "figure-4.svg", "learning-curves.png"))
    runs = results["runs"]["Simulated NSL-KDD"]
    first, second = runs["standard"]
    assert first != second
    assert first["scenarios"]["III"]["detection"] < first["scenarios"]["I"]["detection"]
    assert first["jsma"]["distances"]["l0"] <= 9
    assert any(run["paper_threat"]["attacked"] < run["paper_threat"]["jsma"] for run in runs["hardened"])


@pytest.mark.parametrize("name", ["transfer", "depth", "optimizers", "datasets"])
def test_each_study_runs_at_a_tiny_size(cli, name, tmp_path):
    assert cli("study", name, "--tiny", "--data", "simulated", "-o", tmp_path).status == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["kind"], results["seeds"], "numba" in results["versions"]) == (name, 1, True)
    assert '<h2 id="section1">Answer</h2>' in (tmp_path / "report.html").read_text()
    csv_path, latex_path, *_ = sorted((tmp_path / "tables").iterdir())
    assert latex_path.read_text().count("\\\\\n") == csv_path.read_text().count("\n") > 1


def test_an_interrupted_study_resumes_and_changed_settings_do_not(tmp_path):
    calls = []

    def run_case(run):
        if len(calls) == 3:
            calls.append("interrupt")
            raise KeyboardInterrupt
        calls.append((run.case, run.seed))
        return {"value": run.seed}

    study = Study("probe", run_case, ("a", "b"), {"size": 1})
    with pytest.raises(KeyboardInterrupt):
        execute_study(study, tmp_path, mode="simulated")
    results = execute_study(study, tmp_path, mode="simulated")
    assert len(calls) == len(set(calls)) == 7
    assert results["summary"]["Simulated NSL-KDD"]["b"]["value"] == {"mean": 1, "std": 1}
    execute_study(replace(study, settings={"size": 2}), tmp_path, mode="simulated")
    assert len(calls) == 13
    results = execute_study(study, tmp_path, mode="simulated", sample_size=1000)
    assert (len(calls), results["data"]["Simulated NSL-KDD"]["train_records"]) == (19, 1000)


def test_missing_datasets_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("RNN_ADV_DATA", str(tmp_path))
    sources, missing = find_newer_datasets()
    assert (sources, [line.split(":")[0] for line in missing]) == ([], ["UNSW-NB15", "CICIDS2017"])

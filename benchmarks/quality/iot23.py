"""Training on benign IoT-23 traffic alone: against IsolationForest on the same inputs, and with `detect --all`."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

from benchmarks.quality.incidents import run_command, train_model
from benchmarks.tables import format_percentages, format_table
from rnn_adv import Detector, read
from rnn_adv.datasets.downloads import get_data_directory
from rnn_adv.metrics import compute_threshold
from rnn_adv.schema.records import concatenate_records

FALSE_ALARM_RATE, SEED_COUNT = 0.01, 3


def list_captures():
    paths = sorted((get_data_directory() / "zeek" / "iot23").rglob("*Malware*"))
    return {path.name.split("Capture-")[1][:4]: path for path in paths}


def generate_splits():
    """Yield each capture whole, and again with the earlier half of its benign flows moved to the training set."""
    honeypots = [read(path) for path in sorted(get_data_directory().glob("zeek/iot23/csv/*Honeypot*"))]
    for name, path in list_captures().items():
        records = read(path)
        times = records.details["time"].to_physical().to_numpy()
        is_early = ~records.is_attack & (times <= np.median(times[~records.is_attack]))
        yield name, "honeypots", concatenate_records(list(honeypots)), records
        training_records = concatenate_records([*honeypots, records[is_early]])
        yield name, "honeypots and its own earlier", training_records, records[~is_early]


def compute_figures(scores, is_attack, threshold):
    """Return the AUC, the detection rate at `FALSE_ALARM_RATE`, and both alert rates at `threshold`."""
    return (
        roc_auc_score(is_attack, scores),
        np.mean(scores[is_attack] > compute_threshold(scores[~is_attack], FALSE_ALARM_RATE)),
        np.mean(scores[~is_attack] > threshold),
        np.mean(scores[is_attack] > threshold),
    )


def compare_flow_scorers():
    rows = []
    for name, source, train, test in generate_splits():
        figures = {"rnn-adv": [], "IsolationForest": []}
        for seed in range(SEED_COUNT):
            scorer = Detector.train(train, benign=True, false_alarms=FALSE_ALARM_RATE, seed=seed).scorer
            forest = IsolationForest(contamination=FALSE_ALARM_RATE, random_state=seed)
            forest_scores = -forest.fit(scorer.encoder.encode(train)).decision_function(scorer.encoder.encode(test))
            figures["rnn-adv"].append(compute_figures(scorer.compute_scores(test), test.is_attack, scorer.threshold))
            figures["IsolationForest"].append(compute_figures(forest_scores, test.is_attack, 0))
        capture = f"{name} ({test.is_attack.sum():,} / {np.sum(~test.is_attack):,})"
        for model, runs in figures.items():
            auc, *rates = np.mean(runs, 0)
            rows.append([capture, source, model, f"{auc:.3f}", *map(format_percentages, rates)])
    header = ["Capture (malicious / benign)", "Benign flows learned", "Model", "AUC"]
    return format_table([*header, "Detection at 1%", "Real false alarms", "Real detection"], rows)


def write_earlier_benign_flows(path, output_path):
    """Write the earlier half of the benign lines of `path`. Return `row`, `source` and `is_attack` of the others."""
    lines = pl.DataFrame({"text": path.read_text().splitlines()})
    cells, is_flow = pl.col("text").str.extract_all(r"[^\t,]+"), pl.col("text").str.contains(r"^\d")
    flows = (
        lines.filter(is_flow)
        .with_row_index("row", 1)
        .with_columns(
            time=cells.list.get(0).cast(pl.Float64),
            source=cells.list.get(2),
            is_attack=pl.col("text").str.contains("Malicious"),
        )
    )
    is_early = ~pl.col("is_attack") & (pl.col("time") <= pl.col("time").filter(~pl.col("is_attack")).median())
    header = lines.filter(~is_flow.cum_max())["text"]
    output_path.write_text("\n".join([*header, *flows.filter(is_early)["text"], ""]))
    return flows.filter(~is_early).select(pl.col("row").cast(pl.Int64), "source", "is_attack")


def evaluate_detect_all(directory):
    """Train on a capture's own earlier benign flows only, with the default settings, and detect on all of it."""
    rows, output = [], directory / "flows.csv"
    for name, path in list_captures().items():
        flows = write_earlier_benign_flows(path, training_log := directory / path.name)
        is_attack, alert, rates = pl.col("is_attack"), pl.col("alert"), []
        is_infected = pl.col("source").is_in(flows.filter(is_attack)["source"].unique().to_list())
        for seed in range(SEED_COUNT):
            run_command("detect", train_model(training_log, seed, directory), path, "--all", "-o", output)
            decisions = flows.join(pl.read_csv(output, columns=["row", "alert"]), "row")
            assert len(decisions) == len(flows)
            subsets = (is_attack, ~is_attack, ~is_attack & is_infected)
            rates.append([decisions.select(alert.filter(subset).mean()).item() for subset in subsets])
        attack_count = flows["is_attack"].sum()
        capture = f"{name} ({attack_count:,} / {len(flows) - attack_count:,})"
        rows.append([capture, *map(format_percentages, np.transpose(rates))])
    header = ["Capture (malicious / benign)", "Malicious flows that alert", "Later benign flows that alert"]
    return format_table([*header, "Those of the infected host"], rows)


def main():
    with tempfile.TemporaryDirectory() as directory:
        print(evaluate_detect_all(Path(directory)), end="\n\n", flush=True)
    print(compare_flow_scorers())


if __name__ == "__main__":
    main()

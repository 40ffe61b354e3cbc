"""Thread scaling, latency, and how time and memory grow with the input."""

import os
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

from benchmarks.speed import inputs
from benchmarks.speed.pipelines import build_kdd_encoder, read_zeek_header
from benchmarks.speed.timing import COMMAND, build_environment, measure_best_times
from rnn_adv import PGD, Detector, Goal, Space, Threat, read
from rnn_adv.threats.feasible_set import FeasibleSet
from rnn_adv.training.fitting import fit_scorer
from rnn_adv.training.recipes import recipe_for
from rnn_adv.verification.branch_and_bound import certify_by_bounds


def _load_shipped_attacks():
    """Return the shipped scorer, the attacks of KDDTest+, and a function that builds their feasible set."""
    detector = Detector.load("nsl-kdd")
    records = detector.read(inputs.fetch_kdd_files()[1])
    records = records[records.is_attack]
    return detector.scorer, records, partial(FeasibleSet.from_records, records, Threat.sparse(3), detector.encoder)


def measure_threads():
    """Return the speed with two threads over the speed with one, by job."""
    scorer, attacks, build_feasible_set = _load_shipped_attacks()
    records, feasible_set = Detector(scorer).read(inputs.write_kdd_copies(3)), build_feasible_set()
    x = scorer.encoder.encode(attacks)
    goal = Goal.evasion(len(x), len(scorer.classes), scorer.threshold)
    jobs = {
        "scoring": lambda: scorer.compute_logits(records),
        "attacks": lambda: PGD()(scorer.model, Space.around(x, "linf", 0.01), goal).x,
        "proofs": lambda: certify_by_bounds(scorer, feasible_set),
    }

    def run_with_threads(thread_count, job):
        os.environ["RNN_ADV_THREADS"] = str(thread_count)
        return job()

    speedups = {}
    for name, job in jobs.items():
        assert np.array_equal(run_with_threads(1, job), run_with_threads(2, job))
        times = measure_best_times({count: partial(run_with_threads, count, job) for count in (1, 2)}, 15)
        speedups[name] = times[1] / times[2]
    return speedups


def measure_bounds():
    """Return the time of bounds without branching over the time of scoring, from encoded rows and from records."""
    scorer, records, build_feasible_set = _load_shipped_attacks()
    x, box = scorer.encoder.encode(records), build_feasible_set().encode_box()
    jobs = {
        "encoded bounds": lambda: scorer.model.compute_lower_bound(box),
        "encoded scores": lambda: scorer.model.logits(x),
        "records bounds": lambda: certify_by_bounds(scorer, build_feasible_set()),
        "records scores": lambda: scorer.compute_scores(records),
    }
    times = measure_best_times(jobs)
    return {form: times[f"{form} bounds"] / times[f"{form} scores"] for form in ("encoded", "records")}


def measure_latency():
    detector = Detector.load("nsl-kdd")
    records = detector.read(inputs.fetch_kdd_files()[0])[:5000]
    frame = pd.DataFrame(records.frame().to_dict(as_series=False))
    pipeline = make_pipeline(build_kdd_encoder(), MLPClassifier((64, 32), tol=0.1)).fit(frame, records.is_attack)
    first_row, record = frame[:1], records.frame().row(0, named=True)
    calls = {"ours": lambda: detector.detect_one(record), "peer": lambda: pipeline.predict_proba(first_row)}
    commands = {
        "ours": [*COMMAND, "detect", "nsl-kdd", inputs.write_kdd_head(100)],
        "imports": [sys.executable, "-c", "import numba, polars"],
    }
    run_process = partial(subprocess.run, check=True, capture_output=True, env=build_environment(2))
    return {
        "one record": measure_best_times(calls, 300),
        "start": measure_best_times({name: partial(run_process, command) for name, command in commands.items()}),
        "follow": _measure_follow_delay(),
    }


def _measure_follow_delay():
    """Return the longest of ten delays, in seconds, from appending a port scan to a followed log to its alert."""
    training_log, log, delays = inputs.write_training_log(), inputs.DIRECTORY / "followed.log", []
    header_length, names = read_zeek_header(training_log)
    lines = training_log.read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:header_length]))
    probe = dict(zip(names, lines[-1].split(), strict=True)) | {"id.resp_h": "10.0.0.2", "proto": "tcp", "duration": 0}
    probe |= {"conn_state": "REJ", "orig_pkts": 1, "orig_ip_bytes": 60, "resp_pkts": 1, "resp_ip_bytes": 40}
    command = [*COMMAND, "detect", inputs.train_site_model(training_log), log, "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for index in range(11):
            source = f"10.9.9.{index + 1}"
            scan = (probe | {"id.orig_h": source, "id.resp_p": port} for port in range(1, 200))
            with log.open("a") as file:
                file.write("".join("\t".join(map(str, flow.values())) + "\n" for flow in scan))
            start = time.perf_counter()
            next(line for line in process.stdout if f'"{source}"' in line)
            delays.append(time.perf_counter() - start)
            time.sleep(0.13 * index)  # varies the phase within the polling interval
        process.terminate()
    return max(delays[1:])  # the first includes start-up


def measure_epochs():
    """Return the time of an epoch on ten times the rows, and on ten times the columns, over that on the original."""

    def time_epoch(records, recipe_name="standard"):
        return np.diff(fit_scorer(records, recipe_for(recipe_name, epochs=4)).history.seconds).min()

    def generate_records(column_count):
        values = np.random.default_rng(0).random((3000, column_count))
        frame = pd.DataFrame(values).add_prefix("x").assign(label=np.where(values[:, 0] > 0.5, "attack", "normal"))
        return read(frame)

    few_rows, many_rows = (time_epoch(read(inputs.write_kdd_copies(count), dtype=np.float32)) for count in (1, 10))
    ratios = {"rows": many_rows / few_rows}
    for name in ("standard", "hardened"):
        few_columns, many_columns = (time_epoch(generate_records(count), name) for count in (100, 1000))
        ratios[name] = many_columns / few_columns
    return ratios

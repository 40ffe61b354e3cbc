"""The time and memory of every feature, as a command and as a Python call, on a small and a large input."""

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.speed import feature_inputs as files
from benchmarks.speed import inputs
from benchmarks.speed.timing import measure_command, time_call
from rnn_adv import PGD, Detector, attack, audit, find_incidents

_OUTPUT = inputs.DIRECTORY / "output"
_SMALL, _LARGE = 1000, 500_000


@dataclass
class Job:
    arguments: list  # of the command, before the path of its input
    call: Callable  # the same work in Python, given that path


def _build_scoring_job(model):
    return Job(["detect", model, "--all", "-o", f"{_OUTPUT}.csv"], lambda path: Detector.load(model).detect(path))


def _build_incident_job(model):
    return Job(["detect", model, "-o", f"{_OUTPUT}.json"], partial(find_incidents, model))


def _build_training_job(*options, **settings):
    return Job(["train", *options, "-o", f"{_OUTPUT}.model"], partial(Detector.train, **settings))


def _build_audit_job(model):
    return Job(["audit", model, "-o", _OUTPUT], partial(audit, model))


def _list_table_cases():
    """Yield a name, a function that writes an input of a given size, the small and the large size, and a job."""
    score_kdd = _build_scoring_job("nsl-kdd")
    yield "detect --all, NSL-KDD", files.write_kdd, _SMALL, _LARGE, score_kdd
    for name, suffix, writer, options, size in (
        ("quoted cells", "-quoted.csv", "write_csv", {"quote_style": "always"}, _LARGE),
        ("decimal commas", "-commas.csv", "write_csv", {"separator": ";", "decimal_comma": True}, _LARGE),
        ("JSON lines", ".jsonl", "write_ndjson", {}, 100_000),
        ("Parquet", ".parquet", "write_parquet", {}, _LARGE),
        ("xlsx", ".xlsx", "write_excel", {}, 20_000),
    ):
        yield f"detect --all, {name}", partial(files.convert_kdd, suffix, writer, **options), _SMALL, size, score_kdd
    tables = {name: (partial(files.write_dataset, name), _SMALL, 200_000) for name in files.DATASETS}
    tables["4 columns"] = (partial(files.write_random_table, 4), _SMALL, 2_000_000)
    tables["1,000 columns"] = (partial(files.write_random_table, 1000), 300, 10_000)
    for name, (write_input, *sizes) in tables.items():
        yield (
            f"detect --all, {name}",
            write_input,
            *sizes,
            _build_scoring_job(files.train_table_model(write_input(sizes[0]))),
        )
    for name, arguments, call in (
        ("detect with reasons", ["detect", "-o", f"{_OUTPUT}.json"], partial(Detector.detect, explain=True)),
        ("evaluate", ["evaluate"], Detector.evaluate),
    ):
        job = Job([*arguments, "nsl-kdd"], lambda path, call=call: call(Detector.load("nsl-kdd"), path))
        yield f"{name}, NSL-KDD", files.write_kdd, _SMALL, _LARGE, job
    train_standard = _build_training_job("--recipe", "standard", recipe="standard")
    yield "train --recipe standard, NSL-KDD", files.write_kdd, _SMALL, 1_259_730, train_standard
    yield "train --recipe standard, 1,000 columns", *tables["1,000 columns"], train_standard
    train_wide = _build_training_job(
        "--recipe", "standard", "--hidden", "256,128", recipe="standard", hidden=(256, 128)
    )
    yield "train --recipe standard --hidden 256,128, NSL-KDD", files.write_kdd, _SMALL, 50_000, train_wide
    yield "train, NSL-KDD", files.write_kdd, _SMALL, 125_973, _build_training_job()


def _list_sensor_cases():
    model = files.train_workstation_model()
    for name, write_input, *sizes in (
        ("Zeek conn.log", files.write_workstation_log, _SMALL, _LARGE),
        ("Zeek conn.log.gz", files.write_compressed_log, _SMALL, _LARGE),
        ("Zeek JSON", files.write_zeek_json, _SMALL, 250_000),
        ("Zeek dns.log", files.write_dns_log, _SMALL, _LARGE),
        ("EVE", files.write_eve, _SMALL, 250_000),
        ("capture of DNS", partial(inputs.write_capture, "sites/dns/normal.pcap"), _SMALL, 100_000),
        ("capture of HTTP", partial(inputs.write_capture, "pcap/http_espn.pcapng"), _SMALL, 100_000),
    ):
        yield f"detect, {name}", write_input, *sizes, _build_incident_job(model)
    training = _build_training_job("--benign", benign=True)
    yield "train --benign, Zeek conn.log", files.write_workstation_log, _SMALL, _LARGE, training
    yield "audit, Zeek conn.log", files.write_workstation_log, _SMALL, 100_000, _build_audit_job(model)


def _list_audit_cases():
    arguments = ["attack", "nsl-kdd", "--method", "pgd", "-o", f"{_OUTPUT}-attack.csv"]
    job = Job(arguments, lambda path: attack(Detector.load("nsl-kdd"), path, PGD()))
    yield "attack --method pgd, KDDTest+", files.write_kdd_test, _SMALL, 22_544, job
    yield "audit, KDDTest+", files.write_kdd_test, _SMALL, 22_544, _build_audit_job("nsl-kdd")
    yield "audit of LightGBM, KDDTest+", files.write_kdd_test, 100, 2000, _build_audit_job(files.train_lightgbm())
    yield "audit of a 30-tree forest, KDDTest+", files.write_kdd_test, 100, 2000, _build_audit_job(files.train_forest())


def measure_features():
    """Return a row for each case: its name and, for each size, records, MB, command seconds, peak MB, call seconds."""
    rows = []
    for list_cases in (_list_table_cases, _list_sensor_cases, _list_audit_cases):
        try:
            for name, write_input, *sizes, job in list_cases():
                job.call(write_input(sizes[0]))  # so that compilation is not timed
                rows.append([name, *(_measure_job(job, write_input(size), size) for size in sizes)])
                print(rows[-1], flush=True)
        except inputs.MissingDataError as error:
            print(f"features: some cases skipped: {error}")
    return rows


def _measure_job(job, path, record_count):
    shutil.rmtree(_OUTPUT, ignore_errors=True)
    command_figures = measure_command(*job.arguments, path)
    return [record_count, path.stat().st_size / 1e6, *command_figures, time_call(partial(job.call, path))[0]]


def measure_cold_start():
    """Return the seconds of each command on 1,000 records, with an empty cache of compiled code and then with it."""
    log, table, figures = inputs.write_conn_log(_SMALL), files.write_kdd_test(_SMALL), {}
    commands = {
        "train --benign": ["train", "--benign", log, "-o", f"{_OUTPUT}.model"],
        "detect": ["detect", f"{_OUTPUT}.model", log, "-o", f"{_OUTPUT}.json"],
        "audit": ["audit", "nsl-kdd", table, "-o", _OUTPUT],
        "audit of LightGBM": ["audit", files.train_lightgbm(), table, "-o", _OUTPUT],
    }
    for name, arguments in commands.items():
        with tempfile.TemporaryDirectory() as cache_directory:
            os.environ["NUMBA_CACHE_DIR"] = cache_directory
            figures[name] = [measure_command(*arguments)[0] for _ in range(2)]
    return figures

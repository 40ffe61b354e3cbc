"""Row `incidents`: from a conn.log to ranked incidents."""

import ipaddress
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler

from benchmarks.quality.incidents_generator import GENERATORS
from benchmarks.quality.incidents_logs import DESTINATION, SOURCE, read_logs, write_log
from benchmarks.quality.incidents_scenarios import DAY, ScenarioBuilder, Site
from benchmarks.speed import incidents_peer, inputs
from benchmarks.speed.pipelines import parse_zeek_log
from benchmarks.speed.timing import compare_speed, describe_peer, run_in_process

_WORKSTATIONS = {"008": "147.32.81.167", "010": "147.32.83.234"}
_COPY_COUNT = 100
_START = 1_767_225_600  # 2026-01-01 00:00 UTC
_ATTACKER = "10.9.0.66"
_DIRECTORY = inputs.DIRECTORY / "workstations"


def write_logs():
    """Write the earlier and the later half of two real workstations' day, each repeated for many hosts."""
    paths = _DIRECTORY / "earlier.log", _DIRECTORY / "later.log"
    if paths[1].exists():
        return paths
    rng, copies = np.random.default_rng(0), []
    for subnet, (name, address) in enumerate(_WORKSTATIONS.items(), 1):
        flows = read_logs([inputs.find_data_file(f"sites/workstations/{name}.conn.log.gz")], "conn")
        flows = flows.filter(~pl.col(SOURCE).str.contains(":"))
        copies += [
            flows.with_columns(
                pl.col(SOURCE, DESTINATION).replace(address, f"10.0.{subnet}.{index + 1}"),
                pl.col("uid") + str(index),
                ts=_START + (pl.col("ts") + rng.uniform(0, 3600)) % DAY,
            )
            for index in range(_COPY_COUNT)
        ]
    flows = pl.concat(copies)
    site = Site("workstations", {"conn": flows}, "10.0.1.1", _START + DAY / 2, _START + DAY)
    builder = ScenarioBuilder(site, rng)
    for generate_attack in GENERATORS:
        builder.add_attack(generate_attack(rng, DAY / 2, False), "simulated", False)
    benign_flows, *attacks = builder.logs["conn"]
    test_flows = pl.concat([benign_flows, pl.concat(attacks).with_columns(pl.lit(_ATTACKER).alias(SOURCE))])
    _DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name, records in {"earlier": flows.filter(pl.col("ts") < site.start), "later": test_flows}.items():
        write_log(records, "conn", _DIRECTORY)
        (_DIRECTORY / "conn.log").rename(_DIRECTORY / f"{name}.log")
    return paths


def _select_features(entities):
    return np.log1p(entities.drop(columns=["source", "peer", "network", "port"], errors="ignore").to_numpy(np.float32))


def measure_incidents():
    training_log, log = write_logs()
    baseline = incidents_peer.build_baseline(incidents_peer.read_flows(training_log))
    # Only the peer's speed is measured, so it is fitted on the log that it scores.
    classifiers = [
        make_pipeline(FunctionTransformer(_select_features), MinMaxScaler(), MLPClassifier((64, 32), random_state=0))
        .fit(entities, entities["source"] == int(ipaddress.ip_address(_ATTACKER)))
        for entities in incidents_peer.aggregate_log(log, baseline)
    ]  # fmt: skip

    def run_peer():
        scored = pd.concat(
            entities.assign(priority=100 * classifier.predict_proba(entities)[:, 1])
            for entities, classifier in zip(incidents_peer.aggregate_log(log, baseline), classifiers, strict=True)
        )
        scored.nlargest(100, "priority").to_json(inputs.DIRECTORY / "peer.json", orient="records", lines=True)

    model = inputs.train_site_model(training_log)
    return compare_speed(
        "conn.log to ranked incidents",
        sum(not line.startswith("#") for line in log.open()),
        partial(run_in_process, "detect", model, log, "-o", inputs.DIRECTORY / "incidents.json"),
        {describe_peer("pandas", "pyarrow reader, scikit-learn MLP"): run_peer},
        parse_only=partial(parse_zeek_log, log),
    )

"""The public files, as they are. These tests skip without RNN_ADV_DATA."""

import gzip
import json
from collections import Counter

import numpy as np
import polars as pl
import pytest

from rnn_adv import Detector, InputError, Threat, audit, read
from rnn_adv.attacks import ATTACKS
from rnn_adv.attacks.evaluator import AttackEvaluator
from rnn_adv.datasets.downloads import KDD_TEST, KDD_TRAIN
from rnn_adv.studies.data import sample_records
from rnn_adv.threats import algebra
from rnn_adv.threats.validator import find_schema_violations
from rnn_adv.verification.branch_and_bound import certify_by_bounds


@pytest.fixture(scope="module")
def kdd(data):
    return read(data / KDD_TRAIN.name), read(data / KDD_TEST.name)


@pytest.fixture(scope="module")
def shipped():
    return Detector.load("nsl-kdd")


def count_classes(records):
    return Counter(records.classes[code] for code in records.get_class_codes(records.classes))


def test_downloads_are_pinned_as_in_the_manifest(data):
    manifest = json.loads((data / "manifest.json").read_text())
    for download in (KDD_TRAIN, KDD_TEST):
        assert download.sha256 == manifest[download.name]["sha256"]
        assert set(download.mirrors) == {url.rpartition("/")[0] + "/" for url in manifest[download.name]["urls"]}


def test_nsl_kdd_has_its_classes_and_every_row_is_valid(kdd, data):
    train, test = kdd
    assert count_classes(test) == {"Normal": 9711, "DoS": 7458, "Probe": 2421, "R2L": 2754, "U2R": 200}
    assert (len(train), np.sum(~test.match_labels(train.label_names))) == (125_973, 3750)
    assert find_schema_violations(train) == find_schema_violations(test) == {}
    assert np.array_equal(read(data / "nsl-kdd/KDDTest+.arff").values, test.values)


def test_nsl_kdd_as_people_save_it(data, kdd, shipped):
    expected_errors = {
        "encoded_categoricals.csv": "the coding cannot be known",
        "reordered_numeric.arff": "protocol_type",
        "weka_reduced_features.arff": "lacks",
    }
    known = {row.tobytes() for records in kdd for row in records.values}
    for path in (data / "nsl-kdd-as-saved").iterdir():
        if path.name in expected_errors:
            with pytest.raises(InputError, match=expected_errors[path.name]):
                shipped.detect(path)
            continue
        records = read(path)
        assert 250 < len(records) <= 300, path.name
        assert path.name == "kdd99_trailing_dot.csv" or all(row.tobytes() in known for row in records.values), path.name
        assert shipped.evaluate(path)["binary_accuracy"] > 0.8, path.name


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("unsw-nb15/UNSW_NB15_testing-set.csv", "unsw-nb15"),
        ("unsw-nb15/raw49_sample.csv", "unsw-nb15"),
        ("cicids2017/improved/cicids2017_improved_sample.csv.gz", "cicflowmeter"),
        ("cicids2017/original/friday_ddos_head_10k.csv", "cicflowmeter"),
        ("cicids2017/original/grouped_labels_6k.csv", "cicflowmeter"),
        ("cicids2017/original/thursday_webattacks_10k.csv", "cicflowmeter"),
        ("netflow/NF-BoT-IoT-v2_reduced.csv.gz", "netflow-v2"),
    ],
)
def test_newer_data_is_recognised_whole_and_keeps_its_relations(data, name, schema):
    records, content = read(data / name), (data / name).read_bytes()
    lines = (gzip.decompress(content) if name.endswith(".gz") else content).splitlines()
    lines = [line for line in lines if line.strip(b", ")]
    assert (records.schema.name, len(records)) == (schema, len(lines) - (b"abel" in lines[0]))
    for text, term in Threat().parse_rules(records.schema).items():
        assert algebra.evaluate_term(term, records.schema, records.values, records.values).mean() > 0.98, text
    for field, term in Threat().parse_formulas(records.schema).items():
        derived = algebra.evaluate_term(term, records.schema, records.values, records.values)
        real = records.values[:, records.schema.field_index[field]]
        assert np.isclose(derived, real, rtol=0.02, atol=1).mean() > 0.95, field


@pytest.mark.parametrize(
    "name",
    [
        "unsw-nb15/raw49_sample.csv",
        "cicids2017/original/thursday_webattacks_10k.csv",
        "netflow/NF-BoT-IoT-v2_reduced.csv.gz",
    ],
)
def test_newer_data_trains_and_its_evasions_raise_no_alert(data, name):
    records = sample_records(read(data / name), 10_000, 0)
    detector = Detector.train(records, "standard", epochs=3)
    assert detector.evaluate(records)["auc"] > 0.95
    evasions = audit(detector, sample_records(records[records.is_attack], 40, 0), curve=False, time_limit=1).evasions
    assert not detector.detect(evasions)["alert"].any()


def test_every_sensor_log_has_all_its_flows(data):
    for path in (*(path for path in (data / "zeek").rglob("*") if path.is_file()), data / "suricata/slips_eve.json"):
        lines = [line for line in path.read_text().splitlines() if line.strip() and not line.startswith("#")]
        if path.parent.name == "suricata":
            lines = [line for line in lines if json.loads(line)["event_type"] == "flow"]
        assert len(read(path, labelled=False)) == len(lines) - (path.suffix == ".csv"), path.name


def test_every_capture_has_all_its_flows(data):
    pytest.importorskip("nfstream", reason="nfstream has no build for Python 3.15")
    counts = {path.stem: len(read(path, labelled=False)) for path in (data / "pcap").rglob("*.pcapng")}
    assert counts == dict.fromkeys(counts, 1) | {"nmap": 1008, "http_espn": 39, "icmp_traceroute": 9, "http_ip4and6": 2}


def test_the_scan_looks_alike_in_its_capture_and_in_zeeks_log(data):
    pytest.importorskip("nfstream", reason="nfstream has no build for Python 3.15")
    detector = Detector.train(sorted((data / "zeek/iot23/csv").glob("*Honeypot*")), benign=True)
    captured, logged = (detector.detect(data / "pcap/nmap" / name) for name in ("nmap.pcapng", "conn.log"))
    pairs = logged.join(captured, ["src_ip", "src_port", "dest_ip", "dest_port", "protocol"])
    assert pairs.filter(pl.col("alert") == pl.col("alert_right"))["row"].n_unique() >= 0.95 * len(logged)
    assert min(logged["alert"].mean(), captured["alert"].mean()) >= 0.95


def test_the_shipped_detector_is_as_its_card_says(kdd, shipped, request):
    metrics, card = shipped.evaluate(kdd[1]), (request.config.rootpath / "docs/model-card.md").read_text()
    cells = [f"{100 * metrics[name]:.1f}" for name in ("accuracy", "binary_accuracy", "detection", "false_alarms")]
    assert " | ".join([*cells, f"{metrics['auc']:.3f}"]) in card


@pytest.mark.parametrize("threat", ["sparse", "realistic"])
def test_no_attack_breaks_the_narrowest_certificates(kdd, shipped, threat):
    attacks = kdd[1][kdd[1].is_attack]
    evaluator = AttackEvaluator.from_records(
        shipped.scorer, attacks, Threat.sparse() if threat == "sparse" else Threat.realistic(attacks.schema)
    )
    proved = np.flatnonzero(certify_by_bounds(shipped.scorer, evaluator.feasible_set))
    narrowest = evaluator[
        proved[np.argsort(shipped.model.compute_lower_bound(evaluator.feasible_set[proved].encode_box()))[:150]]
    ]
    assert len(proved) > len(attacks) / 2
    assert not any(narrowest.run_attack(attack).won.any() for attack in ATTACKS.values())


def test_six_layers_come_within_a_point_of_two(kdd):
    shallow, deep = (
        Detector.train(kdd[0], "standard", hidden=(64, *[32] * more), epochs=6).training["held_out"]["accuracy"]
        for more in (1, 5)
    )
    assert deep > shallow - 0.01 > 0.97


@pytest.mark.parametrize("optimizer", ["abc", "pso"])
def test_swarms_learn_nsl_kdd_from_random_weights(kdd, optimizer):
    detector = Detector.train(kdd[0], optimizer=optimizer)
    assert detector.training["held_out"]["binary_accuracy"] >= 0.95
    assert detector.evaluate(kdd[1])["binary_accuracy"] >= 0.75


def test_a_few_undecided_labels_do_not_become_the_attack_class(data):
    detector = Detector.train(data / "zeek/ctu-sme-11/conn.log.labeled", "standard", epochs=1)
    assert (detector.classes, detector.training["records"]) == (("Benign", "Attack"), 763)

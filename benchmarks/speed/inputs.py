"""The inputs of the speed benchmarks. Files are generated once, in build/bench."""

import io
import json
from dataclasses import replace
from functools import cache
from itertools import count, islice
from pathlib import Path

import dpkt

from benchmarks.quality.incidents_logs import read_packets
from rnn_adv import Detector
from rnn_adv.datasets import simulated_zeek
from rnn_adv.datasets.downloads import KDD_TEST, KDD_TRAIN, fetch_files, get_data_directory
from rnn_adv.files import open_atomic

DIRECTORY = Path("build/bench")
_HOME_PREFIX = "192.168.1."  # of the real Suricata log


class MissingDataError(Exception):
    """A measurement needs a real log that is not in the data directory."""


def find_data_file(name):
    if not (path := get_data_directory() / name).exists():
        raise MissingDataError(f"{path} does not exist; set RNN_ADV_DATA")
    return path


def fetch_kdd_files():
    return fetch_files(KDD_TRAIN, KDD_TEST)


@cache
def train_standard_detector():
    """Return the network of the `standard` recipe, which every row on NSL-KDD uses."""
    return Detector.train(fetch_kdd_files()[0], "standard")


def encode_detected_attacks(record_count):
    detector = train_standard_detector()
    records = detector.read(fetch_kdd_files()[1])
    return detector.encode(records[records.is_attack & (detector.scorer.predict_codes(records) != 0)][:record_count])


def write_once(name, generate_blocks):
    """Return the path of the input `name`, which is written from the bytes of `generate_blocks()` if it is missing."""
    if not (path := DIRECTORY / name).exists():
        with open_atomic(path) as stream:
            stream.writelines(generate_blocks())
    return path


def write_kdd_copies(copy_count):
    return write_once(f"kdd-{copy_count}.txt", lambda: [fetch_kdd_files()[0].read_bytes()] * copy_count)


def write_kdd_head(row_count):
    return write_once(
        f"kdd-head-{row_count}.txt", lambda: fetch_kdd_files()[1].read_bytes().splitlines(keepends=True)[:row_count]
    )


def write_conn_log(flow_count):
    """Write a simulated office's conn.log, in which one flow in a hundred belongs to a scan."""
    scan_size = flow_count // 100
    return write_once(
        f"conn-{flow_count}.log",
        lambda: [simulated_zeek.simulate_conn_log(flow_count - scan_size, flow_count, scan=scan_size).encode()],
    )


def write_training_log():
    return write_once("training.log", lambda: [simulated_zeek.simulate_conn_log(50_000, 1).encode()])


def write_eve_log(copy_count):
    """Write each line of a real Suricata log `copy_count` times, with another home /24 in each copy."""

    def generate_lines():
        for line in find_data_file("suricata/slips_eve.json").read_text().splitlines(keepends=True):
            yield "".join(line.replace(_HOME_PREFIX, f"192.168.{index + 1}.") for index in range(copy_count)).encode()

    return write_once(f"eve-{copy_count}.json", generate_lines)


def write_zeek_json_log(copy_count):
    """Write each line of a real JSON conn.log `copy_count` times, with another originator in each copy."""

    def generate_lines():
        lines = find_data_file("zeek/unlabelled/netflowlabeler_conn.json.log").read_text().splitlines()
        for record in map(json.loads, lines):
            for index in range(copy_count):
                source = {"id.orig_h": f"10.0.{index // 250}.{index % 250 + 1}"}
                yield json.dumps(record | source, separators=(",", ":")).encode() + b"\n"

    return write_once(f"conn-{copy_count}.json", generate_lines)


def write_capture(name, packet_count):
    """Write `packet_count` packets of the real Ethernet capture `name`, which is repeated every ten minutes."""

    def generate_capture():
        packets, stream = read_packets(find_data_file(name)), io.BytesIO()
        repeated = ((time + 600 * index, frame) for index in count() for time, frame in packets)
        dpkt.pcap.Writer(stream, snaplen=65535).writepkts(islice(repeated, packet_count))
        yield stream.getvalue()

    return write_once(f"{Path(name).stem}-{packet_count}.pcap", generate_capture)


def save_detector(detector, name):
    detector.save(DIRECTORY / name)
    return DIRECTORY / name


def train_site_model(log_path):
    """Return the path of the model that `train --benign` makes from `log_path`. It is trained once."""
    if not (path := DIRECTORY / f"{log_path.stem}.model").exists():
        Detector.train(log_path, benign=True).save(path)
    return path


def train_flow_model(log_path):
    """Return the path of a model that scores flows only, as the peers do."""
    detector = replace(Detector.load(train_site_model(log_path)), behavior_scorers={}, baseline=None)
    return save_detector(detector, f"{log_path.stem}-flows.model")

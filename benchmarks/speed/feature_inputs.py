"""Inputs of any size for each dataset and format. Real files are cut or repeated to the number of records asked for."""

import gzip
import io
from functools import cache
from itertools import cycle, islice

import lightgbm
import numpy as np
import polars as pl
import skops.io
from sklearn.ensemble import RandomForestClassifier

from benchmarks.speed import incidents, inputs
from rnn_adv import Detector, read

DATASETS = {
    "UNSW-NB15": "unsw-nb15/UNSW_NB15_testing-set.csv",
    "CICIDS2017": "cicids2017/improved/cicids2017_improved_sample.csv.gz",
    "NetFlow": "netflow/NF-BoT-IoT-v2_reduced.csv.gz",
}


def resize_file(path, record_count, header_length=0):
    """Write the text file `path` with `record_count` records. It has `header_length` lines of header, or Zeek's."""

    def generate_lines():
        lines = (gzip.open if path.suffix == ".gz" else open)(path, "rb").readlines()
        body = [line for line in lines[header_length:] if not line.startswith(b"#")]
        yield from lines[: lines.index(body[0])]
        yield from islice(cycle(body[:: max(len(body) // record_count, 1)]), record_count)

    return inputs.write_once(f"{record_count}-{path.name.removesuffix('.gz')}", generate_lines)


def write_dataset(name, record_count):
    return resize_file(inputs.find_data_file(DATASETS[name]), record_count, 1)


def write_kdd(record_count):
    return resize_file(inputs.fetch_kdd_files()[0], record_count)


def write_kdd_test(record_count):
    return resize_file(inputs.fetch_kdd_files()[1], record_count)


def _write_frame(name, build_frame, writer, **options):
    def generate_blocks():
        getattr(build_frame(), writer)(buffer := io.BytesIO(), **options)
        yield buffer.getvalue()

    return inputs.write_once(name, generate_blocks)


def convert_kdd(suffix, writer, record_count, **options):
    """Write NSL-KDD records with the method `writer` of a Polars frame."""
    source = write_kdd(record_count)
    return _write_frame(f"{record_count}-kdd{suffix}", lambda: read(source).table(), writer, **options)


def write_random_table(column_count, record_count):
    def build_frame():
        values = np.random.default_rng(0).lognormal(size=(record_count, column_count)).round(3)
        return pl.DataFrame(values).with_columns(label=np.where(values[:, 0] > 1, "attack", "normal"))

    return _write_frame(f"{record_count}-by-{column_count}.csv", build_frame, "write_csv")


def write_workstation_log(record_count):
    return resize_file(incidents.write_logs()[1], record_count)


def write_compressed_log(record_count):
    path = write_workstation_log(record_count)
    return inputs.write_once(f"{path.name}.gz", lambda: [gzip.compress(path.read_bytes(), 6)])


def write_zeek_json(record_count):
    return resize_file(inputs.write_zeek_json_log(250), record_count)


def write_eve(record_count):
    return resize_file(inputs.write_eve_log(60), record_count)


def write_dns_log(record_count):
    return resize_file(inputs.find_data_file("sites/dns/infected-host.dns.log.gz"), record_count)


def train_table_model(path):
    """Return the path of a model for tables like `path`. Only its shape matters, so it is trained for one epoch."""
    if not (model_path := path.with_suffix(".model")).exists():
        Detector.train(path, "standard", epochs=1).save(model_path)
    return model_path


def train_workstation_model():
    return inputs.train_site_model(incidents.write_logs()[0])


@cache
def _read_numeric_kdd():
    records = read(inputs.fetch_kdd_files()[0])
    return records.frame().select(pl.exclude(pl.String)).to_pandas(), records.is_attack


def train_lightgbm():
    def generate_blocks():
        model = lightgbm.LGBMClassifier(verbose=-1, random_state=0).fit(*_read_numeric_kdd())
        yield model.booster_.model_to_string().encode()

    return inputs.write_once("lightgbm.txt", generate_blocks)


def train_forest():
    def generate_blocks():
        yield skops.io.dumps(RandomForestClassifier(30, random_state=0).fit(*_read_numeric_kdd()))

    return inputs.write_once("forest.skops", generate_blocks)

"""From a file to written results. Imports are not timed on either side."""

from collections import deque
from functools import partial
from typing import Any

import msgspec
import nfstream
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
from sklearn.compose import make_column_transformer
from sklearn.ensemble import IsolationForest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, OneHotEncoder
from zat.log_to_dataframe import LogToDataFrame

from benchmarks import peers
from benchmarks.speed import inputs
from benchmarks.speed.timing import compare_speed, describe_peer, measure_best_times, run_in_process
from rnn_adv.datasets import NSL_KDD
from rnn_adv.sensors.zeek import CONN_FIELDS

_ZEEK_NUMBERS = ["id.resp_p", "duration", "orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes"]
_ZEEK_JSON_SCHEMA = {
    **dict.fromkeys(("uid", "id.orig_h", "id.resp_h", "proto", "conn_state"), pl.String),
    **dict.fromkeys(("ts", "id.orig_p", *_ZEEK_NUMBERS), pl.Float64),
}
_EVE_COUNTERS = ("pkts_toserver", "pkts_toclient", "bytes_toserver", "bytes_toclient", "age")
_EVE_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(("event_type", "src_ip", "dest_ip", "proto"), pl.String),
        **dict.fromkeys(("flow_id", "src_port", "dest_port"), pl.Int64),
        "flow": pl.Struct(dict.fromkeys(_EVE_COUNTERS, pl.Int64) | dict.fromkeys(("start", "state"), pl.String)),
    }
)
_EVE_COPIES = 60
_ALERT_PATH = inputs.DIRECTORY / "alerts.json"


def build_sklearn_encoder(category_names, number_names):
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=np.float32)
    scaler = make_pipeline(FunctionTransformer(np.log1p), MinMaxScaler(clip=True))
    return make_column_transformer((one_hot, category_names), (scaler, number_names))


def build_kdd_encoder():
    names = np.array(NSL_KDD.names)
    return build_sklearn_encoder(names[NSL_KDD.is_category].tolist(), names[~NSL_KDD.is_category].tolist())


def read_zeek_header(path):
    """Return the number of header lines of a Zeek TSV log, and its field names."""
    with path.open() as file:
        header = [line for line in file.readlines(4096) if line.startswith("#")]
    return len(header), next(line for line in header if line.startswith("#fields")).split()[1:]


def read_zeek_with_arrow(path, field_names=()):
    """Return a Zeek TSV log as a pandas frame: only `field_names`, if any are given."""
    header_length, names = read_zeek_header(path)
    return pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(skip_rows=header_length, column_names=names, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False),
        pyarrow.csv.ConvertOptions(
            null_values=["-"], include_columns=field_names, auto_dict_encode=True, auto_dict_max_cardinality=1 << 30,
            column_types={"uid": pa.string()},
        ),
    ).to_pandas()  # fmt: skip


def parse_zeek_log(path):
    """Parse the fields of a connection with Polars, and do nothing with them."""
    header_length, names = read_zeek_header(path)
    columns = [names.index(name) for name in ("uid", *CONN_FIELDS)]
    pl.read_csv(
        path,
        has_header=False,
        separator="\t",
        quote_char=None,
        skip_lines=header_length,
        columns=columns,
        null_values="-",
        schema={name: pl.Float64 if name in ("ts", "id.orig_p", *_ZEEK_NUMBERS) else pl.String for name in names},
        truncate_ragged_lines=True,
    )


def parse_eve_log(path):
    """Decode the keys of a flow with msgspec, without building columns."""
    flow = msgspec.defstruct("Flow", [(field.name, Any, None) for field in _EVE_SCHEMA["flow"].fields], gc=False)
    members = [(name, flow | None if name == "flow" else Any, None) for name in _EVE_SCHEMA]
    with path.open("rb", 1 << 20) as file:
        deque(map(msgspec.json.Decoder(msgspec.defstruct("Event", members, gc=False)).decode, file), 0)


def parse_kdd_table(path):
    pl.read_csv(path, has_header=False, quote_char=None, infer_schema_length=1000)


def measure_detect():
    detector, source = inputs.train_standard_detector(), inputs.write_kdd_copies(9)
    output, column_names = inputs.DIRECTORY / "predictions.csv", NSL_KDD.layouts[-1]
    types = {field.name: "category" if field.is_category else np.float32 for field in NSL_KDD.fields}
    read_table = partial(pd.read_csv, names=column_names, usecols=NSL_KDD.names, dtype=types)
    encoder = build_kdd_encoder().fit(read_table(inputs.fetch_kdd_files()[0]))
    session = peers.create_onnx_session(detector.model)

    def read_with_arrow():
        category = pa.dictionary(pa.int32(), pa.string())
        arrow_types = {field.name: category if field.is_category else pa.float32() for field in NSL_KDD.fields}
        reader = pyarrow.csv.open_csv(
            source,
            pyarrow.csv.ReadOptions(column_names=column_names, block_size=1 << 23, use_threads=False),
            convert_options=pyarrow.csv.ConvertOptions(column_types=arrow_types, include_columns=NSL_KDD.names),
        )
        return (batch.to_pandas() for batch in reader)

    def run_peer(read_frames):
        row_count = 0
        with open(output, "w") as file:
            for frame in read_frames():
                x = encoder.transform(frame).astype(np.float32, copy=False)
                q = peers.map_batches(lambda batch: session.run(None, {"x": batch})[0], x, 512)
                scores, names = np.log(q[:, 1:].max(1) / q[:, 0]), np.array(detector.classes)[q.argmax(1)]
                rows = np.arange(row_count, row_count := row_count + len(frame)) + 1
                lines = {"row": rows, "prediction": names, "score": scores, "alert": scores > 0}
                pd.DataFrame(lines).to_csv(file, index=False, header=not file.tell())

    readers = {"pandas": partial(read_table, source, chunksize=100_000), "pyarrow": read_with_arrow}
    model = inputs.save_detector(detector, "standard.model")
    return compare_speed(
        "NSL-KDD file to predictions",
        9 * detector.training["records"],
        partial(run_in_process, "detect", model, source, "--all", "-o", output),
        {describe_peer(name, "scikit-learn, ONNX Runtime"): partial(run_peer, read) for name, read in readers.items()},
        parse_only=partial(parse_kdd_table, source),
    )


def _compare_flow_scoring(description, item_count, training_path, source, readers, encoder, parse_file):
    """Compare a flow model with an IsolationForest over each of `readers`, which map a path to a frame of flows."""
    forest = make_pipeline(encoder, IsolationForest(contamination=0.01, random_state=0))
    forest.fit(next(iter(readers.values()))(training_path))

    def run_peer(read_flows):
        flows = read_flows(source)
        flows[forest.predict(flows) < 0].to_json(
            inputs.DIRECTORY / "peer.json", orient="records", lines=True, date_format="iso"
        )

    return compare_speed(
        description,
        item_count,
        partial(run_in_process, "detect", inputs.train_flow_model(training_path), source, "-o", _ALERT_PATH),
        {describe_peer(name, "IsolationForest"): partial(run_peer, read) for name, read in readers.items()},
        parse_only=partial(parse_file, source),
    )


def measure_zeek():
    def read_with_pandas(path):
        types = dict.fromkeys(("proto", "conn_state"), "category")
        return pd.read_csv(path, sep="\t", comment="#", names=read_zeek_header(path)[1], dtype=types)

    def read_with_zat(path):
        frame = LogToDataFrame().create_dataframe(str(path), ts_index=False)
        return frame.assign(duration=frame["duration"].dt.total_seconds()).astype(dict.fromkeys(_ZEEK_NUMBERS, float))

    flow_count = 500_000
    return _compare_flow_scoring(
        "conn.log to flow alerts",
        flow_count,
        inputs.write_training_log(),
        inputs.write_conn_log(flow_count),
        {"pandas": read_with_pandas, "pyarrow": read_zeek_with_arrow, "zat": read_with_zat},
        build_sklearn_encoder(["proto", "conn_state"], _ZEEK_NUMBERS),
        parse_zeek_log,
    )


def measure_eve():
    # `pandas.read_json` parses every key and is several times slower, with either engine.
    schema = _EVE_SCHEMA.to_frame().to_arrow().schema
    parse_options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")

    def read_with_arrow(path):
        events = pyarrow.json.read_json(path, pyarrow.json.ReadOptions(use_threads=False), parse_options)
        flows = events.flatten().to_pandas()
        return flows[flows["event_type"] == "flow"].fillna({"dest_port": 0})

    source = inputs.write_eve_log(_EVE_COPIES)
    return _compare_flow_scoring(
        "real EVE lines to flow alerts",
        source.read_bytes().count(b"\n"),
        source,
        source,
        {"pyarrow": read_with_arrow},
        build_sklearn_encoder(["proto", "flow.state"], ["dest_port", *(f"flow.{name}" for name in _EVE_COUNTERS)]),
        parse_eve_log,
    )


def measure_parsing():
    """Return the time of `detect` over that of only parsing the same file, by input. Site models find incidents."""

    def compute_ratio(model, source, reference_job, *options):
        output = inputs.DIRECTORY / "predictions.csv" if options else _ALERT_PATH
        detect = partial(run_in_process, "detect", model, source, *options, "-o", output)
        times = measure_best_times({"ours": detect, "reference": reference_job}, 6, 6)
        return times["ours"] / times["reference"]

    table, model = inputs.write_kdd_copies(3), inputs.save_detector(inputs.train_standard_detector(), "standard.model")
    parse_table = partial(pl.read_csv, table, has_header=False, infer_schema_length=1000)
    detect_all = partial(run_in_process, "detect", model, table, "--all", "-o", inputs.DIRECTORY / "predictions.csv")
    ratios = {
        "NSL-KDD": compute_ratio(model, table, parse_table, "--all"),
        "reasons": compute_ratio(model, table, detect_all),
    }
    try:
        logs = {
            "Zeek JSON": (inputs.write_zeek_json_log(250), _ZEEK_JSON_SCHEMA),
            "EVE": (inputs.write_eve_log(_EVE_COPIES), _EVE_SCHEMA),
        }
        for name, (path, schema) in logs.items():
            ratios[name] = compute_ratio(
                inputs.train_site_model(path), path, partial(pl.read_ndjson, path, schema=schema)
            )
        capture = inputs.write_capture("sites/dns/normal.pcap", 30_000)
        streamer = partial(nfstream.NFStreamer, str(capture), n_dissections=0, n_meters=1)
        ratios["capture"] = compute_ratio(inputs.train_site_model(capture), capture, lambda: list(streamer()))
    except inputs.MissingDataError as error:
        print(f"parsing: sensor logs skipped: {error}")
    return ratios

"""Small Zeek logs of one behavior each, as frames or files."""

from io import StringIO

import numpy as np
import polars as pl

from rnn_adv.behavior.home import HomeNetworks
from rnn_adv.behavior.store import WindowStore
from rnn_adv.datasets.simulated_zeek import simulate_conn_log
from rnn_adv.sensors.reading import read_events
from tests.support.sensor_logs import CONN_FIELDS

START = 1_767_312_000.0  # a midnight in UTC, after the simulated training log


def build_flows(offsets, source="10.0.1.20", peer="192.0.2.44", port=443, **columns):
    """Return conn.log records at `offsets` seconds. Every other argument is a scalar or a column."""
    offsets = np.asarray(offsets, float)
    defaults = {"proto": "tcp", "duration": 0.4, "conn_state": "SF"}
    defaults |= {"orig_pkts": 8, "orig_ip_bytes": 920, "resp_pkts": 7, "resp_ip_bytes": 640}
    endpoints = {"id.orig_h": source, "id.orig_p": 30_000 + np.arange(len(offsets)) % 30_000, "id.resp_h": peer}
    flows = pl.DataFrame({"ts": START + offsets, **endpoints, "id.resp_p": port} | defaults | columns)
    return flows.with_columns(uid=pl.format("C{}-{}", "id.resp_h", pl.int_range(pl.len()))).select(CONN_FIELDS)


def build_probes(offsets, source, peer, port, **columns):
    rejected = {"conn_state": "REJ", "duration": 0.001, "orig_pkts": 1, "orig_ip_bytes": 60}
    return build_flows(offsets, source, peer, port, **rejected | {"resp_pkts": 1, "resp_ip_bytes": 40} | columns)


def build_beacon(count=400, period=60.0, jitter=0.2, **columns):
    gaps = period * np.random.default_rng(0).uniform(1 - jitter, 1 + jitter, count)
    return build_flows(np.cumsum(gaps), **columns)


def build_ordinary_flows(flow_count=3000):
    """Return more of the traffic that the `incident_site` fixture was trained on."""
    text = simulate_conn_log(flow_count, 5)
    flows = pl.read_csv(StringIO(text), separator="\t", comment_prefix="#", has_header=False, new_columns=CONN_FIELDS)
    return flows.with_columns(pl.col("ts") - pl.col("ts").min() + START)


def join_flows(*parts):
    return pl.concat(parts, how="vertical_relaxed").sort(pl.col("ts") + pl.col("duration"), "uid")


def build_queries(names, source="10.0.1.28", resolver="10.0.0.2", query_type="A", period=5.0):
    endpoints = {"id.orig_h": source, "id.orig_p": 40_000, "id.resp_h": resolver, "id.resp_p": 53, "proto": "udp"}
    times = START + period * np.arange(len(names))
    return pl.DataFrame({"ts": times, **endpoints, "query": names, "qtype_name": query_type, "answers": "-"})


def write_log(records, path):
    header = "#separator \\x09\n#fields\t" + "\t".join(records.columns) + "\n"
    path.write_text(header + records.write_csv(separator="\t", include_header=False, float_precision=6))
    return path


def build_store(*logs):
    store = WindowStore()
    for batch in (batch for log in logs for batch in read_events(log)):
        store.add_events(batch.events)
    return store


def build_window(*logs, home=None):
    return build_store(*logs).get_rows(home or HomeNetworks())

"""Peak memory of `detect` on a day of ten million flows, and whether it still finds a slow beacon among them."""

import json

import numpy as np
import polars as pl

from benchmarks.speed import inputs
from benchmarks.speed.timing import measure_command

DAY = 86_400
START = 1_767_225_600  # 2026-01-01 00:00 UTC
BEACON_SOURCE, BEACON_PEER, BEACON_PERIOD = "10.0.1.77", "185.100.87.41", 1800
_BLOCK_SIZE = 500_000
_HOST_COUNT, _SERVER_COUNT = 1000, 50_000
_FIELD_TYPES = {
    "ts": "time", "uid": "string", "id.orig_h": "addr", "id.orig_p": "port", "id.resp_h": "addr", "id.resp_p": "port",
    "proto": "enum", "duration": "interval", "conn_state": "string", "orig_pkts": "count", "orig_ip_bytes": "count",
    "resp_pkts": "count", "resp_ip_bytes": "count",
}  # fmt: skip


def _format_addresses(numbers):
    octets = pl.DataFrame({str(shift): numbers >> shift & 255 for shift in (24, 16, 8, 0)})
    return octets.select(pl.concat_str(pl.all(), separator=".")).to_series()


def _generate_flows(rng, times, first_index, has_new_sources):
    """Return web and DNS flows of an office. A few servers get most of the traffic."""
    count, is_dns = len(times), rng.random(len(times)) < 0.4
    # Sources that are all new lie in the home network, whose hosts a detector cannot dismiss as background noise.
    hosts = 2**16 + first_index + np.arange(count) if has_new_sources else 256 + rng.integers(_HOST_COUNT, size=count)
    servers = (23 << 24) + (_SERVER_COUNT ** rng.random(count)).astype(np.int64) * 3001
    packets = np.where(is_dns, 1, 6 + rng.lognormal(2, 1, count)).astype(np.int64)
    columns = [
        times,
        "C" + pl.Series(first_index + np.arange(count)).cast(pl.String),
        _format_addresses((10 << 24) + hosts),
        rng.integers(32768, 61000, count),
        _format_addresses(np.where(is_dns, (10 << 24) + 53, servers)),
        np.where(is_dns, 53, 443),
        pl.Series(["tcp", "udp"]).gather(is_dns.astype(np.int64)),
        np.where(is_dns, 0.02, 2) * rng.lognormal(0, 0.8, count),
        "SF",
        packets,
        packets * rng.integers(60, 200, count),
        packets,
        packets * rng.integers(100, 1200, count),
    ]
    return pl.DataFrame(dict(zip(_FIELD_TYPES, columns, strict=True)))


def write_day(flow_count, day_index, has_new_sources=False):
    """Write one day's conn.log. After day 0 it holds a beacon every half hour, with 10% jitter."""

    def generate_blocks():
        rng, start = np.random.default_rng(day_index), START + day_index * DAY
        yield "#separator \\x09\n#path\tconn\n#fields\t{}\n#types\t{}\n".format(
            "\t".join(_FIELD_TYPES), "\t".join(_FIELD_TYPES.values())
        ).encode()
        beacon_times = start + np.cumsum(BEACON_PERIOD * rng.uniform(0.9, 1.1, DAY // BEACON_PERIOD * bool(day_index)))
        beacon = [BEACON_SOURCE, 49152, BEACON_PEER, 443, "tcp", 0.3, "SF", 9, 1210, 8, 2950]
        for first_index in range(0, flow_count, _BLOCK_SIZE):
            end_index = min(first_index + _BLOCK_SIZE, flow_count)
            first_time, end_time = (start + DAY * index / flow_count for index in (first_index, end_index))
            times = np.sort(rng.uniform(first_time, end_time, end_index - first_index))
            flows = _generate_flows(rng, times, first_index, has_new_sources)
            rows = [[time, f"B{time:.0f}", *beacon] for time in beacon_times if first_time <= time < end_time]
            flows = flows.merge_sorted(pl.DataFrame(rows, flows.schema, orient="row"), "ts")
            yield flows.write_csv(include_header=False, separator="\t", float_precision=6).encode()

    return inputs.write_once(f"day-{day_index}-{flow_count}{'-new-sources' * has_new_sources}.log", generate_blocks)


def measure_memory():
    """Return one row for each log: sources, flows, input MB, seconds, peak MB, the beacon's rank, incident count."""
    model, output, rows = inputs.train_site_model(write_day(300_000, 0)), inputs.DIRECTORY / "incidents.json", []
    for flow_count, has_new_sources in ((10**6, False), (10**7, False), (10**7, True)):
        path = write_day(flow_count, 1, has_new_sources)
        seconds, peak_size = measure_command("detect", model, path, "-o", output)
        alerts = sorted(map(json.loads, output.open()), key=lambda alert: -alert["rnn_adv"]["priority"])
        keys = [(alert["rnn_adv"]["behavior"], alert.get("src_ip"), alert.get("dest_ip")) for alert in alerts]
        beacon_key = ("beacon", BEACON_SOURCE, BEACON_PEER)
        rank = keys.index(beacon_key) + 1 if beacon_key in keys else None
        sources = "every source new" if has_new_sources else f"{_HOST_COUNT:,} hosts"
        rows.append([sources, flow_count, path.stat().st_size / 1e6, seconds, peak_size, rank, len(alerts)])
    return rows

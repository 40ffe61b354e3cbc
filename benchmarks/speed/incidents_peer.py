"""The peer of row `incidents`: the channel and sweep aggregates of `rnn_adv.behavior`, vectorized in pandas.

It handles IPv4 conn logs with Zeek's local flags, as one window. Addresses and group keys are integers throughout.
"""

import socket

import numpy as np
import pandas as pd

from benchmarks.speed.pipelines import read_zeek_with_arrow
from rnn_adv.behavior.channels import LOGIN_PORTS

OUTBOUND, INTERNAL, INBOUND = range(3)
_TOTALS = ["connections", "ports", "sent", "duration"]
_FIELDS = {
    "ts": "time", "id.orig_h": "source", "id.resp_h": "peer", "id.resp_p": "port", "proto": "protocol",
    "duration": "duration", "orig_ip_bytes": "sent", "resp_ip_bytes": "received", "conn_state": "state",
    "local_orig": "local_orig", "local_resp": "local_resp",
}  # fmt: skip


def read_flows(path):
    flows = read_zeek_with_arrow(path, list(_FIELDS)).rename(columns=_FIELDS)
    for name in ("source", "peer"):
        numbers = np.frombuffer(b"".join(map(socket.inet_aton, flows[name].cat.categories.tolist())), ">u4")
        flows[name] = numbers.astype(np.int64)[flows[name].cat.codes]
    protocol_numbers = flows["protocol"].cat.categories.map({"tcp": 6, "udp": 17, "icmp": 1}).to_numpy()
    return flows.assign(
        protocol=protocol_numbers[flows["protocol"].cat.codes],
        duration=flows["duration"].fillna(0),
        failed=flows["state"].isin(["S0", "REJ", "RSTOS0", "SH"]),
        partial=flows["state"].isin(["OTH", "SHR", "RSTRH"]),
        direction=np.where(
            flows["local_resp"] != "T", OUTBOUND, np.where(flows["local_orig"] == "T", INTERNAL, INBOUND)
        ),
    ).drop(columns=["state", "local_orig", "local_resp"])


def _count_distinct(values, keys):
    return pd.DataFrame({"key": keys, "value": values}).drop_duplicates()["key"].value_counts(sort=False)


def _compute_regularity(values, keys):
    """Return the median of `values` by key, and 1 - MAD / median."""
    medians = values.groupby(keys, sort=False).median()
    deviations = (values - keys.map(medians)).abs().groupby(keys, sort=False).median()
    return medians, (1 - deviations / (medians + 1e-9)).clip(0, 1)


def sum_services(flows):
    """Return the sums for each (source, peer, protocol, port), and add each flow's `service` index to `flows`."""
    groups = flows.groupby(["source", "peer", "protocol", "port"], sort=False)
    flows["service"] = groups.ngroup()
    services = groups[["failed", "sent", "received"]].sum().join(groups[["duration", "direction"]].max())
    services["connections"] = groups.size().to_numpy()
    services = services.reset_index()
    pairs = services.groupby(["source", "peer"], sort=False)
    is_dominant = (
        (pairs["port"].transform("size") <= 3)
        | (services["connections"] >= (4 * pairs["connections"].transform("median")).clip(8))
        | (services["sent"] >= (pairs["sent"].transform("sum") / 2).clip(1e6))
        | (services["duration"] >= 1800)
    )
    return services.assign(channel=np.where(is_dominant, services.index, -1 - pairs.ngroup()))


def _measure_timing(members):
    keys, time = members["channel"], members["time"]
    gaps = time.diff().clip(1e-3).where(keys == keys.shift())
    weights = np.cbrt(gaps)
    sums = pd.DataFrame({"weight": weights, "log": weights * np.log(gaps)}).groupby(keys, sort=False).transform("sum")
    is_check_in = gaps.isna() | (gaps >= (np.exp(sums["log"] / sums["weight"]) / 5).clip(0.05))
    keys, intervals = keys[is_check_in], time[is_check_in].diff().where(gaps[is_check_in].notna())
    period, regularity = _compute_regularity(intervals, keys)
    check_ins = keys.value_counts(sort=False)
    return pd.DataFrame({"period": period, "interval_regularity": regularity * (check_ins > 3), "check_ins": check_ins})


def measure_channels(flows, services):
    """Return the totals of every channel, and all measured fields of those that are large enough to score."""
    channels = services.groupby("channel", sort=False).agg(
        **{name: (name, "first") for name in ("source", "peer", "direction", "port")},
        **{name: (name, "sum") for name in ("connections", "sent", "received", "failed")},
        ports=("port", "size"),
        duration=("duration", "max"),
    )
    channels = channels.assign(port=channels["port"].where(channels["ports"] == 1, -1), network=channels["peer"] // 256)
    selected = channels.query("connections >= 5 or sent >= 1e6 or duration >= 1800")
    flows["channel"] = services["channel"].to_numpy()[flows["service"]]
    members = flows[services["channel"].isin(selected.index).to_numpy()[flows["service"]]]
    members = members.iloc[np.lexsort((members["time"], members["channel"]))]
    groups = members.assign(login=members["port"].isin(LOGIN_PORTS)).groupby("channel", sort=False)
    measured = selected.join([_measure_timing(members), groups[["partial", "login"]].mean()]).assign(
        span=groups["time"].last() - groups["time"].first(),
        failed=selected["failed"] / selected["connections"],
        upload_share=selected["sent"] / (selected["sent"] + selected["received"] + 1),
    )
    for name in ("sent", "received"):
        measured[f"median_{name}"], measured[f"{name}_regularity"] = _compute_regularity(
            members[name], members["channel"]
        )
    callers = channels[channels["direction"] != INBOUND]
    measured["other_sources"] = measured["peer"].map(_count_distinct(callers["source"], callers["peer"]) - 1)
    return channels, measured.fillna(0)


def _get_pattern_keys(channels):
    period_bin, size_bin = np.log1p(channels["period"]) // 0.05, np.log1p(channels["median_sent"]) // 0.2
    return ((channels["port"] * 4 + channels["direction"]) * 1024 + period_bin) * 1024 + size_bin


def build_baseline(flows):
    """Return the lookup tables of the training flows. This is not timed."""
    services = sum_services(flows)
    channels, measured = measure_channels(flows, services)
    channels = channels[(channels["direction"] != INBOUND) | (channels["failed"] < channels["connections"])]
    key_sets = (("source", "peer", "port"), ("source", "network", "port"), ("source", "direction"))
    return {
        "usual": [channels.groupby(list(keys))[_TOTALS].max() for keys in key_sets],
        "pairs": (channels["source"] * 2**31 + channels["peer"]).unique(),
        "peers": channels.loc[channels["direction"] != INBOUND, "peer"].unique(),
        "ports": channels.loc[channels["direction"] != INBOUND, "port"].unique(),
        "patterns": _get_pattern_keys(measured[measured["interval_regularity"] >= 0.6]).unique(),
        "hosts": services.groupby(["source", "protocol", "port"]).size().rename("usual_hosts"),
    }


def _look_up(frame, table):
    return frame[table.index.names].join(table, table.index.names).drop(columns=table.index.names).fillna(0)


def add_channel_context(channels, baseline):
    by_peer, by_network, by_host = (_look_up(channels, table) for table in baseline["usual"])
    floors, peers = pd.Series([2, 1, 1e6, 600], _TOTALS), channels["peer"]
    excesses = channels[_TOTALS] / (np.maximum(by_peer, by_network) + floors)
    host_excesses = (channels[_TOTALS] / (by_host + floors))[["sent", "duration"]]
    is_known = [(channels["source"] * 2**31 + peers).isin(baseline["pairs"])]
    is_known += [(peers // size).isin(baseline["peers"] // size) for size in (1, 2**8, 2**16)]
    return channels.join([excesses.add_suffix("_excess"), host_excesses.add_suffix("_host_excess")]).assign(
        familiarity=np.select(is_known, [4, 3, 2, 1]),
        is_known_port=channels["port"].isin(baseline["ports"]),
        is_known_pattern=_get_pattern_keys(channels).isin(baseline["patterns"]),
    )


def measure_sweeps(flows, services, baseline):
    groups = services.groupby(["source", "protocol", "port", "direction"], sort=False)
    probes = services.assign(sweep=groups.ngroup(), all_hosts=groups["peer"].transform("size")).query("all_hosts >= 8")
    probes = probes.assign(
        network_hosts=probes.groupby(["sweep", probes["peer"] // 256], sort=False)["peer"].transform("size"),
        is_failed=probes["failed"] == probes["connections"],
        is_new=_look_up(probes, baseline["usual"][0])["connections"] == 0,
    ).query("is_failed or direction != @OUTBOUND or network_hosts >= 24 or sent + received <= 3000 * connections")
    probes = probes[probes.groupby("sweep", sort=False)["peer"].transform("size") >= 8]
    sweeps = probes.groupby("sweep", sort=False).agg(
        **{name: (name, "first") for name in ("source", "protocol", "port", "direction", "all_hosts")},
        hosts=("peer", "size"),
        failed_hosts=("is_failed", "sum"),
        new_hosts=("is_new", "sum"),
        network_hosts=("network_hosts", "max"),
        connections=("connections", "median"),
    )
    for name in ("sent", "received"):
        sizes = probes[name] / probes["connections"]
        sweeps[f"median_{name}"], sweeps[f"{name}_regularity"] = _compute_regularity(sizes, probes["sweep"])
    times = flows["time"].groupby(flows["service"].map(probes["sweep"]), sort=False)
    usual_hosts = _look_up(sweeps, baseline["hosts"])["usual_hosts"]
    return sweeps.assign(span=times.max() - times.min(), host_excess=sweeps["hosts"] / (usual_hosts + 2))


def aggregate_log(path, baseline):
    """Return the channels and the sweeps of the conn.log at `path`."""
    flows = read_flows(path)
    services = sum_services(flows)
    channels = add_channel_context(measure_channels(flows, services)[1], baseline)
    return channels, measure_sweeps(flows, services, baseline)

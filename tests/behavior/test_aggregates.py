from ipaddress import ip_network
from statistics import median

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv import InputError
from rnn_adv.addresses import format_addresses
from rnn_adv.behavior import channels
from rnn_adv.behavior.baseline import Baseline, load_baseline, save_baseline
from rnn_adv.behavior.home import HomeNetworks, infer_home_networks, parse_home_networks
from rnn_adv.behavior.kinds import KINDS
from rnn_adv.behavior.rows import find_registered_domains
from rnn_adv.behavior.window import list_window_starts
from tests.support.site_logs import build_beacon, build_flows, build_probes, build_queries, build_window, join_flows


def build_baseline(*logs):
    window = build_window(*logs)
    tables = {name: kind.summarize(window) for name, kind in KINDS.items()}
    return Baseline(HomeNetworks(), tables, dict.fromkeys(KINDS, 1e9))


def aggregate_entities(kind, log, *baseline_logs):
    return KINDS[kind].aggregate(build_window(log), build_baseline(*baseline_logs)).table


def compute_regularity(values):
    return max(1 - median(abs(value - median(values)) for value in values) / median(values), 0)


@given(st.lists(st.tuples(st.integers(30, 90), st.integers(100, 9000)), min_size=5, max_size=30), st.randoms())
def test_channel_fields_equal_their_definitions_in_any_row_order(pairs, random):
    gaps, sizes = map(list, zip(*pairs, strict=True))
    flows = build_flows(np.cumsum(gaps), orig_ip_bytes=sizes)
    (channel,) = aggregate_entities("channels", flows[random.sample(range(len(flows)), len(flows))]).to_dicts()
    expected = {
        "connections": len(pairs),
        "check_ins": len(pairs),
        "span": sum(gaps[1:]),
        "period": median(gaps[1:]),
        "interval_regularity": compute_regularity(gaps[1:]),
        "sent_regularity": compute_regularity(sizes),
        "bytes_sent": sum(sizes),
        "upload_share": sum(sizes) / (sum(sizes) + 640 * len(pairs)),
    }
    assert {name: channel[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_bursts_and_a_pause_do_not_hide_the_period():
    starts = 300.0 * np.arange(60) + 40_000 * (np.arange(60) >= 30)
    (channel,) = aggregate_entities("channels", build_flows(np.add.outer(starts, [0, 0.7, 2.1]).ravel())).to_dicts()
    assert (channel["check_ins"], channel["period"]) == (60, 300)
    assert channel["interval_regularity"] == pytest.approx(1)


def test_a_login_port_amid_a_scan_is_a_channel_of_its_own():
    scan = build_probes(np.arange(200), "10.0.1.20", "10.0.0.9", np.arange(1000, 1200))
    table = aggregate_entities("channels", join_flows(scan, build_flows(np.arange(30), peer="10.0.0.9", port=22)))
    assert sorted(table.select("ports", "connections", "login_share").rows()) == [(1, 30, 1), (200, 200, 0)]


@pytest.mark.parametrize(
    ("source", "peer", "expected"),
    [
        ("10.0.1.20", "192.0.2.44", channels.KNOWN_PAIR),
        ("10.0.1.21", "192.0.2.44", channels.KNOWN_PEER),
        ("10.0.1.20", "192.0.2.45", channels.KNOWN_NETWORK),
        ("10.0.1.20", "192.0.3.44", channels.KNOWN_WIDE_NETWORK),
        ("10.0.1.20", "203.0.113.9", channels.NEW_PEER),  # it only scanned the site
    ],
)
def test_familiarity_follows_the_baseline(source, peer, expected):
    known = join_flows(build_beacon(), build_probes([0], "203.0.113.9", "10.0.1.20", 23))
    table = aggregate_entities("channels", build_beacon(source=source, peer=peer), known)
    assert table["peer_familiarity"].to_list() == [expected]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, True), ({"period": 75}, False), ({"port": 80}, False), ({"resp_ip_bytes": 990}, False)],
)
def test_a_pattern_is_known_by_port_period_and_sizes(changes, expected):
    table = aggregate_entities("channels", build_beacon(peer="203.0.113.1", **changes), build_beacon())
    assert table["is_known_pattern"].to_list() == [expected]


def test_browsing_on_the_same_port_does_not_dilute_a_sweep():
    probes = build_probes(np.arange(50), "10.0.1.20", [f"198.51.100.{host}" for host in range(50)], 443)
    pages = build_flows(np.arange(200), peer=[f"203.0.{index}.1" for index in range(200)], resp_ip_bytes=90_000)
    table = aggregate_entities("sweeps", join_flows(probes, pages))
    assert table.select("hosts", "failed_share", "densest_network_hosts", "other_hosts").rows() == [(50, 1, 50, 200)]


def test_names_count_once_and_reverse_lookups_not_at_all():
    names = [f"Host{index:02}.Example.com.br" for index in range(20)] + [
        f"host{index:02}.example.com.br" for index in range(20)
    ]
    table = aggregate_entities(
        "domains", build_queries(names + [f"{index}.2.0.192.in-addr.arpa" for index in range(99)])
    )
    assert table.select("domain", "queries", "distinct_names", "name_bytes").rows() == [("example.com.br", 40, 20, 120)]


def test_registered_domains_follow_the_public_suffix_list():
    names = pl.Series(["a.b.example.co.uk", "x.evil.duckdns.org", "co.uk", "a.b.c.d.e.f.g.h.i.example.com", "printer"])
    assert find_registered_domains(names).to_list() == ["example.co.uk", "evil.duckdns.org", None, "example.com", None]


@given(st.sets(st.integers(0, 12)))
def test_every_day_and_every_two_adjacent_days_lie_in_one_window(days):
    windows = [{start, start + 1} for start in list_window_starts(days)]
    assert all(any({day, day + 1} & days <= window for window in windows) for day in days)


def test_home_networks_are_inferred_from_fan_out_but_not_for_a_public_resolver():
    browsing = build_flows(np.arange(12), "198.51.100.7", [f"{index + 20}.1.1.1" for index in range(12)])
    lookups = build_flows(np.arange(200), [f"198.51.100.{host}" for host in range(200)], "9.9.9.9", 53)
    assert infer_home_networks(build_window(join_flows(browsing, lookups)).connections).networks == ("198.51.100.0/24",)


def test_the_sensors_marks_decide_and_leave_out_a_neighbor():
    flows = build_flows([0, 1], "198.51.100.7", ["198.51.100.8", "9.9.9.9"]).with_columns(
        local_orig=pl.lit("T"), local_resp=pl.lit("F")
    )
    assert infer_home_networks(build_window(flows).connections) == HomeNetworks(("198.51.100.7/32",), "sensor")


def test_given_home_networks_replace_private_space():
    home = parse_home_networks("[192.0.2.9/25, 192.0.2.128/25,2001:DB8::/32]")
    assert list(map(ip_network, home.networks)) == [ip_network("192.0.2.0/24"), ip_network("2001:db8::/32")]
    services = build_window(build_flows([0, 1], ["10.0.0.1", "192.0.2.1"]), home=home).services.sort("direction")
    assert format_addresses(services["source"]).to_list() == ["192.0.2.1", "10.0.0.1"]  # internal, then inbound
    with pytest.raises(InputError, match=r"--home-net.*10\.0\.0\.300"):
        parse_home_networks("10.0.0.300/8")


def test_a_baseline_is_private_and_survives_storage_but_not_damage(tmp_path):
    baseline, path = build_baseline(build_beacon(peer="2001:db8::1"), build_queries(["a.example.com"])), tmp_path / "b"
    save_baseline(baseline, path)
    loaded = load_baseline(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert all(loaded.tables[name].equals(table) for name, table in baseline.tables.items())
    content = path.read_bytes()
    for damaged in (content[:-1], content[:-900] + bytes([content[-900] ^ 1]) + content[-899:], b"text"):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="not an rnn-adv baseline, or a damaged one"):
            load_baseline(path)

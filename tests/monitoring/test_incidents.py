import base64
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from rnn_adv import Detector, InputError, find_incidents
from rnn_adv.behavior import store
from rnn_adv.datasets.simulated_zeek import simulate_office_day
from rnn_adv.monitoring.pipeline import Pipeline
from rnn_adv.monitoring.stages import AlertWriter
from rnn_adv.readers import text
from tests.support.site_logs import (
    build_beacon,
    build_flows,
    build_ordinary_flows,
    build_probes,
    build_queries,
    join_flows,
    write_log,
)

SCAN = build_probes(np.arange(300) / 100, "10.0.1.66", "10.0.0.2", np.arange(1, 301))
TUNNEL_NAMES = [
    f"{base64.b32encode(np.random.default_rng(seed).bytes(30)).decode()}.t.evil.co.uk" for seed in range(200)
]


def list_incidents(detector, logs, **options):
    return find_incidents(detector, logs, **options).select("behavior", "src_ip", "dest_ip").rows()


def parse_alerts(output):
    return [event | event["rnn_adv"] for event in map(json.loads, output.splitlines())]


@pytest.fixture(scope="module")
def model_path(incident_site, input_directory):
    return input_directory / "incident-site.model"


@pytest.fixture(scope="module")
def attack_day(tmp_path_factory):
    directory = tmp_path_factory.mktemp("day")
    for name, content in simulate_office_day(2, has_attacks=True).items():
        (directory / f"{name}.log").write_text(content)
    return directory


def test_each_behavior_is_one_incident_and_ordinary_traffic_none(cli, model_path, attack_day):
    alerts = parse_alerts(cli("detect", model_path, attack_day).out)
    assert sorted((alert["behavior"], alert["src_ip"], alert.get("dest_ip"), alert["total"]) for alert in alerts) == [
        ("beacon", "10.0.1.17", "192.0.2.44", 1300),
        ("brute_force", "10.0.1.17", "10.0.0.9", 400),
        ("dns_tunnel", "10.0.1.28", "10.0.0.2", 600),
        ("exfiltration", "10.0.1.23", "192.0.2.201", 3),
        ("host_sweep", "10.0.1.17", None, 254),
        ("long_connection", "10.0.1.12", "192.0.2.130", 1),
        ("port_scan", "10.0.1.66", "10.0.0.2", 1000),
    ]
    priorities = [alert["priority"] for alert in alerts]
    assert priorities == sorted(set(priorities), reverse=True)
    assert 50 < priorities[-1] < priorities[0] < 100
    (beacon,) = [alert for alert in alerts if alert["behavior"] == "beacon"]
    assert {"field": "connections", "value": 1300, "unit": "", "baseline": 0} in beacon["evidence"]
    line = (attack_day / "conn.log").read_text().splitlines()[4 + beacon["row"]].split("\t")
    assert line[1:6] == [beacon["uid"], "10.0.1.17", str(beacon["src_port"]), "192.0.2.44", "443"]


def test_results_depend_on_neither_chunks_nor_order_nor_interface(cli, model_path, attack_day, monkeypatch):
    expected = cli("detect", model_path, attack_day).out
    monkeypatch.setattr(text, "BLOCK_SIZE", 150_000)
    assert cli("detect", model_path, attack_day / "dns.log", attack_day / "conn.log").out == expected
    from_python = find_incidents(model_path, attack_day).select("id", "priority").rows()
    assert from_python == [(alert["id"], alert["priority"]) for alert in parse_alerts(expected)]


def test_a_scan_does_not_hide_the_brute_force_after_it(incident_site):
    logins = build_flows(200 + np.arange(20), "10.0.1.66", "10.0.7.7", 3389, conn_state="RSTO", orig_ip_bytes=1500)
    expected = [("port_scan", "10.0.1.66", "10.0.0.2"), ("brute_force", "10.0.1.66", "10.0.7.7")]
    assert list_incidents(incident_site, join_flows(SCAN, logins)) == expected


def test_uploads_beyond_the_training_range_keep_rising_in_priority(incident_site):
    uploads = [
        build_flows([0], peer="198.51.100.9", duration=90.0, orig_ip_bytes=size, resp_ip_bytes=size // 70)
        for size in (500_000_000, 50_000_000_000, 5_000_000_000_000)
    ]
    incidents = pl.concat(find_incidents(incident_site, upload) for upload in uploads)
    assert incidents["behavior"].to_list() == ["exfiltration"] * 3
    assert (incidents["priority"].diff().drop_nulls() > 0).all()


def test_a_sweep_that_every_host_answers_is_one_incident(incident_site):
    peers = [f"203.0.113.{host}" for host in range(1, 201)]
    sweep = build_flows(np.arange(200) / 4, peer=peers, orig_ip_bytes=400, resp_ip_bytes=900)
    assert list_incidents(incident_site, sweep) == [("host_sweep", "10.0.1.20", None)]


@pytest.mark.parametrize(
    ("ports", "expected"), [(range(1, 101), "port_scan"), ((22, 80, 443, 445, 3389), "host_sweep")]
)
def test_a_scan_of_many_hosts_and_ports_is_one_incident(incident_site, ports, expected):
    peers = np.repeat([f"10.0.9.{host}" for host in range(40)], len(ports))
    scan = build_probes(np.arange(len(peers)) / 50, "10.0.1.66", peers, np.tile(ports, 40))
    assert list_incidents(incident_site, scan) == [(expected, "10.0.1.66", None)]


def test_a_large_scan_is_not_folded_into_host_discovery(incident_site):
    peers = np.repeat([f"10.0.9.{host}" for host in range(40)], 5)
    discovery = build_probes(np.arange(200) / 50, "10.0.1.66", peers, np.tile((22, 80, 443, 445, 3389), 40))
    expected = [("host_sweep", "10.0.1.66", None), ("port_scan", "10.0.1.66", "10.0.0.2")]
    assert sorted(list_incidents(incident_site, join_flows(SCAN, discovery))) == expected


def test_a_slow_beacon_beside_servers_that_the_host_uses_is_found(incident_site):
    flows = join_flows(build_ordinary_flows(), build_beacon(47, 1800.0, peer="198.51.100.200"))
    assert list_incidents(incident_site, flows) == [("beacon", "10.0.1.20", "198.51.100.200")]


def test_background_scanning_is_summarized_below_a_home_hosts_beacon(incident_site):
    scans = [SCAN[: 100 + index].with_columns(pl.lit(f"203.0.{index}.5").alias("id.orig_h")) for index in range(30)]
    incidents = find_incidents(incident_site, join_flows(*scans, build_beacon()))
    assert incidents.select("behavior", "src_ip", "dest_ip").rows() == [
        ("beacon", "10.0.1.20", "192.0.2.44"),
        ("port_scan", "203.0.29.5", "10.0.0.2"),
    ]
    assert (incidents["priority"][1] < 10, incidents["count"][1]) == (True, sum(map(len, scans)))


def test_a_forwarded_tunnel_is_one_incident_named_by_its_registered_domain(incident_site):
    queries = [build_queries(TUNNEL_NAMES), build_queries(TUNNEL_NAMES, "10.0.0.2", "192.0.2.53")]
    incidents = find_incidents(incident_site, pl.concat(queries))
    assert incidents.select("behavior", "src_ip", "domain").rows() == [("dns_tunnel", "10.0.1.28", "evil.co.uk")]


def test_a_connection_that_is_still_open_counts_once(incident_site, tmp_path):
    snapshots = pl.concat(build_flows([0], port=4444, duration=hours * 3600.0) for hours in (8, 9, 10))
    write_log(snapshots, tmp_path / "open_conn.log").write_text(
        (tmp_path / "open_conn.log").read_text().replace("#fields", "#path\topen_conn\n#fields")
    )
    for finished, hours in ((build_ordinary_flows(50), 10), (build_flows([0], port=4444, duration=39_600.0), 11)):
        write_log(finished, tmp_path / "conn.log")
        (incident,) = find_incidents(incident_site, tmp_path).to_dicts()
        assert (incident["behavior"], incident["count"]) == ("long_connection", 1)
        assert incident["evidence"][0]["value"] == hours * 3600


def test_anomalous_flows_outside_any_behavior_are_a_low_priority_incident(incident_site):
    peers = [f"{20 + index}.1.1.1" for index in range(40)]
    odd = build_flows(np.arange(40) * 50, peer=peers, port=7000 + np.arange(40), proto="udp", duration=900.0)
    odd = odd.with_columns(orig_pkts=2000, orig_ip_bytes=800_000)
    (incident,) = find_incidents(incident_site, join_flows(odd, build_ordinary_flows())).to_dicts()
    assert (incident["behavior"], incident["src_ip"]) == ("flow_anomaly", "10.0.1.20")
    assert 10 < incident["priority"] < 30


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("beacon src 10.0.1.20", {"port_scan", "dns_tunnel"}),
        ("dst 10.0.0.0/24", {"beacon", "dns_tunnel"}),
        ("domain evil.co.uk", {"beacon", "port_scan"}),
        ("exfiltration src 10.0.1.20", {"beacon", "port_scan", "dns_tunnel"}),
    ],
)
def test_an_allow_rule_hides_only_what_it_names(incident_site, rule, expected, tmp_path):
    logs = [
        write_log(join_flows(SCAN, build_beacon()), tmp_path / "conn"),
        write_log(build_queries(TUNNEL_NAMES), tmp_path / "dns"),
    ]
    (tmp_path / "allow").write_text(rule)
    assert set(find_incidents(incident_site, logs, allow=tmp_path / "allow")["behavior"]) == expected


@pytest.mark.parametrize("fixture", ["incident_site", "site"])
def test_indicators_match_addresses_and_names_with_any_model(request, fixture, tmp_path):
    flows, queries = build_flows([0, 50], peer="198.51.100.9"), build_queries(["a.bad.example", "notbad.example"])
    logs = [write_log(flows, tmp_path / "conn"), write_log(queries, tmp_path / "dns")]
    (tmp_path / "intel").write_text("198.51.100.8/30\nbad.example\n")
    incidents = find_incidents(request.getfixturevalue(fixture), logs, indicators=tmp_path / "intel", min_priority=50)
    assert incidents.select("behavior", "src_ip", "domain", "count").rows() == [
        ("indicator_match", "10.0.1.20", None, 2),
        ("indicator_match", "10.0.1.28", "a.bad.example", 1),
    ]


def test_a_growing_incident_keeps_its_id_across_windows_and_restarts(incident_site):
    flows, output, state = build_beacon(600, 600.0), io.BytesIO(), {}
    for part in flows.iter_slices(100):
        pipeline = Pipeline.from_detector(incident_site, AlertWriter(output))
        pipeline.set_state(state)
        for batch in incident_site.create_loader().read_batches(part):
            pipeline.process_batch(batch)
        pipeline.flush_groups()
        state = pipeline.get_state()
    alerts, (expected,) = parse_alerts(output.getvalue()), find_incidents(incident_site, flows).to_dicts()
    assert [(alert["id"], alert["count"], alert["total"]) for alert in alerts] == [
        (expected["id"], 100, total) for total in range(100, 601, 100)
    ]
    assert alerts[-1]["priority"] == pytest.approx(expected["priority"])
    assert len(pipeline.incidents.tracker.store.connections.rows) < 3 * 144


def test_a_flood_is_reported_and_a_slow_beacon_in_it_is_found(cli, model_path, tmp_path, monkeypatch):
    sources = [f"11.0.{index // 250}.{index % 250}" for index in range(20_000)]
    flood = build_probes(np.linspace(0, 86_000, len(sources)), sources, "10.0.0.2", 80)
    monkeypatch.setattr(store, "CONNECTIONS", replace(store.CONNECTIONS, capacity=4000))
    monkeypatch.setattr(text, "BLOCK_SIZE", 100_000)
    result = cli("detect", model_path, write_log(join_flows(flood, build_beacon(47, 1800.0)), tmp_path / "conn.log"))
    assert [(alert["behavior"], alert["total"]) for alert in parse_alerts(result.out)][:1] == [("beacon", 47)]
    assert "events evicted" in result.err


def test_routine_traffic_beyond_the_capacity_does_not_evict_a_slow_beacon(incident_site, tmp_path, monkeypatch):
    routine = build_ordinary_flows(30_000)
    routine = routine.with_columns(pl.col("ts").min() + (pl.col("ts") - pl.col("ts").min()) * 5.7)
    monkeypatch.setattr(store, "CONNECTIONS", replace(store.CONNECTIONS, capacity=1500))
    monkeypatch.setattr(text, "BLOCK_SIZE", 50_000)
    log = write_log(join_flows(routine, build_beacon(23, 3600.0, source="10.0.1.77")), tmp_path / "conn.log")
    assert find_incidents(incident_site, log).filter(behavior="beacon")["count"].to_list() == [23]


def test_every_output_format_shows_the_same_incidents(cli, model_path, tmp_path):
    log = write_log(join_flows(SCAN, build_beacon()), tmp_path / "conn.log")
    results = {
        suffix: cli("detect", model_path, log, "-o", tmp_path / f"out.{suffix}") for suffix in ("json", "csv", "html")
    }
    ids = [alert["id"] for alert in parse_alerts((tmp_path / "out.json").read_text())]
    assert len(ids) == 2
    assert pl.read_csv(tmp_path / "out.csv", infer_schema=False)["id"].to_list() == ids
    assert all(address in (tmp_path / "out.html").read_text() for address in ("10.0.1.66", "192.0.2.44"))
    assert {line.split()[1] for line in results["html"].out.splitlines()[1:3]} == {"beacon", "port_scan"}
    assert cli("detect", model_path, log, "--min-priority", 100).out == ""


def test_the_model_holds_no_address_and_needs_its_baseline(cli, model_path, tmp_path):
    assert not any(part in model_path.read_bytes() for part in (b"10.0.1.", b"198.51.100", bytes([198, 51, 100, 9])))
    log = write_log(SCAN, tmp_path / "conn.log")
    cli("detect", shutil.copy(model_path, tmp_path / "copy"), log).assert_refused("copy.baseline is missing")
    assert cli("detect", tmp_path / "copy", log, "--all").out.count("\n") == len(SCAN)


def test_python_refuses_an_unreadable_record(incident_site):
    with pytest.raises(InputError, match=r"id\.resp_h"):
        find_incidents(incident_site, join_flows(SCAN, build_flows([0], peer="192.0.2")))


def test_ordinary_dns_captures_alone_train_a_tunnel_detector(data):
    directory = data / "sites" / "dns"
    pytest.importorskip("nfstream", reason="nfstream has no build for Python 3.15")
    detector = Detector.train(directory / "normal.pcap", benign=True)
    tunnels = find_incidents(detector, directory / "tunnel-andiodine.pcap").filter(behavior="dns_tunnel")
    assert tunnels["domain"].to_list() == ["ggy666.tk"]
    assert (
        "dns_tunnel"
        not in find_incidents(detector, [directory / "normal.pcap", directory / "proxy.dns.log.gz"])["behavior"]
    )


def test_real_command_channels_are_the_top_incidents_among_workstation_traffic(data):
    sites = data / "sites"
    detector = Detector.train(sites / "workstations" / "008.conn.log.gz", benign=True)
    logs = [
        sites / "workstations" / "010.conn.log.gz",
        *(sites / "attacks" / f"{name}.conn.log.gz" for name in ("apt29-nashua", "rat-1177")),
    ]
    top = list_incidents(detector, logs)[:5]
    assert ("beacon", "10.0.1.6", "192.168.0.4") in top
    assert ("beacon", "192.168.1.115", "41.108.179.197") in top

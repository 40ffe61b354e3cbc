import numpy as np
import polars as pl
import pytest

from rnn_adv import find_incidents
from rnn_adv.auditing.incident_costs import audit_incidents
from rnn_adv.behavior.rows import DAY
from tests.support.site_logs import build_beacon, build_flows, build_probes, join_flows

BEACON = build_beacon(120, 12.0, port=1177)


@pytest.fixture(scope="module")
def result(incident_site):
    upload = build_flows([0], "10.0.1.23", "192.0.2.201", duration=90.0, orig_ip_bytes=10**8, resp_ip_bytes=10**6)
    scan = build_probes(np.arange(100) / 100, "10.0.1.66", "10.0.0.2", np.arange(1, 101))
    return audit_incidents(incident_site, join_flows(BEACON, upload, scan))


def get_costs(result, behavior):
    (incident,) = [incident for incident in result.incidents if incident["behavior"] == behavior]
    return {cost["tactic"]: cost for cost in incident["costs"]}, incident["certificates"]


def test_detect_finds_no_behavior_in_any_reported_evasion(result, incident_site, tmp_path):
    assert len(result.flows) >= 5
    for name, flows in result.flows.items():
        flows.write_csv(tmp_path / name)
        assert set(find_incidents(incident_site, tmp_path / name)["behavior"]) <= {"flow_anomaly"}


def test_the_flows_of_an_evasion_have_its_stated_cost(result):
    upload, scan = get_costs(result, "exfiltration")[0], get_costs(result, "port_scan")[0]
    assert result.flows[upload["send_less"]["flows"]]["orig_ip_bytes"].sum() == pytest.approx(
        2 * upload["send_less"]["value"], rel=1e-3
    )
    assert result.flows[upload["spread"]["flows"]]["id.resp_h"].n_unique() == upload["spread"]["value"]
    assert result.flows[upload["spread"]["flows"]]["orig_ip_bytes"].sum() == pytest.approx(10**8, rel=1e-3)
    slowed = result.flows[scan["slow_down"]["flows"]]
    assert len(slowed) == 2 * scan["slow_down"]["value"]
    assert slowed["ts"].max() - slowed["ts"].min() > DAY


def test_a_certified_beacon_alerts_on_every_port_and_address_tried(result, incident_site):
    costs, certificates = get_costs(result, "beacon")
    assert (costs["own_server"]["evades"], certificates[0]["verdict"]) == (False, "certified")
    assert "any one port" in certificates[0]["covers"]
    for port, peer in ((443, "198.51.7.7"), (22, "198.51.7.7"), (53, "9.9.9.9"), (60_000, "2001:db8::1")):
        moved = BEACON.with_columns(pl.lit(port).alias("id.resp_p"), pl.lit(peer).alias("id.resp_h"))
        assert find_incidents(incident_site, moved, min_priority=29)["dest_ip"].to_list() == [peer]

import ipaddress

import numpy as np
import polars as pl
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rnn_adv.alerts.allow_list import AllowList
from rnn_adv.alerts.allow_rules import format_allow_rule, parse_rule, split_tokens
from rnn_adv.alerts.incidents import BEHAVIORS, INCIDENT_SCHEMA
from rnn_adv.errors import InputError

COLUMNS = ("behavior", "src_ip", "dest_ip", "dest_port", "protocol", "domain")
FLOWS = pl.DataFrame(
    [
        ("10.0.0.1", "8.8.8.8", 53, 17),
        ("10.0.1.1", "10.0.0.9", 0, 1),
        ("2001:DB8::1", "fe80::1", 443, 6),
        ("172.16.0.1", "172.16.0.2", 0, 47),
        ("172.16.0.1", "172.16.0.2", 47, 6),
    ],
    COLUMNS[1:5],
    orient="row",
)


def build_incidents(*rows):
    return pl.DataFrame(rows, {name: INCIDENT_SCHEMA[name] for name in COLUMNS}, orient="row")


def parse_allow_list(*lines):
    return AllowList(tuple(parse_rule(split_tokens(line)) for line in lines))


INCIDENTS = build_incidents(
    ("beacon", "10.0.0.1", "192.0.2.7", 443, 6, "Updates.Example.com"),
    ("exfiltration", "10.0.0.1", "192.0.2.7", 443, 6, "updates.example.com"),
    ("beacon", "10.0.0.2", "192.0.2.8", 443, 6, "badexample.com"),
    ("host_sweep", "10.0.0.1", None, 445, 6, None),
    ("port_scan", "10.0.0.2", "10.0.0.9", None, None, None),
    ("port_scan", None, "10.0.0.9", None, None, None),
    ("dns_tunnel", "10.0.0.2", "10.0.0.53", 53, 17, "tunnel.example"),
    ("indicator_match", "10.0.0.2", "10.0.0.53", 53, 17, "xn--bcher-kva.example"),
    ("beacon", "10.0.0.3", "192.0.2.9", 0, 47, None),
    ("beacon", "10.0.0.3", "192.0.2.10", 3478, None, None),
)


@pytest.mark.parametrize(
    ("content", "expected_rows"),
    [
        ("10.0.0.0/24", [0, 1]),
        ("src 10.0.0.0/24 # scanners\n\n,,\n", [0]),
        ("\ufeffSRC: 10.0.0.1 dst=8.8.8.8 port 53 UDP\r\n", [0]),
        ("from host 10.0.0.1 to net 8.0.0.0/8", [0]),
        ("src 10.0.0.1 port 80", []),
        ("src 10.0.0.1, 10.0.1.1", [0, 1]),
        ("53/udp\ntcp/400-500", [0, 2]),
        ("53/tcp udp/443", []),
        ("dst tcp port 443", [2]),
        ("2001:db8::/32", [2]),
        ("::/0", [2]),
        ("0.0.0.0/0", [0, 1, 3, 4]),
        ("icmp", [1]),
        ("proto 47", [3]),
        ("port 0", []),
        ('"port 53,443"', [0, 2]),
        ("flow_anomaly udp", [0]),
        ("beacon udp\ndomain example.com", []),
        ("", []),
    ],
)
def test_rules_match_flows(content, expected_rows, tmp_path):
    (tmp_path / "allow").write_text(content)
    is_allowed = AllowList.load(tmp_path / "allow").match_flows(FLOWS, "flow_anomaly")
    assert np.flatnonzero(is_allowed).tolist() == expected_rows


def test_behavior_rule_does_not_exclude_flows_from_other_behaviors():
    assert not parse_allow_list("flow_anomaly udp").match_flows(FLOWS).any()


@pytest.mark.parametrize(
    ("line", "expected_rows"),
    [
        ("example.com", [0, 1]),
        ("domain *.EXAMPLE.com.", [0, 1]),
        ("beacon dst example.com", [0]),
        ("bücher.example", [7]),
        ("behavior beacon exfiltration src 10.0.0.1", [0, 1]),
        ("src 10.0.0.1", [0, 1, 3]),
        ("src 10.0.0.1 dst 0.0.0.0/0", [0, 1]),
        ("port-scan", [4, 5]),
        ("src multiple", [5]),
        ("port 1-65535", [0, 1, 2, 3, 9]),
        ("3478/udp", []),
        ("53/udp", []),
        ("10.0.0.53", []),
        ("dns_tunnel dst 10.0.0.53", [6]),
        ("10.0.0.2", [2, 4, 6, 7]),
    ],
)
def test_rules_match_incidents(line, expected_rows):
    assert np.flatnonzero(parse_allow_list(line).match_incidents(INCIDENTS)).tolist() == expected_rows
    assert parse_allow_list(line).match_incidents(INCIDENTS.clear()).shape == (0,)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("10.0.0.300", "not an address"),
        ("not 10.0.0.1", "not an address"),
        ("10.0.0.1 /24", "not an address"),
        ("port 1,000", "not an address"),
        ("10.0.0.5/2", "whole network"),
        ("port 70000", "not a port"),
        ("src", "expected a value"),
        ("tcp port", "expected a value"),
        ("dst udp", "expected a value"),
        ("src dst 10.0.0.1", "expected a value"),
        ("src port 53", "source port"),
        ("src 10.0.1.66 src port 609", "source port"),
        ("src tcp", "expected an address"),
        ("src example.com", "expected an address"),
        ("net 10", "not valid after"),
        ("domain 10.0.0.1", "not valid after"),
        ("src 10.0.0.1 port 53 10.0.0.2", "write src or dst"),
        ("53 udp 80 tcp", "ambiguous"),
        ("src 10.0.0.1 dst 10.0.0.2 src 10.0.0.3 dst 10.0.0.4", "ambiguous"),
        ("icmp port 8", "never match"),
        ("behavior beacons", "unknown behavior"),
        ("proto 256", "protocol number"),
        ("s\0r\0c\0", "UTF-8"),
    ],
)
def test_malformed_or_ambiguous_rule_is_rejected(line, message, tmp_path):
    (tmp_path / "allow").write_text(f"icmp\n{line}")
    with pytest.raises(InputError, match=f"allow: line 2: .*{message}"):
        AllowList.load(tmp_path / "allow")


def test_suggested_rule_matches_only_its_incident():
    lines = [format_allow_rule(incident) for incident in INCIDENTS.iter_rows(named=True)]
    assert lines[0] == "beacon src 10.0.0.1 dst 192.0.2.7 domain updates.example.com port 443 tcp"
    matches = [parse_allow_list(line).match_incidents(INCIDENTS) for line in lines]
    assert np.array_equal(matches, np.eye(len(INCIDENTS), dtype=bool))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.sampled_from(BEHAVIORS),
    st.none() | st.ip_addresses().map(str),
    st.none() | st.ip_addresses().map(str),
    st.none() | st.integers(0, 65535),
    st.sampled_from([None, 1, 6, 17, 47, 58, 132]),
    st.sampled_from([None, "tcp", "src", "beacon", "a.example\n0.0.0.0/0", "a.example # b", "a.example b.example"])
    | st.text("aZ1.-_* \n", max_size=8),
)
def test_suggested_rule_is_one_line_that_hides_no_other_behavior(behavior, source, destination, port, protocol, domain):
    incidents = build_incidents(*((name, source, destination, port, protocol, domain) for name in BEHAVIORS))
    line = format_allow_rule(incidents.row(BEHAVIORS.index(behavior), named=True))
    if line is None:
        assert domain
    else:
        assert line.isprintable()
        assert parse_allow_list(line).match_incidents(incidents).tolist() == [name == behavior for name in BEHAVIORS]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.ip_addresses(), st.integers(0, 128))
def test_network_bounds_agree_with_ipaddress(address, prefix_length):
    network = ipaddress.ip_network((address, min(prefix_length, address.max_prefixlen)), strict=False)
    numbers = [int(network[0]) - 1, int(network[0]), int(network[-1]), int(network[-1]) + 1]
    addresses = [type(address)(number % 2**address.max_prefixlen) for number in numbers]
    incidents = build_incidents(*(("beacon", str(each), None, None, None, None) for each in addresses))
    assume(address.version == 4 or not any(each.ipv4_mapped for each in addresses))
    expected = [each in network for each in addresses]
    assert parse_allow_list(f"src {network}").match_incidents(incidents).tolist() == expected

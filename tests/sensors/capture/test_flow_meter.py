import shutil
import struct
import subprocess
from collections import Counter

import polars as pl
import pytest

from rnn_adv.readers import text
from rnn_adv.sensors.capture import flow_meter
from rnn_adv.sensors.reading import read_events
from tests.support.packets import (
    CLIENT,
    CLIENT6,
    CLOSED_CONNECTION,
    SERVER,
    SERVER6,
    build_connection,
    build_ip,
    build_pcap,
    build_tcp,
    build_udp,
    read_all_events,
    summarize_connections,
)

CLOSED = (CLIENT, 40000, SERVER, 80, "closed", 5, 300, 3, 1120)


@pytest.fixture
def meter_packets(read_content):
    return lambda packets, **options: summarize_connections(read_content(build_pcap(packets, **options))[0])


@pytest.mark.parametrize(
    ("steps", "state"),
    [
        ((">S",), "unanswered"),
        ((">S", ">S", ">S"), "unanswered"),
        ((">F",), "unanswered"),
        ((">S", "<RA"), "rejected"),
        ((">S", "<SA", ">A"), "answered"),
        ((">S", "<SA", ">R"), "reset"),
        (("<SA", ">A", ">FA", "<FA"), "closed"),
        (("<SA", ">S", ">A"), "answered"),
        (("<SA",), "partial"),
        (("<PA 1000", ">A"), "partial"),
        (("<PA 1000", ">FA", "<FA"), "closed"),
        ((">S", "<S", ">SA", "<SA"), "answered"),
    ],
)
@pytest.mark.parametrize("port", [80, 1177])
def test_the_server_is_the_responder_and_the_state_is_zeeks(steps, state, port, meter_packets):
    (connection,) = meter_packets(build_connection(steps, ports=(40000, port)))
    assert connection[:5] == (CLIENT, 40000, SERVER, port, state)
    assert connection[5::2] == tuple(sum(step[0] == direction for step in steps) for direction in "><")


def test_flags_decide_the_direction_before_ports(meter_packets):
    for steps in (CLOSED_CONNECTION, CLOSED_CONNECTION[1:]):
        assert meter_packets(build_connection(steps, ports=(20, 40000)))[0][:4] == (CLIENT, 20, SERVER, 40000)


@pytest.mark.parametrize(
    ("ports", "is_reversed"), [((53, 50000), True), ((53, 2049), False), ((123, 123), False), ((5000, 50000), False)]
)
def test_a_lone_udp_packet_is_a_response_only_from_a_known_port_to_an_ephemeral_one(ports, is_reversed, meter_packets):
    (connection,) = meter_packets([build_ip(SERVER, CLIENT, 17, build_udp(*ports))])
    assert connection[0] == (CLIENT if is_reversed else SERVER)


def test_a_reused_port_starts_a_new_connection(meter_packets):
    assert meter_packets(build_connection() * 10) == [CLOSED] * 10
    attempts = [packet for sequence in (1, 1, 2) for packet in build_connection([">S"], sequence=sequence)]
    assert [connection[5] for connection in meter_packets(attempts)] == [2, 1]
    assert meter_packets(build_connection([">A", "<A"]) + build_connection())[1] == CLOSED


def build_fragments(source, destination, protocol, payload, size, identification=7):
    fragments = []
    for offset in range(0, len(payload), size):
        part, has_more = payload[offset : offset + size], offset + size < len(payload)
        if ":" in source:
            header = struct.pack("!BBHI", protocol, 0, offset | has_more, identification)
            fragments.append(build_ip(source, destination, 44, header + part))
        else:
            field = has_more << 13 | offset // 8
            fragments.append(
                build_ip(source, destination, protocol, part, fragment=field, identification=identification)
            )
    return fragments


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("hosts", "header_bytes"), [((CLIENT, SERVER), 20), ((CLIENT6, SERVER6), 48)])
def test_fragments_count_as_their_datagram(hosts, header_bytes, order, meter_packets):
    first, second = (
        build_fragments(*hosts, 17, build_udp(port, 500, bytes(3992)), 1480, port) for port in (4000, 4001)
    )
    interleaved = [fragment for pair in zip(first, second, strict=True) for fragment in pair]
    assert sorted(meter_packets(interleaved[::order])) == [
        (hosts[0], port, hosts[1], 500, "unanswered", 1, 4000 + header_bytes, 0, 0) for port in (4000, 4001)
    ]


def test_fragments_are_joined_across_blocks_and_one_without_a_first_still_counts(meter_packets, monkeypatch):
    fragments = build_fragments(CLIENT, SERVER, 17, build_udp(40000, 500, bytes(2000)), 1480)
    monkeypatch.setattr(text, "BLOCK_SIZE", 1600)
    assert meter_packets(fragments) == [(CLIENT, 40000, SERVER, 500, "unanswered", 1, 2028, 0, 0)]
    assert meter_packets(fragments[1:]) == [(CLIENT, 0, SERVER, 0, "unanswered", 1, 548, 0, 0)]


def test_a_syn_in_tiny_fragments_is_a_connection_attempt(meter_packets):
    fragments = build_fragments(CLIENT, SERVER, 6, build_tcp(40000, 22, "S"), 8)
    assert meter_packets(fragments) == [(CLIENT, 40000, SERVER, 22, "unanswered", 1, 40, 0, 0)]


def test_sizes_are_those_on_the_wire(meter_packets):
    assert meter_packets(build_connection(), snap_length=40) == [CLOSED]
    assert meter_packets(build_connection(hosts=(CLIENT6, SERVER6)), snap_length=82)[0][5:] == (5, 400, 3, 1180)
    offloaded = build_ip(CLIENT, SERVER, 6, build_tcp(40000, 80, "A", bytes(9000)), length=0)
    assert meter_packets([offloaded], snap_length=100)[0][6] == 9040


def test_icmp_flows_are_split_by_type_and_pair_requests_with_replies(meter_packets):
    messages = [
        (">", 8, 0),
        ("<", 0, 0),
        (">", 13, 0),
        ("<", 3, 3),
        ("<", 3, 1),
        (">", 3, 3),
        ("<", 18, 0),
        (">", 17, 0),
    ]
    packets = [
        build_ip(*(CLIENT, SERVER)[:: 1 if direction == ">" else -1], 1, bytes([icmp_type, code]) + bytes(6))
        for direction, icmp_type, code in messages
    ]
    assert [(flow[0], flow[1], flow[3], flow[4]) for flow in meter_packets(packets)] == [
        (CLIENT, 8, 0, "answered"),
        (CLIENT, 13, 0, "unanswered"),
        (SERVER, 3, 3, "unanswered"),
        (SERVER, 3, 1, "unanswered"),
        (CLIENT, 3, 3, "unanswered"),
        (CLIENT, 17, 0, "answered"),
    ]


def test_the_protocol_is_the_one_after_ipv6_extension_headers(read_content):
    report = build_ip("fe80::1", "ff02::16", 0, b"\x3a\0\x05\x02\0\0\x01\0" + bytes([143]) + bytes(27))
    events, _, _ = read_content(build_pcap([report, build_ip(CLIENT, SERVER, 50, bytes(range(40)))]))
    assert events.connections.select("protocol", "src_port", "dest_port").rows() == [(58, 143, 0), (50, 0, 0)]


def test_idle_timeouts_end_flows(meter_packets):
    udp, (tcp,) = build_ip(CLIENT, SERVER, 17, build_udp(123, 123)), build_connection([">A"])
    assert [flow[5] for flow in meter_packets([udp] * 3, times=[0, 59, 120])] == [2, 1]
    assert [flow[5] for flow in meter_packets([tcp] * 3, times=[0, 299, 600])] == [2, 1]


def test_packets_out_of_order_or_with_a_wrong_time_split_no_other_flow(meter_packets):
    assert meter_packets(build_connection(), times=[1, 0.9, 1.1, 1.3, 1.2, 1.4, 1.5, 1.6]) == [CLOSED]
    packets = build_connection()
    packets.insert(3, build_ip(CLIENT, SERVER, 17, build_udp(123, 123)))
    assert meter_packets(packets, times=[0, 1, 2, 10**8, 3, 4, 5, 6, 7])[0] == CLOSED


def test_flows_leave_memory_when_idle_or_past_the_limit(write_input, monkeypatch):
    packets = [packet for port in range(40000, 40060) for packet in build_connection([">S"], ports=(port, 80))]
    monkeypatch.setattr(text, "BLOCK_SIZE", 300)
    batches = list(read_events(write_input(build_pcap(packets, times=range(0, 6000, 100)))))
    assert sum(len(batch.rows) for batch in batches) == 60
    assert len(batches[-1].rows) < 15
    monkeypatch.setattr(flow_meter, "MAX_OPEN_FLOWS", 8)
    batches = list(read_events(write_input(build_pcap(packets))))
    assert [row for batch in batches for row in batch.rows] == list(range(1, 61))
    assert len(batches[-1].rows) <= 8


def test_a_real_scan_gives_the_connections_that_zeek_logged(data):
    ours, zeeks = (read_all_events(data / "pcap" / "nmap" / name)[0] for name in ("nmap.pcapng", "conn.log"))
    assert len(zeeks.connections) == 1008
    assert sorted(summarize_connections(ours)) == sorted(summarize_connections(zeeks))


def test_real_captures_give_the_packets_and_bytes_that_tshark_counts(data):
    if not shutil.which("tshark"):
        pytest.skip("tshark is not installed")
    path, expected, actual = data / "pcap" / "http_espn.pcapng", Counter(), Counter()
    fields = [f"-e{name}" for name in ("ip.src", "ip.dst", "ip.len", "tcp.srcport", "udp.srcport")]
    output = subprocess.run(["tshark", "-nr", path, "-Tfields", *fields], capture_output=True, text=True, check=True)
    for source, destination, size, port in map(str.split, output.stdout.splitlines()):
        expected.update(
            {(source, destination, int(port), "pkts"): 1, (source, destination, int(port), "ip_bytes"): int(size)}
        )
    connections = read_all_events(path)[0].connections
    for side, ends in (("orig", ("src_ip", "dest_ip", "src_port")), ("resp", ("dest_ip", "src_ip", "dest_port"))):
        for counter in ("pkts", "ip_bytes"):
            for *key, value in connections.select(*ends, pl.lit(counter), f"{side}_{counter}").rows():
                actual[*key] += value
    assert +actual == expected

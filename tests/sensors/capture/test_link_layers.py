"""Every link type and encapsulation gives the connection that raw IP gives."""

import shutil
import struct
import subprocess

import pytest

from tests.support.packets import (
    CLIENT,
    CLIENT6,
    SERVER,
    SERVER6,
    build_connection,
    build_ethernet,
    build_ip,
    build_pcap,
    build_udp,
    get_ether_type,
    summarize_connections,
)

SERVER_PORTS = struct.pack("!HH", 80, 40000)
RADIOTAP = struct.pack("<BBHI", 0, 0, 8, 0)


def build_llc(packet):
    return b"\xaa\xaa\x03\0\0\0" + get_ether_type(packet) + packet


def build_wifi(packet, control=b"\x08\x01", extra_bytes=0):
    return control + bytes(22 + extra_bytes) + build_llc(packet)


def build_ppp(packet):
    return (b"\x00\x21" if packet[0] >> 4 == 4 else b"\x00\x57") + packet


def build_pppoe(packet):
    return struct.pack("!BBHH", 0x11, 0, 1, len(packet) + 2) + build_ppp(packet)


def build_loopback(packet, order):
    return struct.pack(f"{order}I", 2 if packet[0] >> 4 == 4 else 24) + packet


def build_nflog(packet):
    family = 2 if packet[0] >> 4 == 4 else 10
    return struct.pack("<BBHHH5s3xHH", family, 0, 0, 9, 10, b"drop", 4 + len(packet), 9) + packet


def build_tunnel(protocol, payload):
    return build_ethernet(build_ip("192.0.2.1", "192.0.2.2", protocol, payload))


def build_udp_tunnel(port, payload):
    return build_tunnel(17, build_udp(50000, port, payload))


def build_gtp(packet):
    return struct.pack("!BBHI", 0x34, 0xFF, len(packet) + 8, 1) + b"\0\0\0\x85\x01\0\x01\0" + packet


# By name: the link type, and the function from an IP packet to a frame.
ENCAPSULATIONS = {
    "ethernet": (1, build_ethernet),
    "padded ethernet": (1, lambda packet: build_ethernet(packet).ljust(64, b"\0")),
    "vlan": (1, lambda packet: build_ethernet(packet, b"\x81\x00\x00\x05")),
    "vlan in one direction": (1, lambda packet: build_ethernet(packet, b"\x81\x00\x00\x05" * (SERVER_PORTS in packet))),
    "qinq": (1, lambda packet: build_ethernet(packet, b"\x88\xa8\x00\x05\x81\x00\x00\x06")),
    "vn-tag": (1, lambda packet: build_ethernet(packet, b"\x89\x26\0\0\0\0")),
    "802.3": (1, lambda packet: bytes(12) + struct.pack("!H", len(packet) + 8) + build_llc(packet)),
    "mpls": (1, lambda packet: bytes(12) + b"\x88\x47\x00\x01\x00\x40\x00\x02\x01\x40" + packet),
    "pseudowire": (1, lambda packet: bytes(12) + b"\x88\x47\x00\x02\x01\x40" + bytes(4) + build_ethernet(packet)),
    "pppoe": (1, lambda packet: bytes(12) + b"\x88\x64" + build_pppoe(packet)),
    "null": (0, lambda packet: build_loopback(packet, "<")),
    "loop": (108, lambda packet: build_loopback(packet, ">")),
    "sll": (113, lambda packet: struct.pack("!HHH8x", 0, 1, 6) + get_ether_type(packet) + packet),
    "sll2": (276, lambda packet: get_ether_type(packet) + struct.pack("!HIHBB8x", 0, 2, 1, 0, 6) + packet),
    "ppp": (9, lambda packet: b"\xff\x03" + build_ppp(packet)),
    "cisco hdlc": (104, lambda packet: b"\x0f\x00" + get_ether_type(packet) + packet),
    "802.11": (105, build_wifi),
    "radiotap with qos": (127, lambda packet: RADIOTAP + build_wifi(packet, b"\x88\x01", 2)),
    "radiotap with four addresses": (127, lambda packet: RADIOTAP + build_wifi(packet, b"\x08\x03", 6)),
    "ppi": (192, lambda packet: struct.pack("<BBHI", 0, 0, 8, 105) + build_wifi(packet)),
    "pktap": (258, lambda packet: struct.pack("<III96x", 108, 1, 1) + build_ethernet(packet)),
    "pflog": (117, lambda packet: bytes([61, 2 if packet[0] >> 4 == 4 else 24]) + bytes(62) + packet),
    "nflog": (239, build_nflog),
    "ip in ip": (1, lambda packet: build_tunnel(4 if packet[0] >> 4 == 4 else 41, packet)),
    "gre with a key": (1, lambda packet: build_tunnel(47, b"\x20\x00" + get_ether_type(packet) + bytes(4) + packet)),
    "erspan 1": (1, lambda packet: build_tunnel(47, b"\0\0\x88\xbe" + build_ethernet(packet))),
    "erspan 2": (1, lambda packet: build_tunnel(47, b"\x10\0\x88\xbe\0\0\0\0\x10" + bytes(7) + build_ethernet(packet))),
    "erspan 3": (
        1,
        lambda packet: build_tunnel(47, b"\x10\0\x22\xeb\0\0\0\0\x20" + bytes(11) + build_ethernet(packet)),
    ),
    "vxlan": (1, lambda packet: build_udp_tunnel(4789, b"\x08" + bytes(7) + build_ethernet(packet))),
    "geneve": (1, lambda packet: build_udp_tunnel(6081, b"\x01\0" + get_ether_type(packet) + bytes(8) + packet)),
    "gtp": (1, lambda packet: build_udp_tunnel(2152, build_gtp(packet))),
    "tzsp": (1, lambda packet: build_udp_tunnel(37008, b"\x01\0\0\x01\0\x01" + build_ethernet(packet))),
    "capwap": (1, lambda packet: build_udp_tunnel(5247, b"\0\x10\x02\0\0\0\0\0" + build_ethernet(packet))),
}


def build_capture(name):
    link_type, build_frame = ENCAPSULATIONS[name]
    return build_pcap(map(build_frame, build_connection() + build_connection(hosts=(CLIENT6, SERVER6))), link_type)


@pytest.mark.parametrize("name", ENCAPSULATIONS)
def test_each_encapsulation_gives_the_same_connections(name, read_content):
    events, counts, errors = read_content(build_capture(name))
    assert summarize_connections(events) == [
        (CLIENT, 40000, SERVER, 80, "closed", 5, 300, 3, 1120),
        (CLIENT6, 40000, SERVER6, 80, "closed", 5, 400, 3, 1180),
    ]
    assert (counts.used, counts.total, errors) == (16, 16, [])


def test_tshark_decodes_the_frames_that_these_tests_build(tmp_path):
    if not (shutil.which("tshark") and shutil.which("mergecap")):
        pytest.skip("Wireshark's command-line tools are not installed")
    for name in ENCAPSULATIONS:
        (tmp_path / name).write_bytes(build_capture(name))
    merged = tmp_path / "merged"
    subprocess.run(["mergecap", "-a", "-w", merged, *(tmp_path / name for name in ENCAPSULATIONS)], check=True)
    command = ["tshark", "-n", "-r", merged, "-T", "fields", "-e", "tcp.dstport"]
    ports = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    expected = ["80", "40000", "80", "80", "40000", "80", "40000", "80"] * 2
    assert [name for index, name in enumerate(ENCAPSULATIONS) if ports[16 * index :][:16] != expected] == []


def test_packets_without_a_flow_are_counted_by_reason(read_content):
    arp, invalid_version = bytes(12) + b"\x08\x06" + bytes(28), bytes(12) + b"\x08\x00\x55" + bytes(39)
    _, counts, _ = read_content(build_pcap([arp, arp, invalid_version, *map(build_ethernet, build_connection())], 1))
    assert (counts.used, counts.unreadable) == (8, 0)
    assert counts.skipped == {"packets that are not IP": 2, "packets with an invalid IP header": 1}
    _, counts, _ = read_content(build_pcap([b"\x08\x41" + bytes(80), b"\x80\x00" + bytes(80)], 105))
    assert counts.skipped == {"encrypted 802.11 frames": 1, "packets that are not IP": 1}


def test_a_tunnel_that_holds_no_ip_packet_is_itself_the_flow(read_content):
    frame = build_udp_tunnel(4789, b"\x08" + bytes(7) + bytes(12) + b"\x08\x06" + bytes(28))
    events, _, _ = read_content(build_pcap([frame], 1))
    assert summarize_connections(events) == [("192.0.2.1", 50000, "192.0.2.2", 4789, "unanswered", 1, 78, 0, 0)]


def test_tunnels_nested_past_the_limit_still_count(read_content):
    packet = build_connection()[0]
    for _ in range(100):
        packet = build_ip(CLIENT, SERVER, 4, packet)
    events, counts, _ = read_content(build_pcap([packet]))
    assert (events.connections["protocol"].to_list(), counts.used) == ([4], 1)

"""Packets and capture files, built byte by byte from the formats' specifications."""

import socket
import struct

import polars as pl

from rnn_adv.readers.accounting import InputCounts
from rnn_adv.sensors.events import Events
from rnn_adv.sensors.reading import read_events

START = 1_700_000_000
CLIENT, SERVER = "10.0.0.1", "10.0.0.2"
CLIENT6, SERVER6 = "2001:db8::1", "2001:db8::2"
FLAG_BITS = {"F": 1, "S": 2, "R": 4, "P": 8, "A": 16}
# One closed connection: the direction, flags and payload size of each packet.
CLOSED_CONNECTION = (">S", "<SA", ">A", ">PA 100", "<PA 1000", ">FA", "<FA", ">A")


def build_ip(source, destination, protocol, payload, *, fragment=0, identification=1, length=None):
    """Return an IP packet. For IPv4, `fragment` is the field of flags and offset, and `length` overrides the size."""
    if ":" in source:
        addresses = b"".join(socket.inet_pton(socket.AF_INET6, address) for address in (source, destination))
        return struct.pack("!IHBB", 6 << 28, len(payload), protocol, 64) + addresses + payload
    length = 20 + len(payload) if length is None else length
    header = struct.pack("!BBHHHBBH", 0x45, 0, length, identification, fragment, 64, protocol, 0)
    return header + socket.inet_aton(source) + socket.inet_aton(destination) + payload


def build_tcp(src_port, dest_port, flags, payload=b"", sequence=0):
    bits = sum(FLAG_BITS[flag] for flag in flags)
    return struct.pack("!HHIIBBHHH", src_port, dest_port, sequence, 0, 0x50, bits, 1000, 0, 0) + payload


def build_udp(src_port, dest_port, payload=b""):
    return struct.pack("!HHHH", src_port, dest_port, 8 + len(payload), 0) + payload


def get_ether_type(packet):
    return b"\x08\x00" if packet[0] >> 4 == 4 else b"\x86\xdd"


def build_ethernet(packet, tags=b""):
    return b"\x02" * 12 + tags + get_ether_type(packet) + packet


def build_connection(steps=CLOSED_CONNECTION, hosts=(CLIENT, SERVER), ports=(40000, 80), sequence=0):
    """Return the IP packets of a TCP connection. A step is `>` from the client or `<`, flags, and a payload size."""
    packets = []
    for step in steps:
        flags, _, size = step[1:].partition(" ")
        order = 1 if step[0] == ">" else -1
        packets.append(build_ip(*hosts[::order], 6, build_tcp(*ports[::order], flags, bytes(int(size or 0)), sequence)))
    return packets


def build_pcap(frames, link_type=101, *, times=None, snap_length=262144, order="<", magic=0xA1B2C3D4):
    """Return a pcap file. `times` are seconds after `START`; by default the frames are 10 ms apart."""
    content = [struct.pack(f"{order}IHHiIII", magic, 2, 4, 0, 0, snap_length, link_type)]
    for index, frame in enumerate(frames):
        seconds, microseconds = divmod(round(1e6 * (index / 100 if times is None else times[index])), 10**6)
        fraction = microseconds * (1000 if magic == 0xA1B23C4D else 1)
        content.append(struct.pack(f"{order}4I", START + seconds, fraction, min(len(frame), snap_length), len(frame)))
        content.append(bytes(8 * (magic == 0xA1B2CD34)) + frame[:snap_length])
    return b"".join(content)


def build_block(block_type, body, order="<"):
    body += bytes(-len(body) % 4)
    length = struct.pack(f"{order}I", len(body) + 12)
    return struct.pack(f"{order}I", block_type) + length + body + length


def build_section(order="<"):
    return build_block(0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1), order)


def build_interface(link_type, options=b"", order="<", snap_length=0):
    return build_block(1, struct.pack(f"{order}HHI", link_type, 0, snap_length) + options, order)


def build_packet_block(frame, ticks, interface=0, order="<", snap_length=None):
    captured = frame[:snap_length]
    header = struct.pack(f"{order}5I", interface, *divmod(ticks, 1 << 32), len(captured), len(frame))
    return build_block(6, header + captured, order)


def build_pcapng(frames, link_type=101, order="<"):
    packets = (build_packet_block(frame, START * 10**6 + 10_000 * i, 0, order) for i, frame in enumerate(frames))
    return build_section(order) + build_interface(link_type, order=order) + b"".join(packets)


def read_all_events(source):
    """Return the events, counts and errors of `source`, each joined over its batches."""
    batches = list(read_events(source))
    counts = InputCounts(batches[0].counts.unit)
    for batch in batches:
        counts.add_counts(batch.counts)
    frames = {name: pl.concat(getattr(batch.events, name) for batch in batches) for name in vars(Events())}
    return Events(**frames), counts, [error for batch in batches for error in batch.errors.values()]


def summarize_connections(events):
    """Return each connection as (src_ip, src_port, dest_ip, dest_port, state, packets and bytes each way)."""
    counters = ("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes")
    return events.connections.select("src_ip", "src_port", "dest_ip", "dest_port", "state", *counters).rows()

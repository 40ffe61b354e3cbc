"""The IP and transport headers of a block of packets, as one structured array."""

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_unmanaged_kernel
from rnn_adv.readers.capture import PacketBlock
from rnn_adv.sensors.capture.link_layers import (
    IPV4,
    IPV6,
    TRUNCATED,
    compile_helper,
    decode_link_header,
    decode_tunnel,
    find_ip_header,
    read_integer,
)  # fmt: skip
from rnn_adv.sensors.protocols import ICMP, ICMPV6, SCTP, TCP, UDP

DECODED, MALFORMED, INVALID_TIME = 0, -5, -6  # outcomes, beside the negative codes of `link_layers`
WHOLE, FIRST_FRAGMENT, LATER_FRAGMENT = range(3)
_MAX_TUNNEL_DEPTH = 8
_MAX_EXTENSION_HEADERS = 16
_HOP_BY_HOP, _ROUTING, _FRAGMENT, _AUTHENTICATION, _DESTINATION_OPTIONS = 0, 43, 44, 51, 60
_FLOW_FIELDS = ("src_ip", "dest_ip", "src_port", "dest_port", "protocol")

PACKET = np.dtype(
    [
        ("time", np.int64),  # microseconds since 1970
        ("src_ip", np.uint8, 16),  # IPv4 is mapped into IPv6
        ("dest_ip", np.uint8, 16),
        ("datagram", np.uint64),  # a hash that the fragments of one datagram share
        ("ip_bytes", np.int64),  # on the wire; of a later fragment, only those that it adds to its datagram
        ("header_bytes", np.int64),  # of a later fragment
        ("payload_start", np.int64),  # offsets in the block's data of the captured TCP or UDP payload
        ("payload_end", np.int64),
        ("sequence", np.uint32),
        ("src_port", np.uint16),  # for ICMP, the type
        ("dest_port", np.uint16),  # for ICMP, the code
        ("protocol", np.uint8),
        ("tcp_flags", np.uint8),
        ("fragment", np.uint8),
        ("outcome", np.int8),
    ],
    align=True,
)


@compile_helper
def _decode_ip_header(packet: Array, layer: int, offset: int) -> tuple[int, int, int, int, int]:
    """Return the protocol or a negative outcome, the payload's offset, the stated length, and two fragment values.

    Those are the identification, or -1 for a whole datagram, and the fragment's offset in bytes.
    """
    if offset < 0 or offset + (20 if layer == IPV4 else 40) > len(packet):
        return TRUNCATED, 0, 0, -1, 0
    if packet[offset] >> 4 != (4 if layer == IPV4 else 6):
        return MALFORMED, 0, 0, -1, 0
    if layer == IPV4:
        header_bytes, length = 4 * read_integer(packet, offset, 1) & 0x3C, read_integer(packet, offset + 2, 2)
        if header_bytes < 20 or 0 < length < header_bytes:
            return MALFORMED, 0, 0, -1, 0
        fragment = read_integer(packet, offset + 6, 2) & 0x3FFF
        identification = read_integer(packet, offset + 4, 2) if fragment else -1
        return (
            read_integer(packet, offset + 9, 1),
            offset + header_bytes,
            length,
            identification,
            fragment << 3 & 0xFFF8,
        )
    protocol, length = read_integer(packet, offset + 6, 1), read_integer(packet, offset + 4, 2)
    offset, identification, fragment_offset = offset + 40, -1, 0
    for _ in range(_MAX_EXTENSION_HEADERS):
        if fragment_offset or protocol not in (_HOP_BY_HOP, _ROUTING, _FRAGMENT, _AUTHENTICATION, _DESTINATION_OPTIONS):
            break
        if offset + 8 > len(packet):
            return TRUNCATED, 0, 0, -1, 0
        size = read_integer(packet, offset + 1, 1)
        size = 8 if protocol == _FRAGMENT else 4 * size + 8 if protocol == _AUTHENTICATION else 8 * size + 8
        if protocol == _FRAGMENT:
            identification = read_integer(packet, offset + 4, 4)
            fragment_offset = read_integer(packet, offset + 2, 2) & 0xFFF8
        protocol, offset = read_integer(packet, offset, 1), offset + size
    return protocol, offset, length + 40 if length else 0, identification, fragment_offset


@compile_helper
def _copy_addresses(packet: Array, layer: int, offset: int, record: np.void) -> None:
    size, start = (4, offset + 12) if layer == IPV4 else (16, offset + 8)
    for index in range(16 - size):
        record["src_ip"][index] = record["dest_ip"][index] = 0xFF * (index >= 10)
    for index in range(size):
        record["src_ip"][16 - size + index] = packet[start + index]
        record["dest_ip"][16 - size + index] = packet[start + size + index]


@compile_helper
def _hash_datagram(record: np.void, identification: int) -> np.uint64:
    value = np.uint64(identification)
    for index in range(16):
        pair = np.uint64(record["src_ip"][index]) << np.uint64(8) | np.uint64(record["dest_ip"][index])
        value = (value * np.uint64(0x9E3779B97F4A7C15)) ^ pair
    return value


@compile_helper
def _decode_transport(packet: Array, start: int, offset: int, end: int, record: np.void) -> int:
    """Fill in `record` from the header at `offset`; return the outcome. The payload ends at `end` on the wire."""
    protocol = record["protocol"]
    size = 1 if protocol in (ICMP, ICMPV6) else 2 if protocol in (TCP, UDP, SCTP) else 0
    if min(offset + (14 if protocol == TCP else 2 * size), end) > len(packet):
        return TRUNCATED
    packet = packet[:end]
    record["src_port"] = max(read_integer(packet, offset, size), 0)
    record["dest_port"] = max(read_integer(packet, offset + size, size), 0)
    if protocol == TCP:
        record["sequence"] = max(read_integer(packet, offset + 4, 4), 0)
        record["tcp_flags"] = max(read_integer(packet, offset + 13, 1), 0)
    header_bytes = 8 if protocol == UDP else max(read_integer(packet, offset + 12, 1) >> 4 << 2, 20)
    if protocol in (TCP, UDP):
        record["payload_start"], record["payload_end"] = start + offset + header_bytes, start + len(packet)
    return DECODED


@compile_helper
def _decode_packet(packet: Array, start: int, wire_length: int, link_type: int, record: np.void) -> int:
    """Fill in `record` from the innermost IP header of `packet`, which is at `start` in its block."""
    layer, offset = decode_link_header(packet, link_type)
    outcome, end, payload_offset = DECODED, max(wire_length, len(packet)), -1
    for depth in range(_MAX_TUNNEL_DEPTH):
        layer, offset = find_ip_header(packet[:end], layer, offset)
        protocol, next_offset, length, identification, fragment_offset = (layer, 0, 0, -1, 0)
        if layer in (IPV4, IPV6):
            protocol, next_offset, length, identification, fragment_offset = _decode_ip_header(
                packet[:end], layer, offset
            )
        if protocol < 0:  # a tunnel whose content is not IP is itself the flow
            outcome = DECODED if depth else protocol
            break
        # With segmentation offload, the stated length is 0. Some tools write the snap length as the wire length.
        end = end if not length else min(offset + length, end) if depth else offset + length
        _copy_addresses(packet, layer, offset, record)
        record["protocol"], record["ip_bytes"], payload_offset = protocol, end - offset, next_offset
        if identification >= 0 and record["fragment"] == WHOLE:
            record["datagram"] = _hash_datagram(record, identification)
            record["fragment"] = LATER_FRAGMENT if fragment_offset else FIRST_FRAGMENT
        if fragment_offset:
            record["header_bytes"] = min(next_offset, end) - offset
            if protocol == TCP and fragment_offset == 8:  # a scanner's tiny fragments split the TCP header
                record["tcp_flags"] = max(read_integer(packet[:end], next_offset + 5, 1), 0)
            return DECODED
        layer, offset = decode_tunnel(packet[:end], protocol, next_offset)
    if outcome == DECODED:
        outcome = _decode_transport(packet, start, payload_offset, end, record)
    return MALFORMED if outcome == TRUNCATED and wire_length <= len(packet) else outcome


@compile_unmanaged_kernel
def _decode_packets(
    data: Array, offsets: Array, captured_lengths: Array, wire_lengths: Array, link_types: Array, packets: Array
) -> None:
    for index in range(len(packets)):
        packet, record = data[offsets[index] : offsets[index] + captured_lengths[index]], packets[index]
        record["outcome"] = _decode_packet(packet, offsets[index], wire_lengths[index], link_types[index], record)


class PacketDecoder:
    """Decodes a capture's blocks in order. A later fragment gets the flow of its datagram's first fragment."""

    def __init__(self) -> None:
        self._previous_first_fragments = np.zeros(0, PACKET)

    def decode_block(self, block: PacketBlock) -> Array:
        """Return a `PACKET` for each packet of `block`. Only those with the outcome `DECODED` have other values."""
        packets = np.zeros(len(block.offsets), PACKET)
        _decode_packets(
            block.data, block.offsets, block.captured_lengths, block.wire_lengths, block.link_types, packets
        )
        packets["time"] = block.times
        packets["outcome"][block.times < 0] = INVALID_TIME
        self._assign_fragments(packets)
        return packets

    def _assign_fragments(self, packets: Array) -> None:
        own_first = packets[(packets["fragment"] == FIRST_FRAGMENT) & (packets["outcome"] == DECODED)]
        first = np.concatenate([own_first, self._previous_first_fragments], dtype=PACKET)
        self._previous_first_fragments = own_first
        later = np.flatnonzero(packets["fragment"] == LATER_FRAGMENT)
        if not len(later):
            return
        datagrams, first_indices = np.unique(first["datagram"], return_index=True)
        has_first = np.isin(packets["datagram"][later], datagrams)
        packets["fragment"][later[~has_first]] = WHOLE  # it counts as a packet of a flow without ports
        later = later[has_first]
        matches = first[first_indices[np.searchsorted(datagrams, packets["datagram"][later])]]
        for name in (*_FLOW_FIELDS, "sequence"):
            packets[name][later] = matches[name]
        packets["ip_bytes"][later] -= packets["header_bytes"][later]

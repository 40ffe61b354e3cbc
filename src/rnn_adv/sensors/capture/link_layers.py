"""Compiled decoders that find the next IP header behind link-layer headers and tunnels.

A layer is named by its EtherType, or by one of the codes below. Each decoder returns a layer and its offset.
"""

from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from rnn_adv.arrays import Array
from rnn_adv.sensors.protocols import UDP

IPV4, IPV6 = 0x0800, 0x86DD
NOT_IP, ENCRYPTED, UNKNOWN_LINK_TYPE, TRUNCATED = -2, -3, -4, -1  # `read_integer` gives -1 past the end
_ETHERNET, _PPP, _MPLS, _PPPOE = 0x6558, 0x880B, 0x8847, 0x8864
_ANY_IP, _WIFI, _LLC = 0x10000, 0x10001, 0x10002
_MAX_LAYERS = 32
_GRE, _IP_IN_IP, _IPV6_IN_IP = 47, 4, 41
_VXLAN_PORTS, _GENEVE_PORT, _GTP_PORT, _TZSP_PORT, _CAPWAP_PORT = (4789, 8472), 6081, 2152, 37008, 5247


def compile_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` callable from kernels. Unlike `compile_inline`, compile it once for all constant arguments."""
    return register_jitable(function)


@compile_helper
def read_integer(packet: Array, offset: int, size: int) -> int:
    """Return the big-endian unsigned integer of `size` bytes at `offset`, or -1 if `packet` does not hold it."""
    if offset < 0 or offset + size > len(packet):
        return -1
    value = 0
    for index in range(offset, offset + size):
        value = value << 8 | packet[index]
    return value


@compile_helper
def _read_little_endian(packet: Array, offset: int) -> int:
    """Return the 16-bit integer at `offset`, or -1."""
    value = read_integer(packet, offset, 2)
    return value if value < 0 else value >> 8 | (value & 0xFF) << 8


@compile_helper
def _decode_nflog(packet: Array) -> tuple[int, int]:
    """Find the payload attribute. Attributes are in the byte order of the host that wrote them."""
    offset, is_big_endian = 4, read_integer(packet, 6, 1) == 0
    while offset + 4 <= len(packet):
        length = read_integer(packet, offset, 2) if is_big_endian else _read_little_endian(packet, offset)
        if packet[offset + 2 + is_big_endian] == 9:
            return _ANY_IP, offset + 4
        offset += max((length + 3) & ~3, 4)
    return NOT_IP, 0


@compile_helper
def decode_link_header(packet: Array, link_type: int) -> tuple[int, int]:
    """Decode the first header of `packet`. `link_type` is a LINKTYPE number of tcpdump.org's registry."""
    offset = 0
    if link_type == 192:  # PPI
        link_type, offset = _read_little_endian(packet, 4), _read_little_endian(packet, 2)
    elif link_type == 149 or link_type == 258:  # Apple's PKTAP
        link_type, offset = _read_little_endian(packet, 8), _read_little_endian(packet, 0)
    if link_type < 0 or offset < 0:
        return TRUNCATED, 0
    if link_type == 1:
        return _ETHERNET, offset
    if link_type in (12, 14, 101, 228, 229):  # raw IP
        return _ANY_IP, offset
    if link_type == 0 or link_type == 108:  # BSD loopback; address families differ between systems
        return _ANY_IP, offset + 4
    if link_type == 113 or link_type == 276:  # Linux cooked, versions 1 and 2
        type_offset, size, device_offset = (14, 16, 2) if link_type == 113 else (0, 20, 8)
        layer = read_integer(packet, offset + type_offset, 2)
        if read_integer(packet, offset + device_offset, 2) in (778, 823):  # a GRE device gives no EtherType
            layer = _ANY_IP
        return NOT_IP if 0 <= layer <= 1500 else layer, offset + size
    if link_type == 104 or (link_type == 50 and read_integer(packet, offset, 1) & 0x7F == 0x0F):  # Cisco HDLC
        return read_integer(packet, offset + 2, 2), offset + 4
    if link_type in (9, 50, 204):  # PPP; 204 starts with a direction
        return _PPP, offset + (link_type == 204)
    if link_type == 51:
        return _PPPOE, offset
    if link_type == 105:
        return _WIFI, offset
    if link_type == 127:  # radiotap
        return _WIFI, offset + _read_little_endian(packet, offset + 2)
    if link_type == 119 or link_type == 163:  # Prism and AVS
        is_avs = read_integer(packet, offset, 3) == 0x802110
        return _WIFI, offset + (read_integer(packet, offset + 4, 4) if is_avs else 144)
    if link_type == 117:  # pflog
        return _ANY_IP, offset + ((read_integer(packet, offset, 1) + 3) & ~3)
    if link_type == 109:  # OpenBSD's enc
        return _ANY_IP, offset + 12
    if link_type == 226:  # Solaris ipnet
        return _ANY_IP, offset + 24
    if link_type == 100 or link_type == 106:  # LLC over ATM
        return _LLC, offset
    if link_type == 239 and offset == 0:
        return _decode_nflog(packet)
    return UNKNOWN_LINK_TYPE, 0


@compile_helper
def _decode_wifi(packet: Array, offset: int) -> tuple[int, int]:
    control = read_integer(packet, offset, 2)
    if control < 0:
        return TRUNCATED, offset
    if control & 0x4C00 != 0x0800:  # not a data frame, or one without a body
        return NOT_IP, offset
    has_qos = control & 0x8000 != 0
    offset += 24 + 6 * (control & 3 == 3) + 2 * has_qos + 4 * (has_qos and control & 0x80 != 0)
    # Padding, or the initialization vector of a frame that the driver has decrypted, may precede the LLC header.
    for gap in (0, 2, 4, 8, 14):  # 14 is the header of an aggregate's first subframe
        if read_integer(packet, offset + gap, 3) == 0xAAAA03:
            return _LLC, offset + gap
    return ENCRYPTED if control & 0x40 else NOT_IP, offset


@compile_helper
def find_ip_header(packet: Array, layer: int, offset: int) -> tuple[int, int]:
    """Decode from `layer` at `offset` up to `IPV4`, `IPV6` or a negative code."""
    for _ in range(_MAX_LAYERS):
        if layer < 0 or layer in (IPV4, IPV6):
            return layer, offset
        if offset < 0 or offset >= len(packet):
            return TRUNCATED, offset
        if layer == _ETHERNET:
            layer, offset = read_integer(packet, offset + 12, 2), offset + 14
        elif layer in (0x8100, 0x88A8, 0x9100, 0x9200):  # VLAN tags
            layer, offset = read_integer(packet, offset + 2, 2), offset + 4
        elif layer == 0x8926 or layer == 0x8909 or layer == 0x893F:  # VN-Tag, Cisco metadata, E-Tag
            size = 4 if layer == 0x8926 else 6
            layer, offset = read_integer(packet, offset + size, 2), offset + size + 2
        elif layer == 0x88E7:  # provider backbone bridging
            layer, offset = _ETHERNET, offset + 4
        elif layer == _LLC or layer <= 1500:  # up to 1500, the field is an 802.3 length
            is_snap = read_integer(packet, offset, 5) == 0xAAAA030000
            layer, offset = read_integer(packet, offset + 6, 2) if is_snap else NOT_IP, offset + 8
        elif layer == _MPLS or layer == _MPLS + 1:
            is_last_label, offset = read_integer(packet, offset + 2, 1) & 1, offset + 4
            if is_last_label and read_integer(packet, offset, 1) >> 4 == 0:  # a pseudowire's control word
                layer, offset = _ETHERNET, offset + 4
            elif is_last_label:
                layer = _ANY_IP
        elif layer == _PPPOE:
            layer, offset = _PPP, offset + 6
        elif layer == _PPP:
            offset += 2 * (read_integer(packet, offset, 2) == 0xFF03)
            size = 1 if read_integer(packet, offset, 1) & 1 else 2
            protocol, offset = read_integer(packet, offset, size), offset + size
            layer = _ANY_IP if protocol in (0x21, 0x57) else _MPLS if protocol == 0x281 else NOT_IP
        elif layer == _WIFI:
            layer, offset = _decode_wifi(packet, offset)
        elif layer == _ANY_IP:
            version = packet[offset] >> 4
            layer = IPV4 if version == 4 else IPV6 if version == 6 else NOT_IP
        else:
            layer = NOT_IP
    return NOT_IP, offset


@compile_helper
def _decode_gre(packet: Array, offset: int) -> tuple[int, int]:
    flags, layer = read_integer(packet, offset, 2), read_integer(packet, offset + 2, 2)
    offset += 4 + 4 * ((flags >> 15 & 1) + (flags >> 13 & 1) + (flags >> 12 & 1) + (flags >> 7 & 1))
    if layer == 0x88BE:  # ERSPAN; type I has no sequence number and no header
        return _ETHERNET, offset + 8 * (flags >> 12 & 1)
    if layer == 0x22EB:  # ERSPAN type III, with an optional subheader
        return _ETHERNET, offset + 12 + 8 * (read_integer(packet, offset + 11, 1) & 1)
    return layer, offset


@compile_helper
def _decode_gtp(packet: Array, offset: int) -> tuple[int, int]:
    flags = read_integer(packet, offset, 1)
    if flags >> 4 != 3 or read_integer(packet, offset + 1, 1) != 0xFF:  # not version 1 with user data
        return NOT_IP, offset
    offset += 12 if flags & 7 else 8
    while flags & 4 and read_integer(packet, offset - 1, 1) > 0 and read_integer(packet, offset, 1) > 0:
        offset += 4 * read_integer(packet, offset, 1)
    return _ANY_IP, offset


@compile_helper
def _decode_tzsp(packet: Array, offset: int) -> tuple[int, int]:
    if read_integer(packet, offset, 1) != 1 or read_integer(packet, offset + 2, 2) != 1:
        return NOT_IP, offset
    offset += 4
    while offset + 1 < len(packet) and packet[offset] != 1:  # tag 0 is padding, and tag 1 the end
        offset += 2 + packet[offset + 1] if packet[offset] else 1
    return _ETHERNET, offset + 1


@compile_helper
def decode_tunnel(packet: Array, protocol: int, offset: int) -> tuple[int, int]:
    """Return the layer inside the payload of IP `protocol` at `offset`, or `NOT_IP` if it is no known tunnel."""
    if protocol in (_IP_IN_IP, _IPV6_IN_IP):
        return _ANY_IP, offset
    if protocol == _GRE:
        return _decode_gre(packet, offset)
    if protocol != UDP:
        return NOT_IP, offset
    src_port, dest_port, offset = read_integer(packet, offset, 2), read_integer(packet, offset + 2, 2), offset + 8
    first_byte = read_integer(packet, offset, 1)
    if dest_port in _VXLAN_PORTS and first_byte & 8:
        return _ETHERNET, offset + 8
    if dest_port == _GENEVE_PORT and first_byte >> 6 == 0:
        return read_integer(packet, offset + 2, 2), offset + 8 + 4 * (first_byte & 0x3F)
    if dest_port == _GTP_PORT or src_port == _GTP_PORT:
        return _decode_gtp(packet, offset)
    if dest_port == _TZSP_PORT:
        return _decode_tzsp(packet, offset)
    if (dest_port == _CAPWAP_PORT or src_port == _CAPWAP_PORT) and first_byte == 0:
        header = read_integer(packet, offset, 4)
        return _WIFI if header & 0x100 else _ETHERNET, offset + 4 * (header >> 19 & 0x1F)
    return NOT_IP, offset

"""The pcap and pcapng file formats, as blocks of undecoded packets."""

import io
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError
from rnn_adv.readers.table import Chunk, ColumnSelection
from rnn_adv.readers.text import read_bytes

MAX_RECORD_BYTES = 1 << 24
MAX_INTERFACES = 1 << 16  # in one section of a pcapng file

_PCAPNG_MAGIC = b"\x0a\x0d\x0d\x0a"
# By magic number: ticks per microsecond, and the bytes of a record header. The last is Alexey Kuznetsov's variant.
_PCAP_VARIANTS = {0xA1B2C3D4: (1, 16), 0xA1B23C4D: (1000, 16), 0xA1B2CD34: (1, 24)}
MAGICS = (_PCAPNG_MAGIC, *(struct.pack(f"{order}I", magic) for magic in _PCAP_VARIANTS for order in "<>"))
_PCAP_HEADER_BYTES = 24
_INTERFACE, _OBSOLETE_PACKET, _SIMPLE_PACKET, _ENHANCED_PACKET = 1, 2, 3, 6
_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_TIME_RESOLUTION_OPTION, _TIME_OFFSET_OPTION = 9, 14
_MAX_TIME = 250_000_000_000_000_000  # microseconds; the year 9892

# A packet's offset in the data, captured length, length on the wire, time in microseconds, and link type.
type _Record = tuple[int, int, int, int, int]


class _FormatError(Exception):
    """The capture's framing is invalid, so no later packet can be located."""


@dataclass(frozen=True)
class PacketBlock:
    """Consecutive packets. Each array but `data` has one integer for each packet."""

    data: Array  # bytes
    offsets: Array
    captured_lengths: Array
    wire_lengths: Array
    times: Array  # microseconds since 1970; -1 if out of range
    link_types: Array


class _PcapParser:
    def __init__(self) -> None:
        self.offset = 0  # of the first byte that `parse_records` has not consumed
        self._link_type: int | None = None

    def _parse_header(self, data: bytes) -> None:
        order = "<" if struct.unpack_from("<I", data, self.offset)[0] in _PCAP_VARIANTS else ">"
        magic, link_type = struct.unpack_from(f"{order}I16xI", data, self.offset)
        self._ticks, self._header_bytes = _PCAP_VARIANTS[magic]
        self._unpack_header, self._link_type = struct.Struct(f"{order}4I").unpack_from, link_type & 0xFFFF
        self.offset += _PCAP_HEADER_BYTES

    def parse_records(self, data: bytes, records: list[_Record]) -> None:
        """Append the whole packets in `data` from `offset` on to `records`."""
        size = len(data)
        while self.offset + 16 <= size:
            if self._link_type is not None:
                seconds, fraction, captured, wire = self._unpack_header(data, self.offset)
            # In a concatenation of files, a file header reads as a packet of length 0.
            if self._link_type is None or (not captured and not wire and data.startswith(MAGICS[1:], self.offset)):
                if self.offset + _PCAP_HEADER_BYTES > size:
                    return
                self._parse_header(data)
                continue
            if captured > MAX_RECORD_BYTES or not (captured or wire):
                raise _FormatError(f"a packet has the invalid length {captured:,}")
            start = self.offset + self._header_bytes
            if start + captured > size:
                return
            records.append((start, captured, wire, seconds * 1_000_000 + fraction // self._ticks, self._link_type))
            self.offset = start + captured


class _PcapngParser:
    def __init__(self) -> None:
        self.offset = 0  # of the first byte that `parse_records` has not consumed
        self._order, self._time = "<", 0
        self._interfaces: list[tuple[int, int, int]] = []  # link type, ticks per second, and time offset in seconds

    def _parse_interface(self, body: bytes) -> None:
        if len(self._interfaces) == MAX_INTERFACES:
            raise _FormatError(f"more than the limit of {MAX_INTERFACES:,} interfaces")
        ticks_per_second, time_offset, offset = 1_000_000, 0, 8
        while offset + 4 <= len(body):
            code, length = struct.unpack_from(f"{self._order}HH", body, offset)
            if code == _TIME_RESOLUTION_OPTION:
                (exponent,) = struct.unpack_from("B", body, offset + 4)
                ticks_per_second = 2 ** (exponent & 0x7F) if exponent & 0x80 else 10**exponent
            elif code == _TIME_OFFSET_OPTION:
                (time_offset,) = struct.unpack_from(f"{self._order}q", body, offset + 4)
            offset += 4 + (length + 3) // 4 * 4
        self._interfaces.append((struct.unpack_from(f"{self._order}H", body)[0], ticks_per_second, time_offset))

    def _parse_packet(self, data: bytes, block_type: int, length: int) -> _Record:
        if block_type == _SIMPLE_PACKET:  # it has no time, so it takes that of the packet before
            (wire,) = struct.unpack_from(f"{self._order}I", data, self.offset + 8)
            start, captured, interface, high, low = self.offset + 12, min(wire, max(length - 16, 0)), 0, None, 0
        else:
            layout = self._order + ("5I" if block_type == _ENHANCED_PACKET else "H2x4I")
            start = self.offset + 28
            interface, high, low, captured, wire = struct.unpack_from(layout, data, self.offset + 8)
        if start + captured + 4 > self.offset + length:
            raise _FormatError("a packet is longer than its block")
        if interface >= len(self._interfaces):
            raise _FormatError(f"a packet is from interface {interface}, which the file does not describe")
        link_type, ticks_per_second, time_offset = self._interfaces[interface]
        if high is not None:
            self._time = (high << 32 | low) * 1_000_000 // ticks_per_second + time_offset * 1_000_000
        return start, captured, wire, self._time if 0 <= self._time <= _MAX_TIME else -1, link_type

    def parse_records(self, data: bytes, records: list[_Record]) -> None:
        """Append the whole packets in `data` from `offset` on to `records`."""
        while self.offset + 12 <= len(data):
            offset = self.offset
            if data.startswith(_PCAPNG_MAGIC, offset):
                if (order := _BYTE_ORDERS.get(data[offset + 8 : offset + 12])) is None:
                    raise _FormatError("a section header has no byte order mark")
                self._order, self._interfaces = order, []
            block_type, length = struct.unpack_from(f"{self._order}II", data, offset)
            if not 12 <= length <= MAX_RECORD_BYTES or length % 4:
                raise _FormatError(f"a block has the invalid length {length:,}")
            if (end := offset + length) > len(data):
                return
            if data[end - 4 : end] != data[offset + 4 : offset + 8]:
                raise _FormatError("the two lengths of a block differ")
            try:
                if block_type in (_ENHANCED_PACKET, _SIMPLE_PACKET, _OBSOLETE_PACKET):
                    records.append(self._parse_packet(data, block_type, length))
                elif block_type == _INTERFACE:
                    self._parse_interface(data[offset + 8 : end - 4])
            except struct.error:
                raise _FormatError("a block is too short for its type") from None
            self.offset = end

    @property
    def has_interfaces(self) -> bool:
        return bool(self._interfaces)


@dataclass
class CaptureTable:
    """An open capture. It has packets instead of columns, so only `sensors.capture` can read it."""

    name: str
    stream: io.BufferedIOBase
    header: Sequence[str] | None = ("packet",)
    width: int = 1
    decimal: str | None = "."
    unit: str = "packet"

    def read_chunks(self, selection: ColumnSelection) -> Iterator[Chunk]:
        raise InputError(f"{self.name}: a packet capture has no columns; it is read with the schema 'flows' only")

    def read_blocks(self) -> Iterator[PacketBlock]:
        """Yield all whole packets. Where the file is cut off or damaged, then raise an `InputError`."""
        parser: _PcapParser | _PcapngParser | None = None
        remainder, packet_count = b"", 0
        while True:
            new_data, failure = read_bytes(self.stream)
            data, records = remainder + new_data, list[_Record]()
            parser = parser or (_PcapngParser() if data.startswith(_PCAPNG_MAGIC) else _PcapParser())
            parser.offset = 0
            try:
                parser.parse_records(data, records)
            except _FormatError as error:
                failure = error
            if records:
                yield PacketBlock(np.frombuffer(data, np.uint8), *np.array(records, np.int64).T.copy())
            remainder, packet_count = data[parser.offset :], packet_count + len(records)
            if failure or (remainder and not new_data):
                reason = failure or "the capture is cut short"
                raise InputError(f"{self.name}: cannot be read past packet {packet_count:,}: {reason}")
            if not new_data:
                break
        if not packet_count and isinstance(parser, _PcapngParser) and not parser.has_interfaces:
            raise InputError(f"{self.name}: the capture describes no interface, and holds no packets")

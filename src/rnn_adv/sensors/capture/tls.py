"""The server names in the TLS ClientHello messages of a capture."""

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.sensors.addresses import format_packed_addresses
from rnn_adv.sensors.events import TLS_SCHEMA, build_frame
from rnn_adv.sensors.protocols import TCP

_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 22, 1, 0
_SESSION_ID_OFFSET = 43  # after the record and handshake headers, the version and the random bytes
_SEGMENT_SEARCH_PACKETS = 256  # a sender transmits the segments of one message together
_MAX_SEGMENTS = 8


def _parse_server_name(hello: bytes) -> str | None:
    """Return the server name in `hello`, a TLS record that may be cut off."""

    def read_integer(offset: int, size: int) -> int:
        return int.from_bytes(hello[offset : offset + size])

    offset = _SESSION_ID_OFFSET
    for size in (1, 2, 1):  # the session id, cipher suites and compression methods
        offset += size + read_integer(offset, size)
    offset += 2
    while offset + 9 <= len(hello):
        if read_integer(offset, 2) == _SERVER_NAME:
            end = offset + 9 + read_integer(offset + 7, 2)
            return hello[offset + 9 : end].decode("ascii", "backslashreplace") if end <= len(hello) else None
        offset += 4 + read_integer(offset + 2, 2)
    return None


def _find_server_name(data: Array, packets: Array, index: int) -> str | None:
    """Return the server name of the ClientHello that starts in packet `index`. Large key shares span segments."""
    first, hello = packets[index], b""
    for _ in range(_MAX_SEGMENTS):
        hello += data[packets["payload_start"][index] : packets["payload_end"][index]].tobytes()
        record_bytes = 5 + int.from_bytes(hello[3:5])
        if (name := _parse_server_name(hello[:record_bytes])) or len(hello) >= record_bytes:
            return name
        following = packets[index + 1 : index + 1 + _SEGMENT_SEARCH_PACKETS]
        is_next = following["sequence"] == (int(first["sequence"]) + len(hello)) % 2**32
        is_next &= (following["src_port"] == first["src_port"]) & (
            following["payload_end"] > following["payload_start"]
        )
        if not is_next.any():
            break
        index += 1 + int(is_next.argmax())
    return None


def extract_tls_events(data: Array, packets: Array) -> pl.DataFrame:
    """Return a row of `TLS_SCHEMA` for each ClientHello with a server name in `packets`, on any TCP port."""
    has_room = packets["payload_end"] - packets["payload_start"] > _SESSION_ID_OFFSET
    indices = np.flatnonzero((packets["protocol"] == TCP) & has_room)
    starts = packets["payload_start"][indices]
    indices = indices[(data[starts] == _HANDSHAKE) & (data[starts + 1] == 3) & (data[starts + 5] == _CLIENT_HELLO)]
    hellos = packets[indices]
    return build_frame(
        TLS_SCHEMA,
        time=hellos["time"] / 1e6,
        src_ip=format_packed_addresses(hellos["src_ip"]),
        dest_ip=format_packed_addresses(hellos["dest_ip"]),
        dest_port=np.ascontiguousarray(hellos["dest_port"]),
        server_name=pl.Series([_find_server_name(data, packets, index) for index in indices.tolist()], dtype=pl.String),
    ).filter(pl.col("server_name") != "")

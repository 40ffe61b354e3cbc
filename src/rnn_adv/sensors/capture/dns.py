"""DNS events from the packets of a capture.

Only the question and the address records are decoded, so a message with an unknown or invalid record, or one that
the snap length has cut, still gives its name. Tunnels send such messages.
"""

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_unmanaged_kernel
from rnn_adv.errors import import_optional
from rnn_adv.sensors.addresses import format_packed_addresses, group_addresses
from rnn_adv.sensors.capture.link_layers import compile_helper, read_integer
from rnn_adv.sensors.events import DNS_SCHEMA, build_frame
from rnn_adv.sensors.protocols import DNS_PORTS, TCP

_HEADER_BYTES, _MAX_LABEL_BYTES, _MAX_NAME_BYTES = 12, 63, 255
_MIN_MESSAGE_BYTES, _MIN_ADDRESS_RECORD_BYTES = 18, 15
_A, _AAAA = 1, 28
_CLASSES = (1, 3, 4, 255)
_PACKET_INDEX, _IS_QUERY, _QUERY_TYPE = range(3)
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


@compile_helper
def _skip_name(message: Array, offset: int) -> int:
    """Return the offset after the name at `offset`, or one past the end of `message`."""
    while offset < len(message) and 0 < message[offset] <= _MAX_LABEL_BYTES:
        offset += 1 + message[offset]
    return offset + (1 if read_integer(message, offset, 1) <= 0 else 2)  # a compression pointer has two bytes


@compile_helper
def _find_question_end(message: Array) -> int:
    """Return the offset after the first question's name, or -1 if `message` is not a standard query or response."""
    end = _skip_name(message, _HEADER_BYTES)
    has_question = read_integer(message, 2, 1) & 0x78 == 0 and 0 < read_integer(message, 4, 2) < 256
    has_label = 0 < read_integer(message, _HEADER_BYTES, 1) <= _MAX_LABEL_BYTES
    is_name = has_label and end <= _HEADER_BYTES + _MAX_NAME_BYTES and read_integer(message, end - 1, 1) == 0
    return end if has_question and is_name and read_integer(message, end + 2, 2) & 0x7FFF in _CLASSES else -1


@compile_helper
def _write_name(message: Array, text: Array, size: int) -> int:
    r"""Append the question's name and a newline to the `size` bytes of `text`, with `\xNN` for special bytes."""
    offset = _HEADER_BYTES
    while 0 < message[offset] <= _MAX_LABEL_BYTES:
        for byte in message[offset + 1 : offset + 1 + message[offset]]:
            if byte < 0x20 or byte > 0x7E or byte == ord(".") or byte == ord("\\"):
                text[size], text[size + 1] = ord("\\"), ord("x")
                text[size + 2], text[size + 3] = _HEX_DIGITS[byte >> 4], _HEX_DIGITS[byte & 15]
                size += 4
            else:
                text[size], size = byte, size + 1
        text[size], size, offset = ord("."), size + 1, offset + 1 + message[offset]
    text[size - 1] = ord("\n")
    return size


@compile_helper
def _write_addresses(message: Array, addresses: Array, count: int) -> int:
    """Append the addresses in the answer section to the `count` rows of `addresses`, and return the new count."""
    offset = _HEADER_BYTES
    for _ in range(read_integer(message, 4, 2)):
        offset = _skip_name(message, offset) + 4
    for _ in range(read_integer(message, 6, 2)):
        offset = _skip_name(message, offset)
        record_type, size = read_integer(message, offset, 2), read_integer(message, offset + 8, 2)
        offset += 10 + size
        if size < 0 or offset > len(message):
            break
        if (record_type == _A and size == 4) or (record_type == _AAAA and size == 16):
            for index in range(16):
                is_prefix = index < 16 - size
                addresses[count, index] = 0xFF * (index >= 10) if is_prefix else message[offset - 16 + index]
            count += 1
    return count


@compile_unmanaged_kernel
def _decode_messages(
    data: Array, packets: Array, messages: Array, text: Array, addresses: Array, address_messages: Array
) -> tuple[int, int, int]:
    """Fill the last four arrays, and return the counts of messages, bytes of text and addresses."""
    message_count = text_size = address_count = 0
    for index in range(len(packets)):
        packet = packets[index]
        offset = packet.payload_start
        while packet.payload_end - offset >= _MIN_MESSAGE_BYTES:
            start, stop = offset, packet.payload_end
            # Over TCP each message follows its length, which some stacks send in a segment of its own.
            prefixed_stop = min(offset + 2 + read_integer(data, offset, 2), stop)
            if packet.protocol == TCP and _find_question_end(data[offset + 2 : prefixed_stop]) > 0:
                start, stop = offset + 2, prefixed_stop
            message, offset = data[start:stop], stop
            end = _find_question_end(message)
            if end < 0:
                break
            messages[message_count, _PACKET_INDEX] = index
            messages[message_count, _IS_QUERY] = message[2] < 0x80
            messages[message_count, _QUERY_TYPE] = read_integer(message, end, 2)
            text_size = _write_name(message, text, text_size)
            first_address, address_count = address_count, _write_addresses(message, addresses, address_count)
            address_messages[first_address:address_count] = message_count
            message_count += 1
    return message_count, text_size, address_count


def extract_dns_events(data: Array, packets: Array) -> pl.DataFrame:
    """Return a row of `DNS_SCHEMA` for each DNS message in `packets`, whose payloads are in `data`."""
    packets = packets[np.isin(packets["src_port"], DNS_PORTS) | np.isin(packets["dest_port"], DNS_PORTS)]
    payload_bytes = int(np.maximum(packets["payload_end"] - packets["payload_start"], 0).sum())
    if not payload_bytes:
        return DNS_SCHEMA.to_frame()
    # The kernel does not check these sizes: each is the most that `payload_bytes` can hold.
    messages = np.empty((payload_bytes // _MIN_MESSAGE_BYTES, 3), np.int64)
    text = np.empty(4 * payload_bytes, np.uint8)
    addresses = np.empty((payload_bytes // _MIN_ADDRESS_RECORD_BYTES, 16), np.uint8)
    address_messages = np.empty(len(addresses), np.int64)
    message_count, text_size, address_count = _decode_messages(
        data, packets, messages, text, addresses, address_messages
    )
    packet_indices, is_query, query_types = messages[:message_count].T
    packets, is_query = packets[packet_indices], is_query.astype(bool)
    distinct_types, type_codes = np.unique(query_types, return_inverse=True)
    type_names = list(map(import_optional("dns.rdatatype", "pcap").to_text, distinct_types.tolist()))
    answers = format_packed_addresses(addresses[:address_count])
    return build_frame(
        DNS_SCHEMA,
        time=packets["time"] / 1e6,
        src_ip=format_packed_addresses(np.where(is_query[:, None], packets["src_ip"], packets["dest_ip"])),
        dest_ip=format_packed_addresses(np.where(is_query[:, None], packets["dest_ip"], packets["src_ip"])),
        dest_port=np.where(is_query, packets["dest_port"], packets["src_port"]),
        is_query=is_query,
        query=pl.Series(text[:text_size].tobytes().decode().split("\n")[:-1], dtype=pl.String),
        query_type=pl.Series(type_names, dtype=pl.String).gather(type_codes),
        answers=group_addresses(answers, pl.Series(address_messages[:address_count]), message_count),
    )

"""Read a capture as batches of events, with an outcome for each of its packets."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError
from rnn_adv.readers.accounting import InputCounts, ParseError
from rnn_adv.readers.capture import CaptureTable, PacketBlock
from rnn_adv.sensors.capture import link_layers
from rnn_adv.sensors.capture.dns import extract_dns_events
from rnn_adv.sensors.capture.flow_meter import FlowMeter
from rnn_adv.sensors.capture.packets import DECODED, INVALID_TIME, MALFORMED, PacketDecoder
from rnn_adv.sensors.capture.tls import extract_tls_events
from rnn_adv.sensors.events import EventBatch, Events

_SKIP_REASONS = {
    link_layers.NOT_IP: "packets that are not IP",
    link_layers.ENCRYPTED: "encrypted 802.11 frames",
    MALFORMED: "packets with an invalid IP header",  # no host accepts them
}
_ERROR_REASONS = {
    link_layers.UNKNOWN_LINK_TYPE: "has link type {link_type}, which is not supported",
    link_layers.TRUNCATED: "is cut off within its headers; capture with a larger snap length",
    INVALID_TIME: "has a time outside the years 1970 to 9892",
}


def _count_outcomes(
    name: str, block: PacketBlock, outcomes: Array, packet_offset: int
) -> tuple[InputCounts, list[ParseError]]:
    """Return the counts of `block`, and one error for all its packets that are unreadable for the same reason."""
    skipped = Counter({reason: int(np.count_nonzero(outcomes == code)) for code, reason in _SKIP_REASONS.items()})
    counts, errors = InputCounts("packet", int(np.count_nonzero(outcomes == DECODED)), 0, +skipped), []
    for code, reason in _ERROR_REASONS.items():
        indices = np.flatnonzero(outcomes == code)
        link_types, first, sizes = np.unique(block.link_types[indices], return_index=True, return_counts=True)
        for link_type, index, size in zip(link_types.tolist(), indices[first].tolist(), sizes.tolist(), strict=True):
            number, others = packet_offset + index + 1, f" (and {size - 1:,} more packets)" * (size > 1)
            errors.append(ParseError(number, f"{name}: packet {number}", reason.format(link_type=link_type) + others))
        counts.unreadable += len(indices)
    return counts, sorted(errors)


def read_capture_batches(table: CaptureTable) -> Iterator[EventBatch]:
    """Yield the events of `table`. Where it is cut off or damaged, yield all before that, then raise `InputError`."""
    decoder, packet_offset, row_offset, failure = PacketDecoder(), 0, 0, None

    def build_batch(counts: InputCounts, errors: list[ParseError], **frames: pl.DataFrame) -> EventBatch:
        nonlocal row_offset
        connections, errors_by_row = meter.take_connections(), dict(enumerate(errors, row_offset + 1))
        rows = np.arange(len(connections)) + row_offset + len(errors) + 1
        row_offset += len(errors) + len(connections)
        return EventBatch(table.name, Events(connections.with_columns(row=rows), **frames), rows, errors_by_row, counts)

    with closing(FlowMeter()) as meter:
        try:
            for block in table.read_blocks():
                packets = decoder.decode_block(block)
                counts, errors = _count_outcomes(table.name, block, packets["outcome"], packet_offset)
                packets, packet_offset = packets[packets["outcome"] == DECODED], packet_offset + len(packets)
                meter.add_packets(packets)
                dns, tls = extract_dns_events(block.data, packets), extract_tls_events(block.data, packets)
                yield build_batch(counts, errors, dns=dns, tls=tls)
        except InputError as error:
            failure = error
    yield build_batch(InputCounts("packet"), [])
    if failure:
        raise failure

"""Capture files: their variants, their damage, and the accounting of their packets."""

import gzip
import json
import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnn_adv import InputError
from rnn_adv.readers import text
from rnn_adv.sensors.capture import reading
from rnn_adv.sensors.reading import read_events
from tests.sensors.capture.test_link_layers import ENCAPSULATIONS
from tests.sensors.capture.test_names import build_client_hello, build_datagrams, build_exchange
from tests.support.damage import EDITS, apply_edits
from tests.support.packets import (
    START,
    build_block,
    build_connection,
    build_ethernet,
    build_interface,
    build_ip,
    build_packet_block,
    build_pcap,
    build_pcapng,
    build_section,
    build_tcp,
    summarize_connections,
)

PACKETS = build_connection()


def build_with_options(options, first_tick, step):
    blocks = (build_packet_block(packet, first_tick + step * index) for index, packet in enumerate(PACKETS))
    return build_section() + build_interface(101, options) + build_block(4, bytes(4)) + b"".join(blocks)


FILE_FORMATS = {
    "big-endian": build_pcap(PACKETS, order=">"),
    "nanoseconds": build_pcap(PACKETS, magic=0xA1B23C4D),
    "modified": build_pcap(PACKETS, magic=0xA1B2CD34),
    "gzip": gzip.compress(build_pcap(PACKETS)),
    "concatenated": build_pcap(PACKETS[:7]) + build_pcap([build_ethernet(PACKETS[7])], 1, times=[0.07], order=">"),
    "pcapng": build_pcapng(PACKETS),
    "big-endian pcapng": build_pcapng(PACKETS, order=">"),
    "pcapng in nanoseconds": build_with_options(struct.pack("<HHB3x", 9, 1, 9), START * 10**9, 10**7),
    "pcapng with a time offset": build_with_options(struct.pack("<HHq", 14, 8, START), 0, 10**4),
}


@pytest.mark.parametrize("name", FILE_FORMATS)
@pytest.mark.parametrize("block_bytes", [7, 1 << 22])
def test_each_file_format_gives_the_same_connection(name, block_bytes, read_content, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_SIZE", block_bytes)
    events, counts, _ = read_content(FILE_FORMATS[name])
    assert (events.connections["time"].item().timestamp(), events.connections["duration"].item()) == (START, 0.07)
    assert (summarize_connections(events)[0][4:], counts.total) == (("closed", 5, 300, 3, 1120), 8)


def test_interfaces_and_sections_have_their_own_link_types_and_snap_lengths(read_content):
    second, third = (build_connection(ports=(port, 80)) for port in (40001, 40002))
    content = build_section() + build_interface(101) + build_interface(1, snap_length=60)
    for raw, other in zip(PACKETS, second, strict=True):
        content += build_packet_block(raw, 1) + build_packet_block(build_ethernet(other), 2, 1, snap_length=60)
    content += build_section(">") + build_interface(1, order=">")
    content += b"".join(build_block(3, struct.pack(">I", len(p) + 14) + build_ethernet(p), ">") for p in third)
    assert [flow[1:2] + flow[4:] for flow in summarize_connections(read_content(content)[0])] == [
        (port, "closed", 5, 300, 3, 1120) for port in (40000, 40001, 40002)
    ]


def test_unreadable_packets_are_reported_and_cost_no_others(cli, site, input_directory, write_input):
    content = build_pcapng([bytes(30)] * 20_000, link_type=220) + build_pcapng(PACKETS)
    content += build_packet_block(PACKETS[0], 0, snap_length=24) + build_packet_block(PACKETS[0], 2**63)
    result = cli("detect", input_directory / "site.model", write_input(content), "--all")
    assert result.status == 2
    assert "packet 1 has link type 220, which is not supported (and 19,999 more packets)" in result.err
    assert "packet 20009 is cut off within its headers" in result.err
    assert "20,010 packet(s): 8 used, 20,002 unreadable" in result.err
    assert sum("src_ip" in json.loads(line) for line in result.out.splitlines()) == 1


@pytest.mark.parametrize("build", [build_pcap, build_pcapng, lambda packets: gzip.compress(build_pcap(packets), 0)])
def test_the_whole_packets_of_a_cut_capture_are_scored(build, cli, site, input_directory, write_input):
    result = cli("detect", input_directory / "site.model", write_input(build(PACKETS)[:-30]), "--all")
    assert (result.status, len(result.out.splitlines())) == (2, 1)
    assert "cannot be read past packet 7" in result.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_section(), "no interface"),
        (build_section() + build_packet_block(PACKETS[0], 0), "interface 0"),
        (build_pcap([])[:10], "cut short"),
        (build_pcap([]) + struct.pack("<4I", 0, 0, 2**32 - 1, 60), "invalid length 4,294,967,295"),
        (build_pcap([]) + bytes(100), "invalid length 0"),
        (build_section() + struct.pack("<3I", 6, 2**32 - 4, 0), "invalid length"),
        (build_pcap(PACKETS, link_type=220), "link type 220"),
        (build_pcap([bytes(12) + b"\x08\x06" + bytes(28)], link_type=1), "not IP"),
    ],
    ids=range(8),
)
def test_a_capture_without_a_readable_packet_is_refused(content, message, cli, site, input_directory, write_input):
    cli("detect", input_directory / "site.model", write_input(content)).assert_refused(message)


def test_ctrl_c_leaves_the_earlier_output(cli, site, input_directory, write_input, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    arguments = ("detect", input_directory / "site.model", write_input(build_pcap(PACKETS)), "--all", "-o")
    output = tmp_path / "out.csv"
    assert cli(*arguments, output).status == 0
    earlier = output.read_bytes()
    monkeypatch.setattr(reading, "extract_dns_events", raise_interrupt)
    assert (cli(*arguments, output).status, output.read_bytes()) == (130, earlier)


SAMPLE_PACKETS = [
    *PACKETS[:4],
    *build_datagrams(*build_exchange(answers=[("www.example.com.", "A", "192.0.2.1")])),
    build_ip("10.0.0.1", "10.0.0.2", 6, build_tcp(40000, 443, "A", build_client_hello("a.example")[:250])),
]
BYTE_EDITS = st.lists(
    st.tuples(st.integers(0, 130), st.sampled_from([0, 1, 4, 8, 0x20, 0x45, 0x80, 0xC0, 0xFF])), max_size=5
)


@settings(max_examples=settings().max_examples * 2)
@given(st.sampled_from(list(ENCAPSULATIONS)), st.lists(BYTE_EDITS, min_size=1, max_size=8), st.integers(1, 300))
def test_each_damaged_packet_has_one_outcome(read_content, name, edit_lists, snap_length):
    link_type, build_frame = ENCAPSULATIONS[name]
    frames = [bytearray(build_frame(packet)) for _ in edit_lists for packet in SAMPLE_PACKETS]
    for index, frame in enumerate(frames):
        for offset, value in edit_lists[index // len(SAMPLE_PACKETS)]:
            frame[offset % len(frame)] = value
    events, counts, errors = read_content(build_pcap(map(bytes, frames), link_type, snap_length=snap_length))
    metered = events.connections["orig_pkts"].sum() + events.connections["resp_pkts"].sum()
    assert counts.total == len(frames)
    assert (metered <= counts.used, metered > 0, bool(errors)) == (True, counts.used > 0, counts.unreadable > 0)


@given(st.sampled_from([build_pcap, build_pcapng]), EDITS)
def test_a_damaged_file_gives_consecutive_rows_and_at_most_an_input_error(write_input, build, edits):
    rows, used, metered = [], 0, 0
    with suppress(InputError):
        for batch in read_events(write_input(apply_edits(build(SAMPLE_PACKETS), edits))):
            rows += sorted([*batch.rows, *batch.errors])
            used += batch.counts.used
            metered += sum(batch.events.connections[name].sum() for name in ("orig_pkts", "resp_pkts"))
    assert rows == list(range(1, len(rows) + 1))
    assert metered == used


@given(st.sampled_from([build_pcap, build_pcapng]), st.integers(1, len(PACKETS)), st.integers(1, 40))
def test_a_file_cut_in_any_packet_gives_all_packets_before_it(write_input, build, packet_count, cut_bytes):
    batches = []
    with pytest.raises(InputError, match=f"past packet {packet_count - 1}: the capture is cut short"):
        batches.extend(read_events(write_input(build(PACKETS[:packet_count])[:-cut_bytes])))
    assert sum(batch.counts.used for batch in batches) == packet_count - 1

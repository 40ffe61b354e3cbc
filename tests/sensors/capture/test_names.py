"""DNS and TLS events of captures. dnspython and the `ssl` module write the messages."""

import ssl
import struct

import dns.message
import dns.name
import dns.rrset
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.packets import CLIENT, CLIENT6, SERVER, SERVER6, build_ip, build_pcap, build_tcp, build_udp


def build_exchange(name="www.Example.com", record_type="A", answers=()):
    query = dns.message.make_query(name, record_type, id=1)
    response = dns.message.make_response(query)
    response.answer += [dns.rrset.from_text(owner, 60, "IN", kind, value) for owner, kind, value in answers]
    return query.to_wire(), response.to_wire()


def build_datagrams(query, response, hosts=(CLIENT, SERVER)):
    return [
        build_ip(*hosts, 17, build_udp(40000, 53, query)),
        build_ip(*hosts[::-1], 17, build_udp(53, 40000, response)),
    ]


@pytest.mark.parametrize("hosts", [(CLIENT, SERVER), (CLIENT6, SERVER6)])
def test_a_query_and_its_response_name_the_client_and_the_addresses(hosts, read_content):
    answers = [
        ("www.example.com.", "CNAME", "cdn.example.com."),
        ("cdn.example.com.", "A", "192.0.2.7"),
        ("cdn.example.com.", "TXT", "abc"),
        ("cdn.example.com.", "AAAA", "2001:db8::7"),
    ]
    events, _, _ = read_content(build_pcap(build_datagrams(*build_exchange(answers=answers), hosts)))
    assert events.dns.drop("time").rows() == [
        (*hosts, 53, True, "www.Example.com", "A", []),
        (*hosts, 53, False, "www.Example.com", "A", ["192.0.2.7", "2001:db8::7"]),
    ]


@given(
    st.lists(st.binary(min_size=1, max_size=60), min_size=1, max_size=4),
    st.sampled_from(["NULL", "TXT", "MX", "SRV", "ANY", "HTTPS", "TYPE65399"]),
)
def test_binary_labels_and_rare_types_are_preserved(read_content, labels, record_type):
    events, _, _ = read_content(
        build_pcap(build_datagrams(*build_exchange(dns.name.Name([*labels, b""]), record_type)))
    )
    assert events.dns["query_type"].to_list() == [record_type] * 2
    for query in events.dns["query"]:
        assert [label.encode().decode("unicode_escape").encode("latin-1") for label in query.split(".")] == labels
        assert query.isprintable()


def test_a_cut_or_invalid_response_still_gives_its_name(read_content):
    query, response = build_exchange(answers=[("www.example.com.", "A", f"192.0.2.{host}") for host in (1, 2)])
    events, _, _ = read_content(build_pcap(build_datagrams(query, response), snap_length=28 + len(response) - 2))
    assert events.dns.select("query", "answers").row(1) == ("www.Example.com", ["192.0.2.1"])
    events, counts, _ = read_content(build_pcap(build_datagrams(b"z" * 100, query[:12] + b"\xc0\x00\0\x01\0\x01")))
    assert (len(events.dns), counts.used) == (0, 2)


def test_messages_over_tcp_with_or_after_their_length(read_content):
    first, second, third = (build_exchange(f"{name}.example")[0] for name in "abc")
    length = struct.pack("!H", len(first))
    segments = [length + first + length + second, length, third]
    events, _, _ = read_content(build_pcap(build_ip(CLIENT, SERVER, 6, build_tcp(40000, 53, "A", s)) for s in segments))
    assert events.dns["query"].to_list() == ["a.example", "b.example", "c.example"]


def build_client_hello(server_name):
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=server_name).do_handshake()
    return outgoing.read()


@pytest.mark.parametrize("segment_bytes", [60, 1400])
def test_a_client_hello_gives_its_server_name_on_any_port_and_across_segments(segment_bytes, read_content):
    packets = [
        build_ip(CLIENT, SERVER, 6, build_tcp(port, 8444, "A", hello[offset : offset + segment_bytes], 5 + offset))
        for port, hello in ((40000, build_client_hello("c2.example")), (40001, build_client_hello(None)))
        for offset in range(0, len(hello), segment_bytes)
    ]
    assert read_content(build_pcap(packets))[0].tls.drop("time").rows() == [(CLIENT, SERVER, 8444, "c2.example")]

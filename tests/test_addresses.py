from ipaddress import ip_address, ip_network

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from rnn_adv.addresses import format_addresses, mask_address, match_networks, parse_addresses

ADDRESSES = st.ip_addresses().filter(lambda address: not getattr(address, "ipv4_mapped", None))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(ADDRESSES, max_size=8))
def test_addresses_survive_the_integer_form(addresses):
    texts = [str(address) for address in addresses] * 2
    assert format_addresses(parse_addresses(pl.Series(texts, dtype=pl.String))).to_list() == texts


def test_malformed_addresses_are_null():
    texts = pl.Series(["192.0.2", "192.0.2.256", "1.2.3.4.5", "", None, "::1", "x"])
    assert parse_addresses(texts).to_list() == [None, None, None, None, None, 1, None]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(ADDRESSES, st.integers(1, 32)), min_size=1, max_size=6), st.lists(ADDRESSES, max_size=6))
def test_matching_and_masking_agree_with_the_standard_library(prefixes, addresses):
    networks = [ip_network((address, length), strict=False) for address, length in prefixes]
    networks = [network for network in networks if ip_address("::ffff:0:0") not in network]
    addresses += [prefixes[0][0], *(network[index] for network in networks for index in (0, -1))]
    frame = parse_addresses(pl.Series("address", list(map(str, addresses)))).to_frame()
    result = frame.select(
        match=match_networks(pl.col("address"), networks), mask=mask_address(pl.col("address"), 24, 64)
    )
    assert result["match"].to_list() == [any(address in network for network in networks) for address in addresses]
    expected = [ip_network((address, 24 if address.version == 4 else 64), strict=False)[0] for address in addresses]
    assert format_addresses(result["mask"]).to_list() == list(map(str, expected))

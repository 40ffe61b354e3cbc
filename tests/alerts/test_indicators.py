import ipaddress

import numpy as np
import polars as pl
import pytest

from rnn_adv.alerts.indicators import Indicators
from rnn_adv.errors import InputError

INTEL = """#fields\tindicator\tindicator_type\tmeta.source\tmeta.whitelist
192.0.2.7\tIntel::ADDR\tfeed\t-
# a comment
198.51.100.0/24\tIntel::SUBNET\tfeed\tF

2001:db8::/32\tIntel::SUBNET\tfeed\tF
evil.example\tIntel::DOMAIN\tfeed\tF
other.example/payload\tIntel::URL\tfeed\tF
192.0.2.8\tIntel::ADDR\tfeed\tT
"""


@pytest.fixture
def load_indicators(tmp_path):
    def load_content(content):
        (tmp_path / "feed").write_text(content)
        return Indicators.load(tmp_path / "feed")

    return load_content


@pytest.mark.parametrize(
    "content",
    [
        "192.0.2.7\n198.51.100.0/24\n2001:db8::/32\nevil.example\n",
        '\ufeffThreat feed\r\nindicator\r\n"192.0.2.7",\r\n,\r\n198.51.100.0/24,\r\n2001:DB8::/32\r\n EVIL.example. ',
        "; list 1.0\n192[.]0[.]2[.]7 # c2\n198.51.100.0/24 ; SBL1 (a.b)\n2001:db8::/32\nhxxps://evil[.]example/\n",
        "192.0.2.7, 198.51.100.0/24 ; 2001:db8::/32;*.evil.example",
        "127.0.0.1 localhost\n0.0.0.0 evil.example\n192.0.2.7\n198.51.100.0/24\n2001:db8::/32",
        INTEL,
        INTEL.replace("\t", "   "),
        "Feed\n" + INTEL.replace("\t", ","),
    ],
)
def test_every_spelling_gives_the_same_matches(content, load_indicators):
    indicators = load_indicators(content)
    addresses = ["192.0.2.7", "192.0.2.8", "198.51.100.255", "198.51.101.0", "2001:db8:1::1", None, "x", "192.0.2.7"]
    assert indicators.match_addresses(pl.Series(addresses)).to_list() == [
        "192.0.2.7", None, "198.51.100.0/24", None, "2001:db8::/32", None, None, "192.0.2.7",
    ]  # fmt: skip
    names = ["evil.example", "A.b.Evil.Example.", "notevil.example", "evil.example.org", "example", "", None]
    assert indicators.match_names(pl.Series(names)).to_list() == ["evil.example"] * 2 + [None] * 5
    assert (len(indicators), indicators.skipped_count) == (4, 2 if "#fields" in content else 0)


@pytest.mark.parametrize("content", ["", "# empty\n", "a.example", "192.0.2.1", "#fields\tindicator\tindicator_type\n"])
@pytest.mark.parametrize("values", [[], [None], ["b.example", "192.0.2.2"]])
def test_empty_tables_and_columns_match_nothing(content, values, load_indicators):
    indicators, column = load_indicators(content), pl.Series(values, dtype=pl.String)
    for matches in (indicators.match_addresses(column), indicators.match_names(column)):
        assert (matches.to_list(), matches.dtype) == ([None] * len(values), pl.String)


def test_longest_domain_is_reported(load_indicators):
    indicators = load_indicators("example.com\na.example.com\nbücher.example")
    names = pl.Series(["x.a.example.com", "x.b.example.com", "example.com", "www.xn--bcher-kva.example"])
    expected = ["a.example.com", "example.com", "example.com", "xn--bcher-kva.example"]
    assert indicators.match_names(names).to_list() == expected


@pytest.mark.parametrize("address_type", [ipaddress.IPv4Address, ipaddress.IPv6Address])
def test_nested_networks_agree_with_ipaddress(address_type, load_indicators):
    rng, addresses = np.random.default_rng(0), [address_type((10 << 24) + offset) for offset in range(2048)]
    networks = [
        ipaddress.ip_network((addresses[index], addresses[0].max_prefixlen - int(host_bits)), strict=False)
        for index, host_bits in zip(rng.integers(2048, size=80), rng.integers(8, size=80), strict=True)
    ]
    expected = []
    for address in addresses:
        containing = [network for network in networks if address in network]
        best = max(containing, key=lambda network: (network.num_addresses == 1, network.num_addresses), default=None)
        expected.append(best and str(best))
    indicators = load_indicators("\n".join(map(str, networks)))
    assert indicators.match_addresses(pl.Series(map(str, addresses))).to_list() == expected


@pytest.mark.parametrize(
    "entry",
    ["192.0.2", "192.0.2.256", "192.0.2.0/33", "192.0.2.0/", "192.0.2.1:443", "malware",
     "https://example.com/payload", "example.com/payload", "192.0.2.1-192.0.2.9", "user@example.com"],
)  # fmt: skip
def test_malformed_entry_is_rejected_with_its_line(entry, load_indicators):
    with pytest.raises(InputError, match=f"feed: line 3: '{entry}' is not an address"):
        load_indicators(f"192.0.2.1\n\n{entry}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#fields\tts\tuid\n", "must name indicator"),
        (INTEL + "192.0.2.9\tfeed\n", "line 10: .* has no indicator_type"),
        (INTEL + "192.0.2\tIntel::ADDR\tfeed\n", "line 10: .* is not an address"),
        ("Not Found", "line 1"),
        ("a\0.\0b\0", "UTF-8"),
    ],
)
def test_malformed_file_is_rejected(content, message, load_indicators):
    with pytest.raises(InputError, match=message):
        load_indicators(content)

"""IP addresses as 128-bit integers, with IPv4 mapped into `::ffff:0:0/96`, for vectorized matching."""

import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

import polars as pl

type Network = IPv4Network | IPv6Network

ADDRESS = pl.UInt128
IPV4_OFFSET = 0xFFFF << 32
_ALL_BITS = (1 << 128) - 1
_HALF = pl.lit(1 << 64, ADDRESS)


def _parse_ipv6(text: str) -> int | None:
    try:
        return int.from_bytes(socket.inet_pton(socket.AF_INET6, text))
    except OSError, ValueError:
        return None


def parse_addresses(texts: pl.Series) -> pl.Series:
    """Return the integer form of each address in `texts`, or null where the text is not an address."""
    distinct = texts.drop_nulls().unique()
    octets = distinct.str.splitn(".", 4).struct.unnest()
    value = sum(
        (pl.nth(index).cast(pl.UInt8, strict=False).cast(pl.UInt64) * 256 ** (3 - index) for index in range(4)),
        pl.lit(IPV4_OFFSET, pl.UInt64),
    )
    values = octets.select(value.cast(ADDRESS)).to_series()
    if values.has_nulls():
        parsed = pl.Series(map(_parse_ipv6, distinct.filter(values.is_null())), dtype=ADDRESS)
        values = values.fill_null(parsed.gather((values.is_null().cum_sum().cast(pl.Int64) - 1).clip(0)))
    return values.gather(texts.cast(pl.Enum(distinct)).to_physical()).alias(texts.name)


def to_address(value: int) -> IPv4Address | IPv6Address:
    address = IPv6Address(value)
    return address.ipv4_mapped or address


def format_addresses(values: pl.Series) -> pl.Series:
    """Return the canonical text of each integer address. Nulls stay null."""
    return pl.Series(values.name, [None if value is None else str(to_address(value)) for value in values], pl.String)


def get_address_range(network: Network) -> tuple[int, int]:
    """Return the first and the last integer address of `network`."""
    offset = IPV4_OFFSET if network.version == 4 else 0
    return offset + int(network.network_address), offset + int(network.broadcast_address)


def match_networks(address: pl.Expr, networks: Iterable[Network | str]) -> pl.Expr:
    """Return whether `address` lies in any of `networks`, by binary search."""
    edges: list[int] = []
    for first, last in sorted(get_address_range(ip_network(network)) for network in networks):
        if edges and first <= edges[-1]:
            edges[-1] = max(edges[-1], last + 1)
        else:
            edges += [first, last + 1]
    sorted_edges = pl.Series([edge for edge in edges if edge <= _ALL_BITS], dtype=ADDRESS)
    return address.map_batches(
        lambda values: sorted_edges.search_sorted(values, "right") % 2 == 1, pl.Boolean, is_elementwise=True
    )


def mask_address(address: pl.Expr, ipv4_prefix: int, ipv6_prefix: int) -> pl.Expr:
    """Return the first address of the network, of the given prefix length, that holds `address`."""
    ipv4_mask, ipv6_mask, family_mask = (
        pl.lit(_ALL_BITS ^ ((1 << host_bits) - 1), ADDRESS) for host_bits in (32 - ipv4_prefix, 128 - ipv6_prefix, 32)
    )
    is_ipv4 = (address & family_mask) == pl.lit(IPV4_OFFSET, ADDRESS)
    return pl.when(is_ipv4).then(address & ipv4_mask).otherwise(address & ipv6_mask)


def split_addresses(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with each address column as a struct of two 64-bit halves, since Arrow has no wider integer."""
    return frame.with_columns(
        pl.struct(high=(pl.col(name) // _HALF).cast(pl.UInt64), low=(pl.col(name) % _HALF).cast(pl.UInt64)).alias(name)
        for name, dtype in frame.schema.items()
        if dtype == ADDRESS
    )


def join_addresses(frame: pl.DataFrame) -> pl.DataFrame:
    """Undo `split_addresses`."""
    return frame.with_columns(
        (
            pl.col(name).struct.field("high").cast(ADDRESS) * _HALF + pl.col(name).struct.field("low").cast(ADDRESS)
        ).alias(name)
        for name, dtype in frame.schema.items()
        if dtype == pl.Struct({"high": pl.UInt64, "low": pl.UInt64})
    )

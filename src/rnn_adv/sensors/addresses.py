"""IP addresses in canonical text form."""

import socket

import numpy as np
import polars as pl

from rnn_adv.arrays import Array

_IPV4_MAPPED_PREFIX = bytes(10) + b"\xff\xff"
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_CANONICAL_IPV4 = rf"^{_OCTET}\.{_OCTET}\.{_OCTET}\.{_OCTET}$"
_ADDRESS_CHARACTERS = r"^\s*\[?[0-9a-fA-F]*[.:][0-9a-fA-F.:]{1,44}(?:%\w+)?\]?\s*$"


def _format_address(packed: bytes) -> str:
    """Return the canonical text of an address of 4 or 16 bytes. An IPv4-mapped address becomes IPv4, as in Zeek."""
    if len(packed) == 16 and not packed.startswith(_IPV4_MAPPED_PREFIX):
        return socket.inet_ntop(socket.AF_INET6, packed)
    return socket.inet_ntop(socket.AF_INET, packed[-4:])


def _canonicalize_address(text: str) -> str | None:
    text = text.strip().strip("[]").partition("%")[0]
    try:
        return _format_address(socket.inet_pton(socket.AF_INET6 if ":" in text else socket.AF_INET, text))
    except OSError:
        return None


def canonicalize_addresses(texts: pl.Series) -> pl.Series:
    """Return the canonical form of each of `texts`, and null for each that is not an IP address."""
    distinct = texts.unique().drop_nulls()
    others = distinct.filter(~distinct.str.contains(_CANONICAL_IPV4))
    if not len(others):
        return texts
    candidates = others.filter(others.str.contains(_ADDRESS_CHARACTERS))
    canonical = pl.Series([_canonicalize_address(text) for text in candidates.to_list()], dtype=pl.String)
    if len(candidates) == len(others) and canonical.equals(candidates):
        return texts
    return texts.replace(others, others.replace_strict(candidates, canonical, default=None, return_dtype=pl.String))


def format_packed_addresses(packed: Array) -> pl.Series:
    """Return the canonical text of `packed`, bytes of shape (address_count, 16) with IPv4 mapped into IPv6."""
    distinct, codes = np.unique(np.ascontiguousarray(packed).view("V16")[:, 0], return_inverse=True)
    return pl.Series(list(map(_format_address, distinct.tolist())), dtype=pl.String).gather(codes)


def group_addresses(addresses: pl.Series, rows: pl.Series, row_count: int) -> pl.Series:
    """Return `row_count` lists, with each of `addresses` that is not null in the list at its index in `rows`."""
    grouped = (
        pl.DataFrame({"row": rows.cast(pl.Int64), "address": addresses}).drop_nulls().group_by("row").agg("address")
    )
    all_rows = pl.select(row=pl.int_range(row_count))
    return all_rows.join(grouped, "row", "left", maintain_order="left")["address"].fill_null([])


def select_addresses(lists: pl.Series) -> pl.Series:
    """Return the canonical addresses in each of `lists` of text, without the other items. A null list becomes empty."""
    items = pl.DataFrame({"item": lists}).with_row_index().explode("item").drop_nulls()
    return group_addresses(canonicalize_addresses(items["item"]), items["index"], len(lists))

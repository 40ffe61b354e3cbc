"""Indicators of compromise: addresses, networks and domains, from a plain list or a Zeek intel file."""

import re
from pathlib import Path
from typing import Self

import polars as pl

from rnn_adv.addresses import ADDRESS, parse_addresses
from rnn_adv.alerts.names import DOMAIN_PATTERN, factorize_strings, normalize_domain, normalize_names
from rnn_adv.errors import InputError
from rnn_adv.files import PathLike

MAX_FILE_SIZE = 1 << 29
_HOST_MASKS = pl.Series([(1 << host_bits) - 1 for host_bits in range(129)], dtype=ADDRESS)
_INTEL_TYPES = ("intel::addr", "intel::subnet", "intel::domain")
# A semicolon starts a comment, as in Spamhaus's lists, unless another indicator follows it.
_COMMENT = r"(#|^[\s\x22]*(;|//|!)|\s;\s*[^\s.:]+(\s|$)).*"
_HOSTS_FILE_PREFIX = r"^\s*(0\.0\.0\.0|127\.0\.0\.1|::1)\s+(localhost\b.*)?"


def _check_entries(path: PathLike, invalid_entries: pl.DataFrame, problem: str) -> None:
    if len(invalid_entries):
        line_number, text = invalid_entries.sort("line").select("line", "text").row(0)
        raise InputError(f"{path}: line {line_number}: {text[:80]!r} {problem}")


def _extract_plain_entries(lines: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each token of a plain list or a hosts file, without its title and header lines."""
    text = pl.col("text")
    entries = lines.with_columns(text.str.replace(_COMMENT, "").str.replace(_HOSTS_FILE_PREFIX, ""))
    is_indicator_line = text.str.contains(r"\w[\[(]?\.[\])]?\w|::|(:\w+){3}")
    if entries.select(is_indicator_line.any()).item():
        entries = entries.filter(is_indicator_line.cum_max())
    return entries.with_columns(text.str.extract_all(r"[^\s,;\x22']+")).explode("text").drop_nulls()


def _extract_intel_entries(path: PathLike, lines: pl.DataFrame, header: str) -> tuple[pl.DataFrame, int]:
    """Return the rows of a Zeek intel file that have a supported type, and the count of its other rows."""
    text = pl.col("text")
    field_names = [name for name in re.split(r"[\s,;\x22]+", header) if name][1:]
    if not {"indicator", "indicator_type"} <= set(field_names):
        raise InputError(f"{path}: the #fields line of a Zeek intel file must name indicator and indicator_type")
    # Zeek requires tabs. A spreadsheet replaces them with commas or semicolons, and an editor with spaces.
    cells = (
        pl.when(text.str.contains("\t"))
        .then(text)
        .when(text.str.contains(r"[,;]\x22?intel::|intel::\w+\x22?[,;]"))
        .then(text.str.replace_all("[,;]", "\t"))
        .otherwise(text.str.strip_chars().str.replace_all(" +", "\t"))
        .str.split("\t")
    )
    rows = lines.filter(~text.str.contains(r"^[\s,;\x22]*(#|$)")).with_columns(
        cells.list.get(index, null_on_oob=True).str.strip_chars(' "').alias(name)
        for index, name in enumerate(field_names)
        if name in ("indicator", "indicator_type", "meta.whitelist", "meta.remove") and name not in field_names[:index]
    )
    has_type = pl.col("indicator_type").str.starts_with("intel::") & pl.col("indicator").is_not_null()
    _check_entries(path, rows.filter(~has_type.fill_null(False)), "has no indicator_type such as Intel::ADDR")
    is_active = [pl.col(name).ne_missing("t") for name in ("meta.whitelist", "meta.remove") if name in rows.columns]
    entries = rows.filter(pl.col("indicator_type").is_in(_INTEL_TYPES), *is_active)
    return entries.select("line", text="indicator"), len(rows) - len(entries)


def _read_entries(path: PathLike) -> tuple[pl.DataFrame, int]:
    """Return the `line` number and lower-case `text` of each indicator in `path`, and the count of skipped rows."""
    with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
        content = file.read(MAX_FILE_SIZE + 1)
    if len(content) > MAX_FILE_SIZE:
        raise InputError(f"{path}: the file exceeds the limit of {MAX_FILE_SIZE >> 20} MiB")
    if "\0" in content:
        raise InputError(f"{path}: the file is not UTF-8 text; save it uncompressed, as UTF-8")
    lines = pl.DataFrame({"text": content.lower().split("\n")}).with_row_index("line", 1)
    headers = lines.filter(pl.col("text").str.contains(r"^[\s\x22]*#fields[\s,;\x22]"))
    if len(headers):
        return _extract_intel_entries(path, lines.slice(headers["line"][0]), headers["text"][0].strip())
    return _extract_plain_entries(lines), 0


def _parse_networks(entries: pl.DataFrame) -> pl.DataFrame:
    """Add the `first` and `last` integer address of each entry's `text`. Both are null if it is malformed."""
    parts = entries["text"].str.strip_prefix("[").str.replace(r"\](/|$)", "$1").str.splitn("/", 2)
    address, prefix_length = pl.col("field_0"), pl.col("field_1")
    bit_count = pl.when(address.str.contains(":")).then(128).otherwise(32)
    host_bits = (
        pl.when(prefix_length.is_null()).then(0).otherwise(bit_count - prefix_length.str.to_integer(strict=False))
    )
    host_masks = _HOST_MASKS.gather(
        parts.struct.unnest().select(pl.when(host_bits.is_between(0, bit_count)).then(host_bits)).to_series()
    )
    last = parse_addresses(parts.struct.field("field_0")) | host_masks
    return entries.with_columns(first=last - host_masks, last=last)


def _keep_outermost(networks: pl.DataFrame) -> pl.DataFrame:
    """Return disjoint `networks` in ascending order. Any two are nested or disjoint, so only inner ones are lost."""
    networks = networks.sort("first", "last", descending=[False, True])
    return networks.filter((pl.col("first") > pl.col("last").cum_max().shift()).fill_null(True)).rechunk()


def _find_networks(networks: pl.DataFrame, addresses: pl.Series) -> pl.Series:
    """Return the `text` of the one of the disjoint, sorted `networks` that holds each of `addresses`, or null."""
    indices = networks["last"].search_sorted(addresses.fill_null(0))
    candidates = networks.select(pl.col("text", "first").gather(indices.set(indices == len(networks), None)))
    return candidates.select(pl.when(pl.col("first") <= addresses).then("text")).to_series()


class Indicators:
    """A set of indicators. A domain also covers its subdomains.

    Attributes:
        skipped_count: Rows of a Zeek intel file that are inactive or of another type, such as URLs and file hashes.
    """

    def __init__(self, networks: pl.DataFrame, domains: pl.Series, skipped_count: int) -> None:
        is_one_address = pl.col("first") == pl.col("last")
        self._addresses = _keep_outermost(networks.filter(is_one_address))
        self._networks = _keep_outermost(networks.filter(~is_one_address))
        self._domains = domains.unique().sort()
        self._label_counts = (self._domains.str.count_matches(".", literal=True) + 1).unique().sort().to_list()
        self.skipped_count = skipped_count

    def __len__(self) -> int:
        return len(self._addresses) + len(self._networks) + len(self._domains)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a plain list or a Zeek intel file. Raise `InputError` at the first entry that is malformed."""
        entries, skipped_count = _read_entries(path)
        text = pl.col("text")
        # Reports write `evil[.]example` and `hxxp://`, so that nobody follows the link.
        refanged = text.str.replace_many(["[.]", "(.)", "[:]"], [".", ".", ":"])
        entries = entries.with_columns(refanged.str.replace(r"^h[tx]{2}ps?://([^/]*)/?$", "$1"))
        is_address = text.str.contains(r"^[\d./]+$|:")
        names, networks = entries.filter(~is_address), _parse_networks(entries.filter(is_address))
        names = names.with_columns(pl.Series("text", map(normalize_domain, names["text"].to_list()), pl.String))
        invalid_entries = [
            names.filter(~text.str.contains(f"^{DOMAIN_PATTERN}$") | ~text.str.contains(".", literal=True)),
            networks.filter(pl.col("first").is_null()).select("line", "text"),
        ]
        advice = "write it without a port or path, and put notes after #"
        _check_entries(path, pl.concat(invalid_entries), f"is not an address, a network or a domain; {advice}")
        return cls(networks, names["text"], skipped_count)

    def match_addresses(self, addresses: pl.Series) -> pl.Series:
        """Return for each of `addresses` its own indicator, else the widest listed network around it, else null."""
        distinct_addresses, indices = factorize_strings(addresses)
        values = parse_addresses(distinct_addresses)
        matches = _find_networks(self._addresses, values).fill_null(_find_networks(self._networks, values))
        return matches.gather(indices).alias("indicator")

    def match_names(self, names: pl.Series) -> pl.Series:
        """Return for each of `names` the longest listed domain that it equals or lies under, else null."""
        distinct_names, indices = factorize_strings(names)
        labels = normalize_names(distinct_names).str.split(".")
        matches = pl.repeat(None, len(labels), dtype=pl.String, eager=True)
        for label_count in self._label_counts:
            suffixes = labels.list.tail(label_count).list.join(".")
            # A binary search, because a join would hash every indicator again for each chunk of a log.
            candidates = self._domains.gather(self._domains.search_sorted(suffixes).clip(0, len(self._domains) - 1))
            matches = candidates.zip_with(candidates == suffixes, matches)
        return matches.gather(indices).alias("indicator")

"""Comparable forms of domain names, shared by the allow-list and the indicators."""

from contextlib import suppress

import polars as pl

from rnn_adv.arrays import Array

# The last label starts with a letter, so that no mistyped address passes as a name. Valid in Python and in Polars.
DOMAIN_PATTERN = r"(?:[a-z0-9_-]{1,63}\.){0,126}[a-z][a-z0-9_-]{0,62}"


def factorize_strings(values: pl.Series) -> tuple[pl.Series, Array]:
    """Return the distinct `values`, with null as the empty string, and the index of each value among them."""
    values = values.cast(pl.String).fill_null("")
    distinct_values = values.unique()
    return distinct_values, values.cast(pl.Enum(distinct_values)).to_physical().to_numpy()


def normalize_names(names: pl.Series) -> pl.Series:
    """Return DNS `names` in lower case and without the root's dot."""
    return names.cast(pl.String).str.to_lowercase().str.strip_suffix(".")


def normalize_domain(text: str) -> str:
    """Return a typed lower-case domain as logs spell it: in ASCII, with no wildcard and no dot at either end."""
    domain = text.removeprefix("*").removeprefix(".").removesuffix(".")
    if not domain.isascii() and len(domain) <= 253:
        with suppress(UnicodeError):  # the caller's check against `DOMAIN_PATTERN` rejects it
            return domain.encode("idna").decode()
    return domain

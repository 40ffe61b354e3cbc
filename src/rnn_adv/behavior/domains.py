"""Domains: the DNS queries of one client under one registered domain. They show DNS tunnels."""

import polars as pl

from rnn_adv.behavior.baseline import Baseline
from rnn_adv.behavior.entities import BENIGN, Entities, get_only_value
from rnn_adv.behavior.window import OUTBOUND, Window, measure_span
from rnn_adv.schema import Amount, Count, Field, Flag, Schema

MIN_NAMES = 8
SCHEMA = Schema(
    name="domains",
    fields=(
        *map(Count, ("queries", "distinct_names", "other_sources")),
        *(Amount(name, unit="B") for name in ("name_bytes", "mean_name_length", "long_name_length")),
        *(Field(f"{name}_share", high=1) for name in ("distinct", "unusual_type", "encoded", "hyphen")),
        Amount("name_excess"),
        Flag("is_known_domain"),
    ),
    classes=(BENIGN, "dns_tunnel"),
    realistic={
        "fields": {
            "unusual_type_share": "free",
            **{name: {"direction": "raise", "factor": 2} for name in ("queries", "distinct_names")},
            **{
                name: {"direction": "lower", "factor": 2}
                for name in ("distinct_share", "mean_name_length", "long_name_length")
            },
        }
    },
)
_KEYS = ("source", "domain")
# Encoded data has long labels without a hyphen, and digits among letters or runs of consonants. Host names rarely do.
_ENCODED_LABEL = r"[^.-]{20}|[a-z]\d+[a-z]+\d+[a-z]|\d[a-z]+\d+[a-z]+\d|[b-df-hj-np-tv-xz]{6}|[^\w.*-]"


def _list_names(queries: pl.DataFrame) -> pl.DataFrame:
    return queries.group_by("entity", "subdomain").agg(pl.col("count", "unusual").sum())


def measure_domains(members: pl.DataFrame) -> pl.DataFrame:
    """Return the measured fields of each entity, from its query rows."""
    names = _list_names(members).with_columns(
        length=pl.col("subdomain").str.len_bytes(), is_encoded=pl.col("subdomain").str.contains(_ENCODED_LABEL)
    )
    return names.group_by("entity").agg(
        queries=pl.col("count").sum(),
        distinct_names=pl.len(),
        name_bytes=pl.col("length").sum(),
        mean_name_length=pl.col("length").mean(),
        long_name_length=pl.col("length").quantile(0.9),
        distinct_share=pl.len() / pl.col("count").sum(),
        unusual_type_share=pl.col("unusual").sum() / pl.col("count").sum(),
        hyphen_share=pl.col("subdomain").str.count_matches("-", literal=True).sum() / (pl.col("length").sum() + 1),
        encoded_share=pl.col("is_encoded").mean(),
    )


def summarize_domains(window: Window) -> pl.DataFrame:
    """Return the baseline's table for one window: the distinct names of each client and domain."""
    subdomains = pl.col("subdomain").unique()
    return window.queries.group_by(_KEYS).agg(
        distinct_names=subdomains.len(), name_bytes=subdomains.str.len_bytes().sum()
    )


def add_name_excess(domains: pl.DataFrame) -> pl.DataFrame:
    return domains.with_columns(name_excess=pl.col("name_bytes") / (pl.col("usual_name_bytes") + 200))


def aggregate_domains(window: Window, baseline: Baseline) -> Entities:
    """Return the window's clients and domains with at least `MIN_NAMES` names, with every field of `SCHEMA`."""
    queries = window.queries.with_columns(entity=pl.struct(_KEYS).hash())
    keys = queries.group_by("entity").agg(pl.col(_KEYS).first(), get_only_value("peer"), pl.col("subdomain").n_unique())
    keys = keys.with_columns(other_sources=pl.len().over("domain") - 1).filter(pl.col("subdomain") >= MIN_NAMES)
    members = queries.join(keys, "entity", "semi")
    # A service that encodes lookups in names does so for every client, so any client's baseline counts.
    usual = (
        baseline.tables["domains"]
        .group_by("domain")
        .agg(pl.col("distinct_names", "name_bytes").max().name.prefix("usual_"))
    )
    scale = baseline.get_scale("domains", measure_span(window.queries["time"]))
    domains = (
        measure_domains(members)
        .join(keys.drop("subdomain"), "entity")
        .join(usual, "domain", "left")
        .with_columns(
            pl.col("^usual_.*$").fill_null(0) * scale,
            is_known_domain=pl.col("usual_name_bytes").is_not_null()
            | pl.col("domain").is_in(baseline.tables["channels"]["domain"].drop_nulls().implode()),
            direction=pl.lit(OUTBOUND, pl.UInt8),
        )
    )
    return Entities(add_name_excess(domains), members)

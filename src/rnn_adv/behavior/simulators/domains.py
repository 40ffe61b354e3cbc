"""Simulated DNS tunnels, and ordinary lookups: host names, content networks and reputation services."""

import string

import numpy as np
import polars as pl

from rnn_adv.behavior.domains import MIN_NAMES, add_name_excess, measure_domains
from rnn_adv.behavior.entities import BENIGN
from rnn_adv.behavior.simulators.sampling import Generators, Sample, Sampler, simulate_entities

_MAX_ROWS = 16
_HEX, _LETTERS = "0123456789abcdef", string.ascii_lowercase
_ALPHABETS = (_HEX, _HEX, _LETTERS + "234567", _LETTERS + string.digits, _LETTERS * 2 + string.digits + "-_", _LETTERS)
_SYLLABLES = np.array([consonant + vowel for consonant in "bcdglmnprstw" for vowel in "aeiou"])


def _draw_encoded_names(sampler: Sampler, length: float, count: int) -> list[str]:
    alphabet = np.frombuffer(sampler.draw_choice(_ALPHABETS).encode(), np.uint8)
    text = alphabet[sampler.rng.integers(0, len(alphabet), (count, max(int(length), 4)))]
    label_length = sampler.draw_choice((63, 63, 32, 16))
    text[:, label_length : -1 : label_length + 1] = ord(".")
    return [row.tobytes().decode() for row in text]


def _draw_host_names(sampler: Sampler, length: float, count: int) -> list[str]:
    separator, indices = sampler.draw_choice(".-"), sampler.rng.integers(0, len(_SYLLABLES), (count, 40))
    words = map(separator.join, _SYLLABLES[indices].view("U8").tolist())  # four syllables make a word
    return [f"{word[: int(length * sampler.draw_uniform(0.5, 1.5))]}{index}" for index, word in enumerate(words)]


def _build_sample(sampler: Sampler, names: list[str], count: int, unusual: float, usual: float = 0.0) -> Sample:
    """Return `count` names like `names`. `usual` is the domain's baseline, as a multiple of these names' bytes."""
    queries = sampler.draw_choice((1, 1, 1, sampler.draw_uniform(1, 3), sampler.draw_log_uniform(1, 30)))
    rows = {"subdomain": np.array(names, object), "count": queries, "unusual": queries * unusual}
    context = {"repeats": count / len(names), "usual_name_bytes": usual, "is_known_domain": usual > 0}
    return rows, context | {"other_sources": sampler.draw_count(1, 3) * sampler.draw_flag(0.2)}


def simulate_tunnel(sampler: Sampler) -> Sample:
    length = sampler.draw_log_uniform(*sampler.draw_choice(((8, 40), (20, 240), (20, 240))))
    unusual = sampler.draw_choice((0, 0, 1, 1, sampler.draw_uniform(0.3, 1)))
    count = sampler.draw_count(max(15, (700 if unusual else 1500) / length), sampler.draw_choice((300, 3000, 300_000)))
    if sampler.draw_flag(0.1):  # data spelled as words, which takes more names to tell
        count = max(count, 600)
        names = _draw_host_names(sampler, min(length, 60), _MAX_ROWS)
    else:
        names = _draw_encoded_names(sampler, length, _MAX_ROWS)
    if length > 30 and sampler.draw_flag(0.5):  # polls carry no data, so they are short and may resemble words
        poll_count = int(_MAX_ROWS * sampler.draw_uniform(0.1, 0.9))
        draw_names = sampler.draw_choice((_draw_host_names, _draw_encoded_names))
        names[:poll_count] = draw_names(sampler, sampler.draw_uniform(6, 20), poll_count)
        count = int(count * (1 + poll_count / 8))
    return _build_sample(sampler, names, count, unusual, sampler.draw_log_uniform(1e-4, 0.01) * sampler.draw_flag(0.1))


def _make_ordinary(sampler: Sampler, sample: Sample) -> Sample:
    rows, context = sample
    rows["count"] = sampler.draw_log_uniform(1, sampler.draw_choice((1, 4, 4, 200)))
    rows["unusual"] = rows["count"] * sampler.draw_choice((0, 0, 0, 0.1, 0.3))
    return rows, context | {"other_sources": sampler.draw_count(1, 300) * sampler.draw_flag(0.5)}


def simulate_lookups(sampler: Sampler) -> Sample:
    count = sampler.draw_count(MIN_NAMES, sampler.draw_choice((40, 350)))
    names = _draw_host_names(sampler, sampler.draw_log_uniform(3, 45), min(count, _MAX_ROWS))
    hashed = int(len(names) * sampler.draw_choice((0, 0, 0.15, 0.3)))
    names[:hashed] = _draw_encoded_names(sampler, sampler.draw_log_uniform(8, 45), hashed)
    usual = sampler.draw_log_uniform(0.005, 5) * sampler.draw_flag(0.5)
    rows, context = _make_ordinary(sampler, _build_sample(sampler, names, count, 0, usual))
    if count < 30 and sampler.draw_flag(0.15):  # service discovery
        rows["unusual"] = rows["count"]
    return rows, context


def simulate_hashed_lookups(sampler: Sampler) -> Sample:
    """Telemetry and advertising, which look up a few random names."""
    length = sampler.draw_log_uniform(6, 70)
    count = sampler.draw_count(MIN_NAMES, max(11, 900 / length))
    names = _draw_encoded_names(sampler, length, min(count, _MAX_ROWS))
    usual = sampler.draw_log_uniform(0.01, 5) * sampler.draw_flag(0.4)
    return _make_ordinary(sampler, _build_sample(sampler, names, count, 0, usual))


def simulate_edge_lookups(sampler: Sampler) -> Sample:
    """The servers of a video or content network, whose names are short codes joined by hyphens."""
    codes = [
        _draw_encoded_names(sampler, sampler.draw_uniform(4, 9), _MAX_ROWS)
        for _ in range(sampler.draw_choice((2, 3, 4)))
    ]
    names = [sampler.draw_choice(("-", "-", "--")).join(("e", *parts)) for parts in zip(*codes, strict=True)]
    usual = sampler.draw_log_uniform(0.001, 5) * sampler.draw_flag(0.4)
    rows, context = _make_ordinary(sampler, _build_sample(sampler, names, sampler.draw_count(_MAX_ROWS, 500), 0, usual))
    return rows | {"unusual": 0}, context


def simulate_reputation_service(sampler: Sampler) -> Sample:
    """Encoded names that the baseline has at a like volume, or that many clients look up."""
    rows, context = simulate_tunnel(sampler)
    if sampler.draw_flag(0.2):
        return rows, context | {"other_sources": sampler.draw_count(10, 500)}
    context |= {"usual_name_bytes": sampler.draw_log_uniform(0.05, 10), "is_known_domain": True}
    return rows, context | {"other_sources": sampler.draw_count(1, 300) - 1}


_GENERATORS: Generators = {
    simulate_tunnel: ("dns_tunnel", 1200),
    simulate_lookups: (BENIGN, 900),
    simulate_hashed_lookups: (BENIGN, 500),
    simulate_edge_lookups: (BENIGN, 300),
    simulate_reputation_service: (BENIGN, 600),
}


def simulate_domains(seed: int) -> pl.DataFrame:
    """Return simulated domains with every field of the domain schema, and their `behavior`."""
    rows, contexts = simulate_entities(_GENERATORS, seed)
    totals = (pl.col("queries", "distinct_names", "name_bytes") * pl.col("repeats")).round()
    domains = measure_domains(rows).join(contexts, "entity").with_columns(totals)
    return add_name_excess(domains.with_columns(pl.col("usual_name_bytes") * pl.col("name_bytes"))).sort("entity")

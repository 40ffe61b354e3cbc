"""A schema small enough to enumerate, random threats over it, and models on it."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from rnn_adv import Encoder, Threat
from rnn_adv.adapters.dense import DenseNetwork
from rnn_adv.models.protocols import Capability
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Category, Count, Field, Flag, Records, Schema
from rnn_adv.threats.validator import is_valid
from tests.support.networks import create_embedding, create_network


@dataclass(frozen=True)
class BlackBox:
    """A model that offers only its logits."""

    logits: Any
    capabilities = Capability.ENCODED_INPUT


def create_linear_model(weights, bias):
    return DenseNetwork([np.array(weights, float)], [np.array(bias, float)])


TINY = Schema(
    name="tiny",
    fields=(
        Count("bytes", high=5),
        Field("packets", low=1, high=4, step=1),
        Category("port", categories=("a", "b", "c")),
        Flag("bit"),
        Field("share", high=1, step=0.25),
        Field("size", high=5),
    ),
    classes=("Normal", "Flood", "Scan"),
    rules=("bytes <= 2 * packets", "port != 'c' or bit == 0"),
    derived={"size": "bytes / packets"},
)


def enumerate_tiny_records():
    """Return every record of `TINY` whose derived field is right."""
    grid = np.array(list(itertools.product(range(6), range(1, 5), range(3), range(2), np.arange(5) / 4)), float)
    return np.column_stack([grid, grid[:, 0] / grid[:, 1]])


def create_tiny_case(seed, rows=30, hidden=(6, 4)):
    """Return a scorer of a random network over `TINY`, and `rows` records that alert."""
    rng, grid = np.random.default_rng(seed), enumerate_tiny_records()
    all_records = Records(
        TINY, grid, np.arange(1, len(grid) + 1), rng.integers(0, 3, len(grid)), ("Flood", "Scan", "attack")
    )
    encoder = Encoder.fit(all_records)
    embedding = create_embedding(encoder.input_count, 4, seed) if seed % 2 else None
    scorer = Scorer(encoder, create_network((encoder.input_count, *hidden, 3), seed, embedding=embedding), TINY.classes)
    scorer = Scorer(
        encoder,
        scorer.model,
        TINY.classes,
        float(np.quantile(scorer.compute_scores(all_records), rng.uniform(0.02, 0.4))) + 1e-3,
    )
    if not scorer.predict_codes(all_records).any():  # every neuron is saturated
        return create_tiny_case(seed + 1000, rows, hidden)
    return scorer, all_records[rng.permutation(np.flatnonzero(scorer.predict_codes(all_records)))[:rows]]


_constraints = st.sampled_from(
    [
        "free",
        "free",
        "fixed",
        "raise",
        "lower",
        {"by": 1},
        {"factor": 2},
        {"share": 0.5},
        {"min": 1},
        {"direction": "raise", "max": 1},
        {"whole": True},
    ]
)
_switches = st.sampled_from(["fixed", "free", {"switch": ["a", "c"]}, {"switch": {"a": ["c"], "c": ["b"]}}])
_budgets = st.sampled_from(
    [
        ("l0", 0),
        ("l0", 1),
        ("l0", 2),
        ("l0", 3),
        ("l0", None),
        ("l2", 0.5),
        ("l2", 0.61),
        ("l2", 1.57),
        ("linf", 0.25),
        ("linf", 0.41),
    ]
)
_relations = st.sampled_from(
    [(), ("share + bit <= 1",), ("size <= old(size) + 1", "where(port in ('a', 'b'), bytes, 0) != 3")]
)


@st.composite
def draw_threats(draw):
    fields = {name: draw(_constraints) for name in ("bytes", "packets", "bit", "share")} | {"port": draw(_switches)}
    norm, budget = draw(_budgets)
    classes = draw(
        st.sampled_from([{}, {"Flood": {"packets": "raise"}}, {"Scan": {"bytes": "free", "share": "fixed"}}])
    )
    threat = Threat(fields=fields, classes=classes, relations=draw(_relations), norm=norm, budget=budget)
    assume(threat.list_free_fields(TINY))
    return threat


def find_reachable(records, threat, encoder):
    """Return, per record and grid point, whether the validator lets the record become that point."""
    grid = enumerate_tiny_records()
    repeated = records[np.repeat(np.arange(len(records)), len(grid))]
    return is_valid(repeated, np.tile(grid, (len(records), 1)), threat, encoder).reshape(len(records), -1)

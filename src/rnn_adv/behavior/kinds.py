"""The kinds of entity that are scored. Each has a network of its own."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from rnn_adv.behavior import channels, domains, sweeps
from rnn_adv.behavior.baseline import Baseline
from rnn_adv.behavior.entities import Entities
from rnn_adv.behavior.window import Window
from rnn_adv.schema import Schema


@dataclass(frozen=True)
class EntityKind:
    schema: Schema
    summarize: Callable[[Window], pl.DataFrame]  # the baseline's table
    aggregate: Callable[[Window, Baseline], Entities]


KINDS = {
    "channels": EntityKind(channels.SCHEMA, channels.summarize_channels, channels.aggregate_channels),
    "sweeps": EntityKind(sweeps.SCHEMA, sweeps.summarize_sweeps, sweeps.aggregate_sweeps),
    "domains": EntityKind(domains.SCHEMA, domains.summarize_domains, domains.aggregate_domains),
}

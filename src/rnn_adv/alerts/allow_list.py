"""The allow-list: flows and incidents that never alert. `allow_rules` has the syntax of a line."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from rnn_adv.addresses import parse_addresses
from rnn_adv.alerts.allow_rules import NULL_ADDRESS, Rule, parse_rule, split_tokens
from rnn_adv.alerts.names import factorize_strings, normalize_names
from rnn_adv.arrays import Array
from rnn_adv.errors import InputError
from rnn_adv.files import PathLike

MAX_RULES = 10_000
MAX_LINE_LENGTH = 1 << 20
_SIDE_COLUMNS = {"src": ("src_ip",), "dst": ("dest_ip",), "any": ("src_ip", "dest_ip")}
_UNKNOWN = -1


def _rank_addresses(texts: pl.Series) -> tuple[list[int], Array]:
    """Return `NULL_ADDRESS` and the distinct addresses in ascending order, and the index of each text among them.

    A network is then a range of indices. A malformed address gets an index past the end.
    """
    addresses = parse_addresses(texts.cast(pl.String))
    ranks = addresses.rank("dense").fill_null(len(texts) + 1)
    return [NULL_ADDRESS, *addresses.drop_nulls().unique().sort()], np.where(texts.is_null(), 0, ranks)


class _RuleMatcher:
    """Matches rules against the rows of `frame`. A null matches no term, except that of `src multiple`."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.addresses = {column: _rank_addresses(frame[column]) for column in ("src_ip", "dest_ip")}
        names, self.name_indices = factorize_strings(normalize_names(frame["domain"]))
        self.dotted_names = np.array(("." + names).to_list(), np.dtypes.StringDType())
        behaviors, self.behavior_indices = factorize_strings(frame["behavior"])
        self.behaviors = behaviors.to_list()
        self.ports, self.protocols = (
            frame[column].cast(pl.Int64).fill_null(_UNKNOWN).to_numpy() for column in ("dest_port", "protocol")
        )

    def _match_networks(self, column: str, networks: list[tuple[int, int]]) -> Array:
        addresses, indices = self.addresses[column]
        is_inside = np.zeros(len(indices) + 2, bool)
        for first, last in networks:
            is_inside[bisect_left(addresses, first) : bisect_right(addresses, last)] = True
        return is_inside[indices]

    def match_rule(self, rule: Rule) -> Array:
        conditions = [
            np.any([self._match_networks(column, networks) for column in _SIDE_COLUMNS[side]], axis=0)
            for side, networks in rule.networks.items()
        ]
        if rule.protocols:
            conditions.append(np.isin(self.protocols, rule.protocols))
        if rule.ports:
            matches = np.zeros(len(self.ports), bool)
            for ports, protocols in rule.ports:
                # A port with no stated protocol also covers an incident that uses it over several.
                has_protocol = np.isin(self.protocols, (*protocols, _UNKNOWN) if len(protocols) > 1 else protocols)
                matches |= (self.ports >= ports.start) & (self.ports < ports.stop) & has_protocol
            conditions.append(matches)
        if rule.domains:
            matches = np.any([np.strings.endswith(self.dotted_names, f".{name}") for name in rule.domains], axis=0)
            conditions.append(matches[self.name_indices])
        if rule.behaviors:
            conditions.append(np.array([name in rule.behaviors for name in self.behaviors])[self.behavior_indices])
        return np.all(conditions, axis=0)


def _match_rules(rules: list[Rule], frame: pl.DataFrame) -> Array:
    is_allowed = np.zeros(len(frame), bool)
    if rules and len(frame):
        matcher = _RuleMatcher(frame)
        for rule in rules:
            is_allowed |= matcher.match_rule(rule)
    return is_allowed


@dataclass(frozen=True)
class AllowList:
    rules: tuple[Rule, ...]

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read one rule a line from `path`. Raise `InputError` at the first line that is malformed or ambiguous."""
        rules = []
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            for line_number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""), 1):
                try:
                    if "\0" in line:
                        raise ValueError("the file is not UTF-8 text; save it as UTF-8")
                    if len(line) > MAX_LINE_LENGTH:
                        raise ValueError(f"the line exceeds the limit of {MAX_LINE_LENGTH:,} characters")
                    if tokens := split_tokens(line):
                        rules.append(parse_rule(tokens))
                    if len(rules) > MAX_RULES:
                        raise ValueError(f"the file exceeds the limit of {MAX_RULES:,} rules")
                except ValueError as error:
                    raise InputError(f"{path}: line {line_number}: {error}") from None
        return cls(tuple(rules))

    def match_flows(self, flows: pl.DataFrame, behavior: str | None = None) -> Array:
        """Return whether each row of `flows` is allowed. They have `src_ip`, `dest_ip`, `dest_port` and `protocol`.

        Rules that name a domain do not apply, nor do those that name behaviors other than `behavior`.
        """
        rules = [rule for rule in self.rules if not rule.domains and (not rule.behaviors or behavior in rule.behaviors)]
        return _match_rules(rules, flows.with_columns(behavior=pl.lit(behavior), domain=pl.lit(None)))

    def match_incidents(self, incidents: pl.DataFrame) -> Array:
        """Return whether each row of `incidents`, a frame of `INCIDENT_SCHEMA`, is allowed.

        A term for the destination, port or protocol matches only an incident that has a single one. In an incident
        about DNS queries those describe the resolver, so they count only for a rule that names a behavior or a
        domain: `53/udp` must not hide every tunnel.
        """
        behavior = pl.col("behavior")
        is_lookup_match = (behavior == "indicator_match") & pl.col("domain").is_not_null() & (pl.col("dest_port") == 53)
        is_about_queries = ((behavior == "dns_tunnel") | is_lookup_match).fill_null(False)
        without_resolvers = incidents.with_columns(
            pl.when(~is_about_queries).then(pl.col("dest_ip", "dest_port", "protocol"))
        )
        specific_rules = [rule for rule in self.rules if rule.behaviors or rule.domains]
        general_rules = [rule for rule in self.rules if not (rule.behaviors or rule.domains)]
        return _match_rules(specific_rules, incidents) | _match_rules(general_rules, without_resolvers)

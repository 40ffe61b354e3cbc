"""The syntax of one allow-list rule, such as `beacon src 10.0.0.0/24 domain example.com port 443 tcp`."""

import ipaddress
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rnn_adv.addresses import get_address_range
from rnn_adv.alerts.incidents import BEHAVIORS
from rnn_adv.alerts.names import DOMAIN_PATTERN, normalize_domain

MULTIPLE_SOURCES = "multiple"
NULL_ADDRESS = -1
_IPV4_FIRST, _IPV4_LAST = get_address_range(ipaddress.ip_network("0.0.0.0/0"))
_PROTOCOLS = {"tcp": (6,), "udp": (17,), "icmp": (1, 58)}
_PORT_PROTOCOLS = (6, 17, 132)
_SIDES = {"src": "src", "from": "src", "dst": "dst", "dest": "dst", "to": "dst"}
# The kind of term that each optional keyword announces.
_KEYWORDS = {
    "port": "port", "ports": "port", "proto": "protocol", "protocol": "protocol", "net": "address", "host": "address",
    "domain": "domain", "domains": "domain", "behavior": "behavior", "behaviour": "behavior",
}  # fmt: skip
_PORT_RANGE = re.compile(r"(0|[1-9]\d{0,4})(?:-([1-9]\d{0,4}))?(?:/(tcp|udp))?", re.ASCII)


@dataclass
class Rule:
    """Matches if each kind of term that it has matches. Terms of one kind are alternatives.

    Attributes:
        networks: Inclusive ranges of integer addresses, by side: `src`, `dst` or `any`.
        ports: Ranges of destination ports, each with the IANA protocol numbers that it applies to.
    """

    networks: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    ports: list[tuple[range, tuple[int, ...]]] = field(default_factory=list)
    protocols: list[int] = field(default_factory=list)
    domains: list[str] = field(default_factory=list)
    behaviors: list[str] = field(default_factory=list)


def split_tokens(line: str) -> list[str]:
    """Return the lower-case tokens of `line`, without its comment."""
    text = re.sub(r"\b(tcp|udp)/([\d-]+)", r"\2/\1", line.partition("#")[0].lower())
    return re.sub(r"[,;=\"']|(?<=[g-z]):|(?<=src):", " ", text).split()


def _parse_network(token: str) -> list[tuple[int, int]]:
    try:
        interface = ipaddress.ip_interface(token)
    except ValueError:
        raise ValueError(f"{token[:60]!r} is not an address, network, port, protocol, domain or behavior") from None
    if int(interface.ip) != int(interface.network.network_address):  # a mistyped prefix would allow far too much
        raise ValueError(f"write {interface.ip} for the one host, or {interface.network} for its whole network")
    first, last = get_address_range(interface.network)
    if first < _IPV4_FIRST <= last:  # an IPv6 network such as ::/0 does not stand for the IPv4 addresses mapped into it
        return [(first, _IPV4_FIRST - 1), (_IPV4_LAST + 1, last)]
    return [(first, last)]


def _parse_term(token: str, keyword_kind: str | None, side: str) -> tuple[str, Any]:
    """Return the kind and the value of `token`. `keyword_kind` is the kind that a keyword before it announced."""
    if keyword_kind != "domain":
        if token in _PROTOCOLS:
            return "protocol", _PROTOCOLS[token]
        if token.replace("-", "_") in BEHAVIORS:
            return "behavior", token.replace("-", "_")
        if token == MULTIPLE_SOURCES and side == "src":
            return "address", [(NULL_ADDRESS, NULL_ADDRESS)]
    if keyword_kind == "behavior":
        raise ValueError(f"unknown behavior {token[:60]!r}; choose from {', '.join(BEHAVIORS)}")
    if keyword_kind == "protocol":
        if not re.fullmatch(r"[0-9]{1,3}", token) or int(token) > 255:
            raise ValueError(f"{token[:60]!r} is not tcp, udp, icmp or a protocol number from 0 to 255")
        return "protocol", (int(token),)
    if match := _PORT_RANGE.fullmatch(token):
        ports = range(int(match[1]), int(match[2] or match[1]) + 1)
        if not ports or ports.stop > 65536:
            raise ValueError(f"{token!r} is not a port or an ascending range of ports from 0 to 65535")
        return "port", (ports, _PROTOCOLS.get(match[3], _PORT_PROTOCOLS))
    domain = normalize_domain(token)
    if re.fullmatch(DOMAIN_PATTERN, domain) and ("." in domain or keyword_kind == "domain"):
        return "domain", domain
    return "address", _parse_network(token)


def _check_side(side: str, kind: str, token: str) -> None:
    """Raise `ValueError` unless a term of `kind` may be the first after the keyword of `side`."""
    if side == "src" and kind == "port":
        raise ValueError("only destination ports can be allowed, since anyone can choose a source port")
    if kind != "address" and (side == "src" or kind == "behavior"):
        raise ValueError(f"expected an address or a network after {side!r}, not {token[:60]!r}")


def _check_combinations(rule: Rule, groups: list[str]) -> None:
    """Raise `ValueError` if `rule` lists several pairs, or a port that cannot match.

    `groups` has the side of each address and the kind of each other term. Terms of one kind are alternatives, so
    `53 udp 80 tcp` would also allow 80/udp.
    """
    runs = [group for group, _ in itertools.groupby(groups)]
    if repeated := [group for group in runs if runs.count(group) > 1]:
        raise ValueError(f"the {repeated[0]} terms are not adjacent, so their pairing is ambiguous; use one line each")
    if rule.protocols and any(set(rule.protocols).isdisjoint(protocols) for _, protocols in rule.ports):
        raise ValueError("a port does not belong to any protocol of this rule, so it would never match")


def parse_rule(tokens: list[str]) -> Rule:
    """Return the rule that `tokens` state. Raise `ValueError` if they are malformed or ambiguous."""
    rule, side = Rule(), "any"
    groups: list[Any] = []
    pending_side = pending_keyword = None  # keywords whose term has not come yet
    for token in tokens:
        if token in _SIDES or token in _KEYWORDS:
            if unfinished_keyword := pending_keyword or (token in _SIDES and pending_side):
                raise ValueError(f"expected a value after {unfinished_keyword!r}, not {token!r}")
            if token in _SIDES:
                side, pending_side = _SIDES[token], token
            else:
                pending_keyword = token
            continue
        keyword_kind = _KEYWORDS.get(pending_keyword or "")
        kind, value = _parse_term(token, keyword_kind, side)
        if keyword_kind not in (None, kind) and (keyword_kind, kind) != ("port", "protocol"):
            raise ValueError(f"{token[:60]!r} is not valid after {pending_keyword!r}")
        if pending_side:
            _check_side(side, kind, token)
        elif kind == "address" and side != "any" and groups[-1] != side:
            raise ValueError(f"write src or dst before {token[:60]!r}")
        groups.append(side if kind == "address" and side != "any" else kind)
        if kind == "protocol":  # as in `dst tcp port 53` and `port tcp 53`, the keyword still needs its term
            rule.protocols += value
            pending_keyword = pending_keyword if keyword_kind == "port" else None
            continue
        pending_side = pending_keyword = None
        if kind == "address":
            rule.networks.setdefault(side, []).extend(value)
        else:
            getattr(rule, f"{kind}s").append(value)
    if unfinished_keyword := pending_keyword or pending_side:
        raise ValueError(f"expected a value after {unfinished_keyword!r}")
    _check_combinations(rule, groups)
    return rule


def format_allow_rule(incident: Mapping[str, Any]) -> str | None:
    """Return the narrowest rule that matches `incident`, a row of `INCIDENT_SCHEMA`.

    The rule names the behavior, so it hides nothing else that the host does. The result is None if no rule can name
    the incident: an address is malformed, or only a domain with characters outside DNS syntax identifies it.
    """
    source, destination, port, protocol = (incident[key] for key in ("src_ip", "dest_ip", "dest_port", "protocol"))
    domain = (incident["domain"] or "").lower().removesuffix(".")
    if incident["behavior"] == "dns_tunnel" and domain:  # the resolver may change from query to query
        destination = port = protocol = None
    if not all(re.fullmatch(r"[0-9a-fA-F.:]+", address) for address in (source, destination) if address is not None):
        return None
    terms = [incident["behavior"], f"src {source or MULTIPLE_SOURCES}"]
    if destination:
        terms.append(f"dst {destination}")
    if re.fullmatch(DOMAIN_PATTERN, domain):
        terms.append(f"domain {domain}" + ("" if "." in domain else "."))  # the dot tells a name from a keyword
    elif domain and not destination:
        return None
    if port is not None and protocol in (*_PORT_PROTOCOLS, None):
        terms.append(f"port {port}")
    if protocol is not None:
        terms.append({6: "tcp", 17: "udp"}.get(protocol, f"proto {protocol}"))
    return " ".join(terms)

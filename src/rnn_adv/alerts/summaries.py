"""The evidence and the one-sentence summary of each behavior."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rnn_adv.behavior.channels import KNOWN_NETWORK, KNOWN_PAIR, KNOWN_PEER, KNOWN_WIDE_NETWORK, NEW_PEER
from rnn_adv.behavior.window import OUTBOUND

PROTOCOL_NAMES = {1: "ICMP", 6: "TCP", 17: "UDP", 58: "IPv6-ICMP", 132: "SCTP"}
PEER_DESCRIPTIONS = {
    NEW_PEER: "the peer and its network are new to the site",
    KNOWN_WIDE_NETWORK: "the peer is new to the site",
    KNOWN_NETWORK: "the peer is new, in a network or domain that the site uses",
    KNOWN_PEER: "the site knows the peer, but not from this host",
    KNOWN_PAIR: "the baseline holds this pair",
}


def _format_scaled(value: float, units: Mapping[str, float]) -> str:
    unit = max((name for name in units if units[name] <= value), key=units.__getitem__, default=next(iter(units)))
    scaled = value / units[unit]
    return f"{scaled:,.0f} {unit}" if scaled >= 10 else f"{scaled:.2g} {unit}"


def format_duration(seconds: float) -> str:
    return _format_scaled(seconds, {"s": 1, "min": 60, "h": 3600} if seconds >= 120 else {"s": 1})


def format_bytes(byte_count: float) -> str:
    return _format_scaled(byte_count, {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12})


def format_service(protocol: int | None, port: int | None) -> str:
    """Such as `443/tcp`, `icmp` or `several ports`."""
    name = PROTOCOL_NAMES.get(protocol or 0, f"protocol {protocol}").lower()
    if protocol is None or port is None:
        return "several ports"
    return f"{port}/{name}" if protocol in (6, 17, 132) else name


@dataclass(frozen=True)
class BehaviorDescription:
    size_field: str
    unit_size: float  # about the smallest size that alerts
    evidence: tuple[str, ...]  # fields of the entity, the most telling first
    summarize: Callable[[dict[str, Any]], str]


def _describe_channel(text: str, entity: dict[str, Any]) -> str:
    service = format_service(entity["protocol"], entity["port"])
    familiarity = entity["peer_familiarity"]
    if entity["direction"] == OUTBOUND or familiarity == KNOWN_PAIR:
        return f"{text} on {service}; {PEER_DESCRIPTIONS[familiarity]}."
    return f"{text} on {service}; the baseline does not hold this pair."


def _describe_beacon(entity: dict[str, Any]) -> str:
    period, span = format_duration(entity["period"]), format_duration(entity["span"])
    outcome = "unanswered " * (entity["failed_share"] > 0.9)
    return _describe_channel(f"{entity['check_ins']:,} {outcome}check-ins about every {period} for {span}", entity)


def _describe_port_scan(entity: dict[str, Any]) -> str:
    span = format_duration(entity["span"])
    return f"{entity['ports']:,} ports probed in {span}; {entity['failed_share']:.0%} of the connections failed."


def _describe_brute_force(entity: dict[str, Any]) -> str:
    size, span = format_bytes(entity["median_sent"]), format_duration(entity["span"])
    return _describe_channel(f"{entity['connections']:,} login connections of about {size} each in {span}", entity)


def _describe_exfiltration(entity: dict[str, Any]) -> str:
    return _describe_channel(
        f"{format_bytes(entity['bytes_sent'])} sent in {entity['connections']:,} connection(s)", entity
    )


def _describe_long_connection(entity: dict[str, Any]) -> str:
    return _describe_channel(f"A connection open for {format_duration(entity['longest_duration'])}", entity)


def _describe_sweep(entity: dict[str, Any]) -> str:
    service, span = format_service(entity["protocol"], entity["port"]), format_duration(entity["span"])
    answered_count = entity["hosts"] - entity["failed_hosts"]
    return f"{entity['hosts']:,} hosts probed on {service} in {span}; {answered_count:,} answered."


def _describe_tunnel(entity: dict[str, Any]) -> str:
    novelty = "far more than in the baseline" if entity["is_known_domain"] else "which is new to the site"
    size = format_bytes(entity["name_bytes"])
    return f"{entity['distinct_names']:,} distinct names, {size} in all, under {entity['domain']}, {novelty}."


_SIZES = ("median_sent", "sent_regularity", "median_received", "received_regularity")
DESCRIPTIONS = {
    "beacon": BehaviorDescription(
        "check_ins",
        10,
        ("connections", "period", "interval_regularity", "span", *_SIZES, "failed_share", "other_sources"),
        _describe_beacon,
    ),
    "port_scan": BehaviorDescription(
        "ports", 10, ("ports", "failed_share", "connections", "span"), _describe_port_scan
    ),
    "brute_force": BehaviorDescription(
        "connections",
        10,
        ("connections", "login_share", "period", "span", *_SIZES, "failed_share"),
        _describe_brute_force,
    ),
    "exfiltration": BehaviorDescription(
        "bytes_sent",
        5e6,
        ("bytes_sent", "upload_share", "connections", "span", "longest_duration", "other_sources"),
        _describe_exfiltration,
    ),
    "long_connection": BehaviorDescription(
        "longest_duration",
        3600,
        ("longest_duration", "bytes_sent", "upload_share", "connections", "other_sources"),
        _describe_long_connection,
    ),
    "host_sweep": BehaviorDescription(
        "hosts",
        10,
        ("hosts", "failed_share", "new_hosts", "densest_network_hosts", "span", "median_received"),
        _describe_sweep,
    ),
    "dns_tunnel": BehaviorDescription(
        "name_bytes",
        500,
        (
            "name_bytes",
            "distinct_names",
            "mean_name_length",
            "queries",
            "encoded_share",
            "unusual_type_share",
            "other_sources",
        ),
        _describe_tunnel,
    ),
}

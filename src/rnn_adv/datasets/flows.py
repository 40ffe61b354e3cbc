"""One schema for Zeek, Suricata and packet captures: only what all three can measure alike. See docs/sensors.md."""

from functools import partial
from typing import Any

from rnn_adv.schema import Amount, Category, Count, Field, Schema

PROTOCOLS = ("tcp", "udp", "icmp", "other")
STATES = ("unanswered", "rejected", "answered", "closed", "reset", "partial")
FAILED_STATES = 2  # the number of leading states that are failures
# The sensors name applications differently, so the service is the destination port's.
PORTS = {
    21: "ftp", 22: "ssh", 23: "telnet", 25: "smtp", 53: "dns", 67: "dhcp", 68: "dhcp", 80: "http", 88: "kerberos",
    110: "pop3", 123: "ntp", 135: "msrpc", 137: "netbios", 138: "netbios", 139: "netbios", 143: "imap", 161: "snmp",
    389: "ldap", 443: "https", 445: "smb", 465: "smtp", 514: "syslog", 546: "dhcp", 547: "dhcp", 587: "smtp",
    636: "ldap", 853: "dns", 993: "imap", 995: "pop3", 1433: "database", 1883: "mqtt", 1900: "ssdp", 2323: "telnet",
    3306: "database", 3389: "rdp", 5060: "sip", 5353: "mdns", 5355: "mdns", 5432: "database", 5900: "vnc", 6667: "irc",
    8080: "http", 8443: "https", 8883: "mqtt",
}  # fmt: skip
PORT_RANGES = {0: "system-port", 1024: "registered-port", 49152: "dynamic-port"}
SERVICES = ("no-port", *PORT_RANGES.values(), *dict.fromkeys(PORTS.values()))

_RecentCount = partial(Count, low=1, unit="/min", warms_up=True)
CONTEXT = (
    *map(_RecentCount, ("src_flows", "src_hosts", "src_ports")),
    Field("src_failed", high=1),
    *map(_RecentCount, ("dst_flows", "dst_sources")),
)

# docs/threats.md gives the reason for each field.
_TRAFFIC_SHAPING = {
    "duration": {"direction": "raise", "by": 300},
    "orig_pkts": {"direction": "raise", "by": 100},
    "orig_ip_bytes": {"direction": "raise", "by": 150_000},
    **{name: {"direction": "lower", "factor": 10} for name in ("src_flows", "src_hosts", "src_ports", "dst_flows")},
    "src_failed": {"direction": "lower", "share": 0.5},
}
# A flow does not show who runs the server, so any flow with a port may move to any port.
_PORT_CHOICE = {"switch": list(SERVICES[1:])}
_PORT_RELATION = "proto in ('tcp', 'udp') or port_class == 'no-port'"

FLOWS = Schema(
    name="flows",
    fields=(
        Category("proto", categories=PROTOCOLS),
        Category("port_class", categories=SERVICES),
        Category("state", categories=STATES),
        Amount("duration", unit="s", blank=0.0),
        *(Count(f"{side}_pkts") for side in ("orig", "resp")),
        *(Count(f"{side}_ip_bytes", unit="B") for side in ("orig", "resp")),
        *(Amount(f"{side}_packet_size", unit="B") for side in ("orig", "resp")),
        *CONTEXT,
    ),
    classes=("Benign",),
    labels={"normal": "Benign", "background": "Benign", "0": "Benign", "1": "Attack"},
    open_labels=True,
    undecided=("Unknown",),
    rules=(
        "orig_ip_bytes - old(orig_ip_bytes) >= 28 * (orig_pkts - old(orig_pkts))",
        "orig_ip_bytes <= max(1500 * orig_pkts, old(orig_ip_bytes) + 1500 * (orig_pkts - old(orig_pkts)))",
        "orig_pkts + resp_pkts > 1 or duration == old(duration)",
        "src_hosts <= src_flows",
        "src_ports <= src_flows",
        "dst_sources <= dst_flows",
    ),
    derived={f"{side}_packet_size": f"{side}_ip_bytes / max({side}_pkts, 1)" for side in ("orig", "resp")},
    realistic={"fields": {**_TRAFFIC_SHAPING, "port_class": _PORT_CHOICE}, "relations": [_PORT_RELATION]},
)


def upgrade_realistic_threat(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings`, or the current flow threat if they are the one that format-1 flow models store."""
    return (FLOWS.realistic or settings) if settings == {"fields": _TRAFFIC_SHAPING} else settings

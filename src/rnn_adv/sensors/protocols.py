"""IP protocol numbers, ICMP message pairs and connection states, as all sensors report them."""

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.datasets.flows import STATES

UNANSWERED, REJECTED, ANSWERED, CLOSED, RESET, PARTIAL = range(len(STATES))
ICMP, TCP, UDP, ICMPV6, SCTP, UNKNOWN_PROTOCOL = 1, 6, 17, 58, 132, 255
DNS_PORTS = (53, 5353, 5355)  # with multicast DNS and LLMNR
FIN, SYN, RST, ACK = 1, 2, 4, 16
PROTOCOL_NUMBERS = {
    "icmp": ICMP, "igmp": 2, "tcp": TCP, "udp": UDP, "ipv6": 41, "gre": 47, "esp": 50, "ah": 51, "ipv6-icmp": ICMPV6,
    "icmp6": ICMPV6, "icmpv6": ICMPV6, "eigrp": 88, "ospf": 89, "pim": 103, "vrrp": 112, "l2tp": 115, "sctp": SCTP,
}  # fmt: skip
# The types of a request and of its reply, by protocol.
ICMP_PAIRS = {
    ICMP: ((8, 0), (13, 14), (15, 16), (10, 9), (17, 18)),
    ICMPV6: ((128, 129), (133, 134), (135, 136), (130, 131), (139, 140), (144, 145)),
}
ICMP_COUNTERPARTS = {
    (protocol, own): other
    for protocol, pairs in ICMP_PAIRS.items()
    for pair in pairs
    for own, other in (pair, pair[::-1])
}


def is_icmp(protocol: Array) -> Array:
    return (protocol == ICMP) | (protocol == ICMPV6)


def is_icmp_reply(protocol: Array, icmp_type: Array) -> Array:
    """Return which messages are the second of one of `ICMP_PAIRS`."""
    replies = [number << 16 | reply for number, pairs in ICMP_PAIRS.items() for _, reply in pairs]
    return np.isin(protocol.astype(np.int64) << 16 | icmp_type, replies)


def find_icmp_counterparts(protocol: Array, icmp_type: Array) -> Array:
    """Return the type of each message's counterpart in `ICMP_PAIRS`, or -1 if it has none or is not ICMP."""
    counterparts, indices = np.full(len(protocol), -1), np.flatnonzero(is_icmp(protocol))
    keys = zip(protocol[indices].tolist(), icmp_type[indices].tolist(), strict=True)
    counterparts[indices] = [ICMP_COUNTERPARTS.get(key, -1) for key in keys]
    return counterparts


def compute_tcp_states(client_flags: Array, server_flags: Array) -> Array:
    """Return indices of `STATES` from the union of the TCP flags seen in each direction."""
    conditions = [
        client_flags & SYN == 0,
        (server_flags & SYN == 0) & (server_flags & RST != 0),
        server_flags & SYN == 0,
        client_flags & server_flags & FIN != 0,
        (client_flags | server_flags) & RST != 0,
    ]
    return np.select(conditions, [PARTIAL, REJECTED, UNANSWERED, CLOSED, RESET], ANSWERED)


def compute_states(protocol: Array, tcp_state: Array, orig_pkts: Array, resp_pkts: Array) -> Array:
    """Return indices of `STATES`: `tcp_state` for TCP, and for other protocols by the directions that had packets."""
    by_direction = np.where(resp_pkts == 0, UNANSWERED, np.where(orig_pkts == 0, PARTIAL, ANSWERED))
    return np.where(protocol == TCP, tcp_state, by_direction)

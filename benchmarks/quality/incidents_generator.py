"""Simulated attacks for the incident benchmark, as log records. No code is shared with the training simulators.

Each generator takes a NumPy `rng`, the `span` available in seconds and `is_slow`. Times start at about zero.
"""

import base64
import string
from dataclasses import dataclass

import numpy as np
import polars as pl

from benchmarks.quality.incidents_logs import PORT

HOUR = 3600
SEGMENT_SIZE = 1448
_HISTORIES = {"SF": "ShADadFf", "RSTO": "ShADadR", "RSTR": "ShADadr", "S1": "ShADad", "REJ": "Sr", "S0": "S"}
_COMMON_PORTS = (
    80, 23, 443, 21, 22, 25, 3389, 110, 445, 139, 143, 53, 135, 3306, 8080, 1723, 111, 995, 993, 5900, 1433, 5432, 8443,
)  # fmt: skip
_WORDS = "able back city dark east fact game hand idea join keep lake main near open park".split()  # noqa: SIM905


@dataclass(frozen=True)
class Attack:
    """The records of one attack, before they have a source address and a start time.

    Attributes:
        behaviors: The names that describe the attack correctly, the most specific first.
        connections: conn.log fields, and `peer`, a zero-based index of the destination.
        peer_location: `external`, `internal` or `resolver`.
        queries: dns.log fields, for a tunnel.
    """

    name: str
    behaviors: tuple[str, ...]
    connections: pl.DataFrame
    peer_location: str
    queries: pl.DataFrame | None = None
    domain: str | None = None


def choose_item(rng, *items):
    return items[rng.integers(len(items))]


def sample_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate_domain(rng):
    label = "".join(rng.choice(_WORDS, 2)) + choose_item(rng, "", "-cdn", "stats", str(rng.integers(100)))
    return f"{label}.{choose_item(rng, 'com', 'net', 'xyz', 'io', 'co.uk', 'com.br')}"


def build_connections(times, port, *, sent=0, received=0, duration=0.0, state="SF", protocol="tcp", peer=0):
    """Return conn.log records with packet counts that fit `sent` and `received`, the payload sizes in bytes."""
    columns = {"ts": times, PORT: port, "duration": duration, "conn_state": state, "peer": peer}
    sent, received, state = (np.broadcast_to(value, len(times)) for value in (sent, received, state))
    is_failed = np.isin(state, ("S0", "REJ")) & (protocol == "tcp")
    sent = np.where(is_failed, 0, sent).astype(np.int64)
    received = np.where(is_failed | (state == "S0"), 0, received).astype(np.int64)
    sent_packets, received_packets = -(-sent // SEGMENT_SIZE), -(-received // SEGMENT_SIZE)
    if protocol == "tcp":  # handshake, teardown and delayed acknowledgements
        sent_packets, received_packets = (
            np.where(is_failed, 1, 4 + sent_packets + received_packets // 2),
            np.where(is_failed, state == "REJ", 3 + received_packets + sent_packets // 2),
        )
    header_size = 52 if protocol == "tcp" else 28
    history = pl.col("conn_state").replace_strict(_HISTORIES if protocol == "tcp" else {"SF": "Dd", "S0": "D"})
    return pl.DataFrame({name: np.broadcast_to(value, len(times)) for name, value in columns.items()}).with_columns(
        proto=pl.lit(protocol),
        history=history,
        orig_bytes=sent,
        resp_bytes=received,
        orig_pkts=sent_packets,
        resp_pkts=received_packets,
        orig_ip_bytes=sent + header_size * sent_packets,
        resp_ip_bytes=received + header_size * received_packets,
    )


def _sample_times(rng, count, span):
    """Return `count` times within about `span` seconds: evenly paced, random, or in bursts."""
    match choose_item(rng, "paced", "random", "bursts"):
        case "paced":
            return np.cumsum(rng.uniform(0.9, 1.1, count)) * span / count
        case "random":
            return np.sort(rng.uniform(0, span, count))
        case _:
            return np.sort(rng.choice(np.linspace(0, 0.98 * span, 12), count) + rng.uniform(0, 0.02 * span, count))


def generate_beacon(rng, span, is_slow):
    period = choose_item(rng, *((900, 1200, 1800, 2700, 3600) if is_slow else (2, 5, 10, 30, 60, 60, 120, 300)))
    span = span if is_slow else min(span, period * sample_log_uniform(rng, 60, 1500))
    count, jitter = int(2 * span / period), choose_item(rng, 0, 0.1, 0.2, 0.3, 0.5)
    style = choose_item(rng, "subtractive", "symmetric", "additive", "gaussian", "scheduled")
    factors = {
        "subtractive": 1 - rng.uniform(0, jitter, count),
        "symmetric": 1 + rng.uniform(-jitter, jitter, count),
        "additive": 1 + rng.uniform(0, 2 * jitter, count),
        "gaussian": np.abs(rng.normal(1, jitter / 2, count)),
        "scheduled": 1 + np.diff(rng.uniform(0, jitter, count + 1)),  # a fixed schedule with a random delay
    }[style]
    times = np.cumsum(period * factors + rng.exponential(0.1, count)) - period * factors[0]
    times = times[times < span]
    if has_sleep_window := not is_slow and rng.random() < 0.35:
        times = times[(times < 0.3 * span) | (times > 0.7 * span)]
    count = len(times)
    protocol, port = choose_item(
        rng, *[("tcp", 443)] * 4, ("tcp", 80), ("tcp", 8080), ("tcp", int(rng.integers(1025, 65000))), ("udp", 443)
    )
    padding = choose_item(rng, 0, 0, 0.1, 0.6)
    sent = sample_log_uniform(rng, 150, 2500) * (1 + rng.uniform(0, padding, count))
    received = sample_log_uniform(rng, 100, 6000) * (1 + rng.uniform(0, padding, count))
    has_task = rng.random(count) < choose_item(rng, 0, 0.03, 0.15)
    connections = build_connections(
        times,
        port,
        protocol=protocol,
        sent=sent + has_task * rng.lognormal(8, 1.5, count),
        received=received + has_task * rng.lognormal(7, 1.5, count),
        duration=rng.lognormal(-1.2, 0.4, count),
        state=np.where(rng.random(count) < 0.02, "S0", choose_item(rng, "SF", "RSTO") if protocol == "tcp" else "SF"),
    )
    name = f"{period} s, {style} jitter {jitter}, {port}/{protocol}" + ", sleep window" * has_sleep_window
    return Attack(name, ("beacon",), connections, "internal" if rng.random() < 0.15 else "external")


def _build_probes(rng, times, ports, peers, open_share, protocol):
    closed_state = choose_item(rng, "REJ", "S0") if protocol == "tcp" else "S0"
    states = np.where(rng.random(len(times)) < open_share, "RSTO" if protocol == "tcp" else "SF", closed_state)
    size = 0 if protocol == "tcp" else 40
    return build_connections(
        times, ports, peer=peers, state=states, protocol=protocol, duration=0.001, sent=size, received=size
    )


def generate_port_scan(rng, span, is_slow):
    port_count = choose_item(rng, *((40, 100, 200) if is_slow else (100, 1000, 1024, 5000)))
    if choose_item(rng, True, False):
        ports = np.arange(1, port_count + 1)
    else:
        other_ports = rng.permutation(np.setdiff1d(np.arange(1, 20_000), _COMMON_PORTS))
        ports = rng.permutation(np.concatenate([_COMMON_PORTS, other_ports])[:port_count])
    span = span * rng.uniform(0.5, 0.95) if is_slow else sample_log_uniform(rng, 1, 600)
    protocol = "udp" if rng.random() < 0.15 else "tcp"
    probes = _build_probes(rng, _sample_times(rng, port_count, span), ports, 0, 4 / port_count, protocol)
    name = f"{port_count} {protocol} ports in {span:.0f} s"
    return Attack(name, ("port_scan",), probes, choose_item(rng, "internal", "internal", "external"))


def generate_host_sweep(rng, span, is_slow):
    location = choose_item(rng, "internal", "internal", "external")
    max_host_count = 250 if location == "internal" else 4000
    host_count = int(sample_log_uniform(rng, *((40, 200) if is_slow else (100, max_host_count))))
    span = span * rng.uniform(0.5, 0.95) if is_slow else sample_log_uniform(rng, 2, 900)
    protocol, port = choose_item(rng, *(("tcp", port) for port in (22, 23, 80, 443, 445, 3389, 6379)), ("udp", 161))
    times, open_share = _sample_times(rng, host_count, span), choose_item(rng, 0.02, 0.1, 0.4)
    probes = _build_probes(rng, times, port, np.arange(host_count), open_share, protocol)
    name = f"{host_count} hosts on {port}/{protocol} in {span:.0f} s, {open_share:.0%} open"
    return Attack(name, ("host_sweep",), probes, location)


def generate_brute_force(rng, span, is_slow):
    port, sent, received, duration = choose_item(
        rng, (22, 1300, 2100, 4), (22, 2400, 3300, 12), (3389, 1500, 1900, 1), (21, 45, 130, 3), (23, 70, 180, 6),
        (445, 650, 750, 0.05), (3306, 190, 170, 0.02), (5900, 30, 60, 0.5), (1433, 420, 300, 0.1),
        (5985, 900, 700, 0.1),
    )  # fmt: skip
    count = int(sample_log_uniform(rng, *((40, 200) if is_slow else (100, 4000))))
    span = span * rng.uniform(0.5, 0.95) if is_slow else count * sample_log_uniform(rng, 0.05, 4)
    connections = build_connections(
        _sample_times(rng, count, span),
        port,
        sent=sent + rng.integers(0, 24, count),
        received=received + rng.integers(0, 4, count),
        duration=duration * rng.lognormal(0, 0.2, count),
        state=np.where(rng.random(count) < choose_item(rng, 0, 0.2), "REJ", choose_item(rng, "SF", "RSTO", "RSTR")),
    )
    name = f"{count} attempts on port {port} in {span:.0f} s"
    return Attack(name, ("brute_force",), connections, choose_item(rng, "internal", "internal", "external"))


def generate_exfiltration(rng, span, is_slow):
    total_size = sample_log_uniform(rng, *((3e7, 5e8) if is_slow else (1e8, 3e10)))
    count = int(sample_log_uniform(rng, 30, 600)) if is_slow else choose_item(rng, 1, 1, 4, 16, 100)
    span = span * rng.uniform(0.5, 0.95) if is_slow else min(span / 3, total_size / sample_log_uniform(rng, 1e6, 5e7))
    sent = total_size / count * rng.lognormal(0, choose_item(rng, 0, 0.7), count)
    port = choose_item(rng, 443, 443, 443, 22, 80, int(rng.integers(1025, 65000)))
    connections = build_connections(
        _sample_times(rng, count, span),
        port,
        sent=sent,
        received=4000 + sent * choose_item(rng, 0, 0.001),
        duration=sent / 1e6 if is_slow else span / count,
    )
    name = f"{sent.sum() / 1e6:.0f} MB in {count} connections to port {port}"
    return Attack(name, ("exfiltration",), connections, "external")


def generate_long_connection(rng, span, is_slow):
    """A reverse shell or a tunnel. A slow one carries only keep-alives."""
    duration, port = rng.uniform(4 * HOUR, 0.95 * span), choose_item(rng, 443, 443, 22, 80, 4444, 8443, 1194)
    message_count = int(duration / (choose_item(rng, 60, 300) if is_slow else choose_item(rng, 2, 10, 30)))
    sent, received = (message_count * sample_log_uniform(rng, 20, 60 if is_slow else 600) for _ in range(2))
    connections = build_connections(
        [0.0], port, sent=sent, received=received, duration=duration, state=choose_item(rng, "SF", "S1", "RSTO")
    ).with_columns(
        pl.col("orig_pkts", "resp_pkts") + message_count, pl.col("orig_ip_bytes", "resp_ip_bytes") + 52 * message_count
    )
    return Attack(f"{duration / HOUR:.1f} h to port {port}", ("long_connection",), connections, "external")


def _encode_payload(rng, encoding, length):
    payload = rng.bytes(length)
    match encoding:
        case "hex":
            text = payload.hex()
        case "base32":
            text = base64.b32encode(payload).decode().lower()
        case "base64":
            text = base64.urlsafe_b64encode(payload).decode()
        case "decimal":
            text = "".join(string.digits[byte % 10] for byte in payload)
        case _:  # dictionary words, which keep the entropy of the characters low
            text = "".join(_WORDS[byte % len(_WORDS)] for byte in payload)
    return text[:length]


def build_tunnel(name, queries, domain, uses_one_socket):
    """Return the attack for `queries`, with the connections to the resolver that carry them."""
    times, sizes = queries["ts"].to_numpy(), queries["query"].str.len_bytes().to_numpy() + 18
    connections = build_connections(times, 53, protocol="udp", sent=sizes, received=sizes + 90, duration=0.05)
    if uses_one_socket:  # Zeek ends a DNS flow after 10 s without a packet
        connections = connections.group_by((pl.col("ts").diff() > 10).fill_null(False).cum_sum().alias("flow")).agg(
            pl.col("ts", PORT, "conn_state", "peer", "proto", "history").first(),
            pl.col("^(orig|resp)_.*$").sum(),
            duration=pl.col("ts").max() - pl.col("ts").min() + 0.05,
        )
    return Attack(name, ("dns_tunnel",), connections.sort("ts"), "resolver", queries, domain)


def generate_dns_tunnel(rng, span, is_slow):
    encoding, domain = choose_item(rng, "hex", "base32", "base64", "decimal", "words"), generate_domain(rng)
    count = int(sample_log_uniform(rng, *((100, 600) if is_slow else (300, 8000))))
    span = span * rng.uniform(0.5, 0.95) if is_slow else count * sample_log_uniform(rng, 0.02, 2)
    length = choose_item(rng, *((24, 32, 56, 110) if is_slow else (32, 56, 110, 180, 210)))
    label_length, poll_share = choose_item(rng, 30, 56, 63), choose_item(rng, 0, 0, 0.5)
    suffix = choose_item(rng, "", "t.", "api.", "ns1.") + domain
    query_types = choose_item(rng, ["A"], ["A"], ["AAAA"], ["TXT"], ["NULL"], ["TXT", "CNAME", "MX"])
    names = []
    for _ in range(count):
        text = _encode_payload(rng, encoding, 12 if rng.random() < poll_share else length)
        labels = [text[offset : offset + label_length] for offset in range(0, len(text), label_length)]
        names.append(".".join([*labels, suffix]))
    queries = pl.DataFrame(
        {"ts": _sample_times(rng, count, span), "query": names, "qtype_name": rng.choice(query_types, count)}
    )
    name = f"{count} {'/'.join(query_types)} queries of {length} {encoding} characters in {span:.0f} s"
    return build_tunnel(name, queries, domain, choose_item(rng, True, False))


GENERATORS = (
    generate_beacon, generate_beacon, generate_port_scan, generate_host_sweep, generate_brute_force,
    generate_exfiltration, generate_long_connection, generate_dns_tunnel,
)  # fmt: skip

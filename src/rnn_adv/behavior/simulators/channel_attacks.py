"""Simulated channels of the five attack behaviors, and the timing and size patterns behind them."""

from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.behavior.channels import KNOWN_NETWORK, KNOWN_PAIR, KNOWN_PEER
from rnn_adv.behavior.rows import DAY
from rnn_adv.behavior.simulators.sampling import Sample, Sampler
from rnn_adv.sensors.protocols import TCP, UDP

HOUR, _WINDOW = 3600, 2 * DAY
_MAX_ROWS = 80  # a longer channel is these rows repeated, which multiplies its totals
WEB_PORT, LOGIN_PORT = 443, 22
_BEACON_SIGMAS = (0.0, 0.0, 0.01, 0.05, 0.1, 0.2, 0.4, 0.7, 1.2)  # of the logarithm of the sizes
USUAL = ("connections", "ports", "bytes_sent", "longest_duration")


def build_sample(
    sampler: Sampler, times: Array, repeats: float = 1.0, *, internal: float = 0.15, **columns: Any
) -> Sample:
    """Return a channel at `times` to an attacker's peer, which is at home with probability `internal`."""
    # What says nothing about intent is drawn alike for all channels, so that a network cannot learn to rely on it.
    duration = sampler.draw_log_uniform(0.05, 3 * HOUR if sampler.draw_flag(0.3) else 200)
    rows = {"time": times, "port": WEB_PORT, "duration": duration}
    rows["protocol"] = UDP if sampler.draw_flag(0.2) else TCP
    for name in ("failed", "partial"):
        rows[name] = sampler.rng.random(len(times)) < sampler.draw_uniform(-0.5, 0.4)
    is_internal = sampler.draw_flag(internal)
    context = {
        "repeats": repeats,
        "is_internal": is_internal,
        "peer_familiarity": sampler.draw_index(*((2, 1, 4, 4) if is_internal else (12, 5, 2, 0.7))),
        "is_known_port": sampler.draw_flag(0.7),
        "is_known_pattern": sampler.draw_flag(0.05),
        "other_sources": sampler.draw_count(1, 200 if is_internal else 4)
        * sampler.draw_flag(0.5 if is_internal else 0.15),
        # Baseline values with this peer, as multiples of the channel's own.
        **dict.fromkeys(USUAL, 0.0),
        "host_bytes_sent": sampler.draw_log_uniform(1e4, 3e7) * sampler.draw_flag(0.8),
        "host_longest_duration": sampler.draw_log_uniform(10, DAY) * sampler.draw_flag(0.8),
    }
    return rows | columns, context


def set_usual(sampler: Sampler, sample: Sample, familiarity: int, low: float, high: float, **others: float) -> Sample:
    """Give the source a history with the peer, whose totals are `low` to `high` times the channel's."""
    share = sampler.draw_log_uniform(low, high)
    usual = {"connections": share, "bytes_sent": max(share, 0.3), "ports": sampler.draw_uniform(0.5, 1.5)}
    usual["longest_duration"] = sampler.draw_log_uniform(0.3 if low > 0.1 else 0.001, 3)
    return sample[0], sample[1] | usual | others | {"peer_familiarity": familiarity}


def draw_periodic_times(sampler: Sampler, period: float, count: int) -> tuple[Array, float]:
    """Return the start times of up to `_MAX_ROWS` of `count` check-ins, and how often they repeat."""
    rng, shown = sampler.rng, min(count, _MAX_ROWS)
    jitter = sampler.draw_choice((0.002, 0.02, 0.1, 0.2, 0.3, 0.5, 0.5, 0.7, 0.9))
    match sampler.draw_index(6, 2, 1 * (count >= 60)):
        case 0:
            factors = rng.uniform(1 - jitter, 1 + jitter, shown)
        case 1:
            factors = rng.lognormal(0, jitter * 0.7, shown)
        case _:
            factors = rng.exponential(1, shown)
    if sampler.draw_flag(0.25):  # missed check-ins
        factors *= rng.geometric(sampler.draw_uniform(0.75, 1), shown)
    times = np.cumsum(period * factors)
    if sampler.draw_flag(0.25):  # the host sleeps
        times[rng.integers(1, shown) :] += sampler.draw_uniform(0.1, 16) * HOUR * shown / count
    return times, count / shown


def draw_session_times(sampler: Sampler, count: int) -> tuple[Array, float]:
    """Return start times as a person causes them: bursts, with pauses of every length."""
    shown = min(count, _MAX_ROWS)
    gaps = sampler.draw_sizes(sampler.draw_log_uniform(2, 3000), sampler.draw_uniform(1.1, 2.6), shown)
    gaps[sampler.rng.random(shown) < sampler.draw_uniform(0, 0.7)] = sampler.draw_log_uniform(0.002, 0.5)
    return np.cumsum(gaps * min(1, _WINDOW / (gaps.sum() * count / shown))), count / shown


def draw_polling(sampler: Sampler, period: float, count: int) -> Sample:
    times, repeats = draw_periodic_times(sampler, period, count)
    if sampler.draw_flag(0.2):  # several connections at each check-in
        offsets = np.arange(sampler.draw_choice((2, 3))) * min(sampler.draw_log_uniform(0.01, 3), period / 30)
        times = np.add.outer(times, offsets).ravel()
    low, high = sampler.draw_choice(((60, 5000), (300, 20_000), (1000, 100_000)))
    sigmas = [sampler.draw_choice(_BEACON_SIGMAS) for _ in range(2)]
    sigmas = sigmas if sampler.draw_flag(0.5) else [max(sigmas)] * 2  # random padding in both directions
    sent, received = (sampler.draw_sizes(sampler.draw_log_uniform(low, high), sigma, len(times)) for sigma in sigmas)
    for sizes in (sent, received):  # tasks and their results
        sizes[sampler.rng.random(len(times)) < 0.04 * sampler.draw_flag(0.4)] *= sampler.draw_log_uniform(3, 100)
    columns: dict[str, Any] = {"sent": sent, "received": received}
    if sampler.draw_flag(0.15):  # the server is down
        failed = sampler.rng.random(len(times)) < sampler.draw_uniform(0.7, 1.3)
        columns = {"failed": failed, "sent": np.where(failed, sampler.draw_uniform(40, 400), sent)}
        columns["received"] = np.where(failed, sampler.draw_choice((0, 40)), received)
    if sampler.draw_flag(0.06):
        columns["port"] = 2000 + sampler.rng.integers(0, sampler.draw_count(2, 6), len(times))
    return build_sample(sampler, times, repeats, **columns)


def simulate_beacon(sampler: Sampler) -> Sample:
    period = sampler.draw_log_uniform(*sampler.draw_choice(((0.3, 30), (10, 600), (30, HOUR), (900, 3 * HOUR))))
    # A short run of check-ins counts only if it lasts for hours.
    fewest = max(8 if period < HOUR else 6, min(1500 / period + 12, 100) if period < 900 else 10 * 900 / period)
    span = sampler.draw_choice((DAY / 8, DAY / 2, DAY, _WINDOW))
    count = sampler.draw_count(fewest, span / period) if sampler.draw_flag(0.6) else int(max(fewest, span / period))
    sample = draw_polling(sampler, period, count)
    if count > 20 and sampler.draw_flag(0.22):  # through a hosting or content network that the host already uses
        sample[1].update(is_known_pattern=False, is_known_port=True)
        familiarity = sampler.draw_choice((KNOWN_NETWORK, KNOWN_PAIR if count > 100 else KNOWN_NETWORK))
        # Traffic to a neighbor excuses nothing that has constant sizes.
        is_constant = np.std(np.log1p(sample[0]["sent"])) < 0.15
        return set_usual(
            sampler, sample, familiarity, 0.001, 4 if is_constant and familiarity == KNOWN_NETWORK else 0.08
        )
    return sample


def simulate_port_scan(sampler: Sampler) -> Sample:
    count = sampler.draw_count(*sampler.draw_choice(((14, 200), (14, 2000), (100, 65_535))))
    shown, tries = min(count, _MAX_ROWS), sampler.draw_choice((1, 1, 1, 2, 3))
    period = sampler.draw_log_uniform(1e-4, _WINDOW / count / tries)
    times = draw_periodic_times(sampler, period, shown * tries)[0] if sampler.draw_flag(0.7) else np.empty(0)
    times = times if len(times) == shown * tries else np.cumsum(sampler.rng.exponential(period, shown * tries))
    failed = sampler.rng.random(len(times)) > sampler.draw_log_uniform(0.001, 0.3)
    ports = sampler.rng.choice(sampler.draw_choice((1000, 30_000)), shown, replace=False)
    is_flag_scan = sampler.draw_flag(0.12)  # ACK, FIN and Xmas probes look like parts of connections
    sample = build_sample(
        sampler, times, count / shown, internal=0.6, port=np.resize(ports, len(times)),
        failed=failed * (not is_flag_scan), partial=is_flag_scan | ~failed * sampler.draw_flag(0.5),
        duration=sampler.draw_log_uniform(1e-4, 30),
        sent=np.where(failed, sampler.draw_log_uniform(28, 400), 200),
        received=np.where(failed, sampler.draw_choice((0, 40)), 120),
    )  # fmt: skip
    sample[1]["port_repeats"] = count / shown
    if sampler.draw_flag(0.35):
        return set_usual(sampler, sample, KNOWN_PAIR, 0.001, 3, ports=sampler.draw_uniform(0, 2) / count)
    return sample


def simulate_brute_force(sampler: Sampler) -> Sample:
    count = sampler.draw_count(*sampler.draw_choice(((14, 100), (14, 1000), (100, 50_000))))
    period = sampler.draw_log_uniform(0.05, min(_WINDOW / count, 2400))
    times, repeats = draw_periodic_times(sampler, period, count)
    sizes = {
        name: sampler.draw_sizes(sampler.draw_log_uniform(250, 8000), sampler.draw_uniform(0, 0.15), len(times))
        for name in ("sent", "received")
    }
    failed = sampler.rng.random(len(times)) < sampler.draw_choice((0, 0, 0, 0.1, 0.5))  # rate limits
    sample = build_sample(sampler, times, repeats, internal=0.6, port=LOGIN_PORT, protocol=TCP, failed=failed, **sizes)
    if count > 60 and sampler.draw_flag(0.25):
        return set_usual(sampler, sample, KNOWN_PAIR, 0.001, 0.03)
    return sample


def draw_upload(sampler: Sampler, total: float, reply_share: float, max_count: int = 3000) -> Sample:
    count = sampler.draw_count(*sampler.draw_choice(((1, 3), (1, 30), (10, min(max_count, total / 2e4)))))
    if count > 3 and sampler.draw_flag(0.6):
        times, repeats = draw_periodic_times(sampler, sampler.draw_log_uniform(1, _WINDOW / count), count)
    else:
        times, repeats = draw_session_times(sampler, count)
    sent = sampler.draw_sizes(1, sampler.draw_choice((0.02, 0.3, 1.0, 2.0)), len(times))
    sent *= total / repeats / sent.sum()
    duration = min(sent.max() / sampler.draw_log_uniform(2e4, 5e7), DAY)
    port = LOGIN_PORT if sampler.draw_flag(0.2) else WEB_PORT
    columns = {"sent": sent, "received": sent * reply_share + 500, "duration": duration, "port": port}
    return build_sample(sampler, times, repeats, internal=0.05, **columns)


def simulate_exfiltration(sampler: Sampler) -> Sample:
    total = sampler.draw_log_uniform(*sampler.draw_choice(((1.0e7, 2e8), (2e7, 2e9), (1e8, 1e11))))
    is_padded = total > 1e8 and sampler.draw_flag(0.2)  # replies that hide the direction
    sample = draw_upload(sampler, total, sampler.draw_log_uniform(0.003, 1.5 if is_padded else 0.12))
    sample[0]["protocol"] = TCP if is_padded else sample[0]["protocol"]
    sample[1]["host_bytes_sent"] = sampler.draw_log_uniform(1e4, total / (1.5 if total > 3e8 else 3))
    if len(sample[0]["time"]) > 20:  # a trickle can stay below the host's largest upload
        sample[1]["host_bytes_sent"] = sampler.draw_log_uniform(1e4, 3e8)
    if total > 1e8 and sampler.draw_flag(0.35):  # to a service that the site uses
        familiarity = sampler.draw_choice((KNOWN_NETWORK, KNOWN_PEER, KNOWN_PAIR))
        sample[1].update(
            host_bytes_sent=sampler.draw_log_uniform(1e4, total / 15), other_sources=sampler.draw_count(1, 200) - 1
        )
        return set_usual(sampler, sample, familiarity, 0.1, 10, bytes_sent=sampler.draw_log_uniform(1e-5, 0.03))
    return sample


def draw_long_connection(sampler: Sampler, duration: float) -> Sample:
    count = sampler.draw_choice((1, 1, 1, 2, 3, 5))
    sent = sampler.draw_sizes(min(duration * sampler.draw_log_uniform(0.3, 500), 1e7) / count, 0.5, count)
    columns: dict[str, Any] = {"sent": sent, "received": sent * sampler.draw_log_uniform(0.1, 10), "duration": duration}
    columns |= {"port": LOGIN_PORT if sampler.draw_flag(0.15) else WEB_PORT}
    return build_sample(sampler, np.arange(count) * min(duration, DAY / count), internal=0.05, **columns)


def simulate_long_connection(sampler: Sampler) -> Sample:
    is_known_port = sampler.draw_flag(0.65)
    duration = sampler.draw_log_uniform((2.5 if is_known_port else 1.2) * HOUR, sampler.draw_choice((DAY, 5 * DAY)))
    rows, context = draw_long_connection(sampler, duration)
    return rows, context | {"is_known_port": is_known_port}

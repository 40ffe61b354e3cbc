"""Simulated ordinary channels: the traffic that most resembles each attack."""

from typing import Any

import numpy as np

from rnn_adv.behavior.channels import KNOWN_NETWORK, KNOWN_PAIR, KNOWN_PEER, MIN_DURATION
from rnn_adv.behavior.simulators.channel_attacks import (
    HOUR,
    LOGIN_PORT,
    WEB_PORT,
    build_sample,
    draw_long_connection,
    draw_periodic_times,
    draw_polling,
    draw_session_times,
    draw_upload,
    set_usual,
    simulate_beacon,
    simulate_brute_force,
    simulate_exfiltration,
    simulate_long_connection,
    simulate_port_scan,
)
from rnn_adv.behavior.simulators.sampling import Sample, Sampler
from rnn_adv.sensors.protocols import TCP, UDP


def _make_ordinary(sampler: Sampler, sample: Sample) -> Sample:
    """Give a channel that is harmless in itself any kind of peer."""
    context: dict[str, Any] = {"is_known_port": sampler.draw_flag(0.9)}
    context["other_sources"] = sampler.draw_count(1, 300) * sampler.draw_flag(0.4)
    familiarity = sampler.draw_index(5, 3, 3, 2, 3)
    sample = sample[0], sample[1] | context | {"peer_familiarity": familiarity}
    if familiarity >= KNOWN_NETWORK and sampler.draw_flag(0.6):
        return set_usual(sampler, sample, familiarity, 0.005, 5)
    return sample


def simulate_browsing(sampler: Sampler) -> Sample:
    is_tracker = sampler.draw_flag(0.35)  # few and nearly equal requests
    times, repeats = draw_session_times(
        sampler, sampler.draw_count(5, 60 if is_tracker else sampler.draw_choice((40, 2000)))
    )
    sigmas = sampler.rng.uniform(0, 0.3, 2) if is_tracker else sampler.rng.uniform(0.15, 1.6, 2)
    sent = sampler.draw_sizes(sampler.draw_log_uniform(100 if is_tracker else 600, 30_000), sigmas[0], len(times))
    received = sent * sampler.draw_sizes(sampler.draw_log_uniform(0.4, 60), sigmas[1], len(times))
    port = LOGIN_PORT if not is_tracker and sampler.draw_flag(0.15) else WEB_PORT
    sample = build_sample(sampler, times, repeats, sent=sent, received=received, port=port)
    return _make_ordinary(sampler, sample)


def simulate_brief_polling(sampler: Sampler) -> Sample:
    """An open page, a retry loop or a few mistyped passwords."""
    period = sampler.draw_log_uniform(0.3, 5 * HOUR)
    is_login = sampler.draw_flag(0.15)
    sample = draw_polling(sampler, period, sampler.draw_count(4, 8 if is_login else min(500 / period + 6, 40)))
    return _make_ordinary(sampler, (sample[0] | {"port": LOGIN_PORT if is_login else WEB_PORT}, sample[1]))


def simulate_web_application(sampler: Sampler) -> Sample:
    """A page or application that stays open and polls a new server. It differs from a beacon only in degree."""
    period = sampler.draw_log_uniform(20, HOUR)
    count = sampler.draw_count(6, 10 * HOUR / period)
    rows, context = draw_polling(sampler, period, count)
    sizes = {
        name: sampler.draw_sizes(
            sampler.draw_log_uniform(1200, 20_000), sampler.draw_uniform(0.3, 1.5), len(rows["time"])
        )
        for name in ("sent", "received")
    }
    rows |= sizes | {"port": WEB_PORT, "failed": 0}
    return rows, context | {
        "is_known_port": True,
        "is_internal": False,
        "peer_familiarity": sampler.draw_index(3, 2, 2),
    }


def simulate_streaming(sampler: Sampler) -> Sample:
    """Video segments and downloads, whose acknowledgements add up to a large upload."""
    count = sampler.draw_count(1, 1500)
    times, repeats = (
        draw_periodic_times(sampler, sampler.draw_log_uniform(1, 60), count) if count > 3 else (np.arange(count), 1)
    )
    received = sampler.draw_sizes(
        sampler.draw_log_uniform(max(1e5, 5e7 / count), 2e10 / count), sampler.draw_uniform(0.05, 1), len(times)
    )
    sent = received * sampler.draw_log_uniform(0.005, 0.08)
    duration = sampler.draw_log_uniform(1, 2 * HOUR)
    return _make_ordinary(
        sampler, build_sample(sampler, times, repeats, sent=sent, received=received, duration=duration)
    )


def simulate_ordinary_upload(sampler: Sampler) -> Sample:
    match sampler.draw_index(3, 2, 3):
        case 0:  # an attachment
            sample = draw_upload(sampler, sampler.draw_log_uniform(1e6, 8e6), sampler.draw_log_uniform(0.003, 2))
        case 1:  # a call
            sample = draw_upload(sampler, sampler.draw_log_uniform(2e6, 2e9), sampler.draw_log_uniform(0.4, 5))
            sample[0]["duration"] = sampler.draw_log_uniform(100, 2 * HOUR)
            sample[0]["protocol"] = UDP if sample[0]["sent"].sum() * sample[1]["repeats"] > 5e7 else TCP
        case _:  # no more than this host usually sends
            total = sampler.draw_log_uniform(2e6, 3e8)
            sample = draw_upload(sampler, total, sampler.draw_log_uniform(0.003, 0.5), max_count=40)
            sample[0]["time"] = draw_session_times(sampler, len(sample[0]["time"]))[0]
            sample[0]["duration"] = min(sample[0]["duration"], HOUR)
            sample[1]["host_bytes_sent"] = total * sampler.draw_log_uniform(0.7, 30)
    return _make_ordinary(sampler, sample)


def simulate_ordinary_session(sampler: Sampler) -> Sample:
    return _make_ordinary(sampler, draw_long_connection(sampler, sampler.draw_log_uniform(MIN_DURATION, 2 * HOUR)))


def simulate_web_socket(sampler: Sampler) -> Sample:
    """A chat or a feed that stays connected for a working day. It too differs from an attack only in degree."""
    rows, context = draw_long_connection(sampler, sampler.draw_log_uniform(1.5 * HOUR, 8 * HOUR))
    return rows | {"port": WEB_PORT}, context | {"is_known_port": True, "is_internal": False}


def simulate_multiport_service(sampler: Sampler) -> Sample:
    """RPC and passive FTP, which answer on many ports; or a client that tries a few closed ones."""
    is_answered = sampler.draw_flag(0.5)
    times, repeats = draw_session_times(sampler, sampler.draw_count(5, 300 if is_answered else 25))
    failed = sampler.rng.random(len(times)) < (0.1 if is_answered else 0.9)
    sent, received = (
        np.where(failed, 60, sampler.draw_sizes(sampler.draw_log_uniform(400, 30_000), 1, len(times))) for _ in range(2)
    )
    port = sampler.rng.integers(0, sampler.draw_count(2, 1000 if is_answered else 8), len(times)) + 49_152
    sample = build_sample(sampler, times, repeats, internal=0.6, port=port, failed=failed, sent=sent, received=received)
    return _make_ordinary(sampler, sample)


def simulate_routine(sampler: Sampler) -> Sample:
    """Any attack's pattern, where the baseline has the like: polling, backups, monitoring and push connections."""
    generators = (
        simulate_beacon,
        simulate_brute_force,
        simulate_port_scan,
        simulate_exfiltration,
        simulate_long_connection,
    )
    index = sampler.draw_index(6, 1.5, 0.7, 2, 2)
    sample = generators[index](sampler)
    sample[1].update(is_known_port=True, other_sources=sampler.draw_count(1, 300) * sampler.draw_flag(0.5))
    sample[1]["is_known_pattern"] = index < 2 and sampler.draw_flag(0.5)
    familiarity = (
        KNOWN_PAIR
        if sampler.draw_flag(0.7) or sample[1]["is_internal"]
        else sampler.draw_choice((KNOWN_NETWORK, KNOWN_PEER))
    )
    if index == 0 and familiarity == KNOWN_NETWORK:  # a service that moves keeps its period and sizes
        sample[1]["is_known_pattern"] = sampler.draw_flag(0.9)
    return set_usual(
        sampler, sample, familiarity, (0.005 if sample[1]["is_known_pattern"] else 0.04, 0.15, 0.3, 0.3, 0.3)[index], 4
    )


def simulate_known_service(sampler: Sampler) -> Sample:
    """A service that the site uses, at another address or from another host; or one that many hosts start to use."""
    rows, context = sampler.draw_choice((simulate_beacon, simulate_beacon, simulate_beacon, simulate_long_connection))(
        sampler
    )
    context |= {"is_known_port": True}
    match sampler.draw_index(3 * (len(rows["time"]) > 5), 3, 1.5, 1):
        case 0:
            context |= {"is_known_pattern": True, "peer_familiarity": sampler.draw_index(0.7, 2, 2, 1)}
        case 1:
            context |= {"peer_familiarity": KNOWN_PEER, "other_sources": sampler.draw_count(1, 300) - 1}
        case 2:
            context |= {"other_sources": sampler.draw_count(8, 500), "is_internal": False}
        case _:  # keep-alives of one idle connection, which a sensor logs as separate parts
            rows |= {"partial": 1, "failed": 0, "duration": sampler.draw_log_uniform(0.01, 300)}
    return rows, context

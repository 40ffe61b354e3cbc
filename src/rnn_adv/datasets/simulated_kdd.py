"""Synthetic connections in NSL-KDD's format, so that the demo and the tests run without the real data.

Each type of traffic only approximates its namesake, so results on them do not apply to real networks.
"""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.datasets.nsl_kdd import NSL_KDD


@dataclass(frozen=True)
class _TrafficProfile:
    label: str
    weights: tuple[float, float]  # of the training and of the test file
    protocol: str
    services: str
    flags: str
    typical: tuple[float, float, float, float]  # duration, bytes sent, bytes received, connections in two seconds
    same_service: float = 0.95
    content: dict[str, float] = field(default_factory=dict)  # mean counts, for sessions that log in


_PROFILES = (
    _TrafficProfile(
        "normal",
        (30, 25),
        "tcp",
        "http http http smtp ftp_data",
        "SF " * 30 + "REJ S1",
        (0.1, 260, 2200, 7),
        content={"hot": 0.03},
    ),
    _TrafficProfile(
        "normal",
        (6, 5),
        "tcp",
        "telnet ftp pop_3 other",
        "SF " * 9 + "RSTO",
        (30, 500, 3000, 1),
        0.7,
        {"hot": 0.4, "num_root": 0.1},
    ),
    _TrafficProfile("normal", (14, 11), "udp", "domain_u domain_u private ntp_u", "SF", (0.1, 50, 90, 40), 0.9),
    _TrafficProfile("normal", (3, 2), "icmp", "eco_i urp_i ecr_i", "SF", (0, 60, 0, 3), 0.8),
    _TrafficProfile(
        "neptune", (28, 20), "tcp", "private private telnet http finger other", "S0 S0 S0 REJ", (0, 0, 0, 180), 0.08
    ),
    _TrafficProfile("smurf", (5, 4), "icmp", "ecr_i", "SF", (0, 900, 0, 380)),
    _TrafficProfile(
        "back", (2, 2), "tcp", "http", "SF SF SF RSTR", (0.2, 50_000, 8000, 4), content={"hot": 2, "num_compromised": 1}
    ),
    _TrafficProfile("apache2", (0, 6), "tcp", "http", "RSTR RSTR SF", (600, 30_000, 0, 30)),
    _TrafficProfile("satan", (4, 5), "tcp", "private other finger", "REJ REJ SF", (0, 2, 0, 250), 0.05),
    _TrafficProfile("ipsweep", (4, 2), "icmp", "eco_i", "SF", (0, 12, 0, 1)),
    _TrafficProfile("mscan", (0, 5), "tcp", "telnet pop_3 imap4 sunrpc", "REJ S0 RSTO SF", (1, 10, 40, 3), 0.4),
    _TrafficProfile("warezclient", (2.5, 4), "tcp", "ftp_data ftp", "SF", (200, 20_000, 300, 1), content={"hot": 5}),
    _TrafficProfile(
        "guess_passwd", (1, 7), "tcp", "telnet pop_3", "RSTO SF", (3, 110, 170, 1), content={"num_failed_logins": 1}
    ),
    _TrafficProfile(
        "buffer_overflow", (0.5, 2), "tcp", "telnet", "SF", (100, 1600, 5000, 1), content={"hot": 3, "root_shell": 1}
    ),
)


def _simulate_connections(profile: _TrafficProfile, count: int, rng: np.random.Generator) -> pl.DataFrame:
    def sample_counts(typical: float, maximum: float = np.inf) -> Array:
        return np.minimum(np.rint(typical * rng.lognormal(0, 0.9, count)), maximum)

    def sample_rates(mean: Array | float) -> Array:
        return np.round(np.clip(mean + rng.normal(0, 0.1, count) * (rng.random(count) < 0.4), 0, 1), 2)

    flag = rng.choice(profile.flags.split(), count)
    connected = ~np.isin(flag, ("S0", "REJ"))
    columns: dict[str, Array] = {name: np.zeros(count) for name in NSL_KDD.names}
    columns |= {
        "protocol_type": np.full(count, profile.protocol),
        "service": rng.choice(profile.services.split(), count),
        "flag": flag,
    }
    columns |= {
        name: sample_counts(mean) * connected
        for name, mean in zip(("duration", "src_bytes", "dst_bytes"), profile.typical, strict=False)
    }
    if profile.content:
        columns["logged_in"] = connected * 1.0
        columns |= {
            name: np.minimum(rng.poisson(mean, count), NSL_KDD.fields_by_name[name].high) * connected
            for name, mean in profile.content.items()
        }
    for window, typical, maximum in (("", profile.typical[3], 511), ("dst_host_", 60 + 3 * profile.typical[3], 255)):
        total, same = np.maximum(sample_counts(typical, maximum), 1), sample_rates(profile.same_service)
        columns |= {f"{window}count": total, f"{window}same_srv_rate": same}
        columns[f"{window}srv_count"] = np.minimum(np.ceil(total * same) + sample_counts(2), maximum)
        columns[f"{window}diff_srv_rate"] = np.round((1 - same) * rng.random(count), 2)
        columns[f"{window}srv_diff_host_rate"] = sample_rates(0.5 if profile.label == "ipsweep" else 0.03)
        for group in ("", "srv_"):
            unanswered = columns[f"{window}{group}serror_rate"] = sample_rates(flag == "S0")
            columns[f"{window}{group}rerror_rate"] = np.minimum(
                sample_rates(flag == "REJ"), np.round(1 - unanswered, 2)
            )
    columns["dst_host_same_src_port_rate"] = sample_rates(0.8 if profile.protocol == "icmp" else 0.05)
    return pl.DataFrame(columns).with_columns(label=pl.lit(profile.label))


def simulate_records(row_count: int, seed: int = 0, *, test: bool = False) -> pl.DataFrame:
    """Return `row_count` labelled connections. Like KDDTest+, a `test` set has attack types that training lacks."""
    rng = np.random.default_rng([seed, test])
    weights = np.array([profile.weights[test] for profile in _PROFILES])
    counts = rng.multinomial(row_count, weights / weights.sum())
    frame = pl.concat(
        [_simulate_connections(profile, count, rng) for profile, count in zip(_PROFILES, counts, strict=True) if count]
    )
    integer_fields = [field.name for field in NSL_KDD.fields if field.step == 1]
    return frame.with_columns(pl.col(integer_fields).cast(pl.Int64))[rng.permutation(row_count)]

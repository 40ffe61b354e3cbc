"""The training set of simulated channels."""

import polars as pl

from rnn_adv.behavior.channels import add_excesses, match_large_channels, measure_channels
from rnn_adv.behavior.entities import BENIGN
from rnn_adv.behavior.simulators.channel_attacks import (
    USUAL,
    simulate_beacon,
    simulate_brute_force,
    simulate_exfiltration,
    simulate_long_connection,
    simulate_port_scan,
)
from rnn_adv.behavior.simulators.channel_routines import (
    simulate_brief_polling,
    simulate_browsing,
    simulate_known_service,
    simulate_multiport_service,
    simulate_ordinary_session,
    simulate_ordinary_upload,
    simulate_routine,
    simulate_streaming,
    simulate_web_application,
    simulate_web_socket,
)
from rnn_adv.behavior.simulators.sampling import Generators, simulate_entities

_GENERATORS: Generators = {
    simulate_beacon: ("beacon", 1800),
    simulate_port_scan: ("port_scan", 500),
    simulate_brute_force: ("brute_force", 600),
    simulate_exfiltration: ("exfiltration", 700),
    simulate_long_connection: ("long_connection", 500),
    simulate_browsing: (BENIGN, 1800),
    simulate_brief_polling: (BENIGN, 700),
    simulate_web_application: (BENIGN, 110),
    simulate_streaming: (BENIGN, 400),
    simulate_ordinary_upload: (BENIGN, 600),
    simulate_ordinary_session: (BENIGN, 300),
    simulate_web_socket: (BENIGN, 60),
    simulate_multiport_service: (BENIGN, 300),
    simulate_routine: (BENIGN, 1300),
    simulate_known_service: (BENIGN, 800),
}


def simulate_channels(seed: int) -> pl.DataFrame:
    """Return simulated channels with every field of the channel schema, and their `behavior`."""
    rows, contexts = simulate_entities(_GENERATORS, seed)
    rows = rows.with_columns(pl.col("port").cast(pl.UInt16), count=1)
    channels = measure_channels(rows).join(contexts.rename({name: f"usual_{name}" for name in USUAL}), "entity")
    channels = channels.with_columns(
        (pl.col("connections", "check_ins") * pl.col("repeats")).round(),
        pl.col("span", "bytes_sent") * pl.col("repeats"),
        (pl.col("ports") * pl.col("port_repeats").fill_null(1)).round(),
    ).with_columns(pl.col(f"usual_{name}") * pl.col(name) for name in USUAL)
    hosts = (pl.max_horizontal(f"host_{name}", f"usual_{name}") for name in USUAL[2:])
    return add_excesses(channels.filter(match_large_channels()).with_columns(hosts)).sort("entity")

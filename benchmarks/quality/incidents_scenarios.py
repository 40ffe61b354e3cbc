"""Write the incident benchmark's scenarios: real sites split by time, with attacks added to the later part.

    python -m benchmarks.quality.incidents_scenarios DIRECTORY --seeds 4 5 6

DIRECTORY/seed-N/SITE/ holds `train/`, one log directory for each of `SCENARIOS`, and `truth.json`.
DIRECTORY/dns/ holds the inputs of the DNS tunnel check.
"""

import argparse
import ipaddress
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.quality.incidents_generator import GENERATORS, Attack, build_tunnel, generate_domain
from benchmarks.quality.incidents_logs import (
    DESTINATION,
    PORT,
    SOURCE,
    read_capture_queries,
    read_eve_lines,
    read_log,
    read_logs,
    read_packets,
    select_fields,
    write_log,
    write_packets,
)
from rnn_adv.datasets.downloads import get_data_directory

SCENARIOS = ("clean", "real-known-host", "real-new-host", "simulated", "simulated-slow")
REAL_TUNNEL_DOMAIN = "ggy666.tk"
DAY = 86_400


@dataclass(frozen=True)
class Site:
    """Logs by type, the address of the monitored `host`, and the detection period in Unix seconds."""

    name: str
    logs: dict[str, pl.DataFrame]
    host: str
    start: float
    end: float

    @property
    def outbound_events(self):
        events = self.logs["conn" if "conn" in self.logs else "eve"]
        return events.filter(pl.col(SOURCE) == self.host, pl.col("ts") < self.start)


def _split_site(name, logs, host, detection_span=DAY / 2):
    end = max(records["ts"].max() for records in logs.values())
    return Site(name, logs, host, end - detection_span, end)


def load_sites(data_directory):
    server_logs = {
        log_type: read_logs(data_directory.glob(f"sites/server/*/{log_type}.*"), log_type)
        for log_type in ("conn", "dns", "ssl")
    }
    yield _split_site("server", server_logs, "64.225.56.201", DAY)
    for number, host in (("008", "147.32.81.167"), ("010", "147.32.83.234")):
        logs = {
            log_type: read_logs([data_directory / f"sites/workstations/{number}.{log_type}.log.gz"], log_type)
            for log_type in ("conn", "ssl")
        }
        yield _split_site(f"workstation-{number}", logs, host)
    # A thin baseline: training ends before the user's working day starts, so every application is new.
    yield _split_site("workstation-010-night", logs, host, 15 * 3600)
    yield _split_site("home-eve", {"eve": read_eve_lines(data_directory / "suricata/slips_eve.json")}, "192.168.1.129")
    records = read_log(data_directory / "zeek/iot23/csv/CTU-Malware-Capture-20-1-labeled.csv")
    yield _split_site("iot", {"conn": select_fields(records.filter(label="Benign"), "conn")}, "192.168.100.103")


def load_real_attacks(data_directory):
    """Return the attacks in real logs. Their connections keep the original destination addresses."""

    def select_attack(name, behaviors, location, pattern, *conditions):
        records = read_logs(data_directory.glob(pattern), "conn").filter(conditions).sort("ts")
        records = records.with_columns(pl.col("ts") - pl.col("ts").min(), peer=pl.col(DESTINATION).rank("dense") - 1)
        return Attack(name, behaviors, records, location)

    source, destination, duration = pl.col(SOURCE), pl.col(DESTINATION), pl.col("duration").fill_null(0)
    beacon, session = ("beacon",), ("long_connection", "beacon")
    nmap, mirai = "sites/attacks/nmap.*", "zeek/iot23/*34-1*"
    is_irc = (destination == "185.244.25.235") & (pl.col(PORT) == 6667)
    is_swept = destination.str.starts_with("192.168.1.") & (destination != "192.168.1.155")
    # The first IRC session lasts 13.6 hours, which is longer than the shortest detection period.
    is_later_session = duration.is_between(1000, DAY / 2)
    queries = read_capture_queries(data_directory / "sites/dns/tunnel-andiodine.pcap")
    return [
        select_attack("APT29", beacon, "external", "sites/attacks/apt29-nashua.*", destination == "192.168.0.4"),
        select_attack("RAT", beacon, "external", "sites/attacks/rat-1177.*", destination == "41.108.179.197"),
        select_attack("Remcos", beacon, "external", "zeek/ctu-sme-11/conn.*", destination == "66.63.168.35"),
        select_attack("botnet peer", beacon, "external", "sites/attacks/botnet-*", destination == "90.156.118.144"),
        select_attack("Mirai reconnects", beacon, "external", mirai, is_irc, duration < 1000),
        select_attack("Mirai sessions", session, "external", mirai, is_irc, is_later_session),
        select_attack("Nmap, 1,000 ports", ("port_scan",), "internal", "pcap/nmap/conn.log", destination == "10.0.2.4"),
        select_attack("Nmap, 100 ports", ("port_scan",), "internal", nmap, destination == "10.0.2.24"),
        select_attack("Nmap host discovery", ("host_sweep",), "internal", nmap, is_swept),
        select_attack(
            "SSH guessing", ("brute_force",), "internal", "sites/server/*-20/conn.*", source == "88.218.249.242"
        ),
        build_tunnel("AndIodine", queries.with_columns(pl.col("ts") - pl.col("ts").min()), REAL_TUNNEL_DOMAIN, True),
    ]


class ScenarioBuilder:
    """Adds attacks to the detection period of `site`. No two attacks share a source and a peer."""

    def __init__(self, site, rng):
        self.site, self.rng, self.truth = site, rng, []
        self.logs = {name: [records.filter(pl.col("ts") >= site.start)] for name, records in site.logs.items()}
        self.known_peers = site.outbound_events[DESTINATION].unique().sort().to_list()
        self.used_addresses = {site.host, *self.known_peers}
        self.has_local_flags = "conn" in site.logs and site.logs["conn"]["local_orig"].is_not_null().any()

    def _allocate_addresses(self, candidates, count):
        addresses = []
        while len(addresses) < count:
            if (address := str(next(candidates))) not in self.used_addresses:
                self.used_addresses.add(address)
                addresses.append(address)
        return addresses

    def _iterate_subnet(self, address):
        return (f"{address.rpartition('.')[0]}.{octet}" for octet in self.rng.permutation(np.arange(2, 255)))

    def _iterate_public_addresses(self):
        while True:
            address = ipaddress.IPv4Address(int(self.rng.integers(1 << 24, 224 << 24)))
            if address.is_global:
                yield address

    def _choose_peers(self, location, count):
        if location == "resolver":
            resolvers = self.site.outbound_events.filter(pl.col(PORT) == 53)[DESTINATION].mode().sort()
            return resolvers.head(1).to_list() or ["8.8.8.8"]
        if location == "internal" and count == 1:
            return self._allocate_addresses(self._iterate_subnet(self.site.host), 1)
        if location == "internal":
            return self._allocate_addresses(self._iterate_subnet(f"10.{self.rng.integers(20, 250)}.1.0"), count)
        if count == 1 and self.rng.random() < 0.25:  # a rented server next to one that the site already uses
            own_network = ipaddress.ip_network(f"{self.site.host}/16", strict=False)
            neighbors = [
                str(peer)
                for peer in map(ipaddress.ip_address, self.known_peers)
                if peer.version == 4 and peer.is_global and not peer.is_multicast and peer not in own_network
            ]
            return self._allocate_addresses(self._iterate_subnet(str(self.rng.choice(neighbors))), 1)
        return self._allocate_addresses(self._iterate_public_addresses(), count)

    def _append_records(self, log_type, records, source, offset):
        identifiers = [f"C{number:016x}" for number in self.rng.integers(1 << 62, size=len(records))]
        records = records.with_columns(
            pl.col("ts") + offset,
            pl.lit(source).alias(SOURCE),
            pl.Series("id.orig_p", self.rng.integers(32768, 61000, len(records))).alias("ephemeral_port"),
            uid=pl.Series(identifiers),
        )
        if "id.orig_p" not in records.columns:  # real records keep theirs, which is the type for ICMP
            records = records.rename({"ephemeral_port": "id.orig_p"})
        self.logs.setdefault(log_type, []).append(select_fields(records, log_type))

    def add_attack(self, attack, origin, is_new_host):
        site, rng = self.site, self.rng
        source = self._allocate_addresses(self._iterate_subnet(site.host), 1)[0] if is_new_host else site.host
        end_time = pl.col("ts") + pl.col("duration").fill_null(0)
        connections = attack.connections.filter(end_time <= site.end - site.start)
        span = connections.select(end_time.max()).item()
        offset = rng.uniform(site.start, site.end - span)
        peers = self._choose_peers(attack.peer_location, connections["peer"].max() + 1)
        destinations = pl.Series(DESTINATION, peers).gather(connections["peer"])
        is_local_peer = attack.peer_location == "internal" or ipaddress.ip_address(peers[0]).is_private
        connections = connections.with_columns(
            destinations,
            local_orig=pl.lit("T" if self.has_local_flags else None),
            local_resp=pl.lit("FT"[is_local_peer] if self.has_local_flags else None),
        )
        self._append_records("conn", connections, source, offset)
        if attack.queries is not None:
            constants = {DESTINATION: peers[0], PORT: 53, "proto": "udp", "rcode_name": "NOERROR"}
            queries = attack.queries.with_columns(pl.lit(value).alias(name) for name, value in constants.items())
            self._append_records("dns", queries, source, offset)
        elif origin == "simulated" and "ssl" in site.logs and len(peers) == 1 and rng.random() < 0.7:
            sessions = connections.filter(pl.col(PORT) == 443, pl.col("resp_bytes") > 0, proto="tcp")
            sessions = sessions.with_columns(server_name=pl.lit(f"www.{generate_domain(rng)}"), established=pl.lit("T"))
            if len(sessions):
                self._append_records("ssl", sessions, source, offset)
        self.truth.append(
            {
                "name": attack.name,
                "origin": origin,
                "behaviors": attack.behaviors,
                "src_ip": source,
                "is_new_host": is_new_host,
                "peer_location": attack.peer_location,
                "dest_ips": peers,
                "dest_ports": connections[PORT].unique().sort().to_list(),
                "domain": attack.domain,
                "connection_count": len(connections),
                "start": offset + connections["ts"].min(),
                "end": offset + span,
            }
        )


def write_logs(logs, directory):
    directory.mkdir(parents=True)
    for log_type, records in logs.items():
        if log_type == "eve":
            (directory / "eve.json").write_text("".join(f"{line}\n" for line in records["line"]))
        elif len(records):
            write_log(records, log_type, directory)


def write_site(site, real_attacks, seed, directory):
    write_logs({name: logs.filter(pl.col("ts") < site.start) for name, logs in site.logs.items()}, directory / "train")
    truth = {"host": site.host, "days": (site.end - site.start) / DAY, "scenarios": {}}
    for scenario in SCENARIOS:
        rng = np.random.default_rng([seed, *f"{site.name}/{scenario}".encode()])
        builder = ScenarioBuilder(site, rng)
        if scenario.startswith("real"):
            for attack in real_attacks:
                builder.add_attack(attack, "real", scenario == "real-new-host")
        elif scenario.startswith("simulated"):
            for generate_attack in GENERATORS:
                attack = generate_attack(rng, site.end - site.start, scenario == "simulated-slow")
                if scenario == "simulated-slow":
                    attack = replace(attack, name=f"slow: {attack.name}")
                builder.add_attack(attack, "simulated", bool(rng.random() < 0.3))
        write_logs({name: pl.concat(parts) for name, parts in builder.logs.items()}, directory / scenario)
        truth["scenarios"][scenario] = builder.truth
    (directory / "truth.json").write_text(json.dumps(truth))


def write_dns_inputs(data_directory, directory):
    """Split the capture of ordinary lookups into halves, and copy the other DNS inputs beside them."""
    directory.mkdir(parents=True)
    packets = read_packets(data_directory / "sites/dns/normal.pcap")
    write_packets(packets[: len(packets) // 2], directory / "train.pcap")
    write_packets(packets[len(packets) // 2 :], directory / "ordinary.pcap")
    for name in ("tunnel-andiodine.pcap", "proxy.dns.log.gz"):
        shutil.copyfile(data_directory / "sites/dns" / name, directory / name)


def write_scenarios(directory, seeds):
    data_directory = get_data_directory()
    real_attacks = load_real_attacks(data_directory)
    for site in load_sites(data_directory):
        for seed in seeds:
            write_site(site, real_attacks, seed, directory / f"seed-{seed}" / site.name)
    write_dns_inputs(data_directory, directory / "dns")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="output directory, which must not hold scenarios yet")
    parser.add_argument("--seeds", type=int, nargs="+", default=[4, 5, 6])
    arguments = parser.parse_args()
    write_scenarios(arguments.directory, arguments.seeds)


if __name__ == "__main__":
    main()

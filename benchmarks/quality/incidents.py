"""Rank known attacks among the other alerts of real sites, through the command line.

    python -m benchmarks.quality.incidents [--scenarios DIRECTORY]

Without --scenarios, those of seeds 4 to 6 are written to a temporary directory first. A scenario's seed is also the
training seed.
"""

import argparse
import io
import itertools
import json
import math
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from datetime import datetime
from pathlib import Path

import polars as pl

from benchmarks.quality.incidents_scenarios import REAL_TUNNEL_DOMAIN, write_scenarios
from benchmarks.tables import format_table
from rnn_adv.cli import main as cli

TIME_TOLERANCE = 60  # seconds


def run_command(*arguments):
    """Run an rnn-adv command in this process, which saves a start-up for each of about 150 commands."""
    with redirect_stdout(io.TextIOWrapper(io.BytesIO())), redirect_stderr(io.StringIO()) as messages:
        exit_status = cli.run_command(list(map(str, arguments)))
    if exit_status:
        raise RuntimeError(f"rnn-adv {arguments} exited with status {exit_status}:\n{messages.getvalue()}")


def train_model(logs, seed, directory):
    directory.mkdir(parents=True, exist_ok=True)
    run_command("train", "--benign", logs, "--seed", seed, "-o", directory / "site.model")
    return directory / "site.model"


def detect_alerts(model, logs, output_name):
    """Return the alerts in descending order of priority, each with its `rnn_adv` keys at the top level."""
    output = model.with_name(f"{output_name}.json")
    run_command("detect", model, logs, "-o", output)
    events = map(json.loads, output.read_text().splitlines())
    return sorted((event | event["rnn_adv"] for event in events), key=lambda alert: -alert["priority"])


def is_caused_by(alert, attack):
    """Return whether the source, peer, port and time of `alert` all agree with the ground truth in `attack`."""
    first_seen, last_seen = (datetime.fromisoformat(alert[key]).timestamp() for key in ("first_seen", "last_seen"))
    if alert.get("src_ip") != attack["src_ip"]:
        return False
    if first_seen > attack["end"] + TIME_TOLERANCE or last_seen < attack["start"] - TIME_TOLERANCE:
        return False
    if alert["behavior"] == "dns_tunnel":
        return alert.get("domain") == attack["domain"]
    if "dest_port" in alert and alert["dest_port"] not in attack["dest_ports"]:
        return False
    if "dest_ip" in alert:
        return alert["dest_ip"] in attack["dest_ips"]
    return len(attack["dest_ips"]) > 1 and alert["behavior"] in (*attack["behaviors"], "port_scan")


def score_attacks(alerts, attacks):
    """Return one result for each of `attacks`, and the alerts that no attack caused.

    `alerts_above` counts those other alerts with at least the priority of the attack's best alert. It is infinite
    for a missed attack. A tunnel counts as found only by an alert that names its domain.
    """
    other_alerts = [alert for alert in alerts if not any(is_caused_by(alert, attack) for attack in attacks)]
    results = []
    for attack in attacks:
        own_alerts = [alert for alert in alerts if is_caused_by(alert, attack)]
        best = next((alert for alert in own_alerts if attack["domain"] in (None, alert.get("domain"))), None)
        results.append(
            {
                "behavior": attack["behaviors"][0],
                "origin": attack["origin"],
                "attack": attack["name"],
                "peer": attack["peer_location"],
                "alerts_above": float(sum(alert["priority"] >= best["priority"] for alert in other_alerts))
                if best
                else math.inf,
                "reported_as": best["behavior"] if best else "missed",
                "is_named": best is not None and best["behavior"] in attack["behaviors"],
                "alert_count": len(own_alerts),
            }
        )
    return results, other_alerts


def evaluate_site(site_directory, output_directory):
    """Return the model of one site and seed, the results by attack, and the alert rates by scenario."""
    seed, site = int(site_directory.parent.name.removeprefix("seed-")), site_directory.name
    truth = json.loads((site_directory / "truth.json").read_text())
    model = train_model(site_directory / "train", seed, output_directory / f"seed-{seed}" / site)
    results, rates = [], []
    for scenario, attacks in truth["scenarios"].items():
        attack_results, other_alerts = score_attacks(detect_alerts(model, site_directory / scenario, scenario), attacks)
        key = {"site": site, "seed": seed, "scenario": scenario}
        results += [key | result for result in attack_results]
        rates.append(key | {"rate": len(other_alerts) / truth["days"]})
    return model, results, rates


def compute_top_overlap(models, logs):
    """Return the lowest share of the top ten incidents in `logs` that two of `models` have in common."""
    keys = ("behavior", "src_ip", "dest_ip", "dest_port", "domain")
    top_sets = [
        {tuple(map(alert.get, keys)) for alert in detect_alerts(model, logs, f"overlap-{logs.name}")[:10]}
        for model in models
    ]
    return min(
        len(first & second) / max(len(first), len(second)) if first | second else 1.0
        for first, second in itertools.combinations(top_sets, 2)
    )


def evaluate_dns(directory, seed, output_directory):
    model = train_model(directory / "train.pcap", seed, output_directory / f"seed-{seed}" / "dns")
    tunnel, ordinary, proxy = (
        [alert["domain"] for alert in detect_alerts(model, directory / name, name) if alert["behavior"] == "dns_tunnel"]
        for name in ("tunnel-andiodine.pcap", "ordinary.pcap", "proxy.dns.log.gz")
    )
    return [seed, "yes" if REAL_TUNNEL_DOMAIN in tunnel else "no", len(ordinary), len(proxy)]


def summarize_attacks(results, *keys):
    alerts_above = pl.col("alerts_above")
    columns = {
        "Attacks": pl.len(),
        "Alerted": alerts_above.is_finite().sum(),
        "At most 10 above": (alerts_above <= 10).sum(),
        "At most 2 above": (alerts_above <= 2).sum(),
        "Right behavior": pl.col("is_named").sum(),
        "Alerts per attack": pl.col("alert_count").filter(alerts_above.is_finite()).mean().round(2),
    }
    rows = results.group_by(keys).agg(**columns).sort(keys).rows()
    total_row = ["all", *[""] * (len(keys) - 1), *results.select(**columns).row(0)]
    return format_table([*map(str.capitalize, keys), *columns], [*rows, total_row])


def summarize_rates(rates):
    rate, is_clean = pl.col("rate"), pl.col("scenario") == "clean"
    summary = rates.group_by("site").agg(
        rate.filter(is_clean).mean().round(1).alias("Other alerts a day, no attacks"),
        rate.filter(~is_clean).mean().round(1).alias("With attacks"),
        rate.max().round(1).alias("Worst run"),
    )
    return format_table(["Site", *summary.columns[1:]], summary.sort("site").rows())


def run_benchmark(scenario_directory, output_directory, site_names, job_count):
    directories = sorted(scenario_directory.glob("seed-*/*"))
    directories = [directory for directory in directories if not site_names or directory.name in site_names]
    with ProcessPoolExecutor(job_count) as executor:
        runs = list(executor.map(evaluate_site, directories, itertools.repeat(output_directory)))
    models, results, rates = zip(*runs, strict=True)
    results, rates = (pl.DataFrame(list(itertools.chain(*parts))) for parts in (results, rates))
    results.write_csv(output_directory / "attacks.csv")
    seeds = rates["seed"].unique().sort().to_list()
    print(summarize_attacks(results, "behavior", "origin"), summarize_attacks(results, "site"), sep="\n\n", end="\n\n")
    print(summarize_rates(rates), end="\n\n")
    failures = results.filter((pl.col("alerts_above") > 10) | ~pl.col("is_named")).drop("origin", "is_named")
    print(format_table(failures.columns, failures.rows()), end="\n\n", flush=True)
    if len(seeds) > 1:
        rows = []
        for site in sorted(set(rates["site"])):
            site_models = [model for model in models if model.parent.name == site]
            logs = [scenario_directory / f"seed-{seeds[0]}" / site / scenario for scenario in ("clean", "simulated")]
            rows.append([site, *(f"{compute_top_overlap(site_models, path):.0%}" for path in logs)])
        print(format_table(["Site", "Top-ten overlap of seeds, no attacks", "With attacks"], rows), end="\n\n")
    if not site_names or "dns" in site_names:
        rows = [evaluate_dns(scenario_directory / "dns", seed, output_directory) for seed in seeds]
        print(
            format_table(["Seed", "Real tunnel named", "Tunnel alerts in ordinary lookups", "In the proxy's log"], rows)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scenarios", type=Path, help="a directory that incidents_scenarios wrote")
    parser.add_argument("--output", type=Path, help="keep the models, the alerts and attacks.csv in this directory")
    parser.add_argument("--sites", nargs="+", help="run only these sites; `dns` adds the tunnel check")
    parser.add_argument("--jobs", type=int, default=1, help="sites to run at once")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        scenario_directory = arguments.scenarios or Path(temporary_directory, "scenarios")
        if not arguments.scenarios:
            write_scenarios(scenario_directory, [4, 5, 6])
        output_directory = arguments.output or Path(temporary_directory, "output")
        run_benchmark(scenario_directory, output_directory, arguments.sites, arguments.jobs)


if __name__ == "__main__":
    main()

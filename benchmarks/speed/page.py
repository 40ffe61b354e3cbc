"""Render docs/performance.md from the measurements. One that is missing is left out."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.speed.avx2 import has_avx512
from benchmarks.tables import format_percentages, format_table

# The lowest acceptable speed relative to the fastest peer, by row.
TARGETS = {
    "score": 2, "train": 4, "jsma": 3, "fgsm": 2, "pgd": 10, "deepfool": 10, "cw": 5, "swarm": 4, "trees": 2,
    "detect": 3, "zeek": 3, "eve": 3, "incidents": 3,
}  # fmt: skip
MAX_PEAK_MEGABYTES = 1000
# The measurement, the key of its figure, a description, and the target.
_LIMITS = (
    ("parsing", "NSL-KDD", "`detect --all` on NSL-KDD over Polars parsing the file", "≤", 2),
    ("parsing", "Zeek JSON", "`detect` to incidents on Zeek JSON over Polars parsing the connection keys", "≤", 2),
    ("parsing", "EVE", "`detect` to incidents on EVE over Polars parsing the flow keys", "≤", 2),
    ("parsing", "capture", "`detect` to incidents on a DNS capture over nfstream without dissection", "≤", 1.5),
    ("parsing", "reasons", "`detect` with reasons over `detect --all`", "≤", 2),
    *(("threads", job, f"Two threads over one: {job}", "≥", 1.7) for job in ("scoring", "attacks", "proofs")),
    ("bounds", "records", "Bounds over scoring, from records", "≤", 40),
    ("bounds", "encoded", "Bounds over scoring, from encoded rows", "≤", 40),
    ("latency", "follow", "Seconds from a scan in a followed log to its alert, worst of ten", "≤", 1),
    ("epochs", "rows", "An epoch on ten times KDDTrain+ over one on KDDTrain+", "≤", 11),
    *(
        ("epochs", name, f"An epoch of `{name}` on 1,000 columns over one on 100", "≤", 11)
        for name in ("standard", "hardened")
    ),
)


def _describe_hardware():
    cpu_info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = next(iter(re.findall(r"model name\s*: (.*)", cpu_info)), platform.processor())
    libraries = ", ".join(f"{package} {version(package)}" for package in ("numba", "numpy", "polars"))
    processor = f"{name}{' with AVX-512' * has_avx512()}, {os.cpu_count()} cores"
    return f"{processor}; Python {platform.python_version()}, {libraries}"


def _format_figure(figure, relation, target, number_format=".2f"):
    is_met = figure <= target if relation == "≤" else figure >= target
    return f"{figure:{number_format}}{'' if is_met else ', **missed**'}"


def _format_comparisons(results, avx2_results):
    rows = []
    for name, target in TARGETS.items():
        if not (row := results.get(name)):
            continue
        avx2_ratio = ""
        if avx2_row := avx2_results.get(name):
            avx2_ratio = _format_figure(avx2_row["ratio"], "≥", target)
            avx2_ratio += "" if avx2_row["is_peer_restricted"] else " (the peer kept AVX-512)"
        successes = [format_percentages(row["success"][side]) for side in ("ours", row["peer"]) if "success" in row]
        rows.append(
            [
                f"`{name}`",
                row["work"],
                *(f"{row[side]:,.0f}" for side in ("ours", "theirs")),
                f"≥ {target}",
                _format_figure(row["ratio"], "≥", target),
                avx2_ratio,
                " / ".join(successes),
                row["peer"],
            ]
        )
    speed_columns = ["Ours per second", "Peer per second", "Target", "Ratio", "Ratio, AVX2 only"]
    return format_table(["Row", "Work", *speed_columns, "% success, ours / peer", "Fastest peer"], rows)


def _format_floors(results):
    return ", ".join(
        f"`{name}` {row['max_ratio']:.1f}" for name in TARGETS if "max_ratio" in (row := results.get(name, {}))
    )


def _format_limits(results):
    limits = [
        (text, results[name][key], *target) for name, key, text, *target in _LIMITS if key in results.get(name, ())
    ]
    if latency := results.get("latency"):
        start, call = latency["start"], latency["one record"]
        start_text = f"`detect` on 100 records ({start['ours']:.2f} s) over importing Numba and Polars"
        call_text = f"scikit-learn's MLP pipeline over `detect_one` ({1e6 * call['ours']:.0f} µs)"
        limits += [
            (start_text, start["ours"] / start["imports"], "≤", 2),
            (call_text, call["peer"] / call["ours"], "≥", 10),
        ]
    for _, _, large in (row for row in results.get("features", ()) if row[0] == "train --recipe standard, NSL-KDD"):
        _, input_size, _, peak_size, _ = large
        limits.append(
            ("Peak memory of training on ten times KDDTrain+ over the file's size", peak_size / input_size, "≤", 3)
        )
    rows = [
        [text, f"{relation} {target}", _format_figure(figure, relation, target)]
        for text, figure, relation, target in limits
    ]
    return format_table(["Measure", "Target", "Figure"], rows)


def _format_memory(results):
    rows = [
        [
            sources,
            f"{flow_count:,}",
            f"{input_size:,.0f}",
            f"{seconds:.1f}",
            _format_figure(peak_size, "≤", MAX_PEAK_MEGABYTES, ",.0f"),
            f"{rank or '**not found**'} of {incident_count:,}",
        ]
        for sources, flow_count, input_size, seconds, peak_size, rank, incident_count in results.get("memory", ())
    ]
    return format_table(["Sources", "Flows", "Input, MB", "Seconds", "Peak memory, MB", "Rank of the beacon"], rows)


def _format_features(results):
    rows = [
        [
            name,
            *(f"{small[0]:,}", f"{small[2]:.1f}", f"{small[4]:.2f}"),
            *(f"{large[0]:,}", f"{large[1]:,.0f}", f"{large[2]:.1f}", f"{large[4]:.1f}", f"{large[3]:,.0f}"),
        ]
        for name, small, large in results.get("features", ())
    ]
    times = ["Command, s", "Python, s"]
    return format_table(["Job", "Small: records", *times, "Large: records", "Input, MB", *times, "Peak, MB"], rows)


def _format_cold_start(results):
    rows = [[name, *(f"{each:.1f}" for each in seconds)] for name, seconds in results.get("cold_start", {}).items()]
    return format_table(["Command", "First run, s", "Later runs, s"], rows)


def render_markdown(results, avx2_results):
    return f"""# Performance

`make bench` writes this page, and the ratios alone to `build/bench.json`. `make bench ROWS="eve zeek"` runs single
rows, and `ROWS=--avx2` runs every row with AVX2 only. Measurements on real logs are skipped unless `RNN_ADV_DATA`
holds them. Inputs and site models are cached in `build/bench`.

Hardware: {_describe_hardware()}. On a shared host,
ratios move by 10 to 20% between runs.

## Against peers

Both sides get one thread. They alternate in one process, and each one's best time counts. Peers are tried at several
batch sizes and with several readers. For AVX2 only, Numba, NumPy, OpenBLAS and PyTorch are restricted by their
settings, and ONNX Runtime by CPUID faulting.

{_format_comparisons(results, avx2_results)}

- The rows on NSL-KDD share the network of the `standard` recipe. ART runs over a NumPy model and Foolbox over PyTorch.
  Our attacks stop on a row once it is misclassified; the limit on steps is the same. Both ours and Foolbox's also score
  their result once more, to report success.
- `zeek` reads a simulated log, and `eve` a real one repeated for 60 subnets. Both sides score flows only, with models
  that alert on about 1% of them. Ours also counts each host's recent flows and explains its alerts.
- `incidents` reads two real workstations' conn logs, repeated for 200 hosts, with simulated attacks added. The peer
  computes the same aggregates and baseline lookups on the whole file in memory, and scores them with an MLP. Ours also
  scores each flow and builds the evidence and timelines.
- Parsing is left to libraries: Polars, and msgspec for JSON. If nothing but that parse took time, the ratios would be
  {_format_floors(results)}.

## Overheads and scaling

{_format_limits(results)}

## Memory on a day of flows

`detect` on two threads, with a model trained on 300,000 flows of the day before. The simulated office's log holds one
beacon every 30 minutes, with 10% jitter. The target is a peak under {MAX_PEAK_MEGABYTES:,} MB.

{_format_memory(results)}

## Time and memory by feature

Two threads, with compiled code cached. A command's time and peak memory include its start-up; the Python call's time
does not. Inputs are real files, cut or repeated to size, but for the random tables of 4 and 1,000 columns. For a
capture, records are packets. `RNN_ADV_THREADS` sets the number of threads, and never changes a result.

{_format_features(results)}

## First runs

Each command compiles its kernels once for the processor. These runs take 1,000 records and two threads.

{_format_cold_start(results)}
"""

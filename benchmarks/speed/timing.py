"""Timed comparisons in one process, and the time and memory of whole commands."""

import os
import subprocess
import sys
import time
from importlib.metadata import version

from rnn_adv.cli.main import run_command

COMMAND = (sys.executable, "-m", "rnn_adv")
_TIME_BUDGET = 2.5  # seconds for each job, after its minimum of runs
_SLOW_PEER_FACTOR = 1.5


def run_in_process(*arguments):
    """Run an rnn-adv command without the cost of starting Python."""
    assert run_command(list(map(str, arguments))) == 0


def time_call(job):
    """Return the seconds that `job` takes, and its result."""
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def measure_best_times(jobs, round_count=25, min_round_count=2):
    """Return the shortest time of each of `jobs`, by name. They alternate, so that other load affects all alike."""
    times = {name: [] for name in jobs}
    for round_index in range(round_count):
        for name, job in jobs.items():
            if round_index < min_round_count or sum(times[name]) < _TIME_BUDGET:
                times[name].append(time_call(job)[0])
    return {name: min(samples) for name, samples in times.items()}


def describe_peer(package, setting):
    return f"{package} {version(package)}, {setting}"


def compare_speed(description, item_count, ours, peers, compute_success=None, parse_only=None):
    """Return a benchmark row that compares the job `ours` with the fastest of `peers`, a dict of jobs by name.

    Each job processes `item_count` items. `compute_success` maps a job's result to its share of successes.
    `parse_only` is a job that only parses the input with a library, which bounds the ratio.
    """
    jobs = {"ours": ours, **peers}
    first_runs = {name: time_call(job) for name, job in jobs.items()}
    # A first run includes warm-up, so it only rules out a peer that is slower by more than any warm-up.
    times = {name: seconds for name, (seconds, _) in first_runs.items()}
    cutoff = _SLOW_PEER_FACTOR * min(times[name] for name in peers)
    times |= measure_best_times({name: jobs[name] for name in jobs if name == "ours" or times[name] < cutoff + 1}, 2)
    cutoff = _SLOW_PEER_FACTOR * min(times[name] for name in peers)
    finalists = {name: jobs[name] for name in jobs if name == "ours" or times[name] < cutoff}
    # A pipeline takes seconds, so the time budget alone would give it too few runs on a shared host.
    final_times = (
        measure_best_times(finalists | {"parse": parse_only}, 6, 6) if parse_only else measure_best_times(finalists)
    )
    times |= {name: min(seconds, times.get(name, seconds)) for name, seconds in final_times.items()}
    fastest = min(peers, key=times.get)
    row = {"work": description, "peer": fastest, "ratio": times[fastest] / times["ours"], "seconds": times}
    row |= {"ours": item_count / times["ours"], "theirs": item_count / times[fastest]}
    if parse_only:
        row["max_ratio"] = times[fastest] / times["parse"]
    if compute_success:
        row["success"] = {name: float(compute_success(result)) for name, (_, result) in first_runs.items()}
    return row


def build_environment(thread_count):
    """Return variables that give every library `thread_count` threads, and let OpenBLAS choose its own kernels."""
    limits = ("RNN_ADV_THREADS", "POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    removed_names = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
    inherited = {name: value for name, value in os.environ.items() if name not in removed_names}
    return inherited | dict.fromkeys(limits, str(thread_count))


# A child inherits its parent's peak memory, so a small intermediate process starts the command.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
result = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(result.returncode and f"exit status {result.returncode}: {result.stderr}")
"""


def measure_command(*arguments, thread_count=2):
    """Return the seconds and the peak megabytes of an rnn-adv command in a process of its own."""
    command = [sys.executable, "-c", _LAUNCHER, *COMMAND, *map(str, arguments)]
    output = subprocess.run(command, env=build_environment(thread_count), check=True, stdout=subprocess.PIPE).stdout
    seconds, peak_size = output.split()
    return float(seconds), int(peak_size) / (1e6 if sys.platform == "darwin" else 1e6 / 1024)

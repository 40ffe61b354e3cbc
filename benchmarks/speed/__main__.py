"""Run the named measurements, or all of them and then write docs/performance.md.

A full run repeats the rows with AVX2 only, if the processor has AVX-512.
"""

import argparse
import json
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks.speed import avx2, page
from benchmarks.speed.inputs import MissingDataError
from benchmarks.speed.timing import build_environment
from rnn_adv.files import write_atomic

# The module that defines `measure_NAME`, by name.
MODULES = {
    **dict.fromkeys(("score", "train", "swarm"), "network"),
    **dict.fromkeys(("jsma", "fgsm", "pgd", "deepfool", "cw"), "attacks"),
    **dict.fromkeys(("zeek", "eve", "detect", "parsing"), "pipelines"),
    **{name: name for name in ("incidents", "trees", "memory")},
    **dict.fromkeys(("threads", "bounds", "latency", "epochs"), "limits"),
    **dict.fromkeys(("features", "cold_start"), "features"),
}
RESULT_DIRECTORY = Path("build/bench/results")


def get_result_path(name, is_avx2):
    return RESULT_DIRECTORY / f"{name}{'-avx2' * is_avx2}.json"


def run_worker(name, is_avx2):
    is_restricted = is_avx2 and avx2.restrict_onnx_runtime()
    module = import_module(f"{__package__}.{MODULES[name]}")
    try:
        result = getattr(module, f"measure_{name}")()
    except MissingDataError as error:
        print(f"{name}: skipped: {error}")
        return
    if is_avx2:
        result["is_peer_restricted"] = is_restricted or "onnx" not in result["peer"].lower()
    write_atomic(get_result_path(name, is_avx2), json.dumps(result, indent=1))


def run_measurement(name, is_avx2):
    """Return whether the measurement succeeded. It gets its own process, as libraries read their limits on import."""
    path, start = get_result_path(name, is_avx2), time.perf_counter()
    path.unlink(missing_ok=True)
    environment = build_environment(2 if MODULES[name] == "features" else 1) | (
        avx2.build_avx2_environment() if is_avx2 else {}
    )
    command = [sys.executable, "-m", __package__, "--worker", name, *["--avx2"] * is_avx2]
    exit_status = subprocess.run(command, env=environment).returncode
    if path.exists():
        result = json.loads(path.read_text())
        text = f"{result['ratio']:.2f} times the peer" if name in page.TARGETS else result
        print(f"{path.stem} ({time.perf_counter() - start:.0f} s): {text}", flush=True)
    return exit_status == 0


def load_results(is_avx2):
    paths = {name: get_result_path(name, is_avx2) for name in MODULES}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("names", nargs="*", choices=MODULES, metavar="NAME", help=", ".join(MODULES))
    parser.add_argument("--avx2", action="store_true", help="restrict both sides to AVX2; without names, run every row")
    parser.add_argument("--page", action="store_true", help="run only the names, then write the page from all results")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        run_worker(arguments.names[0], arguments.avx2)
        return
    if arguments.avx2 and not set(arguments.names) <= set(page.TARGETS):
        parser.error(f"--avx2 applies to the rows {', '.join(page.TARGETS)}")
    is_full_run = not (arguments.names or arguments.avx2 or arguments.page)
    if is_full_run:
        runs = [(name, False) for name in MODULES] + [(name, True) for name in page.TARGETS if avx2.has_avx512()]
    else:
        runs = [(name, arguments.avx2) for name in arguments.names or ([] if arguments.page else page.TARGETS)]
    failed_names = [name for name, is_avx2 in runs if not run_measurement(name, is_avx2)]
    ratios = {name: round(row["ratio"], 2) for name, row in load_results(False).items() if name in page.TARGETS}
    write_atomic("build/bench.json", json.dumps(ratios, indent=1) + "\n")
    if failed_names:
        sys.exit(f"failed: {', '.join(failed_names)}; run them again with --page to write the page")
    if is_full_run or arguments.page:
        write_atomic("docs/performance.md", page.render_markdown(load_results(False), load_results(True)))


if __name__ == "__main__":
    main()

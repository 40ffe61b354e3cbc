"""Run a study's cases over seeds, cache the finished runs, and record their provenance."""

import hashlib
import json
import logging
import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from rnn_adv import files
from rnn_adv.compute.cluster import run_jobs
from rnn_adv.progress import report_progress
from rnn_adv.studies.data import DataMode, Source, find_newer_datasets, find_nsl_kdd
from rnn_adv.training.recipes import RECIPES, Recipe, recipe_for

log = logging.getLogger(__name__)

_LIBRARIES = ("rnn-adv", "numpy", "numba", "polars", "scikit-learn")


@dataclass(frozen=True)
class Run:
    """One case with one seed. It is self-contained, so that any worker can execute it."""

    run_case: Callable[[Run], dict[str, Any]]
    source: Source
    case: str
    seed: int

    def build_recipe(self, name: str, **changes: Any) -> Recipe:
        """Return the recipe `name` with `changes`, shortened in a tiny run."""
        tiny_changes = {"epochs": 2, "evaluations": 60, "folds": 0} if self.source.tiny else {}
        return recipe_for(name, **(changes | tiny_changes))

    def limit_count(self, count: int) -> int:
        """Return the sample size `count`, reduced in a tiny run."""
        return min(count, 40) if self.source.tiny else count


@dataclass(frozen=True)
class Study:
    name: str
    run_case: Callable[[Run], dict[str, Any]]
    cases: tuple[str, ...]
    settings: dict[str, Any]
    seed_count: int = 3
    tiny_cases: tuple[str, ...] | None = None
    uses_all_datasets: bool = False
    draw_conclusions: Callable[[dict[str, Any]], dict[str, Any]] = field(default=lambda results: {})


def summarize_seeds(results: list[Any]) -> Any:
    """Merge the `results` of several seeds. A number becomes its mean and standard deviation; a list is the first's."""
    if isinstance(results[0], dict):
        return {key: summarize_seeds([result[key] for result in results if key in result]) for key in results[0]}
    numbers = [result for result in results if isinstance(result, int | float) and not isinstance(result, bool)]
    if not numbers:
        return results[0]
    return {"mean": float(np.mean(numbers)), "std": float(np.std(numbers, ddof=1)) if len(numbers) > 1 else None}


def _execute_run(run: Run) -> dict[str, Any]:
    return run.run_case(run)


def _read_cached_result(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return None


def execute_study(
    study: Study,
    output_directory: files.PathLike,
    *,
    seed_count: int | None = None,
    mode: DataMode = "download",
    tiny: bool = False,
    sample_size: int | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Return the results of `study`. The parameters are those of `studies.run_study`."""
    newer_sources, missing = find_newer_datasets() if study.uses_all_datasets and mode != "simulated" else ([], [])
    sources = [replace(source, tiny=tiny, sample_size=sample_size) for source in (find_nsl_kdd(mode), *newer_sources)]
    seeds = range(seed_count or (1 if tiny else study.seed_count))
    recipes = {name: asdict(recipe) for name, recipe in RECIPES.items()}
    results: dict[str, Any] = {
        "kind": study.name,
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
        "settings": {"tiny": tiny, "sample": sample_size, **study.settings, "recipes": recipes},
        "data": {source.name: source.describe_split() for source in sources},
        "missing": missing,
    }
    cases = study.tiny_cases if tiny and study.tiny_cases else study.cases
    runs = [Run(study.run_case, source, case, seed) for source in sources for seed in seeds for case in cases]

    def get_cache_path(run: Run) -> Path:
        """The name hashes everything that determines the result, so that a stale one is never reused."""
        key = json.dumps([results["versions"], results["settings"], results["data"][run.source.name], run.case])
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        return Path(output_directory) / "runs" / f"{study.name}-{digest}-seed{run.seed}.json"

    finished = {run: cached for run in runs if (cached := _read_cached_result(get_cache_path(run))) is not None}
    if finished:
        log.info("Resuming: %d of %d runs are already done.", len(finished), len(runs))
    pending = [run for run in runs if run not in finished]
    report_progress(f"Study {study.name}", len(finished), len(runs))
    for result, run in zip(run_jobs(_execute_run, pending, scheduler), pending, strict=True):
        files.write_atomic(get_cache_path(run), text := json.dumps(result, allow_nan=False))
        finished[run] = json.loads(text)
        report_progress(f"Study {study.name}", len(finished), len(runs))

    by_source = {
        source.name: {case: [finished[Run(study.run_case, source, case, seed)] for seed in seeds] for case in cases}
        for source in sources
    }
    summary = {
        name: {case: summarize_seeds(by_seed) for case, by_seed in by_case.items()}
        for name, by_case in by_source.items()
    }
    results |= {"seeds": len(seeds), "summary": summary}
    return results | {"conclusions": study.draw_conclusions(results), "runs": by_source}

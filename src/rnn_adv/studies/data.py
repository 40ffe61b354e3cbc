"""The datasets that studies run on."""

import hashlib
import logging
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rnn_adv.datasets import SCHEMAS
from rnn_adv.datasets.downloads import KDD_TEST, KDD_TRAIN, fetch_files, get_data_directory
from rnn_adv.datasets.simulated_kdd import simulate_records
from rnn_adv.loading.records import load_records
from rnn_adv.schema import Records
from rnn_adv.training.splits import split_records

log = logging.getLogger(__name__)

DataMode = Literal["download", "local", "simulated"]
# Numbers of training and of test records.
_SIMULATED_SIZES = (20_000, 5_000)
_TINY_SIZES = (1500, 400)


@dataclass(frozen=True)
class Source:
    """The location of a dataset, so that a worker can read it itself. Without files, the records are simulated."""

    name: str
    schema: str
    train: tuple[str, ...] = ()
    test: tuple[str, ...] = ()  # if empty, a fifth of `train` is held out
    tiny: bool = False
    sample_size: int | None = None  # the most training records, and the most test records

    def load_split(self) -> tuple[Records, Records]:
        """Return the training and the test records."""
        return _load_split(self)

    def describe_split(self) -> dict[str, Any]:
        train, test = self.load_split()
        method = "official" if self.test else "a fifth held out, duplicates on one side" if self.train else "simulated"
        class_counts = np.bincount(test.get_class_codes(test.classes), minlength=1).tolist()
        return {
            "simulated": not self.train,
            "split": method,
            "train_records": len(train),
            "test_records": len(test),
            "test_classes": dict(zip(test.classes, class_counts, strict=False)),
            "sha256": {Path(path).name: _compute_sha256(path) for path in (*self.train, *self.test)},
        }


def _compute_sha256(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=1)
def _load_split(source: Source) -> tuple[Records, Records]:
    schema = SCHEMAS[source.schema]
    if source.test:
        train, test = (load_records(list(paths), schema, "required") for paths in (source.train, source.test))
    elif source.train:
        train, test = split_records(load_records(list(source.train), schema, "required"))
    else:
        train = load_records(simulate_records(_SIMULATED_SIZES[0]), schema)
        test = load_records(simulate_records(_SIMULATED_SIZES[1], test=True), schema)
    if source.tiny:
        return sample_records(train, _TINY_SIZES[0], 0), sample_records(test, _TINY_SIZES[1], 0)
    if source.sample_size:
        return sample_records(train, source.sample_size, 0), sample_records(test, source.sample_size, 0)
    return train, test


def sample_records(records: Records, count: int, seed: int) -> Records:
    """Return at most `count` of `records`, drawn without replacement, in their original order."""
    return records[np.sort(np.random.default_rng(seed).permutation(len(records))[:count])]


def find_nsl_kdd(mode: DataMode) -> Source:
    """Return NSL-KDD's files. If they are missing, `mode` decides between downloading and simulating them."""
    if mode == "simulated" or (mode == "local" and not (KDD_TRAIN.path.exists() and KDD_TEST.path.exists())):
        log.warning(
            "The data is SIMULATED, so the figures say nothing about NSL-KDD. Its files would go in %s.",
            KDD_TRAIN.path.parent,
        )
        return Source("Simulated NSL-KDD", "nsl-kdd")
    train, test = (str(path.absolute()) for path in fetch_files(KDD_TRAIN, KDD_TEST))
    return Source("NSL-KDD", "nsl-kdd", (train,), (test,))


def find_newer_datasets() -> tuple[list[Source], list[str]]:
    """Return the parts of UNSW-NB15 and CICIDS2017 that are on disk, and a description of each missing part."""
    directory, sources, missing = get_data_directory().absolute(), [], []
    # Mirrors swap the names of the two partitions, so the larger one is taken for training.
    partitions = sorted(directory.glob("unsw-nb15/UNSW_NB15_t*ing-set.csv*"), key=lambda path: -path.stat().st_size)
    if partitions:
        sources.append(Source("UNSW-NB15", "unsw-nb15", (str(partitions[0]),), tuple(map(str, partitions[1:2]))))
    if len(partitions) < 2:
        missing.append(
            f"UNSW-NB15: {'one' if partitions else 'both'} of unsw-nb15/UNSW_NB15_training-set.csv "
            "and UNSW_NB15_testing-set.csv"
        )
    corrected, original = (
        sorted(map(str, directory.glob(f"cicids2017/{version}/*.csv*"))) for version in ("improved", "original")
    )
    if corrected or original:
        name = f"CICIDS2017 ({'corrected' if corrected else 'original'})"
        sources.append(Source(name, "cicflowmeter", tuple(corrected or original)))
    else:
        missing.append("CICIDS2017: CSV files in cicids2017/improved or cicids2017/original")
    for description in missing:
        log.warning("Not in %s: %s.", directory, description)
    return sources, missing

"""How many attack records the audit leaves undecided for default tree ensembles.

Usage: python -m benchmarks.quality.tree_proofs [SAMPLE_SIZE [MODEL...]]
"""

import sys
import time

import numpy as np

from benchmarks.quality.baselines import read_nsl_kdd, train_baseline
from benchmarks.tables import format_table
from rnn_adv import Encoder, audit, read
from rnn_adv.datasets.downloads import get_data_directory
from rnn_adv.studies.data import sample_records

MODELS = ("LightGBM", "XGBoost", "Random forest")


def read_unsw_nb15():
    """Return the published test file, split so that every fifth record is held out."""
    records = read(get_data_directory() / "unsw-nb15" / "UNSW_NB15_testing-set.csv")
    is_held_out = np.arange(len(records)) % 5 == 0
    return records[~is_held_out], records[is_held_out]


def main(sample_size=1000, *models):
    rows = []
    for dataset, read_dataset in {"NSL-KDD": read_nsl_kdd, "UNSW-NB15": read_unsw_nb15}.items():
        train, test = read_dataset()
        encoder, sample = Encoder.fit(train), sample_records(test[test.is_attack], int(sample_size), 0)
        for name in models or MODELS:
            detector = train_baseline(name, encoder, train)
            for threat in ("realistic", "sparse"):
                started = time.process_time()
                verdicts = audit(detector, sample, threat, curve=False).results["verdicts"]
                rows.append([dataset, name, f"`{threat}`", *verdicts.values(), f"{time.process_time() - started:.1f}"])
                print(*rows[-1], file=sys.stderr, flush=True)
    print(format_table(["Data", "Model", "Threat", "Missed", "Evaded", "Certified", "Undecided", "CPU seconds"], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])

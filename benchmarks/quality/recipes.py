"""The recipes on KDDTest+, over several seeds. Arguments name the recipes to run."""

import sys

from benchmarks.quality.common import SEED_COUNT, THREATS, audit_attacks, format_mean
from benchmarks.tables import format_percentages, format_table
from rnn_adv import Detector, read
from rnn_adv.datasets.downloads import KDD_TEST, KDD_TRAIN, fetch_files

METRICS = {
    "accuracy": "Five-class accuracy",
    "binary_accuracy": "Binary accuracy",
    "detection": "Detection",
    "false_alarms": "False alarms",
}
AUDITED_COUNT = 2000


def main(recipe_names):
    training_path, test_path = fetch_files(KDD_TRAIN, KDD_TEST)
    test, rows, audit_rows = read(test_path), [], []
    for name in recipe_names:
        detectors = [Detector.train(training_path, name, seed=seed) for seed in range(SEED_COUNT)]
        runs = [detector.evaluate(test) for detector in detectors]
        shares = (format_percentages([run[key] for run in runs]) for key in METRICS)
        lowest = format_percentages(min(run["accuracy"] for run in runs))
        rows.append([f"`{name}`", *shares, format_mean(runs, "auc"), lowest])
        for threat in THREATS if name == "hardened" else ():
            audits = [audit_attacks(detector, test, threat, AUDITED_COUNT) for detector in detectors]
            audit_rows.append([f"`{threat}`", *map(format_percentages, zip(*audits, strict=True))])
    print(format_table(["Recipe", *METRICS.values(), "AUC", "Lowest five-class accuracy"], rows), end="\n\n")
    print(format_table(["Threat", "Clean", "Attacked", "Certified", "Undecided"], audit_rows))


if __name__ == "__main__":
    main(sys.argv[1:] or ("paper", "standard", "hardened"))

"""The shipped detector against tree ensembles on KDDTest+, at equal false alarms, with proofs on both sides.

Usage: python -m benchmarks.quality.detectors [SAMPLE_SIZE]
"""

import sys
from dataclasses import replace

import numpy as np

from benchmarks.quality.baselines import read_nsl_kdd, train_baseline
from benchmarks.tables import format_percentages, format_table
from rnn_adv import Detector, audit
from rnn_adv.metrics import compute_auc, compute_threshold
from rnn_adv.studies.data import sample_records

FALSE_ALARM_RATES = (0.01, 0.03, 0.1)
BASELINES = ("Random forest", "XGBoost", "LightGBM", "LightGBM on attacked rows")
TIME_LIMIT = 20


def main(sample_size=500):
    (train, test), shipped = read_nsl_kdd(), Detector.load("nsl-kdd")
    detectors = {"`nsl-kdd`": shipped} | {name: train_baseline(name, shipped.encoder, train) for name in BASELINES}
    scores = {name: detector.scorer.compute_scores(test) for name, detector in detectors.items()}
    is_attack, rows = test.is_attack, []
    subsets = (~is_attack, is_attack, is_attack & ~test.match_labels(train.label_names))
    sample = sample_records(test[is_attack], sample_size, 0)
    for rate in FALSE_ALARM_RATES:
        for name, detector in detectors.items():
            # This compares the models at one point of their ROC curves; a deployed model cannot see the test set.
            threshold = compute_threshold(scores[name][~is_attack], rate)
            adjusted = Detector(replace(detector.scorer, threshold=threshold))
            shares = [np.mean(scores[name][subset] > threshold) for subset in subsets]
            for threat in ("realistic", "sparse"):
                results = audit(adjusted, sample, threat, curve=False, time_limit=TIME_LIMIT).results
                shares += [results["attacked"][0]] * (threat == "realistic")
                shares += [results["proved"][-1], results["attacked"][-1]]
            rows.append([name, *map(format_percentages, shares)])
            print(*rows[-1], file=sys.stderr, flush=True)
    header = ["Model", "False alarms", "Clean", "Unseen types", "Sample clean"]
    print(format_table([*header, "`realistic` proved", "at most", "`sparse` proved", "at most"], rows), end="\n\n")
    print("AUC:", ", ".join(f"{name} {compute_auc(each, is_attack):.3f}" for name, each in scores.items()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

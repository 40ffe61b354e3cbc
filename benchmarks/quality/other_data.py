"""UNSW-NB15 and the CICIDS2017 samples, against LightGBM on the same split and inputs.

Arguments name the datasets to run. Each seed has its own held-out fifth.
"""

import sys

import lightgbm

from benchmarks.quality.common import SEED_COUNT, THREATS, audit_attacks, format_mean
from benchmarks.tables import format_percentages, format_table
from rnn_adv import Detector, Encoder, read
from rnn_adv.adapters.wrapping import adapt_classifier
from rnn_adv.datasets.downloads import get_data_directory
from rnn_adv.models.scorer import Scorer
from rnn_adv.training.splits import split_records

# The file pattern of each dataset, and the models that are compared on it.
DATASETS = {
    "UNSW-NB15": ("unsw-nb15/UNSW_NB15_t*ing-set.csv*", ("hardened", "thorough", "LightGBM")),
    "CICIDS2017-corrected": ("cicids2017/improved/*.csv*", ("hardened", "thorough", "LightGBM")),
    "CICIDS2017-web": ("cicids2017/original/thursday_webattacks_10k.csv", ("hardened",)),
    "CICIDS2017-grouped": ("cicids2017/original/grouped_labels_6k.csv", ("hardened",)),
}
METRICS = {"accuracy": "Accuracy", "binary_accuracy": "Binary accuracy", "false_alarms": "False alarms"}
AUDITED_COUNT = 1000


def train_lightgbm(records, seed):
    encoder = Encoder.fit(records)
    # Without a little L2 regularization, LightGBM's defaults diverge on classes of a few rows.
    classifier = lightgbm.LGBMClassifier(reg_lambda=1, verbose=-1, random_state=seed)
    classifier.fit(encoder.encode(records), records.get_class_codes(records.classes))
    return Detector(Scorer(encoder, adapt_classifier(classifier), records.classes))


def evaluate_model(records, model_name, seed):
    train, test = split_records(records, seed=seed)
    detector = train_lightgbm(train, seed) if model_name == "LightGBM" else Detector.train(train, model_name, seed=seed)
    metrics = detector.evaluate(test)
    for threat in THREATS if model_name == "hardened" else ():
        metrics[threat] = audit_attacks(detector, test, threat, AUDITED_COUNT)[2]
    return metrics


def main(dataset_names):
    rows = []
    for dataset_name in dataset_names:
        pattern, model_names = DATASETS[dataset_name]
        records = read(min(get_data_directory().glob(pattern), key=lambda path: path.stat().st_size))
        for model_name in model_names:
            runs = [evaluate_model(records, model_name, seed) for seed in range(SEED_COUNT)]
            shares = [format_percentages([run[key] for run in runs]) for key in METRICS]
            certified = [format_percentages([run[key] for run in runs]) if key in runs[0] else "" for key in THREATS]
            rows.append([dataset_name, model_name, *shares, format_mean(runs, "macro_f1"), *certified])
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = ["Data", "Model", *METRICS.values(), "Macro-F1", *(f"Certified, `{threat}`" for threat in THREATS)]
    print(format_table(header, rows))


if __name__ == "__main__":
    main(sys.argv[1:] or DATASETS)

"""How the hardened recipe was chosen: whole attack types are held out of KDDTrain+. KDDTest+ is never read.

Arguments such as `knots=2,rarity=0` name other variants to try.
"""

import sys
from ast import literal_eval
from collections import defaultdict
from dataclasses import replace

import numpy as np

from benchmarks.tables import format_percentages, format_table
from rnn_adv import Threat, read
from rnn_adv.datasets.downloads import KDD_TRAIN, fetch_files
from rnn_adv.metrics import compute_auc
from rnn_adv.training.fitting import fit_scorer
from rnn_adv.training.hardening import compute_threat_box
from rnn_adv.training.recipes import recipe_for
from rnn_adv.training.splits import split_records

FOLDS = (
    ("smurf", "back", "satan", "guess_passwd", "rootkit"),
    ("teardrop", "land", "ipsweep", "nmap", "warezclient", "buffer_overflow"),
    ("neptune", "pod", "portsweep", "warezmaster", "imap"),
)
VARIANTS = (
    "",
    "contrast_weight=0,far_weight=0",
    "rarity=0",
    "type_balance=None",
    "knots=2",
    "sparse_weight=0,realistic_weight=0",
)
SEED_COUNT, EPOCH_COUNT, RECORDS_PER_TYPE = 2, 8, 300


def compute_metrics(scorer, attacks, benign_scores):
    threats = {"any 3 fields": Threat.sparse(3), "realistic": Threat.realistic(attacks.schema)}
    scores, codes = scorer.decide_classes(scorer.compute_logits(attacks))
    return {
        "AUC": compute_auc(
            np.append(benign_scores, scores), np.arange(len(benign_scores) + len(scores)) >= len(benign_scores)
        ),
        "detected": np.mean(codes != 0),
        "right class": np.mean(codes == attacks.get_class_codes(scorer.classes)),
        **{
            name: np.mean(
                scorer.model.compute_lower_bound(compute_threat_box(attacks, threat, scorer.encoder)) > scorer.threshold
            )
            for name, threat in threats.items()
        },
    }


def evaluate_variant(records, changes):
    """Return mean metrics, in which each unseen type counts alike and seen attacks by their frequency."""
    values_by_metric = defaultdict(list)
    for seed, fold in ((seed, fold) for seed in range(SEED_COUNT) for fold in FOLDS):
        train, test = split_records(records[~records.match_labels(fold)], 0.2, seed)
        recipe = recipe_for("hardened", epochs=EPOCH_COUNT)
        scorer = fit_scorer(train, replace(recipe, **changes), seed).scorer
        benign_scores = scorer.compute_scores(test[~test.is_attack])
        cases = [("unseen", records[records.match_labels([name])][:RECORDS_PER_TYPE]) for name in fold]
        for kind, attacks in [*cases, ("seen", test[test.is_attack][:3000])]:
            for name, value in compute_metrics(scorer, attacks, benign_scores).items():
                values_by_metric[f"{kind}: {name}"].append(value)
    del values_by_metric["seen: AUC"]
    return {name: np.mean(values) for name, values in values_by_metric.items()}


def main(variants):
    records, rows = read(fetch_files(KDD_TRAIN)[0]), []
    for variant in variants:
        settings = (setting.split("=") for setting in variant.split(",") if setting)
        metrics = evaluate_variant(records, {name: literal_eval(value) for name, value in settings})
        rows.append(
            [
                f"`{variant}`" if variant else "as shipped",
                *map(format_percentages, metrics.values()),
                format_percentages(np.mean([*metrics.values()])),
            ]
        )
        print(*rows[-1], file=sys.stderr)
    print(format_table(["Change", *metrics, "mean"], rows))


if __name__ == "__main__":
    main(sys.argv[1:] or VARIANTS)

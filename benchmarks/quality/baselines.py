"""The third-party models that the audit benchmarks use."""

import lightgbm
import numpy as np
import xgboost
from sklearn.ensemble import RandomForestClassifier

from rnn_adv import Detector, read
from rnn_adv.adapters.wrapping import adapt_classifier
from rnn_adv.datasets.downloads import KDD_TEST, KDD_TRAIN, fetch_files
from rnn_adv.models.scorer import Scorer
from rnn_adv.studies.baselines import train_mlp


def read_nsl_kdd():
    return tuple(map(read, fetch_files(KDD_TRAIN, KDD_TEST)))


def perturb_attacks(encoder, x, targets):
    """Return three copies of the attacks, with three numeric fields set to a benign, random or extreme value."""
    rng, numeric = np.random.default_rng(0), encoder.input_offsets[~encoder.schema.is_category]
    copies = np.tile(x[targets != 0], (3, 1))
    rows, donors = np.arange(len(copies)), rng.choice(np.flatnonzero(targets == 0), len(copies))
    for columns in rng.choice(numeric, (3, len(copies))):
        options = [x[donors, columns], rng.random(len(copies)), rng.integers(0, 2, len(copies))]
        copies[rows, columns] = np.choose(rng.integers(0, 3, len(copies)), options)
    return copies


def train_baseline(name, encoder, train):
    """Return the binary classifier `name`, with its library's defaults, fitted on the encoded records `train`."""
    x, targets = encoder.encode(train), train.is_attack.astype(np.int16)
    if name.endswith("on attacked rows"):
        copies = perturb_attacks(encoder, x, targets)
        x, targets = np.vstack([x, copies]), np.append(targets, np.ones(len(copies), np.int16))
    if name == "MLP":
        estimator = train_mlp(x, targets, 0)[0]
    elif name == "Random forest":
        estimator = RandomForestClassifier(random_state=0).fit(x, targets)
    elif name == "XGBoost":
        estimator = xgboost.XGBClassifier(random_state=0).fit(x, targets)
    else:
        estimator = lightgbm.LGBMClassifier(verbose=-1, random_state=0).fit(x, targets)
    return Detector(Scorer(encoder, adapt_classifier(estimator), (encoder.schema.benign, "Attack")))

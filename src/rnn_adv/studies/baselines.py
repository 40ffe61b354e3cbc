"""The multi-layer perceptron that the network is compared with."""

import math
from copy import deepcopy
from typing import Any

import numpy as np
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier

from rnn_adv.arrays import Array
from rnn_adv.training.descent import TrainingHistory, TrainingSet
from rnn_adv.training.recipes import RECIPES, Recipe
from rnn_adv.training.splits import select_held_out

# Two layers of 256, as in the work that the paper compares with.
MLP_SETTINGS: dict[str, Any] = {
    "hidden_layer_sizes": (256, 256),
    "batch_size": 256,
    "max_stale_epochs": 10,
    "max_epochs": 500,
}
_MIN_WEIGHT = 1e-15


def train_mlp(
    x: Array,
    targets: Array,
    seed: int,
    tiny: bool = False,
    recipe: Recipe = RECIPES["paper"],
    attack_types: Array | None = None,
) -> tuple[MLPClassifier, TrainingHistory]:
    """Train an MLP with Adam until its held-out loss stops falling, and return it with the weights of its best epoch.

    `x` has shape (record_count, input_count), and `targets` must contain every class code. The held-out rows and the
    class balance are those that `recipe` gives a network with the same `seed` and `attack_types`.
    """
    is_held_out = select_held_out(x, targets, recipe.held_out, seed)
    train_rows, held_out_rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    training_set = TrainingSet(x.__getitem__, targets, train_rows, held_out_rows, attack_types)
    draw_rows, classes = training_set.create_sampler(recipe, np.random.default_rng(seed)), np.unique(targets)
    batch_size = min(MLP_SETTINGS["batch_size"], len(train_rows))
    model = MLPClassifier(MLP_SETTINGS["hidden_layer_sizes"], batch_size=batch_size, shuffle=False, random_state=seed)
    history, best_loss, best_parameters = TrainingHistory(), math.inf, None
    for epoch in range(1, 1 + (3 if tiny else MLP_SETTINGS["max_epochs"])):
        rows = draw_rows(len(train_rows))
        model.partial_fit(x[rows], targets[rows], classes=classes)
        for weights in model.coefs_:  # weight decay drives unused weights to subnormal numbers, which are slow
            weights[np.abs(weights) < _MIN_WEIGHT] = 0
        probabilities = model.predict_proba(x[held_out_rows])
        history.loss.append(float(log_loss(targets[held_out_rows], probabilities, labels=classes)))
        history.accuracy.append(float(np.mean(classes[probabilities.argmax(1)] == targets[held_out_rows])))
        if history.loss[-1] < best_loss:
            best_loss, best_parameters = history.loss[-1], deepcopy((model.coefs_, model.intercepts_))
            history.best_epoch = epoch
        elif epoch - history.best_epoch >= MLP_SETTINGS["max_stale_epochs"]:
            break
    model.coefs_, model.intercepts_ = best_parameters or (model.coefs_, model.intercepts_)
    return model, history

"""The random neural network as a scikit-learn classifier."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from rnn_adv.arrays import Array
from rnn_adv.schema import Field, Records, Schema
from rnn_adv.training.fitting import fit_scorer
from rnn_adv.training.recipes import recipe_for

_LOG_SPREAD = 50  # a column whose range is this many times its typical value gets a log scale


class RandomNeuralNetworkClassifier(ClassifierMixin, BaseEstimator):
    """Gelenbe's random neural network for numeric features, which it scales into [0, 1] itself.

    `recipe` is "standard", "thorough" or "paper". Settings left at None are the recipe's. After fitting, `network_`
    is the network, `encoder_` its scales, and `loss_curve_` the held-out loss by epoch.
    """

    def __init__(
        self,
        hidden_layer_sizes: tuple[int, ...] = (64, 32),
        *,
        recipe: str = "standard",
        optimizer: str | None = None,
        learning_rate: float | None = None,
        max_iter: int | None = None,
        batch_size: int | None = None,
        validation_fraction: float = 0.1,
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.recipe = recipe
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        if self.recipe not in ("standard", "thorough", "paper"):
            raise ValueError(f"recipe must be standard, thorough or paper, not {self.recipe!r}")
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("training needs at least two classes, and y has one class")
        recipe = recipe_for(
            self.recipe,
            hidden=tuple(np.atleast_1d(self.hidden_layer_sizes).tolist()),
            optimizer=self.optimizer,
            rate=self.learning_rate,
            epochs=self.max_iter,
            batch=self.batch_size,
            held_out=self.validation_fraction,
        )
        recipe = replace(recipe, type_balance=None)  # here no class is the benign one
        skewed = np.ptp(X, 0) > _LOG_SPREAD * np.maximum(np.median(np.abs(X), 0), 1)
        fields = (Field(f"x{i}", low=-np.inf, scale="log" if log else "linear") for i, log in enumerate(skewed))
        names = tuple(f"class {code}" for code in range(len(self.classes_)))
        records = Records(
            Schema(name="matrix", fields=tuple(fields), classes=names), X, np.arange(len(X)), codes, names
        )
        result = fit_scorer(records, recipe, int(check_random_state(self.random_state).randint(2**31)))
        self.encoder_, self.network_ = result.scorer.encoder, result.scorer.model
        self.loss_curve_, self.n_iter_ = result.history.loss, len(result.history.loss)
        return self

    def _compute_logits(self, X: Any) -> Array:
        check_is_fitted(self)
        return self.network_.logits(self.encoder_.encode_values(validate_data(self, X, dtype=np.float64, reset=False)))

    def predict_proba(self, X: Any) -> Array:
        return softmax(self._compute_logits(X), 1)

    def predict(self, X: Any) -> Array:
        best = self._compute_logits(X).argmax(1)
        return self.classes_[best]

"""A detector as a classifier of the Adversarial Robustness Toolbox, over encoded inputs."""

from typing import Any

import numpy as np
from scipy.special import softmax

from rnn_adv.arrays import Array
from rnn_adv.attacks.base import require_gradients
from rnn_adv.detector.detector import Detector
from rnn_adv.errors import import_optional
from rnn_adv.models.scorer import Scorer

import_optional("art", "art")

from art.estimators.classification.classifier import ClassGradientsMixin, ClassifierMixin  # noqa: E402
from art.estimators.estimator import BaseEstimator, LossGradientsMixin  # noqa: E402


class ArtClassifier(ClassGradientsMixin, ClassifierMixin, LossGradientsMixin, BaseEstimator):
    """Predicts logits, or with `probabilities` their softmax. The largest is the detector's decision."""

    def __init__(self, detector: Detector | Scorer, *, probabilities: bool = False) -> None:
        require_gradients(detector.model, "ART's adapter")
        super().__init__(model=detector.model, clip_values=(0.0, 1.0))
        self.nb_classes, self._input_shape = len(detector.classes), (detector.encoder.input_count,)
        self._offset, self._probabilities = detector.threshold * np.eye(self.nb_classes)[0], probabilities

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._input_shape

    def fit(self, x: Array, y: Array, **_: Any) -> None:
        raise NotImplementedError("train with Detector.train")

    def predict(self, x: Array, **_: Any) -> Array:
        logits = self.model.logits(x.astype(np.float32)) + self._offset
        return (softmax(logits, 1) if self._probabilities else logits).astype(np.float32)

    def loss_gradient(self, x: Array, y: Array, **_: Any) -> Array:
        logits, pullback = self.model.linearize(x.astype(np.float32))
        truth = y if np.ndim(y) == 2 else np.eye(self.nb_classes)[y]
        return pullback(softmax(logits + self._offset, 1) - truth)

    def class_gradient(self, x: Array, label: Any = None, **_: Any) -> Array:
        logits, pullback = self.model.linearize(x.astype(np.float32))
        probabilities, gradients = softmax(logits + self._offset, 1), []
        for class_index in range(self.nb_classes) if label is None else [label]:
            logit_gradient = np.eye(self.nb_classes)[np.broadcast_to(class_index, len(x))]
            gradients.append(
                pullback(
                    (logit_gradient - probabilities) * np.sum(logit_gradient * probabilities, 1, keepdims=True)
                    if self._probabilities
                    else logit_gradient
                )
            )
        return np.stack(gradients, 1)

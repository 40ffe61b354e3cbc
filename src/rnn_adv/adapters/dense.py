"""scikit-learn's multi-layer perceptrons and linear classifiers, with the input gradients that it does not expose."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.models.protocols import Capability, Pullback

# Each activation function, and its derivative in terms of its output.
_ACTIVATIONS: dict[str, tuple[Any, Any]] = {
    "relu": (lambda z: np.maximum(z, 0, out=z), lambda h: h > 0),
    "tanh": (np.tanh, lambda h: 1 - h * h),
    "logistic": (lambda z: (1 + np.tanh(z / 2)) / 2, lambda h: h * (1 - h)),
    "identity": (lambda z: z, np.ones_like),
}


@dataclass(frozen=True, eq=False)
class DenseNetwork:
    weights: Sequence[Array]
    biases: Sequence[Array]
    activation: str = "relu"
    capabilities = Capability.ENCODED_INPUT | Capability.GRADIENTS | Capability.THREAD_SAFE

    @classmethod
    def from_estimator(cls, estimator: Any) -> DenseNetwork | None:
        """Return the network of a fitted MLP or linear classifier, or None for another kind of `estimator`."""
        base_names = {base.__name__ for base in type(estimator).__mro__}
        if "BaseMultilayerPerceptron" in base_names:
            return cls(estimator.coefs_, estimator.intercepts_, estimator.activation)
        if "LinearClassifierMixin" in base_names and isinstance(estimator.coef_, np.ndarray):
            return cls([np.atleast_2d(estimator.coef_).T], [np.atleast_1d(estimator.intercept_)])
        return None

    def logits(self, x: Array) -> Array:
        return self.linearize(x)[0]

    def linearize(self, x: Array) -> tuple[Array, Pullback]:
        activate, differentiate = _ACTIVATIONS[self.activation]
        activations = [x]
        for weights, bias in zip(self.weights[:-1], self.biases, strict=False):
            activations.append(activate(activations[-1] @ weights + bias))

        def pull_back(output_gradient: Array) -> Array:
            gradient = output_gradient.astype(self.weights[-1].dtype) @ self.weights[-1].T
            for weights, values in zip(self.weights[-2::-1], activations[:0:-1], strict=True):
                gradient = (gradient * differentiate(values)) @ weights.T
            return np.ascontiguousarray(gradient, np.float32)

        return (activations[-1] @ self.weights[-1] + self.biases[-1]).astype(float), pull_back

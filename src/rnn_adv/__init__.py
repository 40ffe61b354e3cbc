"""A network intrusion detector built on Gelenbe's random neural network, with attacks, hardening and proofs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rnn_adv.attacks import FGSM, JSMA, LBFGS, PGD, CarliniWagner, DeepFool, Goal, Search
    from rnn_adv.auditing.api import Audit, attack, audit
    from rnn_adv.detector.detector import Detector
    from rnn_adv.encoding import Encoder
    from rnn_adv.errors import InputError
    from rnn_adv.estimator import RandomNeuralNetworkClassifier
    from rnn_adv.loading.training_data import read
    from rnn_adv.models.gelenbe.network import RandomNeuralNetwork
    from rnn_adv.monitoring.api import find_incidents
    from rnn_adv.schema import Schema
    from rnn_adv.threats.space import Space
    from rnn_adv.threats.threat import Threat

__all__ = [
    "FGSM", "JSMA", "LBFGS", "PGD", "Audit", "CarliniWagner", "DeepFool", "Detector", "Encoder", "Goal", "InputError",
    "RandomNeuralNetwork", "RandomNeuralNetworkClassifier", "Schema", "Search", "Space", "Threat", "attack", "audit",
    "find_incidents", "read",
]  # fmt: skip

# Loaded on first use, so that `rnn-adv --help` imports neither Numba nor Polars.
_MODULES_BY_NAME = {
    **dict.fromkeys(("FGSM", "JSMA", "LBFGS", "PGD", "CarliniWagner", "DeepFool", "Goal", "Search"), "attacks"),
    **dict.fromkeys(("Audit", "attack", "audit"), "auditing.api"),
    "Detector": "detector.detector",
    "Encoder": "encoding",
    "InputError": "errors",
    "RandomNeuralNetwork": "models.gelenbe.network",
    "RandomNeuralNetworkClassifier": "estimator",
    "Schema": "schema",
    "Space": "threats.space",
    "Threat": "threats.threat",
    "find_incidents": "monitoring.api",
    "read": "loading.training_data",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'rnn_adv' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rnn_adv.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__

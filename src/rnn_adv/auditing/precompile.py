"""The kernels that a first audit needs last. `precompile_kernels` runs this module in a second process."""

import os
import sys

import numpy as np

from rnn_adv.adapters.dense import DenseNetwork
from rnn_adv.attacks import ATTACKS, Goal, GradientAttack
from rnn_adv.detector.detector import Detector
from rnn_adv.models.protocols import Box
from rnn_adv.threats.space import Space


def compile_later_kernels() -> None:
    """Run each gradient attack on a linear model, and then the bound that branching uses, as an audit does."""
    model = DenseNetwork([np.array([[0, 1.0, 0.5]] * 4)], [np.array([1.0, 0, 0])])
    space = Space.around(np.full((2, 4), 0.5), budget=3)
    for attack in ATTACKS.values():
        if isinstance(attack, GradientAttack):
            attack(model, space, Goal.evasion(2, 3))
    network = Detector.load("nsl-kdd").model
    low = np.zeros((2, network.sizes[0]))
    network.compute_tight_bound(Box(low, low, low + 1, low > 0, np.zeros(2, int)), 0.0)


if __name__ == "__main__":
    if sys.platform != "win32":
        os.nice(19)  # without an idle core, this process would only delay the audit
    compile_later_kernels()

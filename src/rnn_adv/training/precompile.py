"""Run as a program, this compiles the kernels that hardened training calls after its first gradient."""

import numpy as np

from rnn_adv.models.gelenbe.embedding import Embedding
from rnn_adv.models.gelenbe.intervals import IntervalBounds
from rnn_adv.models.gelenbe.packed import PackedNetwork
from rnn_adv.models.protocols import Box
from rnn_adv.training.optimizers import LogAdam


def compile_training_kernels() -> None:
    """Take one step on the bounds of a tiny network, with the argument types of real training."""
    packed = PackedNetwork((2, 2, 2), Embedding.from_knots([np.linspace(0, 1, 3), None]))
    optimizer, gradient = LogAdam(packed, np.random.default_rng(0)), np.zeros_like(packed.weights)
    zeros, ones = np.zeros((2, 2), np.float32), np.ones((2, 2), np.float32)
    bounds = IntervalBounds(packed, Box(zeros, zeros, ones, ones > 0, np.ones(2)), is_proof=False)
    bounds.add_weight_gradient(ones, gradient)
    optimizer.step(gradient, 0.1)


if __name__ == "__main__":
    compile_training_kernels()

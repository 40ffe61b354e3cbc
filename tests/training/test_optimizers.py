import numpy as np

from rnn_adv.models.gelenbe.embedding import Embedding
from rnn_adv.models.gelenbe.packed import PackedNetwork
from rnn_adv.training.optimizers import LogAdam


def test_steps_equal_adam_on_the_increments_of_log_weights():
    embedding = Embedding.from_knots([None, np.array([0, 0.2, 0.5, 1]), None])
    rng, packed = np.random.default_rng(0), PackedNetwork((3, 4, 2), embedding)
    optimizer, rate = LogAdam(packed, rng), 0.01
    cumulative = np.eye(6)  # maps parameters to the first layer's log-weights
    cumulative[1:5, 1:5] = np.tri(4)
    weights = packed.get_layers()[0].excite
    parameters, means, squares = np.linalg.solve(cumulative, np.log(weights)), 0, 0
    for step in range(1, 6):
        gradient = rng.standard_normal(len(packed.weights), np.float32)
        parameter_gradient = cumulative.T @ (packed.get_layers(gradient)[0].excite * np.exp(cumulative @ parameters))
        means, squares = 0.9 * means + 0.1 * parameter_gradient, 0.999 * squares + 0.001 * parameter_gradient**2
        parameters -= rate * means / (1 - 0.9**step) / np.sqrt(squares / (1 - 0.999**step))
        optimizer.step(gradient, rate)
        np.testing.assert_allclose(weights, np.exp(cumulative @ parameters), rtol=1e-4)

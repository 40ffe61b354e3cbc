"""Random Gelenbe networks, and float64 reference implementations to check the kernels against."""

import numpy as np

from rnn_adv.models.gelenbe.embedding import Embedding
from rnn_adv.models.gelenbe.network import RandomNeuralNetwork
from rnn_adv.models.gelenbe.packed import PackedNetwork


def create_embedding(input_count, max_knot_count, seed):
    """Return an embedding whose first input has `max_knot_count` knots, and each other input 1 to that many."""
    rng = np.random.default_rng(seed)
    counts = [max_knot_count, *rng.integers(1, max_knot_count + 1, input_count - 1)]
    edges = [np.append(0, np.cumsum(rng.random(count - 1) ** 3 + 1e-4)) for count in counts]
    return Embedding.from_knots([knots / knots[-1] if len(knots) > 1 else None for knots in edges])


def create_packed_network(sizes, seed, sigma=1.5, embedding=None):
    """Return a network with log-normal weights; `sigma` is the standard deviation of their logarithms."""
    rng, packed = np.random.default_rng(seed), PackedNetwork(sizes, embedding)
    for layer in packed.get_layers():
        for part, scale in zip(layer, (0.8, 1, 0.1, 0.2), strict=True):
            part[...] = scale * rng.lognormal(-1, sigma, part.shape)
    return packed


def create_network(sizes, seed, temperature=5.0, embedding=None):
    return RandomNeuralNetwork.from_packed(create_packed_network(sizes, seed, embedding=embedding), temperature)


def split_knots(embedding):
    return np.split(embedding.knots.astype(float), np.cumsum(embedding.knot_counts)[:-1])


def sample_inputs(rng, embedding, row_count):
    """Return float32 inputs on knots, next to them, between them, at zero, subnormal, and beyond the outer knots."""
    columns = []
    for knots in split_knots(embedding):
        on_knot, uniform = rng.choice(knots, row_count).astype(np.float32), rng.random(row_count, np.float32)
        beyond = rng.choice([1.5, -0.5 if len(knots) > 1 else 0], row_count)
        kinds = [on_knot, np.nextafter(on_knot, uniform), uniform, 0 * uniform, 1e-42 * uniform, beyond]
        columns.append(np.choose(rng.choice(6, row_count, p=[0.2, 0.1, 0.45, 0.1, 0.05, 0.1]), kinds))
    return np.stack(columns, -1).astype(np.float32)


def compute_activations(embedding, x):
    """Return the input neurons' activations: each knot's hat function, or a linear input's own value."""
    columns = []
    for values, knots in zip(np.asarray(x, float).T, split_knots(embedding), strict=True):
        columns += [np.interp(values, knots, unit) for unit in np.eye(len(knots))] if len(knots) > 1 else [values]
    return np.stack(columns, -1)


def compute_ratios(layers, activations):
    """Return the last layer's unclipped ratios, from (excite, inhibit, drive, rest) of each layer."""
    q = ratios = np.asarray(activations, float)
    for excite, inhibit, drive, rest in layers:
        ratios = (q @ excite + drive) / (q @ inhibit + rest)
        q = np.minimum(ratios, 1)
    return ratios


def compute_steady_state(network, x):
    layers = [(layer.excite, layer.inhibit, layer.drive, layer.rate + layer.damping) for layer in network.layers]
    return compute_ratios(layers, compute_activations(network.packed.embedding, x))


def estimate_gradient(function, point, step=1e-6):
    """Return central differences of `function` by every entry of `point`."""
    point, differences = np.array(point, float), []
    for index in np.ndindex(point.shape):
        offset = np.zeros_like(point)
        offset[index] = step
        differences.append((function(point + offset) - function(point - offset)) / (2 * step))
    return np.array(differences).reshape(point.shape + np.shape(differences[0]))

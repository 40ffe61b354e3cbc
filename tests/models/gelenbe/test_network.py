from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv import Detector, InputError
from rnn_adv.models.gelenbe.embedding import Embedding
from rnn_adv.models.gelenbe.network import Layer, RandomNeuralNetwork
from rnn_adv.models.gelenbe.packed import PackedNetwork
from rnn_adv.models.gelenbe.passes import BLOCK, CACHED_ROWS
from rnn_adv.training.gradients import Backpropagation
from rnn_adv.training.losses import compute_cross_entropy, compute_squared_error
from rnn_adv.training.optimizers import OUTPUT_RATE, GelenbeDescent
from tests.support.networks import (
    compute_activations,
    compute_ratios,
    compute_steady_state,
    create_embedding,
    create_network,
    create_packed_network,
    estimate_gradient,
    sample_inputs,
    split_knots,
)

layer_sizes = st.lists(st.integers(1, 70), min_size=2, max_size=5).map(tuple)


@given(layer_sizes, st.sampled_from([1, 2, 5, 32]), st.integers(0, 99), st.integers(0, 130), st.sampled_from([0.1, 1]))
def test_kernels_compute_equations_8_to_10(sizes, max_knot_count, seed, row_count, density):
    rng, embedding = np.random.default_rng(seed), create_embedding(sizes[0], max_knot_count, seed)
    network = create_network(sizes, seed, embedding=embedding)
    x = sample_inputs(rng, embedding, row_count) * (rng.random((row_count, sizes[0])) < density)
    np.testing.assert_allclose(network.compute_excitation(x), compute_steady_state(network, x), rtol=1e-4)


def test_a_linear_input_equals_two_knots_with_zero_weights_at_the_first():
    linear, x = create_network((20, 9, 3), 0), np.random.default_rng(0).random((50, 20))
    first = linear.layers[0]
    padded = {name: np.insert(getattr(first, name), np.arange(20), 0, axis=0) for name in ("excite", "inhibit")}
    layers, embedding = (replace(first, **padded), linear.layers[1]), Embedding.from_knots([np.arange(2)] * 20)
    assert np.array_equal(RandomNeuralNetwork(layers, linear.temperature, embedding).logits(x), linear.logits(x))


def test_a_nan_input_gives_nan_logits():
    network = create_network((2, 3, 2), 0, embedding=Embedding.from_knots([np.array([0, 0.5, 1]), None]))
    assert np.isnan(network.logits(np.array([[np.nan, 0], [0, np.nan]]))).all()


def test_selected_classes_keep_their_logits():
    network, x = create_network((5, 6, 4), 0, embedding=create_embedding(5, 4, 0)), np.eye(5) / 2
    assert np.array_equal(network.select_classes([2, 0]).logits(x), network.logits(x)[:, [2, 0]])


def test_unpacking_keeps_every_ratio_of_outputs():
    packed, x = create_packed_network((9, 7, 5, 3), 0), np.random.default_rng(0).random((50, 9))
    factor = compute_steady_state(RandomNeuralNetwork.from_packed(packed, 1), x) / compute_ratios(
        packed.get_layers(), x
    )
    np.testing.assert_allclose(factor, factor[0, 0], rtol=1e-9)


@pytest.mark.parametrize("recipe", ["paper", "standard", "hardened"])
def test_a_saved_network_obeys_equations_4_to_7(recipe, train_frame, tmp_path):
    Detector.train(train_frame, recipe, epochs=2).save(tmp_path / "m")
    detector = Detector.load(tmp_path / "m")
    layers = detector.model.layers
    assert len(layers) >= 2
    assert all((part >= 0).all() for layer in layers for part in vars(layer).values())
    for sender, receiver in pairwise(layers):
        departure_probability = 1 - (receiver.excite + receiver.inhibit).sum(1) / sender.rate
        assert np.all((departure_probability > -1e-9) & (departure_probability <= 1))
    assert compute_steady_state(detector.model, detector.encode(train_frame)).max() <= 1


def simulate_excitation(network, x, events, seed):
    """Simulate every spike, and return the fraction of time for which each neuron's potential is positive."""
    rng, layers = np.random.default_rng(seed), network.layers
    rate = np.concatenate([layers[0].outflow, *(layer.rate for layer in layers)])
    drive = np.concatenate([x * layers[0].outflow, *(layer.drive for layer in layers)])
    damping = np.concatenate([0 * x, *(layer.damping for layer in layers)])
    count, ends = len(rate), np.cumsum([0, *network.sizes])
    weights = np.zeros((count, 2, count))
    for layer, a, b, c in zip(layers, ends, ends[1:], ends[2:], strict=False):
        weights[a:b, 0, b:c], weights[a:b, 1, b:c] = layer.excite, layer.inhibit
    routes = np.cumsum(weights.reshape(count, -1), 1) / rate[:, None]
    # One clock at the sum of all rates; a firing event of a neuron at zero potential is skipped.
    clocks = np.concatenate([drive, damping, rate])
    potential, excited_count = np.zeros(count, int), np.zeros(count)
    for event, draw in zip(rng.choice(3 * count, events, p=clocks / clocks.sum()), rng.random(events), strict=True):
        kind, neuron = divmod(event, count)
        if kind == 2 and potential[neuron]:
            potential[neuron] -= 1
            kind, neuron = divmod(np.searchsorted(routes[neuron], draw), count)  # kind 2: the spike leaves
        if kind < 2:
            potential[neuron] = max(potential[neuron] + (1, -1)[kind], 0)
        excited_count += potential > 0
    return excited_count / events


def test_spikes_converge_to_the_computed_q():
    network = RandomNeuralNetwork(
        (
            Layer(
                np.array([[0.9, 0.1], [0.2, 0.6]]),
                np.array([[0.1, 0.5], [0.7, 0.1]]),
                np.array([0.3, 0.4]),
                np.array([0.1, 0.3]),
                np.array([1.2, 1.5]),
            ),
            Layer(
                np.array([[0.7, 0.1], [0.1, 0.4]]),
                np.array([[0.1, 0.2], [0.6, 0.1]]),
                np.array([0.1, 0.0]),
                np.array([0.0, 0.2]),
                np.array([1.0, 0.6]),
            ),
        )
    )
    x = np.array([0.6, 0.3])
    simulated = simulate_excitation(network, x, 400_000, 0)
    np.testing.assert_allclose(simulated[:2], x, atol=0.015)
    np.testing.assert_allclose(simulated[-2:], network.compute_excitation(x[None])[0], atol=0.012)


@given(st.sampled_from([(5, 3), (12, 9, 4), (7, 33, 7, 6, 2)]), st.sampled_from([1, 2, 6]), st.integers(0, 999))
def test_the_input_jacobian_matches_finite_differences(sizes, max_knot_count, seed):
    embedding, step = create_embedding(sizes[0], max_knot_count, seed), 1e-9
    network = create_network(sizes, seed, embedding=embedding)
    x = sample_inputs(np.random.default_rng(seed), embedding, 1)[0].astype(float)
    # One-sided differences: upward, except at the last knot and where that would cross a knot.
    crosses_knot = [
        np.any((value < knots) & (knots < value + step)) for value, knots in zip(x, split_knots(embedding), strict=True)
    ]
    steps = np.where((x == 1) | crosses_knot, -step, step)
    logits = network.temperature * np.log(compute_steady_state(network, np.vstack([x, x + np.diag(steps)])))
    expected = (logits[1:] - logits[0]).T / steps
    np.testing.assert_allclose(network.jacobian(x[None])[0], expected, atol=1e-3 * np.abs(expected).max() + 1e-4)


@pytest.mark.parametrize(("density", "max_knot_count"), [(0.15, 1), (1.0, 1), (0.8, 5)])
@pytest.mark.parametrize("tolerance", [0.0, 0.4])
def test_weight_gradients_match_finite_differences(density, max_knot_count, tolerance):
    rng, embedding = np.random.default_rng(2), create_embedding(20, max_knot_count, 2)
    packed = create_packed_network((20, 5, 4, 3), 2, 0.7, embedding)
    x = sample_inputs(rng, embedding, 7) * (rng.random((7, 20)) < density)
    activations = compute_activations(embedding, x)
    targets, row_weights = np.array([0, 1, 2, -1, 0, -1, 2], np.int16), rng.random(7)

    def compute_loss(weights):
        flat = packed.weights.astype(float)
        flat[packed.weight_mask] = weights
        probabilities = compute_ratios(packed.get_layers(flat), activations) ** 3
        probabilities /= probabilities.sum(1, keepdims=True)
        target_probability = np.where(targets < 0, 1 - probabilities[:, 0], probabilities[np.arange(7), targets])
        return row_weights @ (
            (1 - target_probability**tolerance) / tolerance if tolerance else -np.log(target_probability)
        )

    backpropagate = Backpropagation(packed, lambda *arguments: compute_cross_entropy(*arguments[:-1], tolerance), 16)
    assert backpropagate(x, targets, 3.0, row_weights) == pytest.approx(
        compute_loss(packed.weights[packed.weight_mask]), rel=1e-4
    )
    expected = estimate_gradient(compute_loss, packed.weights[packed.weight_mask])
    np.testing.assert_allclose(backpropagate.gradient[packed.weight_mask], expected, atol=1e-4 * np.abs(expected).max())


def test_gelenbes_rule_includes_the_firing_rates():
    rng = np.random.default_rng(3)
    descent = GelenbeDescent(PackedNetwork((6, 9, 8, 3)), rng)
    for layer in descent.packed.get_layers():
        layer.excite[...] *= 2
        layer.inhibit[...] *= 8
    descent.set_rates()
    x, targets = rng.random((5, 6)).astype(np.float32), np.array([0, 1, 2, 1, 0], np.int16)
    weights = [np.stack(layer[:2]).astype(float) for layer in descent.packed.get_layers()]

    def compute_loss(weights):
        rates = [following.sum((0, 2)) for following in weights[1:]] + [OUTPUT_RATE]
        assert min(rate.min() for rate in rates[:-1]) > OUTPUT_RATE
        return (
            np.sum(
                (
                    compute_ratios([(*pair, 0, rate) for pair, rate in zip(weights, rates, strict=True)], x)
                    - np.eye(3)[targets]
                )
                ** 2
            )
            / 2
        )

    backpropagate = Backpropagation(descent.packed, compute_squared_error, 5)
    backpropagate(x, targets, 1.0, np.ones(5))
    descent.add_rate_terms(backpropagate.gradient)
    for depth, layer in enumerate(descent.packed.get_layers(backpropagate.gradient)):
        expected = estimate_gradient(
            lambda pair, index=depth: compute_loss([*weights[:index], pair, *weights[index + 1 :]]), weights[depth]
        )
        np.testing.assert_allclose(np.stack(layer[:2]), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("max_knot_count", [1, 4])
def test_a_rows_logits_depend_on_neither_its_batch_nor_the_thread_count(max_knot_count, monkeypatch):
    rng = np.random.default_rng(4)
    network = create_network((122, 64, 32, 5), 4, embedding=create_embedding(122, max_knot_count, 4))
    x = (rng.random((9000, 122)) * (rng.random((9000, 122)) < 0.1)).astype(np.float32)
    monkeypatch.setenv("RNN_ADV_THREADS", "1")
    expected = network.logits(x)
    monkeypatch.setenv("RNN_ADV_THREADS", "3")
    assert np.array_equal(expected, network.logits(x))
    among_dense_rows = np.vstack([np.ones((2, 122)), x[17:18], np.ones((4, 122))])
    assert np.array_equal(expected[17], network.logits(among_dense_rows)[2])


def test_an_invalid_gelenbe_network_is_refused():
    first, second = create_network((3, 2, 2), 0).layers
    with pytest.raises(InputError, match="non-negative"):
        RandomNeuralNetwork((Layer(**vars(first) | {"excite": -first.excite}), second))
    with pytest.raises(InputError, match="more than its firing rate"):
        RandomNeuralNetwork((Layer(**vars(first) | {"rate": first.rate / 2}), second))
    with pytest.raises(ValueError, match="3 inputs"):
        RandomNeuralNetwork((first, second)).logits(np.zeros((1, 4)))


@pytest.mark.parametrize(
    "knots", [[0, 0.5], [0.1, 1], [0, 0.6, 0.5, 1], [0, 1e-9, 1], [0, np.nan, 1], np.linspace(0, 1, 33)]
)
def test_invalid_knots_are_refused(knots):
    with pytest.raises(InputError, match="knots"):
        Embedding.from_knots([None, np.array(knots)])


@pytest.mark.parametrize("max_knot_count", [1, 4])
def test_a_batchs_weight_gradient_is_the_sum_over_its_rows(max_knot_count):
    """The batch has a dense chunk, a sparse one and a partial one."""
    rng, row_count = np.random.default_rng(0), 2 * CACHED_ROWS + 7
    packed = create_network((70, 40, 9, 3), 1, embedding=create_embedding(70, max_knot_count, 1)).packed
    densities = np.where(np.arange(row_count) < CACHED_ROWS, 1, 0.1)[:, None]
    x = (rng.random((row_count, 70)) * (rng.random((row_count, 70)) < densities)).astype(np.float32)
    targets, row_weights = rng.integers(0, 3, row_count).astype(np.int16), np.ones(row_count)
    backpropagate = Backpropagation(packed, compute_cross_entropy, row_count)
    expected = np.zeros(len(packed.weights))
    for row in range(row_count):
        backpropagate(x[row : row + 1], targets[row : row + 1], 2.0, row_weights)
        expected += backpropagate.gradient
    backpropagate(x, targets, 2.0, row_weights)
    assert np.count_nonzero(expected[: packed.layout[1, BLOCK]]) > 100
    np.testing.assert_allclose(backpropagate.gradient, expected, atol=1e-5 * np.abs(expected).max())

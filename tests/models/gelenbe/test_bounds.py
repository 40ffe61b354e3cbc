"""The bounds against enumeration and sampling, with values on, between and beyond the knots."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv.models.gelenbe import intervals
from rnn_adv.models.gelenbe.embedding import Embedding
from rnn_adv.models.gelenbe.intervals import IntervalBounds
from rnn_adv.models.gelenbe.network import Layer, RandomNeuralNetwork
from rnn_adv.models.protocols import Box
from rnn_adv.training.hardening import compute_bound_loss
from tests.support.networks import (
    compute_activations,
    compute_ratios,
    create_embedding,
    create_network,
    create_packed_network,
    estimate_gradient,
    sample_inputs,
    split_knots,
)

seeds, max_knot_counts = st.integers(0, 9999), st.sampled_from([1, 3, 6])


def sample_box(rng, embedding, row_count, budget, scale=1.0):
    low, start, high = np.sort([sample_inputs(rng, embedding, row_count) for _ in range(3)], 0)
    if scale < 1:
        low, high = (start + np.float32(scale) * (end - start) for end in (low, high))
    low, high = (np.where(rng.random(start.shape) < 0.85, end, start) for end in (low, high))
    return Box(start, low, high, rng.random(start.shape) < 0.7, np.full(row_count, budget))


def enumerate_vertices(box, embedding):
    """Return every point of a one-row box whose inputs lie at their start, an end or a knot, within the budget."""
    axes = [
        np.unique(np.clip([start, low, high, *knots], low, high))
        for start, low, high, knots in zip(box.start[0], box.low[0], box.high[0], split_knots(embedding), strict=True)
    ]
    points = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))
    return points[((points != box.start) & box.counted).sum(1) <= box.budget[0]]


def compute_scores(network, x):
    logits = network.logits(x)
    return logits[:, 1:].max(1) - logits[:, 0]


@given(seeds, max_knot_counts, st.integers(0, 6))
def test_first_layer_bounds_equal_the_enumerated_extremes(seed, max_knot_count, budget):
    embedding = create_embedding(6, max_knot_count, seed)
    packed = create_packed_network((6, 20), seed, embedding=embedding)
    box = sample_box(np.random.default_rng(seed), embedding, 1, budget)
    ratios = compute_ratios(packed.get_layers(), compute_activations(embedding, enumerate_vertices(box, embedding)))
    low, high = IntervalBounds(packed, box, is_proof=True).layers[0].ends[0, :, :20]
    assert np.all((low <= ratios.min(0)) & (ratios.max(0) <= high))
    np.testing.assert_allclose([low, high], [ratios.min(0), ratios.max(0)], rtol=1e-4)


@given(
    seeds,
    max_knot_counts,
    st.integers(0, 5),
    st.sampled_from([0, 1e-6, 0.03, 1, 1]),
    st.sampled_from([(), (9,), (33, 5), (4, 4, 4)]),
    st.sampled_from([1, 12]),
    st.sampled_from([0.3, 1.5, 6]),
)
def test_no_point_of_a_box_scores_below_its_bounds(seed, max_knot_count, budget, scale, hidden, round_count, sigma):
    rng, embedding = np.random.default_rng(seed), create_embedding(5, max_knot_count, seed)
    network = RandomNeuralNetwork.from_packed(create_packed_network((5, *hidden, 3), seed, sigma, embedding), 5.0)
    box = sample_box(rng, embedding, 1, budget, scale)
    vertices = enumerate_vertices(box, embedding)
    interior = np.clip(box.start + rng.random(vertices.shape) * (vertices - box.start), box.low, box.high)
    adjacent = np.nextafter(vertices.astype(np.float32), box.start)
    min_score = compute_scores(network, np.vstack([vertices, interior, adjacent])).min()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intervals, "PROOF_ROUNDS", round_count)  # a proof must hold even if the rounds stop early
        assert network.compute_lower_bound(box)[0] <= min_score
        for threshold in min_score + np.array([-1, 0, 1]) * rng.random():
            assert network.compute_tight_bound(box, threshold).score[0] <= min_score


def test_a_minimum_at_an_interior_knot_is_found():
    """The benign output is 0.1 at both ends and 0.4 at the knot, and the attack output is 0.2 throughout."""
    excite = np.array([[0.1, 0], [0.4, 0], [0.1, 0]])
    layer = Layer(excite, np.zeros((3, 2)), np.array([0, 0.2]), np.zeros(2), np.ones(2))
    network = RandomNeuralNetwork((layer,), 1.0, Embedding.from_knots([np.array([0, 0.25, 1])]))
    low, high = np.array([[0], [0.5], [0]]), np.array([[1], [1], [0.125]])
    box = Box(low, low, high, np.ones((3, 1), bool), np.ones(3, int))
    expected = np.log(0.2 / np.array([0.4, 0.3, 0.25]))
    np.testing.assert_allclose(network.compute_lower_bound(box), expected, atol=1e-4)
    np.testing.assert_allclose(network.compute_tight_bound(box, 0.0).score, expected, atol=1e-4)


@pytest.mark.parametrize("max_knot_count", [1, 6])
def test_the_relaxed_bound_is_much_tighter_on_small_boxes(max_knot_count):
    embedding = create_embedding(10, max_knot_count, 5)
    network = create_network((10, 30, 20, 3), 5, embedding=embedding)
    box = sample_box(np.random.default_rng(5), embedding, 1, 10, 0.01)
    score = compute_scores(network, box.start)[0]
    assert score - network.compute_tight_bound(box, score).score[0] < (score - network.compute_lower_bound(box)[0]) / 2


@pytest.mark.parametrize("max_knot_count", [1, 32])
def test_bounds_cover_float32_rounding(max_knot_count):
    embedding = create_embedding(50, max_knot_count, 0)
    network = create_network((50, 40, 30, 3), 0, embedding=embedding)
    x = sample_inputs(np.random.default_rng(0), embedding, 500)
    box, scores = Box(x, x, x, np.zeros(x.shape, bool), np.zeros(500, int)), compute_scores(network, x)
    exact = network.temperature * np.log(compute_ratios(network.packed.get_layers(), compute_activations(embedding, x)))
    assert np.any(exact[:, 1:].max(1) - exact[:, 0] > scores)  # so a bound on exact arithmetic would be wrong
    assert np.all(network.compute_lower_bound(box) <= scores)
    assert np.all(network.compute_tight_bound(box, float(np.median(scores))).score <= scores)


def test_branching_scores_select_the_input_with_an_interior_extreme():
    excite = np.array([[0.1, 0], [0.4, 0], [0.1, 0], [0.01, 0]])
    layer = Layer(excite, np.zeros((4, 2)), np.array([0, 0.2]), np.zeros(2), np.ones(2))
    network = RandomNeuralNetwork((layer,), 1.0, Embedding.from_knots([np.array([0, 0.75, 1]), None]))
    box = Box(np.zeros((1, 2)), np.zeros((1, 2)), np.ones((1, 2)), np.zeros((1, 2), bool), np.zeros(1, int))
    bound = network.compute_tight_bound(box, 0.0)
    np.testing.assert_allclose(bound.branching_scores, [[0.3, 0.01]], rtol=1e-3)
    assert np.all(bound.descent_direction > 0)


@pytest.mark.parametrize(("max_knot_count", "seed"), [(1, 7), (4, 1), (4, 2), (4, 3)])
def test_the_bound_loss_gradient_matches_finite_differences(max_knot_count, seed, monkeypatch):
    monkeypatch.setattr(intervals, "TRAINING_ROUNDS", 12)
    embedding = create_embedding(4, max_knot_count, seed)
    packed = create_packed_network((4, 5, 3, 3), seed, 0.8, embedding)
    box = sample_box(np.random.default_rng(seed), embedding, 1, 2)
    activations = compute_activations(embedding, enumerate_vertices(box, embedding))

    def compute_loss(weights):
        flat, points = packed.weights.astype(float), activations
        flat[packed.weight_mask] = weights
        for layer in packed.get_layers(flat):
            ratios = compute_ratios([layer], points)
            points = np.minimum(list(itertools.product(*zip(ratios.min(0), ratios.max(0), strict=True))), 1)
        odds = np.append(ratios[:, 0].max(), ratios[:, 1:].min(0)) ** 2
        return -np.log(odds[1:].sum() / odds.sum())

    gradient, weights = np.zeros_like(packed.weights), packed.weights[packed.weight_mask]
    loss = compute_bound_loss(packed, box, 2.0, np.ones(1), 0.0, gradient)
    assert loss == pytest.approx(compute_loss(weights), rel=1e-4)
    expected = estimate_gradient(compute_loss, weights)
    np.testing.assert_allclose(gradient[packed.weight_mask], expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("low", [-0.1, 0.6, np.nan])
def test_an_invalid_box_is_refused(low):
    box = Box(np.full((1, 1), 0.5), np.full((1, 1), low), np.ones((1, 1)), np.zeros((1, 1), bool), np.zeros(1, int))
    with pytest.raises(ValueError, match="low <= start <= high"):
        create_network((1, 2), 0).compute_lower_bound(box)

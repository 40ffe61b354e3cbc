import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv import FGSM, JSMA, LBFGS, PGD, CarliniWagner, DeepFool, Goal, InputError, Space
from rnn_adv.attacks import ATTACKS, GradientAttack, Status
from tests.support.networks import create_network
from tests.support.threat_cases import BlackBox, create_linear_model

GRADIENT_ATTACKS = {name: attack for name, attack in ATTACKS.items() if isinstance(attack, GradientAttack)}
every_attack = pytest.mark.parametrize("attack", GRADIENT_ATTACKS.values(), ids=GRADIENT_ATTACKS)


def create_evasion_goal(x, classes=2):
    return Goal.evasion(len(x), classes)


def test_jsma_takes_papernots_pair_and_not_the_two_largest_gradients():
    model, x = create_linear_model([[3, 2, 3], [2, -1, -1], [1, -1, -1]], [0, 99, 99]), np.zeros((1, 3))
    assert JSMA()(model, Space.around(x, budget=2), create_evasion_goal(x, 3)).x.tolist() == [[0, 0.5, 0.5]]


@given(st.integers(0, 999), st.integers(2, 40), st.sampled_from([0.5, -0.5]))
def test_jsmas_pair_is_the_best_by_enumeration(seed, width, theta):
    weights, x = np.random.default_rng(seed).normal(size=(width, 3)), np.full((1, width), 0.5)
    alpha, beta = np.sign(theta) * weights[:, 0], np.sign(theta) * weights[:, 1:].sum(1)
    pairs = [[p, q] for p, q in itertools.combinations(range(width), 2) if alpha[[p, q]].sum() > 0 > beta[[p, q]].sum()]
    expected = max(pairs, key=lambda pair: -alpha[pair].sum() * beta[pair].sum(), default=[])
    attempt = JSMA(theta=theta)(
        create_linear_model(weights, [0, 99, 99]), Space.around(x, budget=2), create_evasion_goal(x, 3)
    )
    assert np.flatnonzero(attempt.x[0] != 0.5).tolist() == expected


def test_jsma_on_probabilities_takes_the_two_largest_gradients_of_the_target():
    network, x = create_network((12, 8, 3), 0), np.random.default_rng(0).uniform(0, 0.4, (20, 12)).astype(np.float32)
    logits, jacobian = network.logits(x), network.jacobian(x)
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    gradient = jacobian[:, 0] - np.einsum("rc,rci->ri", shares, jacobian)
    attempt = JSMA(on="probabilities", steps=1)(network, Space.around(x), Goal.evasion(20, 3, threshold=-99))
    assert np.array_equal(np.sort(np.argsort(-gradient)[:, :2]), np.nonzero(attempt.x != x)[1].reshape(-1, 2))


def test_single_jsma_moves_both_ways():
    x = np.array([[0.5, 0.5, 0.5]])
    attempt = JSMA(pairwise=False)(
        create_linear_model([[0, 4], [0, -3], [0, 1]], [0, 2]), Space.around(x, budget=2), create_evasion_goal(x)
    )
    assert (attempt.x.tolist(), attempt.won.tolist()) == ([[0, 1, 0.5]], [True])


def test_pairwise_jsma_handles_5000_inputs():
    weights, x = np.random.default_rng(0).normal(size=(5000, 2)), np.zeros((40, 5000))
    assert JSMA()(create_linear_model(weights, [0, 5]), Space.around(x, budget=9), create_evasion_goal(x)).won.all()


@every_attack
@given(
    st.integers(0, 99), st.sampled_from([("l0", 0), ("l0", 1), ("l0", 3), ("l0", None), ("l2", 0.3), ("linf", 0.05)])
)
def test_attacks_respect_box_and_budget_and_report_the_true_status(attack, seed, budget):
    rng, network = np.random.default_rng(seed), create_network((10, 6, 3), seed)
    x = rng.random((12, 10)).astype(np.float32)
    low, high = x * (rng.random(x.shape) < 0.3), np.where(rng.random(x.shape) < 0.3, x, 1)
    original, goal = x.copy(), Goal.target(rng.integers(0, 3, 12), 3)
    attempt = attack(network, Space.around(x, *budget, low, high), goal)
    assert np.array_equal(x, original)
    assert np.all((low <= attempt.x) & (attempt.x <= high))
    distance = np.linalg.norm(attempt.x - x, {"l0": 0, "l2": 2, "linf": np.inf}[budget[0]], 1)
    assert budget[1] is None or distance.max() <= budget[1] + 1e-6
    assert np.array_equal(attempt.won, goal.is_met(network.logits(attempt.x).argmax(1)))


@pytest.mark.parametrize("attack", [DeepFool(), CarliniWagner(), LBFGS()], ids=lambda attack: type(attack).__name__)
@pytest.mark.parametrize("scale", [0.01, 1, 300])
def test_minimal_attacks_come_within_5_per_cent_of_the_closed_form(attack, scale):
    rng = np.random.default_rng(1)
    normal, x = rng.normal(size=30), rng.uniform(0.4, 0.6, (50, 30))
    bias = 0.02 * np.linalg.norm(normal) - (x @ normal).min()
    optimum = (x @ normal + bias) / np.linalg.norm(normal)
    attempt = attack(
        create_linear_model(np.c_[0 * normal, scale * normal], [0, scale * bias]),
        Space.around(x),
        create_evasion_goal(x),
    )
    assert attempt.won.all()
    assert np.all(np.linalg.norm(attempt.x - x, axis=1) <= 1.05 * optimum + 1e-4 / scale / np.linalg.norm(normal))


def test_deepfool_is_minimal_in_l_infinity_inside_a_box_and_among_classes():
    x, model = np.array([[0.5, 0.5, 0.0]]), create_linear_model([[0, 2], [0, -1], [0, 5]], [0, -0.2])
    assert np.abs(DeepFool()(model, Space.around(x, "linf", 1), create_evasion_goal(x)).x - x).max() == pytest.approx(
        0.1, rel=0.03
    )
    assert np.linalg.norm(DeepFool()(model, Space.around(x), create_evasion_goal(x)).x - x) == pytest.approx(
        0.3 / 5**0.5, rel=0.03
    )
    # Class 1 has the higher logit, and class 2 the nearer boundary.
    model = create_linear_model([[0, 1, 0], [0, 0, 20], [0, 0, 0]], [0, -0.8, -12])
    assert model.logits(DeepFool()(model, Space.around(x), Goal.any_wrong([0], 3)).x).argmax() == 2


def test_fgsm_is_the_sign_step():
    x = np.full((1, 3), 0.5)
    attempt = FGSM()(
        create_linear_model([[0, 4], [0, -3], [0, 0]], [0, 9]), Space.around(x, "linf", 0.125), create_evasion_goal(x)
    )
    assert (attempt.x.tolist(), attempt.status.tolist()) == ([[0.375, 0.625, 0.5]], [Status.OUT_OF_STEPS])


@pytest.mark.parametrize("attack", [*GRADIENT_ATTACKS.values(), PGD(step=0), JSMA(theta=0)], ids=repr)
def test_an_attack_without_a_feasible_step_stops_and_fails(attack):
    x, model, calls = np.full((4, 2), 0.25, np.float32), create_linear_model([[0, 1], [0, 1]], [0, 9]), []

    class CountingModel:
        capabilities = model.capabilities
        logits = model.logits

        def linearize(self, x):
            calls.append(len(x))
            return model.linearize(x)

    frozen = attack in GRADIENT_ATTACKS.values()
    attempt = attack(
        CountingModel(), Space.around(x, low=x, high=x) if frozen else Space.around(x), create_evasion_goal(x)
    )
    assert len(calls) <= 1
    assert not attempt.won.any()
    assert np.array_equal(attempt.x, x)
    assert not attack(model, Space.around(x), create_evasion_goal(x)).won.any()


@every_attack
def test_no_rows_and_no_gradients(attack):
    x = np.empty((0, 2))
    assert attack(create_linear_model(np.eye(2), [0, 0]), Space.around(x), create_evasion_goal(x)).x.shape == (0, 2)
    with pytest.raises(InputError, match="use the attack 'search'"):
        attack(BlackBox(lambda x: x), Space.around(x), create_evasion_goal(x))


@every_attack
def test_results_do_not_depend_on_the_thread_count(attack, monkeypatch):
    network, x = create_network((300, 8, 3), 0), np.random.default_rng(0).random((900, 300))
    results = []
    for threads in "12":
        monkeypatch.setenv("RNN_ADV_THREADS", threads)
        results.append(attack(network, Space.around(x, "l2", 2), Goal.target(np.arange(900) % 3, 3)).x)
    assert np.array_equal(*results)


def test_another_attack_class_or_a_nan_is_no_evasion():
    margin, _ = Goal.evasion(3, 3).compute_margin(np.array([[0, 1, 5], [np.nan, -1, -1], [2, 1, 0]]), np.arange(3))
    assert (margin > 0).tolist() == [False, False, True]

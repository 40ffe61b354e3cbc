from dataclasses import replace

import numpy as np
import pytest

from rnn_adv import Detector, Threat
from rnn_adv.training import fitting
from rnn_adv.training.hardening import compute_threat_box
from rnn_adv.training.recipes import recipe_for
from rnn_adv.training.splits import select_held_out
from rnn_adv.training.swarm_training import Fitness
from rnn_adv.training.swarms import SWARMS

FUNCTIONS = {
    "sphere": lambda x: np.sum(x**2, 1),
    "rastrigin": lambda x: np.sum(x**2 + 10 - 10 * np.cos(2 * np.pi * x), 1),
    "rosenbrock": lambda x: np.sum(100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2, 1),
}


@pytest.mark.parametrize("optimizer", SWARMS)
@pytest.mark.parametrize(("name", "size"), [("sphere", 10), ("rastrigin", 3), ("rosenbrock", 2)])
def test_swarms_find_known_optima(optimizer, name, size):
    rng = np.random.default_rng(0)
    swarm = SWARMS[optimizer](rng.uniform(-5, 5, (40, size)), -5, 5, rng)
    swarm.evaluate_population(costs := lambda x: FUNCTIONS[name](x - 1.5))
    for _ in range(600):
        swarm.step(costs)
    assert swarm.costs.min() < 2e-3
    assert swarm.global_best == pytest.approx(1.5 + (name == "rosenbrock"), abs=0.1)


@pytest.mark.parametrize("objective", ["loss", "macro-f1"])
def test_a_populations_costs_are_those_of_its_networks(objective, standard, test_frame):
    from sklearn.metrics import f1_score, log_loss

    records, packed = standard.read(test_frame), standard.model.packed
    x, truth = standard.encoder.encode(records), records.get_class_codes(standard.classes)
    fitness = Fitness(packed, recipe_for("standard", optimizer="pso", objective=objective, temperature=2.0), x, truth)
    positions = np.log(packed.weights[packed.weight_mask]) + np.random.default_rng(0).normal(
        0, 0.3, (13, packed.weight_mask.sum())
    ).astype(np.float32)
    for position, cost in zip(positions, fitness(positions), strict=True):
        probabilities = fitness.build_network(position).compute_outputs(x).astype(float) ** 2
        probabilities /= probabilities.sum(1, keepdims=True)
        assert cost == pytest.approx(
            log_loss(truth, probabilities)
            if objective == "loss"
            else -f1_score(truth, probabilities.argmax(1), average="macro"),
            rel=1e-3,
        )


@pytest.mark.parametrize("optimizer", SWARMS)
def test_swarms_train_from_random_weights(optimizer, train_frame, new_frame):
    detector = Detector.train(train_frame, optimizer=optimizer, hidden=(16,), epochs=25, batch=256)
    assert detector.evaluate(new_frame)["binary_accuracy"] > 0.88


@pytest.mark.parametrize("optimizer", SWARMS)
@pytest.mark.parametrize("objective", ["macro-f1", "certified"])
def test_fine_tuning_never_worsens_its_held_out_objective(optimizer, objective, train_frame):
    first = Detector.train(train_frame, "standard", epochs=1, hidden=(8,), false_alarms=0.05)
    tuned = Detector.train(
        train_frame, start=first, optimizer=optimizer, objective=objective, epochs=2, evaluations=90, batch=128
    )
    records = first.read(train_frame)
    held_out = records[select_held_out(records.values, records.get_class_codes(first.classes), 0.1, 0)]
    box = compute_threat_box(held_out[held_out.is_attack], Threat.realistic(first.schema), first.encoder)
    before, after = (
        np.mean(d.model.compute_lower_bound(box) > d.threshold)
        if objective == "certified"
        else d.evaluate(held_out)["macro_f1"]
        for d in (first, tuned)
    )
    assert after > before or tuned.model is first.model


def test_fine_tuning_that_finds_nothing_keeps_the_network(hardened, train_frame):
    recipe = replace(
        recipe_for("standard", optimizer="abc"), epochs=1, evaluations=1, objective="accuracy", population=2, batch=4
    )
    results = [
        fitting.fit_scorer(hardened.read(train_frame), recipe, seed, hardened.scorer).scorer.model for seed in range(4)
    ]
    assert any(model is hardened.model for model in results)

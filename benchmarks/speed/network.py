"""Scoring and training."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch

from benchmarks import peers
from benchmarks.speed import inputs
from benchmarks.speed.timing import compare_speed, describe_peer
from rnn_adv.models.gelenbe.packed import PackedNetwork
from rnn_adv.training.fitting import fit_inputs
from rnn_adv.training.optimizers import initialize_weights
from rnn_adv.training.recipes import recipe_for
from rnn_adv.training.swarm_training import Fitness
from rnn_adv.training.swarms import ParticleSwarm


def _load_training_rows():
    detector = inputs.train_standard_detector()
    records = detector.read(inputs.fetch_kdd_files()[0])
    return detector.model, detector.encode(records), records.get_class_codes(detector.classes)


def measure_score():
    network, x, _ = _load_training_rows()
    session = peers.create_onnx_session(network)

    def run_session(batch):
        return session.run(None, {"x": batch})[0]

    np.testing.assert_allclose(run_session(x[:999]), network.compute_excitation(x[:999]), rtol=1e-3, atol=1e-9)
    peer_runs = {
        describe_peer("onnxruntime", f"batch {n}"): partial(peers.map_batches, run_session, x, n)
        for n in (128, 256, 1024, 4096)
    }
    return compare_speed("score encoded rows", len(x), lambda: network.compute_excitation(x), peer_runs)


def measure_train():
    network, x, targets = _load_training_rows()
    tensors, epochs = (torch.from_numpy(x), torch.from_numpy(targets.astype(np.int64))), 3

    def train_with_torch(batch):
        module = peers.TorchNetwork(peers.stack_weights(network), network.temperature, uses_log_weights=True)
        optimizer = torch.optim.Adam(module.parameters(), 0.01, fused=True)
        for rows in (rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(batch)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(tensors[0][rows]), tensors[1][rows]).backward()
            optimizer.step()

    recipe = recipe_for("standard", epochs=epochs, held_out=0.0)
    peer_runs = {
        describe_peer("torch", f"fused Adam, batch {n}"): partial(train_with_torch, n) for n in (256, 1024, 4096)
    }
    return compare_speed(
        "train with Adam (ours: batch 256)", epochs * len(x), lambda: fit_inputs(x, targets, 5, recipe, 0), peer_runs
    )


def measure_swarm():
    from pyswarms.single import GlobalBestPSO  # it starts a log file as it is imported

    network, x, targets = _load_training_rows()
    recipe, template, rng, steps = (
        recipe_for("standard", optimizer="pso"),
        PackedNetwork(network.sizes),
        np.random.default_rng(0),
        20,
    )
    x, targets = x[: recipe.batch], targets[: recipe.batch]
    start = np.log(
        [
            initialize_weights(PackedNetwork(network.sizes), rng).weights[template.weight_mask]
            for _ in range(recipe.population)
        ]
    )
    shapes = [(count + 1, 2 * neurons) for count, neurons in pairwise(network.sizes)]

    def compute_numpy_costs(positions):
        costs = []
        for weights in np.exp(positions.astype(np.float32)):
            parts = np.split(weights, np.cumsum([rows * columns for rows, columns in shapes])[:-1])
            layers = [(block[:-1], block[-1]) for block in map(np.reshape, parts, shapes, strict=False)]
            costs.append(peers.compute_cross_entropy(peers.NumpyNetwork(layers, recipe.temperature).logits(x), targets))
        return np.array(costs)

    def run_pyswarms():
        options = {
            "c1": ParticleSwarm.acceleration_limit,
            "c2": ParticleSwarm.acceleration_limit,
            "w": ParticleSwarm.inertia,
        }
        optimizer = GlobalBestPSO(*start.shape, options, velocity_clamp=(-2, 2), init_pos=start.astype(float))
        optimizer.optimize(compute_numpy_costs, steps, verbose=False)

    def run_swarm():
        particles, fitness = ParticleSwarm(start, -30, 30, rng), Fitness(template, recipe, x, targets)
        particles.evaluate_population(fitness)
        for _ in range(steps - 1):
            particles.step(fitness)

    np.testing.assert_allclose(compute_numpy_costs(start), Fitness(template, recipe, x, targets)(start), rtol=1e-3)
    peer_runs = {describe_peer("pyswarms", "NumPy forward pass"): run_pyswarms}
    return compare_speed(f"PSO evaluations of {len(x):,} rows", steps * len(start), run_swarm, peer_runs)

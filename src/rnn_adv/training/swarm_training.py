"""Training or fine-tuning of a network's log-weights with a swarm, for objectives that need no gradient."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_kernel
from rnn_adv.compute.threads import map_parallel, split_blocks
from rnn_adv.metrics import compute_class_metrics, compute_confusion_matrix, compute_threshold
from rnn_adv.models.gelenbe import passes
from rnn_adv.models.gelenbe.bounds import compute_interval_bound
from rnn_adv.models.gelenbe.packed import MIN_EXCITATION, PackedNetwork, allocate_aligned
from rnn_adv.models.protocols import Box
from rnn_adv.progress import report_progress
from rnn_adv.training.descent import TrainingHistory, TrainingSet, compute_accuracy
from rnn_adv.training.optimizers import initialize_weights
from rnn_adv.training.recipes import Recipe
from rnn_adv.training.swarms import SWARMS

_MAX_LOG_WEIGHT = 30.0
_FINE_TUNING_NOISE = 0.05  # standard deviation of the population's log-weights around the starting network
_MAX_VALIDATION_ROWS = 20_000


@dataclass
class Fitness:
    """Costs of whole populations on the rows `x`. A position holds the logarithm of every weight."""

    template: PackedNetwork
    recipe: Recipe
    x: Array
    targets: Array
    box: Box | None = None  # of the attack rows, for the objective `certified`
    evaluation_count: int = 0

    def _compute_weights(self, positions: Array) -> Array:
        weights = allocate_aligned(len(positions), len(self.template.weights))
        _pad_weights(np.exp(positions), self.template.weights, self.template.weight_spans, weights)
        return weights

    def build_network(self, position: Array) -> PackedNetwork:
        packed = PackedNetwork(self.template.sizes, self.template.embedding)
        packed.weights[:] = self._compute_weights(position[None])[0]
        return packed

    def compute_logits(self, positions: Array) -> Array:
        """Return logits of shape (member_count, class_count, row_count)."""
        q = np.empty((len(positions), len(self.x), self.template.sizes[-1]), np.float32)
        buffers = self.template.allocate_buffers(passes.CACHED_ROWS)
        for weights, out in zip(self._compute_weights(positions), q, strict=True):
            passes.compute_outputs(weights, *self.template.topology, self.x, *buffers, out)
        return np.float32(self.recipe.temperature) * np.log(np.maximum(q.transpose(0, 2, 1), MIN_EXCITATION, order="C"))

    def __call__(self, positions: Array) -> Array:
        self.evaluation_count += len(positions)
        blocks = split_blocks(len(positions), 10)
        return np.concatenate(map_parallel(lambda members: self._compute_costs(positions[members]), blocks))

    def _compute_costs(self, positions: Array) -> Array:
        logits = self.compute_logits(positions)
        if self.recipe.objective == "loss":
            classes = np.arange(logits.shape[1])[:, None]
            odds = np.exp(logits - logits.max(1, keepdims=True))
            target_odds = np.sum(odds * np.where(self.targets < 0, classes > 0, classes == self.targets), 1)
            return -np.log(target_odds / odds.sum(1) + 1e-30).mean(1, dtype=float)
        return -np.array([self._compute_metric(*member) for member in zip(positions, logits, strict=True)])

    def decide_classes(self, logits: Array) -> tuple[Array, float]:
        """Return one member's class codes and threshold, for `logits` of shape (class_count, row_count)."""
        scores, rate = logits[1:].max(0) - logits[0], self.recipe.false_alarms
        threshold = compute_threshold(scores[self.targets == 0], rate) if rate and not self.targets.all() else 0.0
        return np.where(scores > threshold, 1 + logits[1:].argmax(0), 0), threshold

    def _compute_metric(self, position: Array, logits: Array) -> float:
        predicted, threshold = self.decide_classes(logits)
        if self.box is not None:
            bounds = compute_interval_bound(self.build_network(position), self.recipe.temperature, self.box)
            return float(np.mean(bounds > threshold))
        if self.recipe.objective == "accuracy":
            return compute_accuracy(self.targets, predicted)
        truth = np.where(self.targets < 0, np.maximum(predicted, 1), self.targets)
        matrix = compute_confusion_matrix(truth, predicted, len(logits))
        metrics = compute_class_metrics(matrix, list(map(str, range(len(logits)))))
        return float(np.mean([row["f1"] for row in metrics.values() if row["records"]]))


@compile_kernel
def _pad_weights(values: Array, template: Array, spans: Array, out: Array) -> None:
    """Copy each row of `values` into the `spans` of a row of `out`, and `template` into the padding between them."""
    for member in range(len(values)):
        offset, end = 0, 0
        for start, stop in spans:
            source, target = values[member, offset : offset + stop - start], out[member, start:stop]
            for i in range(len(target)):
                target[i] = source[i]
            for i in range(end, start):
                out[member, i] = template[i]
            offset, end = offset + stop - start, stop
        for i in range(end, len(template)):
            out[member, i] = template[i]


def train_with_swarm(
    template: PackedNetwork, training_set: TrainingSet, recipe: Recipe, rng: np.random.Generator,
    compute_box: Callable[[Array], Box], *, is_fine_tuning: bool,
) -> tuple[PackedNetwork, TrainingHistory]:  # fmt: skip
    """Return the network, shaped like `template`, with the best held-out objective.

    With `is_fine_tuning` the search starts around the weights of `template`, and returns that object if none is better.
    """
    history, start_time = TrainingHistory(), time.perf_counter()

    def get_position(packed: PackedNetwork) -> Array:
        return np.log(np.maximum(packed.weights[template.weight_mask], math.exp(-_MAX_LOG_WEIGHT)))

    def create_fitness(rows: Array) -> Fitness:
        targets = training_set.targets[rows]
        box = compute_box(rows[targets != 0]) if recipe.objective == "certified" else None
        return Fitness(template, recipe, template.validate_inputs(training_set.encode_rows(rows)), targets, box)

    if is_fine_tuning:
        noise = rng.standard_normal((recipe.population, template.weight_mask.sum()), np.float32)
        noise[0] = 0
        population = get_position(template) + _FINE_TUNING_NOISE * noise
    else:
        population = np.array([get_position(initialize_weights(template, rng)) for _ in range(recipe.population)])
    swarm = SWARMS[recipe.optimizer](population, -_MAX_LOG_WEIGHT, _MAX_LOG_WEIGHT, rng)
    draw_rows = training_set.create_sampler(recipe, rng)
    validation_rows = training_set.held_out_rows if len(training_set.held_out_rows) else training_set.train_rows
    validation = create_fitness(rng.permutation(validation_rows)[:_MAX_VALIDATION_ROWS])
    best, best_cost = template, validation(population[:1])[0] if is_fine_tuning else math.inf
    for epoch in range(1, recipe.epochs + 1):
        fitness = create_fitness(draw_rows(recipe.batch))  # a new sample each epoch, so that none is overfitted
        swarm.evaluate_population(fitness)
        while fitness.evaluation_count < recipe.evaluations:
            swarm.step(fitness)
        position = swarm.global_best[None]
        predicted = validation.decide_classes(validation.compute_logits(position)[0])[0]
        history.record_epoch(
            float(validation(position)[0]), compute_accuracy(validation.targets, predicted), start_time
        )
        report_progress("Training", epoch, recipe.epochs)
        if history.loss[-1] < best_cost - 1e-6 or not (is_fine_tuning or history.best_epoch):
            best, best_cost, history.best_epoch = validation.build_network(position[0]), history.loss[-1], epoch
    return best, history

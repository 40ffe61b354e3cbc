"""The training loop for gradient methods."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.threads import split_blocks
from rnn_adv.models.gelenbe.packed import PackedNetwork
from rnn_adv.progress import report_progress
from rnn_adv.training.gradients import Backpropagation
from rnn_adv.training.losses import compute_cross_entropy, compute_squared_error
from rnn_adv.training.optimizers import GelenbeDescent, LogAdam
from rnn_adv.training.recipes import Recipe

CHUNK_CELLS = 1 << 20  # inputs encoded at a time
_CACHED_BATCHES = 3
_WARM_UP_FRACTION = 0.15
_MAX_VALIDATION_ROWS = 50_000
_FALLBACK_VALIDATION_ROWS = 5000  # training rows that evaluate an epoch if none are held out


@dataclass(frozen=True)
class TrainingSet:
    """Training data that is encoded on demand. Target -1 means any attack class."""

    encode_rows: Callable[[Array], Array]
    targets: Array
    train_rows: Array
    held_out_rows: Array
    attack_types: Array | None = None  # labels finer than classes, such as `smurf` within DoS

    def _group_rows(self, codes: Array) -> list[Array]:
        codes = codes[self.train_rows]
        return [self.train_rows[codes == code] for code in np.unique(codes)]

    def create_sampler(self, recipe: Recipe, rng: np.random.Generator) -> Callable[[int], Array]:
        """Return a function that draws training rows. Each class is drawn in shuffled passes over its rows."""
        groups = self._group_rows(self.targets)
        shares = np.array([len(rows) ** recipe.balance for rows in groups], float)
        if recipe.type_balance is not None and self.attack_types is not None:
            attack_share = shares @ [self.targets[rows[0]] != 0 for rows in groups] / shares.sum()
            groups = self._group_rows(np.where(self.targets == 0, -1, self.attack_types))
            is_attack = self.targets[[rows[0] for rows in groups]] != 0
            shares = np.array([len(rows) ** recipe.type_balance for rows in groups]) * is_attack
            shares = np.where(is_attack, attack_share * shares / max(shares.sum(), 1), 1 - attack_share)

        def draw_rows(row_count: int) -> Array:
            counts = np.diff(np.rint(np.cumsum(shares) / shares.sum() * row_count), prepend=0).astype(int)
            drawn = [np.resize(rng.permutation(rows), count) for rows, count in zip(groups, counts, strict=True)]
            return rng.permutation(np.concatenate(drawn))

        return draw_rows


@dataclass
class TrainingHistory:
    """Each epoch's results on the held-out rows."""

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    best_epoch: int = 0

    def record_epoch(self, loss: float, accuracy: float, start_time: float) -> None:
        self.loss.append(loss)
        self.accuracy.append(accuracy)
        self.seconds.append(time.perf_counter() - start_time)


class PlainObjective:
    """The recipe's loss on the training rows, with no further terms."""

    def __init__(self, packed: PackedNetwork, training_set: TrainingSet, recipe: Recipe) -> None:
        self.packed, self.training_set, self.recipe = packed, training_set, recipe
        self.loss = compute_squared_error if recipe.loss == "squared" else compute_cross_entropy
        self.backpropagate = Backpropagation(packed, self.loss, recipe.batch)

    def iterate_gradients(self, rows: Array, progress: float) -> Iterator[Array]:
        """Yield the gradient for each batch of `rows`, at the current weights. `progress` runs from 0 to 1."""
        recipe = self.recipe
        row_weights = np.full(recipe.batch, 1.0 if recipe.loss == "squared" else 1 / recipe.batch)
        for chunk in split_blocks(len(rows), _CACHED_BATCHES * recipe.batch):
            x = self.packed.validate_inputs(self.training_set.encode_rows(rows[chunk]))
            targets = self.training_set.targets.take(rows[chunk])
            for batch in split_blocks(len(x), recipe.batch):
                self.backpropagate(x[batch], targets[batch], recipe.temperature, row_weights)
                yield self.backpropagate.gradient

    def evaluate_rows(self, rows: Array) -> tuple[float, float]:
        """Return the mean loss and the accuracy on `rows`."""
        chunks = split_blocks(len(rows), max(1, CHUNK_CELLS // self.packed.sizes[0]))
        q = np.concatenate(
            [self.packed.compute_outputs(self.training_set.encode_rows(rows[chunk])) for chunk in chunks]
        )
        targets, predicted = self.training_set.targets[rows], q.argmax(1)
        loss = self.loss(q, targets, self.recipe.temperature, np.full(len(rows), 1 / len(rows)), np.empty_like(q), 0.0)
        return loss, compute_accuracy(targets, predicted)


def compute_accuracy(targets: Array, predicted: Array) -> float:
    """Return the fraction of correct class codes. Any attack class is correct for target -1."""
    return float(np.mean(np.where(targets < 0, predicted > 0, predicted == targets)))


def _compute_rate_factor(progress: float) -> float:
    """Return the one-cycle schedule: a linear warm-up, then cosine decay."""
    if progress < _WARM_UP_FRACTION:
        return progress / _WARM_UP_FRACTION
    return (1 + math.cos(math.pi * (progress - _WARM_UP_FRACTION) / (1 - _WARM_UP_FRACTION))) / 2


def count_epoch_rows(row_count: int, recipe: Recipe) -> int:
    """Return how many rows an epoch draws: `row_count`, or more if that would give too few steps."""
    return max(row_count, min(recipe.least_batches * recipe.batch, max(20 * recipe.batch, 20 * row_count)))


def run_gradient_descent(
    optimizer: GelenbeDescent | LogAdam, objective: PlainObjective, rng: np.random.Generator, task: str = "Training"
) -> TrainingHistory:
    """Train the network in place, reporting progress as `task`. Early stopping restores the best epoch's weights."""
    training_set, recipe, weights = objective.training_set, objective.recipe, optimizer.packed.weights
    history, start_time = TrainingHistory(), time.perf_counter()
    draw_rows = training_set.create_sampler(recipe, rng)
    epoch_size = count_epoch_rows(len(training_set.train_rows), recipe)
    chunk_size = max(1, CHUNK_CELLS // optimizer.packed.sizes[0] // recipe.batch) * recipe.batch
    validation_rows = rng.permutation(training_set.held_out_rows)[:_MAX_VALIDATION_ROWS]
    if not len(validation_rows):
        validation_rows = rng.permutation(training_set.train_rows)[:_FALLBACK_VALIDATION_ROWS]
    step_count, step = recipe.epochs * -(-epoch_size // recipe.batch), 0
    best_weights, best_loss = weights.copy(), math.inf
    for epoch in range(1, recipe.epochs + 1):
        rows = draw_rows(epoch_size)
        for chunk in split_blocks(epoch_size, chunk_size):
            for gradient in objective.iterate_gradients(rows[chunk], step / step_count):
                step += 1
                factor = _compute_rate_factor(step / step_count) if recipe.optimizer == "adam" else 1
                optimizer.step(gradient, recipe.rate * factor)
            report_progress(task, step - 1, step_count)  # the task ends only after the last evaluation
        history.record_epoch(*objective.evaluate_rows(validation_rows), start_time)
        if history.loss[-1] < best_loss or not recipe.patience:
            best_weights, best_loss, history.best_epoch = weights.copy(), history.loss[-1], epoch
        elif epoch - history.best_epoch >= recipe.patience:
            break
    report_progress(task, step_count, step_count)
    weights[:] = best_weights
    return history

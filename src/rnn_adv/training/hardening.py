"""Certified training: the loss on real records, plus synthetic negatives and the network's own interval bounds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.encoding import Encoder
from rnn_adv.models.gelenbe.intervals import IntervalBounds
from rnn_adv.models.gelenbe.packed import PackedNetwork
from rnn_adv.models.protocols import Box
from rnn_adv.schema import Records
from rnn_adv.schema.records import UNNAMED
from rnn_adv.threats.algebra import round_to_grid
from rnn_adv.threats.feasible_set import FeasibleSet
from rnn_adv.threats.threat import Threat
from rnn_adv.training import synthetic_negatives
from rnn_adv.training.descent import PlainObjective, TrainingSet
from rnn_adv.training.gradients import Backpropagation
from rnn_adv.training.losses import compute_cross_entropy
from rnn_adv.training.recipes import Recipe
from rnn_adv.training.synthetic_negatives import FAR, NEAR, SLIGHT, RecordCorrupter

_TOLERANCE = 0.4  # of the bound's loss, which then discounts attacks that lie within reach of normal traffic
_MIN_LOGIT_GRADIENT = 0.005
_POOL_CELLS = 1 << 21  # inputs of the attack records whose boxes are kept
_POOL_REFRESHES = 8
_WARM_UP_SHARE = 0.15  # of benign records, whose window counts are lowered as at the start of a log
_CONTROL_GAIN = 0.01  # how fast the weight of benign records follows the false-alarm rate


def restore_precision(records: Records) -> Records:
    """Return `records` in float64. Training keeps float32 values; threats need them back on their fields' grids."""
    values = records.values.astype(float)
    gridded = round_to_grid(values, records.schema.steps)
    values = np.where(gridded.astype(np.float32) == values.astype(np.float32), gridded, values)
    return replace(records, values=values, details=None)


def compute_threat_box(records: Records, threat: Threat, encoder: Encoder) -> Box:
    """Return, for each of `records`, a box of encoded inputs that holds everything `threat` allows."""
    records = restore_precision(records)
    if threat.encoded:
        records, encoder = encoder.flatten_records(records), encoder.flat_encoder
    return FeasibleSet.from_records(records, threat, encoder).encode_box()


def compute_bound_loss(
    packed: PackedNetwork, box: Box, temperature: float, row_weights: Array, tolerance: float, gradient: Array
) -> float:
    """Return the loss of classifying each box as an attack at its worst outputs, and add to `gradient`."""
    intervals = IntervalBounds(packed, box, is_proof=False)
    worst = intervals.get_worst_outputs()
    targets, output_gradient = np.full(len(worst), UNNAMED, np.int16), np.empty_like(worst)
    loss = compute_cross_entropy(worst, targets, temperature, row_weights, output_gradient, tolerance)
    # The gradient by the benign logit; rows that are certified by a wide margin skip the backward pass.
    output_gradient[output_gradient[:, 0] * worst[:, 0] < _MIN_LOGIT_GRADIENT * temperature * row_weights] = 0
    intervals.add_weight_gradient(output_gradient, gradient)
    return loss


@dataclass(frozen=True)
class _LossTerm:
    """The number of rows of one kind in each batch, and their total weight relative to the real rows."""

    row_count: int
    weight: float

    @classmethod
    def from_weight(cls, weight: float, batch_size: int, share: float) -> _LossTerm:
        return cls(math.ceil(share * batch_size) if weight else 0, weight)


def _get_row_weights(*terms: _LossTerm) -> Array:
    return np.concatenate([np.full(term.row_count, term.weight / max(term.row_count, 1)) for term in terms])


class HardenedObjective(PlainObjective):
    """`threat`, if given, replaces the recipe's sparse and realistic threats, and takes the weight of both."""

    def __init__(
        self, packed: PackedNetwork, training_set: TrainingSet, recipe: Recipe, records: Records, encoder: Encoder,
        threat: Threat | None, rng: np.random.Generator,
    ) -> None:  # fmt: skip
        super().__init__(packed, training_set, recipe)
        self.records, self.encoder, self.rng = records, encoder, rng
        schema, rows = records.schema, training_set.train_rows
        attack_rows, benign_rows = rows[training_set.targets[rows] != 0], rows[training_set.targets[rows] == 0]
        self.benign_pool = synthetic_negatives.oversample_rare_categories(records, benign_rows, recipe.rarity, rng)
        self.is_window_count = np.array([field.warms_up for field in schema.fields])[encoder.field_indices]
        outlier_levels = np.ones(len(schema.fields))
        if recipe.outlier_weight:
            outlier_levels = synthetic_negatives.compute_outlier_levels(records, encoder)
        self.corrupter = RecordCorrupter(encoder, outlier_levels, rng)

        # The sparse threat must leave most fields unchanged, or no detector could withstand it.
        self.sparse_budget = min(recipe.sparse_budget, int(np.sum(~schema.is_category)) // 8)
        threats = [(Threat.sparse(self.sparse_budget), recipe.sparse_weight)] if self.sparse_budget else []
        if threat:
            threats = [(threat, recipe.sparse_weight + recipe.realistic_weight)]
        elif schema.realistic is not None:
            threats.append((Threat.realistic(schema).check_schema(schema), recipe.realistic_weight))
        threats = [(threat, weight) for threat, weight in threats if weight and len(attack_rows)]
        self.threats = [threat for threat, _ in threats]
        if self.threats:
            self.draw_attacks = replace(training_set, train_rows=attack_rows).create_sampler(recipe, rng)

        self.near = _LossTerm.from_weight(recipe.contrast_weight, recipe.batch, 0.5)
        self.outliers = _LossTerm.from_weight(
            recipe.outlier_weight * bool(np.any(outlier_levels < 1)), recipe.batch, 0.125
        )
        self.far = _LossTerm.from_weight(recipe.far_weight, recipe.batch, 0.1)
        self.bounded = [_LossTerm.from_weight(weight, recipe.batch, recipe.bound_share) for _, weight in threats]
        negative_count = self.near.row_count + self.outliers.row_count
        self.backpropagate = Backpropagation(packed, compute_cross_entropy, recipe.batch + negative_count)
        self.box_pools: list[Box] = []
        self.refresh_count, self.benign_weight = 0, 1.0

    def iterate_gradients(self, rows: Array, progress: float) -> Iterator[Array]:
        self._refresh_pools(progress)
        recipe, corrupter, batch_count = self.recipe, self.corrupter, -(-len(rows) // self.recipe.batch)
        rows = np.resize(rows, batch_count * recipe.batch)
        x, targets = self.training_set.encode_rows(rows), self.training_set.targets[rows]
        if self.is_window_count.any():
            early = np.flatnonzero((targets == 0) & (self.rng.random(len(x)) < _WARM_UP_SHARE))
            factors = self.rng.uniform(-0.2, 1, (len(early), 1)).clip(0).astype(np.float32)
            x[np.ix_(early, self.is_window_count)] *= factors
        negatives = [
            corrupter.corrupt_rows(self._draw_benign(self.near.row_count * batch_count), NEAR, x),
            corrupter.add_outliers(self._draw_benign(self.outliers.row_count * batch_count)),
        ]
        if recipe.leniency:
            is_perturbed = (targets == 0) & (self.rng.random(len(x)) < recipe.leniency)
            x[is_perturbed] = corrupter.corrupt_rows(x[is_perturbed], SLIGHT, x)
        boxes = self._draw_boxes(x, batch_count, 0.01 + progress / recipe.ramp)
        inputs = _interleave_batches([x, *negatives], batch_count)
        row_weights = _get_row_weights(_LossTerm(recipe.batch, 1), self.near, self.outliers)
        box_weights, batch_targets = (
            _get_row_weights(*self.bounded, self.far),
            np.full(len(row_weights), UNNAMED, np.int16),
        )
        tolerance, backpropagate = _TOLERANCE * min(1, progress / recipe.ramp), self.backpropagate
        for index, real_targets in enumerate(targets.reshape(batch_count, -1)):
            is_benign = real_targets == 0
            batch_targets[: recipe.batch] = real_targets
            row_weights[: recipe.batch] = np.where(is_benign, self.benign_weight, 1) / recipe.batch
            backpropagate(inputs[index], batch_targets, recipe.temperature, row_weights)
            self._update_benign_weight(backpropagate.outputs[: recipe.batch][is_benign])
            if len(box_weights):
                compute_bound_loss(
                    self.packed, boxes[index], recipe.temperature, box_weights, tolerance, backpropagate.gradient
                )
            yield backpropagate.gradient

    def _refresh_pools(self, progress: float) -> None:
        if self.threats and progress * _POOL_REFRESHES >= self.refresh_count:
            pool_size = max(64, min(len(self.records), _POOL_CELLS // self.encoder.input_count))
            attacks = self.records[self.draw_attacks(pool_size)]
            self.box_pools = [compute_threat_box(attacks, threat, self.encoder) for threat in self.threats]
            self.refresh_count += 1

    def _draw_benign(self, row_count: int) -> Array:
        return self.training_set.encode_rows(self.benign_pool[self.rng.integers(0, len(self.benign_pool), row_count)])

    def _draw_boxes(self, donors: Array, batch_count: int, scale: float) -> Box:
        """Return boxes with a leading batch axis, at `scale` times their full extent."""
        parts = [
            pool[self.rng.integers(0, len(pool.start), term.row_count * batch_count)]
            for pool, term in zip(self.box_pools, self.bounded, strict=True)
        ]
        far = self.corrupter.corrupt_rows(self._draw_benign(self.far.row_count * batch_count), FAR, donors)
        is_numeric = np.broadcast_to(~self.encoder.schema.is_category[self.encoder.field_indices], far.shape)
        low, high = np.where(is_numeric, 0, far), np.where(is_numeric, 1, far)
        parts.append(Box(far, low, high, is_numeric, np.full(len(far), self.sparse_budget)))
        start, low, high, counted, budget = (
            _interleave_batches(arrays, batch_count)
            for arrays in zip(*(vars(part).values() for part in parts), strict=True)
        )
        if scale < 1:
            low, high = start + np.float32(scale) * (low - start), start + np.float32(scale) * (high - start)
        return Box(start, low, high, counted, budget)

    def _update_benign_weight(self, benign_outputs: Array) -> None:
        """Weight benign records so that the loss's own decision boundary has the recipe's false-alarm rate."""
        if len(benign_outputs) and self.recipe.false_alarms:
            excess = np.count_nonzero(benign_outputs.argmax(1)) / len(benign_outputs) / self.recipe.false_alarms - 1
            self.benign_weight = min(max(self.benign_weight * math.exp(_CONTROL_GAIN * min(excess, 10)), 0.05), 50)


def _interleave_batches(parts: Sequence[Array], batch_count: int) -> Array:
    """Split each of `parts` into `batch_count` batches, and concatenate the parts within each batch."""
    return np.concatenate([part.reshape(batch_count, len(part) // batch_count, *part.shape[1:]) for part in parts], 1)

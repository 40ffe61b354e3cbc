"""From labeled records to a scorer: split, encode, train, and set the threshold."""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.gather import gather_rows
from rnn_adv.encoding import Encoder
from rnn_adv.errors import InputError
from rnn_adv.files import PathLike
from rnn_adv.models.evaluation import evaluate_scorer
from rnn_adv.models.gelenbe.embedding import Embedding
from rnn_adv.models.gelenbe.network import RandomNeuralNetwork, check_sizes
from rnn_adv.models.gelenbe.packed import PackedNetwork
from rnn_adv.models.protocols import Box
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import ANOMALY, ANY_ATTACK, Records
from rnn_adv.schema.schema import MAX_CLASSES
from rnn_adv.text import format_percent
from rnn_adv.threats.threat import Threat, resolve_threat
from rnn_adv.training import thresholds
from rnn_adv.training.descent import PlainObjective, TrainingHistory, TrainingSet, run_gradient_descent
from rnn_adv.training.hardening import HardenedObjective, compute_threat_box
from rnn_adv.training.knots import fit_embedding
from rnn_adv.training.optimizers import GelenbeDescent, LogAdam
from rnn_adv.training.recipes import Recipe
from rnn_adv.training.splits import hash_rows, hash_training_records, select_held_out
from rnn_adv.training.swarm_training import train_with_swarm

log = logging.getLogger(__name__)

_MIN_CALIBRATION_RECORDS = 20
_MAX_SAMPLE_ROWS = 100_000
_NO_HARDENING: dict[str, Any] = {"contrast_weight": 0, "far_weight": 0, "sparse_weight": 0, "realistic_weight": 0}


@dataclass(frozen=True)
class FitResult:
    scorer: Scorer
    recipe: Recipe  # as trained, which may be without the hardening that was asked for
    history: TrainingHistory
    held_out: dict[str, Any] | None  # metrics on the held-out rows, and the threshold's `calibration`
    benign: Records  # a sample
    training_hashes: Array
    threat_name: str | None = None  # of the `threat` that was passed


def fit_scorer(
    records: Records, recipe: Recipe, seed: int = 0, start: Scorer | None = None, *,
    in_place: bool = False, threat: Threat | PathLike | None = None, task: str = "Training",
) -> FitResult:  # fmt: skip
    """Train a scorer on `records`, or fine-tune `start` with a swarm.

    `in_place` lets the records' category codes be rewritten, which saves a copy of them. `threat` is a `Threat`, a
    built-in name or a file; training then certifies attacks under it, in place of the recipe's two threats.
    Progress is reported as `task`.
    """
    if not len(records) or records.is_attack.all():
        raise InputError("training needs benign records, and there are none")
    rng = np.random.default_rng(seed)
    classes = start.classes if start else _select_classes(records)
    encoder = start.encoder if start else Encoder.fit(records, recipe.scaling, recipe.headroom)
    records = records.recode_categories(encoder.schema, in_place=in_place)
    targets = records.get_class_codes(classes)
    is_held_out = select_held_out(records.values, targets, recipe.held_out, seed)
    checked_threat = None if threat is None else _check_threat(threat, records, encoder, recipe)
    trainer = _Trainer(records, encoder, classes, targets, recipe, checked_threat, start.model if start else None)
    scorer, history, calibration = trainer.train_calibrated(is_held_out, rng, task)
    if calibration and recipe.is_hardened and not checked_threat and calibration.is_excessive(recipe.false_alarms):
        plain_recipe = replace(recipe, name="unhardened", **_NO_HARDENING)
        plain = replace(trainer, recipe=plain_recipe).train_calibrated(is_held_out, rng, "Training without hardening")
        if plain[2] and plain[2].rate < calibration.rate / 2:
            log.warning(
                "With only %d benign records, a hardened network would raise about %s false alarms, so this one is "
                "not hardened. Add benign records, or enforce hardening with --threat or --false-alarms.",
                np.sum(targets == 0),
                format_percent(calibration.rate),
            )
            (scorer, history, calibration), recipe = plain, plain_recipe
    if calibration and calibration.strict_miss_rate is not None:
        log.warning(
            "With only %d benign records, the default false-alarm rate would miss %s of the attacks, so the "
            "threshold allows about %s false alarms. Add benign records, or enforce a rate with --false-alarms.",
            np.sum(targets == 0),
            format_percent(calibration.strict_miss_rate),
            format_percent(calibration.rate),
        )
    metrics = evaluate_scorer(scorer, _sample_records(records, is_held_out, rng)) if is_held_out.any() else None
    if metrics and calibration and calibration.record_count:
        metrics["calibration"] = {
            "records": calibration.record_count,
            "folds": calibration.fold_count,
            "interval": calibration.compute_interval(),
        }
    benign, hashes = _sample_records(records, targets == 0, rng), hash_training_records(records)
    return FitResult(scorer, recipe, history, metrics, benign, hashes, checked_threat.name if checked_threat else None)


def fit_inputs(
    x: Array,
    targets: Array,
    classes: int,
    recipe: Recipe,
    seed: int,
    types: Array | None = None,
    embedding: Embedding | None = None,
) -> tuple[RandomNeuralNetwork, TrainingHistory]:
    """Train a network with `classes` outputs by plain gradient descent, on encoded inputs, by default all linear."""
    is_held_out = select_held_out(x, targets, recipe.held_out, seed) if recipe.held_out else np.zeros(len(x), bool)
    rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    training_set, rng = TrainingSet(partial(gather_rows, x), targets, *rows, types), np.random.default_rng(seed)
    packed = _create_network(embedding or Embedding.create_linear(x.shape[1]), recipe, classes)
    history = run_gradient_descent(
        _create_optimizer(packed, recipe, rng), PlainObjective(packed, training_set, recipe), rng
    )
    return _unpack_network(packed, recipe), history


@dataclass(frozen=True)
class _Trainer:
    """What stays the same between the final network and those of the cross-validation folds."""

    records: Records
    encoder: Encoder
    classes: tuple[str, ...]
    targets: Array
    recipe: Recipe
    threat: Threat | None
    start: RandomNeuralNetwork | None

    def train_calibrated(
        self, is_held_out: Array, rng: np.random.Generator, task: str
    ) -> tuple[Scorer, TrainingHistory, thresholds.Calibration | None]:
        scorer, history = self.train_scorer(is_held_out, rng, task)
        if not self.recipe.false_alarms:
            return scorer, history, None
        calibration = self.calibrate_threshold(scorer, is_held_out, self.recipe.false_alarms, rng)
        return replace(scorer, threshold=calibration.threshold), history, calibration

    def train_scorer(self, is_held_out: Array, rng: np.random.Generator, task: str) -> tuple[Scorer, TrainingHistory]:
        records, encoder, recipe = self.records, self.encoder, self.recipe
        rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        training_set = TrainingSet(
            lambda rows: encoder.encode_values(gather_rows(records.values, rows)), self.targets, *rows, records.labels
        )
        if self.start:
            packed = self.start.packed
        else:
            embedding = fit_embedding(encoder, records.values, training_set.train_rows, recipe.knots)
            packed = _create_network(embedding, recipe, len(self.classes))
        if recipe.is_swarm:
            network, history = self._run_swarm(packed, training_set, rng)
        else:
            optimizer = _create_optimizer(packed, recipe, rng)
            objective = (
                HardenedObjective(packed, training_set, recipe, records, encoder, self.threat, rng)
                if recipe.is_hardened
                else PlainObjective(packed, training_set, recipe)
            )
            history = run_gradient_descent(optimizer, objective, rng, task)
            network = _unpack_network(packed, recipe)
        # The model's schema lists every class that it can name.
        named_classes = (name for name in self.classes if name not in (ANY_ATTACK, ANOMALY))
        schema_classes = tuple(dict.fromkeys([*encoder.schema.classes, *named_classes]))[:MAX_CLASSES]
        return Scorer(
            replace(encoder, schema=replace(encoder.schema, classes=schema_classes)), network, self.classes
        ), history

    def _run_swarm(
        self, template: PackedNetwork, training_set: TrainingSet, rng: np.random.Generator
    ) -> tuple[RandomNeuralNetwork, TrainingHistory]:
        recipe, start = self.recipe, self.start
        if recipe.objective == "certified" and not self.targets.any():
            raise InputError("maximising certified detection needs attack records")

        def compute_box(rows: Array) -> Box:
            return compute_threat_box(
                self.records[rows], resolve_threat(self.threat, self.records.schema), self.encoder
            )

        recipe = replace(recipe, temperature=start.temperature) if start else recipe
        packed, history = train_with_swarm(template, training_set, recipe, rng, compute_box, is_fine_tuning=bool(start))
        if start and packed is start.packed:
            log.warning("The swarm found nothing better on the held-out rows, so the network is unchanged.")
            return start, history
        return _unpack_network(packed, recipe), history

    def calibrate_threshold(
        self, scorer: Scorer, is_held_out: Array, rate: float, rng: np.random.Generator
    ) -> thresholds.Calibration:
        """Set the threshold on held-out benign records or, if they are too few for `rate`, by cross-validation."""
        is_benign = self.targets == 0
        held_out_count = int(np.sum(is_benign & is_held_out))

        def score_benign(scorer: Scorer, is_selected: Array, rng: np.random.Generator) -> Array:
            return scorer.compute_scores(_sample_records(self.records, is_benign & is_selected, rng))

        needs_folds = self.recipe.folds > 1 and not self.start and held_out_count * rate < thresholds.MIN_EXCEEDANCES
        if needs_folds and (folds := self._assign_folds(rate, rng)):
            fold_rngs = rng.spawn(len(folds))

            def score_fold(index: int) -> tuple[Array, Array]:
                is_in_fold, fold_rng = folds[index], fold_rngs[index]
                fold_scorer = self.train_scorer(is_in_fold, fold_rng, f"Cross-validation fold {index + 1}")[0]
                return score_benign(fold_scorer, ~is_in_fold, fold_rng), score_benign(fold_scorer, is_in_fold, fold_rng)

            training_scores = score_benign(scorer, ~is_held_out, rng)
            scores = thresholds.estimate_unseen_scores(training_scores, score_fold, len(folds), rate)
            calibration = thresholds.calibrate_on_scores(scores, rate, len(folds))
            if self.recipe.false_alarm_cost and not is_benign.all():
                calibration = self._limit_missed_attacks(scorer, calibration, scores, self.recipe.false_alarm_cost, rng)
        elif held_out_count >= _MIN_CALIBRATION_RECORDS:
            calibration = thresholds.calibrate_on_scores(score_benign(scorer, is_held_out, rng), rate)
        else:  # training records support no interval
            in_sample = thresholds.calibrate_on_scores(score_benign(scorer, is_benign, rng), rate)
            calibration = thresholds.Calibration(in_sample.threshold, 0, 0)
        if (calibration.record_count + 1) * rate < 1:
            log.warning(
                "Only %d benign records set the threshold, too few to measure a false-alarm rate of %g; expect more.",
                calibration.record_count or is_benign.sum(),
                rate,
            )
        return calibration

    def _limit_missed_attacks(
        self, scorer: Scorer, calibration: thresholds.Calibration, scores: Array, cost: float, rng: np.random.Generator
    ) -> thresholds.Calibration:
        is_attack = self.targets != 0
        attack_scores = scorer.compute_scores(_sample_records(self.records, is_attack, rng))
        cost *= np.sum(~is_attack) / len(scores) * len(attack_scores) / is_attack.sum()  # both may be samples
        return thresholds.limit_missed_attacks(calibration, scores, attack_scores, cost)

    def _assign_folds(self, rate: float, rng: np.random.Generator) -> list[Array]:
        """Return a mask of benign records for each fold that `rate` needs; none if the records are too few to split.

        Equal records share a fold. Attack records are in no fold, so every network trains on all of them.
        """
        benign_rows, fold_count = np.flatnonzero(self.targets == 0), self.recipe.folds
        hashes, groups = np.unique(
            hash_rows(self.records.values[benign_rows], int(rng.integers(2**32))), return_inverse=True
        )
        if len(hashes) < max(_MIN_CALIBRATION_RECORDS, fold_count):
            return []
        folds = np.full(len(self.targets), -1)
        folds[benign_rows] = groups % fold_count
        required_count = math.ceil(thresholds.MIN_EXCEEDANCES / (rate * len(benign_rows) / fold_count))
        return [folds == index for index in range(min(required_count, fold_count))]


def _select_classes(records: Records) -> tuple[str, ...]:
    """Attacks of no named class train all attack outputs together, unless they are most of the attacks."""
    is_mostly_unnamed = 2 * np.sum(records.get_class_codes([ANY_ATTACK]) == 0) > records.is_attack.sum()
    named = tuple(name for name in records.classes if name != ANY_ATTACK or is_mostly_unnamed)
    if len(named) > MAX_CLASSES:
        raise InputError(f"the labels name {len(named):,} classes; the limit is {MAX_CLASSES}")
    return named if len(named) > 1 else (*named, ANOMALY)


def _check_threat(threat: Threat | PathLike, records: Records, encoder: Encoder, recipe: Recipe) -> Threat:
    """Resolve `threat`, and raise `InputError` if training with `recipe` on `records` would ignore it."""
    if not records.is_attack.any():
        raise InputError("--threat needs attack records to harden the detector on, and there are none")
    if not (recipe.sparse_weight or recipe.realistic_weight or recipe.objective == "certified"):
        raise InputError(f"--threat needs the recipe hardened or the objective certified, not the recipe {recipe.name}")
    resolved = resolve_threat(threat, records.schema)
    return resolved.check_schema(encoder.flat_encoder.schema if resolved.encoded else records.schema)


def _sample_records(records: Records, is_selected: Array, rng: np.random.Generator) -> Records:
    rows = np.flatnonzero(is_selected)
    return records[
        rows if len(rows) <= _MAX_SAMPLE_ROWS else np.sort(rng.choice(rows, _MAX_SAMPLE_ROWS, replace=False))
    ]


def _create_network(embedding: Embedding, recipe: Recipe, class_count: int) -> PackedNetwork:
    check_sizes((len(embedding.knots), *recipe.hidden, class_count))
    return PackedNetwork((len(embedding.knot_counts), *recipe.hidden, class_count), embedding)


def _create_optimizer(packed: PackedNetwork, recipe: Recipe, rng: np.random.Generator) -> GelenbeDescent | LogAdam:
    return GelenbeDescent(packed, rng) if recipe.optimizer == "gd" else LogAdam(packed, rng)


def _unpack_network(packed: PackedNetwork, recipe: Recipe) -> RandomNeuralNetwork:
    if not np.isfinite(packed.weights).all():
        raise InputError(f"training diverged at a learning rate of {recipe.rate:g}; try a smaller one")
    return RandomNeuralNetwork.from_packed(packed, recipe.temperature)

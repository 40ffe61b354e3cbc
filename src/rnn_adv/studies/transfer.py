"""Transferability: evasions are crafted on one model and tested on another."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier

from rnn_adv.adapters.wrapping import adapt_classifier
from rnn_adv.arrays import Array
from rnn_adv.attacks import PGD, Goal, Search
from rnn_adv.attacks.evaluator import AttackEvaluator
from rnn_adv.encoding import Encoder
from rnn_adv.metrics import compute_fraction
from rnn_adv.models.evaluation import evaluate_scorer
from rnn_adv.models.protocols import Capability
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import ANY_ATTACK, Records
from rnn_adv.studies.baselines import train_mlp
from rnn_adv.studies.data import sample_records
from rnn_adv.studies.depth import get_hidden_sizes
from rnn_adv.studies.runner import Run, Study
from rnn_adv.threats.feasible_set import FeasibleSet
from rnn_adv.threats.threat import Threat
from rnn_adv.training.fitting import fit_inputs, fit_scorer

SUBSTITUTE = "substitute"
CONFIDENCE = 5.0  # logits past the source's boundary: a record that barely crosses it rarely transfers
ATTACKED_ROWS, QUERIES = 600, 20_000


def _train_models(run: Run, train: Records) -> dict[str, Scorer]:
    """Train the models on the same encoded inputs, so that an unconstrained change means the same to each."""
    recipes = {
        f"Gelenbe, depth {depth}": run.build_recipe("standard", hidden=get_hidden_sizes(depth)) for depth in (1, 2, 4)
    }
    recipes["hardened"] = run.build_recipe("hardened")
    models = {
        name: fit_scorer(train, replace(recipe, scaling="log", headroom=0.0), run.seed).scorer
        for name, recipe in recipes.items()
    }
    encoder, classes, tree_count = (
        Encoder.fit(train, "log"),
        (train.schema.benign, ANY_ATTACK),
        run.limit_count(100) // 2,
    )
    x, targets = encoder.encode(train), train.is_attack.astype(int)
    estimators = {
        "MLP": train_mlp(x, targets, run.seed, run.source.tiny)[0],
        "random forest": RandomForestClassifier(tree_count, random_state=run.seed).fit(x, targets),
        "boosted trees": HistGradientBoostingClassifier(max_iter=2 * tree_count, random_state=run.seed).fit(x, targets),
    }
    return models | {
        name: Scorer(encoder, adapt_classifier(estimator), classes) for name, estimator in estimators.items()
    }


def _train_substitute(run: Run, target: Scorer, train: Records) -> Scorer:
    """Train a network only on whether `target` alerts, for training records and valid variations of them."""
    rng = np.random.default_rng(run.seed)
    queried = sample_records(train, run.limit_count(QUERIES // 2), run.seed).recode_categories(target.schema)
    feasible_set = FeasibleSet.from_records(queried, Threat.realistic(queried.schema), target.encoder)
    mixed = np.where(rng.random(queried.values.shape) < 0.5, rng.permutation(queried.values), queried.values)
    x = target.encoder.encode_values(np.vstack([queried.values, feasible_set.project(mixed)]))
    alerts = (target.decide_classes(target.model.logits(x))[1] != 0).astype(np.int16)
    return Scorer(
        target.encoder,
        fit_inputs(x, alerts, 2, run.build_recipe("standard"), run.seed)[0],
        (queried.schema.benign, ANY_ATTACK),
    )


def _craft_evasions(source: Scorer, records: Records, threat: Threat) -> Array:
    """Return encoded evasions of `source`. A record for which none is found is unchanged."""
    if threat.encoded:
        source, records = source.flat_scorer, source.encoder.flatten_records(records)
    goal = replace(Goal.evasion(len(records), len(source.classes), source.threshold), confidence=CONFIDENCE)
    evaluator = AttackEvaluator.from_records(source, records, threat, goal)
    has_gradients = Capability.GRADIENTS in source.capabilities
    result = evaluator.run_attack(PGD() if has_gradients else Search(effort=0))
    if has_gradients and len(remaining := np.flatnonzero(~result.won)):
        result.values[remaining] = evaluator[remaining].run_attack(Search(effort=0)).values
    return source.encoder.encode_values(result.values)


def _run_case(run: Run) -> dict[str, Any]:
    train, test = run.source.load_split()
    models, records = _train_models(run, train), sample_records(test[test.is_attack], run.limit_count(ATTACKED_ROWS), 0)
    substitutes = {name: _train_substitute(run, model, train) for name, model in models.items()}
    is_detected = {name: model.predict_codes(records) != 0 for name, model in models.items()}

    def measure_evasion(name: str, x: Array) -> float | None:
        return compute_fraction(
            np.sum(is_detected[name] & (models[name].decide_classes(models[name].model.logits(x))[1] == 0)),
            is_detected[name].sum(),
        )

    results: dict[str, Any] = {"clean": {}}
    for name, model in models.items():
        metrics = evaluate_scorer(model, test)
        results["clean"][name] = {key: metrics[key] for key in ("detection", "false_alarms")}
    for kind, threat in (("unconstrained", Threat.paper()), ("valid", Threat.realistic(train.schema))):
        crafted = {name: _craft_evasions(model, records, threat) for name, model in models.items()}
        results[kind] = {
            source: {target: measure_evasion(target, x) for target in models} for source, x in crafted.items()
        }
        results[kind][SUBSTITUTE] = {
            target: measure_evasion(target, _craft_evasions(substitutes[target], records, threat)) for target in models
        }
    return results


STUDY = Study(
    "transfer", _run_case, ("all",), {"confidence": CONFIDENCE, "attacked_records": ATTACKED_ROWS, "queries": QUERIES}
)

"""The paper's three scenarios, and stronger attacks, for one model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rnn_adv.adapters.wrapping import adapt_classifier
from rnn_adv.arrays import Array
from rnn_adv.attacks import JSMA, Attempt, Goal, Status
from rnn_adv.auditing.api import Audit, audit
from rnn_adv.auditing.summary import describe_changes
from rnn_adv.detector.detector import Detector
from rnn_adv.encoding import Encoder
from rnn_adv.metrics import compute_fraction, compute_metrics
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records
from rnn_adv.schema.records import concatenate_records
from rnn_adv.studies.baselines import train_mlp
from rnn_adv.studies.data import sample_records
from rnn_adv.studies.runner import Run
from rnn_adv.threats.space import Space
from rnn_adv.training.fitting import fit_inputs
from rnn_adv.training.knots import fit_embedding

THETA, BUDGET = 0.5, 9
# Each MLP gets the encoded inputs, held-out rows and class balance of the network recipe that it is compared with.
MLP_RECIPES = {"mlp": "paper", "mlp-standard": "standard"}
AUDIT_ATTACKS = ("fgsm", "jsma-single", "pgd", "search")
AUDITED_RECORDS = 1000
SETTINGS = {"theta": THETA, "budget": BUDGET, "audit_attacks": AUDIT_ATTACKS, "audited_records": AUDITED_RECORDS}
_CURVE_BUDGETS = (1, 2, 3, 5, 7, 9, 12)
_JSMA_VARIANTS = {"pairwise": JSMA(theta=THETA), "single": JSMA(theta=THETA, pairwise=False)}


def _train_scorer(run: Run, encoder: Encoder, x: Array, train: Records) -> tuple[Scorer, dict[str, Any]]:
    """Train the model of `run` on the inputs `x`, with the labels of `train`. Also return its learning curve."""
    recipe, targets = run.build_recipe(MLP_RECIPES.get(run.case, run.case)), train.get_class_codes(train.classes)
    model: Any
    if run.case in MLP_RECIPES:
        estimator, history = train_mlp(x, targets, run.seed, run.source.tiny, recipe, train.labels)
        model = adapt_classifier(estimator)
    else:
        embedding = fit_embedding(encoder, train.values, np.arange(len(train)), recipe.knots)
        model, history = fit_inputs(x, targets, len(train.classes), recipe, run.seed, train.labels, embedding=embedding)
    training = {"epochs": len(history.accuracy), "best_epoch": history.best_epoch, "curve": history.accuracy}
    return Scorer(encoder, model, train.classes), training


def run_jsma(scorer: Scorer, x: Array, truth: Array, variant: str = "pairwise", budget: int = BUDGET) -> Attempt:
    """Perturb attacks toward the benign class, and benign records toward the nearest attack class.

    `x` has shape (record_count, input_count), `truth` holds the class codes, and `budget` counts inputs.
    """
    blocks = np.array_split(x, 1 + len(x) // 4096)
    nearest_attack = 1 + np.concatenate([scorer.model.logits(block)[:, 1:].argmax(1) for block in blocks])
    goal = Goal.target(np.where(truth == 0, nearest_attack, 0), len(scorer.classes), scorer.threshold)
    return _JSMA_VARIANTS[variant](scorer.model, Space.around(x, budget=budget), goal)


@dataclass
class _Evaluation:
    """A model, and the test records in its encoding."""

    run: Run
    scorer: Scorer
    records: Records

    def __post_init__(self) -> None:
        self.classes = tuple(dict.fromkeys([*self.scorer.classes, *self.records.classes]))
        self.x, self.truth = self.scorer.encoder.encode(self.records), self.records.get_class_codes(self.classes)
        self.is_detected = (self.truth != 0) & (self.scorer.predict_codes(self.records) != 0)
        self.attempt = run_jsma(self.scorer, self.x, self.truth)
        # The same attack records for every model and seed.
        sample_size = min(AUDITED_RECORDS, len(self.records) // 20)
        shuffled = np.random.default_rng(0).permutation(np.flatnonzero(self.truth))
        self.sample_rows = np.sort(shuffled[: self.run.limit_count(sample_size)])

    def measure_inputs(self, x: Array) -> dict[str, Any]:
        scores, predicted = self.scorer.decide_classes(self.scorer.model.logits(x))
        return compute_metrics(self.truth, predicted, scores, self.classes)

    def describe_jsma(self) -> dict[str, Any]:
        """Return what JSMA did to the attack records that the model detects."""
        encoder, is_evaded = self.scorer.encoder, self.is_detected & self.attempt.won
        changes = np.abs(self.attempt.x - self.x)[is_evaded]
        change_counts, statuses = np.count_nonzero(changes, 0), self.attempt.status[self.is_detected]
        norms = {
            "l0": np.count_nonzero(changes, 1),
            "l2": np.linalg.norm(changes, axis=1),
            "linf": changes.max(1, initial=0),
        }
        rows = self.sample_rows[self.is_detected[self.sample_rows]]

        def measure_evasion(variant: str, budget: int) -> float | None:
            if not len(rows):
                return None
            return float(run_jsma(self.scorer, self.x[rows], self.truth[rows], variant, budget).won.mean())

        is_one_hot = encoder.schema.is_category[encoder.field_indices]
        return {
            "evasion": compute_fraction(is_evaded.sum(), self.is_detected.sum()),
            "one_hot_changed": compute_fraction(changes[:, is_one_hot].any(1).sum(), len(changes)),
            "status": {status.name.lower(): int(np.sum(statuses == status)) for status in Status},
            "distances": {name: compute_fraction(values.sum(), len(values)) for name, values in norms.items()},
            "by_budget": {
                variant: {str(budget): measure_evasion(variant, budget) for budget in _CURVE_BUDGETS}
                for variant in _JSMA_VARIANTS
            },
            "features": [
                [encoder.flat_encoder.schema.names[index], float(change_counts[index] / len(changes))]
                for index in np.argsort(-change_counts, kind="stable")[:12]
                if change_counts[index]
            ],
            "examples": [
                self._describe_example(np.flatnonzero(is_evaded & (self.truth == code))[:1])
                for code in np.unique(self.truth[is_evaded])[:5]
            ],
        }

    def _describe_example(self, rows: Array) -> dict[str, Any]:
        original = self.scorer.encoder.flatten_records(self.records[rows])
        values = self.scorer.encoder.flat_encoder.decode(self.attempt.x[rows], original.values)
        class_name = self.classes[self.truth[rows[0]]]
        return {"row": int(original.rows[0]), "class": class_name, "changes": describe_changes(original, values, 0)}

    def _audit_rows(self, rows: Array, threat: str, time_limit: float) -> Audit:
        settings: dict[str, Any] = {"attacks": AUDIT_ATTACKS, "curve": False, "seed": self.run.seed}
        return audit(Detector(self.scorer), self._select_with_benign(rows), threat, time_limit=time_limit, **settings)

    def _select_with_benign(self, rows: Array) -> Records:
        """Return the attack records `rows`, followed by benign records for the search to imitate."""
        benign = sample_records(self.records[self.truth == 0], len(self.sample_rows), 0)
        return concatenate_records([self.records[rows], benign])

    def measure_paper_threat(self) -> dict[str, Any]:
        """Return the detection of the sample: clean, under the paper's JSMA, and under all attacks of its threat."""
        rows = self.sample_rows
        resisting_rows = rows[self.is_detected[rows] & ~self.attempt.won[rows]]
        evaded_count = 0
        if len(resisting_rows):
            evaded_count = self._audit_rows(resisting_rows, "paper", 0).results["verdicts"]["evaded"]
        return {
            "records": len(rows),
            "clean": float(self.is_detected[rows].mean()),
            "jsma": len(resisting_rows) / len(rows),
            "attacked": (len(resisting_rows) - evaded_count) / len(rows),
        }

    def measure_valid_threats(self) -> dict[str, Any]:
        """Return the empirical and the certified robust recall of the sample, under threats that keep records valid."""
        metrics = {}
        for threat in ("realistic", "sparse"):
            results = self._audit_rows(self.sample_rows, threat, len(self.sample_rows) / 200).results
            metrics[threat] = {
                "clean": results["attacked"][0],
                "attacked": results["attacked"][-1],
                "proved": results["proved"] and results["proved"][-1],
            }
        return metrics


def run_scenarios(run: Run) -> dict[str, Any]:
    """Run scenarios I, II and III. The `hardened` case trains on records, not on crafted inputs, so it omits II."""
    train, test = run.source.load_split()
    recipe, training, scenario_2 = run.build_recipe(MLP_RECIPES.get(run.case, run.case)), {}, {}
    if run.case == "hardened":
        first = _Evaluation(run, Detector.train(train, recipe, seed=run.seed).scorer, test)
    else:
        encoder = Encoder.fit(train, recipe.scaling, recipe.headroom)
        x = encoder.encode(train)
        scorer, training["I"] = _train_scorer(run, encoder, x, train)
        first = _Evaluation(run, scorer, test)
        x = run_jsma(scorer, x, train.get_class_codes(train.classes)).x
        scorer, training["II"] = _train_scorer(run, encoder, x, train)
        second = _Evaluation(run, scorer, test)
        scenario_2 = {
            "II": second.measure_inputs(first.attempt.x),
            "II afresh": second.measure_inputs(second.attempt.x),
            "II on clean records": second.measure_inputs(second.x),
        }
    return {
        "scenarios": {"I": first.measure_inputs(first.x), **scenario_2, "III": first.measure_inputs(first.attempt.x)},
        "training": training,
        "jsma": first.describe_jsma(),
        "paper_threat": first.measure_paper_threat(),
        "valid": first.measure_valid_threats(),
    }

"""The detector: a scorer, with training, detection and storage."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.detector import model_file
from rnn_adv.detector.explanations import compute_usual_values, explain_records, validate_usual_values
from rnn_adv.detector.predictions import predict_records
from rnn_adv.encoding import Encoder
from rnn_adv.errors import InputError
from rnn_adv.files import PathLike, commit_together
from rnn_adv.loading import training_data
from rnn_adv.loading.records import RecordLoader, load_records
from rnn_adv.loading.tables import Labels
from rnn_adv.models.evaluation import evaluate_scorer
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records, Schema
from rnn_adv.text import format_percent
from rnn_adv.training.splits import estimate_training_overlap

if TYPE_CHECKING:
    from rnn_adv.alerts.scoring import BehaviorModel
    from rnn_adv.behavior.baseline import Baseline
    from rnn_adv.threats.threat import Threat
    from rnn_adv.training.recipes import Recipe

log = logging.getLogger(__name__)

_NOTABLE_OVERLAP = 0.001  # hashes also match by chance, for a share of about 0.00003
SHIPPED = {"nsl-kdd": Path(__file__).parent.parent / "shipped" / "nsl-kdd.model"}


class Decision(NamedTuple):
    prediction: str
    score: float
    alert: bool


@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    """Wherever a method takes `data`, it may be a path, a list of paths, a Polars or pandas frame, or mappings."""

    scorer: Scorer
    training: dict[str, Any] = field(default_factory=dict)
    training_hashes: Array = field(default_factory=lambda: np.empty(0, np.uint32))  # hashes of training records
    behavior_scorers: Mapping[str, Scorer] = field(default_factory=dict)  # scorers of host aggregates, by entity
    baseline: Baseline | None = None  # the peers and domains that the site knows
    source_path: Path | None = None  # the file that it was loaded from

    @property
    def schema(self) -> Schema:
        return self.scorer.schema

    @property
    def encoder(self) -> Encoder:
        return self.scorer.encoder

    @property
    def model(self) -> Any:
        return self.scorer.model

    @property
    def classes(self) -> tuple[str, ...]:
        return self.scorer.classes

    @property
    def threshold(self) -> float:
        return self.scorer.threshold

    def __repr__(self) -> str:
        return f"Detector(schema={self.schema.name!r}, classes={self.classes}, threshold={self.threshold:.4g})"

    @classmethod
    def train(
        cls,
        data: Any,
        recipe: Recipe | str | None = None,
        *,
        schema: Schema | PathLike | None = None,
        label: str | None = None,
        benign_class: str | Sequence[str] | None = None,
        benign: bool = False,
        home_net: str | Sequence[str] | None = None,
        start: Detector | None = None,
        threat: Threat | PathLike | None = None,
        seed: int = 0,
        **changes: Any,
    ) -> Detector:
        """Train on labelled records or, with `benign`, on normal traffic alone.

        `recipe` is hardened (the default), standard, thorough or paper. `changes` replace its settings, such as
        `false_alarms`, `hidden`, `epochs` and `optimizer`. `threat` replaces the threats that hardening uses.
        `home_net` lists the site's networks in CIDR notation. A swarm can fine-tune the detector `start`.
        """
        from rnn_adv.detector.site import SiteLearner
        from rnn_adv.training.fitting import fit_scorer
        from rnn_adv.training.recipes import choose_recipe

        if home_net is not None and (not benign or start):
            raise InputError("--home-net applies only to a new model that is trained with --benign")
        chosen = choose_recipe(recipe, benign, start.training.get("recipe", {}) if start else None, **changes)
        site = SiteLearner.create(home_net) if benign and not start else None
        records = training_data.read(
            data,
            start.schema if start else schema,
            label=label,
            benign_class=benign_class,
            labelled=not benign,
            dtype=np.float32,
            observe_batch=site.observe_batch if site else None,
        )
        if benign:
            records = training_data.select_benign_records(site.complete_records(records) if site else records)
        elif len(records.classes) < 2:
            raise InputError("every record is benign; to learn from normal traffic alone, use --benign")
        result = fit_scorer(
            records,
            chosen,
            seed,
            start.scorer if start else None,
            in_place=not isinstance(data, Records),
            threat=threat,
        )
        training = {
            "recipe": asdict(result.recipe),
            "seed": seed,
            "threat": result.threat_name,
            "records": len(records),
            "history": {
                "loss": result.history.loss,
                "accuracy": result.history.accuracy,
                "best_epoch": result.history.best_epoch,
            },
            "held_out": result.held_out,
            "usual": compute_usual_values(result.benign),
        }
        if start:
            return replace(start, scorer=result.scorer, training=training, training_hashes=result.training_hashes)
        behavior_scorers, baseline = site.fit(seed) if site else ({}, None)
        return cls(result.scorer, training, result.training_hashes, behavior_scorers, baseline)

    @classmethod
    def load(cls, model: PathLike) -> Detector:
        """Load a model file with its baseline, or `nsl-kdd`, the detector that ships in the package."""
        path = Path(model if Path(model).is_file() else SHIPPED.get(str(model).lower(), model))
        stored, baseline = model_file.load_model(path), None
        if stored.behavior_scorers:
            from rnn_adv.behavior.baseline import get_baseline_path, load_baseline

            baseline = load_baseline(get_baseline_path(path)) if get_baseline_path(path).exists() else None
        return cls(stored.scorer, stored.training, stored.training_hashes, stored.behavior_scorers, baseline, path)

    @classmethod
    def wrap(
        cls,
        model: Any,
        data: Any,
        *,
        encoder: Encoder | None = None,
        schema: Schema | PathLike | None = None,
        label: str | None = None,
        benign_class: str | Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
        benign: Any = None,
        threshold: float | None = None,
        false_alarms: float | None = None,
    ) -> Detector:
        """Wrap a third-party `model`, or the file that holds one. See docs/python.md for the options.

        `data` provides the schema, and the records on which the wrapper must reproduce the model's own decisions.
        """
        from rnn_adv.adapters.wrapping import WrapOptions, wrap_model

        options = WrapOptions(
            encoder=encoder,
            schema=schema,
            label=label,
            benign_class=benign_class,
            classes=classes,
            benign=benign,
            threshold=threshold,
            false_alarms=false_alarms,
        )
        return cls(wrap_model(model, data, options)[0])

    def save(self, path: PathLike) -> None:
        """Write the model file and, if there is a baseline, `path`.baseline. Either both are replaced or neither."""
        with commit_together():
            model_file.save_model(path, self.scorer, self.training, self.training_hashes, self.behavior_scorers)
            if self.baseline is not None:
                from rnn_adv.behavior.baseline import get_baseline_path, save_baseline

                save_baseline(self.baseline, get_baseline_path(path))

    def get_behavior_model(self) -> BehaviorModel | None:
        """Return the model of host behavior, or None if this detector scores single records only."""
        if not self.behavior_scorers:
            return None
        if self.baseline is None:
            raise InputError(
                f"{self.source_path}.baseline is missing; it holds the site's known peers, and `train --benign` "
                "writes it beside the model. Copy it too, or use --all for flows alone"
            )
        from rnn_adv.alerts.scoring import BehaviorModel

        return BehaviorModel(self.behavior_scorers, self.baseline)

    def export(self, path: PathLike) -> None:
        """Write an ONNX file that includes the encoder."""
        from rnn_adv.detector.onnx_export import export_onnx

        export_onnx(self.scorer, path)

    @cached_property
    def usual_values(self) -> Array:
        """The raw values of a typical benign training record."""
        if "usual" not in self.training:
            raise InputError("only a detector that rnn-adv trained knows its usual values")
        return validate_usual_values(self.schema, self.training["usual"])

    def create_loader(self, labels: Labels = "ignored", label: str | None = None) -> RecordLoader:
        return RecordLoader(self.schema, labels, label, self.encoder)

    def read(self, data: Any, labels: Labels = "optional", label: str | None = None) -> Records:
        """Return `data` as records of this detector's schema. A record that cannot be read is an `InputError`."""
        return load_records(data, self.schema, labels, label, self.encoder)

    def encode(self, data: Any) -> Array:
        """Return the model's float32 inputs, of shape (record_count, input_count)."""
        return self.encoder.encode(self.read(data, "ignored"))

    def detect(self, data: Any, *, explain: bool = False) -> pl.DataFrame:
        """Return one row per record: `row`, `prediction`, `score` and `alert`; with `explain`, also `reasons`."""
        loader, parts = self.create_loader(), []
        for records in [data] if isinstance(data, Records) else loader.iterate_records(loader.read_batches(data)):
            parts.append(predict_records(self.scorer, records).cast({"prediction": pl.String}))
            if explain:
                recoded = records.recode_categories(self.scorer.select_scorer(records.schema).schema)
                parts[-1] = parts[-1].with_columns(explain_records(self.scorer, recoded, self.usual_values))
        return pl.concat(parts, how="diagonal")

    @cached_property
    def _category_codes(self) -> list[tuple[str, dict[str, int] | None]]:
        return [
            (f.name, {name: i for i, name in enumerate(f.categories)} if f.is_category else None)
            for f in self.schema.fields
        ]

    def detect_one(self, record: Mapping[str, Any]) -> Decision:
        """Like `detect` for one record. It is fast if the names and values are spelled as in the schema."""
        try:
            values = [record[name] if codes is None else codes[record[name]] for name, codes in self._category_codes]
            is_exact = math.isfinite(sum(values))
        except KeyError, TypeError:
            is_exact = False
        if not is_exact:
            return Decision(*self.detect(record).row(0)[1:4])
        scores, codes = self.scorer.decide_classes(
            self.scorer.compute_value_logits(self.schema, np.array([values], float))
        )
        return Decision(self.classes[codes[0]], float(scores[0]), bool(codes[0]))

    def evaluate(self, data: Any, label: str | None = None) -> dict[str, Any]:
        """Return accuracy, detection, false alarms, AUC, figures by class and the confusion matrix."""
        records = self.read(data, "required", label)
        is_comparable = len(self.training_hashes) and records.schema.names == self.schema.names
        overlap = (
            estimate_training_overlap(records.recode_categories(self.schema), self.training_hashes)
            if is_comparable
            else 0.0
        )
        if overlap >= _NOTABLE_OVERLAP:
            log.warning(
                "About %s of these records also occur in the training data, which inflates the figures.",
                format_percent(overlap),
            )
        return evaluate_scorer(self.scorer, records) | {"also_in_training": overlap}

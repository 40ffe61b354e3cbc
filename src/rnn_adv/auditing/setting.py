"""Resolves the arguments of `attack` and `audit`: models, records, threats and attacks."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rnn_adv.adapters.model_files import identify_model_file
from rnn_adv.adapters.wrapping import WrapOptions, wrap_model
from rnn_adv.arrays import Array
from rnn_adv.attacks import ATTACKS, Attack, GradientAttack, Search
from rnn_adv.attacks.base import require_gradients
from rnn_adv.datasets import SCHEMAS
from rnn_adv.detector.detector import SHIPPED, Detector
from rnn_adv.errors import InputError, build_unknown_name_error
from rnn_adv.files import PathLike
from rnn_adv.models.protocols import Capability
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records, Schema, normalize_name
from rnn_adv.schema.fields import normalize_category
from rnn_adv.schema.records import merge_names
from rnn_adv.threats.threat import Norm, Threat, resolve_threat

type AttackFunction = Callable[[Detector, pl.DataFrame, Threat], Any]
type AttackLike = str | Attack | AttackFunction

_MAX_EXAMPLES = 5000
_ATTACK_ALIASES = {"carliniwagner": "cw", "cwl2": "cw", "gradientfree": "search", "szegedy": "lbfgs"}


def load_own_detector(model: Any) -> Detector | None:
    """Return `model` if it is a `Detector` or names a model of rnn-adv, or None for a third-party model."""
    if isinstance(model, str | os.PathLike):
        is_shipped = not Path(model).is_file() and str(model).lower() in SHIPPED
        return Detector.load(model) if is_shipped or identify_model_file(model) == "rnn-adv" else None
    return model if isinstance(model, Detector) else None


def load_model_and_records(model: Any, data: Any, options: WrapOptions) -> tuple[Scorer, Records]:
    """Return a scorer for any `model`, and `data` as its records. `data` is read once where possible."""
    if (detector := load_own_detector(model)) is None:
        return wrap_model(model, data, options)
    if given := [name for name, value in vars(options).items() if value is not None and name != "label"]:
        raise InputError(f"{given[0]} applies only to third-party models; an rnn-adv detector has its own")
    return detector.scorer, detector.read(data, label=options.label)


@dataclass(frozen=True)
class Setting:
    """A scorer and records as `threat` sees them: under a threat on encoded inputs, with one field per input."""

    scorer: Scorer
    records: Records
    threat: Threat
    original_scorer: Scorer

    @classmethod
    def resolve(
        cls, scorer: Scorer, records: Records, threat: Threat | PathLike | None, budget: float | None, norm: Norm | None
    ) -> Setting:
        selected = scorer.select_scorer(records.schema)
        records = _add_declared_categories(records.recode_categories(selected.schema))
        chosen = resolve_threat(threat, records.schema, budget, norm)
        if chosen.encoded and selected is scorer:
            if Capability.RECORD_INPUT in scorer.capabilities and scorer.schema.is_category.any():
                raise InputError(
                    "this model takes records, not encoded inputs, so the nearest threat to 'paper' is 'sparse'"
                )
            selected, records = scorer.flat_scorer, scorer.encoder.flatten_records(records)
        return cls(selected, records, chosen.check_schema(records.schema), scorer)

    @property
    def is_independent(self) -> Array:
        """Per field: False if it is derived."""
        schema = self.records.schema
        return ~np.isin(schema.names, list(self.threat.parse_formulas(schema)))

    def sample_examples(self, is_example: Array, seed: int) -> Array:
        """Return the values of a sample of the marked records, for the search to imitate."""
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(is_example))[:_MAX_EXAMPLES]
        return np.array(self.records.values[rows], float)

    def build_table(self, records: Records, values: Array, extra_columns: Mapping[str, Any]) -> pl.DataFrame:
        """Return `row`, the fields with `values`, the label and `extra_columns`."""
        table, original = records.with_values(values).table(), self.original_scorer
        if records.schema.names != original.schema.names:  # one-hot columns: also name each group's largest
            for column in np.flatnonzero(original.schema.is_category):
                field, group = original.schema.fields[column], values[:, original.encoder.field_indices == column]
                table = table.with_columns(pl.Series(field.name, field.categories).gather(group.argmax(1)))
        row, *others = (
            pl.Series(get_extra_column_name(records.schema, name), column)
            for name, column in {"row": records.rows, **extra_columns}.items()
        )
        return pl.DataFrame([row, *table, *others])


def _add_declared_categories(records: Records) -> Records:
    """Append the categories of a built-in schema that training never saw, so that a threat can switch to them."""
    declared = SCHEMAS.get(records.schema.name)
    categories = {
        field.name: merge_names(field.categories, declared.fields_by_name[field.name].categories, normalize_category)[0]
        for field in records.schema.fields
        if declared and field.is_category and field.name in declared.fields_by_name
    }
    return records.recode_categories(records.schema.with_categories(categories))


def get_extra_column_name(schema: Schema, name: str) -> str:
    """Return the name of an output column beside the fields of `schema`; a field keeps its own name."""
    is_taken = normalize_name(name) in map(normalize_name, (*schema.names, *schema.label_columns))
    return f"{name}_of_attack" if is_taken else name


@dataclass(frozen=True)
class _FunctionAttack:
    """A user's function from a detector, a frame and a threat to changed records."""

    function: AttackFunction

    def propose_records(self, scorer: Scorer, records: Records, threat: Threat) -> Array:
        detector = Detector(scorer)
        if not len(records):
            return np.array(records.values, float)
        changed = self.function(detector, records.table(), threat)
        try:
            if changed is None:
                raise InputError("it returned None")
            proposals = detector.read(changed, "ignored").recode_categories(records.schema)
        except InputError as error:
            raise InputError(f"the attack must return a frame of records: {error}") from None
        if len(proposals) != len(records):
            raise InputError(f"the attack was given {len(records):,} records and returned {len(proposals):,}")
        sizes = [len(field.categories) if field.is_category else np.inf for field in records.schema.fields]
        return np.where(proposals.values < sizes, proposals.values, records.values)  # no threat allows a new category


def resolve_attack(method: AttackLike, scorer: Scorer) -> Attack:
    if isinstance(method, str):
        names = {normalize_name(name): name for name in ATTACKS} | _ATTACK_ALIASES
        if normalize_name(method) not in names:
            raise build_unknown_name_error("attack", method, ATTACKS)
        method = ATTACKS[names[normalize_name(method)]]
    if isinstance(method, GradientAttack):
        require_gradients(scorer.model, type(method).__name__)
    if isinstance(method, GradientAttack | Search):
        return method
    if not callable(method) or isinstance(method, type):
        raise InputError(f"an attack must be a name, an attack object such as PGD(), or a function, not {method!r}")
    return _FunctionAttack(method)


def number_duplicates(names: Iterable[str]) -> list[str]:
    """Return `names` with `-2`, `-3` and so on appended to repeated ones."""
    unique: list[str] = []
    for name in names:
        candidates = (name if number == 1 else f"{name}-{number}" for number in range(1, len(unique) + 2))
        unique.append(next(candidate for candidate in candidates if candidate not in unique))
    return unique


def resolve_attacks(methods: Iterable[AttackLike] | Mapping[str, AttackLike], scorer: Scorer) -> dict[str, Attack]:
    """Return `methods` by unique name."""
    if not isinstance(methods, Mapping):
        listed = [methods] if isinstance(methods, str) or callable(methods) else list(methods)
        names = (m if isinstance(m, str) else getattr(m, "__name__", type(m).__name__.lower()) for m in listed)
        methods = dict(zip(number_duplicates(names), listed, strict=True))
    return {str(name): resolve_attack(method, scorer) for name, method in methods.items()}

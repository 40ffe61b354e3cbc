"""The schema: fields, the rules between them, and how labels name classes."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError, build_unknown_name_error
from rnn_adv.schema.expressions import Term, parse_expression
from rnn_adv.schema.fields import Field, normalize_name

ANY_ATTACK = "Attack"  # the class of a record that is known only not to be benign
ANOMALY = "Anomaly"  # the one attack class of a detector that has seen no attacks
MAX_FIELDS = 10_000
MAX_CLASSES = 256
_GENERIC_LABELS = frozenset({"attack", "anomaly", "anomalous", "abnormal", "malicious", "intrusion"})
# What CICFlowMeter and other exporters write in place of a label.
_PLACEHOLDER_LABELS = frozenset({"needmanuallabel", "nolabel", "unlabeled", "unlabelled"})


@dataclass(frozen=True, kw_only=True)
class Schema:
    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    name: str
    fields: tuple[Field, ...]
    classes: tuple[str, ...] = ("Normal",)  # the benign class comes first
    label_columns: tuple[str, ...] = ("label",)  # the first one that a file has is used
    labels: dict[str, str] = field(default_factory=dict)  # other spellings and subtypes, with their class
    open_labels: bool = False  # whether an unlisted label is a new attack class, or an error
    undecided: tuple[str, ...] = ()  # labels that are neither benign nor attack; training and evaluation skip them
    layouts: tuple[tuple[str, ...], ...] = ()  # column orders of files without a header
    left_out: dict[str, str] = field(default_factory=dict)  # columns that are not features, with the reason
    pass_through: tuple[str, ...] = ()  # fields kept only because a wrapped model uses them; no attack changes them
    rules: tuple[str, ...] = ()
    derived: dict[str, str] = field(default_factory=dict)  # formulas, each using only fields computed before it
    realistic: dict[str, Any] | None = None  # the `realistic` threat, laid out like a threat file

    def __post_init__(self) -> None:
        if not 0 < len(self.fields) <= MAX_FIELDS:
            raise InputError(f"a schema needs 1 to {MAX_FIELDS:,} fields, not {len(self.fields):,}")
        if not 0 < len(self.classes) <= MAX_CLASSES:
            raise InputError(f"a schema needs 1 to {MAX_CLASSES} classes, not {len(self.classes):,}")
        if not self.label_columns:
            raise InputError("label_columns must name at least one column")
        for name in self.pass_through:
            if name not in self.fields_by_name:
                raise build_unknown_name_error("pass_through field", name, self.names)
        for name, count in (*Counter(self.names).items(), *Counter(self.classes).items()):
            if count > 1:
                raise InputError(f"the schema lists {name!r} twice")
        for label, name in self.labels.items():
            if name not in (*self.classes, ANY_ATTACK):
                raise build_unknown_name_error(f"class (of label {label!r})", name, self.classes)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields)

    @cached_property
    def fields_by_name(self) -> dict[str, Field]:
        return dict(zip(self.names, self.fields, strict=True))

    @cached_property
    def field_index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def is_category(self) -> Array:
        return np.array([field.is_category for field in self.fields])

    @cached_property
    def steps(self) -> Array:
        """Each field's grid spacing, with shape (field_count,). It is 1 for the codes of a category."""
        return np.array([1.0 if field.is_category else field.step for field in self.fields])

    @property
    def benign(self) -> str:
        return self.classes[0]

    def with_categories(self, categories: Mapping[str, tuple[str, ...]]) -> Schema:
        """Return this schema with the `categories` of the named fields replaced."""
        changed = {
            name: values for name, values in categories.items() if values != self.fields_by_name[name].categories
        }
        if not changed:
            return self
        fields = (
            replace(spec, categories=changed[spec.name]) if spec.name in changed else spec for spec in self.fields
        )
        return replace(self, fields=tuple(fields))

    @cached_property
    def _class_by_label(self) -> dict[str, str]:
        known = {**self.labels, **{name: name for name in self.classes}}
        return dict.fromkeys(_GENERIC_LABELS, ANY_ATTACK) | {normalize_label(label): known[label] for label in known}

    def resolve_class(self, label: str) -> str | None:
        """Return the class that `label` names, or None if it names none."""
        key = normalize_label(label)
        return self._class_by_label.get(key, label if self.open_labels and key else None)

    def is_undecided(self, label: str) -> bool:
        """Return whether `label` marks a record as neither benign nor attack."""
        key = normalize_label(label)
        is_placeholder = key in _PLACEHOLDER_LABELS and key not in self._class_by_label
        return is_placeholder or key in map(normalize_label, self.undecided)

    def parse_conditions(self, rules: tuple[str, ...]) -> dict[str, Term]:
        """Return the parsed term of each of `rules`, by its text."""
        return {rule: parse_expression(rule, self.fields_by_name, condition=True) for rule in rules}

    def parse_formulas(self, derived: Mapping[str, str]) -> dict[str, Term]:
        """Return the parsed term of each formula in `derived`, by field name, in evaluation order."""
        terms: dict[str, Term] = {}
        for name, text in derived.items():
            if name not in self.fields_by_name or self.fields_by_name[name].is_category:
                raise build_unknown_name_error(
                    "numeric field", name, (spec.name for spec in self.fields if not spec.is_category)
                )
            terms[name] = parse_expression(text, self.fields_by_name, condition=False)
            if undefined := sorted(terms[name].fields & (set(derived) - set(terms) | {name})):
                raise InputError(f"derived field {name!r} uses {undefined[0]!r}, which must be listed before it")
        return terms


def normalize_label(label: str) -> str:
    """Like `normalize_name`, but numbers keep their sign and decimal point, and `C++` differs from `C`."""
    try:
        return f"{float(label):g}"
    except ValueError:
        return normalize_name(label) + "".join(re.findall(r"[+#]", label))

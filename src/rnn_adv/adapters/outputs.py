"""Converts the outputs of a third-party model to logits, with the benign class first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError, build_unknown_name_error, format_names
from rnn_adv.schema import ANY_ATTACK, Schema
from rnn_adv.schema.schema import normalize_label

_BENIGN_LABELS = frozenset(map(normalize_label, ("benign", "normal", "0", "false")))


@dataclass(frozen=True)
class OutputMap:
    """A class's logit is the largest of its outputs' logits, so that the decision stays the model's.

    A single output is the probability or the logit of the second of two classes.
    """

    groups: Sequence[Sequence[int]]  # the outputs of each class, the benign class first
    are_probabilities: bool

    def expand_outputs(self, outputs: Array) -> Array:
        if outputs.shape[1] > 1:
            return outputs
        # A logit is split evenly, so that both classes have a gradient.
        return np.hstack([1 - outputs, outputs] if self.are_probabilities else [-outputs / 2, outputs / 2])

    def convert_outputs(self, outputs: Array) -> Array:
        """Return logits (row_count, class_count) for `outputs` (row_count, output_count)."""
        expanded = self.expand_outputs(outputs)
        merged = np.column_stack([expanded[:, group].max(1) for group in self.groups])
        return np.log(np.maximum(merged, 1e-300)) if self.are_probabilities else merged

    def pull_back_gradient(self, outputs: Array, logit_gradient: Array) -> Array:
        """Return the gradient with respect to `outputs`, given that with respect to their logits."""
        expanded = self.expand_outputs(outputs)
        gradient = np.zeros(expanded.shape)
        for code, group in enumerate(self.groups):
            gradient[np.arange(len(gradient)), np.take(group, expanded[:, group].argmax(1))] = logit_gradient[:, code]
        if self.are_probabilities:
            gradient /= np.maximum(expanded, 1e-30)
        if outputs.shape[1] > 1:
            return gradient
        return (gradient[:, 1:] - gradient[:, :1]) / (1 if self.are_probabilities else 2)


def looks_like_probabilities(outputs: Array) -> bool:
    is_in_unit_range = bool(np.all((outputs >= 0) & (outputs <= 1)))
    return is_in_unit_range and (outputs.shape[1] == 1 or bool(np.allclose(outputs.sum(1), 1, atol=1e-3)))


def _find_benign_outputs(names: Sequence[str], schema: Schema) -> list[int]:
    classes = [schema.resolve_class(name) for name in names]
    by_schema = [index for index, name in enumerate(classes) if name == schema.benign]
    by_spelling = [index for index, name in enumerate(names) if normalize_label(name) in _BENIGN_LABELS]
    if by_schema or by_spelling:
        return by_schema or by_spelling[:1]
    if len(names) == 2 and classes.count(ANY_ATTACK) == 1:
        return [1 - classes.index(ANY_ATTACK)]
    if all(name.lstrip("-").replace(".", "", 1).isdecimal() for name in names):
        return [0]
    raise InputError(f"which class of the model is benign? Name one of {format_names(names, 12)} with benign=")


def group_outputs(names: Sequence[str], schema: Schema, benign: Any) -> dict[str, list[int]]:
    """Return the outputs of each class of `schema`, the benign class first.

    `names` has one entry per output, and `benign` is one of them, or None to infer it.
    """
    keys = list(map(normalize_label, names))
    if benign is not None and normalize_label(str(benign)) not in keys:
        raise build_unknown_name_error("class of the model", str(benign), names)
    if benign is None:
        benign_outputs = _find_benign_outputs(names, schema)
    else:
        benign_outputs = [keys.index(normalize_label(str(benign)))]
    groups = {schema.benign: benign_outputs}
    for index, name in enumerate(names):
        if index not in benign_outputs:
            class_name = schema.resolve_class(name) or name
            is_unnamed = class_name == schema.benign or (len(names) == 2 and class_name not in schema.classes)
            groups.setdefault(ANY_ATTACK if is_unnamed else class_name, []).append(index)
    if len(groups) < 2:
        raise InputError(f"every class of the model is benign: {format_names(names)}")
    return groups

"""Maps records to decisions: encoder, model and threshold."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_kernel
from rnn_adv.compute.threads import map_parallel, split_blocks
from rnn_adv.encoding import Encoder
from rnn_adv.models.protocols import Capability
from rnn_adv.schema import Records, Schema

_BLOCK_CELLS = 1 << 18


@dataclass(frozen=True, eq=False)
class Scorer:
    """The score is the largest attack logit minus the benign logit. A score above `threshold` is an alert."""

    encoder: Encoder
    model: Any  # implements the protocols that its `capabilities` declare
    classes: tuple[str, ...]
    threshold: float = 0.0

    @property
    def schema(self) -> Schema:
        return self.encoder.schema

    @property
    def capabilities(self) -> Capability:
        return self.model.capabilities

    @cached_property
    def flat_scorer(self) -> Scorer:
        """The same model over records in which each one-hot input is a numeric field."""
        return replace(self, encoder=self.encoder.flat_encoder)

    def select_scorer(self, schema: Schema) -> Scorer:
        """Return `flat_scorer` if `schema` is the one-hot schema of this scorer, otherwise this scorer."""
        if schema.names != self.schema.names and schema.names == self.flat_scorer.schema.names:
            return self.flat_scorer
        return self

    def compute_logits(self, records: Records) -> Array:
        """Return logits of shape (record_count, class_count)."""
        scorer = self.select_scorer(records.schema)
        records = records.recode_categories(scorer.schema)
        return scorer.compute_value_logits(records.schema, records.values)

    def compute_value_logits(self, schema: Schema, values: Array) -> Array:
        """Return logits for raw `values` of shape (record_count, field_count).

        `schema` is this scorer's schema, optionally with further categories appended.
        """
        if not len(values):
            return np.empty((0, len(self.classes)))
        if Capability.RECORD_INPUT in self.capabilities:
            return self.model.record_logits(Records(schema, values, np.arange(1, len(values) + 1)))

        def score_block(rows: slice) -> Array:
            return self.model.logits(self.encoder.encode_values(values[rows]))

        blocks = split_blocks(len(values), max(64, _BLOCK_CELLS // self.encoder.input_count))
        parts = map_model_calls(self.model, score_block, blocks)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def decide_classes(self, logits: Array) -> tuple[Array, Array]:
        """Return scores, and class codes that are 0 unless the record alerts. A NaN score alerts."""
        return _decide_classes(np.ascontiguousarray(logits, float), float(self.threshold))

    def compute_scores(self, records: Records) -> Array:
        return self.decide_classes(self.compute_logits(records))[0]

    def predict_codes(self, records: Records) -> Array:
        return self.decide_classes(self.compute_logits(records))[1]


def map_model_calls[Item, Result](
    model: Any, function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Apply `function` to `items`, on several threads if `model` is thread-safe."""
    if Capability.THREAD_SAFE in model.capabilities:
        return map_parallel(function, items)
    return [function(item) for item in items]


@compile_kernel
def _decide_classes(logits: Array, threshold: float) -> tuple[Array, Array]:
    scores, codes = np.empty(len(logits)), np.empty(len(logits), np.int16)
    for row in range(len(logits)):
        best = 1
        for code in range(2, logits.shape[1]):
            if logits[row, code] > logits[row, best] or np.isnan(logits[row, code]):
                best = code
        scores[row] = logits[row, best] - logits[row, 0]
        codes[row] = 0 if scores[row] <= threshold else best
    return scores, codes

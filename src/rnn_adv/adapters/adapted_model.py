"""A third-party model behind the model protocols."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from rnn_adv.adapters.outputs import OutputMap
from rnn_adv.adapters.predictor import Predictor, call_model, to_output_matrix
from rnn_adv.arrays import Array
from rnn_adv.encoding import Encoder
from rnn_adv.errors import InputError
from rnn_adv.models.protocols import Capability, NotVerifiableError, Pullback, Solver
from rnn_adv.schema import Records
from rnn_adv.schema.schema import normalize_label

if TYPE_CHECKING:
    from rnn_adv.adapters.trees import TreeImport

_TIE_WIDTH = 1e-5  # logits; this close to the threshold, the model's own `predict` decides
_TIE_MARGIN = 1e-9


class DecisionMismatchError(InputError):
    """The model's outputs do not imply its own decisions."""


@dataclass(frozen=True, eq=False)
class AdaptedModel:
    predictor: Predictor
    output_map: OutputMap
    build_input: Callable[[Records], Any] | None = None  # None if the model takes encoded inputs
    input_range: tuple[Array, Array] | None = None  # the raw values at encoded 0 and 1, for a model of raw fields

    @cached_property
    def capabilities(self) -> Capability:
        predictor, takes_encoded = self.predictor, self.build_input is None or self.input_range is not None
        conditions = {
            Capability.ENCODED_INPUT: takes_encoded,
            Capability.RECORD_INPUT: self.build_input is not None,
            Capability.GRADIENTS: takes_encoded and predictor.linearize is not None,
            Capability.EXACT_SEARCH: predictor.estimator is not None and predictor.linearize is None,
            Capability.OWN_DECISIONS: predictor.predict_labels is not None,
            Capability.THREAD_SAFE: predictor.is_thread_safe,
        }
        return Capability(sum(flag.value for flag, holds in conditions.items() if holds))

    @property
    def own_threshold(self) -> float:
        """The score above which the model itself alerts."""
        return -self.predictor.threshold if self.output_map.groups[0][0] == 1 else self.predictor.threshold

    def prepare_input(self, encoder: Encoder, records: Records) -> Any:
        return encoder.encode(records) if self.build_input is None else self.build_input(records)

    def compute_outputs(self, inputs: Any) -> Array:
        return to_output_matrix(call_model(self.predictor.compute_outputs, inputs), len(inputs))

    def predict_alerts(self, inputs: Any) -> Array:
        """Return whether the model's own `predict` gives an attack class for each row."""
        assert self.predictor.predict_labels is not None
        labels = self.predictor.labels or range(sum(map(len, self.output_map.groups)))
        benign_keys = [normalize_label(str(labels[output])) for output in self.output_map.groups[0]]
        decisions = np.asarray(call_model(self.predictor.predict_labels, inputs)).reshape(len(inputs), -1)[:, 0]
        distinct, inverse = np.unique(decisions, return_inverse=True)
        return np.array([normalize_label(str(label)) not in benign_keys for label in distinct])[inverse]

    def compute_logits(self, build_rows: Callable[[Any], Any]) -> Array:
        """Return the logits of `build_rows(slice(None))`. Ties are resolved as the model's own `predict` does."""
        logits = self.output_map.convert_outputs(self.compute_outputs(build_rows(slice(None))))
        if self.predictor.predict_labels is None:
            return logits
        boundary = logits[:, 1:].max(1) - self.own_threshold
        if len(tied := np.flatnonzero(np.abs(boundary - logits[:, 0]) < _TIE_WIDTH)):
            logits[tied, 0] = np.where(
                self.predict_alerts(build_rows(tied)),
                np.minimum(logits[tied, 0], boundary[tied] - _TIE_MARGIN),
                np.maximum(logits[tied, 0], boundary[tied] + _TIE_MARGIN),
            )
        return logits

    def record_logits(self, records: Records) -> Array:
        build_input = self.build_input
        assert build_input is not None
        return self.compute_logits(lambda rows: build_input(records[rows]))

    def decode_inputs(self, x: Array) -> Array:
        if self.input_range is None:
            return x
        return self.input_range[0] + (self.input_range[1] - self.input_range[0]) * x

    def logits(self, x: Array) -> Array:
        if not len(x):
            return np.empty((0, len(self.output_map.groups)))
        return self.compute_logits(self.decode_inputs(x).__getitem__)

    def linearize(self, x: Array) -> tuple[Array, Pullback]:
        assert self.predictor.linearize is not None
        outputs, pull_back_outputs = self.predictor.linearize(self.decode_inputs(x))

        def pull_back(logit_gradient: Array) -> Array:
            gradient = pull_back_outputs(self.output_map.pull_back_gradient(outputs, logit_gradient))
            if self.input_range is None:
                return gradient
            return (gradient * (self.input_range[1] - self.input_range[0])).astype(np.float32)

        return self.output_map.convert_outputs(outputs), pull_back

    def check_decisions(self, encoder: Encoder, records: Records) -> None:
        if not len(records):
            return
        logits = self.compute_logits(lambda rows: self.prepare_input(encoder, records[rows]))
        alerts = ~(logits[:, 1:].max(1) - logits[:, 0] <= self.own_threshold)
        differing = np.flatnonzero(alerts != self.predict_alerts(self.prepare_input(encoder, records)))
        if len(differing):
            raise DecisionMismatchError(
                f"the model's predict disagrees with its scores on {len(differing):,} of {len(records):,} records "
                f"(first: row {records.rows[differing[0]]}), so it has a decision rule of its own. "
                "Pass its threshold=, or a function that returns its decisions"
            )

    @cached_property
    def tree_import(self) -> TreeImport:
        from rnn_adv.adapters.trees import TreeImport

        return TreeImport(self.predictor.estimator, self.output_map.are_probabilities, self.build_input is None)

    def create_solvers(
        self, encoder: Encoder, records: Records, threshold: float, seeks_alerts: bool
    ) -> Sequence[Solver]:
        benign_outputs = self.output_map.groups[0]
        if len(benign_outputs) > 1:
            raise NotVerifiableError("it has several benign classes")
        return self.tree_import.create_solvers(
            records, partial(self.prepare_input, encoder), self.compute_outputs, benign_outputs[0], threshold,
            seeks_alerts,
        )  # fmt: skip

"""Interval bounds of every neuron, layer by layer, with their gradients."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.products import LANES
from rnn_adv.models.gelenbe import extremes
from rnn_adv.models.gelenbe.embedding import Embedding
from rnn_adv.models.gelenbe.packed import PackedNetwork, allocate_aligned
from rnn_adv.models.protocols import Box

TRAINING_ROUNDS = 2
PROOF_ROUNDS = 12

_get_linear_embedding = lru_cache(maxsize=64)(Embedding.create_linear)


@dataclass(frozen=True)
class LayerBounds:
    """One layer's input box and the results of `compute_extremes` for it."""

    box: Box
    embedding: Embedding
    kernel_arguments: tuple[Array | tuple[Array, ...], ...]
    sections: Array  # shape (row_count, SECTION_COUNT, padded_width)

    @property
    def ends(self) -> Array:
        """The bounds on each ratio, of shape (row_count, 2, padded_width), not clipped at 1."""
        return self.sections[:, extremes.BOUND : extremes.BOUND + 2]


class IntervalBounds:
    """With `is_proof`, sound bounds on the float32 forward pass; otherwise, fast estimates from inside."""

    def __init__(self, packed: PackedNetwork, box: Box, *, is_proof: bool) -> None:
        self.packed = packed
        self.dtype: Any = np.float64 if is_proof else np.float32
        self.layers: list[LayerBounds] = []
        dtype, row_count, weights, embedding = self.dtype, len(box.start), packed.weights, packed.embedding
        if any(part.shape != (row_count, packed.sizes[0]) for part in (box.start, box.low, box.high, box.counted)):
            raise ValueError(f"the box must have {packed.sizes[0]} inputs in each row")
        points: list[Array] = [np.ascontiguousarray(part, dtype) for part in (box.start, box.low, box.high)]
        start, low, high = points
        counted, budget = np.ascontiguousarray(box.counted, bool), np.ascontiguousarray(box.budget, np.int64)
        if is_proof:
            if not np.all((low <= start) & (start <= high) & ((low >= 0) | (embedding.knot_counts > 1))):
                raise ValueError("the box must have low <= start <= high, and low >= 0 for linear inputs")
            weights = allocate_aligned(len(weights), dtype=dtype)
            weights[:] = packed.weights
        workspace = extremes.allocate_workspace(max(packed.sizes[:-1]), dtype)
        for block, neuron_count in zip(packed.get_blocks(weights), packed.sizes[1:], strict=True):
            width, box_arrays = block.shape[1] // 2, (start, low, high, counted, budget)
            table = embedding.float64_table if is_proof else embedding.table
            arguments = (block, embedding.offsets, table, box_arrays, workspace)
            out = allocate_aligned(row_count, extremes.SECTION_COUNT * width, dtype=dtype)
            extremes.compute_extremes(*arguments, PROOF_ROUNDS if is_proof else TRAINING_ROUNDS, is_proof, out)
            layer = LayerBounds(Box(*box_arrays), embedding, arguments, out.reshape(-1, extremes.SECTION_COUNT, width))
            self.layers.append(layer)
            if len(self.layers) < len(packed.layout):
                low, high = (np.minimum(layer.ends[:, side, :neuron_count], 1) for side in (0, 1))
                start, counted, embedding = (
                    (low + high) / 2,
                    np.zeros(low.shape, bool),
                    _get_linear_embedding(neuron_count),
                )

    def get_worst_outputs(self) -> Array:
        """Return the upper bound of the benign output and the lower bound of each attack output."""
        ends = self.layers[-1].ends
        worst = ends[:, 0, : self.packed.sizes[-1]].copy()
        worst[:, 0] = ends[:, 1, 0]
        return worst

    def add_weight_gradient(self, output_gradient: Array, weight_gradient: Array) -> None:
        """Backpropagate `output_gradient`, a derivative by the worst outputs, and add to `weight_gradient`."""
        self._backpropagate_gradient(output_gradient, weight_gradient)

    def compute_input_effects(self, output_gradient: Array) -> Array:
        """Estimate how much each input's interval lowers `output_gradient . worst_outputs`, by row and input."""
        low_gradient, high_gradient, effects = np.abs(self._backpropagate_gradient(output_gradient, None)).swapaxes(
            0, 1
        )
        box = self.layers[0].box
        return effects + low_gradient * (box.start - box.low) + high_gradient * (box.high - box.start)

    def _backpropagate_gradient(self, output_gradient: Array, weight_gradient: Array | None) -> Array:
        row_count, class_count = output_gradient.shape
        gradient = np.zeros((row_count, 3, self.layers[-1].ends.shape[2]), self.dtype)
        gradient[:, 0, 1:class_count], gradient[:, 1, 0] = output_gradient[:, 1:], output_gradient[:, 0]
        no_blocks = [np.empty((0, 0), self.dtype)] * len(self.layers)
        blocks = no_blocks if weight_gradient is None else self.packed.get_blocks(weight_gradient)
        for index, layer in reversed(list(enumerate(self.layers))):
            width = self.layers[index - 1].ends.shape[2] if index else self.packed.sizes[0]
            input_gradient = np.zeros((row_count if index or weight_gradient is None else 0, 3, width), self.dtype)
            flat = (part.reshape(row_count, part.shape[1] * part.shape[2]) for part in (layer.sections, gradient))
            lane_sums = np.zeros((layer.box.start.shape[1], 3 * LANES), self.dtype)
            extremes.backpropagate_extremes(*layer.kernel_arguments, *flat, blocks[index], input_gradient, lane_sums)
            gradient = input_gradient
            if index:
                gradient[:, :2] *= self.layers[index - 1].ends < 1
        return gradient

"""The gradient of a loss by a packed network's weights."""

from collections.abc import Callable

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.models.gelenbe import passes
from rnn_adv.models.gelenbe.packed import PackedNetwork, allocate_aligned, allocate_zeros

type Loss = Callable[[Array, Array, float, Array, Array, float], float]


class Backpropagation:
    """Buffers for batches of up to `row_count` rows. `gradient` and `outputs` hold the last batch's results."""

    def __init__(self, packed: PackedNetwork, loss: Loss, row_count: int) -> None:
        self.packed, self.loss = packed, loss
        self.buffers = packed.allocate_buffers(row_count)
        self.scratch = allocate_aligned(passes.CACHED_ROWS, packed.state_width)
        self.outputs, self.output_gradient = np.empty((2, row_count, packed.sizes[-1]), np.float32)
        self.transposed, self.gradient = allocate_zeros(packed.transposed_size), allocate_aligned(len(packed.weights))

    def __call__(self, x: Array, targets: Array, temperature: float, row_weights: Array) -> float:
        """Compute `gradient` for the batch `x`, of shape (row_count, input_count), and return its loss."""
        packed, output_gradient = self.packed, self.output_gradient[: len(x)]
        passes.compute_outputs(packed.weights, *packed.topology, x, *self.buffers, self.outputs)
        loss = self.loss(self.outputs, targets, temperature, row_weights, output_gradient, 0.0)
        passes.transpose_weights(packed.weights, packed.layout, self.transposed)
        self.gradient.view(np.uint8).fill(0)  # as bytes, NumPy calls memset
        passes.add_weight_gradient(
            self.transposed, packed.layout, x, *self.buffers, output_gradient, self.scratch, self.gradient
        )
        return loss

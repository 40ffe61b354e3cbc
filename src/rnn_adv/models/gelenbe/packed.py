"""A Gelenbe network in the layout of its kernels: one flat float32 vector of coefficients.

Each neuron is `N / D`, with `N = q @ excite + drive` and `D = q @ inhibit + rest`. `drive` is Gelenbe's Lambda,
and `rest` is the firing rate plus lambda. Layers are padded to whole vectors with neurons that stay at zero.
"""

import ctypes
import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.threads import map_parallel, split_blocks
from rnn_adv.models.gelenbe import passes
from rnn_adv.models.gelenbe.embedding import INVERSE_WIDTH, Embedding

THREAD_ROWS = 4096
MIN_EXCITATION = 1e-30  # outputs are clamped to this, so that logits are finite


class LayerCoefficients(NamedTuple):
    """One layer's coefficients, as views into the flat vector."""

    excite: Array
    inhibit: Array
    drive: Array
    rest: Array


def round_up(count: int, multiple: int = 32) -> int:
    return -(-count // multiple) * multiple


def allocate_aligned(*shape: int, dtype: type = np.float32) -> Array:
    """Return an uninitialized array that starts on a cache line; a vector load that straddles two costs double."""
    buffer = np.empty(np.dtype(dtype).itemsize * math.prod(shape) + 64, np.uint8)
    return np.ndarray(shape, dtype, buffer, -ctypes.addressof(ctypes.c_char.from_buffer(buffer.data)) % 64)


def allocate_zeros(*shape: int) -> Array:
    """Return an aligned float32 array of zeros."""
    array = allocate_aligned(*shape)
    array[...] = 0
    return array


class PackedNetwork:
    """`sizes` has the number of encoded inputs, then each layer's neurons. By default every input is linear."""

    def __init__(self, sizes: Sequence[int], embedding: Embedding | None = None) -> None:
        self.sizes, self.embedding = tuple(sizes), embedding or Embedding.create_linear(sizes[0])
        if len(self.embedding.knot_counts) != sizes[0]:
            raise ValueError(f"the embedding has {len(self.embedding.knot_counts)} inputs, not {sizes[0]}")
        rows, weight_count, self.state_width, self.transposed_size = [], 0, 0, 0
        for layer, (inputs, neurons) in enumerate(pairwise((len(self.embedding.knots), *sizes[1:]))):
            width = round_up(neurons, 16 if 0 < layer == len(sizes) - 2 else 32)
            rows.append((inputs, width, weight_count, self.state_width, self.transposed_size))
            weight_count += (inputs + 1) * 2 * width
            self.state_width += 2 * width
            self.transposed_size += 2 * width * round_up(inputs) if layer else 0
        self.layout = np.array(rows, np.int64)
        self.topology = (self.layout, self.embedding.offsets, self.embedding.table)  # arguments of the kernels
        self.weights = allocate_zeros(weight_count)
        self._spans = [(start, start + (inputs + 1) * 2 * width, 2 * width) for inputs, width, start, _, _ in rows]
        for matrix in self.get_blocks(self.weights):
            matrix[-1, matrix.shape[1] // 2 :] = 1

    def get_blocks(self, flat: Array) -> list[Array]:
        """Return each layer's padded matrix, as views of a vector laid out like the weights."""
        return [flat[start:stop].reshape(-1, columns) for start, stop, columns in self._spans]

    def get_layers(self, flat: Array | None = None) -> list[LayerCoefficients]:
        """Return views by layer of the weights, or of any vector laid out like them, without the padding."""
        views = []
        for block, neurons in zip(self.get_blocks(self.weights if flat is None else flat), self.sizes[1:], strict=True):
            sums = block.reshape(len(block), 2, -1)[..., :neurons]
            views.append(LayerCoefficients(sums[:-1, 0], sums[:-1, 1], sums[-1, 0], sums[-1, 1]))
        return views

    @cached_property
    def weight_mask(self) -> Array:
        """Which entries of the flat vector are weights, and not padding."""
        mask = np.zeros(len(self.weights), bool)
        for layer in self.get_layers(mask):
            for part in layer:
                part[...] = True
        return mask

    @cached_property
    def weight_spans(self) -> Array:
        """The start and stop index of each run of weights between padding."""
        return np.flatnonzero(np.diff(self.weight_mask, prepend=False, append=False)).reshape(-1, 2)

    def compute_slopes(self) -> tuple[Array, Array, Array]:
        """Return the derivatives of every N and D by the layer before, for `passes.compute_input_gradient`.

        They are the transposed weights of the later layers, a column for each linear input, and a row for each
        segment of an embedded input, at the index of its lower knot.
        """
        transposed, embedding = allocate_zeros(self.transposed_size), self.embedding
        passes.transpose_weights(self.weights, self.layout, transposed)
        block, linear_neurons = self.get_blocks(self.weights)[0], embedding.offsets[:-1][embedding.knot_counts == 1]
        linear_slopes = allocate_zeros(block.shape[1], round_up(len(linear_neurons)))
        linear_slopes[:, : len(linear_neurons)] = block[linear_neurons].T
        segment_count = 0 if embedding.is_linear else len(embedding.knots)
        segment_slopes = allocate_aligned(segment_count, block.shape[1])
        differences = np.diff(block[: segment_count + 1], axis=0)
        np.multiply(differences, embedding.table[INVERSE_WIDTH, :segment_count, None], out=segment_slopes)
        return transposed, linear_slopes, segment_slopes

    def validate_inputs(self, x: Array) -> Array:
        """Return `x` as a C-contiguous float32 matrix of the right width. The kernels check nothing themselves."""
        x = np.ascontiguousarray(x, np.float32)
        if x.ndim != 2 or x.shape[1] != self.sizes[0]:
            raise ValueError(f"the network takes rows of {self.sizes[0]} inputs, not an array of shape {x.shape}")
        return x

    def allocate_buffers(self, row_count: int, state_row_count: int | None = None) -> tuple[Array, Array, Array]:
        """Return `state`, `neurons` and `activations` for `passes.compute_outputs`."""
        state = allocate_aligned(state_row_count or row_count, self.state_width)
        shape = (row_count, min(2 * self.sizes[0], len(self.embedding.knots)) + 1)
        return state, np.empty(shape, np.int32), np.empty(shape, np.float32)

    def compute_outputs(self, x: Array) -> Array:
        """Return the outputs' q, of shape (row_count, class_count), for `x` of shape (row_count, input_count)."""
        x = self.validate_inputs(x)
        out = np.empty((len(x), self.sizes[-1]), np.float32)

        def compute_block(rows: slice) -> None:
            buffers = self.allocate_buffers(min(len(x), passes.CACHED_ROWS))
            passes.compute_outputs(self.weights, *self.topology, x[rows], *buffers, out[rows])

        map_parallel(compute_block, split_blocks(len(x), THREAD_ROWS))
        return out

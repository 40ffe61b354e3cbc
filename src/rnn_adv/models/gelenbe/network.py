"""Gelenbe's random neural network, feed-forward (equations 4-10 of the paper)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError
from rnn_adv.models.gelenbe import passes
from rnn_adv.models.gelenbe.bounds import compute_interval_bound, compute_relaxed_bound
from rnn_adv.models.gelenbe.embedding import Embedding
from rnn_adv.models.gelenbe.packed import MIN_EXCITATION, PackedNetwork, allocate_aligned, round_up
from rnn_adv.models.protocols import Box, Capability, LowerBound, Pullback

MAX_LAYERS = 64
MAX_WEIGHTS = 50_000_000
MAX_LAYER_SIZE = 300_000  # the proofs' allowance for rounding holds for sums of this many terms
_MAX_WEIGHT_RATIO = 1e30  # of a weight to its neuron's rate; sums of such ratios fit float32


@dataclass(frozen=True, eq=False)
class Layer:
    """The neurons of one layer, and the weights that reach them from the layer before."""

    excite: Array  # w+, a row per sending neuron
    inhibit: Array  # w-
    drive: Array  # Lambda: excitatory spikes from outside, per unit of time
    damping: Array  # lambda: inhibitory spikes from outside
    rate: Array  # r

    @property
    def outflow(self) -> Array:
        """The rate at which each sending neuron's spikes reach this layer: r (1 - c)."""
        return self.excite.sum(1) + self.inhibit.sum(1)


def check_sizes(sizes: Sequence[int]) -> None:
    """Raise `InputError` unless `sizes`, the neuron counts from the input layer on, are within the limits."""
    if not 2 <= len(sizes) <= MAX_LAYERS + 1 or min(sizes) < 1:
        raise InputError(f"a network needs 1 to {MAX_LAYERS} layers, each of at least one neuron")
    if max(sizes[1:]) > MAX_LAYER_SIZE:
        raise InputError(f"a layer has {max(sizes[1:]):,} neurons; the limit is {MAX_LAYER_SIZE:,}")
    if sum(2 * (a + 1) * round_up(b) for a, b in pairwise(sizes)) > MAX_WEIGHTS:
        raise InputError(f"this network has more than the limit of {MAX_WEIGHTS:,} weights")


@dataclass(frozen=True, eq=False)
class RandomNeuralNetwork:
    """Input neuron i is driven at `a_i r_i`, so that its q is its activation `a_i`. Logits are `temperature * log q`.

    `embedding` maps the encoded inputs to those activations. Without one, each input is its neuron's activation.
    """

    layers: tuple[Layer, ...]
    temperature: float = 1.0
    embedding: Embedding | None = None
    capabilities = Capability.ENCODED_INPUT | Capability.GRADIENTS | Capability.BOUNDS | Capability.THREAD_SAFE

    def __post_init__(self) -> None:
        if not self.layers or any(layer.excite.ndim != 2 for layer in self.layers):
            raise InputError("a network needs layers of weight matrices")
        neuron_counts = (len(self.embedding.knots) if self.embedding else self.sizes[0], *self.sizes[1:])
        check_sizes(neuron_counts)
        if not 0 < self.temperature < 1e6:
            raise InputError("the temperature must lie between 0 and a million")
        for layer, (inputs, neurons) in zip(self.layers, pairwise(neuron_counts), strict=True):
            parts = list(vars(layer).values())
            if [part.shape for part in parts] != [(inputs, neurons)] * 2 + [(neurons,)] * 3:
                raise InputError("the layers' shapes do not fit together")
            if not all(np.all((part >= 0) & (part < math.inf)) for part in parts) or not layer.rate.all():
                raise InputError("weights must be finite and non-negative, and firing rates positive")
            if any(np.any(part / _MAX_WEIGHT_RATIO > layer.rate) for part in parts):
                raise InputError("some weights are too large for their neuron's firing rate")
        for sender, receiver in pairwise(self.layers):
            if np.any(receiver.outflow > sender.rate * (1 + 1e-9)):
                raise InputError("a neuron's outgoing weights add up to more than its firing rate")
        if _compute_max_output(self.packed) > 1 + 1e-5:
            raise InputError("output neurons must not be able to saturate")

    @classmethod
    def from_packed(cls, packed: PackedNetwork, temperature: float) -> RandomNeuralNetwork:
        """Return the Gelenbe network that computes `packed`'s ratios, up to one factor on all outputs.

        Scaling all that reaches a neuron, and its rate, leaves its q alone. So from the outputs backwards,
        each neuron is scaled until its rate is the sum of its outgoing weights, as equation 7 requires.
        """
        layers: list[Layer] = []
        for ratios in reversed(packed.get_layers()):
            excite, inhibit, drive, rest = (part.astype(float) for part in ratios)
            rate = np.where(layers[0].outflow > 0, layers[0].outflow, 1.0) if layers else np.ones_like(rest)
            scale = rate / rest
            gain = scale if layers else scale / max(1.0, _compute_max_output(packed))
            layers.insert(0, Layer(excite * gain, inhibit * scale, drive * gain, np.zeros_like(rate), rate))
        return cls(tuple(layers), temperature, packed.embedding)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of encoded inputs, then the number of neurons in each layer."""
        input_count = len(self.embedding.knot_counts if self.embedding else self.layers[0].excite)
        return (input_count, *(layer.excite.shape[1] for layer in self.layers))

    @cached_property
    def packed(self) -> PackedNetwork:
        packed = PackedNetwork(self.sizes, self.embedding)
        for ratios, layer in zip(packed.get_layers(), self.layers, strict=True):
            rest = layer.rate + layer.damping
            for target, part in zip(ratios, (layer.excite, layer.inhibit, layer.drive, rest), strict=True):
                target[...] = part / rest
        return packed

    @cached_property
    def _slopes(self) -> tuple[Array, Array, Array]:
        return self.packed.compute_slopes()

    def select_classes(self, indices: Sequence[int]) -> RandomNeuralNetwork:
        """Return the same network with only the distinct output neurons `indices`, in that order."""
        outputs = Layer(*(part[..., list(indices)] for part in vars(self.layers[-1]).values()))
        return replace(self, layers=(*self.layers[:-1], outputs))

    def compute_excitation(self, x: Array) -> Array:
        """Return the output neurons' q: the probability that each is excited in the steady state."""
        return self.packed.compute_outputs(x)

    def _compute_logits(self, q: Array) -> Array:
        logits = np.maximum(q, MIN_EXCITATION, dtype=float)
        np.log(logits, out=logits)
        logits *= self.temperature
        return logits

    def logits(self, x: Array) -> Array:
        """Return float64 logits of shape (row_count, class_count) for `x` of shape (row_count, input_count)."""
        return self._compute_logits(self.compute_excitation(x))

    def linearize(self, x: Array) -> tuple[Array, Pullback]:
        """Return `logits(x)` and the vector-Jacobian product at `x`. A knot has the slope of the segment above it."""
        packed, x = self.packed, self.packed.validate_inputs(x)
        state, *sparse_inputs = packed.allocate_buffers(min(len(x), passes.CACHED_ROWS), len(x))
        q = np.empty((len(x), packed.sizes[-1]), np.float32)
        passes.compute_outputs(packed.weights, *packed.topology, x, state, *sparse_inputs, q)
        x = x if packed.embedding.is_linear else x.copy()  # the pullback reads it, and the caller may modify it

        def compute_input_gradient(logit_gradient: Array) -> Array:
            q_gradient = logit_gradient * self.temperature / np.where(q > MIN_EXCITATION, q, np.inf)
            scratch = allocate_aligned(passes.CACHED_ROWS, packed.state_width + self._slopes[1].shape[1])
            out = np.empty_like(x)
            passes.compute_input_gradient(
                *self._slopes, *packed.topology, x, state, q_gradient.astype(np.float32, "C"), scratch, out
            )
            return out

        return self._compute_logits(q), compute_input_gradient

    def jacobian(self, x: Array) -> Array:
        """Return the logits' derivatives, of shape (row_count, class_count, input_count)."""
        logits, pullback = self.linearize(x)
        return np.stack([pullback(np.broadcast_to(unit, logits.shape)) for unit in np.eye(logits.shape[1])], 1)

    def compute_lower_bound(self, box: Box) -> Array:
        return compute_interval_bound(self.packed, self.temperature, box)

    def compute_tight_bound(self, box: Box, threshold: float) -> LowerBound:
        return compute_relaxed_bound(self.packed, self.temperature, box, threshold)


def _compute_max_output(packed: PackedNetwork) -> float:
    """Return an upper bound on every output neuron's ratio."""
    last = packed.get_layers()[-1]
    return float(np.max((last.excite.sum(0, dtype=float) + last.drive) / last.rest))

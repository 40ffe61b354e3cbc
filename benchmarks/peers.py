"""The same networks in NumPy, PyTorch and ONNX, for the peer libraries."""

import foolbox
import numpy as np
import onnxruntime
import torch
from scipy.special import softmax

from rnn_adv.art import ArtClassifier
from rnn_adv.compute.threads import get_thread_count
from rnn_adv.detector.onnx_export import GraphBuilder, add_network_nodes
from rnn_adv.models.gelenbe.packed import MIN_EXCITATION
from rnn_adv.models.protocols import Capability
from rnn_adv.models.scorer import Scorer


def stack_weights(network):
    """Return (weights, constants) by layer, excitatory beside inhibitory, so that one product gives both sums."""
    return [
        (np.hstack([layer.excite, layer.inhibit]), np.hstack([layer.drive, layer.rest]))
        for layer in network.packed.get_layers()
    ]


class NumpyNetwork:
    capabilities = Capability.ENCODED_INPUT | Capability.GRADIENTS

    def __init__(self, layers, temperature):
        self.layers, self.temperature = layers, np.float32(temperature)

    def logits(self, x):
        return self.linearize(x)[0]

    def linearize(self, x):
        trace = []
        for weights, constants in self.layers:
            sums = x @ weights
            sums += constants
            excitation, rate = sums[:, : len(constants) // 2], sums[:, len(constants) // 2 :]
            x = excitation / rate if weights is self.layers[-1][0] else np.minimum(excitation / rate, 1)
            trace.append((weights, x, rate))
        outputs = np.maximum(x, MIN_EXCITATION)

        def pullback(output_gradient):
            gradient = output_gradient.astype(np.float32) * self.temperature / outputs
            for weights, q, rate in reversed(trace):
                gradient = gradient * (q < 1) / rate
                gradient = np.hstack([gradient, -gradient * q]) @ weights.T
            return gradient

        return self.temperature * np.log(outputs), pullback


class TorchNetwork(torch.nn.Module):
    """With `uses_log_weights`, the parameters are the weights' logarithms, as in training."""

    def __init__(self, layers, temperature, *, uses_log_weights=False):
        super().__init__()
        parameters = [torch.tensor(array) for layer in layers for array in layer]
        self.layer_parameters = torch.nn.ParameterList(
            [array.clamp(min=1e-7).log() if uses_log_weights else array for array in parameters]
        )
        self.temperature, self.uses_log_weights = temperature, uses_log_weights
        self.requires_grad_(uses_log_weights)

    def forward(self, x):
        parameters = [array.exp() if self.uses_log_weights else array for array in self.layer_parameters]
        for index in range(0, len(parameters), 2):
            excitation, rate = torch.addmm(parameters[index + 1], x, parameters[index]).chunk(2, 1)
            x = excitation / rate if index + 2 == len(parameters) else (excitation / rate).clamp(max=1)
        return self.temperature * x.clamp(min=MIN_EXCITATION).log()


def build_art_classifier(detector, **options):
    """Return an ART classifier over a NumPy model, which is several times faster than over PyTorch."""
    model = NumpyNetwork(stack_weights(detector.model), detector.model.temperature)
    return ArtClassifier(Scorer(detector.encoder, model, detector.classes), **options)


def build_foolbox_model(module):
    return foolbox.PyTorchModel(module.eval(), bounds=(0, 1), device="cpu")


def create_onnx_session(network):
    """Return a session that maps encoded rows, named `x`, to the excitation of the output neurons."""
    graph = GraphBuilder()
    q = add_network_nodes(graph, network.packed, "x")
    model = graph.build_model({"x": ("FLOAT", ["n", network.sizes[0]])}, {q: ("FLOAT", ["n", network.sizes[-1]])})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_thread_count()
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def map_batches(function, x, batch_size):
    return np.concatenate([function(x[start : start + batch_size]) for start in range(0, len(x), batch_size)])


def compute_cross_entropy(logits, targets):
    return -np.log(softmax(logits, 1)[np.arange(len(targets)), targets] + 1e-30).mean()

"""PyTorch modules."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rnn_adv.adapters.predictor import Predictor
from rnn_adv.arrays import Array
from rnn_adv.errors import import_optional
from rnn_adv.models.protocols import Pullback


@dataclass(frozen=True)
class _ModuleRunner:
    """Runs a module in evaluation mode, and restores its modes afterwards."""

    module: Any

    def run_forward(self, x: Array, needs_gradients: bool) -> tuple[Any, Any]:
        torch = import_optional("torch", "torch")
        parameter = next(self.module.parameters(), torch.zeros(1))
        inputs = torch.tensor(x, dtype=parameter.dtype, device=parameter.device, requires_grad=needs_gradients)
        modes = [(submodule, submodule.training) for submodule in self.module.modules()]
        try:
            with torch.set_grad_enabled(needs_gradients):
                return inputs, self.module.eval()(inputs).reshape(len(x), -1)
        finally:
            for submodule, is_training in modes:
                submodule.training = is_training

    def compute_outputs(self, x: Array) -> Array:
        return self.run_forward(x, False)[1].double().cpu().numpy()

    def linearize(self, x: Array) -> tuple[Array, Pullback]:
        inputs, outputs = self.run_forward(x, True)

        def pull_back(output_gradient: Array) -> Array:
            (gradient,) = import_optional("torch", "torch").autograd.grad(
                outputs, inputs, outputs.new_tensor(output_gradient), retain_graph=True
            )
            return np.ascontiguousarray(gradient.cpu().numpy(), np.float32)

        return outputs.detach().double().cpu().numpy(), pull_back


def describe_module(module: Any) -> Predictor:
    runner = _ModuleRunner(module)
    return Predictor(compute_outputs=runner.compute_outputs, linearize=runner.linearize)

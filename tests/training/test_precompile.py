import numpy as np
import polars as pl

from rnn_adv import Detector
from rnn_adv.models.gelenbe import extremes
from rnn_adv.training import optimizers, precompile

KERNELS = {
    extremes: ("compute_extremes", "backpropagate_extremes"),
    optimizers: ("_update_adam", "_update_adam_cumulative"),
}


def test_precompilation_uses_the_argument_types_of_hardened_training(monkeypatch):
    signatures = set()

    def record_calls(kernel):
        def call_kernel(*arguments):
            signatures.add((kernel.__name__, *map(kernel.typeof_pyval, arguments)))
            return kernel(*arguments)

        return call_kernel

    for module, names in KERNELS.items():
        for name in names:
            monkeypatch.setattr(module, name, record_calls(getattr(module, name)))
    precompile.compile_training_kernels()
    precompiled = signatures.copy()
    signatures.clear()
    x = np.random.default_rng(0).random(200)
    Detector.train(pl.DataFrame({"x": x, "label": np.where(x > 0.5, "attack", "normal")}), epochs=1, folds=0)
    assert len(precompiled) == 4
    assert signatures == precompiled

"""A detector as an ONNX graph: raw fields in, decisions out."""

from typing import Any

import numpy as np

from rnn_adv import files
from rnn_adv.arrays import Array
from rnn_adv.errors import InputError, import_optional
from rnn_adv.models.gelenbe.embedding import INVERSE_WIDTH, Embedding
from rnn_adv.models.gelenbe.network import RandomNeuralNetwork
from rnn_adv.models.gelenbe.packed import MIN_EXCITATION, PackedNetwork
from rnn_adv.models.scorer import Scorer

_OPSET, _IR_VERSION = 17, 8


class GraphBuilder:
    """Collects nodes. An array among a node's inputs becomes a constant."""

    def __init__(self) -> None:
        self.onnx = import_optional("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, name: str | None = None, **attributes: Any) -> str:
        names = []
        for value in inputs:
            if not isinstance(value, str):
                self.constants.append(
                    self.onnx.numpy_helper.from_array(np.asarray(value), f"/constant{len(self.constants)}")
                )
            names.append(value if isinstance(value, str) else self.constants[-1].name)
        self.nodes.append(
            self.onnx.helper.make_node(operator, names, [name or f"/value{len(self.nodes)}"], **attributes)
        )
        return str(self.nodes[-1].output[0])

    def build_model(self, inputs: dict[str, tuple[str, list[Any]]], outputs: dict[str, tuple[str, list[Any]]]) -> Any:
        helper = self.onnx.helper
        signatures = [
            [
                helper.make_tensor_value_info(name, getattr(self.onnx.TensorProto, element_type), shape)
                for name, (element_type, shape) in side.items()
            ]
            for side in (inputs, outputs)
        ]
        graph = helper.make_graph(self.nodes, "rnn-adv", *signatures, self.constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION, producer_name="rnn-adv"
        )


def _add_embedding_nodes(graph: GraphBuilder, embedding: Embedding, x: str) -> str:
    """Add the activations of the input neurons: for each, the lesser of a rising and a falling ramp, at least 0."""
    knots, inverse_widths = embedding.knots, embedding.table[INVERSE_WIDTH, : len(embedding.knots)]
    is_linear = np.repeat(embedding.knot_counts == 1, embedding.knot_counts)
    # The outer ramp of a first or last knot has width 1 and starts outside [0, 1], so it is never the lesser.
    below = np.where(is_linear, 0, np.where(knots == 0, -1, np.roll(knots, 1))).astype(np.float32)
    above = np.where(knots == 1, 2, np.roll(knots, -1)).astype(np.float32)
    values = graph("Gather", x, np.repeat(np.arange(len(embedding.knot_counts)), embedding.knot_counts), axis=1)
    rising = graph(
        "Mul", graph("Sub", values, below), np.where(is_linear | (knots == 0), 1, np.roll(inverse_widths, 1))
    )
    falling = graph("Mul", graph("Sub", above, values), np.where(knots == 1, 1, inverse_widths))
    return graph("Relu", graph("Min", rising, falling))


def add_network_nodes(graph: GraphBuilder, packed: PackedNetwork, x: str) -> str:
    """Add the network for the encoded inputs named `x`, which lie in [0, 1], and return the name of the outputs' q."""
    if not packed.embedding.is_linear:
        x = _add_embedding_nodes(graph, packed.embedding, x)
    for layer in packed.get_layers():
        x = graph(
            "Min",
            graph("Div", graph("Gemm", x, layer.excite, layer.drive), graph("Gemm", x, layer.inhibit, layer.rest)),
            np.float32(1),
        )
    return x


def _add_scale_nodes(graph: GraphBuilder, column: str, knots: Array, levels: Array) -> str:
    """Add a piecewise-linear scale as a sum of ramps."""
    double, single = graph.onnx.TensorProto.DOUBLE, graph.onnx.TensorProto.FLOAT
    raw = graph("Cast", graph("Cast", column, to=single), to=double)
    ramps = graph("Min", graph("Max", graph("Sub", raw, knots[None, :-1]), np.float64(0)), np.diff(knots)[None])
    return graph(
        "Cast", graph("Add", graph("MatMul", ramps, (np.diff(levels) / np.diff(knots))[:, None]), levels[0]), to=single
    )


def export_onnx(scorer: Scorer, path: files.PathLike) -> None:
    """Write a graph with an input per field, of float64 numbers or strings, and the outputs in docs/formats.md."""
    if not isinstance(scorer.model, RandomNeuralNetwork):
        raise InputError("only a random neural network can be exported")
    graph, encoder, columns = GraphBuilder(), scorer.encoder, []
    types = graph.onnx.TensorProto
    outputs = {"score": ("DOUBLE", ["records"]), "alert": ("BOOL", ["records"]), "prediction": ("STRING", ["records"])}
    outputs["logits"] = ("DOUBLE", ["records", len(scorer.classes)])  # type: ignore[list-item]
    # ONNX has one namespace, and a field may be called `score`.
    names = {name: f"{name}_output" if name in scorer.schema.fields_by_name else name for name in outputs}
    for field, knots, levels in zip(scorer.schema.fields, encoder.knots, encoder.levels, strict=True):
        column = graph("Reshape", field.name, np.array([-1, 1]))
        if field.is_category:
            codes = np.arange(len(field.categories))
            field_codes = graph(
                "LabelEncoder", column, domain="ai.onnx.ml", keys_strings=field.categories, values_int64s=codes.tolist()
            )
            columns.append(graph("Cast", graph("Equal", field_codes, codes[None]), to=types.FLOAT))
        else:
            columns.append(
                _add_scale_nodes(graph, column, knots[np.isfinite(knots)].astype(float), levels[np.isfinite(knots)])
            )
    q = graph("Cast", add_network_nodes(graph, scorer.model.packed, graph("Concat", *columns, axis=1)), to=types.DOUBLE)
    logits = graph(
        "Mul",
        graph("Log", graph("Max", q, np.float64(MIN_EXCITATION))),
        np.float64(scorer.model.temperature),
        name=names["logits"],
    )
    attacks = graph("Gather", logits, np.arange(1, len(scorer.classes)), axis=1)
    score = graph(
        "Sub",
        graph("ReduceMax", attacks, axes=[1], keepdims=0),
        graph("Gather", logits, np.int64(0), axis=1),
        name=names["score"],
    )
    alert = graph("Not", graph("LessOrEqual", score, np.float64(scorer.threshold)), name=names["alert"])
    code = graph("Where", alert, graph("Add", graph("ArgMax", attacks, axis=1, keepdims=0), np.int64(1)), np.int64(0))
    graph("Gather", np.array(scorer.classes, object), code, name=names["prediction"])
    inputs = {field.name: ("STRING" if field.is_category else "DOUBLE", ["records"]) for field in scorer.schema.fields}
    model = graph.build_model(inputs, {names[name]: element_type for name, element_type in outputs.items()})
    model.opset_import.append(graph.onnx.helper.make_opsetid("ai.onnx.ml", 3))
    files.write_atomic(path, model.SerializeToString())

"""ONNX models, run by ONNX Runtime."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rnn_adv.adapters.predictor import Predictor, get_libraries
from rnn_adv.arrays import Array
from rnn_adv.errors import InputError, import_optional

_ELEMENT_TYPES = {"float": np.float32, "double": np.float64, "string": object}
_LABEL_ATTRIBUTES = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")


@dataclass(frozen=True)
class _SessionRunner:
    session: Any

    def run_output(self, name: str, inputs: Any) -> Array:
        """Return the output `name` for a matrix, or for a Polars frame with one column per input."""
        specs, feeds = self.session.get_inputs(), {}
        columns: Any = [inputs] if isinstance(inputs, np.ndarray) else inputs
        for spec, values in zip(specs, columns, strict=True):
            element_type = spec.type.removeprefix("tensor(").removesuffix(")")
            array = np.asarray(values.fill_null("") if element_type == "string" else values)
            array = array.astype(_ELEMENT_TYPES.get(element_type, element_type))
            feeds[spec.name] = array.reshape(len(array), -1) if len(spec.shape) == 2 else array
        row_count, batch_size = len(inputs), next(iter(specs[0].shape), None)
        batch_size, blocks = batch_size if isinstance(batch_size, int) else row_count, []
        for first in range(0, row_count, batch_size):
            # A fixed batch size is filled up with copies of the last row.
            rows = np.minimum(np.arange(first, first + batch_size), row_count - 1)
            (output,) = self.session.run([name], {key: array[rows] for key, array in feeds.items()})
            if isinstance(output, list):  # ZipMap: a dictionary per row
                output = [[row[label] for label in sorted(row)] for row in output]
            blocks.append(np.reshape(output, (batch_size, -1)))
        return np.concatenate(blocks)[:row_count]

    def compute_anomaly_scores(self, name: str, inputs: Any) -> Array:
        return -self.run_output(name, inputs)


def _open_session(model: Any) -> tuple[Any, Any]:
    """Return a session and the graph of an ONNX path, model or session."""
    onnx, runtime = import_optional("onnx", "onnx"), import_optional("onnxruntime", "onnx")
    session = model if "onnxruntime" in get_libraries(model) else None
    if session is not None:  # a session has no public accessor for its graph
        source = session._model_path or session._model_bytes
    else:
        source = os.fspath(model) if isinstance(model, str | os.PathLike) else model.SerializeToString()
    try:
        proto = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source, "protobuf", False)
        return session or runtime.InferenceSession(source, providers=["CPUExecutionProvider"]), proto.graph
    except Exception as error:  # protobuf and ONNX Runtime share no base class
        name = "the ONNX model" if isinstance(source, bytes) else source
        raise InputError(f"{name} cannot be loaded: {' '.join(str(error).split())[:300]}") from None


def _find_class_labels(graph: Any) -> list[Any] | None:
    """Return the labels of the last node that lists any: a classifier, or the ZipMap after it."""
    for node in reversed(graph.node):
        for attribute in node.attribute:
            if attribute.name in _LABEL_ATTRIBUTES and (attribute.strings or attribute.ints):
                return [label.decode() for label in attribute.strings] or list(attribute.ints)
    return None


def _read_export_constants(graph: Any, prediction: str) -> tuple[list[str], float] | None:
    """Return the classes and the threshold of a graph that `rnn-adv export` wrote, or None for another graph."""
    to_array = import_optional("onnx", "onnx").numpy_helper.to_array
    constants = {tensor.name: tensor for tensor in graph.initializer}
    classes = [node.input[0] for node in graph.node if prediction in node.output and node.op_type == "Gather"]
    thresholds = [node.input[1] for node in graph.node if node.op_type == "LessOrEqual"]
    if not (classes and thresholds and classes[0] in constants and thresholds[-1] in constants):
        return None
    return list(to_array(constants[classes[0]])), float(to_array(constants[thresholds[-1]]))


def describe_onnx_model(model: Any) -> Predictor:
    """Describe an ONNX path, `ModelProto` or `InferenceSession`."""
    session, graph = _open_session(model)
    runner, inputs, outputs = _SessionRunner(session), session.get_inputs(), session.get_outputs()
    takes_frames = len(inputs) > 1 or inputs[0].type == "tensor(string)" or len(inputs[0].shape) == 1
    width = None if takes_frames else inputs[0].shape[-1]
    describe = partial(
        Predictor,
        takes_frames=takes_frames,
        column_names=[spec.name for spec in inputs] if takes_frames else None,
        input_count=width if isinstance(width, int) else None,
    )
    names = [spec.name for spec in outputs]
    is_export = [name.removesuffix("_output") for name in names] == ["score", "alert", "prediction", "logits"]
    if is_export and (constants := _read_export_constants(graph, names[2])):
        return describe(
            compute_outputs=partial(runner.run_output, names[3]),
            predict_labels=partial(runner.run_output, names[2]),
            labels=constants[0],
            benign_label=constants[0][0],
            are_probabilities=False,
            threshold=constants[1],
        )
    scores = next((spec for spec in outputs if "float" in spec.type or "double" in spec.type), None)
    decisions = next((spec.name for spec in outputs if spec.type in ("tensor(int64)", "tensor(string)")), None)
    if scores is None:
        raise InputError("the ONNX model has no output of scores or probabilities")
    labels, predict_labels = _find_class_labels(graph), partial(runner.run_output, decisions) if decisions else None
    if labels is None and decisions == "label" and scores.name == "scores" and scores.shape[1:] == [1]:
        return describe(  # the outputs that sklearn-onnx gives an outlier detector
            compute_outputs=partial(runner.compute_anomaly_scores, scores.name),
            predict_labels=predict_labels,
            labels=[1, -1],
            benign_label=1,
            are_probabilities=False,
        )
    return describe(
        compute_outputs=partial(runner.run_output, scores.name),
        predict_labels=predict_labels,
        labels=sorted(labels) if labels and scores.type.startswith("seq") else labels,
    )

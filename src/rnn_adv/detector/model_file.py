"""The model file: a safetensors container with one JSON description. Loading it runs no code. See docs/formats.md."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from rnn_adv import files
from rnn_adv.arrays import Array
from rnn_adv.encoding import Encoder
from rnn_adv.errors import InputError
from rnn_adv.models.gelenbe.embedding import Embedding
from rnn_adv.models.gelenbe.network import Layer, RandomNeuralNetwork
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema.storage import deserialize_schema, serialize_schema

FORMAT = 2
MAX_BYTES = 1 << 29
_METADATA_KEY = "rnn-adv"
_CORRUPTION_ERRORS = (
    safetensors.SafetensorError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


@dataclass(frozen=True)
class StoredModel:
    """The contents of a model file."""

    scorer: Scorer
    training: dict[str, Any]
    training_hashes: Array  # uint32 hashes of training records
    behavior_scorers: dict[str, Scorer]


def compute_checksum(description: str, tensors: Mapping[str, Array]) -> Array:
    """Return the SHA-256 digest of the JSON `description` and of every tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(description.encode())
    for name in sorted(tensors):
        digest.update(f"{name}{tensors[name].dtype}{tensors[name].shape}".encode())
        digest.update(tensors[name].tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def save_model(
    path: files.PathLike,
    scorer: Scorer,
    training: Mapping[str, Any],
    training_hashes: Array,
    behavior_scorers: Mapping[str, Scorer] | None = None,
) -> None:
    """Write `scorer`, its `training` metadata and any named `behavior_scorers` to `path`, atomically."""
    tensors = {"memory": training_hashes}
    description = {
        "format": FORMAT,
        **_serialize_scorer(scorer, "", tensors),
        "training": training,
        "behavior_scorers": {
            name: _serialize_scorer(behavior_scorer, f"behavior.{name}.", tensors)
            for name, behavior_scorer in (behavior_scorers or {}).items()
        },
    }
    text = json.dumps(description)
    tensors["sha256"] = compute_checksum(text, tensors)
    files.write_atomic(path, safetensors.numpy.save(tensors, {_METADATA_KEY: text}))


def load_model(path: files.PathLike) -> StoredModel:
    """Read and validate a model file of any format up to `FORMAT`."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such model file (the detector that ships with rnn-adv is called nsl-kdd)")
    if Path(path).stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of 512 MiB for a model")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {})[_METADATA_KEY]
            tensors = file.get_tensors()
        description = json.loads(text)
        if not np.array_equal(tensors.pop("sha256"), compute_checksum(text, tensors)):
            raise InputError("the model is damaged: its checksum does not match")
        if description["format"] == 1:
            _migrate_format_1(description, tensors)
        elif description["format"] != FORMAT:
            raise InputError(
                f"the model has format {description['format']!r}, "
                f"and this rnn-adv reads formats 1 to {FORMAT}; upgrade it"
            )
        return StoredModel(
            _deserialize_scorer(description, "", tensors),
            dict(description["training"]),
            tensors["memory"].ravel().view(np.uint32),
            {
                name: _deserialize_scorer(scorer_description, f"behavior.{name}.", tensors)
                for name, scorer_description in description["behavior_scorers"].items()
            },
        )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except _CORRUPTION_ERRORS:
        raise InputError(f"{path}: not an rnn-adv model, or a damaged one") from None


def _migrate_format_1(description: dict[str, Any], tensors: dict[str, Array]) -> None:
    """Add in place what format 2 has more: no behavior scorers, and an embedding in which every input is linear."""
    description["behavior_scorers"] = {}
    tensors |= _serialize_embedding(Embedding.create_linear(len(tensors["layer0.excite"])), "")


def _serialize_embedding(embedding: Embedding, prefix: str) -> dict[str, Array]:
    return {f"{prefix}embedding.knot_counts": embedding.knot_counts, f"{prefix}embedding.knots": embedding.knots}


def _serialize_scorer(scorer: Scorer, prefix: str, tensors: dict[str, Array]) -> dict[str, Any]:
    """Add the arrays of `scorer` to `tensors`, under names that start with `prefix`, and return its description."""
    network = scorer.model
    if not isinstance(network, RandomNeuralNetwork):
        raise InputError("only a random neural network can be saved as a model file")
    tensors[f"{prefix}encoder.knots"], tensors[f"{prefix}encoder.levels"] = scorer.encoder.knots, scorer.encoder.levels
    tensors |= _serialize_embedding(network.packed.embedding, prefix)
    for index, layer in enumerate(network.layers):
        for name, array in vars(layer).items():
            tensors[f"{prefix}layer{index}.{name}"] = np.ascontiguousarray(array, float)
    return {
        "schema": serialize_schema(scorer.schema),
        "classes": scorer.classes,
        "threshold": scorer.threshold,
        "temperature": network.temperature,
        "layers": len(network.layers),
    }


def _deserialize_scorer(description: Mapping[str, Any], prefix: str, tensors: Mapping[str, Array]) -> Scorer:
    encoder = Encoder(
        deserialize_schema(description["schema"]),
        tensors[f"{prefix}encoder.knots"],
        tensors[f"{prefix}encoder.levels"].astype(float),
    )
    layers = tuple(
        Layer(*(tensors[f"{prefix}layer{index}.{field.name}"].astype(float) for field in fields(Layer)))
        for index in range(description["layers"])
    )
    embedding = Embedding(tensors[f"{prefix}embedding.knot_counts"], tensors[f"{prefix}embedding.knots"])
    network = RandomNeuralNetwork(layers, float(description["temperature"]), embedding)
    classes, threshold = tuple(description["classes"]), float(description["threshold"])
    if (encoder.input_count, len(classes)) != (network.sizes[0], network.sizes[-1]):
        raise InputError("the model is damaged: its layer sizes do not match its fields and classes")
    if (
        not math.isfinite(threshold)
        or not all(isinstance(name, str) for name in classes)
        or len(set(classes)) < max(2, len(classes))
        or classes[0] != encoder.schema.benign
    ):
        raise InputError("the model's threshold or classes are damaged")
    return Scorer(encoder, network, classes, threshold)

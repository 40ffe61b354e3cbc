"""The checkpoint of `--follow`: a safetensors file of JSON and plain arrays, with a checksum. See docs/follow.md."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import safetensors
import safetensors.numpy
from pydantic import TypeAdapter

from rnn_adv import files
from rnn_adv.arrays import Array
from rnn_adv.compute.state import State, add_prefix, decode_json, encode_json, select_prefix
from rnn_adv.errors import InputError
from rnn_adv.monitoring.legacy_checkpoint import LegacyPosition
from rnn_adv.monitoring.pipeline import migrate_pipeline_state
from rnn_adv.readers.log_index import IndexState

FORMAT = 2
_METADATA_KEY = "rnn-adv-checkpoint"
_FORMAT_1_KEY = "rnn-adv"


@dataclass
class Checkpoint:
    index: IndexState = field(default_factory=IndexState)
    pipeline: State = field(default_factory=dict)
    output_offset: int | None = None  # the output up to here stems from the lines before the cursors
    replayed_lines: list[int] = field(default_factory=list)  # see `Appender.replayed_lines`
    legacy_position: LegacyPosition | None = None  # from format 1, in place of cursors


def _compute_digest(tensors: State) -> Array:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.str} {list(tensor.shape)}".encode())
        digest.update(tensor)
    return np.frombuffer(digest.digest(), np.uint8)


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Replace `path` atomically. Only its owner can read the file, because it holds addresses."""
    index = checkpoint.index
    tensors = add_prefix("pipeline", checkpoint.pipeline) | {
        "index": encode_json(vars(index) | {"cursors": list(map(vars, index.cursors))}),
        "output": encode_json({"offset": checkpoint.output_offset}),
        "replayed_lines": np.array(checkpoint.replayed_lines, np.uint64),
    }
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    metadata = {_METADATA_KEY: json.dumps({"format": FORMAT})}
    content = safetensors.numpy.save(tensors | {"sha256": _compute_digest(tensors)}, metadata)
    files.write_atomic(path, content, private=True)


@contextmanager
def report_damage(path: Path) -> Iterator[None]:
    """Turn the exceptions that a damaged state raises into an `InputError` that names `path`."""
    try:
        yield
    except InputError:
        raise
    except safetensors.SafetensorError, pl.exceptions.PolarsError, LookupError, TypeError, ValueError, AttributeError:
        raise InputError(
            f"{path}: not a checkpoint, or a damaged one; delete it to start from the log's first line"
        ) from None


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint of format 1 or 2, or return an empty one if `path` does not exist."""
    files.delete_temporary_files(path)
    if not path.exists():
        return Checkpoint()
    with report_damage(path):
        with open(path, "rb"), safetensors.safe_open(path, "numpy") as file:  # `open` tells why it is unreadable
            metadata, tensors = file.metadata(), file.get_tensors()
        if _METADATA_KEY not in metadata:
            return _migrate_format_1(json.loads(metadata[_FORMAT_1_KEY]), tensors)
        if (version := json.loads(metadata[_METADATA_KEY])["format"]) != FORMAT:
            raise InputError(f"{path}: the checkpoint has format {version!r}; this rnn-adv reads 1 and {FORMAT}")
        if not np.array_equal(tensors.pop("sha256"), _compute_digest(tensors)):
            raise ValueError("checksum mismatch")
        return Checkpoint(
            TypeAdapter(IndexState).validate_python(decode_json(tensors["index"])),
            select_prefix("pipeline", tensors),
            decode_json(tensors["output"])["offset"],
            tensors["replayed_lines"].tolist(),
        )


def _migrate_format_1(state: dict[str, Any], tensors: State) -> Checkpoint:
    line, row_count, alert_count = state["counters"]
    has_windows = state["hashing"] == pl.__version__
    position = TypeAdapter(LegacyPosition).validate_python(
        state["position"] | {"path": state["log"], "line": line, "row_count": row_count, "has_windows": has_windows}
    )
    pipeline = migrate_pipeline_state(tensors, alert_count, state["hashing"])
    return Checkpoint(IndexState(), pipeline, state["written"], legacy_position=position)

"""The state of a stage as a flat mapping of names to arrays, in forms that no library upgrade changes."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import polars as pl

from rnn_adv.arrays import Array

type State = dict[str, Array]


class Stateful(Protocol):
    def get_state(self) -> State: ...

    def set_state(self, state: State) -> None: ...


def encode_frame(frame: pl.DataFrame) -> Array:
    """Return `frame` as the bytes of an Arrow IPC file that uses standard Arrow types only."""
    return np.frombuffer(frame.write_ipc(None, compat_level=pl.CompatLevel.oldest()).getvalue(), np.uint8)


def decode_frame(data: Array) -> pl.DataFrame:
    return pl.read_ipc(data.tobytes())


def encode_json(value: Any) -> Array:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def decode_json(data: Array) -> Any:
    return json.loads(data.tobytes())


def add_prefix(prefix: str, state: State) -> State:
    """Return `state` with each name as `prefix.name`."""
    return {f"{prefix}.{name}": value for name, value in state.items()}


def select_prefix(prefix: str, state: State) -> State:
    """Return the entries of `state` that `add_prefix` named with `prefix`, under their own names."""
    return {name.removeprefix(f"{prefix}."): value for name, value in state.items() if name.startswith(f"{prefix}.")}


def collect_states(stages: Mapping[str, Stateful]) -> State:
    """Return the states of all `stages`, each under its name as a prefix."""
    return {key: value for name, stage in stages.items() for key, value in add_prefix(name, stage.get_state()).items()}


def restore_states(stages: Mapping[str, Stateful], state: State) -> None:
    """Give each of `stages` its part of `state`. A stage that has no part keeps its present state."""
    for name, stage in stages.items():
        if part := select_prefix(name, state):
            stage.set_state(part)

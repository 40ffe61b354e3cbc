"""A uniform description of a third-party model: how to get its outputs and its own decisions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError
from rnn_adv.models.protocols import NotVerifiableError, Pullback


class ModelCallError(InputError):
    """The wrapped model raised an exception."""


@dataclass(frozen=True, kw_only=True)
class Predictor:
    """The callables take the model's own kind of input: a matrix or a frame."""

    compute_outputs: Callable[[Any], Any]  # one number per class, or one for class 1
    predict_labels: Callable[[Any], Any] | None = None  # the model's own decisions, from `labels`
    labels: Sequence[Any] | None = None  # one per class
    are_probabilities: bool | None = None  # None: inferred from the outputs
    threshold: float = 0.0  # of two classes, the second is decided above this difference of logits
    benign_label: Any = None  # set if the kind of model determines it
    linearize: Callable[[Array], tuple[Array, Pullback]] | None = None
    is_thread_safe: bool = False
    takes_frames: bool = False
    column_names: Sequence[str] | None = None
    input_count: int | None = None  # the width of its input, if known
    known_categories: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # by column
    categorical_columns: Sequence[str] = ()  # columns that must be pandas categoricals
    accepts_text: bool = True  # if not, every categorical field must be one too
    needs_pandas: bool = False
    estimator: Any = None  # a scikit-learn, LightGBM or XGBoost object, which may be a tree ensemble


def get_libraries(model: Any) -> set[str]:
    """Return the top-level packages that define the class of `model` and its bases."""
    return {base.__module__.partition(".")[0] for base in type(model).__mro__}


def call_model(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Return `function(inputs)`. Any exception of the model becomes a `ModelCallError`."""
    try:
        return function(inputs)
    except InputError, NotVerifiableError:
        raise
    except Exception as error:
        first_line = next(iter(str(error).strip().splitlines()), "")
        raise ModelCallError(f"the model raised {type(error).__name__}: {first_line[:300]}") from error


def to_output_matrix(outputs: Any, row_count: int) -> Array:
    try:
        return np.asarray(outputs, float).reshape(row_count, -1)
    except TypeError, ValueError:
        raise InputError("the model must return a number, or a number for each class, for every record") from None

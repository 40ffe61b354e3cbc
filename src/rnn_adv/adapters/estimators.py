"""scikit-learn estimators and their meta-estimators, boosters, and plain functions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.base import BaseEstimator, is_outlier_detector, is_regressor
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline

from rnn_adv.adapters.boosters import get_booster_categories, get_booster_columns, is_booster
from rnn_adv.adapters.dense import DenseNetwork
from rnn_adv.adapters.predictor import Predictor, get_libraries
from rnn_adv.arrays import Array
from rnn_adv.errors import InputError


@dataclass(frozen=True)
class EstimatorChain:
    """An estimator without its meta-estimators."""

    transformers: tuple[Any, ...]
    final: Any
    thresholder: Any = None  # a FixedThresholdClassifier or TunedThresholdClassifierCV


def unwrap_estimator(model: Any) -> EstimatorChain:
    """Flatten pipelines, and remove parameter searches, freezing and decision thresholds."""
    if isinstance(model, FrozenEstimator):
        return unwrap_estimator(model.estimator)
    if isinstance(model, Pipeline):
        chain = unwrap_estimator(model.steps[-1][1])
        transformers = (step for _, step in model.steps[:-1] if step not in (None, "passthrough"))
        return replace(chain, transformers=(*transformers, *chain.transformers))
    if isinstance(model, FixedThresholdClassifier | TunedThresholdClassifierCV):
        return replace(unwrap_estimator(getattr(model, "estimator_", model.estimator)), thresholder=model)
    if isinstance(model, BaseEstimator) and "best_estimator_" in vars(model):
        return unwrap_estimator(model.best_estimator_)
    return EstimatorChain((), model)


def iterate_transformers(transformer: Any) -> Iterator[Any]:
    """Yield the fitted steps inside `transformer`, in the order of application."""
    if isinstance(transformer, Pipeline):
        children = [step for _, step in transformer.steps]
    elif isinstance(transformer, ColumnTransformer):
        children = [step for _, step, columns in transformer.transformers_ if np.size(columns)]
    else:
        if transformer not in (None, "drop", "passthrough"):
            yield transformer
        return
    for child in children:
        yield from iterate_transformers(child)


def get_inner_preprocessor(estimator: Any) -> Any:
    """Return the category encoder inside a histogram gradient boosting model, or None."""
    return getattr(estimator, "_preprocessor", None)


def _find_encoder_categories(transformer: Any, columns: list[str] | None) -> Iterator[tuple[str, list[Any]]]:
    """Yield each column's categories, from the encoders in `transformer`, whose input has `columns`."""
    columns = list(getattr(transformer, "feature_names_in_", columns or ()))
    if isinstance(transformer, Pipeline):
        for _, step in transformer.steps:
            yield from _find_encoder_categories(step, columns)
    elif isinstance(transformer, ColumnTransformer):
        for _, step, _ in transformer.transformers_:
            yield from _find_encoder_categories(step, None)
    elif len(categories := getattr(transformer, "categories_", ())) == len(columns):
        for column, values in zip(columns, categories, strict=True):
            yield str(column), [value for value in values.tolist() if value is not None and value == value]


def _describe_columns(model: Any, chain: EstimatorChain) -> dict[str, Any]:
    """Return the `Predictor` fields that describe the input."""
    first = chain.transformers[0] if chain.transformers else chain.final
    input_count: int | None
    if is_booster(first):
        names, input_count = get_booster_columns(first)
    else:
        names = getattr(first, "feature_names_in_", getattr(model, "feature_names", None))
        input_count = getattr(first, "n_features_in_", None)
    if names is None:
        return {"input_count": input_count}
    names, categorical_columns = [str(name) for name in names], []
    known: dict[str, list[Any]] = {}
    for transformer in (*chain.transformers, get_inner_preprocessor(chain.final)):
        known = dict(_find_encoder_categories(transformer, None)) | known
    if is_booster(chain.final) and (features := get_booster_columns(chain.final)[0]):
        for index, values in get_booster_categories(chain.final).items():
            # A ColumnTransformer prefixes the names of its outputs.
            column = features[index] if features[index] in names else features[index].partition("__")[2]
            categorical_columns.append(column)
            known |= {} if values is None else {column: values}
    return {
        "takes_frames": True,
        "needs_pandas": True,
        "accepts_text": not is_booster(first),
        "column_names": names,
        "known_categories": known,
        "categorical_columns": categorical_columns,
    }


def _negate_outputs(function: Callable[[Any], Any], inputs: Any) -> Array:
    return -np.asarray(function(inputs))


def _describe_thresholder(model: Any, thresholder: Any) -> dict[str, Any]:
    """Return the output method and the threshold of a classifier with a fixed or tuned decision threshold."""
    method = thresholder.response_method
    if method == "auto":
        method = "predict_proba" if hasattr(thresholder, "predict_proba") else "decision_function"
    are_probabilities = method == "predict_proba"
    if isinstance(thresholder, TunedThresholdClassifierCV):
        threshold, positive_label = thresholder.best_threshold_, thresholder._curve_scorer._get_pos_label()
    else:
        threshold, positive_label = thresholder.threshold, thresholder.pos_label
    if threshold == "auto":
        threshold = 0.0
    elif are_probabilities:
        threshold = float(logit(np.clip(threshold, 1e-300, 1 - 1e-16)))
    return {
        "compute_outputs": getattr(model, method),
        "are_probabilities": are_probabilities,
        "threshold": float(-threshold if positive_label == model.classes_[0] else threshold),
    }


def describe_estimator(model: Any) -> list[Predictor]:
    """Return the ways to read `model`, the most informative first. Its own decisions select among them."""
    chain = unwrap_estimator(model)
    describe = partial(Predictor, estimator=model, **_describe_columns(model, chain))
    is_sklearn = isinstance(chain.final, BaseEstimator)
    if is_sklearn and is_outlier_detector(chain.final):
        if not hasattr(model, "decision_function"):
            raise InputError(f"{type(chain.final).__name__} cannot score new records; fit it with novelty=True")
        scores = partial(_negate_outputs, model.decision_function)
        options: dict[str, Any] = {"labels": [1, -1], "benign_label": 1, "are_probabilities": False}
        return [describe(compute_outputs=scores, predict_labels=model.predict, **options)]
    labels = getattr(model, "classes_", None)
    describe = partial(describe, labels=None if labels is None else np.asarray(labels).tolist())
    has_scores = hasattr(model, "predict_proba") or hasattr(model, "decision_function")
    if has_scores:
        describe = partial(describe, predict_labels=getattr(model, "predict", None))
    if chain.thresholder is not None:
        return [describe(**_describe_thresholder(model, chain.thresholder))]

    predictors = []
    dense = None if chain.transformers else DenseNetwork.from_estimator(chain.final)
    if dense and has_scores and "column_names" not in describe.keywords:
        options = {"linearize": dense.linearize, "is_thread_safe": True, "are_probabilities": False}
        predictors.append(describe(compute_outputs=dense.logits, **options))
    for method, are_probabilities in (("predict_proba", True), ("decision_function", False)):
        if hasattr(model, method):
            predictors.append(describe(compute_outputs=getattr(model, method), are_probabilities=are_probabilities))
    if predictors:
        return predictors
    if "xgboost" in get_libraries(model) and not is_sklearn:
        return [describe(compute_outputs=model.inplace_predict)]
    if hasattr(model, "predict") and labels is not None:
        return [describe(compute_outputs=partial(_encode_decisions, model), are_probabilities=True)]
    if hasattr(model, "predict"):
        # A regressor that serves as a detector estimates the 0 or 1 of the label, and may overshoot.
        is_probability = True if is_sklearn and is_regressor(chain.final) else None
        gradients = {"linearize": dense.linearize} if dense and "column_names" not in describe.keywords else {}
        return [describe(compute_outputs=model.predict, are_probabilities=is_probability, **gradients)]
    if callable(model):
        return [describe(compute_outputs=model, takes_frames=True, estimator=None)]
    raise InputError(f"a {type(model).__name__} is not a model: it has no predict method and is not callable")


def _encode_decisions(model: Any, inputs: Any) -> Array:
    return np.asarray(model.predict(inputs)).reshape(-1, 1) == np.asarray(model.classes_)

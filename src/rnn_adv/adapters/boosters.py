"""LightGBM and XGBoost: their columns, their categories, and their import through Treelite."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from rnn_adv.adapters.predictor import get_libraries
from rnn_adv.models.protocols import NotVerifiableError
from rnn_adv.models.trees.ensemble import TreeEnsemble, read_treelite_model

_LIGHTGBM_ZERO = float(np.float32(1e-35))  # kZeroThreshold
_LIGHTGBM_MISSING_IS_ZERO, _LIGHTGBM_MISSING_IS_NAN = 1, 2  # in bits 2 and 3 of a node's decision_type


def is_booster(model: Any) -> bool:
    return bool(get_libraries(model) & {"lightgbm", "xgboost"})


def get_native_booster(model: Any) -> Any:
    """Return the `Booster` of a scikit-learn wrapper, or `model` itself."""
    if "sklearn" not in get_libraries(model):
        return model
    return model.booster_ if "lightgbm" in get_libraries(model) else model.get_booster()


def get_booster_columns(model: Any) -> tuple[list[str] | None, int]:
    """Return the feature names, or None if the booster was fitted on a matrix, and the feature count."""
    booster = get_native_booster(model)
    if "xgboost" in get_libraries(booster):
        return booster.feature_names, booster.num_features()
    names = booster.feature_name()
    return None if names[:1] == ["Column_0"] else names, len(names)


def get_booster_categories(model: Any, text_features: Sequence[int] = ()) -> dict[int, list[Any] | None]:
    """Return, for each feature that was a pandas categorical, its categories in code order, or None if not stored.

    LightGBM does not store which features were ordered categoricals; `text_features` are known to be among them.
    """
    booster = get_native_booster(model)
    if "lightgbm" in get_libraries(booster):
        lists = booster.pandas_categorical or []
        listed = re.search(r"^\[categorical_feature: ([\d,]+)\]", booster.model_to_string(num_iteration=1), re.M)
        declared = {int(index) for index in listed[1].split(",")} if listed else set()
        for features in (declared, declared | set(text_features), set(text_features)):
            if len(features) == len(lists):
                return dict(zip(sorted(features), lists, strict=True))
        return {}
    encodings = _get_xgboost_trees(json.loads(booster.save_raw("json"))).get("cats", {}).get("enc", [])
    return {
        index: _decode_xgboost_categories(encodings[index]) if encodings else None
        for index, feature_type in enumerate(booster.feature_types or ())
        if feature_type == "c" and booster.feature_names
    }


def _get_xgboost_trees(description: dict[str, Any]) -> dict[str, Any]:
    booster = description["learner"]["gradient_booster"]
    return booster.get("gbtree", booster).get("model", {})


def _decode_xgboost_categories(encoding: dict[str, Any]) -> list[Any] | None:
    if "offsets" not in encoding:
        return encoding["values"]
    if min(encoding["values"], default=0) < 0:  # XGBoost's offsets are right for ASCII only
        return None
    return [bytes(encoding["values"][start:stop]).decode() for start, stop in pairwise(encoding["offsets"])]


def _relabel_zero_splits(line: re.Match[str]) -> str:
    return re.sub(r"\d+", lambda number: str(int(number[0]) & 3 | _LIGHTGBM_MISSING_IS_NAN << 2), line[0])


def import_lightgbm(model: Any) -> TreeEnsemble:
    import treelite

    booster = get_native_booster(model)
    text = booster.model_to_string()
    if re.search(r"^is_linear=1", text, re.M):
        raise NotVerifiableError("its leaves are linear models")
    decision_types = np.array(" ".join(re.findall(r"^decision_type=(.*)", text, re.M)).split(), int)
    # Treelite does not import zero_as_missing.
    is_zero_split = (decision_types >> 2) & 3 == _LIGHTGBM_MISSING_IS_ZERO
    zero_is_missing = bool(is_zero_split.any())
    if zero_is_missing and (np.any(decision_types & 1) or not is_zero_split.all()):
        raise NotVerifiableError("it reads zero as missing in only some of its splits")
    if zero_is_missing:  # relabelled as NaN splits, they keep their default directions
        text = re.sub(r"^decision_type=.*", _relabel_zero_splits, text, flags=re.M)
        booster = type(booster)(model_str=re.sub(r"^tree_sizes=.*\n", "", text, flags=re.M))
    return replace(
        read_treelite_model(treelite.frontend.from_lightgbm(booster), np.float64),
        lowest_code=np.nextafter(-1, 0),
        zero_radius=_LIGHTGBM_ZERO,
        zero_is_missing=zero_is_missing,
    )


def select_best_iterations(booster: Any) -> Any:
    """Return the XGBoost `booster` without the trees that early stopping rejected."""
    best_iteration = booster.attr("best_iteration")
    return booster if best_iteration is None else booster[: int(best_iteration) + 1]


def import_xgboost(model: Any, has_sparse_input: bool) -> TreeEnsemble:
    import treelite

    booster = get_native_booster(model)
    if booster is not model:
        booster = select_best_iterations(booster)
        if model.missing is not None and not np.isnan(model.missing):
            raise NotVerifiableError(f"it reads {model.missing} as a missing value")
    description = json.loads(booster.save_raw("json"))
    # Treelite refuses the table of category names, which the feature map applies instead.
    _get_xgboost_trees(description).pop("cats", None)
    imported = treelite.frontend.from_xgboost_json(json.dumps(description))
    # XGBoost reads the absent entries of a sparse matrix as missing.
    return replace(read_treelite_model(imported, np.float32, np.float32), zero_is_missing=has_sparse_input)

"""Recognizes saved models by their content, and loads them without running code from the file."""

import importlib
import math
import re
import shlex
import zipfile
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rnn_adv.errors import InputError, format_names, import_optional
from rnn_adv.files import PathLike

type ModelFormat = Literal["rnn-adv", "lightgbm", "xgboost", "skops", "onnx", "pickle", "torch"]

MAX_MODEL_BYTES = 2 << 30
_HEAD_BYTES = 4096
_SIGNATURES: dict[ModelFormat, bytes] = {
    "rnn-adv": rb'.{4}\0{4}\{"__metadata__":',
    "lightgbm": rb"(\xef\xbb\xbf)?tree\r?\nversion=",
    "xgboost": rb'\s*\{\s*"learner"\s*:|\{L\0{7}\x07learner',
    "pickle": rb"\x80[\x02-\x05]",
    "onnx": rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]",  # ir_version, then another field of a ModelProto
}
_SUFFIXES: dict[str, ModelFormat] = {".pkl": "pickle", ".pickle": "pickle", ".joblib": "pickle", ".onnx": "onnx"}
# Beyond skops's defaults: what fitted models hold, and whose construction runs nothing that the file chooses.
_TRUSTED_NAMES = frozenset(
    {
        "collections.OrderedDict",
        "functools.partial",  # its function must be trusted too
        "lightgbm.basic.Booster",
        "lightgbm.sklearn.LGBMClassifier",
        "lightgbm.sklearn.LGBMRegressor",
        "numpy.dtype",
        "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",  # see `_check_tree_indices`
        "sklearn.tree._tree.Tree",
        "sklearn.utils.validation.check_array",
        "xgboost.core.Booster",
        "xgboost.sklearn.XGBClassifier",
        "xgboost.sklearn.XGBRFClassifier",
        "xgboost.sklearn.XGBRegressor",
    }
)
# Everything defined in these is trusted: metrics, cross-validation splitters, calibrators and optimizer states.
_TRUSTED_MODULES = (
    "sklearn.calibration",
    "sklearn.feature_selection._univariate_selection",
    "sklearn.metrics._classification",
    "sklearn.metrics._ranking",
    "sklearn.metrics._scorer",
    "sklearn.model_selection._split",
    "sklearn.neural_network._stochastic_optimizers",
)


def identify_model_file(path: PathLike) -> ModelFormat | None:
    """Return the format of the model at `path`, or None if it is not a regular file that holds a model."""
    if not Path(path).is_file():
        return None
    with open(path, "rb") as stream:
        head = stream.read(_HEAD_BYTES)
    for model_format, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return model_format
    if head.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if "schema.json" in names:
            return "skops"
        if any(name.endswith("data.pkl") for name in names):
            return "torch"
    return next((_SUFFIXES[suffix] for suffix in Path(str(path).lower()).suffixes if suffix in _SUFFIXES), None)


def _is_trusted(qualified_name: str) -> bool:
    module, _, name = qualified_name.rpartition(".")
    if module in _TRUSTED_MODULES:  # a name that the module merely imports is not trusted
        return getattr(getattr(importlib.import_module(module), name, None), "__module__", None) == module
    return qualified_name in _TRUSTED_NAMES


def _check_tree_indices(value: Any, feature_count: float, visited: set[int]) -> None:
    """scikit-learn follows node and feature indices without bounds checks, so a file's must be valid."""
    if id(value) in visited:
        return
    visited.add(id(value))
    kind, attributes = type(value).__name__, {} if isinstance(value, type) else getattr(value, "__dict__", {})
    if kind in ("Tree", "TreePredictor"):
        if kind == "Tree" and not 0 < value.node_count <= value.capacity:
            raise ValueError("a tree's node count is invalid")
        if kind == "Tree":
            is_split, children = value.children_left != -1, [value.children_left, value.children_right]
            features = value.feature
        else:
            nodes, is_split = value.nodes, value.nodes["is_leaf"] == 0
            children, features = [nodes["left"], nodes["right"]], nodes["feature_idx"]
            if np.any(
                nodes["bitset_idx"][is_split & (nodes["is_categorical"] != 0)] >= len(value.raw_left_cat_bitsets)
            ):
                raise ValueError("a tree's category index is out of range")
        indices = np.arange(len(is_split))
        is_valid = np.all([(child > indices) & (child < len(indices)) for child in children], 0)
        if not len(indices) or np.any(is_split & ~(is_valid & (features >= 0) & (features < feature_count))):
            raise ValueError("a tree's node or feature index is out of range")
        return
    if attributes.keys() & {"tree_", "_predictors"} or {"estimators_", "criterion"} <= attributes.keys():
        feature_count = min(feature_count, attributes.get("n_features_in_", 0))
    if isinstance(value, np.ndarray):
        members = list(value.flat) if value.dtype == object else []
    else:
        members = list(value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ())
    for member in (*members, *attributes.values()):
        _check_tree_indices(member, feature_count, visited)


def _load_skops(path: PathLike) -> Any:
    skops = import_optional("skops.io", "skops")
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_MODEL_BYTES:
            raise InputError(f"{path}: expands to more than the limit of 2 GiB for a model")
    types = skops.get_untrusted_types(file=path)
    if untrusted := [name for name in types if not _is_trusted(name)]:
        raise InputError(
            f"{path}: loading it would run {format_names(untrusted)}. If you trust the file, load it with "
            "skops.io.load in Python, and pass the model to rnn_adv.audit"
        )
    model = skops.load(path, trusted=types)
    _check_tree_indices(model, math.inf, set())
    return model


def _load_xgboost(path: PathLike) -> Any:
    from rnn_adv.adapters.boosters import select_best_iterations

    booster = import_optional("xgboost", "xgboost").Booster(model_file=bytearray(Path(path).read_bytes()))
    return select_best_iterations(booster)


def load_third_party_model(path: PathLike) -> Any:
    """Return the LightGBM, XGBoost or skops model at `path`; for an ONNX file, return `path`."""
    model_format = identify_model_file(path)
    if not Path(path).is_file():
        raise InputError(f"{path}: no such model file (the detector that ships with rnn-adv is called nsl-kdd)")
    if Path(path).stat().st_size > MAX_MODEL_BYTES:
        raise InputError(f"{path}: larger than the limit of 2 GiB for a model")
    if model_format == "pickle":
        raise InputError(
            f"{path} is a pickle, and loading one can run any code. If you trust it, convert it: python -c "
            """'import sys, joblib, skops.io; skops.io.dump(joblib.load(sys.argv[1]), "model.skops")' """
            f"{shlex.quote(str(path))}"
        )
    if model_format == "torch":
        raise InputError(
            f"{path} is a PyTorch pickle, and loading one can run any code. If you trust it, convert it in Python: "
            'torch.onnx.export(module, (example_input,), "model.onnx")'
        )
    try:
        match model_format:
            case "onnx":
                return path
            case "skops":
                return _load_skops(path)
            case "xgboost":
                return _load_xgboost(path)
            case "lightgbm":
                text = Path(path).read_text("utf-8-sig")
                if "\nend of trees" not in text:  # LightGBM reads past the end of a truncated model
                    raise ValueError("it is truncated")
                return import_optional("lightgbm", "lightgbm").Booster(model_str=text)
    except InputError:
        raise
    except Exception as error:  # the libraries share no base class
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"{path}: this {model_format} model cannot be loaded: {reason[:200]}") from None
    raise InputError(f"{path}: not a model in the rnn-adv, ONNX, LightGBM, XGBoost or skops format")

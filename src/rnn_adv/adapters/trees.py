"""Imports a tree ensemble, with the preprocessing before it, for exact verification."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import ensemble as ensembles
from sklearn import preprocessing
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import SimpleImputer
from sklearn.tree import BaseDecisionTree

from rnn_adv.adapters import boosters
from rnn_adv.adapters.estimators import get_inner_preprocessor, iterate_transformers, unwrap_estimator
from rnn_adv.adapters.predictor import ModelCallError, call_model, get_libraries
from rnn_adv.arrays import Array
from rnn_adv.models.interval_program import MAX_MAGNITUDE
from rnn_adv.models.protocols import NotVerifiableError, Solver
from rnn_adv.models.trees.ensemble import TreeEnsemble, read_treelite_model
from rnn_adv.models.trees.partition import FeatureMap, Partition, compute_raw_outputs, partition_fields
from rnn_adv.models.trees.solver import create_tree_solvers
from rnn_adv.schema import Records

_HISTOGRAM_MODELS = (ensembles.HistGradientBoostingClassifier, ensembles.HistGradientBoostingRegressor)
_SKLEARN_MODELS = (
    BaseDecisionTree,
    ensembles.RandomForestClassifier,
    ensembles.RandomForestRegressor,
    ensembles.ExtraTreesClassifier,
    ensembles.ExtraTreesRegressor,
    ensembles.GradientBoostingClassifier,
    ensembles.GradientBoostingRegressor,
    ensembles.IsolationForest,
    *_HISTOGRAM_MODELS,
)
_MONOTONE_STEPS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
    preprocessing.QuantileTransformer,
    preprocessing.Binarizer,
)
_MONOTONE_FUNCTIONS = (np.log1p, np.sqrt, np.arcsinh, np.negative)
_ENCODERS = (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder)
_MAX_SPECIAL_VALUES = 4096
_CHECK_ROWS = 1024
_CHECK_TOLERANCE = 1e-4


def _is_library_class(model: Any) -> bool:
    """A subclass may override the methods whose behavior a proof relies on."""
    return type(model).__module__.partition(".")[0] in ("sklearn", "lightgbm", "xgboost")


def _prepare_steps(transformer: Any, is_rescaled: bool, special_values: list[float]) -> bool:
    """Check that `transformer` maps each column alone and monotonically, or encodes its categories.

    Append numeric categories to `special_values`, make encoders accept unknown values, and return whether
    the output may be rescaled.
    """
    if hasattr(transformer, "transformers_"):  # the branches of a ColumnTransformer share their input
        branches = [step for _, step, columns in transformer.transformers_ if np.size(columns)]
        return any([_prepare_steps(step, is_rescaled, special_values) for step in branches])  # noqa: C419
    for step in iterate_transformers(transformer):
        name, is_function = type(step).__name__, isinstance(step, preprocessing.FunctionTransformer)
        if not _is_library_class(step):
            raise NotVerifiableError(f"the step {name} is not known to be monotone")
        if isinstance(step, _ENCODERS):
            numbers = [value for values in step.categories_ for value in values.tolist() if _is_number(value)]
            if numbers and is_rescaled:
                raise NotVerifiableError(f"{name} encodes numbers that an earlier step may have rescaled")
            special_values += numbers
            _accept_unknown_values(step)
        elif isinstance(step, SimpleImputer):
            if _is_number(step.missing_values) and is_rescaled:
                raise NotVerifiableError(f"{name} replaces a number that an earlier step may have rescaled")
            special_values += [step.missing_values] if _is_number(step.missing_values) else []
        elif isinstance(step, _MONOTONE_STEPS) or (is_function and step.func in _MONOTONE_FUNCTIONS):
            is_rescaled = True
            if is_function:
                step.func = partial(_apply_within_domain, step.func)
        elif not isinstance(step, SelectorMixin) and not (is_function and step.func is None):
            raise NotVerifiableError(f"the step {name} is not known to be monotone")
    return is_rescaled


def _apply_within_domain(function: Any, values: Any) -> Any:
    """Outside its domain a function gives NaN, which is not monotone, and which a later step may hide."""
    result = function(values)
    before, after = (np.asarray(each.data if sparse.issparse(each) else each, float) for each in (values, result))
    if np.any(np.isnan(after) & ~np.isnan(before)):
        raise NotVerifiableError(f"a field's range exceeds the domain of {function.__name__}")
    return result


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and bool(np.isfinite(value))


def _accept_unknown_values(encoder: Any) -> None:
    if getattr(encoder, "handle_unknown", None) == "error":
        if isinstance(encoder, preprocessing.OrdinalEncoder):
            encoder.set_params(handle_unknown="use_encoded_value", unknown_value=-1)
        else:
            encoder.set_params(handle_unknown="ignore")


def _import_sklearn(estimator: Any) -> TreeEnsemble:
    import treelite

    if isinstance(estimator, BaseDecisionTree):  # Treelite imports forests only
        is_classifier = hasattr(estimator, "classes_")
        forest = ensembles.RandomForestClassifier(1) if is_classifier else ensembles.RandomForestRegressor(1)
        names = ("n_features_in_", "n_outputs_", *["n_classes_"] * is_classifier)
        vars(forest).update({name: getattr(estimator, name) for name in names}, estimators_=[estimator])
        estimator = forest
    if isinstance(estimator, _HISTOGRAM_MODELS):
        estimator = copy.copy(estimator)
        estimator._preprocessor = None  # the feature map applies it
        return read_treelite_model(treelite.sklearn.import_model(estimator), np.float64)
    imported = read_treelite_model(treelite.sklearn.import_model(estimator), np.float32)
    return replace(imported, output_offset=getattr(estimator, "offset_", 0.0))


class TreeImport:
    """Imports `estimator` on first use, and caches its partition of each schema."""

    def __init__(self, estimator: Any, are_probabilities: bool, is_rescaled: bool) -> None:
        """`is_rescaled` states that the model's input is encoded, and not raw."""
        self.chain, self.are_probabilities = unwrap_estimator(estimator), are_probabilities
        self.special_values: list[float] = []
        self.has_sparse_features = False
        self.partitions: dict[object, Partition] = {}
        final = self.chain.final
        if not (boosters.is_booster(final) or isinstance(final, _SKLEARN_MODELS)):
            raise NotVerifiableError(f"{type(final).__name__} is not a tree ensemble that Treelite imports")
        for model in (estimator, final):
            if not _is_library_class(model):
                raise NotVerifiableError(f"the subclass {type(model).__name__} may change its predictions")
        inner = get_inner_preprocessor(final)
        self.transformers = copy.deepcopy([*self.chain.transformers, *([] if inner is None else [inner])])
        if inner is not None:  # it passes numeric columns through a validation function
            self.special_values += filter(_is_number, np.concatenate(inner["encoder"].categories_).tolist())
        for transformer in self.transformers[: len(self.chain.transformers)]:
            is_rescaled = _prepare_steps(transformer, is_rescaled, self.special_values)
        if inner is not None and is_rescaled and self.special_values:
            raise NotVerifiableError("it encodes numbers that an earlier step may have rescaled")
        self.booster_categories: dict[int, list[Any] | None] | None = None

    def transform_input(self, inputs: Any) -> Array:
        """Return the float64 features that the trees see for the model's `inputs`."""
        for transformer in self.transformers:
            inputs = transformer.transform(inputs)
        if sparse.issparse(inputs):
            self.has_sparse_features = True
            return inputs.toarray().astype(float, copy=False)
        if hasattr(inputs, "iloc") and boosters.is_booster(self.chain.final):
            inputs = self.encode_categoricals(inputs)
        return np.asarray(inputs, float)

    def encode_categoricals(self, frame: Any) -> Any:
        categorical = [index for index, dtype in enumerate(frame.dtypes) if str(dtype) == "category"]
        if self.booster_categories is None:
            self.booster_categories = boosters.get_booster_categories(self.chain.final, categorical)
        codes = {}
        for index in categorical:
            name, known = frame.columns[index], self.booster_categories.get(index)
            if known is None:
                raise NotVerifiableError(f"it does not store the categories of {name} in a readable form")
            codes[name] = frame[name].cat.set_categories(known).cat.codes.replace(-1, np.nan)
        return frame.assign(**codes)

    @cached_property
    def ensemble(self) -> TreeEnsemble:
        import treelite

        final = self.chain.final
        try:
            if "lightgbm" in get_libraries(final):
                imported = boosters.import_lightgbm(final)
            elif "xgboost" in get_libraries(final):
                imported = boosters.import_xgboost(final, self.has_sparse_features)
            else:
                imported = _import_sklearn(final)
        except (treelite.TreeliteError, NotImplementedError) as error:
            raise NotVerifiableError(f"Treelite cannot import it: {' '.join(str(error).split())[:200]}") from None
        is_margin = imported.link in ("sigmoid", "softmax") and not self.are_probabilities
        return replace(imported, link="identity") if is_margin else imported

    def create_solvers(
        self,
        records: Records,
        prepare_input: Callable[[Records], Any],
        compute_outputs: Callable[[Any], Array],
        benign_output: int,
        threshold: float,
        seeks_alerts: bool,
    ) -> Sequence[Solver]:
        schema = records.schema
        limits = np.clip([[spec.low, spec.high] for spec in schema.fields], -MAX_MAGNITUDE, MAX_MAGNITUDE).T
        ranges = np.array([np.minimum(limits[0], records.values.min(0)), np.maximum(limits[1], records.values.max(0))])

        def build_input(values: Array) -> Any:
            return prepare_input(Records(schema, values, np.arange(1, len(values) + 1)))

        key = (schema.fields, ranges.tobytes())
        if key not in self.partitions:
            try:
                with warnings.catch_warnings(action="ignore"):
                    partition = self.build_partition(records, ranges, build_input)
            except ModelCallError as error:
                raise NotVerifiableError(f"on values within the schema's ranges, {error}") from None
            self.check_partition(partition, records, lambda values: compute_outputs(build_input(values)))
            self.partitions[key] = partition
        if self.ensemble.link == "isolation" and benign_output:
            raise NotVerifiableError("its outliers are the benign class")
        constraints = self.ensemble.build_constraints(benign_output, threshold, self.are_probabilities)
        return create_tree_solvers(self.ensemble, self.partitions[key], constraints, seeks_alerts)

    def build_partition(self, records: Records, ranges: Array, build_input: Callable[[Array], Any]) -> Partition:
        def transform(values: Array) -> Array:
            return call_model(self.transform_input, build_input(values))

        base = np.array(records.values[0], float)
        transform(base[None])  # finds out whether the features are sparse, and which are categorical
        booster_values = (value for known in (self.booster_categories or {}).values() for value in known or ())
        special_values = np.unique(np.array([*self.special_values, *filter(_is_number, booster_values)], float))
        if len(special_values) > _MAX_SPECIAL_VALUES:
            raise NotVerifiableError(f"it has more than {_MAX_SPECIAL_VALUES:,} numeric categories")
        return partition_fields(self.ensemble, FeatureMap(transform, special_values), records.schema, ranges, base)

    def check_partition(
        self, partition: Partition, records: Records, compute_outputs: Callable[[Array], Array]
    ) -> None:
        """Compare the import with the model, on `records` and on copies moved to cell boundaries and into cells."""
        rng, schema = np.random.default_rng(0), records.schema
        values = np.array(records.values[rng.integers(0, len(records), _CHECK_ROWS)], float)
        cells = rng.integers(partition.cell_offsets[:-1], partition.cell_offsets[1:], values.shape)
        is_last = np.isin(cells + 1, partition.cell_offsets)
        above = np.nextafter(partition.cell_values[cells], np.inf)
        # The end of a cell, the first value of the next, and a value inside the next.
        width = np.arcsinh(partition.cell_values[cells + ~is_last]) - np.arcsinh(partition.cell_values[cells])
        inside = np.sinh(np.arcsinh(above) + np.minimum(width, 12) * rng.random(values.shape))
        choice = rng.integers(0, 3, values.shape) * ~schema.is_category
        moved = np.choose(choice, [partition.cell_values[cells], above, inside])
        is_moved = (rng.random(values.shape) < np.linspace(0, 1, len(values))[:, None]) & ~is_last
        for mask in (is_moved, is_moved & ~schema.is_category & (not self.special_values)):
            probes = np.where(mask, moved, values)
            try:
                with warnings.catch_warnings(action="ignore"):
                    expected = compute_outputs(probes)
            except ModelCallError:  # an encoder refuses values that it was not fitted on
                continue
            found = self.ensemble.apply_link(compute_raw_outputs(self.ensemble, partition, probes))
            agrees = np.isclose(found, expected[:, -found.shape[1] :], _CHECK_TOLERANCE, _CHECK_TOLERANCE).all(1)
            if agrees.all():
                return
            raise NotVerifiableError(f"its import differs from it on {np.sum(~agrees)} of {len(probes)} test records")
        raise NotVerifiableError("it refuses the records that test its import")

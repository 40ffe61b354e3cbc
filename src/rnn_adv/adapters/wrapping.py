"""Wraps a third-party model as a scorer whose decisions are the model's own."""

import logging
import math
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rnn_adv.adapters.adapted_model import AdaptedModel, DecisionMismatchError
from rnn_adv.adapters.frames import FrameBuilder, MatrixBuilder, match_fields, require_fields
from rnn_adv.adapters.model_files import load_third_party_model
from rnn_adv.adapters.outputs import OutputMap, group_outputs, looks_like_probabilities
from rnn_adv.adapters.predictor import ModelCallError, Predictor, call_model, get_libraries, to_output_matrix
from rnn_adv.arrays import Array
from rnn_adv.datasets import SCHEMAS
from rnn_adv.encoding import Encoder
from rnn_adv.errors import InputError, import_optional
from rnn_adv.files import PathLike
from rnn_adv.loading import training_data
from rnn_adv.metrics import compute_threshold
from rnn_adv.models.scorer import Scorer
from rnn_adv.readers.opening import open_table
from rnn_adv.schema import Records, Schema, normalize_name
from rnn_adv.schema.fields import normalize_category
from rnn_adv.schema.records import merge_names
from rnn_adv.sensors.sources import find_sources

log = logging.getLogger(__name__)

_PROBE_ROWS = 2000
_SYNTHETIC_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class WrapOptions:
    """The options of `Detector.wrap`. See docs/python.md."""

    encoder: Encoder | None = None
    schema: Schema | PathLike | None = None
    label: str | None = None
    benign_class: str | Sequence[str] | None = None
    classes: Sequence[str] | None = None
    benign: Any = None
    threshold: float | None = None
    false_alarms: float | None = None


class _InputWidthError(InputError):
    """A model of a matrix needs another number of columns than there are fields."""


def describe_model(model: Any) -> list[Predictor]:
    """Return the ways to read `model` or the model file at that path, the most informative first."""
    if isinstance(model, str | os.PathLike):
        model = load_third_party_model(model)
    libraries = get_libraries(model)
    if isinstance(model, str | os.PathLike) or libraries & {"onnx", "onnxruntime"}:
        from rnn_adv.adapters.onnx_models import describe_onnx_model

        return [describe_onnx_model(model)]
    if "torch" in libraries:
        from rnn_adv.adapters.pytorch import describe_module

        return [describe_module(model)]
    if "rnn_adv" in libraries and "sklearn" not in libraries and not callable(model):  # a bare network
        return [Predictor(compute_outputs=model.logits, linearize=model.linearize, are_probabilities=False)]
    from rnn_adv.adapters.estimators import describe_estimator

    return describe_estimator(model)


def adapt_classifier(estimator: Any) -> AdaptedModel:
    """Return a model for a scikit-learn `estimator` that was fitted on encoded inputs and class codes."""
    predictor = describe_model(estimator)[0]
    groups = [[output] for output in range(len(estimator.classes_))]
    return AdaptedModel(predictor, OutputMap(groups, bool(predictor.are_probabilities)))


def _get_column_types(frame: Any) -> dict[str, str]:
    return {} if frame is None else {str(c): str(t).lower() for c, t in zip(frame.columns, frame.dtypes, strict=True)}


def _widen_inferred_fields(records: Records, example: Any) -> Records:
    """A column that is constant in the sample shows neither its range nor that it holds whole numbers."""
    types, fields = _get_column_types(example), []
    for spec, column in zip(records.schema.fields, records.values.T, strict=True):
        column_type = types.get(spec.name, "")
        if not spec.is_category and column.min() == column.max() and "bool" not in column_type:
            step = spec.step if "int" in column_type else 0.0
            spec = replace(spec, high=spec.high if spec.infinite else math.inf, step=step)
        fields.append(spec)
    return replace(records, schema=replace(records.schema, fields=tuple(fields)))


def _fit_encoder(records: Records, predictor: Predictor) -> Encoder:
    """Return scales from `records`, and the categories that the model knows or else those of the schema."""
    schema, categories = records.schema, {}
    # Gradient attacks work in [0, 1], which a linear scale maps back to raw units.
    is_linear = predictor.linearize is not None and not predictor.takes_frames
    encoder = (
        Encoder.fit(records, "minmax", headroom=1) if is_linear else Encoder.fit(records, "quantile", headroom=100)
    )
    columns = {name: column for column, name in match_fields(list(predictor.known_categories), schema).items()}
    for spec, fitted in zip(schema.fields, encoder.schema.fields, strict=True):
        if spec.is_category:
            known = predictor.known_categories[columns[spec.name]] if spec.name in columns else spec.categories
            categories[spec.name] = merge_names(fitted.categories, list(map(str, known)), normalize_category)[0]
    return replace(encoder, schema=encoder.schema.with_categories(categories))


def _create_frame_builder(predictor: Predictor, schema: Schema, example: Any) -> FrameBuilder:
    """A model that does not name its columns gets those of `example` that are fields."""
    types = _get_column_types(example)
    matched = match_fields(list(types), schema)
    is_complete = len(set(matched.values())) == len(schema.fields)
    fields = require_fields(predictor.column_names or (list(matched) if is_complete else schema.names), schema)
    is_pandas = predictor.needs_pandas or (predictor.column_names is None and hasattr(example, "iloc"))
    if is_pandas:
        import_optional("pandas", "skops")
    known, categorical = dict(predictor.known_categories), set(predictor.categorical_columns)
    if not predictor.accepts_text:
        categorical |= {column for column, name in fields.items() if schema.fields_by_name[name].is_category}
    for column in fields if hasattr(example, "iloc") else ():
        if types.get(column) == "category":
            known.setdefault(column, example[column].cat.categories.tolist())
            categorical |= {column} if predictor.column_names is None or predictor.categorical_columns else set()
    return FrameBuilder(
        fields=fields,
        is_pandas=is_pandas,
        known_categories=known,
        categorical_columns=categorical,
        boolean_columns=[column for column in fields if "bool" in types.get(column, "")],
    )


def _create_matrix_builder(predictor: Predictor, schema: Schema, column_order: Sequence[str]) -> MatrixBuilder:
    """With pass-through fields, the columns are in the order of the data."""
    names = list(match_fields(column_order, schema).values()) if schema.pass_through and column_order else schema.names
    if any(schema.fields_by_name[name].is_category for name in names):
        raise InputError(
            "this model takes a matrix, but the records have categories: pass the Encoder that it was trained with "
            "as encoder=, or a pipeline or function that takes a frame"
        )
    if predictor.input_count not in (None, len(names)):
        raise _InputWidthError(f"the model takes {predictor.input_count} columns, but the records have {len(names)}")
    return MatrixBuilder(names)


def _check_reading(example: Any, predictor: Predictor, builder: FrameBuilder, records: Records) -> None:
    """Reading normalizes values, such as their letter case. Refuse a model whose outputs that changes."""
    rows = np.arange(0, len(records), -(-len(records) // _PROBE_ROWS))
    columns = {normalize_name(str(column)): column for column in example.columns}
    try:
        original = example.iloc[rows] if hasattr(example, "iloc") else example[rows]
        original = original[[c if c in example.columns else columns[normalize_name(c)] for c in builder.fields]]
        expected = to_output_matrix(predictor.compute_outputs(original), len(rows))
    except Exception:  # the frame is not in the form that the model was fitted on, so there is no reference
        return
    found = to_output_matrix(call_model(predictor.compute_outputs, builder(records[rows])), len(rows))
    differing = rows[~np.isclose(found, expected, 1e-4, 1e-4, True).all(1)]
    if len(differing):
        raise InputError(
            f"the model scores {len(differing):,} of {len(rows):,} records differently once they are read (first: row "
            f"{differing[0] + 1}); reading merges categories that differ in case or spacing, and replaces "
            "infinities. Give such categories distinct names"
        )


def _infer_probabilities(model: AdaptedModel, encoder: Encoder, probe: Records, outputs: Array) -> bool:
    """A few logits may lie in [0, 1] by chance, so records across the fields' ranges are tested too."""
    rng, values = np.random.default_rng(0), np.resize(probe.values, (_SYNTHETIC_ROWS, probe.values.shape[1]))
    lows, highs = np.array([(spec.low, spec.high) for spec in probe.schema.fields]).T
    moved = np.clip(np.sinh(rng.uniform(-12, 12, values.shape)), lows, highs)
    is_moved = (rng.random(values.shape) < 0.3) & ~probe.schema.is_category
    synthetic = Records(probe.schema, np.where(is_moved, moved, values), np.arange(len(values)))
    if model.predictor.linearize is not None or model.predictor.input_count is not None:
        with suppress(InputError):
            outputs = np.vstack([outputs, model.compute_outputs(model.prepare_input(encoder, synthetic))])
    return looks_like_probabilities(outputs)


def _adapt_predictor(
    predictor: Predictor, records: Records, options: WrapOptions, example: Any, column_order: Sequence[str]
) -> Scorer:
    """Return a scorer at the model's own threshold."""
    encoder = options.encoder or _fit_encoder(records, predictor)
    records, schema = records.recode_categories(encoder.schema), encoder.schema
    build_input: Callable[[Records], Any] | None = None
    if options.encoder is None and predictor.takes_frames:
        build_input = _create_frame_builder(predictor, schema, example)
        if example is not None:
            _check_reading(example, predictor, build_input, records)
    elif options.encoder is None:
        build_input = _create_matrix_builder(predictor, schema, column_order)
    has_gradients = isinstance(build_input, MatrixBuilder) and predictor.linearize is not None
    is_aligned = isinstance(build_input, MatrixBuilder) and tuple(build_input.field_names) == schema.names
    input_range = encoder.raw_bounds if has_gradients and is_aligned else None
    model = AdaptedModel(predictor, OutputMap([], False), build_input, input_range)

    probe = records[:: -(-len(records) // _PROBE_ROWS)]
    outputs = model.compute_outputs(model.prepare_input(encoder, probe))
    are_probabilities = predictor.are_probabilities
    if are_probabilities is None:
        are_probabilities = _infer_probabilities(model, encoder, probe, outputs)
    output_count = max(outputs.shape[1], 2)
    named = options.classes if options.classes is not None else predictor.labels or range(output_count)
    if len(named) != output_count:
        raise InputError(f"the model has {output_count} outputs, but {len(named)} classes are named")
    benign = predictor.benign_label if options.benign is None and options.classes is None else options.benign
    groups = group_outputs([str(name) for name in named], schema, benign)
    model = replace(model, output_map=OutputMap(list(groups.values()), are_probabilities))
    return Scorer(encoder, model, tuple(groups), model.own_threshold)


def _select_scorer(
    predictors: list[Predictor], records: Records, options: WrapOptions, example: Any, column_order: Sequence[str]
) -> Scorer:
    """Return a scorer for the first of `predictors` that reproduces the model's decisions on `records`."""
    failures = []
    for predictor in predictors:
        scorer = _adapt_predictor(predictor, records, options, example, column_order)
        try:
            if predictor.predict_labels is not None:
                scorer.model.check_decisions(scorer.encoder, records.recode_categories(scorer.schema))
            return scorer
        except DecisionMismatchError as error:
            failures.append((scorer, error))
    scorer, first_error = failures[0]
    if options.threshold is None and options.false_alarms is None:
        raise first_error
    return replace(scorer, model=replace(scorer.model, predictor=replace(scorer.model.predictor, predict_labels=None)))


def _apply_threshold(scorer: Scorer, records: Records, options: WrapOptions) -> Scorer:
    model, threshold = scorer.model, options.threshold
    is_benign = np.zeros(len(records), bool) if records.labels is None else ~records.is_attack
    if options.false_alarms is not None:
        if not 0 <= options.false_alarms < 1:
            raise InputError(f"false_alarms must be at least 0 and below 1, not {options.false_alarms:g}")
        if not is_benign.any():
            raise InputError("setting a false-alarm rate needs records that are labelled benign")
        scores = scorer.compute_scores(records[is_benign])
        return replace(scorer, threshold=compute_threshold(scores, options.false_alarms))
    if threshold is not None:
        is_dense_classifier = model.predictor.linearize and hasattr(model.predictor.estimator, "predict_proba")
        if (model.output_map.are_probabilities or is_dense_classifier) and sum(map(len, model.output_map.groups)) == 2:
            if not 0 < threshold < 1:
                raise InputError("this model gives probabilities, so its threshold must lie between 0 and 1")
            threshold = math.log(threshold / (1 - threshold))
        return replace(scorer, threshold=threshold)
    is_named = options.benign is not None or model.predictor.benign_label is not None
    if not is_named and is_benign.sum() >= 20:
        benign_records = records[np.flatnonzero(is_benign)[:_PROBE_ROWS]]
        if np.mean(scorer.predict_codes(benign_records) != 0) > 0.8:
            raise InputError(
                f"with output {model.output_map.groups[0][0]} as benign, the model alerts on nearly all benign "
                "records; name its benign class with benign=, or pass threshold="
            )
    return scorer


def _list_columns(data: Any) -> list[str]:
    """Return the column names of `data`, or nothing if it cannot be read a second time."""
    source = None if isinstance(data, Records) else find_sources(data).sources[0]
    if source is None or (isinstance(source, str | os.PathLike) and not os.path.isfile(source)):
        return []
    with open_table(source) as table:
        return list(table.header or ())


def wrap_model(model: Any, data: Any, options: WrapOptions) -> tuple[Scorer, Records]:
    """Return a scorer for `model`, and `data` as its records.

    Raise `InputError` if the scorer's decisions on `data` differ from those of the model's own `predict`.
    """
    predictors = describe_model(model)
    example = data if hasattr(data, "columns") and hasattr(data, "dtypes") else None
    schema = options.encoder.schema if options.encoder else options.schema

    def wrap_with_columns(columns: Collection[str], column_order: Sequence[str]) -> tuple[Scorer, Records]:
        reading = {"label": options.label, "benign_class": options.benign_class, "keep_columns": columns}
        records = training_data.read(data, schema, labelled=False, **reading)  # type: ignore[arg-type]
        if not len(records):
            raise InputError("there are no records to run the model on")
        if schema in (None, training_data.INFER) and records is not data and records.schema.name not in SCHEMAS:
            records = _widen_inferred_fields(records, example)
        scorer = _select_scorer(predictors, records, options, example, column_order)
        records = records.recode_categories(scorer.schema)
        return _apply_threshold(scorer, records, options), records

    column_names = predictors[0].column_names
    try:
        return wrap_with_columns(() if options.encoder else column_names or (), ())
    except (ModelCallError, _InputWidthError) as error:
        # A model that does not name its columns may use some that are not fields.
        if options.encoder or column_names or not (columns := _list_columns(data)):
            raise
        try:
            return wrap_with_columns(columns, columns)
        except DecisionMismatchError:
            raise
        except InputError:
            raise error from error.__cause__

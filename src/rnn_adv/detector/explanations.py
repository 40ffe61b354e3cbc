"""The fields that contribute most to an alert, with their usual values."""

from typing import Any

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.compute.threads import map_parallel, split_blocks
from rnn_adv.errors import InputError
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records, Schema

REASONS = 3
_MAX_CANDIDATES = 24  # fields tried per record: those furthest from their usual value


def compute_usual_values(benign: Records) -> list[float]:
    """Return each numeric field's median and each category's most frequent code."""
    sample = benign.values[:: max(1, len(benign) // 50_000)]
    return [
        float(
            np.bincount(column.astype(int)).argmax()
            if field.is_category
            else f"{np.quantile(column, 0.5, method='lower'):.7g}"
        )
        for field, column in zip(benign.schema.fields, sample.T, strict=True)
    ]


def validate_usual_values(schema: Schema, usual: Any) -> Array:
    """Return `usual`, as read from a model file, as an array with one valid value for each field."""
    try:
        values = np.array(usual, float).reshape(len(schema.fields))
        sizes = np.array([len(field.categories) for field in schema.fields])
        if np.isfinite(values).all() and np.all(((values >= 0) & (values < sizes))[schema.is_category]):
            return values
    except TypeError, ValueError:
        pass
    raise InputError("the model's usual values are damaged")


def _rank_fields(scorer: Scorer, values: Array, usual: Array) -> Array:
    """Return, for each row of `values`, the `REASONS` fields whose reset to `usual` lowers the score most, or -1."""
    encoder, is_category = scorer.encoder, scorer.schema.is_category
    offsets, usual_x = encoder.input_offsets, encoder.encode_values(usual[None])[0]
    usual_inputs = offsets + np.where(is_category, usual, 0).astype(np.intp)

    def rank_block(block: slice) -> Array:
        x = encoder.encode_values(values[block])
        distances = np.abs(x.take(usual_inputs, 1) - usual_x[usual_inputs])
        is_candidate = distances > 0
        if len(crowded := np.flatnonzero(is_candidate.sum(1) > _MAX_CANDIDATES)):
            is_candidate[crowded[:, None], np.argsort(-distances[crowded], 1, kind="stable")[:, _MAX_CANDIDATES:]] = (
                False
            )
        rows, columns = np.divmod(np.flatnonzero(is_candidate), len(offsets))
        codes = np.where(is_category[columns], values[block][rows, columns], 0).astype(np.intp)
        # An unseen category has no input to clear; clearing the field's last input then changes nothing.
        current_inputs = offsets[columns] + np.minimum(codes, encoder.input_counts[columns] - 1)
        trials, trial_rows = x.take(rows, 0), np.arange(len(rows))
        trials[trial_rows, current_inputs] = 0
        trials[trial_rows, usual_inputs[columns]] = usual_x[usual_inputs][columns]
        scores = np.full(distances.shape, np.inf)
        scores[is_candidate] = scorer.decide_classes(scorer.model.logits(trials))[0] - 1e-6 * distances[is_candidate]
        ranked, rows = np.empty((len(x), REASONS), np.intp), np.arange(len(x))
        for rank in range(REASONS):
            columns = scores.argmin(1)
            ranked[:, rank] = np.where(scores[rows, columns] == np.inf, -1, columns)
            scores[rows, columns] = np.inf
        return ranked

    return np.concatenate(map_parallel(rank_block, split_blocks(len(values), max(4, (1 << 15) // encoder.input_count))))


def _format_values(schema: Schema, columns: Array, values: Array) -> pl.Series:
    """Return the text of each of `values`, which belongs to the field at the same index of `columns`."""
    distinct, codes = np.unique(values, return_inverse=True)
    numbers = pl.Series(distinct)
    numbers = numbers.zip_with(numbers == numbers.round(), numbers.round_sig_figs(4))
    sizes = np.array([len(field.categories) for field in schema.fields])
    names = pl.Series([name for field in schema.fields for name in field.categories], dtype=pl.String)
    codes = np.where(schema.is_category[columns], (np.cumsum(sizes) - sizes)[columns] + values, len(names) + codes)
    return names.append(numbers.cast(pl.String).str.strip_suffix(".0")).gather(codes.astype(np.int64))


def explain_records(scorer: Scorer, records: Records, usual: Array) -> pl.Series:
    """Return, for each record, a list of up to `REASONS` structs of `field`, `value` and `usual`, all as text."""
    if records.schema.names != scorer.schema.names:  # one-hot columns
        usual = scorer.encoder.flatten_records(Records(scorer.schema, usual[None], np.ones(1))).values[0]
        scorer = scorer.flat_scorer
    schema, ranked = records.schema, _rank_fields(scorer, records.values, usual)
    columns = np.maximum(ranked, 0)
    values, columns = np.take_along_axis(records.values, columns, 1).ravel(), columns.ravel()
    entries = {
        "field": pl.Series(schema.names).gather(columns),
        "value": _format_values(schema, columns, values),
        "usual": _format_values(schema, np.arange(len(usual)), usual).gather(columns),
    }
    reasons = pl.DataFrame(entries).to_struct("reasons").reshape((len(ranked), REASONS)).arr.to_list()
    return reasons if (ranked >= 0).all() else reasons.list.head(pl.lit(pl.Series((ranked >= 0).sum(1))))

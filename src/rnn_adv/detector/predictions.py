"""Decisions on records, as a frame."""

import polars as pl

from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records

_DECISION_COLUMNS = ("row", "prediction", "score", "alert")


def predict_records(scorer: Scorer, records: Records) -> pl.DataFrame:
    """Return `row`, `prediction`, `score` and `alert`, followed by the columns of `records.details`."""
    scores, codes = scorer.decide_classes(scorer.compute_logits(records))
    names = pl.Series(scorer.classes, dtype=pl.Enum(scorer.classes)).gather(codes)
    frame = pl.DataFrame(dict(zip(_DECISION_COLUMNS, (records.rows, names, scores, codes != 0), strict=True)))
    return frame if records.details is None else frame.hstack(records.details)

import numpy as np
import polars as pl
import pytest


@pytest.mark.parametrize("name", ["standard", "hardened"])
def test_reasons_are_the_fields_whose_reset_lowers_the_score_most(name, request, test_frame):
    detector = request.getfixturevalue(name)
    frame = test_frame[:40].with_columns(pl.col("service").replace("http", "unseen"))
    records = detector.read(frame).recode_categories(detector.schema)
    scores = np.full(records.values.shape, np.inf)
    for column, usual in enumerate(detector.usual_values):
        values = records.values.copy()
        values[:, column] = usual
        reset = records.with_values(values)
        is_changed = np.any(detector.encoder.encode(reset) != detector.encoder.encode(records), 1)
        scores[is_changed, column] = detector.scorer.compute_scores(reset)[is_changed]
    for row_scores, reasons in zip(scores, detector.detect(frame, explain=True)["reasons"], strict=True):
        columns = [detector.schema.field_index[reason["field"]] for reason in reasons]
        np.testing.assert_allclose(row_scores[columns], np.sort(row_scores[row_scores < np.inf])[:3], atol=1e-5)

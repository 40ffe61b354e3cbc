import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from rnn_adv.metrics import compute_threshold
from rnn_adv.models.evaluation import evaluate_scorer


def test_metrics_agree_with_scikit_learn(standard, test_frame):
    records = standard.read(test_frame)
    figures, truth, predicted = (
        evaluate_scorer(standard.scorer, records),
        records.get_class_codes(standard.classes),
        standard.scorer.predict_codes(records),
    )
    expected = metrics.precision_recall_fscore_support(truth, predicted, average=None)[:3]
    assert [
        [row[key] for row in figures["classes"].values()] for key in ("precision", "recall", "f1")
    ] == pytest.approx(np.array(expected))
    true_negatives, false_positives = metrics.multilabel_confusion_matrix(truth, predicted)[:, 0].T
    assert [row["false_detection_rate"] for row in figures["classes"].values()] == pytest.approx(
        false_positives / (false_positives + true_negatives)
    )
    assert figures["auc"] == pytest.approx(metrics.roc_auc_score(truth != 0, standard.scorer.compute_scores(records)))
    assert figures["macro_f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))
    assert figures["confusion"]["counts"] == metrics.confusion_matrix(truth, predicted).tolist()


@given(st.lists(st.integers(0, 20), min_size=1), st.floats(0.001, 0.999))
def test_a_threshold_is_the_lowest_that_keeps_its_rate(scores, rate):
    scores = np.array(scores, float)
    threshold = compute_threshold(scores, rate)
    assert np.mean(scores > threshold) <= rate + 1e-12 < np.mean(scores > threshold - 0.5) + 1e-9


def test_a_rate_of_k_in_n_allows_k_false_alarms():
    scores = np.arange(49.0)
    assert [np.sum(scores > compute_threshold(scores, count / 49)) for count in range(49)] == list(range(49))

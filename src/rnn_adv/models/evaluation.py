"""Metrics of a scorer on labelled records."""

from typing import Any

import numpy as np

from rnn_adv.metrics import compute_metrics
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import ANOMALY, ANY_ATTACK, Records


def evaluate_scorer(scorer: Scorer, records: Records) -> dict[str, Any]:
    """Return the figures of `compute_metrics` for labelled `records`."""
    classes = (*scorer.classes, *(name for name in records.classes[1:] if name not in scorer.classes))
    scores, predicted = scorer.decide_classes(scorer.compute_logits(records))
    truth = np.where(records.is_attack, records.get_class_codes(classes), 0)
    # Outputs that are known only by their numbers match no label, so they too name no attack class.
    has_known_class = any(name in (*records.classes, *scorer.schema.classes) for name in scorer.classes[1:])
    is_generic = ANY_ATTACK in classes or scorer.classes[1:] == (ANOMALY,) or not has_known_class
    are_named = scorer.classes[1:] == records.classes[1:] or not is_generic or len(records.classes) == 1
    return compute_metrics(truth, predicted, scores, classes, are_named)

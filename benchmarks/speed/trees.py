"""Exact verification of a default LightGBM under box threats, against Veritas (Devos, Meert and Davis, 2021)."""

from functools import partial

import lightgbm
import numpy as np
import veritas

from benchmarks.speed import inputs
from benchmarks.speed.timing import compare_speed, describe_peer
from rnn_adv import Detector, Encoder, Threat, read
from rnn_adv.threats.feasible_set import FeasibleSet
from rnn_adv.verification.selection import create_verifier

RECORD_COUNT = 500
SUBDOMAIN_LIMITS = (32, 512, 8192)  # the passes of the audit
TIMEOUT = 10  # seconds for each record, for Veritas


def build_intervals(feasible_set):
    """Return each record's box of encoded inputs as half-open Veritas intervals."""
    box = feasible_set.encode_box()
    lows, highs = box.low.astype(float).tolist(), np.nextafter(box.high.astype(float), np.inf).tolist()
    return [list(map(veritas.Interval, low, high, strict=True)) for low, high in zip(lows, highs, strict=True)]


def verify_with_veritas(trees, boxes, focal_eps):
    """Return for each box 1 if its margin can be at most 0, 0 if it cannot, and -1 at the timeout."""
    verdicts = []
    for box in boxes:
        config = veritas.Config(veritas.HeuristicType.MIN_OUTPUT)
        config.ignore_state_when_worse_than, config.stop_when_num_solutions_exceeds = 0.0, 1
        config.focal_eps = focal_eps
        search = config.get_search(trees, box)
        reason = search.step_for(TIMEOUT, 20)
        verdicts.append(1 if search.num_solutions() else 0 if reason == veritas.StopReason.NO_MORE_OPEN else -1)
    return np.array(verdicts)


def verify_in_passes(verifier, feasible_set):
    """Return verdicts like those of `verify_with_veritas`. Each evasion is confirmed by LightGBM."""
    verdicts = np.full(len(feasible_set), -1)
    for max_subdomains in SUBDOMAIN_LIMITS:
        rows = np.flatnonzero(verdicts < 0)
        result = verifier.verify(feasible_set[rows], max_subdomains, np.inf)
        verdicts[rows] = np.select([result.found, result.certified], [1, 0], -1)
    return verdicts


def measure_trees():
    """Importing the trees is not timed on either side, nor is building the boxes for Veritas."""
    train, test = map(read, inputs.fetch_kdd_files())
    encoder = Encoder.fit(train)
    model = lightgbm.LGBMClassifier(verbose=-1, random_state=0).fit(encoder.encode(train), train.is_attack)
    scorer = Detector.wrap(model, test, encoder=encoder).scorer
    records = test[test.is_attack & (scorer.predict_codes(test) != 0)][:RECORD_COUNT].recode_categories(scorer.schema)
    # Veritas takes boxes only: no field budget and no relations.
    threats = [
        Threat(
            fields=dict.fromkeys(("duration", "src_bytes", "dst_bytes", "count", "srv_count"), "raise"),
            schema_rules=False,
        ),
        Threat(others="raise", schema_rules=False),
        Threat.realistic(records.schema).model_copy(update={"schema_rules": False}),
    ]
    verifier, trees = create_verifier(scorer, records), veritas.get_addtree(model, silent=True)
    boxes = [box for threat in threats for box in build_intervals(FeasibleSet.from_records(records, threat, encoder))]

    def verify_with_ours():
        return np.concatenate(
            [verify_in_passes(verifier, FeasibleSet.from_records(records, threat, encoder)) for threat in threats]
        )

    expected = verify_with_ours()
    peers = {
        describe_peer("dtai-veritas", f"focal_eps {eps}"): partial(verify_with_veritas, trees, boxes, eps)
        for eps in (0.1, 0.3, 0.5, 0.8)
    }
    description = "Prove or evade a default LightGBM under three box threats"
    return compare_speed(
        description,
        len(boxes),
        verify_with_ours,
        peers,
        lambda verdicts: np.mean((verdicts == expected) & (verdicts >= 0)),
    )

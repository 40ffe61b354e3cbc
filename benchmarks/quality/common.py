"""Helpers shared by the benchmarks of the training recipes."""

import numpy as np

from rnn_adv import audit

SEED_COUNT = 3
THREATS = ("realistic", "sparse")


def audit_attacks(detector, records, threat, max_count=None):
    """Return the shares of attack `records` that alert, still alert after the audit, are certified, and are undecided.

    With `max_count`, a fixed random sample of that many is audited.
    """
    attacks = records[np.sort(np.random.default_rng(0).permutation(np.flatnonzero(records.is_attack))[:max_count])]
    results = audit(detector, attacks, threat, curve=False, time_limit=20).results
    undecided_share = results["verdicts"]["undecided"] / len(attacks)
    return results["attacked"][0], results["attacked"][-1], results["proved"][-1], undecided_share


def format_mean(runs, key):
    return f"{np.mean([run[key] for run in runs]):.3f}"

"""Valid evasions found by the audit and by the peers, and the audit against enumeration.

A2PM pins old releases of its libraries; `pip install --no-deps a2pm` adds it.
"""

import importlib.util
import logging

import foolbox
import numpy as np
import torch
from art.attacks import evasion
from art.estimators.classification import BlackBoxClassifier

from benchmarks import peers
from benchmarks.quality.baselines import read_nsl_kdd, train_baseline
from benchmarks.tables import format_percentages, format_table
from rnn_adv import Detector, Threat, audit
from rnn_adv.art import ArtClassifier
from rnn_adv.attacks.evaluator import AttackEvaluator
from rnn_adv.models.protocols import Capability
from rnn_adv.studies.data import sample_records

RECORD_COUNT, GRID_SIZE = 200, 1001


class _ModelModule(torch.nn.Module):
    """A model as a PyTorch module for Foolbox, with its gradients if it has any."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        if not x.requires_grad:
            return torch.tensor(self.model.logits(x.numpy()), dtype=x.dtype)
        logits, pullback = self.model.linearize(x.detach().numpy())
        jacobian = np.stack([pullback(np.tile(unit, (len(x), 1))) for unit in np.eye(2)], 1)
        return torch.tensor(logits, dtype=x.dtype) + torch.einsum("ncd,nd->nc", torch.tensor(jacobian), x - x.detach())


def attack_with_art(detector, space, benign):
    x, normal, mask = space.start, np.eye(2)[np.zeros(len(space), int)], (space.low < space.high).astype(np.float32)
    if Capability.GRADIENTS not in detector.scorer.capabilities:
        box = BlackBoxClassifier(detector.model.logits, x.shape[1:], 2, clip_values=(0, 1))
        for norm in (2, np.inf):
            attack = evasion.HopSkipJump(box, 1000, norm=norm, max_iter=10, max_eval=1000, verbose=False)
            yield attack.generate(x, mask=mask)
        return
    classifier, options = ArtClassifier(detector), {"batch_size": len(x), "verbose": False}
    for size in (0.1, 0.3, 1.0):
        attack = evasion.ProjectedGradientDescentNumpy(
            classifier, np.inf, size, size / 10, max_iter=40, targeted=True, **options
        )
        yield attack.generate(x, normal, mask=mask)
    for theta in (1.0, -1.0):
        yield evasion.SaliencyMapMethod(classifier, theta, 0.1, **options).generate(x, normal)
    yield evasion.DeepFool(classifier, **options).generate(x)
    yield evasion.CarliniL2Method(classifier, 5, True, **options).generate(x, normal)


def attack_with_foolbox(detector, space, benign):
    model, x = peers.build_foolbox_model(_ModelModule(detector.model)), torch.from_numpy(space.start)
    criterion, kinds = foolbox.criteria.Misclassification(torch.ones(len(x), dtype=int)), foolbox.attacks
    if Capability.GRADIENTS not in detector.scorer.capabilities:
        yield (
            kinds.BoundaryAttack(steps=1000)
            .run(model, x, criterion, starting_points=torch.from_numpy(benign[: len(x)]))
            .numpy()
        )
        for size in (0.3, 1.0):
            yield kinds.LinfRepeatedAdditiveUniformNoiseAttack().run(model, x, criterion, epsilon=size).numpy()
        return
    for attack, sizes in (
        (kinds.LinfPGD(), (0.1, 0.3, 1.0)),
        (kinds.L2PGD(), (1.0, 3.0)),
        (kinds.SparseL1DescentAttack(), (3.0,)),
    ):
        for size in sizes:
            yield attack.run(model, x, criterion, epsilon=size).numpy()
    yield kinds.L2DeepFoolAttack().run(model, x, criterion).numpy()


def attack_with_a2pm(detector, space, benign):
    from a2pm import A2PMethod

    features = np.flatnonzero((space.low < space.high).any(0)).tolist()
    for probability in (0.1, 0.6):
        pattern = {"type": "interval", "features": features, "ratio": 0.1, "max_ratio": 0.5, "probability": probability}
        method, x = (A2PMethod((pattern,), seed=0).fit(np.vstack([benign, space.start])), space.start)
        for _ in range(50):
            yield (x := np.clip(method.transform(x), space.low, space.high).astype(np.float32))


def compute_valid_evasion_rate(evaluator, candidates):
    """Return the share of records for which any candidate, made valid by our own projection, evades."""
    return np.any(
        [
            evaluator.round_candidates(evaluator.scorer.encoder.decode(x, evaluator.feasible_set.start)).won
            for x in candidates
        ],
        0,
    ).mean()


def enumerate_evasions(detector, records):
    """Return which records are evaded by a dense grid over one field at a time."""
    evaluator, found = (
        AttackEvaluator.from_records(detector.scorer, records, Threat.sparse(1)),
        np.zeros(len(records), bool),
    )
    for column in np.flatnonzero(~records.schema.is_category):
        grid = detector.encoder.unscale_column(column, np.linspace(0, 1, GRID_SIZE))
        for value in np.unique(evaluator.feasible_set.quantize_values(grid, np.zeros(len(grid), int), column)):
            rows = np.flatnonzero(~found)
            trial = evaluator.feasible_set.start[rows]
            trial[:, column] = value
            found[rows] = evaluator[rows].meets_goal(trial)
    return found


def main():
    logging.getLogger("art").setLevel("ERROR")
    (train, test), shipped, rows = read_nsl_kdd(), Detector.load("nsl-kdd"), []
    x, is_benign = shipped.encoder.encode(train), ~train.is_attack
    models = {name: train_baseline(name, shipped.encoder, train) for name in ("MLP", "LightGBM")}
    peer_attacks = {"ART": attack_with_art, "Foolbox": attack_with_foolbox} | (
        {"A2PM": attack_with_a2pm} if importlib.util.find_spec("a2pm") else {}
    )

    def sample_detected(detector, count):
        return sample_records(test[test.is_attack & (detector.scorer.predict_codes(test) != 0)], count, 0)

    for name, detector in models.items():
        records, benign = (
            sample_detected(detector, RECORD_COUNT),
            x[is_benign & (detector.scorer.predict_codes(train) == 0)][:2000],
        )
        for threat in (Threat.realistic(test.schema), Threat.sparse(3)):
            evaluator = AttackEvaluator.from_records(detector.scorer, records, threat)
            peer_rates = [
                compute_valid_evasion_rate(
                    evaluator, peer_attack(detector, evaluator.feasible_set.encode_space(), benign)
                )
                for peer_attack in peer_attacks.values()
            ]
            ours = len(audit(detector, records, threat, curve=False).evasions) / len(records)
            rows.append([name, f"`{threat.name}`", *map(format_percentages, (ours, *peer_rates))])
    print(format_table(["Model", "Threat", "Audit", *peer_attacks], rows), end="\n\n")

    rows = []
    for name, detector in {
        "`standard`": Detector.train(train, "standard"),
        "`nsl-kdd`": shipped,
        "LightGBM": models["LightGBM"],
    }.items():
        records = sample_detected(detector, 2000)
        ours = audit(detector, records, "sparse", 1, curve=False).verdicts["verdict"].to_numpy() == "evaded"
        truth = enumerate_evasions(detector, records)
        rows.append([name, truth.sum(), np.sum(truth & ours), np.sum(ours & ~truth)])
    print(format_table(["Model", "Enumeration finds", "Of those, the audit finds", "Only the audit finds"], rows))


if __name__ == "__main__":
    main()

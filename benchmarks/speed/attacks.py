"""Attacks on encoded attack records of KDDTest+, with the same limits on steps and distance for all."""

from functools import partial

import foolbox
import numpy as np
import torch
from art.attacks import evasion

from benchmarks import peers
from benchmarks.speed import inputs
from benchmarks.speed.timing import compare_speed, describe_peer
from rnn_adv import FGSM, JSMA, PGD, CarliniWagner, DeepFool, Goal, Space

ART = "adversarial-robustness-toolbox"
EPSILON = 0.1


def _compare_attack(
    description, rows, attack, budget, art, foolbox_attack=None, *, targeted=True, batches=(256, 1024, 4096)
):
    detector, x = inputs.train_standard_detector(), inputs.encode_detected_attacks(rows)
    model, classes = detector.model, len(detector.classes)
    before = model.logits(x).argmax(1)
    goal = Goal.evasion(len(x), classes) if targeted else Goal.any_wrong(before, classes)
    normal = np.eye(classes, dtype=np.float32)[np.zeros(len(x), int)]
    module = peers.build_foolbox_model(peers.TorchNetwork(peers.stack_weights(model), model.temperature))

    def run_art(batch, probabilities):
        classifier = peers.build_art_classifier(detector, probabilities=probabilities)
        return art(classifier, batch_size=batch).generate(x, normal if targeted else None)

    def run_foolbox(rows):
        criterion_type = foolbox.criteria.TargetedMisclassification if targeted else foolbox.criteria.Misclassification
        criterion = criterion_type(torch.from_numpy(before[rows] * (not targeted)))
        crafted = foolbox_attack(module, torch.from_numpy(x[rows]), criterion)
        # Our attacks report success from one more forward pass. Foolbox's public call does that too, and also
        # validates and clips, so `run` and this check are the least that it takes to do the same work.
        criterion(crafted, module(crafted))
        return crafted.numpy()

    peer_jobs = {}
    for batch in batches:
        peer_jobs[describe_peer(ART, f"logits, batch {batch}")] = partial(run_art, batch, False)
        if foolbox_attack:
            peer_jobs[describe_peer("foolbox", f"batch {batch}")] = partial(
                peers.map_batches, run_foolbox, np.arange(len(x)), batch
            )
        else:
            peer_jobs[describe_peer(ART, f"probabilities, batch {batch}")] = partial(run_art, batch, True)

    def run_ours():
        return attack(model, Space.around(x, *budget), goal).x

    return compare_speed(
        description, len(x), run_ours, peer_jobs, lambda crafted: goal.is_met(model.logits(crafted).argmax(1)).mean()
    )


def measure_jsma():
    art = partial(evasion.SaliencyMapMethod, theta=0.5, gamma=0.1, verbose=False)
    return _compare_attack("JSMA, theta 0.5, a tenth of the inputs", 8192, JSMA(on="probabilities"), ("l0", 12), art)


def measure_fgsm():
    art = partial(evasion.FastGradientMethod, eps=EPSILON, targeted=True)
    foolbox_attack = partial(foolbox.attacks.LinfPGD(rel_stepsize=1, steps=1, random_start=False).run, epsilon=EPSILON)
    return _compare_attack(f"FGSM, epsilon {EPSILON}", 8192, FGSM(), ("linf", EPSILON), art, foolbox_attack)


def measure_pgd():
    settings = {"eps": EPSILON, "eps_step": EPSILON / 10, "max_iter": 40, "targeted": True, "verbose": False}
    foolbox_attack = partial(
        foolbox.attacks.LinfPGD(rel_stepsize=0.1, steps=40, random_start=False).run, epsilon=EPSILON
    )
    art = partial(evasion.ProjectedGradientDescentNumpy, **settings)
    return _compare_attack(f"PGD, 40 steps, epsilon {EPSILON}", 4096, PGD(), ("linf", EPSILON), art, foolbox_attack)


def measure_deepfool():
    art = partial(evasion.DeepFool, max_iter=50, epsilon=0.02, nb_grads=5, verbose=False)
    foolbox_attack = foolbox.attacks.L2DeepFoolAttack(steps=50, candidates=5).run
    return _compare_attack("DeepFool, 50 steps", 4096, DeepFool(), ("l2", None), art, foolbox_attack, targeted=False)


def measure_cw():
    settings = {"binary_search_steps": 5, "initial_const": 0.1}
    art = partial(evasion.CarliniL2Method, targeted=True, max_iter=50, verbose=False, **settings)
    foolbox_attack = foolbox.attacks.L2CarliniWagnerAttack(steps=50, stepsize=0.5, **settings).run
    return _compare_attack(
        "Carlini-Wagner, 5 x 50 steps", 1024, CarliniWagner(), ("l2", None), art, foolbox_attack, batches=(256, 1024)
    )

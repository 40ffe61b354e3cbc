"""Attacks search for changes that meet a goal. They only propose; `AttackEvaluator` validates."""

from rnn_adv.attacks.base import Attempt, GradientAttack, RecordAttack, Status
from rnn_adv.attacks.carlini_wagner import CarliniWagner
from rnn_adv.attacks.deepfool import DeepFool
from rnn_adv.attacks.goals import Goal
from rnn_adv.attacks.jsma import JSMA
from rnn_adv.attacks.lbfgs import LBFGS
from rnn_adv.attacks.pgd import FGSM, PGD
from rnn_adv.attacks.search import Search

type Attack = GradientAttack | Search | RecordAttack

# In ascending order of cost, as the audit runs them.
ATTACKS: dict[str, Attack] = {
    "fgsm": FGSM(),
    "jsma-single": JSMA(pairwise=False),
    "jsma": JSMA(),
    "deepfool": DeepFool(),
    "pgd": PGD(),
    "cw": CarliniWagner(),
    "lbfgs": LBFGS(),
    "search": Search(),
}

__all__ = [
    "ATTACKS", "FGSM", "JSMA", "LBFGS", "PGD", "Attack", "Attempt", "CarliniWagner", "DeepFool", "Goal",
    "GradientAttack", "RecordAttack", "Search", "Status",
]  # fmt: skip

"""Named training configurations. docs/training.md says how the values were chosen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, Literal

from rnn_adv.encoding import Scaling
from rnn_adv.errors import InputError, build_unknown_name_error
from rnn_adv.models.gelenbe.embedding import MAX_KNOTS

OBJECTIVES = ("loss", "accuracy", "macro-f1", "certified")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    hidden: tuple[int, ...] = (64, 32)
    knots: int = 2  # at most, for each numeric field; 2 is the paper's linear input
    scaling: Scaling = "log"
    headroom: float = 0.0  # how far beyond the training range the scales still increase, in multiples of that range
    optimizer: str = "adam"
    loss: Literal["cross-entropy", "squared"] = "cross-entropy"
    temperature: float = 20.0
    rate: float = 0.1  # Adam's peak; gradient descent keeps it throughout
    batch: int = 256
    epochs: int = 12
    least_batches: int = 100  # of an epoch, so that small data gets enough steps
    patience: int | None = None  # epochs without a better held-out loss before stopping; None keeps the last
    balance: float = 0.5  # classes are drawn in proportion to their size to this power
    type_balance: float | None = None  # if set, the attacks' share is split likewise among their labels
    held_out: float = 0.1
    false_alarms: float | None = None  # None decides by the largest output
    folds: int = 0  # of the cross-validation that sets the threshold if too few benign records are held out
    # With cross-validation, the threshold is lowered if each further false alarm catches more attacks than this.
    false_alarm_cost: float | None = None

    # Hardening. Weights are relative to the loss on real records.
    contrast_weight: float = 0.0  # synthetic negatives
    far_weight: float = 0.0  # bounds on synthetic negatives far from normal
    outlier_weight: float = 0.0  # synthetic negatives with a value far above the training range; needs `headroom`
    leniency: float = 0.0  # share of benign records in which a field or two are replaced, and that stay benign
    rarity: float = 0.6  # how much synthetic negatives favor rare categories, from 0 to 1
    sparse_weight: float = 0.0  # bounds on attacks under the sparse threat
    sparse_budget: int = 3
    realistic_weight: float = 0.0  # bounds on attacks under the realistic threat
    bound_share: float = 0.2  # attacks that are bounded under each threat, for each row of a batch
    ramp: float = 0.35  # share of training over which the bounded boxes grow to their full size

    # Swarms. An epoch spends `evaluations` on one sample of `batch` rows.
    objective: str = "loss"
    population: int = 30
    evaluations: int = 1000

    def __post_init__(self) -> None:
        if self.optimizer not in _BY_OPTIMIZER:
            raise build_unknown_name_error("optimizer", self.optimizer, _BY_OPTIMIZER)
        if self.objective not in OBJECTIVES:
            raise build_unknown_name_error("objective", self.objective, OBJECTIVES)
        if min(self.epochs, self.batch, self.population - 1, *self.hidden) < 1 or not 0 < self.rate < math.inf:
            raise InputError("epochs, batch size, layer sizes and learning rate must be positive")
        if self.false_alarms is not None and not 0 < self.false_alarms < 1:
            raise InputError(
                f"the false-alarm rate is a share between 0 and 1, such as 0.01, not {self.false_alarms:g}"
            )
        if not (isinstance(self.knots, Integral) and 2 <= self.knots <= MAX_KNOTS):
            raise InputError(f"knots must be an integer from 2 to {MAX_KNOTS}, not {self.knots!r}")
        if not (self.ramp > 0 and 0 < self.bound_share <= 1):
            raise InputError(f"ramp ({self.ramp:g}) must be positive, and bound_share ({self.bound_share:g}) in (0, 1]")
        if not 0 <= self.held_out < 1:
            raise InputError("the held-out share must lie between 0 and 1")
        if self.objective != "loss" and not self.is_swarm:
            raise InputError(f"the objective {self.objective} has no gradient; it needs the optimizer abc or pso")
        if self.is_hardened and self.optimizer != "adam":
            raise InputError(
                f"the recipe {self.name} trains with adam; train with it first, then fine-tune with "
                "--start MODEL --optimizer pso"
            )

    @property
    def is_hardened(self) -> bool:
        return bool(self.contrast_weight or self.far_weight or self.sparse_weight or self.realistic_weight)

    @property
    def is_swarm(self) -> bool:
        return self.optimizer in ("abc", "pso")


_SWARM = {
    "knots": 2,
    "scaling": "quantile",
    "balance": 0.8,
    "loss": "cross-entropy",
    "temperature": 20.0,
    "batch": 1024,
    "epochs": 40,
}
# Settings implied by an optimizer other than the recipe's own.
_BY_OPTIMIZER: dict[str, dict[str, Any]] = {
    "adam": {"rate": 0.1},
    "gd": {
        "balance": 1.0,
        "loss": "squared",
        "temperature": 1.0,
        "rate": 0.001,
        "batch": 128,
        "epochs": 100,
        "patience": 10,
    },
    "abc": _SWARM | {"population": 6},  # each source must find every gain itself, so few sources go further
    "pso": _SWARM,
}

RECIPES = {
    "hardened": Recipe(
        name="hardened", hidden=(64,), knots=12, temperature=10.0, rate=0.06, epochs=20, least_batches=50,
        balance=0.7, type_balance=0.5, false_alarms=0.03, folds=3, false_alarm_cost=3.0, contrast_weight=1.0,
        far_weight=0.3, sparse_weight=1.0, realistic_weight=1.0, bound_share=0.125, ramp=0.5,
    ),
    "standard": Recipe(
        name="standard", rate=0.01, epochs=8, least_batches=440, patience=3, balance=0.2, type_balance=0.4, folds=3
    ),
    "thorough": Recipe(
        name="thorough", hidden=(128,), knots=24, scaling="quantile", rate=0.04, epochs=40, balance=0.8, folds=3
    ),
    "paper": Recipe(name="paper", scaling="minmax", optimizer="gd", folds=3, **_BY_OPTIMIZER["gd"]),
}  # fmt: skip
BENIGN = Recipe(
    name="benign", headroom=1e6, temperature=10.0, false_alarms=0.01, folds=3, contrast_weight=1.0, far_weight=0.3,
    outlier_weight=1.0, leniency=0.3,
)  # fmt: skip


def recipe_for(recipe: Recipe | str, **changes: Any) -> Recipe:
    """Return `recipe`, or the recipe of that name, with the `changes` that are not None."""
    if isinstance(recipe, str):
        if recipe not in RECIPES:
            raise build_unknown_name_error("recipe", recipe, RECIPES)
        recipe = RECIPES[recipe]
    changes = {name: value for name, value in changes.items() if value is not None}
    for name in changes.keys() - (settings := [setting.name for setting in fields(Recipe)]):
        raise build_unknown_name_error("training setting", name, settings)
    if changes.get("optimizer", recipe.optimizer) != recipe.optimizer:
        changes = _BY_OPTIMIZER.get(changes["optimizer"], {}) | changes
    if "false_alarms" in changes:  # a requested rate is a limit, whatever it costs
        changes.setdefault("false_alarm_cost", None)
    try:
        return replace(recipe, **changes)
    except TypeError:
        raise InputError(f"settings take numbers, and hidden a tuple of them, unlike some of {changes}") from None


def choose_recipe(recipe: Recipe | str | None, benign: bool, tuned: Mapping[str, Any] | None, **changes: Any) -> Recipe:
    """Return the recipe for the arguments of `Detector.train`. `tuned` is the stored recipe to fine-tune."""
    if benign:
        if tuned is not None or (isinstance(recipe, str) and recipe != "hardened"):
            raise InputError("learning from normal traffic alone has its own recipe; leave out --recipe and --start")
        return recipe_for(recipe if isinstance(recipe, Recipe) else BENIGN, **changes)
    if tuned is not None:
        if changes.get("optimizer") not in ("abc", "pso"):
            raise InputError("fine-tuning needs the optimizer abc or pso")
        # Lowering the plain loss of a hardened network would undo its hardening.
        defaults = {
            "name": f"{tuned.get('name')}, fine-tuned",
            "false_alarms": tuned.get("false_alarms"),
            "balance": 1.0,
            "epochs": 10,
        }
        defaults["objective"] = "certified" if str(tuned.get("name")).startswith("hardened") else "loss"
        return recipe_for(
            "standard", **(defaults | {name: value for name, value in changes.items() if value is not None})
        )
    return recipe_for(recipe or ("hardened" if changes.get("optimizer") in (None, "adam") else "standard"), **changes)

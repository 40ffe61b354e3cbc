"""The interfaces through which attacks and verifiers use a model. Class 0 is always the benign class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import TYPE_CHECKING, Protocol

from rnn_adv.arrays import Array
from rnn_adv.schema import Records

if TYPE_CHECKING:
    from rnn_adv.encoding import Encoder
    from rnn_adv.models.interval_program import IntervalProgram

# Maps a gradient with respect to the logits to the gradient with respect to the inputs (float32, C order).
type Pullback = Callable[[Array], Array]


class Capability(Flag):
    """The protocols that a model implements. Every model declares them in its `capabilities` attribute."""

    ENCODED_INPUT = auto()  # `Model`
    RECORD_INPUT = auto()  # `RecordModel`; takes precedence for scoring records
    GRADIENTS = auto()  # `Differentiable`
    BOUNDS = auto()  # `Bounded`
    EXACT_SEARCH = auto()  # `Searchable`
    OWN_DECISIONS = auto()  # `SelfChecking`
    THREAD_SAFE = auto()  # its methods may be called concurrently


class Model(Protocol):
    def logits(self, x: Array) -> Array:
        """Return float64 logits of shape (row_count, class_count) for float32 encoded inputs `x`."""


class RecordModel(Protocol):
    def record_logits(self, records: Records) -> Array:
        """Return float64 logits of shape (record_count, class_count). The model does its own encoding."""


class Differentiable(Model, Protocol):
    def linearize(self, x: Array) -> tuple[Array, Pullback]:
        """Return `logits(x)` and the vector-Jacobian product at `x`, which may be called repeatedly."""


@dataclass(frozen=True)
class Box:
    """Encoded inputs between `low` and `high`, of which at most `budget` `counted` ones differ from `start`."""

    start: Array
    low: Array
    high: Array
    counted: Array
    budget: Array  # shape (row_count,); the others have shape (row_count, input_count)

    def __getitem__(self, rows: Array | slice | int) -> Box:
        return Box(self.start[rows], self.low[rows], self.high[rows], self.counted[rows], self.budget[rows])


@dataclass(frozen=True)
class LowerBound:
    """A sound lower bound on each row's score, with heuristics for branching and for counterexample search."""

    score: Array
    branching_scores: Array  # per input: its contribution to the bound's slack
    descent_direction: Array  # per input: positive where an increase is expected to lower the score


class Bounded(Protocol):
    def compute_lower_bound(self, box: Box) -> Array:
        """Return a lower bound on the score that float32 arithmetic gives anywhere in each row's box."""

    def compute_tight_bound(self, box: Box, threshold: float) -> LowerBound:
        """Return a linear-relaxation lower bound, tightest near `threshold`, and branching scores."""

    def select_classes(self, indices: Sequence[int]) -> Bounded:
        """Return the same model with only the logits at `indices`, in that order."""


class NotVerifiableError(Exception):
    """A model cannot be verified exactly. The message completes the sentence "no proof, because ..."."""


@dataclass(frozen=True, eq=False)
class Domain:
    """For each record, the records that an attacker can reach, in raw units. Matrices have a row per record."""

    start: Array
    low: Array  # derived fields stay at their start in `low` and `high`
    high: Array
    steps: Array  # per field: the grid of changed values, or 0
    is_independent: Array  # per field: True if the attacker sets it, False if it is derived
    allowed_categories: dict[int, Array]  # per categorical column that may switch: a mask over its categories
    field_budget: int
    program: IntervalProgram  # formulas of derived fields, relations, and an L2 budget
    active_statements: Array  # a relation that the real record breaks is not demanded of the attacker


@dataclass(frozen=True)
class SearchResult:
    """Candidates that meet the goal or lie within rounding of it; the model itself must confirm them."""

    is_exhausted: Array  # per record: True if nothing but its candidates can meet the goal
    record_indices: Array  # per candidate
    candidates: Array  # (candidate_count, field_count)


class Solver(Protocol):
    def search_domain(self, domain: Domain, max_work: int, max_candidates: int) -> SearchResult:
        """Search each record's domain completely, unless that takes over `max_work` node visits or candidates."""


class Searchable(Protocol):
    def create_solvers(
        self, encoder: Encoder, records: Records, threshold: float, seeks_alerts: bool
    ) -> Sequence[Solver]:
        """Return solvers for the domains of `records`, or raise `NotVerifiableError`.

        The goal, no alert or with `seeks_alerts` an alert, is reachable if any of the solvers can reach it.
        """


class SelfChecking(Protocol):
    def check_decisions(self, encoder: Encoder, records: Records) -> None:
        """Raise `InputError` unless the logits of `records` imply the decisions of the model's own `predict`."""

"""Population optimizers. Each minimises a function that scores a whole population, a row per member, in one call."""

from collections.abc import Callable

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_kernel

type CostFunction = Callable[[Array], Array]


class Swarm:
    """`best` holds each member's best position so far, and `costs` its cost."""

    def __init__(self, population: Array, low: float, high: float, rng: np.random.Generator) -> None:
        self.best, self.low, self.high, self.rng = population.astype(np.float32), np.float32(low), np.float32(high), rng
        self.costs = np.full(len(population), np.inf)

    @property
    def global_best(self) -> Array:
        return self.best[np.argmin(self.costs)]

    def evaluate_population(self, cost_function: CostFunction) -> None:
        """Evaluate every member's best position. Call this first, and whenever `cost_function` changes."""
        self.costs = cost_function(self.best)

    def step(self, cost_function: CostFunction) -> None:
        raise NotImplementedError


class ParticleSwarm(Swarm):
    """Global-best PSO (Kennedy and Eberhart, 1995) with Clerc's constriction coefficients."""

    inertia, acceleration_limit = 0.7298, 1.49618

    def __init__(self, population: Array, low: float, high: float, rng: np.random.Generator) -> None:
        super().__init__(population, low, high, rng)
        self.position = self.best.copy()
        self.velocity = (self.best[rng.permutation(len(self.best))] - self.best) / np.float32(2)
        self.max_speed = np.float32(2 * self.best.std(0).max())

    def step(self, cost_function: CostFunction) -> None:
        draws = self.rng.bit_generator.random_raw(-(-self.position.size // 4)).view(np.uint8)
        limits = (self.low, self.high, self.max_speed)
        _move_particles(
            self.position,
            self.velocity,
            self.best,
            self.global_best.copy(),
            draws,
            self.inertia,
            self.acceleration_limit,
            limits,
        )
        costs = cost_function(self.position)
        is_improved = costs < self.costs
        self.best[is_improved], self.costs[is_improved] = self.position[is_improved], costs[is_improved]


@compile_kernel
def _move_particles(
    position: Array, velocity: Array, best: Array, global_best: Array, draws: Array,
    inertia: float, acceleration_limit: float, limits: tuple[float, float, float],
) -> None:  # fmt: skip
    """Each random weight is one byte of `draws`: drawing floats would cost more than scoring the network."""
    (low, high, max_speed), size, unit = limits, position.shape[1], np.float32(acceleration_limit / 255)
    for member in range(len(position)):
        current, speed, personal_best = position[member], velocity[member], best[member]
        personal_draws, global_draws = draws[2 * member * size :], draws[(2 * member + 1) * size :]
        for i in range(size):
            acceleration = np.float32(personal_draws[i]) * (personal_best[i] - current[i])
            acceleration += np.float32(global_draws[i]) * (global_best[i] - current[i])
            speed[i] = min(max(np.float32(inertia) * speed[i] + unit * acceleration, -max_speed), max_speed)
            current[i] = min(max(current[i] + speed[i], low), high)


class BeeColony(Swarm):
    """Artificial Bee Colony (Karaboga, 2005).

    The original changes one coordinate per visit, which cannot move thousands of weights; here a visit changes a
    share of them (Akay and Karaboga, 2012). Onlookers choose by rank, and also move toward the best source.
    """

    share = 0.005

    def __init__(self, population: Array, low: float, high: float, rng: np.random.Generator) -> None:
        super().__init__(population, low, high, rng)
        self.initial_positions, self.failures = self.best.copy(), np.zeros(len(population), int)
        self.trial_limit = 10 * len(population)

    def _visit_sources(self, sources: Array, cost_function: CostFunction, attraction: float) -> None:
        count, size = self.best.shape
        shape = (count, max(1, int(self.share * size)))
        coordinates, partners = (
            self.rng.integers(0, size, shape),
            (sources + self.rng.integers(1, count, count)) % count,
        )
        trials = self.best[sources]
        draws = self.rng.random((2, *shape), np.float32)
        _mutate_sources(
            trials, self.best, partners, self.global_best, coordinates, draws, attraction, self.low, self.high
        )
        for source, trial, cost in zip(sources, trials, cost_function(trials), strict=True):
            self.failures[source] += 1
            if cost < self.costs[source]:
                self.best[source], self.costs[source], self.failures[source] = trial, cost, 0

    def step(self, cost_function: CostFunction) -> None:
        count = len(self.best)
        self._visit_sources(np.arange(count), cost_function, 0.0)
        rank_weights = count - np.argsort(np.argsort(self.costs))
        self._visit_sources(self.rng.choice(count, count, p=rank_weights / rank_weights.sum()), cost_function, 1.5)
        stalest = np.argmax(np.where(self.costs > self.costs.min(), self.failures, 0))
        if self.failures[stalest] > self.trial_limit and self.costs[stalest] > self.costs.min():  # a scout
            self.best[stalest] = self.initial_positions[
                self.rng.integers(0, count, self.best.shape[1]), np.arange(self.best.shape[1])
            ]
            self.costs[stalest], self.failures[stalest] = cost_function(self.best[stalest][None])[0], 0


@compile_kernel
def _mutate_sources(
    trials: Array,
    sources: Array,
    partners: Array,
    global_best: Array,
    coordinates: Array,
    draws: Array,
    attraction: float,
    low: float,
    high: float,
) -> None:
    for bee in range(len(trials)):
        for k in range(coordinates.shape[1]):
            i = coordinates[bee, k]
            current = trials[bee, i]
            moved = (
                current
                + (2 * draws[0, bee, k] - 1) * (current - sources[partners[bee], i])
                + attraction * draws[1, bee, k] * (global_best[i] - current)
            )
            trials[bee, i] = min(max(moved, low), high)


SWARMS = {"pso": ParticleSwarm, "abc": BeeColony}

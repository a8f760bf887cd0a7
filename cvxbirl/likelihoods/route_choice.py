"""The causal-entropy likelihood of trips with goals, on the route-choice agent.

It is a sum over blocks of goals, which are independent. Nothing of the size states times goals is
kept: the value and each kind of derivative are a pass over the blocks, made when first read.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from cvxbirl import switches
from cvxbirl.agents.goal_blocks import GoalBlock
from cvxbirl.agents.links import Batch
from cvxbirl.agents.route_trips import cores_for, has_blocks
from cvxbirl.agents.soft import Soft
from cvxbirl.errors import InputError
from cvxbirl.likelihoods.boltzmann import Boltzmann
from cvxbirl.likelihoods.choices import SoftmaxChoices
from cvxbirl.likelihoods.objectives import Differentiable, Point, soft_loop_cost
from cvxbirl.likelihoods.route_blocks import Decisions, DecisionScores
from cvxbirl.likelihoods.scores import Scores, membership
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Implicit, Symmetric
from cvxbirl.numerics.workers import Workers

T = TypeVar("T")

MAX_SCORES = 150_000_000  # the limit on decisions times weights; so many scores take 1.2 GB
# The log-odds are averaged over an evenly spread sample of the goals. It has enough goals to make
# this many links in all, and at least SAMPLED_GOALS.
SAMPLED_LINKS = 200_000
SAMPLED_GOALS = 8


class InBlocks(Differentiable):
    """The causal-entropy likelihood as a sum over blocks of goals, which `workers` share out."""

    agent = Soft()
    is_probability = True
    ignores_constant = True
    ignores_shaping = True
    soft = True
    workers: Workers

    def __init__(self, problem: Problem) -> None:
        assert problem.demos is not None
        if len(problem.features) > switches.ROUTE_WEIGHTS:
            raise InputError(
                f"With {problem.n_goals:,} goals on this model, a fit is limited to "
                f"{switches.ROUTE_WEIGHTS} weights, and there are {len(problem.features):,}. "
                "Give the links a few features, such as their length, or fit the trajectories of "
                "fewer goals."
            )
        self.problem = problem
        self.demos = problem.demos
        self.loop_cost = soft_loop_cost(problem)

    @staticmethod
    def on_copies(problem: Problem) -> SoftmaxChoices:
        """The same likelihood, with a copy of the states for each goal."""
        return SoftmaxChoices(Boltzmann(), Soft(), problem)

    def barriers(self) -> Iterator[Differentiable]:
        """Those of the general likelihood: they count decisions in every state of every copy."""
        if self.problem.can_stack:
            yield from self.on_copies(self.problem).barriers()


def check_scores(decisions: int, problem: Problem) -> None:
    """Refuse more distinct decisions than there is room for, with a score for each weight."""
    if decisions * len(problem.features) > MAX_SCORES:
        raise InputError(
            f"{decisions:,} distinct decisions times {len(problem.features)} weights is past the "
            f"limit of {MAX_SCORES:,} for blocks of goals. Use fewer features, or fit a sample of "
            "the trajectories."
        )


class Trips(InBlocks):
    """On a network, where no block needs a copy of the model."""

    @staticmethod
    def suits(problem: Problem) -> bool:
        """Whether this is route choice with goals, and copies of the model are no quicker."""
        if not (problem.has_goals and has_blocks(problem.mdp, problem.copy_goals)):
            return False
        return len(problem.features) <= switches.ROUTE_WEIGHTS or not problem.can_stack

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.decisions = Decisions(problem)
        check_scores(len(self.decisions.taken), problem)
        self.workers = cores_for(self.decisions.links)

    def at(self, weights: Array, warm: Point | None = None) -> Point:
        """If the Hessian was read at `warm`, the pass for the value finds it here too."""
        with_hessian = isinstance(warm, TripsPoint) and warm.hessian_was_read
        return TripsPoint(self, np.array(weights, float), with_hessian)


class TripsPoint(Point):
    """The log-likelihood of the trips at some weights.

    Attributes:
        logs: the log-probability of each distinct decision.
    """

    def __init__(self, trips: Trips, weights: Array, with_hessian: bool) -> None:
        self.trips = trips
        self.decisions = trips.decisions
        self.weights = weights
        self.hessian_was_read = False
        self._moments: Sequence[tuple[Array, Array]] = ()  # of each block, once they are known
        parts: Iterable[tuple[Array, Array]]
        if with_hessian:
            parts, self._moments = zip(*self._over_blocks(Decisions.with_moments))
        else:
            parts = self._over_blocks(Decisions.log_probabilities)
        self.logs = np.empty(len(self.decisions.taken))
        for rows, logs in parts:
            self.logs[rows] = logs
        self.value = float(self.decisions.counts @ self.logs)

    @cached_property
    def gradient(self) -> Array:
        """The features' observed total, less their expected one."""
        decisions = self.decisions
        at_hand = [expected for expected, _ in self._moments]
        expected = sum(at_hand or self._over_blocks(Decisions.expected))
        counts = np.bincount(decisions.taken, decisions.counts, len(decisions.links))
        return (decisions.features @ counts - expected) * decisions.sizes

    @cached_property
    def information(self) -> Symmetric:
        return self._unscaled(self._information)

    @cached_property
    def curvature(self) -> Symmetric:
        return self._unscaled(lambda: self._decision_scores.fisher)

    @cached_property
    def log_odds(self) -> Symmetric:
        return self._unscaled(self._log_odds)

    @cached_property
    def scores(self) -> Scores:
        table = self._decision_scores.scores
        demos = self.trips.demos
        return Scores.of_table(
            table,
            self.decisions.counts,
            membership(demos.trajectory, self.decisions.row, len(table)),
            demos.weights,
        )

    @property
    def ties(self) -> Array:
        return self._decision_scores.ties[self.decisions.row]

    @property
    def by_trajectory(self) -> Array:
        return np.bincount(self.trips.demos.trajectory, self.logs[self.decisions.row])

    def _over_blocks(self, work: Callable[[Decisions, GoalBlock], T]) -> Iterator[T]:
        """The blocks' results in a fixed order, so that sums are the same on any workers."""
        self.decisions.routes(self.weights)  # refuses values that diverge, and is shared by threads
        on_batch = partial(Decisions.on_batch, work=work, weights=self.weights)
        numbers = range(len(self.decisions.batches))
        for results in self.trips.workers.map(on_batch, self.decisions, numbers):
            yield from results

    def _unscaled(self, entries: Callable[[], Array]) -> Symmetric:
        """A matrix in the weights, from its entries in weights times `sizes`."""
        sizes = self.decisions.sizes
        return Implicit.of(lambda: entries() * np.outer(sizes, sizes))

    def _information(self) -> Array:
        self.hessian_was_read = True
        if not self._moments:
            self._moments = list(self._over_blocks(Decisions.moments))
        return np.sum([hessian for _, hessian in self._moments], axis=0)

    @cached_property
    def _decision_scores(self) -> DecisionScores:
        """Those of all the blocks, put together."""
        count = len(self.logs)
        sizes = self.decisions.sizes
        scores = np.empty((count, len(sizes)))
        ties = np.empty(count, bool)
        fisher = np.zeros((len(sizes), len(sizes)))
        for part in self._over_blocks(Decisions.scores):
            scores[part.rows] = part.scores * sizes
            ties[part.rows] = part.ties
            fisher += part.fisher
        return DecisionScores(np.arange(count), scores, ties, fisher)

    def _log_odds(self) -> Array:
        """The entries of `log_odds`, from a sample of the goals."""
        decisions = self.decisions
        routes = self.decisions.routes(self.weights)
        goals = [own for batch in decisions.batches for own in batch.goals]
        at_a_time = max(SAMPLED_LINKS // len(decisions.links), 1)
        count = min(max(at_a_time, SAMPLED_GOALS), len(goals))
        sample = Batch.of([goals[n * len(goals) // count] for n in range(count)]).split(at_a_time)
        blocks = (block for batch in sample for block in routes.blocks(batch))
        totals, counts = zip(*map(decisions.log_odds, blocks))
        return np.sum(totals, axis=0) / sum(counts)

"""The causal-entropy likelihood of goals on any model, with copies for a few goals at a time.

The log-likelihood is a sum over goals. Each block of them becomes an ordinary problem without
goals, is evaluated, and is dropped. Only sums and the scores of the decisions are kept.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import scipy.sparse as sp

from cvxbirl import switches
from cvxbirl.likelihoods.objectives import Point
from cvxbirl.likelihoods.route_choice import InBlocks, check_scores
from cvxbirl.likelihoods.scores import Scores
from cvxbirl.model.goals import shared_copies
from cvxbirl.model.problem import Problem
from cvxbirl.model.sizes import TO_FIT, Size
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.numerics.symmetric import Implicit, Symmetric
from cvxbirl.numerics.workers import Cores

T = TypeVar("T")

SHARING_PAYS = 4  # goals to a copy, on average, from which sharing saves more than it costs


class GoalCopies(InBlocks):
    """From the likelihood of each block's copies of the model."""

    @staticmethod
    def suits(problem: Problem) -> bool:
        """Whether a copy for each goal would not fit, or many goals can share one."""
        if not problem.can_stack:
            return True
        is_large = problem.n_goals * problem.mdp.transitions.nnz > switches.BLOCK_TRANSITIONS
        if not is_large or problem.n_goals == 1 or len(problem.features) > switches.FEW_WEIGHTS:
            return False
        assert problem.demos is not None
        copies = shared_copies(problem.mdp, problem.demos).max() + 1
        return problem.n_goals >= SHARING_PAYS * copies

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        demos = self.demos
        keys = demos.goals[demos.trajectory] * problem.mdp.available.size + demos.pairs(problem.mdp)
        check_scores(len(np.unique(keys)), problem)
        self.blocks = problem.goal_blocks()
        copies = max(switches.BLOCK_TRANSITIONS / problem.mdp.transitions.nnz, 1)
        self.workers = Cores(Size.of(problem.features, copies).bytes(TO_FIT))

    def at(self, weights: Array, warm: Point | None = None) -> Point:
        return CopiesPoint(self, np.array(weights, float))


@dataclass(frozen=True, eq=False)
class _Sample:
    """What standard errors need of one block."""

    scores: Array  # (n, K), of its distinct decisions
    counts: Array  # (n,)
    trajectories: Sparse  # how often each of its trajectories holds each decision
    ties: Array  # for each of its demonstrated decisions, as `Point.ties`
    log_odds: Array  # (K, K), summed over its open pairs
    pairs: int


class CopiesPoint(Point):
    """The sum over the blocks. Planning costs the most, so one pass gives all that a step needs."""

    def __init__(self, objective: GoalCopies, weights: Array) -> None:
        self.objective = objective
        self.weights = weights
        logs, gradients, curvatures, informations = zip(*self._over_blocks(_for_a_step))
        self._gradient = np.sum(gradients, axis=0)
        self._curvature = np.sum(curvatures, axis=0)
        self._information = np.sum(informations, axis=0)
        self._order = np.argsort(np.concatenate(objective.blocks))  # each trajectory's place
        self._logs = np.concatenate(logs)[self._order]
        self.value = float(objective.demos.weights @ self._logs)

    @property
    def gradient(self) -> Array:
        return self._gradient

    @cached_property
    def curvature(self) -> Symmetric:
        return Implicit.of(self._curvature.copy)

    @cached_property
    def information(self) -> Symmetric:
        return Implicit.of(self._information.copy)

    @property
    def by_trajectory(self) -> Array:
        return self._logs

    @property
    def ties(self) -> Array:
        by_block = np.argsort(self._order[self.objective.demos.trajectory], kind="stable")
        ties = np.empty(len(by_block), bool)
        ties[by_block] = np.concatenate([sample.ties for sample in self._samples])
        return ties

    @cached_property
    def log_odds(self) -> Symmetric:
        total = np.sum([sample.log_odds for sample in self._samples], axis=0)
        pairs = sum(sample.pairs for sample in self._samples)
        return Implicit.of(lambda: total / pairs)

    @cached_property
    def scores(self) -> Scores:
        samples = self._samples
        trajectories = sp.block_diag([sample.trajectories for sample in samples], format="csr")
        return Scores.of_table(
            np.vstack([sample.scores for sample in samples]),
            np.concatenate([sample.counts for sample in samples]),
            sp.csr_array(trajectories[self._order]),
            self.objective.demos.weights,
        )

    @cached_property
    def _samples(self) -> list[_Sample]:
        return list(self._over_blocks(_sample))

    def _over_blocks(self, work: Callable[[Problem, Point], T]) -> Iterator[T]:
        objective = self.objective
        on_block = partial(_on_block, work=work, weights=self.weights)
        return objective.workers.map(on_block, objective.problem, objective.blocks)


def _on_block(
    problem: Problem, trajectories: Array, work: Callable[[Problem, Point], T], weights: Array
) -> T:
    """The work's result, on the likelihood of these trajectories alone."""
    block = problem.block(trajectories)
    return work(block, InBlocks.on_copies(block).at(weights))


def _for_a_step(block: Problem, point: Point) -> tuple[Array, Array, Array, Array]:
    return point.by_trajectory, point.gradient, point.curvature.dense, point.information.dense


def _sample(block: Problem, point: Point) -> _Sample:
    scores = point.scores
    behaviour = point.behaviour
    assert scores is not None and behaviour is not None and block.demos is not None
    states = block.demos.state
    has_choice = block.mdp.available[states].sum(axis=1) > 1
    taken = np.unique(scores.trajectories.indices)
    pairs = int(block.mdp.available.sum())
    return _Sample(
        scores.table[taken],
        scores.counts[taken],
        scores.trajectories[:, taken],
        behaviour.ties(states) & has_choice,
        pairs * point.log_odds.dense,
        pairs,
    )

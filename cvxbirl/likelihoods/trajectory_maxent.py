"""The paper's f_E: maximum entropy over whole trajectories (Lemma 5).

With X a path's visits, discounted or not, Φ the features and Z the partition function of its start,

    log P = X·Φw + log ΠT - log Z,    gradient = Φᵀ(X - E[X]),    Hessian = -Φᵀ Cov[X] Φ.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import scipy.sparse as sp

from cvxbirl.agents.base import Behaviour
from cvxbirl.agents.path_moves import Moves, distinct_rows
from cvxbirl.agents.path_steps import rewarded_steps
from cvxbirl.agents.paths import Paths, PathStarts
from cvxbirl.agents.trajectories import FirstStep, Trajectories, check_horizon
from cvxbirl.errors import InputError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.likelihoods.scores import Scores, membership
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import NONE, Array, Sparse, entry_rows, stored_at
from cvxbirl.numerics.symmetric import Implicit, Symmetric
from cvxbirl.priors import Auto


@dataclass(frozen=True)
class TrajectoryMaxEnt(Likelihood):
    """An expert who picks a whole trajectory, better ones exponentially more often.

    It is Σ log [exp(Σ γ^(h-1) R) ΠT / Z], where h counts the steps and ΠT is the probability of
    the moves. Z sums the numerator over the paths with the trajectory's first state and length.

    Z includes the paths that end sooner. A trajectory that ends is measured against the longest
    one's horizon, so that its length counts as a choice. A gap in `step` starts a new trajectory.

    Args:
        discounted: whether γ is the model's discount, as Choi and Kim print Lemma 5, or 1, as in
            Ziebart's own model. A discounted agent is nearly random late in a long path, so its
            weights grow with the time watched.
    """

    default_prior = Auto()
    discounted: bool = True

    def __post_init__(self) -> None:
        if self.discounted not in (True, False):
            raise InputError(
                f"TrajectoryMaxEnt: discounted must be True or False, not {self.discounted!r}. "
                "The discount itself is the model's."
            )

    def objective(self, problem: Problem) -> Differentiable:
        if problem.demos is None:
            raise InputError(
                "maxent is a distribution over whole trajectories, so it cannot fit a policy. "
                "Give demonstrations, or use causal-maxent."
            )
        longest = int(_lengths(problem.mdp, problem.demos).max())
        check_horizon(longest, problem.mdp.n_states, problem.n_goals)  # before any copy is made
        return WholePaths(problem, Trajectories(longest, bool(self.discounted)))


def _lengths(mdp: MDP, demos: Demonstrations) -> Array:
    """The lengths of the observed paths: trajectories, cut at each gap and impossible step."""
    joined = demos.continues & (demos.chances(mdp) > 0)
    return np.diff(np.flatnonzero(~joined), prepend=-1)


@dataclass(frozen=True, eq=False)
class Observed:
    """N observed paths."""

    visits: Sparse  # (N, M): X
    log_chances: Array  # (N,): log ΠT
    start: Array  # (N,): an index of `starts`
    trajectory: Array  # (N,): the one that each is part of
    weights: Array  # of the trajectories
    starts: PathStarts

    @classmethod
    def of(cls, mdp: MDP, demos: Demonstrations, moves: Moves) -> "Observed":
        """The paths in the demonstrations, on those of the moves that they could have reached."""
        lengths = _lengths(mdp, demos)
        pairs = demos.pairs(mdp)
        longest = int(lengths.max())
        lasts = np.cumsum(lengths) - 1
        firsts = lasts - lengths + 1
        path = np.repeat(np.arange(len(lengths)), lengths)

        moves = moves.near(demos.state[firsts], longest)
        taken = moves.of_pair[pairs]

        step = np.arange(len(path)) - firsts[path]
        is_rewarded = step < rewarded_steps(moves.discount, longest)
        discounts = np.where(is_rewarded, moves.discount**step, 0)
        visits = sp.csr_array((discounts, (path, taken)), (len(lasts), len(moves)))
        visits.eliminate_zeros()

        # The last step counts only if the path ends there, before the horizon.
        ending = (mdp.transitions @ mdp.ends)[pairs[lasts]]
        final = demos.next_state[lasts]
        ended = (ending > 0) & ((final == NONE) | mdp.ends[final]) & (lengths < longest)
        chances = demos.chances(mdp).astype(float)
        chances[lasts] = np.where(ended, ending, 1)
        log_chances = np.bincount(path, np.log(chances))

        # A path that ended is measured against the longest horizon, so its length is a choice.
        keys = np.where(ended, longest, lengths) * mdp.n_states + moves.state[taken[firsts]]
        keys, start = np.unique(keys, return_inverse=True)
        horizons, states = np.divmod(keys, mdp.n_states)
        starts = PathStarts(moves, states, horizons, np.bincount(start, demos.copies[firsts]))
        return cls(visits, log_chances, start, demos.trajectory[firsts], demos.weights, starts)

    @cached_property
    def totals(self) -> tuple[Array, float]:
        """Σ X and Σ log ΠT, over all copies."""
        copies = self.weights[self.trajectory]
        return copies @ self.visits, float(copies @ self.log_chances)

    @cached_property
    def score_rows(self) -> tuple[Array, Sparse, Array, Sparse]:
        """A score is X·Φ less its start's mean: a sum of rows for moves and for starts.

        Returns:
            The visited moves; then the rows of each distinct path, how often it was seen, and
            the rows of each trajectory.
        """
        visited = np.flatnonzero(np.bincount(self.visits.indices))
        kept, kind = distinct_rows(self.visits, self.start)
        means = membership(np.arange(len(kept)), self.start[kept], len(self.starts))
        paths = sp.csr_array(sp.hstack([self.visits[kept][:, visited], -means], format="csr"))
        counts = np.bincount(kind, self.weights[self.trajectory])
        return visited, paths, counts, membership(self.trajectory, kind, len(kept)) @ paths


class WholePaths(Differentiable):
    """The log-likelihood of a problem's paths. With goals, each has a copy of the states."""

    agent: Trajectories
    guarantee = "global"
    loop_cost = 0.0  # the horizon is finite
    is_probability = True
    ignores_constant = True

    def __init__(self, problem: Problem, agent: Trajectories) -> None:
        self.problem = problem
        self.agent = agent
        stacked = problem.stacked
        assert stacked.demos is not None
        self.mdp = stacked.mdp
        self.all_moves = Moves.of(self.mdp, stacked.features.matrix, agent.discounted)
        self.observed = Observed.of(self.mdp, stacked.demos, self.all_moves)
        self.moves = self.observed.starts.moves  # those within reach of the data

    def at(self, weights: Array, warm: Point | None = None) -> "PathPoint":
        return PathPoint(self, weights)

    def reward(self, weights: Array) -> Array:
        """Φw on the moves, for (K,) or (K, c) weights."""
        return self.centred(self.moves.features @ weights)

    def totals(self, on_moves: Array) -> Array:
        """The transpose of `reward`: the total of each feature under amounts on the moves."""
        return self._transposed @ self.centred(on_moves)

    def centred(self, on_moves: Array) -> Array:
        """Less its mean, if nothing ends: a constant then changes nothing, but costs digits."""
        return on_moves if len(self.mdp.terminal) else on_moves - on_moves.mean(axis=0)

    @cached_property
    def places(self) -> Array:
        """For each stored transition of the model, the moves' own that it is part of, or NONE."""
        mdp = self.mdp
        moves = self.moves
        a_pair = np.arange(mdp.n_states) * mdp.n_actions + mdp.available.argmax(axis=1)
        renumbered = moves.state[moves.of_pair[a_pair]]
        move = moves.of_pair[entry_rows(mdp.transitions)]
        return stored_at(moves.transitions, move, renumbered[mdp.transitions.indices])

    @cached_property
    def _transposed(self) -> sp.csc_array:
        return self.moves.features.T


class PathPoint(Point):
    """The log-likelihood of the paths at some weights."""

    def __init__(self, objective: WholePaths, weights: Array) -> None:
        self.objective = objective
        self.observed = objective.observed
        self.weights = weights.copy()
        paths = Paths(self.observed.starts, objective.reward(weights))
        self.paths = paths
        visits, log_chances = self.observed.totals
        self.value = float(
            visits @ paths.reward + log_chances - paths.starts.counts @ paths.log_partitions
        )

    @property
    def by_trajectory(self) -> Array:
        seen = self.observed
        paths = self.paths
        logs = seen.visits @ paths.reward + seen.log_chances - paths.log_partitions[seen.start]
        return np.bincount(seen.trajectory, logs)

    @cached_property
    def gradient(self) -> Array:
        return self.objective.totals(self.observed.totals[0] - self.paths.visits)

    @cached_property
    def curvature(self) -> Symmetric:
        objective = self.objective
        paths = self.paths
        moments = self._moments
        return Implicit(
            lambda vectors: objective.totals(paths.covariance_times(objective.reward(vectors))),
            lambda: moments()[1],
        )

    @cached_property
    def log_odds(self) -> Symmetric:
        return self._first_step.log_odds

    @property
    def behaviour(self) -> Behaviour:
        return self._first_step.behaviour

    @cached_property
    def scores(self) -> Scores:
        objective = self.objective
        paths = self.paths
        moments = self._moments
        visited, observations, counts, trajectories = self.observed.score_rows

        def entries() -> Array:
            features = objective.moves.features
            mean = 0 if len(objective.mdp.terminal) else features.mean(axis=0)
            return np.vstack([features[visited].toarray() - mean, moments()[0]])

        def push_forward(vectors: Array) -> Array:
            change = objective.reward(vectors)
            return np.vstack([change[visited], paths.mean_returns(change)])

        def pull_back(amounts: Array) -> Array:
            visits = paths.visits_from(amounts[len(visited) :])
            visits[visited] += amounts[: len(visited)]
            return objective.totals(visits)

        copies = self.observed.weights
        return Scores(entries, push_forward, pull_back, observations, counts, trajectories, copies)

    def transition_slopes_along(self, directions: Array) -> Array | None:
        """(entries, m): how the slope in each transition changes as the weights move, (K, m).

        Only log Z has both in it. None where `Paths` has no answer, or an ending has features,
        since the reward then depends on the transitions too.
        """
        objective = self.objective
        if objective.problem.features.on_arrival.nnz:
            return None
        slopes = self.paths.transition_slopes_along(objective.reward(directions))
        if slopes is None:
            return None
        return -np.pad(slopes, ((0, 1), (0, 0)))[objective.places]  # the last row is for NONE

    @cached_property
    def _first_step(self) -> FirstStep:
        objective = self.objective
        return FirstStep(objective.mdp, objective.all_moves, self.weights, objective.agent.horizon)

    @cached_property
    def _moments(self) -> Callable[[], tuple[Array, Array]]:
        """`_feature_moments` here, as a function that works them out at its first call."""
        # Nothing cached may refer back to the point: a cycle would keep its tables alive.
        return cache(partial(_feature_moments, self.objective, self.paths))


def _feature_moments(objective: WholePaths, paths: Paths) -> tuple[Array, Array]:
    """Each start's mean of ΦᵀX, (n, K), and the sum of their covariances, (K, K)."""
    features = objective.moves.features
    starts = paths.starts
    size = features.shape[1]
    means = np.empty((len(starts), size))
    half = np.empty((size, size))
    for block in starts.wide_blocks(size):
        means[:, block], after = paths.moments(objective.centred(features[:, block].toarray()))
        half[:, block] = objective.totals(after)
    return means, half + half.T - means.T @ (starts.counts[:, None] * means)

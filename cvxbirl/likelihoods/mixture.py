"""Hidden types: each trajectory comes whole from one of a few agents, with weights of its own.

With ℓ(i,t) the log-probability of trajectory i under type t, the log-likelihood is
Σ_i log Σ_t share_t exp ℓ(i,t). Let r(i,t) be the chance that i is of type t, and g the gradient
of log share_t + ℓ(i,t). By Louis (1982), the gradient is Σ r·g, and minus the Hessian is that of
the likelihood with the types known, weighted by r, less Σ_i Cov_r[g(i,·)].

The shares are the softmax of log-odds, which may be linear in covariates of the first state.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import log_softmax, logsumexp

from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.choices import SoftmaxPoint
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.likelihoods.scores import Units
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Implicit, Symmetric

LEAST_MEMBERSHIP = 1e-200  # in place of a chance of 0, since a trajectory of weight 0 is dropped


@dataclass(frozen=True, eq=False)
class Layout:
    """Where the unknowns lie: the types' weights, then the log-odds of each type to the first.

    A type's log-odds are an intercept, and then a slope for each covariate.
    """

    columns: Array  # (types, K): a shared weight has one column for all types
    covariates: Array | None = None  # (trajectories, J)

    @classmethod
    def of(cls, types: int, shared: Array) -> "Layout":
        """For so many types, and the (K,) mask of the weights that they share."""
        columns = np.arange(types * len(shared)).reshape(types, -1)
        columns[:, shared] = columns[0, shared]
        return cls(np.unique(columns, return_inverse=True)[1].reshape(types, -1))

    @property
    def size(self) -> int:
        """The number of unknowns."""
        return int(self.columns.max()) + 1 + (len(self.columns) - 1) * self.terms

    @property
    def terms(self) -> int:
        """The number of unknowns in one type's log-odds."""
        return 1 if self.covariates is None else 1 + self.covariates.shape[1]

    @property
    def slopes(self) -> Array:
        """Where the covariates' slopes lie."""
        return np.arange(self.size)[self.odds].reshape(-1, self.terms)[:, 1:].ravel()

    @property
    def odds(self) -> slice:
        """Where the types' log-odds lie."""
        return slice(int(self.columns.max()) + 1, self.size)

    def packed(self, weights: Array, shares: Array) -> Array:
        """The unknowns, from shares and (types, K) weights. Shared weights are averaged."""
        totals = np.bincount(self.columns.ravel(), weights.ravel())
        odds = np.zeros((len(shares) - 1, self.terms))
        odds[:, 0] = np.log(shares[1:] / shares[0])
        return np.append(totals / np.bincount(self.columns.ravel()), odds)


class Types:
    """The mixture of one likelihood over the trajectories of a problem."""

    def __init__(self, likelihood: Likelihood, problem: Problem, layout: Layout) -> None:
        assert problem.demos is not None
        self.likelihood = likelihood
        self.problem = problem
        self.layout = layout
        self.demos = problem.demos
        self.objective = self._bound_to(problem)
        self.design = np.ones((len(self.demos), 1))  # what the log-odds are linear in
        if layout.covariates is not None:
            self.design = np.hstack([self.design, layout.covariates])

    def given(self, covariates: Array) -> "Types":
        """The same mixture, with shares that depend on these covariates."""
        return Types(self.likelihood, self.problem, replace(self.layout, covariates=covariates))

    @cached_property
    def units(self) -> Units:
        """The independent trajectories or clusters. A mixture reads no preferences."""
        return Units.of(self.likelihood.data(self.problem))

    def at(self, unknowns: Array, warm: "TypesPoint | None" = None) -> "TypesPoint":
        """The log-likelihood at these unknowns. `warm` is a point nearby."""
        warms = warm.points if warm else [None] * len(self.layout.columns)
        points = [
            self.objective.at(unknowns[own], near) for own, near in zip(self.layout.columns, warms)
        ]
        return TypesPoint(self, unknowns, points)

    def members(self, membership: Array) -> Problem:
        """The problem with each trajectory weighted by its chance of being of one type."""
        weights = self.demos.weights * np.maximum(membership, LEAST_MEMBERSHIP)
        return self.problem.replace(demos=self.demos.replace(weights=weights))

    def of_members(self, membership: Array) -> Differentiable:
        """The likelihood of one type, with each trajectory weighted by its chance of being it."""
        return self._bound_to(self.members(membership))

    def _bound_to(self, problem: Problem) -> Differentiable:
        objective = self.likelihood.objective(problem)
        assert isinstance(objective, Differentiable)
        return objective


class TypesPoint:
    """The mixture's log-likelihood at some unknowns.

    Attributes:
        points: the likelihood of all the trajectories under each type's weights.
        own_shares: (n, types), given each trajectory's first state alone.
        shares: (types,), their mean.
        membership: r, (n, types).
    """

    def __init__(self, types: Types, unknowns: Array, points: list[Point]) -> None:
        self.types = types
        self.unknowns = unknowns
        self.points = points
        self.layout = types.layout
        self.copies = types.demos.weights
        odds = types.design @ unknowns[self.layout.odds].reshape(-1, self.layout.terms).T
        log_shares = log_softmax(np.pad(odds, ((0, 0), (1, 0))), axis=1)
        joint = log_shares + np.column_stack([point.by_trajectory for point in points])
        by_trajectory = logsumexp(joint, axis=1)
        self.value = float(self.copies @ by_trajectory)
        self.own_shares = np.exp(log_shares)
        self.shares = np.average(self.own_shares, 0, self.copies)
        self.membership = np.exp(joint - by_trajectory[:, None])

    @cached_property
    def gradient(self) -> Array:
        return self.copies @ self.mean_scores

    @cached_property
    def curvature(self) -> Symmetric:
        """What a step uses where the Hessian is indefinite, as it is between types that are alike.

        Newton's method takes the eigenvalues' sizes, and so leaves such a saddle in a few steps.
        The curvature with the types known gives the EM algorithm, which may take thousands, and
        serves only where kinks make the Hessian misleading.
        """
        if not self.types.objective.kinked:
            return self.information
        return Implicit.of(lambda: self._with_types_known([p.curvature for p in self._weighted]))

    @cached_property
    def information(self) -> Symmetric:
        """Minus the Hessian, by Louis's formula."""

        def entries() -> Array:
            total = self._with_types_known([point.information for point in self._weighted])
            for membership, scores in zip(self.membership.T, self._scores):
                centred = scores - self.mean_scores
                total -= centred.T @ ((self.copies * membership)[:, None] * centred)
            return total

        return Implicit.of(entries)

    @cached_property
    def _scores(self) -> Array:
        """g, (types, n, unknowns)."""
        scores = np.zeros((*self.membership.T.shape, self.layout.size))
        for t, point in enumerate(self.points):
            assert point.scores is not None
            scores[t][:, self.layout.columns[t]] = point.scores.by_trajectory
            scores[t][:, self.layout.odds] = self._in_odds(self._types[t] - self.own_shares)
        return scores

    @cached_property
    def share_gradients(self) -> Array:
        """(types, unknowns): the gradient of each of `shares`."""
        gradients = np.zeros((len(self.points), self.layout.size))
        for t, own in enumerate(self.own_shares.T):
            of_log = self._in_odds(self._types[t] - self.own_shares)
            gradients[t, self.layout.odds] = (self.copies * own) @ of_log / self.copies.sum()
        return gradients

    @property
    def _types(self) -> Array:
        """(types, types): a row that picks out each."""
        return np.eye(len(self.points))

    def _in_odds(self, slopes: Array) -> Array:
        """Each trajectory's (n, types) slopes in its log-odds, as slopes in their unknowns."""
        return (slopes[:, 1:, None] * self.types.design[:, None]).reshape(len(slopes), -1)

    @cached_property
    def mean_scores(self) -> Array:
        """(n, unknowns): the gradient of each trajectory's log-probability."""
        return np.einsum("it,tiu->iu", self.membership, self._scores)

    @cached_property
    def _weighted(self) -> list[Point]:
        """Each type's likelihood at its own weights, with the trajectories weighted by r."""
        weighted: list[Point] = []
        for membership, own, point in zip(self.membership.T, self.layout.columns, self.points):
            if isinstance(point, SoftmaxPoint):
                weighted.append(point.among(self.copies * membership))
            else:
                weighted.append(self.types.of_members(membership).at(self.unknowns[own], point))
        return weighted

    def _with_types_known(self, matrices: list[Symmetric]) -> Array:
        """The information if the types were seen, from each type's (K, K) matrix."""
        total = np.zeros((self.layout.size,) * 2)
        odds = self.layout.odds
        for own, matrix in zip(self.layout.columns, matrices):
            total[np.ix_(own, own)] += matrix.dense
        for picked, own in zip(self._types, self.own_shares.T):
            scores = self._in_odds(picked - self.own_shares)
            total[odds, odds] += scores.T @ ((self.copies * own)[:, None] * scores)
        return total

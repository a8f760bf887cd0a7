"""Random errors of the weights, with the fit's covariance, when that is too large to write down.

Each kind of covariance is B⁻¹(Σ score·scoreᵀ + P)B⁻¹, so a draw is one solve with B of a random
sum of the scores and the prior's rows. The Hessian has no such root, and takes the decisions'
scores for it, which have the same limit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cvxbirl.fitting.covariance import are_few, inverse_by_products
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.optimise.target import Space
from cvxbirl.results.uncertainty import DRAWS

AT_A_TIME = 25  # draws, each of which holds a few numbers for every pair


@dataclass(frozen=True, eq=False)
class ErrorDraws:
    """The draws are made when first read, and then kept."""

    kind: str
    likelihood: Likelihood
    problem: Problem
    space: Space
    weights: Array
    shift: Array  # from the reported weights to these

    @property
    def are_few(self) -> bool:
        """Whether the trajectories are too few to test for clustering."""
        return are_few(self._point.scores)

    @cached_property
    def _point(self) -> Any:
        return self.likelihood.objective(self.problem).at(self.weights)  # type: ignore[attr-defined]

    @cached_property
    def roots(self) -> list[tuple[Array, float]]:
        """(K, DRAWS) matrices L, with LLᵀ the covariance on average, and degrees of freedom.

        For "auto" there are two: the plain one, and the clustered one.
        """
        point = self._point
        scores, generator, prior = point.scores, np.random.default_rng(0), self.space.density.root
        groups, found = scores.copies.sum(), []

        def root(solve: Callable[[Array], Array], members: Sparse, counts: Array) -> Array:
            blocks = []
            for _ in range(DRAWS // AT_A_TIME):
                data, held = (
                    generator.standard_normal((size, AT_A_TIME))
                    for size in (len(counts), prior.shape[0])
                )
                total = scores.pull_back(members.T @ (np.sqrt(counts)[:, None] * data))
                blocks.append(solve(total + np.sqrt(2) * (prior.T @ held)))
            signs = (-1) ** np.arange(DRAWS)
            return (np.hstack(blocks) + np.outer(self.shift, signs)) / np.sqrt(DRAWS)

        if self.kind != "clustered":
            bread = scores.outer_product if self.kind in ("auto", "scores") else point.information
            solve = inverse_by_products(point, self.space, bread)
            found.append((root(solve, scores.observations, scores.counts), np.inf))
        if self.kind not in ("scores", "hessian") and groups >= 2:
            solve = inverse_by_products(point, self.space, point.information)
            copies = scores.copies * groups / (groups - 1)
            found.append((root(solve, scores.trajectories, copies), groups - 1))
        return found

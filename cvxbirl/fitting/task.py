"""What the optimisers share: their result, their record, and where values are finite."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from cvxbirl.errors import UnboundedError
from cvxbirl.fitting.identification import Identification
from cvxbirl.likelihoods.objectives import Objective, Point
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.master import Plane
from cvxbirl.planning.hard import optimise
from cvxbirl.regions.finite_values import costly_loops

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Solution:
    weights: Array
    log_likelihood: float
    gap: float
    converged: bool = True
    point: Point | None = None  # from an ascent
    ceiling: Plane | None = None  # from a concave program
    beats_zero: bool = True
    scale_known: bool = True


@dataclass(eq=False)
class Search:
    """One fit in progress."""

    objective: Objective
    prior: LogDensity
    known: Identification
    max_iterations: int
    report: Callable[[str], None]
    iterations: int = 0
    path: list[Array] = field(default_factory=list)

    def tick(self, value: float, gap: float) -> None:
        self.iterations += 1
        self.report(f"iteration {self.iterations}: objective {value:.8g}, gap {gap:.1e}")

    def starts(self) -> Iterator[Array]:
        """At discount 1, candidates for weights with finite values."""
        if self.objective.loop_cost:
            yield from costly_loops(
                self.objective.problem.features, self.prior, self.objective.loop_cost
            )

    def first_finite(self, evaluate: Callable[[Array], T], fallback: Array) -> tuple[Array, T]:
        """A point of the prior to start from, and the result of evaluating it."""
        for weights in self.starts():
            try:
                return weights, evaluate(weights)
            except UnboundedError:
                continue
        try:
            return fallback, evaluate(fallback)
        except UnboundedError as error:
            raise UnboundedError(
                f"No weights that the prior allows give finite values. {error} A feature that is "
                "-1 at every step can carry that cost."
            ) from None

    @cached_property
    def _refuge(self) -> Array | None:
        return next(self.starts(), None)

    def wall(self, loop: Array) -> Plane:
        """A gaining loop's constraint, drawn a hair inside to leave room for rounding."""
        wall = self.objective.wall(loop)
        inside = 0 if self._refuge is None else min(wall(self._refuge), 0)
        return Plane(wall.height - 3e-8 * inside, wall.slope)

    def retreats(self, weights: Array) -> Iterator[Array]:
        """The weights, then points a hair further inside: an optimum often leaves a loop free."""
        problem = self.objective.problem
        if problem.mdp.discount < 1 or self._refuge is None:
            yield weights
            return
        for share in (1e-12, 1e-10, 1e-9, 1e-8, 1e-7):
            inside = weights + share * (self._refuge - weights)
            try:
                optimise(problem.stacked.mdp, problem.stacked.features.reward(inside))
            except UnboundedError:
                continue
            yield inside

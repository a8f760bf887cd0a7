"""What a likelihood offers if it is concave in the weights, and so is fitted as a convex program.

The log-likelihood is link(f(w)), where f is the value of a linear program in V.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from cvxbirl.errors import InputError
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.optimise.concave import Link, Oracle
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp

# The limit on the transitions in all the goals' copies of the model. A program takes about 700
# bytes for each.
MAX_PROGRAM = 4_000_000
# Where a program sets the reward's scale to 1, a reward below this counts as zero. It is the square
# root of the relative gap, which is what a solver may leave of a zero reward.
ZERO = 1e-3


@runtime_checkable
class ConvexForm(Protocol):
    """A likelihood as a cvxpy program, with what fitting needs to scale it and to check it."""

    problem: Problem
    link: Link = Link()
    oracle: Oracle | None = None  # f by planning alone, where f is written in V*
    plans_only: bool = False  # true if the program is too large to write, so `oracle` must serve

    def program(self, weights: cp.Expression) -> tuple[cp.Expression, list[cp.Constraint]]:
        """An objective and constraints, whose maximum over their own variables is f(weights)."""

    def scales(self, prior: LogDensity) -> tuple[Array, float]:
        """The sizes that each weight, and the reward, are likely to have."""

    def on(self, problem: Problem) -> ConvexForm:
        """The same likelihood for another problem."""

    @property
    def n_transitions(self) -> int:
        """In all the copies of the model that the program has."""
        return self.problem.mdp.transitions.nnz * self.problem.n_goals

    @property
    def n_entries(self) -> int:
        """Of the features, in all those copies."""
        return self.problem.features.matrix.nnz * self.problem.n_goals

    def reward_rows(self) -> Sparse:
        """The rows of features through which the program sees the weights, (n, K)."""
        return self.problem.features.matrix

    def is_zero(self, weights: Array) -> bool:
        """Whether the reward is nothing beside the scale that the program itself sets."""
        return False

    def mixed_policy(self, weights: Array, multipliers: Callable[[], Array]) -> Array | None:
        """For a game, the policy that is its answer. `multipliers` gives those of δ >= 0."""
        return None


def require_few_goals(problem: Problem) -> None:
    """Refuse at once, before the model is copied for each goal."""
    if problem.n_goals > 1 and problem.n_goals * problem.mdp.transitions.nnz > MAX_PROGRAM:
        raise InputError(
            f"This method copies the model for each goal, and {problem.n_goals} goals times "
            f"{problem.mdp.transitions.nnz:,} transitions is past its limit of {MAX_PROGRAM:,}. "
            "Use mmp or causal-maxent, which need no copies on a road network, or fit the "
            "trajectories of fewer goals."
        )

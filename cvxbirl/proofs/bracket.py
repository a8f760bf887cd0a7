"""Exact bounds on a policy's values. Floats propose corrections; integers measure the error.

For any vector, the largest Bellman residual times the expected number of steps bounds its
distance from the true values. Each refinement gains about a dozen digits.
"""

import math
from functools import cached_property

import numpy as np

from cvxbirl.errors import SolverError
from cvxbirl.model import graph
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.linear import Resolvent
from cvxbirl.proofs.exact import ExactPolicy, Rows, divide_up, whole_numbers
from cvxbirl.proofs.rational import exact_values

MAX_SCALE_BITS = 1400  # past the smallest float, with digits to spare


class Bracket:
    """low <= V^π·scale <= high in every state. With `like`, the same for the value of |R^π|."""

    def __init__(self, policy: ExactPolicy, like: "Bracket | None" = None) -> None:
        self.policy, self.mdp = policy, policy.model.mdp
        self.rows: Rows = policy.rows.paying(np.abs(policy.rows.paid)) if like else policy.rows
        self.resolvent: Resolvent = like.resolvent if like else Resolvent(self.mdp, policy.floats)
        self.steps: Array = like.steps if like else self._steps()
        paid = np.zeros(self.mdp.n_states, bool)
        paid[self.rows.state] = self.rows.paid != 0
        # A state that can reach no reward is worth exactly 0, and carries no error.
        self.earning = (
            paid if paid.all() else np.isfinite(graph.distances(self.resolvent.chain.T, paid))
        )
        self.values, self.scale = np.zeros(self.mdp.n_states, object), 1
        self._measure()
        for _ in range(1 if like else 2):
            self.refine()

    @property
    def low(self) -> Array:
        return self.values - self._pad

    @property
    def high(self) -> Array:
        return self.values + self._pad

    @property
    def error(self) -> int:
        """The widest half-width, times the scale."""
        return self._residual * self.steps.max()

    def refine(self) -> bool:
        """Narrow the bounds. False once that is no longer possible.

        Even exact values gain from a finer scale, since `gains` is rounded to it.
        """
        if self.scale.bit_length() > MAX_SCALE_BITS:
            return False
        top, bottom = self._excess
        before = self.values, self.scale, self._residual
        # Rescale so that the largest residual has about 60 bits, and the next one a dozen.
        size = np.abs((top / bottom).astype(float)).max() or 1.0
        shift = max(0, 60 - math.frexp(size)[1])
        right = np.zeros(self.mdp.n_states)
        right[self.rows.state] = (top << shift) / bottom
        step = self.resolvent.solve(right) * self.earning
        if not np.isfinite(step).all():
            return False
        self.values = (self.values << shift) + whole_numbers(np.rint(step))
        self.scale <<= shift
        self._measure()
        if 2 * self._residual <= before[2] << shift:
            return True
        self.values, self.scale = before[:2]
        self._measure()
        return False

    def solve_exactly(self, budget: int) -> bool:
        """Close the bounds everywhere. False if they are closed already, or past the budget."""
        solved = exact_values(self.policy, ~self.mdp.ends, budget) if self._residual else None
        if solved:
            self.values, self.scale = solved
            self._measure()
        return solved is not None

    @cached_property
    def excess(self) -> tuple[Array, Array]:
        """R + γT·values - values for every pair, times the scale, rounded down and up."""
        top, bottom = self.policy.model.excess(self.values, self.scale)
        return top // bottom, divide_up(top, bottom)

    @cached_property
    def gains(self) -> tuple[Array, Array]:
        """Bounds on Q^π - V^π for every pair, times the scale."""
        model = self.policy.model
        touched = self.earning[model.state] | (self.mdp.transitions @ self.earning)[
            model.pairs
        ].astype(bool)
        doubt = np.where(touched, np.array(2 * self.error, object), 0)
        least, most = self.excess[0] - doubt, self.excess[1] + doubt
        least[self.policy.sole] = most[self.policy.sole] = 0
        return least, most

    def floats(self, numerators: Array) -> Array:
        return (numerators / self.scale).astype(float)

    @property
    def _pad(self) -> Array:
        return np.where(self.earning, self.steps * self._residual, 0)

    def _measure(self) -> None:
        self._excess = top, bottom = self.rows.excess(self.values, self.scale)
        self._residual = divide_up(np.abs(top), bottom).max()
        for name in ("excess", "gains"):
            vars(self).pop(name, None)

    def _steps(self) -> Array:
        """Whole numbers h with h >= 1 + γT^π h: a checked bound on the discounted steps to come."""
        mdp, rows = self.mdp, self.policy.rows
        if rows.discount < 1:
            return np.where(mdp.ends, 0, np.array(math.ceil(1 / (1 - rows.discount)), object))
        guess = self.resolvent.solve(1.0 * ~mdp.ends) * ~mdp.ends
        if np.isfinite(guess).all():
            steps = whole_numbers(np.ceil(3 * guess))
            top, bottom = rows.excess(steps, 0)
            if (top + bottom <= 0).all():
                return steps
        raise SolverError(
            f'From state "{mdp.states[np.abs(guess).argmax()]}" the policy takes too long to end '
            "for its value to be bounded. Use a discount below 1."
        )

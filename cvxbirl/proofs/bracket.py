"""Exact bounds on a policy's values. Floats propose corrections; integers measure the error.

For any vector, the largest Bellman residual times the expected number of steps bounds its
distance from the true values. Each refinement gains about a dozen digits.
"""

import copy
import math
from functools import cached_property

import numpy as np

from cvxbirl.errors import SolverError
from cvxbirl.model import graph
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.planning.linear import Resolvent
from cvxbirl.proofs.exact import ExactPolicy, ExactRows, divide_up, where_else_zero, whole_numbers
from cvxbirl.proofs.rational import exact_values

MAX_SCALE_BITS = 1400  # past the smallest float, with digits to spare
RESIDUAL_BITS = 60  # more than a float holds, so that rounding a correction loses nothing
STEPS_MARGIN = 3  # on the computed steps to come, to cover their error and their rounding up


class Bracket:
    """Whole numbers with low <= V^π·scale <= high in every state."""

    def __init__(self, policy: ExactPolicy) -> None:
        self.policy = policy
        self.mdp = policy.model.mdp
        self.resolvent = Resolvent(self.mdp, shares(policy.given))
        self.steps = self._steps()
        self._begin(policy.rows)
        self.refine()  # most gains need more digits than a float has

    def paying(self, paid: Array) -> "Bracket":
        """Rough bounds on the same policy's values, with other rewards for its rows."""
        other = copy.copy(self)
        other._begin(self.policy.rows.paying(paid))
        return other

    @property
    def low(self) -> Array:
        return self.values - self._half_widths

    @property
    def high(self) -> Array:
        return self.values + self._half_widths

    @property
    def error(self) -> int:
        """The widest half-width, times the scale."""
        return self._largest_residual * self.steps.max()

    def refine(self) -> bool:
        """Narrow the bounds by one step of iterative refinement. False if that is not possible.

        Even exact values gain from a finer scale, since `gains` is rounded to it.
        """
        if self.scale.bit_length() > MAX_SCALE_BITS:
            return False
        values = self.values
        scale = self.scale
        residual = self._largest_residual
        top, bottom = self._own_residuals
        _, bits = math.frexp(np.abs((top / bottom).astype(float)).max() or 1.0)
        shift = max(0, RESIDUAL_BITS - bits)
        right = np.zeros(self.mdp.n_states)
        right[self.rows.state] = (top << shift) / bottom
        correction = self.resolvent.solve(right) * self.earning
        if not np.isfinite(correction).all():
            return False
        self._move_to((values << shift) + whole_numbers(np.rint(correction)), scale << shift)
        halved = 2 * self._largest_residual <= residual << shift
        if not halved:
            self._move_to(values, scale)
        return halved

    def solve_exactly(self, budget: int) -> bool:
        """Close the bounds everywhere. False if they are closed already, or past the budget."""
        if not self._largest_residual:
            return False
        solved = exact_values(self.policy, ~self.mdp.ends, budget)
        if solved:
            self._move_to(*solved)
        return solved is not None

    @cached_property
    def residuals(self) -> tuple[Array, Array]:
        """R + γT·values - values for every pair, times the scale, rounded down and up."""
        top, bottom = self.policy.model.residuals(self.values, self.scale)
        return top // bottom, divide_up(top, bottom)

    @cached_property
    def gains(self) -> tuple[Array, Array]:
        """Lower and upper bounds on Q^π - V^π for every pair, times the scale."""
        model = self.policy.model
        leads_to_earning = (self.mdp.transitions @ self.earning)[model.pairs] > 0
        error = where_else_zero(self.earning[model.state] | leads_to_earning, 2 * self.error)
        least = self.residuals[0] - error
        most = self.residuals[1] + error
        least[self.policy.certain] = 0
        most[self.policy.certain] = 0
        return least, most

    def floats(self, numerators: Array) -> Array:
        """Numerators on this scale, as floats."""
        return (numerators / self.scale).astype(float)

    @property
    def _half_widths(self) -> Array:
        return np.where(self.earning, self.steps * self._largest_residual, 0)

    def _begin(self, rows: ExactRows) -> None:
        """Start from zero values for these rows, and take the first step."""
        self.rows = rows
        paid = np.zeros(self.mdp.n_states, bool)
        paid[rows.state] = rows.paid != 0
        # A state that can reach no reward is worth exactly 0, and carries no error.
        self.earning = graph.reaching(self.resolvent.chain, paid)
        self._move_to(np.zeros(self.mdp.n_states, object), 1)
        self.refine()

    def _move_to(self, values: Array, scale: int) -> None:
        """Take these values and measure their residuals, forgetting what the last ones gave."""
        self.values = values
        self.scale = scale
        top, bottom = self.rows.residuals(values, scale)
        self._own_residuals = top, bottom
        self._largest_residual = divide_up(np.abs(top), bottom).max()
        for cached in ("residuals", "gains"):
            vars(self).pop(cached, None)

    def _steps(self) -> Array:
        """Whole numbers h with h >= 1 + γT^π h: a checked bound on the discounted steps to come."""
        mdp = self.mdp
        rows = self.policy.rows
        if rows.discount < 1:
            return where_else_zero(~mdp.ends, math.ceil(1 / (1 - rows.discount)))
        guess = self.resolvent.solve(1.0 * ~mdp.ends) * ~mdp.ends
        if np.isfinite(guess).all():
            steps = whole_numbers(np.ceil(STEPS_MARGIN * guess))
            top, bottom = rows.residuals(steps, scale=0)  # γT^π h - h: scale 0 drops the reward
            if (top + bottom <= 0).all():
                return steps
        raise SolverError(
            f'From state "{mdp.states[np.abs(guess).argmax()]}" the policy takes too long to end '
            "for its value to be bounded. Use a discount below 1."
        )

"""Exact bounds on a policy's values. Floats propose corrections; integers measure the error.

For any vector, the largest Bellman residual times the expected number of steps bounds its
distance from the true values. Each refinement gains about a dozen digits. Only an exact solve
closes the bounds.
"""

import copy
import math
from functools import cached_property

import numpy as np

from cvxbirl.errors import SolverError
from cvxbirl.model import graph
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.planning.linear import Resolvent
from cvxbirl.proofs.classes import are_few, distinct_rows, equal_values, singletons
from cvxbirl.proofs.exact import ExactPolicy, ExactRows, divide_up, where_else_zero, whole_numbers
from cvxbirl.proofs.limits import Limit, OutOfReach
from cvxbirl.proofs.rational import Budget, Solved, exact_values

MAX_SCALE_BITS = 1400  # past the smallest float, with digits to spare
RESIDUAL_BITS = 60  # more than a float holds, so that rounding a correction loses nothing
STEPS_MARGIN = 3  # on the computed steps to come, to cover their error and their rounding up


class Bracket:
    """Whole numbers with low <= V^π·scale <= high in every state."""

    def __init__(self, policy: ExactPolicy, near: "Bracket | Solved | None" = None) -> None:
        """`near` is the policy's exact values, or a similar policy's bracket to start from."""
        self.policy = policy
        self.mdp = policy.model.mdp
        self.rows = policy.rows
        self.limit: Limit | None = None  # that an exact solve has met
        self._refused: Array | None = None  # the states of that solve
        if isinstance(near, Solved):
            self._close(near)
        else:
            self._begin(policy.rows, near)
            self.refine()  # most gains need more digits than a float has

    @classmethod
    def from_floats(cls, policy: ExactPolicy, values: Array, budget: Budget) -> "Bracket":
        """Closed at once, if the policy's values in floats fall into few classes that are right."""
        classes = equal_values(values, policy.model.mdp.ends)
        if not are_few(classes):
            return cls(policy)
        try:
            return cls(policy, exact_values(policy, classes, budget))
        except OutOfReach as refusal:
            bracket = cls(policy)
            bracket._refuse(~bracket.mdp.ends, refusal.limit)
            return bracket

    def switched(self, policy: Array) -> "Bracket":
        """The bracket of a similar (S, A) policy."""
        near = self if self.classes is None else None  # an exact scale is too large to refine
        return Bracket(ExactPolicy(self.policy.model, policy), near)

    def paying(self, paid: Array) -> "Bracket":
        """Rough bounds on the same policy's values, with other rewards for its rows."""
        other = copy.copy(self)
        other.resolvent = self.resolvent
        other.steps = self.steps
        other._begin(self.policy.rows.paying(paid))
        return other

    @cached_property
    def resolvent(self) -> Resolvent:
        return Resolvent(self.mdp, shares(self.policy.given))

    @property
    def is_exact(self) -> bool:
        return not self._largest_residual

    @property
    def low(self) -> Array:
        return self.values if self.is_exact else self.values - self._half_widths

    @property
    def high(self) -> Array:
        return self.values if self.is_exact else self.values + self._half_widths

    @property
    def error(self) -> int:
        """The widest half-width, times the scale."""
        return 0 if self.is_exact else self._largest_residual * self.steps.max()

    def refine(self) -> bool:
        """Narrow the bounds by one step of iterative refinement. False if that is not possible.

        Values that happen to be exact gain from a finer scale, since `gains` is rounded to it.
        """
        if self.classes is not None or self.scale.bit_length() > MAX_SCALE_BITS:
            return False
        values = self.values
        scale = self.scale
        residual = self._largest_residual
        top, bottom = self._own_residuals
        excess = max(0, residual.bit_length() - RESIDUAL_BITS)  # it may be too large for a float
        if excess:
            bottom = bottom << excess
        _, bits = math.frexp(np.abs((top / bottom).astype(float)).max() or 1.0)
        shift = 0 if excess else max(0, RESIDUAL_BITS - bits)
        right = np.zeros(self.mdp.n_states)
        right[self.rows.state] = (top << shift) / bottom
        correction = self.resolvent.solve(right) * self.earning
        if not np.isfinite(correction).all():
            return False
        step = whole_numbers(np.rint(correction)) << excess
        self._move_to((values << shift) + step, scale << shift)
        halved = 2 * self._largest_residual <= residual << shift
        if not halved:
            self._move_to(values, scale)
        return halved

    def guess_classes(self) -> Array:
        """States of equal value share a class, and so may some whose values are very near."""
        return equal_values(self.values, self.mdp.ends, self.error)

    def solve_exactly(self, budget: Budget) -> bool:
        """Close the bounds everywhere. False if they are closed already, or past the budget."""
        solved = None if self.is_exact else self.exact_on(~self.mdp.ends, budget)
        if solved:
            self._close(solved)
        return solved is not None

    def exact_on(self, wanted: Array, budget: Budget) -> Solved | None:
        """Exact values in the masked states and all that follow them. The bounds stay as they are.

        None if that is past a limit. A solve that holds one which was refused is not tried.
        """
        closed = np.isfinite(graph.distances(self.policy.links, wanted)) & ~self.mdp.ends
        if self._refused is not None and closed[self._refused].all():
            return None
        try:
            return self._solve(closed, budget)
        except OutOfReach as refusal:
            self._refuse(closed, refusal.limit)
            return None

    def _solve(self, closed: Array, budget: Budget) -> Solved | None:
        """By the classes that show now, then by those of the finest bounds, then state by state."""
        classes = self.guess_classes()
        if are_few(classes):
            if solved := exact_values(self.policy, classes, budget, closed):
                return solved
            finer = copy.copy(self)
            while finer.refine():
                pass
            classes = finer.guess_classes()
            if are_few(classes) and (solved := exact_values(self.policy, classes, budget, closed)):
                return solved
        return exact_values(self.policy, singletons(self.mdp.ends), budget, closed)

    def _refuse(self, states: Array, limit: Limit) -> None:
        self._refused = states
        self.limit = limit

    @cached_property
    def residuals(self) -> tuple[Array, Array]:
        """R + γT·values - values for every pair, times the scale, rounded down and up."""
        model = self.policy.model
        kinds: Array | slice = slice(None)
        if self.classes is not None:
            examples, kinds = distinct_rows(model, self.classes)
            model = model.select(examples)
        top, bottom = model.residuals(self.values, self.scale)
        return (top // bottom)[kinds], divide_up(top, bottom)[kinds]

    @cached_property
    def gains(self) -> tuple[Array, Array]:
        """Lower and upper bounds on Q^π - V^π for every pair, times the scale."""
        if self.is_exact:
            return self.residuals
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

    def _begin(self, rows: ExactRows, near: "Bracket | None" = None) -> None:
        """Start from zero values for these rows, or from those near by, and take the first step."""
        self.rows = rows
        paid = np.zeros(self.mdp.n_states, bool)
        paid[rows.state] = rows.paid != 0
        # A state that can reach no reward is worth exactly 0, and carries no error.
        self.earning = graph.reaching(self.resolvent.chain, paid)
        if near is None or near.scale.bit_length() > MAX_SCALE_BITS:
            self._move_to(np.zeros(self.mdp.n_states, object), 1)
        else:
            self._move_to(np.where(self.earning, near.values, 0), near.scale)
        self.refine()

    def _close(self, solved: Solved) -> None:
        """Take exact values, on a scale so fine that no gain but 0 is rounded to 0."""
        model = self.policy.model
        bottom = model.total.max() * model.discount.denominator * model.unit
        shift = RESIDUAL_BITS + bottom.bit_length()
        values = (solved.numerators[:-1] << shift)[solved.classes]
        self._take(values, solved.scale << shift, solved.classes)
        self._largest_residual = 0

    def _move_to(self, values: Array, scale: int) -> None:
        """Take these values and measure their residuals."""
        self._take(values, scale, None)
        top, bottom = self.rows.residuals(values, scale)
        self._own_residuals = top, bottom
        self._largest_residual = divide_up(np.abs(top), bottom).max()

    def _take(self, values: Array, scale: int, classes: Array | None) -> None:
        """Take these values, forgetting what the last ones gave."""
        self.values = values
        self.scale = scale
        self.classes = classes  # of exactly equal value, after an exact solve
        for cached in ("residuals", "gains"):
            vars(self).pop(cached, None)

    @cached_property
    def steps(self) -> Array:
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

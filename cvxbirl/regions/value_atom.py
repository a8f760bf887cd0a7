"""Theorem 2 as a cvxpy atom. Importing this module loads cvxpy.

α·V*(R) is the least α·V with δ >= 0, so it is convex in R. To a solver the atom is α·V with those
constraints, and cvxpy's rules let it stand only where it is pushed down. Its value and gradient
come from the planner, so they are right even where nothing pushes.

`cp.suppfunc` of the occupancies is the same function. But it hides a reward's parameters from
cvxpy, which then keeps their old values, and it solves a program for each value.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.atom import Atom

from cvxbirl.errors import UnboundedError
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.hard import optimise
from cvxbirl.planning.linear import Resolvent

# At discount 1 a solver often leaves a free loop gaining a little. Each of these costs is tried on
# every step in turn, as a share of the largest reward or of 1. The last is the loosest solvers'.
STEP_COSTS = (0, 1e-10, 1e-7, 1e-4)


class OptimalValue(Atom):
    """α·V*(R).

    Args:
        bound: α·V plus the indicator of δ >= 0, which is all that a solver sees.
        reward: affine, (S*A,).
        start: α, (S,), with no variables.
    """

    def __init__(
        self, bound: cp.Expression, reward: cp.Expression, start: cp.Expression, mdp: MDP
    ) -> None:
        self.mdp = mdp
        super().__init__(bound, reward, start)

    def get_data(self) -> Any:
        return [self.mdp]

    def name(self) -> str:
        return f"optimal_value({self.mdp})"

    def shape_from_args(self) -> tuple[int, ...]:
        return ()

    def sign_from_args(self) -> tuple[bool, bool]:
        return False, False

    def is_atom_convex(self) -> bool:
        return True

    def is_atom_concave(self) -> bool:
        return False

    def is_incr(self, idx: int) -> bool:
        return idx == 0

    def is_decr(self, idx: int) -> bool:
        return False

    def copy(self, args: list[Any] | None = None, id_objects: Any = None) -> Any:
        """To compile it, cvxpy takes the constraints out of the bound, and copies the rest.

        That leaves α·V, which then stands for the atom, so cvxpy needs no rule of its own for it.
        """
        if args is not None and args[0].is_affine():
            return args[0]
        return super().copy(args, id_objects)

    def numeric(self, values: list[Any]) -> Any:
        """Infinite if a loop gains for ever."""
        _, reward, start = values
        visits = self._visits(reward, start)
        return np.float64(np.inf if visits is None else visits @ reward)

    def _value_impl(self) -> Any:
        values = [argument.value for argument in self.args[1:]]  # the bound's is not needed
        return None if any(value is None for value in values) else self.numeric([None, *values])

    def _grad(self, values: list[Any]) -> list[Any]:
        """In the reward, an optimal policy's visits (Theorem 3)."""
        visits = self._visits(*values[1:])
        return [None, None if visits is None else sp.csc_array(visits[:, None]), None]

    @property
    def grad(self) -> dict[cp.Variable, Any]:
        """By the chain rule through the reward alone, since V is only the solver's means."""
        _, reward, start = self.args
        is_known = reward.value is not None and start.value is not None
        slope = self._grad([None, reward.value, start.value])[1] if is_known else None
        return {
            variable: None if slope is None else jacobian @ slope
            for variable, jacobian in reward.grad.items()
        }

    def _visits(self, reward: Array, start: Array) -> Array | None:
        """(S*A,), of an optimal policy; None if values are infinite."""
        mdp = self.mdp
        table = np.reshape(reward, mdp.shape) * mdp.available
        size = max(np.abs(table).max(), 1)
        for cost in STEP_COSTS:
            with suppress(UnboundedError):
                _, policy, _ = optimise(mdp, table - cost * size * mdp.available)
                return Resolvent(mdp, policy).occupancy(start).ravel()
        return None

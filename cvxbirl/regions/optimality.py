"""Corollary 1 and Theorem 2 of Choi and Kim (2011), as cvxpy objects.

Both are statements about the slack δ(s,a) = V(s) - R(s,a) - γ T(s,a)·V, with V a variable that
is 0 at terminal states. The paper eliminates V, which makes its matrix dense.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.checks import positive
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import ending_policy, pooled, twin_groups
from cvxbirl.model.rewards import checked_reward, state_to_pairs
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.optimise.lazy import cp


def optimality_region(mdp: MDP, policy: Any, reward: Any, margin: Any = 0) -> list[Any]:
    """Constraints that hold exactly when the policy is optimal for the reward in every state.

    Args:
        policy: (S,) actions or (S, A) probabilities.
        reward: an affine (S, A) or (S,) expression.
        margin: a number or scalar expression, by which each action not taken must lose. Twins of
            a taken action, with the same transitions and reward, are exempt.
    """
    taken = ending_policy(mdp, policy) > 0
    reward = _on_pairs(mdp, reward)
    if not isinstance(margin, cp.Expression):
        margin = positive(margin, "margin", or_zero=True)
    probe = _at_random(reward, np.random.default_rng(0), {}).value
    twin = pooled(1.0 * taken, twin_groups(mdp, np.reshape(probe, mdp.shape))) > 0
    values, matrix = cp.Variable(int((~mdp.ends).sum())), slack_matrix(mdp)

    def slack(pairs: Array) -> Any:
        rows = np.flatnonzero(pairs)
        return matrix[rows] @ values - reward[rows]

    floors = ((mdp.available & ~twin, margin), (mdp.available & twin & ~taken, 0))
    return [slack(taken) == 0, *(slack(pairs) >= floor for pairs, floor in floors if pairs.any())]


def value_upper_bound(mdp: MDP, reward: Any) -> tuple[Any, list[Any]]:
    """An (S,) expression and constraints under which it is at least V* of an affine reward.

    It equals V* only where a program pushes it down. Maximising it passes cvxpy's checks, but
    is wrong.
    """
    values, rows = cp.Variable(int((~mdp.ends).sum())), np.flatnonzero(mdp.available)
    everywhere = sp.eye_array(mdp.n_states, format="csr")[:, ~mdp.ends]
    return everywhere @ values, [slack_matrix(mdp)[rows] @ values >= _on_pairs(mdp, reward)[rows]]


def slack_matrix(mdp: MDP) -> Sparse:
    """B, with δ = BV - R: a row for each pair, and a column for each state that is not terminal."""
    matrix = (graph.mixture(mdp.available).T - mdp.discount * mdp.transitions).tocsr()
    return matrix[:, ~mdp.ends] if len(mdp.terminal) else matrix


def _on_pairs(mdp: MDP, reward: Any) -> Any:
    if not isinstance(reward, cp.Expression):
        reward = cp.Constant(checked_reward(mdp, reward))
    if reward.shape not in ((mdp.n_states,), mdp.shape):
        raise InputError(
            f"reward has shape {reward.shape}, but must be ({mdp.n_states},) or {mdp.shape}."
        )
    if not reward.is_affine():
        raise InputError("reward must be an affine expression, such as features @ weights.")
    return state_to_pairs(mdp) @ reward if reward.ndim == 1 else cp.vec(reward, order="C")


def _at_random(expression: Any, generator: np.random.Generator, drawn: dict[int, Any]) -> Any:
    """A copy with a random constant for each variable and parameter, which keep their values."""
    if isinstance(expression, cp.Variable | cp.Parameter):
        if expression.id not in drawn:
            drawn[expression.id] = cp.Constant(generator.uniform(1, 2, expression.shape))
        return drawn[expression.id]
    if not expression.args:
        return expression
    return expression.copy([_at_random(part, generator, drawn) for part in expression.args])

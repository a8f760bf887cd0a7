"""Corollary 1 and Theorem 2 of Choi and Kim (2011), as cvxpy objects.

Both are statements about the slack δ(s,a) = V(s) - R(s,a) - γ T(s,a)·V, with V a variable that
is 0 at terminal states. The paper eliminates V, which makes its matrix dense.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.checks import indices, positive
from cvxbirl.model.endless import refuse_endless
from cvxbirl.model.goals import open_pairs
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy, ending_policy, pooled, twin_groups
from cvxbirl.model.rewards import checked_reward, state_to_pairs
from cvxbirl.numerics.arrays import Array, Sparse, first, shares
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import solved


def bellman_slack(
    mdp: MDP, reward: cp.Expression | ArrayLike, pairs: Array | None = None
) -> tuple[cp.Expression, cp.Expression]:
    """New values V, and the slack δ(s,a) = V(s) - R(s,a) - γ T(s,a)·V under them.

    Args:
        reward: an affine (S, A) or (S,) expression, or an array.
        pairs: an (S, A) mask of the pairs that are wanted; by default the available ones.

    Returns:
        V, (S,), which is free except that it is 0 at terminal states; and δ, in the order of
        `array[pairs]`.
    """
    rows = np.flatnonzero(mdp.available if pairs is None else pairs)
    free = cp.Variable(int((~mdp.ends).sum()))
    values = sp.eye_array(mdp.n_states, format="csr")[:, ~mdp.ends] @ free
    return values, slack_matrix(mdp)[rows] @ free - on_pairs(mdp, reward)[rows]


def optimality_region(
    mdp: MDP,
    policy: ArrayLike,
    reward: cp.Expression | ArrayLike,
    margin: cp.Expression | float = 0,
    *,
    states: ArrayLike | None = None,
    goal: int | None = None,
    twins: Array | None = None,
) -> list[cp.Constraint]:
    """Corollary 1: constraints that hold exactly when the policy is optimal in every state.

    They say that δ = 0 on the actions that the policy takes, and δ >= 0 on the rest.

    Args:
        policy: (S,) actions or (S, A) probabilities.
        reward: an affine (S, A) or (S,) expression.
        margin: by how much each action not taken must lose: a number, a scalar expression, or an
            (S,) expression with one for each state. Twins of a taken action, with the same
            transitions and reward, are exempt.
        states: an (S,) mask, or indices. The policy need be optimal only from these, and is not
            read elsewhere. It must never leave them, except to end.
        goal: a terminal state that must be reached. Actions that risk ending elsewhere are closed.
        twins: `Features.twins`, if the reward comes from features. By default they are worked out.
    """
    mdp = model_for("optimality_region", mdp, goal)
    counted = ~mdp.ends if states is None else _mask(mdp, states) & ~mdp.ends
    taken = _taken_in(mdp, policy, counted)
    if twins is None:
        probe = solved(_at_random(on_pairs(mdp, reward), np.random.default_rng(0), {}))
        twins = twin_groups(mdp, probe.reshape(mdp.shape))
    rivals = rival_pairs(mdp, taken, twins) & counted[:, None]
    if not isinstance(margin, cp.Expression):
        margin = positive(margin, "margin", or_zero=True)
    elif margin.shape == (mdp.n_states,):
        margin = margin[np.nonzero(rivals)[0]] if rivals.any() else 0
    _, slack = bellman_slack(mdp, reward)
    taken = taken[mdp.available]
    rivals = rivals[mdp.available]
    others = ~taken & ~rivals  # twins of a taken action, and states that do not count
    constraints = [slack[taken] == 0]
    if rivals.any():
        constraints.append(slack[rivals] >= margin)
    if others.any():
        constraints.append(slack[others] >= 0)
    return constraints


def value_upper_bound(
    mdp: MDP, reward: cp.Expression | ArrayLike
) -> tuple[cp.Expression, list[cp.Constraint]]:
    """Theorem 2: an (S,) expression, and constraints under which it is at least V*.

    V* is the least V with δ >= 0, so the expression equals V* only where a program pushes it
    down. Maximising it passes cvxpy's checks, but is wrong. `optimal_value` cannot be so misused,
    so prefer it unless you need every state's value.
    """
    refuse_endless(mdp, "value_upper_bound")
    values, slack = bellman_slack(mdp, reward)
    return values, [slack >= 0]


def model_for(task: str, mdp: MDP, goal: int | None) -> MDP:
    """The user's model, checked, with the pairs closed that risk ending short of the goal."""
    if not isinstance(mdp, MDP):
        raise InputError(f"{task} takes an MDP, such as problem.mdp, not {type(mdp).__name__}.")
    refuse_endless(mdp, task)
    if goal is None:
        return mdp
    end = int(indices([goal], mdp.n_states, "goal")[0])
    pairs = open_pairs(mdp, end)
    if not (mdp.ends[end] and pairs.any()):
        raise InputError(
            f'goal: "{mdp.states[end]}" must be a terminal state that some state is sure to reach.'
        )
    return mdp.restricted(pairs)


def _mask(mdp: MDP, states: ArrayLike) -> Array:
    """The (S,) mask of some states, from itself or from their indices."""
    listed = np.array(list(states) if isinstance(states, set | frozenset) else states)
    if listed.dtype != bool:
        return np.isin(np.arange(mdp.n_states), indices(listed, mdp.n_states, "states"))
    if listed.shape != (mdp.n_states,):
        raise InputError(f"states is a mask of shape {listed.shape}, not (S,) = ({mdp.n_states},).")
    return listed


def _taken_in(mdp: MDP, policy: ArrayLike, states: Array) -> Array:
    """(S, A): the pairs that a policy takes in the masked states, which it must never leave.

    If it left, its value would depend on choices that are not given, and the rewards that make it
    optimal would not form a convex set.
    """
    if not states.any():
        raise InputError("states holds no state with a decision. Give at least one.")
    if (states | mdp.ends).all():
        return ending_policy(mdp, policy) > 0
    taken = checked_policy(mdp.replace(terminal=~states), policy) > 0
    outside = ~states & ~mdp.ends
    leaves = taken & (mdp.expected(1.0 * outside) > 0)
    if leaves.any():
        entered = first((mdp.transitions[[first(leaves)]].toarray()[0] > 0) & outside)
        raise InputError(
            f'states: the policy may leave them, by {mdp.name(first(leaves))}, for "'
            f'{mdp.states[entered]}". Add every state that it can reach, or use RewardSet.near, '
            "which assumes nothing where the expert was not seen."
        )
    ending_policy(mdp, np.where(states[:, None], shares(1.0 * taken), mdp.uniform_policy))
    return taken


def rival_pairs(mdp: MDP, taken: Array, twins: Array) -> Array:
    """The available pairs that are neither taken nor twins of one that is, (S, A)."""
    return mdp.available & (pooled(1.0 * taken, twins) == 0)


def slack_matrix(mdp: MDP) -> Sparse:
    """B, with δ = BV - R: a row for each pair, and a column for each state that is not terminal."""
    matrix = (graph.policy_matrix(mdp.available).T - mdp.discount * mdp.transitions).tocsr()
    return matrix[:, ~mdp.ends] if len(mdp.terminal) else matrix


def on_pairs(mdp: MDP, reward: cp.Expression | ArrayLike) -> cp.Expression:
    """A user's reward as an expression with an entry for each pair."""
    if not isinstance(reward, cp.Expression):
        reward = cp.Constant(checked_reward(mdp, reward))
    if reward.shape not in ((mdp.n_states,), mdp.shape):
        raise InputError(
            f"reward has shape {reward.shape}, but must be ({mdp.n_states},) or {mdp.shape}."
        )
    if not reward.is_affine():
        raise InputError("reward must be an affine expression, such as features @ weights.")
    return state_to_pairs(mdp) @ reward if reward.ndim == 1 else cp.vec(reward, order="C")


def _at_random(
    expression: cp.Expression, generator: np.random.Generator, drawn: dict[int, cp.Constant]
) -> cp.Expression:
    """A copy with a random constant for each variable and parameter, which keep their values."""
    if isinstance(expression, cp.Variable | cp.Parameter):
        if expression.id not in drawn:
            drawn[expression.id] = cp.Constant(generator.uniform(1, 2, expression.shape))
        return drawn[expression.id]
    parts = [_at_random(part, generator, drawn) for part in getattr(expression, "args", ())]
    return expression.copy(parts) if parts else expression

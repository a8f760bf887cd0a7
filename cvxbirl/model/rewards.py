"""Rewards in the forms that users give, and in the one form used inside: (S, A).

A reward on moves becomes its expectation, Σ_s' T(s, a, s') R(s, a, s'). One on states is earned
by each of the state's actions, and at a terminal state on arrival, as in `features`.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.checks import MAX_MAGNITUDE, floats, unusable
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows, first, is_sparse, with_data


def checked_reward(mdp: MDP, reward: Any) -> Array:
    """A finite (S,) or (S, A) reward. One that depends on the next state becomes its mean."""
    reward = _by_state_or_pair(mdp, reward)
    if reward.ndim == 2:
        reward[~mdp.available] = 0
    wrong = unusable(reward)
    if wrong.any():
        at = first(wrong)
        place = mdp.name(at) if reward.ndim == 2 else f'state "{mdp.states[at]}"'
        raise InputError(
            f"reward: {place} has {reward.flat[at]}. A reward must be finite (not NaN) and within "
            f"{MAX_MAGNITUDE:g}. To forbid an action, remove its transitions."
        )
    return reward


def _by_state_or_pair(mdp: MDP, reward: Any) -> Array:
    """The reward as (S,) or (S, A). One on moves becomes Σ_s' T(s,a,s') R(s,a,s')."""
    if not (is_sparse(reward) and reward.shape == mdp.transitions.shape):
        reward = floats(reward, "reward")
    if not is_sparse(reward) and reward.shape in ((mdp.n_states,), mdp.shape):
        return reward
    if reward.shape in ((*mdp.shape, mdp.n_states), mdp.transitions.shape):
        return mean_over_successors(mdp, on_moves(mdp, reward)).reshape(mdp.shape)
    raise InputError(
        f"reward has shape {reward.shape}, but must be (S,) = ({mdp.n_states},), "
        f"(S, A) = {mdp.shape} or (S, A, S)."
    )


def pair_reward(mdp: MDP, reward: Any) -> Array:
    """The reward of each pair, (S, A): zero where unavailable, terminal rewards folded in."""
    reward = checked_reward(mdp, reward)
    if reward.ndim == 2:
        return reward
    folded = reward[:, None] * mdp.available
    return folded + mdp.expected(reward * mdp.ends) if len(mdp.terminal) else folded


def state_to_pairs(mdp: MDP) -> Sparse:
    """The (S*A, S) matrix of `pair_reward` on a per-state reward."""
    pairs = np.flatnonzero(mdp.available).astype(np.int32)
    own = (np.ones(len(pairs)), (pairs, pairs // mdp.n_actions))
    arrival = mdp.transitions @ sp.diags_array(mdp.discount * mdp.ends)
    return sp.csr_array(own, shape=mdp.transitions.shape) + arrival


def on_moves(mdp: MDP, table: Any) -> Array:
    """The entry of an (S, A, S) or sparse (S*A, S) table for each stored transition."""
    table = table.tocsr() if is_sparse(table) else table.reshape(mdp.transitions.shape)
    return np.ravel(table[entry_rows(mdp.transitions), mdp.transitions.indices])


def mean_over_successors(mdp: MDP, amounts: Array) -> Array:
    """The expectation, (S*A,), of a number given for each stored transition."""
    moves = mdp.transitions
    # Measured from each row's first entry, a number that ignores the successor stays exact.
    base = np.zeros(moves.shape[0])
    base[mdp.available.ravel()] = amounts[moves.indptr[:-1][mdp.available.ravel()]]
    with np.errstate(invalid="ignore"):
        spread = with_data(moves, moves.data * (amounts - base[entry_rows(moves)]))
    return base + spread @ np.ones(mdp.n_states)

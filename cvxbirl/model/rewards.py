"""Rewards in the forms that users give, and in the one form used inside: (S, A)."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.checks import floats, unusable
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows, first, is_sparse, with_data


def checked_reward(mdp: MDP, reward: Any) -> Array:
    """A finite (S,) or (S, A) reward. One that depends on the next state becomes its mean."""
    n_states, n_actions = mdp.shape
    if not (is_sparse(reward) and reward.shape == mdp.transitions.shape):
        reward = floats(reward, "reward")
    if reward.shape != mdp.shape and reward.shape in (
        (n_states, n_actions, n_states),
        mdp.transitions.shape,
    ):
        table = reward.tocsr() if is_sparse(reward) else reward.reshape(mdp.transitions.shape)
        on_moves = np.ravel(table[entry_rows(mdp.transitions), mdp.transitions.indices])
        reward = mean_over_successors(mdp, on_moves).reshape(mdp.shape)
    if reward.shape not in ((n_states,), mdp.shape):
        raise InputError(
            f"reward has shape {reward.shape}, but must be (S,) = ({n_states},), "
            f"(S, A) = {mdp.shape} or (S, A, S)."
        )
    if reward.ndim == 2:
        reward[~mdp.available] = 0
    wrong = unusable(reward)
    if wrong.any():
        at = first(wrong)
        place = mdp.name(at) if reward.ndim == 2 else f'state "{mdp.states[at]}"'
        raise InputError(
            f"reward: {place} has {reward.flat[at]}. A reward must be finite (not NaN) and within "
            "1e100. To forbid an action, remove its transitions."
        )
    return reward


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


def mean_over_successors(mdp: MDP, on_moves: Array) -> Array:
    """The expectation, (S*A,), of a number given for each stored transition."""
    moves = mdp.transitions
    # Measured from each row's first entry, a number that ignores the successor stays exact.
    base = np.zeros(moves.shape[0])
    base[mdp.available.ravel()] = on_moves[moves.indptr[:-1][mdp.available.ravel()]]
    with np.errstate(invalid="ignore"):
        spread = with_data(moves, moves.data * (on_moves - base[entry_rows(moves)]))
    return base + spread @ np.ones(mdp.n_states)

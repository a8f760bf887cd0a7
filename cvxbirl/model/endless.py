"""Policies that never end, at discount 1.

A pair is *staying* if its reward is 0 and all its successors have such a pair, so that a policy
can stay among them for ever for nothing. Unless the model forbids it, that is worth 0, as if the
episode had ended. So the best of all policies is the best of those that end, in a model with one
more action, *stop*, in each state with a staying pair. That needs every other loop to lose.
"""

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, entry_rows

HOW_TO_SAY = "Give it to MDP or mdp.replace, or write it in problem.toml."


def may_stay(mdp: MDP) -> bool:
    """Whether a policy that stays for ever for nothing counts, and needs the action stop."""
    return mdp.discount == 1 and mdp.endless != "forbidden"


def refuse_endless(mdp: MDP, task: str) -> None:
    """For a task that considers only policies that end."""
    if mdp.discount == 1 and mdp.endless == "allowed":
        raise InputError(
            f'{task} considers only policies that end, but the model says endless="allowed". '
            f'Use a discount below 1, or say endless="forbidden". {HOW_TO_SAY}'
        )


def staying_pairs(mdp: MDP, free: Array) -> Array:
    """Of the (S, A) mask of pairs with no reward, those among which a policy can stay for ever."""
    return graph.lasting(mdp.transitions, free & mdp.available)


def with_stop(mdp: MDP, where: Array, pairs: Array | None = None) -> MDP:
    """The model with a last action, which ends the episode, in the masked states.

    Of its other pairs, only those in the (S, A) mask are kept, if one is given.
    """
    given = mdp.given
    n_actions = mdp.n_actions
    pair = entry_rows(given)
    stopping = np.flatnonzero(where)
    chances = given.data if pairs is None else given.data * pairs.ravel()[pair]
    data = np.append(chances, np.ones(len(stopping)))
    rows = np.append(pair + pair // n_actions, stopping * (n_actions + 1) + n_actions)
    columns = np.append(given.indices, np.full(len(stopping), mdp.terminal[0]))
    shape = mdp.n_states * (n_actions + 1), mdp.n_states
    transitions = sp.csr_array((data, (rows, columns)), shape=shape)
    return MDP(
        transitions,
        1,
        mdp.initial,
        mdp.terminal,
        mdp.states,
        counts=True,
        endless="forbidden",
        estimation=mdp.estimation,
    )


def widened(table: Array) -> Array:
    """An (S, A) table with a column of zeros for the action stop."""
    return np.pad(table, ((0, 0), (0, 1)))


def resting(mdp: MDP, policy: Array, staying: Array) -> Array:
    """The states from which an (S, A) policy takes only staying pairs, for ever."""
    leaves = mdp.ends | ((policy > 0) & ~staying).any(axis=1)
    return ~graph.reaching(graph.moves(mdp.transitions, policy), leaves)


def stopped(policy: Array, where: Array) -> Array:
    """An (S, A) policy for the model with the action stop, which it takes in the masked states."""
    return np.column_stack([policy * ~where[:, None], where])

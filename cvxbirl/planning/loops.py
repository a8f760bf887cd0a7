"""Loops at discount 1: those that gain for ever, cost nothing, or have rewards that cancel.

A policy that stays in a loop earns the loop's mean reward at each step, weighted by its stationary
distribution. If that mean is positive, values are unbounded. If it is zero but some rewards are
not, they cancel and have no total. If all are zero, the loop is free.
"""

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, UnboundedError
from cvxbirl.model import graph
from cvxbirl.model.endless import HOW_TO_SAY
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import never_ending, one_hot
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import Array, first
from cvxbirl.numerics.factor import Factoriser

CANCELS = 1e-12  # a loop's rewards cancel if it loses less than this share of the mean of its |R|


def keep_ending(mdp: MDP, reward: Array, better: Array, policy: Array) -> None:
    """Undo, in `better`, the changes from `policy` that close a loop which gains only rounding.

    A loop with a real gain makes the values unbounded, and is reported.
    """
    while (lost := never_ending(mdp, one_hot(mdp, better))).any():
        states, time = _closed_class(mdp, better, lost)
        earned = reward[states, better[states]]
        if time @ earned > rounding.OF_A_BACKUP * (time @ np.abs(earned)):
            loop = np.zeros(mdp.shape)
            loop[states, better[states]] = time
            raise gaining_loop(mdp, loop, float(time @ earned))
        better[states] = policy[states]


def gaining_loop(mdp: MDP, loop: Array, gain: float) -> UnboundedError:
    """The error for a loop that gains, given its (S, A) shares of time and its mean reward."""
    return UnboundedError(
        f'With discount 1 the values are unbounded: from state "'
        f'{mdp.states[loop.argmax() // mdp.n_actions]}", a loop gains {gain:.3g} a step '
        "for ever. Give every loop a cost, or use a discount below 1.",
        loop.ravel(),
    )


def cancelling_loop(mdp: MDP, state: int) -> InputError:
    """The error for a loop through this state whose rewards cancel."""
    return InputError(
        f'With discount 1, the rewards of a loop through state "{mdp.states[state]}" cancel, so a '
        "policy that stays in it has no total. Give the loop a cost, use a discount below 1, or "
        f'count only policies that end with endless="forbidden". {HOW_TO_SAY}'
    )


def tied_model(mdp: MDP, tied: Array) -> tuple[MDP, Array, Array]:
    """The model with only the tied pairs, a reward that counts its steps, and its free pairs.

    Steps within a loop of tied pairs are free, so the count is finite under every policy.
    """
    tied = tied & mdp.available
    free, _ = graph.end_components(mdp.transitions, tied)
    return mdp.restricted(tied), 1.0 * (tied & ~free), free


def _closed_class(mdp: MDP, policy: Array, lost: Array) -> tuple[Array, Array]:
    """States that the policy never leaves, and their stationary distribution."""
    chain = graph.moves(mdp.transitions, one_hot(mdp, policy))
    component, closed = graph.closed_classes(chain)
    states = np.flatnonzero(component == component[first(lost & closed)])
    inner = chain[states][:, states]
    # Visits between one return to the first state and the next.
    start = 1.0 * (states == states[0])
    system = sp.eye_array(len(states), format="csr") - inner @ sp.diags_array(1 - start)
    visits = Factoriser()(system)(start, True)
    return states, visits / visits.sum()

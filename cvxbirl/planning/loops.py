"""Loops at discount 1: those that gain for ever, and those that cost nothing."""

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import UnboundedError
from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import never_ending, one_hot
from cvxbirl.numerics.arrays import Array, first
from cvxbirl.numerics.factor import Factoriser

ROUNDING = 1e-14  # of a loop's mean reward, as a share of the mean of its |R|


def keep_ending(mdp: MDP, reward: Array, better: Array, policy: Array) -> None:
    """Undo, in `better`, the changes from `policy` that close a loop which gains only rounding.

    A loop with a real gain makes the values unbounded, and is reported.
    """
    while (lost := never_ending(mdp, one_hot(mdp, better))).any():
        states, time = _closed_class(mdp, better, lost)
        earned = reward[states, better[states]]
        if time @ earned > ROUNDING * (time @ np.abs(earned)):
            loop = np.zeros(mdp.shape)
            loop[states, better[states]] = time
            raise UnboundedError(
                f'With discount 1 the values are unbounded: from state "'
                f'{mdp.states[states[time.argmax()]]}", a loop gains {time @ earned:.3g} a step '
                "for ever. Give every loop a cost, or use a discount below 1.",
                loop.ravel(),
            )
        better[states] = policy[states]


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

"""A model estimated from a log of trajectories alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.checks import indices
from cvxbirl.model.demonstrations import NONE, Demonstrations
from cvxbirl.model.labels import as_labels, listing
from cvxbirl.model.mdp import MDP, check_size
from cvxbirl.model.problem import Problem

THIN = 5  # observations of one pair


def estimate(
    demos: Demonstrations,
    discount: float,
    terminal: Any = (),
    states: Sequence[Any] | None = None,
    actions: Sequence[Any] | None = None,
) -> Problem:
    """A problem whose transitions are the observed frequencies; its `notes` weigh the evidence.

    Nothing is made up. An action whose outcome was never seen is unavailable, and decisions
    that took it are left out. A state left with no action is closed: nothing leads to it.
    """
    last_state = max(demos.state.max(), demos.next_state.max())
    n_states = int(last_state) + 1 if states is None else len(states)
    n_actions = int(demos.action.max()) + 1 if actions is None else len(actions)
    check_size(n_states, n_actions)
    labels = as_labels(states, n_states, "states")
    indices([last_state], n_states, "demonstrations, state")
    pairs = demos.state * n_actions + indices(demos.action, n_actions, "demonstrations, action")
    ends = np.isin(np.arange(n_states), indices(list(terminal), n_states, "terminal"))
    seen = demos.next_state != NONE
    stops = np.setdiff1d(demos.next_state[seen & ~ends[demos.next_state]], demos.state)
    if len(stops):
        raise InputError(
            f"demonstrations: trajectories stop in state {listing([labels[s] for s in stops])}, "
            "where no action is ever taken. If episodes end there, list it in `terminal`; if the "
            "record was only cut short, delete that last row."
        )
    while True:
        live = ends | np.isin(np.arange(n_states), demos.state[seen])
        if live[demos.next_state[seen]].all():
            break
        seen &= live[demos.next_state]
    if not seen.any():
        raise InputError(
            "demonstrations: too few consecutive steps to estimate a model. Number the steps of "
            "a trajectory 0, 1, 2, ... and list the states where episodes end in `terminal`."
        )
    moves = (np.ones(seen.sum()), (pairs[seen], demos.next_state[seen]))
    counts = sp.csr_array(moves, shape=(n_states * n_actions, n_states))
    mdp = MDP(counts, discount, None, ends | ~live, labels, actions, counts=True)
    kept = mdp.available.ravel()[pairs] | ends[demos.state]  # the second kind is refused below
    support = counts.sum(axis=1)[mdp.available.ravel()]
    note = (
        f"The model is estimated from {seen.sum()} observed steps. Of its {len(support)} "
        f"state-action pairs, {(support < THIN).sum()} rest on fewer than {THIN} observations and "
        f"{(support == 1).sum()} on one. {(~mdp.available[~mdp.ends]).sum()} pairs with no "
        f"observed outcome are unavailable; decisions left out for that reason: {(~kept).sum()}. "
        "Standard errors and proofs take these probabilities as exact."
    )
    usable = demos.replace(next_state=np.where(seen, demos.next_state, NONE)).where(kept)
    return Problem(mdp, usable, notes=[note])

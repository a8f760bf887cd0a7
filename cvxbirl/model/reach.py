"""The chance of reaching some states, as the value of a problem at discount 1.

    V(s) = 1 in a target,    V(s) = 0 where no target can be reached,    V(s) = max_a T(s,a)·V.

A target earns 1 and ends the episode, and a state with no path to one is terminal. A policy may go
on for ever, and has then earned 0. For the least chance, a target earns -1 instead.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model import graph
from cvxbirl.model.checks import as_mask
from cvxbirl.model.environment import EnvironmentMDP
from cvxbirl.model.mdp import MDP
from cvxbirl.model.notes import Note
from cvxbirl.model.problem import Problem
from cvxbirl.model.settled import SettledEstimation, settled_model
from cvxbirl.numerics.arrays import Array, Sparse, compressed, entry_rows, row_maxima
from cvxbirl.numerics.fractions import tidied

NEGATED = Note("The question is a minimum, so rewards and values have the opposite sign.")


@needs_memory("building the problem", "states or transitions")
def reach(mdp: MDP, target: Any, avoid: Any = (), minimise: bool = False) -> Problem:
    """The problem whose value is the chance of entering `target` before `avoid`.

    States and actions keep their indices, so a policy for `mdp` is one for the problem. A start in
    `target` counts as reached, as does a state that is in both sets. If every state can reach a
    target, one terminal state is added at the end.

    Args:
        mdp: the model. Its discount plays no part.
        target: state indices, or an (S,) mask.
        avoid: likewise.
        minimise: ask for the least chance. The values are then that chance, negated.

    Returns:
        A problem at discount 1. Give its `mdp` and `reward` to `plan`, `evaluate` or `certify`.
    """
    if not isinstance(mdp, MDP):
        raise InputError(
            f"reach takes an MDP, not {type(mdp).__name__}. A problem's is `problem.mdp`."
        )
    target = as_mask(target, (mdp.n_states,), "reach: target")
    avoid = as_mask(avoid, (mdp.n_states,), "reach: avoid")
    if not target.any():
        raise InputError("reach: target has no state. Give the states whose chance is wanted.")
    estimation = mdp.estimation
    if estimation is not None:
        estimation = SettledEstimation.after(estimation, np.repeat(target, mdp.n_actions))
    return reach_problem(
        _with_endings_shown(mdp, target) if isinstance(mdp, EnvironmentMDP) else mdp.given,
        target,
        avoid,
        minimise,
        mdp.start if mdp.initial is None else mdp.initial,
        mdp.states,
        actions=mdp.actions,
        estimation=estimation,
    )


def reach_problem(
    moves: Sparse,
    target: Array,
    avoid: Array,
    minimise: bool,
    start: Array,
    states: tuple[str, ...],
    **rest: Any,
) -> Problem:
    """`reach`, for (S*A, S) chances or counts, two (S,) masks and further arguments of `MDP`."""
    pairs = (np.diff(moves.indptr) > 0).reshape(len(states), -1) & ~avoid[:, None]
    ends = ~graph.reaching(graph.moves(moves, pairs), target)
    hopeless = ends & row_maxima(pairs)
    mdp = settled_model(moves, target, ends, start, states, hopeless, endless="allowed", **rest)
    reward = np.zeros(mdp.n_states)
    reward[np.flatnonzero(target)] = -1 if minimise else 1
    return Problem(mdp, reward=reward, notes=[NEGATED] if minimise else [])


def _with_endings_shown(mdp: EnvironmentMDP, target: Array) -> Sparse:
    """The transitions, where a move that ends the episode in a target leads to that target.

    In the environment's model it leads to "end", so a goal or a hole is never entered.
    """
    end = mdp.n_states - 1
    if target[end]:
        return mdp.given
    given = mdp.given
    pair = entry_rows(given)
    ending = given.indices == end
    shown = mdp.final_states.tocoo()
    hit = target[shown.col] & (shown.data > 0) & np.isin(shown.row, pair[ending])
    arrivals = np.bincount(shown.row[hit], shown.data[hit], given.shape[0])[pair] * ending
    left = tidied(given.data - arrivals, given.data * (arrivals > 0)).clip(0)
    rows = np.append(pair, shown.row[hit])
    columns = np.append(given.indices, shown.col[hit])
    return compressed(
        sp.coo_array((np.append(left, shown.data[hit]), (rows, columns)), given.shape)
    )

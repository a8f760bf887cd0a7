"""Closing states and pairs, with the dead ends that this leaves.

A state stays *live* if, by the pairs that are still open, it can reach a terminal state that is
open or, at a discount below 1, a loop. Every other state is closed.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.checks import as_mask
from cvxbirl.numerics.arrays import Array, entry_rows, shares

if TYPE_CHECKING:
    from cvxbirl.model.mdp import MDP


def without(mdp: "MDP", states: Any, pairs: Any) -> "MDP":
    """See `MDP.without`."""
    allowed = ~as_mask(states, (mdp.n_states,), "without: states")
    offered = mdp.available & ~as_mask(pairs, mdp.shape, "without: pairs") & allowed[:, None]
    live = _live(mdp, offered, allowed)
    offered &= (mdp.transitions @ live > 0).reshape(mdp.shape)
    if not offered.any():
        raise InputError(
            "without: every state is closed or a dead end, so no decision is left. Close less."
        )
    if mdp.initial is not None and not mdp.initial[live].any():
        raise InputError(
            "without: every state of `initial` is closed or a dead end. Close less, or first give "
            "other starts with mdp.replace(initial=...)."
        )

    def turned_back(pair: Array, successor: Array) -> Array:
        """A move into a closed state stays put instead."""
        return np.where(live[successor], successor, pair // mdp.n_actions)

    given = mdp.given
    pair = entry_rows(given)
    entries = given.data * offered.ravel()[pair], (pair, turned_back(pair, given.indices))
    kept = np.flatnonzero(offered)
    return mdp.derived(
        sp.csr_array(entries, shape=given.shape),
        estimation=mdp.estimation and mdp.estimation.carried(kept, kept, turned_back),
        terminal=mdp.ends | ~live,
        initial=None if mdp.initial is None else _among(mdp.initial, live),
    )


def _live(mdp: "MDP", offered: Array, allowed: Array) -> Array:
    """The states from which an episode can end or, at a discount below 1, go on for ever."""
    steps = graph.moves(mdp.transitions, offered)
    ways_on = mdp.ends & allowed
    if mdp.discount < 1:
        _, component = csgraph.connected_components(steps, connection="strong")
        ways_on |= (np.bincount(component)[component] > 1) | (steps.diagonal() > 0)
    return graph.reaching(steps, ways_on)


def _among(initial: Array, live: Array) -> Array:
    return shares(initial * live) if initial[~live].any() else initial

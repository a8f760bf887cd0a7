"""A table of bounds on the probability of each move."""

from typing import Any

import scipy.sparse as sp

from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Sparse


def read_intervals(source: Any, mdp: MDP) -> tuple[Sparse, Sparse]:
    """The (S*A, S) low and high bounds. A move that has no row cannot happen."""
    table = Table(source, "intervals", ["state", "action", "next_state", "low", "high"])
    states = Vocabulary(mdp.states, "state")
    action = table.indices("action", Vocabulary(mdp.actions, "action"))
    pair = table.indices("state", states) * mdp.n_actions + action
    successor = table.indices("next_state", states)
    table.refuse_repeats(pair.astype(int) * mdp.n_states + successor, "move")
    low = table.amounts("low")
    high = table.amounts("high")
    table.refuse(low > high, '"low" is above "high".')
    table.refuse(high > 1, '"high" is above 1. Give a probability.')
    places = pair, successor
    shape = mdp.transitions.shape
    return sp.csr_array((low, places), shape=shape), sp.csr_array((high, places), shape=shape)

"""Whether a model's factors stay sparse."""

from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import csgraph

from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.factor import hubs

_widths: WeakKeyDictionary[MDP, int] = WeakKeyDictionary()


def _width(mdp: MDP) -> int:
    """About how many states it takes to cut the model in two: √S for a grid, S/2 at random.

    A factor holds a dense block of this size. The estimate is the widest level of a
    breadth-first search, with hubs and dangling trees left out since they cause no fill.
    """
    if mdp not in _widths:
        links = graph.moves(mdp.transitions, mdp.available)
        core = ~hubs(links)
        links = links[core][:, core]
        links = (links + links.T).tocsr()
        count, component = csgraph.connected_components(links, directed=False)
        roots = np.zeros(len(component), bool)
        roots[np.unique(component, return_index=True)[1]] = True
        levels = component * len(component) * 1.0 + graph.distances(links, roots)
        cycles = (links.nnz - np.count_nonzero(links.diagonal())) // 2 - len(component) + count
        widest = np.unique(levels, return_counts=True)[1].max(initial=0)
        _widths[mdp] = int(min(widest, cycles))
    return _widths[mdp]


def is_narrow(mdp: MDP) -> bool:
    """Whether factors stay sparse."""
    return _width(mdp) <= 200 + 6 * np.sqrt(mdp.n_states)

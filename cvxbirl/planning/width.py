"""The shape of a model's graph, which decides how its linear systems are best solved.

A narrow graph has sparse factors, and one with no cycle needs no factors at all. Each fact is
worked out once: for a model, or for all those with one pattern of moves.
"""

import hashlib
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from scipy.sparse import csgraph

from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, entry_rows
from cvxbirl.numerics.factor import hubs, places_for_graph

T = TypeVar("T")
# Moves between nodes, for compiled loops: where each node's start, their sources and their targets.
Network = tuple[Array, Array, Array]

# A model is narrow if its width is at most SMALL_WIDTH, which makes a cheap dense block in any
# model, plus GRID_WIDTHS times the width of a square grid with as many states.
SMALL_WIDTH = 200
GRID_WIDTHS = 6
THIN_WIDTH = 30  # up to here, factors cost no more than one accurate iterative solve


def once_per_model(function: Callable[[MDP], T]) -> Callable[[MDP], T]:
    """Remember the answer for as long as the model lives. The answer must not refer to it."""
    answers: WeakKeyDictionary[MDP, T] = WeakKeyDictionary()

    @wraps(function)
    def remembered(mdp: MDP) -> T:
        if mdp not in answers:
            answers[mdp] = function(mdp)
        return answers[mdp]

    return remembered


class _Facts(dict[object, Any]):
    """What is known of one pattern, by function. A plain dict cannot be referred to weakly."""


_PATTERNS = WeakValueDictionary[tuple[object, ...], _Facts]()


@once_per_model
def _facts(mdp: MDP) -> _Facts:
    """Those of the model's pattern. They last as long as any model that has it."""
    moves = mdp.transitions
    digest = hashlib.sha256()
    for part in (moves.indptr, moves.indices, np.packbits(moves.data > 0)):
        digest.update(np.ascontiguousarray(part).data)
    return _PATTERNS.setdefault((mdp.shape, digest.digest()), _Facts())


def once_per_pattern(function: Callable[[MDP], T]) -> Callable[[MDP], T]:
    """`once_per_model`, for an answer that depends only on which moves can happen.

    It then also serves the same model at another discount, or with other chances.
    """

    @wraps(function, updated=())
    def remembered(mdp: MDP) -> T:
        facts = _facts(mdp)
        if function not in facts:
            facts[function] = function(mdp)
        return facts[function]

    return remembered


@once_per_pattern
def width(mdp: MDP) -> int:
    """About how many states it takes to cut the model in two: √S for a grid, S/2 at random.

    A factor holds a dense block of this size. The estimate is the widest level of a
    breadth-first search, with hubs and dangling trees left out since they cause no fill.
    """
    links = graph.moves(mdp.transitions, mdp.available)
    core = ~hubs(links)
    links = links[core][:, core]
    links = (links + links.T).tocsr()
    count, component = csgraph.connected_components(links, directed=False)
    size = len(component)
    roots = np.zeros(size, bool)
    roots[np.unique(component, return_index=True)[1]] = True
    levels = component * float(size) + graph.distances(links, roots)  # distinct between components
    widest = np.unique(levels, return_counts=True)[1].max(initial=0)
    edges = (links.nnz - np.count_nonzero(links.diagonal())) // 2
    cycles = edges - (size - count)  # the edges that a spanning forest leaves out
    return int(min(widest, cycles))


def is_thin(mdp: MDP) -> bool:
    """Whether factors hardly fill in at all, as for a queue or a tree."""
    return width(mdp) <= THIN_WIDTH


def is_narrow(mdp: MDP) -> bool:
    """Whether factors stay sparse: the dense block is small, or at most a few times a grid's."""
    return width(mdp) <= SMALL_WIDTH + GRID_WIDTHS * np.sqrt(mdp.n_states)


@once_per_model
def backward_order(mdp: MDP) -> Array | None:
    """The states, each after all the others that it can lead to; None if some form a cycle.

    A model with a finite horizon has such an order, and one pass in it solves the model.
    """
    if not (len(mdp.terminal) or _may_absorb(mdp)):
        return None
    links = graph.moves(mdp.transitions, mdp.available)
    sources = entry_rows(links)
    targets = links.indices
    if ((sources <= targets) | mdp.ends[targets]).all():  # this order reads memory in sequence
        return np.append(mdp.terminal, np.flatnonzero(~mdp.ends)[::-1]).astype(np.uint32)
    # The search numbers a component once it is done with it. scipy does not promise that, so check.
    count, number = csgraph.connected_components(links, connection="strong")
    if count < mdp.n_states or (number[sources] < number[targets]).any():
        return None
    return np.argsort(number).astype(np.uint32)


@once_per_pattern
def node_numbers(mdp: MDP) -> Array:
    """Each state's place in an order that keeps the factors of I - M sparse."""
    if (order := backward_order(mdp)) is not None:  # then the matrix is triangular as it stands
        return np.argsort(order).astype(np.int32)
    return places_for_graph(graph.moves(mdp.transitions, mdp.available))


def _may_absorb(mdp: MDP) -> bool:
    """A quick test that most models fail: some state's first and last moves both stay put."""
    moves = mdp.transitions
    states = np.arange(mdp.n_states)
    bounds = moves.indptr[:: mdp.n_actions]
    first = moves.indices[bounds[:-1]]
    last = moves.indices[bounds[1:] - 1]
    return bool(((first == states) & (last == states)).any())

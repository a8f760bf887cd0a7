"""Four shapes of model unlike the flat grid, each with about so many states and 8 features."""

import numpy as np
import scipy.sparse as sp

import cvxbirl as cb

WEIGHTS = 8


def cube(states, generator):
    """A 3-D grid with 6 moves, each of which slips a quarter of the time."""
    side = round(states ** (1 / 3))
    cells = np.indices((side,) * 3).reshape(3, -1)
    steps = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    to = [np.ravel_multi_index(cells + step[:, None], (side,) * 3, "clip") for step in steps]
    return _mixed(to, 0.05 + 0.7 * np.eye(6)), cells.T / side


def queue(states, generator):
    """A queue with three rates of service."""
    length = np.arange(states)
    to = [np.clip(length + step, 0, states - 1) for step in (-1, 0, 1)]
    chances = [[served, 0.65 - served, 0.35] for served in (0.2, 0.4, 0.6)]
    return _mixed(to, np.array(chances)), np.column_stack([length / states, length % 7 / 7])


def tree(states, generator):
    """A binary tree: go down to either child or up. Below a leaf is the root."""
    node = np.arange(states)
    children = [np.where(child < states, child, 0) for child in (2 * node + 1, 2 * node + 2)]
    to = [*children, np.maximum(node - 1, 0) // 2]
    return _mixed(to, 0.1 + 0.7 * np.eye(3)), generator.random((states, 3))


def stock(states, generator):
    """An inventory with 100 sizes of order and 5 of demand. It has a tenth of the states."""
    states //= 10
    level, order, demand = (each.ravel() for each in np.indices((states, 100, 5)))
    to = np.clip(level + order - 25 * demand, 0, states - 1)
    moves = sp.csr_array((np.full(len(to), 0.2), (100 * level + order, to)))
    return moves, np.stack(np.meshgrid(np.linspace(0, 1, 100), np.linspace(0, 1, states)), axis=2)


SHAPES = {"3-D grid": cube, "queue": queue, "tree": tree, "100 actions": stock}


def world(shape, states, weights=WEIGHTS, rng=0):
    """The features are bumps over the places of the states, or of the pairs."""
    generator = np.random.default_rng(rng)
    moves, places = SHAPES[shape](states, generator)
    centres = generator.random((weights, places.shape[-1]))
    features = np.exp(-8 * ((places[..., None, :] - centres) ** 2).sum(axis=-1))
    truth = generator.standard_normal(weights)
    return cb.Problem(cb.MDP(moves, 0.95), None, features, reward=features @ truth)


def _mixed(destinations, chances):
    """Action a leads to destinations[b] with chances[a, b]."""
    to = np.column_stack(destinations)
    state, action, outcome = (each.ravel() for each in np.indices((len(to), *chances.shape)))
    entries = chances[action, outcome], (state * len(chances) + action, to[state, outcome])
    return sp.csr_array(entries, shape=(len(to) * len(chances), len(to)))

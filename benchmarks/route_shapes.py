"""Route choice on road networks: seeded problems, and their unit."""

import numpy as np
import scipy.sparse as sp
from measure import timed
from scipy.sparse.linalg import splu

import cvxbirl as cb
from cvxbirl.numerics.threads import one_thread

TOWN = {"links": 7_000, "goals": 450, "trips": 2_000}
REGION = {"links": 100_000, "goals": 2_000, "trips": 10_000}
HORIZON = 5_000  # no trip is that long
SOLVED_TOGETHER = 50  # goals; SuperLU is no faster with more


def network(links, goals, seed=0):
    return cb.worlds.road_network(links, goals, rng=seed)


def trips_on(world, trips, seed=0, expert="soft"):
    return cb.worlds.demonstrate(world, trips, HORIZON, expert, rng=seed)


def route_unit(world):
    """Seconds for one factorisation of I - exp(R) by SuperLU, and a solve for every goal.

    These are the fastest settings, so this is the strictest unit.
    """
    mdp = world.mdp
    pairs = np.flatnonzero(mdp.available)
    entries = np.exp(world.reward.ravel()[pairs]), (pairs // mdp.n_actions, mdp.transitions.indices)
    matrix = sp.eye_array(mdp.n_states, format="csc") - sp.csc_array(entries, (mdp.n_states,) * 2)

    def work():
        settings = {"relax": 1, "panel_size": 2, "options": {"SymmetricMode": True}}
        factors = splu(matrix, "COLAMD", diag_pivot_thresh=0, **settings)
        for goals in np.array_split(mdp.terminal, -(-len(mdp.terminal) // SOLVED_TOGETHER)):
            ends = np.zeros((mdp.n_states, len(goals)), order="F")
            ends[goals, np.arange(len(goals))] = 1
            factors.solve(ends)

    return timed(one_thread(work), 1 if mdp.n_states > 50_000 else 5)[0]

"""A seeded problem that is hard for `maxent`.

convex_shapes.py has the others: the grid and the wide model.
"""

import numpy as np
import scipy.sparse as sp

import cvxbirl as cb


def many_trajectories(count=300_000, steps=2, states=1000, rng=0):
    """Short trajectories, and a weight for each state."""
    generator = np.random.default_rng(rng)
    successors = generator.integers(states, size=2 * states)
    mdp = cb.MDP(sp.eye_array(states, format="csr")[successors], 0.9)
    return cb.Problem(mdp, cb.sample(mdp, mdp.uniform_policy, count, steps, generator))

"""Shapes of problem that are hard for `maxent`. Each is made from a seed.

convex_shapes.py has the others: the grid, the wide model and the network with many goals.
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


def long_horizon(steps=20_000, discount=0.95, rng=0):
    """A few very long trajectories on a small grid."""
    world = cb.worlds.gridworld(8, discount, rng=rng)
    return cb.worlds.demonstrate(world, 20, steps, "soft", rng=rng)


def many_lengths(longest=300, discount=0.95, rng=0):
    """A trajectory of every length on a small grid. Each length has its own partition function."""
    world = cb.worlds.gridworld(8, discount, rng=rng)
    problem = cb.worlds.demonstrate(world, longest, longest, "soft", rng=rng)
    demos = problem.demos
    return problem.replace(demos=demos.where(demos.step <= demos.trajectory))


def few_starts(states=100_000, steps=30, rng=0):
    """Trajectories that can reach only a small part of a large grid."""
    world = cb.worlds.gridworld(round(states**0.5), rng=rng)
    return cb.worlds.demonstrate(world, 10, steps, "soft", rng=rng)


def timed_states(steps=100, rng=0):
    """A grid with a copy of its states for each step, of which a path can be in only one."""
    world = cb.worlds.gridworld(16, rng=rng)
    return cb.worlds.demonstrate(world, 200, steps, "soft", rng=rng).with_horizon(steps)

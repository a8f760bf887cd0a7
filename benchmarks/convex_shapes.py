"""Shapes of problem that are hard for `ng-russell` and `max-margin`. Each is made from a seed."""

import numpy as np
import scipy.sparse as sp

import cvxbirl as cb


def grid(states=10_000, expert="soft", rng=0):
    """The benchmark's grid, with 200 trajectories of 100 steps."""
    world = cb.worlds.gridworld(round(states**0.5), rng=rng)
    return cb.worlds.demonstrate(world, expert=expert, rng=rng)


def restarting_grid(states=4096, expert="soft", rng=0):
    """The same grid, except that every action in one state leads to any state."""
    world = cb.worlds.gridworld(round(states**0.5), rng=rng)
    n_states, n_actions = world.mdp.shape
    anywhere = sp.csr_array(np.full((n_actions, n_states), 1 / n_states))
    mdp = world.mdp.replace(transitions=sp.vstack([anywhere, world.mdp.transitions[n_actions:]]))
    return cb.worlds.demonstrate(world.replace(mdp=mdp), expert=expert, rng=rng)


def wide_model(states=700, actions=25, successors=100, distinct=4, rng=0):
    """As in clinical data: a few actions in each state are distinct, and the rest are the same."""
    generator = np.random.default_rng(rng)
    world = cb.worlds.random_model(states, distinct, successors, rng=generator)
    kinds = np.minimum(
        generator.permuted(np.tile(np.arange(actions), (states, 1)), axis=1), distinct - 1
    )
    rows = (np.arange(states)[:, None] * distinct + kinds).ravel()
    features = generator.standard_normal((states, 16))
    mdp = cb.MDP(world.mdp.transitions[rows], 0.95)
    world = cb.Problem(mdp, None, features, reward=features @ generator.standard_normal(16))
    return cb.worlds.demonstrate(world, expert="soft", rng=generator)


def many_features(features=20_000, states=20, rng=0):
    """Far more features than pairs."""
    world = cb.worlds.random_model(states, 2, 1, features, discount=0.9, rng=rng)
    return cb.worlds.demonstrate(world, 20, 20, "soft", rng=rng)

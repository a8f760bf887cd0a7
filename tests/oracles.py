"""Random tiny models, and answers worked out without the package: by enumeration in fractions."""

import itertools
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import cvxbirl as cb

ROOT = Path(__file__).parent.parent
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the real data sets are absent")


def random_mdp(rng, states=5, actions=3, discount=0.9, terminal=0, gaps=True, quarters=False):
    """The first `terminal` states are terminal, and action 0 can always move towards them."""
    moves = np.zeros((states, actions, states))
    for state, action in np.ndindex(states, actions):
        if action == 0 or not gaps or rng.random() < 0.85:
            targets = rng.integers(states, size=rng.choice([1, 2, 4]) if quarters else 3)
            if terminal and action == 0 and state:
                targets[0] = rng.integers(state)
            chances = 1 / len(targets) if quarters else rng.dirichlet(np.ones(3))
            np.add.at(moves[state, action], targets, chances)
    return cb.MDP(moves, discount, terminal=range(terminal))


def random_actions(rng, mdp):
    return (rng.random(mdp.shape) * mdp.available).argmax(axis=1)


def dense(mdp):
    return mdp.transitions.toarray().reshape(*mdp.shape, -1)


def all_policies(mdp):
    options = [np.flatnonzero(row) if row.any() else [0] for row in mdp.available]
    return (np.array(actions) for actions in itertools.product(*options))


def fractions(array):
    return np.vectorize(lambda x: Fraction(repr(float(x))), otypes=[object])(array)


def normalised(array):
    totals = array.sum(axis=-1, keepdims=True)
    return array / np.where(totals == 0, 1, totals)


class Exact:
    def __init__(self, moves, reward, discount):
        """From arrays of fractions, (S, A, S) and (S, A)."""
        self.moves, self.reward, self.discount = moves, reward, discount
        self.available = moves.sum(axis=2) > 0

    @classmethod
    def of(cls, mdp, reward):
        moves = normalised(fractions(mdp.given.toarray().reshape(*mdp.shape, -1)))
        reward, discount = fractions(reward), Fraction(repr(mdp.discount))
        if reward.ndim == 1:
            reward = reward[:, None] + discount * (moves @ (reward * mdp.ends))
        return cls(moves, reward * mdp.available, discount)

    def values(self, policy):
        """By Gauss-Jordan elimination; None for a policy that never ends."""
        size, n_actions = self.reward.shape
        policy = np.eye(n_actions)[policy] if policy.ndim == 1 else policy
        policy = policy if policy.dtype == object else normalised(fractions(policy))
        rows = np.eye(size, size + 1, dtype=int).astype(object) * Fraction(1)
        for state, action in zip(*np.nonzero(policy)):
            rows[state, :size] -= self.discount * policy[state, action] * self.moves[state, action]
            rows[state, size] += policy[state, action] * self.reward[state, action]
        for state in range(size):
            if rows[state, state] == 0:
                return None
            rows[state] /= rows[state, state]
            for other in np.flatnonzero(rows[:, state]):
                if other != state:
                    rows[other] -= rows[other, state] * rows[state]
        return rows[:, size]

    def best(self):
        found = [values for values in map(self.values, all_policies(self)) if values is not None]
        return np.max(found, axis=0)

    def gains(self, values):
        return (
            self.reward + self.discount * (self.moves @ values) - values[:, None]
        ) * self.available


def value_iteration(mdp, reward, soft=False, sweeps=600):
    """Dense Q*, for an (S, A) reward."""
    moves, values = dense(mdp), np.zeros(mdp.n_states)
    for _ in range(sweeps):
        q = np.where(mdp.available, reward + mdp.discount * moves @ values, -np.inf)
        q[mdp.terminal] = 0
        values = (np.logaddexp.reduce(q, axis=1) if soft else q.max(axis=1)) * ~mdp.ends
    return q


def random_problem(seed, features=3, count=30, horizon=12, expert="soft", **model):
    rng = np.random.default_rng(seed)
    mdp = random_mdp(rng, **model)
    values = rng.standard_normal((*mdp.shape, features))
    weights = rng.standard_normal(features)
    if mdp.discount == 1:  # a cost for each step keeps the values finite
        values[..., 0] = -1
        weights[0] = 1.5 + np.abs(values[..., 1:] @ weights[1:]).max()
    world = cb.Problem(mdp, None, values, reward=values @ weights)
    return cb.worlds.demonstrate(world, count, horizon, expert, rng=seed)


def feature_array(problem):
    return problem.features.matrix.toarray().reshape(*problem.mdp.shape, -1)

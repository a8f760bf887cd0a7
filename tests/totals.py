"""Total rewards at discount 1, worked out without the package: by enumeration in fractions."""

from fractions import Fraction
from functools import cached_property
from math import inf

import numpy as np
from oracles import all_policies, dense, fractions, normalised, random_actions, random_mdp

import cvxbirl as cb

REWARDS = [[0, 0, 0, -1], [0, 0, -1, -2, 1], [0, -1, -1, -3, 1], [0, 0, 0, 0, -1, 1], [-1, 1, -2]]


def looping_case(seed):
    """A tiny model where loops are free, cost, pay or cancel, with any `endless` and any policy."""
    rng = np.random.default_rng(seed)
    ends = rng.integers(1, 3)
    mdp = random_mdp(rng, ends + rng.integers(1, 4), rng.integers(2, 4), 1, ends, quarters=True)
    moves = dense(mdp)
    for state, action in np.argwhere(rng.random(mdp.shape) < 0.5):
        if action:  # a certain move that does not end makes loops common
            moves[state, action] = np.eye(mdp.n_states)[rng.integers(ends, mdp.n_states)]
    mdp = mdp.replace(transitions=moves)
    shape = mdp.shape if rng.random() < 0.8 else mdp.n_states
    reward = rng.choice(REWARDS[rng.integers(len(REWARDS))], shape) * rng.choice([1, 1, 0.1, 1e9])
    policy = np.eye(mdp.n_actions)[random_actions(rng, mdp)]
    if rng.random() < 0.3:
        policy = (policy + 3 * np.eye(mdp.n_actions)[random_actions(rng, mdp)]) / 4
    initial = np.eye(mdp.n_states)[-1]
    endless = [None, "allowed", "forbidden"][rng.integers(3)]
    return mdp.replace(initial=initial, endless=endless), reward, policy


def solve(matrix, right):
    rows = np.column_stack([matrix, right]) * Fraction(1)
    for at in range(len(rows)):
        pivot = at + np.flatnonzero(rows[at:, at])[0]
        rows[[at, pivot]] = rows[[pivot, at]]
        rows[at] /= rows[at, at]
        for other in np.flatnonzero(rows[:, at]):
            if other != at:
                rows[other] -= rows[other, at] * rows[at]
    return rows[:, -1]


class Chain:
    """One policy on an `Exact` model."""

    def __init__(self, exact, policy):
        policy = np.eye(exact.reward.shape[1])[policy] if policy.ndim == 1 else policy
        policy = policy if policy.dtype == object else normalised(fractions(policy))
        self.moves = (policy[:, :, None] * exact.moves).sum(axis=1)
        self.reward = (policy * exact.reward).sum(axis=1)
        self.earns = (policy * exact.reward != 0).any(axis=1)
        steps = (self.moves > 0) + np.eye(len(policy))
        self.reaches = np.linalg.matrix_power(steps, len(policy)) > 0
        self.recurrent = (self.reaches <= self.reaches.T).all(axis=1)
        self.looping = self.recurrent & exact.available.any(axis=1)

    def loop_means(self):
        """The mean reward of each closed class in which some reward is not 0."""
        for members in {tuple(row) for row in self.reaches[self.looping & self.earns]}:
            inside = np.flatnonzero(members)
            balance = (self.moves[np.ix_(inside, inside)] - np.eye(len(inside), dtype=int)).T
            balance[0] = 1
            yield solve(balance, np.eye(len(inside), dtype=int)[0]) @ self.reward[inside]

    @cached_property
    def collected(self):
        passing = np.flatnonzero(~self.recurrent)
        system = np.eye(len(passing), dtype=int) - self.moves[np.ix_(passing, passing)]
        values = np.zeros(len(self.reward), object)
        values[passing] = solve(system, self.reward[passing])
        return values

    def values(self, endless):
        """Given that every loop with a reward loses, or that none counts."""
        ruinous = self.looping if endless == "forbidden" else self.looping & self.earns
        return np.where(self.reaches[:, ruinous].any(axis=1), -inf, self.collected)


class Totals:
    """Every deterministic policy of an `Exact` model."""

    def __init__(self, exact):
        self.exact = exact
        self.chains = [Chain(exact, policy) for policy in all_policies(exact)]
        self.best_mean = max((m for chain in self.chains for m in chain.loop_means()), default=-1)

    def best(self, endless):
        return np.max([chain.values(endless) for chain in self.chains], axis=0)

    def refusal(self, endless):
        """The error and the words that planning must answer with, if any."""
        if self.best_mean > 0:
            return cb.UnboundedError, "unbounded"
        if self.best_mean == 0 and endless != "forbidden":
            return cb.InputError, "cancel"
        if endless is None and (self.best("allowed") != self.best("forbidden")).any():
            return cb.InputError, "depends on whether"
        return None

    def losses(self, policy, endless):
        return self.best(endless) - Chain(self.exact, policy).values(endless)

"""Small problems of every awkward kind, each made from one seed.

`case(seed)` draws a discount from 0 to 1, terminal states, closed actions, twin actions, goals,
a kind of features and of expert, and sometimes `initial` or trajectory weights. `priors(case)`
gives one of each kind of prior, with the same density written directly in cvxpy.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

import cvxbirl as cb
from cvxbirl.model.goals import open_pairs
from cvxbirl.model.rewards import pair_reward

DISCOUNTS = (0, 0.5, 0.9, 0.99, 0.9999, 1, 1)
FEATURES = ("dense", "collinear", "zero", "many", "per state", "default", "scaled", "counts")
EXPERTS = ("flawless", "noisy", "soft", "random", "policy")


@dataclass(frozen=True)
class Case:
    seed: int
    features: str
    expert: str  # "policy" has no demonstrations; every case without goals has `problem.policy`
    problem: cb.Problem

    def __repr__(self):
        goals = f", {self.problem.n_goals} goals" * self.problem.has_goals
        return f"case({self.seed}): {self.features} features, {self.expert}{goals}, {self.problem}"


def case(seed):
    rng = np.random.default_rng(seed)
    mdp = _model(rng)
    kind, expert = str(rng.choice(FEATURES)), str(rng.choice(EXPERTS))
    world = cb.Problem(mdp, None, _features(rng, mdp, kind))
    weights = rng.standard_normal(len(world.features)) / world.features.sizes
    reward = pair_reward(mdp, world.features.reward(weights))
    if mdp.discount == 1:  # the expert pays for each step, whether or not a feature can say so
        reward = (reward - reward.max() - 2) * mdp.available
    world = world.replace(reward=reward)
    policy = cb.plan(mdp, reward).policy
    if expert == "policy":
        return Case(seed, kind, expert, world.replace(policy=policy))
    demos = _demonstrations(rng, mdp, reward, expert)
    problem = world.replace(demos=demos)
    return Case(
        seed, kind, expert, problem if problem.has_goals else problem.replace(policy=policy)
    )


def _model(rng):
    """The last states are terminal, and action 0 can always move towards them."""
    discount = float(rng.choice(DISCOUNTS))
    live, actions = rng.integers(2, 9), rng.integers(2, 5)
    states = live + rng.integers(discount == 1, 3)
    successors, closed = rng.choice([1, 3]), rng.choice([0, 0.25])
    moves = np.zeros((states, actions, states))
    for state, action in np.ndindex(live, actions):
        if action == 0 or state == 0 or rng.random() >= closed:
            targets = rng.integers(states, size=successors)
            if action == 0 and states > live:
                targets[0] = rng.integers(state + 1, states)
            np.add.at(moves[state, action], targets, rng.dirichlet(np.ones(successors)))
    initial = None
    if rng.random() < 0.2:
        initial = np.append(rng.dirichlet(np.ones(live)), np.zeros(states - live))
    return cb.MDP(moves, discount, initial, terminal=range(live, states))


def _features(rng, mdp, kind):
    if kind == "default":
        return None
    size = mdp.available.size + 3 if kind == "many" else rng.integers(2, 6)
    shape = (mdp.n_states, size) if kind == "per state" else (*mdp.shape, size)
    values = rng.standard_normal(shape)
    if kind == "counts":  # exact ties, twins and free loops
        values = rng.integers(-1, 2, shape).astype(float)
    if kind == "collinear":
        values = np.concatenate([values, values[..., :1] + values[..., 1:2]], axis=-1)
    if kind == "zero":
        values[..., 0] = 0
    if mdp.discount == 1 and rng.random() < 0.8:  # a cost for each step
        values[..., -1] = -1
    return values * 10.0 ** rng.integers(-3, 4, size) if kind == "scaled" else values


def _demonstrations(rng, mdp, reward, expert):
    count, horizon = rng.choice([1, 5, 30]), rng.choice([1, 5, 20])
    noise = {"noisy": 0.2, "random": 1}.get(expert, 0)
    goals = [goal for goal in mdp.terminal if open_pairs(mdp, goal).any()]
    goals = goals if len(goals) > 1 and rng.random() < 0.6 else [None]
    trajectories, bound_for = [], []
    for goal in goals:
        own = mdp if goal is None else mdp.replace(initial=None).restricted(open_pairs(mdp, goal))
        q = cb.plan(own, reward).q
        best = np.exp(q - q.max(axis=1, keepdims=True))
        best = best if expert == "soft" else np.eye(mdp.n_actions)[q.argmax(axis=1)]
        policy = (1 - noise) * best / best.sum(axis=1, keepdims=True) + noise * own.uniform_policy
        drawn = cb.sample(own, policy, int(count), int(horizon), rng)
        lasts = drawn.next_state[np.append(drawn.firsts[1:], 0) - 1]
        trajectories += [[*steps.tolist(), (last, None)] for steps, last in zip(drawn, lasts)]
        bound_for += [goal] * len(drawn)
    weights = rng.integers(1, 5, len(trajectories)) if rng.random() < 0.2 else None
    return cb.Demonstrations(trajectories, bound_for, weights=weights)


@dataclass(frozen=True)
class PriorCase:
    prior: cb.priors.Prior
    log_density: Callable = lambda w: 0
    constraints: Callable = lambda w: []


def priors(case):
    """Each kind of prior by name, with its log density and support written in cvxpy."""
    P, problem = cb.priors, case.problem
    rewards = problem.features.matrix.toarray()[problem.mdp.available.ravel()]

    def norm(w):
        return -cp.sum_squares(rewards @ w) / len(rewards)

    def ordered(w):
        return [w[0] >= w[1]]

    def ball(w):
        return [cp.norm(w) <= 2, w[0] + w[1] == 0.5]

    return {
        "flat": PriorCase(P.Flat()),
        "box": PriorCase(P.Box(-2, 3), constraints=lambda w: [w >= -2, w <= 3]),
        "positive": PriorCase(P.Box(0, np.inf), constraints=lambda w: [w >= 0]),
        "simplex": PriorCase(P.Simplex(), constraints=lambda w: [w >= 0, cp.sum(w) == 1]),
        "signed": PriorCase(P.Simplex(True), constraints=lambda w: [cp.norm1(w) <= 1]),
        "gaussian": PriorCase(P.Gaussian(2, 0.5), lambda w: -cp.sum_squares(w - 0.5) / 8),
        "laplace": PriorCase(P.Laplace(2), lambda w: -cp.norm1(w) / 2),
        "norm": PriorCase(P.RewardNorm(), norm),
        "ordered": PriorCase(P.RewardNorm() * P.Constrained(ordered), norm, ordered),
        "ball": PriorCase(P.Flat() * P.Constrained(ball), constraints=ball),
    }

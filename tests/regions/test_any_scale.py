"""Reward sets with features from 1e-8 to 1e8 and priors from tight to unbounded.

The answers come from the set's vertices, found by brute force in exact arithmetic.
"""

import itertools
import os

import numpy as np
import pytest
from flint import fmpq, fmpq_mat
from oracles import dense, random_actions, random_mdp

import cvxbirl as cb

CASES = int(os.environ.get("CVXBIRL_CASES", 30))
LONG_WAY_IN = (307, 312)  # cases in which a solver's nearest point lies well outside the set
ENDLESS = 1e80  # stands for an infinite bound


def random_case(seed):
    """A model, a policy, features, and bounds on the weights."""
    rng = np.random.default_rng(seed)
    discount, size = rng.choice([0, 0.5, 0.95, 0.9999, 1]), rng.integers(2, 4)
    mdp = random_mdp(rng, 4, 3, discount, terminal=int(discount == 1 or rng.random() < 0.3))
    features = rng.standard_normal((*mdp.shape, size)) * mdp.available[..., None]
    weights = rng.uniform(-1, 1, size)
    if discount == 1:
        features[..., 0], weights[0] = -8.0 * mdp.available, 1
    elif rng.random() < 0.15:
        features[..., 0] = 0
    policy = cb.plan(mdp, features @ weights).policy
    if discount < 1 and rng.random() < 0.2:
        policy = random_actions(rng, mdp)
    scales = 10.0 ** rng.integers(-8, 9, size) if rng.random() < 0.7 else np.ones(size)
    weights /= scales
    low, high = np.transpose([random_bounds(rng, weight) for weight in weights])
    return mdp, policy, features * scales, low, high


def random_bounds(rng, weight):
    wide, size = 10.0 ** rng.integers(0, 10), abs(weight)
    options = [(weight, weight), (weight - size / 1e3, weight + size / 1e3), (-1, 1), (-wide, wide)]
    options += [(0, wide), (0, np.inf), (-np.inf, weight + size), (-np.inf, np.inf)]
    return options[rng.integers(len(options))]


def as_prior(seed, low, high):
    """The same box as a Box, or as linear constraints."""

    def bounds(w):
        return [w[k] >= x for k, x in enumerate(low) if x > -np.inf] + [
            2 * w[k] <= 2 * x for k, x in enumerate(high) if x < np.inf
        ]

    return cb.priors.Constrained(bounds) if seed % 3 == 0 else cb.priors.Box(low, high)


def feature_values(mdp, features, policy):
    states = np.arange(mdp.n_states)
    chain = np.eye(mdp.n_states) - mdp.discount * dense(mdp)[states, policy]
    return np.linalg.solve(chain, features[states, policy])


def slack_rows(mdp, features, policy):
    """Of each action that is not taken, and the state of each."""
    values = feature_values(mdp, features, policy)
    slacks = values[:, None] - features - mdp.discount * dense(mdp) @ values
    others = mdp.available & (np.arange(mdp.n_actions) != policy[:, None])
    slacks[np.abs(slacks) < 1e-13 * np.abs(values).max(axis=0)] = 0
    return slacks[others], np.nonzero(others)[0]


def vertices(rows, low, high):
    """Of rows·w >= 0 within a box, (n, K)."""
    size = len(low)
    table = np.vstack([rows, np.eye(size), -np.eye(size)])
    floors = np.concatenate([np.zeros(len(rows)), low, -np.asarray(high)]).clip(-ENDLESS)
    table = [[fmpq(*float(x).as_integer_ratio()) for x in row] for row in table]
    floors = [fmpq(*float(x).as_integer_ratio()) for x in floors]
    whole, found = fmpq_mat(table), []
    for chosen in itertools.combinations(range(len(table)), size):
        basis = fmpq_mat([table[i] for i in chosen])
        if basis.det():
            point = basis.solve(fmpq_mat([[floors[i]] for i in chosen]))
            if all(x >= floor for x, floor in zip((whole * point).entries(), floors)):
                found.append([int(x.p) / int(x.q) for x in point.entries()])
    return np.reshape(found, (-1, size))


def greatest(points, direction):
    most = (points @ direction).max()
    return np.inf if most > ENDLESS**0.6 else most


def widest(rows, low, high):
    lifted = np.column_stack([rows, -np.ones(len(rows))])
    points = vertices(lifted, [*low, -np.inf], [*high, np.inf])
    return greatest(points, np.eye(len(low) + 1)[-1])


@pytest.mark.parametrize("seed", sorted({*range(CASES), *LONG_WAY_IN}))
def test_every_query_agrees_with_the_exact_vertices(seed):
    mdp, policy, features, low, high = random_case(seed)
    rewards = cb.RewardSet(mdp, policy, features, as_prior(seed, low, high))
    rows, states = slack_rows(mdp, features, policy)
    points, margin = vertices(rows, low, high), widest(rows, low, high)

    blamed = [state for state, _ in rewards.conflict()]
    assert bool(blamed) == (margin <= 0)
    if blamed:
        assert widest(rows[np.isin(states, blamed)], low, high) <= 0
        for rest in itertools.combinations(blamed, len(blamed) - 1):
            assert not rest or widest(rows[np.isin(states, rest)], low, high) > 0
    if not len(points):
        with pytest.raises(cb.UnexplainedError, match="No weights"):
            rewards.ranges()
        return

    axes = np.eye(len(low))
    expected = [(-greatest(points, -axis), greatest(points, axis)) for axis in axes]
    np.testing.assert_allclose(rewards.ranges(), expected, rtol=1e-5)

    other = np.zeros(mdp.n_states, int)
    values = [mdp.start @ feature_values(mdp, features, each) for each in (policy, other)]
    loss = (values[0] - values[1]) * (np.abs(values[0] - values[1]) > 1e-11 * np.abs(values[0]))
    if not (points @ rows.T).any():
        with pytest.raises(cb.UnexplainedError, match="all actions tie"):
            rewards.worst_regret(other)
    else:
        assert rewards.worst_regret(other) == pytest.approx(greatest(points, loss), 1e-5, 0)

    if 0 < margin < np.inf:
        weights, found = rewards.widest_margin()
        assert found == pytest.approx(margin, 1e-4, 0)
        assert cb.certify(mdp, features @ weights, policy).verdict == "optimal"
    elif margin == np.inf:
        with pytest.raises(cb.InputError, match="grows"):
            rewards.widest_margin()

    rng = np.random.default_rng(seed)
    guess = rng.standard_normal(len(low)) / np.abs(features).max(axis=(0, 1)).clip(1e-9) ** (
        seed % 2
    )
    nearest = rewards.nearest(guess)
    assert ((low <= nearest) & (nearest <= high)).all()
    assert margin <= 0 or cb.certify(mdp, features @ nearest, policy).verdict == "optimal"
    # No step towards a vertex brings it nearer.
    moves, away = points - nearest, guess - nearest
    shares = np.clip(moves @ away / (moves**2).sum(axis=1).clip(1e-300), 0, 1)
    closest = np.linalg.norm(away - shares[:, None] * moves, axis=1).min()
    assert np.linalg.norm(away) - closest <= 1e-4 * np.linalg.norm(np.append(guess, away))

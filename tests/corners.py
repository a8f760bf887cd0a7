"""Random intervals, and the exact models at their corners, worked out without the package."""

from fractions import Fraction

import numpy as np
from oracles import Exact, dense, fractions, normalised, random_actions, random_mdp
from totals import Chain, Totals

import cvxbirl as cb


def interval_case(seed):
    """A tiny model, a reward of any shape, a policy or None, and intervals in sixteenths."""
    rng = np.random.default_rng(seed)
    discount = rng.choice([0.5, 0.9, 1, 1])
    ends = int(rng.integers(discount == 1, 3))
    mdp = random_mdp(rng, ends + rng.integers(1, 4), 2, discount, ends, quarters=True)
    mdp = mdp.replace(endless=["allowed", "forbidden"][rng.integers(2)])
    shape = [mdp.n_states, mdp.shape, (*mdp.shape, mdp.n_states)][rng.integers(3)]
    reward = rng.choice([[0, 0, -1], [-1, -2, -9], [0, 0, 0, 1], [-3, -1, 1]][seed % 4], shape)
    if reward.ndim == 1 and rng.random() < 0.5:
        reward = reward * mdp.ends
    policy = np.eye(2)[random_actions(rng, mdp)]
    policy = [None, policy, (policy + np.eye(2)[random_actions(rng, mdp)]) / 2][rng.integers(3)]
    moves = dense(mdp)
    low, high = (moves + side * rng.choice([0, 0, 1, 1, 4], moves.shape) / 16 for side in (-1, 1))
    high *= (moves > 0) | (rng.random(moves.shape) < 0.2)
    unlisted = rng.choice([0, 1 / 16], mdp.available.size) * (rng.random() < 0.3)
    off = rng.choice([0, 0, 0.25])
    return mdp, reward, policy, cb.Intervals(low.clip(0), high.clip(0, 1), off, unlisted=unlisted)


def corner_chances(dice, lows, highs):
    """The spare probability goes to the moves in a random order."""
    chances = list(lows)
    for at in dice.sample(range(len(lows)), len(lows)):
        chances[at] += min(1 - sum(chances), highs[at] - lows[at])
    assert sum(chances) == 1
    return chances


def corner(dice, mdp, reward, intervals):
    """A random corner of the intervals, with each reward at one of its ends."""
    size, discount = mdp.n_states, Fraction(repr(mdp.discount))
    low, high = (fractions(bound.toarray()) for bound in (intervals.low, intervals.high))
    moves = np.zeros(low.shape, object) + Fraction(0)
    for pair in np.flatnonzero(mdp.available):
        unlisted = Fraction(intervals.unlisted[pair])
        *moves[pair], stray = corner_chances(dice, [*low[pair], 0], [*high[pair], unlisted])
        moves[pair, dice.randrange(size)] += stray
    moves = moves.reshape(*mdp.shape, size)
    signs = np.reshape(dice.choices([-1, 1], k=reward.size), reward.shape)
    reward = fractions(reward + signs * intervals.reward)
    if reward.ndim == 1:
        reward = reward[:, None] + discount * (moves @ (reward * mdp.ends))
    elif reward.ndim == 3:
        reward = (moves * reward).sum(axis=2)
    return Exact(moves, reward * mdp.available, discount)


def corner_of_file(dice, file):
    """A random corner of the intervals that a certificate holds."""
    size, discount = len(file["states"]), Fraction(file["discount"])
    moves = np.zeros((size, len(file["actions"]), size), object) + Fraction(0)
    reward = moves[:, :, 0].copy()
    arrival = {state: Fraction(dice.choice(ends)) for state, *ends in file["within"]["arrival"]}
    for state, entries in enumerate(file["pairs"]):
        for action, listed in entries:
            bounds = ([Fraction(move[side]) for move in listed] for side in (1, 2))
            for move, chance in zip(listed, corner_chances(dice, *bounds)):
                successor = dice.randrange(size) if move[0] is None else move[0]
                paid = Fraction(dice.choice(move[3:])) + discount * arrival.get(successor, 0)
                moves[state, action, successor] += chance
                reward[state, action] += chance * paid
    return Exact(moves, reward, discount)


def own_and_best(exact, policy, endless):
    """V^π and V*. V* is None where some loop that counts does not lose."""
    if exact.discount < 1:
        return exact.values(policy), exact.best()
    totals = Totals(exact)
    finite = totals.best_mean < 0 or (totals.best_mean == 0 and endless == "forbidden")
    return Chain(exact, policy).values(endless), totals.best(endless) if finite else None


def mean(values, weights):
    weights = normalised(np.array([Fraction(int(weight)) for weight in weights]))
    return weights[weights > 0] @ values[weights > 0]

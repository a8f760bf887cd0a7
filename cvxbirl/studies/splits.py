"""Which trajectories a method may learn from, and which are held out to score it.

A trajectory of weight n is n copies, and each copy is dealt on its own. So a weighted problem is
split just as the same problem with its copies written out. If there are clusters, each goes
whole to one side.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.model.checks import positive, whole
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.preferences import Preferences
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Seed

HELD_OUT = 0.2  # the default share
MAX_SHUFFLED = 10_000_000  # copies; more are drawn by their numbers, which takes no memory
MAX_COPIES = 1_000_000_000  # numpy's limit for such a draw


@dataclass(frozen=True, eq=False)
class Split:
    """How much of each trajectory's weight is on either side, (n,) each."""

    training: Array
    testing: Array


def hold_out(problem: Problem, share: float, rng: Seed, amount: int | None = None) -> Split:
    """Hold out a share of the trajectories, and train on `amount` of the rest, or on all."""
    cluster = _clusters(problem)
    if cluster is not None:
        generator = np.random.default_rng(rng)
        count = cluster.max() + 1
        is_held = generator.permutation(count)[cluster] < _share_of(count, share)
        rest = _weights(problem) * ~is_held
        training = rest if amount is None else _deal(rest, [amount], generator)[0]
        return Split(training, _weights(problem) * is_held)
    held = held_out_count(problem, share)
    amount = count_copies(problem) - held if amount is None else amount
    testing, training = _deal(_weights(problem), [held, amount], rng)
    return Split(training, testing)


def cross_validation(problem: Problem, folds: int, rng: Seed) -> list[Split]:
    """A split for each fold, so that every trajectory is held out once."""
    cluster = _clusters(problem)
    total = count_copies(problem) if cluster is None else cluster.max() + 1
    if whole(folds, "folds", 2) > total:
        units = "trajectories" if cluster is None else "clusters"
        raise InputError(f"folds is {folds}, but there are only {total} {units} to share out.")
    sizes = [total // folds + (fold < total % folds) for fold in range(folds)]
    if cluster is None:
        hands = _deal(_weights(problem), sizes, rng)
    else:
        hands = _deal(np.ones(total), sizes, rng)[:, cluster] * _weights(problem)
    dealt = hands.sum(axis=0)
    return [Split(dealt - hand, hand) for hand in hands]


def held_out_count(problem: Problem, share: float) -> int:
    """How many trajectories are held out; with clusters, the most that can be."""
    cluster = _clusters(problem)
    if cluster is None:
        return _share_of(count_copies(problem), share)
    sizes = np.sort(np.bincount(cluster, np.ceil(_weights(problem))))[::-1]
    return int(sizes[: _share_of(len(sizes), share)].sum())


def _share_of(total: int, share: float) -> int:
    """At least one on each side. With fewer than two, none is held out."""
    if positive(share, "held_out", or_zero=True) >= 1:
        raise InputError(f"held_out must be a share below 1, not {share}.")
    return min(max(round(share * total), 1), total - 1) if share and total > 1 else 0


def count_copies(problem: Problem) -> int:
    """The number of trajectories, with one of weight n counted n times, rounded up."""
    return int(np.ceil(_weights(problem)).sum())


def independent_units(problem: Problem, copies: Array, *totals: Array) -> tuple[Array, list[Array]]:
    """The copies of each unit that is held out, and its totals, from those of trajectories.

    Each array is (folds, n). A unit is a cluster if there are any, and otherwise a trajectory.
    """
    cluster = _clusters(problem)
    if cluster is None:
        return copies.ravel(), [each.ravel() for each in totals]
    is_held = np.bincount(cluster, copies.sum(axis=0)) > 0
    return 1.0 * is_held, [np.bincount(cluster, (copies * each).sum(axis=0)) for each in totals]


def training_problem(problem: Problem, split: Split) -> Problem:
    """All that a method may see. The expert's policy stays only if there is nothing else."""
    demos = problem.demos
    preferences = problem.preferences
    if demos is None:
        return problem.replace(reward=None)
    if preferences is not None:
        preferences = _without_held_out(preferences, demos, split)
    training = reweighted(demos, split.training)
    return problem.replace(demos=training, preferences=preferences, reward=None, policy=None)


def scored_decisions(problem: Problem, split: Split) -> Array:
    """The mask of the decisions that count where their trajectory is held out.

    If the log settled which actions are available, a pair that only held-out trajectories show is
    available because they chose it. The model gives such a choice away, so it is not scored.
    """
    demos = problem.demos
    if demos is None:
        return np.zeros(0, bool)
    if problem.estimation is None or problem.estimation.unseen != "closed":
        return np.ones(len(demos.state), bool)
    pairs = demos.pairs(problem.mdp)
    scored = np.isin(pairs, pairs[split.training[demos.trajectory] > 0])
    if split.testing.any() and not split.testing[demos.trajectory[scored]].any():
        raise InputError(
            'No held-out decision can be scored: with unseen="closed", each is available only '
            'because it was made. Estimate with unseen="open", or give a features table with a '
            "row for each available pair."
        )
    return scored


def _without_held_out(
    preferences: Preferences, demos: Demonstrations, split: Split
) -> Preferences | None:
    """Preferences are often between the demonstrations themselves, and would reveal them."""
    records = np.array([rows.tobytes() for rows in demos], object)
    secret = set(records[split.testing > 0]) - set(records[split.training > 0])
    pairs = zip(preferences.better, preferences.worse)
    safe = np.array([secret.isdisjoint(rows.tobytes() for rows in pair) for pair in pairs])
    return preferences.select(safe) if safe.any() else None


def reweighted(demos: Demonstrations, weights: Array) -> Demonstrations:
    """The demonstrations with other weights, and without those whose weight is zero."""
    return demos.replace(weights=weights.copy()).select(weights > 0)


def _weights(problem: Problem) -> Array:
    return np.zeros(0) if problem.demos is None else problem.demos.weights


def _clusters(problem: Problem) -> Array | None:
    """Each trajectory's cluster, if the user named any."""
    demos = problem.demos
    return None if demos is None or demos.clusters is None else demos.cluster


def _deal(weights: Array, sizes: Sequence[int], rng: Seed) -> Array:
    """Hands of so many copies, as weights, (hands, n). A weight of 2.5 is three equal copies."""
    if np.ceil(weights).sum() >= MAX_COPIES:
        raise InputError(
            f"demonstrations: the counts add up to {weights.sum():.3g}, and a comparison is "
            f"limited to {MAX_COPIES:,} trajectories. Divide them all by one number."
        )
    copies = np.ceil(weights).astype(np.int64)
    generator = np.random.default_rng(rng)
    hands = np.zeros((len(sizes), len(copies)), np.int64)
    if copies.sum() <= MAX_SHUFFLED:
        deck = generator.permutation(np.repeat(np.arange(len(copies)), copies))
        for hand, cards in zip(hands, np.split(deck, np.cumsum(sizes))):
            hand[:] = np.bincount(cards, minlength=len(copies))
    else:
        for hand, size in zip(hands, sizes):
            hand[:] = generator.multivariate_hypergeometric(copies - hands.sum(axis=0), size)
    return hands * (weights / copies.clip(1))

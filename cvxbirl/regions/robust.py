"""What draws of the reward say about policies: which is the safest, and what a given one risks."""

from __future__ import annotations

from dataclasses import dataclass, field
from numbers import Real
from typing import Protocol, runtime_checkable

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError, UnboundedError, needs_memory
from cvxbirl.model import graph
from cvxbirl.model.checks import floats, unusable
from cvxbirl.model.endless import refuse_endless
from cvxbirl.model.features import Features, as_features
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, first, frozen
from cvxbirl.regions.cvar import Risk, Search
from cvxbirl.regions.visits import or_else, replan, visits_of


@runtime_checkable
class WeightDraws(Protocol):
    """Draws of the weights, (n, K), with the features that make each a reward."""

    @property
    def weights(self) -> Array: ...

    @property
    def features(self) -> Features: ...


@dataclass(frozen=True, eq=False)
class RobustPolicy:
    """The policy with the best mix of mean and CVaR.

    Attributes:
        policy: (S, A) probabilities. It may be mixed, since mixing spreads a risk.
        cvar: its mean return over the worst 1 - `level` of the draws, less any baseline's.
        mean: the same over all the draws.
        gap: no policy's objective is higher by more than this.
    """

    policy: Array = field(repr=False)
    cvar: float
    mean: float
    level: float
    gap: float

    def __str__(self) -> str:
        return (
            f"A policy with a mean of {self.mean:.6g} over the draws, and of {self.cvar:.6g} over "
            f"the worst {100 * (1 - self.level):.3g}% of them."
        )


@needs_memory("finding a robust policy", "draws or states")
def robust_policy(
    mdp: MDP,
    rewards: WeightDraws | ArrayLike,
    level: float = 0.95,
    mean_share: float = 0,
    baseline: ArrayLike | None = None,
) -> RobustPolicy:
    """The policy that maximises mean_share·mean + (1 - mean_share)·CVaR of its return.

    Returns are from the model's initial distribution. In states that the policy never reaches,
    it is optimal for the draws that decide its objective.

    Args:
        rewards: posterior draws, or an (n, S, A) or (n, S) array with a reward in each row.
        level: the CVaR is the mean over the worst 1 - level of the draws; at 1, the worst one.
        mean_share: from 0, for the CVaR alone, to 1, for the mean alone.
        baseline: a policy whose return under each draw is taken off first. Use one if the draws
            differ by constants that no behaviour reveals, or those decide which are the worst.

    Raises:
        UnboundedError: at discount 1, if going round a loop raises the objective for ever.
    """
    if not isinstance(mdp, MDP):
        raise InputError(f"mdp must be a cvxbirl.MDP, not {type(mdp).__name__}.")
    level = checked_share(level, "level")
    mean_share = checked_share(mean_share, "mean_share")
    refuse_endless(mdp, "robust_policy")
    _refuse_open_goals(mdp, rewards)
    features, weights = _draws(mdp, rewards)
    weights, size = _usable(features, weights)
    offsets = np.zeros(len(weights))
    if baseline is not None:
        offsets = weights @ features.totals(visits_of(mdp, baseline, mdp.start))
    if mdp.discount == 1:  # a loop that cannot be reached must not count
        reached = graph.reached(mdp.transitions, mdp.available, mdp.start > 0)
        if (reached & ~mdp.ends).any():
            model = mdp.restricted(mdp.available & reached[:, None])
            features = Features(model, features.matrix, False, features.names)
    risk = Risk(len(weights), max((1 - level) * len(weights), 1), mean_share)
    policy, returns, gap = Search(features, mdp.start, weights, size, offsets, risk).run()
    policy = or_else(policy, mdp.uniform_policy)
    return RobustPolicy(frozen(policy), risk.cvar(returns), float(returns.mean()), level, gap)


def regrets(draws: WeightDraws, policy: ArrayLike, start: Array | None = None) -> Array:
    """A policy's regret under each draw, (n,): α·V*(w) - α·V^π(w).

    That is the expected discounted reward that it loses against the draw's own optimal policy,
    from α = `start`, by default the model's initial distribution. At discount 1 it is infinite
    for a draw under which a loop gains.
    """
    features = draws.features
    mdp = draws.features.mdp
    start = mdp.start if start is None else start
    earned = draws.weights @ features.totals(visits_of(mdp, policy, start))
    best = np.full(len(earned), np.inf)
    optimal = None
    for index, weights in enumerate(draws.weights):
        size = float(features.sizes @ np.abs(weights))
        try:
            values, optimal = replan(mdp, features.reward(weights), size, optimal)
        except UnboundedError:
            continue
        best[index] = start @ values
    return np.maximum(best - earned, 0)


def bound_of(losses: Array, level: float) -> float:
    """The least of the `regrets` that at least this share of the draws stay at or under."""
    return float(np.quantile(losses, level, method="inverted_cdf"))


def _refuse_open_goals(mdp: MDP, rewards: WeightDraws | ArrayLike) -> None:
    """With every end open, the policy would leave by the cheapest, wherever it was bound."""
    trips = getattr(rewards, "departures", None)
    if trips is not None and trips.has_goals and (mdp.ends & ~mdp.closed & ~mdp.horizons).sum() > 1:
        raise InputError(
            "The draws are of trajectories with goals, which each need their own policy. Keep one "
            "goal open, with mdp.without(states=the_other_ends)."
        )


def _draws(mdp: MDP, rewards: WeightDraws | ArrayLike) -> tuple[Features, Array]:
    """Features on this model and (n, K) weights. An array has a feature for each entry."""
    shapes: list[tuple[int, ...]]
    if isinstance(rewards, WeightDraws):
        features = as_features(mdp, rewards.features)
        weights = floats(rewards.weights, "weights", copy=False)
        shapes = [(len(features),)]
    else:
        weights = floats(rewards, "rewards", copy=False)
        shapes = [mdp.shape, (mdp.n_states,)]
        features = _pair_features(mdp) if weights.ndim == 3 else as_features(mdp, None)
    if weights.shape[1:] not in shapes or not weights.size:
        allowed = " or ".join(f"(n, {', '.join(map(str, shape))})" for shape in shapes)
        raise InputError(f"rewards has shape {weights.shape}, but must be {allowed}, for n draws.")
    return features, weights.reshape(len(weights), -1)


def _usable(features: Features, weights: Array) -> tuple[Array, float]:
    """The draws, checked, and the size of the largest term of any reward.

    They may fill gigabytes, so they are copied only to clear a filler, such as NaN, from a weight
    that no available pair uses.
    """
    largest = np.maximum(weights.max(axis=0), -weights.min(axis=0))
    is_used = np.bincount(features.matrix.indices, minlength=len(features)) > 0
    if unusable(largest).any():
        weights = np.where(is_used, weights, 0)
    if unusable(largest[is_used]).any():
        draw, column = divmod(first(unusable(weights)), len(features))
        raise InputError(
            f"rewards: draw {draw} holds {weights[draw, column]}. Every reward must be finite "
            "(not NaN) and within 1e100."
        )
    return weights, float((largest * features.sizes)[is_used].max(initial=0)) or 1


def _pair_features(mdp: MDP) -> Features:
    """An indicator feature for each pair."""
    size = mdp.available.size
    return Features(mdp, sp.eye_array(size, format="csr"), False, ("",) * size)


def checked_share(value: float, name: str) -> float:
    """The value as a float, if it is from 0 to 1."""
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)

"""Features: the linear map from weights to a reward.

With K weights w, the reward of the pairs is Φw, where Φ is sparse (S*A, K). Features φ that are
given on states become

    Φ(s, a) = φ(s) + γ Σ_{terminal s'} T(s, a, s') φ(s'),

so a terminal state's reward is *folded* into the pairs that may lead to it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.checks import MAX_MAGNITUDE, floats, unusable
from cvxbirl.model.labels import as_labels, choice
from cvxbirl.model.mdp import MAX_PAIRS, MDP
from cvxbirl.model.policies import twin_groups
from cvxbirl.model.rewards import state_to_pairs
from cvxbirl.numerics.arrays import (
    Array,
    Sparse,
    compressed,
    entry_rows,
    first,
    frozen,
    scaled_rows,
)


@dataclass(frozen=True, eq=False)
class Features:
    """K named features on one model.

    They are given for each state or for each pair. A terminal state's count on arrival: a plan
    sees their expectation, and a judge of trajectories the ending that happened. A builder that
    joins the two kinds gives a row for each pair, and then one for each state's arrivals.
    """

    mdp: MDP
    given: Sparse  # (S, K), (S*A, K) or (S*A + S, K)
    per_state: bool
    names: tuple[str, ...]
    implicit: bool = False  # none were given, so each state has a weight of its own

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def matrix(self) -> Sparse:
        """Φ, (S*A, K): zero on unavailable pairs, with terminal states folded in."""
        if self.per_state:
            return state_to_pairs(self.mdp) @ self.given
        if self.is_joined:
            return self.on_decision + state_to_pairs(self.mdp) @ self.on_arrival
        return self.on_decision

    @property
    def is_joined(self) -> bool:
        """Whether rows for arrivals follow those of the pairs."""
        return self.given.shape[0] > self.mdp.available.size

    @property
    def on_decision(self) -> Sparse:
        """(S*A, K): what each available pair earns, wherever it leads."""
        available = self.mdp.available.ravel()
        if self.per_state:
            return scaled_rows(
                self.given[np.arange(available.size) // self.mdp.n_actions], available
            )
        return scaled_rows(
            self.given[: available.size] if self.is_joined else self.given, available
        )

    @property
    def on_arrival(self) -> Sparse:
        """(S, K): what arriving in each terminal state earns."""
        if self.per_state or self.is_joined:
            return scaled_rows(self.given[-self.mdp.n_states :], self.mdp.ends)
        return sp.csr_array((self.mdp.n_states, len(self)))

    @cached_property
    def sizes(self) -> Array:
        """The largest magnitude of each feature, or 1 for one that is always zero."""
        sizes = np.zeros(len(self))
        np.maximum.at(sizes, self.matrix.indices, np.abs(self.matrix.data))
        return np.where(sizes > 0, sizes, 1)

    @cached_property
    def twins(self) -> Array:
        """Groups of actions that no weights can tell apart; see `twin_groups`."""
        probe = np.random.default_rng(1).standard_normal(len(self)) / self.sizes
        return twin_groups(self.mdp, self.reward(probe))

    def reward(self, weights: Any) -> Any:
        """Φw, (S, A): an array for an array of weights, and an expression for a cvxpy one."""
        return self._table(self.matrix @ weights)

    def unfolded_reward(self, weights: Any) -> Any:
        """The reward in the shape of the features, which holds for any transitions.

        No (S,) or (S, A) table can hold joined features so. Theirs is folded in their own model.
        """
        if self.is_joined:
            return self.reward(weights)
        reward = self.given @ weights
        return reward if self.per_state else self._table(reward)

    def totals(self, amounts: Array) -> Array:
        """Φᵀx, (K,), for amounts on pairs."""
        return amounts.ravel() @ self.matrix

    def _table(self, on_pairs: Any) -> Any:
        # Unlike numpy, cvxpy fills a table column by column unless it is told otherwise.
        return on_pairs.reshape(self.mdp.shape, order="C")


def joined(on_decision: Sparse, on_arrival: Sparse) -> Sparse:
    """The given form of features with these two parts; see `Features`."""
    return sp.vstack([on_decision, on_arrival], format="csr") if on_arrival.nnz else on_decision


def as_features(mdp: MDP, features: Any, names: Iterable[Any] | None = None) -> Features:
    """Validate (S, K), (S, A, K) or sparse (S*A, K) features.

    None is a weight for each state, and "pairs" one for each available pair.
    """
    if isinstance(features, Features):
        if features.implicit and names is None:
            return _one_per_state(mdp, None)
        names = features.names if names is None else names
        features = features.given
    if features is None:
        return _one_per_state(mdp, names)
    if isinstance(features, str):
        choice(features, ["pairs"], "kind of features")
        return _one_per_pair(mdp, names)
    given, per_state = _matrix(mdp, features)
    names = getattr(features, "columns", None) if names is None else names
    labels = as_labels(names, given.shape[1], "feature_names")
    if not per_state:  # NaN is a common filler for unavailable actions
        counted = np.append(mdp.available, mdp.ends)
        given.data[unusable(given.data) & ~counted[entry_rows(given)]] = 0
    frozen(given.data)
    return _finite(Features(mdp, given, per_state, labels))


def without_offsets(features: Features, least: float = 0) -> Features:
    """Each feature of one sign, moved to start at 0. The same object if none is moved.

    Where nothing ends, V absorbs a constant, so no behaviour changes. Such a feature has no zeros
    to lose, and a large offset would cost a solver or a Hessian its digits.

    Args:
        least: an offset stays if it is less than this many times its feature's range.
    """
    mdp = features.mdp
    if mdp.ends.any():
        return features
    matrix = features.matrix
    available = mdp.available.ravel()
    full = np.flatnonzero(np.bincount(matrix.indices, minlength=len(features)) == available.sum())
    if not len(full):
        return features
    values = matrix[:, full].toarray()[available]
    nearest = np.clip(0, values.min(axis=0), values.max(axis=0))
    offsets = np.zeros(len(features))
    offsets[full] = np.where(np.abs(nearest) >= least * np.ptp(values, axis=0), nearest, 0)
    if not offsets.any():
        return features
    shift = sp.csr_array(1.0 * available[:, None]) @ sp.csr_array(offsets[None])
    return as_features(mdp, matrix - shift, features.names)


def _one_per_state(mdp: MDP, names: Iterable[Any] | None) -> Features:
    """An indicator for each state."""
    labels = mdp.states if names is None else as_labels(names, mdp.n_states, "feature_names")
    return Features(mdp, compressed(sp.eye_array(mdp.n_states)), True, labels, names is None)


def _one_per_pair(mdp: MDP, names: Iterable[Any] | None) -> Features:
    """An indicator for each available pair."""
    pairs = np.flatnonzero(mdp.available)
    if names is None:
        names = (
            f"{mdp.states[s]}: {mdp.actions[a]}" for s, a in np.argwhere(mdp.available).tolist()
        )
    given = compressed(sp.eye_array(mdp.available.size, format="csc")[:, pairs])
    return Features(mdp, given, False, as_labels(names, len(pairs), "feature_names"))


def _matrix(mdp: MDP, features: Any) -> tuple[Sparse, bool]:
    """The features as a sparse matrix, and whether its rows are states rather than pairs."""
    n_states, n_actions = mdp.shape
    if not sp.issparse(features):
        features = floats(features, "features", copy=False)
    shape = features.shape
    if len(shape) == 3 and shape[:2] == mdp.shape:
        features = features.reshape((n_states * n_actions, shape[2]))
    heights = [n_states, mdp.available.size]
    if sp.issparse(features):
        heights.append(mdp.available.size + n_states)
    if features.ndim != 2 or features.shape[0] not in heights or 0 in shape:
        raise InputError(
            f"features has shape {shape}, but must be (S, K) = ({n_states}, K), (S, A, K) = "
            f"({n_states}, {n_actions}, K) or sparse (S*A, K)."
        )
    if features.shape[1] > MAX_PAIRS:
        raise InputError(
            f"features has {features.shape[1]:,} columns, and the limit is {MAX_PAIRS:,}. Drop "
            "those that are always zero."
        )
    return compressed(features), len(shape) == 2 and shape[0] == n_states


def _finite(features: Features) -> Features:
    """The same features, unless a value is not finite."""
    mdp = features.mdp
    given = features.given
    wrong = unusable(given.data)
    if wrong.any():
        entry = first(wrong)
        row = entry_rows(given)[entry]
        on_state = features.per_state or row >= mdp.available.size
        place = f'state "{mdp.states[row % mdp.n_states]}"' if on_state else mdp.name(row)
        raise InputError(
            f'features: "{features.names[given.indices[entry]]}" is {given.data[entry]} at '
            f"{place}. A feature must be finite (not NaN) and within {MAX_MAGNITUDE:g}."
        )
    return features

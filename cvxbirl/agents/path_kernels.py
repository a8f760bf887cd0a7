"""Compiled recursions over the steps of a path, in logs."""

from typing import Any

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.kernels import compiled


@compiled
def _branches(
    moves: Any, reward: Array, weight: float, state: int, later: Array, odds: Array
) -> float:
    """Fill `odds` with the probability of each (action, successor) of a state; return log Z."""
    starts, successors, chances = moves
    n_actions = reward.shape[1]
    low, high = starts[state * n_actions], starts[(state + 1) * n_actions]
    top, total = -np.inf, 0.0
    for a in range(n_actions):
        for j in range(starts[state * n_actions + a], starts[state * n_actions + a + 1]):
            odds[j] = weight * reward[state, a] + later[successors[j]]
            top = max(top, odds[j])
    for j in range(low, high):
        odds[j] = chances[j] * np.exp(odds[j] - top)
        total += odds[j]
    for j in range(low, high):
        odds[j] /= total
    return top + np.log(total) if high > low else 0.0


@compiled
def log_partitions(moves: Any, reward: Array, discount: float, horizon: int, depth: Array) -> Array:
    """log Z of the paths that are at each state at each step, (horizon + 1, S)."""
    logs, odds = np.zeros((horizon + 1, len(reward))), np.empty(len(moves[2]))
    for step in range(horizon - 1, -1, -1):
        weight, later = discount**step, logs[step + 1]
        for state in range(len(reward)):
            if depth[state] <= step:
                logs[step, state] = _branches(moves, reward, weight, state, later, odds)
    return logs


@compiled
def visits(
    moves: Any, reward: Array, discount: float, logs: Array, start: Array
) -> tuple[Array, Array, Array]:
    """Expected presence at each (step, state), and visits to each pair times γ^h and γ^2h."""
    starts, successors, chances = moves
    n_states, n_actions = reward.shape
    presence, odds = np.zeros(logs.shape), np.empty(len(chances))
    once, twice = np.zeros(reward.size), np.zeros(reward.size)
    for state in range(n_states):
        presence[0, state] = start[state]
    for step in range(len(logs) - 1):
        weight, later = discount**step, logs[step + 1]
        for state in range(n_states):
            if presence[step, state] > 0:
                _branches(moves, reward, weight, state, later, odds)
                for pair in range(state * n_actions, (state + 1) * n_actions):
                    for j in range(starts[pair], starts[pair + 1]):
                        flow = presence[step, state] * odds[j]
                        presence[step + 1, successors[j]] += flow
                        once[pair] += weight * flow
                        twice[pair] += weight * weight * flow
    return presence, once, twice


@compiled
def feature_moments(
    moves: Any,
    reward: Array,
    discount: float,
    logs: Array,
    presence: Array,
    features: Any,
    size: int,
) -> tuple[Array, Array]:
    """Expected feature sums from each first state, (S, K), and E[Σ_h φ_h Σ_{i>h} φ_iᵀ], (K, K)."""
    starts, successors, chances = moves
    offsets, columns, entries = features
    n_states, n_actions = reward.shape
    now, future = np.zeros((n_states, size)), np.zeros((n_states, size))
    cross, ahead, odds = np.zeros((size, size)), np.empty(size), np.empty(len(chances))
    for step in range(len(logs) - 2, -1, -1):
        weight, later = discount**step, logs[step + 1]
        now, future = future, now
        for state in range(n_states):
            now[state] = 0
            if presence[step, state] <= 0:
                continue
            _branches(moves, reward, weight, state, later, odds)
            for pair in range(state * n_actions, (state + 1) * n_actions):
                share = 0.0
                ahead[:] = 0
                for j in range(starts[pair], starts[pair + 1]):
                    share += odds[j]
                    for k in range(size):
                        ahead[k] += odds[j] * future[successors[j], k]
                for k in range(size):
                    now[state, k] += ahead[k]
                for j in range(offsets[pair], offsets[pair + 1]):
                    now[state, columns[j]] += weight * share * entries[j]
                    for k in range(size):
                        cross[columns[j], k] += (
                            weight * presence[step, state] * entries[j] * ahead[k]
                        )
    return now, cross

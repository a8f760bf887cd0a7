"""Simulated trajectories."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.checks import whole
from cvxbirl.model.demonstrations import NONE, Demonstrations, from_log
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy
from cvxbirl.numerics.arrays import Array, Seed, Sparse, shares

MAX_DECISIONS = 50_000_000


def sample(mdp: MDP, policy: Any, count: int, horizon: int, rng: Seed = 0) -> Demonstrations:
    """`count` trajectories that stop at a terminal state, or after `horizon` decisions.

    They start from the model's `initial`, or uniformly, among the states that are not terminal.
    """
    count, horizon = whole(count, "count", 1), whole(horizon, "horizon", 1)
    _check_size(count if len(mdp.terminal) else count * horizon)
    start = mdp.start * ~mdp.ends
    if not start.any():
        raise InputError("initial: every episode starts in a terminal state, so none has a step.")
    generator = np.random.default_rng(rng)
    choose = _Sampler(sp.csr_array(shares(checked_policy(mdp, policy))), generator)
    move = _Sampler(mdp.transitions, generator)
    alive, state = np.arange(count), generator.choice(mdp.n_states, count, p=shares(start))
    rows, total = [], 0
    for step in range(horizon + 1):
        acting = ~mdp.ends[state] & (step < horizon)
        action = np.full(len(state), NONE)
        action[acting] = choose(state[acting])
        rows.append(np.stack([alive, np.full(len(alive), step), state, action]))
        if not acting.any():
            break
        _check_size(total := total + acting.sum())
        alive, state = alive[acting], move((state * mdp.n_actions + action)[acting])
    log = np.hstack(rows)
    trajectory, steps, state, action = log[:, np.argsort(log[0], kind="stable")]
    return from_log(trajectory, steps, state, action, np.full(count, NONE), map(str, range(count)))


class _Sampler:
    """Draws a column from each of the given rows of a stochastic matrix."""

    def __init__(self, matrix: Sparse, generator: np.random.Generator) -> None:
        self.matrix, self.generator = matrix, generator
        self.cumulative = np.append(0, np.cumsum(matrix.data))

    def __call__(self, rows: Array) -> Array:
        low, high = self.matrix.indptr[rows], self.matrix.indptr[rows + 1]
        draws = self.cumulative[low] + self.generator.random(len(rows))
        entries = np.searchsorted(self.cumulative, draws, side="right") - 1
        return self.matrix.indices[np.minimum(entries, high - 1)].astype(np.int64)


def _check_size(decisions: int) -> None:
    if decisions > MAX_DECISIONS:
        raise InputError(
            f"A sample is limited to {MAX_DECISIONS:,} decisions. Lower `count` or `horizon`."
        )

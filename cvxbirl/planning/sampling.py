"""Simulated trajectories of a given policy.

All trajectories advance together, one step at a time, with one vector of draws for the actions and
one for the moves. A sample that is sure to pass the limit on its size is refused as soon as that is
known.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model import graph
from cvxbirl.model.checks import whole
from cvxbirl.model.demonstrations import Demonstrations, from_log
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy
from cvxbirl.numerics.arrays import NONE, Array, Seed, Sparse, shares

MAX_DECISIONS = 50_000_000  # the log of so many takes 1.6 GB, and sorting it as much again


@needs_memory("sampling", "trajectories or steps")
def sample(mdp: MDP, policy: Any, count: int, horizon: int, rng: Seed = 0) -> Demonstrations:
    """Simulate a policy.

    Trajectories start from the model's `initial`, or uniformly, among the states that are not
    terminal.

    Args:
        mdp: the model.
        policy: (S,) action indices, or (S, A) probabilities.
        count: how many trajectories.
        horizon: each stops after so many decisions, or at a terminal state.
        rng: a seed or generator.
    """
    count = whole(count, "count", 1)
    horizon = whole(horizon, "horizon", 1)
    check_sample_size(mdp, count, horizon)
    start = mdp.start * ~mdp.ends
    if not start.any():
        raise InputError("initial: every episode starts in a terminal state, so none has a step.")
    generator = np.random.default_rng(rng)
    policy = shares(checked_policy(mdp, policy))
    starts = generator.choice(mdp.n_states, count, p=shares(start))
    return simulate(mdp, policy, starts, horizon, generator)


def simulate(
    mdp: MDP, policy: Array, starts: Array, horizon: int, generator: np.random.Generator
) -> Demonstrations:
    """One trajectory from each of `starts`, in their order, under (S, A) action probabilities.

    The caller has checked the policy, and that no start is a terminal state.
    """
    count = len(starts)
    check_sample_size(mdp, count, horizon)
    choose = _Sampler(sp.csr_array(policy), generator)
    move = _Sampler(mdp.transitions, generator)
    running = np.arange(count)
    state = starts
    log = []
    decisions = 0
    endless = np.zeros(mdp.n_states, bool)  # where a trajectory is known to run to the horizon
    if count * horizon > MAX_DECISIONS:
        endless = ~graph.reaching(graph.moves(mdp.transitions, policy), mdp.ends)
    for step in range(horizon + 1):
        acting = ~mdp.ends[state] & (step < horizon)
        action = np.full(len(state), NONE)
        action[acting] = choose(state[acting])
        log.append(np.stack([running, np.full(len(running), step), state, action]))
        if not acting.any():
            break
        decisions += int(acting.sum())
        sure_to_follow = int(endless[state].sum()) * (horizon - step - 1)
        _check_decisions(decisions + sure_to_follow)
        running = running[acting]
        state = move((state * mdp.n_actions + action)[acting])
    rows = np.hstack(log)
    del log
    order = np.argsort(rows[0], kind="stable")
    for column in rows:  # one at a time, so that there is never a second copy of them all
        column[:] = column[order]
    trajectory, steps, state, action = rows
    return from_log(trajectory, steps, state, action, np.full(count, NONE), map(str, range(count)))


def check_sample_size(mdp: MDP, count: int, horizon: int) -> None:
    """Refuse a sample that is sure to pass the limit, before its starts are drawn."""
    _check_decisions(count if len(mdp.terminal) else count * horizon)


class _Sampler:
    """Draws a column from each of the given rows of a stochastic matrix."""

    def __init__(self, matrix: Sparse, generator: np.random.Generator) -> None:
        self.matrix = matrix
        self.generator = generator
        self.cumulative = np.append(0, np.cumsum(matrix.data))

    def __call__(self, rows: Array) -> Array:
        low = self.matrix.indptr[rows]
        high = self.matrix.indptr[rows + 1]
        draws = self.cumulative[low] + self.generator.random(len(rows))
        entries = np.searchsorted(self.cumulative, draws, side="right") - 1
        return self.matrix.indices[np.minimum(entries, high - 1)].astype(np.int64)


def _check_decisions(decisions: int) -> None:
    if decisions > MAX_DECISIONS:
        raise InputError(
            f"A sample is limited to {MAX_DECISIONS:,} decisions. Lower `count` or `horizon`."
        )

"""The distribution over whole paths of Lemma 5: P(path) ∝ exp(Σ γ^h R) ΠT, up to a horizon.

The discount follows the step number, so each horizon needs its own recursion. All is in logs.
`depth` is each state's distance from the first states: deeper ones are skipped at that step.
"""

from dataclasses import dataclass

import numpy as np

from cvxbirl.agents.base import Agent, Behaviour
from cvxbirl.errors import InputError
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.soft import softmax

MAX_CELLS = 200_000_000  # horizon times states; two tables of this size are held


@dataclass(frozen=True)
class Trajectories(Agent):
    """Picks a whole path, luck included. Its policy is that of a path's first step."""

    horizon: int

    def act(self, mdp: MDP, reward: Array) -> Behaviour:
        q = first_step_q(mdp, reward, self.horizon)
        policy, values = softmax(q)
        return Behaviour(values * ~mdp.ends, q, policy * mdp.available)


def check_horizon(mdp: MDP, horizon: int) -> None:
    if horizon * mdp.n_states > MAX_CELLS:
        raise InputError(
            f"maxent: {horizon:,} steps times {mdp.n_states:,} states is past the limit of "
            f"{MAX_CELLS:,}. Cut the trajectories into shorter ones, or use causal-maxent."
        )


def first_step_q(mdp: MDP, reward: Array, horizon: int) -> Array:
    """The log weight of all paths that begin with each pair, (S, A)."""
    from cvxbirl.agents.path_kernels import log_partitions  # loads the compiler
    from cvxbirl.planning.kernels import raw

    check_horizon(mdp, horizon)
    depth = np.zeros(mdp.n_states)
    later = log_partitions(raw(mdp.transitions), reward, mdp.discount, horizon, depth)[1]
    moves, q = mdp.transitions, np.full(mdp.shape, -np.inf)
    starts = moves.indptr[:-1][mdp.available.ravel()]
    q[mdp.available] = np.logaddexp.reduceat(np.log(moves.data) + later[moves.indices], starts)
    q[mdp.terminal] = 0
    return q + reward

"""Goals: for a trajectory bound for one terminal state, the others are closed."""

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.demonstrations import NONE, Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, first

MAX_STACKED_TRANSITIONS = 100_000_000


def open_pairs(mdp: MDP, goal: int) -> Array:
    """The pairs that keep the goal within reach, with no risk of ending elsewhere, (S, A)."""
    if goal == NONE:
        return mdp.available
    pairs, target = mdp.available, np.arange(mdp.n_states) == goal
    while True:
        lost = np.isinf(graph.steps_to(mdp.transitions, pairs, target))
        risky = pairs & (mdp.transitions @ lost > 0).reshape(mdp.shape)
        if not risky.any():
            return pairs
        pairs = pairs & ~risky


def check_goals(mdp: MDP, demos: Demonstrations) -> None:
    """Refuse a goal that is not terminal, and a decision that its goal closes."""
    goals = demos.goals[demos.trajectory]
    for goal in np.unique(goals[goals != NONE]):
        if not mdp.ends[goal]:
            raise InputError(
                f'demonstrations, {demos.place(first(goals == goal))}: the goal "'
                f'{mdp.states[goal]}" is not a terminal state. List it in `terminal`.'
            )
        wrong = (goals == goal) & ~open_pairs(mdp, goal)[demos.state, demos.action]
        if wrong.any():
            raise InputError(
                f"demonstrations, {demos.place(first(wrong))}: after "
                f'{mdp.name(demos.pairs(mdp)[first(wrong)])}, the goal "{mdp.states[goal]}" is no '
                "longer sure to be reached. Correct the goal, or leave it empty."
            )


def stack(mdp: MDP, demos: Demonstrations) -> tuple[MDP, Demonstrations]:
    """One model with a copy of the states for each goal, and each trajectory in its copy."""
    goals, copy = np.unique(demos.goals, return_inverse=True)
    if len(goals) * mdp.transitions.nnz > MAX_STACKED_TRANSITIONS:
        raise InputError(
            f"{len(goals)} goals times {mdp.transitions.nnz:,} transitions is past the limit of "
            f"{MAX_STACKED_TRANSITIONS:,}. Fit the trajectories of fewer goals."
        )
    masks = [open_pairs(mdp, goal) for goal in goals]
    blocks = [sp.diags_array(1.0 * mask.ravel()) @ mdp.given for mask in masks]
    suffixes = ["" if goal == NONE else f" (bound for {mdp.states[goal]})" for goal in goals]
    stacked = MDP(
        sp.block_diag(blocks, format="csr"),
        mdp.discount,
        terminal=~np.vstack(masks).any(axis=1),
        states=[state + suffix for suffix in suffixes for state in mdp.states],
        actions=mdp.actions,
        counts=True,
    )
    offset = mdp.n_states * copy[demos.trajectory]
    return stacked, demos.replace(
        state=demos.state + offset,
        next_state=np.where(demos.next_state == NONE, NONE, demos.next_state + offset),
        goals=np.full(len(demos), NONE),
    )

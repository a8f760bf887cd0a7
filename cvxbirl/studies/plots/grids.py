"""Rewards and policies of models whose states fill a grid."""

import math

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy
from cvxbirl.model.rewards import checked_reward
from cvxbirl.numerics.arrays import Array
from cvxbirl.studies.plots.canvas import Axes, Figure, axes_or_new, figure_of

LONGEST_ARROW = 0.7  # cells, so that neighbouring arrows do not touch
ARROW_WIDTH = 0.1  # cells


def grid(
    mdp: MDP,
    reward: ArrayLike,
    policy: ArrayLike | None = None,
    shape: tuple[int, int] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw each state's mean reward as a colour, and the policy's mean move as an arrow.

    Args:
        mdp: a model whose states fill the grid row by row. Terminal states may follow them.
        reward: (S,) or (S, A).
        policy: (S,) actions or (S, A) probabilities.
        shape: rows and columns. By default the grid is square.
        ax: the axes to draw on.
    """
    rows, columns = shape or (math.isqrt(mdp.n_states),) * 2
    cells = rows * columns
    if cells > mdp.n_states or not mdp.ends[cells:].all():
        raise InputError(
            f"{mdp.n_states} states do not fill a {rows} by {columns} grid. Give its `shape`."
        )
    level = checked_reward(mdp, reward)
    level = level if level.ndim == 1 else (level * mdp.uniform_policy).sum(axis=1)
    ax = axes_or_new(ax, (4.2, 3.6))
    image = ax.imshow(level[:cells].reshape(rows, columns))
    ax.figure.colorbar(image, ax=ax, label="reward", shrink=0.8)
    if policy is not None:
        draw_moves(ax, mdp, checked_policy(mdp, policy), (rows, columns))
    ax.set(xticks=[], yticks=[])
    return figure_of(ax)


def draw_moves(ax: Axes, mdp: MDP, policy: Array, shape: tuple[int, int]) -> None:
    """In each cell, an arrow for the policy's mean move. A move off the grid counts as none."""
    cells = math.prod(shape)
    columns = shape[1]
    states = np.arange(mdp.n_states)
    place = np.column_stack([states % columns, states // columns])
    inside = states < cells
    arrivals = (mdp.transitions @ (place * inside[:, None])).reshape(*mdp.shape, 2)
    stays_inside = (mdp.transitions @ inside).reshape(*mdp.shape, 1)
    moves = np.einsum("sa,sak->ks", policy, arrivals - stays_inside * place[:, None])[:, :cells]
    moves *= LONGEST_ARROW / (np.hypot(*moves).max() or 1)
    ax.quiver(
        *place[:cells].T,
        *moves,
        angles="xy",
        scale_units="xy",
        scale=1,
        width=ARROW_WIDTH / columns,
        pivot="middle",
        color="white",
        edgecolor="black",
        linewidth=0.4,
    )

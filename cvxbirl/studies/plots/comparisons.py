"""The report's pictures of several methods at once."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import CenteredNorm
from matplotlib.ticker import MaxNLocator

from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array
from cvxbirl.studies.lineup import REFERENCE
from cvxbirl.studies.plots.canvas import GUIDE, Axes, Figure, axes_or_new, figure_of, text
from cvxbirl.studies.plots.fits import MAX_LEGEND
from cvxbirl.studies.plots.grids import draw_moves

COLOURS = "RdBu"
MOVES = {"up", "down", "left", "right"}
MAX_GRID_STATES = 2500  # finer cells could not be seen in a small panel
MAX_ARROWS = 256
MAX_STATES = 300  # along one axis; of more, an even sample is drawn
MAX_TICKS = 4


def differences(table: pd.DataFrame) -> Figure:
    """Each row's held-out score less the best method's, with its interval."""
    rows = table.dropna(subset="difference").sort_values("difference")
    ax = axes_or_new(None, (4.8, 0.9 + 0.26 * len(rows)))
    places = np.arange(len(rows))
    colours = np.where(rows["origin"] == REFERENCE, "0.5", "C0").tolist()
    ax.axvline(0, color=GUIDE, linewidth=0.8)
    ax.hlines(places, rows["difference_low"], rows["difference_high"], colors=colours)
    ax.scatter(rows["difference"], places, 18, colours, zorder=3)
    ax.set_yticks(places, map(text, rows.index))
    # Linear near zero and logarithmic beyond, so that far rows do not squeeze the close ones.
    widths = (rows["difference_high"] - rows["difference_low"]).loc[lambda width: width > 0]
    if len(widths):
        ax.set_xscale("symlog", linthresh=10 ** np.round(np.log10(widths.median())))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.autoscale(axis="x")
    ax.set(xlabel="log-likelihood, less the best method's", ylim=(-0.6, len(rows) - 0.4))
    return figure_of(ax)


def is_grid(mdp: MDP) -> bool:
    """Whether the model looks like a square grid that is small enough to draw."""
    square = math.isqrt(mdp.n_states) ** 2 == mdp.n_states
    return square and mdp.n_states <= MAX_GRID_STATES and set(mdp.actions) >= MOVES


def reward_panels(
    mdp: MDP, rewards: Mapping[str, Array], policies: Mapping[str, Array]
) -> tuple[dict[str, Figure], Figure | None]:
    """A panel for each (S, A) reward, all on one scale, and the key that they share.

    A grid's states are drawn in place, with the policy's arrows. Any other model gets the reward
    of each action against the states, or if that is zero throughout, its chance under the policy.
    """
    low = min(reward[mdp.available].min() for reward in rewards.values())
    high = max(reward[mdp.available].max() for reward in rewards.values())
    scale = CenteredNorm(halfrange=max(high, -low) or 1)
    panels = {label: axes_or_new(None, (2.3, 2.3)) for label in rewards}
    for label, ax in panels.items():
        if is_grid(mdp):
            _draw_grid(ax, mdp, rewards[label], policies.get(label), scale)
        elif label in policies and not rewards[label].any():
            _draw_profile(ax, mdp, policies[label], (0, 1))
            ax.set_ylabel("chance", fontsize="small")
        else:
            _draw_profile(ax, mdp, rewards[label], (low, high))
    key = _colour_key(scale) if is_grid(mdp) else _action_key(mdp, ax)
    return {label: figure_of(ax) for label, ax in panels.items()}, key


def _draw_grid(
    ax: Axes, mdp: MDP, reward: Array, policy: Array | None, scale: CenteredNorm
) -> None:
    """Each cell's mean reward as a colour, and the policy as arrows if they can be seen."""
    side = math.isqrt(mdp.n_states)
    ax.imshow((reward * mdp.uniform_policy).sum(axis=1).reshape(side, side), COLOURS, scale)
    if policy is not None and (mdp.n_states <= MAX_ARROWS or not reward.any()):
        draw_moves(ax, mdp, policy, (side, side))
    ax.set(xticks=[], yticks=[])


def _draw_profile(ax: Axes, mdp: MDP, table: Array, span: tuple[float, float]) -> None:
    """Each action's entry of an (S, A) table, against the states."""
    states = np.flatnonzero(~mdp.ends)
    states = states[:: math.ceil(len(states) / MAX_STATES)]
    shown = np.where(mdp.available, table, np.nan)[states]
    ax.axhline(0, color=GUIDE, linewidth=0.8, label="_")
    ax.plot(shown, ".", markersize=6 if len(states) < 60 else 2.5)
    margin = 0.06 * ((span[1] - span[0]) or 1)
    ticks = np.asarray(MaxNLocator(MAX_TICKS - 1, integer=True).tick_values(0, len(states) - 1))
    ticks = ticks[(ticks >= 0) & (ticks < len(states))].astype(int)
    ax.set_xticks(ticks, [text(mdp.states[state][:8]) for state in states[ticks]])
    ax.tick_params(labelsize="small")
    ax.set(ylim=(span[0] - margin, span[1] + margin), xlabel="state")


def _colour_key(scale: CenteredNorm) -> Figure:
    ax = axes_or_new(None, (3.4, 0.65))
    ax.figure.colorbar(
        ScalarMappable(scale, COLOURS), cax=ax, orientation="horizontal", label="normalised reward"
    )
    return figure_of(ax)


def _action_key(mdp: MDP, panel: Axes) -> Figure | None:
    """The legend of a profile, or None if there are too many actions to tell apart."""
    if mdp.n_actions > MAX_LEGEND:
        return None
    figure = Figure((3.4, 0.3 + 0.22 * math.ceil(mdp.n_actions / 2)))
    dots = panel.lines[1:]
    figure.legend(dots, map(text, mdp.actions), loc="center", ncols=2, frameon=False, markerscale=2)
    return figure

"""Pictures of posterior draws."""

import numpy as np

from cvxbirl.numerics.arrays import Array, top_indices
from cvxbirl.planning.linear import Resolvent
from cvxbirl.results.draws import Draws
from cvxbirl.results.fit import Fit
from cvxbirl.studies.plots import fits
from cvxbirl.studies.plots.canvas import GUIDE, Axes, Figure, axes_or_new, figure_of, text
from cvxbirl.studies.plots.grids import grid

BLOCK = 1000  # states whose rewards under every draw are held at a time


def weights(fit: Fit | Draws, ax: Axes | None = None) -> Figure:
    """Draw the 25 largest weights of a fit or of posterior draws, with their 95% intervals.

    For draws, the dot is the mean, and the thick line is the 50% interval.
    """
    if not isinstance(fit, Draws):
        return fits.weights(fit, ax)
    means = fit.weights.mean(axis=0)
    shown = top_indices(np.abs(means), fits.MAX_WEIGHTS)
    ax = axes_or_new(ax, (4.2, 1.6 + 0.16 * len(shown)))
    rows = np.arange(len(shown))
    ax.axvline(0, color=GUIDE, linewidth=0.8)
    for level, width in ((0.95, 1), (0.5, 3)):
        table = fit.table(level).iloc[shown]
        ax.hlines(rows, table["low"], table["high"], linewidth=width)
    ax.plot(means[shown], rows, "o", markersize=4, markerfacecolor="white")
    ax.set_yticks(rows, [text(fit.feature_names[k]) for k in shown])
    title = "weight, with 50% and 95% intervals"
    if len(shown) < len(means):
        title += f"\n(the {len(shown)} largest)"
    ax.set(ylim=(len(shown) - 0.5, -0.5), xlabel=title)
    return figure_of(ax)


def posterior_grid(
    draws: Draws, policy: Array | None = None, shape: tuple[int, int] | None = None
) -> Figure:
    """Draw the reward's posterior mean and standard deviation, side by side.

    Where nothing ends, a constant added to every reward changes no behaviour. So each draw's mean
    over the states is then taken off first, or its spread would hide the rest.

    Args:
        draws: on a model whose states fill the grid row by row.
        policy: drawn as arrows on both.
        shape: rows and columns. By default the grid is square.
    """
    figure = Figure((8.4, 3.6), layout="constrained")
    mdp = draws.features.mdp
    level = "reward" if mdp.ends.any() else "reward, less its mean over the states"
    titles = "posterior mean", "posterior standard deviation"
    for ax, values, title in zip(figure.subplots(1, 2), _moments(draws), titles):
        grid(mdp, values, policy, shape, ax)
        ax.set_title(title)
        colour_bar = ax.images[0].colorbar
        if colour_bar:
            colour_bar.set_label(level)
    return figure


def _moments(draws: Draws) -> tuple[Array, Array]:
    """Of each state's reward, averaged over its actions."""
    features = draws.features
    mdp = draws.features.mdp
    by_state = features.given
    if not features.per_state:
        by_state = Resolvent(mdp, mdp.uniform_policy).average(features.matrix)
    offsets = draws.weights @ by_state.mean(axis=0)
    if mdp.ends.any():
        offsets = np.zeros_like(offsets)
    means = []
    spreads = []
    for start in range(0, mdp.n_states, BLOCK):
        rewards = by_state[start : start + BLOCK] @ draws.weights.T - offsets
        means.append(rewards.mean(axis=1))
        spreads.append(rewards.std(axis=1))
    return np.concatenate(means), np.concatenate(spreads)

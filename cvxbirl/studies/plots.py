"""Pictures. Each function draws on the axes given, or on a new figure, and returns the figure."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd

from cvxbirl.errors import InputError, UnboundedError
from cvxbirl.fitting.result import Fit
from cvxbirl.model.checks import floats
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy
from cvxbirl.model.problem import Problem
from cvxbirl.model.rewards import checked_reward
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.regions.gradients import Planner
from cvxbirl.studies.sweeps import summarise

try:
    from matplotlib.figure import Figure
except ImportError:
    raise InputError('Plots need matplotlib. Install the extra: pip install ".[plot]"') from None

MAX_BARS = 25
MAX_REGION_STATES = 2000


def grid(
    mdp: MDP, reward: Any, policy: Any = None, shape: tuple[int, int] | None = None, ax: Any = None
) -> Any:
    """Each state's mean reward as a colour, and the policy's mean move as an arrow.

    States fill the grid row by row; it is square unless `shape` says otherwise.
    """
    rows, columns = shape or (math.isqrt(mdp.n_states),) * 2
    cells = rows * columns
    if cells > mdp.n_states or not mdp.ends[cells:].all():
        raise InputError(
            f"{mdp.n_states} states do not fill a {rows} by {columns} grid. Give its `shape`."
        )
    reward = checked_reward(mdp, reward)
    level = reward if reward.ndim == 1 else (reward * mdp.uniform_policy).sum(axis=1)
    ax = _axes(ax, (4.2, 3.6))
    ax.figure.colorbar(
        ax.imshow(level[:cells].reshape(rows, columns)), ax=ax, label="reward", shrink=0.8
    )
    if policy is not None:
        place = np.column_stack(np.divmod(np.arange(mdp.n_states), columns))
        inside = 1.0 * (np.arange(mdp.n_states) < cells)
        moves = mdp.transitions @ (place * inside[:, None])
        moves = (
            moves.reshape(*mdp.shape, 2)
            - (mdp.transitions @ inside).reshape(*mdp.shape, 1) * place[:, None]
        )
        mean = np.einsum("sa,sak->ks", checked_policy(mdp, policy), moves)[:, :cells]
        mean = mean / max(np.hypot(*mean).max(), 1e-12) * 0.7
        style = {"color": "white", "edgecolor": "black", "linewidth": 0.4, "pivot": "middle"}
        ax.quiver(
            *place[:cells].T[::-1],
            *mean[::-1],
            angles="xy",
            scale_units="xy",
            scale=1,
            width=0.1 / columns,
            **style,
        )
    ax.set(xticks=[], yticks=[])
    return ax.figure


def weights(fit: Fit, ax: Any = None) -> Any:
    """The largest weights, with 95% intervals where they have standard errors."""
    shown = np.sort(np.argsort(-np.abs(fit.weights), kind="stable")[:MAX_BARS])
    ax = _axes(ax, (4.2, 1.6 + 0.16 * len(shown)))
    errors = (
        np.full(len(shown), np.nan) if fit.standard_errors is None else fit.standard_errors[shown]
    )
    known, rows = np.isfinite(errors), np.arange(len(shown))
    ax.axvline(0, color="0.7", linewidth=0.8)
    ax.plot(fit.weights[shown], rows, "o", markersize=4)
    ax.errorbar(
        fit.weights[shown][known], rows[known], xerr=1.96 * errors[known], fmt="none", capsize=3
    )
    ax.set_yticks(rows, [_text(fit.feature_names[k]) for k in shown])
    which = f" (the {MAX_BARS} largest)" * (len(shown) < len(fit.weights))
    ax.set(
        ylim=(len(shown) - 0.5, -0.5),
        xlabel=("weight, with 95% interval" if known.any() else "weight") + which,
    )
    return ax.figure


def frequencies(fit: Fit, problem: Problem, ax: Any = None) -> Any:
    """Predicted against observed frequencies. A dot is a pair; its area, the state's visits."""
    ax, mdp, demos = _axes(ax, (4.2, 3.6)), problem.mdp, problem.demos
    visits = problem.counts.sum(axis=1)
    expected = fit.policy * visits[:, None]
    if demos is not None and problem.has_goals:
        expected = sum(
            fit.predict(problem, None if goal < 0 else goal)
            * demos.select(demos.goals == goal).counts(mdp).sum(axis=1)[:, None]
            for goal in np.unique(demos.goals)
        )
    states = np.argsort(-visits, kind="stable")[: min(2000, np.count_nonzero(visits))]
    dots = []
    for action in range(mdp.n_actions):
        used = states[mdp.available[states, action]]
        seen, predicted = (shares(table)[used, action] for table in (problem.counts, expected))
        dots.append(
            ax.scatter(
                seen, predicted, 4 + 80 * visits[used] / visits.max(), alpha=0.5, linewidths=0
            )
        )
    ax.axline((0, 0), slope=1, color="0.7", linewidth=0.8, zorder=0)
    ax.set(
        xlabel="observed frequency",
        ylabel="predicted probability",
        xlim=(-0.04, 1.04),
        ylim=(-0.04, 1.04),
    )
    if mdp.n_actions <= 10:
        ax.legend(dots, map(_text, mdp.actions), fontsize="small")
    return ax.figure


def regret(results: pd.DataFrame, ax: Any = None) -> Any:
    """A sweep's mean regret against the amount of data, with 95% intervals."""
    ax, summary = _axes(ax, (6, 3.8)), summarise(results).sort_values("trajectories", kind="stable")
    several = summary["world"].nunique() > 1
    lines, labels = [], []
    for (world, method), rows in summary.groupby(["world", "method"], sort=False):
        lines += ax.plot(rows["trajectories"], rows["regret"], "o-", markersize=4)
        low = rows["regret_low"].clip(lower=0)
        ax.fill_between(
            rows["trajectories"], low, rows["regret_high"], alpha=0.15, color=lines[-1].get_color()
        )
        labels.append(_text(f"{method}, {world}" if several else method))
    ax.set(xscale="log", xlabel="trajectories", ylabel="regret (1 is random)")
    ax.legend(lines, labels, fontsize="small")
    return ax.figure


def regions(problem: Problem, fit: Fit | None = None, reach: Any = None, ax: Any = None) -> Any:
    """The optimality regions of a two-feature problem, and a fit's path across them.

    Regions are cones, so a fan of directions finds them. `reach` is the half-width of each axis.
    """
    features = problem.features
    if len(features) != 2 or problem.mdp.n_states > MAX_REGION_STATES:
        raise InputError(
            f"Regions can be drawn for two features and up to {MAX_REGION_STATES:,} states."
        )
    seen = np.zeros(2) if fit is None else 1.25 * np.abs(fit.path).max(axis=0)
    natural = np.where(seen * features.sizes > 1e-6, seen, 1 / features.sizes)
    reach = natural if reach is None else np.broadcast_to(floats(reach, "reach"), 2)
    angles = np.linspace(0, 2 * np.pi, 721)
    rays, planner = 2 * reach * np.column_stack([np.cos(angles), np.sin(angles)]), Planner(features)

    def region(direction: Array) -> bytes:
        try:
            return planner(features.reward(direction))[1].policy.tobytes()
        except UnboundedError:
            return b""

    found = [region(direction) for direction in (rays[:-1] + rays[1:]) / 2]
    edges = [0, *(at for at in range(1, len(found)) if found[at] != found[at - 1]), len(found)]
    ax = _axes(ax, (4.2, 3.8))
    for number, (begin, end) in enumerate(itertools.pairwise(edges)):
        colour = f"C{number % 10}" if found[begin] else "white"
        ax.fill(*np.vstack([[0, 0], rays[begin : end + 1]]).T, color=colour, alpha=0.3, linewidth=0)
    if fit is not None:
        ax.plot(*fit.path.T, "k.-", linewidth=1)
        ax.plot(*fit.weights, "k*", markersize=12)
    names = [_text(name) for name in features.names]
    ax.set(xlim=(-reach[0], reach[0]), ylim=(-reach[1], reach[1]), xlabel=names[0], ylabel=names[1])
    return ax.figure


def _axes(ax: Any, size: tuple[float, float]) -> Any:
    return Figure(size, layout="constrained").subplots() if ax is None else ax


def _text(label: str) -> str:
    """Between dollar signs matplotlib would read mathematics."""
    return (label if len(label) <= 40 else label[:39] + "…").replace("$", r"\$")

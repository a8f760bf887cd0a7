"""Pictures of a sweep's results."""

import itertools
import math

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from cvxbirl.errors import InputError
from cvxbirl.studies.lineup import REFERENCE, Reference
from cvxbirl.studies.plots.canvas import Axes, Figure, figure_of, text
from cvxbirl.studies.store import EXPERT_KEYS
from cvxbirl.studies.summary import summarise

PANELS_IN_A_ROW = 3
PANEL_INCHES = (3.6, 3.0)
LEGEND_INCHES = 2.0
# With ten colours, cycles of seven and four keep lines distinct in grey print too.
MARKERS = "os^Dv<P"
DASHES = ("-", "--", "-.", ":")
STAGGER = 0.12  # the spread of the methods about each amount, in logs, to keep intervals apart


def regret(results: pd.DataFrame, ax: Axes | None = None) -> Figure:
    """Draw mean regret against the amount of data, with 95% intervals over the seeds.

    Args:
        results: what `sweep` returns. Each world has a panel, as does each of its experts.
        ax: the axes to draw on. Their place is shared out among the panels.
    """
    summary = summarise(results)
    summary = summary[np.isfinite(summary["regret"])]
    if "origin" in summary:  # the truth and random actions are at 0 and 1 by definition
        fixed = summary["method"].str.startswith((Reference.TRUTH.value, Reference.RANDOM.value))
        summary = summary[~(fixed & (summary["origin"] == REFERENCE))]
    if summary.empty:
        raise InputError("These results hold no regret. It needs a world, or a known reward.")
    varied = [key for key in EXPERT_KEYS if key in summary]
    keys = ["world", *(key for key in varied if summary[key].nunique() > 1)]
    panels = summary.groupby(keys, sort=False, dropna=False)
    methods = list(summary["method"].unique())
    axes = _panels(len(panels), ax)
    lines = {}
    for panel, (names, rows) in zip(axes, panels):
        for method, curve in rows.groupby("method", sort=False):
            lines[method] = _draw_curve(panel, curve, methods.index(method), len(methods))
        _label_panel(panel, dict(zip(keys, names)), sorted(rows["trajectories"].unique()))
    figure = figure_of(axes[0])
    legend = ([lines[m] for m in methods], list(map(text, methods)))
    if ax is None:
        figure.legend(*legend, loc="outside right center", fontsize="small", frameon=False)
    else:
        axes[-1].legend(*legend, fontsize="small")
    return figure


def _panels(count: int, ax: Axes | None) -> list[Axes]:
    """So many axes, in a new figure or in the place of `ax`."""
    if ax is not None and count == 1:
        return [ax]
    columns = min(count, PANELS_IN_A_ROW)
    rows = math.ceil(count / columns)
    if ax is None:
        inches = (PANEL_INCHES[0] * columns + LEGEND_INCHES, PANEL_INCHES[1] * rows)
        figure = Figure(inches, layout="constrained")
        return [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    ax.set_axis_off()
    corners = itertools.islice(itertools.product(range(rows)[::-1], range(columns)), count)
    # Each panel leaves a quarter of its cell to its labels.
    return [
        ax.inset_axes(((x + 0.2) / columns, (y + 0.15) / rows, 0.75 / columns, 0.75 / rows))
        for y, x in corners
    ]


def _draw_curve(ax: Axes, curve: pd.DataFrame, number: int, count: int) -> Line2D:
    """The line and intervals of one method, the `number`-th of `count`."""
    curve = curve.sort_values("trajectories")
    amounts = curve["trajectories"] * np.exp(STAGGER * ((number + 0.5) / count - 0.5))
    colour = f"C{number}"
    low = curve["regret_low"].clip(lower=0)
    high = curve["regret_high"]
    ax.vlines(amounts, low, high, color=colour, linewidth=1, alpha=0.6)
    return ax.plot(
        amounts,
        curve["regret"],
        color=colour,
        marker=MARKERS[number % len(MARKERS)],
        linestyle=DASHES[number % len(DASHES)],
        markersize=4,
    )[0]


def _label_panel(ax: Axes, names: dict[str, object], amounts: list[int]) -> None:
    world = text(str(names.pop("world")))
    expert = ", ".join(f"{key} {value}" for key, value in names.items() if pd.notna(value))
    ax.set_title(f"{world}\n{expert}".strip(), fontsize="medium")
    ax.set(xscale="log", xlabel="trajectories", ylabel="regret (1 is random)")
    ax.set_xticks(amounts, list(map(str, amounts)))
    ax.minorticks_off()

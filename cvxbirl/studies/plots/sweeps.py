"""Pictures of a sweep's results."""

import itertools
import math

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from cvxbirl.errors import InputError
from cvxbirl.model.labels import choice
from cvxbirl.studies.columns import HIGHER_IS_BETTER, RANKED, TRUTH_SCORES
from cvxbirl.studies.lineup import REFERENCE, Reference
from cvxbirl.studies.plots.canvas import Axes, Figure, figure_of, text
from cvxbirl.studies.summary import setting_keys, summarise

PANELS_IN_A_ROW = 3
PANEL_INCHES = (3.6, 3.0)
LEGEND_INCHES = 2.0
# With ten colours, cycles of seven and four keep lines distinct in grey print too.
MARKERS = "os^Dv<P"
DASHES = ("-", "--", "-.", ":")
STAGGER = 0.12  # the spread of the methods about each amount, in logs, to keep intervals apart
AXIS_LABELS = {
    "regret": "regret (1 is random)",
    "transfer_regret": "regret after transfer (1 is random)",
    "log_likelihood": "held-out log-likelihood",
    "difference": "log-likelihood, less the best method's",
}
NEEDS = {
    **dict.fromkeys((*TRUTH_SCORES, "value_difference"), "a world, or a known reward"),
    "transfer_regret": "a world or a folder with `transfer`",
}


def regret(results: pd.DataFrame, ax: Axes | None = None) -> Figure:
    """Draw `sweep` for the score "regret"."""
    return sweep(results, "regret", ax)


def sweep(results: pd.DataFrame, score: str = "log_likelihood", ax: Axes | None = None) -> Figure:
    """Draw a score's mean against the amount of data, with 95% intervals over the seeds.

    Args:
        results: what `cvxbirl.sweep` returns. Each world has a panel, as does each of its experts.
        score: a column of scores, such as "regret", "transfer_regret" or "seconds"; or
            "difference", the log-likelihood less the best method's.
        ax: the axes to draw on. Their place is shared out among the panels.
    """
    score = choice(score, RANKED, "score")
    summary = _drawn_rows(summarise(results), score)
    keys = setting_keys(summary)[:-1]  # the last is the amount of data
    panels = summary.groupby(keys, sort=False, dropna=False)
    methods = list(summary["method"].unique())
    axes = _panels(len(panels), ax)
    lines = {}
    for panel, (names, rows) in zip(axes, panels):
        for method, curve in rows.groupby("method", sort=False):
            lines[method] = _draw_curve(panel, curve, score, methods.index(method), len(methods))
        _label_panel(panel, dict(zip(keys, names)), sorted(rows["trajectories"].unique()))
        panel.set_ylabel(AXIS_LABELS.get(score, score.replace("_", " ")))
    figure = figure_of(axes[0])
    legend = ([lines[m] for m in methods], list(map(text, methods)))
    if ax is None:
        figure.legend(*legend, loc="outside right center", fontsize="small", frameon=False)
    else:
        axes[-1].legend(*legend, fontsize="small")
    return figure


def _drawn_rows(summary: pd.DataFrame, score: str) -> pd.DataFrame:
    """The rows with a finite mean, less the reference rows that show nothing for this score."""
    if score not in summary or not np.isfinite(summary[score]).any():
        need = NEEDS.get(score, "a sweep by this version, with a run that did not fail")
        raise InputError(f"These results hold no {score}. It needs {need}.")
    summary = summary[np.isfinite(summary[score])]
    if "origin" in summary and score not in HIGHER_IS_BETTER:
        # The truth loses nothing, and random actions so much that the rest would be squeezed.
        fixed = summary["method"].str.startswith((Reference.TRUTH.value, Reference.RANDOM.value))
        left_out = fixed & (summary["origin"] == REFERENCE)
        if not left_out.all():
            return summary[~left_out]
    return summary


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


def _draw_curve(ax: Axes, curve: pd.DataFrame, score: str, number: int, count: int) -> Line2D:
    """The line and intervals of one method, the `number`-th of `count`."""
    curve = curve.sort_values("trajectories")
    amounts = curve["trajectories"] * np.exp(STAGGER * ((number + 0.5) / count - 0.5))
    colour = f"C{number}"
    low = curve[f"{score}_low"]
    high = curve[f"{score}_high"]
    if score not in HIGHER_IS_BETTER:  # none of those can be negative
        low = low.clip(lower=0)
    ax.vlines(amounts, low, high, color=colour, linewidth=1, alpha=0.6)
    return ax.plot(
        amounts,
        curve[score],
        color=colour,
        marker=MARKERS[number % len(MARKERS)],
        linestyle=DASHES[number % len(DASHES)],
        markersize=4,
    )[0]


def _label_panel(ax: Axes, names: dict[str, object], amounts: list[int]) -> None:
    world = text(str(names.pop("world")))
    expert = ", ".join(f"{key} {value}" for key, value in names.items() if pd.notna(value))
    ax.set_title(f"{world}\n{expert}".strip(), fontsize="medium")
    ax.set(xscale="log", xlabel="trajectories")
    ax.set_xticks(amounts, list(map(str, amounts)))
    ax.minorticks_off()

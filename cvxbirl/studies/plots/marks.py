"""The marks of a graph: nodes, curved arrows and the lanes of a road, with their scales."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import Collection, LineCollection
from matplotlib.colors import CenteredNorm, LinearSegmentedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from cvxbirl.numerics.arrays import Array
from cvxbirl.studies.plots.canvas import GUIDE, Axes, text

INK = "#39608f"
# Grey in the middle, where the usual white would make lines vanish.
SIGNED = LinearSegmentedColormap.from_list("signed", ["#1446c8", GUIDE, "#c81414"])
THINNEST = 0.25  # points: the width of a line that carries no flow
PLAIN_WIDTH = 0.8  # of every line, if no flows are given
WIDEST = 4.5  # of the line with the largest flow
NODE_AREA = 220  # square points: the most for one node
ALL_NODES_AREA = 12_000  # and for all together
SMALLEST_NODE = 0.08  # of the largest one's area
BEND = 0.15  # of an arrow's length, to its right, so that opposite moves do not overlap
CURVE_POINTS = 11
HEAD_AT = 6  # the point of the curve that carries the arrow's head, clear of both nodes
HEAD_SIZE = 0.018  # of the picture's extent
LANE_OFFSET = 0.006  # of the map's extent: about half the widest line
MAX_LANE_OFFSET = 0.1  # of a typical link's length, which is what counts on a large map
_TO_THE_RIGHT = np.array([[0, -1], [1, 0]])


def draw_nodes(ax: Axes, points: Array, visits: Array | None, terminal: Array) -> Collection:
    """Areas grow with the visits. Terminal states have a heavy outline."""
    area = min(NODE_AREA, ALL_NODES_AREA / len(points))
    sizes = 0.5 if visits is None else (visits / (visits.max() or 1)).clip(SMALLEST_NODE)
    x, y = points.T
    outline = np.where(terminal, 1.6, 0.4).tolist()
    return ax.scatter(x, y, area * sizes, "0.9", edgecolors="0.2", linewidths=outline, zorder=3)


def draw_moves(ax: Axes, tails: Array, heads: Array, flows: Array | None) -> list[Collection]:
    """Curved arrows: their shafts, and their heads."""
    along = np.linspace(0, 1, CURVE_POINTS)[:, None]
    chord = (heads - tails)[:, None]
    curves = tails[:, None] + along * chord + 2 * BEND * along * (1 - along) * chord @ _TO_THE_RIGHT
    tips = curves[:, HEAD_AT]
    back = HEAD_SIZE * _extent(tails, heads) * _unit(tails - heads)
    side = back @ _TO_THE_RIGHT / 2
    barbs = np.stack([tips + back + side, tips, tips + back - side], axis=1)
    _add_key(ax, flows)
    return [_add_lines(ax, curves, flows), _add_lines(ax, barbs, flows)]


def draw_links(ax: Axes, tails: Array, heads: Array, flows: Array | None) -> Collection:
    """Straight lines, each a little to the right of the street's middle."""
    typical = float(np.median(np.hypot(*(heads - tails).T)))
    offset = min(LANE_OFFSET * _extent(tails, heads), MAX_LANE_OFFSET * typical)
    aside = offset * _unit(heads - tails) @ _TO_THE_RIGHT
    _add_key(ax, flows)
    return _add_lines(ax, np.stack([tails + aside, heads + aside], axis=1), flows)


def paint(ax: Axes, marks: Sequence[Collection], values: Array, label: str) -> None:
    """Colour the marks by their values, and show the scale."""
    signed = (values < 0).any() and (values > 0).any()
    colours = (SIGNED if signed else colormaps["viridis"]).with_extremes(bad=GUIDE)
    scale = CenteredNorm() if signed else Normalize()
    for mark in marks:
        mark.set(array=np.ma.masked_invalid(values), cmap=colours, norm=scale)
        if isinstance(mark, LineCollection):
            mark.set_edgecolor(None)  # type: ignore[arg-type]
    ax.figure.colorbar(marks[0], ax=ax, label=text(label), shrink=0.7)


def _add_lines(ax: Axes, paths: Array, flows: Array | None) -> LineCollection:
    """Lines as wide as their flows. One with no flow is a grey hairline."""
    widths = np.full(len(paths), PLAIN_WIDTH) if flows is None else _widths(flows, flows.max())
    colours = [GUIDE] if flows is None else np.where(flows > 0, INK, GUIDE).tolist()
    lines = LineCollection(list(paths), linewidths=widths, colors=colours, capstyle="round")
    ax.add_collection(lines)
    return lines


def _add_key(ax: Axes, flows: Array | None) -> None:
    if flows is None or not flows.any():
        return
    levels = np.asarray(MaxNLocator(4).tick_values(0, flows.max()))
    levels = levels[(levels > 0) & (levels <= flows.max())]
    samples = [Line2D([], [], color=INK, linewidth=w) for w in _widths(levels, flows.max())]
    ax.legend(
        samples,
        [f"{level:g}" for level in levels],
        title="flow",
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=len(levels),
        frameon=False,
        fontsize="small",
    )


def _widths(flows: Array, largest: float) -> Array:
    return (WIDEST * flows / (largest or 1)).clip(THINNEST)


def _extent(tails: Array, heads: Array) -> float:
    return float(np.ptp(np.vstack([tails, heads]), axis=0).max())


def _unit(vectors: Array) -> Array:
    lengths = np.hypot(*vectors.T)[:, None]
    return vectors / np.where(lengths > 0, lengths, 1)

"""What every picture needs: axes to draw on, and labels that stay text."""

from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

__all__ = ["GUIDE", "Axes", "Figure", "axes_or_new", "figure_of", "text"]

GUIDE = "0.7"  # the grey of lines that only guide the eye
LONGEST_LABEL = 40  # characters; a longer one would squeeze the picture


def axes_or_new(ax: Axes | None, inches: tuple[float, float]) -> Axes:
    """The caller's axes, or those of a new figure that pyplot does not keep."""
    return Figure(inches, layout="constrained").subplots() if ax is None else ax


def figure_of(ax: Axes) -> Figure:
    return cast(Figure, ax.get_figure(root=True))


def text(label: str) -> str:
    """A user's label, shortened. Between dollar signs matplotlib would read mathematics."""
    short = label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"
    return short.replace("$", r"\$")

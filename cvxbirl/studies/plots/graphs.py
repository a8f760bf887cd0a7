"""Models that are not grids: states as nodes, or as the links of a road map."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError
from cvxbirl.model.checks import floats
from cvxbirl.model.graph import policy_matrix
from cvxbirl.model.labels import listing
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, first
from cvxbirl.studies.plots.canvas import Axes, Figure, axes_or_new, figure_of, text
from cvxbirl.studies.plots.marks import draw_links, draw_moves, draw_nodes, paint
from cvxbirl.studies.plots.positions import Positions, as_label, columns, place

MAX_LABELLED = 40  # nodes; more labels would overlap


def graph(
    model: MDP | Problem,
    values: ArrayLike | None = None,
    flows: ArrayLike | None = None,
    positions: Positions | None = None,
    *,
    links: pd.DataFrame | None = None,
    label: str = "value",
    ax: Axes | None = None,
) -> Figure:
    """Draw a model as a graph, with values as colours and flows as widths.

    States are nodes, and moves between them are arrows. With `links` the picture is a road map
    instead: each state is a link between two junctions, drawn to the right of its opposite.

    Args:
        model: a model, or a problem.
        values: (S,) colours the states, and (S, A) the moves. A link takes the mean over its
            actions. NaN is grey. Values of both signs get a scale that is centred on zero.
        flows: (S,) visits set the states' sizes, and (S, A) visits the widths of the moves too.
        positions: of the states, or with `links` of the junctions. A dict from label to (x, y),
            or a data frame with the columns `state` (or `junction`), `x` and `y`; for states
            also an (S, 2) array. By default up to 1,000 are placed automatically.
        links: the table that was given to `from_network`, with the columns `link`, `from`, `to`.
        label: the title of the colour scale.
        ax: the axes to draw on.
    """
    mdp = model.mdp if isinstance(model, Problem) else model
    values = None if values is None else _on_model(mdp, values, "values")
    flows = None if flows is None else _checked_flows(mdp, flows)
    ax = axes_or_new(ax, (6, 4.8))
    if links is None:
        _draw_states(ax, mdp, values, flows, positions, label)
    else:
        _draw_map(ax, mdp, values, flows, positions, links, label)
    ax.set_aspect("equal", adjustable="datalim")
    ax.margins(0.08)
    ax.set_axis_off()
    return figure_of(ax)


def _draw_states(
    ax: Axes,
    mdp: MDP,
    values: Array | None,
    flows: Array | None,
    positions: Positions | None,
    label: str,
) -> None:
    """States as nodes, and moves between them as arrows."""
    moves = sp.csr_array(policy_matrix(mdp.available) @ mdp.transitions)
    points = place(moves, mdp.states, positions, "state")
    tails, heads = moves.nonzero()
    leaves = tails != heads
    tails = tails[leaves]
    heads = heads[leaves]

    def carried(on_pairs: Array) -> Array:
        """Σ_a x(s,a) T(s,a,s'), for each move."""
        return (policy_matrix(on_pairs) @ mdp.transitions)[tails, heads]

    if len(tails):
        widths = carried(flows) if flows is not None and flows.ndim == 2 else None
        arrows = draw_moves(ax, points[tails], points[heads], widths)
        if values is not None and values.ndim == 2:
            paint(ax, arrows, carried(values) / carried(mdp.available), label)
    nodes = draw_nodes(ax, points, None if flows is None else _by_state(flows), mdp.ends)
    if values is not None and values.ndim == 1:
        paint(ax, [nodes], values, label)
    if mdp.n_states <= MAX_LABELLED:
        for state, point in zip(mdp.states, points):
            ax.annotate(text(state), point, (7, 7), textcoords="offset points", fontsize="small")


def _draw_map(
    ax: Axes,
    mdp: MDP,
    values: Array | None,
    flows: Array | None,
    positions: Positions | None,
    links: pd.DataFrame,
    label: str,
) -> None:
    """States as the links between junctions."""
    states, junctions, tails, heads = _read_links(mdp, links)
    if not isinstance(positions, Mapping | pd.DataFrame | None):
        raise InputError("positions: junctions have no order. Give a dict from each to its (x, y).")
    streets = sp.csr_array((np.ones(len(tails)), (tails, heads)), shape=(len(junctions),) * 2)
    points = place(streets, junctions, positions, "junction")
    widths = None if flows is None else _by_state(flows)[states]
    lines = draw_links(ax, points[tails], points[heads], widths)
    if values is not None:
        by_link = values if values.ndim == 1 else _by_state(values * mdp.uniform_policy)
        paint(ax, [lines], by_link[states], label)


def _read_links(mdp: MDP, links: pd.DataFrame) -> tuple[Array, list[str], Array, Array]:
    """Each link's state; the junctions' labels; and the junctions that each link joins."""
    if not isinstance(links, pd.DataFrame):
        raise InputError("links must be a data frame with the columns link, from and to.")
    names, *ends = (c.map(as_label) for c in columns(links, ("link", "from", "to"), "links"))
    states = pd.Index(mdp.states).get_indexer(names)
    if (states < 0).any():
        raise InputError(
            f"links: the model has no state {listing(list(names[states < 0]))}. Give the table "
            "that the problem was built from."
        )
    numbers, junctions = pd.factorize(pd.concat(ends))
    return states, list(junctions), numbers[: len(states)], numbers[len(states) :]


def _by_state(amounts: Array) -> Array:
    return amounts if amounts.ndim == 1 else amounts.sum(axis=1)


def _on_model(mdp: MDP, given: ArrayLike, name: str) -> Array:
    """The numbers as (S,) or (S, A), with NaN for infinities and 0 on unavailable pairs."""
    numbers = floats(given, name)
    if numbers.shape not in ((mdp.n_states,), mdp.shape):
        raise InputError(
            f"{name} has shape {numbers.shape}, but must be (S,) = ({mdp.n_states},) or "
            f"(S, A) = {mdp.shape}."
        )
    numbers[np.isinf(numbers)] = np.nan
    return numbers if numbers.ndim == 1 else np.where(mdp.available, numbers, 0)


def _checked_flows(mdp: MDP, given: ArrayLike) -> Array:
    """The flows, with any that rounding made negative set to 0."""
    flows = _on_model(mdp, given, "flows")
    rounding = np.sqrt(np.finfo(float).eps) * np.abs(np.nan_to_num(flows)).max()
    wrong = _by_state(~(flows >= -rounding)) > 0
    if wrong.any():
        raise InputError(
            f'flows: state "{mdp.states[first(wrong)]}" has one that is negative or not finite. '
            "To show a change in flows, pass it as `values`."
        )
    return flows.clip(0)

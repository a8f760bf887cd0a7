"""Where to draw states and junctions: as the user says, or so that distances count steps."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist

from cvxbirl.errors import InputError
from cvxbirl.files.cells import cell_text
from cvxbirl.model.checks import floats
from cvxbirl.model.labels import listing
from cvxbirl.numerics.arrays import Array, Sparse, first

Positions: TypeAlias = ArrayLike | pd.DataFrame | Mapping[object, Sequence[float]]

MAX_PLACED = 1000  # nodes; placing them takes the distance between every two
PLACING_ROUNDS = 100  # after which the picture changes too little to see
JITTER = 0.01  # steps; parts nodes that are equally far from all others


def place(edges: Sparse, labels: Sequence[str], positions: Positions | None, kind: str) -> Array:
    """(n, 2) coordinates of the nodes with these labels. `kind` names a node in messages."""
    if positions is None:
        return _by_steps(edges, kind)
    if isinstance(positions, Mapping | pd.DataFrame):
        known = _by_label(positions, kind)
        missing = [label for label in labels if label not in known]
        if missing:
            raise InputError(f"positions has no {kind} {listing(missing)}. Give its x and y.")
        positions = [known[label] for label in labels]
    points = floats(positions, "positions")
    if points.shape != (len(labels), 2):
        raise InputError(
            f"positions has shape {points.shape}. Give x and y for each of {len(labels)} {kind}s."
        )
    blank = ~np.isfinite(points)
    if blank.any():
        raise InputError(f'positions: {kind} "{labels[first(blank) // 2]}" needs a finite x and y.')
    return points


def columns(table: pd.DataFrame, names: Sequence[str], title: str) -> list[pd.Series]:
    """The named columns, in any letter case. The first may be the table's index."""
    found = {str(name).strip().lower(): table[name] for name in table}
    found.setdefault(names[0], table.index.to_series())
    missing = [name for name in names if name not in found]
    if missing:
        raise InputError(
            f"{title} has no column {listing(missing)}. It has {listing(list(map(str, table)))}."
        )
    return [found[name] for name in names]


def as_label(cell: object) -> str:
    """A data frame often holds whole numbers as floats."""
    return cell_text(cell).strip()


def _by_label(
    positions: pd.DataFrame | Mapping[object, Sequence[float]], kind: str
) -> dict[str, Sequence[float]]:
    if isinstance(positions, pd.DataFrame):
        labels, x, y = columns(positions, (kind, "x", "y"), "positions")
        return dict(zip(map(as_label, labels), zip(x, y)))
    return {as_label(label): point for label, point in positions.items()}


def _by_steps(edges: Sparse, kind: str) -> Array:
    """Minimise the stress Σ (|p_i - p_j| - d_ij)² / d_ij², where d counts the steps between."""
    size = edges.shape[0]
    if size > MAX_PLACED:
        raise InputError(
            f"Up to {MAX_PLACED:,} {kind}s can be placed automatically, not {size:,}. Give their "
            "`positions`."
        )
    steps = csgraph.shortest_path(edges, directed=False, unweighted=True)
    steps[np.isinf(steps)] = steps[np.isfinite(steps)].max() + 1
    pull = np.divide(1, steps**2, out=np.zeros(steps.shape), where=steps > 0)
    inverse = np.linalg.pinv(np.diag(pull.sum(axis=1)) - pull, hermitian=True)
    points = _classical_scaling(steps) + np.random.default_rng(0).normal(0, JITTER, (size, 2))
    for _ in range(PLACING_ROUNDS):  # each round lowers the stress, by majorisation
        push = pull * steps / (cdist(points, points) + np.eye(size))
        points = inverse @ (push.sum(axis=1)[:, None] * points - push @ points)
    return points


def _classical_scaling(distances: Array) -> Array:
    """The two principal coordinates of points that lie at these distances."""
    centred = distances**2 - (distances**2).mean(axis=0)
    spreads, directions = np.linalg.eigh((centred.mean(axis=1, keepdims=True) - centred) / 2)
    return (directions * np.sqrt(spreads.clip(0)))[:, :-3:-1]

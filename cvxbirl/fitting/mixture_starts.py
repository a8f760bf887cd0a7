"""Where the climbs of a mixture start.

A trajectory's *pull* is its score at the pooled fit, in coordinates where the curvature is the
identity. A group's mean pull is then one Newton step towards the weights of that group alone.
"""

from collections.abc import Iterator

import numpy as np

from cvxbirl.likelihoods.mixture import Types, TypesPoint
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.target import Target
from cvxbirl.results.fit import Fit

HALVINGS = 10  # of a start's distance from the pooled fit, until its values are finite
SINGULAR = 1e-10  # a direction with a smaller share of the largest curvature is not split along


def split_starts(
    mixed: Types,
    pooled: Fit,
    target: Target[TypesPoint],
    count: int,
    generator: np.random.Generator,
) -> Iterator[Array]:
    """Sort the trajectories by how they pull the pooled fit, and let each group pull it alone.

    The first start sorts them along the direction in which they disagree most; the rest, at random.
    """
    layout = mixed.layout
    copies = mixed.demos.weights
    types = len(layout.columns)
    point = mixed.objective.at(pooled.weights)
    spread = target.spread[layout.columns[0]]
    assert point.scores is not None
    precision = target.density.precision.toarray()[np.ix_(*[layout.columns[0]] * 2)]
    sizes, axes = np.linalg.eigh((point.curvature.dense + precision) / np.outer(spread, spread))
    kept = sizes > SINGULAR * sizes[-1]
    whitening = axes[:, kept] / np.sqrt(sizes[kept]) / spread[:, None]
    pulls = point.scores.by_trajectory @ whitening
    pulls -= np.average(pulls, 0, copies)
    scatter = pulls.T @ (copies[:, None] * pulls)
    centre = layout.packed(np.tile(pooled.weights, (types, 1)), np.ones(types))
    for number in range(count if types > 1 and kept.any() else 1):
        direction = generator.standard_normal(len(scatter))
        if not number and kept.any():
            direction = np.linalg.eigh(scatter)[1][:, -1]
        groups = np.array_split(np.argsort(pulls @ direction, kind="stable"), types)
        means = np.array([np.average(pulls[group], 0, copies[group]) for group in groups])
        weights = pooled.weights + copies.sum() * means @ whitening.T
        move = layout.packed(weights, np.array([copies[group].sum() for group in groups])) - centre
        move /= max(
            1, np.linalg.norm(move * target.spread) / (1 + np.linalg.norm(centre * target.spread))
        )
        guesses = (
            target.density.support.nearest(centre + move / 2**k, 1 / target.spread)
            for k in range(HALVINGS)
        )
        yield next(filter(target.at, guesses), centre)

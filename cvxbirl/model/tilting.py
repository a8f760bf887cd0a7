"""The law of a column that the choice shifts: one law, tilted for each choice.

Each choice's own table is thin just where that choice is rare, and the pools of `pools` bend those
rows in a way that a fit reads as an incentive. The other choices at the same level are a better
guide, if the choice's effect on the mean is kept. So the pool is log-linear,

    pool(y | x, a) ∝ b(x, y) · exp(θ_a · y).

θ gives each choice the shift of the mean that was seen, level for level. b makes the choices at
each level average to B(y | x), the law that ignores the choice. Each round mends both.
"""

import numpy as np

from cvxbirl.model.parents import LEAST_OVERLAP, Moves
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows, shares, with_data

# In standard deviations of the next level, under the choice with the least. A choice that moves it
# further, as a replacement does, has a law of another shape.
LARGEST_SHIFT = 4.0
ROUNDS = 200  # of Newton's method for θ, and proportional fitting for b
CLOSE = 1e-3  # both are found once shifts (in standard deviations) and chances are this near
SINGULAR = 1e-8  # adding one number to every θ changes nothing, but for this much rounding
LEAST_EXPONENT = -30.0  # so that every outcome of B stays possible


def tilted(base: Sparse, moves: Moves, column: int, n_choices: int) -> list[Sparse] | None:
    """Each choice's (levels, levels) pool, from B. None if no small shift describes the choices."""
    level = moves.variable(column)
    choice = moves.variable(moves.choice)
    outcome = moves.following(column)
    shape = n_choices, base.shape[0]

    def totals(values: Array | float) -> Array:
        """(choices, levels)."""
        places = np.ravel_multi_index((choice, level), shape)
        return np.bincount(places, moves.counts * values, np.prod(shape)).reshape(shape)

    counts = totals(1.0)
    sums = totals(outcome)
    mix = shares(counts.T).T  # of the choices at each level
    made = counts.any(axis=1)
    overlap = counts * (1 - mix)
    if overlap.sum(axis=1)[made].min() < LEAST_OVERLAP:
        return None
    shifts = (sums - mix * sums.sum(axis=0)).sum(axis=1)
    means = sums / np.where(counts > 0, counts, 1)
    squares = totals((outcome - means[choice, level]) ** 2).sum(axis=1)
    spread = np.sqrt(squares[made] / counts.sum(axis=1)[made]).min()
    scale = spread * overlap.sum(axis=1)[made]
    if (np.abs(shifts[made]) >= LARGEST_SHIFT * scale).any():
        return None
    row = entry_rows(base)
    step = base.indices - (base @ np.arange(base.shape[1]))[row]  # from the row's mean
    starts = base.indptr[:-1]
    tilts = np.zeros(n_choices)
    common = base.data
    is_seen = counts.sum(axis=0)[row] > 0
    for _ in range(ROUNDS):
        exponents = (tilts[:, None] - tilts @ mix)[:, row] * step
        exponents -= np.maximum.reduceat(exponents, starts, axis=1)[:, row]
        chances = common * np.exp(exponents.clip(LEAST_EXPONENT))
        chances /= np.add.reduceat(chances, starts, axis=1)[:, row]
        moved = np.add.reduceat(chances * step, starts, axis=1)
        misses = shifts - (counts * (moved - (mix * moved).sum(axis=0))).sum(axis=1)
        average = np.where(is_seen, (mix[:, row] * chances).sum(axis=0), base.data)
        if max(np.abs(misses[made] / scale).max(), np.abs(average - base.data).max()) < CLOSE:
            return [with_data(base, own) for own in chances]
        common = common * base.data / average
        variances = np.add.reduceat(chances * step**2, starts, axis=1) - moved**2
        precisions = counts * variances
        slopes = np.diag(precisions.sum(axis=1)) - precisions @ mix.T
        slopes -= mix @ precisions.T - (mix * precisions.sum(axis=0)) @ mix.T
        tilts += np.linalg.lstsq(slopes, misses, rcond=SINGULAR)[0]
    return None

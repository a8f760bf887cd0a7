"""The law of a column that the choice shifts: one law, tilted for each choice.

Each choice's own table is thin just where that choice is rare, and the pools of `pools` bend those
rows in a way that a fit reads as an incentive. The other choices at the same level are a better
guide, if the choice's effect on the mean is kept. So the pool is log-linear,

    pool(y | x, a) ∝ b(x, y) · exp(θ_a · y).

θ gives each choice the shift of the mean that was seen, level for level. b makes the choices at
each level average to B(y | x), the law that ignores the choice. Each round mends both.

B is shrunk too, and a pool of increments has no pull toward the mean. That would spread the
column's long-run law, so B is first tilted to drift as the panel does.
"""

import numpy as np

from cvxbirl.model.noise import ShrunkTable
from cvxbirl.model.parents import LEAST_OVERLAP, Moves
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows, shares, with_data

# In standard deviations of the next level, under the choice with the least. A choice that moves it
# further, as a replacement does, has a law of another shape.
LARGEST_SHIFT = 4.0
ROUNDS = 200  # of Newton's method for θ, and proportional fitting for b
CLOSE = 1e-3  # both are found once shifts (in standard deviations) and chances are this near
SINGULAR = 1e-8  # adding one number to every θ changes nothing, but for this much rounding
LEAST_EXPONENT = -30.0  # so that every outcome of B stays possible


def with_seen_drift(base: ShrunkTable, moves: Moves, column: int) -> Sparse:
    """B, tilted so that the line through its mean next levels is the panel's least-squares line.

    Row x is multiplied by exp(λ (α + βx) y), where λ is the share that it takes from its pool.
    If no tilt gives that line, as when a move is certain, B is returned as it is.
    """
    table = base.probabilities
    levels = np.arange(table.shape[0])
    level = moves.variable(column)
    counts = np.bincount(level, moves.counts, len(levels))
    seen = np.bincount(level, moves.counts * moves.following(column), len(levels))
    from_pool = base.strength / np.where(counts > 0, counts + base.strength, np.inf)
    line = np.column_stack([np.ones(len(levels)), levels - shares(counts) @ levels])
    row = entry_rows(table)
    step = table.indices - (table @ levels)[row]  # from the row's mean
    starts = table.indptr[:-1]
    tilt = np.zeros(2)
    for _ in range(ROUNDS):
        chances = _reweighted(table, table.data, (from_pool * (line @ tilt))[row] * step)
        moved = np.add.reduceat(chances * step, starts)
        variances = np.add.reduceat(chances * step**2, starts) - moved**2
        misses = line.T @ (seen - counts * (table @ levels + moved))
        if (misses**2 <= CLOSE**2 * (counts * variances) @ line**2).all():
            return with_data(table, chances)
        slopes = line.T * (counts * variances * from_pool) @ line
        tilt += np.linalg.lstsq(slopes, misses, rcond=SINGULAR)[0]
    return table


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
        chances = _reweighted(base, common, (tilts[:, None] - tilts @ mix)[:, row] * step)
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


def _reweighted(table: Sparse, chances: Array, exponents: Array) -> Array:
    """chances·exp(exponents), over its sum in each of the table's rows. The cells come last."""
    row = entry_rows(table)
    starts = table.indptr[:-1]
    exponents = exponents - np.maximum.reduceat(exponents, starts, axis=-1)[..., row]
    weights = chances * np.exp(exponents.clip(LEAST_EXPONENT))
    return weights / np.add.reduceat(weights, starts, axis=-1)[..., row]

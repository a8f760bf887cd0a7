"""Tests that an outcome is independent of a cause, within the strata of a contingency table.

Each statistic is a sum over strata, and is compared with its exact mean and variance when the
outcomes are shuffled within each stratum. So the tests hold where most cells are nearly empty.
Only occupied cells are ever stored.
"""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from cvxbirl.numerics.arrays import Array

LEAST_STRATUM = 3  # Pearson's statistic has a variance only in strata with more observations
NO_VARIANCE = 1e-9  # what rounding may leave of a variance of zero


def combinations(columns: Iterable[Array], size: int) -> Array:
    """A number from 0 for each distinct row of these columns of `size` whole numbers from 0."""
    codes = np.zeros(size, np.int64)
    for column in columns:
        codes = codes * (column.max(initial=0) + 1) + column
        if codes.max(initial=0) >= size:  # renumbered, so that no product overflows
            codes = pd.factorize(codes)[0]
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]


def representatives(codes: Array) -> Array:
    """A row that has each of the numbers that `combinations` gave."""
    rows = np.zeros(codes.max(initial=-1) + 1, np.int64)
    rows[codes] = np.arange(len(codes))
    return rows


class Contingency:
    """Observations of a cause and an outcome, in strata. Each method gives a p-value.

    Args:
        stratum: for each row, as `combinations` numbers them.
        cause: each row's level, from 0.
        outcome: likewise.
        counts: how many observations each row stands for.
        cluster: each row's, if rows may be correlated. Then each statistic is divided by the
            design effect of the trend (Rao and Scott 1981).
    """

    def __init__(
        self, stratum: Array, cause: Array, outcome: Array, counts: Array, cluster: Array | None
    ) -> None:
        self.stratum = stratum
        self.cause = cause
        self.outcome = outcome
        self.counts = counts
        self.cluster = cluster
        self.sizes = np.bincount(stratum, counts)

    def trend(self) -> float:
        """Mantel's (1963) test that the mean outcome rises or falls with the cause."""
        products, variance = self._trend
        if variance < NO_VARIANCE:
            return 1.0
        return float(chdtrc(1, products.sum() ** 2 / variance / self.design_effect))

    def shift(self) -> float:
        """The same for causes in no order: each level's mean outcome is set against the rest."""
        sums = np.bincount(self.cause, self.counts * self._centred(self.outcome))
        variances = self.overlap(self._spread(self.outcome) / np.maximum(self.sizes - 1, 1))
        tested = variances > NO_VARIANCE
        degrees = tested.sum() - 1
        if degrees < 1:
            return 1.0
        statistic = degrees * np.mean(sums[tested] ** 2 / variances[tested])
        return float(chdtrc(degrees, statistic / self.design_effect))

    def association(self) -> float:
        """Pearson's test of any dependence, as a χ² scaled to its moments (Dawson 1954)."""
        n = np.maximum(self.sizes, LEAST_STRATUM)
        by_cause, rows, row_unevenness = self._margins(self.cause)
        by_outcome, columns, column_unevenness = self._margins(self.outcome)
        cell = combinations([self.stratum, self.cause, self.outcome], len(self.counts))
        terms = self.counts * np.bincount(cell, self.counts)[cell] / (by_cause * by_outcome)
        pearson = n * (np.bincount(self.stratum, terms) - 1)
        means = (rows - 1) * (columns - 1) * n / (n - 1)
        row_part = (rows - 1) * (n - rows) / (n - 1) - row_unevenness
        column_part = (columns - 1) * (n - columns) / (n - 1) - column_unevenness
        tested = (self.sizes > LEAST_STRATUM) & (means > 0)
        variances = 2 * n / np.maximum(n - 3, 1) * row_part * column_part
        variances += n**2 / (n - 1) * row_unevenness * column_unevenness
        mean = means[tested].sum()
        variance = variances[tested].clip(0).sum()
        if variance < NO_VARIANCE:
            return 1.0
        scale = variance / (2 * mean)
        return float(chdtrc(mean / scale, pearson[tested].sum() / scale / self.design_effect))

    def overlap(self, factors: Array | float = 1.0) -> Array:
        """For each level of the cause, Σ n·(1 - n/N) over strata, each times its factor.

        With n observations of that level among N, this is how many can be set against others.
        """
        own = self._margins(self.cause)[0]
        others = 1 - own / self.sizes[self.stratum]
        factors = np.broadcast_to(factors, self.sizes.shape)
        return np.bincount(self.cause, self.counts * others * factors[self.stratum])

    @cached_property
    def _trend(self) -> tuple[Array, float]:
        """Each row's term of the covariance of cause and outcome, and the variance of their sum."""
        products = self.counts * self._centred(self.cause) * self._centred(self.outcome)
        spreads = self._spread(self.cause) * self._spread(self.outcome)
        return products, float(np.sum(spreads / np.maximum(self.sizes - 1, 1)))

    @cached_property
    def design_effect(self) -> float:
        """By how much clusters raise the variance of the trend; at least 1."""
        products, variance = self._trend
        if self.cluster is None or variance < NO_VARIANCE:
            return 1.0
        # A real trend also makes the clusters' sums differ, so what it explains is taken out.
        leverage = self.counts * self._centred(self.cause) ** 2
        sums = np.bincount(self.cluster, products - leverage * products.sum() / leverage.sum())
        return max(1.0, float(sums @ sums) / variance)

    def _centred(self, values: Array) -> Array:
        """Each row's value, less the mean of its stratum."""
        return values - (np.bincount(self.stratum, self.counts * values) / self.sizes)[self.stratum]

    def _spread(self, values: Array) -> Array:
        """Each stratum's sum of squares about its mean."""
        return np.bincount(self.stratum, self.counts * self._centred(values) ** 2)

    def _margins(self, levels: Array) -> tuple[Array, Array, Array]:
        """Each row's total for its level in its stratum; and two figures for each stratum.

        Those are its number r of levels, and (N·Σ 1/total - r²)/(N - 2), which is 0 if their
        totals are equal.
        """
        margin = combinations([self.stratum, levels], len(levels))
        totals = np.bincount(margin, self.counts)
        stratum = self.stratum[representatives(margin)]
        number = np.bincount(stratum)
        n = np.maximum(self.sizes, LEAST_STRATUM)
        unevenness = (n * np.bincount(stratum, 1 / np.maximum(totals, 1)) - number**2) / (n - 2)
        return totals[margin], number, unevenness.clip(0)

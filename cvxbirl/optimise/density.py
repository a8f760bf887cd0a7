"""A log prior in the one form that every optimiser reads:

    log p(w) = -|root·w - target|² - absolute·|w|    on a `Support`, and minus infinity outside it.

The first term holds any Gaussian, and the second any Laplace prior. A product of priors is a sum.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.support import Support, picked_entries

BISECTIONS = 64  # enough to fix every bit of a double


@dataclass(frozen=True, eq=False)
class LogDensity:
    """-|root·w - target|² - absolute·|w|, on the weights in `support`."""

    root: Sparse
    target: Array
    absolute: Array
    support: Support

    @classmethod
    def uniform(cls, support: Support) -> LogDensity:
        """The density that is constant on a support."""
        return cls(sp.csr_array((0, support.size)), np.zeros(0), np.zeros(support.size), support)

    @classmethod
    def flat(cls, size: int, **terms: Any) -> LogDensity:
        """The density that is constant everywhere, but for the terms that are given."""
        return replace(cls.uniform(Support.of(size)), **terms)

    def __add__(self, other: LogDensity) -> LogDensity:
        return LogDensity(
            sp.vstack([self.root, other.root], format="csr"),
            np.append(self.target, other.target),
            self.absolute + other.absolute,
            self.support & other.support,
        )

    def with_bounds(self, low: Array, high: Array) -> LogDensity:
        """The same density, with these bounds in place of its own."""
        return replace(self, support=replace(self.support, low=low, high=high))

    def in_basis(self, basis: Array | Sparse) -> LogDensity:
        """The same density on z, where w = basis·z. The basis is (K, N), for any N.

        An |w| term has no such form, unless the basis only picks entries of z.
        """
        assert not self.absolute.any() or picked_entries(basis) is not None
        root = sp.csr_array(self.root @ basis)
        return LogDensity(root, self.target, self.absolute @ basis, self.support.in_basis(basis))

    @cached_property
    def precision(self) -> Sparse:
        """Minus the Hessian of the quadratic term, (K, K)."""
        return (2 * self.root.T @ self.root).tocsr()

    @cached_property
    def curvatures(self) -> Array:
        """The precision's diagonal."""
        return 2 * self.root.power(2).sum(axis=0)

    @property
    def is_uniform(self) -> bool:
        """Whether it is constant on its support."""
        return not (self.root.nnz or self.absolute.any())

    @property
    def is_boxed_quadratic(self) -> bool:
        """Whether it has no |w| term, and no constraints but bounds."""
        return self.support.is_box and not self.absolute.any()

    @property
    def is_quadratic(self) -> bool:
        """Whether it has no |w| term, and no constraints at all."""
        return self.support.is_everything and not self.absolute.any()

    @property
    def is_flat(self) -> bool:
        """Whether it is constant on all weights."""
        return self.support.is_everything and self.is_uniform

    def value(self, weights: Array) -> float:
        """The log density, at weights that are taken to be in the support."""
        misfit = self.root @ weights - self.target
        return -float(misfit @ misfit + self.absolute @ np.abs(weights))

    def gradient(self, weights: Array) -> Array:
        """The gradient of the quadratic term alone."""
        return -2 * ((self.root @ weights - self.target) @ self.root)

    def change(self, centre: Array, unit: Array, step: cp.Expression) -> cp.Expression:
        """The log density at centre + unit·step less that at centre, as an expression."""
        change = (self.gradient(centre) * unit) @ step
        if self.root.nnz:
            change -= cp.sum_squares(self.root @ sp.diags_array(unit) @ step)
        if self.absolute.any():
            change -= (self.absolute * unit) @ (
                cp.abs(centre / unit + step) - np.abs(centre / unit)
            )
        return change

    def linear_gain(self, slope: Array, weights: Array, low: Array, high: Array) -> float:
        """In closed form, the most that slope·w - absolute·|w| can rise from these weights.

        The search is over the support within a finite box, less its rows and custom constraints.
        """
        support = self.support
        low = np.maximum(low, support.low)
        high = np.minimum(high, support.high)
        # Each weight's term is a broken line, so it is greatest at an end or at zero.
        corners = np.stack([low, high, np.clip(0, low, high)])
        rises = slope * (corners - weights) - self.absolute * (np.abs(corners) - np.abs(weights))
        if not support.limits_sum:
            return float(rises.max(axis=0).sum())
        # Any price on Σ|w| gives a bound, and bisection finds the least.
        dear = 2 * (np.abs(slope) + self.absolute).max()
        cheap = -dear if support.sums_to_one else 0
        for _ in range(BISECTIONS):
            price = (cheap + dear) / 2
            priced = rises - price * np.abs(corners)
            spent = np.abs(corners)[priced.argmax(axis=0), np.arange(len(low))].sum()
            if spent > 1:
                cheap = price
            else:
                dear = price
        return float(priced.max(axis=0).sum() + price)

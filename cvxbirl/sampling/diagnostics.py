"""Whether draws can be trusted, by the checks of Vehtari and others (2021)."""

from dataclasses import dataclass

import numpy as np
from arviz_stats.base import array_stats

from cvxbirl.numerics.arrays import Array

ENOUGH, ENOUGH_SHARE = 400, 0.2  # effective draws: so many, or this share of a small sample
# R-hat may pass 1 by the first, or in short chains, where it is noisy, by the second over n.
RHAT_EXCESS, RHAT_NOISE = 0.01, 10
TAILS = 0.05, 0.95


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """For each weight. One that does not vary has an R-hat of 1, and every draw effective."""

    ess: Array  # the effective number of draws, for the bulk
    tail_ess: Array  # for the 5% and 95% quantiles
    rhat: Array  # rank-normalised, on half chains
    needed: float  # effective draws
    largest_rhat: float

    @classmethod
    def of(cls, by_chain: Array, varies: Array) -> "Diagnostics":
        """For (chains, n, K) draws, and a mask of the weights that should vary."""
        chains, count, size = by_chain.shape
        ess, tail_ess = np.full((2, size), float(chains * count))
        rhat = np.ones(size)
        stuck = varies & (np.ptp(by_chain, axis=1) == 0).any(axis=0)
        ess[stuck], tail_ess[stuck], rhat[stuck] = 0, 0, np.inf
        if (moved := varies & ~stuck).any():
            series = np.moveaxis(by_chain[..., moved], -1, 0)
            series = (series - series[:, :1, :1]) / np.ptp(series, axis=(1, 2), keepdims=True)
            halves = series[..., : count // 2 * 2].reshape(len(series), 2, -1)
            with np.errstate(all="ignore"):
                ess[moved] = array_stats.ess(series)
                tail_ess[moved] = array_stats.ess(series, method="tail", prob=TAILS)
                rhat[moved] = array_stats.rhat(series if chains > 1 else halves)
        needed = min(ENOUGH, ENOUGH_SHARE * chains * count)
        return cls(ess, tail_ess, rhat, needed, 1 + max(RHAT_EXCESS, RHAT_NOISE / count))

    @property
    def least_ess(self) -> float:
        return float(np.minimum(self.ess, self.tail_ess).min())

    @property
    def passes(self) -> bool:
        return bool(self.least_ess >= self.needed and self.rhat.max() <= self.largest_rhat)

    def complaint(self, names: tuple[str, ...]) -> str:
        if not self.rhat.max() <= self.largest_rhat:
            return (
                f'the chains disagree on "{names[self.rhat.argmax()]}" (R-hat '
                f"{self.rhat.max():.3f}, above {self.largest_rhat:.3g})"
            )
        worst = np.minimum(self.ess, self.tail_ess).argmin()
        return f'"{names[worst]}" has {self.least_ess:.0f} effective draws, not {self.needed:.0f}'

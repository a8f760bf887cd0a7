"""Whether draws can be trusted, by the checks of Vehtari and others (2021)."""

from dataclasses import dataclass

import numpy as np
from arviz_stats.base import array_stats

from cvxbirl.numerics.arrays import Array

ENOUGH = 400  # the effective draws that each weight needs
ENOUGH_SHARE = 0.2  # or this share of all the draws, if that is fewer
RHAT_EXCESS = 0.01  # R-hat may pass 1 by this much
RHAT_NOISE = 10  # or, since it is noisy in short chains, by this over a chain's length
TAILS = 0.05, 0.95  # the quantiles whose effective draws are counted too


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
        ess[stuck] = 0
        tail_ess[stuck] = 0
        rhat[stuck] = np.inf
        moved = varies & ~stuck
        if moved.any():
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
        """The fewest effective draws of any weight, in the bulk or the tails."""
        return float(np.minimum(self.ess, self.tail_ess).min())

    @property
    def passes(self) -> bool:
        """Whether the chains agree, and every weight has enough effective draws."""
        return bool(self.least_ess >= self.needed and self.rhat.max() <= self.largest_rhat)

    def complaint(self, names: tuple[str, ...]) -> str:
        """A clause that names the worst weight, for draws that do not pass."""
        if not self.rhat.max() <= self.largest_rhat:
            return (
                f'the chains disagree on "{names[self.rhat.argmax()]}" (R-hat '
                f"{self.rhat.max():.3f}, above {self.largest_rhat:.3g})"
            )
        worst = np.minimum(self.ess, self.tail_ess).argmin()
        return f'"{names[worst]}" has {self.least_ess:.0f} effective draws, not {self.needed:.0f}'

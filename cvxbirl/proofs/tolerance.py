"""The regret that the caller accepts: an amount, a share of |V*|, or whichever is larger."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np

from cvxbirl.model.checks import positive
from cvxbirl.numerics.arrays import Array


class ByState(NamedTuple):
    """Bounds in each state, as whole numbers over one scale."""

    least: Array  # on the regret
    most: Array
    floor: Array  # on V*
    ceiling: Array
    scale: int

    def averaged(self, start: Array | None) -> "ByState":
        """The means under `start`, as if of one state. With None, the states as they are."""
        if start is None:
            return self
        least, most, floor, ceiling = (np.array([start @ bound], object) for bound in self[:-1])
        return ByState(least, most, floor, ceiling, self.scale * start.sum())


class Bounded(Protocol):
    """Bounds on a regret."""

    @property
    def lower(self) -> Fraction: ...

    @property
    def upper(self) -> Fraction | None: ...

    def by_state(self) -> ByState | None:
        """For the states that count. None if V* has no ceiling."""


@dataclass(frozen=True)
class Tolerance:
    """A relative tolerance must be met in each state, or by the means from the start."""

    absolute: Fraction | None = None
    relative: Fraction | None = None

    @classmethod
    def checked(cls, absolute: float | None, relative: float | None) -> "Tolerance":
        def exact(number: float | None, name: str) -> Fraction | None:
            return None if number is None else Fraction(repr(positive(number, name, or_zero=True)))

        return cls(exact(absolute, "tolerance"), exact(relative, "relative_tolerance"))

    @property
    def is_given(self) -> bool:
        return self.absolute is not None or self.relative is not None

    def is_met(self, regret: Bounded) -> bool:
        """Whether the regret is proved to be within a positive tolerance."""
        if self.absolute and regret.upper is not None and regret.upper <= self.absolute:
            return True
        if not self.relative or (bounds := regret.by_state()) is None:
            return False
        least_size = np.maximum(np.maximum(bounds.floor, -bounds.ceiling), 0)
        return not self._exceeded(bounds.most, least_size, bounds.scale)

    def is_missed(self, regret: Bounded) -> bool:
        """Whether the regret is proved to be past the tolerance, and above 0."""
        if regret.lower <= (self.absolute or 0):
            return False
        if not self.relative:
            return True
        if (bounds := regret.by_state()) is None:
            return False
        most_size = np.maximum(np.abs(bounds.floor), np.abs(bounds.ceiling))
        return self._exceeded(bounds.least, most_size, bounds.scale)

    def _exceeded(self, regrets: Array, sizes: Array, scale: int) -> bool:
        """Whether some regret is past both the amount and the share of its size."""
        amount = self.absolute or Fraction(0)
        share = self.relative or Fraction(0)
        past_amount = regrets * amount.denominator > amount.numerator * scale
        past_share = regrets * share.denominator > sizes * share.numerator
        return bool((past_amount & past_share).any())

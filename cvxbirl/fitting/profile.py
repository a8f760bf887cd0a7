"""The profile ℓ(u): the greatest log posterior over the weights, at each discount.

Its argument is u = -log(1 - γ), the log of the horizon, in which it is smoother than in γ.

Each value costs a fit, and most are wanted only to compare with a *bar*: the highest so far, or the
level at which an interval ends. Such a fit stops once it is plain how far from the bar it will be.
"""

from bisect import bisect
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from scipy.interpolate import CubicSpline

from cvxbirl.errors import SolverError
from cvxbirl.fitting.ascent import relative_tolerance, tempered
from cvxbirl.fitting.mode import task_for
from cvxbirl.fitting.routes import solve
from cvxbirl.fitting.task import Options, Task
from cvxbirl.likelihoods.base import Posterior
from cvxbirl.likelihoods.objectives import Differentiable
from cvxbirl.likelihoods.scores import Units
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.results.intervals import HIGHEST_DISCOUNT

GRID = (0, 0.25, 0.5, 0.7, 0.85, 0.93, 0.97, 0.99, 0.999, HIGHEST_DISCOUNT)  # searched first
ACCURACY = 1e-4  # in u; nearer discounts are not told apart
LEVEL_PROFILE = 1e-6  # a profile that rises by less than this, relatively, has no peak
NEGLIGIBLE_GAIN = 1e-5  # in ℓ; a peak that is so much higher lies 0.005 standard errors away
CLEAR = 0.1  # a rough value serves while its error is below this share of its distance from a bar
# A spline is believed about the peak once a neighbour's value is within SHOULDER of it. Until then,
# fits are made PROBE of the way to the higher neighbour.
SHOULDER = 0.5
PROBE = 0.1
END_ERROR = 1e-3  # in ℓ, at an end of the interval
# For a flawless expert ℓ is all but 0 on a plateau, which ends in cliffs. A value above CERTAIN is
# on it, and one below BELOW_PLATEAU is off it.
CERTAIN = -0.05
BELOW_PLATEAU = -2.0
# At a cliff a fit only halves the bracket. So the end is the bracket's outer side, once its width
# in u is below this, and below this share of the interval's length.
CLIFF_WIDTH = 0.02


@dataclass(frozen=True, eq=False)
class Best:
    """The best fit at one discount."""

    weights: Array
    actions: Array | None  # of its last plan, if the agent plans for Q*
    size: float  # the length of the weights, in their own scales
    value: float
    error: float  # how much higher the value may be
    is_rough: bool  # whether a bar cut the climb short
    by_unit: Array  # the log-probability of one copy of each of the `Units`
    copies: Array

    def serves(self, bar: float | None) -> bool:
        """Whether it is accurate enough to compare with this bar or, with none, for any use."""
        if not self.is_rough or self.value > CERTAIN:
            return True
        return bar is not None and self.error < CLEAR * abs(bar - self.value)


class Profile:
    """The best fit at each u that is asked for. The first starts from `start`."""

    def __init__(self, problem: Problem, posterior: Posterior, start: Array | None = None) -> None:
        self.problem = problem
        self.posterior = posterior
        self.start = start
        self.known: dict[float, Best] = {}
        self._task = lru_cache(maxsize=1)(partial(_task_at, problem, posterior))

    def at(self, u: float, bar: float | None = None) -> Best:
        """The fit at u. Given a bar, it is only as accurate as comparing with that needs."""
        for asked in (bar, None):
            if u not in self.known or not self.known[u].serves(bar):
                self.known[u] = self._fit(u, asked)
        return self.known[u]

    def peak(self) -> float:
        """The u of the best fit, or of the middle of a plateau.

        If the whole profile is level, it is that of the problem's own discount.
        """
        values = [self.at(log_horizon(GRID[0])).value]
        for discount in GRID[1:]:
            values.append(self.at(log_horizon(discount), _bar_under(max(values))).value)
        if np.ptp(values) <= LEVEL_PROFILE * (1 + abs(max(values))) or min(values) > CERTAIN:
            return log_horizon(min(self.problem.mdp.discount, HIGHEST_DISCOUNT))
        while True:
            best = max(self.known, key=lambda u: self.known[u].value)
            if self.at(best).value > CERTAIN:
                return self._middle_of_plateau(best)
            u = self._next_towards_peak(best)
            if u is None:
                return best
            self.at(u, _bar_under(self.known[best].value))

    def interval(self, best: float, drop: float) -> tuple[float, float]:
        """From the first u to the last at which the profile is within `drop` of its peak."""
        peak = self.at(best).value
        seen = sorted(self.known)
        above = [k for k, u in enumerate(seen) if self.at(u, peak - drop).value >= peak - drop]
        low = _End(self, peak, drop, seen[above[0]], seen[max(above[0] - 1, 0)])
        high = _End(self, peak, drop, seen[above[-1]], seen[min(above[-1] + 1, len(seen) - 1)])
        while unsettled := [end for end in (low, high) if end.is_open(high.inner - low.inner)]:
            max(unsettled, key=lambda end: end.width).narrow()
        return low.outer, high.outer

    def _next_towards_peak(self, best: float) -> float | None:
        """Where a spline through the fits around the best has its peak. None if that is no gain."""
        here = self.known[best]
        seen = sorted(self.known)
        top = seen.index(best)
        bracket = seen[max(top - 1, 0) : top + 2]
        around = seen[max(top - 2, 0) : top + 3]
        spline = CubicSpline(around, [self.known[u].value for u in around])
        turns = spline.derivative().roots(extrapolate=False)
        turns = turns[(bracket[0] < turns) & (turns < bracket[-1])]
        u = float(max([best, *turns], key=lambda u: float(spline(u))))
        if spline(u) - here.value <= NEGLIGIBLE_GAIN + here.error:
            rival = max(set(bracket) - {best}, key=lambda u: self.known[u].value)
            if here.value - self.known[rival].value < SHOULDER:
                return None
            u = best + PROBE * (rival - best)
        return u if np.abs(np.subtract(seen, u)).min() > ACCURACY else None

    def _middle_of_plateau(self, inside: float) -> float:
        """All its discounts fit as well, and the middle one is the least far from any."""
        ends = self.interval(inside, -BELOW_PLATEAU)
        middle = log_horizon(sum(map(discount_at, ends)) / 2)
        return middle if self.at(middle, BELOW_PLATEAU).value > CERTAIN else inside

    def _fit(self, u: float, bar: float | None) -> Best:
        task = self._task(u)
        planner = task.objective.planner
        if planner and self.known:
            planner.policy = self.known[min(self.known, key=lambda other: abs(other - u))].actions
        guess = self._guess(u)
        task = task.again(start=None if guess is None else task.space.from_user(guess), bar=bar)
        solution = solve(tempered(task))
        if not solution.converged and guess is not None:
            solution = solve(task.again(start=None))
        if not solution.converged or solution.point is None:
            raise SolverError(
                f"fit_discount: the fit at discount {discount_at(u)} did not converge. Rescale "
                "the features, or add a Gaussian prior."
            )
        value = solution.log_likelihood + task.prior.value(solution.weights)
        usual = relative_tolerance(task) * abs(value)
        rough = task.tolerance_beside_bar(value)
        units = Units.of(task.problem)
        return Best(
            weights=task.to_user(solution.weights),
            actions=planner.policy if planner else None,
            size=float(np.linalg.norm(solution.weights * task.space.spread)),
            value=value,
            error=max(solution.gap, usual, rough),
            is_rough=rough > usual + NEGLIGIBLE_GAIN,
            by_unit=units.totals(solution.point.by_trajectory),
            copies=units.copies,
        )

    def _guess(self, u: float) -> Array | None:
        """Weights between those of the fits on either side.

        Lengths are mixed harmonically, so weights on their way to infinity lend only a direction.
        """
        if u in self.known:
            return self.known[u].weights
        seen = sorted(other for other, fit in self.known.items() if fit.size)
        place = bisect(seen, u)
        sides = seen[max(place - 1, 0) : place + 1]
        if not sides:
            return self.start
        shares = [1 / abs(u - side) / self.known[side].size for side in sides]
        return np.average([self.known[side].weights for side in sides], 0, shares)


@dataclass(eq=False)
class _End:
    """One end of an interval, between a u that is inside it and one that is not.

    The two are the same once the end is found, or if it is the edge of the range.
    """

    profile: Profile
    peak: float
    drop: float
    inner: float
    outer: float
    interpolates: bool = True  # unless that has just failed to halve the miss

    @property
    def width(self) -> float:
        return abs(self.outer - self.inner)

    def is_open(self, length: float) -> bool:
        """Whether another fit is needed, for an interval that is known to be at least so long."""
        fall = self.profile.known[self.inner].value - self.profile.known[self.outer].value
        is_cliff = self.width <= CLIFF_WIDTH * min(length, 1) and fall > self.drop / 2
        return self.width > ACCURACY and not is_cliff

    def narrow(self) -> None:
        """Make one more fit: where `_miss` would be zero if it were linear, or else halfway."""
        inside = self._miss(self.inner)
        outside = self._miss(self.outer)
        interpolates = self.interpolates and self.profile.known[self.inner].value < CERTAIN
        share = inside / (inside - outside) if interpolates else 1 / 2
        u = self.inner + share * (self.outer - self.inner)
        floor = self.peak - self.drop
        fit = self.profile.at(u, floor)
        self.interpolates = not interpolates or abs(self._miss(u)) < min(-inside, outside) / 2
        allowed = min(END_ERROR + fit.error, CLEAR * self.drop)
        if fit.value >= floor - allowed:
            self.inner = u
        if fit.value <= floor + allowed:
            self.outer = u

    def _miss(self, u: float) -> float:
        """The root of the fall from the peak, less that of `drop`. On a parabola it is linear."""
        fall = self.peak - self.profile.known[u].value
        return float(np.sqrt(max(fall, 0)) - np.sqrt(self.drop))


def _task_at(problem: Problem, posterior: Posterior, u: float) -> Task[Differentiable]:
    return task_for(with_discount(problem, u), posterior, Options(errors=None, restarts=0))


def _bar_under(highest: float) -> float:
    """The bar for a rival to the highest value so far. Nothing can beat a plateau."""
    return highest if highest < CERTAIN else BELOW_PLATEAU


def with_discount(problem: Problem, u: float) -> Problem:
    """The problem at the discount of this log horizon."""
    return problem.replace(mdp=problem.mdp.replace(discount=discount_at(u)))


def log_horizon(discount: float) -> float:
    """u = -log(1 - γ)."""
    return float(-np.log1p(-discount))


def discount_at(u: float) -> float:
    """The inverse of `log_horizon`, rounded so that a discount comes back as it was typed."""
    return abs(round(float(np.expm1(-u)), 12))

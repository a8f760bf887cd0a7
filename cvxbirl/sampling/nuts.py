"""A stretch of one chain, by mici's No-U-Turn sampler.

A stretch depends on its arguments alone, and plans with no memory of another. So it gives the same
draws in whichever process it runs.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from mici.adapters import DualAveragingStepSizeAdapter
from mici.errors import HamiltonianDivergenceError, IntegratorError
from mici.integrators import LeapfrogIntegrator
from mici.states import ChainState
from mici.systems import EuclideanMetricSystem
from mici.transitions import MultinomialDynamicIntegrationTransition, riemannian_no_u_turn_criterion

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.threads import one_thread
from cvxbirl.optimise.target import FARTHEST
from cvxbirl.sampling.target import Evaluator, LogPosterior

CURVATURES = 10  # points of a warm-up stretch at which the Fisher information is worked out
# Dual averaging's γ. With Stan's 0.05, a short stretch swings widely and ends on too small a step.
STEADINESS = 0.2
STEEP = 3.0  # a kick that would change the momentum by this much more than is usual
CORNER = 6  # bounces in a row that a corner can take; after more, the trajectory has diverged
# From the foot of a cliff, half the trajectories are mirrored into it. A few in a row are chance.
FALSE_STARTS = 2
LONGEST_STEP = 3.0  # in standard deviations; on a level density, any step would be accepted


@dataclass(frozen=True, eq=False)
class Tuning:
    """What a warm-up learns."""

    axes: Array  # (K, F), along which the posterior is about a standard normal
    step: float  # of the leapfrog integrator, along them


@dataclass(frozen=True, eq=False)
class Stretch:
    """Consecutive draws of one chain, with what a warm-up needs of them."""

    weights: Array  # (n, K)
    slopes: Array  # (n, F), the log posterior's gradients along the axes
    steep: Array  # (n,), a mask of the draws at the foot of a cliff
    diverged: Array  # (n,)
    step: float
    fisher: Array  # (K, K), the mean over some draws of a warm-up
    evaluations: int


class _System(EuclideanMetricSystem):
    """A particle at start + axes·z, whose potential is minus the log posterior."""

    def __init__(self, target: LogPosterior, start: Array, axes: Array) -> None:
        super().__init__(lambda z: self._potential(z)[1], grad_neg_log_dens=self._potential)
        self.evaluate = Evaluator(target)
        self.start = start
        self.axes = axes
        self.boundary = target.boundary.seen_from(start, axes)
        self.spread = target.spread

    def h2_flow(self, state: ChainState, dt: float) -> None:
        """Drift at a constant momentum, but for reflections at the boundary."""
        moved = self.boundary.move(state.pos, dt * state.mom)
        if moved is None:
            raise IntegratorError("too many bounces")
        state.pos = moved[0]
        state.mom = moved[1] / dt

    def _potential(self, position: Array) -> tuple[Array, float]:
        """The potential's gradient and value, in the order that mici takes them."""
        weights = self.start + self.axes @ position
        if not np.abs(weights * self.spread).max() < FARTHEST:
            raise HamiltonianDivergenceError("the weights ran off")
        try:
            found = self.evaluate(weights)
        except SolverError as error:
            raise HamiltonianDivergenceError(str(error)) from None
        if found is None:  # the trajectory ends here, and that is no divergence
            raise IntegratorError("the density is zero")
        return -(found[1] @ self.axes), -found[0]


class _Leapfrog(LeapfrogIntegrator):
    """Leapfrog steps that bounce off cliffs.

    The likelihood is flat in the reward of a place that the expert never went to, until going
    there pays, and then it plunges. A kick from such a slope would fling the particle away. So
    where the slope is steep, the momentum is mirrored in it instead (Skilling 2012). A step is
    still reversible and keeps volume, so the draws stay exact.

    A state's `place` numbers it along its trajectory, and `steep_places` collects the steep ones.
    """

    def __init__(self, system: _System, step: float) -> None:
        super().__init__(system, step)
        self.steep_places: set[int] = set()

    def is_steep(self, state: ChainState) -> bool:
        """Whether a kick here would be far larger than is usual."""
        slope = self.system.dh1_dpos(state)
        step = self.step_size
        # A standard normal's slope is about the root of the dimension.
        return bool(step * (np.linalg.norm(slope) - 2 * np.sqrt(len(slope))) > STEEP)

    def _step(self, state: ChainState, time_step: float) -> None:
        self._kick(state, time_step, time_step > 0)
        self.system.h2_flow(state, time_step)
        self._kick(state, time_step, time_step < 0)
        state.place += state.dir
        if not np.isfinite(self.system.h(state)):
            raise HamiltonianDivergenceError("the step is too long for this place")

    def _kick(self, state: ChainState, time_step: float, mirrors: bool) -> None:
        """Half a kick. At a steep point, only the half that is later in time mirrors."""
        slope = self.system.dh1_dpos(state)
        if not self.is_steep(state):
            state.mom = state.mom - time_step / 2 * slope
            return
        self.steep_places.add(state.place)
        if mirrors:
            state.mom = state.mom - 2 * (slope @ state.mom) / (slope @ slope) * slope


class _Transition(MultinomialDynamicIntegrationTransition):
    """A trajectory that doubles until it turns back, or holds too many steep points in a row.

    The draws are exact only if a part of a trajectory stops it whichever point it grew from. So a
    corner is judged by the points between a part's two ends, and never counted from the start.
    """

    integrator: _Leapfrog

    def __init__(self, system: _System, integrator: _Leapfrog) -> None:
        super().__init__(system, integrator, max_delta_h=np.inf, termination_criterion=self._stops)
        self._cornered = False

    def sample(self, state: ChainState, rng: np.random.Generator) -> tuple[ChainState, Any]:
        """The next draw, and mici's statistics. Being cornered counts as a divergence."""
        self.integrator.steep_places.clear()
        self._cornered = False
        state, statistics = super().sample(state, rng)
        if self._cornered:
            statistics.update(diverging=True, accept_stat=0.0)
        return state, statistics

    def _stops(self, system: Any, first: ChainState, last: ChainState, momentum: Any) -> bool:
        """Whether the part of a trajectory between two states is cornered, or has turned back."""
        steep = self.integrator.steep_places
        if len(steep) > CORNER:
            in_a_row = 0
            for place in range(first.place, last.place + 1):
                in_a_row = in_a_row + 1 if place in steep else 0
                if in_a_row > CORNER:
                    self._cornered = True
                    return True
        return riemannian_no_u_turn_criterion(system, first, last, momentum)


@one_thread
@np.errstate(all="ignore")  # a trajectory that overflows counts as a divergence
def run_stretch(
    target: LogPosterior,
    start: Array,
    tuning: Tuning,
    count: int,
    seed: int,
    acceptance: float | None = None,
) -> Stretch:
    """`count` draws. Given an `acceptance`, it is a warm-up, which tunes the step towards it."""
    system = _System(target, start, tuning.axes)
    generator = np.random.default_rng(seed)
    integrator = _Leapfrog(system, tuning.step)
    nuts = _Transition(system, integrator)
    adapter = DualAveragingStepSizeAdapter(
        acceptance or 0, log_step_size_reg_coefficient=STEADINESS
    )
    # What `adapter.initialize` gives, but centred on the step that is already known.
    adaptation = {"iter": 0, "smoothed_log_step_size": 0.0, "adapt_stat_error": 0.0}
    adaptation["log_step_size_reg_target"] = np.log(tuning.step)
    state = ChainState(pos=np.zeros(tuning.axes.shape[1]), mom=None, dir=1, place=0)
    system.grad_neg_log_dens(state)
    positions = []
    slopes = []
    steep = []
    diverged = []
    failures = 0  # in a row
    for _ in range(count):
        state.mom = system.sample_momentum(state, generator)
        from_steep = integrator.is_steep(state)
        state, statistics = nuts.sample(state, generator)
        steep.append(integrator.is_steep(state))
        failures = failures + 1 if statistics["diverging"] else 0
        diverged.append(failures > (FALSE_STARTS if from_steep else 0))
        if acceptance:
            adapter.update(adaptation, state, statistics, nuts)
            integrator.step_size = min(integrator.step_size, LONGEST_STEP)
        positions.append(state.pos)
        slopes.append(-system.grad_neg_log_dens(state))
    weights = start + np.array(positions) @ tuning.axes.T
    fisher = np.zeros(0)
    if acceptance:
        adapter.finalize(adaptation, state, nuts, generator)
        typical = weights if all(steep) else weights[~np.array(steep)]
        fisher = _mean_fisher(system.evaluate, typical[:: -max(count // CURVATURES, 1)])
    return Stretch(
        weights,
        np.array(slopes),
        np.array(steep),
        np.array(diverged),
        min(integrator.step_size, LONGEST_STEP),
        fisher,
        system.evaluate.count,
    )


def _mean_fisher(evaluate: Evaluator, weights: Array) -> Array:
    """The mean Fisher information over some draws, (K, K)."""
    points = filter(None, map(evaluate.point, weights))
    return sum((point.curvature.dense for point in points), np.zeros(1)) / len(weights)

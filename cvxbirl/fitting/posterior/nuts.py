"""A stretch of one chain, by mici's No-U-Turn sampler.

A stretch depends on its arguments alone, and plans with no memory of another. So it gives the same
draws in whichever process it runs.
"""

from dataclasses import dataclass

import numpy as np
from mici.adapters import DualAveragingStepSizeAdapter
from mici.errors import HamiltonianDivergenceError, IntegratorError
from mici.integrators import LeapfrogIntegrator
from mici.states import ChainState
from mici.systems import EuclideanMetricSystem
from mici.transitions import MultinomialDynamicIntegrationTransition

from cvxbirl.errors import SolverError
from cvxbirl.fitting.posterior.target import Evaluator, LogPosterior
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.threads import one_thread
from cvxbirl.optimise.target import FARTHEST

CURVATURES = 10  # points of a warm-up stretch at which the Fisher information is worked out
# Dual averaging's γ. With Stan's 0.05, a short stretch swings widely and ends on too small a step.
STEADINESS = 0.2
LONGEST_STEP = 3.0  # in standard deviations; between walls alone, any step would be accepted


@dataclass(frozen=True, eq=False)
class Tuning:
    axes: Array  # (K, F), along which the posterior is about a standard normal
    step: float  # of the leapfrog integrator, along them


@dataclass(frozen=True, eq=False)
class Stretch:
    weights: Array  # (n, K)
    slopes: Array  # (n, F), the log posterior's gradients along the axes
    diverged: Array  # (n,)
    step: float
    fisher: Array  # (K, K), the mean over some draws of a warm-up
    evaluations: int


class _System(EuclideanMetricSystem):
    """A particle at start + axes·z, whose potential is minus the log posterior."""

    def __init__(self, target: LogPosterior, start: Array, axes: Array) -> None:
        super().__init__(lambda z: self._potential(z)[1], grad_neg_log_dens=self._potential)
        self.evaluate, self.start, self.axes = Evaluator(target), start, axes
        self.walls, self.spread = target.walls.seen_from(start, axes), target.spread

    def h2_flow(self, state: ChainState, dt: float) -> None:
        if (moved := self.walls.move(state.pos, dt * state.mom)) is None:
            raise IntegratorError("too many bounces")
        state.pos, state.mom = moved[0], moved[1] / dt

    def _potential(self, position: Array) -> tuple[Array, float]:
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
    system, generator = _System(target, start, tuning.axes), np.random.default_rng(seed)
    integrator = LeapfrogIntegrator(system, tuning.step)
    nuts = MultinomialDynamicIntegrationTransition(system, integrator)
    adapter = DualAveragingStepSizeAdapter(
        acceptance or 0, log_step_size_reg_coefficient=STEADINESS
    )
    # What `adapter.initialize` gives, but centred on the step that is already known.
    adaptation = {"iter": 0, "smoothed_log_step_size": 0.0, "adapt_stat_error": 0.0}
    adaptation["log_step_size_reg_target"] = np.log(tuning.step)
    state = ChainState(pos=np.zeros(tuning.axes.shape[1]), mom=None, dir=1)
    system.grad_neg_log_dens(state)
    positions, slopes, diverged = [], [], []
    for _ in range(count):
        state.mom = system.sample_momentum(state, generator)
        state, statistics = nuts.sample(state, generator)
        if acceptance:
            adapter.update(adaptation, state, statistics, nuts)
            integrator.step_size = min(integrator.step_size, LONGEST_STEP)
        positions.append(state.pos)
        slopes.append(-system.grad_neg_log_dens(state))
        diverged.append(statistics["diverging"])
    weights, fisher = start + np.array(positions) @ tuning.axes.T, np.zeros(0)
    if acceptance:
        adapter.finalize(adaptation, state, nuts, generator)
        fisher = _mean_fisher(system.evaluate, weights[:: -max(count // CURVATURES, 1)])
    return Stretch(
        weights,
        np.array(slopes),
        np.array(diverged),
        min(integrator.step_size, LONGEST_STEP),
        fisher,
        system.evaluate.count,
    )


def _mean_fisher(evaluate: Evaluator, weights: Array) -> Array:
    points = filter(None, map(evaluate.point, weights))
    return sum((point.curvature.dense for point in points), np.zeros(1)) / len(weights)

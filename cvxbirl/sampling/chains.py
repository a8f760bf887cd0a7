"""Several chains that warm up together, and draw until they can be trusted."""

import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from contextlib import suppress

import joblib
import numpy as np

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.workers import process_pool
from cvxbirl.sampling.metric import adapted_axes, axes_at_mode
from cvxbirl.sampling.nuts import Stretch, Tuning, run_stretch
from cvxbirl.sampling.target import Evaluator

WARM_UP = 15, 35, 75  # draws of each chain, before each change of the axes
SETTLING = 40  # further draws, which tune the step alone
STRETCH = 100  # draws of each chain between two reports of progress
WORTH_PROCESSES = 5.0  # seconds of work; starting them takes a second or two
SCATTERINGS = 200  # tries at finding a chain a start
SHRINK = 0.9  # each try is drawn this share as far from the mode as the last
MAX_DROP = 10.0  # for each free weight: how far a start's log posterior may lie below the mode's


class Chains:
    """The chains' positions and their shared tuning."""

    def __init__(
        self,
        evaluate: Evaluator,
        mode: Array,
        count: int,
        generator: np.random.Generator,
        workers: int | None,
        report: Callable[[str], None],
    ) -> None:
        self.target = evaluate.target
        self.generator = generator
        self.report = report
        self.workers = workers
        self.evaluations = 0
        self.seconds_a_draw = 0.0
        self.tuning, self.positions = _starts(evaluate, mode, count, generator)

    def warm_up(self, acceptance: float, draws: int) -> None:
        """Tune the axes and the step, before so many draws."""
        left = sum(WARM_UP) + SETTLING + draws
        for stage, count in enumerate((*WARM_UP, SETTLING)):
            self.report(f"Warming up: stage {stage + 1} of {len(WARM_UP) + 1}")
            stretches = self._advance(count, left, acceptance)
            axes = self.tuning.axes
            if stage < len(WARM_UP):
                axes = adapted_axes(self.target, axes, stretches)
            self.tuning = Tuning(axes, float(np.median([own.step for own in stretches])))
            left -= count

    def draw(self, count: int, thinning: int = 1, most_diverging: float = 1) -> tuple[Array, Array]:
        """(chains, count, K) weights, and a (chains, count * thinning) mask of the divergences.

        It stops early once more than this share of all the trajectories are sure to diverge.
        """
        weights = []
        diverged = []
        total = count * thinning
        for done in range(0, total, STRETCH):
            self.report(f"Drawing: {done:,} of {total:,} in each of {len(self.positions)} chains")
            stretches = self._advance(min(STRETCH, total - done), total - done)
            kept = slice((-1 - done) % thinning, None, thinning)
            weights.append(np.array([own.weights[kept] for own in stretches]))
            diverged.append([own.diverged for own in stretches])
            if np.hstack(diverged).sum() > most_diverging * total * len(stretches):
                break
        return np.concatenate(weights, axis=1), np.concatenate(diverged, axis=1)

    def _advance(self, count: int, left: int, acceptance: float | None = None) -> list[Stretch]:
        """`count` draws in each chain, of `left` that are still to come."""
        if self.workers is None and self.seconds_a_draw * left > WORTH_PROCESSES:
            self.workers = joblib.cpu_count()
        seeds = self.generator.integers(2**63, size=len(self.positions))
        begin = time.monotonic()
        pool = process_pool(min(self.workers or 1, len(seeds)))
        try:
            stretches: list[Stretch] = pool(
                joblib.delayed(run_stretch)(self.target, at, self.tuning, count, seed, acceptance)
                for at, seed in zip(self.positions, seeds)
            )
        except BrokenExecutor:
            raise SolverError(
                "A chain's process was killed, most likely for lack of memory. Use fewer `workers`."
            ) from None
        self.seconds_a_draw = (time.monotonic() - begin) / count
        self.positions = [own.weights[-1].copy() for own in stretches]
        self.evaluations += sum(own.evaluations for own in stretches)
        return stretches


def _starts(
    evaluate: Evaluator, mode: Array, count: int, generator: np.random.Generator
) -> tuple[Tuning, list[Array]]:
    """A first tuning, and starts that are scattered as the curvature at the mode suggests."""
    # The mode may lie a rounding error outside a curved constraint, so none is tested.
    point = evaluate.objective.at(mode)
    target = evaluate.target
    axes = axes_at_mode(target, mode, point)
    boundary = target.boundary.seen_from(mode, axes)
    size = axes.shape[1]
    lowest = point.value + target.prior.value(mode) - MAX_DROP * size

    def scattered() -> Array:
        for attempt in range(SCATTERINGS):
            moved = boundary.move(np.zeros(size), generator.normal(0, SHRINK**attempt, int(size)))
            if moved is None:
                continue
            start = mode + axes @ moved[0]
            with suppress(SolverError):
                found = evaluate(start)
                if found and found[0] > lowest:
                    return start
        raise SolverError(
            "No room to move was found beside the mode. If the prior's inequalities together hold "
            "some weights exactly, say so with Fixed or with ==. Otherwise loosen them."
        )

    return Tuning(axes, size**-0.25), [scattered() for _ in range(count)]

"""A proximal bundle method, for a function that is smooth in pieces.

A maximum often sits on a kink between pieces, where no one gradient vanishes. So the method keeps
the gradients of the pieces that it has just seen, and steps by the best of their mixtures. It stops
when even that promises no gain, which holds on a kink too.
"""

from dataclasses import dataclass
from typing import Generic

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.curvature import DenseCurvature, curvature_at
from cvxbirl.optimise.damping import STALL, SUFFICIENT, Damping
from cvxbirl.optimise.step import LocalModel, TrialStep
from cvxbirl.optimise.target import E, Iterate, Maximum, Target
from cvxbirl.optimise.trace import Trace

STALE = 0.02  # the curvature is kept until the moves, measured by it, add up to this share of f
MISLEADING = 100  # a trial that loses this many promised gains is too far off to learn from
CLOSE = 1e-3  # but one that loses less than this share of f never is
BISECTIONS = 20  # in search of a cliff's edge
LOCALITY = 0.1  # a piece's plane lies at least this share of the model's fall above f
# After a failed step that a new piece explains, the damping is multiplied by one of these.
SLIGHT_LOSS = 1.3  # if the step lost less than it promised to gain
HEAVY_LOSS = 2  # if it lost more
UNUSED = 1e-7  # a piece with a smaller share of the step is forgotten
RECENT = 2  # but so many of the latest pieces are kept anyway
SPARE_PIECES = 5  # kept beyond one for each weight
PIECES_BY_PRODUCTS = 4  # kept in all, when each costs a solve by conjugate gradients


def bundle(target: Target[E], start: Array, trace: Trace) -> Maximum[E] | None:
    """Climb until a step promises less than the tolerance. None if `start` is out of the domain."""
    pieces = _Bundle.at(target, start)
    damping = Damping(target.size)
    if pieces is None:
        return None
    trace.path.append(start)
    for _ in trace.allowance():
        if target.is_far_enough(pieces.here.weights):
            return Maximum(pieces.here, 0, True)
        model = pieces.model()
        cuts = len(target.cuts)
        tolerance = target.tolerance(pieces.here.value)
        step = damping.propose(model, tolerance)
        trace.tick(pieces.here.value, step.gain)
        if step.gain <= tolerance:
            gap = damping.final_gap(model, step)
            return Maximum(pieces.here, gap, gap <= STALL * tolerance)
        pieces.forget_unused(step)
        trial = target.after(pieces.here, step.move)
        rise = trial.value - pieces.here.value if trial else -np.inf
        # All pieces meet at zero, and a step that is not taken on trust may never leave it.
        if trial and (rise > SUFFICIENT * step.gain or not pieces.here.x.any()):
            damping.succeeded(model, step, rise, tolerance)
            del model  # and with it the factors of the point left behind
            pieces.move_to(trial, step)
            trace.path.append(trial.weights)
            continue
        near = _near_loss(target, pieces.here, step, trial)
        if near and pieces.learns_from(near, step):
            damping.value *= SLIGHT_LOSS if rise > -step.gain else HEAVY_LOSS
        elif len(target.cuts) == cuts:
            damping.failed(model, step)
    return Maximum(pieces.here, step.gain, False)


def _near_loss(
    target: Target[E], here: Iterate[E], step: TrialStep, trial: Iterate[E] | None
) -> Iterate[E] | None:
    """A failed trial that is close enough to learn from, if there is one.

    If a step that promises next to nothing loses much, it has gone over a cliff, and the piece
    that matters lies just past the edge.
    """
    at_a_cliff = step.gain < STALL * target.tolerance(here.value)
    move = step.move
    most = max(MISLEADING * step.gain, CLOSE * abs(here.value))
    near = 0.0
    far = 1.0
    for _ in range(BISECTIONS if at_a_cliff else 0):
        if trial is None or here.value - trial.value < most:
            break
        middle = target.after(here, (near + far) / 2 * move)
        if middle and middle.value < here.value:
            far = (near + far) / 2
            trial = middle
        else:
            near = (near + far) / 2
    return trial if trial and here.value - trial.value < most else None


@dataclass(frozen=True, eq=False)
class _Piece:
    """What one evaluation showed of the piece that it lay in."""

    x: Array
    value: float
    gradient: Array


class _Bundle(Generic[E]):
    """The current iterate, and the other pieces seen near it."""

    def __init__(self, target: Target[E], here: Iterate[E]) -> None:
        self.target = target
        self.here = here
        self.curvature = curvature_at(target, here.point)
        self.travelled = 0.0
        self.own = self._piece(here)
        self.others = list[_Piece]()

    @classmethod
    def at(cls, target: Target[E], start: Array) -> "_Bundle[E] | None":
        """The bundle at a start, or None if that is out of the domain."""
        here = target.at(start)
        return cls(target, here) if here else None

    def model(self) -> LocalModel:
        """The local model, with a plane for each piece."""
        planes = [(self.own.gradient, 0.0), *map(self._plane, self.others)]
        slopes, offsets = map(np.array, zip(*planes))
        return LocalModel(self.target, self.here, self.curvature, slopes, offsets)

    def forget_unused(self, step: TrialStep) -> None:
        """Drop the pieces that did not hold this step back, and the oldest of too many."""
        used = step.shares[1:] > UNUSED
        used[-RECENT:] = True
        most = len(step.move) + SPARE_PIECES if self.target.dense else PIECES_BY_PRODUCTS
        self.others = [piece for piece, keep in zip(self.others, used) if keep][-most:]

    def move_to(self, there: Iterate[E], step: TrialStep) -> None:
        """Accept a step. The piece left behind is kept, and the curvature is renewed if stale."""
        before = self.own
        curvature = self.curvature
        self.here = there
        if before.x.any():
            self.others.append(before)
        fall = max(float(step.move @ (curvature @ step.move)), 0)
        self.travelled += np.sqrt(fall / abs(before.value)) if before.value else np.inf
        if isinstance(curvature, DenseCurvature) and self.travelled < STALE:
            # A piece's own curvature is the same so close by, but kinks between can blunt it.
            self.own = self._piece(there)
            self.curvature = curvature.flattened(step.move, before.gradient - self.own.gradient)
        else:
            del curvature
            self.curvature = curvature_at(self.target, there.point)
            self.travelled = 0.0
            self.own = self._piece(there)

    def learns_from(self, trial: Iterate[E], step: TrialStep) -> bool:
        """Keep a failed trial's piece, and say whether it would have halved the promise."""
        self.others.append(self._piece(trial))
        slope, offset = self._plane(self.others[-1])
        promise = offset + float(step.move @ (slope - self.curvature @ step.move / 2))
        return promise < step.gain / 2

    def _piece(self, at: Iterate[E]) -> _Piece:
        return _Piece(at.x, at.value, self.target.gradient(at))

    def _plane(self, piece: _Piece) -> tuple[Array, float]:
        """A piece continued to here along the curvature: its slope, and how far it is from f."""
        way = self.here.x - piece.x
        fall = self.curvature @ way
        absolute = self.target.density.absolute / self.target.spread
        excess = piece.value + way @ (piece.gradient - fall / 2) - self.here.value
        excess += absolute @ (np.abs(piece.x) - np.abs(self.here.x))
        return piece.gradient - fall, max(abs(excess), LOCALITY * (way @ fall) / 2)

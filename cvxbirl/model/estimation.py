"""The record that a model's probabilities were estimated from a log, and how.

It belongs to the `MDP`, since it is a fact about the transitions: whatever is given only the model
can read it, and a problem that takes another model cannot keep it by mistake. A model that is
derived from an estimate (another discount, a closure, a horizon) is still an estimate, and its
record says where in it each estimated probability went. One with other transitions is not.

To make an estimate, write an `Estimator`, as `estimate.LogEstimator` is. Then

    outcomes = estimator(log)
    estimation = Estimation.of(log, estimator, outcomes, unseen)
    mdp = MDP(outcomes.transitions, ..., counts=True, estimation=estimation)

and every error, interval and test allows for its `Noise`. To use one:

- `mdp.estimation.counts` are the (S*A, S) observed steps, or None, and `why_no_counts` says why.
- `estimate.estimated_without(mdp, names)` is the model from fewer trajectories, however it was
  built. It needs `mdp.estimation.can_be_repeated`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.noise import Noise, Outcomes
from cvxbirl.model.notes import NoteKind
from cvxbirl.numerics.arrays import NONE, Array, Sparse, incidence

if TYPE_CHECKING:
    from cvxbirl.model.demonstrations import Demonstrations

UNSEEN = ("open", "closed")
# The notes that describe an estimate, and so leave a problem with it.
NOTES_ON_ESTIMATE = (
    NoteKind.ESTIMATED,
    NoteKind.LAWS,
    NoteKind.POOLS,
    NoteKind.CUT_SHORT,
    NoteKind.UNSEEN_CLOSED,
)


class Estimator(Protocol):
    """A way from a log to transitions, with the states and the available pairs already settled.

    It can be pickled. To be kept in a problem folder, it is listed in `ESTIMATORS` of
    files/estimation.py.
    """

    kind: ClassVar[str]  # its name in a stored file

    def __call__(self, log: Demonstrations) -> Outcomes:
        """The estimate from any log, which may be a part of the first or have other weights.

        Whatever the data chose (pools, strengths, parents) is chosen again from this log alone.
        Every available pair gets outcomes, seen or not.
        """

    def arrays(self) -> dict[str, Array]:
        """Its fields, as arrays of numbers or text. `from_arrays` reads them."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self: ...


@dataclass(frozen=True, eq=False)
class Source:
    """One estimate, in its own states. One that was stored without its log has no estimator."""

    noise: Noise
    steps: Sparse  # (S*A, S): how often the log shows each
    log: Demonstrations | None = None
    estimator: Estimator | None = None


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the entries of an estimate lie in a model. An entry may lie in several places.

    Attributes:
        entry: for each place, the entry of the source's `Noise`.
        pair: its row in the model, which may since have been closed.
        successor: its column.
        prefix: what the model's trajectories have before their names in the source's log.
    """

    source: Source
    entry: Array
    pair: Array
    successor: Array
    prefix: str = ""

    @classmethod
    def at_home(cls, source: Source) -> Placement:
        """In the model that was estimated."""
        noise = source.noise
        return cls(source, np.arange(len(noise.pair)), noise.pair, noise.successor)


@dataclass(frozen=True)
class Estimation:
    """How a model was estimated.

    Attributes:
        unseen: what became of the actions that the log never shows in a state. "closed": they are
            unavailable, so the log itself settled what is on offer. "open": they are available,
            with pooled outcomes. None: there were none to decide about.
        placements: of each estimate that the model is built from.
        is_plain: whether the model has the states and moves of its one estimate.
        is_forgetful: whether some estimate was stored without its source, and so counts as exact.
    """

    unseen: str | None = None
    placements: tuple[Placement, ...] = field(default=(), compare=False, repr=False)
    is_plain: bool = field(default=False, compare=False, repr=False)
    is_forgetful: bool = field(default=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.unseen not in (*UNSEEN, None):
            raise InputError(f'estimation: unseen must be "open" or "closed", not {self.unseen!r}.')

    @classmethod
    def of(
        cls, log: Demonstrations, estimator: Estimator, outcomes: Outcomes, unseen: str | None
    ) -> Estimation:
        """The record of the outcomes that this estimator gave for this log."""
        source = Source(
            Noise.of(outcomes, log), observed_steps(log, outcomes.shape), log, estimator
        )
        return cls(unseen, (Placement.at_home(source),), is_plain=True, is_forgetful=False)

    @property
    def counts(self) -> Sparse | None:
        """(S*A, S): how often each step was observed, if the model is the estimate itself."""
        return self.placements[0].source.steps if self.is_plain else None

    @property
    def why_no_counts(self) -> str:
        """The reason that `counts` is None, and the remedy."""
        if self.is_forgetful:
            return "It was stored without the steps that it was estimated from. Estimate it again."
        return (
            "It was built from an estimate by a horizon, a history, a stack or a closure, so its "
            "moves are not those that were counted. Use the estimate itself."
        )

    @property
    def can_be_repeated(self) -> bool:
        """Whether it holds the log and the estimator of each estimate."""
        has_all = all(place.source.estimator is not None for place in self.placements)
        return has_all and not self.is_forgetful

    @property
    def noises(self) -> dict[str, Noise]:
        """Those of its distinct estimates, which are independent, by name."""
        return {place.source.noise.name: place.source.noise for place in self.placements}

    def carried(
        self,
        old_pairs: Array,
        new_pairs: Array,
        follow: Callable[[Array, Array], Array],
        prefix: str = "",
    ) -> Estimation:
        """The record of a model whose rows are copies of this one's.

        Args:
            old_pairs: the rows that are copied.
            new_pairs: the row that each becomes.
            follow: from new pairs and their old successors to the new successors.
            prefix: what the new model puts before the names of trajectories.
        """
        placements = []
        for place in self.placements:
            height = max(place.pair.max(initial=0), old_pairs.max(initial=0)) + 1
            count = len(place.pair)
            copies = incidence(place.pair, np.arange(count), (height, count))[old_pairs].tocoo()
            pair = new_pairs[copies.row]
            successor = follow(pair, place.successor[copies.col])
            entry = place.entry[copies.col]
            placements.append(
                Placement(place.source, entry, pair, successor, prefix + place.prefix)
            )
        return replace(self, placements=tuple(placements), is_plain=False)

    def record(self) -> dict[str, str]:
        """Its words, for a stored file. `from_record` reads them."""
        return {} if self.unseen is None else {"unseen": self.unseen}

    @classmethod
    def from_record(cls, record: Any) -> Estimation:
        """The estimation that `record` wrote, without its sources. Anything else is refused."""
        if not isinstance(record, Mapping) or set(record) - {"unseen"}:
            raise InputError(
                f'estimation is {record!r}. Write it like estimation = {{ unseen = "open" }}, or '
                "leave it out if the probabilities are known."
            )
        return cls(**record)


def observed_steps(log: Demonstrations, shape: tuple[int, int]) -> Sparse:
    """(S*A, S): how often the log shows each pair leading to each state."""
    seen = log.next_state != NONE
    pairs = log.state * (shape[0] // shape[1]) + log.action
    return sp.csr_array((log.copies[seen], (pairs[seen], log.next_state[seen])), shape=shape)


def combined(parts: Iterable[Estimation | None]) -> Estimation | None:
    """The record of a model, from those of its parts, each `carried` into it or None if given.

    The whole is an estimate if any part is, and has closed pairs if any part has.
    """
    records = [part for part in parts if part is not None]
    if not records:
        return None
    decisions = {record.unseen for record in records}
    return Estimation(
        next((each for each in ("closed", "open") if each in decisions), None),
        tuple(place for record in records for place in record.placements),
        is_forgetful=any(record.is_forgetful for record in records),
    )


def share_estimates(one: Estimation | None, other: Estimation | None) -> bool:
    """Whether two models are built from the same estimates."""
    if one is None or other is None or one is other:
        return one is other
    return one == other and one.noises.keys() == other.noises.keys()

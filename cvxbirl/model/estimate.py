"""A model estimated from a log of trajectories alone.

An action that was never chosen in a state is evidence against it, and closing it there throws that
evidence away. So which pairs are available is never guessed, and `pools` estimates the outcomes.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import scipy.sparse as sp

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model.avoidance import shared_lean
from cvxbirl.model.checks import indices
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.estimation import UNSEEN, Estimation, Estimator, Source, observed_steps
from cvxbirl.model.labels import as_labels, choice, listing
from cvxbirl.model.mdp import MDP, check_size
from cvxbirl.model.noise import Factor, Outcomes
from cvxbirl.model.notes import Note, NoteKind
from cvxbirl.model.pools import OFF_GRID, THIN, shrunk_table
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import NONE, Array, Sparse, entry_rows, first, incidence, scaled_rows

NOTED_ACTIONS = 12  # the most actions whose pools the note lists
POOLS_IN_SHORT = "Each action's outcomes are shrunk toward a pool, which the full notes name."
SEEN_ONLY = Note(
    "Actions that the log does not show in a state are closed there.", NoteKind.UNSEEN_CLOSED
)


@needs_memory("estimating the model", "states or actions")
def estimate(
    demos: Demonstrations,
    discount: float,
    terminal: Any = (),
    states: Sequence[Any] | None = None,
    actions: Sequence[Any] | None = None,
    unseen: str | None = None,
    *,
    endless: str | None = None,
) -> Problem:
    """Estimate the transitions from the demonstrations.

    Each pair's observed outcomes are shrunk toward a distribution pooled over similar pairs, as
    far as that predicts left-out steps better.

    Args:
        demos: the log.
        discount: from 0 to 1.
        terminal: indices of the states where an episode ends.
        states: labels, in the states' natural order if they have one.
        actions: labels.
        unseen: whether an action that was never chosen in a state is "open" (available) or
            "closed" there. Needed if some visited state lacks some action.
        endless: at discount 1, whether never ending is "allowed" or "forbidden"; see `MDP`.

    Returns:
        A problem with a weight for each state. Its `notes` weigh the evidence and name the pools,
        and its `estimation` records what became of the unseen pairs.
    """
    demos = demos if isinstance(demos, Demonstrations) else Demonstrations(demos)
    last_state = int(max(demos.state.max(), demos.next_state.max()))
    n_states = last_state + 1 if states is None else len(states)
    n_actions = int(demos.action.max()) + 1 if actions is None else len(actions)
    check_size(n_states, n_actions)
    indices([last_state], n_states, "demonstrations, state")
    indices(demos.action, n_actions, "demonstrations, action")
    labels = as_labels(states, n_states, "states")
    terminal = indices(list(terminal), n_states, "terminal")
    return estimate_problem(
        demos,
        discount,
        labels,
        as_labels(actions, n_actions, "actions"),
        terminal=terminal,
        unseen=unseen,
        coordinates=ranks(labels, terminal),
        endless=endless,
    )


def estimate_problem(
    demos: Demonstrations,
    discount: float,
    states: Sequence[str],
    actions: Sequence[str],
    *,
    terminal: Array | Sequence[int] = (),
    unseen: str | None = None,
    available: Array | None = None,
    coordinates: Array | None = None,
    successors: Sparse | None = None,
    stops_are_cuts: bool = False,
    endless: str | None = None,
) -> Problem:
    """`estimate`, for a builder that has checked its indices and knows more about the states.

    Args:
        available: (S, A) mask of the pairs known to be on offer, beside those that were chosen.
            It settles `unseen`, unless that is "closed".
        coordinates: (S, D) whole numbers from 0, which place each state on a grid; increments
            are taken in each coordinate. A state with no place has OFF_GRID in all of them.
        successors: (S*A, S), positive at the only moves that are possible beside those seen.
        stops_are_cuts: `terminal` is known to be complete, so a trajectory that stops elsewhere
            was only cut short.
    """
    ends = np.isin(np.arange(len(states)), terminal)
    log = Observations(demos, states, actions, ends, unseen)
    offered = log.available(available, stops_are_cuts)
    live = ends | offered.any(axis=1)
    estimator = LogEstimator(offered, live, tuple(_grids(coordinates, ends)), successors)
    outcomes, pools = estimator.with_pools(demos)
    mdp = log.model(offered, estimator, outcomes, discount, endless)
    return Problem(mdp, demos, notes=log.notes(offered, [_pools_note(pools, actions)]))


def _pools_note(pools: dict[int, str], actions: Sequence[str]) -> Note:
    described = [f'"{actions[action]}": {pool}' for action, pool in pools.items()]
    if len(described) > NOTED_ACTIONS:
        described[NOTED_ACTIONS:] = [f"and so on for {len(pools) - NOTED_ACTIONS} more"]
    shrinkage = f"Each action's outcomes are shrunk toward a pool. {'; '.join(described)}."
    return Note(shrinkage, NoteKind.POOLS, POOLS_IN_SHORT)


@dataclass(frozen=True, eq=False)
class LogEstimator:
    """The `Estimator` of a log: one table, with a row for each pair.

    Attributes:
        offered: (S, A) mask of the available pairs.
        live: (S,) mask of the states that can be entered.
        grids: (S, D) coordinates, one array for each way to order the states.
        successors: (S*A, S), positive at the only moves that are possible beside those seen.
    """

    kind: ClassVar[str] = "log"
    offered: Array
    live: Array
    grids: tuple[Array, ...]
    successors: Sparse | None

    def __call__(self, log: Demonstrations) -> Outcomes:
        return self.with_pools(log)[0]

    def with_pools(self, log: Demonstrations) -> tuple[Outcomes, dict[int, str]]:
        """The estimate, and each action's pool in words."""
        shape = self.offered.size, len(self.live)
        moves = observed_steps(log, shape)
        table, pools = shrunk_table(moves, self.offered, self.live, self.grids)
        outcomes = table.probabilities
        if self.successors is not None:
            outcomes = _within(outcomes, self.successors + moves, self.live)
        pair = entry_rows(outcomes)
        seen = table.cells(log.state * self.offered.shape[1] + log.action, log.next_state)
        factor = Factor(table, seen, table.cells(pair, outcomes.indices))
        lean = shared_lean(outcomes, moves, table.strength)
        return Outcomes(shape, pair, outcomes.indices, outcomes.data, [factor], [lean]), pools

    def arrays(self) -> dict[str, Array]:
        arrays = {"offered": self.offered, "live": self.live, "grids": np.array(self.grids, int)}
        if self.successors is not None:
            arrays["successors"] = np.array(self.successors.nonzero())
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "LogEstimator":
        offered = arrays["offered"]
        successors = None
        if "successors" in arrays:
            pairs, states = arrays["successors"]
            successors = incidence(pairs, states, (offered.size, len(offered)))
        return cls(offered, arrays["live"], tuple(arrays["grids"]), successors)


def estimated_without(mdp: MDP, names: Collection[str]) -> MDP:
    """The model as it would be if the trajectories of these names had not been in its log.

    It has the same states and available pairs, and may rule out a step of those trajectories. A
    model that was built from an estimate gains no move that it lacks, and does not keep the new
    estimate's noise.
    """
    estimation = mdp.estimation
    if estimation is None or not estimation.can_be_repeated:
        raise InputError("The model does not hold the log that it was estimated from.")
    left_out = set(names)

    def again(source: Source, prefix: str) -> tuple[Demonstrations, Outcomes]:
        assert source.log is not None and source.estimator is not None
        kept = np.array([prefix + name not in left_out for name in source.log.names])
        if (source.log.next_state[kept[source.log.trajectory]] == NONE).all():
            raise InputError("No step is left to estimate the model from. Leave out fewer.")
        log = source.log.select(kept)
        return log, source.estimator(log)

    if estimation.is_plain:
        source = estimation.placements[0].source
        assert source.estimator is not None
        log, outcomes = again(source, "")
        record = Estimation.of(log, source.estimator, outcomes, estimation.unseen)
        offered = scaled_rows(outcomes.transitions, mdp.available.ravel())
        return mdp.derived(offered, estimation=record)
    estimated = sp.csr_array(mdp.given.shape)
    for place in estimation.placements:
        noise = place.source.noise
        moves = noise.pair, noise.successor
        before = sp.csr_array((noise.probability, moves), shape=place.source.steps.shape)[moves]
        after = again(place.source, place.prefix)[1].transitions[moves]
        chances = noise.probability * after / np.where(before > 0, before, 1)
        entries = chances[place.entry], (place.pair, place.successor)
        estimated = estimated + sp.csr_array(entries, shape=mdp.given.shape)
    estimated = sp.csr_array(estimated * mdp.given.sign())
    as_before = scaled_rows(mdp.given, estimated.sum(axis=1) == 0)
    return mdp.derived(estimated + as_before, estimation=Estimation(estimation.unseen))


def ranks(states: Sequence[str], terminal: Array) -> Array:
    """One coordinate, (S, 1): by value if the states that go on are numbers, else as listed."""
    values = pd.to_numeric(pd.Series(states), errors="coerce").to_numpy(float)
    if np.isnan(np.delete(values, terminal)).any():
        return np.arange(len(states))[:, None]
    return np.argsort(np.argsort(values, kind="stable"))[:, None]


class Observations:
    """What the demonstrations show of each pair, and what every estimate makes of that."""

    def __init__(
        self,
        demos: Demonstrations,
        states: Sequence[str],
        actions: Sequence[str],
        ends: Array,
        unseen: str | None,
    ) -> None:
        self.demos = demos
        self.unseen = None if unseen is None else choice(unseen, UNSEEN, "value of unseen")
        self.states = states
        self.actions = actions
        self.ends = ends
        n_pairs = len(states) * len(actions)
        pairs = demos.state * len(actions) + demos.action
        seen = demos.next_state != NONE
        if not seen.any():
            raise InputError(
                "demonstrations: too few consecutive steps to estimate a model. Number the steps "
                "of a trajectory 0, 1, 2, ... and end it with the state where it stopped."
            )
        self.moves = observed_steps(demos, (n_pairs, len(states)))
        self.chosen = np.bincount(pairs, minlength=n_pairs).reshape(len(states), -1) > 0
        self.acted = self.chosen.any(axis=1)
        self.stops = (self.moves.sum(axis=0) > 0) & ~self.acted & ~ends

    def available(self, known: Array | None, stops_are_cuts: bool) -> Array:
        """The (S, A) mask of available pairs. Refuses a log that leaves it in doubt."""
        unseen = self.unseen
        possible = np.ones_like(self.chosen) if known is None else known | self.chosen
        if known is None and unseen != "open" and not stops_are_cuts:
            self._refuse_stops(self.stops, 'pass unseen="open" (--unseen open)')
        self._refuse_stops(self.stops & ~possible.any(axis=1), "give its actions their features")
        if known is None and unseen is None:
            self._refuse_doubt(~self.chosen & ((self.acted | self.stops) & ~self.ends)[:, None])
        if unseen == "closed":
            possible = self.chosen | (possible & self.stops[:, None])
        return possible & ~self.ends[:, None]

    def model(
        self,
        offered: Array,
        estimator: Estimator,
        outcomes: Outcomes,
        discount: float,
        endless: str | None,
    ) -> MDP:
        """The model of the outcomes that this estimator gave for the available pairs."""
        return MDP(
            outcomes.transitions,
            discount,
            terminal=~offered.any(axis=1),
            states=self.states,
            actions=self.actions,
            counts=True,
            endless=endless,
            estimation=Estimation.of(
                self.demos, estimator, outcomes, self._fate_of_unseen(offered)
            ),
        )

    def _fate_of_unseen(self, offered: Array) -> str | None:
        """`Estimation.unseen`, given the mask of available pairs."""
        if self.unseen == "closed" and not offered[self.acted].all():
            return "closed"
        return "open" if (offered & ~self.chosen).any() else None

    def notes(self, offered: Array, on_method: list[Note]) -> list[Note]:
        """The evidence for the estimate, the estimator's notes, and trajectories cut short."""
        support = self.moves.sum(axis=1)[offered.ravel()]
        evidence = (
            f"The model is estimated from {support.sum():.12g} observed steps. Of its "
            f"{len(support)} state-action pairs, {(support < THIN).sum()} rest on fewer than "
            f"{THIN} observations and {(support == 0).sum()} on none. "
            f"Unavailable pairs: {(~offered[~self.ends]).sum()}."
        )
        notes = [Note(evidence, NoteKind.ESTIMATED), *on_method]
        if self.stops.any():
            cut_short = (
                f"Trajectories stop in state {self._listing(self.stops)}, where no action is ever "
                "taken. They are read as cut short. If episodes end there, list it in `terminal`."
            )
            notes.append(Note(cut_short, NoteKind.CUT_SHORT))
        if self._fate_of_unseen(offered) == "closed":
            notes.append(SEEN_ONLY)
        return notes

    def _refuse_stops(self, stops: Array, remedy: str) -> None:
        """Refuse these states, which may be terminal or only where a record was cut short."""
        if stops.any():
            raise InputError(
                f"demonstrations: trajectories stop in state {self._listing(stops)}, where no "
                "action is ever taken. If episodes end there, list it in `terminal`; if the "
                f"record was only cut short, {remedy} or delete that last row."
            )

    def _refuse_doubt(self, lacking: Array) -> None:
        """Refuse these pairs, which may be unavailable or only never chosen."""
        if lacking.any():
            state, action = divmod(first(lacking), len(self.actions))
            raise InputError(
                f'demonstrations: action "{self.actions[action]}" is never chosen in state '
                f'"{self.states[state]}" (such pairs in all: {lacking.sum()}), and a log cannot '
                'show whether it was on offer. Pass unseen="open" (--unseen open) if every '
                'action is always available, or unseen="closed" (--unseen closed) if only those '
                "seen are. Or give a features table with a row for each available pair."
            )

    def _listing(self, states: Array) -> str:
        return listing([self.states[state] for state in np.flatnonzero(states).tolist()])


def _grids(coordinates: Array | None, ends: Array) -> list[Array]:
    """A terminal state may lie outside the order (a breakdown) or in it (a corridor's end)."""
    if coordinates is None:
        return []
    grids = [np.where(ends[:, None], OFF_GRID, coordinates)]
    if (grids[0] != coordinates).any():
        grids.append(coordinates)
    return [grid for grid in grids if (grid != OFF_GRID).any()]


def _within(outcomes: Sparse, successors: Sparse, live: Array) -> Sparse:
    """The possible outcomes alone. A pair that is left with none takes them as equally likely."""
    possible = sp.csr_array(successors.sign() @ sp.diags_array(1.0 * live))
    kept = sp.csr_array(outcomes * possible)
    emptied = (outcomes.sum(axis=1) > 0) & (kept.sum(axis=1) == 0)
    return kept + scaled_rows(possible, emptied)

"""A model estimated from a panel: the `Estimator` that joins its columns' laws, and its notes.

The states are the cells of a grid. If some choice is final, one terminal state follows them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.estimate import NOTED_ACTIONS, Observations
from cvxbirl.model.labels import listing
from cvxbirl.model.laws import MAX_MOVES, Law, Product, estimate_law, product
from cvxbirl.model.mdp import MDP
from cvxbirl.model.noise import Factor, Outcomes
from cvxbirl.model.notes import Note, NoteKind
from cvxbirl.model.parents import Moves, Parents, choose_parents, variable_names
from cvxbirl.model.shifts import overlooked_shift
from cvxbirl.numerics.arrays import NONE, Array

SEEN_FLOOR = 1e-12  # is added to each move that was seen, since a sample of outcomes may lack it
POOLS_IN_SHORT = "Each column's law is shrunk toward a pool, which the full notes name."
SAMPLED = Note(
    f"Together the columns' laws allow more than {MAX_MOVES:,} moves, so each pair keeps an evenly "
    "spread sample of its outcomes. To keep them all, use fewer bins.",
    NoteKind.LAWS,
)


def estimate_panel(
    demos: Demonstrations,
    discount: float,
    states: Sequence[str],
    actions: Sequence[str],
    *,
    grid: Mapping[str, int],
    parents: tuple[Parents | None, ...],
    final: Array,
    unseen: str | None,
    available: Array | None,
    endless: str | None,
) -> tuple[MDP, list[Note]]:
    """The model and its notes. `grid` has each column's number of levels."""
    shape = tuple(grid.values())
    log = Observations(demos, states, actions, np.arange(len(states)) >= math.prod(shape), unseen)
    offered = log.available(available, stops_are_cuts=True)
    estimator = PanelEstimator(offered, final, tuple(grid), shape, parents)
    outcomes, on_laws = estimator.with_notes(demos, actions)
    return log.model(offered, estimator, outcomes, discount, endless), log.notes(offered, on_laws)


@dataclass(frozen=True, eq=False)
class PanelEstimator:
    """The `Estimator` of a panel: a table for each column of the state.

    Attributes:
        offered: (S, A) mask of the available pairs.
        final: (A,) mask of the choices that always end an episode. No other does.
        columns: the names of the state's columns.
        shape: the number of levels of each.
        parents: of each, or None where the log chooses them.
    """

    kind: ClassVar[str] = "panel"
    offered: Array
    final: Array
    columns: tuple[str, ...]
    shape: tuple[int, ...]
    parents: tuple[Parents | None, ...]

    def __call__(self, log: Demonstrations) -> Outcomes:
        return self.with_notes(log, [""] * len(self.final))[0]

    def with_notes(
        self, log: Demonstrations, actions: Sequence[str]
    ) -> tuple[Outcomes, list[Note]]:
        """The estimate, and the notes on how it was made. `actions` are their labels."""
        moves, move = Moves.of(log, self.shape)
        chosen = choose_parents(moves, self.parents, np.flatnonzero(~self.final))
        sizes = (*self.shape, len(self.final), *self.shape)
        laws = [estimate_law(moves, column, own, sizes) for column, own in enumerate(chosen)]
        pairs = np.flatnonzero(self.offered & ~self.final)
        made = product(laws, *np.divmod(pairs, len(self.final)))
        kept = self.offered.sum(axis=1)[made.successor] > 0  # nothing enters a closed state
        pair = pairs[made.pair[kept]]
        others = self._other_entries(log, made, np.setdiff1d(pairs, pair), move != NONE)
        factors = []
        shifts = []
        for column, (law, cells) in enumerate(zip(laws, made.cells)):
            if not law.is_certain:
                seen = law.table.cells(law.rows(moves.variable), moves.following(column))
                used = np.append(cells[kept], np.full(len(others[0]), NONE))
                factors.append(Factor(law.table, np.append(seen, NONE)[move], used))
                if self.parents[column] is None and moves.choice not in law.parents:
                    shift = overlooked_shift(
                        law, moves, column, cells[kept], pair % len(self.final)
                    )
                    shifts.extend([shift] if shift else [])
        own = pair, made.successor[kept], made.chance[kept]
        pair, successor, chance = map(np.append, own, others)
        chance /= np.bincount(pair, chance)[pair]
        outcomes = Outcomes(
            (self.offered.size, len(self.offered)), pair, successor, chance, factors, shifts
        )
        notes = [self._laws_note(laws), *self._pools_notes(laws, actions)]
        if made.is_sampled:
            notes.append(SAMPLED)
        return outcomes, notes

    def arrays(self) -> dict[str, Array]:
        parents = np.zeros((len(self.shape), 2 * len(self.shape) + 1), bool)
        for row, own in zip(parents, self.parents):
            row[list(own or ())] = True
        return {
            "offered": self.offered,
            "final": self.final,
            "columns": np.array(self.columns),
            "shape": np.array(self.shape),
            "parents": parents,
            "is_set": np.array([own is not None for own in self.parents]),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "PanelEstimator":
        parents = tuple(
            tuple(np.flatnonzero(row).tolist()) if is_set else None
            for row, is_set in zip(arrays["parents"], arrays["is_set"])
        )
        columns = tuple(arrays["columns"].tolist())
        shape = tuple(arrays["shape"].tolist())
        return cls(arrays["offered"], arrays["final"], columns, shape, parents)

    def _other_entries(
        self, log: Demonstrations, made: Product, blocked: Array, moved: Array
    ) -> tuple[Array, Array, Array]:
        """The pairs, successors and chances of the entries that no law gives.

        Args:
            blocked: the pairs whose every outcome is a closed state. They stay put.
            moved: the mask of the log's decisions that led to a cell.
        """
        n_states, n_actions = self.offered.shape
        ending = np.flatnonzero(self.offered & self.final)
        seen = np.zeros(0, np.int64)
        if made.is_sampled:
            steps = (log.state * n_actions + log.action) * np.int64(n_states) + log.next_state
            seen = np.unique(steps[moved])
        end = np.full(len(ending), math.prod(self.shape))
        return (
            np.concatenate([ending, blocked, seen // n_states]),
            np.concatenate([end, blocked // n_actions, seen % n_states]),
            np.append(np.ones(len(ending) + len(blocked)), np.full(len(seen), SEEN_FLOOR)),
        )

    def _laws_note(self, laws: list[Law]) -> Note:
        """Each column's parents, in the names that `laws=` takes."""
        names = variable_names(self.columns)
        described = []
        for column, (name, law) in enumerate(zip(self.columns, laws)):
            parents = listing([names[number] for number in law.parents], len(names)) or "nothing"
            remarks = []
            if law.is_certain:
                remarks.append("certain" if law.pools else "never changes")
            if self.parents[column] is not None:
                remarks.append("as set")
            remark = f" ({', '.join(remarks)})" if remarks else ""
            described.append(f'"{name}" depends on {parents}{remark}')
        text = f"Next period, {'; '.join(described)}."
        if None in self.parents:
            text += " The data chose what was not set with laws= (--law)."
        return Note(text, NoteKind.LAWS)

    def _pools_notes(self, laws: list[Law], actions: Sequence[str]) -> list[Note]:
        """What each uncertain law was shrunk toward, if there is any."""
        described = []
        for name, law in zip(self.columns, laws):
            if law.is_certain:
                continue
            if len(self.columns) not in law.parents:
                described.append(f'"{name}": {law.pools[0]}')
                continue
            for action in np.flatnonzero(~self.final)[:NOTED_ACTIONS].tolist():
                described.append(f'"{name}" after "{actions[action]}": {law.pools[action]}')
        text = f"Each column's law is shrunk toward a pool. {'; '.join(described)}."
        return [Note(text, NoteKind.POOLS, POOLS_IN_SHORT)] if described else []

"""Observed behaviour: trajectories of states and actions.

They are held as columns with an entry for each decision, sorted by trajectory and step, so that
counting and selecting are array operations. A trajectory of weight n stands for n copies of it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model.checks import floats, indices, unusable
from cvxbirl.model.labels import as_labels
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import NONE, Array, first, frozen

DECISION_COLUMNS = ("step", "state", "action", "next_state")  # beside its trajectory
_ANY_INDEX = 2**31  # bounds states and actions until a model is known
_NO_LABEL = ("", "None", "nan", "<NA>", "NaT")  # how Python and pandas print a missing value
JITTER = 0.25  # of a step: a time may be so early or late


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Demonstrations:
    """Trajectories of any lengths, held as one table with a row for each decision.

    Args:
        trajectories: each a sequence of (state, action). The last may be (state, None), to say
            where the trajectory stopped.
        goals: for each trajectory, the terminal state it is bound for, or None.
        names: a label for each trajectory.
        weights: for each trajectory, how many copies of it there are. 1 by default.
        clusters: for each trajectory, a label, such as its driver or market. Trajectories that
            share one may be correlated: errors allow for that, and `compare` keeps them together.

    Attributes:
        trajectory: for each decision, the index of its trajectory.
        step: its place in that trajectory.
        state: where it was made.
        action: what was chosen.
        next_state: where it led, or -1 if that was not seen.
        step_length: the time of one step, in the units of a panel whose times are numbers.
    """

    trajectory: Array
    step: Array
    state: Array
    action: Array
    next_state: Array  # NONE after a gap in `step`, and where the record stops
    goals: Array  # one for each trajectory
    names: tuple[str, ...]
    weights: Array  # one for each trajectory, and positive
    step_length: float = 1.0
    clusters: Array | None = None  # a label for each trajectory, as text

    @needs_memory("reading the demonstrations", "trajectories")
    def __init__(
        self,
        trajectories: Iterable[Any],
        goals: Iterable[int | None] | None = None,
        names: Iterable[Any] | None = None,
        weights: Any = None,
        clusters: Iterable[Any] | None = None,
    ) -> None:
        if not isinstance(trajectories, Iterable):
            raise InputError("trajectories must be a list of sequences of (state, action).")
        tables = [_rows(rows, number) for number, rows in enumerate(trajectories)]
        lengths = [len(table) for table in tables]
        if not sum(lengths):
            raise InputError("The demonstrations hold no decision. Give some, or pass None.")
        state, action = np.concatenate(tables).T
        trajectory = np.repeat(np.arange(len(tables)), lengths)
        step = np.concatenate([np.arange(length) for length in lengths])
        bound_for = np.full(len(tables), NONE)
        if goals is not None:
            bound_for = _optional_indices(list(goals), "goals")
        if bound_for.shape != (len(tables),):
            raise InputError(f"goals must have one entry for each of {len(tables)} trajectories.")
        labels = as_labels(names, len(tables), "names")
        log = from_log(trajectory, step, state, action, bound_for, labels, weights, None, clusters)
        vars(self).update(vars(log))

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Array]:
        return iter(self.trajectories)

    @property
    def trajectories(self) -> list[Array]:
        """Each trajectory's decisions, as rows of (state, action)."""
        return np.split(np.column_stack([self.state, self.action]), self.firsts[1:])

    def __repr__(self) -> str:
        within = "" if self.clusters is None else f" in {self.cluster.max() + 1} clusters"
        return f"Demonstrations({len(self)} trajectories{within}, {len(self.state)} decisions)"

    @cached_property
    def cluster(self) -> Array:
        """Each trajectory's cluster, numbered from 0 as they first appear; by default its own."""
        if self.clusters is None:
            return frozen(np.arange(len(self)))
        numbers: dict[str, int] = {}
        found = [numbers.setdefault(label, len(numbers)) for label in self.clusters.tolist()]
        return frozen(np.array(found))

    @cached_property
    def firsts(self) -> Array:
        """The row at which each trajectory begins."""
        return np.flatnonzero(np.diff(self.trajectory, prepend=-1))

    @property
    def continues(self) -> Array:
        """For each row, whether the next row is the very next step of its trajectory."""
        return _continues(self.trajectory, self.step)

    def pairs(self, mdp: MDP) -> Array:
        """Each decision's row of the transitions, s*A + a."""
        return self.state * mdp.n_actions + self.action

    @property
    def copies(self) -> Array:
        """For each row, how many decisions it stands for: its trajectory's weight."""
        return self.weights[self.trajectory]

    @property
    def is_weighted(self) -> bool:
        return bool((self.weights != 1).any())

    def counts(self, mdp: MDP, amounts: Array | float = 1.0) -> Array:
        """How often each pair was demonstrated, (S, A). Each decision counts for its amount."""
        totals = np.bincount(self.pairs(mdp), amounts * self.copies, mdp.available.size)
        return totals.reshape(mdp.shape)

    def chances(self, mdp: MDP) -> Array:
        """The model's probability of each observed step; 1 where its outcome was not seen."""
        chances = mdp.transitions[self.pairs(mdp), np.maximum(self.next_state, 0)]
        return np.where(self.next_state == NONE, 1, chances)

    def select(self, trajectories: Any) -> "Demonstrations":
        """The trajectories under this mask, or with these indices, as numpy would pick them.

        The order is kept, and so are repeats, which a bootstrap needs. The second copy of "a" is
        named "a (2)".
        """
        try:
            chosen = np.arange(len(self))[trajectories].ravel()
        except IndexError as error:
            raise InputError(
                f"select takes indices below {len(self)}, or a mask of that length: {error}."
            ) from None
        if not len(chosen):
            raise InputError("select was left with no decision. Pick at least one trajectory.")
        return picked(self, chosen).replace(names=_names_of_copies(self.names, chosen))

    def where(self, rows: Array) -> "Demonstrations":
        """The masked decisions. Trajectories left with none are dropped."""
        if not rows.any():
            raise InputError("The demonstrations hold no decision. Each needs a state and action.")
        kept, trajectory = np.unique(self.trajectory[rows], return_inverse=True)
        columns = {name: getattr(self, name)[rows] for name in DECISION_COLUMNS}
        names = tuple(self.names[number] for number in kept)
        return self.replace(
            trajectory=trajectory,
            goals=self.goals[kept],
            names=names,
            weights=self.weights[kept],
            clusters=None if self.clusters is None else self.clusters[kept],
            **columns,
        )

    def replace(self, **columns: Any) -> "Demonstrations":
        """A copy with other columns, which are not checked."""
        kept = {name: getattr(self, name, None) for name in self.__dataclass_fields__}
        copy = object.__new__(Demonstrations)
        for name, value in (kept | columns).items():
            vars(copy)[name] = frozen(value) if isinstance(value, np.ndarray) else value
        return copy

    def step_at(self, time: float) -> int:
        """The `step` of a time in the panel's units."""
        return int(np.floor(time / self.step_length + JITTER))

    def place(self, row: int) -> str:
        """A decision's trajectory and step, in words."""
        return f'trajectory "{self.names[self.trajectory[row]]}", step {self.step[row]}'

    def check(self, mdp: MDP, allow_impossible: bool = False) -> None:
        """Refuse data that the model could not have produced."""
        self._check_indices(mdp)
        self._check_available(mdp)
        if not allow_impossible:
            self._check_possible(mdp)

    def _check_indices(self, mdp: MDP) -> None:
        for name, column, size in (
            ("state", self.state, mdp.n_states),
            ("action", self.action, mdp.n_actions),
            ("next state", self.next_state, mdp.n_states),
            ("goal", self.goals[self.trajectory], mdp.n_states),
        ):
            if (column >= size).any():
                row = first(column >= size)
                raise InputError(
                    f"demonstrations, {self.place(row)}: there is no {name} {column[row]}. "
                    f"The model numbers them from 0 to {size - 1}."
                )

    def _check_available(self, mdp: MDP) -> None:
        """Refuse a decision for an action that its state does not offer."""
        wrong = ~mdp.available[self.state, self.action]
        if not wrong.any():
            return
        row = first(wrong)
        state = self.state[row]
        goal = self.goals[self.trajectory[row]]
        add_exit = (
            'take it out of `terminal`, give it an action "exit" that leads to a new terminal '
            f'state "{mdp.states[state]} exit", and end trips there instead.'
        )
        if not mdp.ends[state]:
            remedy = "Add its transitions to the model, or correct the data."
        elif goal not in (NONE, state):
            remedy = f"No trip can pass through a terminal state. To allow that, {add_exit}"
        else:
            remedy = (
                "The state is terminal. If the trajectory ended there, leave its action empty. If "
                f"some only pass through, {add_exit}"
            )
        raise InputError(
            f"demonstrations, {self.place(row)}: {mdp.name(self.pairs(mdp)[row])} is "
            f"unavailable. {remedy}"
        )

    def _check_possible(self, mdp: MDP) -> None:
        """Refuse an observed step that has probability 0."""
        wrong = self.chances(mdp) == 0
        if wrong.any():
            row = first(wrong)
            raise InputError(
                f"demonstrations: {wrong.sum()} of {(self.next_state != NONE).sum()} steps are "
                f"impossible in the model. The first is {self.place(row)}: "
                f'{mdp.name(self.pairs(mdp)[row])} never leads to "'
                f'{mdp.states[self.next_state[row]]}". Check for shifted numbering. To go on '
                "regardless, pass allow_impossible=True (--allow-impossible)."
            )


def picked(demos: Demonstrations, chosen: Array) -> Demonstrations:
    """The trajectories with these indices, in this order. A repeat keeps its name."""
    lengths = np.diff(demos.firsts, append=len(demos.state))[chosen]
    shifts = demos.firsts[chosen] - (np.cumsum(lengths) - lengths)
    rows = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
    return demos.replace(
        trajectory=np.repeat(np.arange(len(chosen)), lengths),
        goals=demos.goals[chosen],
        names=tuple(demos.names[index] for index in chosen.tolist()),
        weights=demos.weights[chosen],
        clusters=None if demos.clusters is None else demos.clusters[chosen],
        **{name: getattr(demos, name)[rows] for name in DECISION_COLUMNS},
    )


def concatenated(logs: Sequence[Demonstrations]) -> Demonstrations:
    """The trajectories of all these logs, one log after another.

    A cluster's label means the same in each. If only some logs have clusters, a trajectory of the
    others is in the cluster of its own name.
    """
    clusters = None
    if any(log.clusters is not None for log in logs):
        labels = [log.names if log.clusters is None else log.clusters for log in logs]
        clusters = np.concatenate([np.array(each, object) for each in labels])
    columns = (*DECISION_COLUMNS, "goals", "weights")
    lengths = np.concatenate([np.bincount(log.trajectory) for log in logs])
    return logs[0].replace(
        trajectory=np.repeat(np.arange(len(lengths)), lengths),
        names=tuple(name for log in logs for name in log.names),
        clusters=clusters,
        **{name: np.concatenate([getattr(log, name) for log in logs]) for name in columns},
    )


def from_log(
    trajectory: Array,
    step: Array,
    state: Array,
    action: Array,
    goals: Array,
    names: Iterable[str],
    weights: Any = None,
    next_state: Array | None = None,
    clusters: Iterable[Any] | None = None,
) -> Demonstrations:
    """Demonstrations from rows sorted by trajectory and step. A row with no action is a stop.

    By default a row leads to the state of the next step, if the log has that step.
    """
    continues = _continues(trajectory, step)
    names = tuple(names)
    if next_state is None:
        next_state = np.where(continues, np.roll(state, -1), NONE)
    log = object.__new__(Demonstrations).replace(
        trajectory=trajectory,
        step=step,
        state=state,
        action=action,
        next_state=next_state,
        goals=goals,
        names=names,
        weights=_checked_weights(weights, names),
        clusters=None if clusters is None else _checked_clusters(clusters, names),
    )
    if (continues & (action == NONE)).any():
        raise InputError(
            f"demonstrations, {log.place(first(continues & (action == NONE)))}: the action is "
            "empty. Only a trajectory's last row may have none; delete the row to leave a gap."
        )
    return log.where((action != NONE) & (log.copies > 0))


def _names_of_copies(names: tuple[str, ...], chosen: Array) -> tuple[str, ...]:
    """The chosen names, with a number on each repeat: a file tells trajectories apart by name."""
    taken = set(names)
    copies: Counter[int] = Counter()
    picked = []
    for index in chosen.tolist():
        name = names[index]
        copies[index] += 1
        if copies[index] > 1:
            while f"{name} ({copies[index]})" in taken:
                copies[index] += 1
            name = f"{name} ({copies[index]})"
            taken.add(name)
        picked.append(name)
    return tuple(picked)


def _checked_weights(weights: Any, names: tuple[str, ...]) -> Array:
    """Each trajectory's number of copies, which is 1 by default."""
    if weights is None:
        return np.ones(len(names))
    weights = floats(weights, "weights")
    if weights.shape != (len(names),):
        raise InputError(f"weights must have one entry for each of {len(names)} trajectories.")
    wrong = unusable(weights) | (weights < 0)
    if wrong.any():
        raise InputError(
            f'demonstrations: trajectory "{names[first(wrong)]}" has a weight of '
            f"{weights[first(wrong)]:g}. Give its number of copies, which is zero or more."
        )
    return weights


def _checked_clusters(clusters: Any, names: tuple[str, ...]) -> Array:
    """Each trajectory's cluster, as text."""
    is_list = isinstance(clusters, Iterable) and not isinstance(clusters, str)
    labels = [str(label) for label in clusters] if is_list else []
    if len(labels) != len(names):
        raise InputError(f"clusters must have one label for each of {len(names)} trajectories.")
    for name, label in zip(names, labels):
        if label.strip() in _NO_LABEL:
            raise InputError(
                f'demonstrations: trajectory "{name}" has no cluster. Give it one, which may be '
                "its own."
            )
    return np.array(labels, object)


def _continues(trajectory: Array, step: Array) -> Array:
    return np.append((np.diff(trajectory) == 0) & (np.diff(step) == 1), False)


def _optional_indices(values: list[Any], name: str) -> Array:
    result = indices([0 if value is None else value for value in values], _ANY_INDEX, name)
    result[[value is None for value in values]] = NONE
    return result


def _rows(trajectory: Any, number: int) -> Array:
    """One trajectory as an (n, 2) array of states and actions, with NONE for no action."""
    name = f"trajectory {number}"
    try:
        pairs = [(state, action) for state, action in trajectory]
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a sequence of (state, action) pairs.") from None
    states = indices([state for state, _ in pairs], _ANY_INDEX, f"{name}, state")
    actions = _optional_indices([action for _, action in pairs], f"{name}, action")
    if states.ndim != 1 or actions.ndim != 1:
        raise InputError(f"{name} must give each state and action as one index.")
    return np.column_stack([states, actions])

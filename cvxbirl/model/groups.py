"""Observed groups, as one problem with a block of states for each."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model.demonstrations import Demonstrations, concatenated
from cvxbirl.model.estimation import Estimation, combined
from cvxbirl.model.features import joined
from cvxbirl.model.labels import as_labels
from cvxbirl.model.mdp import MDP, check_size
from cvxbirl.model.preferences import SIDES, Preferences
from cvxbirl.model.problem import Problem
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.arrays import NONE, Array, Sparse, entry_rows, shares


@needs_memory("stacking the problems", "groups or states")
def stack(groups: Mapping[Any, Problem]) -> Problem:
    """Join the problems of several groups, so that one fit serves them all.

    Each group keeps its own states and transitions, in the order given. Features of the same name
    share a weight, and a feature that a group lacks is 0 there. Actions are matched by label.

    Args:
        groups: problems with the same discount, by the group's name. Those whose model sets
            `endless` must agree on it at discount 1, and it then holds for all.

    Returns:
        A problem whose states and trajectories are labelled "group: label". It has a known reward
        or policy if every group has one.
    """
    _check(groups)
    problems = list(groups.values())
    actions = _union(problem.mdp.actions for problem in problems)
    features = _union(problem.feature_names for problem in problems)
    offsets = np.cumsum([0, *(problem.mdp.n_states for problem in problems)])
    check_size(offsets[-1], len(actions))
    placed = [
        _Group(name, problem, offset, _places(problem.mdp.actions, actions), len(actions))
        for name, problem, offset in zip(as_labels(groups, len(groups), "stack"), problems, offsets)
    ]
    return Problem(
        _model(placed, offsets[-1], actions),
        _joined(placed, lambda problem: problem.demos),
        _features(placed, features),
        features,
        _reward(placed),
        _known(placed, lambda problem: problem.policy),
        preferences=_preferences(placed),
        allow_impossible=any(problem.allow_impossible for problem in problems),
        notes=[
            note.prefixed(f"{group.name}: ") for group in placed for note in group.problem.notes
        ],
    )


@dataclass(frozen=True)
class _Group:
    """One group's place in the whole."""

    name: str
    problem: Problem
    offset: int  # of its first state
    actions: Array  # the index in the whole of each of its actions
    n_actions: int  # of the whole

    def labelled(self, labels: Iterable[str]) -> list[str]:
        return [f"{self.name}: {label}" for label in labels]

    def states(self, states: Array) -> Array:
        """The indices in the whole of the group's states, with NONE kept."""
        return np.where(states == NONE, NONE, states + self.offset)

    def trajectories(self, demos: Demonstrations) -> Demonstrations:
        """The group's trajectories, in the states, actions and names of the whole."""
        return demos.replace(
            state=self.states(demos.state),
            action=self.actions[demos.action],
            next_state=self.states(demos.next_state),
            goals=self.states(demos.goals),
            names=tuple(self.labelled(demos.names)),
        )

    def rows(self, matrix: Sparse, columns: Array, width: int) -> Sparse:
        """A matrix with a row for each pair, in the actions and the columns of the whole."""
        state, action = np.divmod(entry_rows(matrix), len(self.actions))
        places = state * self.n_actions + self.actions[action], columns[matrix.indices]
        height = self.problem.mdp.n_states * self.n_actions
        return sp.csr_array((matrix.data, places), shape=(height, width))

    def estimation(self) -> Estimation | None:
        """The record of the group's model, in the pairs and states of the whole."""
        mdp = self.problem.mdp
        if mdp.estimation is None:
            return None
        pairs = np.flatnonzero(mdp.available)
        state, action = np.divmod(pairs, mdp.n_actions)
        placed = self.states(state) * self.n_actions + self.actions[action]
        return mdp.estimation.carried(
            pairs, placed, lambda _, states: self.states(states), f"{self.name}: "
        )

    def table(self, values: Array) -> Array:
        """An (S, A) array, in the actions of the whole."""
        table = np.zeros((len(values), self.n_actions))
        table[:, self.actions] = values
        return table


def _check(groups: Mapping[Any, Problem]) -> None:
    """Refuse groups that one fit cannot serve."""
    if not (isinstance(groups, Mapping) and groups) or not all(
        isinstance(problem, Problem) for problem in groups.values()
    ):
        raise InputError('stack takes a dict of problems by name, as in {"city": a, "rural": b}.')
    leader = next(iter(groups))
    discount = groups[leader].mdp.discount
    any_demos = any(problem.demos is not None for problem in groups.values())
    all_policies = all(problem.policy is not None for problem in groups.values())
    for name, problem in groups.items():
        if problem.mdp.discount != discount:
            raise InputError(
                f'stack: "{name}" has discount {problem.mdp.discount} and "{leader}" has '
                f"{discount}. Give them the same one, with mdp.replace(discount=...)."
            )
        if problem.demos is None and problem.policy is not None and (any_demos or not all_policies):
            raise InputError(
                f'stack: the expert of "{name}" is a policy, which a fit reads only if every '
                "group's is. Give each group demonstrations, or each a policy alone."
            )


def _model(groups: list[_Group], size: int, actions: dict[str, int]) -> MDP:
    """The block-diagonal model: no move leads from one group to another."""
    models = [group.problem.mdp for group in groups]
    transitions = [
        group.rows(mdp.given, group.states(np.arange(mdp.n_states)), size)
        for group, mdp in zip(groups, models)
    ]
    return MDP(
        sp.vstack(transitions, format="csr"),
        models[0].discount,
        initial=_initial([group.problem for group in groups]),
        terminal=np.concatenate([mdp.ends for mdp in models]),
        states=[
            label for group, mdp in zip(groups, models) for label in group.labelled(mdp.states)
        ],
        actions=actions,
        counts=True,
        endless=_endless(groups),
        estimation=combined(group.estimation() for group in groups),
    )


def _endless(groups: list[_Group]) -> Any:
    """What the groups that say anything say. Below discount 1 it has no effect."""
    said_by = {group.problem.mdp.endless: group.name for group in groups}
    said_by.pop(None, None)
    if len(said_by) > 1 and groups[0].problem.mdp.discount == 1:
        raise InputError(
            f'stack: a policy may go on for ever in "{said_by["allowed"]}", but not in '
            f'"{said_by["forbidden"]}". Give them the same rule, with mdp.replace(endless=...).'
        )
    return next(iter(said_by)) if len(said_by) == 1 else None


def _features(groups: list[_Group], names: dict[str, int]) -> Sparse:
    """On states if every group's are, and otherwise on pairs.

    Only a judge tells an ending from its expectation, so without preferences it is folded in.
    """
    own = [group.problem.features for group in groups]
    columns = [_places(features.names, names) for features in own]

    def on_states(parts: Iterable[Sparse]) -> Sparse:
        placed = [
            sp.csr_array(
                (part.data, places[part.indices], part.indptr), (part.shape[0], len(names))
            )
            for part, places in zip(parts, columns)
        ]
        return sp.vstack(placed, format="csr")

    def on_pairs(parts: Iterable[Sparse]) -> Sparse:
        placed = [
            group.rows(part, places, len(names))
            for group, part, places in zip(groups, parts, columns)
        ]
        return sp.vstack(placed, format="csr")

    if all(features.per_state for features in own):
        return on_states(features.given for features in own)
    if all(group.problem.preferences is None for group in groups):
        return on_pairs(features.matrix for features in own)
    return joined(
        on_pairs(features.on_decision for features in own),
        on_states(features.on_arrival for features in own),
    )


def _reward(groups: list[_Group]) -> Array | None:
    """The known reward: on states if every group's is."""
    rewards = [group.problem.reward for group in groups]
    on_states = [reward for reward in rewards if reward is not None and reward.ndim == 1]
    if len(on_states) == len(groups):
        return np.concatenate(on_states)
    return _known(groups, lambda p: None if p.reward is None else pair_reward(p.mdp, p.reward))


def _initial(problems: list[Problem]) -> Array | None:
    """Each group's start, in proportion to its trajectories; evenly if no group has any."""
    if all(problem.mdp.initial is None for problem in problems):
        return None
    sizes = np.array([0 if p.demos is None else p.demos.weights.sum() for p in problems], float)
    sizes = shares(sizes if sizes.any() else sizes + 1)
    return np.concatenate([size * problem.start for size, problem in zip(sizes, problems)])


def _known(groups: list[_Group], part: Callable[[Problem], Array | None]) -> Array | None:
    """The groups' (S, A) arrays one below another, if every group has one."""
    tables = []
    for group in groups:
        values = part(group.problem)
        if values is None:
            return None
        tables.append(group.table(values))
    return np.vstack(tables)


def _preferences(groups: list[_Group]) -> Preferences | None:
    """The comparisons of the groups that have some."""
    better, worse = (
        _joined(groups, lambda problem, side=side: getattr(problem.preferences, side, None))
        for side in SIDES
    )
    return None if better is None or worse is None else Preferences(better, worse)


def _joined(
    groups: list[_Group], part: Callable[..., Demonstrations | None]
) -> Demonstrations | None:
    """The trajectories of the groups that have some."""
    moved = []
    for group in groups:
        demos = part(group.problem)
        if demos is not None:
            moved.append(group.trajectories(demos))
    return concatenated(moved) if moved else None


def _union(lists: Iterable[tuple[str, ...]]) -> dict[str, int]:
    """Each label's index, in order of first appearance."""
    distinct = dict.fromkeys(label for labels in lists for label in labels)
    return {label: index for index, label in enumerate(distinct)}


def _places(labels: tuple[str, ...], known: dict[str, int]) -> Array:
    """The index in the whole of each of a group's labels."""
    return np.array([known[label] for label in labels])

"""From tables to a problem."""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.files import cells
from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.files.valued import ValuedTables
from cvxbirl.model.checks import SUM_TOLERANCE
from cvxbirl.model.demonstrations import NONE, Demonstrations, from_log
from cvxbirl.model.estimate import estimate_problem, ranks
from cvxbirl.model.labels import suggestion
from cvxbirl.model.mdp import MDP, check_size
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, first


def from_tables(
    transitions: Any = None,
    *,
    discount: float,
    terminal: Iterable[Any] = (),
    features: Any = None,
    demonstrations: Any = None,
    initial: Any = None,
    reward: Any = None,
    policy: Any = None,
    states: Iterable[Any] = (),
    actions: Iterable[Any] = (),
    estimate: bool = False,
    unseen: str | None = None,
    allow_impossible: bool = False,
) -> Problem:
    """A problem from data frames or files, with the columns of a problem folder's tables.

    Labels are sorted, with numbers by value; `states` and `actions` list any that come first.
    With no `transitions`, `estimate` takes them from the demonstrations.
    """
    ends, listed = _texts(terminal), (_texts(states), _texts(actions))
    log = (
        None
        if demonstrations is None
        else Table(demonstrations, "demonstrations", ["trajectory", "step", "state", "action"])
    )
    demos, notes = None, []
    features = None if features is None else Table(features, "features", ["state"])
    estimated = transitions is None
    if not estimated:
        mdp = _model(
            Table(transitions, "transitions", ["state", "action", "next_state"]),
            discount,
            ends,
            *listed,
        )
    elif estimate and log is not None:
        guessed = _estimated(log, features, discount, ends, listed, unseen)
        mdp, demos, notes = guessed.mdp, guessed.demos, list(guessed.notes)
    else:
        raise InputError(
            "There is no transitions table (transitions.csv). Add one, or estimate it from the "
            "demonstrations with estimate=True (--estimate)."
        )
    tables = ValuedTables(mdp, strict=not estimated)
    if initial is not None:
        tables.mdp = mdp = mdp.replace(initial=tables.initial(initial))
    if log is not None and demos is None:
        demos = _demonstrations(log, tables.states, tables.actions)
    values, names = (None, None) if features is None else tables.features(features, notes)
    known_reward = None if reward is None else tables.reward(reward)
    known_policy = None if policy is None else tables.policy(policy)
    try:
        return Problem(
            mdp,
            demos,
            values,
            names,
            known_reward,
            known_policy,
            allow_impossible=allow_impossible,
            notes=notes,
        )
    except InputError as error:
        raise InputError(
            str(error).replace("demonstrations", log.name if log else "demonstrations", 1)
        ) from None


def _estimated(
    log: Table,
    features: Table | None,
    discount: float,
    ends: list[str],
    listed: tuple[list[str], list[str]],
    unseen: str | None,
) -> Problem:
    known, available = [], None
    for kind, first_ones in zip(("state", "action"), listed):
        seen = log.labels(kind, True)[1]
        if features is not None and kind in features:
            extra = features.labels(kind, True)[1]
            new = _vocabulary(kind, first_ones, seen).find(extra) < 0
            seen += [label for label, is_new in zip(extra, new) if is_new]
        known.append(_vocabulary(kind, first_ones, seen))
    states, actions = known
    if features is not None and "action" in features and not features.is_empty("action"):
        available = np.zeros((len(states.labels), len(actions.labels)), bool)
        available[features.indices("state", states), features.indices("action", actions)] = True
    return estimate_problem(
        _demonstrations(log, states, actions),
        discount,
        states.labels,
        actions.labels,
        terminal=_terminal(ends, states),
        unseen=unseen,
        available=available,
        coordinates=ranks(states.labels),
    )


def _texts(labels: Iterable[Any]) -> list[str]:
    return [str(labels)] if isinstance(labels, str | int) else [str(label) for label in labels]


def _vocabulary(kind: str, listed: list[str], seen: Iterable[str]) -> Vocabulary:
    return Vocabulary([*listed, *cells.in_order(set(seen) - {"", *listed})], kind)


def _terminal(ends: list[str], states: Vocabulary) -> Array:
    found = states.find(ends)
    if (found < 0).any():
        raise InputError(f"terminal (problem.toml): {states.unknown(ends[first(found < 0)])}")
    return found


def _model(
    table: Table, discount: float, ends: list[str], listed: list[str], listed_actions: list[str]
) -> MDP:
    acting, arriving = table.labels("state")[1], table.labels("next_state")[1]
    # A successor is a state of its own only if it is terminal; else it must match one that acts.
    unmatched = sorted(set(arriving) - set(acting))
    is_end = Vocabulary(ends, "state").find(unmatched) >= 0
    states = _vocabulary(
        "state", listed, [*acting, *(label for label, end in zip(unmatched, is_end) if end)]
    )
    actions = _vocabulary("action", listed_actions, table.labels("action")[1])
    terminal = _terminal(ends, states)
    n_states, n_actions = len(states.labels), len(actions.labels)
    check_size(n_states, n_actions)
    successor = table.indices("next_state", states, strict=False)
    if (successor < 0).any():
        codes, labels = table.labels("next_state")
        label = labels[codes[first(successor < 0)]]
        raise table.error(
            first(successor < 0),
            f'the next state "{label}" has no actions and is not terminal. Give it transitions, or '
            f"list it under `terminal` in problem.toml. {suggestion(label, states.labels)}",
        )
    state = table.indices("state", states)
    pair = state * n_actions + table.indices("action", actions)
    _refuse_slips(table, states, state, listed, lambda one, other: one in successor)
    _refuse_slips(
        table,
        actions,
        pair % n_actions,
        listed_actions,
        partial(_both_whole, table, pair, n_actions),
    )
    column = "probability" if "probability" in table or "count" not in table else "count"
    codes, exact = table.exact_numbers(column)
    chance = exact.astype(float)[codes]
    if (chance < 0).any():
        raise table.error(
            first(chance < 0), f"the {column} {chance[first(chance < 0)]} is negative."
        )
    sums = np.bincount(pair, chance)[pair]
    wrong = (np.abs(sums - 1) > SUM_TOLERANCE) & (sums > 0) & ~np.isin(state, terminal)
    if column == "probability" and wrong.any():
        row = first(wrong)
        raise table.error(
            row,
            f'the probabilities of state "{states.labels[state[row]]}", action "'
            f'{actions.labels[pair[row] % n_actions]}" sum to {sums[row]:.9g}, not 1. If they are '
            'counts, name the column "count".',
        )
    if exact.dtype == object:
        _clear_denominators(chance, exact[codes], pair)
    matrix = sp.csr_array((chance, (pair, successor)), shape=(n_states * n_actions, n_states))
    return MDP(matrix, discount, None, terminal, states.labels, actions.labels, counts=True)


def _refuse_slips(
    table: Table,
    known: Vocabulary,
    column: Array,
    listed: list[str],
    apart: Callable[[int, int], bool],
) -> None:
    """Two labels that differ only in case are a slip, unless listed or plainly `apart`."""
    for group in cells.lookalikes(known.labels)[:20]:
        for one, other in permutations(known.find(group[:2])):
            if not set(group) <= set(listed) and one in column and not apart(one, other):
                raise table.error(
                    first(column == one),
                    f'the {known.kind} "{known.labels[one]}" is also spelt '
                    f'"{known.labels[other]}". '
                    f"Spell it one way or, if they differ, list both under `{known.kind}s` in "
                    "problem.toml.",
                )


def _both_whole(table: Table, pair: Array, n_actions: int, one: int, other: int) -> bool:
    """Whether some state offers both actions, each with all of its probability."""
    weights = table.numbers("probability") if "probability" in table else None
    whole = np.flatnonzero(np.bincount(pair, weights) >= 1 - SUM_TOLERANCE)
    return bool(np.isin(whole[whole % n_actions == one] - one + other, whole).any())


def _clear_denominators(chance: Array, exact: Array, pair: Array) -> None:
    """Turn each pair that has a fraction into whole counts, so that proofs see 1/3 exactly."""
    rows = np.flatnonzero(np.isin(pair, pair[[isinstance(value, Fraction) for value in exact]]))
    known: dict[tuple[Any, ...], list[float]] = {}
    for members in pd.Series(rows).groupby(pair[rows]).indices.values():
        values = tuple(exact[rows[members]])
        if values not in known:
            ratios = [Fraction(str(value)) for value in values]
            scale = math.lcm(*(ratio.denominator for ratio in ratios))
            known[values] = [float(ratio * (scale if scale < 2**50 else 1)) for ratio in ratios]
        chance[rows[members]] = known[values]


def _demonstrations(table: Table, states: Vocabulary, actions: Vocabulary) -> Demonstrations:
    names = _vocabulary("trajectory", [], table.labels("trajectory")[1])
    trajectory, step = table.indices("trajectory", names), table.numbers("step")
    wrong = (step != np.floor(step)) | (np.abs(step) > 2**53)
    if wrong.any():
        raise table.error(first(wrong), f"the step {step[first(wrong)]} is not a whole number.")
    order = np.lexsort((step, trajectory))
    repeated = (np.diff(trajectory[order]) == 0) & (np.diff(step[order]) == 0)
    if repeated.any():
        earlier, row = order[first(repeated) :][:2]
        raise table.error(
            row,
            f'step {step[row]:.0f} of trajectory "{names.labels[trajectory[row]]}" is repeated '
            f"from {table.unit} {table.lines[earlier]}. Delete one row, or give each "
            "trajectory its own name.",
        )
    goals = np.full(len(names.labels), NONE)
    if "goal" in table:
        goal = table.indices("goal", states, optional=True)
        np.maximum.at(goals, trajectory, goal)
        wrong = (goal != NONE) & (goal != goals[trajectory])
        if wrong.any():
            name = names.labels[trajectory[first(wrong)]]
            raise table.error(
                first(wrong), f'trajectory "{name}" has two different goals. Give it one.'
            )
    state, action = table.indices("state", states), table.indices("action", actions, optional=True)
    try:
        return from_log(
            trajectory[order],
            step[order].astype(np.int64),
            state[order],
            action[order],
            goals,
            names.labels,
        )
    except InputError as error:
        raise InputError(str(error).replace("demonstrations", table.name, 1)) from None

"""`from_tables`: from tables to a problem.

The model comes first, from the transitions or estimated from the log. It fixes the labels of the
states and actions, in which every other table is then read.
"""

from collections.abc import Iterable
from typing import Any

from pandas.api.types import is_list_like

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.files.estimating import estimated_problem, known_actions
from cvxbirl.files.logs import Log, endings, refuse_false_ends
from cvxbirl.files.model_tables import ValuedTables
from cvxbirl.files.preferences import read_preferences, unused_note
from cvxbirl.files.tables import Table
from cvxbirl.files.transitions import ProblemSettings, Transitions
from cvxbirl.model.checks import positive
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem


@needs_memory("reading the tables", "rows or columns")
def from_tables(
    transitions: Any = None,
    *,
    discount: float,
    terminal: Iterable[Any] = (),
    endless: str | None = None,
    features: Any = None,
    demonstrations: Any = None,
    initial: Any = None,
    reward: Any = None,
    policy: Any = None,
    preferences: Any = None,
    compared: Any = None,
    states: Iterable[Any] = (),
    actions: Iterable[Any] = (),
    estimate: bool = False,
    unseen: str | None = None,
    allow_impossible: bool = False,
    exact_names: bool = False,
    step_length: float = 1.0,
) -> Problem:
    """A problem from tables with the columns of a problem folder's.

    Each table is a pandas or Polars data frame, or the path of a file.

    Args:
        discount: from 0 to 1.
        terminal: labels of the states where an episode ends.
        endless: at discount 1, whether never ending is "allowed" or "forbidden"; see `MDP`.
        compared: the trajectories that `preferences` names, other than the demonstrations.
        states: labels that come first. The others are sorted, with numbers by value.
        actions: likewise.
        estimate: with no `transitions`, take them from the demonstrations.
        unseen: with `estimate`, whether an action never chosen in a state is "open" or "closed".
        allow_impossible: accept demonstrated steps that have probability 0 in the model.
        exact_names: take the trajectories' names as written, even "NULL", or "a" beside "A".
        step_length: the time of one `step`, for the `first_step` of `Problem.with_horizon`.
    """
    settings = ProblemSettings(
        discount, _texts(terminal), _texts(states), _texts(actions), endless, exact_names
    )
    feature_table = None if features is None else Table(features, "features", ["state"])
    if transitions is not None:
        mdp, log, parts = _given(transitions, demonstrations, settings, with_reward=reward is None)
    elif estimate and demonstrations is not None:
        known = known_actions(settings, feature_table)
        log = Log(demonstrations, known, complete=False, exact_names=exact_names)
        estimated = estimated_problem(log, feature_table, settings, unseen)
        mdp = estimated.mdp
        parts = {"demos": estimated.demos, "notes": [*log.notes, *estimated.notes]}
    else:
        raise InputError(
            "There is no transitions table (transitions.csv). Add one, or estimate it from the "
            "demonstrations with estimate=True (--estimate)."
        )
    if "demos" in parts:
        parts["demos"] = parts["demos"].replace(step_length=positive(step_length, "step_length"))
    tables = ValuedTables(mdp, strict=transitions is not None)
    if initial is not None:
        mdp = mdp.replace(initial=tables.initial(initial))
    if feature_table is not None:
        parts["features"], parts["feature_names"] = tables.features(feature_table)
    if reward is not None:
        parts["reward"] = tables.reward(reward)
    if policy is not None:
        parts["policy"] = tables.policy(policy)
    if preferences is not None:
        others = None if compared is None else _compared(compared, tables, exact_names)
        parts["preferences"], notes = read_preferences(preferences, parts.get("demos"), others)
        parts["notes"] += notes + unused_note(parts["preferences"], others)
    elif compared is not None:
        parts["notes"].append("The compared trajectories are not read: there are no preferences.")
    parts["notes"] += tables.notes
    try:
        return Problem(mdp, **parts, allow_impossible=allow_impossible)
    except InputError as error:
        raise (error if log is None else log.renamed(error)) from None


def _given(
    transitions: Any, demonstrations: Any, settings: ProblemSettings, with_reward: bool
) -> tuple[MDP, Log | None, dict[str, Any]]:
    """The model, the log, and arguments of `Problem`. Marked endings must fit the model."""
    model = Transitions(transitions, settings, with_reward)
    marked = endings(model.table)[0] & model.acts & (model.amounts > 0)
    refuse_false_ends(model.table, marked, model.successor, model.states, model.mdp.ends)
    parts: dict[str, Any] = {
        "notes": model.notes,
        "reward": model.reward() if with_reward else None,
    }
    mdp = model.mdp
    states = model.states
    actions = model.actions
    del model  # its table may be the largest thing in memory
    if demonstrations is None:
        return mdp, None, parts
    log = Log(demonstrations, mdp.actions, exact_names=settings.exact_names)
    parts["notes"] += log.notes
    log.check_ends(states, mdp.ends)
    return mdp, log, parts | {"demos": log.demonstrations(states, actions)}


def _compared(source: Any, tables: ValuedTables, exact_names: bool) -> Demonstrations:
    """The trajectories of the table "compared". Its notes go to `tables`."""
    log = Log(source, tables.mdp.actions, role="compared", exact_names=exact_names)
    tables.notes += log.notes
    log.check_ends(tables.states, tables.mdp.ends)
    return log.demonstrations(tables.states, tables.actions)


def _texts(labels: Iterable[Any]) -> list[str]:
    return [str(label) for label in (labels if is_list_like(labels) else [labels])]

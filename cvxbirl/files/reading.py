"""From tables to a problem."""

from collections.abc import Iterable
from typing import Any

from pandas.api.types import is_list_like

from cvxbirl.errors import InputError
from cvxbirl.files.estimating import estimated_problem, known_actions
from cvxbirl.files.logs import Log, endings, refuse_false_ends
from cvxbirl.files.tables import Table
from cvxbirl.files.transitions import Settings, Transitions
from cvxbirl.files.valued import ValuedTables
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.problem import Problem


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
    """A problem from tables with the columns of a problem folder's.

    Each table is a pandas or Polars data frame, or the path of a file.

    Args:
        discount: from 0 to 1.
        terminal: labels of the states where an episode ends.
        states: labels that come first. The others are sorted, with numbers by value.
        actions: likewise.
        estimate: with no `transitions`, take them from the demonstrations.
        unseen: with `estimate`, whether an action never chosen in a state is "open" or "closed".
        allow_impossible: accept demonstrated steps that have probability 0 in the model.
    """
    settings = Settings(discount, _texts(terminal), _texts(states), _texts(actions))
    feature_table = None if features is None else Table(features, "features", ["state"])
    if transitions is not None:
        model = Transitions(transitions, settings)
        log = None if demonstrations is None else Log(demonstrations, model.mdp.actions)
        mdp, demos, notes = model.mdp, _checked_against(model, log), []
    elif estimate and demonstrations is not None:
        model = None
        log = Log(demonstrations, known_actions(settings, feature_table), complete=False)
        estimated = estimated_problem(log, feature_table, settings, unseen)
        mdp, demos, notes = estimated.mdp, estimated.demos, [*estimated.notes, *log.notes]
    else:
        raise InputError(
            "There is no transitions table (transitions.csv). Add one, or estimate it from the "
            "demonstrations with estimate=True (--estimate)."
        )
    tables = ValuedTables(mdp, strict=model is not None)
    parts: dict[str, Any] = {}
    if initial is not None:
        mdp = mdp.replace(initial=tables.initial(initial))
    if feature_table is not None:
        parts["features"], parts["feature_names"] = tables.features(feature_table, notes)
    if reward is not None:
        parts["reward"] = tables.reward(reward)
    elif model is not None:
        parts["reward"] = model.reward()
    if policy is not None:
        parts["policy"] = tables.policy(policy)
    try:
        return Problem(mdp, demos, **parts, allow_impossible=allow_impossible, notes=notes)
    except InputError as error:
        raise (error if log is None else log.renamed(error)) from None


def _checked_against(model: Transitions, log: Log | None) -> Demonstrations | None:
    """The demonstrations, if any, once the endings that either table marks fit the model."""
    marked = endings(model.table)[0] & model.acts & (model.amounts > 0)
    refuse_false_ends(model.table, marked, model.successor, model.states, model.mdp.ends)
    if log is None:
        return None
    log.check_ends(model.states, model.mdp.ends)
    return log.demonstrations(model.states, model.actions)


def _texts(labels: Iterable[Any]) -> list[str]:
    return [str(label) for label in (labels if is_list_like(labels) else [labels])]

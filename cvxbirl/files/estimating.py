"""With no transitions table: the states, actions and endings that a log and its features show."""

import re

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.files import cells
from cvxbirl.files.logs import Log
from cvxbirl.files.model_tables import feature_columns
from cvxbirl.files.spelling import list_it, rare_notes, refuse_missing, refuse_slips
from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.files.transitions import ProblemSettings
from cvxbirl.model.estimate import estimate_problem, ranks
from cvxbirl.model.mdp import END, check_size
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import NONE, Array, Sparse


def known_actions(settings: ProblemSettings, features: Table | None) -> list[str]:
    return [*settings.actions, *_labels(features, "action")]


def estimated_problem(
    log: Log, features: Table | None, settings: ProblemSettings, unseen: str | None
) -> Problem:
    """The estimated model, with the log's demonstrations and the notes on the estimate."""
    states = _states(log, features, settings)
    actions = _actions(log, features, settings)
    check_size(len(states), len(actions))
    terminal = log.terminal(states, settings.terminal_among(states))
    end = NONE
    if log.ends_unnamed(states).any():
        end = len(states)
        label = END
        while not states.lacking([label]):
            label += " of episode"
        states = Vocabulary([*states.labels, label], "state")
        terminal = np.append(terminal, end)
    demos = log.demonstrations(states, actions, end)
    if not known_actions(settings, features):
        log.notes += rare_notes(log.table, demos, actions.labels)
    available, successors = _offers(features, states, actions)
    # Without numbers in them, sorted labels are in no order that increments could follow.
    going_on = np.delete(np.array(states.labels, object), terminal)
    ordered = settings.states or all(re.search(r"\d", label) for label in going_on)
    try:
        return estimate_problem(
            demos,
            settings.discount,
            states.labels,
            actions.labels,
            terminal=terminal,
            unseen=unseen,
            available=available,
            coordinates=ranks(states.labels, terminal) if ordered else None,
            successors=successors,
            stops_are_cuts=log.has_flags,
            endless=settings.endless,
        )
    except InputError as error:
        raise log.renamed(error) from None


def _labels(features: Table | None, column: str) -> list[str]:
    return [] if features is None else features.seen(column)


def _states(log: Log, features: Table | None, settings: ProblemSettings) -> Vocabulary:
    """The states that the log, the features or the settings name."""
    arrivals = [
        label
        for label in (*log.table.seen("next_state"), *_labels(features, "next_state"))
        if label not in cells.MISSING or label in settings.terminal
    ]
    described = _labels(features, "state")
    declared = [*settings.states, *settings.terminal, *described]
    refuse_missing(log.table, "state", listed=declared, remedy=list_it("state"))
    known = _vocabulary(log, "state", settings.states, log.visited(), arrivals, described)
    if log.has_successors:
        reached = log.table.indices("next_state", known, optional=True, strict=False)
        refuse_slips(log.table, known, reached, declared, remedy=list_it("state"))
    return known


def _actions(log: Log, features: Table | None, settings: ProblemSettings) -> Vocabulary:
    """The actions that the log, the features or the settings name."""
    taken = log.table.seen("action", ~log.stops)
    return _vocabulary(log, "action", settings.actions, taken, _labels(features, "action"))


def _vocabulary(
    log: Log, column: str, listed: list[str], own: list[str], *others: list[str]
) -> Vocabulary:
    """The column's own labels, and those of other columns that are no spelling of one of them."""
    known = Vocabulary.of(column, listed, own)
    rows = log.table.indices(column, known, optional=True, strict=False)
    refuse_slips(log.table, known, rows, listed, remedy=list_it(column))
    for labels in others:
        known = Vocabulary.of(column, listed, [*known.labels, *known.lacking(labels)])
    return known


def _offers(
    features: Table | None, states: Vocabulary, actions: Vocabulary
) -> tuple[Array | None, Sparse | None]:
    """The pairs that the features table has a row for, and the moves; None if it does not say.

    A row whose features are all blank is for a pair that is not available.
    """
    if features is None or not features.filled("action"):
        return None, None
    blanks = [features.blanks(place) for place in feature_columns(features)]
    rows = ~np.all(blanks, axis=0)
    pair = features.indices("state", states) * len(actions) + features.indices("action", actions)
    n_pairs = len(states) * len(actions)
    available = np.bincount(pair[rows], minlength=n_pairs).reshape(len(states), -1) > 0
    if not features.filled("next_state"):
        return available, None
    moves = np.ones(rows.sum()), (pair[rows], features.indices("next_state", states)[rows])
    return available, sp.csr_array(moves, shape=(n_pairs, len(states)))

"""The change that `cvxbirl forecast` is asked about, read from its options and tables."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from cvxbirl.errors import InputError
from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.files.unread import unread_notes
from cvxbirl.model.problem import Problem
from cvxbirl.results.weights import columns


def closed(problem: Problem, labels: Sequence[str] = (), source: Path | None = None) -> Problem:
    """The model and its features, without these states and those of a table of closures.

    Its notes are those on that table.
    """
    mdp = problem.mdp
    notes: list[str] = []
    states = Vocabulary(mdp.states, "state")
    pairs = np.zeros((0, 2), int)
    if unknown := states.lacking(labels):
        raise InputError(f"--close: {states.unknown(unknown[0])}")
    whole = states.find(labels)
    if source:
        table = Table(source, "closures", ("state",))
        notes = unread_notes(table, ("state", "action"))
        state = table.indices("state", states)
        action = np.full(len(table), -1)
        if "action" in table:
            action = table.indices("action", Vocabulary(mdp.actions, "action"), optional=True)
        whole = np.append(whole, state[action < 0])
        pairs = np.column_stack([state, action])[action >= 0]
    if labels or source:
        mdp = mdp.without(whole, pairs)
    return Problem(mdp, None, problem.features, notes=notes)


@dataclass
class WeightChanges:
    """The arguments `weights` and `scale` of `Fit.effect`, and notes on the table of weights."""

    values: dict[str, float] = field(default_factory=dict)
    factors: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def weight_changes(
    names: Sequence[str], texts: Sequence[str], source: Path | None
) -> WeightChanges:
    """From a table, and then from texts such as "toll=2" or "fee*=0.5" in their order."""
    changes = WeightChanges()
    if source:
        table = Table(source, "weights", ("feature", "weight"))
        changes.notes = unread_notes(table, ("feature", "weight"))
        rows = table.indices("feature", Vocabulary(names, "feature"))
        repeats = pd.Index(rows).duplicated()
        if repeats.any():
            raise table.error(int(repeats.argmax()), "this feature is listed twice. Remove one.")
        changes.values = {names[k]: value for k, value in zip(rows, table.numbers("weight"))}
    for text in texts:
        name, _, number = (part.strip() for part in text.rpartition("="))
        value = np.nan
        with suppress(ValueError):
            value = float(number)
        if not (name and np.isfinite(value)):
            raise InputError(f'--weight: cannot read "{text}". Write NAME=2.5, or NAME*=0.5.')
        scales = name.endswith("*") and name not in names
        if scales:
            name = name[:-1].strip()
        columns(names, [name], "--weight")  # which refuses an unknown name
        if scales:
            changes.factors[name] = changes.factors.get(name, 1) * value
        else:
            changes.values[name] = value
            changes.factors.pop(name, None)
    return changes

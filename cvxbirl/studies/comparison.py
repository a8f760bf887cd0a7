"""`compare`: every method on the same data, scored the same way."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.fitting.progress import progress_line
from cvxbirl.model.endless import refuse_endless
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import NONE, Array, Seed
from cvxbirl.results.fit import Fit
from cvxbirl.results.goal_policies import policy_for_goal
from cvxbirl.studies import columns, lineup
from cvxbirl.studies.judge import Entry, Judge, Row
from cvxbirl.studies.splits import HELD_OUT, cross_validation, hold_out, independent_units
from cvxbirl.studies.summary import paired_interval

# Log-likelihoods per decision that are closer than this tie: the odds differ by a part in 2,000.
TIE = 5e-4


@dataclass(frozen=True, eq=False)
class Comparison:
    """The table, and what the report draws on. With folds, the fits are those of the first."""

    table: pd.DataFrame
    best: str | None  # the method that forecasts best; None if nothing was held out
    problem: Problem
    training: Problem
    held_out: float  # trajectories, over all folds
    folds: int | None
    fits: dict[str, Fit]
    rewards: dict[str, Array]  # (S, A) each, the truth's first
    policies: dict[str, Array]  # (S, A), of the methods that act by one and not by a reward
    caveats: tuple[str, ...]  # on the held-out scores

    @property
    def leaders(self) -> list[str]:
        """The best method, and those that tie with it, in the table's order."""
        if self.best is None:
            return []
        rivals = self.table[self.table["origin"].map(lineup.competes)]
        return list(rivals.index[rivals["difference"] > -TIE])


class ComparisonTable(pd.DataFrame):
    """What `compare` returns: its table, which also holds what `report` draws.

    A frame that is derived from it is a plain one, since its rows may no longer be those fits'.
    """

    _metadata: ClassVar[list[str]] = ["_comparison"]  # pandas pickles these too
    _comparison: Comparison


def compare(
    problem: Problem,
    methods: lineup.Methods = None,
    truth: ArrayLike | None = None,
    *,
    held_out: float = HELD_OUT,
    folds: int | None = None,
    transfer: Problem | None = None,
    rng: Seed = 0,
) -> pd.DataFrame:
    """Fit each method to the same trajectories, and score it on others that it has not seen.

    Args:
        problem: the model and its demonstrations.
        methods: names, posteriors or your own functions; or a dict that labels them. A function
            takes a problem, and returns a reward (a plain array), a `Policy` or a `Fit`. By
            default the seven main methods, and `ng-russell-lp` if the problem has a policy;
            with only preferences, `bradley-terry`.
        truth: the true reward. By default the problem's own, if it has one.
        held_out: the share of trajectories kept from every method, and used to score it.
        folds: cross-validate instead, so that each trajectory is held out in one of so many fits.
        transfer: another problem, with features of the same names and a known reward. Each
            answer is carried there, and its regret is `transfer_regret`.
        rng: seeds the split.

    Returns:
        A row for each method, then the reference rows `truth` (if it is known), `random` and
        `frequencies`. A method that fails has its reason in `error`. The manual's page on
        comparing methods defines each column. A model that was estimated from the log is
        estimated again from each split's training trajectories.
    """
    comparison = run_comparison(problem, methods, truth, held_out, folds, rng, transfer)
    if comparison.caveats:
        warnings.warn(" ".join(comparison.caveats), stacklevel=2)
    table = ComparisonTable(comparison.table.copy())
    table._comparison = comparison
    return table


@needs_memory("comparing methods", "features, states or trajectories")
def run_comparison(
    problem: Problem,
    methods: lineup.Methods = None,
    truth: ArrayLike | None = None,
    held_out: float = HELD_OUT,
    folds: int | None = None,
    rng: Seed = 0,
    transfer: Problem | None = None,
) -> Comparison:
    """`compare`, with the fits and rewards that a report needs as well as the table."""
    if not isinstance(problem, Problem):
        raise InputError(f"compare takes a Problem, not {type(problem).__name__}. See load.")
    refuse_endless(problem.mdp, "compare")
    truth = problem.reward if truth is None else truth
    chosen = lineup.label_methods(lineup.default_methods(problem) if methods is None else methods)
    references = lineup.references(chosen, truth is not None)
    splits = (
        [hold_out(problem, held_out, rng)]
        if folds is None
        else cross_validation(problem, folds, rng)
    )
    judges = [Judge(problem, split, truth, transfer) for split in splits]
    entries = _run({**chosen, **references}, judges)
    table, best = _tabulate(entries, problem, judges)
    firsts = {label: entries[label][0] for label in (*references, *chosen)}
    held = float(sum(split.testing.sum() for split in splits))
    if truth is None:
        table = table.drop(columns=[*columns.TRUTH_SCORES, "value_difference"])
    if transfer is None:
        table = table.drop(columns="transfer_regret")
    return Comparison(
        table,
        best,
        problem,
        judges[0].training,
        int(held) if held.is_integer() else held,
        folds,
        {label: entry.fit for label, entry in firsts.items() if entry.fit is not None},
        {label: entry.reward for label, entry in firsts.items() if entry.reward is not None},
        _policies(problem, firsts),
        _caveats(problem, judges) if held else (),
    )


def _policies(problem: Problem, entries: Mapping[str, Entry]) -> dict[str, Array]:
    """The policy of each entry that answers with one. With goals there is no one table to show."""
    if problem.has_goals:
        return {}
    mdp = problem.mdp
    return {
        label: policy_for_goal(mdp, entry.policy.probabilities, NONE, mdp.ends)
        for label, entry in entries.items()
        if entry.policy is not None and entry.entrant is not None
    }


def _caveats(problem: Problem, judges: Sequence[Judge]) -> tuple[str, ...]:
    """What an estimated model means for the held-out scores."""
    if problem.demos is None or problem.estimation is None:
        return ()
    caveats = []
    if not problem.estimation.can_be_repeated:
        caveats.append(
            "The model was stored without the way in which it was estimated, so held-out "
            "trajectories may have shaped it. Estimate it again, to have them left out."
        )
    trajectory = problem.demos.trajectory
    left_out = sum(judge.split.testing[trajectory] @ ~judge.scored for judge in judges)
    if left_out:
        caveats.append(
            f"Held-out decisions that no training trajectory repeats ({left_out:.12g}) are not "
            'scored, since unseen="closed" gives them away. That favours the frequencies; '
            'unseen="open" scores them all.'
        )
    return tuple(caveats)


def _run(
    methods: Mapping[str, lineup.Method | lineup.Reference], judges: Sequence[Judge]
) -> dict[str, list[Entry]]:
    """Each method's scored entry in each fold."""
    entries: dict[str, list[Entry]] = {label: [] for label in methods}
    with progress_line(None) as report:
        for fold, judge in enumerate(judges, 1):
            place = f"fold {fold} of {len(judges)}: " if len(judges) > 1 else ""
            for number, (label, method) in enumerate(methods.items(), 1):
                report(f"{place}row {number} of {len(methods)}")
                entries[label].append(judge.enter(method))
            report(f"{place}scoring")
            judge.score(attempts[-1] for attempts in entries.values())
    return entries


def _tabulate(
    entries: dict[str, list[Entry]], problem: Problem, judges: Sequence[Judge]
) -> tuple[pd.DataFrame, str | None]:
    """The table with each row's paired difference from the best method, and that method."""
    trajectory = np.arange(0) if problem.demos is None else problem.demos.trajectory
    lengths = np.array([np.bincount(trajectory, judge.scored) for judge in judges])
    copies = np.array([judge.split.testing for judge in judges]) * (lengths > 0)
    decisions = (lengths * copies).sum(axis=1)
    rows = {label: _over_folds(attempts, decisions) for label, attempts in entries.items()}
    scored = [label for label, row in rows.items() if "log_likelihood" in row]
    rivals = [label for label in scored if lineup.competes(str(rows[label]["origin"]))]
    best = max(rivals, key=lambda label: float(rows[label]["log_likelihood"] or 0), default=None)
    if best is not None:
        logs = {
            label: np.array([entry.card.log_probabilities for entry in entries[label]])
            for label in scored
        }
        for label in scored:
            units, totals = independent_units(problem, copies, logs[label] - logs[best], lengths)
            interval = paired_interval(totals[0], totals[1], units, len(scored) - 1)
            rows[label] |= dict(zip(columns.DIFFERENCE, interval))
    names = [*columns.COLUMNS, *columns.DIFFERENCE, *columns.VALUE_SCORES]
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="method"), names)
    return table.astype({columns.OWN_SCORE: float}), best


def _over_folds(entries: Sequence[Entry], decisions: Array) -> Row:
    """Held-out scores are per decision over all folds; other numbers are means of the folds."""
    rows = [entry.row for entry in entries]
    failed = next((row for row in rows if "error" in row), None)
    if failed:
        return {name: failed.get(name) for name in ("origin", "seconds", "error")}
    combined = dict(rows[0])
    for name, first in rows[0].items():
        values = [row.get(name) for row in rows]
        if isinstance(first, bool):
            combined[name] = any(values)
        elif isinstance(first, float) and len(rows) > 1:
            per_decision = name in (*columns.HELD_OUT_SCORES, columns.OWN_SCORE)
            weights = decisions if per_decision else None
            combined[name] = float(np.average(np.array(values, float), weights=weights))
    return combined

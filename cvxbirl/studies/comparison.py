"""`compare`: every method on the same data, scored the same way."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cvxbirl.errors import CvxbirlError, InputError
from cvxbirl.fitting.fit import fit
from cvxbirl.fitting.methods import DEFAULT, resolve
from cvxbirl.fitting.progress import progress_line
from cvxbirl.fitting.result import Fit
from cvxbirl.model.checks import positive
from cvxbirl.model.policies import one_hot
from cvxbirl.model.problem import Problem
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.arrays import Array, Seed
from cvxbirl.planning.hard import plan
from cvxbirl.studies import metrics

REFERENCES = ("random", "frequencies")
SCORES = ("agreement", "log_likelihood", "regret", "disagreement", "reward_distance")
COLUMNS = (*SCORES, "guarantee", "degenerate", "seconds", "error")


@dataclass(frozen=True, eq=False)
class Comparison:
    table: pd.DataFrame
    fits: dict[str, Fit]
    judge: "Judge"


def compare(
    problem: Problem,
    methods: Any = None,
    truth: Any = None,
    *,
    held_out: float = 0.2,
    rng: Seed = 0,
) -> pd.DataFrame:
    """A row for each method, and two for reference. docs/comparisons.md describes the columns.

    Args:
        methods: names, posteriors, or functions from a problem to a reward; or a dict that labels
            them. By default the seven named methods.
        truth: the true reward. By default the problem's own, if it has one.
        held_out: the share of trajectories kept from every method, and used to score it.
    """
    return run_comparison(problem, methods, truth, held_out, rng).table


def run_comparison(
    problem: Problem, methods: Any = None, truth: Any = None, held_out: float = 0.2, rng: Seed = 0
) -> Comparison:
    labelled = label_methods(methods)
    judge = Judge(
        problem, *split(problem, held_out, rng), problem.reward if truth is None else truth
    )
    rows = {}
    fits: dict[str, Fit] = {}
    with progress_line(None) as report:
        for number, (label, method) in enumerate(labelled.items(), 1):
            report(f"method {number} of {len(labelled)}")
            rows[label], result = judge.run(method)
            fits |= {label: result} if result else {}
    rows |= {name: judge.reference(name) for name in REFERENCES}
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="method"), list(COLUMNS))
    return Comparison(table if judge.truth else table.drop(columns=list(SCORES[2:])), fits, judge)


def label_methods(methods: Any) -> dict[str, Any]:
    """Each method under a distinct label, checked before any is run."""
    methods = list(DEFAULT) if methods is None else methods
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        methods = [methods]
    labelled: dict[str, Any] = {}
    for label, method in (
        methods.items() if isinstance(methods, Mapping) else ((None, m) for m in methods)
    ):
        own = (
            getattr(method, "__name__", type(method).__name__)
            if callable(method)
            else resolve(method)[0]
        )
        label = name = str(own if label is None else label)
        for number in range(2, len(labelled) + 4):
            label = f"{name} ({number})" if label in labelled or label in REFERENCES else label
        labelled[label] = method
    return labelled


def split(problem: Problem, held_out: float, rng: Seed) -> tuple[Array, Array]:
    """The training and the held-out trajectories. With fewer than two, none is held out."""
    if positive(held_out, "held_out", or_zero=True) >= 1:
        raise InputError(f"held_out must be a share below 1, not {held_out}.")
    count = 0 if problem.demos is None else len(problem.demos)
    order = np.random.default_rng(rng).permutation(count)
    cut = min(max(round(held_out * count), 1), count - 1) if held_out and count > 1 else 0
    return order[cut:], order[:cut]


class Judge:
    """Runs methods on the training trajectories and scores them. Each goal counts apart."""

    def __init__(self, problem: Problem, training: Array, testing: Array, truth: Any) -> None:
        self.problem, task = problem, problem.stacked
        self.mdp, self.counts, self.test_counts = task.mdp, task.counts, None
        self.training = problem.replace(reward=None)
        if problem.demos is not None and task.demos is not None:
            self.training = self.training.replace(demos=problem.demos.select(training), policy=None)
            self.counts = task.demos.select(training).counts(task.mdp)
            self.test_counts = task.demos.select(testing).counts(task.mdp) if len(testing) else None
        self.held_out = len(testing)
        self.truth = None if truth is None else metrics.Truth(self.mdp, self._per_goal(truth))

    def run(self, method: Any) -> tuple[dict[str, Any], Fit | None]:
        """A method's row, and its fit if it has one. A failure becomes the row's `error`."""
        row: dict[str, Any] = {}
        begin, result = time.perf_counter(), None
        try:
            answer = (
                method(self.training)
                if callable(method)
                else fit(self.training, method, progress=False)
            )
            row["seconds"] = time.perf_counter() - begin
            result = answer if isinstance(answer, Fit) else None
            reward = self._per_goal(result.reward if result else answer)
            row["guarantee"] = result.guarantee if result else None
            row["degenerate"] = (
                result.degenerate if result else not metrics.canonical(self.mdp, reward)[1]
            )
            if self.test_counts is not None:
                row |= metrics.held_out_scores(
                    metrics.calibrated_policy(self.mdp, reward, self.counts), self.test_counts
                )
            if self.truth:
                row |= self._against_truth(self._policy(reward, result))
                row["reward_distance"] = metrics.reward_distance(
                    self.mdp, reward, self.truth.reward
                )
        except Exception as error:  # a user's method may fail in any way, and the others still run
            row.setdefault("seconds", time.perf_counter() - begin)
            row["error"] = (
                str(error)
                if isinstance(error, CvxbirlError)
                else f"{type(error).__name__}: {error}"
            )
        return row, result

    def reference(self, name: str) -> dict[str, Any]:
        policy = metrics.frequencies(self.mdp, self.counts * (name == "frequencies"))
        scores = (
            {} if self.test_counts is None else metrics.held_out_scores(policy, self.test_counts)
        )
        return scores | self._against_truth(policy)

    def _policy(self, reward: Array, result: Fit | None) -> Array:
        if result and result.answers_with_policy:  # no plan recovers its mixed policy
            return result.policy
        if not metrics.canonical(self.mdp, reward)[1]:  # a plan would follow the rounding
            return self.mdp.uniform_policy
        return one_hot(self.mdp, plan(self.mdp, reward).policy)

    def _against_truth(self, policy: Array) -> dict[str, float]:
        if self.truth is None:
            return {}
        return {
            "regret": self.truth.regret(policy),
            "disagreement": self.truth.disagreement(policy),
        }

    def _per_goal(self, reward: Any) -> Array:
        copies = self.problem.n_goals
        return np.tile(pair_reward(self.problem.mdp, reward), (copies, 1)) * self.mdp.available


def display(table: pd.DataFrame) -> list[list[str]]:
    """A table of scores as rows of text, the header first, without the reasons for failures."""

    def cell(column: str, value: Any) -> str:
        if pd.isna(value):
            return ""
        if isinstance(value, bool | np.bool_):
            return "yes" if value else "no"
        return (
            format(value, {"seconds": ".2f", "log_likelihood": ".4f"}.get(column, ".3f"))
            if isinstance(value, float)
            else str(value)
        )

    shown = table.drop(columns="error", errors="ignore").reset_index(drop=table.index.name is None)
    rows = [[cell(*item) for item in row.items()] for row in shown.to_dict("records")]
    return [[column.replace("_", " ") for column in shown], *rows]

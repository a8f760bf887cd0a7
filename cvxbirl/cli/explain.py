"""`cvxbirl explain`: the set of all rewards that explain a policy or a noisy expert, in words."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from math import isinf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import cvxbirl as cb
from cvxbirl.cli.options import AllowImpossible, Estimate, Folder, Json, PolicyFile, Unseen, given
from cvxbirl.cli.output import reporting_errors, say, say_json, say_table
from cvxbirl.cli.proof_input import load_with
from cvxbirl.errors import InputError, UnexplainedError

if TYPE_CHECKING:
    from cvxbirl.numerics.arrays import Array

MAX_RANGES = 200  # each takes two linear programs
MAX_ROWS_SHOWN = 20  # of the safest policy
DEFAULT_PRIOR = "box(-1, 1)"
PARTLY_SEEN = (
    "The expert can reach states where it was not seen. Nothing is assumed of it there, so "
    "demonstrations in more states would narrow the ranges and the bounds."
)
NO_BOUND = (
    "No bound on regret was found, since the prior lets a loop gain. Let it give every loop a "
    "cost, or use a discount below 1."
)


def explain(
    folder: Folder,
    policy: PolicyFile = None,
    prior: Annotated[
        str | None, Option(help='The weights to consider: a prior\'s support, like "box(0, 5)".')
    ] = None,
    slack: Annotated[
        float | None,
        Option(help="For a noisy expert: the most reward that it loses. Needs a bounded --prior."),
    ] = None,
    nearest: Annotated[
        str | None, Option(help='Find the weights nearest to a guess, such as "1, -0.5".')
    ] = None,
    other: Annotated[
        Path | None, Option(help="Find the worst regret of this other policy.")
    ] = None,
    estimate: Estimate = False,
    unseen: Unseen = None,
    allow_impossible: AllowImpossible = False,
    json: Json = False,
) -> None:
    """Describe all the rewards that make a policy optimal, or an expert nearly so."""
    from cvxbirl.files.model_tables import ValuedTables

    with reporting_errors(json):
        options = given(policy=policy, unseen=unseen)
        options |= {"reward": None, "allow_impossible": allow_impossible}
        if slack is None:
            problem = load_with(folder, estimate, (), **options)
        else:
            _check_slack_options(prior, nearest)
            problem = _load_expert(folder, estimate, options)
        tables = ValuedTables(problem.mdp)
        rival = tables.policy(other) if other else None
        report: _Exact | _Near
        if slack is None:
            report = _explain_policy(problem, prior, nearest, rival)
        else:
            report = _explain_expert(problem, str(prior), slack, rival)
    report.notes = list(dict.fromkeys([*problem.notes, *tables.notes, *report.notes]))
    if json:
        return say_json(asdict(report))
    report.show()
    for note in report.notes:
        say(note)


@dataclass
class _Exact:
    """What a policy reveals. The fields are the keys of the JSON object."""

    prior: str
    relative: bool  # the ranges are `RewardSet.relative_ranges`
    conflict: list[list[str]]
    all_tie: bool
    ranges: dict[str, Array] | None = None
    widest_margin: float | None = None
    weights: dict[str, float] | None = None
    nearest: dict[str, float] | None = None
    worst_regret: float | None = None
    notes: list[str] = field(default_factory=list)

    def show(self) -> None:
        self._say_verdict()
        if self.widest_margin is not None and not self.all_tie:
            say(f"The widest margin is {self.widest_margin:.6g}.")
        _say_regret(self.worst_regret)
        points = {"widest margin": self.weights, "nearest": self.nearest}
        if not self.relative:
            return _say_weights(_range_columns(self.ranges) | points)
        _say_weights(points)
        if self.ranges:
            say(
                "\nA policy reveals neither the reward's scale nor a change that keeps every "
                "advantage, such as\nan added constant. These ranges set both aside: on average, "
                "an action not taken loses 1.\nFor ranges in your own units, give --prior."
            )
            _say_weights(_range_columns(self.ranges))

    def _say_verdict(self) -> None:
        some = "No" if self.conflict or self.all_tie else "Some"
        say(f"{some} weights within {self.prior} make the policy strictly optimal.")
        if len(self.conflict) == 1:
            say("Under all of them, another action is at least as good as this decision:")
        elif self.conflict:
            say(
                "These decisions contradict each other, though the rest can be met without any "
                "one of them:"
            )
        for state, action in self.conflict:
            say(f'  in state "{state}", the action "{action}"')


@dataclass
class _Near:
    """What a noisy expert reveals. The fields are the keys of the JSON object."""

    prior: str
    slack: float
    least_slack: float
    safest_regret: float
    safest_policy: list[dict[str, Any]]  # rows of state, action, probability and any goal
    ranges: dict[str, Array] | None = None
    worst_regret: float | None = None
    notes: list[str] = field(default_factory=list)

    def show(self) -> None:
        say(f"Some weights within {self.prior} bring the expert within {self.slack:g} of optimal.")
        say(f"The least slack that fits is {self.least_slack:.6g}.")
        _say_regret(self.worst_regret)
        _say_weights(_range_columns(self.ranges))
        say(f"\nThe safest policy loses at most {self.safest_regret:.6g}:\n")
        shown = self.safest_policy[:MAX_ROWS_SHOWN]
        rows = [[*list(row.values())[:-1], f"{row['probability']:.6g}"] for row in shown]
        say_table([list(shown[0]), *rows], left=len(shown[0]) - 1)
        if len(self.safest_policy) > len(shown):
            say(f"... and {len(self.safest_policy) - len(shown):,} more rows, which --json gives.")


def _explain_policy(
    problem: cb.Problem, prior: str | None, guess: str | None, rival: Array | None
) -> _Exact:
    """What the weights that make the problem's policy optimal have in common."""
    from cvxbirl.fitting.parsing import parse_prior

    mdp = problem.mdp
    names = problem.feature_names
    if problem.policy is None:
        raise InputError(
            "The folder has no policy.csv. Add one, give --policy FILE, or explain its "
            "demonstrations with --slack."
        )
    within = DEFAULT_PRIOR if prior is None else prior
    rewards = cb.RewardSet(mdp, problem.policy, problem.features, parse_prior(within))
    conflict = [[mdp.states[state], mdp.actions[action]] for state, action in rewards.conflict()]
    report = _Exact(within, prior is None, conflict, rewards.all_tie)
    if guess:
        with _noting(report.notes, UnexplainedError):
            report.nearest = dict(zip(names, rewards.nearest(guess.split(","))))
    if rival is not None:
        with _noting(report.notes, UnexplainedError):
            report.worst_regret = rewards.worst_regret(rival)
    if _few_enough(names, report.notes):
        with _noting(report.notes, InputError):
            ranges = rewards.relative_ranges() if report.relative else rewards.ranges()
            report.ranges = dict(zip(names, ranges))
    with _noting(report.notes, InputError):
        weights, report.widest_margin = rewards.widest_margin()
        report.weights = dict(zip(names, weights))
    return report


def _explain_expert(problem: cb.Problem, prior: str, slack: float, rival: Array | None) -> _Near:
    """What the weights that bring the expert within `slack` of optimal have in common."""
    from cvxbirl.fitting.parsing import parse_prior

    rewards = cb.RewardSet.near(problem, slack, parse_prior(prior))
    safest = rewards.safest_policy()
    rows = _policy_rows(problem.mdp, safest if isinstance(safest, dict) else {None: safest})
    report = _Near(prior, slack, rewards.least_slack, rewards.worst_regret(safest), rows)
    if rewards.is_partial:
        report.notes.append(PARTLY_SEEN)
    if isinf(report.safest_regret):
        report.notes.append(NO_BOUND)
    if rival is not None:
        report.worst_regret = rewards.worst_regret(rival)
    if _few_enough(problem.feature_names, report.notes):
        report.ranges = dict(zip(problem.feature_names, rewards.ranges()))
    return report


def _check_slack_options(prior: str | None, nearest: str | None) -> None:
    if prior is None:
        raise InputError(
            "--slack is measured in reward, so it needs a --prior that gives the reward a scale, "
            'such as "box([1, 0], [1, 10])" to hold the first of two weights at 1, or "simplex".'
        )
    if nearest:
        raise InputError("--nearest is for an optimal policy. Leave out --nearest or --slack.")


def _load_expert(folder: Path, estimate: bool, options: dict[str, Any]) -> cb.Problem:
    """The expert is the folder's demonstrations, unless it has none or --policy names another."""
    if "policy" in options:
        return load_with(folder, estimate, (), **options).replace(demos=None)
    return cb.load(folder, estimate=estimate, **options)


def _policy_rows(mdp: cb.MDP, by_goal: dict[int | None, Array]) -> list[dict[str, Any]]:
    """A row for each action that a policy may take, with its goal if there are several."""
    rows = []
    for goal, policy in by_goal.items():
        bound_for = {"goal": "" if goal is None else mdp.states[goal]} if len(by_goal) > 1 else {}
        for state, action in zip(*policy.nonzero()):
            decision = {"state": mdp.states[state], "action": mdp.actions[action]}
            rows.append(bound_for | decision | {"probability": policy[state, action]})
    return rows


@contextmanager
def _noting(notes: list[str], kind: type[InputError]) -> Iterator[None]:
    """One question that has no answer should not cost the others theirs."""
    try:
        yield
    except kind as error:
        notes.append(str(error))


def _few_enough(names: tuple[str, ...], notes: list[str]) -> bool:
    """Whether ranges are worked out for so many weights. If not, a note says so."""
    if len(names) > MAX_RANGES:
        notes.append(f"Ranges are left out above {MAX_RANGES} weights; see RewardSet.range_of.")
    return len(names) <= MAX_RANGES


def _range_columns(ranges: dict[str, Array] | None) -> dict[str, dict[str, float] | None]:
    """The ranges as two columns, "least" and "greatest", each by the weight's name."""
    return {
        side: {name: ends[at] for name, ends in (ranges or {}).items()}
        for at, side in enumerate(("least", "greatest"))
    }


def _say_regret(regret: float | None) -> None:
    if regret is not None:
        say(f"The other policy loses at most {regret:.6g} from the initial distribution.")


def _say_weights(columns: dict[str, dict[str, float] | None]) -> None:
    filled = {title: column for title, column in columns.items() if column}
    if filled:
        names = list(next(iter(filled.values())))[:MAX_RANGES]
        rows = [[name, *(f"{column[name]:.6g}" for column in filled.values())] for name in names]
        say()
        say_table([["weight", *filled], *rows])

"""`cvxbirl explain`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import cvxbirl as cb
from cvxbirl.cli.options import Estimate, Folder, Json, PolicyFile, given
from cvxbirl.cli.output import reporting_errors, say, say_json, say_table
from cvxbirl.cli.proofs import load_with
from cvxbirl.errors import InputError, UnexplainedError

MAX_RANGES = 200  # each takes two linear programs


def explain(
    folder: Folder,
    policy: PolicyFile = None,
    prior: Annotated[
        str, Option(help="The weights to consider: a prior's support.")
    ] = "box(-1, 1)",
    nearest: Annotated[
        str | None, Option(help='Find the weights nearest to a guess, such as "1, -0.5".')
    ] = None,
    other: Annotated[
        Path | None, Option(help="Find the worst regret of this other policy.")
    ] = None,
    estimate: Estimate = False,
    json: Json = False,
) -> None:
    """Describe all the rewards that make a policy optimal."""
    from cvxbirl.files.valued import ValuedTables
    from cvxbirl.fitting.parsing import parse_prior

    with reporting_errors(json):
        support = parse_prior(prior)
        problem = load_with(folder, estimate, ("policy",), reward=None, **given(policy=policy))
        mdp, names = problem.mdp, problem.feature_names
        rival = ValuedTables(mdp).policy(other) if other else None
        assert problem.policy is not None
        rewards = cb.RewardSet(mdp, problem.policy, problem.features, support)
        conflict = [
            [mdp.states[state], mdp.actions[action]] for state, action in rewards.conflict()
        ]
        record: dict[str, Any] = dict.fromkeys(
            ("ranges", "widest_margin", "weights", "nearest", "worst_regret")
        )
        record |= {"conflict": conflict, "notes": list(problem.notes)}
        try:
            if nearest:
                record["nearest"] = dict(zip(names, rewards.nearest(nearest.split(","))))
            if rival is not None:
                record["worst_regret"] = rewards.worst_regret(rival)
            if len(names) <= MAX_RANGES:
                record["ranges"] = dict(zip(names, rewards.ranges()))
            else:
                record["notes"].append(
                    f"Ranges are left out above {MAX_RANGES} weights; see RewardSet.range_of."
                )
        except UnexplainedError as error:
            record["notes"].append(str(error))
        try:
            weights, record["widest_margin"] = rewards.widest_margin()
            record["weights"] = dict(zip(names, weights))
        except InputError as error:
            record["notes"].append(str(error))
    say_json(record) if json else _say_explanation(record, prior)


def _say_explanation(record: dict[str, Any], prior: str) -> None:
    conflict = record["conflict"]
    if not conflict:
        say(f"Some weights within {prior} make the policy strictly optimal.")
    else:
        say(f"No weights within {prior} make the policy strictly optimal.")
        say(
            "These decisions contradict each other, though the rest can be met without any one of "
            "them:"
            if len(conflict) > 1
            else "Under all of them, another action is at least as good as this decision:"
        )
        for state, action in conflict:
            say(f'  in state "{state}", the action "{action}"')
    if record["widest_margin"] is not None:
        say(f"The widest margin is {record['widest_margin']:.6g}.")
    if record["worst_regret"] is not None:
        say(
            f"The other policy loses at most {record['worst_regret']:.6g} from the initial "
            "distribution."
        )
    ranges = record["ranges"] or {}
    columns = {
        side: {name: ends[at] for name, ends in ranges.items()}
        for at, side in enumerate(("least", "greatest"))
    }
    columns |= {"widest margin": record["weights"], "nearest": record["nearest"]}
    if columns := {title: column for title, column in columns.items() if column}:
        names = list(next(iter(columns.values())))[:MAX_RANGES]
        say()
        say_table(
            [
                ["weight", *columns],
                *([name, *(f"{c[name]:.6g}" for c in columns.values())] for name in names),
            ]
        )
    if ranges:
        say(
            "\nRanges include weights under which actions tie, such as zero. Narrow --prior to "
            "see more."
        )
    for note in dict.fromkeys(record["notes"]):
        say(note)

"""`cvxbirl certify` and `verify`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import cvxbirl as cb
from cvxbirl.cli.options import (
    Estimate,
    Folder,
    Json,
    PolicyFile,
    RewardFile,
    Unseen,
    given,
    input_files,
)
from cvxbirl.cli.output import reporting_errors, say, say_json
from cvxbirl.cli.status import REFUTED, UNDECIDED
from cvxbirl.errors import InputError

Endless = Annotated[
    str | None,
    Option(
        metavar="allowed|forbidden",
        help="At discount 1: may a policy go on for ever? In place of the folder's setting.",
    ),
]


def certify(
    folder: Folder,
    reward: RewardFile = None,
    policy: PolicyFile = None,
    out: Annotated[Path | None, Option(help="A file for the certificate.")] = None,
    tolerance: Annotated[
        float | None, Option(help="The regret that counts as near-optimal.")
    ] = None,
    from_initial: Annotated[
        bool, Option("--from-initial", help="Only from the initial distribution.")
    ] = False,
    budget: Annotated[
        int | None, Option(help="The most states in an exact solve; 1100 by default.")
    ] = None,
    endless: Endless = None,
    estimate: Estimate = False,
    unseen: Unseen = None,
    json: Json = False,
) -> None:
    """Prove whether a policy is optimal for a reward."""
    from cvxbirl.files.atomic import check_target

    with reporting_errors(json):
        if out:
            check_target(out, input_files(folder, reward, policy))
        tables = given(reward=reward, policy=policy)
        problem = _proof_problem(folder, estimate, unseen, endless, ("reward", "policy"), tables)
        options = given(tolerance=tolerance, budget=budget)
        certificate = cb.certify(
            problem.mdp, problem.reward, problem.policy, from_initial=from_initial, **options
        )
        if out:
            certificate.save(out)
    if json:
        say_json(certificate.summary() | {"notes": problem.notes})
    else:
        say("\n".join([str(certificate), *problem.notes]))
        if out:
            say(f"Wrote {out}.")
    raise Exit({"suboptimal": REFUTED, "undecided": UNDECIDED}.get(certificate.verdict, 0))


def verify(
    file: Annotated[Path, Argument(help="A certificate.", show_default=False)],
    problem: Annotated[Path | None, Option(help="A problem folder that it must be about.")] = None,
    reward: RewardFile = None,
    policy: PolicyFile = None,
    endless: Endless = None,
    estimate: Estimate = False,
    unseen: Unseen = None,
    json: Json = False,
) -> None:
    """Check a certificate, and print what it proves."""
    with reporting_errors(json):
        tables = given(reward=reward, policy=policy)
        if (tables or endless) and not problem:
            raise InputError(
                "--reward, --policy and --endless need --problem, the folder with their model."
            )
        about = _proof_problem(problem, estimate, unseen, endless, (), tables) if problem else None
        claim = cb.verify(file, about)
    if json:
        record = asdict(claim)
        record["witness"] = record.pop("witness_labels")
        return say_json(record | {"valid": True, "stuck": math.isinf(claim.regret_lower)})
    say(f"The proof is valid.\n{claim}")


def _proof_problem(
    folder: Path,
    estimate: bool,
    unseen: str | None,
    endless: str | None,
    needed: tuple[str, ...],
    tables: dict[str, Path],
) -> "cb.Problem":
    """A proof reads no features, unless they say which states and pairs an estimated model has."""
    unread = {} if estimate else {"features": None}
    problem = load_with(folder, estimate, needed, unseen=unseen, **unread, **tables)
    return problem if endless is None else problem.replace(mdp=problem.mdp.replace(endless=endless))


def load_with(
    folder: Path, estimate: bool, needed: tuple[str, ...], **options: Any
) -> "cb.Problem":
    """A problem with the needed tables. Demonstrations are read only to estimate its model."""
    unread: dict[str, Any] = {} if estimate else {"demonstrations": None}
    problem = cb.load(folder, estimate=estimate, preferences=None, **unread, **options)
    for name in needed:
        if getattr(problem, name) is None:
            raise InputError(f"{folder} has no {name}.csv. Add one, or give --{name} FILE.")
    return problem

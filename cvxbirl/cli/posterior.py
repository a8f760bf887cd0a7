"""`cvxbirl posterior`: draws for a problem folder, a regret bound and a robust policy."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import cvxbirl as cb
from cvxbirl.cli.options import (
    AllowImpossible,
    Estimate,
    Folder,
    Json,
    PolicyFile,
    Seed,
    Unseen,
    given,
    input_files,
)
from cvxbirl.cli.output import reporting_errors, say, say_json
from cvxbirl.errors import InputError, SamplingError

if TYPE_CHECKING:
    from cvxbirl.files.stored import StoredFormat
    from cvxbirl.regions.robust import RobustPolicy

DRAWS = "draws.npz"
WEIGHTS = "weights.csv"
ROBUST = "robust_policy.csv"
UNTRUSTED = "untrusted_draws.npz"


def posterior(
    folder: Folder,
    method: Annotated[
        str,
        Option(help="causal-maxent, boltzmann, maxent, bradley-terry, or one+bradley-terry."),
    ] = "causal-maxent",
    out: Annotated[
        Path | None, Option(help=f"A folder for {DRAWS}, {WEIGHTS} and any {ROBUST}.")
    ] = None,
    prior: Annotated[
        str | None, Option(help='Such as "gaussian(2)" or "laplace(1) * box(0, inf)".')
    ] = None,
    beta: Annotated[float | None, Option(help="For boltzmann and bradley-terry.")] = None,
    horizon: Annotated[int | None, Option(help="Steps after which nothing is earned.")] = None,
    draws: Annotated[int, Option(help="Kept from each chain.")] = 1000,
    chains: Annotated[int, Option(help="Independent runs, whose agreement is the check.")] = 4,
    workers: Annotated[int | None, Option(help="Processes; by default one for each core.")] = None,
    regret: Annotated[
        bool, Option("--regret", help="Bound the regret of the folder's policy, or of --policy.")
    ] = False,
    policy: PolicyFile = None,
    robust: Annotated[
        bool, Option("--robust", help="Find the policy that does best under the worst draws.")
    ] = False,
    level: Annotated[float, Option(help="The probability for --regret and --robust.")] = 0.95,
    mean_share: Annotated[
        float, Option(min=0, max=1, help="With --robust: the mean's share of the objective.")
    ] = 0,
    baseline: Annotated[
        str,
        Option(
            metavar="none|expert|policy",
            help="With --robust: measure returns against the expert's, or the folder's policy's.",
        ),
    ] = "none",
    seed: Seed = 0,
    estimate: Estimate = False,
    unseen: Unseen = None,
    allow_impossible: AllowImpossible = False,
    json: Json = False,
) -> None:
    """Draw rewards from the posterior, bound a policy's regret, and find a safe policy."""
    from cvxbirl.fitting.parsing import build_method
    from cvxbirl.model.checks import check_level
    from cvxbirl.model.labels import choice

    with reporting_errors(json):
        chosen = build_method(method, prior, **given(beta=beta))
        baseline = choice(baseline, ("none", "expert", "policy"), "baseline")
        check_level(level)
        if not robust and (mean_share or baseline != "none"):
            raise InputError("--mean-share and --baseline belong to --robust. Add it.")
        if out:
            _check_output(out, input_files(folder, policy))
        reading = given(policy=policy, unseen=unseen, allow_impossible=allow_impossible)
        problem = cb.load(folder, estimate=estimate, **reading)
        problem = problem if horizon is None else problem.with_horizon(horizon)
        regret = regret or policy is not None
        _check_problem(problem, folder, regret or baseline == "policy", robust)
        found = _sample(problem, chosen, out, draws=draws, chains=chains, workers=workers, rng=seed)
        if out:  # at once, so that a later failure does not lose the draws
            _write(out, found)
        bound = None
        safe = None
        if regret and problem.policy is not None:
            bound = found.regret_bound(problem.policy, level)
        if robust:
            against = found.policy if baseline == "expert" else problem.policy
            against = None if baseline == "none" else against
            safe = cb.robust_policy(problem.mdp, found, level, mean_share, against)
        if out and safe:
            _write(out, found, safe)
        if json:
            return say_json(_record(found, level, bound, safe))
        _say(found, level, bound, safe, out)


def _folder_format() -> "StoredFormat":
    """That of draws, with the tables that this command writes beside them."""
    from cvxbirl.results.draws import DRAWS_FORMAT

    return replace(DRAWS_FORMAT, companions=(WEIGHTS, ROBUST))


def _check_output(out: Path, inputs: tuple[Path, ...]) -> None:
    from cvxbirl.files.atomic import check_target

    _folder_format().check_output(out, inputs)
    check_target(out / UNTRUSTED, inputs)


def _check_problem(problem: "cb.Problem", folder: Path, needs_policy: bool, robust: bool) -> None:
    """Refuse, before sampling, what would fail after it."""
    if needs_policy and problem.policy is None:
        raise InputError(f"{folder} has no policy.csv. Add one, or give --policy FILE.")
    if robust and problem.has_goals:
        raise InputError(
            "--robust finds one policy, but these trajectories have goals, which each need their "
            "own. Leave it out, or leave out the column `goal`."
        )


def _sample(
    problem: "cb.Problem", method: "str | cb.Posterior", out: Path | None, **options: Any
) -> "cb.Draws":
    """The draws. If they cannot be trusted, they are saved under another name, and it raises."""
    try:
        return cb.sample_posterior(problem, method, **options)
    except SamplingError as error:
        if out:
            error.draws.save(out / UNTRUSTED)
            raise SamplingError(f"{error} They are in {out / UNTRUSTED}.", error.draws) from None
        raise


def _write(out: Path, draws: "cb.Draws", safe: "RobustPolicy | None" = None) -> None:
    """A robust policy from other draws is removed, or it would seem to belong to these."""
    from cvxbirl.files.writing import TableWriters, frame_writer
    from cvxbirl.results.draws import draws_writer

    mdp = draws.features.mdp
    contents = {DRAWS: draws_writer(draws), WEIGHTS: frame_writer(draws.table().reset_index())}
    if safe:
        contents[ROBUST] = TableWriters(mdp.states, mdp.actions).policy(safe.policy)
    _folder_format().write_folder(out, contents)


def _record(
    draws: "cb.Draws", level: float, bound: float | None, safe: "RobustPolicy | None"
) -> dict[str, Any]:
    mdp = draws.features.mdp
    record = draws.summary() | {"level": level}
    if bound is not None:
        record["regret_bound"] = bound
    if safe:
        record["robust_policy"] = vars(safe) | {"states": mdp.states, "actions": mdp.actions}
    return record


def _say(
    draws: "cb.Draws",
    level: float,
    bound: float | None,
    safe: "RobustPolicy | None",
    out: Path | None,
) -> None:
    say(draws)
    if bound is not None:
        say(f"With probability {100 * level:g}%, the policy's regret is at most {bound:.6g}.")
    if safe:
        advice = "" if out else " Give --out or --json to see its choices."
        say(f"Robust: {safe}{advice}")
    if out:
        written = f"{DRAWS}, {ROBUST}" if safe else DRAWS
        say(f"Wrote {written} and {WEIGHTS} to {out}.")

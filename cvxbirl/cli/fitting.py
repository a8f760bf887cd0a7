"""`cvxbirl fit`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import cvxbirl as cb
from cvxbirl.cli.options import (
    AllowImpossible,
    Estimate,
    Folder,
    Json,
    Seed,
    Unseen,
    given,
    input_files,
)
from cvxbirl.cli.output import reporting_errors, say, say_json

_METHODS = (
    "ng-russell, max-margin, mwal, policy-matching, maxent, causal-maxent or boltzmann; "
    "ng-russell-paper, mmp-paper and ng-russell-lp (for a policy) are the programs as printed."
)


def fit(
    folder: Folder,
    method: Annotated[str, Option(help=_METHODS, show_default=False)],
    out: Annotated[
        Path | None, Option(help="A folder for fit.json, reward.csv and policy.csv.")
    ] = None,
    prior: Annotated[
        str | None,
        Option(help='Such as "flat", "gaussian(2) * box(0, inf)" or "fixed(u_turn=-20)".'),
    ] = None,
    start: Annotated[
        str | None, Option(help='A first guess at the weights, in order, such as "10, 2".')
    ] = None,
    beta: Annotated[
        float | None, Option(help="For boltzmann, policy-matching and mmp-paper.")
    ] = None,
    signed: Annotated[
        bool | None, Option("--signed", help="For mwal: the features' signs are unknown.")
    ] = None,
    power: Annotated[int | None, Option(help="For mmp-paper: 1 or 2.")] = None,
    margin: Annotated[float | None, Option(help="For mmp-paper: its loss.")] = None,
    errors: Annotated[
        str, Option(help="Standard errors: auto, scores, hessian or clustered.")
    ] = "auto",
    optimiser: Annotated[str, Option(help="auto, convex or regions.")] = "auto",
    solver: Annotated[str | None, Option(help="A cvxpy solver, for the convex methods.")] = None,
    restarts: Annotated[int | None, Option(help="Random restarts, for the other methods.")] = None,
    max_iterations: Annotated[int | None, Option(help="For each start; 1000 by default.")] = None,
    scheduler: Annotated[
        str | None, Option(help="The address of a Dask scheduler, to fit route choice on.")
    ] = None,
    seed: Seed = 0,
    estimate: Estimate = False,
    unseen: Unseen = None,
    allow_impossible: AllowImpossible = False,
    json: Json = False,
) -> None:
    """Recover a reward from demonstrations, or from a policy."""
    from cvxbirl.fitting.parsing import build_method, parse_numbers
    from cvxbirl.fitting.storage import check_output, save_folder

    with reporting_errors(json):
        posterior = build_method(
            method, prior, **given(beta=beta, signed=signed, power=power, margin=margin)
        )
        if out:
            check_output(out, input_files(folder))
        problem = cb.load(
            folder, estimate=estimate, unseen=unseen, allow_impossible=allow_impossible
        )
        options = given(
            solver=solver, restarts=restarts, max_iterations=max_iterations, scheduler=scheduler
        )
        if start is not None:
            options["start"] = parse_numbers(start, "--start")
        result = cb.fit(problem, posterior, optimiser=optimiser, errors=errors, rng=seed, **options)
        if out:
            save_folder(result, out)
        if json:
            tables = ("states", "actions", "reward", "policy")
            return say_json(result.summary() | {name: getattr(result, name) for name in tables})
        say(result)
        if out:
            say(f"Wrote fit.json, reward.csv and policy.csv to {out}.")

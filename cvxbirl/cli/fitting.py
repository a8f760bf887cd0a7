"""`cvxbirl fit`: `fit`, `fit_discount` or `fit_mixture` for a problem folder."""

from pathlib import Path
from typing import Annotated, Any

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
    "ng-russell, max-margin, mmp, mwal, apprenticeship, policy-matching, maxent, causal-maxent or "
    "boltzmann; bradley-terry for preferences, and such as causal-maxent+bradley-terry for both; "
    "ng-russell-paper, mmp-paper, maxent-paper and ng-russell-lp (for a policy) are the methods "
    "as printed."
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
    loss: Annotated[
        float | None, Option(help="For mmp: the loss of each action off the trajectory.")
    ] = None,
    penalty: Annotated[
        float | None, Option(help="For mmp and ng-russell-lp: the penalty on large weights.")
    ] = None,
    horizon: Annotated[
        int | None, Option(help="Steps after which nothing is earned.", show_default=False)
    ] = None,
    estimate_discount: Annotated[
        bool, Option("--estimate-discount", help="Fit the discount too, with its interval.")
    ] = False,
    types: Annotated[int | None, Option(help="Fit this many hidden types of expert.")] = None,
    shared: Annotated[
        list[str] | None,
        Option(help="With --types: a feature whose weight they share. Repeatable."),
    ] = None,
    errors: Annotated[
        str | None,
        Option(help="Standard errors: auto (the default), scores, hessian or clustered."),
    ] = None,
    optimiser: Annotated[str | None, Option(help="auto (the default), convex or regions.")] = None,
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
    from cvxbirl.results.fit import folder_format, save_folder

    with reporting_errors(json):
        parameters = given(
            beta=beta, signed=signed, power=power, margin=margin, loss=loss, penalty=penalty
        )
        posterior = build_method(method, prior, **parameters)
        if out:
            folder_format().check_output(out, input_files(folder))
        problem = cb.load(
            folder, estimate=estimate, unseen=unseen, allow_impossible=allow_impossible
        )
        problem = problem if horizon is None else problem.with_horizon(horizon)
        options = given(
            start=None if start is None else parse_numbers(start, "--start"),
            errors=errors,
            optimiser=optimiser,
            solver=solver,
            restarts=restarts,
            max_iterations=max_iterations,
            scheduler=scheduler,
        )
        if types is not None:
            options |= given(estimate_discount=estimate_discount or None)
            return _fit_types(problem, types, posterior, shared or [], seed, options, out, json)
        if shared:
            raise cb.InputError("--shared names what hidden types share. Give --types too.")
        estimator = cb.fit_discount if estimate_discount else cb.fit
        result = estimator(problem, posterior, rng=seed, **options)
        if out:
            save_folder(result, out)
        if json:
            tables = ("states", "actions", "reward", "policy")
            return say_json(result.summary() | {name: getattr(result, name) for name in tables})
        say(result)
        if out:
            say(f"Wrote fit.json, reward.csv and policy.csv to {out}.")


def _fit_types(
    problem: "cb.Problem",
    types: int,
    method: "str | cb.Posterior",
    shared: list[str],
    seed: int,
    options: dict[str, Any],
    out: Path | None,
    json: bool,
) -> None:
    """Fit a mixture, with those of the command's options that apply to one, and print it."""
    from cvxbirl.results.mixture import MIXTURE_FORMAT

    if unused := sorted(set(options) - {"restarts", "max_iterations"}):
        raise cb.InputError(
            f"--types cannot be used with --{unused[0].replace('_', '-')}. Leave one out."
        )
    if "restarts" in options:
        options["starts"] = options.pop("restarts") + 1
    mixture = cb.fit_mixture(problem, types, method, shared, rng=seed, **options)
    if out:
        mixture.save(out / MIXTURE_FORMAT.head)
    if json:
        membership = dict(zip(mixture.trajectories, mixture.membership))
        return say_json(mixture.summary() | {"membership": membership})
    say(mixture)
    if out:
        say(f"Wrote {MIXTURE_FORMAT.head} to {out}.")

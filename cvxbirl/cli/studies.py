"""`cvxbirl compare` and `sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import cvxbirl as cb
from cvxbirl.cli.options import AllowImpossible, Estimate, Folder, Json, Seed, Unseen, input_files
from cvxbirl.cli.output import reporting_errors, say, say_json, say_table

if TYPE_CHECKING:
    from cvxbirl.studies.comparison import Comparison

SWEEP_SCORES = (
    "failed",
    "agreement",
    "log_likelihood",
    "difference",
    "regret",
    "transfer_regret",
    "seconds",
)


def compare(
    folder: Folder,
    report: Annotated[Path | None, Option(help="An HTML file for the report.")] = None,
    method: Annotated[
        list[str] | None, Option(help="A method to run; repeat for more. By default the main ones.")
    ] = None,
    held_out: Annotated[float, Option(help="The share of trajectories kept for scoring.")] = 0.2,
    folds: Annotated[
        int | None, Option(help="Cross-validate with this many folds, in place of --held-out.")
    ] = None,
    transfer: Annotated[
        Path | None,
        Option(help="Another problem's folder, with a reward. Each answer is also scored there."),
    ] = None,
    seed: Seed = 0,
    estimate: Estimate = False,
    unseen: Unseen = None,
    allow_impossible: AllowImpossible = False,
    json: Json = False,
) -> None:
    """Run the methods on the same data, and score them the same way."""
    from cvxbirl.files.atomic import check_target
    from cvxbirl.studies.comparison import run_comparison
    from cvxbirl.studies.conclusion import conclusion

    with reporting_errors(json):
        inputs = input_files(folder, *(input_files(transfer) if transfer else ()))
        if report:
            from cvxbirl.studies.report import write_report

            check_target(report, inputs)
        problem = cb.load(
            folder, estimate=estimate, unseen=unseen, allow_impossible=allow_impossible
        )
        names = [name for listed in method for name in listed.split(",")] if method else None
        target = cb.load(transfer) if transfer else None
        comparison = run_comparison(problem, names, None, held_out, folds, seed, target)
        if report:
            write_report(comparison, report, f"Rewards for {folder.resolve().name}")
    if json:
        return say_json(
            {
                "methods": comparison.table.to_dict("index"),
                "best": comparison.best,
                "conclusion": conclusion(comparison),
                "held_out": comparison.held_out,
                "notes": problem.notes,
            }
        )
    _say_comparison(comparison)
    if report:
        say(f"Wrote {report}.")


def _say_comparison(comparison: "Comparison") -> None:
    from cvxbirl.studies.columns import FIT_TABLE, FORECAST_TABLE, display
    from cvxbirl.studies.conclusion import conclusion

    table = comparison.table
    say_table(display(table, FIT_TABLE), left=2)
    if comparison.held_out:
        say(f"\nPer decision, on the held-out trajectories ({comparison.held_out:.12g}):\n")
        say_table(display(table, FORECAST_TABLE))
    say()
    failures = [f"{name} failed: {error}" for name, error in table["error"].dropna().items()]
    for line in (*conclusion(comparison), *failures, *comparison.problem.notes):
        say(line)


def sweep(
    study: Annotated[Path, Argument(help="A study's TOML file.", show_default=False)],
    out: Annotated[
        Path,
        Option(
            help="A folder for results.csv. Give it again to resume or add.", show_default=False
        ),
    ],
    workers: Annotated[
        int | None, Option(help="Local processes; by default one for each core.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(help="The address of a Dask scheduler to run on.")
    ] = None,
    json: Json = False,
) -> None:
    """Run worlds or folders x methods x amounts of data x seeds."""
    from cvxbirl.studies.columns import display
    from cvxbirl.studies.store import EXPERT_KEYS
    from cvxbirl.studies.summary import summarise

    with reporting_errors(json):
        results = cb.sweep(study, out, workers=workers, scheduler=scheduler)
    summary = summarise(results)
    if json:
        return say_json(
            {
                "runs": len(results),
                "results": str(out / "results.csv"),
                "summary": summary.to_dict("records"),
            }
        )
    varied = [key for key in EXPERT_KEYS if key in summary and summary[key].nunique() > 1]
    keys = ["world", *varied, "method", "trajectories"]
    say_table(display(summary, [*keys, *SWEEP_SCORES]), left=len(keys) - 1)
    say(
        f"\nMeans over seeds. The {len(results)} runs are in results.csv, and intervals in "
        f"summary.csv, in {out}."
    )

"""`cvxbirl compare` and `sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import cvxbirl as cb
from cvxbirl.cli.options import AllowImpossible, Estimate, Folder, Json, Seed, input_files
from cvxbirl.cli.output import reporting_errors, say, say_json, say_table


def compare(
    folder: Folder,
    report: Annotated[Path | None, Option(help="An HTML file for the report.")] = None,
    method: Annotated[
        list[str] | None, Option(help="A method to run; repeat for more. By default all seven.")
    ] = None,
    held_out: Annotated[float, Option(help="The share of trajectories kept for scoring.")] = 0.2,
    seed: Seed = 0,
    estimate: Estimate = False,
    allow_impossible: AllowImpossible = False,
    json: Json = False,
) -> None:
    """Run the methods on the same data, and score them the same way."""
    from cvxbirl.files.atomic import check_target
    from cvxbirl.studies.comparison import display, run_comparison

    with reporting_errors(json):
        if report:
            from cvxbirl.studies.report import write_report

            check_target(report, input_files(folder))
        problem = cb.load(folder, estimate=estimate, allow_impossible=allow_impossible)
        names = [name for listed in method for name in listed.split(",")] if method else None
        comparison = run_comparison(problem, names, None, held_out, seed)
        if report:
            write_report(comparison, report, f"Rewards for {folder.resolve().name}")
    table, scored = comparison.table, comparison.judge.held_out
    if json:
        return say_json(
            {"methods": table.to_dict("index"), "held_out": scored, "notes": problem.notes}
        )
    say_table(display(table))
    say(f"\nAgreement and log likelihood are per decision, on {scored} held-out trajectories.")
    failures = [f"{name} failed: {error}" for name, error in table["error"].dropna().items()]
    for line in (*failures, *problem.notes, *([f"Wrote {report}."] if report else [])):
        say(line)


def sweep(
    study: Annotated[Path, Argument(help="A study's TOML file.", show_default=False)],
    out: Annotated[
        Path,
        Option(help="A folder for results.csv. Give the same one to resume.", show_default=False),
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
    from cvxbirl.studies.comparison import display
    from cvxbirl.studies.sweeps import summarise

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
    shown = [
        "world",
        "method",
        "trajectories",
        "failed",
        "agreement",
        "log_likelihood",
        "regret",
        "seconds",
    ]
    say_table(display(summary[shown].dropna(axis=1, how="all")), left=2)
    say(
        f"\nMeans over seeds. Wrote {len(results)} runs to results.csv, and intervals to "
        f"summary.csv, in {out}."
    )

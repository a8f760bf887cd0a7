"""`cvxbirl compare` and `sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import cvxbirl as cb
from cvxbirl.cli.options import AllowImpossible, Estimate, Folder, Json, Seed, Unseen, input_files
from cvxbirl.cli.output import reporting_errors, say, say_json, say_table

if TYPE_CHECKING:
    import pandas as pd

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

Latex = Annotated[Path | None, Option("--table", help="A .tex file for a table of the scores.")]
Columns = Annotated[
    list[str] | None, Option(help="A column of --table; repeat for more. By default the main ones.")
]
Digits = Annotated[int, Option(min=1, help="The decimals in --table.")]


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
    table: Latex = None,
    column: Columns = None,
    digits: Digits = 4,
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
        columns = _checked_columns(table, column, (*inputs, *filter(None, [report])))
        problem = cb.load(
            folder, estimate=estimate, unseen=unseen, allow_impossible=allow_impossible
        )
        names = _split(method)
        target = cb.load(transfer) if transfer else None
        comparison = run_comparison(problem, names, None, held_out, folds, seed, target)
        if report:
            write_report(comparison, report, f"Rewards for {folder.resolve().name}")
        if table:
            _write_table(comparison.table, table, digits, columns)
    if json:
        return say_json(
            {
                "methods": comparison.table.to_dict("index"),
                "best": comparison.best,
                "leaders": comparison.leaders,
                "conclusion": conclusion(comparison),
                "held_out": comparison.held_out,
                "notes": problem.notes,
            }
        )
    _say_comparison(comparison)
    for path in filter(None, [report, table]):
        say(f"Wrote {path}.")


def _split(options: list[str] | None) -> list[str] | None:
    """The names of an option that may be repeated, or hold several with commas between."""
    return [name for listed in options for name in listed.split(",")] if options else None


def _checked_columns(
    table: Path | None, column: list[str] | None, inputs: tuple[Path, ...]
) -> list[str] | None:
    """The columns of --table. A slip in either is refused before the long work."""
    from cvxbirl.files.atomic import check_target
    from cvxbirl.model.labels import choice
    from cvxbirl.studies.columns import COLUMNS, RANKED

    names = _split(column)
    if table:
        check_target(table, inputs)
    elif names:
        raise cb.InputError("--column chooses the columns of --table. Give that a file too.")
    return names and [
        choice(name, (*COLUMNS, *RANKED, "runs", "failed"), "column") for name in names
    ]


def _write_table(
    results: "pd.DataFrame", path: Path, digits: int, columns: list[str] | None
) -> None:
    from cvxbirl.files.atomic import write_files

    write_files({path: cb.table(results, digits, columns=columns).to_latex()})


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
    table: Latex = None,
    column: Columns = None,
    digits: Digits = 4,
    plot: Annotated[
        Path | None,
        Option(help="A .png, .pdf or .svg file for a score against the amount of data."),
    ] = None,
    score: Annotated[str, Option(help="The score of --plot.")] = "log_likelihood",
    json: Json = False,
) -> None:
    """Run worlds or folders x methods x amounts of data x seeds."""
    from cvxbirl.studies.columns import display
    from cvxbirl.studies.store import SWEEP
    from cvxbirl.studies.summary import setting_keys, summarise

    with reporting_errors(json):
        inputs = (study, *(out / name for name in (SWEEP.head, *SWEEP.companions)))
        columns = _checked_columns(table, column, inputs)
        if plot:
            _check_plot(plot, score, (*inputs, *filter(None, [table])))
        results = cb.sweep(study, out, workers=workers, scheduler=scheduler)
        if table:
            _write_table(results, table, digits, columns)
        if plot:
            _write_plot(results, plot, score)
    summary = summarise(results)
    if json:
        return say_json(
            {
                "runs": len(results),
                "results": str(out / "results.csv"),
                "summary": summary.to_dict("records"),
            }
        )
    keys = [*setting_keys(summary)[:-1], "method", "trajectories"]
    say_table(display(summary, [*keys, *SWEEP_SCORES]), left=len(keys) - 1)
    say(
        f"\nMeans over seeds. The {len(results)} runs are in results.csv, and intervals in "
        f"summary.csv, in {out}."
    )
    for path in filter(None, [table, plot]):
        say(f"Wrote {path}.")


def _check_plot(path: Path, score: str, inputs: tuple[Path, ...]) -> None:
    """Refuse a slip before the long work."""
    from cvxbirl.files.atomic import check_target
    from cvxbirl.model.labels import choice
    from cvxbirl.studies.columns import RANKED
    from cvxbirl.studies.plots.canvas import Figure

    choice(score, RANKED, "score")
    choice(path.suffix.lstrip("."), Figure().canvas.get_supported_filetypes(), "kind of picture")
    check_target(path, inputs)


def _write_plot(results: "pd.DataFrame", path: Path, score: str) -> None:
    from cvxbirl.files.atomic import write_files

    figure = cb.plots.sweep(results, score)
    write_files(
        {path: lambda stream: figure.savefig(stream.buffer, format=path.suffix[1:].lower())}
    )

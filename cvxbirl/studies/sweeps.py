"""`sweep`: run a study in parallel, keeping each result the moment it arrives."""

from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.progress import track

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.files.atomic import PathLike, write_files
from cvxbirl.files.stored import Record
from cvxbirl.files.writing import frame_writer
from cvxbirl.model.checks import whole
from cvxbirl.studies import store
from cvxbirl.studies.study_file import Settings, read_study
from cvxbirl.studies.summary import summarise
from cvxbirl.studies.workers import run_locally, run_on_cluster

ALL_CORES = -1  # as joblib counts


@needs_memory("the sweep", "states, trajectories or workers")
def sweep(
    study: PathLike | Settings,
    out: PathLike,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """Run a study, and write results.csv and summary.csv.

    Given the same folder again, it makes only the runs that are missing: those that were cut off,
    and those of whatever has been added to the study.

    Args:
        study: a TOML file, or a dict with the same keys. The manual's page on sweeps lists them.
        out: the folder for the results.
        workers: local processes. By default, one for each core.
        scheduler: the address of a Dask scheduler, to run on its cluster instead.

    Returns:
        A row for each run.
    """
    out = Path(out)
    processes = ALL_CORES if workers is None else whole(workers, "workers", 1)
    record = store.read_record(out)
    if record is not None and record["format"] < store.SWEEP.version:
        return _reopen(study, out, record)
    plan = read_study(study)
    paths = store.claim(out, plan)
    left = [run for run, path in paths.items() if not path.exists()]
    if left:
        finished = (
            run_on_cluster(plan, left, scheduler)
            if scheduler
            else run_locally(plan, left, processes)
        )
        console = Console(stderr=True)
        quiet = not console.is_terminal
        for run, row in track(finished, "Sweeping", len(left), console=console, disable=quiet):
            store.write_run(paths[run], run, row)
    results = store.read_runs(paths.values())
    _write_tables(out, results)
    return results


def load_sweep(folder: PathLike) -> pd.DataFrame:
    """Read the finished runs of a sweep, by this or any earlier version. Nothing is run.

    Args:
        folder: the `out` of `sweep`.

    Returns:
        A row for each finished run.
    """
    folder = Path(folder)
    record = store.read_record(folder)
    if record is None:
        raise InputError(f"{folder} has no study.json. Give the folder that a sweep wrote.")
    return store.read_folder(folder, record)


def _reopen(study: PathLike | Settings, out: Path, record: Record) -> pd.DataFrame:
    """A sweep of an earlier format. In the first, estimated models had unseen actions closed."""
    plan = read_study(study, unseen="closed" if record["format"] == 1 else None)
    results = store.read_earlier(out, plan, record)
    if not (out / "results.csv").exists():
        _write_tables(out, results)
    return results


def _write_tables(out: Path, results: pd.DataFrame) -> None:
    for name, table in (("summary.csv", summarise(results)), ("results.csv", results)):
        write_files({out / name: frame_writer(table)})

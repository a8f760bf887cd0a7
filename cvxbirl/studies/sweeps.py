"""`sweep`: run a study in local processes or on a Dask cluster.

Each result is stored the moment it arrives, so a sweep that is cut off resumes where it stopped.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path

import joblib
import pandas as pd
from rich.console import Console
from rich.progress import track

from cvxbirl.errors import InputError, SolverError, needs_memory
from cvxbirl.files.atomic import PathLike, write_files
from cvxbirl.files.stored import Record
from cvxbirl.files.writing import frame_writer
from cvxbirl.model.checks import whole
from cvxbirl.numerics.workers import connected, process_pool, send
from cvxbirl.studies import store
from cvxbirl.studies.judge import Row
from cvxbirl.studies.study import Run, Study, run_one
from cvxbirl.studies.study_file import StudySettings, read_study
from cvxbirl.studies.summary import summarise

ALL_CORES = -1  # as joblib counts
RESUME = "The finished runs are kept: run the same sweep again to resume."


@needs_memory("the sweep", "states, trajectories or workers")
def sweep(
    study: PathLike | StudySettings,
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


def _reopen(study: PathLike | StudySettings, out: Path, record: Record) -> pd.DataFrame:
    """A sweep of an earlier format. In the first, estimated models had unseen actions closed."""
    plan = read_study(study, unseen="closed" if record["format"] == 1 else None)
    results = store.read_earlier(out, plan, record)
    if not (out / "results.csv").exists():
        _write_tables(out, results)
    return results


def _write_tables(out: Path, results: pd.DataFrame) -> None:
    for name, table in (("summary.csv", summarise(results)), ("results.csv", results)):
        write_files({out / name: frame_writer(table)})


def run_locally(study: Study, runs: Sequence[Run], processes: int) -> Iterator[tuple[Run, Row]]:
    """Each run with its scores, as it finishes."""
    pool = process_pool(processes, return_as="generator_unordered")
    call = joblib.delayed(run_one)
    try:
        yield from pool(call(run, study.sources[run.world], study.rows[run.method]) for run in runs)
    except BrokenExecutor:
        raise SolverError(
            f"A worker process was killed, most likely for lack of memory. {RESUME} With fewer "
            "`workers` (--workers), each has more memory."
        ) from None


def run_on_cluster(study: Study, runs: Sequence[Run], address: str) -> Iterator[tuple[Run, Row]]:
    """Each run with its scores, as it finishes. Workers may come and go meanwhile."""
    with connected(address) as client:
        import distributed

        sources = {label: send(client, source) for label, source in study.sources.items()}
        futures = {
            client.submit(run_one, run, sources[run.world], study.rows[run.method], pure=False): run
            for run in runs
        }
        deadly = []
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                yield future.result()
            except distributed.KilledWorker:
                deadly.append(futures[future])
            except (distributed.CancelledError, OSError) as error:
                raise SolverError(f"The cluster was lost ({error}). {RESUME}") from None
    if deadly:
        raise SolverError(
            f"Every worker that took {deadly[0]} died, most likely for lack of memory. Runs left "
            f"undone: {len(deadly)}. {RESUME}"
        )

"""`sweep`: run a study in parallel, keeping each result the moment it arrives."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from rich.console import Console
from rich.progress import track
from scipy.special import stdtrit

from cvxbirl import __version__
from cvxbirl.errors import InputError, SolverError
from cvxbirl.files.atomic import PathLike, write_files
from cvxbirl.files.writing import frame_writer
from cvxbirl.model.checks import whole
from cvxbirl.studies.comparison import COLUMNS, SCORES
from cvxbirl.studies.identity import identity
from cvxbirl.studies.study import Study, read_study, run_one

FORMAT = 1
KEYS = ["world", "method", "trajectories", "seed"]


def sweep(
    study: Any, out: PathLike, *, workers: int | None = None, scheduler: str | None = None
) -> pd.DataFrame:
    """Run a study, write results.csv and summary.csv to `out`, and return the results.

    Run again with the same study and folder, it does only what is left.

    Args:
        study: a TOML file, or a dict with the same keys; see docs/comparisons.md.
        workers: local processes. By default, one for each core.
        scheduler: the address of a Dask scheduler, to run on its cluster instead.
    """
    plan, out = read_study(study), Path(out)
    jobs = -1 if workers is None else whole(workers, "workers", 1)
    _claim(out, plan)
    runs = plan.runs
    paths = [out / "runs" / f"{number}.json" for number in range(len(runs))]
    left = [number for number, path in enumerate(paths) if not path.exists()]
    if left:
        finished = _on_cluster(plan, left, scheduler) if scheduler else _locally(plan, left, jobs)
        console = Console(stderr=True)
        shown = track(
            finished, "Sweeping", len(left), console=console, disable=not console.is_terminal
        )
        for number, row in shown:
            plain = {name: None if pd.isna(value) else value for name, value in row.items()}
            write_files({paths[number]: json.dumps(dict(zip(KEYS, runs[number])) | plain)})
    results = pd.DataFrame(map(_read, paths), columns=[*KEYS, *COLUMNS])
    results = results.astype(dict.fromkeys(SCORES, float))
    write_files(
        {
            out / "results.csv": frame_writer(results),
            out / "summary.csv": frame_writer(summarise(results)),
        }
    )
    return results


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    """Each score's mean over seeds and 95% t interval, by world, method and amount of data."""
    groups = results.groupby(KEYS[:3], sort=False)
    summary = pd.DataFrame({"runs": groups.size(), "failed": groups["error"].count()})
    for score in (*SCORES, "seconds"):
        mean, count = groups[score].mean(), groups[score].count()
        half = stdtrit(np.maximum(count - 1, 1), 0.975) * groups[score].sem()
        summary[score], summary[f"{score}_low"], summary[f"{score}_high"] = (
            mean,
            mean - half,
            mean + half,
        )
    return summary.reset_index()


def _claim(out: Path, plan: Study) -> None:
    """Mark the folder as this study's, or refuse it."""
    path, described = out / "study.json", identity(plan)
    if not path.exists():
        if any((out / name).exists() for name in ("runs", "results.csv", "summary.csv")):
            raise InputError(f"{out} holds results of an unknown study. Choose another folder.")
        record: dict[str, Any] = {"format": FORMAT, "cvxbirl": __version__, "study": described}
        return write_files({path: json.dumps(record, indent=1)})
    record = _read(path)
    if record.get("format") != FORMAT:
        raise InputError(
            f"{path} is not format {FORMAT}. Upgrade cvxbirl, or choose another folder."
        )
    if changed := [
        name for name in described if record.get("study", {}).get(name) != described[name]
    ]:
        raise InputError(
            f"{out} holds the results of a different study: its {' and '.join(changed)} changed. "
            "Restore the study, or choose another folder."
        )


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Delete it, and run the sweep again."
        ) from None


def _numbered(number: int, *arguments: Any) -> tuple[int, dict[str, Any]]:
    return number, run_one(*arguments)


def _tasks(plan: Study, numbers: list[int], sources: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    runs = plan.runs
    for number in numbers:
        world, method, amount, seed = runs[number]
        yield number, sources[world], plan.methods[method], amount, seed


def _locally(plan: Study, numbers: list[int], jobs: int) -> Iterator[tuple[int, dict[str, Any]]]:
    pool = joblib.Parallel(jobs, return_as="generator_unordered", batch_size=1, max_nbytes=None)
    return pool(joblib.delayed(_numbered)(*task) for task in _tasks(plan, numbers, plan.sources))


def _on_cluster(
    plan: Study, numbers: list[int], address: str
) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        import distributed
    except ImportError:
        raise InputError(
            'A scheduler needs Dask. Install the extra: pip install ".[dask]"'
        ) from None
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Check the address."
        ) from None
    with client:
        # Workers share no disk with this machine, so each source travels once, as data.
        sources = dict(zip(plan.sources, client.scatter(list(plan.sources.values()), hash=False)))
        futures = [
            client.submit(_numbered, *task, pure=False) for task in _tasks(plan, numbers, sources)
        ]
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                yield future.result()
            except (distributed.KilledWorker, distributed.CancelledError, OSError) as error:
                raise SolverError(
                    f"The cluster lost a run ({error}). Run the sweep again to resume."
                ) from None

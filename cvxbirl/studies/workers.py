"""Where a sweep's runs are made: in local processes, or on a Dask cluster."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor

import joblib

from cvxbirl.errors import InputError, SolverError
from cvxbirl.studies.judge import Row
from cvxbirl.studies.study import Run, Source, Study, run_one

CONNECT_SECONDS = 10  # a scheduler that is up answers at once, even with no workers
RESUME = "The finished runs are kept: run the same sweep again to resume."


def run_locally(study: Study, runs: Sequence[Run], processes: int) -> Iterator[tuple[Run, Row]]:
    """Each run with its scores, as it finishes."""
    pool = joblib.Parallel(
        processes, return_as="generator_unordered", batch_size=1, max_nbytes=None
    )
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
    try:
        import distributed
    except ImportError:
        raise InputError(
            'A scheduler needs Dask. Install the extra: pip install ".[dask]"'
        ) from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Check the address."
        ) from None
    with client:
        if not client.nthreads():
            print(f"Waiting for a worker to join {address}.", file=sys.stderr)
        # Each source is sent once, as a task. The scheduler keeps a task, and can give it to
        # another worker; scattered data would be lost with the worker that held it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            sources = {
                label: client.submit(_hold, source, pure=False)
                for label, source in study.sources.items()
            }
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


def _hold(source: Source) -> Source:
    return source

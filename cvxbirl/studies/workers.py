"""Where a sweep's runs are made: in local processes, or on a Dask cluster."""

from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor

import joblib

from cvxbirl.errors import SolverError
from cvxbirl.numerics.workers import connected, process_pool, send
from cvxbirl.studies.judge import Row
from cvxbirl.studies.study import Run, Study, run_one

RESUME = "The finished runs are kept: run the same sweep again to resume."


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

"""Independent pieces of work, on this machine's cores or on a Dask cluster.

`Cores` and `Cluster` offer the same `map`, whose results come in the order of the pieces. Sums of
them are therefore the same however the work was shared out.
"""

import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from cvxbirl.errors import InputError, SolverError
from cvxbirl.numerics.thread_warnings import thread_warnings

if TYPE_CHECKING:
    import joblib
    from distributed import Client, Future

Shared = TypeVar("Shared")
Piece = TypeVar("Piece")
Result = TypeVar("Result")

MAX_BYTES = 3e9  # that the pieces in progress may hold together, on a machine with many cores
CONNECT_SECONDS = 10  # a scheduler that is up answers at once, even with no workers
WATCH_SECONDS = 0.5  # between a local worker's looks at whether its parent lives


class Workers(Protocol):
    def map(
        self, work: Callable[[Shared, Piece], Result], shared: Shared, pieces: Sequence[Piece]
    ) -> Iterator[Result]:
        """work(shared, piece) for each piece, in their order whichever finishes first."""


@dataclass(frozen=True)
class Cores:
    """Threads, for work that releases the interpreter's lock."""

    bytes_a_piece: float

    def map(
        self, work: Callable[[Shared, Piece], Result], shared: Shared, pieces: Sequence[Piece]
    ) -> Iterator[Result]:
        threads = min(os.cpu_count() or 1, len(pieces), int(MAX_BYTES / self.bytes_a_piece))
        if threads <= 1:
            yield from (work(shared, piece) for piece in pieces)
            return

        def on_piece(piece: Piece) -> Result:
            try:
                return work(shared, piece)
            except Exception as error:
                # Its frames may hold factors, which only this thread can free.
                traceback.clear_frames(error.__traceback__)
                raise

        with ThreadPoolExecutor(threads) as pool:
            yield from pool.map(on_piece, pieces)


def process_pool(processes: int, **options: Any) -> "joblib.Parallel":
    """Local processes that take one task at a time, and end with this one even if it is killed."""
    import joblib

    return joblib.Parallel(
        processes,
        batch_size=1,
        max_nbytes=None,
        initializer=_end_with_parent,
        **options,
    )


def _end_with_parent() -> None:
    threading.Thread(target=_watch_parent, daemon=True).start()


def _watch_parent() -> None:
    """Wait until the parent process has gone, and then end this one."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if parent.sentinel is not None:
        parent.join()
    else:  # joblib gives none on Unix, where an orphan gets another parent
        while os.getppid() == parent.pid:
            time.sleep(WATCH_SECONDS)
    os._exit(1)


class Cluster:
    """Dask workers. They share no disk with this machine, so what they share travels as data."""

    def __init__(self, client: "Client") -> None:
        self.client = client
        self._sent: tuple[object, Future] | None = None

    def map(
        self, work: Callable[[Shared, Piece], Result], shared: Shared, pieces: Sequence[Piece]
    ) -> Iterator[Result]:
        if self._sent is None or self._sent[0] is not shared:
            self._sent = shared, send(self.client, shared)
        futures = [self.client.submit(work, self._sent[1], piece, pure=False) for piece in pieces]
        return iter(self.client.gather(futures))


@contextmanager
def cluster_at(address: str) -> Iterator[Cluster]:
    """The workers of the Dask scheduler at this address.

    A failure becomes a `SolverError` only on the way out, since an optimiser would try on after
    one.
    """
    with connected(address) as client:
        from distributed import CancelledError, KilledWorker

        try:
            yield Cluster(client)
        except KilledWorker:
            raise SolverError(
                f"Every worker at {address} that took one piece of the work died, most likely for "
                "lack of memory. Give the workers more, or fewer threads each."
            ) from None
        except (CancelledError, OSError) as error:
            raise SolverError(f"The cluster at {address} was lost ({error}).") from None


@contextmanager
def connected(address: str) -> Iterator["Client"]:
    """A client of the Dask scheduler at this address."""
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
        yield client


def send(client: "Client", data: object) -> "Future":
    """Send data once, for many tasks to use.

    It goes as a task, which the scheduler keeps and can give to another worker. Scattered data
    would be lost with the worker that held it.
    """
    with thread_warnings("ignore", UserWarning):  # that the graph is large
        return client.submit(_hold, data, pure=False)


def _hold(data: Shared) -> Shared:
    return data

"""Independent pieces of work, on this machine's cores or on a Dask cluster."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from cvxbirl.errors import InputError, SolverError

if TYPE_CHECKING:
    from distributed import Client, Future

Shared = TypeVar("Shared")
Piece = TypeVar("Piece")
Result = TypeVar("Result")

MAX_BYTES = 3e9  # that the pieces in progress may hold together, on a machine with many cores
CONNECT_SECONDS = 10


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
        with ThreadPoolExecutor(threads) as pool:
            yield from pool.map(lambda piece: work(shared, piece), pieces)


class Cluster:
    """Dask workers. They share no disk with this machine, so what they share travels as data."""

    def __init__(self, client: "Client") -> None:
        self.client = client
        self._sent: tuple[object, Future] | None = None

    def map(
        self, work: Callable[[Shared, Piece], Result], shared: Shared, pieces: Sequence[Piece]
    ) -> Iterator[Result]:
        from distributed import CancelledError, KilledWorker

        try:
            if self._sent is None or self._sent[0] is not shared:
                self._sent = shared, self.client.scatter([shared], broadcast=True, hash=False)[0]
            sent = self._sent[1]
            futures = [self.client.submit(work, sent, piece, pure=False) for piece in pieces]
            return iter(self.client.gather(futures))
        except (KilledWorker, CancelledError, OSError) as error:
            raise SolverError(f"The cluster lost its work ({error}). Try again.") from None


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
        yield client

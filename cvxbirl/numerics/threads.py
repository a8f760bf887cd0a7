"""Thread limits, work shared among the cores, and objects that one thread must free."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import scipy.linalg  # noqa: F401 (its BLAS must be loaded for the controller to find it)
from threadpoolctl import ThreadpoolController

from cvxbirl.numerics.arrays import Array

T = TypeVar("T")

# Sparse solves wait on memory more than on arithmetic, so further threads add little.
THREADS = min(os.cpu_count() or 1, 4)

_controller = ThreadpoolController()
_limiting = threading.Lock()


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so only one call at a time sets and restores it.

    A nested call, or one in another thread, would take 1 for the user's setting and restore that.
    """
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with _controller.limit(limits=1, user_api="blas"):
            yield
    finally:
        _limiting.release()


# The dense arrays here are thin, and a second BLAS thread doubles the time spent on them.
one_thread = _one_blas_thread()


def in_threads(function: Callable[[Array], T], parts: Sequence[Array]) -> list[T]:
    """Apply a function, which must release the interpreter's lock, to each part at once."""
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, parts))


class _Returned(threading.local):
    """What this thread made and others have dropped."""

    def __init__(self) -> None:
        self.objects: deque[object] = deque()


_returned = _Returned()


class FreedByMaker:
    """Stands for an object that only the thread that made it can free.

    SciPy keeps its record of SuperLU's memory by thread, and silently keeps the factors that
    another thread drops. That may be any thread that replaces a cache or collects garbage. So the
    object is handed back, and its maker frees it when it next makes one.
    """

    def __init__(self, made: object) -> None:
        self._made = made
        self._maker = threading.get_ident()
        self._returns = _returned.objects
        self._returns.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._made, name)

    def solve(self, *arguments: Any) -> Any:
        """Its `solve`. Whoever keeps this method keeps the stand-in, and never the object alone."""
        return self.__getattr__("solve")(*arguments)

    def __del__(self, current: Callable[[], int] = threading.get_ident) -> None:
        if current() != self._maker:
            self._returns.append(vars(self).pop("_made"))

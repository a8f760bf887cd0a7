"""Thread limits, and work shared among the cores."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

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

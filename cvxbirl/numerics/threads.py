"""Thread limits, and work shared among the cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from cvxbirl.numerics.arrays import Array

T = TypeVar("T")

# Sparse solves wait on memory more than on arithmetic, so further threads add little.
THREADS = min(os.cpu_count() or 1, 4)

# The dense arrays here are thin, and a second BLAS thread doubles the time spent on them.
one_thread = ThreadpoolController().wrap(limits=1, user_api="blas")


def in_threads(function: Callable[[Array], T], parts: Sequence[Array]) -> list[T]:
    """Apply a function, which must release the interpreter's lock, to each part at once."""
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, parts))

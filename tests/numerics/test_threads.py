import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl

from cvxbirl.numerics.threads import FreedByMaker, one_thread
from cvxbirl.numerics.workers import Cores


def blas_threads():
    libraries = threadpoolctl.threadpool_info()
    return {library["num_threads"] for library in libraries if library["user_api"] == "blas"}


def test_nested_calls_have_one_blas_thread_and_restore_the_users_setting():
    @one_thread
    def outer():
        return one_thread(blas_threads)() | blas_threads()

    with threadpoolctl.threadpool_limits(2, "blas"):
        before = blas_threads()
        assert outer() <= {1}
        assert blas_threads() == before


def test_calls_that_overlap_in_two_threads_restore_it_too():
    entered, first_left = threading.Event(), threading.Event()

    @one_thread
    def second():
        entered.set()
        assert first_left.wait(30)

    @one_thread
    def first():
        outcome = pool.submit(second)
        assert entered.wait(30)
        return outcome

    with ThreadPoolExecutor(1) as pool:
        # Not a `with` block, in which threadpoolctl would let no other thread change the limit.
        limits = threadpoolctl.threadpool_limits(2, "blas")
        try:
            before, outcome = blas_threads(), first()
            first_left.set()
            outcome.result()
            assert blas_threads() == before
        finally:
            limits.restore_original_limits()


class Witness:
    """Records whether it is freed in the thread that made it."""

    def __init__(self, record):
        self.record, self.maker = record, threading.get_ident()

    def __del__(self):
        self.record.append(self.maker == threading.get_ident())


def test_an_object_dropped_in_another_thread_is_freed_by_its_maker():
    record = []
    held = [FreedByMaker(Witness(record)).solve]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(held.clear).result()
    assert record == []
    FreedByMaker(Witness(record))
    assert record == [True, True]


def test_work_that_fails_frees_what_it_made_in_its_own_thread(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    record = []

    def work(_, piece):
        made = Witness(record)
        raise ValueError(made.maker)

    with pytest.raises(ValueError):
        list(Cores(1).map(work, None, [0, 1]))
    assert record and all(record)

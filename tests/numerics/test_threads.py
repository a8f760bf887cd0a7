import threading
from concurrent.futures import ThreadPoolExecutor

import threadpoolctl

from cvxbirl.numerics.threads import one_thread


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

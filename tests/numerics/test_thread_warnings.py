import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from oracles import random_problem

import cvxbirl as cb
from cvxbirl.numerics.thread_warnings import thread_warnings


@pytest.mark.parametrize("action", ["ignore", "error"])
def test_blocks_that_overlap_in_two_threads_touch_only_their_own_warnings(action):
    entered, first_left = threading.Event(), threading.Event()

    def second():
        with thread_warnings(action):
            entered.set()
            assert first_left.wait(30)
            warnings.warn("second's", stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as shown:
        before = list(warnings.filters)
        with ThreadPoolExecutor(1) as pool:
            with thread_warnings(action):
                outcome = pool.submit(second)
                assert entered.wait(30)
            warnings.warn("the user's", stacklevel=1)
            first_left.set()
        assert warnings.filters == before
    assert [str(warning.message) for warning in shown] == ["the user's"]
    assert isinstance(outcome.exception(), UserWarning if action == "error" else type(None))


def test_other_categories_still_show():
    with pytest.warns(FutureWarning) as shown, thread_warnings("ignore", UserWarning):
        warnings.warn("ignored", UserWarning, stacklevel=1)
        warnings.warn("shown", FutureWarning, stacklevel=1)
    assert len(shown) == 1


def test_fits_in_two_threads_leave_the_filters_as_they_were():
    problem = random_problem(0, count=3)
    cb.fit(problem, "max-margin")  # libraries add filters of their own when they load
    before = list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: cb.fit(problem, "max-margin"), range(10)))
    assert warnings.filters == before

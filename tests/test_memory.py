"""A lack of memory below every limit is one clear error."""

import numpy as np
import pytest

import cvxbirl as cb
from cvxbirl.errors import needs_memory

TOO_MANY = 10**16  # numbers, for any machine's addresses


def test_a_failed_allocation_names_the_task_and_what_to_reduce():
    with pytest.raises(cb.OutOfMemoryError, match=r"building the world.*fewer states, succ") as got:
        cb.worlds.random_model(2, features=TOO_MANY)
    assert isinstance(got.value, MemoryError)
    assert isinstance(got.value, cb.CvxbirlError)


def test_the_outer_task_speaks_and_keeps_the_first_cause():
    with (
        pytest.raises(cb.OutOfMemoryError, match=r"for fitting \(Unable to.*fewer features") as got,
        needs_memory("fitting", "features"),
        needs_memory("planning", "states"),
    ):
        np.empty(TOO_MANY)
    assert "planning" not in str(got.value)


def test_an_interval_over_draws_names_its_task():
    problem = cb.worlds.demonstrate(cb.worlds.random_model(4, features=2, rng=0), rng=0)
    method = cb.likelihoods.CausalMaxEnt() * cb.priors.Gaussian(1)
    draws = cb.sample_posterior(problem, method, rng=0, workers=1)
    with pytest.raises(cb.OutOfMemoryError, match=r"finding an interval.*fewer draws"):
        draws.interval(lambda weights: np.empty(TOO_MANY))

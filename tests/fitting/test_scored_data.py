"""Which demonstrations a fit agrees to score."""

import pytest

import cvxbirl as cb


@pytest.fixture
def problem():
    return cb.worlds.demonstrate(cb.worlds.machine_replacement(6), 20, 5, "soft")


def test_a_fit_that_allowed_impossible_steps_scores_them(problem):
    jumps = [*problem.demos.trajectories, [(0, 0), (5, 1)]]
    lenient = problem.replace(demos=jumps, allow_impossible=True)
    fit = cb.fit(lenient, "causal-maxent")
    assert fit.score(lenient.demos) == pytest.approx(fit.log_likelihood / lenient.counts.sum())


def test_demonstrations_without_the_fits_horizon_get_advice_that_works(problem):
    fit = cb.fit(problem.with_horizon(5), "causal-maxent")
    with pytest.raises(cb.InputError, match=r"impossible.*with_horizon"):
        fit.score(problem.demos)
    assert fit.score(problem.with_horizon(5)) == pytest.approx(fit.log_likelihood / 100)

import cvxpy as cp
import numpy as np
import pytest
from oracles import feature_array, random_problem
from scipy.stats import binom

import cvxbirl as cb
from cvxbirl import switches

L, P = cb.likelihoods, cb.priors


def three_actions(counts):
    """A multinomial logit, with a weight for each of the last two actions."""
    mdp = cb.MDP([[[0, 1]] * 3] * 2, 1, terminal=[1])
    demos = cb.Demonstrations([[(0, action)] for action in range(3)], weights=counts)
    return cb.Problem(mdp, demos, np.array([np.eye(3)[:, 1:]] * 2))


def with_a_variable(w):
    common = cp.Variable()
    return [w[0] == common, w[1] == common]


@pytest.mark.parametrize(
    "constraints",
    [lambda w: [w[0] == w[1]], lambda w: [w[0] <= w[1]], with_a_variable],
    ids=["equality", "active inequality", "variable of its own"],
)
def test_errors_under_a_constraint_are_those_of_the_pooled_logit(constraints):
    fit = cb.fit(three_actions([50, 30, 20]), "causal-maxent", prior=P.Constrained(constraints))
    np.testing.assert_allclose(fit.weights, np.log(25 / 50), atol=1e-6)
    np.testing.assert_allclose(fit.covariance, 1 / 50 + 1 / 50, rtol=1e-3)


def test_a_constraint_that_is_not_active_changes_no_error():
    fit = cb.fit(
        three_actions([50, 30, 20]), "causal-maxent", prior=P.Constrained(lambda w: [w[0] >= w[1]])
    )
    np.testing.assert_allclose(fit.covariance, 1 / 50 + np.diag([1 / 30, 1 / 20]), rtol=1e-4)


def test_errors_on_the_simplex_are_those_of_its_one_free_weight():
    problem = three_actions([25, 45, 30])
    fit = cb.fit(problem, "causal-maxent", prior=P.Simplex(), errors="hessian")
    chances, along = fit.policy[0], np.array([0, 1, -1])
    information = 100 * (chances @ along**2 - (chances @ along) ** 2)
    np.testing.assert_allclose(fit.covariance * information, [[1, -1], [-1, 1]], rtol=1e-5)


def test_a_weight_at_its_bound_has_no_error_and_the_notes_say_why():
    fit = cb.fit(
        three_actions([30, 50, 20]), "causal-maxent", prior=P.Box(0, np.inf), errors="hessian"
    )
    assert fit.standard_errors[0] == pytest.approx(np.sqrt(1 / 50 + 1 / 50))
    assert np.isnan(fit.standard_errors[1]) and 'No standard error for "1": held' in str(fit)
    assert fit.undetermined == ()


def tastes(seed, people=40, choices=30):
    """Each person takes action 1 with a chance of their own, whose mean is 1/2."""
    rng = np.random.default_rng(seed)
    actions = rng.random((people, choices)) < rng.beta(2, 2, (people, 1))
    demos = [[(0, int(action)) for action in row] for row in actions]
    return cb.Problem(cb.MDP([[[1], [1]]], 0), demos, [[[0], [1]]])


def test_default_intervals_cover_when_tastes_differ():
    fits = [cb.fit(tastes(seed), "causal-maxent", restarts=0) for seed in range(100)]
    assert np.mean([fit.table().eval("low <= 0 <= high").all() for fit in fits]) >= 0.9
    assert fits[0].error_kind == "clustered" and "t with 39 degrees" in str(fits[0])
    row = fits[0].table().iloc[0]
    assert (row.high - row.weight) / row.standard_error == pytest.approx(2.0227, abs=1e-4)


def test_default_intervals_cover_under_an_equality():
    """Exactly, by summing over the binomial count of the first action."""
    equal, coverage = P.Constrained(lambda w: [w[0] == w[1]]), 0
    for first in range(12, 30):
        problem = three_actions([first, (40 - first) // 2, (41 - first) // 2])
        row = cb.fit(problem, "causal-maxent", prior=equal, restarts=0).table().iloc[0]
        coverage += binom.pmf(first, 40, 0.5) * (row.low <= np.log(0.5) <= row.high)
    assert 0.93 <= coverage <= 0.97


@pytest.mark.parametrize("errors", ["scores", "hessian", "clustered"])
@pytest.mark.parametrize("method", ["causal-maxent", "maxent"])
def test_errors_on_demand_equal_those_worked_out_at_once(method, errors, monkeypatch):
    problem, prior = random_problem(0, features=6), P.Gaussian(3) * P.Box(-0.4, np.inf)
    whole = cb.fit(problem, method, prior=prior, errors=errors, restarts=0)
    monkeypatch.setattr(switches, "FEW_WEIGHTS", 0)
    monkeypatch.setattr(switches, "MAX_DENSE_CELLS", 0)
    fit = cb.fit(problem, method, prior=prior, errors=errors, restarts=0)
    assert fit.standard_errors is None and "fit.table(features=" in str(fit)
    assert (whole.weights < -0.4 + 1e-9).any()
    np.testing.assert_allclose(fit.table(features=fit.feature_names), whole.table(), atol=1e-4)


def test_copies_of_a_feature_leave_their_sum_an_error():
    problem = random_problem(0, features=1)
    plain = cb.fit(problem, "causal-maxent")
    fit = cb.fit(problem.replace(features=np.tile(feature_array(problem), 2)), "causal-maxent")
    found = fit.uncertainty.of(np.array([[1.0, 1], [1, 0]])).matrix
    assert found[0, 0] == pytest.approx(plain.covariance[0, 0]) and np.isnan(found[1, 1])

import numpy as np
import pytest
from oracles import random_problem

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.likelihoods.route_choice import Trips

L = cb.likelihoods
LIKELIHOODS = [L.Boltzmann(2), L.PolicyMismatch(2), L.CausalMaxEnt(), L.TrajectoryMaxEnt()]
LIKELIHOODS += [L.TrajectoryMaxEnt(discounted=False)]


def differences(function, weights, step=1e-5):
    return np.array(
        [
            (function(weights + step * e) - function(weights - step * e)) / (2 * step)
            for e in np.eye(len(weights))
        ]
    )


def cases():
    yield random_problem(0), np.array([0.3, -0.5, 0.8])
    yield random_problem(1, discount=1, terminal=2), np.array([3, 0.2, -0.3])
    yield (
        cb.worlds.demonstrate(cb.worlds.road_network(60, 3), 20, 50, "soft"),
        np.array([1.2, 1.1, 0.4, 2]),
    )


@pytest.mark.parametrize("likelihood", LIKELIHOODS, ids=repr)
def test_gradients_and_hessians_agree_with_finite_differences(likelihood):
    for problem, weights in cases():
        at = likelihood.objective(problem).at
        point = at(weights)
        slope = differences(lambda w, at=at: at(w).value, weights)
        np.testing.assert_allclose(point.gradient, slope, rtol=1e-5, atol=1e-6)
        if point.scores is not None:
            np.testing.assert_allclose(
                point.scores.by_trajectory.sum(axis=0), slope, rtol=1e-5, atol=1e-6
            )
            bend = differences(lambda w, at=at: at(w).gradient, weights)
            np.testing.assert_allclose(point.information.dense, -bend, rtol=1e-4, atol=1e-4)
            products = point.information @ np.eye(len(weights))
            np.testing.assert_allclose(products, -bend, rtol=1e-4, atol=1e-3)
            assert point.by_trajectory.sum() == pytest.approx(point.value)


@pytest.mark.parametrize("likelihood", LIKELIHOODS, ids=repr)
def test_curvature_as_an_operator_gives_the_same_fit(likelihood, monkeypatch):
    problem = cb.worlds.demonstrate(cb.worlds.random_model(70), 40, 30, "soft").replace(
        features=None
    )
    posterior = likelihood * cb.priors.Gaussian(1)
    dense = cb.fit(problem, posterior, restarts=0)
    monkeypatch.setattr(switches, "FEW_WEIGHTS", 0)
    monkeypatch.setattr(switches, "MAX_DENSE_CELLS", 0)
    free = cb.fit(problem, posterior, restarts=0)
    assert free.objective == pytest.approx(dense.objective, rel=1e-4)
    np.testing.assert_allclose(free.unidentified, np.ones((1, 70)), atol=1e-6)


def test_one_factorisation_for_all_goals_equals_a_copy_of_the_model_for_each():
    *_, (problem, weights) = cases()
    routes, stacked = (L.CausalMaxEnt().objective(p) for p in (problem, problem.stacked))
    assert isinstance(routes, Trips) and not isinstance(stacked, Trips)
    for scale in (1, 500):  # the second underflows, and falls back to logs
        assert routes.at(scale * weights).value == pytest.approx(stacked.at(scale * weights).value)
    with pytest.raises(cb.UnboundedError, match="diverge"):
        routes.at(weights / 20)

import numpy as np
import pytest

import cvxbirl as cb
from cvxbirl.model.rewards import pair_reward
from cvxbirl.planning.soft import soft_plan
from cvxbirl.regions.finite_values import FiniteValues


def two_loops(features=(-1, -1, 0)):
    """One state, with two actions that stay and one that ends."""
    mdp = cb.MDP([[[1, 0], [1, 0], [0, 1]], [[0, 0]] * 3], 1, terminal=[1])
    return cb.Problem(mdp, [[(0, 2)]], np.reshape([features, np.zeros_like(features)], (2, 3, -1)))


def first_finite(problem, prior, soft, evaluate=None):
    def plan(weights):
        reward = pair_reward(problem.mdp, problem.features.reward(weights))
        return (soft_plan if soft else cb.plan)(problem.mdp, reward)

    density = prior.density(problem.features)
    finite = FiniteValues(problem, density, 2, soft)
    return finite.first_finite(
        evaluate or plan, np.clip(0, density.support.low, density.support.high)
    )[0]


def test_two_free_loops_need_a_cost_of_log_2_for_the_soft_agent_and_none_for_the_optimal():
    assert first_finite(two_loops(), cb.priors.Box(-1, 0.7), soft=True)[0] > np.log(2)
    with pytest.raises(cb.UnboundedError, match="No weights"):
        first_finite(two_loops(), cb.priors.Box(-1, 0.69), soft=True)
    assert first_finite(two_loops(), cb.priors.Box(-1, 0), soft=False)[0] == 0
    with pytest.raises(cb.UnboundedError, match="No weights"):
        first_finite(two_loops(), cb.priors.Box(-1, -0.001), soft=False)


def test_soft_values_can_be_finite_where_the_loops_cannot_all_be_costly():
    """exp(-w) + exp(w - 1.5) is below 1 only between 0.41 and 1.09."""
    problem = two_loops([[-1, 0], [1, -1.5], [0, 0]])
    weights = first_finite(problem, cb.priors.Box([-9, 1], [9, 1]), soft=True)
    assert np.exp(-weights[0]) + np.exp(weights[0] - 1.5) < 1


def test_a_search_that_fails_is_not_reported_as_a_proof():
    def never(weights):
        raise cb.UnboundedError("It diverged.")

    with pytest.raises(cb.SolverError, match="there may be some"):
        first_finite(two_loops(), cb.priors.Flat(), True, never)


def test_loops_that_must_both_be_free_are_made_exactly_so():
    problem = two_loops([[1, -1], [-1, 1], [0, 0]])
    finite = FiniteValues(problem, cb.priors.Flat().density(problem.features), 1)
    weights = finite.repair(np.array([0.3 + 1e-10, 0.3]))
    assert weights[0] == weights[1] == pytest.approx(0.3)


def test_a_slippery_model_with_no_loop_is_fitted_at_discount_1():
    """Every policy ends, but with no cost of a step the soft agent would take 1e40 steps."""
    place = np.arange(40)
    moves = np.zeros((40, 2, 40))
    for action, up in enumerate((0.1, 0.9)):
        moves[place, action, np.minimum(place + 1, 39)] = up
        moves[place, action, np.maximum(place - 1, 0)] = 1 - up
    features = -np.column_stack([np.ones(40), place / 40])
    world = cb.Problem(cb.MDP(moves, 1, terminal=[0]), None, features, reward=features @ [1, 0.5])
    fit = cb.fit(cb.worlds.demonstrate(world, 500, 500, "soft"), "causal-maxent", restarts=0)
    assert (np.abs(fit.weights - [1, 0.5]) < 3 * fit.standard_errors).all()

import numpy as np
import pytest
from oracles import random_problem, value_iteration
from scipy.special import softmax

import cvxbirl as cb
from cvxbirl.agents.base import Agent
from cvxbirl.agents.optimal import Noisy
from cvxbirl.agents.soft import Soft
from cvxbirl.model.rewards import pair_reward


@pytest.mark.parametrize(("agent", "soft", "beta"), [(Soft(), True, 1), (Noisy(2), False, 2)])
def test_an_agents_policy_is_the_softmax_of_value_iterations_q(agent, soft, beta):
    problem = random_problem(0)
    reward = pair_reward(problem.mdp, problem.reward)
    expected = softmax(beta * value_iteration(problem.mdp, reward, soft), axis=1)
    np.testing.assert_allclose(agent.act(problem.mdp, reward).policy, expected, atol=1e-9)


@pytest.mark.parametrize("scale", [1, 500])  # at 500 exp(V) underflows
def test_route_choice_agrees_with_a_soft_plan_for_each_goal(scale):
    world = cb.worlds.road_network(60, 3)
    mdp, reward = world.mdp, scale * pair_reward(world.mdp, world.reward)
    goals = [-1, *mdp.terminal]
    one_by_one = Agent.bound_for(Soft(), mdp, reward, goals)
    for fast, slow in zip(Soft().bound_for(mdp, reward, goals), one_by_one, strict=True):
        np.testing.assert_allclose(fast.policy, slow.policy, atol=1e-9)
        np.testing.assert_allclose(fast.values, slow.values, atol=1e-7)


def test_reading_a_derivative_leaves_the_next_point_as_it_was():
    problem, (one, two) = random_problem(0), np.random.default_rng(0).standard_normal((2, 3))
    values = []
    for read in (False, True):
        objective = cb.likelihoods.CausalMaxEnt().objective(problem)
        point = objective.at(one)
        assert not read or point.information.dense.any()
        values.append(objective.at(two, point).value)
    assert values[0] == values[1]

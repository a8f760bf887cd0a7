"""Route choice against the general likelihood and agent, which plan in logs for each goal."""

from functools import cache, partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.agents import discounted_routes, links, shortest_routes
from cvxbirl.agents.base import Agent
from cvxbirl.agents.demand import DRAWN
from cvxbirl.agents.optimal import Optimal
from cvxbirl.agents.soft import Soft
from cvxbirl.errors import UnboundedError
from cvxbirl.likelihoods.route_choice import Trips
from cvxbirl.planning import table_systems

TRUTH = np.array([1.5, 1.0, 0.7, 3.0])


class GoalByGoal(Agent):
    act = Soft.act
    temperature = 1


@pytest.fixture(params=["small", "compiled"])
def any_size(request, monkeypatch):
    """Several batches, by the code for small networks and by that for large ones."""
    monkeypatch.setattr(links, "GOALS_AT_A_TIME", 6)
    monkeypatch.setattr(table_systems, "MOST_COLUMNS", 4)
    monkeypatch.setattr(switches, "DISCOUNTED_CELLS", 0)
    if request.param == "compiled":
        monkeypatch.setattr(switches, "SMALL_MODEL", 0)


@cache
def untidy_trips(horizon=False, discount=1):
    """With weights, gaps, trips cut short, trips with no goal, and a one-way street."""
    world = cb.worlds.road_network(60, 8)
    world = world.replace(mdp=world.mdp.without(pairs=[(0, 0), (7, 0)]))
    problem = cb.worlds.demonstrate(world, 40, 6, "soft", noise=0.2)
    problem = problem.replace(mdp=problem.mdp.replace(discount=discount))
    demos, generator = problem.demos, np.random.default_rng(0)
    goals = np.where(generator.random(40) < 0.1, -1, demos.goals)
    demos = demos.replace(goals=goals, weights=generator.uniform(0.5, 3, 40))
    if horizon:
        return problem.replace(demos=demos).with_horizon(7)
    return problem.replace(demos=demos.where(generator.random(len(demos.state)) < 0.9))


def groups_of_trips(discount):
    """Three networks, with one, three and all of the trips."""
    trips = untidy_trips(False, discount)
    chosen = {"one": [5], "few": [0, 20, 38], "all": np.arange(len(trips.demos))}
    return cb.stack({n: trips.replace(demos=trips.demos.select(i)) for n, i in chosen.items()})


PROBLEMS = {
    "roads": partial(untidy_trips, False),
    "horizon": partial(untidy_trips, True),
    "groups": groups_of_trips,
}


# At a scale of 40 exp(V) underflows, and at 1000 so does exp(R). Below 0 it overflows.
@pytest.mark.parametrize(
    ("kind", "discount", "scale"),
    [
        *(("roads", 1, scale) for scale in (1, 40, 1000)),
        *(("horizon", 1, scale) for scale in (1, -50)),
        *(("groups", 1, scale) for scale in (1, 1000)),
        *(("roads", 0.9, scale) for scale in (0, 1, 40, -3)),
        ("roads", 0.999, 1),
        ("horizon", 0.9, 1),
        ("groups", 0.9, 1),
    ],
)
def test_the_likelihood_of_trips_is_that_of_the_stacked_model(any_size, kind, discount, scale):
    problem, likelihood = PROBLEMS[kind](discount), cb.likelihoods.CausalMaxEnt()
    routes, stacked = likelihood.objective(problem), likelihood.objective(problem.stacked)
    assert isinstance(routes, Trips) and not isinstance(stacked, Trips)
    fast, slow = routes.at(scale * TRUTH), stacked.at(scale * TRUTH)
    for read in (
        lambda point: point.value,
        lambda point: point.gradient,
        lambda point: point.by_trajectory,
        lambda point: point.information.dense,
        lambda point: point.curvature.dense,
        lambda point: point.log_odds.dense,
        lambda point: point.scores.outer_product.dense,
        lambda point: point.scores.by_trajectory,
    ):
        np.testing.assert_allclose(read(fast), read(slow), rtol=1e-7, atol=1e-6)


def test_goals_in_separate_groups_share_a_column():
    (batch,) = Trips(groups_of_trips(1)).decisions.batches
    assert len(batch.goals) == untidy_trips().n_goals < groups_of_trips(1).n_goals


def test_a_trip_to_another_groups_goal_has_no_route():
    """Though it shares its column with a goal that the trip could reach."""
    trips = untidy_trips()
    one = trips.replace(demos=trips.demos.select([5]))
    problem = cb.stack({"a": one, "b": one})
    demos, reward = problem.demos, problem.features.reward(TRUTH)
    swapped = demos.goals[::-1]
    with pytest.raises(cb.InputError, match="No route from"):
        Soft().assign(problem.mdp, reward, demos.state[demos.firsts], swapped, np.ones(2))
    with pytest.raises(cb.InputError, match="no longer sure to be reached"):
        problem.replace(demos=demos.replace(goals=swapped))


@pytest.mark.parametrize("discount", [1, 0.9])
def test_the_numbers_do_not_depend_on_what_was_read_before(discount):
    objective = Trips(untidy_trips(False, discount))
    first, second = objective.at(TRUTH), objective.at(TRUTH)
    assert second.information.dense.any()
    third = objective.at(TRUTH, second)
    assert first.gradient.tolist() == second.gradient.tolist() == third.gradient.tolist()
    assert first.value == third.value
    assert first.information.dense.tolist() == third.information.dense.tolist()


@pytest.mark.parametrize("scale", [0, 0.1, -1, -1000])
def test_loops_that_cost_too_little_are_refused(scale):
    with pytest.raises(UnboundedError):
        Trips(untidy_trips()).at(scale * TRUTH)


def test_too_many_weights_for_too_many_goals_are_refused(monkeypatch):
    monkeypatch.setattr(cb.Problem, "can_stack", False)
    with pytest.raises(cb.InputError, match="limited to 200 weights"):
        cb.fit(untidy_trips(horizon=True).replace(features=None), "causal-maxent")


def test_too_many_decisions_for_so_many_weights_are_refused(monkeypatch):
    monkeypatch.setattr("cvxbirl.likelihoods.route_choice.MAX_SCORES", 100)
    with pytest.raises(cb.InputError, match="times 4 weights is past"):
        cb.fit(untidy_trips(), "causal-maxent")


def test_the_barriers_close_in_on_the_likelihood():
    objective = Trips(untidy_trips())
    *_, last = objective.barriers()
    assert last.at(TRUTH).value == pytest.approx(objective.at(TRUTH).value)


def test_ties_are_the_choices_between_equal_routes():
    # Two equal links from a to b; from b one to x and one to y; from c a short and a long way.
    moves = np.zeros((5, 2, 5))
    moves[[0, 0, 1, 1, 2, 2], [0, 1, 0, 1, 0, 1], [1, 1, 3, 4, 0, 3]] = 1
    demos = cb.Demonstrations([[(2, 0), (0, 1), (1, 0)]], goals=[3])
    problem = cb.Problem(cb.MDP(moves, 1, terminal=[3, 4]), demos, -np.ones((5, 2, 1)))
    assert Trips(problem).at(np.ones(1)).ties.tolist() == [False, True, False]


def test_a_route_far_beyond_the_range_of_a_float_has_the_logit_of_its_parts():
    stages, costs = 400, np.array([5.0, 6.0])
    moves = np.zeros((stages + 1, 2, stages + 1))
    moves[np.arange(stages), :, np.arange(stages) + 1] = 1
    mdp, reward = cb.MDP(moves, 1, terminal=[stages]), -np.tile(costs, (stages + 1, 1))
    assignment = Soft().assign(mdp, reward, np.array([0]), np.array([stages]), np.array([1.0]))
    assert assignment.values[0] == pytest.approx(stages * logsumexp(-costs))
    np.testing.assert_allclose(assignment.flows[:-1, 0], 1 / (1 + np.exp(-1)))


@pytest.mark.parametrize(("kind", "scale"), [("roads", 1), ("roads", 40), ("groups", 1)])
@pytest.mark.parametrize("discount", [1, 0.9])
def test_scores_and_flows_are_those_of_a_plan_for_each_goal(any_size, kind, discount, scale):
    problem = PROBLEMS[kind](discount)
    mdp, demos, reward = problem.mdp, problem.demos, problem.features.reward(scale * TRUTH)
    fast, slow = (agent.log_probabilities(mdp, reward, demos) for agent in (Soft(), GoalByGoal()))
    np.testing.assert_allclose(np.exp(fast), np.exp(slow), atol=1e-9)
    demand = demos.state[demos.firsts], demos.goals, demos.weights
    fast, slow = (agent.assign(mdp, reward, *demand) for agent in (Soft(), GoalByGoal()))
    np.testing.assert_allclose(fast.values, slow.values, atol=1e-8)
    np.testing.assert_allclose(fast.flows, slow.flows, atol=1e-8)


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("weights", [TRUTH, np.array([0, 2.0, 0, 0])])  # the second has ties
@pytest.mark.parametrize(
    "agents", [(Soft(), GoalByGoal()), (shortest_routes.ShortestRoutes(), Optimal())]
)
def test_a_seed_gives_the_same_trips_by_any_method(any_size, agents, weights, noise):
    problem = untidy_trips()
    mdp, demos = problem.mdp, problem.demos
    starts = np.append(demos.state[demos.firsts], [DRAWN] * 8 + [mdp.terminal[0]])
    goals = np.append(demos.goals, [*demos.goals[:8], mdp.terminal[0]])
    arguments = mdp, problem.features.reward(weights), starts, goals, 5
    fast, slow = (agent.simulate(*arguments, np.random.default_rng(0), noise) for agent in agents)
    for column in fast.__dataclass_fields__:
        np.testing.assert_array_equal(getattr(fast, column), getattr(slow, column))


def test_a_discount_changes_neither_the_trips_of_a_seed_nor_the_policies(any_size):
    problem = untidy_trips(False, 0.9)
    mdp, demos, reward = problem.mdp, problem.demos, problem.features.reward(TRUTH)
    arguments = mdp, reward, demos.state[demos.firsts], demos.goals, 9
    agents = Soft(), GoalByGoal()
    fast, slow = (agent.simulate(*arguments, np.random.default_rng(0)) for agent in agents)
    assert fast.state.tolist() == slow.state.tolist()
    for fast, slow in zip(*(agent.bound_for(mdp, reward, problem.copy_goals) for agent in agents)):
        np.testing.assert_allclose(fast.policy, slow.policy, atol=1e-9)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([0, 1, 100, 3000]))
def test_discounted_values_on_any_graph_are_those_of_value_iteration(seed, scale):
    """With parallel links, self-loops, gains, and states that reach some ends or none."""
    generator, size, goals = np.random.default_rng(seed), 12, np.array([-1, 9, 10, 11])
    target = generator.integers(size, size=(size, 2))
    mdp = cb.MDP(np.eye(size)[target], 0.6, terminal=goals[1:])
    reward = scale * generator.normal(size=target.shape)
    network = links.Links(mdp)
    (block,) = discounted_routes.DiscountedRoutes(network, reward).blocks(links.Batch.of(goals))
    for column, goal in enumerate(goals):
        values = np.where((np.arange(size) == goal) | (goal == -1), 0, -np.inf)
        for _ in range(80):
            values[:9] = np.logaddexp.reduce(reward + 0.6 * values[target], axis=1)[:9]
        np.testing.assert_allclose(block.values(network.node, column), values, atol=1e-8)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([1, 100, 3000]))
def test_values_on_any_graph_are_those_of_value_iteration_in_logs(seed, scale):
    """With parallel links, self-loops, one-way parts, goals out of reach and some gains."""
    generator, size, ends = np.random.default_rng(seed), 12, np.array([9, 10, 11])
    target = generator.integers(size, size=(size, 3))
    target[:9, 0] = generator.integers(np.arange(1, 10), size)  # so that every state can end
    mdp = cb.MDP(np.eye(size)[target], 1, terminal=ends)
    height = generator.normal(size=size) * ~mdp.ends
    reward = scale * (height[target] - height[:, None] - generator.uniform(2, 4, target.shape))
    for goal, behaviour in zip(ends, Soft().bound_for(mdp, reward, ends), strict=True):
        values = np.where(np.arange(size) == goal, 0, -np.inf)
        for _ in range(60):
            values[:9] = np.logaddexp.reduce(reward + values[target], axis=1)[:9]
        np.testing.assert_allclose(behaviour.values, np.nan_to_num(values, neginf=0), atol=1e-8)


def trips_past_a_gaining_loop():
    """From "start", a short and a long road lead to "home". A third enters a loop that pays.

    The loop's only exit is to "away", which is nobody's goal, so every trip has it closed.
    """
    states = ["start", "east", "west", "home", "away"]
    moves = {(0, 0): 3, (0, 1): 3, (0, 2): 1, (1, 0): 2, (2, 0): 1, (2, 1): 4}
    lengths = {(0, 0): 1, (0, 1): 2, (0, 2): 1, (1, 0): -1, (2, 0): -1, (2, 1): 1}
    transitions, features = np.zeros((5, 3, 5)), np.zeros((5, 3, 1))
    for pair, target in moves.items():
        transitions[pair][target] = 1
        features[pair] = -lengths[pair]
    mdp = cb.MDP(transitions, 1, terminal=[3, 4], states=states)
    demos = cb.Demonstrations([[(0, 0)], [(0, 1)]], goals=[3, 3], weights=[30, 10])
    return cb.Problem(mdp, demos, features)


def test_a_gaining_loop_that_no_goal_leaves_open_changes_no_fit(any_size):
    problem = trips_past_a_gaining_loop()
    fit = cb.fit(problem, "causal-maxent", prior=cb.priors.Box(0.5, 5))
    assert fit.weights == pytest.approx([np.log(3)], abs=1e-5)  # the odds of the two roads
    reward = problem.features.reward([np.log(3)])
    logs = Soft().log_probabilities(problem.mdp, reward, problem.demos)
    assert np.exp(logs) == pytest.approx([0.75, 0.25])
    starts, goals = np.array([0]), np.array([3])
    flows = Soft().assign(problem.mdp, reward, starts, goals, np.array([4.0])).flows
    assert flows[0] == pytest.approx([3, 1, 0]) and not flows[1:].any()
    trips = Soft().simulate(problem.mdp, reward, starts, goals, 5, np.random.default_rng(0))
    assert trips.state.tolist() == [0]
    with pytest.raises(UnboundedError):
        next(Soft().bound_for(problem.mdp, reward, [4]))

import numpy as np
import pandas as pd
import pytest
from oracles import DATA, dense, needs_data, random_mdp, random_problem, value_iteration

import cvxbirl as cb
from cvxbirl.fitting.methods import DEFAULT


@pytest.fixture(scope="module")
def fit():
    return cb.fit(random_problem(0), "causal-maxent")


@pytest.fixture(scope="module")
def town():
    """A 3 by 3 grid of two-way streets, and a fit to trips between its corners."""
    rng, spots = np.random.default_rng(0), list(np.ndindex(3, 3))
    ways = [(a, b) for a in spots for b in spots if abs(a[0] - b[0]) + abs(a[1] - b[1]) == 1]
    links = pd.DataFrame([[f"{x}{y}" for x, y in way] for way in ways], columns=["from", "to"])
    links = links.assign(link=links["from"] + ">" + links["to"], minutes=rng.uniform(1, 2, 24))
    trips = pd.DataFrame({"trip": [0, 0, 1, 1, 1, 1], "step": [0, 1, 0, 1, 2, 3]})
    trips["link"] = ["00>01", "01>02", "20>21", "21>11", "11>12", "12>22"]
    first = cb.fit(cb.from_network(links, trips), "causal-maxent")
    demand = {("00>01", "junction 22"): 3, ("20>21", "junction 02"): 1}
    demos = first.forecast(start=demand, weights={"minutes": -1.5}).sample(400, 100)
    return links, cb.fit(first.problem.replace(demos=demos), "causal-maxent")


def test_a_changed_model_agrees_with_dense_soft_value_iteration(fit):
    mdp, start = random_mdp(np.random.default_rng(5), gaps=False), np.arange(5.0)
    weights = fit.weights + np.array([0, 0.5, 0])
    reward = (fit.problem.features.given @ weights).reshape(5, 3)
    q = value_iteration(mdp, reward, soft=True)
    values = np.logaddexp.reduce(q, axis=1)
    policy = np.exp(q - values[:, None])
    chain = np.einsum("sa,sat->st", policy, dense(mdp))
    forecast = fit.forecast(mdp, start, {"1": weights[1]})
    assert forecast.policy == pytest.approx(policy)
    assert forecast.welfare == pytest.approx(start @ values)
    visits = np.linalg.solve(np.eye(5) - 0.9 * chain.T, start)
    assert forecast.flows == pytest.approx(visits[:, None] * policy)
    limit = start / 10 @ np.linalg.matrix_power(chain, 4096)
    assert forecast.stationary == pytest.approx(limit[:, None] * policy)
    row = forecast.table().loc["3", "1"]
    assert [row.probability, row.value] == pytest.approx([policy[3, 1], values[3]])


@pytest.mark.parametrize("method", DEFAULT)
def test_every_method_forecasts_its_own_policy_and_a_loaded_fit_the_same(method, tmp_path):
    problem = random_problem(1, count=8, horizon=6)
    fit = cb.fit(problem, method, restarts=0)
    fit.save(tmp_path)
    for forecast in fit.forecast(), cb.load_fit(tmp_path).forecast(problem, weights=fit.weights):
        assert forecast.policy == pytest.approx(fit.policy)
        assert forecast.flows == pytest.approx(cb.occupancy(problem.mdp, fit.policy, problem.start))
        assert forecast.stationary.sum() == pytest.approx(1)
        assert forecast.determined and "welfare" in str(forecast)


def test_the_default_start_counts_trajectory_weights(fit):
    demos = cb.Demonstrations([[(0, 0)], [(2, 0)]], weights=[3, 1])
    forecast = fit.forecast(fit.problem.replace(demos=demos))
    assert forecast.welfare == pytest.approx(forecast.values[[0, 2]] @ [0.75, 0.25])


def test_a_horizon_has_so_many_decisions_and_no_long_run(fit):
    forecast = fit.forecast(fit.problem.replace(demos=None).with_horizon(4, discount=1))
    assert forecast.flows.sum() == pytest.approx(4)
    assert not forecast.stationary.any() and "stationary" not in forecast.table()


def test_flows_balance_at_every_junction_when_a_link_is_closed(town):
    links, fit = town
    mdp = fit.problem.mdp
    demand = pd.DataFrame({"state": ["00>01", "20>21"], "count": [70, 30]})
    demand["goal"] = ["junction 22", "junction 02"]
    closed = fit.forecast(mdp.without([mdp.states.index("11>12")]), demand)
    on_links = pd.Series(closed.flows.sum(axis=1)[:24])
    surplus = on_links.groupby(links["to"]).sum() - on_links.groupby(links["from"]).sum()
    wanted = dict.fromkeys(surplus.index, 0) | {"00": -70, "20": -30, "22": 70, "02": 30}
    assert surplus.to_dict() == pytest.approx(wanted, abs=1e-9)
    assert on_links[mdp.states.index("11>12")] == 0
    assert closed.welfare < fit.forecast(start=demand).welfare
    assert list(closed.table()) == ["flow"]
    with pytest.raises(cb.InputError, match="predict"):
        _ = closed.policy


def test_a_sample_keeps_its_goals_so_a_refit_finds_the_weight(town):
    _, fit = town
    assert fit.problem.n_goals == 2
    assert abs(fit.weights[0] + 1.5) < 3 * fit.standard_errors[0] < 0.4


def test_the_demonstrated_trips_carry_over_to_another_network_by_label(town):
    links, fit = town
    assert fit.forecast(cb.from_network(links[::-1], None)).welfare == pytest.approx(
        fit.forecast().welfare
    )


def test_a_trip_with_no_route_is_named(town):
    _, fit = town
    mdp = fit.problem.mdp
    for closed, message in (
        (["01>02", "01>11", "00>10"], '"00>01".*"junction 22".*out of the demand'),
        (["12>22", "21>22"], 'no route to "junction 22"'),
        (["00>01"], '"00>01", which is closed.*out of the demand'),
    ):
        with pytest.raises(cb.InputError, match=message):
            fit.forecast(mdp.without([mdp.states.index(link) for link in closed]))
    with pytest.raises(cb.InputError, match="names no goals"):
        fit.forecast(start=np.ones(mdp.n_states))


@pytest.mark.parametrize(
    ("closed", "line"),
    [(["01>02", "01>11", "00>10"], 4), (["12>22", "21>22"], 3), (["00>01"], 4)],
)
def test_a_demand_table_names_the_row_that_has_no_route(town, tmp_path, closed, line):
    _, fit = town
    mdp, path = fit.problem.mdp, tmp_path / "demand.csv"
    rows = ["00>01,junction 22,0", "10>11,junction 22,5", "00>01,junction 22,7"]
    path.write_text("\n".join(["state,goal,count", *rows]))
    with pytest.raises(cb.InputError, match=rf"demand.csv, line {line}: .*o route"):
        fit.forecast(mdp.without([mdp.states.index(link) for link in closed]), path)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ([1, 2], "each of the 5 states"),
        ([1, -1, 0, 0, 0], 'state "1" has the count -1'),
        ({}, "no positive count"),
        ({"7": 1}, 'no state "7"'),
        ({7: 1}, "start"),
        ({(0, 1): 1}, "not a terminal state"),
        ({(0, None): 1, 2: 1}, "not a pair"),
        (pd.DataFrame({"state": [0, 1], "count": [1, -1]}), "row .*negative"),
    ],
)
def test_a_bad_start_is_refused(fit, start, message):
    with pytest.raises(cb.InputError, match=message):
        fit.forecast(start=start)


@pytest.mark.parametrize("method", ["causal-maxent", "max-margin"])
def test_shaping_matters_under_other_transitions_and_a_constant_only_to_welfare(method):
    problem = random_problem(2, count=100, gaps=False)
    other = random_mdp(np.random.default_rng(9), gaps=False)
    by_pair = cb.fit(problem.replace(features="pairs"), method)
    assert by_pair.forecast().determined and not by_pair.forecast().welfare_determined
    assert by_pair.forecast(problem.mdp.without(pairs=[(0, 1)])).determined
    assert not by_pair.forecast(other).determined
    assert not by_pair.forecast(other, weights=by_pair.table()["weight"]).determined
    assert "Not determined" in str(by_pair.forecast(other))
    by_state = cb.fit(problem.replace(features=None), method)
    assert by_state.forecast(other).determined
    assert "level of welfare" in str(by_state.forecast(other))
    assert not by_pair.forecast(problem.mdp.replace(discount=0.5)).determined
    assert cb.fit(problem, method).forecast(other).welfare_determined


def test_a_feature_that_was_always_zero_decides_nothing_until_its_weight_is_given(fit):
    problem, toll = fit.problem, np.zeros((15, 1))
    free = cb.fit(
        problem.replace(features=np.hstack([problem.features.given.toarray(), toll])),
        "causal-maxent",
    )
    toll[0] = 1
    tolled = problem.replace(features=np.hstack([problem.features.given.toarray(), toll]))
    assert free.forecast().welfare_determined and not free.forecast(tolled).determined
    assert free.forecast(tolled, weights={"3": -1}).determined


def test_a_start_where_no_data_reach_is_not_determined():
    mdp = cb.MDP(np.eye(2)[:, None].repeat(2, axis=1), 0.5)
    features = np.einsum("sk,a->sak", np.eye(2), [0, 1])
    fit = cb.fit(cb.Problem(mdp, [[(0, 0), (0, 1), (0, 1)] * 9], features), "causal-maxent")
    assert fit.forecast().determined and not fit.forecast(start={1: 1}).determined


@needs_data
def test_the_demand_for_engines_and_the_worth_of_a_subsidy_are_as_published():
    fit = cb.fit(cb.load(DATA / "bus_engines" / "group_4"), "causal-maxent")
    for cost, demand in ((2, 1.533931), (13, 0.104928)):
        shares = fit.forecast(weights={"replacement_cost": cost}).stationary
        assert 12 * shares[:, 1].sum() == pytest.approx(demand, rel=1e-4)
    halved = fit.forecast(weights={"replacement_cost": fit.weights[0] / 2})
    assert halved.welfare - fit.forecast().welfare == pytest.approx(773, abs=1)


@pytest.mark.parametrize("method", ["boltzmann", "policy-matching"])
def test_a_noisy_agents_welfare_is_what_its_own_policy_earns(method):
    demos = [[(0, 0)] * 7 + [(0, 1)] * 3] * 10
    problem = cb.Problem(cb.MDP(np.ones((1, 2, 1)), 0.9), demos, np.array([[[0.0], [-1.0]]]))
    fit = cb.fit(problem, method)
    ban = fit.forecast(problem.mdp.without(pairs=[(0, 1)])).welfare - fit.forecast().welfare
    assert ban == pytest.approx(fit.policy[0, 1] * fit.weights[0] / (1 - 0.9)) and ban > 2
    trips = cb.fit(cb.worlds.demonstrate(cb.worlds.road_network(40, 2), 40, 100, "soft"), method)
    forecast = trips.forecast()
    assert forecast.welfare == pytest.approx(np.vdot(forecast.flows, trips.reward))


def test_policy_matching_forecasts_a_noisy_expert_by_its_rate_of_random_actions(tmp_path):
    world = cb.worlds.machine_replacement(15)
    held_out = cb.worlds.demonstrate(world, 100, 30, noise=0.1, rng=99)
    fit = cb.fit(cb.worlds.demonstrate(world, 100, 30, noise=0.1), "policy-matching")
    assert fit.score(held_out) > cb.fit(fit.problem, "boltzmann").score(held_out) > np.log(0.5)
    assert 0.05 < fit.details["random_actions"] < 0.15
    fit.save(tmp_path)
    np.testing.assert_allclose(cb.load_fit(tmp_path).predict(world), fit.policy)

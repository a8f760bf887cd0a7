import sys
from importlib import import_module
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cvxbirl as cb

# A one-way triangle with a way back from b to a. A link's only action leads to the next link.
LINKS = pd.DataFrame({"Link": [10, 11, 12, 13], "from": list("abcb"), "to": list("bcaa")})
JUNCTIONS = {"a": (0, 0), "b": (4, 0), "c": (0, 3)}
ROADS = cb.MDP(np.eye(4)[[1, 3, 1, 2]][:, None], 0.9, states=[13, 10, 12, 11])


def chain(size):
    moves = np.zeros((size, 2, size))
    moves[np.arange(size), 0, np.minimum(np.arange(size) + 1, size - 1)] = 1
    moves[np.arange(size), 1, np.maximum(np.arange(size) - 1, 0)] = 1
    return cb.MDP(moves, 0.9)


def test_grid_arrows_point_the_way_the_policy_moves():
    world = cb.worlds.gridworld()
    arrows = cb.plots.grid(world.mdp, world.reward, np.ones(64)).axes[0].collections[0]
    assert arrows.U[27] > 0.5 and arrows.V[27] == pytest.approx(0)


def test_the_weights_have_the_intervals_of_the_fit():
    fit = cb.fit(cb.worlds.demonstrate(cb.worlds.machine_replacement(), 20, 30, "soft"), "maxent")
    bars = np.array(cb.plots.weights(fit).axes[0].collections[0].get_segments())[:, :, 0]
    np.testing.assert_allclose(bars, fit.table()[["low", "high"]])


def test_a_road_map_puts_each_flow_on_its_own_link_and_side():
    flows = np.array([[1.0], [8], [2], [4]])  # in the order of the states, not of the table
    frame = pd.DataFrame({"junction": list("cab"), "x": [0, 0, 4], "y": [3, 0, 0]})
    for positions in (JUNCTIONS, frame, frame.set_index("junction")):
        figure = cb.plots.graph(ROADS, flows[:, 0], flows, positions, links=LINKS)
        lines = figure.axes[0].collections[0]
        widths, ends = np.array(lines.get_linewidths()), np.array(lines.get_segments())
        assert widths / widths[3] == pytest.approx([8, 4, 2, 1])
        assert lines.get_array().tolist() == [8, 4, 2, 1]
        np.testing.assert_allclose(ends[1], [(4, 0), (0, 3)], atol=0.1)
        assert ends[0, 0, 1] < 0 < ends[3, 0, 1]


def test_flows_and_values_on_pairs_are_drawn_on_the_moves_they_cause():
    flows, values = np.array([[4, 9], [2, 1], [9, 3]]), np.array([[1, 0], [2, -3], [0, -4]])
    figure = cb.plots.graph(chain(3), values, flows, [(0, 0), (1, 0), (2, 0)])
    figure.draw_without_rendering()
    shafts = figure.axes[0].collections[0]
    moves = [(path[0, 0], path[-1, 0]) for path in shafts.get_segments()]
    drawn = dict(zip(moves, zip(shafts.get_linewidths(), shafts.get_array())))
    unit = drawn[1, 0][0]
    expected = {(0, 1): (4, 1), (1, 2): (2, 2), (1, 0): (1, -3), (2, 1): (3, -4)}
    assert {move: (width / unit, value) for move, (width, value) in drawn.items()} == expected
    assert len(np.unique(shafts.get_edgecolor(), axis=0)) == 4


def test_computed_positions_are_as_far_apart_as_the_steps_between_states():
    points = cb.plots.graph(chain(8), np.arange(8)).axes[0].collections[-1].get_offsets()
    np.testing.assert_allclose(np.hypot(*(points - points[0]).T), np.arange(8), atol=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"values": [1, 2]}, "must be"),
        ({"flows": [1, -1, 0, 0]}, 'state "10" has one that is negative'),
        ({"links": LINKS, "positions": {"a": (0, 0), "b": (1, 1)}}, 'no junction "c"'),
        ({"links": LINKS, "positions": np.zeros((3, 2))}, "no order"),
        ({"links": LINKS.drop(columns="to")}, 'no column "to"'),
        ({"links": LINKS.assign(Link=list("wxyz"))}, 'no state "w"'),
    ],
)
def test_a_graph_names_what_it_cannot_draw(arguments, message):
    with pytest.raises(cb.InputError, match=message):
        cb.plots.graph(ROADS, **arguments)


def test_regret_has_a_panel_for_each_world_with_intervals_and_distinct_lines():
    axes = {"world": "ab", "method": "mnopqrstuvwx", "trajectories": (3, 9), "seed": range(4)}
    results = pd.MultiIndex.from_product(map(list, axes.values()), names=axes).to_frame(index=False)
    scores = ("agreement", "log_likelihood", "regret", "disagreement", "reward_distance", "seconds")
    draws = 1 + np.random.default_rng(0).random(len(results)) / 10
    results = results.assign(error=None, **dict.fromkeys(scores, draws))
    panels = cb.plots.regret(results).axes
    assert [panel.get_title() for panel in panels] == ["a", "b"]
    assert len({(line.get_marker(), line.get_linestyle()) for line in panels[0].lines}) == 12
    interval = stats.t.interval(0.95, 3, draws[:4].mean(), stats.sem(draws[:4]))
    assert panels[0].collections[0].get_segments()[0][:, 1] == pytest.approx(interval)


def test_each_cone_of_the_regions_holds_one_optimal_policy_and_its_neighbour_another():
    world = cb.worlds.machine_replacement(8)
    cones = cb.plots.regions(world, reach=(1, 5)).axes[0].collections[0].get_paths()
    policies = []
    for cone in cones:
        edge = cone.vertices[1:-1]
        inside = (edge[1:] + edge[:-1]) / 2
        tried = [*inside[::10], inside[-1]]
        found = {cb.plan(world.mdp, world.features.reward(w)).policy.tobytes() for w in tried}
        assert len(found) == 1
        policies.append(found)
    assert len(policies) > 8 and all(a != b for a, b in pairwise(policies))


def test_with_goals_a_predicted_frequency_is_the_mean_over_the_decisions_in_its_state():
    problem = cb.worlds.demonstrate(cb.worlds.road_network(30, 3), 40, 30, "soft")
    fit, demos = cb.fit(problem, "causal-maxent"), problem.demos
    by_goal = {goal: fit.predict(problem, goal) for goal in set(demos.goals.tolist())}
    busiest = problem.counts.sum(axis=1).argmax()
    goals = demos.goals[demos.trajectory[demos.state == busiest]]
    assert len(set(goals)) > 1
    dots = cb.plots.frequencies(fit, problem).axes[0].collections[0].get_offsets()
    assert dots[0, 1] == pytest.approx(np.mean([by_goal[goal][busiest, 0] for goal in goals]))


def test_without_matplotlib_plots_and_the_report_name_the_extra(monkeypatch):
    for name in list(sys.modules):
        if name.startswith(("cvxbirl.plots", "cvxbirl.studies.plots", "cvxbirl.studies.report")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for name in "cvxbirl.plots", "cvxbirl.studies.report":
        with pytest.raises(cb.InputError, match="Install the extra"):
            import_module(name)

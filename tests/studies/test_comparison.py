import json

import numpy as np
import pandas as pd
import pytest
from oracles import DATA, needs_data, value_iteration
from scipy import stats
from scipy.special import softmax
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app
from cvxbirl.model.rewards import pair_reward
from cvxbirl.studies import blocks, splits
from cvxbirl.studies.columns import SCORES
from cvxbirl.studies.comparison import run_comparison
from cvxbirl.studies.lineup import default_methods
from cvxbirl.studies.worlds import WORLDS

PROBLEM = cb.worlds.demonstrate(cb.worlds.gridworld(), 40, 20, noise=0.1)
MACHINES = cb.worlds.demonstrate(cb.worlds.machine_replacement(8), 12, 15, "soft")
ROADS = cb.worlds.demonstrate(cb.worlds.road_network(60, 4), 30, 60, "soft")


def numbers(table):
    return table.select_dtypes(float).drop(columns="seconds")


def left_out(problem, training):
    kept = set(training.demos.names)
    return [rows for name, rows in zip(problem.demos.names, problem.demos) if name not in kept]


def test_scores_ignore_scale_and_shaping_and_a_failure_gets_a_row():
    mdp, potential = PROBLEM.mdp, np.random.default_rng(0).standard_normal(64)
    truth = pair_reward(mdp, PROBLEM.reward)
    table = cb.compare(
        PROBLEM,
        {
            "shaped": lambda problem: 1e6 * (truth + mdp.expected(potential) - potential[:, None]),
            "opposite": lambda problem: -truth,
            "constant": lambda problem: np.ones(64),
            "broken": lambda problem: {}["oops"],
        },
    )
    scores = table[list(SCORES)]
    np.testing.assert_allclose(scores.loc["shaped"], scores.loc["truth"], atol=1e-6)
    assert scores.loc["truth"].tolist()[2:] == pytest.approx([0, 0, 0], abs=1e-9)
    assert table.loc["opposite", "reward_distance"] == pytest.approx(2)
    assert table.loc["constant", "degenerate"] and "oops" in table.loc["broken", "error"]
    assert scores.loc["random"].tolist()[:3] == pytest.approx([0.25, -np.log(4), 1])
    assert scores.loc["constant", "regret"] == pytest.approx(1)


def test_the_released_columns_come_first_and_a_method_keeps_the_label_truth():
    table = cb.compare(MACHINES, {"truth": lambda problem: -MACHINES.reward})
    assert list(table)[:9] == [*SCORES, "guarantee", "degenerate", "seconds", "error"]
    assert list(table.index) == ["truth", "truth (2)", "random", "frequencies"]
    assert table["reward_distance"][:2].tolist() == pytest.approx([2, 0])


@pytest.mark.parametrize(("expert", "noise"), [("optimal", 0.2), ("soft", 0), ("soft", 0.3)])
def test_the_truth_forecasts_as_well_as_the_policy_that_made_the_data(expert, noise):
    world = cb.worlds.gridworld(4, rng=1)  # its best cell is a corner, where actions are twins
    problem = cb.worlds.demonstrate(world, 300, 30, expert, noise)
    reward = pair_reward(world.mdp, world.reward)
    intent = np.eye(4)[cb.plan(world.mdp, reward).policy]
    if expert == "soft":
        intent = softmax(value_iteration(world.mdp, reward, soft=True), axis=1)
    policy = cb.Policy((1 - noise) * intent + noise / 4)
    table = cb.compare(problem, {"expert": lambda problem: policy})
    assert table.loc["truth", "log_likelihood"] == pytest.approx(
        table.loc["expert", "own_log_likelihood"], abs=0.003
    )


def test_own_scores_and_paired_intervals_agree_with_a_direct_calculation():
    seen, lazy = [], np.tile([0.9, 0.1], (8, 1))

    def fitted(problem):
        seen.append(problem)
        return cb.fit(problem, "causal-maxent")

    table = cb.compare(MACHINES, [fitted, lambda problem: cb.Policy(lazy)], held_out=0.5)
    held, policy = left_out(MACHINES, seen[0]), cb.fit(seen[0], "causal-maxent").policy
    own = [[np.log(p[tuple(rows.T)]).mean() for rows in held] for p in (policy, lazy)]
    assert table["own_log_likelihood"][:2].tolist() == pytest.approx(np.mean(own, axis=1))
    assert table["origin"][:2].tolist() == ["your fit", "your policy"]

    table = cb.compare(MACHINES, lambda problem: cb.Policy(np.full((8, 2), 0.5)), held_out=0.5)
    counts = seen[0].counts + 0.5
    frequencies = counts / counts.sum(axis=1, keepdims=True)
    gains = [np.log(2 * frequencies[tuple(rows.T)]).mean() for rows in held]
    interval = stats.t.interval(1 - 0.05 / 3, 5, np.mean(gains), stats.sem(gains))
    assert table.loc["frequencies", ["difference_low", "difference_high"]].tolist() == (
        pytest.approx(interval)
    )


def test_a_policy_is_scored_as_a_policy_and_a_plain_array_as_a_reward():
    even = np.full((8, 2), 0.5) + np.array([0.01, -0.01])
    with pytest.warns(UserWarning, match="cvxbirl.Policy"):
        table = cb.compare(MACHINES, {"policy": lambda _: cb.Policy(even), "array": lambda _: even})
    assert table["origin"][:2].tolist() == ["your policy", "your reward"]
    mdp, best = MACHINES.mdp, cb.plan(MACHINES.mdp, MACHINES.reward).values
    losses = [
        (best - cb.evaluate(mdp, MACHINES.reward, policy)).mean()
        for policy in (even, np.zeros(8), mdp.uniform_policy)
    ]
    assert table["regret"][:2].tolist() == pytest.approx(np.divide(losses[:2], losses[2]))


def test_folds_hold_out_each_trajectory_once_and_no_method_sees_more():
    seen, lazy = [], np.tile([0.8, 0.2], (8, 1))

    def spy(problem):
        seen.append(problem)
        return cb.Policy(lazy)

    table = cb.compare(MACHINES.replace(policy=np.zeros(8)), spy, folds=3)
    assert sorted(name for problem in seen for name in problem.demos.names) == sorted(
        2 * MACHINES.demos.names
    )
    assert all(problem.reward is None and problem.policy is None for problem in seen)
    everything = np.vdot(MACHINES.counts, np.log(lazy)) / MACHINES.counts.sum()
    assert table.loc["spy", "own_log_likelihood"] == pytest.approx(everything)
    with pytest.raises(cb.InputError, match="only 12 trajectories"):
        cb.compare(MACHINES, spy, folds=13)


def test_the_linear_program_joins_where_the_policy_is_given_and_is_labelled_so():
    assert "ng-russell-lp" not in default_methods(MACHINES)
    problem = MACHINES.replace(policy=cb.plan(MACHINES.mdp, MACHINES.reward).policy)
    assert "ng-russell-lp" in default_methods(problem)
    comparison = run_comparison(problem, ["ng-russell-lp", "ng-russell", "ng-russell-paper"])
    origins = comparison.table["origin"][:3].tolist()
    assert origins == ["paper, given the policy", "variant", "paper"]
    assert comparison.table["error"].isna().all() and comparison.best != "ng-russell-lp"
    assert [fit.problem.policy is None for fit in comparison.fits.values()] == [False, True, True]


def test_mwal_is_scored_at_least_as_well_as_its_policy_alone():
    table = cb.compare(PROBLEM, ["mwal", lambda seen: cb.Policy(cb.fit(seen, "mwal").policy)])
    assert table["regret"].iloc[0] == pytest.approx(table["regret"].iloc[1])
    assert table["log_likelihood"].iloc[0] >= table["log_likelihood"].iloc[1] > -np.log(4)


def test_no_preference_reveals_a_held_out_trajectory():
    trips, seen = MACHINES.demos.trajectories, []
    problem = MACHINES.replace(preferences=list(zip(trips[:6], trips[6:])))
    cb.compare(problem, seen.append)
    kept = set(map(int, seen[0].demos.names))
    expected = [trips[n] for n in range(6) if {n, n + 6} <= kept]
    np.testing.assert_array_equal(seen[0].preferences.better.trajectories, expected)


@pytest.mark.parametrize("problem", [MACHINES, ROADS], ids=["plain", "goals"])
@pytest.mark.parametrize("options", [{}, {"folds": 2}])
def test_a_weighted_trajectory_counts_as_its_copies(problem, options):
    demos = problem.demos
    copies = np.random.default_rng(0).integers(1, 5, len(demos))
    goals = [None if goal < 0 else goal for goal in demos.goals]
    each = np.repeat(np.arange(len(demos)), copies)
    weighted = cb.Demonstrations(demos.trajectories, goals, weights=copies)
    written_out = cb.Demonstrations([demos.trajectories[n] for n in each], [goals[n] for n in each])
    one, other = (
        numbers(cb.compare(problem.replace(demos=data), "causal-maxent", **options))
        for data in (weighted, written_out)
    )
    pd.testing.assert_frame_equal(one, other, atol=1e-4)


def test_huge_counts_are_split_without_writing_out_the_copies():
    problem = MACHINES.replace(demos=MACHINES.demos.replace(weights=np.full(12, 5e7)))
    split = splits.hold_out(problem, 0.2, 0)
    assert (split.training + split.testing == 5e7).all() and split.testing.sum() == 12e7


def test_scoring_a_goal_at_a_time_equals_scoring_the_stacked_model(monkeypatch):
    reward = ROADS.features.reward(np.array([3.0, 0.2, 0, 1]))
    whole = cb.compare(
        ROADS.stacked, lambda _: np.tile(reward, (4, 1)), np.tile(ROADS.reward, (4, 1))
    )
    pd.testing.assert_frame_equal(numbers(cb.compare(ROADS, lambda _: reward)), numbers(whole))
    monkeypatch.setattr(blocks, "BLOCK_STATES", 1)
    monkeypatch.setattr(cb.Problem, "stacked", None)
    apart = cb.compare(ROADS, lambda _: reward)
    pd.testing.assert_frame_equal(apart[list(SCORES[2:])], whole[list(SCORES[2:])])
    np.testing.assert_allclose(apart["log_likelihood"][2:], whole["log_likelihood"][2:])
    # The agent is calibrated on one goal's trajectories only.
    np.testing.assert_allclose(apart["log_likelihood"], whole["log_likelihood"], atol=0.1)


def test_a_method_that_would_copy_too_much_says_so_and_the_others_are_scored(monkeypatch):
    monkeypatch.setattr("cvxbirl.model.sizes.MAX_BYTES", 0)
    errors = cb.compare(ROADS, ["max-margin", lambda _: ROADS.reward])["error"].dropna()
    assert list(errors.index) == ["max-margin"] and "causal-maxent" in errors.iloc[0]


def test_a_policy_that_never_ends_has_infinite_regret():
    moves = np.array([[[1.0, 0], [0, 1]], [[0, 0], [0, 0]]])
    mdp = cb.MDP(moves, 1, terminal=[1])
    problem = cb.Problem(mdp, [[(0, 1)], [(0, 0), (0, 1)]], reward=[-1, 0])
    assert cb.compare(problem, lambda _: cb.Policy([0, 0]))["regret"].iloc[0] == np.inf


@pytest.mark.parametrize("name", WORLDS)
def test_worlds_are_seeded_and_every_method_runs_on_them(name):
    world = WORLDS[name]
    np.testing.assert_array_equal(world(rng=1).reward, world(rng=1).reward)
    assert not np.array_equal(world(rng=1).reward, world(rng=2).reward)
    table = cb.compare(cb.worlds.demonstrate(world(), 30, 30, "soft"))
    assert set(table["error"].dropna().index) <= ({"mwal"} if name == "road-network" else set())
    assert table.loc["causal-maxent", "regret"] < 0.2
    assert table.loc["causal-maxent", "log_likelihood"] > table.loc["random", "log_likelihood"]


@needs_data
@pytest.mark.parametrize(
    "folder", ["bus_engines/group_4", "bus_engines/groups_1_to_4", "mouse_labyrinth"]
)
def test_compare_works_on_real_data(folder):
    table = cb.compare(cb.load(DATA / folder))
    assert table["error"].isna().all() and "regret" not in table
    assert (
        table.loc["causal-maxent", "log_likelihood"]
        > table.loc["frequencies", "log_likelihood"] - 1e-3
    )


def test_the_command_cross_validates_a_log_whose_unseen_actions_are_open(tmp_path):
    (tmp_path / "problem.toml").write_text("discount = 0.9")
    rows = "a,0,x,stay\na,1,x,go\na,2,y,go\na,3,x,\nb,0,y,go\nb,1,x,go\nb,2,y,\n"
    (tmp_path / "demonstrations.csv").write_text("trajectory,step,state,action\n" + rows)
    command = ["compare", str(tmp_path), "--estimate", "--method", "boltzmann", "--json"]
    assert "--unseen open" in CliRunner().invoke(app, command).output
    result = CliRunner().invoke(app, [*command, "--unseen", "open", "--folds", "2"])
    record = json.loads(result.stdout)
    assert record["held_out"] == 2 and record["best"] == "boltzmann"
    assert record["methods"]["random"]["log_likelihood"] == pytest.approx(-np.log(2))


def test_a_model_closed_by_its_log_gives_no_held_out_choice_away():
    """Each trajectory tosses a coin in state 0, and another in a state that no other visits."""
    log = [[(0, n % 2), (n + 1, n // 2 % 2), (0, n % 3 % 2)] for n in range(12)]
    problem = cb.estimate(cb.Demonstrations(log), 0.9, unseen="closed")
    with pytest.warns(UserWarning, match=r"^Held-out.*\(12\) are not scored"):
        table = cb.compare(problem, {"even": lambda p: np.zeros(p.mdp.shape)}, folds=3)
    assert table.loc[["even", "random"], "log_likelihood"].tolist() == pytest.approx(
        [np.log(0.5)] * 2
    )


def test_methods_get_the_model_that_their_own_trajectories_give():
    world = cb.worlds.demonstrate(cb.worlds.random_model(6, 2, 3, 2, 0.9), 9, 8, "soft")
    options = {"states": range(6), "unseen": "open"}
    problem = cb.estimate(world.demos, 0.9, **options)

    def own(training):
        alone = cb.estimate(training.demos, 0.9, **options).mdp
        assert abs(training.mdp.transitions - alone.transitions).max() < 1e-12
        return cb.fit(training, "causal-maxent")

    assert cb.compare(problem, {"own": own, "maxent": "maxent"}, folds=3)["error"].isna().all()
    forgetful = problem.mdp.replace(estimation=type(problem.estimation)("open"))
    with pytest.warns(UserWarning, match="Estimate it again"):
        cb.compare(problem.replace(mdp=forgetful), ["causal-maxent"])


def test_copies_within_a_cluster_do_not_narrow_a_paired_interval():
    world = cb.worlds.demonstrate(cb.worlds.machine_replacement(4), 10, 8, "soft")
    even = {"even": lambda problem: cb.Policy(problem.mdp.uniform_policy)}
    widths = []
    for copies in (1, 9):
        demos = cb.Demonstrations([*world.demos] * copies, clusters=[*range(10)] * copies)
        row = cb.compare(world.replace(demos=demos), even, folds=2).loc["frequencies"]
        widths.append(row["difference_high"] - row["difference_low"])
    assert 0.7 * widths[0] < widths[1] < np.inf


def test_a_goals_policy_need_not_cover_states_that_cannot_reach_it():
    towns = {name: cb.worlds.demonstrate(cb.worlds.road_network(20, 2), 8) for name in "ab"}
    problem = cb.stack(towns)

    def own(training):
        return cb.Policy(lambda goal: fitted.predict(training.mdp, goal))

    fitted = cb.fit(problem, "causal-maxent")
    row = cb.compare(problem, {"own": own}, folds=2).loc["own"]
    assert row["own_log_likelihood"] == pytest.approx(fitted.score(problem))


def test_preferences_alone_are_fitted_by_the_method_that_reads_them():
    world = cb.worlds.machine_replacement(4)
    keep, replace = [(0, 0)], [(0, 1)]
    table = cb.compare(world.replace(preferences=[(keep, replace, 9), (replace, keep, 1)]))
    assert table.index[0] == "bradley-terry" and table["error"].isna().all()


def test_a_fit_forecasts_at_the_discount_that_it_found():
    world = cb.worlds.random_model(6, 3, 2, 3, discount=0)
    myopic = cb.worlds.demonstrate(world.replace(reward=2 * world.reward), 100, 10, "soft")
    problem = myopic.replace(mdp=myopic.mdp.replace(discount=0.99))
    methods = {"found": lambda p: cb.fit_discount(p, "causal-maxent"), "given": "causal-maxent"}
    table = cb.compare(problem, methods)
    found, given = table["log_likelihood"].iloc[:2]
    assert found == pytest.approx(table.loc["found", "own_log_likelihood"], abs=0.01)
    assert found > given + 0.01


def test_answers_that_cannot_be_scored_are_told_what_to_return():
    problem = cb.worlds.demonstrate(cb.worlds.machine_replacement(4), 10, 5, "soft")
    methods = {
        "history": lambda p: cb.fit(p.with_history(), "causal-maxent"),
        "types": lambda p: cb.fit_mixture(p, types=1),
    }
    errors = cb.compare(problem, methods)["error"]
    assert "with_history" in errors["history"] and "`fits`" in errors["types"]


def test_a_fit_from_another_world_is_scored_by_its_weights(tmp_path):
    worlds = (cb.worlds.objectworld(8, rng=seed) for seed in (0, 1))
    there, here = (cb.worlds.demonstrate(world, 32, 8, noise=0.1) for world in worlds)
    fit = cb.fit(there, "causal-maxent")
    fit.save(tmp_path)
    renamed = there.replace(mdp=there.mdp.replace(discount=0.5), features="pairs")

    def negated(problem):
        own = problem.replace(features=-problem.features.given, feature_names=problem.feature_names)
        return cb.fit(own.replace(demos=own.demos.select(slice(20))), "causal-maxent")

    methods = {
        "fit": lambda _: fit,
        "stored": lambda _: cb.load_fit(tmp_path),
        "weights": lambda problem: problem.features.reward(fit.weights),
        "table": lambda _: fit.reward,
        "renamed": lambda _: cb.fit(renamed, "causal-maxent", restarts=0),
        "negated": negated,
        "its reward": lambda problem: negated(problem).reward,
    }
    table = cb.compare(here, methods)
    assert table.regret["fit"] == table.regret["stored"] == table.regret["weights"]
    assert table.regret["fit"] != table.regret["table"] and "other names" in table.error["renamed"]
    assert table.regret["negated"] == table.regret["its reward"]

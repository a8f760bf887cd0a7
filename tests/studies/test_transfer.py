import json

import numpy as np
import pytest
from oracles import value_iteration
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app
from cvxbirl.model.rewards import pair_reward
from cvxbirl.studies import blocks
from cvxbirl.studies.study_file import read_study

SOURCE = cb.worlds.demonstrate(cb.worlds.random_model(12, 3, 3, 4), 6, 10, "soft")
TRUE_WEIGHTS = np.linalg.lstsq(SOURCE.features.matrix.toarray(), SOURCE.reward.ravel())[0]


def target(states):
    """Its features come in the opposite order, and its reward has other units."""
    drawn = cb.worlds.random_model(states, 3, 3, 4, discount=0.8, rng=1)
    features = drawn.features.matrix[:, ::-1]
    reward = 50 * drawn.features.reward(TRUE_WEIGHTS)
    return cb.Problem(drawn.mdp, None, features, drawn.feature_names[::-1], reward)


def loss(world, policy):
    """The mean of V* - V^π, by a dense solve."""
    mdp = world.mdp
    reward = pair_reward(mdp, world.reward)
    moves = np.einsum("sa,sat->st", policy, mdp.transitions.toarray().reshape(*mdp.shape, -1))
    values = np.linalg.solve(np.eye(mdp.n_states) - mdp.discount * moves, (policy * reward).sum(1))
    return np.mean(value_iteration(mdp, reward).max(axis=1) - values)


def greedy(world, reward):
    return np.eye(world.mdp.n_actions)[value_iteration(world.mdp, reward).argmax(axis=1)]


def regret(world, policy):
    return loss(world, policy) / loss(world, world.mdp.uniform_policy)


def test_the_value_difference_is_the_mean_loss_in_the_true_rewards_units():
    guess = np.random.default_rng(0).standard_normal((12, 3))
    table = cb.compare(SOURCE, {"guess": lambda _: guess}, truth=1000 * SOURCE.reward)
    losses = [loss(SOURCE, greedy(SOURCE, guess)), 0, loss(SOURCE, SOURCE.mdp.uniform_policy)]
    assert table["value_difference"][:3].tolist() == pytest.approx(1000 * np.array(losses))
    assert "transfer_regret" not in table
    assert "value_difference" not in cb.compare(SOURCE.replace(reward=None), [])


@pytest.mark.parametrize("method", ["causal-maxent", "mwal"])
def test_a_fit_and_its_plain_reward_are_carried_by_their_weights_to_other_states(method):
    other = target(17)
    fit = cb.fit(SOURCE, method)
    rescaled = SOURCE.features.matrix @ np.diag([1, 10, 100, 1000])
    methods = {
        "fit": method,
        "reward": lambda _: fit.reward,
        "other units": lambda seen: cb.fit(
            seen.replace(features=rescaled, feature_names=seen.feature_names), "causal-maxent"
        ),
        "usual units": "causal-maxent",
        "table": lambda seen: seen.counts,
        "policy": lambda _: cb.Policy(fit.policy),
    }
    found = cb.compare(SOURCE, methods, held_out=0, transfer=other)["transfer_regret"]
    expected = regret(other, greedy(other, other.features.reward(fit.weights[::-1])))
    assert expected > 0
    assert found[["fit", "reward"]].tolist() == pytest.approx([expected] * 2)
    assert found["other units"] == pytest.approx(found["usual units"])
    assert found[["truth", "random"]].tolist() == [0, 1]
    assert found[["table", "policy", "frequencies"]].isna().all()


def test_a_table_without_weights_is_carried_to_the_same_states():
    other = target(12)
    policy = np.eye(3)[np.arange(12) % 3]
    methods = {"table": lambda seen: seen.counts, "policy": lambda _: cb.Policy(policy)}
    found = cb.compare(SOURCE, methods, held_out=0, transfer=other)["transfer_regret"]
    frequencies = (SOURCE.counts + 0.5) / (SOURCE.counts + 0.5).sum(axis=1, keepdims=True)
    expected = [regret(other, p) for p in (greedy(other, SOURCE.counts), policy, frequencies)]
    assert found[["table", "policy", "frequencies"]].tolist() == pytest.approx(expected)


def test_a_carried_policy_gives_up_the_actions_that_the_other_model_closes():
    closed = np.zeros((12, 3), bool)
    closed[:, 0] = True
    other = SOURCE.replace(mdp=SOURCE.mdp.without(pairs=closed), demos=None)
    table = cb.compare(SOURCE, lambda _: cb.Policy(np.zeros(12, int)), transfer=other)
    assert table["transfer_regret"].iloc[0] == pytest.approx(1)


def test_transfer_to_the_same_roads_is_the_regret_over_their_goals(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_STATES", 130)
    roads = cb.worlds.demonstrate(cb.worlds.road_network(60, 4), 20, 60, "soft")
    methods = {"turns": lambda seen: seen.features.reward(np.array([0.1, 0.1, 9, 0]))}
    table = cb.compare(roads, methods, folds=2, transfer=roads).drop("frequencies")
    assert table.loc["turns", "regret"] > 0
    np.testing.assert_allclose(table["transfer_regret"], table["regret"])


def test_a_reward_that_pays_for_a_loop_in_the_other_problem_has_infinite_regret():
    def world(wait):  # one state, in which to wait or to leave
        mdp = cb.MDP([[[1, 0], [0, 1]], [[0, 0], [0, 0]]], 1, terminal=[1])
        features = np.array([[[wait], [-1]], [[0], [0]]])
        return cb.Problem(mdp, None, features, reward=[[-1, -1], [0, 0]], policy=[1, 0])

    table = cb.compare(world(-1), lambda seen: seen.features.reward(np.ones(1)), transfer=world(1))
    assert table[["regret", "transfer_regret"]].iloc[0].tolist() == [0, np.inf]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("folder", "takes a Problem"),
        (SOURCE.replace(reward=None), "no known reward"),
        (cb.worlds.random_model(features=5), 'only one has "feature_4"'),
    ],
)
def test_a_wrong_transfer_is_refused_before_any_method_runs(other, message):
    calls = []
    with pytest.raises(cb.InputError, match=message):
        cb.compare(SOURCE, calls.append, transfer=other)
    assert not calls


@pytest.mark.parametrize("name", cb.worlds.WORLDS)
def test_a_named_world_transfers_to_another_draw_with_the_same_weights(name):
    source = read_study({"worlds": {"name": name, "transfer": True}}).sources[name]
    worlds = source.problem_for(3), source.transfer_for(3)
    rewards = [pair_reward(world.mdp, world.reward).ravel() for world in worlds]
    features = np.vstack([world.features.matrix.toarray() for world in worlds])
    stacked = np.concatenate(rewards)
    has_weights = np.allclose(features @ np.linalg.lstsq(features, stacked)[0], stacked)
    assert has_weights == (name != "objectworld")
    if name in ("objectworld", "random", "road-network"):
        assert not np.array_equal(*rewards)


def test_the_commands_take_a_transfer_from_a_folder_or_from_changed_parameters(tmp_path):
    cb.save(SOURCE, tmp_path / "source")
    cb.save(target(17), tmp_path / "other")
    arguments = ["--method", "maxent", "--transfer", str(tmp_path / "other"), "--json"]
    printed = CliRunner().invoke(app, ["compare", str(tmp_path / "source"), *arguments]).stdout
    expected = cb.compare(SOURCE, "maxent", transfer=target(17)).loc["maxent", "transfer_regret"]
    assert json.loads(printed)["methods"]["maxent"]["transfer_regret"] == pytest.approx(expected)
    study = tmp_path / "study.toml"
    study.write_text(
        'folders = { name = "source", transfer = "other" }\n'
        'worlds = { name = "road-network", links = 40, transfer = { links = 50 } }\n'
        'methods = "maxent"\ntrajectories = 5\nseeds = 1\n'
    )
    results = cb.sweep(study, tmp_path / "out", workers=1).set_index(["world", "method"])
    assert results.loc[("source", "maxent"), "transfer_regret"] == pytest.approx(expected)
    assert results.loc[("road-network (links=40)", "maxent"), "transfer_regret"] < 0.1
    study.write_text(study.read_text().replace("links = 50", "links = 60"))
    with pytest.raises(cb.InputError, match="its sources changed"):
        cb.sweep(study, tmp_path / "out", workers=1)


@pytest.mark.parametrize(
    ("transfer", "message"),
    [
        ({"features": 9}, "only one has"),
        ("folder", "parameters that change"),
        ({"oops": 1}, "oops"),
    ],
)
def test_a_study_names_the_world_whose_transfer_is_wrong(transfer, message):
    with pytest.raises(cb.InputError, match=f"study: random: .*{message}"):
        read_study({"worlds": {"name": "random", "transfer": transfer}})

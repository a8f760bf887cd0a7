import json

import numpy as np
import pytest
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app

ONE_STATE = cb.MDP(np.ones((1, 2, 1)), 0.5, actions=["work", "rest"])
NOISY = [[(0, 0), (0, 0), (0, 0), (0, 1)]]


def explain(folder, *options, status=0):
    result = CliRunner().invoke(app, ["explain", str(folder), *map(str, options)])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in options else result.output


def test_default_ranges_set_the_scale_and_a_constant_aside(tmp_path):
    mdp = cb.MDP(np.ones((1, 3, 1)), 0.5)
    cb.save(cb.Problem(mdp, None, np.eye(3)[None], ["a", "b", "c"], policy=[0]), tmp_path)
    record = explain(tmp_path, "--json")
    # The two losses sum to 2, and the three weights to 0.
    expected = [[2 / 3, 2 / 3], [-4 / 3, 2 / 3], [-4 / 3, 2 / 3]]
    assert record["relative"]
    np.testing.assert_allclose(list(record["ranges"].values()), expected)
    assert "an action not taken loses 1" in explain(tmp_path)
    assert explain(tmp_path, "--prior", "box(-1, 1)", "--json")["ranges"]["a"] == [-1, 1]


def test_a_policy_that_only_ties_explain_gets_no_all_clear(tmp_path):
    cb.save(cb.Problem(ONE_STATE, None, [[[1], [0]]], policy=[[0.9, 0.1]]), tmp_path)
    record = explain(tmp_path, "--other", tmp_path / "policy.csv", "--json")
    assert record["all_tie"] and record["worst_regret"] is None and record["ranges"] is None
    text = explain(tmp_path)
    assert text.startswith("No weights") and "all actions tie" in text and "margin is" not in text


def test_a_slack_explains_noisy_demonstrations(tmp_path):
    cb.save(cb.Problem(ONE_STATE, NOISY, [[[1], [0]]], ["pay"], policy=[1]), tmp_path)
    options = ["--slack", 1, "--prior", "box(1, 5)"]
    record = explain(tmp_path, *options, "--other", tmp_path / "policy.csv", "--json")
    # The expert loses a quarter of the pay for two steps' worth; the other policy, all of it.
    assert record["ranges"]["pay"] == pytest.approx([1, 2])
    figures = [record[key] for key in ("least_slack", "safest_regret", "worst_regret")]
    assert figures == pytest.approx([0.5, 0.5, 4])
    assert record["safest_policy"] == [{"state": "0", "action": "work", "probability": 1}]
    assert "The safest policy loses at most 0.5" in explain(tmp_path, *options)
    named = explain(tmp_path, *options, "--policy", tmp_path / "policy.csv", status=2)
    assert "The least slack that fits is 2." in named


def test_a_slack_needs_a_scale(tmp_path):
    cb.save(cb.Problem(ONE_STATE, NOISY, [[[1], [0]]]), tmp_path)
    assert "needs a --prior" in explain(tmp_path, "--slack", 1, status=2)
    assert "must bound" in explain(tmp_path, "--slack", 1, "--prior", "flat", status=2)
    assert "--slack" in explain(tmp_path, status=2)


def test_unseen_says_whether_an_action_never_chosen_is_a_rival(tmp_path):
    (tmp_path / "problem.toml").write_text("discount = 0.5\n")
    rows = "trajectory,step,state,action\n1,0,a,go\n1,1,b,stay\n1,2,b,go\n1,3,a,go\n1,4,b,\n"
    (tmp_path / "demonstrations.csv").write_text(rows)
    (tmp_path / "policy.csv").write_text("state,action\na,stay\nb,stay\n")
    assert "unavailable" in explain(tmp_path, "--estimate", "--unseen", "closed", status=2)
    assert "conflict" in explain(tmp_path, "--estimate", "--unseen", "open", "--json")


def test_an_expert_seen_in_part_is_not_taken_to_act_at_random_elsewhere(tmp_path):
    moves, features = np.zeros((3, 2, 3)), np.zeros((3, 2, 2))
    moves[0, 0, 2] = moves[0, 1, 1] = moves[1, 0, 2] = moves[1, 1, 1] = 1
    features[0, 0, 0] = features[1, 1, 1] = 1
    mdp = cb.MDP(moves, 1, terminal=[2])
    cb.save(cb.Problem(mdp, [[(0, 1)]], features, ["leave", "wait"]), tmp_path)
    record = explain(tmp_path, "--slack", 0, "--prior", "box(-1, [1, -0.5])", "--json")
    # It passes up leaving for a state that is worth 0, unless it waits there, which nobody saw.
    np.testing.assert_allclose(list(record["ranges"].values()), [[-1, 0], [-1, -0.5]], atol=1e-8)
    assert record["safest_regret"] == pytest.approx(0, abs=1e-8)
    assert "not seen" in record["notes"][0]
    text = explain(tmp_path, "--slack", 0, "--prior", "box(-1, 1)")
    assert "loses at most inf" in text and "lets a loop gain" in text
    assert explain(tmp_path, "--slack", 0, "--prior", "box(-1, 1)", "--json")["ranges"]


def test_unread_columns_of_the_other_policy_are_noted(tmp_path):
    cb.save(cb.Problem(ONE_STATE, None, [[[1], [0]]], policy=[0]), tmp_path)
    other = tmp_path / "other.csv"
    other.write_text("state,action,chance\n0,rest,0.5\n")
    assert 'other.csv: these columns are not read: "chance".' in explain(tmp_path, "--other", other)

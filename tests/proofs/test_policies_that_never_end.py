"""Planning and proofs at discount 1, under each reading of `endless`."""

import json
from collections import Counter
from fractions import Fraction
from math import inf

import gymnasium
import numpy as np
import pytest
import scipy.sparse as sp
from oracles import Exact
from totals import Chain, Totals, looping_case
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app


def check_case(seed, path):
    """Compare every answer with enumeration, and say what kind of case it was."""
    mdp, reward, policy = looping_case(seed)
    totals, from_initial = Totals(Exact.of(mdp, reward)), seed % 3 == 0
    if refusal := totals.refusal(mdp.endless):
        with pytest.raises(refusal[0], match=refusal[1]):
            cb.plan(mdp, reward)
        with pytest.raises(refusal[0], match=refusal[1]):
            cb.certify(mdp, reward, policy)
        return refusal[1]
    planned, rounding = cb.plan(mdp, reward), 1e-12 * np.abs(reward).max()
    errors = np.abs(planned.values - totals.best(mdp.endless))
    assert errors.max() <= rounding and errors.max() <= planned.error_bound + 1e-15 * rounding
    assert not totals.losses(planned.policy, mdp.endless).any()
    assert cb.certify(mdp, reward, planned.policy).verdict == "optimal"
    chain = Chain(totals.exact, policy)
    if mdp.endless == "allowed":
        expected = chain.values("allowed").astype(float)
        assert cb.evaluate(mdp, reward, policy) == pytest.approx(expected, abs=rounding)

    losses = totals.losses(policy, mdp.endless)
    regret = losses[-1] if from_initial else losses.max()
    found = cb.certify(mdp, reward, policy, from_initial=from_initial)
    assert found.verdict == ("suboptimal" if regret else "optimal")
    assert found.regret_lower <= regret <= found.regret_upper <= found.regret_lower * (1 + 1e-6)
    found.save(path)
    claim = cb.verify(path, cb.Problem(mdp, reward=reward, policy=policy))
    for name in ("verdict", "regret_lower", "regret_upper", "witness", "endless"):
        assert getattr(claim, name) == getattr(found, name)
    if not regret:
        return "optimal, and stays" if chain.looping.any() else "optimal"
    assert losses[found.witness[0]] > 0 and policy[found.witness] < 1
    summary = json.loads(json.dumps(found.summary(), allow_nan=False))
    if summary["stuck"]:
        return f"stuck, {found.endless}"
    return "should stay" if summary["mistakes"][0]["stays"] else "suboptimal"


def test_plans_values_and_verdicts_agree_with_enumeration_in_fractions(tmp_path):
    kinds = Counter(check_case(seed, tmp_path / "proof.json") for seed in range(250))
    assert len(kinds) == 9, kinds


def crossing(endless=None):
    """To wait is safe, and to go is to crash."""
    moves = [[[1, 0], [0, 1]], [[0, 0], [0, 0]]]
    return cb.MDP(moves, 1, [1, 0], [1], ["safe", "crash"], ["wait", "go"], endless=endless)


WAIT, GO, CRASH = [0, 0], [1, 0], [0, -1]


def test_a_certain_crash_is_optimal_only_among_policies_that_end(tmp_path):
    with pytest.raises(cb.InputError, match=r'"safe", action "wait".*"allowed".*"forbidden"'):
        cb.assert_optimal(crossing(), CRASH, GO)
    with pytest.raises(AssertionError, match='staying for ever, by way of "wait", gains 1 over'):
        cb.assert_optimal(crossing("allowed"), CRASH, GO)
    assert cb.assert_optimal(crossing("allowed"), CRASH, WAIT).radius is None
    found = cb.assert_optimal(crossing("forbidden"), CRASH, GO)
    found.save(tmp_path / "proof.json")
    assert "among policies that end" in str(found)
    assert "among policies that end" in str(cb.verify(tmp_path / "proof.json"))


def test_a_policy_that_gets_stuck_is_suboptimal_at_any_tolerance():
    for mdp, reward in ((crossing(), [-1, 0]), (crossing("forbidden"), CRASH)):
        found = cb.certify(mdp, reward, WAIT, tolerance=1e99)
        assert (found.verdict, found.regret_lower, found.witness) == ("suboptimal", inf, (0, 1))
        assert "infinite" in str(found) and '"wait" is part of its loop' in str(found)


def test_verify_refuses_a_proof_about_the_other_reading(tmp_path):
    path = tmp_path / "proof.json"
    cb.certify(crossing("forbidden"), CRASH, GO).save(path)
    assert cb.verify(path, cb.Problem(crossing())).endless == "forbidden"
    with pytest.raises(cb.InvalidCertificateError, match="another problem: endless"):
        cb.verify(path, cb.Problem(crossing("allowed")))


def test_the_command_line_asks_for_a_reading_and_takes_one(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        return result.exit_code, json.loads(result.stdout)

    folder, proof = tmp_path / "crossing", tmp_path / "proof.json"
    cb.save(cb.Problem(crossing(), reward=CRASH, policy=WAIT), folder)
    (folder / "problem.toml").write_text('format = 3\ndiscount = 1\nterminal = ["crash"]\n')
    status, record = run("certify", folder)
    assert status == 2 and "--endless" in record["error"]
    assert run("certify", folder, "--endless", "maybe")[0] == 2
    assert run("certify", folder, "--endless", "allowed")[0] == 0
    status, record = run("certify", folder, "--endless", "forbidden", "--out", proof)
    assert (status, record["stuck"], record["witness"]) == (1, True, ["safe", "go"])
    status, record = run("verify", proof, "--problem", folder)
    assert (status, record["stuck"], record["endless"]) == (0, True, "forbidden")
    assert run("verify", proof, "--problem", folder, "--endless", "allowed")[0] == 1


@pytest.mark.parametrize("endless", ["allowed", "forbidden"])
def test_endless_changes_nothing_below_discount_1(endless):
    found = cb.certify(crossing(endless).replace(discount=0.5), CRASH, WAIT)
    assert (found.verdict, found.endless) == ("optimal", None)


def test_the_least_chance_of_falling_into_the_frozen_lake_is_0():
    holes = {
        state: {
            action: [(p, t, -float(done and t not in (15, state)), done) for p, t, _, done in row]
            for action, row in actions.items()
        }
        for state, actions in gymnasium.make("FrozenLake-v1").unwrapped.P.items()
    }
    mdp, reward = cb.from_gymnasium(holes, discount=1)
    ending = cb.plan(mdp.replace(endless="forbidden"), reward)
    assert ending.values[0] == pytest.approx(-3 / 17)
    mdp = mdp.replace(endless="allowed", initial=np.eye(mdp.n_states)[0])
    assert cb.plan(mdp, reward).values[0] == 0
    cb.assert_optimal(mdp, reward, cb.plan(mdp, reward).policy)
    found = cb.certify(mdp, reward, ending.policy, from_initial=True)
    assert (found.verdict, found.regret_lower) == ("suboptimal", pytest.approx(3 / 17))


def ring(rewards, endless=None):
    """Each state can go on round the ring for its reward, or leave for -5."""
    size = len(rewards)
    onward = np.column_stack([np.roll(np.arange(size), -1), np.full(size, size)]).ravel()
    entries = np.ones(2 * size), (np.arange(2 * size), onward)
    moves = sp.csr_array(entries, shape=(2 * size + 2, size + 1))
    reward = np.column_stack([[*rewards, 0], np.full(size + 1, -5)])
    return cb.MDP(moves, 1, terminal=[size], endless=endless), reward


@pytest.mark.parametrize("rewards", [[0.1, 0.2, -0.3], [1e-9, -1e-9], [1, -1] * 1000])
def test_a_loop_that_cancels_is_refused_at_any_scale_and_length(rewards):
    mdp, reward = ring(rewards, "allowed")
    leave, go_round = np.ones(mdp.n_states), np.zeros(mdp.n_states)
    for call in (
        lambda: cb.plan(mdp, reward),
        lambda: cb.certify(mdp, reward, leave),
        lambda: cb.evaluate(mdp, reward, go_round),
    ):
        with pytest.raises(cb.InputError, match=r'cancel.*endless="forbidden"'):
            call()


@pytest.mark.parametrize("rewards", [[1, -1.0000000001], [1e-20, -3e-20], [1, -1] * 1000 + [-0.01]])
def test_a_loop_that_loses_only_a_little_is_not_refused(rewards, tmp_path):
    mdp, reward = ring(rewards)
    cb.assert_optimal(mdp, reward, cb.plan(mdp, reward).policy).save(tmp_path / "proof.json")
    assert cb.verify(tmp_path / "proof.json").regret_upper < 1e-15
    assert cb.certify(mdp, reward, np.zeros(mdp.n_states)).regret_lower == inf


def test_a_loss_that_is_only_rounding_needs_no_reading_and_is_still_bounded():
    moves = np.zeros((4, 2, 4))
    moves[0, 0, 0] = moves[0, 1, 1] = moves[1, 0, 2] = moves[2, 0, 3] = 1
    mdp = cb.MDP(moves, 1, terminal=[3])
    reward = [[0, 0.3], [-0.1 - 0.2, 0], [0, 0], [0, 0]]
    found = cb.certify(mdp, reward, cb.plan(mdp, reward).policy)
    assert found.verdict == "near-optimal"
    assert found.regret_lower <= Fraction("4e-17") <= found.regret_upper < 1e-12

import json
import pickle
import random
from collections import Counter
from math import inf

import numpy as np
import pytest
import scipy.sparse as sp
from corners import corner, interval_case, mean, own_and_best
from oracles import dense, random_mdp
from scipy.stats import binom

import cvxbirl as cb


def check_case(seed, path, corners=4):
    """Compare every claim with enumeration at some corners, and give the verdict."""
    mdp, reward, policy, intervals = interval_case(seed)
    from_initial, share = seed % 3 == 0, [None, 0.5][seed % 5 == 0]
    options = {"within": intervals, "from_initial": from_initial, "relative_tolerance": share}
    try:
        found = cb.certify(mdp, reward, policy, [None, 1][seed % 7 == 0], **options)
    except cb.InputError:  # a loop of the model as stated gains or cancels
        with pytest.raises(cb.InputError):
            cb.plan(mdp, reward)
        return "refused"
    found.save(path)
    claim = cb.verify(path, cb.Problem(mdp, reward=reward, policy=found.policy))
    for name in ("verdict", "regret_lower", "regret_upper", "value_lower", "value_upper"):
        assert getattr(claim, name) == getattr(found, name)
    if found.value_lower == -inf:
        assert (found.verdict, found.limit.kind) == ("undecided", "ending")
        return "may not end"
    dice, start = random.Random(seed), 1 * ~mdp.ends
    for _ in range(corners):
        exact = corner(dice, mdp, reward, intervals)
        own, best = own_and_best(exact, found.policy, mdp.endless)
        assert found.value_lower <= mean(own, start) <= found.value_upper
        if best is None:
            continue
        if from_initial:
            own, best = (np.array([mean(values, start)]) for values in (own, best))
        assert found.regret_lower <= (best - own).max() <= found.regret_upper
        if found.verdict == "near-optimal":
            assert (best - own <= np.maximum(int(seed % 7 == 0), abs(best) * (share or 0))).all()
    return found.verdict


def test_claims_hold_at_the_corners_of_the_intervals(tmp_path):
    kinds = Counter(check_case(seed, tmp_path / "proof.json") for seed in range(60))
    assert len(kinds) == 6, kinds


def road():
    """One step, which crashes one time in ten."""
    moves = [[[0, 0.9, 0.1]], [[0, 0, 0]], [[0, 0, 0]]]
    return cb.MDP(moves, 1, [1, 0, 0], [1, 2], ["road", "home", "crash"])


@pytest.mark.parametrize("paid", ["on arrival", "on the move", "sparsely", "by reach"])
def test_a_chance_of_a_crash_varies_with_its_probability(paid):
    mdp, intervals = road(), cb.Intervals.around(road(), 0.05)
    reward = np.array([0.0, 0, 1])
    if paid == "by reach":
        problem = cb.reach(mdp, [2])
        mdp, reward = problem.mdp, problem.reward
    elif paid != "on arrival":
        reward = np.broadcast_to(reward, (3, 1, 3))
        reward = sp.csr_array(reward[:, 0]) if paid == "sparsely" else reward
    found = cb.certify(mdp, reward, within=intervals)
    assert (found.verdict, found.exact_value) == ("optimal", None)
    assert (found.value_lower, found.value_upper) == pytest.approx((0.05, 0.15), abs=1e-11)
    assert "in every model" in str(found) and repr(pickle.loads(pickle.dumps(found))) == str(found)


def test_the_gains_bound_a_regret_that_the_values_cannot():
    # Both actions have the same wide intervals, and the second pays 5 less.
    mdp = cb.MDP(np.full((2, 2, 2), 0.5), 0.5)
    found = cb.certify(mdp, [[1, -4], [0, -5]], within=cb.Intervals.around(mdp, 0.2))
    assert found.verdict == "optimal" and found.value_upper - found.value_lower > 0.3
    wrong = cb.certify(mdp, [[1, -4], [0, -5]], [1, 0], within=cb.Intervals.around(mdp, 0.2))
    assert (wrong.verdict, wrong.witness) == ("suboptimal", (0, 0))


def test_the_actions_of_a_target_do_not_leave_the_verdict_open():
    counts = [[[0, 1962, 38], [0, 1998, 2]], [[0, 0, 0]] * 2, [[0, 0, 0]] * 2]
    problem = cb.reach(cb.MDP(counts, 1, terminal=[1, 2], counts=True), [2], minimise=True)
    found = cb.certify(problem.mdp, problem.reward, within=cb.Intervals.from_counts(counts))
    assert (found.verdict, found.policy[0]) == ("optimal", 1)


def test_a_mistake_that_is_not_worth_reaching_leaves_the_start_optimal():
    moves = np.zeros((3, 2, 3))
    moves[0] = [[0.5, 0, 0.5], [0, 1, 0]]
    moves[1, :, 2] = 1
    mdp = cb.MDP(moves, 0.9, [1, 0, 0], [2])
    case = mdp, [[1, -5], [0, 1], [0, 0]], [0, 0, 0]
    intervals = cb.Intervals.around(mdp, 0.05)
    assert cb.certify(*case, within=intervals).verdict == "suboptimal"
    assert cb.certify(*case, within=intervals, from_initial=True).verdict == "optimal"


def test_a_crash_that_no_model_allows_has_a_chance_of_exactly_0():
    moves = np.zeros((4, 2, 4))
    moves[0] = [[0.3, 0, 0.7, 0], [0, 1, 0, 0]]
    moves[1] = [0, 0, 0.9, 0.1]
    problem = cb.reach(cb.MDP(moves, 1, [1, 0, 0, 0], [2, 3]), [3], minimise=True)
    found = cb.certify(problem.mdp, problem.reward, within=cb.Intervals.around(problem.mdp, 0.05))
    assert found.value_lower == found.value_upper == 0


def test_a_policy_that_may_never_end_gets_no_bound():
    mdp = cb.MDP([[[0.9, 0.1]], [[0, 0]]], 1, terminal=[1])
    found = cb.certify(mdp, [-1, 0], within=cb.Intervals.around(mdp, 0.1))
    assert (found.verdict, found.value_lower, found.limit.kind) == ("undecided", -inf, "ending")
    found = cb.certify(mdp, [-1, 0], within=cb.Intervals.around(mdp, 0.05))
    assert (found.value_lower, found.value_upper) == pytest.approx((-20, -1 / 0.15))


def test_a_free_loop_does_not_stop_a_bound_on_the_best_chance():
    # Two rooms that one can wander between for ever, each with a gamble.
    moves = np.zeros((4, 2, 4))
    moves[:2, 0, :2] = 0.5
    moves[:2, 1, 2:] = [[0.6, 0.4], [0.3, 0.7]]
    mdp = cb.MDP(moves, 1, terminal=[2, 3])
    found = cb.certify(mdp, [0, 0, 1, 0], [1, 1, 0, 0], within=cb.Intervals.around(mdp, 0.01))
    assert (found.regret_lower, found.regret_upper) == pytest.approx((0.28, 0.32))


def test_bounds_from_counts_are_those_of_clopper_and_pearson():
    intervals = cb.Intervals.from_counts([[[30, 70]], [[0, 0]]], level=0.9)
    tail = 0.1 / 2 / 4  # half of the risk, for two moves with two sides
    assert binom.sf(29, 100, intervals.low[0, 0]) == pytest.approx(tail, rel=1e-5)
    assert binom.cdf(30, 100, intervals.high[0, 0]) == pytest.approx(tail, rel=1e-5)
    assert intervals.unlisted.tolist() == [0, 1]


def covers(seed, samples):
    """Whether the bounds from one sample hold the true value and the true regret."""
    rng = np.random.default_rng(seed)
    true = random_mdp(rng, 6, 2, 0.8, gaps=False)
    reward, counts = rng.random(6), rng.multinomial(samples, dense(true).clip(0, 1))
    mdp = cb.MDP(counts, 0.8, counts=True)
    found = cb.certify(mdp, reward, within=cb.Intervals.from_counts(counts))
    own = cb.evaluate(true, reward, found.policy)
    regret = (cb.plan(true, reward).values - own).max()
    return (
        found.value_lower <= own.mean() <= found.value_upper
        and regret <= found.regret_upper + 1e-12
    )


def test_bounds_from_counts_hold_the_true_value():
    assert sum(covers(seed, [5, 500][seed % 2]) for seed in range(20)) >= 19


def test_many_rare_moves_that_were_never_seen_are_allowed_for():
    chances = np.append(0.9, np.full(199, 0.1 / 199))
    counts = np.zeros((200, 1, 200))
    counts[:, 0] = np.random.default_rng(0).multinomial(20, chances, 200)
    assert ((counts[:, 0] == 0) @ chances <= cb.Intervals.from_counts(counts).unlisted).all()


def test_an_estimated_model_leads_with_the_real_process(tmp_path):
    world = random_mdp(np.random.default_rng(0), 4, 2, 0.8, gaps=False)
    log = cb.sample(world, world.uniform_policy, 20, 30, rng=0)
    mdp, reward = cb.estimate(log, 0.8, unseen="open").mdp, np.arange(4.0)
    found = cb.certify(mdp, reward)
    assert found.verdict == "optimal" and cb.certify(world, reward).within is None
    assert str(found).startswith("For the real process, at 95%") and "the estimate" in str(found)
    real = pickle.loads(pickle.dumps(found)).within
    assert real.value_lower < cb.evaluate(world, reward, found.policy).mean() < real.value_upper
    assert json.dumps(found.summary(), allow_nan=False) and real.within is None
    real.save(tmp_path / "proof.json")
    assert cb.verify(tmp_path / "proof.json", cb.Problem(mdp, reward=reward)).intervals
    closed = cb.certify(mdp.without(pairs=[(0, 1)]), reward)
    assert closed.within is None and "nothing is proved" in str(closed)


def test_a_state_that_is_hopeless_only_in_the_counts_is_not_taken_for_a_failure():
    counts = np.array([[[0, 90, 10]], [[0, 50, 0]], [[0, 0, 50]]])
    mdp, intervals = cb.MDP(counts, 0.9, [1, 0, 0], counts=True), cb.Intervals.from_counts(counts)
    problem = cb.reach(mdp, [2])
    with pytest.raises(cb.InputError, match=r'state "1".*avoid'):
        cb.certify(problem.mdp, problem.reward, within=intervals)
    problem = cb.reach(mdp, [2], avoid=[1])
    found = cb.certify(problem.mdp, problem.reward, within=intervals)
    assert 0.02 < found.value_lower < 0.1 < found.value_upper < 0.4


def test_verify_refuses_intervals_that_leave_the_problem_out(tmp_path):
    path = tmp_path / "proof.json"
    cb.certify(road(), [0, 0, 1], within=cb.Intervals.around(road(), 0.05)).save(path)
    near, far = (road().replace(transitions=[[[0, 1 - p, p]]] * 3) for p in (0.15, 0.16))
    assert cb.verify(path, cb.Problem(near, reward=[0, 0, 1])).matches == ("model", "reward")
    for other in (cb.Problem(far), cb.Problem(road(), reward=[0, 0, 2])):
        with pytest.raises(cb.InvalidCertificateError, match="another problem"):
            cb.verify(path, other)


@pytest.mark.parametrize(
    ("within", "cause"),
    [
        (lambda: 0.01, "must be Intervals"),
        (lambda: cb.Intervals(dense(road()), dense(road()) / 2), "low is above high for state 0"),
        (lambda: cb.Intervals(dense(road()) / 3, dense(road()) / 2), '"road".*never to 1'),
        (lambda: cb.Intervals(np.ones((1, 1, 1)), np.ones((1, 1, 1))), "but the model is"),
        (lambda: cb.Intervals.around(road(), -0.1), "probability"),
        (lambda: cb.Intervals.around(road(), 0.1, [1, 2]), "reward has shape"),
        (lambda: cb.Intervals.from_counts(dense(road())), "whole number"),
        (lambda: cb.Intervals.from_counts(10 * dense(road()), 95), "level"),
    ],
)
def test_bad_intervals_are_refused_by_name(within, cause):
    with pytest.raises(cb.InputError, match=cause):
        cb.certify(road(), [0, 0, 1], within=within())

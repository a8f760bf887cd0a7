import pickle

import cvxpy as cp
import numpy as np
import pytest

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.priors import Box, Constrained
from cvxbirl.regions import shortfall


def in_a_disc(w):
    return [cp.norm(w) <= 1, w[0] >= w[1] / 10]


PRIORS = {"box": Box(-1, 1), "curved": Constrained(in_a_disc)}


def copied(result):
    return pickle.loads(pickle.dumps(result))


@pytest.fixture(scope="module")
def problem():
    return cb.worlds.demonstrate(cb.worlds.machine_replacement(8), 40, 12, "soft", rng=0)


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_reward_set_answers_alike_after_pickling(problem, prior, sparse, monkeypatch):
    if sparse:
        monkeypatch.setattr(switches, "FEW_WEIGHTS", 0)
        monkeypatch.setattr(switches, "SMALL_MATRIX", 0)
    policy = cb.plan(problem.mdp, problem.reward).policy
    rewards = cb.RewardSet(problem.mdp, policy, problem.features, PRIORS[prior])
    unused = copied(rewards)
    ranges, margin = rewards.ranges(), rewards.widest_margin()[1]
    for copy in (unused, copied(rewards)):
        np.testing.assert_allclose(copy.ranges(), ranges, atol=1e-6)
        assert copy.widest_margin()[1] == pytest.approx(margin, abs=1e-6)


@pytest.mark.parametrize("form", ["program", "planes", "partly seen", "interior point"])
def test_a_near_set_answers_alike_after_pickling(problem, form, monkeypatch):
    if form == "planes":
        monkeypatch.setattr(switches, "DENSE_PROGRAM_STATES", 0)
        monkeypatch.setattr(shortfall, "is_narrow", lambda mdp: False)
    if form == "interior point":
        monkeypatch.setattr(switches, "SIMPLEX_PAIRS", 0)
    if form == "partly seen":
        problem = cb.worlds.demonstrate(cb.worlds.machine_replacement(8), 1, 2, "soft", rng=0)
    else:
        problem = problem.replace(demos=None, policy=cb.plan(problem.mdp, problem.reward).policy)
    rewards = cb.RewardSet.near(problem, 0.1, Box(0.1, 1))
    assert rewards.is_partial == (form == "partly seen")
    unused = copied(rewards)
    policy = rewards.safest_policy()
    regret = rewards.worst_regret(policy)
    for copy in (unused, copied(rewards)):
        assert copy.worst_regret(copy.safest_policy()) == pytest.approx(regret, abs=1e-6)


def test_a_robust_policy_keeps_its_fields_when_pickled(problem):
    draws = np.random.default_rng(0).normal(size=(20, *problem.mdp.shape))
    robust = cb.robust_policy(problem.mdp, draws)
    np.testing.assert_equal(vars(copied(robust)), vars(robust))

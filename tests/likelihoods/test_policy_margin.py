import numpy as np
import pytest
from generator import case
from oracles import dense, feature_array
from programs import chain_solve, twins
from scipy.optimize import linprog

import cvxbirl as cb
from cvxbirl import switches


def section_3(problem, penalty):
    """The optimum as Ng and Russell print it, with V eliminated, over (w, lead, |R|)."""
    mdp, policy, features = problem.mdp, problem.policy, feature_array(problem)
    values = chain_solve(mdp, policy, np.einsum("sa,sak->sk", policy, features))
    losses = values[:, None] - features - mdp.discount * dense(mdp) @ values
    rivals = mdp.available & (np.einsum("sab,sb->sa", twins(problem), policy) == 0)
    given = problem.features.given.toarray()
    rewards = given if problem.features.per_state else features[mdp.available]
    (n, size), states = rewards.shape, np.eye(mdp.n_states)[np.nonzero(rivals)[0]]
    rows = np.block(
        [
            [-losses[rivals].round(12), states, np.zeros((len(states), n))],
            [rewards, np.zeros((n, mdp.n_states)), -np.eye(n)],
            [-rewards, np.zeros((n, mdp.n_states)), -np.eye(n)],
        ]
    )
    cost = np.concatenate([np.zeros(size), -1.0 * rivals.any(axis=1), np.full(n, penalty)])
    bounds = [(None, None)] * size + [(0, None)] * mdp.n_states + [(0, 1)] * n
    return -linprog(cost, rows, np.zeros(len(rows)), bounds=bounds).fun


@pytest.mark.parametrize("route", ["cvxpy", "interior-point"])
@pytest.mark.parametrize("seed", range(12))
def test_ng_russell_lp_equals_the_program_of_section_3(seed, route, monkeypatch):
    if route == "interior-point":
        monkeypatch.setattr(switches, "SMALL_PROGRAM", 0)
    problem = case(seed).problem
    problem = problem.replace(demos=None, policy=cb.plan(problem.mdp, problem.reward).policy)
    chosen = cb.fit(problem, cb.methods.ng_russell_lp(penalty=0.1))
    assert chosen.objective == pytest.approx(section_3(problem, 0.1), rel=1e-6, abs=1e-6)
    fit = cb.fit(problem, "ng-russell-lp")
    assert chosen.route == route
    penalty = fit.details["penalty"]
    assert fit.objective == pytest.approx(section_3(problem, penalty), rel=1e-5, abs=1e-6)
    assert section_3(problem, 1.02 * penalty) == pytest.approx(0, abs=1e-7)
    assert fit.degenerate or fit.objective > 1e-7
    assert np.abs(fit.unfolded_reward[fit.unfolded_reward.ndim == 1 or fit.available]).max() < 1.001


def test_the_policy_is_optimal_for_the_reward_that_ng_russell_lp_finds():
    world = cb.worlds.gridworld(6)
    policy = cb.plan(world.mdp, world.reward).policy
    fit = cb.fit(cb.Problem(world.mdp, policy=policy), "ng-russell-lp")
    best = cb.plan(world.mdp, fit.reward).values
    np.testing.assert_allclose(cb.evaluate(world.mdp, fit.reward, policy), best, atol=1e-7)
    assert np.abs(fit.weights).max() == pytest.approx(1) and fit.objective > 0


def test_ng_russell_lp_is_refused_without_a_policy():
    with pytest.raises(cb.InputError, match="policy in every state"):
        cb.fit(cb.worlds.demonstrate(cb.worlds.gridworld(), 2, 5), "ng-russell-lp")

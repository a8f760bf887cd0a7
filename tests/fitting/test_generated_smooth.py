"""The smooth methods on generated problems of every awkward kind, with every kind of prior.

`python tests/fitting/test_generated_smooth.py FIRST LAST` checks further seeds.
"""

import sys
from itertools import product
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parent.parent))

import generator
import programs
from oracles import dense

import cvxbirl as cb

METHODS = ("causal-maxent", "boltzmann", "maxent", "maxent-paper", "policy-matching")
HARD_SEEDS = {
    33: "a prior under which only the soft agent loops for ever",
    59: "a loop that gains, but that every goal closes",
    228: "a maximum at the edge of a cliff",
}
FINITE_AT_DISCOUNT_1 = 3
LEAST_ROOM = 1e-5  # a soft agent with less loops for longer than any solver can tell from for ever


def soft_log_likelihood(problem, weights):
    """By Newton's method on the dense soft Bellman equation; None if that does not settle."""
    stacked = problem.stacked
    mdp, reward = stacked.mdp, stacked.features.reward(weights)
    moves, values = mdp.discount * dense(mdp), cb.plan(mdp, reward).values
    for _ in range(200):
        q = np.where(mdp.available, reward + moves @ values, -np.inf)
        q[mdp.ends] = 0
        logs = q - (backed_up := np.logaddexp.reduce(q, axis=1))[:, None]
        residual = backed_up * ~mdp.ends - values
        if np.abs(residual).max() <= 1e-13 * (1 + np.abs(values).max()):
            return stacked.counts[stacked.counts > 0] @ logs[stacked.counts > 0]
        chain = np.einsum("sa,sat->st", np.exp(logs), moves)
        values = values + np.linalg.lstsq(np.eye(len(values)) - chain, residual)[0]
    return None


def check(seed, method, name):
    """The outcome: "fitted", or why the problem was rightly refused."""
    case = generator.case(seed)
    problem, prior = case.problem, generator.priors(case).get(name)
    if method.startswith("maxent") and problem.demos is None:
        with pytest.raises(cb.InputError, match="cannot fit a policy"):
            cb.fit(problem, method)
        return "needs demonstrations"
    likelihood = cb.methods.METHODS[method]().likelihood
    try:
        fit = cb.fit(problem, likelihood * prior.prior if prior else method)
    except cb.UnboundedError:
        assert_no_finite_values(problem.stacked, method, prior)
        return "no finite values"
    assert np.isfinite(fit.weights).all()
    if fit.standard_errors is not None and np.isnan(fit.standard_errors).any():
        assert any("standard error" in note for note in fit.notes)
    if method == "causal-maxent" and fit.route == "newton":
        direct = soft_log_likelihood(problem, fit.weights)
        assert direct is None or fit.log_likelihood == pytest.approx(direct, rel=1e-5, abs=1e-5)
    if prior and fit.scale_known:
        assert_no_neighbour_is_better(problem, likelihood, prior.prior, fit)
    return "fitted"


def assert_no_finite_values(problem, method, prior):
    """Values are finite only if some V is at least its own backup, in every state.

    The room is the largest bonus that each step could earn with that still so.
    """
    mdp = problem.mdp
    assert mdp.discount == 1 and not method.startswith("maxent")  # whose paths have a horizon
    weights = cp.multiply(1 / problem.features.sizes, cp.Variable(len(problem.features)))
    _, slack, constraints = programs.slack_of(problem, weights)
    room = cp.Variable()
    constraints += [room <= 1, *(prior.constraints(weights) if prior else [])]
    for state in np.flatnonzero(mdp.available.any(axis=1)):
        gains = -slack[state][mdp.available[state]]
        backup = cp.log_sum_exp(gains) if method == "causal-maxent" else cp.max(gains)
        constraints.append(backup + room <= 0)
    program = cp.Problem(cp.Maximize(room), constraints)
    program.solve("CLARABEL")
    assert program.value < (LEAST_ROOM if method == "causal-maxent" else -1e-7)


def assert_no_neighbour_is_better(problem, likelihood, prior, fit):
    density, objective = prior.density(problem.features), likelihood.objective(problem)
    margin = 2 * fit.gap + 1e-4 * (1 + abs(fit.objective))
    for direction in np.random.default_rng(0).standard_normal((6, len(fit.weights))):
        weights = density.support.project(fit.weights + 1e-3 * direction / problem.features.sizes)
        if density.support.contains(weights, 0):
            try:
                value = objective.at(weights).value + density.value(weights)
            except (cb.UnboundedError, cb.SolverError):
                continue
            assert value <= fit.objective + margin


def prior_names(seed):
    """The default, and one other in turn."""
    names = list(generator.priors(generator.case(0)))
    return "default", names[seed % len(names)]


@pytest.mark.parametrize("seed", [*range(12), *HARD_SEEDS])
def test_every_smooth_method_reaches_a_maximum_or_there_is_none(seed):
    for method, name in product(METHODS, prior_names(seed)):
        check(seed, method, name)


@pytest.mark.parametrize("method", METHODS)
def test_a_refusal_without_cause_fails_the_check(method, monkeypatch):
    def refuse(*_):
        raise cb.UnboundedError("no finite values")

    assert generator.case(FINITE_AT_DISCOUNT_1).problem.mdp.discount == 1
    monkeypatch.setattr(cb, "fit", refuse)
    with pytest.raises(AssertionError):
        check(FINITE_AT_DISCOUNT_1, method, "default")


def test_a_gaining_loop_that_every_goal_closes_leaves_a_goals_policy():
    """State 1 has two ways to the goal 2. State 0 is paid to stay, and can only end at 3."""
    moves, features = np.zeros((4, 2, 4)), np.zeros((4, 2, 2))
    moves[0, 0, 0] = moves[0, 1, 3] = moves[1, :, 2] = 1
    features[0, 0, 0] = features[1, 0, 1] = 1
    demos = cb.Demonstrations([[(1, 0)], [(1, 1)]], goals=[2, 2], weights=[3, 1])
    problem = cb.Problem(cb.MDP(moves, 1, terminal=[2, 3]), demos, features)
    fit = cb.fit(problem, cb.likelihoods.Boltzmann() * cb.priors.Box([1, -9], [2, 9]))
    assert fit.policy[1] == pytest.approx([0.75, 0.25], abs=1e-4)
    assert any('the goal "2"' in note for note in fit.notes)


if __name__ == "__main__":
    import collections

    tally = collections.Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        for method in METHODS:
            for name in prior_names(seed):
                try:
                    tally[check(seed, method, name)] += 1
                except Exception as error:
                    tally["failed"] += 1
                    print(seed, method, name, generator.case(seed), repr(error)[:200], flush=True)
    print(dict(tally))

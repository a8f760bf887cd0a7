"""The smooth methods on generated problems of every awkward kind, with every kind of prior.

`python tests/fitting/test_generated_smooth.py FIRST LAST` checks further seeds.
"""

import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parent.parent))

import generator
from oracles import dense

import cvxbirl as cb

METHODS = ("causal-maxent", "boltzmann", "maxent", "policy-matching")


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
    if method == "maxent" and problem.demos is None:
        return "needs demonstrations"
    likelihood = cb.methods.METHODS[method]().likelihood
    try:
        fit = cb.fit(problem, likelihood * prior.prior if prior else method)
    except cb.UnboundedError:
        assert problem.mdp.discount == 1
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


def assert_no_neighbour_is_better(problem, likelihood, prior, fit):
    density, objective = prior.density(problem.features), likelihood.objective(problem)
    margin = 2 * fit.gap + 1e-4 * (1 + abs(fit.objective))
    for direction in np.random.default_rng(0).standard_normal((6, len(fit.weights))):
        weights = density.project(fit.weights + 1e-3 * direction / problem.features.sizes)
        if density.contains(weights, 0):
            try:
                value = objective.at(weights).value + density.value(weights)
            except (cb.UnboundedError, cb.SolverError):
                continue
            assert value <= fit.objective + margin


def prior_names(seed):
    """The default, and one other in turn."""
    names = list(generator.priors(generator.case(0)))
    return "default", names[seed % len(names)]


@pytest.mark.parametrize("seed", [*range(12), 228])  # the last has a maximum at the edge of a cliff
def test_every_smooth_method_reaches_a_maximum(seed):
    outcomes = [check(seed, method, name) for method in METHODS for name in prior_names(seed)]
    assert "fitted" in outcomes or generator.case(seed).problem.mdp.discount == 1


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

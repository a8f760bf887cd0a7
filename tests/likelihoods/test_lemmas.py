"""Each MAP estimate equals the optimum of the original algorithm, computed independently."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
from oracles import all_policies, dense, feature_array, random_problem, value_iteration
from programs import frequency_visits
from scipy.optimize import linprog, minimize
from scipy.special import logsumexp, softmax

import cvxbirl as cb

L, P = cb.likelihoods, cb.priors
both_routes = pytest.mark.parametrize("optimiser", ["convex", "regions"])


def occupancies(problem):
    """Of every deterministic policy, (n, S, A), from the trajectories' first states."""
    mdp, states = problem.mdp, np.arange(problem.mdp.n_states)
    start = np.bincount([steps[0, 0] for steps in problem.demos], minlength=len(states)) / len(
        problem.demos
    )
    chains = (
        (p, np.eye(len(states)) - mdp.discount * dense(mdp)[states, p]) for p in all_policies(mdp)
    )
    return (
        np.array(
            [np.linalg.solve(c.T, start)[:, None] * np.eye(mdp.n_actions)[p] for p, c in chains]
        )
        * mdp.available
    )


def discounted_sum(problem, steps):
    return (
        problem.mdp.discount ** np.arange(len(steps))
        @ feature_array(problem)[tuple(np.array(steps).T)]
    )


def shortfalls(problem):
    """V^π - V^E of each feature, for every deterministic policy."""
    expert = np.mean([discounted_sum(problem, steps) for steps in problem.demos], axis=0)
    return np.tensordot(occupancies(problem), feature_array(problem), 2) - expert


@both_routes
@pytest.mark.parametrize("seed", range(3))
def test_lemma_1_ng_and_russell(seed, optimiser):
    problem = random_problem(seed, states=4, terminal=seed % 2)
    rows = shortfalls(problem)
    table = np.column_stack([rows, np.ones(len(rows))])
    direct = linprog(
        [0, 0, 0, -1], table, np.zeros(len(rows)), bounds=[(-1, 1)] * 3 + [(None, None)]
    )
    fit = cb.fit(problem, L.ValueGap() * P.Box(-1, 1), optimiser=optimiser)
    assert fit.objective == pytest.approx(-direct.fun, rel=1e-6, abs=1e-7)
    assert -(rows @ fit.weights).max() == pytest.approx(fit.objective, abs=1e-9)
    assert fit.guarantee == "global" and fit.objective + fit.gap >= -direct.fun - 1e-9


@both_routes
@pytest.mark.parametrize(("power", "margin"), [(1, 0), (1, 0.5), (2, 0), (2, 0.5)])
def test_lemma_2_maximum_margin_planning(power, margin, optimiser):
    problem, beta, sigma = random_problem(3, count=3, horizon=4, states=4), 2, 1.5
    mdp, weights = problem.mdp, cp.Variable(3)
    losses = np.tensordot(occupancies(problem), margin * (problem.counts == 0), 2)
    slack = cp.max(shortfalls(problem) @ weights + losses)
    reward = feature_array(problem)[mdp.available] @ weights
    penalty = cp.sum_squares(reward) / (beta * sigma**2) / 2  # λ = 1/(βσ²)
    direct = cp.Problem(cp.Minimize((slack if power == 1 else cp.pos(slack) ** 2) + penalty))
    direct.solve(solver="CLARABEL")
    prior = P.RewardNorm(mdp.available.sum() / (2 * sigma**2))
    fit = cb.fit(problem, L.ValueGap(power, margin, beta) * prior, optimiser=optimiser)
    assert fit.objective == pytest.approx(-beta * direct.value, rel=1e-5, abs=1e-6)
    np.testing.assert_allclose(fit.weights, weights.value, atol=3e-3)
    assert fit.degenerate == (np.abs(weights.value).max() < 1e-3)


@both_routes
@pytest.mark.parametrize("signed", [False, True])
def test_lemma_3_mwal(signed, optimiser):
    problem = random_problem(2, states=4)
    expert = np.tensordot(frequency_visits(problem), feature_array(problem), 2)
    rows = np.tensordot(occupancies(problem), feature_array(problem), 2) - expert
    payoffs = np.hstack([rows, -rows]) if signed else rows
    mix = cp.Variable(len(rows), nonneg=True)
    value = cp.Problem(cp.Maximize(cp.min(mix @ payoffs)), [cp.sum(mix) == 1]).solve(solver="HIGHS")
    fit = cb.fit(problem, cb.methods.mwal(signed), optimiser=optimiser)
    assert fit.objective == pytest.approx(value, abs=1e-6)
    visits = cb.occupancy(problem.mdp, fit.policy, problem.start)
    own = np.tensordot(visits, feature_array(problem), 2) - expert
    assert (-np.abs(own) if signed else own).min() == pytest.approx(value, abs=1e-6)


@both_routes
def test_lemma_3_where_only_a_mixed_policy_wins(optimiser):
    mdp = cb.MDP(np.ones((1, 3, 1)), 0)
    problem = cb.Problem(mdp, [[(0, 2)]], [[[1, 0], [0, 3], [0.1, 0.1]]])
    fit = cb.fit(problem, "mwal", optimiser=optimiser)
    np.testing.assert_allclose(fit.policy, [[0.75, 0.25, 0]], atol=1e-6)
    np.testing.assert_allclose(fit.weights, [0.75, 0.25], atol=1e-6)
    assert fit.objective == pytest.approx(0.65)


def search(function, size, starts=3):
    rng = np.random.default_rng(0)
    options = {"xatol": 1e-7, "fatol": 1e-11}
    runs = [
        minimize(
            lambda w: -function(w), rng.standard_normal(size), method="Nelder-Mead", options=options
        )
        for _ in range(starts)
    ]
    return min(runs, key=lambda run: run.fun)


@pytest.mark.parametrize("seed", range(2))
def test_lemma_4_policy_matching(seed):
    problem = random_problem(seed, features=2, discount=0.7)
    counts, features = problem.counts, feature_array(problem)
    visits = counts.sum(axis=1, keepdims=True)

    def mismatch(weights):
        policy = softmax(2 * value_iteration(problem.mdp, features @ weights, sweeps=80), axis=1)
        return -np.sum(visits / counts.sum() * (policy - counts / np.maximum(visits, 1)) ** 2)

    direct, fit = search(mismatch, 2), cb.fit(problem, cb.methods.policy_matching(beta=2))
    assert fit.objective == pytest.approx(-direct.fun, abs=1e-8)
    np.testing.assert_allclose(fit.weights, direct.x, atol=2e-3)


def paths(mdp, state, horizon):
    """Every path of this length or that ends sooner, with the log of its transitions' product."""
    if not horizon or mdp.ends[state]:
        yield [], 0
        return
    for action, after in zip(*np.nonzero(dense(mdp)[state])):
        for rest, luck in paths(mdp, after, horizon - 1):
            yield [(state, action), *rest], luck + np.log(dense(mdp)[state, action, after])


@pytest.mark.parametrize(("terminal", "discount"), [(0, 0.8), (1, 0.8), (1, 1)])
def test_lemma_5_maxent_by_enumerating_trajectories(terminal, discount):
    problem = random_problem(4, 2, 25, 3, states=3, actions=2, terminal=terminal, discount=discount)
    if not terminal:  # lengths that differ, without ending
        problem = problem.replace(
            demos=[steps[: 1 + n % 3] for n, steps in enumerate(problem.demos)]
        )
    mdp, terms = problem.mdp, []
    for steps in problem.demos:
        options = list(paths(mdp, steps[0, 0], 3 if terminal else len(steps)))
        sums = np.array([discounted_sum(problem, path) for path, _ in options])
        own = [path == list(map(tuple, steps)) for path, _ in options]
        terms.append((sums, np.array([luck for _, luck in options]), np.array(own)))

    def likelihood(weights):
        return sum(
            logsumexp((s @ weights + luck)[own]) - logsumexp(s @ weights + luck)
            for s, luck, own in terms
        )

    direct, fit = search(likelihood, 2, 1), cb.fit(problem, "maxent-paper", prior=cb.priors.Flat())
    assert fit.log_likelihood == pytest.approx(-direct.fun, abs=1e-8)
    np.testing.assert_allclose(fit.weights, direct.x, atol=1e-4)


def test_maxent_chooses_its_luck_and_the_causal_model_does_not():
    moves = np.zeros((4, 2, 4))
    moves[0, 0, 3], moves[0, 1, 1:3], moves[1:3, 0, 3] = 1, (0.1, 0.9), 1
    mdp = cb.MDP(moves, 1, terminal=[3])
    problem = cb.Problem(mdp, [[(0, 1), (1, 0)], [(0, 0)]], [[0], [4], [-1], [0]])
    gambles = [
        cb.fit(problem, kind * P.Box(1, 1)).policy[0, 1]
        for kind in (L.TrajectoryMaxEnt(), L.CausalMaxEnt())
    ]
    odds = np.array([0.1 * np.exp(4) + 0.9 * np.exp(-1), np.exp(-0.5)])
    np.testing.assert_allclose(gambles, odds / (1 + odds))


@pytest.mark.parametrize(("seed", "soft"), list(itertools.product(range(3), (False, True))))
def test_boltzmann_and_causal_maxent_match_a_derivative_free_search(seed, soft):
    problem = random_problem(seed, features=2, discount=0.7, terminal=seed % 2)
    counts, features = problem.counts, feature_array(problem)

    def posterior(weights):
        q = value_iteration(problem.mdp, features @ weights, soft, 80)
        return (
            counts[counts > 0] @ (q - logsumexp(q, axis=1, keepdims=True))[counts > 0]
            - weights @ weights / 8
        )

    fit = cb.fit(problem, (L.CausalMaxEnt() if soft else L.Boltzmann()) * P.Gaussian(2))
    assert fit.objective == pytest.approx(-search(posterior, 2, 2).fun, abs=1e-5)
    assert fit.objective == pytest.approx(posterior(fit.weights), abs=1e-8)

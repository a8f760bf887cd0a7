"""Bradley-Terry, alone and times a likelihood of demonstrations."""

import cvxpy as cp
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

import cvxbirl as cb
from cvxbirl.likelihoods import Boltzmann, BradleyTerry, CausalMaxEnt, TrajectoryMaxEnt
from cvxbirl.priors import Flat, Gaussian

RNG = np.random.default_rng(0)
MOVES = RNG.dirichlet(np.ones(6), (6, 3))
MDP = cb.MDP(MOVES, 0.9)
FEATURES = RNG.standard_normal((6, 3, 2))
POTENTIAL = RNG.standard_normal(6)
EXTRA = {"constant": np.ones((6, 3)), "shaping": 0.9 * MOVES @ POTENTIAL - POTENTIAL[:, None]}
TRUTH = np.array([1.0, -0.5])


def totals(features, walk, discount=0.9):
    return sum(discount**t * features[state, action] for t, (state, action) in enumerate(walk))


def judged(features, weights, count, lengths=(1, 6), discount=0.9):
    rng, pairs = np.random.default_rng(1), []
    for _ in range(count):
        one, other = (rng.integers((6, 3), size=(rng.integers(*lengths), 2)) for _ in range(2))
        lead = (totals(features, one, discount) - totals(features, other, discount)) @ weights
        pairs.append((one, other) if rng.random() < expit(lead) else (other, one))
    return pairs


def with_extra(kind):
    return np.dstack([FEATURES, EXTRA[kind]])


PAIRS = judged(FEATURES, TRUTH, 150)
DEMOS = cb.worlds.demonstrate(
    cb.Problem(MDP, features=FEATURES, reward=FEATURES @ TRUTH), 30, 10, expert="soft", rng=0
).demos
BOTH = cb.Problem(MDP, DEMOS, FEATURES, preferences=PAIRS)
ALONE = BOTH.replace(demos=None)


def test_weights_errors_and_score_are_those_of_a_logistic_regression():
    rows = np.array([totals(FEATURES, a) - totals(FEATURES, b) for a, b in PAIRS])
    direct = minimize(lambda w: np.logaddexp(0, -rows @ w).sum(), np.zeros(2), tol=1e-9)
    chances = expit(rows @ direct.x)
    covariance = np.linalg.inv(rows.T @ (rows * (chances * (1 - chances))[:, None]))
    fit = cb.fit(ALONE, "bradley-terry", errors="hessian")
    assert (fit.prior, fit.guarantee, fit.remarks()) == ("Flat()", "global", [])
    np.testing.assert_allclose(fit.weights, direct.x, rtol=1e-4)
    np.testing.assert_allclose(fit.covariance, covariance, rtol=1e-3)
    assert fit.score(ALONE) == fit.score(BOTH.preferences) == pytest.approx(-direct.fun / 150)
    np.testing.assert_allclose(cb.fit(ALONE, BradleyTerry(2)).weights, direct.x / 2, rtol=1e-4)


def test_a_count_equals_copies():
    counted = [(*pair, number % 3) for number, pair in enumerate(PAIRS)]
    copied = [(better, worse) for better, worse, count in counted for _ in range(count)]
    one, other = (cb.fit(ALONE.replace(preferences=p), "bradley-terry") for p in (counted, copied))
    np.testing.assert_allclose(one.table(), other.table(), rtol=1e-6)


def test_a_return_counts_the_ending_that_was_seen_and_time_through_a_gap():
    moves = np.zeros((3, 1, 3))
    moves[0, 0] = 0.5, 0.3, 0.2
    mdp, go = cb.MDP(moves, 0.5, terminal=[1, 2]), (0, 0)
    pairs = [([go, (1, None)], [go, (2, None)]), ([go, go, go], [go, (0, None)])]
    problem = cb.Problem(mdp, preferences=pairs)
    found = problem.preferences.differences(problem.features).toarray()
    np.testing.assert_allclose(found, [[0, 0.5, -0.5], [0.75, 0.3 / 8, 0.2 / 8]])
    gapped = problem.preferences.map(
        lambda side: side.where(side.step != 1).replace(step=side.step[side.step != 1] + 7)
    )
    np.testing.assert_allclose(gapped.differences(problem.features).toarray()[1, 0], 0.25)


@pytest.mark.parametrize("other", [None, CausalMaxEnt(), Boltzmann(2), TrajectoryMaxEnt()])
def test_derivatives_agree_with_finite_differences(other):
    objective = (other * BradleyTerry(0.7) if other else BradleyTerry(0.7)).objective(BOTH)
    weights, steps = np.array([0.4, 0.3]), 1e-5 * np.eye(2)
    point = objective.at(weights)
    around = [(objective.at(weights + step), objective.at(weights - step)) for step in steps]

    def slopes(name):
        return np.array([getattr(up, name) - getattr(down, name) for up, down in around]) / 2e-5

    np.testing.assert_allclose(point.gradient, slopes("value"), rtol=1e-6)
    np.testing.assert_allclose(point.information.dense, -slopes("gradient"), rtol=1e-5)
    np.testing.assert_allclose(point.scores.by_trajectory, slopes("by_trajectory").T, atol=1e-6)
    for matrix in (point.curvature, point.log_odds, point.scores.outer_product):
        np.testing.assert_allclose(matrix @ np.eye(2), matrix.dense, rtol=1e-8)


@pytest.mark.parametrize("kind", EXTRA)
def test_preferences_recover_what_demonstrations_cannot_identify(kind):
    features, truth = with_extra(kind), np.append(TRUTH, 0.8)
    problem = cb.Problem(MDP, DEMOS, features, preferences=judged(features, truth, 500))
    blind = cb.fit(problem, "causal-maxent")
    np.testing.assert_allclose(blind.unidentified, [[0, 0, 1]])
    assert "ignores the problem's preferences" in str(blind)
    for method in ("bradley-terry", "causal-maxent+bradley-terry", "boltzmann+bradley-terry"):
        fit = cb.fit(problem, method)
        assert not fit.unidentified.size and not fit.undetermined
        assert abs(fit.weights[2] - 0.8) < 3 * fit.standard_errors[2] < 0.4
        assert ("ignores the problem's demonstrations" in str(fit)) == (method == "bradley-terry")


def test_trajectories_of_one_length_leave_a_constant_unidentified():
    pairs = judged(FEATURES, TRUTH, 100, lengths=(4, 5))
    problem = cb.Problem(MDP, DEMOS, with_extra("constant"), preferences=pairs)
    for method, words in ("bradley-terry", "none of"), ("maxent+bradley-terry", "no behaviour and"):
        fit = cb.fit(problem, method)
        np.testing.assert_allclose(fit.unidentified, [[0, 0, 1]])
        assert f"changes {words}" in fit.remarks()[0]


def test_a_flawless_judge_leaves_the_scale_to_the_prior():
    fit = cb.fit(ALONE.replace(preferences=judged(FEATURES, 1e6 * TRUTH, 40)), "bradley-terry")
    assert not fit.scale_known and fit.undetermined and "RewardNorm" in fit.prior
    assert fit.weights[1] / fit.weights[0] == pytest.approx(-0.5, abs=0.15)


def test_a_feature_in_one_comparison_of_very_many_is_undetermined():
    rare = np.zeros((6, 3))
    rare[0, 0] = 1
    usual = [(a, b, 1000) for a, b in PAIRS if totals(rare, a) == totals(rare, b) == 0]
    pairs = [*usual, ([(0, 0)], [(0, 1)])]
    problem = cb.Problem(MDP, None, np.dstack([FEATURES, rare]), preferences=pairs)
    assert cb.fit(problem, "bradley-terry").undetermined == ("2",)


def test_among_very_many_weights_those_never_compared_are_undetermined():
    mdp = cb.worlds.gridworld(40).mdp
    pairs = [([(0, 0)], [(1, 0)], 50), ([(1, 0)], [(0, 0)], 30)]
    fit = cb.fit(cb.Problem(mdp, preferences=pairs), "bradley-terry")
    assert len(fit.undetermined) > 1400 and "RewardNorm" in fit.prior


def test_contradictory_judgements_are_degenerate():
    pairs = [*PAIRS[:9], *(pair[::-1] for pair in PAIRS[:9])]
    assert cb.fit(ALONE.replace(preferences=pairs), "bradley-terry").degenerate


@pytest.mark.parametrize("step", [-2.0, 0.5])
def test_at_discount_1_no_loop_may_gain(step):
    moves = np.zeros((7, 4, 7))
    moves[:6, :3, :6], moves[:6, 3, 6] = MOVES, 1
    features = np.pad(with_extra("constant"), ((0, 1), (0, 1), (0, 0)))
    pairs = judged(features, np.append(TRUTH / 2, step), 150, discount=1)
    problem = cb.Problem(cb.MDP(moves, 1, terminal=[6]), None, features, preferences=pairs)
    rows = np.array([totals(features, a, 1) - totals(features, b, 1) for a, b in pairs])
    weights, values = cp.Variable(3), cp.Variable(6)
    finite = [values >= features[:6, a] @ weights + MOVES[:, a] @ values for a in range(3)]
    cp.Problem(cp.Minimize(cp.sum(cp.logistic(-rows @ weights))), finite).solve("CLARABEL")
    fit = cb.fit(problem, BradleyTerry() * Flat())
    np.testing.assert_allclose(fit.weights, weights.value, atol=2e-3)


def test_the_discount_is_estimated_from_preferences():
    problem = ALONE.replace(preferences=judged(FEATURES, TRUTH, 300, discount=0.5))
    low, high = cb.fit_discount(problem, "bradley-terry", errors="clustered").discount_interval
    assert 0.2 < low < 0.5 < high < 0.8


def test_a_product_is_the_same_in_any_order():
    judge, agent, prior = BradleyTerry(), CausalMaxEnt(), Gaussian(1)
    first = judge * agent * prior
    assert first == prior * agent * judge == judge * (prior * agent) == judge * prior * agent
    named = cb.methods.bradley_terry() * cb.methods.causal_maxent()
    assert named == judge * agent * cb.priors.Auto()
    fit = cb.fit(BOTH, first)
    assert fit.log_likelihood == pytest.approx(
        300 * fit.score(BOTH) + 150 * fit.score(BOTH.preferences)
    )


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: CausalMaxEnt() * Boltzmann(), "demonstrations twice"),
        (lambda: BradleyTerry() * CausalMaxEnt() * BradleyTerry(), "preferences twice"),
        (lambda: cb.fit(BOTH, cb.methods.max_margin() * BradleyTerry()), "not a probability"),
        (lambda: cb.fit(ALONE, "maxent+bradley-terry"), "needs demonstrations"),
        (lambda: cb.fit(ALONE, "causal-maxent"), "use bradley-terry"),
        (lambda: cb.fit(BOTH.replace(preferences=None), "bradley-terry"), "no preferences"),
        (lambda: cb.fit(BOTH, "maxent").score(BOTH.preferences), "cannot score preferences"),
        (lambda: cb.fit_mixture(BOTH, 2, "bradley-terry"), "whose each preference"),
        (lambda: ALONE.replace(preferences=[(*PAIRS[0], -1)]), "count of -1"),
    ],
)
def test_what_cannot_be_fitted_is_refused(attempt, words):
    with pytest.raises(cb.InputError, match=words):
        attempt()

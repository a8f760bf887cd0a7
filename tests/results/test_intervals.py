import numpy as np
import pytest
import scipy.sparse as sp
from oracles import random_mdp, random_problem
from scipy import stats

import cvxbirl as cb
from cvxbirl import switches

Z = stats.norm.ppf(0.975)


@pytest.fixture(scope="module")
def fit():
    return cb.fit(random_problem(0), "causal-maxent", errors="scores")


def test_a_linear_function_gets_the_delta_method_in_its_own_shape(fit):
    rows = np.random.default_rng(0).standard_normal((40, 5, 3))
    reach = Z * np.sqrt(np.einsum("abi,ij,abj->ab", rows, fit.covariance, rows))
    low, high = fit.interval(lambda w: rows @ w)
    assert low == pytest.approx(rows @ fit.weights - reach)
    assert high == pytest.approx(rows @ fit.weights + reach)
    assert all(isinstance(end, float) for end in fit.interval(lambda w: w[0]))


def test_an_interval_bends_with_a_monotone_function(fit):
    plain = np.array(fit.interval(lambda w: 9 * (w[0] - w[1]), 0.9))
    assert fit.interval(lambda w: np.exp(9 * (w[0] - w[1])), 0.9) == pytest.approx(
        np.exp(plain), rel=1e-4
    )


def test_a_forecast_that_was_not_given_the_weights_draws_a_warning(fit):
    with pytest.warns(UserWarning, match="weights=w"):
        fit.interval(lambda w: fit.forecast().welfare)


def test_a_ratio_gets_fiellers_interval(fit):
    shift = 5 * fit.standard_errors[1] - fit.weights[1]
    top, under, v = fit.weights[0], fit.weights[1] + shift, Z**2 * fit.covariance
    roots = np.roots([under**2 - v[1, 1], -2 * (top * under - v[0, 1]), top**2 - v[0, 0]])
    assert fit.interval(lambda w: w[0] / (w[1] + shift)) == pytest.approx(np.sort(roots), rel=1e-3)


def test_a_step_function_shows_its_jump(fit):
    edge = fit.weights[0] + fit.standard_errors[0] / 4
    assert fit.interval(lambda w: w[0] > edge) == (0, 1)


def test_clustered_errors_use_t_and_a_stored_fit_gives_the_same(tmp_path):
    fit = cb.fit(random_problem(0, count=6, horizon=60), "causal-maxent", errors="clustered")
    fit.save(tmp_path)
    for own in fit, cb.load_fit(tmp_path):
        _, high = own.interval(lambda w: w)
        assert high == pytest.approx(fit.weights + stats.t.ppf(0.975, 5) * fit.standard_errors)
        assert own.table()["high"].to_numpy() == pytest.approx(high)


def test_weights_stay_on_an_active_constraint(fit):
    bound = fit.weights[:2].sum() - 0.5
    prior = cb.priors.Constrained(lambda w: [w[0] + w[1] <= bound])
    held = cb.fit(fit.problem, "causal-maxent", prior=prior)
    low, high = held.interval(lambda w: [w[0] + w[1], w[0]])
    assert high[0] - low[0] < 1e-3 < 0.05 < high[1] - low[1]


def test_a_constant_shift_leaves_a_difference_of_welfare_but_not_its_level():
    problem = random_problem(2, count=100, gaps=False).replace(features=None)
    fit, other = cb.fit(problem, "causal-maxent"), random_mdp(np.random.default_rng(9), gaps=False)

    def gain(fit):
        return lambda w: fit.forecast(other, weights=w).welfare - fit.forecast(weights=w).welfare

    with pytest.raises(cb.InputError, match="cannot identify"):
        fit.interval(lambda w: fit.forecast(weights=w).welfare)
    pinned = cb.fit(problem, "causal-maxent", prior=cb.priors.Fixed({"0": 5}))
    assert pinned.forecast().welfare_determined
    assert fit.interval(gain(fit)) == pytest.approx(pinned.interval(gain(pinned)), rel=1e-3)
    shaped = cb.fit(problem.replace(features="pairs"), "causal-maxent")
    assert np.less(*shaped.interval(lambda w: shaped.forecast(weights=w).flows)).all()
    with pytest.raises(cb.InputError, match="cannot identify"):
        shaped.interval(gain(shaped))


def test_what_cannot_have_an_interval_is_refused_with_the_reason(fit):
    problem = fit.problem
    policy = problem.replace(demos=None, policy=fit.policy)
    for other, reason in (
        (cb.fit(problem, "causal-maxent", errors=None), "errors=None"),
        (cb.fit(policy, "causal-maxent"), "not a sample"),
    ):
        with pytest.raises(cb.InputError, match=reason):
            other.interval(np.sum)
    for function, level, reason in ((np.sum, 95, "level"), (3, 0.9, "takes a function")):
        with pytest.raises(cb.InputError, match=reason):
            fit.interval(function, level)
    with pytest.raises(cb.InputError, match="finite"):
        fit.interval(lambda w: np.nan)


@pytest.mark.parametrize("errors", ["scores", "clustered"])
def test_very_many_weights_cost_few_evaluations_and_match_independent_logits(errors):
    size, rng = 1600, np.random.default_rng(0)

    states = np.repeat(np.arange(size), 2)
    mdp = cb.MDP(sp.csr_array((np.ones(2 * size), (np.arange(2 * size), states))), 0)
    features = sp.eye_array(2 * size, format="csc")[:, 1::2]
    counts = rng.integers(20, 60, 2 * size)
    demos = cb.Demonstrations([[divmod(pair, 2)] for pair in range(2 * size)], weights=counts)
    fit = cb.fit(cb.Problem(mdp, demos, features), "causal-maxent", errors=errors)
    assert fit.covariance is None
    variances, calls = (1 / counts).reshape(-1, 2).sum(axis=1), []
    low, high = fit.interval(lambda w: calls.append(0) or w.sum())
    assert (high - low) / 2 == pytest.approx(Z * np.sqrt(variances.sum()), rel=0.2)
    assert len(calls) < 120
    low, high = fit.interval(lambda w: w[3] - w[1500])
    assert (high - low) / 2 == pytest.approx(Z * np.sqrt(variances[[3, 1500]].sum()), rel=1e-3)


def test_intervals_on_a_curved_demand_and_on_welfare_cover_the_truth():
    world, truth = cb.worlds.machine_replacement(ages=10), np.array([6.0, 2.0])
    world, hits = world.replace(reward=world.features.reward(truth)), []
    for seed in range(60):
        fit = cb.fit(
            cb.worlds.demonstrate(world, 50, 30, "soft", rng=seed), "causal-maxent", restarts=0
        )

        def figures(w, fit=fit):
            dearer = fit.forecast(start={0: 1}, weights=w * [2, 1])
            return dearer.flows[:, 1].sum(), dearer.welfare

        low, high = fit.interval(figures)
        hits.append((low < figures(truth)) & (figures(truth) < high))
    least = stats.binom.ppf(0.005, 60, 0.95)
    assert (np.sum(hits, axis=0) >= least).all() and not np.all(hits)


def test_many_weights_give_the_delta_method_with_or_without_a_whole_covariance():
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(15), 300, 30, "soft").replace(features=None)
    options = {"method": "causal-maxent", "prior": cb.priors.Gaussian(1), "errors": "scores"}
    fit = cb.fit(problem, **options)
    pinned = cb.fit(
        problem, **options | {"prior": cb.priors.Gaussian(1) * cb.priors.Fixed({"0": 0})}
    )
    assert fit.covariance is None and pinned.covariance is not None
    odds = np.exp(5 * (fit.weights[7] - fit.weights[9]))
    contrast = np.eye(225)[[7]] - np.eye(225)[[9]]
    error = np.sqrt(fit.uncertainty.of(contrast).matrix[0, 0])
    low, high = fit.interval(lambda w: np.exp(5 * (w[7] - w[9])))
    assert (high - low) / 2 == pytest.approx(Z * 5 * odds * error, rel=1e-3)
    exact = np.sqrt(pinned.covariance[1:100, 1:100].sum())
    assert np.ptp(pinned.interval(lambda w: w[1:100].sum())) / 2 == pytest.approx(
        Z * exact, rel=0.2
    )


def test_the_calls_do_not_jump_where_random_draws_take_over_from_slopes():
    calls = {}
    for size in switches.MAX_SLOPES, switches.MAX_SLOPES + 1:
        world = cb.worlds.random_model(100, 4, 2, size, 0.5)
        problem = cb.worlds.demonstrate(world, 400, 50, "soft")
        fit = cb.fit(problem, "causal-maxent", prior=cb.priors.Flat(), restarts=0, errors="hessian")
        seen = calls[size] = []
        low, high = fit.interval(lambda w, seen=seen: seen.append(0) or w.sum())
        assert (high - low) / 2 == pytest.approx(Z * np.sqrt(fit.covariance.sum()), rel=0.15)
    assert np.divide(*map(len, calls.values())) == pytest.approx(1, abs=0.1)

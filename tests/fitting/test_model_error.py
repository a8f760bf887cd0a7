"""Errors allow for estimated transitions, through builders and files."""

import pickle

import numpy as np
import pytest

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.fitting.model_error import Sensitivity
from cvxbirl.model.estimate import estimated_without
from cvxbirl.model.noise import REPLICATES
from cvxbirl.results import remarks
from cvxbirl.results.regret import hidden_regret
from cvxbirl.results.starts import as_demand

MODEL = cb.worlds.random_model(6, 2, 3, 2, 0.9, rng=1).mdp
FEATURES = np.random.default_rng(0).normal(size=(6, 2))
TRUTH = np.array([2, -1.4])


def logged(count=50, steps=20, seed=0, terminal=()):
    world = cb.Problem(MODEL.replace(terminal=terminal), None, FEATURES, reward=FEATURES @ TRUTH)
    demos = cb.worlds.demonstrate(world, count, steps, "soft", rng=seed).demos
    return estimated(demos, terminal)


def estimated(demos, terminal=()):
    return cb.estimate(demos, 0.9, terminal, range(6), unseen="open").replace(features=FEATURES)


def as_exact(problem):
    return problem.replace(mdp=problem.mdp.replace(estimation=None))


def fitted(problem, method="causal-maxent", **options):
    return cb.fit(problem, method, prior=cb.priors.Flat(), restarts=0, **options)


def welfare_interval(result, model=None):
    return np.array(result.interval(lambda w: result.forecast(model, weights=w).welfare))


LOG = logged()
FIT = fitted(LOG)
ENDING = logged(200, terminal=[5])
BUILT = {
    "plain": LOG,
    "an ending": ENDING,
    "an ending that earns nothing": ENDING.replace(features=FEATURES * (np.arange(6) < 5)[:, None]),
    "history": LOG.with_history(),
    "horizon": ENDING.with_horizon(20, discount=1),
    "stack": cb.stack({"a": LOG, "b": logged(seed=1), "given": as_exact(LOG)}),
}


@pytest.mark.parametrize(("count", "steps"), [(1, 4001), (4, 1001), (2000, 3)])
def test_a_chance_has_the_binomial_variance_however_the_log_is_cut(count, steps):
    flips = np.random.default_rng(0).random((count, steps))
    states = np.zeros((count, steps), int)
    for step in range(1, steps):  # a pool of increments fits both states exactly
        states[:, step] = flips[:, step] < np.where(states[:, step - 1], 0.9, 0.3)
    variation = cb.estimate(np.stack([states, 0 * states], axis=2), 0.9).mdp.variation
    from_zero = states[:, 1:][states[:, :-1] == 0]
    root = variation.root(np.eye(4)[:, [1]])
    assert np.sum(root**2) == pytest.approx(from_zero.var() / len(from_zero), rel=0.05)


def test_copies_within_a_cluster_add_nothing_to_a_model_or_a_fit():
    once = LOG.demos
    thrice = once.select(np.repeat(np.arange(50), 3))
    thrice = thrice.replace(clusters=np.repeat(np.array(once.names, object), 3))
    given = as_exact(LOG)
    expected = fitted(given, errors="clustered")
    found = fitted(given.replace(demos=thrice))
    assert found.covariance == pytest.approx(expected.covariance, rel=1e-4)
    assert "the 50 clusters" in str(found)
    assert fitted(estimated(thrice)).standard_errors == pytest.approx(FIT.standard_errors, rel=0.2)

    held = cb.priors.Flat() * cb.priors.Fixed({"1": expected.weights[1] + 0.3})
    test = cb.likelihood_ratio(cb.fit(found.problem, "causal-maxent", prior=held), found)
    wald = (0.3 / expected.standard_errors[1]) ** 2
    assert test.statistic / test.scale == pytest.approx(wald, rel=0.15)
    draws = cb.sample_posterior(found.problem, "causal-maxent", 100, 1, prior=cb.priors.Flat())
    assert draws.table().sd.to_numpy() == pytest.approx(found.standard_errors, rel=0.35)


@pytest.mark.parametrize("method", ["causal-maxent", "boltzmann", "maxent", "maxent-paper"])
@pytest.mark.parametrize("name", BUILT)
def test_the_slopes_in_the_transitions_are_those_of_finite_differences(name, method):
    problem = BUILT[name]
    likelihood = getattr(cb.methods, method.replace("-", "_"))().likelihood
    point = likelihood.objective(problem).at(TRUTH)
    sensitivity = Sensitivity(likelihood, problem, TRUTH, point)
    moves = sensitivity.error(np.eye(2), np.eye(2)).moves
    assert np.abs(moves).max() > 0.1
    assert moves == pytest.approx(sensitivity.gradient_replicates(), abs=0.01 * np.abs(moves).max())


@pytest.mark.parametrize("discounted", [True, False])
def test_paths_of_many_lengths_have_the_slopes_of_finite_differences(discounted):
    demos = LOG.demos.where(LOG.demos.step <= LOG.demos.trajectory % 17)
    problem = LOG.replace(demos=demos, features=np.random.default_rng(1).normal(size=(6, 2, 2)))
    likelihood = cb.likelihoods.TrajectoryMaxEnt(discounted)
    sensitivity = Sensitivity(likelihood, problem, TRUTH, likelihood.objective(problem).at(TRUTH))
    assert sensitivity.point.transition_slopes_along(np.eye(2)) is not None
    moves = sensitivity.error(np.eye(2), np.eye(2)).moves
    assert np.abs(moves).max() > 0.1
    assert moves == pytest.approx(sensitivity.gradient_replicates(), abs=0.01 * np.abs(moves).max())


@pytest.mark.parametrize("method", ["causal-maxent", "maxent"])
@pytest.mark.parametrize("name", ["history", "stack"])
def test_a_large_model_takes_its_error_from_the_replicates(name, method, monkeypatch):
    mdp = BUILT[name].mdp
    values = np.random.default_rng(0).normal(size=mdp.n_states)
    moved = [mdp.varied(variant / 1000).transitions @ values for variant in np.eye(REPLICATES)]
    expected = 1000 * (np.array(moved) - mdp.transitions @ values).T
    assert mdp.variation.expectations(values) == pytest.approx(expected, abs=1e-8)
    exact = fitted(BUILT[name], method).standard_errors
    monkeypatch.setattr(switches, "EXACT_NOISE", 0)
    assert fitted(BUILT[name], method).standard_errors == pytest.approx(exact, rel=0.2)


def test_the_weights_move_as_a_fit_under_each_variant_would():
    variant = np.random.default_rng(0).normal(size=REPLICATES) / 100
    again = fitted(LOG.replace(mdp=LOG.mdp.varied(variant)))
    expected = FIT.uncertainty.whole.model.moves @ variant
    assert again.weights - FIT.weights == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    "build",
    [
        lambda p: p.with_horizon(20).mdp,
        lambda p: p.with_history(2).mdp,
        lambda p: cb.stack({"a": p, "b": p.with_history()}).mdp,
        lambda p: p.mdp.without(states=[2], pairs=[(0, 1)]),
        lambda p: p.mdp.replace(discount=0.5, terminal=[3, 5]),
        lambda p: p.replace(demos=cb.Demonstrations([[(0, 0)]] * 2, [5, None])).stacked.mdp,
    ],
)
def test_varying_a_built_model_is_building_from_the_varied_one(build):
    variant = np.random.default_rng(0).normal(size=REPLICATES) / 100
    built = build(ENDING)
    expected = build(ENDING.replace(mdp=ENDING.mdp.varied(variant))).transitions
    assert abs(built.varied(variant).transitions - expected).max() < 1e-12
    assert abs(built.transitions - expected).max() > 1e-5


def test_the_print_says_so_and_a_given_model_has_no_such_error():
    exact = fitted(as_exact(LOG))
    assert remarks.ALLOWS_FOR_MODEL in str(FIT) and remarks.ALLOWS_FOR_MODEL not in str(exact)
    assert (FIT.weights == exact.weights).all()
    assert (FIT.standard_errors > 1.2 * exact.standard_errors).all()


def test_a_forecast_with_set_weights_still_has_the_error_of_its_transitions():
    closed = LOG.mdp.without(pairs=[(0, 1)])
    row = FIT.effect(closed, weights={"0": 2, "1": -1.4}).table().iloc[0]
    generator = np.random.default_rng(0)
    models = [estimated(LOG.demos.select(generator.choice(50, 50))).mdp for _ in range(40)]
    resampled = [FIT.forecast(m.without(pairs=[(0, 1)]), weights=TRUTH).welfare for m in models]
    assert (row.high - row.low) / 4 == pytest.approx(np.std(resampled), rel=0.35)


def test_other_data_than_the_log_keep_the_error_of_the_model():
    other = logged(2000, seed=1).demos
    many = fitted(LOG.replace(demos=other, allow_impossible=True))
    assert (many.standard_errors > 0.5 * FIT.standard_errors).all()
    walks = LOG.demos.trajectories
    judged = LOG.replace(demos=None, preferences=list(zip(walks[::2], walks[1::2])))
    fits = [fitted(each, "bradley-terry") for each in (judged, as_exact(judged))]
    assert fits[0].standard_errors == pytest.approx(fits[1].standard_errors)


def test_errors_on_demand_are_those_of_the_whole_covariance(monkeypatch):
    whole = fitted(LOG, errors="hessian")
    for name in ("FEW_WEIGHTS", "DENSE_WEIGHTS", "MAX_DENSE_WEIGHTS", "MAX_DENSE_CELLS"):
        monkeypatch.setattr(switches, name, 0)
    lazy = fitted(LOG, errors="hessian")
    assert lazy.standard_errors is None
    errors = lazy.table(features=["0", "1"]).standard_error.to_numpy()
    assert errors == pytest.approx(whole.standard_errors, rel=1e-3)
    assert np.ptp(welfare_interval(lazy)) == pytest.approx(np.ptp(welfare_interval(whole)), rel=0.2)


@pytest.mark.parametrize("name", ["plain", "horizon", "stack"])
def test_folders_fits_and_pickles_remember_the_error(name, tmp_path):
    problem = BUILT[name]
    fit = fitted(problem)
    cb.save(problem, tmp_path / "problem")
    for again in cb.load(tmp_path / "problem"), pickle.loads(pickle.dumps(problem)):
        assert fitted(again).covariance == pytest.approx(fit.covariance, rel=1e-5)
        assert again.estimation.can_be_repeated
    fit.save(tmp_path / "fit")
    loaded = cb.load_fit(tmp_path / "fit")
    assert str(loaded) == str(fit)
    if name == "plain":
        assert welfare_interval(loaded) == pytest.approx(welfare_interval(fit))


@pytest.mark.parametrize("change", ["removed", "edited"])
def test_a_folder_without_its_sources_is_exact_and_says_why(change, tmp_path):
    cb.save(LOG, tmp_path / "problem")
    if change == "removed":
        (tmp_path / "problem" / "estimation.npz").unlink()
    else:
        cb.save(LOG.replace(mdp=MODEL, allow_impossible=True), tmp_path / "other")
        (tmp_path / "other" / "transitions.csv").replace(tmp_path / "problem" / "transitions.csv")
    loaded = cb.load(tmp_path / "problem")
    fit = fitted(loaded)
    assert remarks.FORGOTTEN_ESTIMATE in fit.notes and loaded.estimation.counts is None
    assert fit.covariance == pytest.approx(fitted(as_exact(loaded)).covariance)


def test_a_folder_holds_no_trajectory_that_the_problem_dropped(tmp_path):
    part = LOG.replace(demos=LOG.demos.select(range(40)))
    cb.save(part, tmp_path)
    loaded = cb.load(tmp_path)
    assert loaded.estimation.placements[0].source.log is None
    assert loaded.estimation.counts.sum() == (LOG.demos.next_state >= 0).sum()
    assert fitted(loaded).covariance == pytest.approx(fitted(part).covariance, rel=1e-5)


def test_a_model_without_some_trajectories_is_that_of_the_others():
    rest = estimated(LOG.demos.select(range(10, 50)))
    names = LOG.demos.names[:10]
    assert abs(estimated_without(LOG.mdp, names).transitions - rest.mdp.transitions).max() < 1e-12
    stacked = estimated_without(cb.stack({"a": LOG}).mdp, [f"a: {name}" for name in names])
    assert abs(stacked.transitions - rest.mdp.transitions).max() < 1e-12


def test_draws_are_as_wide_as_the_fit_and_keep_their_variants(tmp_path):
    draws = cb.sample_posterior(LOG, "causal-maxent", 128, 1, prior=cb.priors.Flat())
    assert draws.table().sd.to_numpy() == pytest.approx(FIT.standard_errors, rel=0.3)
    interval = np.array(draws.forecast().interval("welfare"))
    assert np.ptp(interval) == pytest.approx(np.ptp(welfare_interval(FIT)), rel=0.3)
    draws.save(tmp_path)
    few = cb.load_draws(tmp_path).thin(16)
    assert welfare_interval(few) == pytest.approx(draws.thin(16).forecast().interval("welfare"))
    policy = LOG.mdp.uniform_policy
    mdp = LOG.mdp.varied(few.variants[1])
    reward = FEATURES @ few.weights[1]
    regret = mdp.start @ (cb.plan(mdp, reward).values - cb.evaluate(mdp, reward, policy))
    assert few.regrets(policy)[1] == pytest.approx(regret)
    assert few.regret_bound(policy) == pytest.approx(draws.thin(16).regret_bound(policy))


def test_the_variants_of_draws_have_the_moments_and_the_tails_of_normals():
    variants = cb.sample_posterior(LOG, "causal-maxent", 128, 1, prior=cb.priors.Flat()).variants
    np.testing.assert_allclose(variants.mean(axis=0), 0, atol=1e-6)
    np.testing.assert_allclose(variants.T @ variants / 128, np.eye(REPLICATES), atol=1e-5)
    assert np.mean(np.abs(variants) > 1.96) == pytest.approx(0.05, abs=0.01)


def test_a_variant_that_lowers_a_regret_raises_its_bound_by_as_much():
    draws = cb.sample_posterior(LOG, "causal-maxent", 100, 1, prior=cb.priors.Flat()).thin(10)
    mdp, policy = LOG.mdp, LOG.mdp.uniform_policy
    rewards = (draws.weights - draws.variants @ draws.moves.T) @ FEATURES.T
    plain = [mdp.start @ (cb.plan(mdp, r).values - cb.evaluate(mdp, r, policy)) for r in rewards]
    varied = draws.regrets(policy)
    assert (varied < plain).any()
    worth = 0.9 * cb.evaluate(mdp, FEATURES @ draws.weights.mean(axis=0), policy)
    moves = mdp.transitions.toarray()
    at_state = np.linalg.solve(np.eye(6) - 0.9 * moves.reshape(6, 2, 6).mean(axis=1).T, mdp.start)
    visits = np.repeat(at_state / 2, 2)
    arrivals = visits @ moves / visits.sum()
    spread = np.sqrt(arrivals @ worth**2 - (arrivals @ worth) ** 2)
    errors = np.linalg.norm(mdp.variation.expectations(worth), axis=1)
    hidden = visits @ (errors * np.minimum(1, errors / spread))
    worse = np.sort(np.maximum(varied, 2 * np.array(plain) - varied)) + hidden
    assert [draws.regret_bound(policy, k / 10 - 0.05) for k in range(1, 11)] == pytest.approx(worse)


@pytest.mark.parametrize("name", BUILT)
def test_a_built_model_has_a_hidden_regret_that_a_given_one_lacks(name):
    problem = BUILT[name]
    weights = np.resize(TRUTH, len(problem.features))
    for own, is_hidden in (problem, True), (as_exact(problem), False):
        demand = as_demand(own.mdp, None, own)
        hidden = hidden_regret(own.features, weights, own.mdp.uniform_policy, demand)
        assert np.isfinite(hidden) and (hidden > 0) == is_hidden


def test_with_goals_the_hidden_regret_falls_as_one_over_the_counts():
    moves = np.zeros((5, 2, 5))
    for state in range(1, 4):
        moves[state, 0, [state - 1, state]] = moves[state, 1, [state + 1, state]] = 0.8, 0.2
    costs = -np.ones((5, 2, 1))
    corridor = cb.MDP(moves, 1, initial=np.eye(5)[2], terminal=[0, 4])
    world = cb.Problem(corridor, None, costs, reward=costs @ [1.2])
    hidden = []
    for count in 300, 3000:
        demos = cb.worlds.demonstrate(world, count, 100, "soft").demos
        problem = cb.estimate(demos, 1, [0, 4], unseen="open").replace(features=costs)
        demand = as_demand(problem.mdp, None, problem)
        hidden.append(hidden_regret(problem.features, np.ones(1), {0: [0] * 5, 4: [1] * 5}, demand))
    assert hidden[0] / hidden[1] == pytest.approx(10, rel=0.4)


def test_the_test_of_one_weight_agrees_with_its_standard_error():
    fit = fitted(LOG, errors="hessian")
    value = fit.weights[1] + 0.2 * fit.standard_errors[1]
    held = cb.fit(LOG, "causal-maxent", prior=cb.priors.Flat() * cb.priors.Fixed({"1": value}))
    test = cb.likelihood_ratio(held, fit)
    assert test.statistic / test.scale == pytest.approx(0.2**2, rel=0.1)
    assert test.scale > 1.2


def test_the_test_accepts_finer_states_and_refuses_other_transitions():
    smaller = fitted(LOG.replace(features=FEATURES[:, :1]))
    finer = cb.likelihood_ratio(smaller, fitted(BUILT["history"]))
    assert finer.statistic == pytest.approx(cb.likelihood_ratio(smaller, FIT).statistic)
    other = fitted(LOG.replace(mdp=logged(seed=1).mdp, allow_impossible=True))
    with pytest.raises(cb.InputError, match="transitions differ"):
        cb.likelihood_ratio(smaller, other)


def test_an_estimated_discount_allows_for_the_model_too():
    problem = logged(400)
    wide, narrow = (cb.fit_discount(each, restarts=0) for each in (problem, as_exact(problem)))
    assert wide.discount == narrow.discount
    assert np.ptp(wide.discount_interval) > 1.1 * np.ptp(narrow.discount_interval)
    assert (wide.standard_errors > narrow.standard_errors).all()

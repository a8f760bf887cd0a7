import dataclasses
import itertools
import json

import cvxpy as cp
import numpy as np
import pytest
from oracles import DATA, feature_array, needs_data, random_problem
from scipy.optimize import minimize

import cvxbirl as cb
from cvxbirl.fitting.parsing import parse_prior
from cvxbirl.model.rewards import pair_reward
from cvxbirl.studies.metrics import SolvedReward

L, P = cb.likelihoods, cb.priors
ASCENTS = ["policy-matching", "maxent", "causal-maxent", "boltzmann"]


@needs_data
@pytest.mark.parametrize(
    ("folder", "discount", "weights", "errors", "log_likelihood"),
    [
        ("group_4", 0.9999, (10.0750, 2.2930), (1.582, 0.639), -163.584),
        ("group_4", 0, (7.6358, 71.5133), None, -165.458),
        ("groups_1_to_4", 0.9999, (9.7558, 2.6275), (1.227, 0.618), -300.250),
        ("groups_1_to_4", 0, (7.3055, 70.2769), None, -306.641),
    ],
)
def test_causal_maxent_reproduces_rusts_table_ix(folder, discount, weights, errors, log_likelihood):
    problem = cb.load(DATA / "bus_engines" / folder)
    fit = cb.fit(problem.replace(mdp=problem.mdp.replace(discount=discount)), "causal-maxent")
    np.testing.assert_allclose(fit.weights, weights, atol=2e-4)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-3)
    assert errors is None or fit.standard_errors == pytest.approx(errors, abs=1e-3)


@needs_data
def test_causal_maxent_reproduces_the_mouse_labyrinths_held_out_score():
    problem, held = cb.load(DATA / "mouse_labyrinth"), np.arange(238) % 5 == 0
    fit = cb.fit(
        problem.replace(demos=problem.demos.select(~held)), L.CausalMaxEnt() * P.Gaussian(1)
    )
    assert fit.score(problem.demos.select(held)) == pytest.approx(-0.87368, abs=1e-5)
    assert fit.weights.argmax() == 55 and (fit.weights > fit.weights[116]).sum() == 42


@pytest.mark.parametrize("seed", range(5))
def test_every_method_recovers_the_gridworld_from_a_flawless_expert(seed):
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(rng=seed), rng=seed)
    truth = SolvedReward(problem.mdp, pair_reward(problem.mdp, problem.reward))
    for method in cb.methods.DEFAULT:
        fit = cb.fit(problem, method)
        policy = fit.policy if method == "mwal" else cb.plan(problem.mdp, fit.reward).policy
        assert truth.regret(policy) < (0.25 if method == "maxent" else 0.1), method
        if method in ("causal-maxent", "boltzmann"):
            assert not fit.scale_known and "scale" in fit.notes[0]
            fit = cb.fit(problem, method, prior=P.Flat(), restarts=0)
            assert not fit.scale_known and np.isnan(fit.standard_errors).all()
            likeliest = fit.policy > 0.99 * fit.policy.max(axis=1, keepdims=True)
            assert likeliest[problem.counts > 0].all()


@pytest.fixture(scope="module")
def repeated_samples():
    world = random_problem(3, features=2)
    return [cb.worlds.demonstrate(world, 60, 10, "soft", rng=seed) for seed in range(150)]


@pytest.mark.parametrize("errors", ["scores", "hessian", "clustered"])
def test_95_percent_intervals_cover_the_truth_about_that_often(errors, repeated_samples):
    world = repeated_samples[0]
    truth = np.linalg.lstsq(
        feature_array(world)[world.mdp.available], world.reward[world.mdp.available]
    )[0]
    options = {"errors": errors, "restarts": 0}
    fits = [cb.fit(problem, "causal-maxent", **options) for problem in repeated_samples]
    assert (
        0.91
        <= np.mean([np.abs(fit.weights - truth) <= 1.96 * fit.standard_errors for fit in fits])
        <= 0.985
    )


@pytest.mark.parametrize("method", ["causal-maxent", "boltzmann", "maxent"])
@pytest.mark.parametrize("discount", [0.9, 0.9999])
def test_unidentified_weights_are_named_and_get_no_standard_error(method, discount):
    problem = random_problem(0, features=2, discount=discount)
    one, two = feature_array(problem).transpose(2, 0, 1)
    padded = np.stack([one, two, -1000 * two, 1 + 0 * one], axis=2)
    fit = cb.fit(problem.replace(features=padded, feature_names=["a", "b", "copy", "bias"]), method)
    plain = cb.fit(problem, method)
    np.testing.assert_allclose(
        sorted(fit.unidentified.tolist()), [[0, 0, 0, 1], [0, 1, 1e-3, 0]], atol=1e-7
    )
    assert fit.standard_errors[0] == pytest.approx(plain.standard_errors[0], rel=1e-2)
    assert list(fit.summary()["standard_errors"].values())[1:] == [None] * 3
    assert '"bias"' in str(fit) and '"copy"' in str(fit)


def test_fixing_one_weight_identifies_the_others():
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(), expert="soft")
    reach = np.append(0, np.full(15, np.inf))
    errors = cb.fit(problem, L.CausalMaxEnt() * P.Box(-reach, reach)).standard_errors
    assert np.isnan(errors[0]) and (errors[1:] > 0).all()


@pytest.mark.parametrize("method", ASCENTS)
def test_scale_sign_and_length_cause_no_overflow_and_no_early_stop(method):
    # Paths cost time for each step, and 2,000 steps already have more of them than a float holds.
    problem = random_problem(1, count=1, horizon=2000 if method == "maxent" else 10_000, gaps=False)
    features, plain = feature_array(problem), cb.fit(problem, method)
    for scale in (1e5, 1e-5, np.array([1e5, 1, 1e-5])):
        fit = cb.fit(problem.replace(features=features * scale), method)
        assert fit.objective == pytest.approx(plain.objective, rel=1e-6, abs=1e-8)
    negative = cb.fit(problem.replace(features=features - 1e3 * np.sign(plain.weights)), method)
    assert (negative.reward < 0).all()
    assert negative.objective == pytest.approx(plain.objective, rel=1e-6, abs=1e-8)


PRIORS = {
    "box": (P.Box(-0.3, 0.4), {"bounds": [(-0.3, 0.4)] * 3}),
    "simplex": (
        P.Simplex(),
        {"bounds": [(0, 1)] * 3, "constraints": {"type": "eq", "fun": lambda w: w.sum() - 1}},
    ),
    "ball": (
        P.Constrained(lambda w: [cp.norm(w) <= 0.5]),
        {"constraints": {"type": "ineq", "fun": lambda w: 0.25 - w @ w}},
    ),
    "laplace": (P.Laplace(0.2) * P.Gaussian([1, 2, 3], mean=1), {}),
}


@pytest.mark.parametrize(("method", "name"), list(itertools.product(ASCENTS, PRIORS)))
def test_no_local_search_improves_a_constrained_fit(method, name):
    problem, (prior, limits) = random_problem(2), PRIORS[name]
    likelihood = cb.methods.METHODS[method]().likelihood
    fit, at = cb.fit(problem, likelihood * prior), likelihood.objective(problem).at

    def height(w):
        return at(w).value - (name == "laplace") * (
            5 * np.abs(w).sum() + ((w - 1) ** 2 / [2, 8, 18]).sum()
        )

    assert fit.objective == pytest.approx(height(fit.weights), rel=1e-9)
    assert prior.density(problem.features).support.contains(fit.weights)
    polished = minimize(lambda w: -height(w), fit.weights, method="SLSQP", tol=1e-12, **limits)
    assert -polished.fun <= fit.objective + 1e-6 * abs(fit.objective)


@pytest.mark.parametrize("method", ["boltzmann", "policy-matching", "ng-russell-paper"])
def test_the_cache_saves_plans_and_changes_no_answer(method):
    problem = random_problem(0, states=8)
    on, off = (cb.fit(problem, method, optimiser="regions", cache=cache) for cache in (True, False))
    np.testing.assert_allclose(on.weights, off.weights, atol=1e-6)
    assert on.cache_hits > 0 == off.cache_hits and on.plans < off.plans


@pytest.mark.parametrize("method", sorted(set(cb.methods.DEFAULT) - {"maxent", "mwal"}))
def test_a_policy_can_stand_for_the_expert(method):
    world = cb.worlds.gridworld()
    policy = cb.plan(world.mdp, world.reward).policy
    fit = cb.fit(world.replace(policy=policy), method)
    assert (fit.policy.argmax(axis=1) == policy).mean() > 0.9
    assert fit.standard_errors is None


@pytest.mark.parametrize("method", sorted(set(cb.methods.DEFAULT) - {"mwal"}))
def test_goals_share_one_weight_vector_at_discount_1(method):
    problem = cb.worlds.demonstrate(cb.worlds.road_network(100, 4), 300, 100, "soft")
    fit = cb.fit(problem, method)
    goal = problem.mdp.terminal[0]
    assert set(
        cb.sample(
            problem.mdp.restricted(fit.predict(problem.mdp, goal) > 0),
            fit.predict(problem.mdp, goal),
            50,
            500,
        ).next_state
    ) & set(problem.mdp.terminal) == {goal}
    assert fit.weights[0] > 0 and not fit.degenerate
    if method == "causal-maxent":
        assert (np.abs(fit.weights - [1.5, 1, 0.7, 3]) < 3.5 * fit.standard_errors).all()
        assert fit.score(problem.demos) * len(problem.demos.state) == pytest.approx(
            fit.log_likelihood
        )


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("boltzman", {}, 'Did you mean "boltzmann"'),
        (P.Flat(), {}, "not a method"),
        (L.WorstFeatureGap() * P.Gaussian(1), {}, "bounded set"),
        (L.Boltzmann() * P.Box(0, 1) * P.Box(2, 3), {}, "No weights"),
        (L.Boltzmann() * P.Simplex() * P.Box(2, 3), {}, "No weights"),
        (L.Boltzmann() * P.Gaussian([1, 2]), {}, "each of the 3 features"),
        (L.Boltzmann() * P.Constrained(lambda w: [cp.norm(w) >= 1]), {}, "not a convex"),
        ("ng-russell", {"optimiser": "regions"}, "free variable"),
        ("boltzmann", {"optimiser": "convex"}, "not fitted as a convex program"),
    ],
)
def test_a_pair_that_cannot_work_is_refused_with_the_reason(method, options, message):
    with pytest.raises(cb.InputError, match=message):
        cb.fit(random_problem(0), method, **options)


@pytest.mark.parametrize("method", ["causal-maxent", "boltzmann", "ng-russell-paper"])
def test_an_iteration_limit_raises_with_the_best_point(method):
    problem = random_problem(0)
    with pytest.raises(cb.ConvergenceError, match="max_iterations") as caught:
        cb.fit(problem, method, optimiser="regions", max_iterations=1)
    assert caught.value.best.objective < cb.fit(problem, method).objective


def test_a_wrong_gradient_is_not_reported_as_a_maximum():
    class Backwards(L.Boltzmann):
        def log_likelihood(self, q, counts):
            value, slope = super().log_likelihood(q, counts)
            return value, -slope

    with pytest.raises(cb.ConvergenceError):
        cb.fit(random_problem(0), Backwards() * P.Gaussian(1))


def test_a_saved_fit_loads_whole_and_predicts_in_a_changed_model(tmp_path):
    problem = random_problem(0)
    fit = cb.fit(problem, "causal-maxent")
    fit.save(tmp_path)
    loaded = cb.load_fit(tmp_path)
    for name in {field.name for field in dataclasses.fields(fit)} - {
        "problem",
        "departures",
        "uncertainty",
    }:
        np.testing.assert_equal(getattr(loaded, name), getattr(fit, name))
    np.testing.assert_equal(
        dataclasses.asdict(loaded.uncertainty), dataclasses.asdict(fit.uncertainty)
    )
    assert loaded.score(problem) * len(problem.demos.state) == pytest.approx(fit.log_likelihood)
    odds = np.exp(fit.reward) * problem.mdp.available
    np.testing.assert_allclose(
        loaded.predict(problem.mdp.replace(discount=0)), odds / odds.sum(axis=1, keepdims=True)
    )
    record = json.loads((tmp_path / "fit.json").read_text())
    (tmp_path / "fit.json").write_text(json.dumps(record | {"format": 3}))
    with pytest.raises(cb.InputError, match="Upgrade"):
        cb.load_fit(tmp_path)


def test_progress_goes_to_standard_error(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    cb.fit(random_problem(0), "causal-maxent", progress=True)
    captured = capsys.readouterr()
    assert "iteration" in captured.err and not captured.out


def test_a_prior_in_text_is_parsed_and_never_executed():
    assert parse_prior("Gaussian(2, mean=-1) * box(0, inf)") == P.Gaussian(2, -1) * P.Box(0, np.inf)
    for text in ("print(1)", "box(1 + 1, 3)", "gaussian(", "gaussian", "box(2, 1)"):
        with pytest.raises(cb.InputError):
            parse_prior(text)

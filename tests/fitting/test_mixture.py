import json

import numpy as np
import pandas as pd
import pytest
from oracles import random_problem
from scipy.optimize import minimize
from scipy.stats import binom
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app
from cvxbirl.likelihoods.mixture import Layout, Types


def coins(heads, tosses=12):
    """Each trajectory is one coin, so the model is a mixture of binomials."""
    demos = cb.Demonstrations(
        [[(0, int(toss < k)) for toss in range(tosses)] for k in range(tosses + 1)], weights=heads
    )
    return cb.Problem(cb.MDP([[[1], [1]]], 0), demos, [[[0], [1]]])


def fleets(seed=0, counts=(100, 50), weights=([6, 2], [2.5, 2]), months=60):
    world, trips = cb.worlds.machine_replacement(), []
    for count, own in zip(counts, weights):
        typed = world.replace(reward=world.features.reward(np.array(own, float)))
        trips += cb.worlds.demonstrate(
            typed, count, months, "soft", rng=[seed, count]
        ).demos.trajectories
    return world.replace(demos=trips)


def test_a_mixture_of_binomials_equals_its_likelihood_maximised_directly():
    k = np.arange(13)
    counts = np.round(300 * (0.7 * binom.pmf(k, 12, 0.25) + 0.3 * binom.pmf(k, 12, 0.7))) + 1

    def loss(x):
        each = [
            share * np.exp(w * k) / (1 + np.exp(w)) ** 12
            for share, w in ((x[2], x[0]), (1 - x[2], x[1]))
        ]
        return -counts @ np.log(sum(each))

    direct = minimize(
        loss, [-1, 1, 0.7], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-10}
    )
    steps = 1e-4 * np.eye(3)
    hessian = [
        [
            sum(s * t * loss(direct.x + s * a + t * b) for s in (-1, 1) for t in (-1, 1))
            for a in steps
        ]
        for b in steps
    ]
    mixture = cb.fit_mixture(coins(counts))
    assert mixture.log_likelihood == pytest.approx(-direct.fun)
    assert mixture.bic == pytest.approx(2 * direct.fun + 3 * np.log(counts.sum()))
    np.testing.assert_allclose([*mixture.table().weight, mixture.shares[0]], direct.x, atol=1e-5)
    np.testing.assert_allclose(
        [*mixture.table().standard_error, mixture.share_errors[0]],
        np.sqrt(np.linalg.inv(np.array(hessian) / 4e-8).diagonal()),
        rtol=1e-3,
    )
    assert mixture.score(coins(counts)) * 12 * counts.sum() == pytest.approx(-direct.fun)


@pytest.mark.parametrize("method", ["causal-maxent", "boltzmann", "maxent"])
def test_the_derivatives_agree_with_finite_differences(method):
    likelihood = cb.methods.METHODS[method]().likelihood
    types = Types(likelihood, random_problem(0), Layout.of(3, np.array([False, True, False])))
    rng = np.random.default_rng(0)
    x = rng.standard_normal(11) / 2
    types = types.given(rng.standard_normal((len(types.demos), 1)))
    moved = [(types.at(x + step), types.at(x - step)) for step in 1e-6 * np.eye(11)]
    point = types.at(x)
    np.testing.assert_allclose(
        point.share_gradients.T, [(a.shares - b.shares) / 2e-6 for a, b in moved], atol=1e-6
    )
    np.testing.assert_allclose(
        point.gradient, [(a.value - b.value) / 2e-6 for a, b in moved], atol=1e-4
    )
    np.testing.assert_allclose(
        point.information.dense, [(b.gradient - a.gradient) / 2e-6 for a, b in moved], atol=1e-3
    )


def test_two_types_of_owner_are_recovered_and_preferred_to_one_or_three():
    problem = fleets()
    one, two, three = (
        cb.fit_mixture(problem, n, shared=["upkeep_cost"], starts=2) for n in (1, 2, 3)
    )
    table = two.table(0.99)
    assert ((table.low < [6, 2, 2.5, 2]) & (table.high > [6, 2, 2.5, 2])).all()
    assert two.fits[0].weights[1] == two.fits[1].weights[1]
    assert abs(two.shares[0] - 2 / 3) < 2.5 * two.share_errors[0]
    assert (two.membership.argmax(axis=1) == np.repeat([0, 1], [100, 50])).mean() > 0.9
    assert two.bic < min(one.bic, three.bic) and not two.shares_by_start
    assert one.log_likelihood == pytest.approx(cb.fit(problem, "causal-maxent").log_likelihood)


def test_a_type_that_never_takes_an_action_gets_a_prior_and_is_named():
    mixture = cb.fit_mixture(coins([60, 0, 0, 0, 2, 5, 8, 5, 2, 0, 0, 0, 0]))
    assert mixture.fits[0].undetermined == ("0",) and mixture.fits[0].weights[0] > -15
    assert mixture.fits[1].prior == "Flat()"


def test_the_command_saves_a_mixture_that_loads_whole(tmp_path):
    problem = fleets(counts=(20, 10))
    cb.save(problem, tmp_path / "in")
    arguments = f"fit {tmp_path}/in --method causal-maxent --types 2 --out {tmp_path}/out --json"
    record = json.loads(CliRunner().invoke(app, arguments.split()).output)
    loaded = cb.load_mixture(tmp_path / "out")
    assert loaded.summary() | {"membership": record["membership"]} == record
    assert loaded.score(problem) * len(problem.demos.state) == pytest.approx(loaded.log_likelihood)
    assert "type 1: share" in str(loaded)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": ["upkep_cost"]}, 'Did you mean "upkeep_cost"'),
        ({"shared": ["upkeep_cost", "replacement_cost"]}, "cannot differ"),
        ({"types": 9}, "Use fewer"),
        ({"method": "ng-russell"}, "gives none"),
    ],
)
def test_what_cannot_be_a_mixture_is_refused(options, message):
    with pytest.raises(cb.InputError, match=message):
        cb.fit_mixture(fleets(counts=(2, 3), months=5), **options)


def test_the_command_takes_a_horizon(tmp_path):
    problem = random_problem(0, horizon=4)
    cb.save(problem, tmp_path)
    result = CliRunner().invoke(
        app, f"fit {tmp_path} --method causal-maxent --horizon 4 --json".split()
    )
    expected = cb.fit(problem.with_horizon(4), "causal-maxent")
    assert json.loads(result.output)["log_likelihood"] == pytest.approx(expected.log_likelihood)


def test_types_that_are_alike_do_not_slow_the_climb_and_shared_weights_keep_their_errors():
    """With one true type the starts lie near a saddle, which EM steps take hundreds to leave."""
    generator = np.random.default_rng(1)
    transitions = generator.dirichlet(np.full(6, 0.7), (6, 3))
    transitions[1, 2] = 0
    features = generator.normal(size=(6, 3))
    mdp = cb.MDP(transitions, 0.9, terminal=[5])
    world = cb.Problem(mdp, None, features, ["x", "y", "z"], features @ [1, -0.7, 0.4])
    problem = cb.worlds.demonstrate(world, 60, 6, "soft", rng=1)
    mixture = cb.fit_mixture(problem, shared=["y", "z"], starts=2, max_iterations=40)
    assert mixture.log_likelihood > cb.fit(problem, "causal-maxent").log_likelihood + 1
    column = cb.table({"first": mixture.fits[0]})["first"]
    error = float(column["y (s.e.)"].strip("()"))
    assert error == pytest.approx(mixture.fits[0].standard_errors[1], 1e-3) and "AIC" not in column


def test_a_type_that_dwindles_away_is_named_as_the_cause():
    ends = {"from": list("ABBCDC"), "to": list("BCDDBB")}
    links = pd.DataFrame({"link": list("123456"), **ends, "km": [1, 1, 2, 1.5, 1, 1]})
    routes = ["124"] * 3 + ["13"] * 9 + ["12"] * 5 + ["1352", "1263"]
    rows = [(trip, *step) for trip, route in enumerate(routes) for step in enumerate(route)]
    problem = cb.from_network(links, pd.DataFrame(rows, columns=["trip", "step", "link"]))
    with pytest.raises(cb.SolverError, match="a type dwindles"):
        cb.fit_mixture(problem, starts=1, max_iterations=150)


def test_a_first_state_that_tells_of_the_type_biases_nothing(tmp_path):
    world = cb.worlds.machine_replacement(12, 0.9)
    owners = []
    for count, weights in ((900, [6, 3]), (600, [2, 3])):
        typed = world.replace(reward=world.features.reward(weights))
        log = cb.worlds.demonstrate(typed, count, 45, "soft", rng=count).demos
        owners += [walk[-5:] for walk in log]  # by then the fleet is in its steady state
    problem = world.replace(demos=owners)
    cb.fit_mixture(problem, 2, starts=1).save(tmp_path)
    mixture = cb.load_mixture(tmp_path)
    table = mixture.table(0.99)
    assert ((table.low < [6, 3, 2, 3]) & (table.high > [6, 3, 2, 3])).all()
    assert abs(mixture.shares[1] - 0.4) < 2.5 * mixture.share_errors[1] < 0.12
    new = mixture.shares_by_start[world.mdp.states[0]]
    ages = problem.demos.state[problem.demos.firsts]
    for age in (1, 6):
        early = (ages[900:] == age).sum() / (ages == age).sum()
        assert mixture.shares_by_start[world.mdp.states[age]][1] == pytest.approx(early, abs=0.08)
    assert mixture.score(problem, by="trajectory").sum() == pytest.approx(mixture.log_likelihood)
    each = [fit.forecast(start={0: 3}).welfare for fit in mixture.fits]
    assert mixture.forecast(start={0: 3}).welfare == pytest.approx(new @ each)
    seen = mixture.forecast(start=problem.start)
    assert seen.shares == pytest.approx(mixture.shares)
    assert seen.welfare == pytest.approx(mixture.forecast().welfare, rel=2e-3)


def test_copies_within_a_cluster_do_not_shrink_the_errors():
    problem = fleets(counts=(40, 20))
    walks = problem.demos.trajectories
    once, four = (
        cb.fit_mixture(
            problem.replace(demos=cb.Demonstrations(walks * n, clusters=[*range(60)] * n)), starts=1
        )
        for n in (1, 4)
    )
    assert four.share_errors == pytest.approx(once.share_errors, rel=0.02)
    assert four.fits[0].standard_errors == pytest.approx(once.fits[0].standard_errors, rel=0.02)


def test_errors_allow_for_an_estimated_model_as_those_of_one_fit_do():
    world = cb.worlds.random_model(8, 2, 3, 2, 0.9, rng=1)
    features = np.random.default_rng(0).normal(size=(8, 2))
    world = cb.Problem(world.mdp, None, features, reward=features @ [2, -1.4])
    log = cb.worlds.demonstrate(world, 50, 40, "soft").demos
    problem = cb.estimate(log, 0.9, states=range(8), unseen="open").replace(features=features)
    given = problem.replace(mdp=problem.mdp.replace(estimation=None))
    errors = cb.fit_mixture(problem, 1).fits[0].standard_errors
    assert errors == pytest.approx(cb.fit(problem, "causal-maxent").standard_errors, rel=0.25)
    assert (errors > 1.5 * cb.fit_mixture(given, 1).fits[0].standard_errors).all()

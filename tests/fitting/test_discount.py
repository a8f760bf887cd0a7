import json
from unittest.mock import Mock

import numpy as np
import pytest
from oracles import DATA, needs_data, random_problem
from scipy.optimize import minimize_scalar
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app
from cvxbirl.fitting import profile


def simulated(seed, count=200):
    return cb.worlds.demonstrate(
        random_problem(3, states=8, discount=0.7), count, 20, "soft", rng=seed
    )


def at(problem, discount):
    return problem.replace(mdp=problem.mdp.replace(discount=discount))


def test_the_interval_is_where_the_profile_falls_by_the_chi_square_quantile():
    problem = at(simulated(0), 0.3)
    fit = cb.fit_discount(problem, errors="hessian")
    low, high = fit.discount_interval
    assert low < 0.7 < high and low < fit.discount < high and "discount: 0." in str(fit)
    for end in (low, high):
        there = cb.fit(at(problem, end), "causal-maxent", restarts=0)
        assert 2 * (fit.log_likelihood - there.log_likelihood) == pytest.approx(3.8415, abs=0.01)
    assert fit.score(problem) * len(problem.demos.state) == pytest.approx(fit.log_likelihood)


def test_the_errors_are_those_of_the_joint_hessian():
    problem = simulated(1, count=2000)
    fit = cb.fit_discount(problem, errors="hessian", restarts=0)

    def value(point):
        objective = cb.likelihoods.CausalMaxEnt().objective(at(problem, point[3]))
        return objective.at(point[:3]).value

    centre, steps = np.append(fit.weights, fit.discount), 1e-3 * np.eye(4)
    hessian = [
        [
            sum(s * t * value(centre + s * a + t * b) for s in (-1, 1) for t in (-1, 1))
            for a in steps
        ]
        for b in steps
    ]
    errors = np.sqrt(np.linalg.inv(-np.array(hessian) / 4e-6).diagonal())
    np.testing.assert_allclose(fit.standard_errors, errors[:3], rtol=0.02)
    assert np.ptp(fit.discount_interval) / 2 == pytest.approx(1.96 * errors[3], rel=0.02)


def test_an_interval_on_a_forecast_varies_the_discount():
    """Where nothing ends, the flows from one start add up to 1 / (1 - discount)."""
    problem = simulated(1, count=2000)
    fit = cb.fit_discount(problem, restarts=0)
    for model in (None, problem.mdp):
        ends = fit.interval(lambda w, m=model: fit.forecast(m, weights=w).flows.sum())
        np.testing.assert_allclose(1 - 1 / np.array(ends), fit.discount_interval, atol=0.003)


def test_a_weight_for_each_pair_leaves_the_discount_unknown():
    fit = cb.fit_discount(random_problem(0, count=100).replace(features="pairs"), restarts=0)
    assert fit.discount_interval == (0, 0.9999) and "cannot tell the discount" in str(fit)


def test_a_method_that_is_no_probability_is_refused():
    with pytest.raises(cb.InputError, match="gives none"):
        cb.fit_discount(random_problem(0), "max-margin")


def test_the_command_fits_a_discount_that_survives_saving(tmp_path):
    cb.save(simulated(0, count=50), tmp_path / "in")
    arguments = (
        f"fit {tmp_path}/in --method causal-maxent --estimate-discount --out {tmp_path}/out --json"
    )
    record = json.loads(CliRunner().invoke(app, arguments.split()).output)
    loaded = cb.load_fit(tmp_path / "out")
    assert [loaded.discount, *loaded.discount_interval] == [
        record["discount"],
        *record["discount_interval"],
    ]


@needs_data
def test_the_buses_discount_lies_at_the_edge_and_only_more_of_them_rule_out_myopia():
    """Twice the gain from 0 to 0.9999 is 3.746 for group 4, and 12.782 for groups 1 to 4."""
    few, more = (
        cb.fit_discount(cb.load(DATA / "bus_engines" / name))
        for name in ("group_4", "groups_1_to_4")
    )
    assert few.discount == more.discount == 0.9999 and "edge" in str(more)
    assert few.discount_interval == (0, 0.9999) and more.discount_interval[0] > 0.5


def test_a_discount_that_the_caller_sets_stays_though_it_was_the_problems_own(tmp_path):
    problem = at(simulated(0, count=50), 0.95)
    fit = cb.fit_discount(problem)
    fit.save(tmp_path)
    for each in (fit, cb.load_fit(tmp_path)):
        for discount in (0.9499, 0.95):
            flows = each.forecast(at(problem, discount)).flows
            assert flows.sum() == pytest.approx(1 / (1 - discount))
        closed = each.forecast(problem.replace(mdp=problem.mdp.without(pairs=[(0, 1)]), demos=None))
        assert closed.flows.sum() == pytest.approx(1 / (1 - fit.discount))
        assert "estimate" in str(closed)


def flat_fit(problem, discount, method):
    return cb.fit(at(problem, discount), method, prior=cb.priors.Flat(), restarts=0, errors=None)


@pytest.mark.parametrize("seed", range(2))
def test_the_estimate_is_the_peak_that_a_plain_search_finds(seed):
    problem = simulated(seed)
    found = minimize_scalar(
        lambda discount: -flat_fit(problem, discount, "causal-maxent").log_likelihood,
        bounds=(0, 0.9999),
        options={"xatol": 1e-4},
    )
    fit = cb.fit_discount(problem, restarts=0)
    assert fit.log_likelihood == pytest.approx(-found.fun, abs=1e-4)
    assert fit.discount == pytest.approx(found.x, abs=0.01 * np.ptp(fit.discount_interval))


def test_a_flawless_experts_interval_holds_the_discounts_that_make_it_optimal(monkeypatch):
    """The one weight only sets the scale, so planning says which discounts explain it."""
    world = cb.worlds.random_model(40, features=1, discount=0.8)
    problem = cb.worlds.demonstrate(world, 100, 20)
    discounts = np.arange(0.6, 0.99, 0.002)
    policies = np.array([cb.plan(at(world, d).mdp, world.reward).policy for d in discounts])
    agrees = policies[:, problem.demos.state] == problem.demos.action
    explaining = discounts[agrees.all(axis=1)]
    assert discounts[0] < explaining[0] and explaining[-1] < discounts[-1]
    solve = Mock(wraps=profile.solve)
    monkeypatch.setattr(profile, "solve", solve)
    fit = cb.fit_discount(problem, "boltzmann", restarts=0)
    np.testing.assert_allclose(fit.discount_interval, explaining[[0, -1]], atol=0.01)
    assert fit.discount == pytest.approx(explaining.mean(), abs=0.01)
    assert solve.call_count < 4 * len(profile.GRID)  # and most are rough

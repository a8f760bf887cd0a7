import numpy as np
import pytest
from oracles import DATA, needs_data, random_problem
from scipy import stats

import cvxbirl as cb
from cvxbirl.priors import Fixed, Flat, Gaussian


@pytest.fixture(scope="module")
def fits():
    problem = random_problem(0).replace(feature_names=["u_turn", "toll & fee", "time"])
    larger = cb.fit(problem, "causal-maxent", errors="scores")
    return cb.fit(problem, "causal-maxent", prior=Fixed({"time": 0})), larger


def test_a_fits_table_has_normal_intervals(fits):
    fit = fits[1]
    table = fit.table(0.9)
    assert list(table.index) == list(fit.feature_names)
    low, high = stats.norm.interval(0.9, fit.weights, np.sqrt(fit.covariance.diagonal()))
    assert table[["low", "high"]].to_numpy() == pytest.approx(np.column_stack([low, high]))
    assert fit.table(0.9, "time").equals(table.loc[["time"]])


def test_scores_by_trajectory_are_those_of_one_copy_and_add_up_to_the_likelihood(fits):
    fit, demos = fits[1], fits[1].problem.demos
    by_hand = [np.log(fit.policy[tuple(rows.T)]).sum() for rows in demos]
    doubled = demos.replace(weights=2 * demos.weights)
    assert fit.score(doubled, by="trajectory") == pytest.approx(by_hand)
    assert sum(by_hand) == pytest.approx(fit.log_likelihood)


def test_a_papers_table_has_errors_under_weights_and_escapes_its_labels(fits):
    smaller, larger = fits
    table = cb.table({"no time": smaller, "100%": larger})
    assert float(table.loc["time", "100%"]) == pytest.approx(larger.weights[2], rel=1e-3)
    assert list(table.loc["time (s.e.)"]) == ["(fixed)", f"({larger.standard_errors[2]:#.4g})"]
    aic = [4 - 2 * smaller.log_likelihood, 6 - 2 * larger.log_likelihood]
    assert table.loc["AIC"].astype(float).tolist() == pytest.approx(aic, abs=1e-3)
    assert list(table.loc["N"]) == ["360", "360"]
    latex = table.to_latex(caption="Costs")
    assert all(text in latex for text in (r"u\_turn &", r"toll \& fee", r"100\%", "\n & (fixed)"))


def test_a_method_with_no_probability_has_no_likelihood_in_the_table(fits):
    table = cb.table({"a": fits[1], "b": cb.fit(fits[1].problem, "max-margin")})
    assert list(table.loc[["log-likelihood", "AIC"], "b"]) == ["", ""]


def test_the_ratio_counts_free_identified_weights_also_in_stored_fits(fits, tmp_path):
    smaller, larger = fits
    larger.save(tmp_path)
    test = cb.likelihood_ratio(smaller, cb.load_fit(tmp_path))
    assert test.statistic == pytest.approx(2 * (larger.log_likelihood - smaller.log_likelihood))
    assert (test.degrees, test.p_value) == (1, pytest.approx(stats.chi2.sf(test.statistic, 1)))
    problem = larger.problem
    padded = np.column_stack([problem.features.given.toarray(), np.ones(15)])
    with_constant = cb.fit(problem.replace(features=padded), "causal-maxent")
    assert cb.likelihood_ratio(smaller, with_constant).degrees == 1


def test_fits_that_the_ratio_does_not_hold_for_are_refused(fits):
    smaller, larger = fits
    problem = larger.problem
    fewer = problem.replace(demos=problem.demos.select(range(20)))
    tuned = random_problem(0, count=2, horizon=4).replace(features="pairs")
    myopic = problem.replace(mdp=problem.mdp.replace(discount=0))
    for other, reason in (
        (cb.fit(fewer, "causal-maxent", prior=Flat()), "different demonstrations"),
        (cb.fit(tuned, "causal-maxent"), "tuned"),
        (cb.fit(problem, "causal-maxent", prior=Gaussian(1)), "no maximum of the likelihood"),
        (cb.fit(problem, "boltzmann", restarts=0), "no special case"),
        (cb.fit(myopic, "causal-maxent"), "different discounts"),
        (smaller, "2 free weights"),
    ):
        with pytest.raises(cb.InputError, match=reason):
            cb.likelihood_ratio(smaller, other)
    with pytest.raises(cb.InputError, match="fits better"):
        cb.likelihood_ratio(larger, smaller, degrees=1)


@needs_data
@pytest.mark.parametrize(("group", "published"), [("group_4", 3.746), ("groups_1_to_4", 12.782)])
def test_the_tests_of_myopia_are_as_published(group, published):
    problem = cb.load(DATA / "bus_engines" / group)
    myopic = cb.fit(problem.replace(mdp=problem.mdp.replace(discount=0)), "causal-maxent")
    test = cb.likelihood_ratio(myopic, cb.fit(problem, "causal-maxent"), degrees=1)
    assert test.statistic == pytest.approx(published, abs=4e-3)  # each log-likelihood to 0.001


def test_an_estimated_discount_is_one_more_parameter_and_forecasts_use_it(fits):
    problem = fits[1].problem
    myopic = cb.fit(problem.replace(mdp=problem.mdp.replace(discount=0)), "causal-maxent")
    free = cb.fit_discount(problem)
    assert cb.likelihood_ratio(myopic, free).degrees == 1
    assert " to " in cb.table({"free": free}).loc["discount's interval", "free"]
    assert free.forecast(problem.mdp).flows.sum() == pytest.approx(1 / (1 - free.discount))

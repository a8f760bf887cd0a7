import pickle

import numpy as np
import pytest

import cvxbirl as cb
from cvxbirl.studies.comparison import run_comparison
from cvxbirl.studies.conclusion import conclusion
from cvxbirl.studies.plots import comparisons
from cvxbirl.studies.report import normalised_weights, write_report

GRID = cb.worlds.demonstrate(cb.worlds.gridworld(4), 60, 20, "soft")


def test_the_page_opens_with_its_conclusion_and_shows_the_truth_first(tmp_path):
    methods = {"a": "causal-maxent", "same": "causal-maxent", "flat": lambda _: np.ones(16)}
    comparison = run_comparison(GRID, methods | {"broken": lambda _: 1 / 0})
    sentences = " ".join(conclusion(comparison))
    for claim in (
        '"a" and "same" tie for the best forecast',
        'Their lead over "flat" is beyond chance',
        "Only the differences between the weights are determined",
        '"flat" is degenerate',
        'no result for "broken"',
    ):
        assert claim in sentences
    write_report(comparison, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    marks = ("best forecast", "<table>", "The reward of truth", "The reward of a")
    assert sorted(marks, key=page.index) == list(marks) and "ratio" not in page.split("base64")[0]


def test_normalised_weights_ignore_the_scale_and_an_unidentified_constant():
    fit = cb.fit(GRID, "causal-maxent")
    other = cb.fit(GRID, cb.likelihoods.CausalMaxEnt() * cb.priors.Gaussian(1e3, mean=50))
    assert other.weights.mean() == pytest.approx(50, abs=1)
    tiny = cb.fit(GRID, cb.likelihoods.Boltzmann(1000) * cb.priors.Gaussian(0.003))
    usual = cb.fit(GRID, cb.likelihoods.Boltzmann(1) * cb.priors.Gaussian(3))
    for one in (fit, other, tiny, usual):
        standardised = (one.weights - one.weights.mean()) / one.weights.std()
        np.testing.assert_allclose(normalised_weights(GRID, one)[0], standardised, atol=1e-6)


def test_a_report_takes_a_policy_as_the_expert_and_a_fit_to_other_features(tmp_path):
    world = cb.worlds.machine_replacement(6)
    problem = world.replace(policy=cb.plan(world.mdp, world.reward).policy, reward=None)
    methods = ["max-margin", lambda seen: cb.fit(seen.replace(features=None), "max-margin")]
    write_report(run_comparison(problem, methods), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "No trajectory is held out" in page and "failed" not in page


def test_labels_stay_text_in_the_plots_and_the_page(tmp_path):
    problem = cb.worlds.demonstrate(cb.worlds.machine_replacement(), 20, 30, "soft")
    names = ["<b>x</b>", r"$\oops$"]
    problem = problem.replace(mdp=problem.mdp.replace(actions=["_a", "$^$"]), feature_names=names)
    comparison = run_comparison(problem, {"<i>m</i>": "boltzmann"})
    write_report(comparison, tmp_path / "report.html", "<script>")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "&lt;i&gt;m" in page
    assert not any(text in page for text in ("<b>", "<i>", "<script", "http:", "https:"))
    legend = cb.plots.frequencies(comparison.fits["<i>m</i>"], problem).axes[0].get_legend()
    assert [text.get_text() for text in legend.texts] == ["_a", r"\$^\$"]


def test_methods_that_all_forecast_a_flawless_expert_tie_and_no_zero_has_a_sign():
    problem = cb.worlds.demonstrate(cb.worlds.machine_replacement(6), 400, 50)
    comparison = run_comparison(problem, ["max-margin", "ng-russell", "causal-maxent"])
    assert comparison.leaders == ["max-margin", "ng-russell", "causal-maxent"]
    sentences = " ".join(conclusion(comparison))
    assert '"causal-maxent" tie, with a log-likelihood of 0.000' in sentences
    assert "best" not in sentences and "lead" not in sentences


def test_a_lead_that_is_no_tie_is_named_with_its_uncertainty():
    comparison = run_comparison(GRID, ["causal-maxent", "max-margin"])
    scores = comparison.table["log_likelihood"][:2].sort_values()
    assert scores.diff().iloc[1] > 1e-3
    first, second = conclusion(comparison)[:2]
    assert first.startswith(f'"{scores.index[1]}" forecasts best')
    assert second.startswith(f'Its lead over "{scores.index[0]}"')


def test_a_table_from_python_is_reported_with_the_policies_that_have_no_reward(
    tmp_path, monkeypatch
):
    drawn = []
    monkeypatch.setattr(comparisons, "draw_moves", lambda ax, mdp, policy, _: drawn.append(policy))
    right = np.eye(4)[np.ones(16, int)]
    methods = {"mwal": "mwal", "always right": lambda _: cb.Policy(right)}
    table = cb.compare(GRID, methods, held_out=0, transfer=GRID)
    cb.report(pickle.loads(pickle.dumps(table)), tmp_path / "report.html", "Mine")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "The policy of mwal" in page and "The policy of always right" in page
    assert "<h1>Mine</h1>" in page and "transfer regret" in page
    np.testing.assert_allclose(drawn[1:], [cb.fit(GRID, "mwal").policy, right])
    with pytest.raises(cb.InputError, match="just as compare returns it"):
        cb.report(table.iloc[:1], tmp_path / "other.html")


def test_a_policy_with_no_reward_is_drawn_as_chances_where_there_is_no_grid():
    mdp = cb.worlds.machine_replacement(5).mdp
    policy = np.array([[1, 0], [1, 0], [0.7, 0.3], [0, 1], [0, 1]])
    panels, _ = comparisons.reward_panels(mdp, {"mine": np.zeros((5, 2))}, {"mine": policy})
    dots = [line.get_ydata() for line in panels["mine"].axes[0].lines[1:]]
    np.testing.assert_array_equal(np.transpose(dots), policy)


def test_a_table_is_pickled_whatever_its_methods_were_made_of():
    def own(seen):
        return cb.fit(seen, "causal-maxent", prior=cb.priors.Constrained(lambda w: [w[0] == 0]))

    table = cb.compare(GRID, {"own": own, "policy": lambda _: cb.Policy(lambda _: np.ones(16))})
    assert table["error"].isna().all() and pickle.loads(pickle.dumps(table)).equals(table)

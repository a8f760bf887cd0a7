import numpy as np
import pytest

import cvxbirl as cb
from cvxbirl.studies.comparison import run_comparison
from cvxbirl.studies.conclusion import conclusion
from cvxbirl.studies.report import normalised_weights, write_report

GRID = cb.worlds.demonstrate(cb.worlds.gridworld(4), 60, 20, "soft")


def test_the_page_opens_with_its_conclusion_and_shows_the_truth_first(tmp_path):
    methods = {"a": "causal-maxent", "same": "causal-maxent", "flat": lambda _: np.ones(16)}
    comparison = run_comparison(GRID, methods | {"broken": lambda _: 1 / 0})
    sentences = " ".join(conclusion(comparison))
    for claim in (
        '"a" forecasts best',
        'over "same" could be chance',
        'over "flat" is beyond chance',
        "Only the differences between the weights are determined",
        '"flat" is degenerate',
        'no result for "broken"',
    ):
        assert claim in sentences
    write_report(comparison, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    marks = ("forecasts best", "<table>", "The reward of truth", "The reward of a")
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

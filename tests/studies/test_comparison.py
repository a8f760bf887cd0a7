import numpy as np
import pytest
from oracles import DATA, needs_data

import cvxbirl as cb
from cvxbirl.model.rewards import pair_reward
from cvxbirl.studies.comparison import SCORES, run_comparison
from cvxbirl.studies.report import write_report

PROBLEM = cb.worlds.demonstrate(cb.worlds.gridworld(), 40, 20, noise=0.1)


def test_scores_ignore_scale_and_shaping_and_a_failure_gets_a_row():
    mdp, seen = PROBLEM.mdp, []
    truth, potential = (
        pair_reward(mdp, PROBLEM.reward),
        np.random.default_rng(0).standard_normal(64),
    )

    def broken(problem):
        seen.append(problem)
        raise KeyError("oops")

    table = cb.compare(
        PROBLEM,
        {
            "truth": lambda problem: truth,
            "shaped": lambda problem: 1e6 * (truth + mdp.expected(potential) - potential[:, None]),
            "opposite": lambda problem: -truth,
            "constant": lambda problem: np.ones(64),
            "broken": broken,
        },
    )
    scores = table[list(SCORES)]
    np.testing.assert_allclose(scores.loc["shaped"], scores.loc["truth"], atol=1e-6)
    assert scores.loc["truth"].tolist()[2:] == pytest.approx([0, 0, 0], abs=1e-9)
    assert table.loc["opposite", "reward_distance"] == pytest.approx(2)
    assert table.loc["constant", "degenerate"] and "oops" in table.loc["broken", "error"]
    assert scores.loc["random"].tolist()[:3] == pytest.approx([0.25, -np.log(4), 1])
    assert scores.loc["constant", "regret"] == pytest.approx(1)
    assert len(seen[0].demos) == 32 and seen[0].reward is None


@pytest.mark.parametrize("name", cb.worlds.WORLDS)
def test_worlds_are_seeded_and_every_method_runs_on_them(name):
    world = cb.worlds.WORLDS[name]
    np.testing.assert_array_equal(world(rng=1).reward, world(rng=1).reward)
    assert not np.array_equal(world(rng=1).reward, world(rng=2).reward)
    table = cb.compare(cb.worlds.demonstrate(world(), 30, 30, "soft"))
    assert list(table["error"].dropna().index) == (["mwal"] if name == "road-network" else [])
    assert table.loc["causal-maxent", "regret"] < 0.2
    assert table.loc["causal-maxent", "log_likelihood"] > table.loc["random", "log_likelihood"]


@needs_data
@pytest.mark.parametrize(
    "folder", ["bus_engines/group_4", "bus_engines/groups_1_to_4", "mouse_labyrinth"]
)
def test_compare_works_on_real_data(folder):
    table = cb.compare(cb.load(DATA / folder))
    assert table["error"].isna().all() and "regret" not in table
    assert (
        table.loc["causal-maxent", "log_likelihood"]
        > table.loc["frequencies", "log_likelihood"] - 1e-3
    )


def test_labels_stay_text_in_the_plots_and_the_page(tmp_path):
    problem = cb.worlds.demonstrate(cb.worlds.machine_replacement(), 20, 30, "soft")
    names = ["<b>x</b>", r"$\oops$"]
    problem = problem.replace(mdp=problem.mdp.replace(actions=["_a", "$^$"]), feature_names=names)
    comparison = run_comparison(problem, {"<i>m</i>": "boltzmann"})
    write_report(comparison, tmp_path / "report.html", "<script>")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in page and page.count("data:image/png") == 3
    assert not any(text in page for text in ("<b>", "<i>", "<script", "http:", "https:"))
    legend = cb.plots.frequencies(comparison.fits["<i>m</i>"], problem).axes[0].get_legend()
    assert [text.get_text() for text in legend.texts] == ["_a", r"\$^\$"]

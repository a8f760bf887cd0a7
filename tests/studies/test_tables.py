import json
import pickle
import re
import shutil
import string
import subprocess

import numpy as np
import pandas as pd
import pytest
from oracles import ROOT
from scipy import stats
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app

PROBLEM = cb.worlds.demonstrate(cb.worlds.machine_replacement(6), 20, 15, "soft")
HOSTILE = [
    "[first]",
    "*star",
    " [indented",
    r"\input{/no/such/file}",
    r"\end{tabular}",
    "50% & more_#1 ^~$",
    "two\n\nparagraphs\x00\x7f",
    "β = 2, λ≥Γ, naïve Dvořák Łódź ąę",
    "中文 Ж 🙂 e\u0301\u0323 \u202e",
    "^^5cundefined",
    string.punctuation,
    "".join(map(chr, range(0xA0, 0x180))),
    "".join(map(chr, range(0x391, 0x3CA))) + "–—‘’“”…†‡→←€−∞≤≈",
]


def runs(methods, worlds=("a", "b")):
    """Results in which each method is 1 worse than the one before, in the second world reversed."""
    axes = {"world": worlds, "method": methods, "trajectories": (3, 9), "seed": range(4)}
    results = pd.MultiIndex.from_product(axes.values(), names=axes).to_frame(index=False)
    rank = results["method"].map(methods.index)
    rank = rank.where(results["world"] == worlds[0], len(methods) - 1 - rank)
    loss = rank + np.random.default_rng(0).random(len(results)) / 10
    return results.assign(log_likelihood=-loss, regret=loss, origin="variant", error=None)


def bold(table):
    return re.findall(r"\\textbf\{(.*?)\}", table.to_latex())


def test_a_comparison_has_the_chosen_columns_and_each_best_method_in_bold():
    methods = {"one": "causal-maxent", "twin": "causal-maxent", "bad": lambda _: -PROBLEM.reward}
    results = cb.compare(PROBLEM, methods | {"broken": lambda _: 1 / 0})
    table = cb.table(results, 3, columns=["Reward distance", "difference", "degenerate"])
    assert list(table) == ["reward distance", "difference", "degenerate"]
    assert list(table.index) == list(results.index) and set(table.loc["broken"]) == {""}
    low, high = results.loc["bad", ["difference_low", "difference_high"]]
    assert table.loc["bad", "difference"] == f"{(low + high) / 2:.3f} ± {(high - low) / 2:.3f}"
    distance = f"{results.loc['one', 'reward_distance']:.3f}"  # the truth's is lower, but no rival
    assert bold(table) == [distance, "0.000"] * 2
    for rearranged in (table.T, table.loc[["twin", "one"]], pickle.loads(pickle.dumps(table))):
        assert sorted(bold(rearranged)) == sorted(bold(table))
    assert table._repr_html_().count("<b>") == 4
    assert list(cb.table(results)) == ["log likelihood", "difference", "regret"]


def test_concatenated_comparisons_each_have_their_own_best():
    methods = {"a": lambda _: PROBLEM.reward, "b": lambda _: -PROBLEM.reward}
    parts = {"own": PROBLEM.reward, "opposite": -PROBLEM.reward}
    results = pd.concat(
        {name: cb.compare(PROBLEM, methods, truth) for name, truth in parts.items()}
    )
    table = cb.table(results, 1, columns="reward_distance")
    assert bold(table.loc[[("own", "a"), ("opposite", "b")]]) == bold(table) == ["0.0", "0.0"]


def test_a_sweep_has_t_intervals_and_a_best_method_in_each_setting():
    results = runs(["m", "n", "o"])
    table = cb.table(results, 3, columns=["regret", "log_likelihood"])
    expected = []
    for setting in [("a", "m", 3), ("a", "m", 9), ("b", "o", 3), ("b", "o", 9)]:
        own = results.groupby(["world", "method", "trajectories"]).get_group(setting)
        low, high = stats.t.interval(0.95, 3, own["regret"].mean(), stats.sem(own["regret"]))
        cell = rf"{(low + high) / 2:.3f} $\pm$ {(high - low) / 2:.3f}"
        expected += [cell, f"$-${cell}"]
    assert bold(table) == expected
    assert sorted(bold(table["regret"].unstack("world").pipe(type(table)))) == sorted(expected[::2])


def test_a_method_that_failed_on_some_seeds_is_not_the_best_and_the_table_says_so():
    results = runs(["m", "n"], ["a"])
    results.loc[0, ["log_likelihood", "regret", "error"]] = np.nan, np.nan, "oops"
    table = cb.table(results)
    assert table["failed"].tolist() == ["1", "0", "0", "0"]
    assert [cell[0] for cell in bold(table[["regret"]])] == ["1", "0"]


def test_a_value_difference_in_small_units_keeps_its_digits():
    results = cb.compare(PROBLEM, [], truth=PROBLEM.reward * 1e-9)
    shown = cb.table(results, columns="value_difference").loc["random", "value difference"]
    assert float(shown) == pytest.approx(results.loc["random", "value_difference"], rel=1e-3, abs=0)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_released_sweep_has_a_table_and_a_plot(release):
    results = cb.load_sweep(ROOT / "tests" / "released" / release / "sweep")
    assert set(cb.table(results).index.get_level_values("method")) == set(results["method"])
    assert cb.plots.sweep(results, "agreement").axes[0].lines
    with pytest.raises(cb.InputError, match="hold no value_difference"):
        cb.plots.sweep(results, "value_difference")


def test_columns_chooses_among_fits():
    fits = {name: cb.fit(PROBLEM, name) for name in ("maxent", "causal-maxent")}
    assert list(cb.table(fits, columns=["causal-maxent"])) == ["causal-maxent"]
    with pytest.raises(cb.InputError, match=r'no fit has the title "maxnet".*maxent'):
        cb.table(fits, columns=["maxnet"])


@pytest.mark.parametrize(
    ("results", "columns", "message"),
    [
        (runs(["m"]), ["regert"], 'Unknown column "regert".*regret'),
        (runs(["m"]), [], "empty"),
        (runs(["m"]).drop(columns="world"), None, "need the columns"),
        (pd.DataFrame({"x": [1]}), None, "as compare or sweep returns it"),
    ],
)
def test_a_table_names_what_it_cannot_show(results, columns, message):
    with pytest.raises(cb.InputError, match=message):
        cb.table(results, columns=columns)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_whatever_the_labels(tmp_path):
    comparison = cb.compare(PROBLEM, {label: lambda _: PROBLEM.reward for label in HOSTILE})
    comparison["own_log_likelihood"] = -np.inf
    fit = cb.fit(PROBLEM.replace(feature_names=HOSTILE[:2]), "causal-maxent")
    tables = [
        cb.table(comparison, columns=comparison.columns),
        cb.table(comparison).T,
        cb.table(runs(HOSTILE[:2], HOSTILE)),
        cb.table(runs(HOSTILE[3:5], HOSTILE[:3])).unstack(["world", "trajectories"]),
        cb.table(dict.fromkeys(HOSTILE, fit)),
    ]
    body = "\n".join(table.to_latex() for table in tables)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}",
        encoding="utf-8",
    )
    command = [
        "pdflatex",
        "-interaction=nonstopmode",
        "-halt-on-error",
        "-no-shell-escape",
        "paper",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:].decode(errors="replace")
    assert b"Missing character" not in (tmp_path / "paper.log").read_bytes()


def test_labels_are_source_if_asked_and_text_in_a_notebook():
    table = cb.table(runs([r"$\beta$", "<i>"]))
    assert r"& $\beta$ &" in table.to_latex(escape=False)
    assert "&lt;i&gt;" in table._repr_html_() and "<i>" not in table._repr_html_()


def test_a_plot_of_any_score_has_its_means_and_unclipped_intervals():
    results = runs(["m", "n"])
    panel = cb.plots.sweep(results, "log_likelihood").axes[0]
    own = results["log_likelihood"][:4]
    interval = stats.t.interval(0.95, 3, own.mean(), stats.sem(own))
    assert panel.lines[0].get_ydata()[0] == pytest.approx(own.mean())
    assert panel.collections[0].get_segments()[0][:, 1] == pytest.approx(interval)
    assert panel.get_ylabel() == "held-out log-likelihood"


def test_the_commands_write_tables_and_plots_and_refuse_a_slip_before_any_run(
    tmp_path, monkeypatch
):
    def run(line):
        return CliRunner().invoke(app, [*line.split(), "--json"])

    monkeypatch.chdir(tmp_path)
    cb.save(PROBLEM, "data")
    printed = run("compare data --method maxent --table a.tex --column regret,agreement --digits 2")
    assert json.loads(printed.stdout)["leaders"] == ["maxent"]
    expected = cb.table(cb.compare(PROBLEM, "maxent"), 2, columns=["regret", "agreement"])
    assert (tmp_path / "a.tex").read_text(encoding="utf-8") == expected.to_latex()
    assert run("compare data --table data/reward.csv").exit_code == 2
    (tmp_path / "s.toml").write_text('folders="data"\nmethods="maxent"\ntrajectories=5\nseeds=2')
    sweep = "sweep s.toml --out out --workers 1"
    slips = ("--table s.toml", "--table out/results.csv", "--table b.tex --column oops")
    for slip in (*slips, "--column regret", "--plot b.oops", "--plot b.png --score oops"):
        assert run(f"{sweep} {slip}").exit_code == 2 and not (tmp_path / "out").exists()
    assert json.loads(run(f"{sweep} --table b.tex --plot b.PDF --score regret").stdout)["runs"] == 8
    assert (tmp_path / "b.PDF").read_bytes().startswith(b"%PDF")
    latex = cb.table(cb.load_sweep("out")).to_latex()
    assert len((tmp_path / "b.tex").read_text(encoding="utf-8")) == len(latex)

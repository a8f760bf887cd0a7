"""Files that a release wrote must open whole in every later one. Never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app
from cvxbirl.results.regret import hidden_regret
from cvxbirl.results.starts import as_demand

RELEASES = sorted(path for path in (Path(__file__).parent / "released").iterdir() if path.is_dir())


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_released_problem_fit_certificate_and_sweep_still_open(release, tmp_path):
    problem, fit = cb.load(release / "problem"), cb.load_fit(release / "fit.json")
    np.testing.assert_allclose(cb.fit(problem, fit.method).weights, fit.weights, rtol=1e-4)
    np.testing.assert_allclose(fit.predict(problem), fit.policy, atol=1e-9)
    assert cb.verify(release / "proof.json", problem).verdict == "optimal"
    study = {
        "folders": {"name": release / "problem", "label": "stored"},
        "methods": ["causal-maxent", {"name": "boltzmann", "prior": "gaussian(2)"}],
        "trajectories": 3,
        "seeds": 1,
    }
    results = cb.sweep(study, shutil.copytree(release / "sweep", tmp_path / "sweep"))
    assert len(results[~results.method.isin(["truth", "random", "frequencies"])]) == 2
    assert (tmp_path / "sweep" / "results.csv").read_text() == (
        release / "sweep" / "results.csv"
    ).read_text()


def test_the_other_files_of_0_2_0_still_open():
    home = Path(__file__).parent / "released" / "0.2.0"
    problem, rich = cb.load(home / "problem"), cb.load(home / "weights-and-preferences")
    assert rich.demos.weights.tolist() == [1, 2, 3, 4, 5] and len(rich.preferences) == 2
    fit, game = cb.load_fit(home / "fit.json"), cb.load_fit(home / "mwal.json")
    np.testing.assert_allclose(np.sqrt(fit.covariance.diagonal()), fit.standard_errors)
    np.testing.assert_array_equal(game.predict(problem.mdp), game.policy)
    assert cb.load_fit(home / "discount.json").discount_interval == (0, 0.9999)
    mixture = cb.load_mixture(home / "mixture.json")
    assert mixture.score(rich.replace(preferences=None)) * 120 == pytest.approx(-62.142901)
    draws = cb.load_draws(home / "draws.npz")
    assert draws.weights.shape == (40, 2) and draws.score(problem) == pytest.approx(-0.598561)


def test_the_other_files_of_0_3_0_still_open():
    home = Path(__file__).parent / "released" / "0.3.0"
    problem, panel = cb.load(home / "problem"), cb.load(home / "panel")
    listed, packed = cb.load_fit(home / "fit.json"), cb.load_fit(home / "packed-fit.json")
    np.testing.assert_array_equal(packed.policy, listed.policy)
    np.testing.assert_allclose(packed.forecast().policy, listed.policy, atol=1e-9)
    game = cb.load_fit(home / "mwal.json")
    np.testing.assert_array_equal(game.predict(problem.mdp), game.policy)
    assert cb.load_fit(home / "discount.json").discount_interval == (0, 0.9999)
    claim = cb.verify(home / "within.json", problem)
    assert claim.intervals and claim.value_lower == pytest.approx(-6.112086)

    # The panel keeps its clusters and its period, and all that is made from it the model's error.
    assert len(set(panel.demos.clusters)) == 10 and panel.demos.step_length == 2
    assert panel.estimation.can_be_repeated
    fit = cb.load_fit(home / "panel-fit.json")
    errors = cb.fit(panel, "causal-maxent").standard_errors
    np.testing.assert_allclose(fit.standard_errors, errors, rtol=1e-3)
    interval = fit.interval(lambda w: fit.forecast(weights=w).welfare)
    assert interval == pytest.approx((2.692, 7.834), rel=0.02)
    mixture = cb.load_mixture(home / "mixture.json")
    assert [mixture.score(panel), mixture.forecast().welfare] == pytest.approx(
        [-0.5128117, 7.507387]
    )
    draws = cb.load_draws(home / "draws.npz")
    assert draws.score(panel) == pytest.approx(-0.5258961)
    policy, demand = panel.mdp.uniform_policy, as_demand(panel.mdp, panel.mdp.start, panel)
    hidden = hidden_regret(panel.features, draws.weights.mean(axis=0), policy, demand)
    assert draws.regret_bound(policy) == pytest.approx(8.621212 + hidden)


FIRST = Path(__file__).parent / "released" / "0.1.0" / "sweep-of-worlds"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_sweep_of_format_1_opens_though_the_defaults_in_it_have_changed(tmp_path):
    home = shutil.copytree(FIRST, tmp_path / "study")
    before, stored = contents(home), pd.read_csv(home / "out" / "results.csv")
    for results in (cb.sweep(home / "study.toml", home / "out"), cb.load_sweep(home / "out")):
        pd.testing.assert_frame_equal(results.fillna(np.nan), stored, check_dtype=False)
    assert len(cb.plots.regret(results).axes[0].lines) == 3
    result = CliRunner().invoke(
        app, ["sweep", str(home / "study.toml"), "--out", str(home / "out")]
    )
    assert result.exit_code == 0 and "mmp-paper" in result.output
    assert contents(home) == before


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("seeds = 1", "seeds = 2", "seeds changed"),
        ("noise = 0.1", "noise = [0.1, 0.2]", "experts changed"),
        ("methods = [", 'methods = ["maxent",', "methods changed"),
        ("", "", "unfinished"),
    ],
)
def test_a_sweep_of_format_1_takes_no_new_runs(old, new, cause, tmp_path):
    home = shutil.copytree(FIRST, tmp_path / "study")
    (home / "study.toml").write_text((home / "study.toml").read_text().replace(old, new))
    (home / "out" / "runs" / "4.json").unlink()
    before = contents(home)
    with pytest.raises(cb.InputError, match=f"{cause}. It takes no new runs"):
        cb.sweep(home / "study.toml", home / "out")
    assert contents(home) == before and len(cb.load_sweep(home / "out")) == 5


def test_a_sweep_of_format_2_takes_no_new_runs(tmp_path):
    release = Path(__file__).parent / "released" / "0.2.0"
    study = {"folders": {"name": release / "problem", "label": "stored"}, "methods": ["maxent"]}
    study["trajectories"] = 3
    home = shutil.copytree(release / "sweep", tmp_path / "sweep")
    before = contents(home)
    with pytest.raises(cb.InputError, match="It takes no new runs"):
        cb.sweep(study, home)
    assert contents(home) == before and len(cb.load_sweep(home)) == 5


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_released_sweep_opens_without_the_later_columns(release):
    folder = Path(__file__).parent / "released" / release / "sweep"
    header = (folder / "results.csv").read_text(encoding="utf-8-sig").splitlines()[0]
    assert list(cb.load_sweep(folder)) == header.split(",")

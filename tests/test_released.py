"""Files that a release wrote must open whole in every later one. Never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import cvxbirl as cb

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
    assert len(results) == 2
    assert (tmp_path / "sweep" / "results.csv").read_text() == (
        release / "sweep" / "results.csv"
    ).read_text()

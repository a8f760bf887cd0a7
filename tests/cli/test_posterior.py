"""`cvxbirl posterior`."""

import json

import numpy as np
import pytest
from posteriors import small_problem
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app

QUICK = "--method", "boltzmann", "--draws", "20", "--chains", "1", "--workers", "1"


def run(*arguments):
    return CliRunner().invoke(app, ["posterior", *map(str, arguments), *QUICK])


@pytest.fixture
def folder(tmp_path):
    cb.save(small_problem(0, soft=False)[0].replace(policy=[0, 0, 0, 0]), tmp_path / "problem")
    return tmp_path / "problem"


def test_the_figures_and_files_come_from_the_saved_draws(folder, tmp_path):
    out = tmp_path / "out"
    result = run(folder, "--regret", "--robust", "--level", 0.9, "--out", out, "--json")
    record, draws = json.loads(result.stdout), cb.load_draws(out)
    assert record["regret_bound"] == draws.regret_bound([0, 0, 0, 0], 0.9)
    safe = cb.robust_policy(cb.load(folder).mdp, draws, 0.9)
    assert record["robust_policy"]["cvar"] == pytest.approx(safe.cvar)
    written = cb.load(folder, policy=out / "robust_policy.csv").policy
    assert written == pytest.approx(np.array(record["robust_policy"]["policy"]))
    assert "Wrote draws.npz and weights.csv" in run(folder, "--out", out, "--seed", 1).stdout
    assert not (out / "robust_policy.csv").exists()


def test_bad_requests_are_refused_before_any_sampling(folder, tmp_path):
    (folder / "policy.csv").unlink()
    (tmp_path / "weights.csv").write_text("mine")
    for options, message in [
        (["--regret"], "no policy.csv"),
        (["--level", 95], "between 0 and 1"),
        (["--baseline", "expert"], "belong to --robust"),
        (["--out", tmp_path], 'your own "weights.csv"'),
    ]:
        result = run(folder, *options)
        assert result.exit_code == 2 and message in result.output

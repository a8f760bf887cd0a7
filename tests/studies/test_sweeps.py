import os
import signal
import subprocess
import sys
import time

import distributed
import pandas as pd
import pytest
from scipy import stats

import cvxbirl as cb

STUDY = """
worlds = [{ name = "gridworld", size = 4, label = "=1+1" }]
folders = ["data"]
methods = ["max-margin", { name = "boltzmann", beta = 2, prior = "gaussian(3)" }]
trajectories = [5, 10]
horizon = 10
noise = 0.2
seeds = 4
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    home = tmp_path_factory.mktemp("study")
    cb.save(cb.worlds.demonstrate(cb.worlds.random_model(10), 20, 10, "soft"), home / "data")
    (home / "study.toml").write_text(STUDY)
    return home / "study.toml", cb.sweep(home / "study.toml", home / "out", workers=1)


def same(one, other):
    pd.testing.assert_frame_equal(
        one.drop(columns="seconds"), other.drop(columns="seconds"), check_exact=True
    )


def test_results_are_tidy_and_the_summary_has_t_intervals(study):
    path, results = study
    assert len(results) == 32 and results["error"].isna().all()
    assert pd.read_csv(path.parent / "out" / "results.csv")["world"][0] == "'=1+1"
    first, scores = pd.read_csv(path.parent / "out" / "summary.csv").iloc[0], results["regret"][:4]
    interval = stats.t.interval(0.95, 3, scores.mean(), stats.sem(scores))
    assert (first["regret_low"], first["regret_high"]) == pytest.approx(interval)


def test_a_killed_sweep_resumes_with_nothing_lost_or_repeated(study, tmp_path):
    command = [sys.executable, "-m", "cvxbirl", "sweep", study[0], "--out", tmp_path]
    with subprocess.Popen(command, start_new_session=True) as process:
        while len(list(tmp_path.glob("runs/*.json"))) < 3:
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
    done = {path: path.read_text() for path in tmp_path.glob("runs/*.json")}
    assert len(done) < 32
    same(cb.sweep(study[0], tmp_path, workers=1), study[1])
    assert all(path.read_text() == text for path, text in done.items())


def test_a_dask_cluster_gives_the_same_numbers(study, tmp_path):
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**options) as cluster:
        same(cb.sweep(study[0], tmp_path, scheduler=cluster.scheduler_address), study[1])


def test_a_changed_study_is_refused(study, tmp_path):
    changed = study[0].with_name("changed.toml")
    changed.write_text(STUDY.replace("beta = 2", "beta = 3"))
    with pytest.raises(cb.InputError, match="methods changed"):
        cb.sweep(changed, study[0].parent / "out")
    problem = cb.load(study[0].parent / "data")
    cb.save(problem, tmp_path / "data")
    settings = {"folders": tmp_path / "data", "methods": "boltzmann", "trajectories": 5, "seeds": 1}
    cb.sweep(settings, tmp_path / "out", workers=1)
    cb.save(problem.replace(demos=problem.demos.select(slice(1, None))), tmp_path / "data")
    with pytest.raises(cb.InputError, match="sources changed"):
        cb.sweep(settings, tmp_path / "out", workers=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"world": []}, 'Did you mean "worlds"'),
        ({"worlds": ["gridwold"]}, 'Did you mean "gridworld"'),
        ({"worlds": [{"name": "gridworld", "side": 3}]}, "It takes size"),
        ({"methods": ["maxent", "maxent"]}, "none twice"),
        ({"seeds": 10**12}, "limited"),
        ({"trajectories": [0]}, "trajectories"),
    ],
)
def test_a_faulty_study_is_refused_before_anything_is_written(change, message, tmp_path):
    with pytest.raises(cb.InputError, match=message):
        cb.sweep({"worlds": ["gridworld"]} | change, tmp_path / "out")
    assert not (tmp_path / "out").exists()

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import distributed
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cvxbirl as cb
from cvxbirl.studies.study_file import read_study

STUDY = """
worlds = [{ name = "gridworld", size = 4, label = "=1+1" }]
folders = ["data"]
methods = ["max-margin", { name = "boltzmann", beta = 2, prior = "gaussian(3)" }]
trajectories = 5
horizon = 10
noise = 0.2
seeds = 4
"""
# A given prior, since tuning one to five trajectories takes most of a run.
QUICK = {"name": "causal-maxent", "prior": "gaussian(3)", "label": "causal-maxent"}
SMALL = {
    "worlds": {"name": "machine-replacement", "ages": 6},
    "methods": QUICK,
    "trajectories": 5,
    "horizon": 10,
    "seeds": 2,
}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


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
    assert len(results) == 2 * 5 * 4 and results["error"].isna().all()
    assert len(cb.load_sweep(path.parent / "out").merge(results)) == len(results)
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
    assert len(done) < 40
    same(cb.sweep(study[0], tmp_path, workers=1), study[1])
    assert all(path.read_text() == text for path, text in done.items())


def test_a_cluster_is_waited_for_outlives_a_worker_and_gives_the_same_numbers(study, tmp_path):
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=0, threads_per_worker=1, **options) as cluster,
        ThreadPoolExecutor(1) as pool,
    ):
        results = pool.submit(cb.sweep, study[0], tmp_path, scheduler=cluster.scheduler_address)
        wait_until(lambda: cluster.scheduler.tasks or results.done())
        cluster.scale(1)
        wait_until(lambda: any(tmp_path.glob("runs/*.json")) or results.done())
        assert not results.done()
        (only,) = cluster.workers.values()  # it holds the only copy of the sources
        os.kill(only.pid, signal.SIGKILL)  # and its nanny starts another
        same(results.result(timeout=120), study[1])


def test_a_killed_local_worker_says_how_to_resume(tmp_path):
    parent = os.getpid()

    def dies(problem):
        assert os.getpid() != parent
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(cb.SolverError, match=r"killed.*again to resume"):
        cb.sweep(SMALL | {"methods": [dies]}, tmp_path, workers=2)
    assert len(cb.sweep(SMALL, tmp_path, workers=1)) == 8  # the deadly method may be dropped


def test_a_study_that_grows_runs_only_what_is_new(tmp_path):
    first = cb.sweep(SMALL, tmp_path / "grown", workers=1)
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("grown/runs/*")}
    more = SMALL | {
        "methods": ["max-margin", QUICK],
        "seeds": [2, 0, 1],
        "noise": [0.3, 0],
    }
    grown = cb.sweep(more, tmp_path / "grown", workers=1)
    assert len(first) == len(done) == 8 and len(grown) == 30
    assert all(path.stat().st_mtime_ns == time for path, time in done.items())
    same(grown, cb.sweep(more, tmp_path / "fresh", workers=1))
    assert len(cb.load_sweep(tmp_path / "grown").merge(grown)) == 30
    with pytest.raises(cb.InputError, match="methods and seeds and experts changed"):
        cb.sweep(SMALL, tmp_path / "grown")


def test_a_method_that_holds_a_model_stays_the_same_method_once_it_has_run(tmp_path):
    mdp = cb.worlds.machine_replacement(6).mdp
    study = SMALL | {"methods": lambda problem: mdp.start * np.arange(6), "seeds": 1}
    cb.sweep(study, tmp_path, workers=1)
    assert cb.sweep(study | {"seeds": 2}, tmp_path, workers=1)["error"].isna().sum() == 8


def test_a_problem_is_a_world_for_each_kind_of_expert(tmp_path):
    settings = {
        "expert": ["optimal", "soft"],
        "noise": [0, 1],
        "horizon": [4, 8],
        "methods": "mwal",
    }
    world = cb.worlds.machine_replacement(6)
    results = cb.sweep(SMALL | settings | {"worlds": world}, tmp_path, workers=1)
    assert results.groupby(["expert", "noise", "horizon", "method"]).size().tolist() == [2] * 32
    truth = results[results["method"] == "truth"].groupby(["expert", "noise"])["agreement"].mean()
    assert truth["optimal", 0] == 1 and truth["optimal", 1] == pytest.approx(0.5, abs=0.06)
    assert len(cb.plots.regret(results).axes) == 8


def test_an_expert_may_have_a_noise_of_its_own():
    study = read_study(SMALL | {"expert": [{"name": "optimal", "noise": [0.1, 0.2]}, "soft"]})
    assert list(map(astuple, study.experts)) == [
        ("optimal", 0.1, 10),
        ("optimal", 0.2, 10),
        ("soft", 0, 10),
    ]


def test_the_summary_pairs_each_row_with_the_best_method_by_seed(study):
    summary = pd.read_csv(study[0].parent / "out" / "summary.csv")
    setting = "world == 'data' and trajectories == 5"
    scores = study[1].query(setting).pivot_table("log_likelihood", "seed", "method", sort=False)
    gaps = scores["random"] - scores[scores.iloc[:, :2].mean().idxmax()]
    row = summary.query(f"{setting} and method == 'random'").iloc[0]
    interval = stats.t.interval(1 - 0.05 / 4, 3, gaps.mean(), stats.sem(gaps))
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(interval)
    assert np.isneginf(summary.query("method == 'max-margin'")["own_log_likelihood"]).all()


def test_a_folder_is_estimated_as_unseen_says_and_its_counts_are_copies(tmp_path):
    (tmp_path / "problem.toml").write_text("discount = 0.9")
    rows = "a,0,x,stay,6\na,1,x,go,6\na,2,y,go,6\na,3,x,,6\nb,0,y,go,4\nb,1,x,go,4\nb,2,y,,4\n"
    (tmp_path / "demonstrations.csv").write_text("trajectory,step,state,action,count\n" + rows)
    settings = {"methods": "max-margin", "trajectories": 8, "seeds": 1}
    chance = {}
    for unseen in ("open", "closed"):
        folder = {"name": tmp_path, "estimate": True, "unseen": unseen}
        results = cb.sweep(settings | {"folders": folder}, tmp_path / unseen, workers=1)
        chance[unseen] = results.set_index("method").loc["random", "log_likelihood"]
    assert chance["closed"] > chance["open"] == pytest.approx(-np.log(2))
    with pytest.raises(cb.InputError, match="has 8 trajectories to train on"):
        cb.sweep(settings | {"folders": folder, "trajectories": 9}, tmp_path / "more")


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
        ({"noise": [0.1, 2]}, "probability"),
        ({"expert": ["soft", "Soft"]}, "none twice"),
        ({"worlds": cb.worlds.gridworld(4).replace(reward=None)}, "needs its `reward`"),
    ],
)
def test_a_faulty_study_is_refused_before_anything_is_written(change, message, tmp_path):
    with pytest.raises(cb.InputError, match=message):
        cb.sweep({"worlds": ["gridworld"]} | change, tmp_path / "out")
    assert not (tmp_path / "out").exists()

import contextlib
import itertools
import os
import shutil
import stat
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pandas as pd
import pytest

import cvxbirl as cb
from cvxbirl.files import atomic
from cvxbirl.model.fingerprint import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore:A save to")
posix = pytest.mark.skipif(os.name != "posix", reason="needs modes and links")

WALKS = [[(0, 0), (1, 1), (0, None)], [(1, 0)]]
OLD = cb.Problem(cb.MDP(np.full((2, 2, 2), 0.5), 0.9), WALKS, [[1], [2]], ["x"], reward=[0, 1])
NEW = cb.Problem(
    cb.MDP(np.tile([0.25, 0.75], (2, 2, 1)), 0.5), WALKS[:1], None, None, [3, 2], [0, 1]
)


def files(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def saved(problem, folder):
    cb.save(problem, folder)
    return files(folder)


@contextlib.contextmanager
def before_each_change(action):
    """Call `action` before every rename or removal."""

    def watched(change):
        return lambda *given, **options: (action(), change(*given, **options))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def failing(call, error):
    calls = itertools.count()

    def action():
        if next(calls) == call:
            raise error

    return before_each_change(action)


def copies_at_each_change(write, folder):
    """What a kill at any moment of the write would leave."""
    copies = []

    def copy():
        copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))

    with before_each_change(copy), contextlib.suppress(cb.InputError):
        write()
    return [folder.with_name(os.path.basename(path)) for path in copies]


@pytest.mark.parametrize("name", ["features.tsv", "Demonstrations.parquet", "problem.toml"])
def test_a_folder_that_holds_no_problem_keeps_its_files(tmp_path, name):
    (tmp_path / name).write_text("my only copy")
    with pytest.raises(cb.InputError, match=f"holds no problem.*{name}"):
        cb.save(OLD, tmp_path)
    assert files(tmp_path) == {name: b"my only copy"}


@pytest.mark.parametrize("error", [PermissionError(13, "Access is denied"), KeyboardInterrupt()])
def test_a_failure_at_any_step_leaves_the_old_files_or_the_new(tmp_path, error):
    old, new, outcomes = saved(OLD, tmp_path / "old"), saved(NEW, tmp_path / "new"), []
    for call in range(25):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(call))
        try:
            with failing(call, error):
                cb.save(NEW, folder)
        except cb.InputError:
            assert files(folder) == old
        except KeyboardInterrupt:
            pass
        visible = {name: data for name, data in files(folder).items() if name[0] != "."}
        outcomes.append([old, new].index(visible))
    assert outcomes.count(0) > len(new) and outcomes[-1] == 1


@pytest.mark.parametrize("fails_at", [None, 9])
def test_a_kill_at_any_step_leaves_one_whole_problem(tmp_path, fails_at):
    old, new = saved(OLD, tmp_path / "p"), saved(NEW, tmp_path / "new")

    def write():
        with failing(fails_at, PermissionError(13, "Access is denied")):
            cb.save(NEW, tmp_path / "p")

    copies = copies_at_each_change(write, tmp_path / "p")
    assert any(not (folder / "problem.toml").exists() for folder in copies)
    for folder in copies:
        assert saved(cb.load(folder), tmp_path / "loaded") in (old, new)
        assert saved(NEW, folder) == new


def test_a_first_save_that_was_killed_can_be_repeated(tmp_path):
    (tmp_path / "p").mkdir()
    for folder in copies_at_each_change(lambda: cb.save(NEW, tmp_path / "p"), tmp_path / "p"):
        assert saved(NEW, folder) == files(tmp_path / "p")


def test_a_second_save_at_any_step_of_the_first_waits_for_it(tmp_path):
    new, main = saved(NEW, tmp_path / "new"), threading.current_thread()
    for call in range(0, 12, 2):
        folder, calls, second = tmp_path / str(call), itertools.count(), []

        def start_second(call=call, folder=folder, calls=calls, second=second):
            if threading.current_thread() is main and next(calls) == call:
                second.append(pool.submit(cb.save, NEW, folder))
                assert not wait(second, timeout=0.05).done

        cb.save(NEW, folder)
        with ThreadPoolExecutor(1) as pool, before_each_change(start_second):
            cb.save(OLD, folder)
            second[0].result()
        assert files(folder) == new


def test_a_save_that_waits_too_long_says_why_and_changes_nothing(tmp_path, monkeypatch):
    old = saved(OLD, tmp_path)
    monkeypatch.setattr(atomic, "WAIT_SECONDS", 0.01)
    with atomic.locked(tmp_path / "fit.json"), pytest.raises(cb.InputError, match="another save"):
        cb.save(NEW, tmp_path)
    assert files(tmp_path) == old


@posix
def test_modes_and_links_are_kept(tmp_path):
    folder = tmp_path / "p"
    cb.save(OLD, folder)
    (folder / "demonstrations.csv").chmod(0o600)
    (folder / "transitions.csv").rename(folder / "transitions.tsv").chmod(0o640)
    for name in ("reward.csv", "features.csv", "problem.toml"):
        (folder / name).rename(tmp_path / name)
        (folder / name).symlink_to(f"../{name}")
    before = files(folder)
    for call in range(25):
        with failing(call, OSError(5, "I/O error")), contextlib.suppress(cb.InputError):
            cb.save(NEW, folder)
        if (folder / "policy.csv").exists():
            break
        assert before.items() <= files(folder).items() and (folder / "features.csv").is_symlink()
    cb.save(NEW, folder)
    assert stat.S_IMODE((folder / "demonstrations.csv").stat().st_mode) == 0o600
    assert stat.S_IMODE((folder / "transitions.csv").stat().st_mode) == 0o640
    assert (folder / "reward.csv").is_symlink() and (folder / "problem.toml").is_symlink()
    assert pd.read_csv(tmp_path / "reward.csv")["reward"].tolist() == [3, 2]
    assert (tmp_path / "features.csv").read_bytes() == before["features.csv"]


@posix
def test_two_links_to_one_file_are_refused(tmp_path):
    cb.save(OLD, tmp_path)
    (tmp_path / "reward.csv").unlink()
    (tmp_path / "reward.csv").symlink_to("features.csv")
    with pytest.raises(cb.InputError, match="links to one file"):
        cb.save(OLD, tmp_path)


def test_only_weighted_trajectories_have_a_count_column(tmp_path):
    for weights, counted in ((None, False), ([1, 1], False), ([3, 0.1], True)):
        cb.save(OLD.replace(demos=cb.Demonstrations(WALKS, weights=weights)), tmp_path)
        table = pd.read_csv(tmp_path / "demonstrations.csv")
        assert ("count" in table) == counted
        assert cb.load(tmp_path).demos.weights.tolist() == (weights or [1, 1])
    assert table["count"].tolist() == [3, 3, 3, 0.1]


def test_notes_are_saved_without_a_new_key(tmp_path):
    notes = ['two\nlines, "quoted" \\ \x7f\u2028é', "discount = 0"]
    cb.save(OLD.replace(notes=notes), tmp_path)
    text = (tmp_path / "problem.toml").read_text(encoding="utf-8")
    assert tomllib.loads(text) == {"format": 3, "discount": 0.9}
    assert list(cb.load(tmp_path).notes) == notes


@pytest.mark.parametrize("unseen", ["open", "closed"])
@pytest.mark.parametrize("seed", range(3))
def test_an_estimated_problem_loads_back_equal(tmp_path, unseen, seed):
    rng = np.random.default_rng(seed)
    walks = [rng.integers([6, 2], size=(8, 2)) for _ in range(3)]
    demos = cb.Demonstrations(walks, weights=rng.integers(1, 3, 3))
    problem = cb.estimate(demos, 0.9, unseen=unseen)
    problem = problem.replace(features=rng.random((*problem.mdp.shape, 2)))
    cb.save(problem, tmp_path)
    loaded = cb.load(tmp_path)
    assert fingerprint(loaded) == fingerprint(problem) and loaded.notes == problem.notes != ()


def test_a_fit_replaces_only_a_fit_and_outlasts_a_kill(tmp_path):
    old, new = (cb.fit(OLD, cb.likelihoods.CausalMaxEnt() * cb.priors.Gaussian(s)) for s in (1, 2))
    (tmp_path / "reward.csv").write_text("my only copy")
    with pytest.raises(cb.InputError, match="holds no fit"):
        old.save(tmp_path)
    assert files(tmp_path) == {"reward.csv": b"my only copy"}
    old.save(tmp_path / "fit")
    copies = copies_at_each_change(lambda: new.save(tmp_path / "fit"), tmp_path / "fit")
    assert {cb.load_fit(folder).objective for folder in copies} == {old.objective, new.objective}


@pytest.mark.parametrize("gap", [1, 2])
def test_an_outcome_seen_before_a_gap_is_saved(tmp_path, gap):
    demos = OLD.demos.replace(step=np.array([0, 1 + gap, 0]), next_state=np.array([0, 0, -1]))
    cb.save(OLD.replace(demos=demos), tmp_path)
    assert fingerprint(cb.load(tmp_path)) == fingerprint(OLD.replace(demos=demos))


@pytest.mark.parametrize(
    "build",
    [
        lambda problem: problem.with_horizon(3),
        lambda problem: problem.with_history(),
        lambda problem: problem.replace(features="pairs"),
        lambda problem: cb.stack({"a": problem, "b": problem}),
        lambda problem: problem.replace(mdp=problem.mdp.without(states=[0]), demos=None),
    ],
)
def test_a_built_problem_loads_back_equal(tmp_path, build):
    problem = build(OLD)
    cb.save(problem, tmp_path)
    loaded = cb.load(tmp_path)
    assert (loaded.mdp.states, loaded.feature_names) == (problem.mdp.states, problem.feature_names)
    assert fingerprint(loaded) == fingerprint(problem)


def test_what_a_folder_cannot_hold_is_refused(tmp_path):
    with pytest.raises(cb.InputError, match="line break"):
        cb.save(OLD.replace(feature_names=["two\nlines"]), tmp_path)
    with pytest.raises(cb.InputError, match="workbook"):
        cb.save(OLD, tmp_path / "study.xlsx")
    assert not files(tmp_path)


@pytest.mark.parametrize("endless", [None, "allowed", "forbidden"])
def test_weights_and_the_rule_on_never_ending_are_saved(endless, tmp_path):
    mdp = cb.MDP([[[1, 0], [0, 1]]] * 2, 1, terminal=[1], endless=endless)
    cb.save(cb.Problem(mdp, cb.Demonstrations([[(0, 1)]], weights=[2.5])), tmp_path)
    loaded = cb.load(tmp_path)
    assert loaded.mdp.endless == endless and loaded.demos.weights.tolist() == [2.5]

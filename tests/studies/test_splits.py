import numpy as np
import pytest
from oracles import dense

import cvxbirl as cb
from cvxbirl.studies import splits
from cvxbirl.studies.training_model import in_training_model

WORLD = cb.worlds.random_model(5, 2, 3, 2, 0.9, rng=1)
RUNS = cb.worlds.demonstrate(WORLD, 20, 10, "soft").demos
WEIGHTS = 1.0 + np.arange(20) % 3
CLUSTERS = np.arange(20) ** 2 % 11


def estimated(demos):
    return cb.estimate(demos, 0.9, states=range(5), unseen="open")


def test_a_cluster_is_never_on_both_sides():
    problem = WORLD.replace(demos=cb.Demonstrations(RUNS, weights=WEIGHTS, clusters=CLUSTERS))
    folds = splits.cross_validation(problem, 3, 0)
    assert sum(split.testing for split in folds).tolist() == WEIGHTS.tolist()
    most = int(WEIGHTS.sum()) - splits.held_out_count(problem, 0.3)
    few = [splits.hold_out(problem, 0.3, seed, most) for seed in range(5)]
    assert [split.training.sum() for split in few] == [most] * 5
    for split in (*folds, *few, splits.hold_out(problem, 0.3, 0)):
        held = set(CLUSTERS[split.testing > 0])
        assert len(held) == 2 and held.isdisjoint(CLUSTERS[split.training > 0])
    with pytest.raises(cb.InputError, match="only 6 clusters"):
        splits.cross_validation(problem, 7, 0)


def test_the_training_model_is_the_estimate_from_the_training_copies():
    problem = estimated(RUNS.replace(weights=WEIGHTS))
    split = splits.hold_out(problem, 0.4, 0, 15)
    expected = estimated(splits.reweighted(RUNS, split.training))
    assert dense(in_training_model(problem, split).mdp) == pytest.approx(dense(expected.mdp))
    for build in (lambda p: p.with_horizon(10), lambda p: cb.stack({"a": p})):
        found = in_training_model(build(problem), split)
        assert dense(found.mdp) == pytest.approx(dense(build(expected).mdp))


def test_other_data_under_the_same_names_leave_the_model_alone():
    problem = cb.worlds.demonstrate(estimated(RUNS).replace(reward=WORLD.reward), 20, 10, rng=5)
    assert in_training_model(problem, splits.hold_out(problem, 0.5, 0)).mdp is problem.mdp

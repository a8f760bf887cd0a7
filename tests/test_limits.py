"""Input past a limit of docs/limits.md is refused before its memory is spent."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import cvxbirl as cb
from cvxbirl.numerics.symmetric import BLOCK, row_blocks

LITTLE = 50e6  # bytes


def ring(states, **options):
    """The first action stays, and the second moves on."""
    successors = (np.arange(states)[:, None] + np.arange(2)).ravel() % states
    return cb.MDP(sp.eye_array(states, format="csr")[successors], 0.9, **options)


def walks(states, features=None, steps=5):
    mdp = ring(states)
    return cb.Problem(mdp, cb.sample(mdp, mdp.uniform_policy, 2, steps), features)


def staying(states, features=None):
    return cb.RewardSet(ring(states), np.zeros(states, int), features)


PAST_A_LIMIT = {
    "sparse pairs": lambda: cb.MDP(sp.coo_array((10**10, 10**5)), 0.9),
    "dense pairs": lambda: cb.MDP(np.broadcast_to(0.0, (20_001, 10_001, 20_001)), 0.9),
    "a world": lambda: cb.worlds.gridworld(100_000),
    "ages": lambda: cb.worlds.machine_replacement(10**9),
    "links": lambda: cb.worlds.road_network(10**9),
    "features": lambda: cb.Problem(ring(5), None, sp.coo_array((5, 10**9))),
    "a sample": lambda: cb.sample(ring(5), np.zeros(5, int), 10**9, 10),
    "an end never reached": lambda: cb.sample(ring(5, terminal=[4]), np.zeros(5, int), 10, 10**9),
    "a horizon": lambda: walks(5).with_horizon(10**9),
    "a long history": lambda: walks(5).with_history(101),
    "a branching history": lambda: walks(5).with_history(60),
    "an exact solve": lambda: cb.certify(ring(5), np.zeros(5), np.zeros(5, int), budget=10**6),
    "ranges": lambda: staying(2001).ranges(),
    "relative ranges": lambda: staying(5, np.arange(50_000.0).reshape(5, -1)).relative_ranges(),
    "hidden types": lambda: cb.fit_mixture(walks(300)),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_in_little_memory(name):
    assert all(getattr(cb, public) for public in cb.__all__)  # imports are not counted
    tracemalloc.start()
    try:
        with pytest.raises(cb.InputError, match="limit"):
            PAST_A_LIMIT[name]()
        assert tracemalloc.get_traced_memory()[1] < LITTLE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("method", ["ng-russell", "max-margin", "mwal", "mmp", "causal-maxent"])
def test_far_more_features_than_pairs_take_no_matrix_of_weights_by_weights(method):
    features = np.random.default_rng(0).normal(size=(5, 2, 5000))
    cb.fit(walks(5, features[..., :20]), method)  # imports are not counted
    tracemalloc.start()
    try:
        cb.fit(walks(5, features), method)
        assert tracemalloc.get_traced_memory()[1] < LITTLE
    finally:
        tracemalloc.stop()


def test_a_far_horizon_is_no_reason_to_refuse_trajectories_that_end():
    demos = cb.sample(ring(5, initial=np.eye(5)[0], terminal=[4]), np.ones(5, int), 3, 10**18)
    assert demos.state.tolist() == [0, 1, 2, 3] * 3


def test_dense_input_is_not_changed_or_shared():
    transitions, features = np.full((2, 1, 2), 0.5), np.ones((2, 1))
    problem = cb.Problem(cb.MDP(transitions, 0.9, terminal=[1]), None, features)
    assert (transitions == 0.5).all()
    transitions[:], features[:] = 0, 0
    assert problem.mdp.given.sum() == 1
    assert problem.features.given.sum() == 2


def test_blocks_of_states_stay_small_with_many_actions_and_weights():
    blocks = row_blocks(1000, width=200, depth=1000)
    assert max(block.stop - block.start for block in blocks) * 1000 * 200 <= BLOCK
    assert np.concatenate([np.arange(1000)[block] for block in blocks]).tolist() == [*range(1000)]

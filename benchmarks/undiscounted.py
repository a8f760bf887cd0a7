"""Planning at discount 1 on models of several shapes, with and without going block by block.

Run `python benchmarks/undiscounted.py`. Each time is the least of three, in CPU seconds, on a model
that has not been planned before. The last column shows what an attempt costs where it gives up.
"""

import time
from unittest import mock

import numpy as np
import scipy.sparse as sp

import cvxbirl as cb
from cvxbirl.planning import hard

RUNS = 3


def with_end(mdp):
    """The model at discount 1, where the last state ends the episode."""
    return mdp.replace(discount=1, terminal=[mdp.n_states - 1], initial=None)


def retries(size=30_000, actions=3):
    """Steps forward, of which one in fifty may be a few steps back instead."""
    rng = np.random.default_rng(0)
    pairs = np.repeat(np.arange(size * actions), 2)
    jumps = rng.integers(1, 20, len(pairs))
    jumps[1::2] *= rng.choice([1, -1], size * actions, p=[0.98, 0.02])
    successors = (pairs // actions + jumps).clip(0, size - 1)
    moves = sp.csr_array((np.ones(len(pairs)), (pairs, successors)))
    return cb.MDP(moves, 1, terminal=[size - 1], counts=True)


SHAPES = {
    "steps with retries": retries,
    "roads": lambda: cb.worlds.road_network(10_000, 1).mdp,
    "horizon": lambda: cb.worlds.gridworld(20).with_horizon(100, discount=1).mdp,
    "slippery grid": lambda: with_end(cb.worlds.gridworld(100).mdp),
    "random": lambda: with_end(cb.worlds.random_model(10_000).mdp),
}


def seconds(mdp, reward):
    times = []
    for _ in range(RUNS):
        fresh = mdp.replace()
        start = time.process_time()
        cb.plan(fresh, reward)
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    print("| Model | States | Whole, s | By blocks, s | Ratio |\n|---|---|---|---|---|")
    for name, build in SHAPES.items():
        mdp = build()
        reward = -np.random.default_rng(0).uniform(1, 2, mdp.shape)
        by_blocks = seconds(mdp, reward)
        with mock.patch.object(hard, "solve_by_blocks", return_value=None):
            whole = seconds(mdp, reward)
        cells = f"{whole:.3f} | {by_blocks:.3f} | {by_blocks / whole:.2f}"
        print(f"| {name} | {mdp.n_states:,} | {cells} |", flush=True)

"""Clocks and yardsticks that the benchmarks share."""

import resource
import sys
import time

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu


def timed(work, repeats=1):
    """The least time of the repeats, and the last result."""
    times = []
    for _ in range(repeats):
        begin = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - begin)
    return min(times), result


def peak_gigabytes():
    """Of the whole process, imports and the model's construction included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )


def unit(mdp, policy):
    """Seconds for one sparse LU factorisation and solve of I - γT^π.

    Symmetric mode without pivoting is the fastest setting, so this is the strictest unit.
    """
    chain = mdp.transitions[np.arange(mdp.n_states) * mdp.n_actions + policy]
    matrix = (sp.eye_array(mdp.n_states) - mdp.discount * chain).tocsc()
    settings = {
        "permc_spec": "MMD_AT_PLUS_A",
        "diag_pivot_thresh": 0,
        "options": {"SymmetricMode": True},
    }
    repeats = 1 if mdp.n_states > 500_000 else 5
    return timed(lambda: splu(matrix, **settings).solve(np.ones(mdp.n_states)), repeats)[0]

"""Runs in a peer's own environment: python peer.py NAME MODEL.npz. Prints one JSON object."""

import json
import sys

import numpy as np
import scipy.sparse as sp
from measure import timed


def quantecon(data, transitions):
    """The fastest k of modified policy iteration. Its error is at most epsilon / 2."""
    from quantecon.markov import DiscreteDP

    pairs = np.indices(data["reward"].shape).reshape(2, -1)
    model = DiscreteDP(data["reward"].ravel(), transitions, float(data["discount"]), *pairs)
    model.solve("mpi", max_iter=2)  # compile

    def run(k, repeats=1):
        return timed(lambda: model.solve("mpi", epsilon=2e-8, k=k, max_iter=10**6), repeats)

    finalists = sorted((5, 10, 20, 50, 100, 200), key=lambda k: run(k)[0])[:2]
    runs = {k: run(k, 3) for k in finalists}
    best = min(runs, key=lambda k: runs[k][0])
    return {"seconds": runs[best][0], "setting": f"k = {best}", "answer": runs[best][1].v.tolist()}


def econirl(data, transitions):
    """The second of two identical fits, less whatever it still spends compiling."""
    import jax
    import jax.numpy as jnp
    from econirl.core.types import DDCProblem, Panel, Trajectory
    from econirl.estimation.nfxp import NFXPEstimator
    from econirl.preferences.linear import LinearUtility

    n_states, n_actions = data["reward"].shape
    dense = transitions.toarray().reshape(n_states, n_actions, n_states).transpose(1, 0, 2)
    panel = Panel([Trajectory(*map(jnp.array, columns)) for columns in data["steps"]])
    utility = LinearUtility(jnp.array(data["features"][..., 1:]))  # the constant is unidentified
    problem = DDCProblem(n_states, n_actions, float(data["discount"]))
    compiling = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * ("/compile/" in event))
    )
    for _ in range(2):
        compiling.clear()
        estimator = NFXPEstimator(compute_hessian=False)
        seconds, result = timed(
            lambda e=estimator: e.estimate(panel, utility, problem, jnp.array(dense))
        )
    weights = [0, *np.asarray(result.parameters).tolist()]
    return {"seconds": seconds - sum(compiling), "setting": "NFXP", "answer": weights}


if __name__ == "__main__":
    stored = np.load(sys.argv[2])
    matrix = sp.csr_array((stored["data"], stored["indices"], stored["indptr"]))
    print(json.dumps({"quantecon": quantecon, "econirl": econirl}[sys.argv[1]](stored, matrix)))

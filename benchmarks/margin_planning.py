"""`mmp` on a city's road network, beside `causal-maxent`. Run: python benchmarks/margin_planning.py

Times are processor seconds, after a small fit that loads the libraries. Memory is the peak of the
whole process so far.
"""

import resource
import sys
import time

import numpy as np
from route_shapes import network, trips_on

import cvxbirl as cb

LINKS, GOALS, TRIPS = 5_000, 300, 1_200
WARM_UP = 2_000, 5, 20  # large enough to load the compiled loops
BYTES_A_UNIT = 1 if sys.platform == "darwin" else 1024  # of ru_maxrss
TRUTH = np.array([1.5, 1.0, 0.7, 3.0])  # the weights of `worlds.road_network`


def timed_fit(problem, method):
    start = time.process_time()
    fit = cb.fit(problem, method)
    return time.process_time() - start, fit


def main():
    for method in ("causal-maxent", "mmp"):
        cb.fit(trips_on(network(*WARM_UP[:2]), WARM_UP[2]), method)
    print("expert   causal-maxent, s   mmp, s   ratio   cosine   peak GB")
    for expert in ("soft", "optimal"):
        problem = trips_on(network(LINKS, GOALS), TRIPS, expert=expert)
        assert np.allclose(problem.features.reward(TRUTH), problem.reward)
        unit, _ = timed_fit(problem, "causal-maxent")
        seconds, fit = timed_fit(problem, "mmp")
        cosine = fit.weights @ TRUTH / np.linalg.norm(fit.weights) / np.linalg.norm(TRUTH)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * BYTES_A_UNIT / 1e9
        ratio = seconds / unit
        print(f"{expert:8} {unit:16.2f} {seconds:8.2f} {ratio:7.1f} {cosine:8.3f} {peak:9.2f}")


if __name__ == "__main__":
    main()

"""Whether posterior draws are calibrated: python benchmarks/calibration.py [PROBLEMS]

Simulation-based calibration (Talts and others 2018): draw weights from the prior, simulate an
expert, and sample the posterior. The true value of any figure then has a uniform rank among the
draws. Cells are Kolmogorov-Smirnov p-values for that; a small one shows a fault.
"""

import sys
from pathlib import Path

from rows import table
from scipy.stats import kstest

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))  # for its independent planner

from posteriors import calibration

FIGURES = "weight 1", "weight 2", "weight 3", "log-likelihood", "regret"


def line(method, problems):
    ranks, held = calibration(method, range(problems))
    tests = {name: f"{kstest(own, 'uniform').pvalue:.2f}" for name, own in zip(FIGURES, ranks.T)}
    return tests | {"95% regret bound held": f"{held.sum()} of {problems}"}


if __name__ == "__main__":
    problems = int(sys.argv[1]) if sys.argv[1:] else 200
    methods = "boltzmann", "causal-maxent"
    print(table("calibration", {f"`{method}`": line(method, problems) for method in methods}))

"""Regret against the amount of data, on all cores. Run it again to resume. Needs the plot extra."""

import cvxbirl as cb

study = {
    "worlds": [{"name": "gridworld", "size": 6}, {"name": "random", "states": 30}],
    "methods": ["ng-russell", "max-margin", "causal-maxent"],
    "trajectories": [3, 10, 30],
    "horizon": 20,
    "noise": 0.1,
    "seeds": 4,
}
results = cb.sweep(study, "sweep")
print(results.pivot_table("regret", ["world", "method"], "trajectories").round(3))
cb.plots.regret(results).savefig("sweep/regret.png")

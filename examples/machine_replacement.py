"""Costs with standard errors, and a what-if: python machine_replacement.py [PROBLEM_FOLDER]

A folder needs the action "replace" and the feature "replacement_cost", as the bus data has.
"""

import sys

import cvxbirl as cb

if len(sys.argv) > 1:
    problem = cb.load(sys.argv[1])
else:
    problem = cb.worlds.demonstrate(cb.worlds.machine_replacement(), 100, 100, expert="soft")

fit = cb.fit(problem, "causal-maxent")
print(fit)

replace = problem.mdp.actions.index("replace")
price = problem.feature_names.index("replacement_cost")


def subsidy(weights):
    """Replacements in 1000 periods, now and at half the price, and the gain in welfare."""
    halved = weights.copy()
    halved[price] /= 2
    now, then = fit.forecast(weights=weights), fit.forecast(weights=halved)
    rates = [1000 * forecast.stationary[:, replace].sum() for forecast in (now, then)]
    return *rates, then.welfare - now.welfare


lines = "now: {} replacements in 1000 periods", "subsidised: {} replacements", "worth {}"
for line, value, low, high in zip(lines, subsidy(fit.weights), *fit.interval(subsidy)):
    print(line.format(f"{value:.1f}"), f"(95% from {low:.1f} to {high:.1f})")

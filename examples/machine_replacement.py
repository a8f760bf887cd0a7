"""Costs with standard errors, and a what-if: python machine_replacement.py [PROBLEM_FOLDER]

A folder needs the action "replace" and the feature "replacement_cost", as the bus data has.
"""

import sys

import cvxbirl as cb

if len(sys.argv) > 1:
    problem = cb.load(sys.argv[1])
else:
    problem = cb.worlds.demonstrate(cb.worlds.machine_replacement(), 100, 100, expert="soft")

fit = cb.fit(problem, "causal-maxent", errors="clustered")
print(fit)

# What if a subsidy halved the price of a replacement?
mdp, names = problem.mdp, problem.feature_names
features = problem.features.given.toarray()
features[:, names.index("replacement_cost")] /= 2
subsidised = cb.Problem(mdp, None, features.reshape(*mdp.shape, -1), names)

for label, policy in (("now", fit.policy), ("subsidised", fit.predict(subsidised))):
    fleet = cb.sample(mdp, policy, count=200, horizon=1000)
    rate = (fleet.action == mdp.actions.index("replace")).mean()
    print(f"{label}: {1000 * rate:.1f} replacements in 1000 periods")

"""Table 1 of Choi and Kim (2011), side by side: five methods, each a likelihood times a prior."""

import cvxbirl as cb

likelihoods, priors = cb.likelihoods, cb.priors
table_1 = {
    "N&R": likelihoods.ValueGap() * priors.Simplex(),
    "MMP": likelihoods.ValueGap() * priors.RewardNorm(),
    "MWAL": likelihoods.WorstFeatureGap() * priors.Simplex(),
    "policy matching": likelihoods.PolicyMismatch() * priors.Flat(),
    "MaxEnt": likelihoods.TrajectoryMaxEnt() * priors.Flat(),
}
repaired = {"ng-russell": "ng-russell", "max-margin": "max-margin"}

problem = cb.worlds.demonstrate(cb.worlds.gridworld(rng=1), count=200, horizon=100)
table = cb.compare(problem, table_1 | repaired)
print(table[["regret", "agreement", "guarantee", "degenerate"]].round(3))

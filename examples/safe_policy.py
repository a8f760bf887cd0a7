"""Learn from a few demonstrations, see where the reward is uncertain, and stay out of there.

A robot drives from S to its dock D. It was only shown trips in the east of the yard, where there
is grass (g). They say little of what it costs to drive through the water (w) in the west.
"""

import numpy as np

import cvxbirl as cb

PLAN = """
    .........
    .w.......
    .w....gg.
    .w.....g.
    Sw......D
"""
YARD = np.array([list(row) for row in PLAN.split()])
MOVES = {"^": (-1, 0), ">": (0, 1), "v": (1, 0), "<": (0, -1)}

cells, (rows, columns) = YARD.ravel(), np.indices(YARD.shape).reshape(2, -1)
transitions = np.zeros((len(cells), len(MOVES), len(cells)))
for action, (down, right) in enumerate(MOVES.values()):
    to = np.ravel_multi_index((rows + down, columns + right), YARD.shape, mode="clip")
    transitions[np.arange(len(cells)), action, to] = 1
mdp = cb.MDP(transitions, 0.95, initial=1.0 * (cells == "S"), terminal=cells == "D")
features = np.column_stack([cells != "D", cells == "g", cells == "w"])

# Eight trips of a driver who minds every step a little, and grass a lot.
east = mdp.replace(initial=(columns == 5) / len(YARD))
driver = cb.plan(east, features @ [-0.5, -2, -4]).policy
demos = cb.sample(east, 0.9 * np.eye(4)[driver] + 0.1 / 4, count=8, horizon=20)
problem = cb.Problem(mdp, demos, features, ["step", "grass", "water"])

prior = cb.priors.Gaussian(3) * cb.priors.Fixed({"step": -0.5})  # the cost of a step is known
method = cb.likelihoods.Boltzmann(beta=4) * prior
draws = cb.sample_posterior(problem, method, draws=250, chains=2)
print(draws)

for name, mean_share in (("best on average", 1), ("safe", 0)):
    policy = cb.robust_policy(mdp, draws, level=0.95, mean_share=mean_share).policy
    visits = cb.occupancy(mdp, policy).sum(axis=1)
    print(
        f"\n{name}: {visits[cells == 'w'].sum():.2f} steps in water; with probability 95%, "
        f"a regret of at most {draws.regret_bound(policy):.2f}"
    )
    picture = np.where(visits > 0.1, np.array(list(MOVES))[policy.argmax(axis=1)], cells)
    print(*(" ".join(row) for row in picture.reshape(YARD.shape)), sep="\n")

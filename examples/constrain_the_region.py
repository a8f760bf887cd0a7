"""Add your own constraints and objective to a policy's optimality region, in cvxpy."""

import cvxpy as cp
import numpy as np

import cvxbirl as cb

world = cb.worlds.gridworld(size=6)
policy = cb.plan(world.mdp, world.reward).policy

# The sparsest reward, near enough, under which the policy wins every decision by 0.01.
reward = cp.Variable(world.mdp.n_states)
region = cb.optimality_region(world.mdp, policy, reward, margin=0.01)
knowledge = [reward[0] == 0, reward >= -1]
cp.Problem(cp.Minimize(cp.norm1(reward)), region + knowledge).solve()

print(np.round(reward.value, 2).reshape(6, 6) + 0)
print(cb.certify(world.mdp, reward.value, policy))

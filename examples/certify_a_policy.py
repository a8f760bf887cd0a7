"""Prove one policy optimal, and refute another."""

import cvxbirl as cb

# A machine is "good" or "worn". Running it pays; a repair costs, and makes it good again.
transitions = [
    [[0.8, 0.2], [1.0, 0.0]],  # good: run, repair
    [[0.0, 1.0], [1.0, 0.0]],  # worn: run, repair
]
mdp = cb.MDP(transitions, 0.9, states=["good", "worn"], actions=["run", "repair"])
reward = [[10, -5], [4, -5]]

print(cb.certify(mdp, reward, policy=[0, 1]))  # repair when worn
print(cb.certify(mdp, reward, policy=[0, 0]))  # never repair

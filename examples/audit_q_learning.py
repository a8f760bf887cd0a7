"""Audit a policy that Q-learning found on FrozenLake, and save the proof. Needs the gym extra."""

import gymnasium
import numpy as np

import cvxbirl as cb

env, discount, rng = gymnasium.make("FrozenLake-v1"), 0.99, np.random.default_rng(0)
exploration, step_size = 0.3, 0.1
q = np.zeros((16, 4))
for episode in range(2000):
    state, _ = env.reset(seed=episode)
    over = False
    while not over:
        explore = rng.random() < exploration or not q[state].any()
        action = int(rng.integers(4) if explore else q[state].argmax())
        after, paid, ended, cut, _ = env.step(action)
        target = paid if ended else paid + discount * q[after].max()
        q[state, action] += step_size * (target - q[state, action])
        state, over = after, ended or cut

mdp, reward = cb.from_gymnasium(env, discount)
certificate = cb.certify(mdp, reward, q, from_initial=True)  # the table's greedy policy
print(certificate)
certificate.save("frozen_lake.json")
print("Checked again from the file:", cb.verify("frozen_lake.json").verdict)

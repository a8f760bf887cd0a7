"""Audit a policy that Q-learning found on FrozenLake, and save the proof. Needs the gym extra."""

import gymnasium
import numpy as np

import cvxbirl as cb

env, discount, rng = gymnasium.make("FrozenLake-v1"), 0.99, np.random.default_rng(0)
q = np.zeros((16, 4))
for episode in range(2000):
    state, _ = env.reset(seed=episode)
    over = False
    while not over:
        explore = rng.random() < 0.3 or not q[state].any()
        action = int(rng.integers(4) if explore else q[state].argmax())
        after, paid, ended, cut, _ = env.step(action)
        q[state, action] += 0.1 * (
            paid + discount * q[after].max() * (not ended) - q[state, action]
        )
        state, over = after, ended or cut

mdp, reward = cb.from_gymnasium(env, discount)
policy = np.append(q.argmax(axis=1), 0)  # the model has one more state, "end"
certificate = cb.certify(mdp, reward, policy, from_initial=True)
print(certificate)
certificate.save("frozen_lake.json")
print("Checked again from the file:", cb.verify("frozen_lake.json").verdict)

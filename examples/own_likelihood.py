"""A new likelihood, from Q* and its gradient: an expert who sometimes acts blindly."""

import numpy as np
from scipy.special import softmax

import cvxbirl as cb


class Trembling(cb.likelihoods.QLikelihood):
    """A softmax of Q*, except that one decision in five is uniformly random."""

    def log_likelihood(self, q, counts):
        intent = softmax(q, axis=1)
        policy = 0.8 * intent + 0.2 / q.shape[1]
        meant = counts * 0.8 * intent / policy
        gradient = meant - intent * meant.sum(axis=1, keepdims=True)
        return np.sum(counts * np.log(policy)), gradient


problem = cb.worlds.demonstrate(cb.worlds.gridworld(), count=100, horizon=30, noise=0.2)
posterior = Trembling() * cb.priors.Gaussian(sigma=10)
print(cb.compare(problem, {"trembling": posterior, "boltzmann": "boltzmann"})[["regret"]].round(3))

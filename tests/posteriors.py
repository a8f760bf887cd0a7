"""Posteriors worked out without the package: dense value iteration, on a grid of weights."""

import numpy as np
from oracles import dense, random_mdp
from scipy.special import logsumexp

import cvxbirl as cb


def q_values(mdp, rewards, soft, sweeps=60):
    """(n, S, A), for (n, S, A) rewards."""
    moves, values = dense(mdp), np.zeros((len(rewards), mdp.n_states))
    for _ in range(sweeps):
        q = rewards + mdp.discount * np.tensordot(values, moves, (1, 2))
        values = q.max(axis=2)
        if soft:
            values = values + np.log(np.exp(q - values[..., None]).sum(axis=2))
    return q


def log_policies(mdp, rewards, soft):
    q = q_values(mdp, rewards, soft)
    return q - logsumexp(q, axis=2, keepdims=True)


def rewards_of(problem, weights):
    return (weights @ problem.features.matrix.toarray().T).reshape(-1, *problem.mdp.shape)


def small_problem(seed, soft, size=2, count=4):
    """A problem with a few decisions, and its true weights, which are drawn from Gaussian(1)."""
    rng = np.random.default_rng(seed)
    mdp = random_mdp(rng, states=4, actions=2, discount=0.7, gaps=False)
    features, truth = rng.standard_normal((4, 2, size)), rng.standard_normal(size)
    policy = np.exp(log_policies(mdp, (features @ truth)[None], soft)[0])
    return cb.Problem(mdp, cb.sample(mdp, policy, count, 5, rng=rng), features), truth


def midpoints(low, high, count=60):
    """The centres of count x count cells that fill a rectangle."""
    axes = [a + (b - a) * (np.arange(count) + 0.5) / count for a, b in zip(low, high)]
    return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))


def assert_agrees(draws, points, log_density):
    """Means and spreads are within four Monte Carlo errors of the quadrature's."""
    mass = np.exp(log_density - logsumexp(log_density))
    mean = mass @ points
    spread = np.sqrt(mass @ (points - mean) ** 2)
    effective = np.minimum(draws.ess, len(draws.weights) / 2)
    error = 4 * spread / np.sqrt(effective) + 1e-9
    assert (np.abs(draws.weights.mean(axis=0) - mean) <= error).all()
    assert (np.abs(draws.weights.std(axis=0) - spread) <= error).all()


def calibration(method, seeds, size=3):
    """Simulation-based calibration: for each seed, the truth's ranks among the draws as shares.

    The columns are each weight, the log-likelihood, and the regret of the uniform policy. Also
    returned: whether the 95% bound on that regret held.
    """
    soft, ranks, held = method == "causal-maxent", [], []
    for seed in seeds:
        problem, truth = small_problem(seed, soft, size)
        prior, mdp = cb.priors.Gaussian(1), problem.mdp
        draws = cb.sample_posterior(problem, method, 100, 1, seed, prior=prior, workers=1)
        weights = np.vstack([truth, draws.weights])
        rewards = rewards_of(problem, weights)
        fits = np.tensordot(log_policies(mdp, rewards, soft), problem.counts)
        chain = np.eye(mdp.n_states) - mdp.discount * dense(mdp).mean(axis=1)
        earned = rewards.mean(axis=2) @ np.linalg.solve(chain.T, mdp.start)
        regrets = q_values(mdp, rewards, False).max(axis=2) @ mdp.start - earned
        figures = np.column_stack([weights, fits, regrets])
        ranks.append(((figures[1:] < figures[0]).sum(axis=0) + 0.5) / len(weights))
        held.append(regrets[0] <= draws.regret_bound(mdp.uniform_policy))
    return np.array(ranks), np.array(held)

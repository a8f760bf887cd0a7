"""From a reward to a forecast, by the same rules for every method.

Methods scale their rewards differently, and some assume a flawless expert, so a reward says
little about how sure the expert is. Each reward therefore gets the noisy agent that best predicts
the training decisions:

    π = (1 - ε) intent + ε uniform,

where the intent is softmax(βQ*), or soft-optimal behaviour for the reward βR. The form, the
inverse temperature β and the rate of random actions ε are all fitted by maximum likelihood.
Everything is worked out from the advantages Q* - V*, so neither scale nor shaping counts.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar

from cvxbirl.agents.optimal import fit_random_rate
from cvxbirl.agents.route_choice import RouteChoice
from cvxbirl.agents.soft import Soft
from cvxbirl.errors import SolverError, UnboundedError
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import pooled
from cvxbirl.numerics.arrays import NONE, Array
from cvxbirl.planning.soft import soft_plan, softmax

# Values of log β to try first, from the coldest, in units of a typical action's disadvantage.
GRID_STEP = 1.5
BOLTZMANN_GRID = np.arange(18, -6.1, -GRID_STEP)
SOFT_GRID = np.arange(7.5, -4.6, -GRID_STEP)  # each costs a plan; any colder, the two forms agree
LOG_BETA_TOLERANCE = 0.01  # where the search for log β stops; it moves a score by about 1e-5
# How many decisions an even choice among twins counts for; the last leaves it even.
EVEN_CHOICE_WEIGHTS = (1e9, 64, 16, 4, 1)


@dataclass(frozen=True)
class NoisyAgent:
    """The agent in the module's docstring. `soft` picks the soft-optimal intent."""

    soft: bool
    beta: float
    random_rate: float
    loss: float  # minus the mean log-probability of the training decisions

    def policy(self, mdp: MDP, advantages: Array) -> Array:
        """Its (S, A) action probabilities, for a reward with these advantages."""
        if self.soft:
            intent, _ = _soft(mdp, self.beta * advantages, np.zeros(mdp.n_states))
        else:
            intent = _boltzmann(self.beta * advantages, mdp.available | mdp.ends[:, None])
        return with_random_actions(mdp, intent * mdp.available, self.random_rate)


def calibrate(mdp: MDP, advantages: Array, counts: Array) -> list[NoisyAgent]:
    """The best agent of each form, the better first. Soft values may be infinite at every β."""
    visited = counts.any(axis=1)
    seen = advantages[visited]
    available = mdp.available[visited]
    taken = counts[visited] > 0
    losses = -seen[seen < 0] if (seen < 0).any() else -advantages[advantages < 0]
    unit = float(np.median(losses)) if len(losses) else 1.0
    uniform = mdp.uniform_policy[visited][taken]
    decisions = counts[visited][taken]
    values = np.zeros(mdp.n_states)

    def agent(soft: bool, log_beta: float) -> NoisyAgent:
        nonlocal values
        beta = np.exp(log_beta) / unit
        if soft:
            policy, values = _soft(mdp, beta * advantages, values)
            intent = policy[visited]
        else:
            intent = _boltzmann(beta * seen, available)
        return NoisyAgent(soft, beta, *fit_random_rate(intent[taken], uniform, decisions))

    found = [
        *_search(lambda log_beta: agent(False, log_beta), BOLTZMANN_GRID),
        *_search(lambda log_beta: agent(True, log_beta), SOFT_GRID),
    ]
    return sorted(found, key=lambda best: best.loss)


def with_random_actions(mdp: MDP, intent: Array, rate: float) -> Array:
    """(1 - ε) intent + ε uniform, where ε is the rate."""
    return (1 - rate) * intent + rate * mdp.uniform_policy


def with_habits(policy: Array, twins: Array, counts: Array) -> Array:
    """Share each group of twins' probability as the training decisions do.

    Twins have the same outcomes and reward, like two walls in a corner, so no reward can say
    which the expert takes. The shares are shrunk toward even ones, as far as that predicts
    left-out decisions better.
    """
    sizes = pooled(np.ones(policy.shape), twins)
    totals = pooled(counts, twins)
    chosen = (counts > 0) & (sizes > 1)
    if not chosen.any():
        return policy
    own = counts[chosen]
    group = totals[chosen]
    size = sizes[chosen]
    left_out = np.minimum(own, 1)
    even = max(
        EVEN_CHOICE_WEIGHTS,
        key=lambda even: own @ np.log((own - left_out + even / size) / (group - left_out + even)),
    )
    return pooled(policy, twins) * (counts + even / sizes) / (totals + even)


def _soft(mdp: MDP, reward: Array, guess: Array) -> tuple[Array, Array]:
    """The soft-optimal policy and values. Route choice takes one linear solve, and no guess."""
    if RouteChoice.suits(mdp):
        (behaviour,) = Soft().bound_for(mdp, reward, [NONE])
        return behaviour.policy, behaviour.values
    plan = soft_plan(mdp, reward, guess)
    return plan.policy, plan.values


def _boltzmann(q: Array, available: Array) -> Array:
    return softmax(np.where(available, q, -np.inf))[0]


def _search(agent_at: Callable[[float], NoisyAgent], grid: Array) -> list[NoisyAgent]:
    """The best agent on a grid of log β, refined between its neighbours. None if all diverge."""
    tried: dict[float, NoisyAgent] = {}

    def loss(log_beta: float) -> float:
        try:
            tried[log_beta] = agent_at(log_beta)
        except (UnboundedError, SolverError):
            return 1 + max((agent.loss for agent in tried.values()), default=0)
        return tried[log_beta].loss

    for log_beta in grid:
        loss(log_beta)
        if log_beta not in tried:  # values that diverge here do so at every higher temperature
            break
    if not tried:
        return []
    middle = min(tried, key=lambda log_beta: tried[log_beta].loss)
    bounds = middle - GRID_STEP, middle + GRID_STEP
    minimize_scalar(loss, bounds=bounds, options={"xatol": LOG_BETA_TOLERANCE})
    return [min(tried.values(), key=lambda agent: agent.loss)]

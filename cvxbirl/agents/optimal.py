"""Agents that plan as if they would never err, and so choose by Q*.

    Optimal    takes a best action
    Noisy      π = softmax(βQ*)
    Lapsing    π = (1 - ε) softmax(βQ*) + ε uniform
    Mixed      mixes best actions in given proportions

They share the planning, and differ in `_choose`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
from scipy.optimize import brentq

from cvxbirl import switches
from cvxbirl.agents.base import Agent, Behaviour
from cvxbirl.model.mdp import MDP
from cvxbirl.model.outliers import GAP
from cvxbirl.model.policies import one_hot
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.planning.gradients import Planner, Region, Valuation
from cvxbirl.planning.hard import optimise, q_values
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.soft import softmax

# Where actions truly tie, a convex solver's weights leave gaps between their Q-values. A gap below
# this share of the model's widest therefore counts as a tie.
SOLVER_NOISE = 1e-5


@dataclass(frozen=True)
class Optimal(Agent):
    """Takes a best action."""

    temperature: ClassVar[float] = 0  # of its values
    beta: float = 1  # from advantages to log-odds, which only a noisy agent has

    def act(self, mdp: MDP, reward: Array) -> Behaviour:
        values, actions, _ = optimise(mdp, reward)
        return self._choose(mdp, values, q_values(mdp, reward, values), actions)

    def valuation_at(
        self, planner: Planner, weights: Array, warm: Valuation | None = None
    ) -> Valuation:
        """V* and Q* at these weights, with their derivatives. `warm` is for weights nearby."""
        features = planner.features
        mdp = features.mdp
        reward = features.reward(weights)
        if not reward.any():
            # Every policy is optimal here. The uniform one favours no action's gradient.
            values = np.zeros(mdp.n_states)
            region = Region(features, mdp.uniform_policy)
        else:
            guess = None  # a small model is planned from the last policy alone
            if warm and mdp.n_states > switches.SMALL_MODEL:
                guess = warm.values_near(reward)
            values, region = planner(reward, guess)
        return Valuation(reward, values, q_values(mdp, reward, values), region)

    def behaviour(self, valuation: Valuation) -> Behaviour:
        """What `act` gives, from values that are already at hand."""
        mdp = valuation.region.features.mdp
        actions = valuation.policy.argmax(axis=1)
        if not valuation.reward.any():  # the uniform policy stood in for a plan
            return self.act(mdp, valuation.reward)
        return self._choose(mdp, valuation.values, valuation.q, actions)

    def _choose(self, mdp: MDP, values: Array, q: Array, best: Array) -> Behaviour:
        """The behaviour, given V*, Q* and (S,) best actions."""
        return Behaviour(values, q, one_hot(mdp, best), resolution(values, q, mdp.available))


def resolution(values: Array, q: Array, is_open: Array) -> float:
    """The gap in Q* below which two of the open actions count as tied."""
    widest = (values[:, None] - q)[is_open].max()
    return SOLVER_NOISE * max(widest, SOLVER_NOISE * np.abs(values).max())


@dataclass(frozen=True)
class Noisy(Optimal):
    """Takes a softmax of βQ*. It plans by V*, but its mistakes cost it some of that."""

    def worth(self, mdp: MDP, reward: Array, behaviour: Behaviour) -> Array:
        return Resolvent(mdp, behaviour.policy).values(reward)

    def _choose(self, mdp: MDP, values: Array, q: Array, best: Array) -> Behaviour:
        scaled = self.beta * q
        return Behaviour(values, scaled, softmax(scaled)[0] * mdp.available)


@dataclass(frozen=True, eq=False)
class Mixed(Optimal):
    """Mixes best actions as a game's solution says. No plan recovers that, so it is kept."""

    policies: Mapping[int, Array] = field(default_factory=dict)  # (S, A), by goal

    def bound_for(self, mdp: MDP, reward: Array, goals: Iterable[int]) -> Iterator[Behaviour]:
        goals = list(goals)
        for goal, planned in zip(goals, super().bound_for(mdp, reward, goals)):
            yield replace(planned, policy=self.policies.get(goal, planned.policy))

    def in_another_model(self) -> Agent:
        return Optimal()


@dataclass(frozen=True)
class Lapsing(Noisy):
    """Takes a softmax of βQ*, but now and then acts at random.

    Attributes:
        rate: ε, the chance of a random action.
        reach: in log-odds. Not even by chance does it take an action that loses more than this,
            such as a closed link priced at 9999.
    """

    rate: float = 0
    reach: float = np.inf

    @classmethod
    def fitted(cls, beta: float, q: Array, counts: Array) -> "Lapsing":
        """With the rate that best predicts the (n, A) counts of some states, given Q* there."""
        losses = _losses(beta * q)
        taken = counts > 0
        worse = losses[np.isfinite(losses) & (losses > 0)]
        reach = np.inf
        if len(worse):
            reach = GAP * max(losses[taken].max(), np.median(worse))
        intent = softmax(beta * q)[0]
        uniform = _uniform_within(losses, reach)
        rate, _ = fit_random_rate(intent[taken], uniform[taken], counts[taken])
        return cls(beta, rate, reach)

    @property
    def details(self) -> dict[str, float]:
        return {"random_actions": self.rate}

    def _choose(self, mdp: MDP, values: Array, q: Array, best: Array) -> Behaviour:
        intent = super()._choose(mdp, values, q, best)
        uniform = _uniform_within(_losses(intent.q), self.reach) * mdp.available
        return replace(intent, policy=(1 - self.rate) * intent.policy + self.rate * uniform)


def _losses(q: Array) -> Array:
    """How far each action is behind the best of its state; infinite if it is closed."""
    return q.max(axis=1, keepdims=True) - q


def _uniform_within(losses: Array, reach: float) -> Array:
    """The policy that is uniform over the open actions which lose at most `reach`."""
    return shares(1.0 * (np.isfinite(losses) & (losses <= reach)))


def fit_random_rate(intent: Array, uniform: Array, counts: Array) -> tuple[float, float]:
    """The ε that maximises Σ count log((1 - ε) intent + ε uniform) + log ε, and the mean loss.

    The last term stands for one more decision, taken at random, so that no action is ruled out.
    """

    def slope(rate: float) -> float:
        return counts @ ((uniform - intent) / (intent + rate * (uniform - intent))) + 1 / rate

    least = 1 / (counts.sum() + 2)  # the slope is positive here, whatever the intent
    rate = 1.0 if slope(1) >= 0 else brentq(slope, least, 1)
    return rate, float(-counts @ np.log(intent + rate * (uniform - intent)) / counts.sum())

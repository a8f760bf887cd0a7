"""What can be scored: a reward, a policy, or the demonstrated frequencies.

Each is an *entrant*. For a block of goals it gives the policy that it would act by, whose regret is
measured, and a forecast of the expert's actions, whose log-probability is.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import xlogy

from cvxbirl.agents.optimal import fit_random_rate
from cvxbirl.errors import SolverError, UnboundedError
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import twin_groups
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.results.goal_policies import Policies, policy_for_goal
from cvxbirl.studies import calibration
from cvxbirl.studies.blocks import GoalCopies

ADDED_COUNT = 0.5  # Jeffreys' prior, so that the frequencies rule nothing out


@dataclass(frozen=True, eq=False)
class Policy:
    """Marks what your own method returns to `compare` as a policy. A plain array is a reward.

    Args:
        probabilities: (S, A) probabilities or (S,) actions. With goals, it may be a dict of such
            arrays by goal, or a function from a goal's index (None for no goal) to one. Actions
            that a goal closes are dropped, and the others share their probability.
    """

    probabilities: Policies

    def on(self, block: GoalCopies, made_for: MDP | None = None) -> Array:
        """The probabilities for each of a block's goals, in the shape of its model.

        Args:
            made_for: the model to check them against, if it is not the block's own.
        """
        mdp = made_for or block.problem.mdp
        stranded = block.mdp.ends.reshape(len(block.goals), -1)
        tables = [
            policy_for_goal(mdp, self.probabilities, goal, own)
            for goal, own in zip(block.goals.tolist(), stranded)
        ]
        policy = shares(np.vstack(tables) * block.mdp.available)
        return np.where(policy.any(axis=1, keepdims=True), policy, block.mdp.uniform_policy)


@dataclass(frozen=True, eq=False)
class Prediction:
    """An entrant's behaviour in one block. All are in the shape of the block's model."""

    policy: Array  # how it would act, for regret
    forecast: Array  # of the expert's actions, after recalibration
    own_forecast: Array | None = None  # before it
    canonical: Array | None = None  # its reward, without shaping


class Entrant(Protocol):
    """Whatever takes a row of a comparison."""

    def respond(self, block: GoalCopies, forecast: bool) -> Prediction:
        """Blocks come in turn, and whatever is calibrated is so on the first."""


class RewardEntrant:
    """An (S, A) reward. It acts by its optimal policy."""

    def __init__(self, reward: Array) -> None:
        self.reward = reward
        self._agents: list[calibration.NoisyAgent] = []

    def respond(self, block: GoalCopies, forecast: bool) -> Prediction:
        solved = block.under(self.reward)
        policy = block.mdp.uniform_policy
        predicted = policy
        if solved.canonical.any():  # otherwise all actions tie, and a plan would follow rounding
            policy = solved.policy
            if forecast and (self._agents or block.counts.any()):
                predicted = self._forecast(block, solved.advantages)
        return Prediction(policy, predicted, None, solved.canonical)

    def _forecast(self, block: GoalCopies, advantages: Array) -> Array:
        self._agents = self._agents or calibration.calibrate(block.mdp, advantages, block.counts)
        try:
            policy = self._agents[0].policy(block.mdp, advantages)
        except (UnboundedError, SolverError):  # soft values can diverge for later goals only
            policy = self._agents[1].policy(block.mdp, advantages)
        return calibration.with_habits(policy, self._twins(block), block.counts)

    def _twins(self, block: GoalCopies) -> Array:
        """Groups of actions that neither this reward nor the features tell apart."""
        features = block.problem.features
        probe = features.reward(np.random.default_rng(0).random(len(features)) / features.sizes)
        marks = probe + self.reward / np.abs(self.reward).max()
        return twin_groups(block.mdp, block.for_each_goal(marks))


class PolicyEntrant:
    """A policy. Its forecast gets a fitted rate of random actions, and no other change."""

    def __init__(self, policy: Policy, made_for: MDP | None = None) -> None:
        self.policy = policy
        self._made_for = made_for
        self._random_rate: float | None = None

    def respond(self, block: GoalCopies, forecast: bool) -> Prediction:
        mdp = block.mdp
        policy = self.policy.on(block, self._made_for)
        taken = block.counts > 0
        if not forecast:
            return Prediction(policy, policy)
        if self._random_rate is None:
            self._random_rate, _ = fit_random_rate(
                policy[taken], mdp.uniform_policy[taken], block.counts[taken]
            )
        predicted = calibration.with_random_actions(mdp, policy, self._random_rate)
        return Prediction(policy, predicted, policy)


class PolicyAndReward:
    """A fit whose reward alone does not give its behaviour: `mwal`'s, or one at another discount.

    It forecasts by whichever of the two predicts the training decisions better.
    """

    def __init__(self, policy: Policy, reward: Array, acts_by_policy: bool) -> None:
        self._acts_by_policy = acts_by_policy
        self._entrants = PolicyEntrant(policy), RewardEntrant(reward)
        self._forecaster: int | None = None

    def respond(self, block: GoalCopies, forecast: bool) -> Prediction:
        by_policy, by_reward = (entrant.respond(block, forecast) for entrant in self._entrants)
        forecasts = by_policy.forecast, by_reward.forecast
        if self._forecaster is None:
            self._forecaster = int(np.argmax([xlogy(block.counts, p).sum() for p in forecasts]))
        acting = by_policy if self._acts_by_policy else by_reward
        return Prediction(acting.policy, forecasts[self._forecaster], None, by_reward.canonical)


class Frequencies:
    """How often each action was taken in training, in each state and for each goal."""

    def respond(self, block: GoalCopies, forecast: bool) -> Prediction:
        policy = self.policy(block.mdp, block.counts)
        return Prediction(policy, policy, policy)

    @staticmethod
    def policy(mdp: MDP, counts: Array) -> Array:
        return shares((counts + ADDED_COUNT) * mdp.available)


class RandomActions:
    """Each available action, with the same chance."""

    def respond(self, block: GoalCopies, forecast: bool) -> Prediction:
        policy = block.mdp.uniform_policy
        return Prediction(policy, policy, policy)

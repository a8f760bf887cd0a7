"""Transfer: what a method's answer is worth in another problem, which it has not seen.

A reward is carried by its weights wherever it has some, since they hold in any model with features
of the same names. Any other table, of rewards or of a policy, belongs to its states and actions,
and is carried only to a model with the same ones. The score is the regret there.
"""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, UnboundedError
from cvxbirl.model.endless import refuse_endless
from cvxbirl.model.features import Features
from cvxbirl.model.labels import listing
from cvxbirl.model.problem import Problem
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import Array
from cvxbirl.results.fit import Fit
from cvxbirl.results.weights import matching_order
from cvxbirl.studies.blocks import GoalCopies, blocks
from cvxbirl.studies.entrants import Entrant, Policy, PolicyEntrant, RewardEntrant
from cvxbirl.studies.splits import hold_out

# In exact arithmetic least squares takes a step for each weight. Rounding costs it a few more.
STEPS_PER_WEIGHT = 20


class Transfer:
    """Carries answers from `source` to `target`, and scores them by the target's known reward."""

    def __init__(self, source: Problem, target: Problem) -> None:
        if not isinstance(target, Problem):
            raise InputError(f"transfer takes a Problem, not {type(target).__name__}. See load.")
        if target.reward is None:
            raise InputError(
                "transfer: the other problem has no known reward to score by. Give it `reward`, "
                "or reward.csv in its folder."
            )
        if odd := sorted(set(source.feature_names) ^ set(target.feature_names)):
            raise InputError(
                "transfer: both problems need features of the same names, but only one has "
                f"{listing(odd)}."
            )
        refuse_endless(target.mdp, "transfer")
        self.source = source
        self.target = target
        self.truth = pair_reward(target.mdp, target.reward)
        self._has_same_labels = (
            source.mdp.states == target.mdp.states and source.mdp.actions == target.mdp.actions
        )

    def of_fit(self, fit: Fit) -> Entrant | None:
        """By its weights, unless a user's method fitted them to other features."""
        features = self.source.features
        if set(fit.feature_names) == set(features.names):
            weights = fit.weights[matching_order(fit.feature_names, features.names, "fit")]
            own = features.unfolded_reward(weights)
            if own.shape == fit.unfolded_reward.shape and _is_same(own, fit.unfolded_reward):
                return self.of_weights(weights)
        return self.of_reward(fit.unfolded_reward)

    def of_weights(self, weights: Array, names: Sequence[str] | None = None) -> Entrant:
        """(K,) weights, in the order of `names`; by default that of the source's features."""
        order = matching_order(names or self.source.feature_names, self.target.feature_names, "fit")
        return RewardEntrant(self.target.features.reward(weights[order]))

    def of_reward(self, reward: object) -> Entrant | None:
        """A reward in any form. None if it has no weights, and the target has other states."""
        weights = weights_of(self.source.features, pair_reward(self.source.mdp, reward))
        if weights is not None:
            return self.of_weights(weights)
        if self._has_same_labels:
            return RewardEntrant(pair_reward(self.target.mdp, reward))
        return None

    def of_policy(self, policy: Policy) -> Entrant | None:
        """None if the target has other states, or trips that the policy was not made for."""
        if not self._has_same_labels:
            return None
        if not np.isin(self.target.copy_goals, self.source.copy_goals).all():
            return None
        return PolicyEntrant(policy, made_for=self.source.mdp)

    def regrets(self, entrants: Sequence[Entrant]) -> Array:
        """Each one's regret in the target, over the goals of the target's trajectories."""
        losses = np.zeros(len(entrants))
        random_loss = 0.0
        for block in blocks(self.target, hold_out(self.target, 0, 0)):
            random_loss += block.under(self.truth).random_loss
            losses += [self._loss(entrant, block) for entrant in entrants]
        return losses / random_loss if random_loss else np.full(len(entrants), np.nan)

    def _loss(self, entrant: Entrant, block: GoalCopies) -> float:
        try:
            policy = entrant.respond(block, forecast=False).policy
        except UnboundedError:  # the carried reward pays for a loop, so its agent would never end
            return np.inf
        return block.under(self.truth).loss(policy)


def weights_of(features: Features, reward: Array) -> Array | None:
    """The least scaled weights w with Φw equal to an (S, A) reward, or None if there are none."""
    size = np.abs(reward).max() or 1
    scaled = features.matrix @ sp.diags_array(1 / features.sizes)
    solution = sp.linalg.lsqr(
        scaled,
        reward.ravel() / size,
        atol=rounding.OF_A_BACKUP,
        btol=rounding.OF_A_BACKUP,
        conlim=0,
        iter_lim=STEPS_PER_WEIGHT * len(features),
    )[0]
    weights = solution * size / features.sizes
    return weights if _is_same(features.reward(weights), reward) else None


def _is_same(one: Array, other: Array) -> bool:
    return bool(np.abs(one - other).max() <= rounding.OF_AN_OPTIMUM * np.abs(other).max())

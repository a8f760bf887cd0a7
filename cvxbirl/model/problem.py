"""A model with what is known about the expert: the one input of every method.

The reward is linear in the weights, R = Φw, and the expert is known by demonstrations, a policy or
preferences. A richer model (a horizon, a history, goals, groups) is built as another `Problem`
with more states, so no method needs to know of it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl import switches
from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model import goals, history, horizon, outliers
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.environment import model_episodes
from cvxbirl.model.estimation import NOTES_ON_ESTIMATE, Estimation, share_estimates
from cvxbirl.model.features import Features, as_features
from cvxbirl.model.mdp import MDP
from cvxbirl.model.notes import Note, as_notes
from cvxbirl.model.policies import checked_policy
from cvxbirl.model.preferences import Preferences, as_preferences
from cvxbirl.model.rewards import checked_reward
from cvxbirl.model.sizes import MAX_BYTES, TO_FIT, Size
from cvxbirl.numerics.arrays import NONE, Array, frozen, grouped, shares


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Problem:
    """Everything that a fit reads: a model, an expert, and the features of the reward.

    Args:
        mdp: the model.
        demos: the expert's trajectories. With None, `policy` stands for the expert.
        features: (S, K), (S, A, K) or sparse; None is a weight for each state, and "pairs" one for
            each available pair. Afterwards `problem.features.reward(weights)` gives the (S, A)
            reward of any weights.
        feature_names: a name for each weight.
        reward: the true reward, if it is known. No fit looks at it.
        policy: the expert's policy, if it is known.
        preferences: pairs of trajectories, (better, worse) or (better, worse, count).
        allow_impossible: accept demonstrated steps that have probability 0 in the model.
        notes: remarks on the data, which every fit repeats. No number depends on them.
    """

    mdp: MDP
    demos: Demonstrations | None
    features: Features
    reward: Array | None
    policy: Array | None
    preferences: Preferences | None
    allow_impossible: bool
    notes: tuple[Note, ...]

    @needs_memory("building the problem", "features, states or trajectories")
    def __init__(
        self,
        mdp: MDP,
        demos: Demonstrations | Iterable[Any] | None = None,
        features: Any = None,
        feature_names: Iterable[Any] | None = None,
        reward: Any = None,
        policy: Any = None,
        *,
        preferences: Preferences | Iterable[Any] | None = None,
        allow_impossible: bool = False,
        notes: Iterable[str] = (),
    ) -> None:
        if not isinstance(mdp, MDP):
            raise InputError(f"mdp must be a cvxbirl.MDP, not {type(mdp).__name__}.")
        if demos is not None:
            demos = demos if isinstance(demos, Demonstrations) else Demonstrations(demos)
            demos = model_episodes(mdp, demos)
            demos.check(mdp, allow_impossible)
            goals.check_decisions(mdp, demos)
        vars(self).update(
            mdp=mdp,
            demos=demos,
            features=as_features(mdp, features, feature_names),
            reward=None if reward is None else frozen(checked_reward(mdp, reward)),
            policy=None if policy is None else frozen(checked_policy(mdp, policy)),
            preferences=as_preferences(mdp, preferences, allow_impossible),
            allow_impossible=allow_impossible,
            notes=as_notes(notes),
        )

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.features.names

    @property
    def estimation(self) -> Estimation | None:
        """How the model was estimated, or None if it was given."""
        return self.mdp.estimation

    @property
    def has_goals(self) -> bool:
        return self.demos is not None and bool((self.demos.goals != NONE).any())

    @property
    def n_goals(self) -> int:
        """How many copies of the states `stacked` has."""
        return 1 if self.demos is None else len(np.unique(self.demos.goals))

    @cached_property
    def copy_goals(self) -> Array:
        """The goal of each copy of the states in `stacked`, or -1 for none.

        A problem and its `stacked` give the same answer, in the indices of the first.
        """
        return frozen(np.array([NONE]) if self.demos is None else np.unique(self.demos.goals))

    @property
    def can_stack(self) -> bool:
        """Whether a method that works on `stacked` stays within the limit on memory."""
        return self.n_goals == 1 or Size.of(self.features, self.n_goals).bytes(TO_FIT) <= MAX_BYTES

    @cached_property
    def counts(self) -> Array:
        """The expert's decisions, (S, A). A policy counts as one decision in each state."""
        if self.demos is not None:
            return frozen(self.demos.counts(self.mdp))
        if self.policy is not None:
            return frozen(shares(self.policy))
        message = (
            "The problem has no expert. Give demonstrations (demonstrations.csv) or a policy "
            "(policy.csv)."
        )
        if self.preferences:
            message += " To fit its preferences, use bradley-terry."
        raise InputError(message)

    @property
    def copies(self) -> Array:
        """How many there are of each demonstrated trajectory, and then of each comparison."""
        logs = self.demos, self.preferences and self.preferences.better
        return np.concatenate([np.zeros(0), *(log.weights for log in logs if log)])

    @cached_property
    def trimmed_features(self) -> Features:
        """The features with huge values that were never demonstrated put at their medians."""
        logs = [] if self.demos is None else [self.demos]
        if self.preferences is not None:
            logs += [self.preferences.better, self.preferences.worse]
        return outliers.trimmed(self.features, logs, self.policy)

    @property
    def has_outliers(self) -> bool:
        return self.trimmed_features is not self.features

    @cached_property
    def start(self) -> Array:
        """(S,) shares of the starts: the model's `initial`, or else the first states seen."""
        if self.demos is None or self.mdp.initial is not None:
            return self.mdp.start
        return goals.first_states(self.mdp, self.demos)

    @cached_property
    def stacked(self) -> "Problem":
        """The same problem without goals: each goal has a copy of the states.

        State s of copy c is c*S + s, and `copy_goals[c]` is its goal. Each copy has its goal's
        share of the trajectories, and starts as `initial` says where that keeps the goal in reach.
        Preferences are left out: a trajectory's return does not depend on its goal.
        """
        if self.demos is None or not self.has_goals:
            return self
        if self.n_goals > 1:
            Size.of(self.features, self.n_goals).check(
                TO_FIT,
                f"A copy of the model for each of {self.n_goals:,} goals",
                "Use causal-maxent, which takes a block of goals at a time, or fit the "
                "trajectories of fewer goals.",
            )
        stacked = self._on_copies(*goals.stack(self.mdp, self.demos))
        vars(stacked)["copy_goals"] = self.copy_goals
        return stacked

    def goal_blocks(self) -> list[Array]:
        """The indices of the trajectories, in blocks of goals whose copies take little memory."""
        assert self.demos is not None
        copy = goals.shared_copies(self.mdp, self.demos)
        return grouped(copy // max(switches.BLOCK_TRANSITIONS // self.mdp.transitions.nnz, 1))[1]

    def block(self, trajectories: Array) -> "Problem":
        """As `stacked`, for one of `goal_blocks`. Goals in separate parts share a copy."""
        assert self.demos is not None
        return self._on_copies(*goals.stack(self.mdp, self.demos.select(trajectories), shared=True))

    def _on_copies(self, mdp: MDP, demos: Demonstrations) -> "Problem":
        tiled = sp.vstack([self.features.matrix] * (mdp.n_states // self.mdp.n_states))
        return Problem(mdp, demos, tiled, self.feature_names, allow_impossible=True)

    def replace(self, **changes: Any) -> "Problem":
        """The same problem with other constructor arguments, such as `demos=training`.

        The notes on an estimated model are dropped if `mdp` is not derived from that model.
        """
        arguments = {name: getattr(self, name) for name in self.__dataclass_fields__}
        mdp = changes.get("mdp", self.mdp)
        if isinstance(mdp, MDP) and not share_estimates(mdp.estimation, self.estimation):
            arguments["notes"] = [note for note in self.notes if note.kind not in NOTES_ON_ESTIMATE]
        return Problem(**arguments | changes)

    @needs_memory("adding a horizon", "steps or states")
    def with_horizon(
        self,
        steps: int,
        *,
        features: horizon.ByStep = None,
        feature_names: Iterable[Any] | None = None,
        transitions: horizon.ByStep = None,
        discount: float | None = None,
        first_step: int | None = None,
    ) -> "Problem":
        """The problem in which every episode stops after `steps` decisions.

        State t*S + s is state s at step t. The last state is the horizon: one more end, open to
        every goal. Terminal states keep their indices, and `initial` is the first layer. The
        weights are the same, and the known reward and policy are repeated at each step.

        Args:
            steps: nothing is earned from this step on. A longer trajectory is refused.
            features: if they vary, a list with each step's, or a function of the step.
            feature_names: their names, if they are not the problem's own.
            transitions: if they vary, likewise; each is an array or an `MDP`.
            discount: in place of the model's. It may be 1 even if nothing else ends.
            first_step: the value of the trajectories' `step` at which time begins, if some are
                first seen later. By default each begins at step 0. For a panel whose times are
                numbers, it is such a time.
        """
        problem = self if discount is None else horizon.discounted(self, discount)
        return horizon.with_horizon(
            problem, steps, features, feature_names, transitions, first_step
        )

    @needs_memory("adding a history", "steps or states")
    def with_history(self, steps: int = 1) -> "Problem":
        """The problem in which a state also holds the last few states, where they can occur.

        The first S states are the old ones with no history, where a trajectory starts or resumes
        after a gap. The weights are the same, so behaviour changes only with features that read
        the history, such as `replace(features="pairs")`.

        Args:
            steps: how many earlier states are held.
        """
        return history.with_history(self, steps)

    def __repr__(self) -> str:
        parts = [self.mdp, self.demos, *filter(None, [self.preferences])]
        return f"Problem({', '.join(map(str, parts))}, {len(self.features)} features)"

"""A model with what is known about the expert."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model import goals
from cvxbirl.model.demonstrations import NONE, Demonstrations
from cvxbirl.model.environment import model_episodes
from cvxbirl.model.features import Features, as_features
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy
from cvxbirl.model.rewards import checked_reward
from cvxbirl.model.sizes import MAX_BYTES, TO_FIT, Size
from cvxbirl.numerics.arrays import Array, frozen, shares


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Problem:
    """Everything that a fit reads.

    Args:
        demos: the expert's trajectories. With None, `policy` stands for the expert.
        features: (S, K), (S, A, K) or sparse; None is a weight per state.
        reward: the true reward, if it is known. No fit looks at it.
        policy: the expert's policy, if it is known.
        allow_impossible: accept demonstrated steps that have probability 0 in the model.
        notes: remarks on the data, which every fit repeats.
    """

    mdp: MDP
    demos: Demonstrations | None
    features: Features
    reward: Array | None
    policy: Array | None
    allow_impossible: bool
    notes: tuple[str, ...]

    def __init__(
        self,
        mdp: MDP,
        demos: Demonstrations | Iterable[Any] | None = None,
        features: Any = None,
        feature_names: Iterable[Any] | None = None,
        reward: Any = None,
        policy: Any = None,
        *,
        allow_impossible: bool = False,
        notes: Iterable[str] = (),
    ) -> None:
        if not isinstance(mdp, MDP):
            raise InputError(f"mdp must be a cvxbirl.MDP, not {type(mdp).__name__}.")
        if demos is not None:
            demos = demos if isinstance(demos, Demonstrations) else Demonstrations(demos)
            demos = model_episodes(mdp, demos)
            demos.check(mdp, allow_impossible)
            goals.check_goals(mdp, demos)
        vars(self).update(
            mdp=mdp,
            demos=demos,
            features=as_features(mdp, features, feature_names),
            reward=None if reward is None else frozen(checked_reward(mdp, reward)),
            policy=None if policy is None else frozen(checked_policy(mdp, policy)),
            allow_impossible=allow_impossible,
            notes=tuple(notes),
        )

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.features.names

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
        raise InputError(
            "The problem has no expert. Give demonstrations (demonstrations.csv) or a policy "
            "(policy.csv)."
        )

    @cached_property
    def start(self) -> Array:
        """α: the model's `initial` if given, else the trajectories' first states."""
        if self.demos is None or self.mdp.initial is not None:
            return self.mdp.start
        return goals.first_states(self.mdp, self.demos)

    @cached_property
    def stacked(self) -> "Problem":
        """The same problem without goals: each goal has a copy of the states.

        State s of copy c is c*S + s, and `copy_goals[c]` is its goal. Each copy has its goal's
        share of the trajectories, and starts as `initial` says where that keeps the goal in reach.
        """
        if self.demos is None or not self.has_goals:
            return self
        if self.n_goals > 1:
            Size.of(self.features, self.n_goals).check(
                TO_FIT,
                f"A copy of the model for each of {self.n_goals:,} goals",
                "Use causal-maxent, which needs no copies if moves are certain and the discount "
                "is 1, or fit the trajectories of fewer goals.",
            )
        mdp, demos = goals.stack(self.mdp, self.demos)
        tiled = sp.vstack([self.features.matrix] * self.n_goals)
        stacked = Problem(mdp, demos, tiled, self.feature_names, allow_impossible=True)
        vars(stacked)["copy_goals"] = self.copy_goals
        return stacked

    def replace(self, **changes: Any) -> "Problem":
        """The same problem with other constructor arguments, such as `demos=training`."""
        return Problem(
            **{name: getattr(self, name) for name in self.__dataclass_fields__} | changes
        )

    def __repr__(self) -> str:
        return f"Problem({self.mdp}, {self.demos}, {len(self.features)} features)"

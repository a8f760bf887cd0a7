"""The rivals of many lessons in a discounted model with sparse factors, by one policy iteration.

Each lesson is a column of every table. Their systems I - γT^π all lie within the model's own
pattern, so they are factored together. A lesson drops out once its policy stands, which near the
optimum is at once.
"""

import numpy as np

from cvxbirl import switches
from cvxbirl.likelihoods.lessons import Lessons
from cvxbirl.model.features import Features
from cvxbirl.model.lifting import pairs_of
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import NONE, Array, entry_rows, largest
from cvxbirl.planning.table_systems import TableSystems
from cvxbirl.planning.width import node_numbers


class TableRivals:
    """As `PlannedRivals`. States are renumbered so that the factors stay sparse."""

    def __init__(self, lessons: Lessons) -> None:
        mdp = lessons.mdp
        self.lessons = lessons
        self.systems = TableSystems.of(mdp)
        order = np.argsort(node_numbers(mdp))
        self.pairs = pairs_of(order, mdp.n_actions)
        self.moves = self.systems.moves
        self.relief = lessons.relief[:, self.pairs]
        self.starts = lessons.starts[:, order]
        # A terminal state takes its first action, which earns nothing and leads nowhere.
        self._is_open = mdp.available[order]
        self._is_open[mdp.ends[order], 0] = True
        self._firsts = mdp.n_actions * np.arange(mdp.n_states)[:, None]
        first_open = self._is_open.argmax(axis=1).astype(np.min_scalar_type(mdp.n_actions))
        self._policies = np.tile(first_open, (len(lessons), 1))
        self._pair_of_entry = entry_rows(self.moves)

    @staticmethod
    def suits(lessons: Lessons) -> bool:
        """Whether the model is discounted, no lesson has a goal, and factors are cheap."""
        mdp = lessons.mdp
        is_large = len(lessons) > 1 and len(lessons) * mdp.n_states > switches.DISCOUNTED_CELLS
        is_plain = mdp.discount < 1 and bool((lessons.goals == NONE).all())
        return is_large and is_plain and TableSystems.suit(mdp)

    def best(self, features: Features, weights: Array) -> tuple[Array, float]:
        """As `PlannedRivals.best`."""
        lessons = self.lessons
        reward = (features.reward(weights) + lessons.ceiling).ravel()[self.pairs]
        reward[~self._is_open.ravel()] = -np.inf
        flows = np.zeros(len(reward))
        relieved = 0.0
        waiting = np.arange(len(lessons))
        while len(waiting):
            rows = waiting[: self.systems.width]
            relief = self.relief[rows].T.toarray(order="C")
            taken = self._firsts + self._policies[rows].T
            factors = self._factors(taken)
            stands = ~self._improve(rows, taken, factors, reward[:, None] - relief)
            if stands.any():
                starts = self.starts[rows].T.toarray(order="C") * stands
                visits = self.systems.solve(factors, starts, transpose=True)
                flows += np.bincount(taken.ravel(), visits.ravel(), len(flows))
                relieved += np.vdot(visits, np.take_along_axis(relief, taken, axis=0))
            waiting = np.append(rows[~stands], waiting[len(rows) :])
        visits = np.empty(lessons.mdp.shape)
        visits.ravel()[self.pairs] = flows
        visits *= lessons.mdp.available
        return visits, float(np.vdot(visits, lessons.ceiling) - relieved)

    def _factors(self, taken: Array) -> Array:
        """Of the policies that take these pairs, (S, n)."""
        pair = self._pair_of_entry
        is_taken = taken.take(pair // self.lessons.mdp.n_actions, axis=0) == pair[:, None]
        return self.systems.factor(self.moves.data[:, None] * is_taken)

    def _improve(self, rows: Array, taken: Array, factors: Array, reward: Array) -> Array:
        """One step of policy iteration. Returns the mask of the lessons that changed."""
        mdp = self.lessons.mdp
        values = self.systems.solve(factors, np.take_along_axis(reward, taken, axis=0))
        q = self.moves @ (mdp.discount * values)
        q += reward
        q = q.reshape(*mdp.shape, -1)
        # Keep the current action on a tie, or rounding makes the iteration cycle.
        margin = rounding.OF_A_SOLVE * largest(values.ravel())
        states, columns = np.nonzero(q.max(axis=1) > values + margin)
        self._policies[rows[columns], states] = q[states, :, columns].argmax(axis=1)
        return np.bincount(columns, minlength=len(rows)) > 0

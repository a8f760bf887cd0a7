"""One entrant's scores, added up over the blocks of goals."""

import numpy as np

from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.studies import metrics
from cvxbirl.studies.blocks import GoalCopies
from cvxbirl.studies.entrants import Prediction

TIED_PROBABILITY = 1e-9  # actions within this share of the likeliest one's chance tie with it


class Scorecard:
    """Running totals. Each score but the distance is a ratio of two sums over the blocks."""

    def __init__(self, trajectories: int) -> None:
        self.log_probabilities = np.zeros(trajectories)  # of each held-out trajectory's actions
        self.all_tied: bool | None = None  # None if the entrant has no reward
        self._ratios: dict[str, Array] = {}  # each score's numerator and denominator
        self._distances: list[tuple[float, float, float]] = []

    def add(
        self, block: GoalCopies, prediction: Prediction, truth: metrics.SolvedReward | None
    ) -> None:
        """Add one block's terms. `truth` is the block under the known reward, if there is one."""
        if prediction.canonical is not None:
            self.all_tied = self.all_tied is not False and not prediction.canonical.any()
        if block.demos is not None and block.scored.any():
            self._add_held_out(block, block.demos, prediction)
        if truth is not None:
            loss = truth.loss(prediction.policy)
            states = np.sum(~block.mdp.ends)
            self._add("regret", loss, truth.random_loss)
            self._add("value_difference", loss, states)
            self._add("disagreement", truth.mistakes(prediction.policy), states)
            if prediction.canonical is not None:
                part = metrics.lengths_and_distance(prediction.canonical, truth.canonical)
                self._distances.append(part)

    def scores(self) -> dict[str, float]:
        """Each score that has any terms, by its column's name."""
        ratios = self._ratios.items()
        scores = {name: float(total / size) for name, (total, size) in ratios if size}
        if self._distances:
            scores["reward_distance"] = metrics.reward_distance(self._distances)
        return scores

    def _add_held_out(
        self, block: GoalCopies, demos: Demonstrations, prediction: Prediction
    ) -> None:
        """Add the agreement with the held-out decisions, and their log-probability."""
        forecast = prediction.forecast
        decisions = block.scored.sum()
        best = forecast.max(axis=1, keepdims=True)
        likeliest = shares(1.0 * (forecast >= best * (1 - TIED_PROBABILITY)))
        self._add("agreement", block.scored @ likeliest[demos.state, demos.action], decisions)
        logs = _by_trajectory(forecast, demos, block.scored)
        self.log_probabilities[block.members] = logs
        self._add("log_likelihood", demos.weights @ logs, decisions)
        if prediction.own_forecast is not None:
            logs = _by_trajectory(prediction.own_forecast, demos, block.scored)
            self._add("own_log_likelihood", demos.weights @ logs, decisions)

    def _add(self, name: str, total: float | Array, size: float) -> None:
        self._ratios[name] = self._ratios.get(name, 0) + np.array([total, size])


def _by_trajectory(policy: Array, demos: Demonstrations, scored: Array) -> Array:
    """Each trajectory's log-probability, over the decisions that are scored."""
    chances = np.where(scored > 0, policy[demos.state, demos.action], 1)
    with np.errstate(divide="ignore"):
        return np.bincount(demos.trajectory, np.log(chances))

"""Whether weights that fit equally well would forecast otherwise.

An unidentified direction changes no behaviour in the fitted model. It changes none in another
exactly when its reward has zero advantage there too, and it then moves each value by a constant of
that state. One random mixture of the directions stands for all of them.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import null_space

from cvxbirl.errors import UnboundedError
from cvxbirl.model.demonstrations import NONE
from cvxbirl.model.goals import open_pairs
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.planning.linear import Resolvent
from cvxbirl.results import transfer
from cvxbirl.results.setting import Setting
from cvxbirl.results.starts import Demand
from cvxbirl.results.uncertainty import RESTS_ON
from cvxbirl.results.weights import columns

if TYPE_CHECKING:
    from cvxbirl.results.fit import Fit

MATERIAL = 0.01  # the share of the flows that a unit of reward must move, where data are lacking

UNIDENTIFIED = (
    "Not determined: weights that fit the data equally well would behave otherwise in "
    "this model. Use fewer features, hold some weights with priors.Fixed, or add demonstrations "
    "from a model that differs in this way (see stack)."
)
UNINFORMED = (
    "Not determined: these flows depend on weights that the data do not pin down, as "
    "when a state is never seen or an action never chosen. Use fewer features, or add data."
)
UNCHECKED = (
    "Not determined, as far as is known: some weights are unidentified, and a loaded fit has no "
    "features to test them with. Give a Problem in place of the MDP."
)
LEVEL = (
    "The level of welfare is not identified: weights that fit equally well shift it, and leave "
    "behaviour as it is. Report a difference of two forecasts; `interval` refuses one in which "
    "the shift does not cancel."
)


@dataclass(frozen=True)
class Doubts:
    """Why a forecast's behaviour, or else only its welfare, is not determined."""

    behaviour: str | None = None
    welfare: str | None = None


def doubts(
    fit: "Fit", model: MDP | Problem, setting: Setting, demand: Demand, set_by_hand: Array
) -> Doubts:
    """Of a fit's forecast. The masked weights were set by hand, and do not move with the others."""
    uninformed = np.zeros((0, len(fit.weights)))
    if fit.uncertainty:
        uninformed = fit.uncertainty.uninformed.T / fit.uncertainty.spread
    unidentified, features = _unidentified(fit), transfer.features_on(fit, model)
    if features is None:
        if not (unidentified.size or uninformed.size):
            return Doubts()
        fitted = transfer.is_fitted(fit, model, setting.reward)
        saw_choices = fit.provenance.get("decisions", True)  # preferences alone may miss behaviour
        return Doubts(welfare=LEVEL) if fitted and saw_choices else Doubts(UNCHECKED)
    order = columns(fit.feature_names, features.names, "features")

    def unit_reward(rows: Array) -> Array:
        """Of a mixture of the rows, scaled so that its terms add up to at most 1 in size."""
        rows = rows * ~set_by_hand
        sizes = np.abs(rows[:, order]) @ features.sizes
        draws = np.random.default_rng(0).uniform(1, 2, len(rows))
        mixed = (draws / np.where(sizes > 0, sizes, 1)) @ rows
        size = (abs(features.given) @ np.abs(mixed[order])).max()
        return transfer.reward_on(fit, model, mixed / (size or 1))[1]

    shifts = _shifts(setting.mdp, unit_reward(unidentified), demand) if unidentified.size else 0
    if shifts is None:
        return Doubts(UNIDENTIFIED)
    if len(uninformed) > len(unidentified) and _moves(setting, unit_reward(uninformed), demand):
        return Doubts(UNINFORMED)
    return Doubts(welfare=LEVEL if np.abs(shifts).max() > RESTS_ON else None)


def _unidentified(fit: "Fit") -> Array:
    """(D, K): the directions that also leave the fixed weights alone."""
    rows = fit.unidentified
    fixed = rows[:, columns(fit.feature_names, fit.provenance.get("fixed", ()), "fixed")]
    return null_space(fixed.T).T @ rows if fixed.any() else rows


def _shifts(mdp: MDP, reward: Array, demand: Demand) -> Array | None:
    """What this reward adds to each trip's value, or None if it would change behaviour."""
    if (values := _potential(mdp, reward, NONE)) is not None:
        return values[demand.starts]  # and it serves every goal
    shifts = np.zeros(len(demand.starts))
    for goal in np.unique(demand.goals):
        if goal == NONE or (values := _potential(mdp, reward, goal)) is None:
            return None
        shifts[demand.goals == goal] = values[demand.starts[demand.goals == goal]]
    return shifts


def _potential(mdp: MDP, reward: Array, goal: int) -> Array | None:
    """The values of a reward, if they are the same under every policy."""
    pairs = open_pairs(mdp, goal)
    values = Resolvent(mdp, shares(1.0 * pairs)).values(reward)
    advantages = (reward + mdp.expected(values) - values[:, None])[pairs]
    return values if np.abs(advantages).max(initial=0) <= RESTS_ON else None


def _moves(setting: Setting, change: Array, demand: Demand) -> bool:
    """Whether adding or removing this reward moves a material share of the flows."""

    def flows(sign: int) -> Array:
        moved = Setting(setting.agent, setting.mdp, setting.reward + sign * change)
        return moved.assign(demand.starts, demand.goals, demand.counts).flows

    try:
        before = flows(0)
        return any(np.abs(flows(s) - before).sum() / 2 > MATERIAL * before.sum() for s in (1, -1))
    except UnboundedError:
        return True

"""Whether weights that fit equally well would forecast otherwise.

An unidentified direction changes no behaviour in the fitted model. It changes none in another
exactly when its reward r has zero advantage there too, r + γT·V - V = 0 for some V, and it then
moves each state's value by V. One random mixture of the directions stands for all of them.

A direction that only these data leave open may change behaviour, so it is tried: the forecast is in
doubt if a unit of reward along it moves a material share of the flows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cvxbirl.errors import UnboundedError
from cvxbirl.model.goals import open_pairs
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import NONE, Array, shares
from cvxbirl.planning.linear import Resolvent
from cvxbirl.results.setting import Setting
from cvxbirl.results.starts import Demand
from cvxbirl.results.uncertainty import RESTS_ON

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
    "Not determined, as far as is known: some weights are unidentified, and this fit was stored "
    "without features to test them with. Give a Problem in place of the MDP."
)
UNRECORDED = (
    "Not determined, as far as is known: these draws were stored without a record of what the "
    "data cannot identify. Sample again to find out."
)
LEVEL = (
    "The level of welfare is not identified: weights that fit equally well shift it, and leave "
    "behaviour as it is. Report a difference of two forecasts; `interval` refuses one in which "
    "the shift does not cancel."
)


@dataclass(frozen=True, eq=False)
class OpenDirections:
    """The moves of the weights that the data cannot tell from staying put. Each row is one.

    Attributes:
        unidentified: (D, K), those that no amount of data would tell, and that the prior allows.
        uninformed: (U, K), those together with any that only these data leave open.
    """

    unidentified: Array
    uninformed: Array


@dataclass(frozen=True)
class Doubts:
    """Why a forecast's behaviour, or else only its welfare, is not determined."""

    behaviour: str | None = None
    welfare: str | None = None


def doubts_about(
    setting: Setting,
    demand: Demand,
    directions: OpenDirections,
    unit_reward: Callable[[Array], Array],
) -> Doubts:
    """The doubts of a forecast.

    Args:
        unit_reward: gives the (S, A) reward of a mixture of some directions, of size at most 1.
    """
    shifts: Array | None = np.zeros(1)
    if directions.unidentified.size:
        shifts = _shifts(setting.mdp, unit_reward(directions.unidentified), demand)
    if shifts is None:
        return Doubts(UNIDENTIFIED)
    data_are_lacking = len(directions.uninformed) > len(directions.unidentified)
    if data_are_lacking and _moves(setting, unit_reward(directions.uninformed), demand):
        return Doubts(UNINFORMED)
    return Doubts(welfare=LEVEL if np.abs(shifts).max() > RESTS_ON else None)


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

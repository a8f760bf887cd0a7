"""What an agent does from given starts, and what that is worth to it.

With the agent's policy π, its values V and the counts α of the starts, welfare is α·V. The flows x
are the expected discounted visits, x(s, a) = π(s, a)·(α + γ·Tᵀx)(s). Each goal has its own policy
and values, and the figures of the goals add up.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from cvxbirl.agents.base import Behaviour
from cvxbirl.agents.demand import Assignment, NoRouteError
from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model.checks import whole
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import NONE, Array, Seed, first, frozen, grouped, shares, top_indices
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.long_run import long_run
from cvxbirl.planning.sampling import check_sample_size
from cvxbirl.results.doubts import Doubts
from cvxbirl.results.setting import Setting
from cvxbirl.results.starts import Demand, Trips
from cvxbirl.results.stranded import dropped_notes, refusal

if TYPE_CHECKING:
    import pandas as pd


MAX_SHOWN = 8  # actions, when a forecast is printed


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """An agent's behaviour and welfare in one model. Each figure is worked out when first read.

    Attributes:
        setting: the agent, the model and the reward.
        demand: the starts, with their goals and counts.
        find_doubts: called when `determined` or `notes` is first read, since it costs solves.
        caveats: the notes of the fit that bear on its forecasts.
    """

    setting: Setting
    demand: Demand
    find_doubts: Callable[[], Doubts] = Doubts
    caveats: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        with self.demand.naming_the_row():
            try:
                self._check_routes()
            except NoRouteError as error:
                message = f"{error}{refusal(self.setting.mdp, self.demand)}"
                raise NoRouteError(message, error.start, error.goal) from None

    def _check_routes(self) -> None:
        """Refuse a trip that starts in a closed state, or cannot reach its goal."""
        mdp = self.setting.mdp
        starts = self.demand.starts
        closed = mdp.closed[starts]
        if closed.any():
            start = starts[first(closed)]
            raise NoRouteError(
                f'No route starts from "{mdp.states[start]}", which is closed. '
                "Take its trips out of the demand, or start them elsewhere. With no demand given "
                "(`start`, or --demand), the trips are those of the demonstrations.",
                start,
            )
        if self.has_goals:
            _ = self._assignment  # which refuses a trip with no route

    @property
    def has_goals(self) -> bool:
        """Whether any trip is bound for one end."""
        return bool((self.demand.goals != NONE).any())

    @property
    def stranded(self) -> Trips:
        """The trips that `stranded="drop"` left out, as {(state, goal): count} by label."""
        return dict(self.demand.stranded)

    @property
    def policy(self) -> Array:
        """(S, A) action probabilities. With several goals there is no one policy."""
        return frozen(self._behaviour.policy)

    @cached_property
    @needs_memory("forecasting", "states or transitions")
    def values(self) -> Array:
        """(S,), what the agent expects to get. For `causal-maxent` that counts its taste shocks."""
        setting = self.setting
        return frozen(setting.agent.worth(setting.mdp, setting.reward, self._behaviour))

    @property
    def welfare(self) -> float:
        """The sum of each start's count times its value, in units of reward."""
        if self.has_goals:
            return float(self.demand.counts @ self._assignment.values)
        return float(self.demand.counts @ self.values[self.demand.starts])

    @cached_property
    @needs_memory("forecasting", "states or transitions")
    def flows(self) -> Array:
        """(S, A) expected discounted visits from the starts. At discount 1, link flows."""
        if self.has_goals:
            return frozen(self._assignment.flows)
        resolvent = Resolvent(self.setting.mdp, self.policy)
        return frozen(resolvent.occupancy(self._entering(slice(None))).clip(0))

    @cached_property
    @needs_memory("forecasting", "states or transitions")
    def stationary(self) -> Array:
        """(S, A) long-run shares of time. They add up to the chance that an episode never ends."""
        mdp = self.setting.mdp
        total = np.zeros(mdp.shape)
        if mdp.discount == 1:  # every episode ends
            return frozen(total)
        for goal, rows in zip(*grouped(self.demand.goals)):
            start = self._entering(rows) * ~mdp.ends / self.demand.counts.sum()
            if start.any():
                own = self._bound_for(goal) if self._n_goals > 1 else self._behaviour
                total += long_run(mdp, own.policy, start)
        return frozen(total)

    @property
    def determined(self) -> bool:
        """False if weights that fit equally well would behave otherwise here."""
        return self._doubts.behaviour is None

    @property
    def welfare_determined(self) -> bool:
        """False also if they would only shift the values, as a constant added to a reward does."""
        return self._doubts == Doubts()

    @property
    def notes(self) -> tuple[str, ...]:
        """What the forecast leaves in doubt, in words."""
        doubts = filter(None, [self._doubts.behaviour, self._doubts.welfare])
        dropped = dropped_notes(self.stranded, self.demand.counts.sum())
        return (*doubts, *self.caveats, *self.demand.notes, *dropped)

    def table(self, stationary: bool = True) -> "pd.DataFrame":
        """A row for each available state and action, by label.

        The columns are `probability` and the state's `value` (unless there are several goals),
        `flow`, and `stationary` (unless every episode ends).

        Args:
            stationary: false leaves that column out, and saves its solves.
        """
        return pair_table(self.setting.mdp, self.table_columns(stationary))

    def table_columns(self, stationary: bool = True) -> dict[str, Array]:
        """Those of `table`, each with an entry for each available pair."""
        state, action = np.nonzero(self.setting.mdp.available)
        columns = {}
        if self._n_goals == 1:
            columns = {"probability": self.policy[state, action], "value": self.values[state]}
        columns["flow"] = self.flows[state, action]
        if stationary and self.stationary.any():
            columns["stationary"] = self.stationary[state, action]
        return columns

    @needs_memory("sampling", "trajectories or steps")
    def sample(self, count: int, horizon: int, rng: Seed = 0) -> Demonstrations:
        """`count` trajectories of at most `horizon` decisions, each with its goal.

        Starts and goals are drawn in proportion to their counts, among those with a step to take.
        """
        count = whole(count, "count", 1)
        horizon = whole(horizon, "horizon", 1)
        mdp = self.setting.mdp
        demand = self.demand
        generator = np.random.default_rng(rng)
        check_sample_size(mdp, count, horizon)
        chances = shares(demand.counts * ~mdp.ends[demand.starts])
        if not chances.any():
            raise InputError("start: every trip starts where it ends, so none has a step.")
        drawn = generator.choice(len(chances), count, p=chances)
        return self.setting.simulate(demand.starts[drawn], demand.goals[drawn], horizon, generator)

    def __repr__(self) -> str:
        mdp = self.setting.mdp
        flows = self.flows.sum(axis=0)
        discounting = f", discounted by {mdp.discount}" if mdp.discount < 1 else ""
        shown = top_indices(flows, MAX_SHOWN)
        width = max(len(mdp.actions[action]) for action in shown)
        lines = [
            f"Forecast: welfare {self.welfare:.6g}, from starts that add up to "
            f"{self.demand.counts.sum():.6g}",
            f"Expected decisions{discounting}:",
            *(f"  {mdp.actions[action]:<{width}} {flows[action]:>12.6g}" for action in shown),
        ]
        if len(shown) < mdp.n_actions:
            lines.append(f"  ... and {mdp.n_actions - len(shown)} rarer actions")
        return "\n".join([*lines, *self.notes])

    @cached_property
    @needs_memory("forecasting", "states or goals")
    def _assignment(self) -> Assignment:
        return self.setting.assign(self.demand.starts, self.demand.goals, self.demand.counts)

    @cached_property
    def _n_goals(self) -> int:
        return len(np.unique(self.demand.goals))

    @cached_property
    @needs_memory("forecasting", "states or transitions")
    def _behaviour(self) -> Behaviour:
        if self._n_goals > 1:
            raise InputError(
                f"This forecast has {self._n_goals} goals, each with its own policy and values. "
                "Use fit.predict(model, goal=...), or a start with one goal."
            )
        return self._bound_for(self.demand.goals[0])

    @cached_property
    def _doubts(self) -> Doubts:
        return self.find_doubts()

    def _bound_for(self, goal: int) -> Behaviour:
        return self.setting.behaviour(None if goal == NONE else goal)

    def _entering(self, rows: Array | slice) -> Array:
        """(S,): how many of the trips in these rows of the demand start in each state."""
        demand = self.demand
        return np.bincount(demand.starts[rows], demand.counts[rows], self.setting.mdp.n_states)


def pair_table(mdp: MDP, columns: dict[str, Array]) -> "pd.DataFrame":
    """The columns, with a row for each available state and action, by label."""
    import pandas as pd

    state, action = np.nonzero(mdp.available)
    labels = [np.array(mdp.states, object)[state], np.array(mdp.actions, object)[action]]
    return pd.DataFrame(columns, pd.MultiIndex.from_arrays(labels, names=["state", "action"]))

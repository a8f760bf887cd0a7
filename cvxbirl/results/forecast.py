"""What an agent does from given starts, and what that is worth to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from cvxbirl.agents.base import Behaviour
from cvxbirl.agents.demand import Assignment, NoRouteError, rows_by_goal
from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model.checks import whole
from cvxbirl.model.demonstrations import NONE, Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Seed, first, frozen, shares, top_indices
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.long_run import long_run
from cvxbirl.planning.sampling import check_sample_size
from cvxbirl.results import remarks, transfer
from cvxbirl.results.doubts import Doubts, doubts
from cvxbirl.results.setting import Setting
from cvxbirl.results.starts import Demand, Start, as_demand
from cvxbirl.results.weights import checked_weights

if TYPE_CHECKING:
    import pandas as pd

    from cvxbirl.results.fit import Fit

MAX_SHOWN = 8  # actions, when a forecast is printed

ESTIMATED_DISCOUNT = (
    "The discount is the fit's estimate, {:g}. For another, set it with mdp.replace(discount=...)."
)


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """An agent's behaviour and welfare in one model. Each figure is worked out when first read.

    Attributes:
        setting: the agent, the model and the reward.
        demand: the starts, with their goals and counts.
    """

    setting: Setting
    demand: Demand
    find_doubts: Callable[[], Doubts] = Doubts
    caveats: tuple[str, ...] = ()  # of the fit

    def __post_init__(self) -> None:
        with self.demand.naming_the_row():
            self._check_routes()

    def _check_routes(self) -> None:
        mdp, starts = self.setting.mdp, self.demand.starts
        if (closed := mdp.closed[starts]).any():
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
        return bool((self.demand.goals != NONE).any())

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
        mdp, total = self.setting.mdp, np.zeros(self.setting.mdp.shape)
        if mdp.discount == 1:  # every episode ends
            return frozen(total)
        for goal, rows in zip(*rows_by_goal(self.demand.goals)):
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
        return (*doubts, *self.caveats, *self.demand.notes)

    def table(self, stationary: bool = True) -> "pd.DataFrame":
        """A row for each available state and action, by label.

        The columns are `probability` and the state's `value` (unless there are several goals),
        `flow`, and `stationary` (unless every episode ends).

        Args:
            stationary: false leaves that column out, and saves its solves.
        """
        import pandas as pd

        mdp, columns = self.setting.mdp, {}
        state, action = np.nonzero(mdp.available)
        if self._n_goals == 1:
            columns = {"probability": self.policy[state, action], "value": self.values[state]}
        columns["flow"] = self.flows[state, action]
        if stationary and self.stationary.any():
            columns["stationary"] = self.stationary[state, action]
        labels = [np.array(mdp.states, object)[state], np.array(mdp.actions, object)[action]]
        return pd.DataFrame(columns, pd.MultiIndex.from_arrays(labels, names=["state", "action"]))

    @needs_memory("sampling", "trajectories or steps")
    def sample(self, count: int, horizon: int, rng: Seed = 0) -> Demonstrations:
        """`count` trajectories of at most `horizon` decisions, each with its goal.

        Starts and goals are drawn in proportion to their counts, among those with a step to take.
        """
        count, horizon = whole(count, "count", 1), whole(horizon, "horizon", 1)
        mdp, demand, generator = self.setting.mdp, self.demand, np.random.default_rng(rng)
        check_sample_size(mdp, count, horizon)
        chances = shares(demand.counts * ~mdp.ends[demand.starts])
        if not chances.any():
            raise InputError("start: every trip starts where it ends, so none has a step.")
        drawn = generator.choice(len(chances), count, p=chances)
        return self.setting.simulate(demand.starts[drawn], demand.goals[drawn], horizon, generator)

    def __repr__(self) -> str:
        mdp, flows = self.setting.mdp, self.flows.sum(axis=0)
        shown = top_indices(flows, MAX_SHOWN)
        width = max(len(mdp.actions[action]) for action in shown)
        lines = [
            f"Forecast: welfare {self.welfare:.6g}, from starts that add up to "
            f"{self.demand.counts.sum():.6g}",
            "Expected decisions" + f", discounted by {mdp.discount}" * (mdp.discount < 1) + ":",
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
        demand = self.demand
        return np.bincount(demand.starts[rows], demand.counts[rows], self.setting.mdp.n_states)


def forecast_of(
    fit: "Fit",
    model: MDP | Problem | None,
    start: Start | None,
    weights: Array | Mapping[str, float] | None,
) -> Forecast:
    """See `Fit.forecast`."""
    by_name, set_by_hand = hasattr(weights, "keys"), np.zeros(len(fit.weights), bool)
    if weights is not None:
        weights = checked_weights(fit.feature_names, weights, "weights", fit.weights)
        set_by_hand = by_name & (weights != fit.weights)
    given, caveats = model, _caveats(fit)
    model = transfer.fitted_problem(fit) if model is None else transfer.with_discount(fit, model)
    if given is not None and model is not given:
        caveats += (ESTIMATED_DISCOUNT.format(fit.discount),)
    setting = fit.setting(model, weights)
    own = model if isinstance(model, Problem) else None
    had_goals = fit.provenance.get("has_goals", False)
    demand = as_demand(setting.mdp, start, own, fit.problem, had_goals=had_goals)
    find_doubts = partial(doubts, fit, model, setting, demand, set_by_hand)
    return Forecast(setting, demand, find_doubts, caveats)


def _caveats(fit: "Fit") -> tuple[str, ...]:
    """The fit's notes that bear on anything made from its weights."""
    kinds = (
        "The data cannot tell the discount",
        "Degenerate:",
        "Undetermined:",
        remarks.SCALE_UNKNOWN,
        remarks.INCOMPLETE,
    )
    return tuple(note for note in fit.notes if note.startswith(kinds))

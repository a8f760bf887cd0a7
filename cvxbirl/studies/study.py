"""A study: sources of data x methods x amounts of data x seeds, and how one run of it is made."""

import itertools
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from cvxbirl.fitting.parsing import call
from cvxbirl.model.problem import Problem
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.threads import one_thread
from cvxbirl.studies import worlds
from cvxbirl.studies.judge import Judge, Row
from cvxbirl.studies.lineup import Method, Reference, references
from cvxbirl.studies.splits import HELD_OUT, Split, hold_out
from cvxbirl.studies.transfer import weights_of

FURTHER_TRAJECTORIES = 50  # simulated in a world beside the training ones, for scoring


@dataclass(frozen=True)
class Demonstrator:
    """How a world's demonstrations are made; the arguments of `worlds.demonstrate`."""

    expert: str = "optimal"
    noise: float = 0.0
    horizon: int = 100


class Run(NamedTuple):
    """One cell of a study: a method, on one draw of data from one source."""

    world: str  # the label of a source
    method: str
    trajectories: int
    seed: int
    expert: Demonstrator | None  # None where the source brings its own demonstrations

    @property
    def cells(self) -> Row:
        """What identifies the run in results.csv."""
        return self._asdict() | (asdict(self.expert) if self.expert else {})

    def __str__(self) -> str:
        return (
            f'"{self.method}" on "{self.world}" ({self.trajectories} trajectories, '
            f"seed {self.seed})"
        )


class DataSource(Protocol):
    """Where a run's problem comes from."""

    @property
    def simulated(self) -> bool:
        """Whether an expert must be simulated in it."""

    def problem_for(self, seed: int) -> Problem: ...

    def transfer_for(self, seed: int) -> Problem | None:
        """The other problem, to which that seed's answers are carried."""


@dataclass(frozen=True)
class World:
    """One of the named worlds, drawn anew for each seed."""

    name: str
    parameters: dict[str, object]
    transfer: dict[str, object] | None = None  # the parameters that differ in the other problem
    simulated = True

    def problem_for(self, seed: int) -> Problem:
        return call(worlds.WORLDS[self.name], self.name, (), self.parameters | {"rng": seed})

    def transfer_for(self, seed: int) -> Problem | None:
        """Another draw of the world, in which the expert wants the same."""
        if self.transfer is None:
            return None
        parameters = self.parameters | self.transfer | {"rng": np.random.default_rng([seed, 0, 1])}
        other = call(worlds.WORLDS[self.name], self.name, (), parameters)
        own = self.problem_for(seed)
        if self.name not in worlds.DRAW_THEIR_WEIGHTS or other.feature_names != own.feature_names:
            return other
        weights = weights_of(own.features, pair_reward(own.mdp, own.reward))
        return other.replace(reward=other.features.reward(weights))


@dataclass(frozen=True)
class OwnWorld:
    """A user's model with its reward. Only its demonstrations are drawn anew."""

    problem: Problem
    transfer: Problem | None = None
    simulated = True

    def problem_for(self, seed: int) -> Problem:
        return self.problem

    def transfer_for(self, seed: int) -> Problem | None:
        return self.transfer


@dataclass(frozen=True)
class OwnData:
    """A problem with demonstrations, which each seed splits anew."""

    problem: Problem
    estimated: bool = False  # the model comes from the demonstrations
    transfer: Problem | None = None
    simulated = False

    def problem_for(self, seed: int) -> Problem:
        return self.problem

    def transfer_for(self, seed: int) -> Problem | None:
        return self.transfer


@dataclass(frozen=True)
class Study:
    """The items along each axis. Every combination of them is a run."""

    sources: dict[str, DataSource]
    methods: dict[str, Method]
    amounts: list[int]
    seeds: list[int]
    experts: list[Demonstrator]

    @cached_property
    def rows(self) -> dict[str, Method | Reference]:
        """The methods and the reference rows."""
        return {**self.methods, **references(self.methods, truth_known=True)}

    @property
    def runs(self) -> list[Run]:
        """Every combination. The truth has a row only where it is known."""
        runs = []
        for label, source in self.sources.items():
            known = source.simulated or source.problem_for(0).reward is not None
            methods = [*self.methods, *references(self.methods, known)]
            experts = self.experts if source.simulated else [None]
            runs += [
                Run(label, method, amount, seed, expert)
                for expert, method, amount, seed in itertools.product(
                    experts, methods, self.amounts, self.seeds
                )
            ]
        return runs


@one_thread  # so that rounding does not depend on the machine that takes the run
def run_one(run: Run, source: DataSource, method: Method | Reference) -> tuple[Run, Row]:
    """The run, with its row of scores."""
    problem, split = draw_data(run, source)
    target = source.transfer_for(run.seed)
    if target is not None and target.demos is None and problem.has_goals:
        target = worlds.demonstrate(target, FURTHER_TRAJECTORIES, 1, rng=run.seed)  # for its goals
    judge = Judge(problem, split, problem.reward, target)
    entry = judge.enter(method)
    judge.score([entry])
    return run, entry.row


def draw_data(run: Run, source: DataSource) -> tuple[Problem, Split]:
    """The run's data, which do not depend on its method: so methods can be compared in pairs."""
    problem = source.problem_for(run.seed)
    if run.expert is None:
        return problem, hold_out(problem, HELD_OUT, run.seed, run.trajectories)
    generator = np.random.default_rng([run.seed, run.trajectories])
    count = run.trajectories + FURTHER_TRAJECTORIES
    problem = worlds.demonstrate(problem, count, **asdict(run.expert), rng=generator)
    training = np.isin(np.arange(count), generator.permutation(count)[: run.trajectories])
    return problem, Split(1.0 * training, 1.0 * ~training)

"""A study's description: worlds or folders x methods x amounts of data x seeds."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from cvxbirl.errors import InputError
from cvxbirl.files.folder import load
from cvxbirl.files.settings import known_keys, read_settings
from cvxbirl.fitting.parsing import build_method, call
from cvxbirl.model.checks import whole
from cvxbirl.model.labels import choice
from cvxbirl.model.problem import Problem
from cvxbirl.studies import worlds
from cvxbirl.studies.comparison import Judge, label_methods, split

KEYS = ("worlds", "folders", "methods", "trajectories", "seeds", "horizon", "expert", "noise")
MAX_RUNS = 1_000_000
HELD_OUT = 50  # further trajectories simulated in a world, for scoring


@dataclass(frozen=True)
class World:
    name: str
    parameters: dict[str, Any]
    expert: dict[str, Any]

    def judge(self, amount: int, seed: int) -> Judge:
        world = call(worlds.WORLDS[self.name], self.name, (), self.parameters | {"rng": seed})
        generator = np.random.default_rng([seed, amount])
        problem = worlds.demonstrate(world, amount + HELD_OUT, **self.expert, rng=generator)
        order = generator.permutation(amount + HELD_OUT)
        return Judge(problem, order[:amount], order[amount:], problem.reward)


@dataclass(frozen=True)
class Data:
    problem: Problem

    def judge(self, amount: int, seed: int) -> Judge:
        training, testing = split(self.problem, 0.2, seed)
        return Judge(self.problem, training[:amount], testing, self.problem.reward)


@dataclass(frozen=True)
class Study:
    sources: dict[str, World | Data]
    methods: dict[str, Any]
    amounts: list[int]
    seeds: list[int]

    @property
    def runs(self) -> list[tuple[str, str, int, int]]:
        return list(itertools.product(self.sources, self.methods, self.amounts, self.seeds))


def run_one(source: World | Data, method: Any, amount: int, seed: int) -> dict[str, Any]:
    # One thread, so that rounding does not depend on the machine that takes the run.
    with threadpool_limits(1):
        return source.judge(amount, seed).run(method)[0]


def read_study(study: Any) -> Study:
    """From a TOML file or a dict with the same keys. All of it is checked before any run."""
    if isinstance(study, Mapping):
        settings, home, place = known_keys(study, KEYS, "study"), Path(), "study"
    else:
        settings, home, place = (
            read_settings(Path(study), KEYS),
            Path(study).parent,
            Path(study).name,
        )
    try:
        return _build(settings, home)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _build(settings: dict[str, Any], home: Path) -> Study:
    amounts = [whole(n, "trajectories", 1) for n in _listed(settings.get("trajectories", 200))]
    seeds = settings.get("seeds", 5)
    if not isinstance(seeds, list | tuple | range):
        seeds = range(min(whole(seeds, "seeds", 1), MAX_RUNS + 1))
    seeds = [whole(seed, "a seed") for seed in seeds[: MAX_RUNS + 1]]
    expert: dict[str, Any] = {
        name: settings[name] for name in ("horizon", "expert", "noise") if name in settings
    }
    sources: list[tuple[str, World | Data]] = []
    for entry in _listed(settings.get("worlds", [])):
        label, name, parameters = _entry(entry, "world")
        world = World(choice(name, worlds.WORLDS, "world"), parameters, expert)
        world.judge(1, 0)
        sources.append((label, world))
    for entry in _listed(settings.get("folders", [])):
        label, folder, options = _entry(entry, "folder")
        options = known_keys(options, ("estimate", "allow_impossible"), label)
        problem = folder if isinstance(folder, Problem) else load(home / str(folder), **options)
        if max(amounts, default=0) > (most := len(split(problem, 0.2, 0)[0])):
            raise InputError(
                f"{label} has {most} trajectories to train on. List `trajectories` up to that."
            )
        sources.append((label, Data(problem)))
    methods = list(label_methods(None).items()) if "methods" not in settings else []
    for entry in _listed(settings.get("methods", [])):
        label, method, parameters = _entry(entry, "method")
        method = build_method(method, **parameters) if isinstance(method, str) else method
        own = next(iter(label_methods([method])))
        methods.append((label if isinstance(entry, Mapping) else own, method))
    axes: dict[str, list[Any]] = {
        "worlds or folders": [label for label, _ in sources],
        "methods": [label for label, _ in methods],
        "trajectories": amounts,
        "seeds": seeds,
    }
    for axis, values in axes.items():
        if not values or len(set(values)) < len(values):
            raise InputError(
                f"List at least one of {axis}, and none twice. A `label` tells two apart."
            )
    if len(sources) * len(methods) * len(amounts) * len(seeds) > MAX_RUNS:
        raise InputError(f"A study is limited to {MAX_RUNS:,} runs. Split it.")
    return Study(dict(sources), dict(methods), amounts, seeds)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _entry(entry: Any, kind: str) -> tuple[str, Any, dict[str, Any]]:
    """A label, a name and parameters, from a name alone or a table with one."""
    parameters = (
        {str(key).lower(): value for key, value in entry.items()}
        if isinstance(entry, Mapping)
        else {"name": entry}
    )
    if "name" not in parameters or "rng" in parameters:
        raise InputError(f"Each {kind} needs a `name`, and takes its seed from `seeds`.")
    name, label = parameters.pop("name"), parameters.pop("label", None)
    if label is None:
        shown = ", ".join(f"{key}={value}" for key, value in parameters.items())
        label = f"{getattr(name, '__name__', name)}" + f" ({shown})" * bool(shown)
    return str(label), name, parameters

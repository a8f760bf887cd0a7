"""Reads a study from a TOML file or a dict. All of it is checked before any run."""

import itertools
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.files.atomic import PathLike
from cvxbirl.files.folder import load
from cvxbirl.files.settings import known_keys, read_settings
from cvxbirl.fitting.parsing import build_method
from cvxbirl.model.checks import positive, whole
from cvxbirl.model.labels import choice
from cvxbirl.model.problem import Problem
from cvxbirl.studies import worlds
from cvxbirl.studies.lineup import Method, Reference, default_methods, label_methods
from cvxbirl.studies.splits import HELD_OUT, count_copies, held_out_count
from cvxbirl.studies.study import DataSource, Demonstrator, OwnData, OwnWorld, Study, World
from cvxbirl.studies.transfer import Transfer

StudySettings = Mapping[str, Any]  # as TOML or a user gives them, not yet checked
Item = TypeVar("Item")

KEYS = ("worlds", "folders", "methods", "trajectories", "seeds", "horizon", "expert", "noise")
FOLDER_OPTIONS = ("estimate", "unseen", "allow_impossible")
DEFAULT_AMOUNT = 200
DEFAULT_SEEDS = 5
MAX_RUNS = 1_000_000


def read_study(study: PathLike | StudySettings, unseen: str | None = None) -> Study:
    """`unseen` is for the folders with an estimated model that do not set it themselves."""
    if isinstance(study, Mapping):
        settings = known_keys(study, KEYS, "study")
        home = Path()
        place = "study"
    else:
        path = Path(study)
        settings = read_settings(path, KEYS)
        home = path.parent
        place = path.name
    try:
        return _build(settings, home, unseen)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _build(settings: StudySettings, home: Path, unseen: str | None) -> Study:
    """The checked study. Folders are named relative to `home`."""
    listed = _listed(settings.get("trajectories", DEFAULT_AMOUNT))
    amounts = _distinct([whole(amount, "trajectories", 1) for amount in listed], "trajectories")
    seeds = _seeds(settings.get("seeds", DEFAULT_SEEDS))
    experts = _experts(settings)
    named = enumerate(_listed(settings.get("worlds", [])), 1)
    sources = [_world(entry, number, home) for number, entry in named] + [
        _folder(entry, home, max(amounts), unseen) for entry in _listed(settings.get("folders", []))
    ]
    methods = [_method(entry) for entry in _listed(settings.get("methods", default_methods()))]
    _distinct([label for label, _ in sources], "worlds or folders")
    _distinct([label for label, _ in methods], "methods")
    for label, source in sources:
        _check_transfer(label, source)
    cases = sum(len(experts) if source.simulated else 1 for _, source in sources)
    _check_runs(cases * (len(methods) + len(Reference)) * len(amounts) * len(seeds))
    return Study(dict(sources), dict(methods), amounts, seeds, experts)


def _seeds(given: Any) -> list[int]:
    """A list, or a count."""
    if not isinstance(given, list | tuple | range | np.ndarray):
        given = range(min(whole(given, "seeds", 1), MAX_RUNS + 1))
    _check_runs(len(given[: MAX_RUNS + 1]) * len(Reference))
    return _distinct([whole(seed, "a seed") for seed in given], "seeds")


def _check_runs(count: int) -> None:
    if count > MAX_RUNS:
        raise InputError(f"A study is limited to {MAX_RUNS:,} runs. Split it.")


def _experts(settings: StudySettings) -> list[Demonstrator]:
    """Each kind of expert with each noise and horizon: its own, or else the study's."""
    shared = {**asdict(Demonstrator()), **settings}
    experts = []
    for entry in _listed(shared["expert"]):
        label, name, parameters = _entry(entry, "expert")
        own = shared | known_keys(parameters, ("noise", "horizon"), label)
        kind = choice(name, ("optimal", "soft"), "expert")
        noises = [positive(noise, "noise", or_zero=True) for noise in _listed(own["noise"])]
        horizons = [whole(horizon, "horizon", 1) for horizon in _listed(own["horizon"])]
        if max(noises, default=0) > 1:
            raise InputError(f"noise is a probability, so it cannot be {max(noises):g}.")
        experts += [Demonstrator(kind, *rest) for rest in itertools.product(noises, horizons)]
    return _distinct(experts, "expert, noise and horizon")


def _world(entry: Any, number: int, home: Path) -> tuple[str, DataSource]:
    """The label and source of an entry of `worlds`."""
    if isinstance(entry, Problem):
        entry = {"name": entry, "label": f"world {number}"}
    label, name, parameters = _entry(entry, "world")
    transfer = parameters.pop("transfer", None)
    world: DataSource
    if not isinstance(name, Problem):
        world = World(choice(name, worlds.WORLDS, "world"), parameters, _changes(transfer, label))
    elif name.reward is None or parameters:
        raise InputError(
            f"{label}: a Problem as a world needs its `reward`, and takes no parameters. To use "
            "its demonstrations instead, list it in `folders`."
        )
    else:
        world = OwnWorld(name.replace(demos=None), _target(transfer, home, label))
    worlds.demonstrate(world.problem_for(0), count=1, horizon=1)  # refuses a faulty world now
    return label, world


def _folder(entry: Any, home: Path, amount: int, unseen: str | None) -> tuple[str, DataSource]:
    """The label and source of an entry of `folders`, which must have `amount` trajectories."""
    label, folder, options = _entry(entry, "folder")
    options = known_keys(options, (*FOLDER_OPTIONS, "transfer"), label)
    transfer = _target(options.pop("transfer", None), home, label)
    estimated = bool(options.get("estimate"))
    if estimated:
        options.setdefault("unseen", unseen)
    problem = folder if isinstance(folder, Problem) else load(home / str(folder), **options)
    most = count_copies(problem) - held_out_count(problem, HELD_OUT)
    if amount > most:
        raise InputError(
            f"{label} has {most} trajectories to train on. List `trajectories` up to that."
        )
    return label, OwnData(problem, estimated, transfer)


def _changes(transfer: Any, label: str) -> dict[str, Any] | None:
    """A named world's `transfer`: the parameters that differ in the other problem."""
    if transfer is None or isinstance(transfer, bool):
        return {} if transfer else None
    if not isinstance(transfer, Mapping) or "rng" in map(str.lower, map(str, transfer)):
        raise InputError(
            f"{label}: a named world's `transfer` is true, or the parameters that change, such as "
            "{ slip = 0.5 }. Its seed comes from `seeds`."
        )
    return {str(key).lower(): value for key, value in transfer.items()}


def _target(transfer: Any, home: Path, label: str) -> Problem | None:
    """The `transfer` of a user's own problem: another one, or its folder."""
    if isinstance(transfer, str | Path):
        return load(home / transfer)
    if transfer is None or isinstance(transfer, Problem):
        return transfer
    raise InputError(f"{label}: `transfer` must name the folder of another problem.")


def _check_transfer(label: str, source: DataSource) -> None:
    """Refuse now what would stop every run."""
    try:
        target = source.transfer_for(0)
        if target is not None:
            Transfer(source.problem_for(0), target)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None


def _method(entry: Any) -> tuple[str, Method]:
    """The label and method of an entry of `methods`."""
    label, method, parameters = _entry(entry, "method")
    if isinstance(method, str):
        method = build_method(method, **parameters)
    elif parameters:
        raise InputError(f"{label}: only a named method takes parameters. Build them into it.")
    (own,) = label_methods([method])
    return label if isinstance(entry, Mapping) else own, method


def _entry(entry: Any, kind: str) -> tuple[str, Any, dict[str, Any]]:
    """A label, a name and parameters, from a name alone or a table with one."""
    table = entry if isinstance(entry, Mapping) else {"name": entry}
    parameters = {str(key).lower(): value for key, value in table.items()}
    if "name" not in parameters or "rng" in parameters:
        raise InputError(f"Each {kind} needs a `name`, and takes its seed from `seeds`.")
    name = parameters.pop("name")
    label = parameters.pop("label", None)
    if label is None:
        named = [key for key in parameters if key != "transfer"]
        shown = ", ".join(f"{key}={parameters[key]}" for key in named)
        label = f"{getattr(name, '__name__', name)}" + (f" ({shown})" if shown else "")
    return str(label), name, parameters


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range | np.ndarray) else [value]


def _distinct(values: list[Item], axis: str) -> list[Item]:
    """The same values, unless there are none or one is repeated."""
    if not values or len(set(values)) < len(values):
        raise InputError(f"List at least one of {axis}, and none twice. A `label` tells two apart.")
    return values

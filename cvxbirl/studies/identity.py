"""What study.json records of a study: all that its results depend on.

A folder is known by its contents, and a user's function or class by its source. The package's
own classes are written as SCHEMA says, so renaming one leaves stored sweeps able to resume.
"""

import functools
import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, TypeAlias

import numpy as np

from cvxbirl import likelihoods, priors
from cvxbirl.likelihoods.base import Joint, Posterior
from cvxbirl.model.fingerprint import fingerprint, model_fingerprint
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.priors import Product
from cvxbirl.studies.study import Demonstrator, OwnData, OwnWorld, Study, World

Description: TypeAlias = Any  # text, or lists of descriptions
Identity: TypeAlias = dict[str, list[Description]]

# For each class: the name that is stored, and the attributes, each stored under its own name.
SCHEMA: dict[type, tuple[str, tuple[str, ...]]] = {
    World: ("World", ("name", "parameters", "transfer")),
    OwnWorld: ("OwnWorld", ("problem", "transfer")),
    Demonstrator: ("Expert", ("expert", "noise", "horizon")),
    OwnData: ("Data", ("problem", "transfer")),
    Posterior: ("Posterior", ("likelihood", "prior")),
    Joint: ("Joint", ("choices", "comparisons")),
    Product: ("Product", ("left", "right")),
    likelihoods.Boltzmann: ("Boltzmann", ("beta",)),
    likelihoods.BradleyTerry: ("BradleyTerry", ("beta",)),
    likelihoods.CausalMaxEnt: ("CausalMaxEnt", ()),
    likelihoods.DecisionGap: ("DecisionGap", ("scale",)),
    likelihoods.MarginPlanning: ("MarginPlanning", ("loss",)),
    likelihoods.PolicyMargin: ("PolicyMargin", ("penalty",)),
    likelihoods.PolicyMismatch: ("PolicyMismatch", ("beta",)),
    likelihoods.TrajectoryMaxEnt: ("TrajectoryMaxEnt", ("discounted",)),
    likelihoods.ValueGap: ("ValueGap", ("power", "margin", "beta")),
    likelihoods.WorstFeatureGap: ("WorstFeatureGap", ()),
    priors.Auto: ("Auto", ()),
    priors.Ball: ("Ball", ()),
    priors.Fixed: ("Fixed", ("weights",)),
    priors.Box: ("Box", ("low", "high")),
    priors.Constrained: ("Constrained", ("function",)),
    priors.Flat: ("Flat", ()),
    priors.Gaussian: ("Gaussian", ("sigma", "mean")),
    priors.Laplace: ("Laplace", ("scale",)),
    priors.RewardNorm: ("RewardNorm", ("weight", "centred", "trimmed")),
    priors.Simplex: ("Simplex", ("signed",)),
}
_FLAT = ["Flat", []]


def identity(study: Study) -> Identity:
    """The `study` entry of study.json: the items along each of the study's axes."""
    return {
        "sources": _describe(study.sources),
        "methods": _describe(study.methods),
        "amounts": _describe(study.amounts),
        "seeds": _describe(study.seeds),
        "experts": _describe(study.experts),
    }


def changes_since(stored: Identity, version: int, study: Study) -> list[str]:
    """The axes on which a study differs from one of an earlier format, changed defaults aside."""
    now = identity(study)
    estimated = {label for label, source in study.sources.items() if _is_estimated(source)}
    same = {
        "sources": _sources(stored, estimated) == _sources(now, estimated),
        "methods": _without_defaults(stored["methods"]) == _without_defaults(now["methods"]),
        "amounts": stored["amounts"] == now["amounts"],
        "seeds": stored["seeds"] == now["seeds"],
        "experts": stored["experts"] == now["experts"]
        if version > 1
        else all(study.experts == [expert] for expert in _format_1_experts(stored)),
    }
    return [axis for axis, unchanged in same.items() if not unchanged]


def _is_estimated(source: object) -> bool:
    return isinstance(source, OwnData) and source.estimated


def _sources(described: Identity, estimated: set[str]) -> list[Description]:
    """What all formats record of each source. Models are estimated differently now."""
    shared = []
    for label, (kind, fields) in described["sources"]:
        own = fields[:2] if kind == "World" else fields[0][1][:2]
        transfer = dict(fields).get("transfer", _describe(None))
        shared.append([label, kind, None if label in estimated else own, transfer])
    return shared


def _format_1_experts(stored: Identity) -> list[Demonstrator]:
    """Format 1 keeps the expert in each world, with only the keys that the study gave."""
    experts = []
    for _, (kind, fields) in stored["sources"]:
        if kind == "World":
            given = asdict(Demonstrator()) | dict(dict(fields)["expert"])
            name = given["expert"].strip().lower()
            experts.append(Demonstrator(name, float(given["noise"]), int(given["horizon"])))
    return experts


def _without_defaults(item: Description) -> Description:
    """Auto stands where Flat stood, and also multiplies a constraint. Norms have been centred,
    and `maxent` has lost its discount.
    """
    match item:
        case ["Auto", []]:
            return _FLAT
        case ["Product", [["left", left], ["right", right]]]:
            factors = [part for part in map(_without_defaults, (left, right)) if part != _FLAT]
            return factors if len(factors) > 1 else [*factors, _FLAT][0]
        case ["RewardNorm", [weight, *_]]:
            return ["RewardNorm", [weight]]
        case ["TrajectoryMaxEnt", _]:
            return ["TrajectoryMaxEnt", []]
        case list():
            return [_without_defaults(part) for part in item]
    return item


def _describe(value: Any) -> Description:
    """A value as nested lists of text, which change when its meaning does."""
    if type(value) in SCHEMA:
        name, keys = SCHEMA[type(value)]
        return [name, _describe({key: getattr(value, key) for key in keys})]
    if isinstance(value, Problem):
        policy = [] if value.policy is None else [_hash(value.policy)]
        return [fingerprint(value), _hash(value.reward), *policy]
    if isinstance(value, MDP):  # its attributes include caches, which fill as it is used
        return model_fingerprint(value)
    if isinstance(value, Mapping):
        return [[str(key), _describe(item)] for key, item in value.items()]
    if isinstance(value, list | tuple | np.ndarray):
        return [_describe(item) for item in value]
    if isinstance(value, functools.partial):
        return _describe([value.func, value.args, value.keywords])
    if inspect.isroutine(value):
        captured = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
        plain = [item for item in captured if not callable(item)]
        return [_source(value), _describe([getattr(value, "__defaults__", None), plain])]
    if hasattr(value, "__dict__") and not inspect.ismodule(value):
        ours = type(value).__module__.startswith("cvxbirl.")  # such as a fit in a closure
        return [type(value).__name__ if ours else _source(type(value)), _describe(vars(value))]
    return str(value)


def _hash(array: Array | None) -> str | None:
    return None if array is None else hashlib.sha256(array.tobytes()).hexdigest()


def _source(code: Any) -> str:
    """The source of a function or class, or its name if that cannot be found."""
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return code.__qualname__

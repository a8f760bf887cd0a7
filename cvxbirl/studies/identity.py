"""What study.json records of a study: all that its results depend on.

A folder is known by its contents, and a user's function or class by its source. The package's
own classes are written as SCHEMA says, so renaming one leaves stored sweeps able to resume.
"""

import functools
import hashlib
import inspect
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import numpy as np

from cvxbirl import likelihoods, priors
from cvxbirl.likelihoods.base import Posterior
from cvxbirl.model.fingerprint import fingerprint
from cvxbirl.model.problem import Problem
from cvxbirl.priors import Product
from cvxbirl.studies.study import Data, Study, World

# For each class: the name that is stored, and the attributes, each stored under its own name.
SCHEMA: dict[type, tuple[str, tuple[str, ...]]] = {
    World: ("World", ("name", "parameters", "expert")),
    Data: ("Data", ("problem",)),
    Posterior: ("Posterior", ("likelihood", "prior")),
    Product: ("Product", ("left", "right")),
    likelihoods.Boltzmann: ("Boltzmann", ("beta",)),
    likelihoods.CausalMaxEnt: ("CausalMaxEnt", ()),
    likelihoods.DecisionGap: ("DecisionGap", ("scale",)),
    likelihoods.PolicyMismatch: ("PolicyMismatch", ("beta",)),
    likelihoods.TrajectoryMaxEnt: ("TrajectoryMaxEnt", ()),
    likelihoods.ValueGap: ("ValueGap", ("power", "margin", "beta")),
    likelihoods.WorstFeatureGap: ("WorstFeatureGap", ()),
    priors.Auto: ("Auto", ()),
    priors.Fixed: ("Fixed", ("weights",)),
    priors.Box: ("Box", ("low", "high")),
    priors.Constrained: ("Constrained", ("function",)),
    priors.Flat: ("Flat", ()),
    priors.Gaussian: ("Gaussian", ("sigma", "mean")),
    priors.Laplace: ("Laplace", ("scale",)),
    priors.RewardNorm: ("RewardNorm", ("weight", "centred")),
    priors.Simplex: ("Simplex", ("signed",)),
}
_ONLY_IF_SET = ("centred",)  # format 1 has no such keys


def identity(study: Study) -> dict[str, Any]:
    """The `study` entry of study.json."""
    return {
        "sources": _describe(study.sources),
        "methods": _describe(study.methods),
        "amounts": _describe(study.amounts),
        "seeds": _describe(study.seeds),
    }


def _describe(value: Any) -> Any:
    if type(value) in SCHEMA:
        name, keys = SCHEMA[type(value)]
        stored = {key: attrgetter(key)(value) for key in keys}
        return [name, _describe({k: v for k, v in stored.items() if k not in _ONLY_IF_SET or v})]
    if isinstance(value, Problem):
        reward = (
            None if value.reward is None else hashlib.sha256(value.reward.tobytes()).hexdigest()
        )
        return [fingerprint(value), reward]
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
        ours = type(value).__module__.startswith("cvxbirl.")  # such as an MDP in a closure
        return [type(value).__name__ if ours else _source(type(value)), _describe(vars(value))]
    return str(value)


def _source(code: Any) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return code.__qualname__

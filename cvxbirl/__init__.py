"""Inverse reinforcement learning on tabular MDPs, with convex programs and exact proofs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from cvxbirl import likelihoods as likelihoods
    from cvxbirl import priors as priors
    from cvxbirl.errors import ConvergenceError as ConvergenceError
    from cvxbirl.errors import CvxbirlError as CvxbirlError
    from cvxbirl.errors import InputError as InputError
    from cvxbirl.errors import InvalidCertificateError as InvalidCertificateError
    from cvxbirl.errors import SolverError as SolverError
    from cvxbirl.errors import UnboundedError as UnboundedError
    from cvxbirl.errors import UnexplainedError as UnexplainedError
    from cvxbirl.files.adapters import from_gymnasium as from_gymnasium
    from cvxbirl.files.adapters import from_mdptoolbox as from_mdptoolbox
    from cvxbirl.files.adapters import from_quantecon as from_quantecon
    from cvxbirl.files.folder import load as load
    from cvxbirl.files.reading import from_tables as from_tables
    from cvxbirl.files.saving import save as save
    from cvxbirl.fitting import methods as methods
    from cvxbirl.fitting.fit import fit as fit
    from cvxbirl.fitting.result import Fit as Fit
    from cvxbirl.fitting.storage import load_fit as load_fit
    from cvxbirl.likelihoods.base import Posterior as Posterior
    from cvxbirl.model.demonstrations import Demonstrations as Demonstrations
    from cvxbirl.model.estimate import estimate as estimate
    from cvxbirl.model.mdp import MDP as MDP
    from cvxbirl.model.problem import Problem as Problem
    from cvxbirl.planning.evaluation import evaluate as evaluate
    from cvxbirl.planning.evaluation import occupancy as occupancy
    from cvxbirl.planning.hard import Plan as Plan
    from cvxbirl.planning.hard import plan as plan
    from cvxbirl.planning.sampling import sample as sample
    from cvxbirl.proofs.certificate import Certificate as Certificate
    from cvxbirl.proofs.certification import assert_optimal as assert_optimal
    from cvxbirl.proofs.certification import certify as certify
    from cvxbirl.proofs.verification import verify as verify
    from cvxbirl.regions.optimality import optimality_region as optimality_region
    from cvxbirl.regions.optimality import value_upper_bound as value_upper_bound
    from cvxbirl.regions.reward_set import RewardSet as RewardSet
    from cvxbirl.studies import plots as plots
    from cvxbirl.studies import worlds as worlds
    from cvxbirl.studies.comparison import compare as compare
    from cvxbirl.studies.sweeps import sweep as sweep

# Names load on first use, so that the command line starts at once.
_MODULES = {
    "likelihoods": "",
    "priors": "",
    "methods": "fitting.",
    "plots": "studies.",
    "worlds": "studies.",
}
_NAMES = {
    "ConvergenceError": "errors",
    "CvxbirlError": "errors",
    "InputError": "errors",
    "InvalidCertificateError": "errors",
    "SolverError": "errors",
    "UnboundedError": "errors",
    "UnexplainedError": "errors",
    "Demonstrations": "model.demonstrations",
    "estimate": "model.estimate",
    "MDP": "model.mdp",
    "Problem": "model.problem",
    "evaluate": "planning.evaluation",
    "occupancy": "planning.evaluation",
    "Plan": "planning.hard",
    "plan": "planning.hard",
    "sample": "planning.sampling",
    "optimality_region": "regions.optimality",
    "value_upper_bound": "regions.optimality",
    "Posterior": "likelihoods.base",
    "from_gymnasium": "files.adapters",
    "from_mdptoolbox": "files.adapters",
    "from_quantecon": "files.adapters",
    "from_tables": "files.reading",
    "load": "files.folder",
    "save": "files.saving",
    "fit": "fitting.fit",
    "Fit": "fitting.result",
    "load_fit": "fitting.storage",
    "Certificate": "proofs.certificate",
    "assert_optimal": "proofs.certification",
    "certify": "proofs.certification",
    "verify": "proofs.verification",
    "RewardSet": "regions.reward_set",
    "compare": "studies.comparison",
    "sweep": "studies.sweeps",
}
__all__ = [*_NAMES, *(name for name in _MODULES if name != "plots")]  # plots needs an extra


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}{name}")
    if name in _NAMES:
        return getattr(import_module(f"{__name__}.{_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_NAMES, *_MODULES])

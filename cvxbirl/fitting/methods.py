"""The named methods. Each is one row of a table: a likelihood times a prior."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from cvxbirl.errors import InputError
from cvxbirl.likelihoods import (
    Boltzmann,
    BradleyTerry,
    CausalMaxEnt,
    DecisionGap,
    MarginPlanning,
    PolicyMargin,
    PolicyMismatch,
    TrajectoryMaxEnt,
    ValueGap,
    WorstFeatureGap,
)
from cvxbirl.likelihoods.base import Likelihood, Posterior
from cvxbirl.likelihoods.margin_planning import PENALTY
from cvxbirl.likelihoods.objectives import Differentiable
from cvxbirl.model.checks import positive
from cvxbirl.model.labels import choice
from cvxbirl.model.problem import Problem
from cvxbirl.priors import (
    Auto,
    Ball,
    Fixed,
    Flat,
    Gaussian,
    Prior,
    RewardNorm,
    Simplex,
    default_norm,
)


def ng_russell() -> Posterior:
    """Ng and Russell (2000), on decisions: make the demonstrated actions lose least."""
    return DecisionGap(scale="pin") * default_norm()


def max_margin() -> Posterior:
    """Ratliff, Bagnell and Zinkevich (2006), on decisions: make them win by a margin."""
    return DecisionGap(scale="margin") * default_norm()


def mwal(signed: bool = False) -> Posterior:
    """Syed and Schapire (2008): beat the expert on the worst feature. `signed` frees the signs.

    It is solved as one linear program, so it is also LPAL (Syed, Bowling and Schapire 2008).
    """
    return WorstFeatureGap() * Simplex(signed)


def apprenticeship() -> Posterior:
    """Abbeel and Ng (2004): the policy whose feature expectations are nearest the expert's."""
    return WorstFeatureGap() * Ball()


def mmp(loss: Any = 1, penalty: float = PENALTY) -> Posterior:
    """Ratliff, Bagnell and Zinkevich (2006): make each trajectory beat its rivals by their loss.

    Args:
        loss: as for `MarginPlanning`. By default 1 for each action off the trajectory.
        penalty: λ, in λ|w|²/2.
    """
    penalty = positive(penalty, "mmp: penalty", or_zero=True)
    return MarginPlanning(loss) * (Gaussian(penalty**-0.5) if penalty else Flat())


def policy_matching(beta: float = 1) -> Posterior:
    """Neu and Szepesvári (2007): match the expert's action frequencies."""
    return PolicyMismatch(beta) * Auto()


def maxent() -> Posterior:
    """Ziebart, Maas, Bagnell and Dey (2008): better trajectories are exponentially likelier."""
    return TrajectoryMaxEnt(discounted=False) * Auto()


def causal_maxent() -> Posterior:
    """Ziebart (2010) and Rust (1987): the expert is soft-optimal."""
    return CausalMaxEnt() * Auto()


def boltzmann(beta: float = 1) -> Posterior:
    """Ramachandran and Amir (2007): the expert takes a softmax of Q*."""
    return Boltzmann(beta) * Auto()


def bradley_terry(beta: float = 1) -> Posterior:
    """Bradley and Terry (1952): of two trajectories, the higher return is likelier preferred."""
    return BradleyTerry(beta) * Auto()


def ng_russell_lp(penalty: float | None = None) -> Posterior:
    """Ng and Russell (2000, section 3): the linear program for a policy known in every state."""
    return PolicyMargin(penalty) * Flat()


def ng_russell_paper() -> Posterior:
    """Ng and Russell's program as Choi and Kim (2011) print it in Lemma 1, on the simplex."""
    return ValueGap() * Simplex()


def maxent_paper() -> Posterior:
    """Maximum entropy as in Choi and Kim's Lemma 5, with rewards discounted along a path."""
    return TrajectoryMaxEnt() * Auto()


def mmp_paper(power: int = 1, margin: float = 0, beta: float = 1) -> Posterior:
    """Maximum margin planning as in Choi and Kim's Lemma 2. Arguments are as for `ValueGap`."""
    return ValueGap(power, margin, beta) * RewardNorm()


def _with_preferences(method: Callable[..., Posterior]) -> Callable[..., Posterior]:
    return wraps(method)(lambda *values, **named: method(*values, **named) * BradleyTerry())


DEFAULT: dict[str, Callable[..., Posterior]] = {
    "ng-russell": ng_russell,
    "max-margin": max_margin,
    "mwal": mwal,
    "policy-matching": policy_matching,
    "maxent": maxent,
    "causal-maxent": causal_maxent,
    "boltzmann": boltzmann,
}
"""The methods that `compare` runs by default, by name."""

METHODS = DEFAULT | {
    "bradley-terry": bradley_terry,
    "causal-maxent+bradley-terry": _with_preferences(causal_maxent),
    "boltzmann+bradley-terry": _with_preferences(boltzmann),
    "maxent+bradley-terry": _with_preferences(maxent),
    "apprenticeship": apprenticeship,
    "mmp": mmp,
    "ng-russell-lp": ng_russell_lp,
    "ng-russell-paper": ng_russell_paper,
    "mmp-paper": mmp_paper,
    "maxent-paper": maxent_paper,
}
"""Every named method: the name that `fit` takes, and the function that gives its posterior."""


def resolve(
    method: str | Posterior | Likelihood, prior: Prior | None = None
) -> tuple[str, Posterior]:
    """A method's name and posterior. A likelihood alone gets its default prior."""
    if isinstance(method, str):
        name = choice(method, METHODS, "method")
        return name, with_prior(METHODS[name](), prior)
    posterior = method * method.default_prior if isinstance(method, Likelihood) else method
    if not isinstance(posterior, Posterior):
        raise InputError(
            f'{method!r} is not a method. Give a name such as "causal-maxent", or a likelihood '
            "times a prior."
        )
    posterior = with_prior(posterior, prior)
    return repr(posterior), posterior


def with_prior(posterior: Posterior, prior: Prior | None) -> Posterior:
    """`prior` replaces the method's own. But `Fixed` multiplies it, and a constraint `Auto`."""
    if prior is None:
        return posterior
    if not isinstance(prior, Prior):
        raise InputError(f"prior must be one such as cvxbirl.priors.Gaussian(1), not {prior!r}.")
    if all(isinstance(factor, Fixed) for factor in prior.factors):
        return posterior * prior
    if Auto() in posterior.prior.factors and all(factor.is_constraint for factor in prior.factors):
        return posterior.likelihood * Auto() * prior
    return posterior.likelihood * prior


def require_probability(name: str, likelihood: Likelihood, problem: Problem, place: str) -> None:
    """Refuse a problem or a method that gives no probability of observed trajectories."""
    if not isinstance(problem, Problem) or not (problem.demos or problem.preferences):
        raise InputError(f"{place} needs a Problem with demonstrations.")
    objective = likelihood.objective(problem)
    if not (isinstance(objective, Differentiable) and objective.is_probability):
        raise InputError(
            f"{place} compares probabilities of the demonstrations, and {name} gives none. Use "
            "a method such as causal-maxent or boltzmann."
        )

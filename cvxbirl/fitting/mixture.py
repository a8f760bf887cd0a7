"""`fit_mixture`: hidden types, by Newton's method on all weights and shares at once.

The likelihood is Σ_i log Σ_t share_t · P_t(trajectory i); likelihoods/mixture.py has its
derivatives. It has local maxima, so it is climbed from several splits of the pooled fit. The
shares may depend on the first state, where mixture_first_states.py finds that they do.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import add

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.special import softmax

from cvxbirl import switches
from cvxbirl.errors import InputError, SolverError, UnboundedError, needs_memory
from cvxbirl.fitting import mixture_first_states as first_states
from cvxbirl.fitting.ascent import KINKED_TOLERANCE, SMOOTH_TOLERANCE
from cvxbirl.fitting.auto import settled_prior
from cvxbirl.fitting.fit import Findings, findings_of, fit
from cvxbirl.fitting.methods import require_probability, resolve
from cvxbirl.fitting.mixture_assembly import assemble
from cvxbirl.fitting.mixture_starts import split_starts
from cvxbirl.fitting.mode import find_mode
from cvxbirl.fitting.task import Options
from cvxbirl.likelihoods.base import Likelihood, Posterior
from cvxbirl.likelihoods.mixture import Layout, Types, TypesPoint
from cvxbirl.model.checks import whole
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Seed
from cvxbirl.numerics.threads import one_thread
from cvxbirl.optimise.bundle import bundle
from cvxbirl.optimise.concave import OutsideDomain
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.newton import newton
from cvxbirl.optimise.target import Maximum, Target
from cvxbirl.optimise.trace import Trace
from cvxbirl.priors import Fixed, Prior
from cvxbirl.results.fit import Fit
from cvxbirl.results.mixture import Mixture
from cvxbirl.results.weights import columns

MAX_CELLS = 100_000_000  # types times trajectories times unknowns
FIRST_STATES_IGNORED = (
    "The first state may tell of the type, but a fit that allows for that did not converge, so "
    "this one ignores it. Fit fewer types, or raise `max_iterations`."
)


@one_thread
@needs_memory("fitting hidden types", "types, features or trajectories")
def fit_mixture(
    problem: Problem,
    types: int = 2,
    method: str | Posterior | Likelihood = "causal-maxent",
    shared: Iterable[str] = (),
    *,
    prior: Prior | None = None,
    starts: int = 6,
    max_iterations: int = 1000,
    rng: Seed = 0,
) -> Mixture:
    """Fit hidden types of expert, each with weights of its own. A trajectory is of one type.

    If the data show that the first state tells of the type, the shares depend on it.

    Args:
        problem: with demonstrations. Long trajectories tell the types apart best.
        types: how many. Compare `bic` to choose: lower is better.
        method: one whose likelihood is a probability: "causal-maxent", "boltzmann" or "maxent".
        shared: the names of the features whose weight is the same for all types.
        prior: on each type's weights, as for `fit`. By default the fit is by maximum likelihood,
            unless that leaves a type's weights undetermined.
        starts: the likelihood has local maxima, so it is climbed from this many.
        max_iterations: for each start.
        rng: a seed or generator for the starts.
    """
    name, posterior = resolve(method, prior)
    if posterior.likelihood.reads_preferences:
        raise InputError(
            "fit_mixture sorts demonstrations into types, and nothing says whose each preference "
            "is. Use causal-maxent, boltzmann or maxent."
        )
    require_probability(name, posterior.likelihood, problem, "fit_mixture")
    mixed = Types(posterior.likelihood, problem, _layout(problem, types, shared))
    pooled = fit(problem, posterior, errors="hessian", restarts=0)
    priors = [settled_prior(posterior.prior, pooled.record.auto_weight)] * types
    trace = Trace(whole(max_iterations, "max_iterations", 1))
    target = _target(mixed, pooled, priors)
    generator = np.random.default_rng(rng)
    guesses = list(split_starts(mixed, pooled, target, whole(starts, "starts", 1), generator))
    best = _highest(mixed, target, guesses, trace)
    best, notes = _given_first_states(best, guesses, pooled, priors, trace)
    mixed = best.at.point.types
    target = _target(mixed, pooled, priors)
    # Each type's own members say what they leave undetermined, and so what `Auto` is for it.
    each_type = list(_each_type(mixed, best.at.point, posterior))
    alone = [_on_its_members(*own) for own in each_type]
    tuned = [settled_prior(posterior.prior, found.auto_weight) for found in alone]
    if tuned != priors:
        priors = tuned
        target = _target(mixed, pooled, priors)
        weights = np.array([found.weights for found in alone])
        guess = mixed.layout.packed(weights, best.at.point.shares)
        guess[mixed.layout.odds] = best.at.weights[mixed.layout.odds]
        best = _highest(mixed, target, [guess], trace)
    # As for one fit, the errors come from the weakest priors that the evidence does not reject.
    weakest = list(priors)
    for t, own in enumerate(each_type):
        if alone[t].auto_weight:
            weight = _on_its_members(*own, weakest=True).auto_weight
            weakest[t] = settled_prior(posterior.prior, weight)
    cautious = best
    if weakest != priors:
        target = _target(mixed, pooled, weakest)
        cautious = _highest(mixed, target, [best.at.weights], trace)
    return assemble(name, posterior, mixed, best, alone, target, cautious, notes)


def _given_first_states(
    constant: Maximum[TypesPoint],
    guesses: list[Array],
    pooled: Fit,
    priors: list[Prior],
    trace: Trace,
) -> tuple[Maximum[TypesPoint], list[str]]:
    """The maximum with shares that depend on the first state, if the data call for it; and notes.

    Args:
        constant: the maximum with constant shares.
        guesses: where the climbs to it started.
    """
    point = constant.at.point
    types, count = point.membership.T.shape
    if types == 1:
        return constant, []

    def climbed(mixed: Types, starts: list[Array]) -> Maximum[TypesPoint]:
        return _highest(mixed, _target(mixed, pooled, priors), starts, trace)

    def widened(mixed: Types, unknowns: Array) -> Array:
        shares = softmax(np.append(0, unknowns[point.layout.odds]))
        return mixed.layout.packed(unknowns[point.layout.columns], shares)

    found = []
    notes = []
    for covariates in first_states.candidates(point.types.problem, MAX_CELLS // (types**2 * count)):
        if first_states.is_promising(point, covariates):
            mixed = point.types.given(covariates)
            try:
                found.append(climbed(mixed, [widened(mixed, point.unknowns)]).at.point)
            except SolverError:
                notes = [FIRST_STATES_IGNORED]
    chosen = first_states.best_of(point, found)
    if chosen is point:
        return constant, notes
    starts = [chosen.unknowns, *(widened(chosen.types, guess) for guess in guesses)]
    return climbed(chosen.types, starts), []


def _on_its_members(
    members: Problem, posterior: Posterior, weights: Array, weakest: bool = False
) -> Findings:
    """What one type's members say by themselves. The search starts at the mixture's maximum."""
    options = Options(errors=None, restarts=0, start=weights, weakest=weakest)
    found = findings_of(find_mode(members, posterior, options))
    if not (found.converged or weakest):
        raise SolverError(
            "fit_mixture did not converge on one type's members. Add a Gaussian prior, or fit "
            "fewer types."
        )
    return found


def _layout(problem: Problem, types: int, shared: Iterable[str]) -> Layout:
    """Where each type's weights lie among the unknowns, for a size within the limits."""
    assert problem.demos is not None
    names = problem.feature_names
    count = len(problem.demos)
    if whole(types, "types", 1) > count:
        raise InputError(
            f"{types} types need as many trajectories, and there are {count}. Use fewer."
        )
    if len(names) > switches.DENSE_WEIGHTS or types**2 * count * len(names) > MAX_CELLS:
        raise InputError(
            f"fit_mixture is limited to {switches.DENSE_WEIGHTS} weights, and to {MAX_CELLS:,} "
            "for the square of the types times trajectories times weights. Use fewer of them."
        )
    mask = np.zeros(len(names), bool)
    mask[columns(names, [shared] if isinstance(shared, str) else shared, "shared")] = True
    if mask.all() and types > 1:
        raise InputError("shared: every weight is shared, so the types cannot differ. Share fewer.")
    return Layout.of(types, mask)


def _target(mixed: Types, pooled: Fit, priors: list[Prior]) -> Target[TypesPoint]:
    """The log posterior of all the unknowns, with a prior for each type."""
    layout = mixed.layout
    problem = mixed.problem
    assert pooled.uncertainty is not None
    spread = np.ones(layout.size)
    spread[layout.columns] = pooled.uncertainty.spread
    densities = (
        _placed(p.density_in(problem), own, layout.size) for p, own in zip(priors, layout.columns)
    )

    on_slopes = sp.eye_array(layout.size, format="csr")[layout.slopes]
    on_slopes /= np.sqrt(2) * first_states.SLOPE_SD
    of_odds = LogDensity.flat(layout.size, root=on_slopes, target=np.zeros(len(layout.slopes)))

    def function(unknowns: Array, warm: TypesPoint | None) -> TypesPoint:
        try:
            return mixed.at(unknowns, warm)
        except (UnboundedError, SolverError):
            raise OutsideDomain from None

    kinked = mixed.objective.kinked
    return Target(
        reduce(add, densities, of_odds),
        spread,
        _ignored(layout, (pooled.unidentified * pooled.uncertainty.spread).T),
        function=function,
        size=abs(pooled.log_likelihood) or 1,
        relative_tolerance=KINKED_TOLERANCE * layout.size if kinked else SMOOTH_TOLERANCE,
    )


def _placed(density: LogDensity, own: Array, size: int) -> LogDensity:
    """One type's prior, as a density on all the unknowns."""
    return density.in_basis(sp.eye_array(size, format="csr")[own])


def _ignored(layout: Layout, null: Array) -> Array:
    """The directions, in x, that move every type's weights within the span of `null`."""
    if not null.size:
        return np.zeros((layout.size, 0))
    seen = scipy.linalg.null_space(null.T).T
    picks = np.eye(layout.size)
    return scipy.linalg.null_space(
        np.vstack([*(seen @ picks[own] for own in layout.columns), picks[layout.odds]])
    )


def _highest(
    mixed: Types, target: Target[TypesPoint], starts: Iterable[Array], trace: Trace
) -> Maximum[TypesPoint]:
    """The highest maximum that a climb from any of the starts converges to."""
    climb = bundle if mixed.objective.kinked else newton
    found = [maximum for start in starts if (maximum := climb(target, start, trace))]
    best = max(found, key=lambda maximum: (maximum.converged, maximum.at.value), default=None)
    if best and not best.converged and (best.at.point.copies @ best.at.point.membership).min() < 1:
        raise SolverError(
            "fit_mixture did not converge, since a type dwindles to less than one trajectory. "
            "Fit fewer types."
        )
    if best is None or not best.converged:
        remedy = "Raise `max_iterations`" if trace.reached_limit else "Add a Gaussian prior"
        raise SolverError(f"fit_mixture converged from no start. {remedy}, or fit fewer types.")
    return best


def _each_type(
    mixed: Types, point: TypesPoint, posterior: Posterior
) -> Iterator[tuple[Problem, Posterior, Array]]:
    """Each type's members, its posterior with the shared weights held, and its weights."""
    layout = mixed.layout
    names = np.array(mixed.problem.feature_names)
    shared = (layout.columns == layout.columns[0]).all(axis=0) & (len(layout.columns) > 1)
    for membership, weights in zip(point.membership.T, point.unknowns[layout.columns]):
        held = posterior * Fixed(dict(zip(names[shared], weights[shared])))
        yield mixed.members(membership), held, weights

"""`fit_mixture`: hidden types, by Newton's method on all weights and shares at once."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from cvxbirl.errors import InputError, SolverError, UnboundedError, needs_memory
from cvxbirl.fitting import remarks
from cvxbirl.fitting.ascent import KINKED_TOLERANCE, SMOOTH_TOLERANCE
from cvxbirl.fitting.discount import require_probability
from cvxbirl.fitting.fit import fit
from cvxbirl.fitting.inference.identification import DENSE_WEIGHTS
from cvxbirl.fitting.inference.uncertainty import RESTS_ON, Covariance, DenseInverses, Uncertainty
from cvxbirl.fitting.methods import resolve
from cvxbirl.fitting.mixtures.result import Mixture
from cvxbirl.fitting.mode import settled_prior
from cvxbirl.fitting.result import Fit
from cvxbirl.fitting.weights import columns
from cvxbirl.likelihoods.base import Likelihood, Posterior
from cvxbirl.likelihoods.mixture import Layout, Types, TypesPoint
from cvxbirl.model.checks import whole
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Seed
from cvxbirl.numerics.threads import one_thread
from cvxbirl.optimise.active import free_directions
from cvxbirl.optimise.bundle import bundle
from cvxbirl.optimise.density import LogDensity, nearest
from cvxbirl.optimise.newton import newton
from cvxbirl.optimise.target import Maximum, OutsideDomain, Target
from cvxbirl.optimise.trace import Trace
from cvxbirl.priors import Fixed, Prior

MAX_CELLS = 100_000_000  # types times trajectories times unknowns
HALVINGS = 10  # of a start's distance from the pooled fit, until its values are finite
FEW_MEMBERS = 2  # trajectories; a type with fewer describes no group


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
    priors = [settled_prior(posterior.prior, pooled.provenance["auto_weight"])] * types
    trace, target = (
        Trace(whole(max_iterations, "max_iterations", 1)),
        _target(mixed, pooled, priors),
    )
    guesses = _starts(mixed, pooled, target, whole(starts, "starts", 1), np.random.default_rng(rng))
    best = _highest(mixed, target, guesses, trace)
    fits = list(_type_fits(mixed, best.at.point, method, prior))
    # Auto is settled for each type on its own members, and one that they leave open needs a prior.
    tuned = [settled_prior(posterior.prior, each.provenance["auto_weight"]) for each in fits]
    if tuned != priors:
        target = _target(mixed, pooled, priors := tuned)
        start = mixed.layout.packed(np.array([each.weights for each in fits]), best.at.point.shares)
        best = _highest(mixed, target, [start], trace)
    return _mixture(mixed, target, best, fits, priors)


def _layout(problem: Problem, types: int, shared: Iterable[str]) -> Layout:
    assert problem.demos is not None
    names, count = problem.feature_names, len(problem.demos)
    if whole(types, "types", 1) > count:
        raise InputError(
            f"{types} types need as many trajectories, and there are {count}. Use fewer."
        )
    if len(names) > DENSE_WEIGHTS or types**2 * count * len(names) > MAX_CELLS:
        raise InputError(
            f"fit_mixture is limited to {DENSE_WEIGHTS} weights, and to {MAX_CELLS:,} for the "
            "square of the types times trajectories times weights. Use fewer of them."
        )
    mask = np.zeros(len(names), bool)
    mask[columns(names, [shared] if isinstance(shared, str) else shared, "shared")] = True
    if mask.all() and types > 1:
        raise InputError("shared: every weight is shared, so the types cannot differ. Share fewer.")
    return Layout.of(types, mask)


def _target(mixed: Types, pooled: Fit, priors: list[Prior]) -> Target[TypesPoint]:
    layout, features = mixed.layout, mixed.problem.features
    assert pooled.uncertainty is not None
    spread = np.ones(layout.size)
    spread[layout.columns] = pooled.uncertainty.spread
    densities = (
        _placed(p.density(features), own, layout.size) for p, own in zip(priors, layout.columns)
    )

    def function(unknowns: Array, warm: TypesPoint | None) -> TypesPoint:
        try:
            return mixed.at(unknowns, warm)
        except (UnboundedError, SolverError):
            raise OutsideDomain from None

    kinked = mixed.objective.kinked
    return Target(
        reduce(add, densities),
        spread,
        _ignored(layout, (pooled.unidentified * pooled.uncertainty.spread).T),
        function=function,
        size=abs(pooled.log_likelihood) or 1,
        relative_tolerance=KINKED_TOLERANCE * layout.size if kinked else SMOOTH_TOLERANCE,
    )


def _placed(density: LogDensity, own: Array, size: int) -> LogDensity:
    """One type's prior, as a density on all the unknowns."""
    pick = sp.eye_array(size, format="csr")[own]
    placed = LogDensity.flat(
        size, root=density.root @ pick, target=density.target, absolute=density.absolute @ pick
    )
    placed.low[own], placed.high[own] = density.low, density.high
    if density.custom or density.sums_to_one or density.unit_ball:
        zeros, ones = np.zeros(len(own)), np.ones(len(own))
        return replace(placed, custom=(lambda all_: density.constraints(zeros, ones, all_[own]),))
    return placed


def _ignored(layout: Layout, null: Array) -> Array:
    """The directions, in x, that move every type's weights within the span of `null`."""
    if not null.size:
        return np.zeros((layout.size, 0))
    seen, picks = scipy.linalg.null_space(null.T).T, np.eye(layout.size)
    return scipy.linalg.null_space(
        np.vstack([*(seen @ picks[own] for own in layout.columns), picks[layout.odds]])
    )


def _starts(
    mixed: Types,
    pooled: Fit,
    target: Target[TypesPoint],
    count: int,
    generator: np.random.Generator,
) -> Iterator[Array]:
    """Sort the trajectories by how they pull the pooled fit, and let each group pull it alone.

    The first start sorts them along the direction in which they disagree most; the rest, at random.
    """
    layout, copies, types = mixed.layout, mixed.demos.weights, len(mixed.layout.columns)
    point, spread = mixed.objective.at(pooled.weights), target.spread[layout.columns[0]]
    assert point.scores is not None
    precision = target.density.precision.toarray()[np.ix_(*[layout.columns[0]] * 2)]
    sizes, axes = np.linalg.eigh((point.curvature.dense + precision) / np.outer(spread, spread))
    kept = sizes > 1e-10 * sizes[-1]
    whitening = axes[:, kept] / np.sqrt(sizes[kept]) / spread[:, None]
    pulls = point.scores.by_trajectory @ whitening
    pulls -= np.average(pulls, 0, copies)
    scatter = pulls.T @ (copies[:, None] * pulls)
    centre = layout.packed(np.tile(pooled.weights, (types, 1)), np.ones(types))
    for number in range(count if types > 1 and kept.any() else 1):
        direction = generator.standard_normal(len(scatter))
        if not number and kept.any():
            direction = np.linalg.eigh(scatter)[1][:, -1]
        groups = np.array_split(np.argsort(pulls @ direction, kind="stable"), types)
        means = np.array([np.average(pulls[group], 0, copies[group]) for group in groups])
        weights = pooled.weights + copies.sum() * means @ whitening.T
        move = layout.packed(weights, np.array([copies[group].sum() for group in groups])) - centre
        move /= max(
            1, np.linalg.norm(move * target.spread) / (1 + np.linalg.norm(centre * target.spread))
        )
        guesses = (
            nearest(target.density, centre + move / 2**k, 1 / target.spread)
            for k in range(HALVINGS)
        )
        yield next(filter(target.at, guesses), centre)


def _highest(
    mixed: Types, target: Target[TypesPoint], starts: Iterable[Array], trace: Trace
) -> Maximum[TypesPoint]:
    climb = bundle if mixed.objective.kinked else newton
    found = [maximum for start in starts if (maximum := climb(target, start, trace))]
    best = max(found, key=lambda maximum: (maximum.converged, maximum.at.value), default=None)
    if best is None or not best.converged:
        remedy = "Raise `max_iterations`" if trace.reached_limit else "Add a Gaussian prior"
        raise SolverError(f"fit_mixture converged from no start. {remedy}, or fit fewer types.")
    return best


def _type_fits(
    mixed: Types, point: TypesPoint, method: str | Posterior | Likelihood, prior: Prior | None
) -> Iterator[Fit]:
    """Each type fitted to its members alone, with the shared weights held."""
    layout, names = mixed.layout, np.array(mixed.problem.feature_names)
    shared = (layout.columns == layout.columns[0]).all(axis=0) & (len(layout.columns) > 1)
    name, posterior = resolve(method, prior)
    for membership, weights in zip(point.membership.T, point.unknowns[layout.columns]):
        held = posterior * Fixed(dict(zip(names[shared], weights[shared])))
        alone = fit(mixed.members(membership), held, start=weights, errors=None, restarts=0)
        yield replace(alone, method=name)


def _mixture(
    mixed: Types,
    target: Target[TypesPoint],
    best: Maximum[TypesPoint],
    alone: list[Fit],
    priors: list[Prior],
) -> Mixture:
    point, layout, total = best.at.point, mixed.layout, mixed.demos.weights.sum()
    gradient = point.gradient + target.density.gradient(point.unknowns)
    free = free_directions(target, point.unknowns, gradient)
    inverses = DenseInverses(target, free, total)
    covariance = inverses(point.information)(np.eye(layout.size))
    uninformed = inverses.uninformed(point.information)
    order = np.argsort(-point.shares, kind="stable")
    fits = []
    for t in order:
        own, names = layout.columns[t], mixed.problem.feature_names
        held = Fixed(dict(zip(names, point.unknowns[own])))
        there = fit(
            mixed.members(point.membership[:, t]),
            mixed.likelihood * priors[t] * held,
            errors=None,
            restarts=0,
        )
        # Holding every weight gives the policy and the likelihood there, but says nothing else.
        kept = {name: getattr(there, name) for name in _AT_THE_WEIGHTS}
        result = replace(alone[t], **kept, prior=repr(priors[t]), gap=best.gap)
        fits.append(
            _with_errors(
                result, covariance[np.ix_(own, own)], uninformed[own], free[own], target.spread[own]
            )
        )
    to_shares = np.zeros((len(order), layout.size))
    to_shares[:, layout.odds] = (np.diag(point.shares) - np.outer(point.shares, point.shares))[
        :, 1:
    ]
    share_errors = np.sqrt(np.sum(to_shares @ covariance * to_shares, axis=1).clip(0))
    share_errors[np.linalg.norm(uninformed[layout.odds]) > RESTS_ON] = np.nan
    unknowns = free.shape[1] - target.idle.shape[1]
    return Mixture(
        fits=tuple(fits),
        shares=point.shares[order],
        share_errors=share_errors[order],
        membership=point.membership[:, order],
        trajectories=mixed.demos.names,
        log_likelihood=point.value,
        bic=unknowns * np.log(total) - 2 * point.value,
        notes=tuple(_notes(point.shares[order] * total, share_errors)),
    )


_AT_THE_WEIGHTS = (
    "weights",
    "reward",
    "unfolded_reward",
    "policy",
    "objective",
    "log_likelihood",
    "ties",
    "problem",
)


def _with_errors(
    result: Fit, covariance: Array, uninformed: Array, free: Array, spread: Array
) -> Fit:
    """The arrays are one type's rows of those over all the unknowns."""
    names = result.feature_names
    held = np.linalg.norm(free, axis=1) < RESTS_ON
    unknown = (np.linalg.norm(uninformed, axis=1) > RESTS_ON) & ~held
    axes, lengths, _ = np.linalg.svd(uninformed, full_matrices=False)
    return replace(
        result,
        standard_errors=np.where(held | unknown, np.nan, np.sqrt(covariance.diagonal().clip(0))),
        uncertainty=Uncertainty(
            spread, axes[:, lengths > RESTS_ON], Covariance(covariance, "hessian")
        ),
        notes=(
            *result.notes,
            *remarks.missing("held", names, held),
            *remarks.missing("uninformed", names, unknown),
        ),
    )


def _notes(members: Array, share_errors: Array) -> Iterator[str]:
    if len(members) > 1 and members.min() < FEW_MEMBERS:
        yield f"The last type has only {members.min():.1f} trajectories. Fit fewer types."
    if np.isnan(share_errors).any():
        yield "The data do not tell the types apart, so the shares mean nothing. Fit fewer types."

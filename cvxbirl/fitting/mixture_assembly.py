"""A mixture's maximum as a result: a fit for each type, with errors from the whole Hessian.

The covariance of all weights and log-odds is the inverse of the observed information, and a type's
is its own block of that. The shares are the softmax of the log-odds, so their errors follow by the
delta method. If they depend on the first state, the luck of the first states adds to that.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cvxbirl.fitting.auto import settled_prior
from cvxbirl.fitting.covariance import FEW_TRAJECTORIES, DenseInverses, default_of
from cvxbirl.fitting.fit import Findings, as_fit
from cvxbirl.fitting.model_error import model_error
from cvxbirl.fitting.task import Options
from cvxbirl.likelihoods.base import Posterior
from cvxbirl.likelihoods.mixture import Types, TypesPoint
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.target import Maximum, Target
from cvxbirl.results import remarks
from cvxbirl.results.fit import Fit
from cvxbirl.results.mixture import Mixture
from cvxbirl.results.uncertainty import RESTS_ON, Covariance, Uncertainty

FEW_MEMBERS = 2  # trajectories; a type with fewer describes no group


def assemble(
    name: str,
    posterior: Posterior,
    mixed: Types,
    best: Maximum[TypesPoint],
    alone: list[Findings],
    target: Target[TypesPoint],
    cautious: Maximum[TypesPoint],
    notes: list[str],
) -> Mixture:
    """The mixture at its maximum, `best`.

    Args:
        alone: what each type's members say by themselves.
        cautious: the maximum of `target`, under the weakest priors. The errors come from it.
        notes: on the search.
    """
    point = best.at.point
    layout = mixed.layout
    total = mixed.demos.weights.sum()
    wide = cautious.at.point
    gradient = wide.gradient + target.density.gradient(wide.unknowns)
    free = target.free_directions(wide.unknowns, gradient)
    inverses = DenseInverses(target, free, total)
    inverse = inverses(wide.information)(np.eye(layout.size))

    def gradient_in(problem: Problem) -> Array:
        return Types(mixed.likelihood, problem, layout).at(wide.unknowns).gradient

    whole = _covariance(wide, inverse, target)
    whole = whole.allowing_for(model_error(mixed.problem, gradient_in, inverse))
    shift = wide.unknowns - point.unknowns
    covariance = whole.matrix + np.outer(shift, shift)
    uninformed = inverses.uninformed(wide.information)
    order = np.argsort(-point.shares, kind="stable")
    fits = []
    for t in order:
        own = layout.columns[t]
        result = _type_fit(name, posterior, best, t, alone[t])
        part = replace(whole, matrix=covariance).part(own)
        fits.append(_with_errors(result, part, uninformed[own], free[own], target.spread[own]))
    to_shares = point.share_gradients
    units = mixed.units
    luck = units.copies @ units.totals(point.own_shares - point.shares) ** 2 / total**2
    share_errors = np.sqrt(np.sum(to_shares @ covariance * to_shares, axis=1).clip(0) + luck)
    share_errors[np.linalg.norm(uninformed[layout.odds]) > RESTS_ON] = np.nan
    unknowns = free.shape[1] - target.movable_null.shape[1]
    return Mixture(
        fits=tuple(fits),
        shares=point.shares[order],
        share_errors=share_errors[order],
        membership=point.membership[:, order],
        trajectories=mixed.demos.names,
        log_likelihood=point.value,
        bic=unknowns * np.log(total) - 2 * point.value,
        notes=(*_notes(point, share_errors), *notes),
        shares_by_start=_shares_by_start(point, order),
    )


def _shares_by_start(point: TypesPoint, order: Array) -> dict[str, Array]:
    """The shares in this order of the types, for each first state, if they depend on it."""
    if point.layout.covariates is None:
        return {}
    demos = point.types.demos
    labels = point.types.problem.mdp.states
    states, examples = np.unique(demos.state[demos.firsts], return_index=True)
    return {labels[state]: point.own_shares[row, order] for state, row in zip(states, examples)}


def _type_fit(
    name: str, posterior: Posterior, best: Maximum[TypesPoint], index: int, alone: Findings
) -> Fit:
    """One type's fit of its members, from the mixture's own evaluation at its weights."""
    point = best.at.point
    members = point.types.members(point.membership[:, index])
    weights = point.unknowns[point.layout.columns[index]]
    there = point.points[index]
    prior = settled_prior(posterior.prior, alone.auto_weight)
    found = replace(
        alone,
        weights=weights,
        log_likelihood=float((point.copies * point.membership[:, index]) @ there.by_trajectory),
        log_prior=float(prior.density_in(members).value(weights)),
        gap=best.gap,
        point=there,
        behaviour=there.behaviour,
        is_of_a_sample=False,  # who is a member is estimated too
    )
    result = as_fit(name, members, posterior, found, Options(errors=None, restarts=0), rng=0)
    if len(point.points) == 1:
        return result
    # One type's members have no AIC.
    data = replace(result.record.data, parameters=None)
    return replace(result, record=replace(result.record, data=data))


def _covariance(point: TypesPoint, inverse: Array, target: Target[TypesPoint]) -> Covariance:
    """From the inverse Hessian, or clustered if people differ within their types too."""
    plain = Covariance(inverse, "hessian")
    units = point.types.units
    groups = units.copies.sum()
    if groups < 2:
        return plain
    pulls = units.totals(point.mean_scores) @ inverse
    held = target.density.root @ inverse
    scatter = pulls.T @ (units.copies[:, None] * pulls) * groups / (groups - 1)
    clustered = Covariance(scatter + 2 * held.T @ held, "clustered", groups - 1)
    few = round(groups) in FEW_TRAJECTORIES
    return default_of(plain, clustered, scatter, 1 / target.spread, few, units.are_named)


def _with_errors(
    result: Fit, covariance: Covariance, uninformed: Array, free: Array, spread: Array
) -> Fit:
    """The arrays are one type's rows of those over all the unknowns."""
    names = result.feature_names
    held = np.linalg.norm(free, axis=1) < RESTS_ON
    unknown = (np.linalg.norm(uninformed, axis=1) > RESTS_ON) & ~held
    axes, lengths, _ = np.linalg.svd(uninformed, full_matrices=False)
    return replace(
        result,
        standard_errors=np.where(
            held | unknown, np.nan, np.sqrt(covariance.matrix.diagonal().clip(0))
        ),
        uncertainty=Uncertainty(spread, axes[:, lengths > RESTS_ON], covariance),
        notes=(
            *result.notes,
            *remarks.missing("held", names, held),
            *remarks.missing("uninformed", names, unknown),
        ),
    )


def _notes(point: TypesPoint, share_errors: Array) -> Iterator[str]:
    members = point.shares * point.copies.sum()
    if point.layout.covariates is not None:
        yield (
            "The first state tells of the type, so the shares depend on it (`shares_by_start`). "
            "Those shown are of all the trajectories."
        )
    if len(members) > 1 and members.min() < FEW_MEMBERS:
        yield f"The last type has only {members.min():.1f} trajectories. Fit fewer types."
    if np.isnan(share_errors).any():
        yield "The data do not tell the types apart, so the shares mean nothing. Fit fewer types."

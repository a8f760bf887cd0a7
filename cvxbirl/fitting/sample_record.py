"""What a table or a test needs to know of a fit's sample and prior.

AIC and the likelihood-ratio test count the unknowns: the weights, less those that the prior fixes,
the unidentified directions that leave those alone, and one if they must add up to 1.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from cvxbirl.likelihoods.base import Joint, Likelihood
from cvxbirl.likelihoods.bradley_terry import BradleyTerry
from cvxbirl.likelihoods.scores import Units
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.support import Support
from cvxbirl.priors import Flat, Prior
from cvxbirl.results.record import PreferenceRecord, SampleRecord

NO_PART = 1e-7  # a weight with a smaller entry than this has no part in a direction of length 1


def preference_record(likelihood: Likelihood, data: Problem) -> PreferenceRecord | None:
    """Of the preferences in the data that the likelihood read, if there are any."""
    if data.preferences is None:
        return None
    judge = likelihood.comparisons if isinstance(likelihood, Joint) else likelihood
    beta = judge.beta if isinstance(judge, BradleyTerry) else None
    return PreferenceRecord(round(data.preferences.counts.sum()), beta)


def sample_record(
    problem: Problem, prior: Prior, null: Array, is_probability: bool
) -> SampleRecord:
    """For a prior with `Auto` settled, and the (K, D) orthonormal unidentified directions."""
    constraints = [factor for factor in prior.factors if factor.is_constraint]
    densities = (factor.density(problem.features) for factor in constraints)
    support = sum(densities, LogDensity.flat(len(null))).support
    fixed = support.low == support.high
    logs = [problem.demos] if problem.demos else []
    if problem.preferences is not None:
        logs += [problem.preferences.better, problem.preferences.worse]
    choices = [column for log in logs for column in (log.trajectory, log.action, log.weights)]
    places = [column for log in logs for column in (log.state, log.goals)]
    demos = problem.demos
    only_preferences = problem.demos is None and problem.preferences is not None
    return SampleRecord(
        decisions=0 if only_preferences else round(problem.counts.sum()),
        trajectories=round(problem.demos.weights.sum()) if problem.demos else None,
        clusters=int(demos.cluster.max()) + 1 if demos and Units.of(problem).are_named else None,
        model_is_estimated=problem.mdp.variation is not None,
        has_goals=problem.has_goals,
        choices_sha256=_hash(choices) if logs else None,
        demonstrations_sha256=_hash(choices + places) if logs else None,
        is_probability=is_probability,
        penalised=any(f != Flat() and not f.is_constraint for f in prior.factors),
        fixed=tuple(problem.feature_names[k] for k in np.flatnonzero(fixed)),
        parameters=_parameters(support, fixed, null),
    )


def _parameters(support: Support, fixed: Array, null: Array) -> int | None:
    """The number of free, identified weights. A user's own constraints cannot be counted."""
    if support.needs_solver:
        return None
    held = null[fixed]
    unidentified = null.shape[1] - (np.linalg.matrix_rank(held, NO_PART) if held.size else 0)
    return max(0, int((~fixed).sum() - unidentified - support.sums_to_one))


def _hash(columns: Iterable[Array]) -> str:
    return hashlib.sha256(b"".join(np.asarray(c, "<f8").tobytes() for c in columns)).hexdigest()

"""`sample_posterior`: draws of the weights, made until they can be trusted.

The chains start at the posterior's mode. While too many trajectories diverge, the step is tuned
smaller. While the chains disagree or are worth too few independent draws, they are doubled in
length and thinned. Draws that still fail either check are refused.
"""

from dataclasses import dataclass

import numpy as np

from cvxbirl import __version__
from cvxbirl.errors import ConvergenceError, InputError, SamplingError, needs_memory
from cvxbirl.fitting.fit import fit
from cvxbirl.fitting.methods import resolve
from cvxbirl.fitting.progress import progress_line
from cvxbirl.fitting.sample_record import preference_record
from cvxbirl.fitting.task import Options
from cvxbirl.likelihoods.base import Likelihood, Posterior
from cvxbirl.likelihoods.scores import Units
from cvxbirl.model.checks import whole
from cvxbirl.model.endless import refuse_endless
from cvxbirl.model.fingerprint import fingerprint
from cvxbirl.model.noise import REPLICATES
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Seed
from cvxbirl.numerics.threads import one_thread
from cvxbirl.optimise.support import Support
from cvxbirl.priors import Auto, Prior
from cvxbirl.results import remarks
from cvxbirl.results.draws import Draws
from cvxbirl.results.fit import Fit
from cvxbirl.results.record import DrawsRecord
from cvxbirl.results.storage import departures
from cvxbirl.sampling.chains import Chains
from cvxbirl.sampling.diagnostics import Diagnostics
from cvxbirl.sampling.propriety import require_proper
from cvxbirl.sampling.target import Evaluator, LogPosterior, prepare

ACCEPTANCES = 0.7, 0.9, 0.98  # the step is tuned to each in turn, while trajectories diverge
DIVERGING = 0.005  # the largest share of divergent trajectories that is let pass, with a note
FEWEST_DRAWS = 10  # of a chain; fewer have no diagnostics
FEWEST_JUDGED = 100  # a chain is at least this long, however few of its draws are kept
LONGEST = 16  # a chain is doubled up to this many times its length
MAX_NUMBERS = 100_000_000  # chains times draws times weights; 0.8 GB
HELD = 1e-9  # a weight with no more than this part in the free moves is held by equalities

FEW_DIVERGED = (
    "{} of the sampler's {:,} trajectories diverged. So few seldom matter, but do not rely on the "
    "far tails."
)
CORRELATED = (
    "A trajectory's decisions may be correlated, as when people differ, so the draws count {:.3g} "
    "decisions as one. Give a prior other than Auto for the plain posterior."
)
CLUSTERED = "A cluster's decisions may be correlated, so the draws count {:.3g} decisions as one."
ALLOWS_FOR_MODEL = "The draws allow for the error in the estimated transitions."
POLICY_AS_DATA = (
    "The expert is a policy, which counts as one decision in each state. The spread of the draws "
    "is that of so small a sample."
)


@dataclass(frozen=True, eq=False)
class _Run:
    weights: Array  # (chains, n, K), in the user's weights, thinned
    diverged: Array  # a mask over all trajectories since the warm-up
    diagnostics: Diagnostics

    @property
    def diverges(self) -> bool:
        return bool(self.diverged.mean() > DIVERGING)


@one_thread
@needs_memory("sampling the posterior", "draws, features or states")
def sample_posterior(
    problem: Problem,
    method: str | Posterior | Likelihood,
    draws: int = 1000,
    chains: int = 4,
    rng: Seed = 0,
    *,
    prior: Prior | None = None,
    workers: int | None = None,
    progress: bool | None = None,
) -> Draws:
    """Draws of the weights from their posterior, by the No-U-Turn sampler. It needs no tuning.

    Args:
        problem: the model, the expert and the features.
        method: as for `fit`, with a likelihood that is a probability, such as "causal-maxent",
            "boltzmann" or "maxent". `Auto` is never flat: it is a wide Gaussian that the data
            do not reject. Under it the draws also allow for people who differ.
        draws: kept from each chain. A chain that mixes slowly is run for longer, and thinned.
        chains: independent runs, whose agreement is the check.
        rng: a seed or generator.
        prior: in place of the method's own, as for `fit`.
        workers: processes. By default one for each core, unless the work is too short to pay for
            starting them. The draws do not depend on it.
        progress: show a status line on standard error. By default, for long runs on a terminal.

    Raises:
        InputError: if the likelihood is no probability, or the posterior is improper.
        SamplingError: if the draws cannot be trusted. They are its `draws`.
    """
    if not isinstance(problem, Problem):
        raise InputError(
            f"sample_posterior takes a Problem, not {type(problem).__name__}. See Problem and load."
        )
    refuse_endless(problem.mdp, "sample_posterior")
    name, posterior = resolve(method, prior)
    draws = whole(draws, "draws", FEWEST_DRAWS)
    chains = whole(chains, "chains", 1)
    workers = None if workers is None else whole(workers, "workers", 1)
    if draws * chains * len(problem.features) > MAX_NUMBERS:
        raise InputError(
            f"{chains:,} chains of {draws:,} draws of {len(problem.features):,} weights are more "
            f"than the limit of {MAX_NUMBERS:,} numbers. Ask for fewer draws."
        )
    generator = np.random.default_rng(rng)
    with progress_line(progress) as report:
        options = Options(
            errors=None, generator=generator, report=report, weakest=True, for_draws=True
        )
        prepared = prepare(problem, posterior, options)
        evaluate = Evaluator(prepared.target)
        require_proper(evaluate, prepared.mode)
        sampler = Chains(evaluate, prepared.mode, chains, generator, workers, report)
        run = _run(sampler, max(draws, FEWEST_JUDGED))
    kept = run.weights[:, np.arange(draws) * run.weights.shape[1] // draws]
    density = prepared.prior.density(problem.features)
    checks = run.diagnostics
    if draws < FEWEST_JUDGED:
        checks = Diagnostics.of(kept, _varies(prepared.target))
    failure = _failure(run, problem.feature_names)
    fitted = _fit_for_doubts(problem, posterior)
    weights = np.clip(np.concatenate(kept), density.support.low, density.support.high)
    variants = None
    if prepared.moves is not None:
        weights, variants = _with_model_error(weights, prepared.moves, density.support, generator)
    result = Draws(
        method=name,
        prior=repr(prepared.prior),
        weights=weights,
        chains=chains,
        ess=checks.ess,
        rhat=checks.rhat,
        divergences=int(run.diverged.sum()),
        gradients=prepared.evaluations + evaluate.count + sampler.evaluations,
        notes=_notes(problem, evaluate, run, failure, prepared.design_effect),
        record=DrawsRecord(
            cvxbirl=__version__,
            posterior=repr(posterior.likelihood * prepared.prior),
            tuned=Auto() in posterior.prior.factors,
            design_effect=prepared.design_effect,
            rng=rng if isinstance(rng, int) else None,
            thinning=run.diverged.shape[1] // draws,
            problem_sha256=fingerprint(problem),
            reads_demonstrations=posterior.likelihood.reads_demonstrations,
            preferences=preference_record(posterior.likelihood, prepared.target.problem),
        ),
        agent=evaluate.objective.agent,
        departures=departures(problem),
        directions=fitted.expert.directions,
        caveats=fitted.expert.caveats,
        variants=variants,
        moves=prepared.moves,
    )
    if failure:
        raise SamplingError(failure, result)
    return result


def _fit_for_doubts(problem: Problem, posterior: Posterior) -> Fit:
    """The plain fit, which says what the data leave open. There, draws only repeat the prior.

    The sampler's own mode cannot say it, since its `Auto` is never flat.
    """
    try:
        return fit(problem, posterior, restarts=0, progress=False)
    except ConvergenceError as error:
        return error.best


def _with_model_error(
    weights: Array, moves: Array, support: Support, generator: np.random.Generator
) -> tuple[Array, Array]:
    """The moved (n, K) draws, and the (n, REPLICATES) variant of each.

    The chains run in the estimated model. Each draw is then given a variant u of the transitions,
    and is moved as the posterior's mode would be under it, by moves·u. This is a *cut* posterior:
    the choices do not feed back into the transitions, just as they do not in a fit.

    The variants are the axes of a random rotation and their negatives. They have exactly the mean
    and covariance of independent standard normals, and nearly their tails. Signs alone would have
    no tails where one replicate holds most of the error, as that of shrinking can.

    A draw that would leave the prior's support takes the opposite variant, or failing that none.
    """
    rotation = np.linalg.qr(generator.standard_normal((REPLICATES, REPLICATES))).Q
    axes = (np.sqrt(REPLICATES) * rotation).astype(np.float32)
    distinct = generator.permutation(np.vstack([axes, -axes]))
    variants = np.resize(distinct, (len(weights), REPLICATES))
    if not support.is_everything:
        for draw, variant in zip(weights, variants):
            move = moves @ variant
            if not support.contains(draw + move):
                variant *= -1 if support.contains(draw - move) else 0
    return np.clip(weights + variants @ moves.T, support.low, support.high), variants


def _run(sampler: Chains, count: int) -> _Run:
    """Warm up and draw, with ever smaller steps for as long as trajectories diverge."""
    for acceptance in ACCEPTANCES[:-1]:
        sampler.warm_up(acceptance, count)
        weights, diverged = sampler.draw(count, most_diverging=DIVERGING)
        if diverged.mean() <= DIVERGING:
            run = _longer(sampler, weights, diverged)
            if not run.diverges:
                return run
    sampler.warm_up(ACCEPTANCES[-1], count)
    return _longer(sampler, *sampler.draw(count))


def _longer(sampler: Chains, weights: Array, diverged: Array) -> _Run:
    """Double the chains and thin them, while that can still make them pass."""
    count = weights.shape[1]
    target = sampler.target
    length = 1  # of a chain, as a multiple of the draws that are kept
    while True:
        kept = weights @ target.basis.T
        checks = Diagnostics.of(kept, _varies(target))
        run = _Run(kept, diverged, checks)
        hopeless = length == LONGEST or checks.least_ess * LONGEST / length < checks.needed
        if checks.passes or run.diverges or hopeless:
            return run
        more, more_diverged = sampler.draw(count, length)
        weights = np.concatenate([weights, more], axis=1)[:, 1::2]
        diverged = np.hstack([diverged, more_diverged])
        length *= 2


def _varies(target: LogPosterior) -> Array:
    """A mask of the user's weights that no equality holds."""
    moves = np.linalg.norm(target.basis @ target.free, axis=1)
    return moves > HELD * np.linalg.norm(target.basis / target.spread, axis=1)


def _failure(run: _Run, names: tuple[str, ...]) -> str | None:
    """Why the draws cannot be trusted, or None if they can."""
    if run.diverges:
        cause = f"{run.diverged.mean():.1%} of the trajectories diverged, even with small steps"
    elif not run.diagnostics.passes:
        cause = f"after {run.diverged.shape[1]:,} draws a chain, {run.diagnostics.complaint(names)}"
    else:
        return None
    return (
        f"The draws cannot be trusted: {cause}. The posterior may have several modes, or be far "
        "wider in some places than in others. Use a narrower prior or fewer features, or ask for "
        "more draws."
    )


def _notes(
    problem: Problem, evaluate: Evaluator, run: _Run, failure: str | None, design_effect: float
) -> tuple[str, ...]:
    notes = [*problem.notes, *remarks.unread(problem, evaluate.target.problem)]
    if evaluate.objective.is_exact:
        notes.append(POLICY_AS_DATA)
    if design_effect > 1:
        named = Units.of(evaluate.target.problem).are_named
        notes.append((CLUSTERED if named else CORRELATED).format(design_effect))
    if problem.mdp.variation is not None:
        notes.append(ALLOWS_FOR_MODEL)
    notes += remarks.taken_as_exact(evaluate.target.problem)
    if failure or run.diverged.any():
        notes.append(failure or FEW_DIVERGED.format(run.diverged.sum(), run.diverged.size))
    return tuple(notes)

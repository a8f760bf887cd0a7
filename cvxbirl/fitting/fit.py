"""`fit`: find the mode of a posterior, by the optimiser that its structure calls for.

The mode is the w that maximises log likelihood(w) + log prior(w). `find_mode` searches for it,
`findings_of` puts what it found in the user's terms, and `as_fit` adds the behaviour at those
weights, the notes and the record.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cvxbirl import __version__
from cvxbirl.agents.base import Agent, Behaviour
from cvxbirl.agents.optimal import Mixed
from cvxbirl.errors import ConvergenceError, InputError, UnboundedError, needs_memory
from cvxbirl.fitting.auto import settled_prior
from cvxbirl.fitting.covariance import KINDS
from cvxbirl.fitting.identification import is_null, sparse_rows
from cvxbirl.fitting.methods import resolve
from cvxbirl.fitting.mode import find_mode
from cvxbirl.fitting.progress import progress_line
from cvxbirl.fitting.sample_record import preference_record, sample_record
from cvxbirl.fitting.task import NEGLIGIBLE, Mode, Options
from cvxbirl.fitting.ties import share_of_ties
from cvxbirl.likelihoods.base import Likelihood, Posterior
from cvxbirl.likelihoods.objectives import Point
from cvxbirl.likelihoods.scores import Units
from cvxbirl.model.checks import whole
from cvxbirl.model.endless import refuse_endless
from cvxbirl.model.fingerprint import fingerprint, model_fingerprint
from cvxbirl.model.labels import choice, suggestion
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Seed
from cvxbirl.numerics.threads import one_thread
from cvxbirl.optimise.solvers import installed
from cvxbirl.optimise.trace import Trace
from cvxbirl.priors import Prior
from cvxbirl.results import remarks
from cvxbirl.results.fit import Fit
from cvxbirl.results.record import FitRecord
from cvxbirl.results.setting import Setting
from cvxbirl.results.uncertainty import Uncertainty
from cvxbirl.results.weights import checked_weights

MOST_TIES = 0.5  # a fit is degenerate if more than this share of the choices tie
MAX_PATH = 1_000_000  # numbers; a longer path is not kept


@one_thread
@needs_memory("fitting", "features, states or trajectories")
def fit(
    problem: Problem,
    method: str | Posterior | Likelihood,
    *,
    prior: Prior | None = None,
    start: Array | Mapping[str, float] | None = None,
    errors: str | None = "auto",
    optimiser: str = "auto",
    solver: str | None = None,
    restarts: int | None = None,
    max_iterations: int = 1000,
    cache: bool = True,
    rng: Seed = 0,
    progress: bool | None = None,
    scheduler: str | None = None,
) -> Fit:
    """The weights that maximise a named method's posterior, or any `likelihood * prior`.

    Args:
        problem: the model, the expert and the features.
        method: a name such as "causal-maxent", a likelihood, or a likelihood times a prior.
        prior: in place of the method's own. But `Fixed` multiplies that, and a prior that is only
            a constraint multiplies `Auto`. `Flat()` gives plain maximum likelihood.
        start: a first guess at the weights, in order or by name. Those left out are 0.
        errors: standard errors from "scores", the "hessian", "clustered" by trajectory, or None.
            "auto" takes scores, unless clustered errors are larger than chance explains. Among few
            trajectories it takes the wider. Clusters that the demonstrations name take the place of
            trajectories, and always count. Each kind allows for an estimated model's error.
        optimiser: "auto", "convex" (the whole program, in cvxpy) or "regions" (subgradients of
            V* and Q* from the planner).
        solver: the cvxpy solver for a convex program. By default several are tried.
        restarts: further random starts, where the posterior is not concave. By default up to 4,
            fewer on large problems.
        max_iterations: for each start. Reaching it raises `ConvergenceError`.
        cache: keep the last few optimality regions, to plan less often.
        rng: a seed or generator for the restarts.
        progress: show a status line on standard error. By default, for long fits on a terminal.
        scheduler: the address of a Dask scheduler. Route choice then runs its blocks of goals on
            that cluster instead of this machine's cores, with the same numbers.
    """
    if not isinstance(problem, Problem):
        raise InputError(
            f"fit takes a Problem, not {type(problem).__name__}. See Problem and load."
        )
    refuse_endless(problem.mdp, "A fit")
    name, posterior = resolve(method, prior)
    with progress_line(progress) as report:
        options = Options(
            choice(optimiser, ("auto", "convex", "regions"), "optimiser"),
            None if solver is None else _checked_solver(solver),
            None if errors is None else choice(errors, KINDS, "kind of standard error"),
            None if restarts is None else whole(restarts, "restarts"),
            whole(max_iterations, "max_iterations", 1),
            cache,
            None if start is None else checked_weights(problem.feature_names, start, "start"),
            np.random.default_rng(rng),
            report,
            scheduler,
        )
        mode = find_mode(problem, posterior, options)
    found = findings_of(mode)
    result = as_fit(name, problem, posterior, found, options, rng)
    if not found.converged:
        message = remarks.not_converged(name, found.trace, result.objective, result.gap)
        raise ConvergenceError(message, result)
    return result


def _checked_solver(solver: str) -> str:
    name = str(solver).upper()
    if name not in installed():
        raise InputError(f'The solver "{solver}" is not installed. {suggestion(name, installed())}')
    return name


@dataclass(frozen=True, eq=False, kw_only=True)
class Findings:
    """What a search found, in the user's weights. A field of `Fit`'s name means the same."""

    weights: Array
    log_likelihood: float
    log_prior: float
    route: str
    guarantee: str
    gap: float
    converged: bool
    trace: Trace
    path: Array  # (n, K), before the last weights
    plans: int
    cache_hits: int
    agent: Agent
    point: Point | None  # the likelihood at the weights, if it is differentiable
    behaviour: Behaviour | None  # the agent's in the stacked model, if it is at hand
    details: dict[str, float]
    is_probability: bool
    is_of_a_sample: bool  # whether the point gives each trajectory's log-probability
    explains_nothing: bool  # zero weights do as well, or these make all actions tie
    scale_known: bool
    null: Array  # (K, D), orthonormal in spread·w: the unidentified directions
    spread: Array  # (K,), the weights' scales
    null_is_complete: bool
    undetermined: tuple[str, ...]
    auto_weight: float | None
    weakest_weight: float | None
    standard_errors: Array | None
    uncertainty: Uncertainty | None
    notes: tuple[str, ...]


def findings_of(mode: Mode) -> Findings:
    """All that a result needs of a mode."""
    task = mode.task
    solution = mode.solution
    objective = task.objective
    point = solution.point
    if solution.policy is None:
        agent = objective.fitted_agent(point)
    else:
        by_goal = solution.policy.reshape(-1, *task.problem.mdp.shape)
        agent = Mixed(policies=dict(zip(task.problem.copy_goals.tolist(), by_goal)))
    planner = objective.planner
    evaluations = task.baseline.evaluations if point and not planner else 0
    is_probability = getattr(objective, "is_probability", False)
    path = [*task.trace.path[: MAX_PATH // len(mode.weights)], solution.weights]
    return Findings(
        weights=mode.weights,
        log_likelihood=float(solution.log_likelihood),
        log_prior=float(task.prior.value(solution.weights)),
        route=solution.route,
        guarantee=objective.guarantee,
        gap=float(solution.gap),
        converged=solution.converged,
        trace=task.trace,
        path=mode.space.to_user(np.array(path).T).T[:-1],
        plans=planner.plans if planner else evaluations,
        cache_hits=planner.cache_hits if planner else 0,
        agent=agent,
        point=point,
        behaviour=point.behaviour if point and agent is objective.agent else None,
        details=objective.details(solution.weights),
        is_probability=is_probability,
        is_of_a_sample=is_probability and not objective.is_exact,
        explains_nothing=not solution.beats_zero or _ties_everything(mode),
        scale_known=solution.scale_known,
        null=mode.null,
        spread=mode.space.as_given.spread,
        null_is_complete=task.space.null_is_complete,
        undetermined=mode.undetermined,
        auto_weight=mode.norm_weight,
        weakest_weight=mode.weakest_weight,
        standard_errors=mode.standard_errors,
        uncertainty=mode.uncertainty,
        notes=mode.notes,
    )


def _ties_everything(mode: Mode) -> bool:
    """Whether all actions tie under the weights."""
    task = mode.task
    weights = mode.solution.weights
    if not is_null(task.problem, mode.space, weights):
        return False
    point = mode.solution.point
    if point is None or not task.objective.is_probability or task.objective.ignores_shaping:
        return True
    # An agent who picks whole paths can tell actions apart whose advantages all tie.
    return bool(
        weights @ (point.curvature @ weights[:, None])[:, 0] <= NEGLIGIBLE * task.baseline.size
    )


def as_fit(
    name: str, problem: Problem, posterior: Posterior, found: Findings, options: Options, rng: Seed
) -> Fit:
    """The result for weights that are already found. It costs a plan at most, and no search."""
    weights = found.weights
    data = posterior.likelihood.data(problem)
    prior = settled_prior(posterior.prior, found.auto_weight)
    setting = Setting(found.agent, problem.mdp, problem.features.reward(weights))
    behaviour = None if data.has_goals else found.behaviour
    policy_notes: list[str] = []
    if behaviour is None:
        behaviour, policy_notes = _with_every_end_open(setting, data)
    ties = share_of_ties(data, setting, behaviour, found.point, weights)
    degeneracy = _degeneracy(found, ties)
    notes = [*problem.notes, *remarks.unread(problem, data), *degeneracy, *policy_notes]
    if not found.scale_known:
        notes.append(remarks.SCALE_UNKNOWN)
    if not found.null_is_complete:
        notes.append(remarks.INCOMPLETE)
    if found.is_probability:
        notes += remarks.taken_as_exact(data)
    sample = None
    if found.point is not None and found.is_of_a_sample:
        units = Units.of(data)
        sample = np.array([units.totals(found.point.by_trajectory), units.copies])
    record = FitRecord(
        cvxbirl=__version__,
        optimiser=options.optimiser,
        solver=options.solver,
        errors=options.errors,
        restarts=options.restarts,
        rng=rng if isinstance(rng, int) else None,
        discount=problem.mdp.discount,
        model_sha256=model_fingerprint(problem.mdp),
        problem_sha256=fingerprint(problem),
        posterior=repr(posterior.likelihood * prior),
        auto_weight=found.auto_weight,
        weakest_weight=found.weakest_weight,
        data=sample_record(data, prior, found.null, found.is_probability),
        preferences=preference_record(posterior.likelihood, data),
    )
    return Fit(
        method=name,
        route=found.route,
        prior=repr(prior),
        feature_names=problem.feature_names,
        weights=weights,
        reward=setting.reward,
        policy=behaviour.policy,
        objective=found.log_likelihood + found.log_prior,
        log_likelihood=found.log_likelihood,
        guarantee=found.guarantee,
        gap=found.gap,
        degenerate=bool(degeneracy),
        ties=ties,
        scale_known=found.scale_known,
        undetermined=found.undetermined,
        unidentified=sparse_rows(found.null, found.spread),
        standard_errors=found.standard_errors,
        uncertainty=found.uncertainty,
        iterations=found.trace.iterations,
        plans=found.plans,
        cache_hits=found.cache_hits,
        details=found.details | found.agent.details,
        notes=(*notes, *found.notes),
        record=record,
        agent=found.agent,
        states=problem.mdp.states,
        actions=problem.mdp.actions,
        available=problem.mdp.available,
        unfolded_reward=problem.features.unfolded_reward(weights),
        path=np.vstack([found.path, weights]),
        problem=problem,
        sample=sample,
    )


def _with_every_end_open(setting: Setting, data: Problem) -> tuple[Behaviour, list[str]]:
    """The behaviour that `Fit.policy` shows, and a note if it had to be one goal's.

    A fit keeps values finite for each goal. A loop that every goal closes may still gain for ever.
    """
    try:
        return setting.behaviour(), []
    except UnboundedError:
        if not data.has_goals:
            raise
    goal = int(data.copy_goals.max())
    note = (
        f'`policy` is that for the goal "{data.mdp.states[goal]}": with every terminal state open, '
        "a loop would gain for ever. For another goal's, use fit.predict(model, goal=...)."
    )
    return setting.behaviour(goal), [note]


def _degeneracy(found: Findings, ties: float) -> list[str]:
    """The note that says why the reward explains nothing, if it does not."""
    is_game = isinstance(found.agent, Mixed)
    if found.explains_nothing:
        return [remarks.DEGENERATE_GAME if is_game else remarks.DEGENERATE]
    # A game's answer is its policy, and its weights make the actions that it mixes tie.
    return [remarks.mostly_ties(ties)] if ties > MOST_TIES and not is_game else []

"""`fit`: find the mode of a posterior, by the optimiser that its structure calls for."""

from collections.abc import Mapping
from typing import Any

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
from cvxbirl.fitting.sample_record import sample_record
from cvxbirl.fitting.task import Mode, Options
from cvxbirl.fitting.ties import share_of_ties
from cvxbirl.likelihoods.base import Likelihood, Posterior
from cvxbirl.model.checks import whole
from cvxbirl.model.endless import refuse_endless
from cvxbirl.model.fingerprint import fingerprint, model_fingerprint
from cvxbirl.model.labels import choice, suggestion
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Seed
from cvxbirl.numerics.threads import one_thread
from cvxbirl.optimise.solvers import installed
from cvxbirl.priors import Prior
from cvxbirl.results import remarks
from cvxbirl.results.fit import Fit
from cvxbirl.results.preference_score import preference_record
from cvxbirl.results.setting import Setting
from cvxbirl.results.weights import checked_weights

MOST = 0.5  # a fit is degenerate if more than this share of the choices tie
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
            trajectories it takes the wider.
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
    result = _assemble(name, problem, posterior, mode, _provenance(problem, options, rng))
    if not mode.solution.converged:
        raise ConvergenceError(
            remarks.not_converged(name, mode.task.trace, result.objective, result.gap), result
        )
    return result


def _checked_solver(solver: str) -> str:
    name = str(solver).upper()
    if name not in installed():
        raise InputError(f'The solver "{solver}" is not installed. {suggestion(name, installed())}')
    return name


def _provenance(problem: Problem, options: Options, rng: Seed) -> dict[str, Any]:
    return {
        "cvxbirl": __version__,
        "optimiser": options.optimiser,
        "solver": options.solver,
        "errors": options.errors,
        "restarts": options.restarts,
        "rng": rng if isinstance(rng, int) else None,
        "discount": problem.mdp.discount,
        "model_sha256": model_fingerprint(problem.mdp),
        "problem_sha256": fingerprint(problem),
    }


def _assemble(
    name: str, problem: Problem, posterior: Posterior, mode: Mode, provenance: dict[str, Any]
) -> Fit:
    task, solution, weights = mode.task, mode.solution, mode.weights
    prior, planner = settled_prior(posterior.prior, mode.norm_weight), task.objective.planner
    data = posterior.likelihood.data(problem)
    setting = Setting(_agent(problem, mode), problem.mdp, problem.features.reward(weights))
    at_hand = None
    if solution.point and not data.has_goals and setting.agent is task.objective.agent:
        at_hand = solution.point.behaviour
    behaviour, policy_notes = (at_hand, []) if at_hand else _with_every_end_open(setting, data)
    ties = share_of_ties(data, setting, behaviour, solution.point, weights)
    degenerate = _degeneracy(mode, ties)
    path = [*task.trace.path[: MAX_PATH // len(weights)], solution.weights]
    notes = [*problem.notes, *remarks.unread(problem, data), *degenerate, *policy_notes]
    notes += [remarks.SCALE_UNKNOWN] * (not solution.scale_known)
    notes += [remarks.INCOMPLETE] * (not task.space.null_is_complete)
    return Fit(
        method=name,
        route=solution.route,
        prior=repr(prior),
        feature_names=problem.feature_names,
        weights=weights,
        reward=setting.reward,
        policy=behaviour.policy,
        objective=float(solution.log_likelihood + task.prior.value(solution.weights)),
        log_likelihood=float(solution.log_likelihood),
        guarantee=task.objective.guarantee,
        gap=float(solution.gap),
        degenerate=bool(degenerate),
        ties=ties,
        scale_known=solution.scale_known,
        undetermined=mode.undetermined,
        unidentified=sparse_rows(mode.null, mode.space.as_given.spread),
        standard_errors=mode.standard_errors,
        uncertainty=mode.uncertainty,
        iterations=task.trace.iterations,
        plans=planner.plans if planner else task.baseline.evaluations if solution.point else 0,
        cache_hits=planner.cache_hits if planner else 0,
        details=task.objective.details(solution.weights) | setting.agent.details,
        notes=(*notes, *mode.notes),
        provenance=provenance
        | preference_record(posterior.likelihood, data)
        | sample_record(data, prior, mode.null, getattr(task.objective, "is_probability", False))
        | {"posterior": repr(posterior.likelihood * prior), "auto_weight": mode.norm_weight}
        | {"weakest_weight": mode.weakest_weight},
        agent=setting.agent,
        states=problem.mdp.states,
        actions=problem.mdp.actions,
        available=problem.mdp.available,
        unfolded_reward=problem.features.unfolded_reward(weights),
        path=np.vstack([mode.space.to_user(np.array(path).T).T[:-1], weights]),
        problem=problem,
        sample=_sample(data, mode),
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


def _sample(data: Problem, mode: Mode) -> Array | None:
    """What a likelihood-ratio test needs in order to cluster."""
    point = mode.solution.point
    if point is None or not mode.task.objective.is_probability or mode.task.objective.is_exact:
        return None
    return np.array([point.by_trajectory, data.copies])


def _agent(problem: Problem, mode: Mode) -> Agent:
    if mode.solution.policy is None:
        return mode.task.objective.fitted_agent(mode.solution.point)
    by_goal = mode.solution.policy.reshape(-1, *problem.mdp.shape)
    return Mixed(policies=dict(zip(problem.copy_goals.tolist(), by_goal)))


def _degeneracy(mode: Mode, ties: float) -> list[str]:
    """The note that says why the reward explains nothing, if it does not."""
    solution = mode.solution
    if not solution.beats_zero or is_null(mode.task.problem, mode.space, solution.weights):
        return [remarks.DEGENERATE if solution.policy is None else remarks.DEGENERATE_GAME]
    # A game's answer is its policy, and its weights make the actions that it mixes tie.
    return [remarks.mostly_ties(ties)] if ties > MOST and solution.policy is None else []

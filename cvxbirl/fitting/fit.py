"""`fit`: find the mode of a posterior, by the optimiser that its structure calls for."""

from typing import Any

import numpy as np

from cvxbirl import __version__
from cvxbirl.agents.optimal import Mixed
from cvxbirl.errors import ConvergenceError, InputError
from cvxbirl.fitting import uncertainty
from cvxbirl.fitting.identification import identify, is_dense, sparse_rows
from cvxbirl.fitting.methods import resolve
from cvxbirl.fitting.prediction import Setting
from cvxbirl.fitting.progress import progress_line
from cvxbirl.fitting.result import Fit
from cvxbirl.fitting.routes import solve
from cvxbirl.fitting.task import Solution, Task
from cvxbirl.likelihoods.base import Likelihood, Posterior
from cvxbirl.model.checks import whole
from cvxbirl.model.fingerprint import fingerprint, model_fingerprint
from cvxbirl.model.labels import choice, suggestion
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Seed
from cvxbirl.numerics.threads import one_thread
from cvxbirl.optimise.solvers import installed
from cvxbirl.optimise.trace import Trace


def checked_solver(solver: str) -> str:
    name = str(solver).upper()
    if name not in installed():
        raise InputError(f'The solver "{solver}" is not installed. {suggestion(name, installed())}')
    return name


@one_thread
def fit(
    problem: Problem,
    method: str | Posterior | Likelihood,
    *,
    optimiser: str = "auto",
    solver: str | None = None,
    errors: str | None = "scores",
    restarts: int | None = None,
    max_iterations: int = 1000,
    cache: bool = True,
    rng: Seed = 0,
    progress: bool | None = None,
) -> Fit:
    """The weights that maximise a named method's posterior, or any `likelihood * prior`.

    Args:
        optimiser: "auto", "convex" (the whole program, in cvxpy) or "regions" (subgradients of
            V* and Q* from the planner).
        solver: the cvxpy solver for a convex program. By default several are tried.
        errors: standard errors from "scores", the "hessian", "clustered" by trajectory, or None.
        restarts: further random starts, where the posterior is not concave. By default up to 4,
            fewer on large problems.
        max_iterations: for each start. Reaching it raises `ConvergenceError`.
        cache: keep the last few optimality regions, to plan less often.
        progress: show a status line on standard error. By default, for long fits on a terminal.
    """
    if not isinstance(problem, Problem):
        raise InputError(
            f"fit takes a Problem, not {type(problem).__name__}. See Problem and load."
        )
    name, posterior = resolve(method)
    optimiser = choice(optimiser, ("auto", "convex", "regions"), "optimiser")
    errors = None if errors is None else choice(errors, uncertainty.KINDS, "kind of standard error")
    solver = None if solver is None else checked_solver(solver)
    limit = whole(max_iterations, "max_iterations", 1)
    restarts = None if restarts is None else whole(restarts, "restarts")
    prior = posterior.prior.density(problem.features)
    if (prior.low > prior.high).any():
        raise InputError(f"No weights meet all of {posterior.prior}. Loosen one of its bounds.")
    decisions = problem.counts.sum()
    objective = posterior.likelihood.objective(problem, cache)
    objective.check_prior(prior)
    with progress_line(progress) as report:
        task = Task(
            objective,
            prior,
            identify(problem),
            Trace(limit, report),
            np.random.default_rng(rng),
            solver,
            restarts,
        )
        route, solution = solve(task, optimiser)
    provenance = {
        "cvxbirl": __version__,
        "posterior": repr(posterior),
        "optimiser": optimiser,
        "solver": solver,
        "errors": errors,
        "restarts": restarts,
        "rng": rng if isinstance(rng, int) else None,
        "discount": problem.mdp.discount,
        "decisions": round(decisions),
        "model_sha256": model_fingerprint(problem.mdp),
        "problem_sha256": fingerprint(problem),
    }
    result = _assemble(name, route, task, solution, errors, provenance)
    if not solution.converged:
        raise ConvergenceError(
            f"{name} did not converge: after {task.trace.iterations} iterations the objective is "
            f"{result.objective:.8g}, with a gap of {result.gap:.2g}. Raise `max_iterations`, or "
            "add a Gaussian prior. The best point found is this error's `best`.",
            result,
        )
    return result


def _assemble(
    name: str,
    route: str,
    task: Task,
    solution: Solution,
    errors: str | None,
    provenance: dict[str, Any],
) -> Fit:
    objective, known, weights = task.objective, task.identification, solution.weights
    problem, planner = objective.problem, objective.planner
    reward, notes = problem.features.reward(weights), list(problem.notes)
    degenerate = not solution.beats_zero or known.is_level(problem, weights)
    if degenerate:
        notes.append(
            "Degenerate: this reward explains nothing, since all actions tie under it or zero "
            "weights do as well. Try other features, another prior or another method."
        )
    if not solution.scale_known:
        notes.append(
            "The scale of the weights is unknown: the expert makes no mistakes that the model can "
            "see, so larger weights always fit better. A Gaussian prior gives a finite answer."
        )
    if not known.complete:
        notes.append(
            "With this many weights there are no standard errors, and a constant shift is the only "
            "unidentified direction looked for."
        )
    agent = objective.agent
    if solution.policy is not None:
        by_goal = solution.policy.reshape(-1, *problem.mdp.shape)
        agent = Mixed(policies=dict(zip(problem.copy_goals.tolist(), by_goal)))
    at_hand = solution.point.behaviour if solution.point and not problem.has_goals else None
    return Fit(
        method=name,
        route=route,
        feature_names=problem.feature_names,
        weights=weights,
        reward=reward,
        policy=(at_hand or Setting(agent, problem.mdp, reward).behaviour()).policy,
        objective=float(solution.log_likelihood + task.prior.value(weights)),
        log_likelihood=float(solution.log_likelihood),
        guarantee=objective.guarantee,
        gap=float(solution.gap),
        degenerate=bool(degenerate),
        scale_known=solution.scale_known,
        standard_errors=_errors(errors, task, solution),
        unidentified=sparse_rows(known.null, known.spread),
        iterations=task.trace.iterations,
        plans=planner.plans if planner else task.origin.evaluations if solution.point else 0,
        cache_hits=planner.cache_hits if planner else 0,
        details=objective.details(weights),
        notes=tuple(notes),
        provenance=provenance,
        agent=agent,
        states=problem.mdp.states,
        actions=problem.mdp.actions,
        available=problem.mdp.available,
        unfolded_reward=problem.features.unfolded_reward(weights),
        path=np.array([*task.trace.path, weights] if known.complete else [weights]),
        problem=problem,
    )


def _errors(kind: str | None, task: Task, solution: Solution) -> Array | None:
    known = task.identification
    scores = (
        solution.point.scores
        if kind and solution.point and is_dense(task.objective.problem, 1500)
        else None
    )
    if kind is None or solution.point is None or scores is None:
        return None
    if not (solution.scale_known and solution.converged):
        return np.full(len(solution.weights), np.nan)
    return uncertainty.standard_errors(
        kind, solution.point, scores, solution.weights, task.prior, known
    )

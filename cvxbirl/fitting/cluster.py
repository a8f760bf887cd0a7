"""`fit(scheduler=)`: blocks of goals on a Dask cluster."""

from collections.abc import Iterator
from contextlib import contextmanager

from cvxbirl import switches
from cvxbirl.agents.route_choice import RouteChoice
from cvxbirl.errors import InputError
from cvxbirl.likelihoods.objectives import Objective
from cvxbirl.likelihoods.route_choice import Trips
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.workers import cluster_at


@contextmanager
def on_cluster(objective: Objective, scheduler: str | None) -> Iterator[None]:
    """While this lasts, the likelihood's blocks of goals run on the scheduler's workers."""
    if scheduler is None:
        yield
        return
    if not isinstance(objective, Trips):
        raise InputError(
            "scheduler: a cluster shares out blocks of goals, and this fit has none, since "
            f"{_reason(objective.problem)}. Leave `scheduler` out."
        )
    with cluster_at(scheduler) as cluster:
        cores, objective.workers = objective.workers, cluster
        try:
            yield
        finally:
            objective.workers = cores


def _reason(problem: Problem) -> str:
    if not problem.has_goals:
        return "no trajectory has a goal"
    if not RouteChoice.suits(problem.mdp):
        return "they need certain moves and a discount of 1"
    if len(problem.features) > switches.ROUTE_WEIGHTS:
        return f"they serve at most {switches.ROUTE_WEIGHTS} weights"
    return "only causal-maxent has them"

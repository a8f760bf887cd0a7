"""An estimated model, as the training trajectories of a split alone would give it.

Otherwise the held-out trajectories would shape the transitions that methods learn and plan with,
and their scores would be too good.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from cvxbirl.errors import InputError
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.estimate import estimated_without
from cvxbirl.model.estimation import Placement
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.contingency import combinations
from cvxbirl.studies.splits import Split, reweighted


def in_training_model(problem: Problem, split: Split) -> Problem:
    """The problem in the model that its training trajectories give, if it was estimated.

    That model may rule out a held-out step, so only choices can be scored in it. What its log
    holds beside the problem's own trajectories stays in it.
    """
    demos = problem.demos
    estimation = problem.estimation
    if demos is None or estimation is None or not estimation.can_be_repeated:
        return problem
    places = estimation.placements
    kept = [_kept_of_log(place, demos, split.training / demos.weights) for place in places]
    if all((shares == 1).all() for shares in kept):
        return problem
    try:
        trained = replace(estimation, placements=tuple(map(_with_less, places, kept)))
        mdp = estimated_without(problem.mdp.replace(estimation=trained), ())
        return problem.replace(mdp=mdp, allow_impossible=True)
    except InputError as error:
        raise InputError(
            f"The training trajectories alone give no model to compare methods in. {error} Hold "
            "out fewer trajectories, or use more folds."
        ) from None


def _kept_of_log(place: Placement, demos: Demonstrations, kept: Array) -> Array:
    """The share that is kept of each trajectory of an estimate's log, from those of `demos`.

    They are matched by name, unless their decisions show that they are other data.
    """
    log = place.source.log
    assert log is not None
    own = pd.Index(demos.names).get_indexer([place.prefix + name for name in log.names])
    steps = pd.MultiIndex.from_arrays([demos.trajectory, demos.step])
    rows = steps.get_indexer(pd.MultiIndex.from_arrays([own[log.trajectory], log.step]))
    found = rows >= 0
    # A builder may renumber states and actions, and refine the states, but never merges two.
    for built, logged in ((demos.state, log.state), (demos.action, log.action)):
        pairs = combinations([built[rows[found]], logged[found]], found.sum())
        if len(np.unique(pairs)) > len(np.unique(built[rows[found]])):
            return np.ones(len(log))
    return np.where(own < 0, 1, kept[own])


def _with_less(place: Placement, kept: Array) -> Placement:
    """The placement with only these shares of the trajectories in its log."""
    log = place.source.log
    assert log is not None
    return replace(place, source=replace(place.source, log=reweighted(log, log.weights * kept)))

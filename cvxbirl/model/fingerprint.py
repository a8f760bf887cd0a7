"""Hashes that identify a problem or a model, so that a result can say what it was made from."""

import hashlib
from typing import Any

import numpy as np

from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array


def fingerprint(problem: Problem) -> str:
    """A hash of everything that a fit reads.

    Stored sweeps hold it, so a part that earlier releases lacked counts only where it is present.
    A fit considers only policies that end, so `endless` does not count.
    """
    mdp = problem.mdp
    demos = problem.demos
    parts: list[Any] = [mdp.discount, mdp.initial, problem.policy if demos is None else None]
    for matrix in (mdp.given, problem.features.given):
        parts += [matrix.indptr, matrix.indices, matrix.data]
    if demos is not None:
        parts += _parts(demos)
    if problem.has_goals and mdp.horizons.any():
        parts.append(mdp.horizons)
    if problem.preferences is not None:
        for side in (problem.preferences.better, problem.preferences.worse):
            parts += [None, *_parts(side)]  # the None parts it from the trajectories before
    digest = hashlib.sha256()
    for part in parts:
        digest.update(np.asarray(part, "<f8").tobytes() if part is not None else b"none")
    return digest.hexdigest()


def model_fingerprint(mdp: MDP) -> str:
    """A hash of the transitions and discount, blind to the rounding of each row's sum."""
    moves = mdp.transitions
    parts = (mdp.discount, moves.indptr, moves.indices, moves.data.astype(np.float32))
    return hashlib.sha256(b"".join(np.asarray(p, "<f8").tobytes() for p in parts)).hexdigest()


def _parts(demos: Demonstrations) -> list[Array]:
    columns = [demos.trajectory, demos.step, demos.state, demos.action, demos.next_state]
    parts = [*columns, demos.goals]
    if demos.is_weighted:
        parts.append(demos.weights)
    if demos.clusters is not None:
        parts.append(-demos.cluster)  # negated, so that they are never taken for weights
    return parts

"""A problem's identity."""

import hashlib
from typing import Any

import numpy as np

from cvxbirl.model.problem import Problem


def fingerprint(problem: Problem) -> str:
    """A hash of everything that a fit reads."""
    mdp, demos = problem.mdp, problem.demos
    parts: list[Any] = [mdp.discount, mdp.initial, problem.policy if demos is None else None]
    for matrix in (mdp.given, problem.features.given):
        parts += [matrix.indptr, matrix.indices, matrix.data]
    if demos is not None:
        parts += [
            demos.trajectory,
            demos.step,
            demos.state,
            demos.action,
            demos.next_state,
            demos.goals,
        ]
    if demos is not None and demos.is_weighted:
        parts.append(demos.weights)
    digest = hashlib.sha256()
    for part in parts:
        digest.update(np.asarray(part, "<f8").tobytes() if part is not None else b"none")
    return digest.hexdigest()

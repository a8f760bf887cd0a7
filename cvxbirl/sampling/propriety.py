"""Whether a posterior has a finite mass.

It has not if there is a ray from the mode that stays in the prior's support, and along which
neither the prior nor the likelihood falls. The suspects are the directions with next to no
information, each weight's own, and the mode's. Each is put to the test by going far along it.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from scipy.optimize import nnls

from cvxbirl.errors import InputError, SolverError
from cvxbirl.model.labels import listing
from cvxbirl.numerics.arrays import Array
from cvxbirl.sampling.metric import TINY
from cvxbirl.sampling.target import Evaluator

FAR = 1e3, 3e4  # in log-odds; the second shows a likelihood that falls very slowly
FALL = 10.0  # a log-likelihood that is within this of the mode's, so far off, holds nothing back
NO_INFORMATION = 1e-3  # in log-odds: a standard error of 30
SLIGHT = 1e-6  # of a unit vector
NAMED = 0.1  # a weight is named if it has this share of the largest part in the ray


def require_proper(evaluate: Evaluator, mode: Array) -> None:
    """Raise an `InputError` that names the weights, if a ray shows an infinite mass."""
    target = evaluate.target
    at_mode = evaluate.point(mode)
    if target.boundary.ball or at_mode is None:
        return
    level = target.unpenalised  # the moves along which the prior's density never falls
    if not level.size:
        return
    information = level.T @ at_mode.curvature.dense @ level
    normals = target.boundary.normals / target.spread
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(TINY)
    in_log_odds = level * target.spread[:, None]
    aims = np.vstack([(mode * target.spread) @ in_log_odds, in_log_odds, -in_log_odds])
    for ray in _suspects(information, normals @ in_log_odds, aims):
        if all(_value(evaluate, mode + far * level @ ray) > at_mode.value - FALL for far in FAR):
            parts = np.abs(target.basis @ level @ ray) * target.problem.features.sizes
            names = np.array(target.problem.feature_names)[parts >= NAMED * parts.max()]
            raise InputError(
                f"The posterior is improper: the weights of {listing(names.tolist())} can grow "
                "without end, since neither the data nor the prior hold them back. Leave the prior "
                "to the default, Auto, or give one such as Gaussian(1) or a finite Box, or hold "
                "those weights with Fixed."
            )


def _value(evaluate: Evaluator, weights: Array) -> float:
    """The log-likelihood, or minus infinity where it cannot be worked out."""
    with suppress(SolverError), np.errstate(all="ignore"):
        if point := evaluate.point(weights):
            return point.value
    return -np.inf


def _suspects(information: Array, normals: Array, aims: Array) -> Iterator[Array]:
    """Unit rays in the support: first within the uninformed directions, then among all."""
    amounts, axes = np.linalg.eigh(information)
    blind = axes[:, amounts < NO_INFORMATION]
    if blind.size:
        for aim in np.vstack([aims[0], blind.T, -blind.T]):
            yield from (blind @ ray for ray in _clear_of(normals @ blind, aim @ blind))
    for aim in aims:
        yield from _clear_of(normals, aim)


def _clear_of(normals: Array, aim: Array) -> Iterator[Array]:
    """The ray with normals·ray <= 0 that is nearest the aim, if any (Moreau's decomposition)."""
    normals = normals[np.linalg.norm(normals, axis=1) > SLIGHT]
    ray = aim - normals.T @ nnls(normals.T, aim)[0] if len(normals) else aim
    length = np.linalg.norm(ray)
    if length > SLIGHT * np.linalg.norm(aim):
        yield ray / length

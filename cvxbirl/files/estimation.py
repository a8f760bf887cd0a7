"""The sources of an estimated model, as plain arrays: in a problem folder, a fit or draws.

Each source has its noise and its counts of steps. In a problem folder it also has its log and its
estimator, unless the problem has dropped some of that log: what a user took out is not saved.
"""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from cvxbirl.files.atomic import Writer
from cvxbirl.files.stored import Record, StoredFormat, arrays_writer, sparse_arrays, sparse_from
from cvxbirl.model.demonstrations import DECISION_COLUMNS, Demonstrations, from_log
from cvxbirl.model.estimate import LogEstimator
from cvxbirl.model.estimation import Estimation, Estimator, Placement, Source
from cvxbirl.model.fingerprint import model_fingerprint
from cvxbirl.model.mdp import MDP
from cvxbirl.model.noise import Noise
from cvxbirl.model.panel_estimate import PanelEstimator
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, is_sparse

SOURCES = StoredFormat(
    "estimation",
    "estimation.npz",
    version=1,
    remedy="Estimate the model again, or delete the file to take the model as exact.",
)
ESTIMATORS: dict[str, type[Estimator]] = {own.kind: own for own in (LogEstimator, PanelEstimator)}

_PREFIX = "estimation/"  # of the arrays' names, since they may share a file with others
_PLACES = "entry", "pair", "successor"
_LOG_COLUMNS = ("trajectory", *DECISION_COLUMNS, "goals", "weights")


def sources_writer(problem: Problem) -> Writer:
    """A writer of estimation.npz, for a problem with an estimated model."""
    assert problem.estimation is not None
    names = frozenset(problem.demos.names if problem.demos else ())
    header = {"format": SOURCES.version, "transitions": _fingerprint(problem.mdp)}
    return arrays_writer(header, estimation_arrays(problem.estimation, names))


def remembered(estimation: Estimation, path: Path | None, mdp: MDP) -> Estimation:
    """The record with the sources in this file, if it exists and is of these transitions."""

    def build(header: Record, arrays: Mapping[str, Array]) -> Estimation:
        is_current = header["transitions"] == _fingerprint(mdp)
        return with_sources(estimation, arrays) if is_current else estimation

    return SOURCES.read_arrays(path, build) if path and path.exists() else estimation


def estimation_arrays(
    estimation: Estimation, trajectories: frozenset[str] = frozenset(), compact: bool = False
) -> dict[str, Any]:
    """All of the record but its words. `with_sources` reads them.

    Args:
        trajectories: the names of those that may be stored. A log with any other is left out.
        compact: keep the noise only as far as its replicates need it.
    """
    placements = estimation.placements
    if not placements:
        return {}
    sources = list(dict.fromkeys(place.source for place in placements))
    arrays: dict[str, Any] = {
        "is_plain": estimation.is_plain,
        "is_forgetful": estimation.is_forgetful,
        "sources": [sources.index(place.source) for place in placements],
        "prefixes": [place.prefix for place in placements],
    }
    for index, place in enumerate([] if estimation.is_plain else placements):
        arrays |= _under(f"place {index}/", {name: getattr(place, name) for name in _PLACES})
    for index, source in enumerate(sources):
        prefixes = (place.prefix for place in placements if place.source is source)
        names = source.log.names if source.log else ()
        with_log = any(trajectories.issuperset(own + name for name in names) for own in prefixes)
        arrays |= _under(f"source {index}/", _source_arrays(source, with_log, compact))
    return _under(_PREFIX, arrays)


def with_sources(estimation: Estimation, stored: Mapping[str, Array]) -> Estimation:
    """The record with what `estimation_arrays` wrote, if these arrays hold it."""
    arrays = _within(_PREFIX, stored)
    if not arrays:
        return estimation
    numbers = arrays["sources"].tolist()
    sources = {number: _source(_within(f"source {number}/", arrays)) for number in set(numbers)}
    is_plain = bool(arrays["is_plain"])
    placements = []
    for index, (number, prefix) in enumerate(zip(numbers, arrays["prefixes"].tolist())):
        if is_plain:
            placements.append(Placement.at_home(sources[number]))
        else:
            places = _within(f"place {index}/", arrays)
            placements.append(Placement(sources[number], prefix=prefix, **places))
    is_forgetful = bool(arrays["is_forgetful"])
    return replace(
        estimation, placements=tuple(placements), is_plain=is_plain, is_forgetful=is_forgetful
    )


def _fingerprint(mdp: MDP) -> str:
    """Of the transitions alone, since a folder's discount may be edited freely."""
    return model_fingerprint(mdp.replace(discount=0))


def _source_arrays(source: Source, with_log: bool, compact: bool) -> dict[str, Any]:
    noise = source.noise.compact() if compact else source.noise
    arrays = sparse_arrays("steps", source.steps)
    for field in fields(noise):
        value = getattr(noise, field.name)
        arrays |= sparse_arrays(field.name, value) if is_sparse(value) else {field.name: value}
    log = source.log
    estimator = source.estimator
    if with_log and log and estimator and estimator.kind in ESTIMATORS:
        columns = {name: getattr(log, name) for name in _LOG_COLUMNS} | {"names": log.names}
        if log.clusters is not None:
            columns["clusters"] = log.clusters.tolist()
        arrays |= _under("log/", columns) | _under("estimator/", estimator.arrays())
        arrays["kind"] = estimator.kind
    return arrays


def _source(arrays: Mapping[str, Array]) -> Source:
    parts: dict[str, Any] = {}
    for field in fields(Noise):
        if field.name not in arrays:
            parts[field.name] = sparse_from(arrays, field.name)
        else:
            value = arrays[field.name]
            parts[field.name] = value if value.ndim else value.item()
    source = Source(Noise(**parts), sparse_from(arrays, "steps"))
    if "kind" not in arrays:
        return source
    estimator = ESTIMATORS[arrays["kind"].item()].from_arrays(_within("estimator/", arrays))
    return replace(source, log=_log(_within("log/", arrays)), estimator=estimator)


def _log(columns: Mapping[str, Array]) -> Demonstrations:
    labels = {name: columns[name].tolist() for name in ("names", "clusters") if name in columns}
    return from_log(**{name: columns[name] for name in _LOG_COLUMNS}, **labels)


def _under(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: np.asarray(array) for name, array in arrays.items()}


def _within(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}

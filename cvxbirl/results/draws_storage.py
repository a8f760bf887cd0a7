"""draws.npz: draws with their model and features, as plain arrays and a JSON header."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.files.atomic import PathLike, Writer, check_target, last_whole, write_files
from cvxbirl.model.features import Features
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.results.draws import Draws, with_departures
from cvxbirl.results.storage import agent_from_record, agent_record

FORMAT = 1
FILE = "draws.npz"
_PLAIN = "method", "prior", "chains", "divergences", "gradients"
_PARTS = "data", "indices", "indptr", "shape"  # of a sparse matrix, by rows
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    OverflowError,
    RecursionError,
    BadZipFile,
    zlib.error,
)


def save_draws(draws: Draws, place: PathLike) -> None:
    check_target(path := _file(place))
    write_files({path: draws_writer(draws)})


def draws_writer(draws: Draws) -> Writer:
    features, mdp, demos = draws.features, draws.features.mdp, draws.departures.demos
    header = {"format": FORMAT} | {name: getattr(draws, name) for name in _PLAIN}
    header |= {
        "notes": draws.notes,
        "provenance": dict(draws.provenance),
        "behaviour": agent_record(draws.agent),
        "discount": mdp.discount,
        "states": mdp.states,
        "actions": mdp.actions,
        "features": features.names,
        "per_state": features.per_state,
        "implicit": features.implicit,
    }
    arrays: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    arrays |= {"weights": draws.weights, "ess": draws.ess, "rhat": draws.rhat}
    arrays |= {"terminal": mdp.terminal} | ({} if mdp.initial is None else {"initial": mdp.initial})
    for name, matrix in (("transitions", mdp.given), ("features", features.given)):
        arrays |= {f"{name}_{part}": getattr(matrix, part) for part in _PARTS}
    if demos is not None:
        arrays["departures"] = np.column_stack([demos.state, demos.goals, demos.action])
        arrays["departure_counts"] = demos.weights
    return lambda stream: np.savez_compressed(stream.buffer, **arrays)


@needs_memory("loading the draws", "draws or states")
def load_draws(path: PathLike) -> Draws:
    """Read what `Draws.save` wrote, or a folder that holds a draws.npz."""
    path = last_whole(_file(path))
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].tobytes())
            if header["format"] == FORMAT:
                return _rebuild(header, arrays)
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a readable file of draws ({type(error).__name__}: {error}). Give one "
            "that `Draws.save` wrote, or sample again."
        ) from None
    raise InputError(
        f"{path} has format {header['format']!r}, but this cvxbirl reads format {FORMAT}. Upgrade "
        "cvxbirl."
    )


def _file(place: PathLike) -> Path:
    return Path(place) / FILE if Path(place).is_dir() else Path(place)


def _rebuild(header: dict[str, Any], arrays: Mapping[str, Array]) -> Draws:
    labels = header["states"], header["actions"]
    ends = arrays.get("initial"), arrays["terminal"]
    mdp = MDP(_sparse(arrays, "transitions"), header["discount"], *ends, *labels, counts=True)
    given, names = _sparse(arrays, "features"), tuple(header["features"])
    features = Features(mdp, given, header["per_state"], names, header["implicit"])
    departures = Problem(mdp, None, features)
    if "departures" in arrays:
        departures = with_departures(features, arrays["departures"], arrays["departure_counts"])
    weights, ess, rhat = (np.array(arrays[name], float) for name in ("weights", "ess", "rhat"))
    if {weights.shape[1:], ess.shape, rhat.shape} != {(len(names),)}:
        raise ValueError("its draws do not match its features")
    if not (header["chains"] > 0 and weights.size) or len(weights) % header["chains"]:
        raise ValueError("its draws do not fill its chains")
    return Draws(
        **{name: header[name] for name in _PLAIN},
        weights=weights,
        ess=ess,
        rhat=rhat,
        notes=tuple(header["notes"]),
        provenance=header["provenance"],
        agent=agent_from_record(header["behaviour"], {}),
        departures=departures,
    )


def _sparse(arrays: Mapping[str, Array], name: str) -> Sparse:
    data, indices, starts, shape = (arrays[f"{name}_{part}"] for part in _PARTS)
    matrix = sp.csr_array((data, indices, starts), (int(shape[0]), int(shape[1])))
    matrix.check_format()  # an index out of range would crash the process
    return matrix

"""The parts that stored fits, mixtures and draws share, as plain data. None is a pickle.

A result is stored with its model and features. Of the demonstrations it keeps only the
*departures*: each distinct start and goal, with a count and one first action. That is all that a
forecast needs of them, so a file gives no more away. An estimated model adds its noise: counts of
moves, in at most REPLICATES groups of trajectories.

The model is a small JSON header and some arrays. Draws write those into their .npz file. A JSON
file holds the same archive as one line of base64, which is several times smaller and quicker than
lists of numbers, and keeps the file whole by itself. Any other large array is packed likewise.
"""

import base64
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

from cvxbirl.agents.base import Agent
from cvxbirl.agents.optimal import Lapsing, Mixed, Noisy, Optimal
from cvxbirl.agents.soft import Soft
from cvxbirl.agents.trajectories import Trajectories
from cvxbirl.errors import InputError
from cvxbirl.files.estimation import estimation_arrays, with_sources
from cvxbirl.files.stored import Record, sparse_arrays, sparse_from
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.estimation import Estimation
from cvxbirl.model.features import Features
from cvxbirl.model.mdp import MDP
from cvxbirl.model.notes import Note, NoteKind, as_notes
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import NONE, Array
from cvxbirl.results.uncertainty import Covariance, ModelError, Uncertainty

MAX_LISTED = 10_000  # numbers in an array that is written out, for people and other programs
_MODEL_ERROR = "matrix", "moves", "inverse"  # its arrays
_QUICKEST = 1  # zlib's level; higher ones take several times as long, and save little
_ONE_LINE = "tables", "model"  # entries that are too long to indent

# Format 1 holds notes as plain text. This is how its releases began those of each kind.
_FORMAT_1_OPENINGS = {
    "Degenerate": NoteKind.DEGENERATE,
    "Undetermined:": NoteKind.UNDETERMINED,
    "The data do not tell the scale": NoteKind.SCALE_UNKNOWN,
    "With this many weights, a constant shift": NoteKind.INCOMPLETE,
    "The data cannot tell the discount": NoteKind.DISCOUNT_UNKNOWN,
    "There are no standard errors": NoteKind.NO_ERRORS,
    "No standard error": NoteKind.MISSING_ERROR,
}


def finite(number: float) -> float | None:
    """The number as JSON can hold it."""
    return float(number) if np.isfinite(number) else None


def json_text(record: Record) -> str:
    """The record, indented for people but for its long entries, which come last."""
    short = {name: entry for name, entry in record.items() if name not in _ONE_LINE}
    parts = [json.dumps(short, indent=2, allow_nan=False).removesuffix("\n}")]
    for name in _ONE_LINE:
        if name in record:
            parts.append(f'  "{name}": {json.dumps(record[name], allow_nan=False)}')
    return ",\n".join(parts) + "\n}\n"


# Arrays


def array_record(array: Array) -> list | Record:
    """A small array as lists, with None for NaN, and a large one packed. `array_from` reads it."""
    if array.size > MAX_LISTED:
        return _packed({"array": array})
    return np.where(np.isnan(array), None, array).tolist()  # type: ignore[call-overload]


def array_from(record: list | Record, kind: type = float) -> Array:
    """The array of `array_record`, as this kind of number."""
    return np.array(_unpacked(record)["array"] if isinstance(record, dict) else record, kind)


def _packed(arrays: Mapping[str, Any]) -> Record:
    """Under "npz", the arrays as a NumPy archive in base64."""
    packed = io.BytesIO()
    # As numpy.savez_compressed, which has no choice of level.
    with ZipFile(packed, "w", ZIP_DEFLATED, compresslevel=_QUICKEST) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(array), allow_pickle=False)
    return {"npz": base64.b64encode(packed.getbuffer()).decode()}


def _unpacked(record: Record) -> dict[str, Array]:
    packed = io.BytesIO(base64.b64decode(record["npz"], validate=True))
    with np.lib.npyio.NpzFile(packed, allow_pickle=False) as arrays:
        return dict(arrays)


# The model


def departures(problem: Problem) -> Problem:
    """The problem with, of its data, only how many trajectories had each start and goal."""
    bare = Problem(problem.mdp, None, problem.features, allow_impossible=problem.allow_impossible)
    return with_departures(bare, departure_arrays(problem))


def departure_arrays(problem: Problem) -> dict[str, Array]:
    """Rows of start, goal and an action that is open there, and each row's count."""
    demos = problem.demos
    if demos is None:
        return {}
    trips = np.column_stack([demos.state[demos.firsts], demos.goals])
    trips, example, kind = np.unique(trips, axis=0, return_index=True, return_inverse=True)
    return {
        "departures": np.column_stack([trips, demos.action[demos.firsts[example]]]),
        "departure_counts": np.bincount(kind.ravel(), demos.weights),
    }


def with_departures(model: Problem, arrays: Mapping[str, Any]) -> Problem:
    """The model with a trajectory of one decision for each row of `departure_arrays`."""
    if "departures" not in arrays:
        return model
    rows = np.asarray(arrays["departures"]).tolist()
    steps = [[(start, action)] for start, _, action in rows]
    goals = [None if goal == NONE else goal for _, goal, _ in rows]
    return model.replace(demos=Demonstrations(steps, goals, weights=arrays["departure_counts"]))


def model_parts(problem: Problem) -> tuple[Record, dict[str, Any]]:
    """The header and the arrays of a problem's model and features, without their labels."""
    mdp = problem.mdp
    header = {
        "discount": mdp.discount,
        "endless": mdp.endless,
        "estimation": mdp.estimation and mdp.estimation.record(),
        "per_state": problem.features.per_state,
        "implicit": problem.features.implicit,
        "allow_impossible": problem.allow_impossible,
    }
    arrays = {"terminal": mdp.terminal}
    if mdp.initial is not None:
        arrays["initial"] = mdp.initial
    for name, matrix in (("transitions", mdp.given), ("features", problem.features.given)):
        arrays |= sparse_arrays(name, matrix)
    if mdp.estimation is not None:
        arrays |= estimation_arrays(mdp.estimation, compact=True)
    return header, arrays


def model_from_parts(
    header: Record,
    arrays: Mapping[str, Array],
    states: Sequence[str],
    actions: Sequence[str],
    feature_names: Sequence[str],
) -> Problem:
    """The problem, with no data, that `model_parts` describes."""
    estimation = header.get("estimation")
    if estimation is not None:
        estimation = with_sources(Estimation.from_record(estimation), arrays)
    mdp = MDP(
        sparse_from(arrays, "transitions"),
        header["discount"],
        arrays.get("initial"),
        arrays["terminal"],
        states,
        actions,
        counts=True,
        endless=header.get("endless"),
        estimation=estimation,
    )
    given = sparse_from(arrays, "features")
    features = Features(mdp, given, header["per_state"], tuple(feature_names), header["implicit"])
    return Problem(mdp, None, features, allow_impossible=header.get("allow_impossible", False))


def model_record(problem: Problem) -> Record:
    """`model_parts` for a JSON file."""
    header, arrays = model_parts(problem)
    return header | _packed(arrays)


def model_from_record(model: Record, fit: Record) -> Problem:
    """The problem that `model_record` describes, with the labels in a fit's record."""
    tables = fit["tables"]
    names = list(fit["weights"])
    return model_from_parts(model, _unpacked(model), tables["states"], tables["actions"], names)


# Notes


def note_records(notes: Iterable[str]) -> list[dict[str, str]]:
    return [note.record() for note in as_notes(notes)]


def notes_from(records: Iterable[dict[str, str] | str]) -> tuple[Note, ...]:
    """The notes of `note_records`, or the plain texts of format 1."""
    return tuple(
        _format_1_note(record) if isinstance(record, str) else Note.from_record(record)
        for record in records
    )


def _format_1_note(text: str) -> Note:
    kinds = (kind for opening, kind in _FORMAT_1_OPENINGS.items() if text.startswith(opening))
    return Note(text, next(kinds, NoteKind.OTHER))


# Errors


def uncertainty_record(uncertainty: Uncertainty) -> Record:
    """All but what is worked out on demand, which needs the demonstrations."""
    record: Record = {
        "scales": array_record(uncertainty.spread),
        "uninformed": array_record(uncertainty.uninformed),
    }
    whole = uncertainty.whole
    if whole:
        record["covariance"] = array_record(whole.matrix)
        record |= {"kind": whole.kind, "degrees": finite(whole.degrees)}
    if whole and whole.model:
        arrays = {name: array_record(getattr(whole.model, name)) for name in _MODEL_ERROR}
        record["model"] = arrays | {"degrees": finite(whole.model.degrees)}
    return record


def uncertainty_from_record(record: Record) -> Uncertainty:
    """What `uncertainty_record` wrote."""
    whole = None
    if "covariance" in record:
        matrix = array_from(record["covariance"])
        model = None
        if "model" in record:
            arrays = {name: array_from(record["model"][name]) for name in _MODEL_ERROR}
            model = ModelError(**arrays, degrees=record["model"]["degrees"] or np.inf)
        whole = Covariance(matrix, record["kind"], record["degrees"] or np.inf, model)
    spread = array_from(record["scales"])
    return Uncertainty(spread, array_from(record["uninformed"]), whole)


# The agent


def agent_record(agent: Agent) -> dict[str, Any]:
    """The agent's kind and parameters. A game's policies go among the fit's tables."""
    match agent:
        case Lapsing(beta=beta, rate=rate, reach=reach):
            return {"kind": "lapsing", "parameter": beta, "rate": rate, "reach": finite(reach)}
        case Noisy(beta=beta):
            return {"kind": "boltzmann", "parameter": beta}
        case Mixed():
            return {"kind": "game", "parameter": 0}
        case Optimal():
            return {"kind": "optimal", "parameter": 0}
        case Soft():
            return {"kind": "soft", "parameter": 0}
        case Trajectories(horizon=horizon, discounted=discounted):
            return {"kind": "paths" if discounted else "undiscounted paths", "parameter": horizon}
    raise InputError(f"A fit of the agent {agent} cannot be saved. Save its `reward` instead.")


def agent_from_record(record: dict[str, Any], tables: dict[str, Any]) -> Agent:
    """The agent of `agent_record`, given the fit's tables."""
    match record["kind"]:
        case "boltzmann":
            return Noisy(float(record["parameter"]))
        case "lapsing":
            reach = np.inf if record["reach"] is None else float(record["reach"])
            return Lapsing(float(record["parameter"]), float(record["rate"]), reach)
        case "game":
            by_label = tables.get("goal_policies", {})
            policies = {tables["states"].index(goal): p for goal, p in by_label.items()}
            policies[NONE] = tables["policy"]
            return Mixed(policies={goal: array_from(p) for goal, p in policies.items()})
        case "optimal":
            return Optimal()
        case "soft":
            return Soft()
        case "paths":
            return Trajectories(int(record["parameter"]))
        case "undiscounted paths":
            return Trajectories(int(record["parameter"]), discounted=False)
    raise ValueError(f"its behaviour is of the unknown kind {record['kind']!r}")

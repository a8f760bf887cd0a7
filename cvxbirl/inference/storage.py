"""fit.json: a fit's summary and tables in one versioned file, with two CSV files beside it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.files.atomic import PathLike, Writer, check_target, write_files
from cvxbirl.files.folder import own_files
from cvxbirl.files.writing import Sheets
from cvxbirl.inference.result import Fit
from cvxbirl.planning.behaviour import KINDS, Behaviour

FORMAT = 1
FILES = ("fit.json", "reward.csv", "policy.csv")
_TABLES = ("reward", "policy", "unfolded_reward", "available", "path")


def check_output(folder: Path, inputs: tuple[Path, ...] = ()) -> None:
    if own_files(folder)["problem"]:
        raise InputError(
            f"{folder} is a problem folder, where reward.csv and policy.csv are the input's own "
            "files. Write the fit to another folder."
        )
    for name in FILES:
        check_target(folder / name, inputs)


def save_fit(fit: Fit, path: PathLike) -> None:
    path = Path(path)
    return write_files({path: _text(fit)}) if path.suffix == ".json" else save_folder(fit, path)


def save_folder(fit: Fit, folder: Path) -> None:
    check_output(folder)
    sheets = Sheets(fit.states, fit.actions)
    contents: list[Writer | str] = [
        _text(fit),
        sheets.reward(fit.reward, fit.available),
        sheets.policy(fit.policy),
    ]
    write_files({folder / name: content for name, content in zip(FILES, contents)})


def _text(fit: Fit) -> str:
    """The summary is indented for people; the tables stay on one line."""
    tables = {name: getattr(fit, name).tolist() for name in _TABLES}
    tables |= {"states": fit.states, "actions": fit.actions}
    record = {"format": FORMAT, **fit.summary(), "behaviour": asdict(fit.behaviour)}
    head = json.dumps(record, indent=2, allow_nan=False).removesuffix("\n}")
    return f'{head},\n  "tables": {json.dumps(tables, allow_nan=False)}\n}}\n'


def load_fit(path: PathLike) -> Fit:
    """Read a fit.json, or the folder that holds it."""
    path = Path(path) / FILES[0] if Path(path).is_dir() else Path(path)
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        if record["format"] == FORMAT:
            return _rebuild(record)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a readable fit ({type(error).__name__}: {error}). Fit again."
        ) from None
    raise InputError(
        f"{path} has format {record['format']!r}, but this cvxbirl reads format {FORMAT}. Upgrade "
        "cvxbirl."
    )


def _rebuild(record: dict[str, Any]) -> Fit:
    del record["format"]
    tables, names, errors = (
        record.pop("tables"),
        tuple(record["weights"]),
        record["standard_errors"],
    )
    states, actions = tuple(tables["states"]), tuple(tables["actions"])
    arrays = {
        name: np.array(tables[name], bool if name == "available" else float) for name in _TABLES
    }
    behaviour = Behaviour(**record["behaviour"])
    shapes = {arrays[name].shape for name in ("reward", "policy", "available")}
    if behaviour.kind not in KINDS or shapes != {(len(states), len(actions))}:
        raise ValueError("its tables or behaviour do not match its labels")
    rows = [[row.get(name, 0) for name in names] for row in record["unidentified"]]
    record |= {
        "feature_names": names,
        "weights": np.array(list(record["weights"].values()), float),
        "standard_errors": None
        if errors is None
        else np.array([errors[name] for name in names], float),
        "unidentified": np.array(rows, float).reshape(-1, len(names)),
        "notes": tuple(record["notes"]),
        "behaviour": behaviour,
    }
    record.update(arrays)
    return Fit(**record, states=states, actions=actions)

"""fit.json: a fit's summary and tables in one versioned file, with two CSV files beside it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from cvxbirl.agents.base import Agent
from cvxbirl.agents.optimal import Lapsing, Mixed, Noisy, Optimal
from cvxbirl.agents.soft import Soft
from cvxbirl.agents.trajectories import Trajectories
from cvxbirl.errors import InputError, needs_memory
from cvxbirl.files.atomic import (
    PathLike,
    Writer,
    check_target,
    last_whole,
    was_interrupted,
    write_files,
)
from cvxbirl.files.folder import own_files
from cvxbirl.files.writing import Sheets
from cvxbirl.model.demonstrations import NONE
from cvxbirl.results.fit import Fit, finite
from cvxbirl.results.uncertainty import Covariance, Uncertainty

T = TypeVar("T")

FORMAT = 1
FILES = ("fit.json", "reward.csv", "policy.csv")


def check_output(folder: Path, inputs: tuple[Path, ...] = ()) -> None:
    if own_files(folder)["problem"] or was_interrupted(folder / "problem.toml"):
        raise InputError(
            f"{folder} is a problem folder, where reward.csv and policy.csv are the input's own "
            "files. Write the fit to another folder."
        )
    for name in FILES:
        check_target(folder / name, inputs)
    present = [name for name in FILES if (folder / name).exists()]
    if present and FILES[0] not in present and not was_interrupted(folder / FILES[0]):
        raise InputError(
            f"{folder} holds no fit, so saving there would replace your own {present[0]}. Choose "
            "another folder, or move it."
        )


@needs_memory("saving the fit", "features or states")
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
    record = fit_record(fit)
    tables = json.dumps(record.pop("tables"), allow_nan=False)
    head = json.dumps(record, indent=2, allow_nan=False).removesuffix("\n}")
    return f'{head},\n  "tables": {tables}\n}}\n'


def fit_record(fit: Fit) -> dict[str, Any]:
    tables: dict[str, Any] = {
        "reward": fit.reward.tolist(),
        "policy": fit.policy.tolist(),
        "unfolded_reward": fit.unfolded_reward.tolist(),
        "available": fit.available.tolist(),
        "path": fit.path.tolist(),
        "states": fit.states,
        "actions": fit.actions,
    }
    if fit.sample is not None:
        tables["sample"] = fit.sample.tolist()
    if fit.uncertainty:
        tables["uncertainty"] = _uncertainty_record(fit.uncertainty)
    if isinstance(fit.agent, Mixed):
        by_goal = {goal: policy for goal, policy in fit.agent.policies.items() if goal != NONE}
        tables["goal_policies"] = {fit.states[goal]: p.tolist() for goal, p in by_goal.items()}
    behaviour = agent_record(fit.agent)
    return {"format": FORMAT, **fit.summary(), "behaviour": behaviour, "tables": tables}


@needs_memory("loading the fit", "features or states")
def load_fit(path: PathLike) -> Fit:
    """Read a fit.json, or the folder that holds it."""
    return read_record(path, FILES[0], FORMAT, fit_from_record)


def read_record(
    place: PathLike, name: str, version: int, build: Callable[[dict[str, Any]], T]
) -> T:
    """Build a result from a JSON file, or from the one with this name in a folder."""
    path = last_whole(Path(place) / name if Path(place).is_dir() else Path(place))
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        if record["format"] == version:
            return build(record)
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InputError(
            f"{path} is not a readable {Path(name).stem} ({type(error).__name__}: {error}). "
            "load_fit reads a fit, and load_mixture a mixture. If it is damaged, fit again."
        ) from None
    raise InputError(
        f"{path} has format {record['format']!r}, but this cvxbirl reads format {version}. Upgrade "
        "cvxbirl."
    )


def fit_from_record(record: dict[str, Any]) -> Fit:
    tables, names = record["tables"], tuple(record["weights"])
    states, actions = tuple(tables["states"]), tuple(tables["actions"])
    shapes = {np.shape(tables[name]) for name in ("reward", "policy", "available")}
    if shapes != {(len(states), len(actions))}:
        raise ValueError("its tables do not match its labels")
    errors = record["standard_errors"]
    rows = [[row.get(name, 0) for name in names] for row in record["unidentified"]]
    return Fit(
        method=record["method"],
        route=record.get("route"),
        prior=record.get("prior") or record["provenance"]["posterior"].partition(" * ")[2],
        feature_names=names,
        weights=np.array(list(record["weights"].values()), float),
        reward=np.array(tables["reward"], float),
        policy=np.array(tables["policy"], float),
        objective=record["objective"],
        log_likelihood=record["log_likelihood"],
        guarantee=record["guarantee"],
        gap=record["gap"],
        degenerate=record["degenerate"],
        ties=record.get("ties"),
        undetermined=tuple(record.get("undetermined", ())),
        uncertainty=_uncertainty(tables["uncertainty"]) if "uncertainty" in tables else None,
        scale_known=record["scale_known"],
        standard_errors=None if errors is None else np.array([errors[n] for n in names], float),
        unidentified=np.array(rows, float).reshape(-1, len(names)),
        iterations=record["iterations"],
        plans=record["plans"],
        cache_hits=record["cache_hits"],
        details=record["details"],
        notes=tuple(record["notes"]),
        provenance=record["provenance"],
        agent=agent_from_record(record["behaviour"], tables),
        states=states,
        actions=actions,
        available=np.array(tables["available"], bool),
        unfolded_reward=np.array(tables["unfolded_reward"], float),
        path=np.array(tables["path"], float),
        discount_interval=tuple(record.get("discount_interval") or ()) or None,
        sample=np.array(tables["sample"], float).reshape(2, -1) if "sample" in tables else None,
    )


def _uncertainty_record(uncertainty: Uncertainty) -> dict[str, Any]:
    record = {"scales": uncertainty.spread.tolist(), "uninformed": uncertainty.uninformed.tolist()}
    if whole := uncertainty.whole:
        record["covariance"] = np.where(np.isnan(whole.matrix), None, whole.matrix).tolist()  # type: ignore[call-overload]
        record |= {"kind": whole.kind, "degrees": finite(whole.degrees)}
    return record


def _uncertainty(record: dict[str, Any]) -> Uncertainty:
    whole = None
    if "covariance" in record:
        matrix = np.array(record["covariance"], float)
        whole = Covariance(matrix, record["kind"], record["degrees"] or np.inf)
    return Uncertainty(
        np.array(record["scales"], float), np.array(record["uninformed"], float), whole
    )


def agent_record(agent: Agent) -> dict[str, Any]:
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
            return Mixed(policies={goal: np.array(p, float) for goal, p in policies.items()})
        case "optimal":
            return Optimal()
        case "soft":
            return Soft()
        case "paths":
            return Trajectories(int(record["parameter"]))
        case "undiscounted paths":
            return Trajectories(int(record["parameter"]), discounted=False)
    raise ValueError(f"its behaviour is of the unknown kind {record['kind']!r}")

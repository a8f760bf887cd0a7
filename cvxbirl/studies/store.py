"""A sweep's folder: study.json, which says what was studied, and a file in runs/ for each run.

A run's file is named by a hash of all that its result depends on, so a study can grow. In format 1
it is named by its place in the study. The runs of an earlier format were fitted with other defaults
and scored by other rules, so their folder is read but never added to.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import pandas as pd

from cvxbirl import __version__
from cvxbirl.errors import InputError
from cvxbirl.files.atomic import locked, write_files, write_locked
from cvxbirl.files.stored import Record, StoredFormat, explaining_damage, parse_json
from cvxbirl.studies.columns import ALL_SCORES, BASIC, COLUMNS, SCORES, VALUE_SCORES
from cvxbirl.studies.identity import Identity, changes_since, identity
from cvxbirl.studies.judge import Row
from cvxbirl.studies.study import Demonstrator, Run, Study

SWEEP = StoredFormat(
    "sweep",
    "study.json",
    # Raise it whenever a default or a score changes, so that no table mixes the old with the new.
    version=3,
    remedy="Restore it, or choose another folder.",
    companions=("runs", "results.csv", "summary.csv"),
)
KEYS = ("world", "method", "trajectories", "seed")
EXPERT_KEYS = tuple(asdict(Demonstrator()))
NAME_LENGTH = 20  # hexadecimal digits: a million runs collide once in 1e12 studies
_INFINITE = (float("inf"), float("-inf"))


def read_record(out: Path) -> Record | None:
    """The contents of study.json, or None if the folder has none."""
    return SWEEP.read_json(out, _checked) if SWEEP.is_in(out) else None


def _checked(record: Record) -> Record:
    if not isinstance(record["study"], dict):
        raise TypeError("its study is not a table of settings")
    return record


def claim(out: Path, study: Study) -> dict[Run, Path]:
    """Mark the folder as this study's, and name its runs' files. Every finished run must stay."""
    described = identity(study)
    paths = _paths(out, study, described)
    with locked(out / SWEEP.head):
        SWEEP.guard(out)
        record = read_record(out)
        if record is not None:
            _refuse_other_study(out, record, described, paths.values())
        if record is None or record["study"] != described:
            record = {"format": SWEEP.version, "cvxbirl": __version__, "study": described}
            write_locked({out / SWEEP.head: json.dumps(record, indent=1)})
    return paths


def _refuse_other_study(
    out: Path, record: Record, described: Identity, paths: Iterable[Path]
) -> None:
    """Refuse a folder that has a finished run which is not among this study's paths."""
    if set(_finished(out)) - set(paths):
        changed = [
            axis
            for axis, items in record["study"].items()
            if any(item not in described.get(axis, []) for item in items)
        ]
        raise InputError(
            f"{out} holds the results of a different study: its {' and '.join(changed) or 'runs'} "
            "changed. A study can be added to, but what has been run must stay in it. Restore "
            "that, or choose another folder."
        )


def read_earlier(out: Path, study: Study, record: Record) -> pd.DataFrame:
    """The runs of a finished sweep of an earlier format. Whatever takes a new run is refused."""
    changed = changes_since(record["study"], record["format"], study)
    is_first = record["format"] == 1
    paths = []
    if not changed:
        paths = (
            _numbered(out, record) if is_first else [*_paths(out, study, record["study"]).values()]
        )
    if changed or not all(path.exists() for path in paths):
        cause = f"its {' and '.join(changed)} changed" if changed else "it is unfinished"
        raise InputError(
            f"{out} holds a sweep by cvxbirl {record.get('cvxbirl')}, and {cause}. It takes no new "
            "runs: the default priors and the scores have changed since, so they could not be "
            "compared. Run the study in another folder. `cvxbirl.load_sweep` reads this one."
        )
    return read_folder(out, record) if is_first else read_runs(paths, record["format"])


def write_run(path: Path, run: Run, row: Row) -> None:
    """Infinite scores are written as text, since JSON has no number for them."""
    cells = {name: None if pd.isna(value) else value for name, value in row.items()}
    cells |= {name: str(value) for name, value in cells.items() if value in _INFINITE}
    write_files({path: json.dumps(run.cells | cells, allow_nan=False)})


def read_runs(paths: Iterable[Path], version: int = SWEEP.version) -> pd.DataFrame:
    """A row for each run of a sweep of format 2 or later, in that format's columns."""
    columns = [*KEYS, *EXPERT_KEYS, *COLUMNS]
    if version > 2:
        columns += VALUE_SCORES
    numbers = {name: float for name in (*ALL_SCORES, "noise") if name in columns}
    return _frame(paths, columns).astype(numbers | {"horizon": "Int64"})


def read_folder(out: Path, record: Record) -> pd.DataFrame:
    """The finished runs, in the columns of the folder's own format."""
    if record["format"] == 1:
        finished = filter(Path.exists, _numbered(out, record))
        return _frame(finished, [*KEYS, *BASIC]).astype(dict.fromkeys(SCORES, float))
    order = ["world", *EXPERT_KEYS, *KEYS[1:]]
    return read_runs(_finished(out), record["format"]).sort_values(order, ignore_index=True)


def _paths(out: Path, study: Study, described: Identity) -> dict[Run, Path]:
    """Each run's file, named by a hash of the run, its source and its method."""
    sources, methods = (
        {label: _digest(item) for label, item in described[axis]} for axis in ("sources", "methods")
    )
    names = {
        run: _digest([run.cells, sources[run.world], methods.get(run.method)]) for run in study.runs
    }
    return {run: out / "runs" / f"{name}.json" for run, name in names.items()}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:NAME_LENGTH]


def _finished(out: Path) -> Iterable[Path]:
    return out.glob(f"runs/{'[0-9a-f]' * NAME_LENGTH}.json")


def _numbered(out: Path, record: Record) -> list[Path]:
    """The files of a sweep of format 1, in the study's order."""
    runs = itertools.product(*record["study"].values())
    return [out / "runs" / f"{number}.json" for number, _ in enumerate(runs)]


def _frame(paths: Iterable[Path], columns: list[str]) -> pd.DataFrame:
    """A row for each of these runs' files."""
    rows = []
    for path in paths:
        with explaining_damage(path, "run", "Delete it, and run the sweep again."):
            rows.append(parse_json(path))
    return pd.DataFrame(rows, columns=columns)

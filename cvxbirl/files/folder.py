"""`load`: problem folders, and workbooks that stand for them.

A folder holds problem.toml and a file for each table. This module finds them and checks the
settings, and `from_tables` reads the tables. Earlier formats are brought up to date here, once.
"""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.files.atomic import PathLike
from cvxbirl.files.estimation import SOURCES, remembered
from cvxbirl.files.reading import from_tables
from cvxbirl.files.settings import read_settings, saved_notes, sheet_settings
from cvxbirl.files.sheets import sheet_names
from cvxbirl.files.sources import COMPRESSED, STATA, WORKBOOK
from cvxbirl.files.stored import StoredFormat, folder_entries
from cvxbirl.model.estimate import POOLS_IN_SHORT
from cvxbirl.model.estimation import NOTES_ON_ESTIMATE, Estimation
from cvxbirl.model.labels import listing
from cvxbirl.model.mdp import checked_endless
from cvxbirl.model.notes import Note, NoteKind, of_kind
from cvxbirl.model.problem import Problem

EARLIER_FORMATS = (1, 2)  # in these only policies that end count, and names are exact
TABLES = (
    "transitions",
    "features",
    "demonstrations",
    "initial",
    "reward",
    "policy",
    "preferences",
    "compared",
)
_SUFFIXES = (".csv", ".tsv", ".parquet")
# `save` never removes a file of these kinds, which may be the source of one of its tables.
_OTHER_SUFFIXES = (STATA, *(text + kind for text in (".csv", ".tsv") for kind in COMPRESSED))
_LISTS = ("terminal", "states", "actions")
_NUMBERS = ("discount", "format", "step_length")
_WORDS = ("endless", "exact_names")
_NEAR_NAME = 0.8  # difflib's similarity of a misspelt sheet's name, as "rewards" is to "reward"

PROBLEM = StoredFormat(
    "problem",
    "problem.toml",
    version=3,
    companions=(*(table + suffix for table in TABLES for suffix in _SUFFIXES), SOURCES.head),
    any_case=True,
    marker=b"discount",  # other programs have a problem.toml too; ours gives a discount
)

# Formats 1 and 2 recorded an estimate only in their notes, which hold these words. A stacked
# problem has a group's name before them.
_EARLIER_NOTES = {
    "The model is estimated from": NoteKind.ESTIMATED,
    "Each action's outcomes are shrunk toward a pool.": NoteKind.POOLS,
    "where no action is ever taken. They are read as cut short.": NoteKind.CUT_SHORT,
    "Actions that the log does not show in a state are closed there.": NoteKind.UNSEEN_CLOSED,
}


@dataclass(frozen=True)
class _Contents:
    """What a folder or workbook holds."""

    settings: dict[str, Any]  # as arguments of `from_tables`
    files: dict[str, Path]  # of each table
    notes: list[Note]
    estimation: Estimation | None = None  # of the transitions table, without its sources
    sources: Path | None = None  # the file that may hold those


@needs_memory("loading the problem", "rows or columns")
def load(
    folder: PathLike,
    *,
    estimate: bool = False,
    unseen: str | None = None,
    allow_impossible: bool = False,
    **tables: Any,
) -> Problem:
    """Read a problem folder, or an .xlsx workbook.

    Args:
        folder: the folder; or a workbook with a sheet for each table, and a sheet "problem" with
            rows of key and value.
        estimate: with no transitions table, take the model from the demonstrations.
        unseen: with `estimate`, whether an action never chosen in a state is "open" or "closed".
        allow_impossible: accept demonstrated steps that have probability 0 in the model.
        **tables: a data frame, a path or None to use in place of the folder's, as `policy=frame`;
            or a setting in place of its own, as `endless="allowed"`.
    """
    path = Path(folder)
    is_workbook = path.suffix.lower() == WORKBOOK and not path.is_dir()
    contents = _workbook(path) if is_workbook else _folder(path)
    given: dict[str, Any] = contents.settings | contents.files | tables
    problem = from_tables(
        **given, estimate=estimate, unseen=unseen, allow_impossible=allow_impossible
    )
    if "transitions" in tables:  # what was saved is about the saved model
        return problem
    notes = contents.notes
    changes: dict[str, Any] = {}
    if "transitions" not in contents.files:  # the model has just been estimated afresh
        notes = [note for note in notes if note.kind not in NOTES_ON_ESTIMATE]
    elif contents.estimation is not None:
        estimation = remembered(contents.estimation, contents.sources, problem.mdp)
        changes["mdp"] = problem.mdp.replace(estimation=estimation)
    if notes:
        changes["notes"] = dict.fromkeys([*notes, *problem.notes])
    return problem.replace(**changes) if changes else problem


def own_files(folder: Path, suffixes: Sequence[str] = _SUFFIXES) -> dict[str, list[Path]]:
    """The folder's files for each table and for "problem", in any letter case."""
    paths = folder_entries(folder)
    names = {table: [table + suffix for suffix in suffixes] for table in TABLES}
    names["problem"] = [PROBLEM.head]
    return {
        table: [path for path in paths if path.name.lower() in known]
        for table, known in names.items()
    }


def _folder(folder: Path) -> _Contents:
    """What a problem folder holds, or its backup after an interrupted save."""
    if folder.is_dir():
        folder = PROBLEM.find(folder).parent
    found = own_files(folder)
    if not found["problem"]:
        raise InputError(
            f"{folder} is not a folder with a problem.toml, or an .xlsx workbook. `cvxbirl demo "
            "--save FOLDER` writes a folder to start from."
        )
    path = _only(found.pop("problem"))
    settings = read_settings(path, (*_NUMBERS, *_LISTS, *_WORDS, "estimation"))
    notes, estimation = _notes_and_estimation(path, settings)
    others = own_files(folder, _OTHER_SUFFIXES)
    files = {}
    for name, paths in found.items():
        workbook = next(folder.glob(f"{name}.[xX][lL][sS]*"), None)
        if paths or (others[name] and "format" not in settings):
            files[name] = _only(paths or others[name])
        elif others[name]:  # the problem was saved without this table
            unread = (
                f"{others[name][0].name} is not read, since it is no part of the saved problem. "
                f"To add it, convert it to {name}.csv."
            )
            notes.append(Note(unread))
        elif workbook:
            raise InputError(f'{workbook} is a workbook. Save it as "CSV UTF-8", named {name}.csv.')
    return _Contents(_checked(settings, path.name), files, notes, estimation, folder / SOURCES.head)


def _notes_and_estimation(
    path: Path, settings: dict[str, Any]
) -> tuple[list[Note], Estimation | None]:
    """What problem.toml says of the problem's origin. The key `estimation` leaves `settings`."""
    notes = saved_notes(path)
    record = settings.pop("estimation", None)
    version = settings.get("format", PROBLEM.version)
    PROBLEM.check_version(version, path.name)  # a later one may record more
    if version in EARLIER_FORMATS:
        notes = [_with_its_kind(note) for note in notes]
        if record is None and of_kind(notes, NoteKind.ESTIMATED):
            record = {"unseen": "closed" if of_kind(notes, NoteKind.UNSEEN_CLOSED) else "open"}
    try:
        return notes, None if record is None else Estimation.from_record(record)
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from None


def _with_its_kind(note: Note) -> Note:
    """A note of format 1 or 2, as it would be written today."""
    for words, kind in _EARLIER_NOTES.items():
        group, found, _ = note.partition(words)
        if found:
            return Note(note, kind, group + POOLS_IN_SHORT if kind == NoteKind.POOLS else None)
    return note


def _only(paths: list[Path]) -> Path:
    """The one file of a table. Two are refused."""
    if len(paths) > 1:
        one, other = paths[:2]
        raise InputError(f"{one.parent} has both {one.name} and {other.name}. Remove one.")
    return paths[0]


def _workbook(path: Path) -> _Contents:
    """What a workbook holds, with a note on each sheet that may be a misspelt table."""
    sheets = sheet_names(path)
    if "problem" not in sheets:
        raise InputError(
            f'{path.name} has no sheet "problem"; it has {listing([*sheets.values()])}. Add one, '
            'with "discount" in cell A1 and its value in B1.'
        )
    absent = [name for name in TABLES if name not in sheets]
    notes = [
        Note(f'{path.name}: the sheet "{sheet}" is not read. If it is a table, name it "{near}".')
        for name, sheet in sheets.items()
        for near in difflib.get_close_matches(name, absent, n=1, cutoff=_NEAR_NAME)
    ]
    place = f'{path.name}, sheet "{sheets["problem"]}"'
    settings = _checked(sheet_settings(path, place, _NUMBERS, _LISTS, _WORDS, TABLES), place)
    return _Contents(settings, {name: path for name in TABLES if name in sheets}, notes)


def _checked(settings: dict[str, Any], place: str) -> dict[str, Any]:
    """The settings as arguments of `from_tables`, with what an earlier format leaves unsaid."""
    version = settings.pop("format", PROBLEM.version)
    PROBLEM.check_version(version, place)
    if version in EARLIER_FORMATS:
        settings = {"endless": "forbidden", "exact_names": True} | settings
    if not isinstance(settings.get("exact_names", False), bool):
        raise InputError(f"{place}: exact_names must be true or false.")
    try:
        checked_endless(settings.get("endless"))
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    discount = settings.get("discount")
    if type(discount) not in (int, float) or not 0 <= settings["discount"] <= 1:
        given = "is missing" if discount is None else f"is {discount!r}"
        raise InputError(
            f"{place}: the discount {given}. Give a number from 0 to 1, as in discount = 0.95."
        )
    for name in _LISTS:
        value = settings.get(name, [])
        labels = value if isinstance(value, list) else [value]
        if any(type(label) not in (str, int) for label in labels):
            raise InputError(
                f'{place}: {name} must be a list of labels, as in {name} = ["a", "b"].'
            )
    return settings

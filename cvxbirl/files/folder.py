"""Problem folders."""

from pathlib import Path
from typing import Any

from cvxbirl.errors import InputError
from cvxbirl.files.atomic import PathLike, last_whole
from cvxbirl.files.notes import with_saved_notes
from cvxbirl.files.reading import from_tables
from cvxbirl.files.settings import read_settings
from cvxbirl.model.problem import Problem

FORMAT = 1
WEIGHTED_FORMAT = 2  # the folder holds trajectory weights or preferences
TABLES = ("transitions", "features", "demonstrations", "initial", "reward", "policy")
_SUFFIXES = (".csv", ".tsv", ".parquet")
_LISTS = ("terminal", "states", "actions")


def load(
    folder: PathLike,
    *,
    estimate: bool = False,
    unseen: str | None = None,
    allow_impossible: bool = False,
    **tables: Any,
) -> Problem:
    """Read a problem folder.

    Args:
        estimate: with no transitions file, take the model from the demonstrations.
        unseen: with `estimate`, whether an action never chosen in a state is "open" or "closed".
        allow_impossible: accept demonstrated steps that have probability 0 in the model.
        tables: a data frame, a path or None to use in place of the folder's, as `policy=frame`.
    """
    folder = last_whole(Path(folder) / "problem.toml").parent
    files = own_files(folder)
    if not files["problem"]:
        raise InputError(
            f"{folder} is not a folder with a problem.toml. `cvxbirl demo --save FOLDER` writes "
            "one to start from."
        )
    for name, paths in files.items():
        if len(paths) > 1:
            raise InputError(f"{folder} has both {paths[0].name} and {paths[1].name}. Remove one.")
        other = next(folder.glob(f"{name}.[xX][lL][sS]*"), None)
        if other and not paths:
            raise InputError(f'{other} is a workbook. Save it as "CSV UTF-8", named {name}.csv.')
    settings_file = files.pop("problem")[0]
    settings = _settings(settings_file)
    sources: dict[str, Any] = {name: paths[0] for name, paths in files.items() if paths} | tables
    problem = from_tables(
        **sources, **settings, estimate=estimate, unseen=unseen, allow_impossible=allow_impossible
    )
    # The notes are about the saved model, so they do not hold of another.
    return problem if "transitions" in tables else with_saved_notes(problem, settings_file)


def own_files(folder: Path) -> dict[str, list[Path]]:
    """The folder's files for each table and for "problem", in any letter case."""
    try:
        paths = sorted(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    names = {table: [table + suffix for suffix in _SUFFIXES] for table in TABLES} | {
        "problem": ["problem.toml"]
    }
    return {
        table: [path for path in paths if path.name.lower() in known]
        for table, known in names.items()
    }


def _settings(path: Path) -> dict[str, Any]:
    settings = read_settings(path, ("discount", "format", *_LISTS))
    version, discount = settings.pop("format", FORMAT), settings.get("discount")
    if version not in (FORMAT, WEIGHTED_FORMAT):
        raise InputError(
            f"{path.name} has format {version!r}, but this cvxbirl reads formats {FORMAT} and "
            f"{WEIGHTED_FORMAT}. Upgrade cvxbirl."
        )
    if type(discount) not in (int, float) or not 0 <= settings["discount"] <= 1:
        given = "is missing" if discount is None else f"is {discount!r}"
        raise InputError(
            f"{path.name}: the discount {given}. Give a number from 0 to 1, as in discount = 0.95."
        )
    for name in _LISTS:
        labels = settings.get(name, [])
        if any(
            type(label) not in (str, int)
            for label in (labels if isinstance(labels, list) else [labels])
        ):
            raise InputError(
                f'{path.name}: {name} must be a list of labels, as in {name} = ["a", "b"].'
            )
    return settings

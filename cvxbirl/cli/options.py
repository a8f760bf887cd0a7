"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Folder = Annotated[
    Path, Argument(help="A problem folder, or an .xlsx workbook.", show_default=False)
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Estimate = Annotated[
    bool,
    Option(
        "--estimate", help="With no transitions file, estimate the model from the demonstrations."
    ),
]
Unseen = Annotated[
    str | None,
    Option(
        metavar="open|closed",
        help="With --estimate: is an action available in a state where it was never chosen?",
    ),
]
AllowImpossible = Annotated[
    bool, Option("--allow-impossible", help="Accept demonstrated steps that the model rules out.")
]
RewardFile = Annotated[Path | None, Option(help="A reward table, in place of the folder's.")]
PolicyFile = Annotated[Path | None, Option(help="A policy table, in place of the folder's.")]
Seed = Annotated[int, Option(min=0, help="Seed for the random choices.")]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user gave, so that the others keep the library's defaults."""
    return {name: value for name, value in options.items() if value is not None}


def input_files(folder: Path, *others: Path | None) -> tuple[Path, ...]:
    """What an output must not replace: the workbook, or the folder's present and absent tables."""
    from cvxbirl.files.folder import PROBLEM, TABLES

    present = PROBLEM.files_in(folder)
    return (folder, *present, *(folder / f"{name}.csv" for name in TABLES), *filter(None, others))

"""Text, tables and JSON for the terminal. Labels are shown as they are, never read as markup."""

import json
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from cvxbirl.errors import CvxbirlError, InputError, InvalidCertificateError

REFUTED, BAD_INPUT, UNDECIDED = 1, 2, 3


def say(text: Any = "", error: bool = False) -> None:
    print(_visible(str(text)), file=sys.stderr if error else sys.stdout)


def say_json(record: dict[str, Any]) -> None:
    print(json.dumps(_plain(record), allow_nan=False))


def say_table(rows: list[list[str]], left: int = 1) -> None:
    """The first row is the header; a word in it may move to a line above. No cell is ever cut."""
    from rich.cells import cell_len

    titles = [title.rpartition(" ") for title in rows[0]]
    header = [[title[part] for title in titles] for part in (0, 2)]
    cells = [
        [_visible(cell).replace("\n", "\\n") for cell in row]
        for row in [*filter(any, header), *rows[1:]]
    ]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths)]
        print(
            "  ".join(
                c + g if at < left else g + c for at, (c, g) in enumerate(zip(row, gaps))
            ).rstrip()
        )


@contextmanager
def reporting_errors(as_json: bool) -> Iterator[None]:
    """Turn the package's own errors into a message and an exit status."""
    try:
        yield
    except (CvxbirlError, OSError) as error:
        if isinstance(error, BrokenPipeError):
            raise
        say(f"error: {error}", error=True)
        if as_json:
            say_json({"error": str(error)})
        if isinstance(error, InvalidCertificateError):
            raise typer.Exit(REFUTED) from None
        raise typer.Exit(
            BAD_INPUT if isinstance(error, InputError | OSError) else UNDECIDED
        ) from None


def _visible(text: str) -> str:
    """Control characters would act on the terminal, so they are spelt out."""
    return re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text
    )


def _plain(value: Any) -> Any:
    """With arrays as lists, and null for what is not finite."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

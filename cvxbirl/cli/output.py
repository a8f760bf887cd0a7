"""Text, tables and JSON for the terminal. Labels are shown as they are, never read as markup."""

import json
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from cvxbirl.cli.status import BAD_INPUT, FAILED, OUT_OF_MEMORY, REFUTED, UNDECIDED, is_about_a_file
from cvxbirl.errors import CvxbirlError, InputError, InvalidCertificateError

_STATUSES = (  # the first that fits
    (MemoryError, FAILED),
    (InvalidCertificateError, REFUTED),
    (InputError, BAD_INPUT),
    (OSError, BAD_INPUT),
    (CvxbirlError, UNDECIDED),
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def say(text: Any = "", error: bool = False) -> None:
    """Print, with control characters spelt out."""
    print(_visible(str(text)), file=sys.stderr if error else sys.stdout)


def say_json(record: dict[str, Any]) -> None:
    """Print one line of strict JSON."""
    print(json.dumps(_plain(record), allow_nan=False))


def say_table(rows: list[list[str]], left: int = 1) -> None:
    """Print rows under a header, with the first `left` columns flush left. No cell is ever cut."""
    from rich.cells import cell_len

    lines = [
        [_visible(cell).replace("\n", "\\n") for cell in row]
        for row in [*_header_lines(rows[0]), *rows[1:]]
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines)]
    for line in lines:
        padded = []
        for column, (cell, width) in enumerate(zip(line, widths)):
            gap = " " * (width - cell_len(cell))
            padded.append(cell + gap if column < left else gap + cell)
        print("  ".join(padded).rstrip())


def _header_lines(titles: list[str]) -> list[list[str]]:
    """Each title's last word, under a line with its other words if any title has some."""
    parts = [title.rpartition(" ") for title in titles]
    upper = [rest for rest, _, _ in parts]
    lower = [last for _, _, last in parts]
    return [line for line in (upper, lower) if any(line)]


@contextmanager
def reporting_errors(as_json: bool) -> Iterator[None]:
    """Turn an error that the user can mend into a message and an exit status."""
    try:
        yield
    except (CvxbirlError, OSError, MemoryError) as error:
        if isinstance(error, OSError) and not is_about_a_file(error):
            raise
        message = str(error) if isinstance(error, CvxbirlError | OSError) else OUT_OF_MEMORY
        say(f"error: {message}", error=True)
        if as_json:
            say_json({"error": message})
        status = next(status for kind, status in _STATUSES if isinstance(error, kind))
        raise typer.Exit(status) from None


def _visible(text: str) -> str:
    """Control characters would act on the terminal, so they are spelt out."""
    return _CONTROL_CHARACTER.sub(lambda found: ascii(found[0]).strip("'"), text)


def _plain(value: Any) -> Any:
    """With arrays as lists, and null for what is not finite."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if hasattr(value, "tolist"):
        if value.dtype.kind in "bif" and math.isfinite(value.sum()):  # no entry needs a look
            return value.tolist()
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

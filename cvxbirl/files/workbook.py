"""The sheet "problem" of a workbook, which holds what problem.toml does."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cvxbirl.errors import InputError
from cvxbirl.files import cells
from cvxbirl.files.cells import key
from cvxbirl.files.sheets import read_sheet, sheet_names, visible_sheets
from cvxbirl.model.labels import choice

_BETWEEN_LABELS = re.compile(r"\s*[,;]\s*")


def sheet_settings(
    path: Path,
    place: str,
    numbers: Sequence[str],
    lists: Sequence[str],
    words: Sequence[str],
    tables: Sequence[str],
) -> dict[str, Any]:
    """Read rows of key and value. A list goes on in further cells, or in rows with its key."""
    settings: dict[str, Any] = {}
    for number, row in enumerate(read_sheet(path, sheet_names(path)["problem"]).rows, 1):
        texts = list(filter(None, (cells.cell_text(cell).strip() for cell in row)))
        is_title = len(texts) == 1 and not settings
        if not texts or is_title or key(texts[0]) == "key":
            continue
        try:
            name = choice(texts[0], (*numbers, *lists, *words), "key")
            if name in lists:
                settings.setdefault(name, []).extend(_labels(path, texts[1:], tables))
            elif name in settings or len(texts) == 1:
                raise InputError(f"give {name} one value.")
            elif name in words:
                word = texts[1].lower()
                settings[name] = {"true": True, "false": False}.get(word, word)
            else:
                settings[name] = _number(name, texts[1])
        except InputError as error:
            raise InputError(f"{place}, row {number}: {error}") from None
    return settings


def _number(name: str, text: str) -> float:
    try:
        return float(cells.number(text, None, points=True))
    except ValueError as cause:
        raise InputError(f'the {name} "{text}" {cause}.') from None


def _labels(path: Path, texts: list[str], tables: Sequence[str]) -> list[str]:
    """One cell may list several labels with commas, unless a table has that very label."""
    if len(texts) == 1 and _BETWEEN_LABELS.search(texts[0]):
        sheets = (read_sheet(path, name) for name in visible_sheets(path) if key(name) in tables)
        if not any(texts[0] in row for sheet in sheets for row in sheet.rows):
            texts = list(filter(None, _BETWEEN_LABELS.split(texts[0])))
    return list(map(cells.unescape, texts))

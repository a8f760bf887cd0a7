"""Settings, from a TOML file such as problem.toml or from a workbook's sheet "problem".

A problem's notes are saved among them, as comments.
"""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cvxbirl.errors import InputError
from cvxbirl.files import cells
from cvxbirl.files.cells import key
from cvxbirl.files.sheets import read_sheet, sheet_names, visible_sheets
from cvxbirl.model.labels import choice
from cvxbirl.model.notes import Note, NoteKind

MAX_BYTES = 256 * 2**20  # of a TOML file
_QUOTED = r'"(?:[^"\\\x00-\x1f]|\\u[0-9a-f]{4})*"'  # what `toml_text` writes, which is also JSON
_NOTE = re.compile(
    rf"^# note(?: \(([a-z-]+)\))?: ({_QUOTED})(?: in short ({_QUOTED}))?$", re.MULTILINE
)
_BETWEEN_LABELS = re.compile(r"\s*[,;]\s*")


def read_settings(path: Path, keys: Iterable[str]) -> dict[str, Any]:
    """The settings in a TOML file, which may have only these keys."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is missing, or past the limit of {MAX_BYTES // 2**20} MiB.")
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None
    except InputError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path.name} cannot be read as TOML: {error}. Write lines like discount = 0.95, with "
            "a decimal point, and put text in straight quotes."
        ) from None
    return known_keys(settings, keys, path.name)


def known_keys(settings: Mapping[str, Any], keys: Iterable[str], place: str) -> dict[str, Any]:
    """The settings under their proper keys, whatever their case."""
    try:
        result = {choice(name, keys, "key"): value for name, value in settings.items()}
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    if len(result) < len(settings):
        raise InputError(f"{place} has a key twice, in different letter case. Remove one.")
    return result


def toml_text(text: str) -> str:
    """The text as a TOML string."""
    escaped = (f"\\u{ord(c):04x}" if c in '"\\\x7f' or c < " " else c for c in text)
    return f'"{"".join(escaped)}"'


def note_line(note: Note) -> str:
    """A note as a comment: `# note (kind): "text" in short "short"`, less what is by default."""
    kind = "" if note.kind == NoteKind.OTHER else f" ({note.kind})"
    short = "" if note.short == note else f" in short {toml_text(note.short)}"
    return f"# note{kind}: {toml_text(note)}{short}"


def saved_notes(settings: Path) -> list[Note]:
    """The notes that `note_line` wrote. Any other comment is passed over."""
    notes = []
    for kind, text, short in _NOTE.findall(settings.read_text(encoding="utf-8-sig")):
        record = {"kind": kind, "text": json.loads(text), "short": json.loads(short or text)}
        notes.append(Note.from_record(record))
    return notes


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

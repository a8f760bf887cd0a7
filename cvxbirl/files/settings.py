"""TOML files of settings."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cvxbirl.errors import InputError
from cvxbirl.model.labels import choice

MAX_BYTES = 256 * 2**20
_NOTE = re.compile(r'^# note: ("(?:[^"\\\x00-\x1f]|\\u[0-9a-f]{4})*")$', re.MULTILINE)


def read_settings(path: Path, keys: Iterable[str]) -> dict[str, Any]:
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
    escaped = (f"\\u{ord(c):04x}" if c in '"\\\x7f' or c < " " else c for c in text)
    return f'"{"".join(escaped)}"'


def note_lines(notes: Iterable[str]) -> list[str]:
    """A problem's notes are comments, so that they need no key."""
    return [f"# note: {toml_text(note)}" for note in notes]


def saved_notes(settings: Path) -> list[str]:
    """The notes that `save` wrote. Any other comment is passed over."""
    return [json.loads(text) for text in _NOTE.findall(settings.read_text(encoding="utf-8-sig"))]

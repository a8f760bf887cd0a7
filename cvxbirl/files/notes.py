"""A problem's notes in problem.toml. They are comments, since format 1 allows no further key."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from cvxbirl.files.settings import toml_text

_NOTE = re.compile(r'^# note: ("(?:[^"\\\x00-\x1f]|\\u[0-9a-f]{4})*")$', re.MULTILINE)


def note_lines(notes: Iterable[str]) -> list[str]:
    return [f"# note: {toml_text(note)}" for note in notes]


def saved_notes(settings: Path) -> list[str]:
    """The notes that `save` wrote. Any other comment is passed over."""
    return [json.loads(text) for text in _NOTE.findall(settings.read_text(encoding="utf-8-sig"))]

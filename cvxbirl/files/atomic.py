"""Writes that either happen whole or leave the earlier files as they were."""

import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TextIO

from cvxbirl.errors import InputError

Writer = Callable[[TextIO], object]
PathLike = str | os.PathLike[str]


def write_files(files: Mapping[Path, Writer | str]) -> None:
    """Write each file beside its place, and move them in only when all are complete."""
    drafts: dict[Path, Path] = {}
    path = Path()
    try:
        for path, content in files.items():
            check_target(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path] = path.with_name(f".{uuid.uuid4().hex}.part")
            with drafts[path].open("x", encoding="utf-8", newline="") as stream:
                stream.write(content) if isinstance(content, str) else content(stream)
                stream.flush()
                os.fsync(stream.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def check_target(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a place that cannot take a file, or that is one of the inputs."""
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file. Give a file's name.")
    blocked = next((parent for parent in path.parents if parent.exists()), Path())
    if not blocked.is_dir():
        raise InputError(
            f"Cannot write {path}: {blocked} is a file, not a folder. Choose another place."
        )
    for source in inputs:
        if path.resolve() == source.resolve() or (
            path.exists() and source.exists() and path.samefile(source)
        ):
            raise InputError(
                f"{path} is one of the input's own files. Write the output somewhere else."
            )

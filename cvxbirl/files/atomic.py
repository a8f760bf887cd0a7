"""Writes that either happen whole or leave the earlier files as they were.

A file is written as a draft beside its place, and then renamed. No system renames several files
at once, so the first file of a group, its *head*, says whether the group is whole:

1. the earlier files are copied to a hidden folder, the *backup*;
2. the head is removed, the other files are changed, and the new head goes in last;
3. the backup is removed.

A failure in step 2 is undone from the backup. A process killed there leaves a backup and no head,
so the mix cannot be loaded, and `last_whole` sends a reader to the backup.

Two groups written at once would mix, so each holds the folder's lock throughout.
"""

import filecmp
import glob
import os
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TextIO

import filelock

from cvxbirl.errors import InputError

Writer = Callable[[TextIO], object]
PathLike = str | os.PathLike[str]

LOCK = ".cvxbirl.lock"
WAIT_SECONDS = 60  # for another save to the same folder
_NAME_IN_DRAFT = 40  # characters; a whole name could take a draft's past the limit of 255 bytes


def write_files(files: Mapping[Path, Writer | str], obsolete: Sequence[Path] = ()) -> None:
    """Write all of these files of one folder, and remove the obsolete ones, or change nothing.

    A file keeps its permissions, and a symbolic link keeps pointing to the file that is written.
    """
    is_group = len(files) > 1 or obsolete
    with locked(next(iter(files))) if is_group else nullcontext():
        write_locked(files, obsolete)


@contextmanager
def locked(head: Path) -> Iterator[None]:
    """Wait until no other thread or process saves a group in this file's folder, and keep them out.

    The system frees the lock of a process that is killed, and the next save removes its file.
    """
    path = head.parent / LOCK
    lock = filelock.FileLock(path, timeout=WAIT_SECONDS)
    with _explained(head):
        check_target(head)
        head.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Cannot write {head}: another save to its folder has not finished after "
                f"{WAIT_SECONDS} seconds. Wait for it, or choose another folder."
            ) from None
    try:
        yield
    finally:
        try:
            # Before the release, or it could be the next holder's. On Windows, filelock removes it.
            _discard(path)
        finally:
            lock.release()


def write_locked(files: Mapping[Path, Writer | str], obsolete: Sequence[Path] = ()) -> None:
    """`write_files` within `locked`, for a caller that must first see what the folder holds."""
    _refuse_shared_targets(files)
    # A table that changes its format stays as private as it was.
    forerunners = {path.stem.lower(): path for path in obsolete}
    drafts: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            with _explained(path):
                check_target(path)
                path.parent.mkdir(parents=True, exist_ok=True)
                drafts[path] = _draft_of(path)
                earlier = path if path.exists() else forerunners.get(path.stem.lower(), path)
                _write(drafts[path], content, earlier)
        if len(drafts) > 1 or obsolete:
            _move_group_in(drafts, obsolete)
        else:
            _move_in(*drafts.popitem())
    finally:
        for draft in drafts.values():
            _discard(draft)


def was_interrupted(head: Path) -> bool:
    """Whether a write of this file's group was killed part-way."""
    return not os.path.exists(head) and os.path.isdir(_backup_of(head))


def last_whole(head: Path) -> Path:
    """Where to read a group's head: its own place, or the backup after an interrupted write."""
    copy = _backup_of(head) / head.name
    if not (was_interrupted(head) and copy.exists()):
        return head
    warnings.warn(
        f"A save to {head.parent} did not finish, so the files from before it are read, in "
        f"{copy.parent}. Save again, or move them back.",
        stacklevel=3,
    )
    return copy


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
        if _target(path) == _target(source) or (
            path.exists() and source.exists() and path.samefile(source)
        ):
            raise InputError(
                f"{path} is one of the input's own files. Write the output somewhere else."
            )


def _refuse_shared_targets(paths: Iterable[Path]) -> None:
    """Refuse two paths that are links to one file."""
    seen: dict[Path, Path] = {}
    for path in paths:
        other = seen.setdefault(_target(path), path)
        if other != path:
            raise InputError(
                f"Cannot write {path}: it and {other.name} are links to one file. Remove one link."
            )


def _write(draft: Path, content: Writer | str, earlier: Path) -> None:
    """Write a draft through to the disk, with the permissions of the file that it replaces."""
    with draft.open("x", encoding="utf-8", newline="") as stream:
        if earlier.exists():
            _copy_access(earlier, draft)
        if isinstance(content, str):
            stream.write(content)
        else:
            content(stream)
        stream.flush()
        os.fsync(stream.fileno())


def _copy_access(source: Path, copy: Path) -> None:
    """Give the copy the source's group, owner and mode, as far as the system lets this user."""
    status = source.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(copy, -1, status.st_gid)
            os.chown(copy, status.st_uid, -1)
    with suppress(OSError):  # some drives have no modes
        shutil.copymode(source, copy)


def _copy(source: Path, copy: Path) -> None:
    with source.open("rb") as original, copy.open("xb") as stream:
        _copy_access(source, copy)
        shutil.copyfileobj(original, stream)
        stream.flush()
        os.fsync(stream.fileno())


def _move_in(path: Path, draft: Path) -> None:
    """Put a draft in its file's place, in one step."""
    try:
        with _explained(path):
            draft.replace(_target(path))
    finally:
        _discard(draft)


def _move_group_in(drafts: Mapping[Path, Path], obsolete: Sequence[Path]) -> None:
    """The three steps in the module's docstring. The first draft is the head's."""
    head, *others = drafts
    links = {path: path.readlink() for path in obsolete if path.is_symlink()}
    if not was_interrupted(head):  # else the backup already holds the last whole group
        _back_up(head, [*drafts, *obsolete])
    try:
        with _explained(head):
            _target(head).unlink(missing_ok=True)
        for path in others:
            _move_in(path, drafts[path])
        for path in obsolete:
            with _explained(path):
                path.unlink()
        _move_in(head, drafts[head])
    except BaseException:
        with suppress(OSError, InputError):  # then the backup stays, as after a kill
            if was_interrupted(head):
                _restore(head, [*others, *obsolete], links)
            _discard_backup(head)
        raise
    _discard_backup(head)
    for path in [*drafts, _backup_of(head)]:
        _discard_old_drafts(path)


def _back_up(head: Path, paths: Iterable[Path]) -> None:
    """Copy the files that exist to the head's backup, which appears whole or not at all."""
    backup = _backup_of(head)
    _discard_backup(head)
    draft = _draft_of(backup)
    try:
        with _explained(head.parent):
            draft.mkdir()
        for path in filter(Path.exists, paths):
            with _explained(path):
                _copy(path, draft / path.name)
        with _explained(head.parent):
            draft.rename(backup)
    finally:
        _discard(draft)


def _restore(head: Path, paths: Iterable[Path], links: Mapping[Path, Path]) -> None:
    """Put the backup's files back, the head last. The backup is whole until then."""
    backup = _backup_of(head)
    for path, target in links.items():
        if not path.is_symlink():
            path.symlink_to(target)
    for path in {*paths, *(head.parent / copy.name for copy in backup.iterdir())} - {head}:
        copy = backup / path.name
        if not copy.exists():
            _target(path).unlink(missing_ok=True)
        elif not (path.exists() and filecmp.cmp(copy, path, shallow=False)):
            draft = _draft_of(path)
            _copy(copy, draft)
            _move_in(path, draft)
    if (backup / head.name).exists():
        shutil.move(backup / head.name, _target(head))


def _target(path: Path) -> Path:
    """The file that a path stands for, through any symbolic links."""
    return Path(os.path.realpath(path))


def _backup_of(head: Path) -> Path:
    return head.parent / f".before-{head.name.lower()}"


def _draft_of(path: Path) -> Path:
    return _target(path).with_name(f"{_draft_prefix(path)}{uuid.uuid4().hex}.part")


def _draft_prefix(path: Path) -> str:
    return f".{path.name[:_NAME_IN_DRAFT]}."


def _discard_old_drafts(path: Path) -> None:
    """Remove what killed writes left."""
    pattern = glob.escape(_draft_prefix(path)) + "[0-9a-f]" * len(uuid.uuid4().hex) + ".part"
    for draft in _target(path).parent.glob(pattern):
        _discard(draft)


def _discard_backup(head: Path) -> None:
    """Rename it first, so that half a backup is never taken for a whole one."""
    backup = _backup_of(head)
    with suppress(OSError):
        _discard(backup.rename(_draft_of(backup)))


def _discard(path: Path) -> None:
    """Remove a draft or a backup. One that stays does no harm, so this never fails."""
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turn a failure to write into an error that names the file and a remedy."""
    try:
        yield
    except OSError as error:
        remedy = "Choose another place."
        if isinstance(error, PermissionError):
            remedy = "Close any program that has it open, or choose another place."
        raise InputError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from None
    except UnicodeEncodeError as error:
        raise InputError(
            f"Cannot write {path}: a label holds {error.object[error.start]!a}, which is not a "
            "Unicode character. Rename it."
        ) from None

"""What all stored things share: problems, fits, mixtures, draws and sweeps.

Each has one file, its *head*, that gives the version of its format, and may have *companions*
beside it in a folder. A `StoredFormat` describes them, and does two jobs for all.

- Reading: find the head, or its backup after an interrupted save; check the version; and turn any
  sign of damage into one clear error.
- Guarding: companions have everyday names, such as reward.csv. In a folder without the head they
  are the user's own, so a save that would replace or remove them is refused.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.files.atomic import (
    PathLike,
    Writer,
    check_target,
    last_whole,
    locked,
    was_interrupted,
    write_locked,
)
from cvxbirl.model.labels import listing
from cvxbirl.numerics.arrays import Array, Sparse

T = TypeVar("T")
Record = dict[str, Any]  # the contents of a JSON file

_SPARSE_PARTS = "data", "indices", "indptr", "shape"  # of a matrix that is stored by rows

# What parsing a damaged file raises, or building a result from its wrong contents.
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class StoredFormat:
    """How one kind of thing is stored.

    Attributes:
        noun: what messages call it, such as "fit".
        head: the name of its main file in a folder.
        version: the format that is written. Every one from 1 to this is read.
        remedy: a sentence on what to do about a damaged head.
        companions: the names of the other files that a save to a folder may write or remove.
        rivals: other formats with companions of the same names, whose folders are refused.
        any_case: people write these files too, so their names count in any letter case.
        marker: lower-case text that every head holds, if other programs use the head's name.
    """

    noun: str
    head: str
    version: int
    remedy: str = "Restore it from a copy."
    companions: tuple[str, ...] = ()
    rivals: tuple["StoredFormat", ...] = ()
    any_case: bool = False
    marker: bytes = b""

    # Reading

    def find(self, place: PathLike) -> Path:
        """The head to read, given it or its folder. After an interrupted save, its backup."""
        place = Path(place)
        return last_whole(self._head_in(place) if place.is_dir() else place)

    def check_version(self, version: object, place: object) -> None:
        """Refuse a format that this release does not know."""
        if version not in range(1, self.version + 1):
            known = "format 1" if self.version == 1 else f"formats 1 to {self.version}"
            raise InputError(
                f"{place} has format {version!r}, but this cvxbirl reads {known}. Upgrade cvxbirl."
            )

    def read_json(self, place: PathLike, build: Callable[[Record], T]) -> T:
        """What `build` makes of a JSON head, whose version is `record["format"]`."""
        path = self.find(place)
        with self._reading(path):
            record = parse_json(path)
            version = record["format"]
        self.check_version(version, path)
        with self._reading(path):
            return build(record)

    def read_arrays(self, place: PathLike, build: Callable[[Record, Mapping[str, Array]], T]) -> T:
        """What `build` makes of the header and arrays of a head that `arrays_writer` wrote."""
        path = self.find(place)
        with self._reading(path), _open_arrays(path) as arrays:
            header = json.loads(arrays["header"].tobytes())
            version = header["format"]
        self.check_version(version, path)
        with self._reading(path), _open_arrays(path) as arrays:
            return build(header, arrays)

    def _reading(self, path: Path) -> AbstractContextManager[None]:
        return explaining_damage(path, self.noun, self.remedy)

    # Guarding

    def files_in(self, folder: Path) -> list[Path]:
        """The folder's entries that have the name of the head or of a companion."""
        names = {self.head, *self.companions}
        if not self.any_case:
            return [folder / name for name in sorted(names) if (folder / name).exists()]
        return [path for path in folder_entries(folder) if path.name.lower() in names]

    def is_in(self, folder: Path) -> bool:
        """Whether the folder holds such a thing, if only in the backup of an interrupted save."""
        head = self._head_in(folder)
        try:
            if was_interrupted(head):
                return True
            return self.marker in head.read_bytes().lower() if self.marker else head.exists()
        except OSError:
            return False

    def guard(self, folder: Path) -> None:
        """Refuse a folder where a save would replace or remove files that no such save wrote."""
        for rival in self.rivals:
            head = rival._head_in(folder)
            if head.exists() or was_interrupted(head):
                shared = [name for name in self.companions if name in rival.companions]
                raise InputError(
                    f"{folder} is a {rival.noun} folder, where {' and '.join(shared)} are the "
                    f"input's own files. Write the {self.noun} to another folder."
                )
        present = self.files_in(folder)
        if present and not self.is_in(folder):
            raise InputError(
                f"{folder} holds no {self.noun}, so saving there would replace or remove your own "
                f"{listing([path.name for path in present])}. Choose another folder, or move them."
            )

    def check_output(self, folder: Path, inputs: Iterable[Path] = ()) -> None:
        """Refuse now, before any long work, a folder that `write_folder` would refuse.

        Args:
            inputs: files that are being read, which no output may be or link to.
        """
        inputs = tuple(inputs)
        self.guard(folder)
        places = [folder / name for name in (self.head, *self.companions)]
        for path in dict.fromkeys([*places, *self.files_in(folder)]):
            check_target(path, inputs)

    def write_folder(self, folder: Path, contents: Mapping[str, Writer | str]) -> None:
        """Write the head and companions, by name, in place of all that an earlier save left.

        The guard runs inside the folder's lock, so no other save comes between it and the write.
        """
        with locked(folder / self.head):
            self.guard(folder)
            earlier = self.files_in(folder)
            # A file keeps the letter case of its name, and with it its mode and any link.
            places = {path.name.lower(): path for path in earlier}
            head_first = {self.head: contents[self.head], **contents}
            files = {places.get(name, folder / name): each for name, each in head_first.items()}
            write_locked(files, obsolete=[path for path in earlier if path not in files])

    def _head_in(self, folder: Path) -> Path:
        heads = (path for path in self.files_in(folder) if path.name.lower() == self.head)
        return next(heads, folder / self.head)


@contextmanager
def explaining_damage(path: Path, noun: str, remedy: str) -> Iterator[None]:
    """Turn whatever goes wrong in reading a stored file into an error that names it."""
    try:
        yield
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a readable {noun} file: it is missing, damaged or of another kind "
            f"({type(error).__name__}: {error}). {remedy}"
        ) from None


def parse_json(path: Path) -> Record:
    return dict(json.loads(path.read_text(encoding="utf-8-sig")))


def sparse_arrays(name: str, matrix: Sparse) -> dict[str, Any]:
    """A sparse matrix as plain arrays. `sparse_from` reads them."""
    return {f"{name}_{part}": getattr(matrix, part) for part in _SPARSE_PARTS}


def sparse_from(arrays: Mapping[str, Array], name: str) -> Sparse:
    data, indices, starts, shape = (arrays[f"{name}_{part}"] for part in _SPARSE_PARTS)
    matrix = sp.csr_array((data, indices, starts), (int(shape[0]), int(shape[1])))
    matrix.check_format()  # an index out of range would crash the process
    return matrix


def arrays_writer(header: Record, arrays: Mapping[str, Any]) -> Writer:
    """A writer of plain arrays and a JSON header as one .npz file, for `read_arrays`."""
    named: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    return lambda stream: np.savez_compressed(stream.buffer, **named, **arrays)


def folder_entries(folder: Path) -> list[Path]:
    """All that a folder holds, in order of name; nothing if there is no such folder."""
    try:
        return sorted(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None


@contextmanager
def _open_arrays(path: Path) -> Iterator[Mapping[str, Array]]:
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
        yield arrays

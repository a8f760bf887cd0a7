"""Remarks on a problem or a result.

A note is text for people. Code that must pick out a note asks for its `kind`, so the wording can
change freely. No number depends on a note: what a computation needs is a field of its own.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Self


class NoteKind(StrEnum):
    """What a note is about. Stored files hold the values, so those never change."""

    OTHER = "other"  # also the kind of a plain string

    # On a problem.
    ESTIMATED = "estimated"  # how much evidence an estimated model rests on
    LAWS = "laws"  # what each column of a panel's state depends on
    POOLS = "pools"  # what each action's outcomes were shrunk toward
    CUT_SHORT = "cut-short"  # trajectories that stop in a state that is not terminal
    UNSEEN_CLOSED = "unseen-closed"  # the log settled which actions are available

    # On a fit.
    DEGENERATE = "degenerate"  # the reward explains nothing
    UNDETERMINED = "undetermined"  # the data say too little about some weights
    SCALE_UNKNOWN = "scale-unknown"  # larger weights in the same proportions keep fitting better
    INCOMPLETE = "incomplete"  # not every unidentified direction was looked for
    DISCOUNT_UNKNOWN = "discount-unknown"  # the data cannot tell the discount
    NO_ERRORS = "no-errors"  # why the fit has no standard errors at all
    STRANDED = "stranded"  # trips that a forecast leaves out, since they have no route
    MISSING_ERROR = "missing-error"  # why some weights have none


class Note(str):
    """A remark, which prints, compares and hashes as its text.

    Attributes:
        kind: what it is about.
        short: the remark in one line, for a printed result. By default it is the text.
    """

    kind: NoteKind
    short: str

    def __new__(cls, text: str, kind: NoteKind = NoteKind.OTHER, short: str | None = None) -> Self:
        note = super().__new__(cls, text)
        note.kind = NoteKind(kind)
        note.short = str(text) if short is None else short
        return note

    def prefixed(self, prefix: str) -> "Note":
        """The same note with words before it, such as the name of the group that it is about."""
        return Note(prefix + self, self.kind, prefix + self.short)

    def record(self) -> dict[str, str]:
        """Its fields, for a stored file. `from_record` reads them."""
        record = {"text": str(self), "kind": self.kind.value}
        if self.short != self:
            record["short"] = self.short
        return record

    @classmethod
    def from_record(cls, record: dict[str, str]) -> Self:
        """The note that `record` describes. A kind from a later release is read as OTHER."""
        kinds = {kind.value: kind for kind in NoteKind}
        return cls(record["text"], kinds.get(record["kind"], NoteKind.OTHER), record.get("short"))


def as_notes(texts: Iterable[str]) -> tuple[Note, ...]:
    """The texts as notes. A note keeps its kind, and a plain string is of the kind OTHER."""
    return tuple(text if isinstance(text, Note) else Note(text) for text in texts)


def of_kind(notes: Iterable[str], *kinds: NoteKind) -> tuple[Note, ...]:
    """The notes that are of any of these kinds, in their order."""
    return tuple(note for note in as_notes(notes) if note.kind in kinds)

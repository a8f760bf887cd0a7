"""The record that a model's probabilities were estimated from a log, and how.

It belongs to the `MDP`, since it is a fact about the transitions: whatever is given only the model
can read it, and a problem that takes another model cannot keep it by mistake. A model that is
derived from an estimate (another discount, a closure, a horizon) is still an estimate, and holds
the same record. One with other transitions is not.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cvxbirl.errors import InputError
from cvxbirl.model.notes import NoteKind

UNSEEN = ("open", "closed")
# The notes that describe an estimate, and so leave a problem with it.
NOTES_ON_ESTIMATE = (NoteKind.ESTIMATED, NoteKind.POOLS, NoteKind.CUT_SHORT, NoteKind.UNSEEN_CLOSED)


@dataclass(frozen=True)
class Estimation:
    """How a model was estimated.

    Attributes:
        unseen: what became of the actions that the log never shows in a state. "closed": they are
            unavailable, so the log itself settled what is on offer. "open": they are available,
            with pooled outcomes. None: there were none to decide about.
    """

    unseen: str | None = None

    def __post_init__(self) -> None:
        if self.unseen not in (*UNSEEN, None):
            raise InputError(f'estimation: unseen must be "open" or "closed", not {self.unseen!r}.')

    def record(self) -> dict[str, str]:
        """Its fields that are set, for a stored file. `from_record` reads them."""
        return {} if self.unseen is None else {"unseen": self.unseen}

    @classmethod
    def from_record(cls, record: Any) -> "Estimation":
        """The estimation that `record` wrote. Anything else is refused."""
        if not isinstance(record, Mapping) or set(record) - {"unseen"}:
            raise InputError(
                f'estimation is {record!r}. Write it like estimation = {{ unseen = "open" }}, or '
                "leave it out if the probabilities are known."
            )
        return cls(**record)


def combined(parts: Iterable[Estimation | None]) -> Estimation | None:
    """The record of a model that joins models with these records, each None if it was given.

    The whole is an estimate if any part is, and has closed pairs if any part has.
    """
    records = [part for part in parts if part is not None]
    if not records:
        return None
    if all(record is records[0] for record in records):
        return records[0]
    decisions = {record.unseen for record in records}
    return Estimation(next((each for each in ("closed", "open") if each in decisions), None))

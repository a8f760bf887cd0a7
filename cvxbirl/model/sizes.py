"""The memory that a problem will need, worked out before it is built."""

from dataclasses import dataclass

from cvxbirl.errors import InputError
from cvxbirl.model.features import Features

GIGABYTE = 1e9
MAX_BYTES = 2 * GIGABYTE  # half of a small laptop's memory


@dataclass(frozen=True)
class Size:
    """Counts of a problem's parts, or the bytes that one of each part takes."""

    states: float
    pairs: float
    transitions: float
    feature_entries: float

    @classmethod
    def of(cls, features: Features, copies: float = 1) -> "Size":
        """The size of so many copies of a model with its features."""
        mdp = features.mdp
        parts = mdp.n_states, mdp.available.size, mdp.transitions.nnz, features.matrix.nnz
        return cls(*(copies * part for part in parts))

    def bytes(self, each: "Size") -> float:
        """The memory needed, if one of each part takes as much as `each` says."""
        return sum(count * vars(each)[part] for part, count in vars(self).items())

    def check(self, each: "Size", what: str, remedy: str) -> None:
        """Refuse a problem that would pass MAX_BYTES."""
        if self.bytes(each) > MAX_BYTES:
            raise InputError(
                f"{what} makes {self.states:,.0f} states and {self.transitions:,.0f} transitions. "
                f"That needs about {self.bytes(each) / GIGABYTE:,.1f} GB, and the limit is "
                f"{MAX_BYTES / GIGABYTE:g} GB. {remedy}"
            )


# Peak bytes for each part, measured on road networks. TO_FIT lies between the methods.
TO_BUILD = Size(states=200, pairs=30, transitions=50, feature_entries=30)
TO_FIT = Size(states=1200, pairs=100, transitions=100, feature_entries=50)

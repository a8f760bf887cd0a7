"""The facts of how a result was made.

Code reads these fields. A result's `provenance` is the same facts as a dict, for people and for
stored files, and is read back only on loading.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class PreferenceRecord:
    """The preferences that a method read.

    Attributes:
        comparisons: how many there were.
        comparisons_beta: Bradley-Terry's β, or None if the method has no model of the judge.
    """

    comparisons: int
    comparisons_beta: float | None = None


@dataclass(frozen=True)
class SampleRecord:
    """What a table or a test needs to know of a fit's data and prior.

    A field is None where it does not apply, and where a stored fit does not say.

    Attributes:
        decisions: how many were read; 0 for a fit of preferences alone.
        trajectories: likewise.
        clusters: how many the demonstrations name, if the errors are among those.
        model_is_estimated: whether the transitions have an error, for which the errors allow.
        has_goals: whether any trajectory had one.
        choices_sha256: a hash of the actions. It is blind to how states are defined, so it is the
            same in a richer model of them.
        demonstrations_sha256: a hash of the actions, states and goals.
        is_probability: whether the likelihood is a probability of the data.
        penalised: whether the prior shrinks the weights, and is not only a constraint.
        fixed: the names of the weights that the prior holds at one value.
        parameters: the number of free, identified unknowns.
    """

    decisions: int
    trajectories: int | None = None
    clusters: int | None = None
    model_is_estimated: bool = False
    has_goals: bool = False
    choices_sha256: str | None = None
    demonstrations_sha256: str | None = None
    is_probability: bool | None = None
    penalised: bool | None = None
    fixed: tuple[str, ...] = ()
    parameters: int | None = None


@dataclass(frozen=True)
class DiscountRecord:
    """What `fit_discount` adds.

    Attributes:
        given_discount: the problem's own, which only held the estimate's place.
        level: the confidence of the discount's interval.
        discount_changes: that of the problem's `MDP`. A model with more has had its discount set.
        discount_covariance: (K + 1,), the discount's with each weight, and then its variance.
        discount_moves: its move under each replicate of estimated transitions.
    """

    given_discount: float
    level: float
    discount_changes: int | None = None
    discount_covariance: tuple[float, ...] | None = None
    discount_moves: tuple[float, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class FitRecord:
    """How a fit was made. The options are those of `fit`.

    Attributes:
        cvxbirl: the version.
        posterior: the likelihood times the prior, in words.
        auto_weight: the weight of the norm that `Auto` chose, unless it was flat.
        weakest_weight: the least such weight that the evidence does not reject.
    """

    cvxbirl: str
    optimiser: str
    solver: str | None
    errors: str | None
    restarts: int | None
    rng: int | None
    discount: float
    model_sha256: str | None = None
    problem_sha256: str
    posterior: str
    auto_weight: float | None = None
    weakest_weight: float | None = None
    data: SampleRecord
    preferences: PreferenceRecord | None = None
    estimated_discount: DiscountRecord | None = None

    @property
    def reads_demonstrations(self) -> bool:
        """False for a fit of preferences alone."""
        return self.data.decisions > 0 or self.preferences is None

    @classmethod
    def from_provenance(cls, provenance: Mapping[str, Any]) -> "FitRecord":
        has_estimate = "given_discount" in provenance
        return _read(
            cls,
            provenance,
            data=_read(SampleRecord, provenance),
            preferences=_preferences(provenance),
            estimated_discount=_read(DiscountRecord, provenance) if has_estimate else None,
        )

    def provenance(self) -> dict[str, Any]:
        return _flattened(self, parts=("data", "preferences", "estimated_discount"))


@dataclass(frozen=True, kw_only=True)
class DrawsRecord:
    """How draws were made.

    Attributes:
        cvxbirl: the version.
        posterior: the likelihood times the prior, in words.
        tuned: whether the prior was `Auto`.
        design_effect: how many decisions were counted as one.
        thinning: one draw in this many was kept.
    """

    cvxbirl: str
    posterior: str
    tuned: bool
    design_effect: float = 1
    rng: int | None
    thinning: int
    problem_sha256: str
    reads_demonstrations: bool
    preferences: PreferenceRecord | None = None

    @classmethod
    def from_provenance(cls, provenance: Mapping[str, Any]) -> "DrawsRecord":
        return _read(cls, provenance, preferences=_preferences(provenance))

    def provenance(self) -> dict[str, Any]:
        return _flattened(self, parts=("preferences",))


def _flattened(record: Any, parts: tuple[str, ...]) -> dict[str, Any]:
    """The record's fields with those of its parts, as JSON would give them back."""
    entries = asdict(record)
    for part in parts:
        entries |= entries.pop(part) or {}
    return {name: list(x) if isinstance(x, tuple) else x for name, x in entries.items()}


def _read(kind: type[T], provenance: Mapping[str, Any], **parts: Any) -> T:
    """A record of this kind, from the entries that have the names of its fields."""
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    own = {name: provenance[name] for name in names & provenance.keys()}
    return kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in own.items()} | parts)


def _preferences(provenance: Mapping[str, Any]) -> PreferenceRecord | None:
    return _read(PreferenceRecord, provenance) if "comparisons" in provenance else None

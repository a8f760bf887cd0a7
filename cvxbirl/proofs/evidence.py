"""What the prover was asked, and the evidence that it found, as the parts of a certificate."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from cvxbirl.model.policies import visited
from cvxbirl.numerics.arrays import Array
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.exact import overall
from cvxbirl.proofs.optimality import Rounding
from cvxbirl.proofs.rational import Budget, Solved
from cvxbirl.proofs.reading import Reading
from cvxbirl.proofs.regret import Regret
from cvxbirl.proofs.tolerance import Tolerance
from cvxbirl.proofs.uncertain import UncertainRows

# The share of the budget's work that is spent on an exact value which the verdict did not need.
FOR_THE_VALUE = 1 / 27


class Vector(NamedTuple):
    numerators: Array
    scale: int

    def mean(self, start: Array) -> Fraction:
        return overall(self.numerators, start) / self.scale


Part = Vector | Array  # or an (S, A) policy


@dataclass(frozen=True, eq=False)
class Question:
    """What the prover was asked."""

    reading: Reading
    policy: Array  # (S, A), as given or found
    initial: Array  # whole numbers in proportion to the chances of the first state
    from_initial: bool
    tolerance: Tolerance
    budget: Budget
    uncertain: UncertainRows | None  # if the claim is about every model in some intervals

    @property
    def start(self) -> Array | None:
        """`initial`, if the regret is measured from there."""
        return self.initial if self.from_initial else None

    @cached_property
    def scope(self) -> Array:
        """The states that count towards the regret."""
        mdp = self.reading.mdp
        return visited(mdp, self.policy) if self.from_initial else ~mdp.ends


class Evidence(Protocol):
    """The proof of any verdict."""

    @property
    def question(self) -> Question: ...

    def value_bounds(self) -> tuple[Fraction | float, Fraction | float]:
        """On the policy's mean value from `initial`. A float is infinite."""

    def exact_value(self) -> Fraction | None:
        """That value, unless it is out of reach."""

    def parts(self, claim: dict[str, Any]) -> Iterator[tuple[str, Part]]:
        """Those that the claim needs, by name."""


@dataclass(eq=False)
class ProvedBounds:
    """What the prover found about a policy whose values are finite."""

    question: Question
    own: Bracket  # the policy's values; from `initial`, those of its completion
    ties: Solved | None = None  # the values that decided ties
    regret: Regret | None = None  # unless the policy is optimal
    rounding: Rounding | None = None  # if every gain is rounding error

    def value_bounds(self) -> tuple[Fraction, Fraction]:
        own = self.own
        initial = self.question.initial
        return Vector(own.low, own.scale).mean(initial), Vector(own.high, own.scale).mean(initial)

    def exact_value(self) -> Fraction | None:
        initial = self.question.initial
        if self._exact is None or None in self._exact.numerators[initial > 0].tolist():
            return None
        return self._exact.mean(initial)

    @cached_property
    def _exact(self) -> Vector | None:
        """Exact values where ties need them and, if that is quick, from the start as well."""
        if self.own.is_exact:
            return Vector(self.own.values, self.own.scale)
        solved = self.ties
        decided = np.zeros(self.own.mdp.n_states, bool)
        if solved:
            decided = solved.classes < len(solved.numerators) - 1
        wanted = decided | (self.question.initial > 0)
        if (wanted != decided).any():
            budget = self.question.budget._replace(share=FOR_THE_VALUE)
            solved = copy.copy(self.own).exact_on(wanted, budget) or solved
        return None if solved is None else Vector(solved.values, solved.scale)

    def parts(self, claim: dict[str, Any]) -> Iterator[tuple[str, Part]]:
        own = self.own
        regret = self.regret
        undiscounted = self.own.mdp.discount == 1
        yield from self.value_parts(self.question.from_initial)
        if claim["radius"] and undiscounted:
            yield "steps", Vector(own.steps, 1)
        if regret and regret.ceiling is not None:
            yield "ceiling", Vector(regret.ceiling, regret.rival.scale)
        if regret and (float(claim["regret_lower"]) > 0 or self.question.tolerance.relative):
            yield "rival", regret.rival.policy.given
            yield "floor", Vector(regret.rival.low, regret.rival.scale)
        if self.rounding and claim["verdict"] == "near-optimal":
            yield "size", Vector(self.rounding.size.low, self.rounding.size.scale)
            if undiscounted:
                duration = self.rounding.duration
                yield "duration", Vector(duration.low, duration.scale)
        yield from _loop_parts(self.question.reading)

    def value_parts(self, completed: bool) -> Iterator[tuple[str, Part]]:
        """Those that bound the policy's own values."""
        own = self.own
        if not own.is_exact:
            yield "low", Vector(own.low, own.scale)
            yield "high", Vector(own.high, own.scale)
        if self._exact:
            yield "exact", self._exact
        if completed:
            yield "completion", own.policy.given


@dataclass(frozen=True, eq=False)
class Stuck:
    """The proof that a policy which gets stuck loses without limit: a rival that does not."""

    question: Question
    rival: Array
    bounds: ProvedBounds | None  # on its values, if it cannot get stuck from the start

    def value_bounds(self) -> tuple[Fraction | float, Fraction | float]:
        return self.bounds.value_bounds() if self.bounds else (-np.inf, -np.inf)

    def exact_value(self) -> Fraction | None:
        return self.bounds.exact_value() if self.bounds else None

    def parts(self, claim: dict[str, Any]) -> Iterator[tuple[str, Part]]:
        yield "rival", self.rival
        if self.bounds:
            yield from self.bounds.value_parts(completed=True)
        yield from _loop_parts(self.question.reading)


def _loop_parts(reading: Reading) -> Iterator[tuple[str, Part]]:
    if reading.loops:
        yield "rank", Vector(reading.loops.rank, 1)
        yield "potential", Vector(*reading.loops.potential)

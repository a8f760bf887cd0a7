"""A policy's exact values, with one unknown for each class of equal value.

A class takes its equation from the member nearest to an end, so that the small system ends too.
That is solved one strongly connected block at a time: by substitution while the equations stay
sparse, and the rest as a dense matrix. The answer counts only if x = Bx holds in every state.
"""

import math
from collections.abc import Iterator
from graphlib import TopologicalSorter
from typing import NamedTuple

import flint
import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

from cvxbirl.model import graph
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows
from cvxbirl.proofs.classes import END, distinct_rows, singletons
from cvxbirl.proofs.exact import ExactPolicy, ExactRows
from cvxbirl.proofs.limits import OutOfReach

MAX_BITS = 380_000  # in one number; the checker reads up to 400,000
MAX_TOTAL_BITS = 400_000_000  # in all the numbers: 100 MB of the certificate
MAX_CLASSES = 200_000  # each takes a pass through Python, even in a block of its own
# Substitution is not tried on a block with this many times the budget in unknowns that each have
# several links in and out, since few of those would go.
HOPELESS = 10


class Budget(NamedTuple):
    """The most work that an exact solve may take."""

    states: int  # as much as one dense block of so many unknowns
    share: float = 1.0  # of that work, and of the limits on classes and bits

    @property
    def work(self) -> float:
        return self.share * self.states**3


class Solved(NamedTuple):
    """Exact values, by class."""

    classes: Array
    numerators: Array  # for each class; None for one that was not asked for
    scale: int

    @property
    def values(self) -> Array:
        return self.numerators[self.classes]


def exact_values(
    policy: ExactPolicy, classes: Array, budget: Budget, closed: Array | None = None
) -> Solved | None:
    """The policy's values, or None if some class holds states whose values differ.

    Args:
        closed: a mask of states that the policy never leaves, if only their values are wanted.

    Raises:
        OutOfReach: if the solve would pass the budget or another limit.
    """
    try:
        return _by_classes(policy, classes, budget, closed)
    except OutOfReach as refusal:
        # To merge states can close loops, and so make a block where the states have none.
        block_of = csgraph.connected_components(policy.links, connection="strong")[1]
        if refusal.limit.kind != "budget" or _work(block_of) >= budget.work:
            raise
    return _by_classes(policy, singletons(policy.model.mdp.ends), budget, closed)


def _by_classes(
    policy: ExactPolicy, classes: Array, budget: Budget, closed: Array | None
) -> Solved | None:
    rows = policy.rows
    if closed is not None:
        rows = rows.select(np.flatnonzero(closed[rows.state]))
        kept = np.zeros(classes.max() + 1, bool)
        kept[classes[rows.state]] = True
        renumbered = np.cumsum(kept)[classes]
        classes = np.where(closed | (classes == END), renumbered, kept.sum() + 1)
    count = classes[rows.state].max(initial=END)
    if count > budget.share * MAX_CLASSES:
        raise OutOfReach(
            "classes",
            f"Ties need an exact solve for {count:,} distinct values, past the limit of "
            f"{MAX_CLASSES:,}. Give a tolerance.",
        )
    if not count:
        return Solved(classes, np.array([0, None], object), 1)
    alone = count == len(rows.state)
    leaders = np.argsort(classes[rows.state]) if alone else _leaders(policy, rows, classes)
    numerators, scale = _System(rows.select(leaders), classes, budget).solve()
    solved = Solved(classes, np.array([*numerators, None], object), scale)
    if not alone:
        examples = rows.select(distinct_rows(rows, classes)[0])
        if examples.residuals(solved.values, scale)[0].any():
            return None
    return solved


def _leaders(policy: ExactPolicy, rows: ExactRows, classes: Array) -> Array:
    """For each class but END, in order, the row of its member that is nearest to an end."""
    steps = graph.distances(policy.links.T, rows.mdp.ends)[rows.state]
    own = classes[rows.state]
    least = np.full(own.max() + 1, np.inf)
    np.minimum.at(least, own, steps)
    nearest = np.flatnonzero(steps == least[own])
    leaders = np.empty(len(least), np.int64)
    leaders[own[nearest]] = nearest
    return leaders[1:]


class _System:
    """x = R + γT·x with an unknown for each class. Row i is the equation of class i + 1."""

    def __init__(self, rows: ExactRows, classes: Array, budget: Budget) -> None:
        size = len(rows.state) + 1
        self.budget = budget
        self.max_bits = min(MAX_BITS, int(budget.share * MAX_TOTAL_BITS / size))
        self.work = 0
        targets = classes[rows.successors]
        starts = np.append(0, rows.starts)  # END has no moves
        links = sp.csr_array((np.ones(len(targets)), targets, starts), (size, size), copy=True)
        links.sum_duplicates()
        self.block_of = csgraph.connected_components(links, connection="strong")[1]
        self.links = links
        if not budget.states or _tangled(links, self.block_of) > HOPELESS * budget.states:
            raise self._past_budget()
        # Each equation is multiplied by its row's denominator, to make it whole.
        self.diagonal = [1, *rows.denominators.tolist()]
        self.paid = [0, *rows.paid.tolist()]
        self.weights = (rows.weights * (rows.discount.numerator * rows.unit)).tolist()
        self.targets = targets.tolist()
        self.starts = starts.tolist()
        self.known: dict[int, flint.fmpq] = {}

    def solve(self) -> tuple[list[int], int]:
        """Each class's numerator, and their common denominator."""
        scale = flint.fmpz(1)
        for block in _in_order(self.links, self.block_of):
            self._solve_block(block)
            for unknown in block:
                scale = scale.lcm(self.known[unknown].q)
            self._check_bits(scale.bit_length())
        return [int((self.known[at] * scale).p) for at in range(len(self.known))], int(scale)

    def _solve_block(self, block: list[int]) -> None:
        """Add the block's values to `known`, which has those of all else that it leads to."""
        equations = {unknown: self._equation(unknown) for unknown in block}
        substituted = list(self._substitute(equations)) if len(block) > 1 else []
        if len(equations) > 1:
            self._solve_dense(equations)
        else:
            substituted += equations.items()
        for unknown, equation in reversed(substituted):
            later = sum(amount * self.known[other] for other, amount in equation.terms.items())
            self.known[unknown] = (equation.constant + later) / equation.diagonal

    def _equation(self, unknown: int) -> "_Equation":
        equation = _Equation(self.diagonal[unknown], self.paid[unknown])
        for entry in range(self.starts[unknown], self.starts[unknown + 1]):
            target = self.targets[entry]
            if target in self.known:
                equation.constant += self.weights[entry] * self.known[target]
            elif target == unknown:
                equation.diagonal -= self.weights[entry]
            else:
                equation.terms[target] = equation.terms.get(target, 0) + self.weights[entry]
        return equation

    def _substitute(self, equations: dict[int, "_Equation"]) -> Iterator[tuple[int, "_Equation"]]:
        """Take out, and yield, each unknown whose equation can replace it with no more terms."""
        users: dict[int, set[int]] = {unknown: set() for unknown in equations}
        for unknown, equation in equations.items():
            for other in equation.terms:
                users[other].add(unknown)
        waiting = list(equations)
        for unknown in waiting:
            if unknown not in equations or len(equations) == 1:
                continue
            if _adds_terms(len(users[unknown]), len(equations[unknown].terms)):
                continue
            equation = equations.pop(unknown)
            for other in equation.terms:
                users[other] |= users[unknown]
                users[other] -= {unknown, other}
            for user in users[unknown]:
                self._check_bits(equations[user].replace(unknown, equation, user))
            waiting += [*users[unknown], *equation.terms]
            yield unknown, equation

    def _solve_dense(self, equations: dict[int, "_Equation"]) -> None:
        self.work += len(equations) ** 3
        if self.work > self.budget.work:
            raise self._past_budget()
        place = {unknown: at for at, unknown in enumerate(equations)}
        matrix = flint.fmpq_mat(len(place), len(place))
        right = flint.fmpq_mat(len(place), 1)
        for at, equation in enumerate(equations.values()):
            matrix[at, at] = equation.diagonal
            right[at, 0] = equation.constant
            for other, amount in equation.terms.items():
                matrix[at, place[other]] = -amount
        self.known.update(zip(place, matrix.solve(right).entries()))

    def _check_bits(self, bits: int) -> None:
        if bits > self.max_bits:
            raise OutOfReach(
                "digits",
                f"Ties need an exact solve, whose numbers pass the limit of {self.max_bits:,} "
                "bits for so many distinct values. Give a tolerance.",
            )

    def _past_budget(self) -> OutOfReach:
        needed = max(1, math.ceil(np.cbrt(_work(self.block_of))))
        return OutOfReach(
            "budget",
            f"Ties need an exact solve that is past the budget of {self.budget.states:,}. It "
            f"takes a budget of up to {needed:,}. Raise it, or give a tolerance.",
        )


class _Equation:
    """diagonal·x = constant + Σ terms[other]·x[other], for one unknown x."""

    __slots__ = ("constant", "diagonal", "terms")

    def __init__(self, diagonal: int, constant: int) -> None:
        self.diagonal = flint.fmpq(diagonal)
        self.constant = flint.fmpq(constant)
        self.terms: dict[int, flint.fmpq] = {}

    def replace(self, unknown: int, by: "_Equation", own: int) -> int:
        """Put another unknown's equation in its place. Returns the bits that this took."""
        factor = self.terms.pop(unknown) / by.diagonal
        self.constant += factor * by.constant
        for other, amount in by.terms.items():
            if other == own:
                self.diagonal -= factor * amount
            else:
                self.terms[other] = self.terms.get(other, 0) + factor * amount
        return factor.height_bits()


def _work(block_of: Array) -> float:
    """Of solving each block as a dense matrix."""
    sizes = np.bincount(block_of).astype(float)
    return float((sizes[sizes > 1] ** 3).sum())


def _adds_terms(users: Array | int, terms: Array | int) -> Array | bool:
    """Whether substituting for an unknown would write more terms than it takes away."""
    return users * terms > users + terms


def _tangled(links: Sparse, block_of: Array) -> int:
    """How many unknowns of the worst block cannot be substituted at the outset."""
    sources = entry_rows(links)
    inside = (block_of[sources] == block_of[links.indices]) & (sources != links.indices)
    users = np.bincount(links.indices[inside], minlength=len(block_of))
    terms = np.bincount(sources[inside], minlength=len(block_of))
    return int(np.bincount(block_of, _adds_terms(users, terms)).max())


def _in_order(links: Sparse, block_of: Array) -> list[list[int]]:
    """The strongly connected blocks of a graph, each after all those that it leads to."""
    members: list[list[int]] = [[] for _ in range(block_of.max() + 1)]
    for unknown, block in enumerate(block_of.tolist()):
        members[block].append(unknown)
    sources = block_of[entry_rows(links)]
    targets = block_of[links.indices]
    if (targets <= sources).all():  # scipy numbers them so, but does not promise to
        return members
    order: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(range(len(members)), ()))
    for source, target in zip(sources.tolist(), targets.tolist()):
        if source != target:
            order.add(source, target)
    return [members[block] for block in order.static_order()]

"""The Markov decision process, without its reward.

A state and an action make a *pair*, numbered s*A + a. The transitions T are a sparse matrix with a
row for each pair, so for a discount γ and a reward R the Bellman backup is one product:

    Q = R + γ T V.

A terminal state has no actions, and its value V is 0.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model import closing, graph
from cvxbirl.model.checks import SUM_TOLERANCE, floats, indices, unusable
from cvxbirl.model.estimation import Estimation
from cvxbirl.model.labels import as_labels, listing
from cvxbirl.model.noise import Variant
from cvxbirl.model.variation import Variation
from cvxbirl.numerics.arrays import (
    Array,
    Sparse,
    compressed,
    entry_rows,
    first,
    frozen,
    shares,
    with_data,
)

MAX_PAIRS = 200_000_000  # one (S, A) array of floats then takes 1.6 GB
END = "end"  # labels a terminal state that is added for endings that have no state of their own
HORIZON = "(horizon)"  # ends the label of a terminal state that is open to every goal
MOST_LOST = 100  # states that cannot end are named up to this many, and the rest counted
ENDLESS = ("allowed", "forbidden")


@dataclass(frozen=True, eq=False, init=False, repr=False)
class MDP:
    """A tabular model with S states and A actions.

    Args:
        transitions: sparse (S*A, S) with row `s*A + a`, or dense (S, A, S). A row of zeros is
            an unavailable action.
        discount: from 0 to 1. At 1, every state must be able to reach a terminal state.
        initial: (S,) probabilities of the first state.
        terminal: indices of the states where an episode ends. Their rows are ignored.
        states: their labels, for files and messages.
        actions: their labels.
        counts: the rows are counts, each to be divided by its sum.
        endless: at discount 1, whether a policy may go on for ever. If "allowed", it earns what
            it collects. If "forbidden", only policies that end count. `plan` and `certify` ask
            for it where the two differ. It has no effect below discount 1.
        estimation: how the transitions were estimated, or None if they are known. `estimate` and
            the readers of logs and panels set it.

    Attributes:
        transitions: sparse (S*A, S), however they were given.
        available: (S, A), true where the state offers the action.
        ends: (S,), true at the terminal states.
        n_states: S.
        n_actions: A.
        shape: (S, A).
    """

    transitions: Sparse  # the working copy, with normalised rows
    given: Sparse  # as given, for proofs and for saving
    discount: float
    initial: Array | None
    terminal: Array
    states: tuple[str, ...]
    actions: tuple[str, ...]
    endless: str | None
    estimation: Estimation | None
    available: Array  # (S, A) mask
    ends: Array  # (S,) mask of the terminal states
    # How often `replace` has set the discount. After `fit_discount` this tells a discount that the
    # caller chose from the fitted problem's, which only holds the estimate's place.
    discount_changes: int = 0

    @needs_memory("building the model", "states or transitions")
    def __init__(
        self,
        transitions: Any,
        discount: float,
        initial: Any = None,
        terminal: Any = (),
        states: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
        *,
        counts: bool = False,
        endless: str | None = None,
        estimation: Estimation | None = None,
    ) -> None:
        if not isinstance(estimation, Estimation | None):
            raise InputError(
                f"estimation must be another model's `estimation`, or None, not {estimation!r}."
            )
        discount = checked_discount(discount)
        given = _matrix(transitions)
        n_states = given.shape[1]
        n_actions = given.shape[0] // n_states
        ends = _terminal_mask(terminal, n_states)
        if ends.any():
            given.data[ends[entry_rows(given) // n_actions]] = 0
            given.eliminate_zeros()
        vars(self).update(
            given=given,
            discount=discount,
            endless=checked_endless(endless),
            estimation=estimation,
            terminal=frozen(np.flatnonzero(ends)),
            states=as_labels(states, n_states, "states"),
            actions=as_labels(actions, n_actions, "actions"),
            available=frozen(np.diff(given.indptr).reshape(n_states, n_actions) > 0),
            ends=frozen(ends),
        )
        vars(self).update(transitions=self._normalised(counts), initial=self._initial(initial))
        frozen(given.data)
        frozen(self.transitions.data)
        self._check_paths()

    @property
    def n_states(self) -> int:
        return len(self.states)

    @property
    def n_actions(self) -> int:
        return len(self.actions)

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_states, self.n_actions

    @cached_property
    def start(self) -> Array:
        """`initial`, or uniform over the states that are not terminal."""
        return frozen(shares(1.0 * ~self.ends if self.initial is None else self.initial))

    @cached_property
    def horizons(self) -> Array:
        """The (S,) mask of the terminal states where time runs out, which every goal accepts.

        They are known by their labels, so a problem folder holds them like any other state.
        """
        mask = np.zeros(self.n_states, bool)
        mask[self.terminal] = [self.states[end].endswith(HORIZON) for end in self.terminal.tolist()]
        return frozen(mask)

    @cached_property
    def closed(self) -> Array:
        """The (S,) mask of the states that have no action and that nothing enters."""
        entered = np.bincount(self.given.indices, minlength=self.n_states) > 0
        return frozen(self.ends & ~entered)

    @cached_property
    def variation(self) -> Variation | None:
        """The sampling error of the transitions, if they have any that is known."""
        return Variation.of(self)

    @property
    def uniform_policy(self) -> Array:
        return shares(self.available.astype(float))

    def name(self, pair: int) -> str:
        """A row of the transitions, in words."""
        state, action = divmod(int(pair), self.n_actions)
        return f'state "{self.states[state]}", action "{self.actions[action]}"'

    def expected(self, values: Array) -> Array:
        """γ T·V, (S, A)."""
        return (self.transitions @ (self.discount * values)).reshape(self.shape)

    def replace(self, **changes: Any) -> "MDP":
        """The same model with other constructor arguments, such as `discount=0.5`.

        It keeps its `estimation`, unless it is given other transitions.
        """
        kept = ("discount", "initial", "terminal", "states", "actions", "endless")
        arguments = {name: getattr(self, name) for name in kept}
        if "transitions" not in changes:
            arguments.update(transitions=self.given, counts=True, estimation=self.estimation)
        changed = MDP(**arguments | changes)
        vars(changed)["discount_changes"] = self.discount_changes + ("discount" in changes)
        return changed

    def without(self, states: Any = (), pairs: Any = ()) -> "MDP":
        """Close states or pairs, and the dead ends that they leave. All indices stay.

        A pair that can only enter a closed state is closed. One that may enter it stays put
        instead. A dead end is a state with no action left or, at discount 1, with no way to end.
        Closed states count as terminal, but nothing enters them, and `initial` is shared out
        among its other states.

        Args:
            states: indices, or an (S,) mask.
            pairs: (state, action) indices, or an (S, A) mask.
        """
        return closing.without(self, states, pairs)

    def restricted(self, pairs: Array) -> "MDP":
        """The model with only the masked pairs. States left with no action become terminal."""
        kept = with_data(self.given, self.given.data * pairs.ravel()[entry_rows(self.given)])
        return self.derived(kept, terminal=~pairs.any(axis=1))

    def derived(self, transitions: Sparse, **changes: Any) -> "MDP":
        """`replace`, for transitions that are made from this model's, so an estimate stays one.

        Each row is divided by its sum.
        """
        kept = {"counts": True, "estimation": self.estimation}
        return self.replace(transitions=transitions, **kept | changes)

    def varied(self, variant: Variant) -> "MDP":
        """The model with the same moves, and the chances of this variant of its `variation`."""
        if self.variation is None:
            return self
        moves = self.variation.changed(variant)
        changed = copy.copy(self)
        vars(changed).update(given=moves, transitions=moves, estimation=None, variation=None)
        return changed

    def __repr__(self) -> str:
        endless = f", endless {self.endless}" if self.endless and self.discount == 1 else ""
        return (
            f"MDP({self.n_states} states, {self.n_actions} actions, "
            f"{len(self.terminal)} terminal, discount {self.discount}{endless})"
        )

    def _normalised(self, counts: bool) -> Sparse:
        """The given rows, each divided by its sum. Unless `counts`, that must be about 1."""
        given = self.given
        wrong = unusable(given.data) | (given.data < 0)
        if wrong.any():
            entry = first(wrong)
            raise InputError(
                f"transitions: {self.name(entry_rows(given)[entry])} leads to "
                f'"{self.states[given.indices[entry]]}" with probability {given.data[entry]}. '
                "A probability cannot be negative, infinite or NaN."
            )
        sums = given @ np.ones(self.n_states)
        wrong = self.available.ravel() & (np.abs(sums - 1) > SUM_TOLERANCE)
        if wrong.any() and not counts:
            raise InputError(
                f"transitions: the probabilities of {self.name(first(wrong))} sum to "
                f"{sums[first(wrong)]:.9g}, not 1. Check the axis order (state, action, next "
                "state). If they are counts, pass counts=True."
            )
        return with_data(given, given.data / np.repeat(sums, np.diff(given.indptr)))

    def _initial(self, initial: Any) -> Array | None:
        """The checked probabilities of the first state, if they are given."""
        if initial is None:
            return None
        initial = floats(initial, "initial")
        if initial.shape != (self.n_states,):
            raise InputError(
                f"initial has shape {initial.shape}. Give one probability for each of the "
                f"{self.n_states} states."
            )
        wrong = unusable(initial) | (initial < 0)
        if wrong.any():
            raise InputError(
                f'initial: state "{self.states[first(wrong)]}" has probability '
                f"{initial[first(wrong)]}. A probability cannot be negative, infinite or NaN."
            )
        if abs(initial.sum() - 1) > SUM_TOLERANCE:
            raise InputError(f"initial: the probabilities sum to {initial.sum():.9g}, not 1.")
        return frozen(initial)

    def _check_paths(self) -> None:
        """Refuse a state with no action and, at discount 1, one with no way to end."""
        stuck = ~self.available.any(axis=1) & ~self.ends
        if stuck.any():
            names = listing([self.states[state] for state in np.flatnonzero(stuck)])
            raise InputError(
                f"State {names} has no action. Give it transitions, or list it in `terminal`."
            )
        if self.ends.all():
            raise InputError("Every state is terminal. A model needs at least one decision.")
        if self.discount == 1:
            lost = np.isinf(graph.steps_to(self.transitions, self.available, self.ends))
            if lost.any():
                names = listing([self.states[state] for state in np.flatnonzero(lost)], MOST_LOST)
                raise InputError(
                    "With discount 1 every episode must be able to end, but "
                    f"{'state' if lost.sum() == 1 else 'the states'} {names} cannot reach a "
                    "terminal state. List the states where episodes end in `terminal`, or use a "
                    "discount below 1. For the chance of reaching some states, give the model any "
                    "discount below 1 and pass it to cvxbirl.reach. If episodes end after so many "
                    "steps, pass discount=1 to Problem.with_horizon instead."
                )


def checked_discount(discount: Any) -> float:
    if (
        not isinstance(discount, Real)
        or isinstance(discount, bool)
        or not 0 <= float(discount) <= 1
    ):
        raise InputError(f"discount must be a number from 0 to 1, not {discount!r}.")
    return float(discount)


def checked_endless(endless: Any) -> str | None:
    if endless is None:
        return None
    if not isinstance(endless, str) or endless not in ENDLESS:
        raise InputError(
            f'endless must be "allowed" (a policy may go on for ever, and earns what it collects) '
            f'or "forbidden" (only policies that end count), not {endless!r}.'
        )
    return str(endless)


def check_size(n_states: int, n_actions: int) -> None:
    """Refuse a model with more than MAX_PAIRS pairs."""
    if n_states * n_actions > MAX_PAIRS:
        raise InputError(
            f"{n_states:,} states times {n_actions:,} actions is past the limit of {MAX_PAIRS:,} "
            "pairs. Reuse action labels across states (first exit, second exit, ...)."
        )


def _matrix(transitions: Any) -> Sparse:
    """The transitions as sparse (S*A, S), from either of the forms that `MDP` takes."""
    if not sp.issparse(transitions):
        transitions = floats(transitions, "transitions", copy=False)
    shape = transitions.shape
    if len(shape) == 3 and shape[0] == shape[2] and 0 not in shape:
        check_size(shape[0], shape[1])  # before a reshape that may copy
        transitions = transitions.reshape((shape[0] * shape[1], shape[0]))
    elif len(shape) != 2 or 0 in shape or shape[0] % shape[1]:
        raise InputError(
            f"transitions has shape {shape}, but must be (S, A, S) or sparse (S*A, S)."
            + _axis_advice(shape)
        )
    check_size(transitions.shape[1], transitions.shape[0] // transitions.shape[1])
    return compressed(transitions)


def _axis_advice(shape: tuple[int, ...]) -> str:
    """A sentence on how to transpose an array in another library's order, if this is one."""
    if len(shape) == 3 and shape[1] == shape[2]:
        return " This axis order looks like (A, S, S): use transpose(1, 0, 2)."
    if len(shape) == 3 and shape[0] == shape[1]:
        return " This axis order looks like (S, S, A): use transpose(0, 2, 1)."
    return ""


def _terminal_mask(terminal: Any, n_states: int) -> Array:
    """The (S,) mask of the terminal states, from itself or from their indices."""
    listed = np.array(list(terminal) if isinstance(terminal, set | frozenset) else terminal)
    if listed.dtype == bool and listed.shape == (n_states,):
        return listed
    mask = np.zeros(n_states, bool)
    if terminal is not None:
        mask[indices(listed, n_states, "terminal")] = True
    return mask

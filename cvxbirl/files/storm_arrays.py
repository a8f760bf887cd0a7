"""A sparse stormpy MDP in arrays, with its fractions kept exact.

Storm numbers the *choices* of all states in one run, and each becomes a pair. A float carries a
fraction if proofs read it back as that fraction. A choice with a probability that no float carries
is written as whole counts, which the model divides by their sum.
"""

import math
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction
from itertools import count
from operator import attrgetter, ne
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.files.storm_input import storm
from cvxbirl.model.checks import MAX_MAGNITUDE, SUM_TOLERANCE
from cvxbirl.model.mdp import check_size
from cvxbirl.model.notes import Note
from cvxbirl.numerics.arrays import EXACT_WHOLE, Array, Sparse, first, run_starts
from cvxbirl.numerics.fractions import Fractions, as_fractions

UNNAMED = "choice"  # labels a choice that has no name
_NO_NAME = "__NOLABEL__"  # what a DRN file calls it
_IN_FLOATS = "To accept rounding, pass a model that stormpy.build_model has built in floats."
_PRIME = 2**40 - 87
RESCALED = Note(
    f"Some choices' probabilities miss 1 by up to {SUM_TOLERANCE:g}, and were divided by their sum."
)


def _exact(numbers: Iterable[Any]) -> Fractions:
    """From Storm's rationals, or from floats."""
    seen: dict[Any, int] = defaultdict(count().__next__)
    codes = np.fromiter(map(seen.__getitem__, numbers), np.int64)
    if not all(abs(float(number)) <= MAX_MAGNITUDE for number in seen):
        raise InputError(f"The model has a number that is not within {MAX_MAGNITUDE:g}.")
    if all(isinstance(number, float) for number in seen):
        return Fractions(_read_back(list(seen)), codes)
    return Fractions([Fraction(str(number)) for number in seen], codes)


def _rounded(numbers: Fractions) -> Array:
    """The mask of the entries that no float carries."""
    return np.array(list(map(ne, _read_back(numbers.distinct), numbers.distinct)))[numbers.codes]


def _read_back(numbers: list[Any]) -> list[Fraction]:
    """What the float nearest to each number stands for."""
    return as_fractions(np.array(numbers, float))


def _residue(number: Fraction) -> int:
    """The fraction modulo a prime, where sums are exact and fit in 64 bits."""
    return number.numerator * pow(number.denominator, _PRIME - 2, _PRIME) % _PRIME


def mask_of(bits: Any) -> Array:
    """A stormpy bit vector as a mask. Its text is its length, and then words of 64 bits."""
    size, *words = map(int, bits.store_as_string().split())
    return np.unpackbits(np.array(words, ">u8").view(np.uint8), count=size).astype(bool)


class Choices:
    """The choices of a stormpy MDP.

    Attributes:
        states, actions: their labels.
        owner: the state of each choice.
        pairs: the pair of each choice.
        moves: (S*A, S) chances or counts.
        notes: remarks for the problem.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.notes: list[Note] = []
        self.states = _state_labels(model)
        first_choices, starts, successors = _pattern(model)
        self.owner = np.repeat(np.arange(model.nr_states), np.diff(first_choices))
        self.actions, action = _actions(model, self.owner)
        check_size(len(self.states), len(self.actions))
        self.pairs = self.owner * len(self.actions) + action
        self.moves = self._moves(starts, successors)

    def name(self, choice: int) -> str:
        state, action = divmod(int(self.pairs[choice]), len(self.actions))
        return f'state "{self.states[state]}", action "{self.actions[action]}"'

    def rewards(self, given: Any) -> Array:
        """The (S, A) reward of a stormpy reward model: each choice's own, and its state's."""
        if given.has_transition_rewards:
            raise InputError(
                "The model has rewards on transitions. Call its reduce_to_state_based_rewards()."
            )
        parts = []
        # One at a time, since stormpy is slow to hold millions of numbers at once.
        if given.has_state_action_rewards:
            parts.append(_exact(map(given.get_state_action_reward, range(len(self.pairs)))))
        if given.has_state_rewards:
            on_states = _exact(map(given.get_state_reward, range(len(self.states))))
            parts.append(Fractions(on_states.distinct, on_states.codes[self.owner]))
        reward = np.zeros((len(self.states), len(self.actions)))
        if not parts:
            return reward
        total = parts[0] if len(parts) == 1 else parts[0].plus(parts[1])
        if self.model.is_exact and (rounded := _rounded(total)).any():
            choice = first(rounded)
            raise InputError(
                f"The reward of {self.name(choice)} is {total.distinct[total.codes[choice]]}, and "
                f"no float stands for that exactly. Use a unit that makes it whole. {_IN_FLOATS}"
            )
        reward.put(self.pairs, total.each(float, float))
        return reward

    def _moves(self, starts: Array, successors: Array) -> Sparse:
        """From the pattern of Storm's matrix, which has a row for each choice."""
        lengths = np.diff(starts)
        chances = _exact(map(attrgetter("value"), self.model.transition_matrix))
        choice = np.repeat(np.arange(len(lengths)), lengths)
        data = chances.each(float, float)
        self._check_sums(chances, data, choice)
        if self.model.is_exact:
            counts: dict[bytes, list[int]] = {}  # few rows are distinct
            for row in np.unique(choice[_rounded(chances)]).tolist():
                codes = chances.codes[starts[row] : starts[row + 1]]
                if codes.tobytes() not in counts:
                    counts[codes.tobytes()] = self._counts(
                        row, [chances.distinct[c] for c in codes]
                    )
                data[starts[row] : starts[row + 1]] = counts[codes.tobytes()]
        shape = len(self.states) * len(self.actions), len(self.states)
        places = self.pairs.astype(np.int32)[choice], successors.astype(np.int32)
        moves = sp.csr_array((data, places), shape)
        moves.eliminate_zeros()
        return moves

    def _counts(self, choice: int, chances: list[Fraction]) -> list[int]:
        """Whole numbers in proportion to one choice's probabilities."""
        scale = math.lcm(*(chance.denominator for chance in chances))
        counts = [int(chance * scale) for chance in chances]
        if scale > EXACT_WHOLE and (scale > MAX_MAGNITUDE or _read_back(counts) != counts):
            raise InputError(
                f"The probabilities of {self.name(choice)} have the common denominator {scale}, "
                f"which is too long for floats to hold them exactly. {_IN_FLOATS}"
            )
        return counts

    def _check_sums(self, chances: Fractions, floats: Array, choice: Array) -> None:
        """Refuse a choice that is no distribution, and note one that is only nearly so."""
        sums = np.bincount(choice, floats, len(self.pairs))
        wrong = np.abs(sums - 1) > SUM_TOLERANCE
        if wrong.any():
            raise InputError(
                f"The probabilities of {self.name(first(wrong))} sum to {sums[first(wrong)]:.9g}, "
                "not 1. Correct them in the model."
            )
        if self.model.is_exact:
            residues = chances.each(_residue, np.int64)
            if (np.add.reduceat(residues, run_starts(choice)) % _PRIME != 1).any():
                self.notes.append(RESCALED)


def _pattern(model: Any) -> tuple[Array, Array, Array]:
    """Where each state's choices start, where each choice's entries start, and their successors.

    stormpy hands these over a number at a time, but writes them whole to an archive in the Unified
    Markov Binary format. That leaves out a list of starts which is just 0, 1, 2, and so on.
    """
    io = storm().io
    options = io.UmbExportOptions()
    options.compression = io.CompressionMode.NO_COMPRESSION
    options.value_type = io.UmbExportValueType.DOUBLE  # not read; stormpy 2.0 writes no fractions
    options.allow_choice_labeling_as_actions = False
    options.allow_choice_origins_as_actions = False
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.umb")
        io.export_to_umb(model, path, options=options)
        with tarfile.open(path) as archive:
            members = {member.name: member for member in archive}

        def read(name: str, length: int) -> Array:
            return np.fromfile(path, "<i8", length, offset=members[name].offset_data)

        def starts(name: str, size: int) -> Array:
            return read(name, size + 1) if name in members else np.arange(size + 1)

        return (
            starts("state-to-choices.bin", model.nr_states),
            starts("choice-to-branches.bin", model.nr_choices),
            read("branch-to-target.bin", model.transition_matrix.nr_entries),
        )


def _state_labels(model: Any) -> tuple[str, ...]:
    """Each state's variables, as "x=1 & done=false". With none, its number and Storm's labels."""
    if model.has_state_valuations():
        valuations = model.state_valuations
        columns = [_assignments(valuations, each) for each in valuations.get_all_variables()]
        labels = tuple(map(" & ".join, zip(*columns)))
        if len(set(labels)) == model.nr_states:
            return labels
    numbered = list(map(str, range(model.nr_states)))
    for label in sorted(model.labeling.get_labels()):
        for state in model.labeling.get_states(label):
            numbered[state] += f" {label}"
    return tuple(numbered)


def _assignments(valuations: Any, variable: Any) -> Iterable[str]:
    """The text "x=1" for one variable in each state. Equal texts are one object."""
    if variable.has_boolean_type():
        values = mask_of(valuations.get_boolean_values(variable)).tolist()
    else:
        values = valuations.get_values_states(variable)
    texts = {value: f"{variable.name}={str(value).lower()}" for value in set(values)}
    return map(texts.__getitem__, values)


def _actions(model: Any, owner: Array) -> tuple[tuple[str, ...], Array]:
    """The actions' labels, and each choice's action.

    A state's second choice of one name is another action, with "#2" after the name.
    """
    names = [UNNAMED]
    name_of = np.zeros(len(owner), np.int64)
    labels = model.choice_labeling.get_labels() if model.has_choice_labeling() else ()
    for label in sorted(set(labels) - {_NO_NAME, ""}):
        chosen = mask_of(model.choice_labeling.get_choices(label))
        earlier, codes = np.unique(name_of[chosen], return_inverse=True)
        name_of[chosen] = len(names) + codes
        names += [f"{names[code]} & {label}" if code else label for code in earlier]
    distinct, codes = np.unique(names, return_inverse=True)
    name_of = codes[name_of]
    keys = owner * len(distinct) + name_of
    order = np.argsort(keys, kind="stable")
    runs = run_starts(keys[order])
    repeat = np.empty(len(owner), np.int64)
    repeat[order] = np.arange(len(owner)) - np.repeat(runs, np.diff(runs, append=len(owner)))
    most = np.zeros(len(distinct), np.int64)
    np.maximum.at(most, name_of, repeat + 1)
    actions = tuple(
        f"{name} #{number + 1}" if number else str(name)
        for name, times in zip(distinct, most)
        for number in range(times)
    )
    return actions, (np.cumsum(most) - most)[name_of] + repeat

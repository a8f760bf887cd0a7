"""A model and a property of the Storm model checker, as a problem at discount 1.

Pmax and Pmin are `reach`. Rmax and Rmin are the reward collected before a target, which Storm takes
to be infinite under a policy that may miss the target. So the greatest is finite only where no
policy can miss it, and the least is over the policies that are sure to reach it: a choice that may
lead to a state with no such policy is left out.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cvxbirl.errors import InputError, UnboundedError, needs_memory
from cvxbirl.files.storm_arrays import Choices, mask_of
from cvxbirl.files.storm_input import Question, built, storm_errors
from cvxbirl.model.problem import Problem
from cvxbirl.model.reach import NEGATED, reach_problem
from cvxbirl.model.settled import settled_model
from cvxbirl.numerics.arrays import Array, compressed, entry_rows, with_data


class StormProblem(NamedTuple):
    """A problem, and whether its values are those of the property with the opposite sign."""

    problem: Problem
    negated: bool


def from_storm(
    model: Any, property: Any, constants: str | Mapping[str, Any] | None = None
) -> Problem:
    """The problem whose optimal value is Storm's answer, negated if that is a minimum.

    States keep Storm's numbers, and are labelled by their variables. Actions are labelled by their
    names. Fractions stay exact, and one that cannot is refused. It needs the extra `storm`.

    Args:
        model: the path of a PRISM, JANI or DRN file, or a stormpy model or program. It must be an
            MDP with one initial state.
        property: Pmax, Pmin, Rmax or Rmin, with F or U, such as 'Pmax=? [F "goal"]'; a stormpy
            property; or the name of one in a JANI file.
        constants: those that the file leaves open, as {"K": 2} or "K=2".

    Returns:
        A problem at discount 1. Give its `mdp` and `reward` to `plan` or `certify`.

    Raises:
        InputError: the model or the property is of another kind, or Storm cannot read it.
        UnboundedError: the expected reward is infinite, since the target may be missed.
    """
    return read_storm(model, property, constants).problem


@needs_memory("converting the model", "states or transitions")
def read_storm(
    model: Any, property: Any, constants: str | Mapping[str, Any] | None = None
) -> StormProblem:
    """`from_storm`, for a caller that prints values in the property's own sign."""
    with storm_errors():
        explicit, question = built(model, property, constants)
        start = 1.0 * mask_of(explicit.initial_states_as_bitvector)
        if start.sum() != 1:
            raise InputError(
                f"The model has {start.sum():,.0f} initial states, so the property has no one "
                "value. Give it a single initial state."
            )
        target = mask_of(question.states(explicit, question.target))
        choices = Choices(explicit)
        if question.is_reward:
            problem = _reward_problem(choices, question, target, start)
        else:
            problem = reach_problem(
                choices.moves,
                target,
                ~mask_of(question.states(explicit, question.meanwhile)),
                question.minimise,
                start,
                choices.states,
                actions=choices.actions,
            )
    if choices.notes:
        problem = problem.replace(notes=[*problem.notes, *choices.notes])
    return StormProblem(problem, question.minimise)


def _reward_problem(choices: Choices, question: Question, target: Array, start: Array) -> Problem:
    """The reward collected before the target. States where that is infinite are closed."""
    reward = choices.rewards(question.reward_model(choices.model))
    finite = mask_of(question.finite_states(choices.model))
    if not finite[start.argmax()]:
        who = "every" if question.minimise else "some"
        raise UnboundedError(
            f"{question.formula} is infinite, since {who} policy may miss the target. For the "
            f"chance of reaching it, ask {'Pmax' if question.minimise else 'Pmin'} instead."
        )
    moves = choices.moves
    if not finite.all():
        safe = moves @ ~finite == 0
        moves = compressed(with_data(moves, moves.data * safe[entry_rows(moves)]))
    mdp = settled_model(
        moves,
        np.zeros(len(target), bool),
        target | ~finite,
        start,
        choices.states,
        actions=choices.actions,
        endless="forbidden",
    )
    reward[target] = 0
    if question.minimise:
        np.subtract(0, reward, out=reward)  # unlike a negation, this leaves no -0
    if mdp.n_states > len(reward):
        reward = np.pad(reward, ((0, 1), (0, 0)))
    return Problem(mdp, reward=reward, notes=[NEGATED] if question.minimise else [])

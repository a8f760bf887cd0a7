"""Models from other libraries. Each function returns an MDP and its reward."""

from operator import index
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.files.wrappers import Dynamics, Outcome, layers_of, wrapped
from cvxbirl.model.checks import floats
from cvxbirl.model.environment import with_final_states
from cvxbirl.model.mdp import END, MDP, check_size
from cvxbirl.model.rewards import checked_reward, mean_over_successors, on_moves
from cvxbirl.numerics.arrays import Array, Sparse, is_sparse, with_data
from cvxbirl.numerics.fractions import tidied

# A chance is often what others leave of 1, and then has the rounding error of 1. That is assumed of
# no chance smaller than 1 over this, so that a rare event keeps twelve digits.
MOST_CANCELLED = 1000

_Table = dict | list | tuple
_FOR_ARRAYS = "For an array of probabilities, use cvxbirl.MDP or cvxbirl.from_mdptoolbox."


@needs_memory("converting the model", "states or transitions")
def from_gymnasium(env: Any, discount: float, *, endless: str | None = None) -> tuple[MDP, Array]:
    """The model and reward of an environment with a transition table `P`.

    The states keep their numbers. One terminal state, "end", is added, and every terminating
    move goes there: the successor that the table lists often has ordinary moves. The model
    still takes the environment's own episodes, and a policy or Q-table of its size. A chance or a
    mean reward that is within rounding of a simple fraction, as 0.33333333333333337 is of a third,
    becomes that fraction.

    Args:
        env: the environment, or its table `P[state][action] = [(probability, next state, reward,
            terminated), ...]`. Wrappers that map each reward, action or observation by a fixed
            function are applied. A time limit is not modelled.
        discount: from 0 to 1.
        endless: at discount 1, whether never ending is "allowed" or "forbidden"; see `MDP`.

    Raises:
        InputError: there is no table, or a wrapper does something that it cannot express.
    """
    layers = layers_of(env)
    table = _table_of(layers[0])
    start = getattr(layers[0], "initial_state_distrib", None)
    bare = Dynamics(_outcomes(table), None if start is None else list(start))
    outcomes, initial = wrapped(bare, layers)
    state, action, probability, successor, paid, ends = map(np.array, zip(*outcomes))
    end = len(table)
    n_states = end + 1
    n_actions = action.max() + 1
    check_size(n_states, n_actions)
    pair = state * n_actions + action
    shape = (n_states * n_actions, n_states)
    probability = tidied(probability, np.minimum(1, MOST_CANCELLED * probability))
    transitions = _summed(probability, pair, np.where(ends, end, successor), shape)
    shown = ends & (successor >= 0) & (successor < end)
    final_states = _summed(probability[shown], pair[shown], successor[shown], shape)
    mdp = MDP(
        transitions,
        discount,
        None if initial is None else [*initial, 0],
        [end],
        [*range(end), END],
        endless=endless,
    )
    terms = probability * paid
    means = tidied(np.bincount(pair, terms, shape[0]), np.bincount(pair, np.abs(terms), shape[0]))
    return with_final_states(mdp, final_states), checked_reward(mdp, means.reshape(mdp.shape))


def _summed(chances: Array, pairs: Array, successors: Array, shape: tuple[int, int]) -> Sparse:
    """The matrix of these moves, with the chances of those that are listed twice added up."""
    matrix = sp.csr_array((chances, (pairs, successors)), shape=shape)
    return with_data(matrix, tidied(matrix.data, matrix.data))


def _table_of(env: Any) -> _Table:
    """The table `P` of a bare environment, if it is the whole of its dynamics."""
    name = type(env).__name__
    table = getattr(env, "P", env)
    if hasattr(env, "transition_matrix") and not isinstance(table, _Table):
        raise InputError(
            f"{name} has its model in `transition_matrix`, not in a table `P`. If the axes are "
            "(state, action, next state), as in seals, use cvxbirl.MDP(env.transition_matrix, "
            "discount, initial, terminal), and its reward array as it is."
        )
    if isinstance(table, np.ndarray):
        raise InputError(f"`P` is an array of shape {table.shape}. {_FOR_ARRAYS}")
    if not isinstance(table, _Table):
        raise InputError(
            f"{name} has no transition table `P`. If it has finitely many states, build the model "
            "with cvxbirl.MDP, or estimate it from episodes with cvxbirl.estimate."
        )
    if getattr(env, "fickle_passenger", False):
        raise InputError(
            "Taxi's fickle passenger changes destination outside the transition table, so the "
            "table is not the model. Make the environment with fickle_passenger=False."
        )
    steps = [kind.__module__ for kind in type(env).__mro__ if "step" in vars(kind)]
    if any(".toy_text." in module for module in steps[1:]):
        raise InputError(
            f"{name} replaces the `step` that follows the table `P`, so the table may not describe "
            "it. If it changes no reward or move, pass the table itself, env.unwrapped.P."
        )
    return table


def _outcomes(table: _Table) -> list[Outcome]:
    outcomes = [outcome for state in range(len(table)) for outcome in _outcomes_in(table, state)]
    if not outcomes:
        raise InputError("The table `P` is empty. Give each state its actions and their outcomes.")
    return outcomes


def _outcomes_in(table: _Table, state: int) -> list[Outcome]:
    """One state's entries of the table `P`, checked."""
    try:
        actions = table[state] if isinstance(table[state], dict) else dict(enumerate(table[state]))
        outcomes = [
            Outcome(state, index(action), float(chance), int(after), float(reward), bool(ends))
            for action, entries in actions.items()
            for chance, after, reward, ends in entries
        ]
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"P[{state}] must give, for each action, a list of (probability, next state, reward, "
            f"terminated), with states and actions numbered from 0. {_FOR_ARRAYS}"
        ) from None
    for outcome in outcomes:
        if outcome.action < 0 or not (outcome.ends or 0 <= outcome.next_state < len(table)):
            raise InputError(
                f"P[{state}][{outcome.action}] leads to state {outcome.next_state}. Number the "
                f"states from 0 to {len(table) - 1}, and the actions from 0."
            )
    return outcomes


@needs_memory("converting the model", "states or transitions")
def from_mdptoolbox(
    transitions: Any, reward: Any, discount: float, **options: Any
) -> tuple[MDP, Array]:
    """The model and reward from pymdptoolbox's layout.

    Args:
        transitions: an (S, S) matrix for each action, dense or sparse.
        reward: (S,), (S, A), an (S, S) matrix for each action, or a solver's `R`, which is a
            tuple with an (S,) array for each action.
        discount: from 0 to 1.
        options: further arguments of `MDP`, such as `terminal` and `endless`.
    """
    mdp = MDP(_interleave(transitions, "transitions"), discount, **options)
    parts = _parts(reward)
    if parts and all(is_sparse(part) or floats(part, "reward").ndim == 2 for part in parts):
        reward = _interleave(parts, "reward")
        if reward.shape != mdp.transitions.shape:
            raise InputError(
                "reward must have one (S, S) matrix for each action, as the transitions do."
            )
        reward = mean_over_successors(mdp, on_moves(mdp, reward)).reshape(mdp.shape)
    elif _has_a_vector_for_each_action(mdp, parts):
        if mdp.n_states == mdp.n_actions and not isinstance(reward, tuple):
            _refuse_unless_symmetric(floats(parts, "reward"))
        reward = np.column_stack(parts)
    return mdp, checked_reward(mdp, reward)


def _parts(reward: Any) -> list[Any]:
    """The items of a reward that is a sequence; none if it is one vector or table."""
    is_stack = isinstance(reward, np.ndarray) and (
        reward.ndim == 3 or (reward.ndim == 1 and reward.dtype == object)
    )
    return list(reward) if is_stack or isinstance(reward, list | tuple) else []


def _has_a_vector_for_each_action(mdp: MDP, parts: list[Any]) -> bool:
    return len(parts) == mdp.n_actions and all(
        isinstance(part, np.ndarray) and part.shape == (mdp.n_states,) for part in parts
    )


def _refuse_unless_symmetric(reward: Array) -> None:
    """Refuse a square reward whose rows could be the states or the actions."""
    if not np.array_equal(reward, reward.T):
        raise InputError(
            f"reward is a list of {len(reward)} arrays, and there are as many states as actions, "
            "so each could be a state's or an action's. Pass np.vstack(reward) if they are "
            "states', or np.column_stack(reward) if they are actions'."
        )


@needs_memory("converting the model", "states or transitions")
def from_quantecon(model: Any, **options: Any) -> tuple[MDP, Array]:
    """From a `DiscreteDP` in either form. A reward of minus infinity is an unavailable action."""
    paid = floats(model.R, "R").ravel()
    if getattr(model, "s_indices", None) is None:
        n_states, n_actions = np.shape(model.R)
        pairs = np.arange(len(paid))
        rows = np.reshape(model.Q, (-1, n_states))
    else:
        n_states = model.Q.shape[1]
        n_actions = int(np.max(model.a_indices)) + 1
        pairs = np.asarray(model.s_indices) * n_actions + model.a_indices
        rows = model.Q
    kept = np.flatnonzero(paid != -np.inf)
    place = sp.csr_array(
        (np.ones(len(kept)), (pairs[kept], kept)), shape=(n_states * n_actions, len(paid))
    )
    mdp = MDP(place @ sp.csr_array(rows), model.beta, **options)
    return mdp, checked_reward(mdp, (place @ paid).reshape(mdp.shape))


def _interleave(matrices: Any, name: str) -> Sparse:
    """A matrix for each action, as one with row s*A + a."""
    blocks = [matrix if is_sparse(matrix) else floats(matrix, name) for matrix in matrices]
    shapes = {block.shape for block in blocks}
    if len(shapes) != 1 or blocks[0].ndim != 2 or blocks[0].shape[0] != blocks[0].shape[1]:
        raise InputError(
            f"{name} must be one (S, S) matrix for each action, but has shapes {sorted(shapes)}."
        )
    stacked = sp.vstack([sp.csr_array(block) for block in blocks], format="csr")
    return stacked[np.arange(stacked.shape[0]).reshape(len(blocks), -1).T.ravel()]

"""Policies in the forms that users give, and in the one form used inside: (S, A)."""

from typing import Any

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.checks import SUM_TOLERANCE, floats, indices, unusable
from cvxbirl.model.environment import has_added_end, model_policy
from cvxbirl.model.labels import listing
from cvxbirl.model.mdp import MDP
from cvxbirl.model.settled import SettledMDP
from cvxbirl.numerics.arrays import Array, first, shares

_SAME_MARK = 1e-14  # the rounding in a sum of some dozens of probabilities
_UNAVAILABLE_MARK = 9.0  # beyond the mark of any available pair


def checked_policy(mdp: MDP, policy: Any) -> Array:
    """Action probabilities as given, (S, A), with zeros at terminal states."""
    policy = floats(policy, "policy (Python takes action indices, not labels)")
    before_end = mdp.n_states - 1
    if has_added_end(mdp) and policy.shape in ((before_end,), (before_end, mdp.n_actions)):
        policy = model_policy(mdp, policy)
    if isinstance(mdp, SettledMDP):
        policy = mdp.completed(policy)
    if policy.shape not in ((mdp.n_states,), mdp.shape):
        raise InputError(
            f"policy has shape {policy.shape}, but must be ({mdp.n_states},) action indices or "
            f"{mdp.shape} probabilities."
        )
    policy[mdp.ends] = 0
    if policy.ndim == 1:
        policy = one_hot(mdp, indices(policy, mdp.n_actions, "policy"))
    _check_probabilities(mdp, policy)
    return policy


def _check_probabilities(mdp: MDP, policy: Array) -> None:
    wrong = unusable(policy) | (policy < 0)
    if wrong.any():
        raise InputError(
            f"policy: {mdp.name(first(wrong))} has probability {policy.flat[first(wrong)]}. "
            "A probability cannot be negative, infinite or NaN."
        )
    wrong = (policy > 0) & ~mdp.available
    if wrong.any():
        raise InputError(
            f"policy: {mdp.name(first(wrong))} is unavailable. Choose an action with transitions."
        )
    sums = policy.sum(axis=1)
    wrong = (np.abs(sums - 1) > SUM_TOLERANCE) & ~mdp.ends
    if wrong.any():
        raise InputError(
            f'policy: the probabilities in state "{mdp.states[first(wrong)]}" sum to '
            f"{sums[first(wrong)]:.9g}, not 1. Give an action for every state that is not "
            "terminal. For a table of Q-values, pass q.argmax(axis=1)."
        )


def ending_policy(mdp: MDP, policy: Any) -> Array:
    """Normalised action probabilities of a policy that has a value in every state."""
    policy = shares(checked_policy(mdp, policy))
    require_ending(mdp, policy)
    return policy


def one_hot(mdp: MDP, actions: Array) -> Array:
    """The (S, A) policy that takes these (S,) actions, with zeros at terminal states."""
    policy = np.zeros(mdp.shape)
    policy[np.arange(mdp.n_states), actions] = ~mdp.ends
    return policy


def visited(mdp: MDP, policy: Array) -> Array:
    """The states that count towards the policy's value from the initial distribution."""
    return graph.reached(mdp.transitions, policy * mdp.discount, mdp.start > 0)


def never_ending(mdp: MDP, policy: Array) -> Array:
    """The states that have no value under a policy: at discount 1, those that cannot end."""
    if mdp.discount < 1:
        return np.zeros(mdp.n_states, bool)
    return np.isinf(graph.steps_to(mdp.transitions, policy, mdp.ends))


def require_ending(mdp: MDP, policy: Array) -> None:
    """Refuse a policy that has no value in some state, and name the loop that traps it."""
    lost = never_ending(mdp, policy)
    if not lost.any():
        return
    loop = _loop_after(mdp, policy, first(lost))
    states = listing([mdp.states[state] for state in loop])
    actions = listing([mdp.actions[action] for action in np.flatnonzero(policy[loop].any(axis=0))])
    place = f"state {states}" if len(loop) == 1 else f"a loop of the states {states}"
    raise InputError(
        f'policy: from state "{mdp.states[first(lost)]}" it never ends, so with discount 1 it has '
        f"no value. It gets stuck in {place}, taking {actions or 'no action'}. Give it a way to a "
        "terminal state, use a discount below 1, or limit the steps with "
        "problem.with_horizon(steps)."
    )


def _loop_after(mdp: MDP, policy: Array, state: int) -> Array:
    """The nearest set of states that the policy enters from this one, and then never leaves."""
    moves = graph.moves(mdp.transitions, policy)
    component, closed = graph.closed_classes(moves)
    steps = graph.distances(moves, np.arange(mdp.n_states) == state)
    nearest = np.where(closed, steps, np.inf).argmin()
    return np.flatnonzero(component == component[nearest])


def twin_groups(mdp: MDP, probe: Array) -> Array:
    """For each pair, the first pair of its state with the same transitions and reward, (S, A).

    `probe` is the (S, A) reward at a random point. Rows are compared by a random projection,
    to within rounding, because equal probabilities are often summed in different orders.
    """
    marks = _marks(mdp, probe)
    order = np.argsort(marks, axis=1, kind="stable")
    sorted_marks = np.take_along_axis(marks, order, axis=1)
    opens_group = np.diff(sorted_marks, axis=1, prepend=-np.inf).ravel() > _SAME_MARK
    sorted_pairs = (order + mdp.n_actions * np.arange(mdp.n_states)[:, None]).ravel()
    first_pairs = np.minimum.reduceat(sorted_pairs, np.flatnonzero(opens_group))
    groups = np.empty(marks.size, np.int64)
    groups[sorted_pairs] = first_pairs[np.cumsum(opens_group) - 1]
    return groups.reshape(mdp.shape)


def _marks(mdp: MDP, probe: Array) -> Array:
    """A number for each pair, from -1 to 2 if it is available, that only twins share."""
    largest = np.abs(probe).max(axis=1, keepdims=True)
    reward = probe / np.where(largest > 0, largest, 1)
    moves = mdp.transitions @ np.random.default_rng(0).random(mdp.n_states)
    # An irrational factor, so that no round difference of rewards cancels one of moves.
    marks = moves.reshape(mdp.shape) + reward / np.e
    return np.where(mdp.available, marks, _UNAVAILABLE_MARK)


def pooled(amounts: Array, groups: Array) -> Array:
    """Each pair's amount summed with its twins'."""
    return np.bincount(groups.ravel(), amounts.ravel(), groups.size)[groups]

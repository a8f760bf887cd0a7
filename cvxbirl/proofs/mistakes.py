"""Where a suboptimal policy goes wrong."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from cvxbirl.model import graph
from cvxbirl.numerics.arrays import Array, row_maxima
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.reading import Reading
from cvxbirl.proofs.regret import best_in_each_state

MAX_MISTAKES = 10  # as many as are worth printing


class Mistake(NamedTuple):
    """A state in which another action does better than the policy.

    Attributes:
        state: its index.
        action: the policy's; of a mixed policy's, the one that accounts for most of the gain.
        better: the action that does better.
        gain: what it wins if taken once, Q^π - V^π. If the better policy starts to stay for ever
            there, what that wins, -V^π. Infinite where the policy is stuck.
    """

    state: int
    action: int
    better: int
    gain: float


class Mistakes(NamedTuple):
    worst: tuple[Mistake, ...] = ()
    staying: frozenset[int] = frozenset()  # the states at which the better policy starts to stay


def largest_gains(reading: Reading, given: Array, own: Bracket, scope: Array) -> Mistakes:
    """The states with the largest proved gains, the largest first."""
    model = own.policy.model
    least = own.gains[0]
    stop = reading.mdp.n_actions
    # To stop is no advice where the policy's own actions are all staying ones.
    leaves = given * ~reading.staying
    useful = (model.pairs % own.mdp.n_actions != stop) | (row_maxima(leaves) > 0)[model.state]
    gaining = np.flatnonzero((least > 0) & scope[model.state] & useful)
    worst = []
    staying = set()
    for row in best_in_each_state(model, gaining, least)[:MAX_MISTAKES]:
        state, better = divmod(int(model.pairs[row]), own.mdp.n_actions)
        action = _most_to_blame(own, row)
        if better == stop:
            staying.add(state)
            action = int(leaves[state].argmax())
            better = int(reading.staying[state].argmax())
        elif action == stop:
            action = int(given[state].argmax())
        worst.append(Mistake(state, action, better, least[row] / own.scale))
    return Mistakes(tuple(worst), frozenset(staying))


def ways_out(reading: Reading, given: Array, trapped: Array, best: Array) -> Mistakes:
    """Where the best policy departs from the given one, in the loops among the trapped states."""
    _, looping = graph.closed_classes(graph.moves(reading.mdp.transitions, given))
    stops = best.argmax(axis=1) == reading.mdp.n_actions
    better = np.where(stops, reading.staying.argmax(axis=1), best.argmax(axis=1))
    chosen = np.arange(reading.mdp.n_actions) == better[:, None]
    others = given * ~chosen
    states = np.flatnonzero(trapped & looping & others.any(axis=1))
    states = states[np.argsort(given[chosen][states], kind="stable")[:MAX_MISTAKES]].tolist()
    worst = (Mistake(s, int(others[s].argmax()), int(better[s]), np.inf) for s in states)
    return Mistakes(tuple(worst), frozenset(state for state in states if stops[state]))


def _most_to_blame(own: Bracket, better: int) -> int:
    """The action with the largest term in the better row's gain, Σ_a π(a) (Q(better) - Q(a))."""
    model = own.policy.model
    least = own.gains[0]
    state = model.state[better]
    rows = range(*np.searchsorted(model.state, [state, state + 1]))
    chances = own.policy.given.ravel()[model.pairs[rows]]
    terms = [Fraction(chance) * (least[better] - least[row]) for row, chance in zip(rows, chances)]
    return int(model.pairs[rows[terms.index(max(terms))]] % own.mdp.n_actions)

"""The compiled loops of `blocks`: a search for strong components, and policy iteration in each.

A policy is evaluated one strong component of its own chain at a time, by eliminating states in the
order in which a depth-first search leaves them. A state's equation then holds only states that are
still on the search's path, and those are few if the chain has few loops. As in the algorithm of
Grassmann, Taksar and Heyman, each pivot is a sum of chances of leaving, never 1 less a chance of
staying, so every value is accurate beside its own size.
"""

from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.compiling import Raw, compiled

# The columns of a table of totals under a policy: of the reward, of its magnitude, and of steps.
# During elimination a fourth holds the chance of leaving the component.
VALUE, SIZE, STEPS, LEAVING = range(4)
# What a solve comes to. LOOPS is a policy that never ends, or no policy that does.
SOLVED, LOOPS, TOO_DENSE, TOO_SLOW = range(4)
UNSEEN = -1
DONE = np.iinfo(np.int32).max  # in place of the number of a state whose component is complete
MAX_ROW = 100  # entries in one equation; a longer one is an early sign that all will fill in
MAX_VISITS = 50  # to each state, on average, in the search for a first policy


class Search(NamedTuple):
    """The arrays of a search for strong components, each with an entry for each state.

    Attributes:
        low, high: the range of the transitions' entries to follow from each state.
        number: in order of discovery; UNSEEN before, and DONE after.
        least: the least number that a state is known to lead back to.
        path, cursor: the states being searched, and the next entry of each.
        waiting: states that are searched, but whose component is not complete.
        order: the result. Each component comes after all those that it leads to.
        cuts: where each component starts in `order`, and then where the last ends.
    """

    low: Array
    high: Array
    number: Array
    least: Array
    path: Array
    cursor: Array
    waiting: Array
    order: Array
    cuts: Array

    @classmethod
    def of(cls, size: int) -> "Search":
        return cls(*np.empty((len(cls._fields), size + 1), np.int32))


class Elimination(NamedTuple):
    """The equations of one component. Row i gives its i-th state in terms of later ones.

    Attributes:
        place: each state's row, or UNSEEN outside the component.
        starts, columns, weights: the rows, as in a CSR matrix.
        constants: each row's totals, and its chance of leaving.
        row: the row being worked on, dense. Between rows it is all zero.
    """

    place: Array
    starts: Array
    columns: Array
    weights: Array
    constants: Array
    row: Array

    @classmethod
    def of(cls, n_states: int, largest: int, room: int) -> "Elimination":
        """For components of up to `largest` states, with `room` for so many entries."""
        return cls(
            np.full(n_states, UNSEEN, np.int32),
            np.zeros(largest + 1, np.int64),
            np.empty(room + largest, np.int32),
            np.empty(room + largest),
            np.empty((largest, LEAVING + 1)),
            np.zeros(largest),
        )


@compiled
def components(successors: Array, roots: Array, search: Search) -> int:
    """Tarjan's search among the UNSEEN states. It returns the number of strong components."""
    low, high, number, least, path, cursor, waiting, order, cuts = search
    found = n_waiting = n_done = count = 0
    cuts[0] = 0
    for root in roots:
        if number[root] != UNSEEN:
            continue
        depth = 0
        path[0] = root
        while depth >= 0:
            state = path[depth]
            if number[state] == UNSEEN:
                number[state] = least[state] = found
                found += 1
                cursor[depth] = low[state]
            entry = cursor[depth]
            while entry < high[state] and number[successors[entry]] != UNSEEN:
                if number[successors[entry]] != DONE:
                    least[state] = min(least[state], least[successors[entry]])
                entry += 1
            if entry < high[state]:
                cursor[depth] = entry
                depth += 1
                path[depth] = successors[entry]
                continue
            depth -= 1
            waiting[n_waiting] = state
            n_waiting += 1
            if least[state] == number[state]:
                first = n_waiting - 1
                while first and number[waiting[first - 1]] > number[state]:
                    first -= 1
                for at in range(first, n_waiting):
                    order[n_done] = waiting[at]
                    number[waiting[at]] = DONE
                    n_done += 1
                n_waiting = first
                count += 1
                cuts[count] = n_done
    return count


@compiled
def solve_blocks(
    moves: Raw,
    reward: Array,
    blocks: tuple[Array, Array, Array],
    policy: Array,
    is_warm: bool,
    totals: Array,
    search: Search,
    equations: Elimination,
    margin: tuple[float, float],
    limits: tuple[int, int],
) -> int:
    """Fill in an optimal policy and its totals, from the last block to the first.

    Args:
        reward: (S, A), with minus infinity for a pair that may not be used.
        blocks: the `order` and `cuts` of the model's components, and which states can stay put.
        is_warm: whether `policy` already ends. It then changes only for a gain.
        margin: a gain counts above this share of a state's size, plus this much.
        limits: the most work in one evaluation, and in all.
    """
    starts, successors, _ = moves
    order, cuts, stays = blocks
    n_actions = reward.shape[1]
    work = 0
    for block in range(len(cuts) - 1):
        state = order[cuts[block]]
        if cuts[block + 1] - cuts[block] == 1 and not stays[state]:
            if starts[state * n_actions] < starts[(state + 1) * n_actions]:
                _back_up(moves, reward, state, policy, is_warm, totals, margin)
            continue
        states = order[cuts[block] : cuts[block + 1]]
        if not is_warm and not _find_exits(moves, reward, states, policy, search):
            return LOOPS
        states = np.sort(states)  # so that sweeps read memory in sequence
        backwards = states[::-1].copy()
        while True:
            for state in states:
                pair = state * n_actions + policy[state]
                search.low[state] = starts[pair]
                search.high[state] = starts[pair + 1]
                search.number[state] = UNSEEN
            allowed = limits[0]
            for part in range(components(successors, states, search)):
                first = search.cuts[part]
                state = search.order[first]
                if search.cuts[part + 1] - first == 1 and not stays[state]:
                    _follow(moves, reward, state, policy[state], totals)
                    continue
                members = search.order[first : search.cuts[part + 1]]
                spent = _eliminate(moves, reward, members, policy, totals, equations, allowed)
                if spent < 0:
                    return -spent
                allowed -= spent
            if not _improve(moves, reward, states, policy, totals, margin):
                break
            _improve(moves, reward, backwards, policy, totals, margin)
            _improve(moves, reward, states, policy, totals, margin)
            work += limits[0] - allowed + len(states)
            if work > limits[1]:
                return TOO_SLOW
    return SOLVED


@compiled
def _follow(moves: Raw, reward: Array, state: int, action: int, totals: Array) -> None:
    """A state's totals under one action, from those of its successors."""
    starts, successors, chances = moves
    pair = state * reward.shape[1] + action
    value = reward[state, action]
    size = abs(value)
    steps = 1.0
    for entry in range(starts[pair], starts[pair + 1]):
        value += chances[entry] * totals[successors[entry], VALUE]
        size += chances[entry] * totals[successors[entry], SIZE]
        steps += chances[entry] * totals[successors[entry], STEPS]
    totals[state, VALUE] = value
    totals[state, SIZE] = size
    totals[state, STEPS] = steps


@compiled
def _best(moves: Raw, reward: Array, state: int, totals: Array) -> tuple[int, float]:
    """The action that gains the most over a state's value, and that gain.

    It is summed in differences of values, so the rounding of a row's sum is no gain.
    """
    starts, successors, chances = moves
    first = state * reward.shape[1]
    best = 0
    most = -np.inf
    for action in range(reward.shape[1]):
        low = starts[first + action]
        high = starts[first + action + 1]
        if high > low:
            gain = reward[state, action]
            for entry in range(low, high):
                gain += chances[entry] * (totals[successors[entry], VALUE] - totals[state, VALUE])
            if gain > most:
                best = action
                most = gain
    return best, most


@compiled
def _back_up(
    moves: Raw,
    reward: Array,
    state: int,
    policy: Array,
    is_warm: bool,
    totals: Array,
    margin: tuple[float, float],
) -> None:
    """Solve a state that no policy can come back to."""
    if is_warm:
        _follow(moves, reward, state, policy[state], totals)
    action, gain = _best(moves, reward, state, totals)
    if not is_warm or gain > margin[0] * totals[state, SIZE] + margin[1]:
        policy[state] = action
        _follow(moves, reward, state, action, totals)


@compiled
def _improve(
    moves: Raw,
    reward: Array,
    states: Array,
    policy: Array,
    totals: Array,
    margin: tuple[float, float],
) -> bool:
    """One Gauss-Seidel sweep that takes each gain above the margin. True if an action changed."""
    changed = False
    for state in states:
        action, gain = _best(moves, reward, state, totals)
        if gain > margin[0] * totals[state, SIZE] + margin[1]:
            changed |= action != policy[state]
            policy[state] = action
            _follow(moves, reward, state, action, totals)
    return changed


@compiled
def _find_exits(moves: Raw, reward: Array, states: Array, policy: Array, search: Search) -> bool:
    """Give a block a policy that leaves it. False if a few sweeps find none.

    Each state takes the action most likely to enter the states that already have a way out.
    """
    starts, successors, chances = moves
    n_actions = reward.shape[1]
    left = 0
    for state in states:
        search.number[state] = UNSEEN
        search.waiting[left] = state
        left += 1
    visits = 0
    while left and visits < MAX_VISITS * len(states):
        visits += left
        n_waiting = left
        left = 0
        for state in search.waiting[:n_waiting]:
            most = 0.0
            for action in range(n_actions):
                pair = state * n_actions + action
                chance = 0.0
                for entry in range(starts[pair], starts[pair + 1]):
                    if search.number[successors[entry]] == DONE:
                        chance += chances[entry]
                if chance > most and reward[state, action] > -np.inf:
                    policy[state] = action
                    most = chance
            if most > 0:
                search.number[state] = DONE
            else:
                search.waiting[left] = state
                left += 1
        for at in range(left // 2):  # the next sweep goes the other way
            other = left - 1 - at
            search.waiting[at], search.waiting[other] = search.waiting[other], search.waiting[at]
    return left == 0


@compiled
def _eliminate(
    moves: Raw,
    reward: Array,
    states: Array,
    policy: Array,
    totals: Array,
    equations: Elimination,
    allowed: int,
) -> int:
    """Solve for the totals in one component of a policy's chain.

    It returns the work done, or else -LOOPS or -TOO_DENSE.
    """
    starts, successors, chances = moves
    place, cuts, columns, weights, constants, row = equations
    for at in range(len(states)):
        place[states[at]] = at
    work = 0
    held = [np.int64(0)]  # a heap of the row's columns; numba needs an entry to learn its type
    held.pop()
    for at in range(len(states)):
        state = states[at]
        pair = state * reward.shape[1] + policy[state]
        constants[at, VALUE] = reward[state, policy[state]]
        constants[at, SIZE] = abs(constants[at, VALUE])
        constants[at, STEPS] = 1
        constants[at, LEAVING] = 0
        for entry in range(starts[pair], starts[pair + 1]):
            successor = successors[entry]
            if place[successor] == UNSEEN:
                for total in range(LEAVING):
                    constants[at, total] += chances[entry] * totals[successor, total]
                constants[at, LEAVING] += chances[entry]
            else:
                heappush(held, np.int64(place[successor]))
                row[place[successor]] = chances[entry]
        end = cuts[at]
        pivot = 0.0
        while held:
            column = heappop(held)
            weight = row[column]
            row[column] = 0
            if column < at:
                for total in range(LEAVING + 1):
                    constants[at, total] += weight * constants[column, total]
                for entry in range(cuts[column], cuts[column + 1]):
                    if row[columns[entry]] == 0:
                        heappush(held, np.int64(columns[entry]))
                    row[columns[entry]] += weight * weights[entry]
                work += 1 + cuts[column + 1] - cuts[column]
            elif column > at and weight > 0:
                columns[end] = column
                weights[end] = weight
                pivot += weight
                end += 1
        pivot += constants[at, LEAVING]
        if pivot == 0:
            return -LOOPS
        if work > allowed or end - cuts[at] > MAX_ROW or end + len(row) > len(columns):
            return -TOO_DENSE
        cuts[at + 1] = end
        for entry in range(cuts[at], end):
            weights[entry] /= pivot
        for total in range(LEAVING + 1):
            constants[at, total] /= pivot
    for at in range(len(states) - 1, -1, -1):
        place[states[at]] = UNSEEN
        for total in range(LEAVING):
            amount = constants[at, total]
            for entry in range(cuts[at], cuts[at + 1]):
                amount += weights[entry] * totals[states[columns[entry]], total]
            totals[states[at], total] = amount
    return work

"""What Gymnasium's wrappers do to an environment's transition table.

A wrapper is judged by the `step` and `reset` that it runs. One that only records or limits time
is passed over. One that maps each reward, action or observation by a fixed function is applied.
Any other is refused, since the table would describe another environment.
"""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cvxbirl.errors import InputError


class Outcome(NamedTuple):
    """One entry of a transition table `P`."""

    state: int
    action: int
    probability: float
    next_state: int
    reward: float
    ends: bool


class Dynamics(NamedTuple):
    outcomes: list[Outcome]
    initial: list[float] | None


_LIBRARIES = ("gymnasium", "gym", "stable_baselines3")
_HARMLESS = {
    "Wrapper",
    "Autoreset",
    "AutoResetWrapper",
    "HumanRendering",
    "Monitor",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}
# What a fixed function may read in the other layers: none of it changes as an episode runs.
_CONSTANT = {"env", "action_space", "observation_space", "_action_space", "_observation_space"}
_REPEATS = 20  # calls with each value, for a function that keeps its state out of sight


def layers_of(env: Any) -> list[Any]:
    """The bare environment, and then its wrappers from the inside out."""
    layers = [env]
    while layers[0] is not getattr(env, "unwrapped", env):
        if not hasattr(layers[0], "env"):
            raise _refusal(layers[0], "does not show what it wraps")
        layers.insert(0, layers[0].env)
    return layers


def wrapped(dynamics: Dynamics, layers: Sequence[Any]) -> Dynamics:
    """The dynamics that an agent meets outside all of the wrappers."""
    for wrapper in layers[1:]:
        step = _author(wrapper.step)
        reset = _author(wrapper.reset)
        if step in _HARMLESS and reset in _HARMLESS:
            continue
        if step not in _MAPS or not (reset in _HARMLESS or reset == step):
            raise _refusal(wrapper, "has a `step` or `reset` of its own")
        dynamics = _MAPS[step](dynamics, wrapper, layers)
    return dynamics


def _author(method: Callable[..., object]) -> str | None:
    """The name of the library class that defines a method; None for a user's own."""
    library = (getattr(method, "__module__", None) or "").partition(".")[0]
    return method.__qualname__.partition(".")[0] if library in _LIBRARIES else None


def _map_rewards(dynamics: Dynamics, wrapper: Any, layers: Sequence[Any]) -> Dynamics:
    """The dynamics with the rewards that the wrapper pays."""
    rewards = {outcome.reward for outcome in dynamics.outcomes}
    paid = _tabulate(wrapper, "reward", rewards, layers)
    outcomes = [outcome._replace(reward=paid[outcome.reward]) for outcome in dynamics.outcomes]
    return dynamics._replace(outcomes=outcomes)


def _map_actions(dynamics: Dynamics, wrapper: Any, layers: Sequence[Any]) -> Dynamics:
    """The dynamics under the wrapper's actions, each of which stands for an inner one."""
    space = wrapper.action_space
    if type(space).__name__ != "Discrete" or space.start != 0:
        raise _refusal(wrapper, "has actions that are not numbered 0, 1, 2, ...")
    offered: dict[float, list[int]] = {outcome.action: [] for outcome in dynamics.outcomes}
    for outer, inner in _tabulate(wrapper, "action", range(space.n), layers).items():
        if inner not in offered:
            raise _refusal(wrapper, f"turns action {outer} into {inner:g}, which is not in `P`")
        offered[inner].append(int(outer))
    outcomes = [
        outcome._replace(action=outer)
        for outcome in dynamics.outcomes
        for outer in offered[outcome.action]
    ]
    return dynamics._replace(outcomes=outcomes)


def _map_observations(dynamics: Dynamics, wrapper: Any, layers: Sequence[Any]) -> Dynamics:
    """The dynamics with the states renumbered as the wrapper shows them."""
    states = range(1 + max(outcome.state for outcome in dynamics.outcomes))
    shown = _tabulate(wrapper, "observation", states, layers)
    if set(shown.values()) != set(states):
        raise _refusal(wrapper, f"does not give each state its own number from 0 to {states[-1]}")
    outcomes = [
        old._replace(state=int(shown[old.state]), next_state=int(shown[old.next_state]))
        for old in dynamics.outcomes
    ]
    if dynamics.initial is None:
        return Dynamics(outcomes, None)
    in_new_order = sorted(states, key=shown.__getitem__)
    return Dynamics(outcomes, [dynamics.initial[state] for state in in_new_order])


_MAPS = {
    "RewardWrapper": _map_rewards,
    "ActionWrapper": _map_actions,
    "ObservationWrapper": _map_observations,
}


def _tabulate(
    wrapper: Any, kind: str, values: Iterable[float], layers: Sequence[Any]
) -> dict[float, float]:
    """The wrapper's function at each value, if it depends on that value alone.

    It must work with the environment's state hidden, repeat its answers, and change nothing: a
    counter or a draw of a random number shows, however rarely it alters the answer.
    """
    function = getattr(wrapper, kind)
    values = list(values)
    try:
        with _state_hidden([layer for layer in layers if layer is not wrapper]):
            _snapshot(function)  # pickling an object for the first time marks its class
            before = _snapshot(function)
            answers = [[function(value) for value in values] for _ in range(_REPEATS)]
            unchanged = _snapshot(function) == before
    except Exception as error:
        cause = f"cannot be worked out from the {kind} alone ({type(error).__name__}: {error})"
        raise _refusal(wrapper, cause) from error
    try:
        table = np.array(answers, float).reshape(_REPEATS, len(values))
    except (TypeError, ValueError):
        raise _refusal(wrapper, f"does not turn each {kind} into one number") from None
    if not unchanged or not np.array_equal(table[1:], table[:-1], equal_nan=True):
        raise _refusal(wrapper, "is random, or remembers earlier steps")
    return dict(zip(values, table[0].tolist()))


@contextmanager
def _state_hidden(layers: Sequence[Any]) -> Iterator[None]:
    """Take from these layers, for a while, every attribute that can change in an episode."""
    attributes = [vars(layer) for layer in layers]
    try:
        for layer, own in zip(layers, attributes):
            layer.__dict__ = {name: own[name] for name in own if name in _CONSTANT}
        yield
    finally:
        for layer, own in zip(layers, attributes):
            layer.__dict__ = own


def _snapshot(function: Callable[..., object]) -> bytes:
    """All that a function can reach, and the global random states. It is compared, never loaded."""
    import cloudpickle  # Gymnasium's own dependency

    return cloudpickle.dumps(function) + pickle.dumps((random.getstate(), np.random.get_state()))


def _refusal(wrapper: Any, cause: str) -> InputError:
    return InputError(
        f"The wrapper {type(wrapper).__name__} {cause}, so the table `P` may not describe this "
        "environment. If it changes no reward or move, pass the environment without it. Otherwise "
        "build its effect into a copy of `P`, and pass that."
    )

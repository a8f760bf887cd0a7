"""A finite horizon, as a model with a layer of the states for each step.

State t*S + s is state s at step t, and state steps*S is the horizon. A terminal state is entered
in the first layer only; its places in the others are closed.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.checks import floats, whole
from cvxbirl.model.demonstrations import NONE, Demonstrations
from cvxbirl.model.features import Features, as_features
from cvxbirl.model.lifting import lifted, padded
from cvxbirl.model.mdp import HORIZON, MDP, checked_discount
from cvxbirl.model.rewards import pair_reward
from cvxbirl.model.sizes import TO_BUILD, Size
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows, first, is_sparse

if TYPE_CHECKING:
    from cvxbirl.model.problem import Problem

ByStep = Sequence[Any] | Callable[[int], Any] | None


def with_horizon(
    problem: "Problem",
    steps: int,
    features: ByStep,
    names: Iterable[Any] | None,
    transitions: ByStep,
    first_step: int | None,
) -> "Problem":
    """See `Problem.with_horizon`."""
    steps, old = whole(steps, "steps", 1), problem.mdp
    if old.horizons.any():
        raise InputError("The problem has a horizon already. Start from the one without it.")
    if first_step is not None:
        whole(first_step, "first_step")
    Size.of(problem.features, steps).check(
        TO_BUILD, f"A horizon of {steps:,} steps", "Use fewer steps, or a discount in their place."
    )
    models = _by_step(transitions, steps, "transitions", lambda _, given: _model(old, given))
    if models:
        mdp = _layered(problem, sp.vstack([model.given for model in models], format="csr"))
    else:
        mdp = _layered(problem, old.given[np.tile(np.arange(old.available.size), steps)])
    changes: dict[str, Any] = {}
    if models or features is not None:
        layers = _layers(problem.features, models or [old] * steps, features)
        changes = _varying(mdp, layers, problem.reward)
    if names is not None:
        changes["feature_names"] = names
    origin = np.arange(mdp.n_states) % old.n_states
    return lifted(problem, mdp, origin, partial(_in_layers, old, steps, first_step), **changes)


def _layered(problem: "Problem", rows: Sparse) -> MDP:
    """The model whose layers have these (steps*S*A, S) transitions."""
    old, pair = problem.mdp, entry_rows(rows)
    steps = rows.shape[0] // old.available.size
    size = steps * old.n_states + 1
    successor = _state_at(old, steps, pair // old.available.size + 1, rows.indices)
    labels = [f"{state} (step {step})" for step in range(steps) for state in old.states]
    for end in old.terminal:
        labels[end] = old.states[end]
    return MDP(
        sp.csr_array((rows.data, (pair, successor)), shape=(size * old.n_actions, size)),
        old.discount,
        initial=padded(problem.start if old.initial is None else old.initial, size),
        terminal=np.append(np.tile(old.ends, steps), True),
        states=[*labels, f"step {steps} {HORIZON}"],
        actions=old.actions,
        counts=True,
    )


def _state_at(old: MDP, steps: int, step: Array, state: Array) -> Array:
    running = np.where(step < steps, step * old.n_states + state, steps * old.n_states)
    return np.where(old.ends[state], state, running)


def _in_layers(
    old: MDP, steps: int, first_step: int | None, demos: Demonstrations
) -> Demonstrations:
    begins = demos.step[demos.firsts][demos.trajectory] if first_step is None else first_step
    step = demos.step - begins
    if (step < 0).any():
        raise InputError(
            f"demonstrations, {demos.place(first(step < 0))}: this is before first_step, "
            f"{first_step}. Lower it, or cut the trajectory."
        )
    if (step >= steps).any():
        raise InputError(
            f"demonstrations, {demos.place(first(step >= steps))}: the trajectory is longer than "
            f"the horizon of {steps} steps. Use a horizon of {step.max() + 1}, or cut it."
        )
    following = _state_at(old, steps, step + 1, demos.next_state)
    return demos.replace(
        state=_state_at(old, steps, step, demos.state),
        next_state=np.where(demos.next_state == NONE, NONE, following),
    )


def _layers(own: Features, models: list[MDP], features: ByStep) -> list[Features]:
    """Each step's features. Unnamed ones take the problem's names, if there are as many."""

    def checked(step: int, given: Any) -> Features:
        layer = as_features(models[step], given)
        unnamed = layer.names == tuple(map(str, range(len(own)))) and not own.implicit
        return replace(layer, names=own.names) if unnamed else layer

    layers = _by_step(features, len(models), "features", checked)
    odd = np.array([layer.names != layers[0].names for layer in layers])
    if odd.any():
        raise InputError(
            f"At step {first(odd)}, the features' columns differ from those of step 0. Give every "
            "step the same ones, with zeros where a feature does not apply."
        )
    return layers or [as_features(model, own) for model in models]


def _varying(mdp: MDP, layers: list[Features], reward: Array | None) -> dict[str, Any]:
    """The features and the known reward, folded to pairs in each step's own model."""
    at_horizon = sp.csr_array((mdp.n_actions, len(layers[0])))
    matrix = sp.vstack([*(layer.matrix for layer in layers), at_horizon], format="csr")
    changes: dict[str, Any] = {"features": matrix, "feature_names": layers[0].names}
    if reward is not None:
        rewards = [pair_reward(layer.mdp, reward) for layer in layers]
        changes["reward"] = np.vstack([*rewards, np.zeros(mdp.n_actions)])
    return changes


def discounted(problem: "Problem", discount: float) -> "Problem":
    """The problem at another discount. It need not be able to end until it has its horizon."""
    mdp, changed = _at_discount(problem.mdp, checked_discount(discount)), copy.copy(problem)
    vars(changed).update(mdp=mdp, features=as_features(mdp, problem.features))
    return changed


def _model(old: MDP, given: Any) -> MDP:
    """One step's model. Only the whole needs a way to end, so a step alone is not held to it."""
    rows, counts = (given.given, True) if isinstance(given, MDP) else (given, False)
    rows = rows if is_sparse(rows) else floats(rows, "transitions")
    if rows.shape not in (old.given.shape, (*old.shape, old.n_states)):
        raise InputError(
            f"transitions has shape {rows.shape}, but must have the model's: "
            f"{(*old.shape, old.n_states)}, or sparse {old.given.shape}."
        )
    return _at_discount(old.replace(transitions=rows, counts=counts, discount=0), old.discount)


def _at_discount(mdp: MDP, discount: float) -> MDP:
    changed = copy.copy(mdp)
    vars(changed)["discount"] = discount
    return changed


def _by_step(given: ByStep, steps: int, name: str, check: Callable[[int, Any], Any]) -> list[Any]:
    """A checked item for each step; none if nothing is given."""
    if given is None:
        return []
    if not callable(given) and (
        sp.issparse(given) or not hasattr(given, "__len__") or len(given) != steps
    ):
        raise InputError(
            f"{name} must be a list with an entry for each of the {steps} steps, or a function of "
            "the step."
        )
    items = []
    for step in range(steps):
        try:
            items.append(check(step, given(step) if callable(given) else given[step]))
        except InputError as error:
            raise InputError(f"At step {step}, {error}") from None
    return items

"""A finite horizon, as a model with a layer of the states for each step.

State t*S + s is state s at step t, and state steps*S is the horizon. A terminal state is entered
in the first layer only; its places in the others are closed. The exception is a *dated* ending,
whose worth to a judge depends on the step: it is entered in the layer of the step that led to it.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.checks import floats, whole
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.estimation import Estimation, combined
from cvxbirl.model.features import Features, as_features, joined
from cvxbirl.model.lifting import lifted, padded, pairs_of
from cvxbirl.model.mdp import HORIZON, MDP, checked_discount
from cvxbirl.model.rewards import state_to_pairs
from cvxbirl.model.sizes import TO_BUILD, Size
from cvxbirl.numerics.arrays import NONE, Array, Sparse, entry_rows, first, is_sparse, scaled_rows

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
    steps = whole(steps, "steps", 1)
    old = problem.mdp
    if old.horizons.any():
        raise InputError("The problem has a horizon already. Start from the one without it.")
    if first_step is not None:
        whole(first_step, "first_step")
    Size.of(problem.features, steps).check(
        TO_BUILD, f"A horizon of {steps:,} steps", "Use fewer steps, or a discount in their place."
    )
    models = _by_step(transitions, steps, "transitions", lambda _, given: _model(old, given))
    layers: list[Features] = []
    if models or features is not None:
        layers = _layers(problem.features, models or [old] * steps, features)
    layout = _Layout(old, steps, _dated_endings(problem, layers))
    if models:
        rows = sp.vstack([model.given for model in models], format="csr")
    else:
        rows = old.given[np.tile(np.arange(old.available.size), steps)]
    mdp = _layered(problem, layout, rows, _estimation(layout, models or [old] * steps))
    changes: dict[str, Any] = {}
    if layers:
        changes["features"] = _varying(layout, layers, problem.preferences is not None)
        changes["feature_names"] = layers[0].names
    if names is not None:
        changes["feature_names"] = names
    old_state = np.append(np.tile(np.arange(old.n_states), steps), NONE)
    return lifted(problem, mdp, old_state, partial(_in_layers, layout, first_step), **changes)


@dataclass(frozen=True, eq=False)
class _Layout:
    """Where the old states lie in the new model."""

    old: MDP
    steps: int
    dated: Array  # (S,) mask of the terminal states that are entered in every layer

    def after(self, step: Array, state: Array) -> Array:
        """The new state, for an old one that a decision at this step led to."""
        size = self.old.n_states
        running = np.minimum((step + 1) * size + state, self.steps * size)
        return np.where(self.old.ends[state], self.dated[state] * step * size + state, running)


def _estimation(layout: _Layout, models: list[MDP]) -> Estimation | None:
    """The record of the layered model, from those of each step's."""
    width = layout.old.available.size
    steps_of: dict[int, list[int]] = {}
    for step, model in enumerate(models):
        steps_of.setdefault(id(model.estimation), []).append(step)
    parts = []
    for steps in steps_of.values():
        estimation = models[steps[0]].estimation
        if estimation is not None:
            pairs = pairs_of(np.array(steps), width)
            parts.append(
                estimation.carried(
                    pairs % width, pairs, lambda pair, state: layout.after(pair // width, state)
                )
            )
    return combined(parts)


def _layered(
    problem: "Problem", layout: _Layout, rows: Sparse, estimation: Estimation | None
) -> MDP:
    """The model whose layers have these (steps*S*A, S) transitions."""
    old = problem.mdp
    pair = entry_rows(rows)
    steps = layout.steps
    size = steps * old.n_states + 1
    successor = layout.after(pair // old.available.size, rows.indices)
    labels = [f"{state} (step {step})" for step in range(steps) for state in old.states]
    for end in np.flatnonzero(old.ends & ~layout.dated):
        labels[end] = old.states[end]
    return MDP(
        sp.csr_array((rows.data, (pair, successor)), shape=(size * old.n_actions, size)),
        old.discount,
        initial=padded(problem.start if old.initial is None else old.initial, size),
        terminal=np.append(np.tile(old.ends, steps), True),
        states=[*labels, f"step {steps} {HORIZON}"],
        actions=old.actions,
        counts=True,
        endless=old.endless,
        estimation=estimation,
    )


def _in_layers(layout: _Layout, first_step: int | None, demos: Demonstrations) -> Demonstrations:
    """The trajectories with each decision in the layer of its step."""
    steps = layout.steps
    begins = demos.step[demos.firsts][demos.trajectory]
    if first_step is not None:
        begins = np.full_like(begins, demos.step_at(first_step))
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
    following = layout.after(step, demos.next_state)
    return demos.replace(
        state=step * layout.old.n_states + demos.state,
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


def _changing_endings(layers: list[Features]) -> Array:
    """The (S,) mask of the terminal states whose features are not the same at every step."""
    at_first = layers[0].on_arrival
    return np.any([abs(layer.on_arrival - at_first).sum(axis=1) for layer in layers], axis=0)


def _dated_endings(problem: "Problem", layers: list[Features]) -> Array:
    """The changing endings that a judge could tell from their expectation: those left to chance."""
    old = problem.mdp
    dated = np.zeros(old.n_states, bool)
    if problem.preferences is None or not layers:
        return dated
    for layer in layers:
        moves = layer.mdp.transitions
        dated[moves.indices[moves.data < 1]] = True
    dated &= _changing_endings(layers)
    if problem.demos is not None:
        bound_for = dated & np.isin(np.arange(old.n_states), problem.demos.goals)
        if bound_for.any():
            raise InputError(
                f'The features of the goal "{old.states[first(bound_for)]}" vary by step, so '
                "preferences need a copy of it for each step, but a goal must be one state. Give "
                "it the same features at every step, and put what varies on the other states."
            )
    return dated


def _varying(layout: _Layout, layers: list[Features], is_judged: bool) -> Sparse:
    """The given features of the layered model.

    A changing ending that all steps share is folded into the pairs that lead to it. Only a judge
    tells an ending from its expectation, so without one the others are then folded too.
    """
    old = layout.old
    width = len(layers[0])

    def stacked(parts: Iterable[Sparse], at_horizon: int) -> Sparse:
        return sp.vstack([*parts, sp.csr_array((at_horizon, width))], format="csr")

    folded = _changing_endings(layers) & ~layout.dated
    if not folded.any() and all(layer.per_state for layer in layers):
        return stacked((layer.given for layer in layers), 1)
    if not is_judged:
        return stacked((layer.matrix for layer in layers), old.n_actions)
    on_decision = (
        layer.on_decision + state_to_pairs(layer.mdp) @ scaled_rows(layer.on_arrival, folded)
        for layer in layers
    )
    on_arrival = (scaled_rows(layer.on_arrival, ~folded) for layer in layers)
    return joined(stacked(on_decision, old.n_actions), stacked(on_arrival, 1))


def discounted(problem: "Problem", discount: float) -> "Problem":
    """The problem at another discount. It need not be able to end until it has its horizon."""
    mdp = _at_discount(problem.mdp, checked_discount(discount))
    changed = copy.copy(problem)
    vars(changed).update(mdp=mdp, features=as_features(mdp, problem.features))
    return changed


def _model(old: MDP, given: Any) -> MDP:
    """One step's model. Only the whole needs a way to end, so a step alone is not held to it."""
    is_model = isinstance(given, MDP)
    rows = given.given if is_model else given
    rows = rows if is_sparse(rows) else floats(rows, "transitions")
    if rows.shape not in (old.given.shape, (*old.shape, old.n_states)):
        raise InputError(
            f"transitions has shape {rows.shape}, but must have the model's: "
            f"{(*old.shape, old.n_states)}, or sparse {old.given.shape}."
        )
    estimation = given.estimation if is_model else None
    model = old.replace(transitions=rows, counts=is_model, estimation=estimation, discount=0)
    return _at_discount(model, old.discount)


def _at_discount(mdp: MDP, discount: float) -> MDP:
    """Unlike `replace`, it does not ask that episodes can end."""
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

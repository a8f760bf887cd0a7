"""Weights as users give them: in the features' order, or by name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.model.checks import floats, unusable
from cvxbirl.model.labels import listing, suggestion
from cvxbirl.numerics.arrays import Array

Weights: TypeAlias = Array | Mapping[str, float]


def checked_weights(
    names: Sequence[str], given: Any, place: str, others: Array | float = 0
) -> Array:
    """(K,), from K numbers, or from a dict or series by name. Those left out are `others`."""
    if hasattr(given, "keys") and all(isinstance(key, str) for key in given.keys()):  # noqa: SIM118
        given = dict(given)
        weights = np.zeros(len(names)) + others
        weights[columns(names, given, place)] = floats(list(given.values()), place)
    else:
        weights = floats(given, place)
    if weights.shape != (len(names),) or unusable(weights).any():
        raise InputError(
            f"{place} must be a finite number for each of the {len(names)} features, or a dict "
            "of them by name."
        )
    return weights


def columns(names: Sequence[str], wanted: Iterable[str], place: str) -> list[int]:
    """The index of each wanted feature."""
    index = {name: k for k, name in enumerate(names)}
    wanted = [str(name) for name in wanted]
    for name in wanted:
        if name not in index:
            raise InputError(f'{place}: there is no feature "{name}". {suggestion(name, names)}')
    return [index[name] for name in wanted]


def matching_order(names: Sequence[str], others: Sequence[str], owner: str) -> list[int] | slice:
    """The index in `names` of each of a problem's features. `owner` is "fit" or "draws"."""
    if others == names:
        return slice(None)
    if odd := sorted(set(names) ^ set(others)):
        raise InputError(
            f"The {owner} and the problem must have the same features, but only one has "
            f"{listing(odd)}."
        )
    return columns(names, others, "features")
